"""Comparison of an operator with scikit-learn, with the out-of-core path forced."""

import re
import warnings
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from support.jobs import run_job, use_workers
from support.tables import load_flights_table, make_table

import foldwise as fw


@dataclass
class Case:
    estimator: object
    features: list
    target: object = None
    weighted: bool = False
    tolerance: float = 1e-7
    ignore: tuple = ()
    reference: object = None


def format_case_id(case):
    return re.sub(r" at 0x\w+|\s+", "", repr(case.estimator))[-70:] + "-weighted" * case.weighted


def check_case(case):
    """Compare on a seeded table with one worker, and on real rows with concurrent workers."""
    with use_workers(1):
        check_once(case, make_table(), (1, 5))
    with use_workers(2):
        check_once(case, load_flights_table())


def check_once(case, frame=None, batch_counts=(3,)):
    """Compare on `frame`, which is the seeded table by default."""
    targets = case.target if isinstance(case.target, list) else [case.target] * bool(case.target)
    columns = [*case.features, *targets, *["weight"] * case.weighted]
    with warnings.catch_warnings(action="ignore"):
        fw.check_operator(
            case.estimator,
            (make_table() if frame is None else frame)[columns],
            target=case.target,
            sample_weight="weight" if case.weighted else None,
            batch_counts=batch_counts,
            tolerance=case.tolerance,
            ignore=case.ignore,
            reference=case.reference,
        )


def fit_in_batches(estimator, data, target=None, rows=150, **keywords):
    return run_job(
        fw.fit, estimator, data, target=target, rows=rows, **{"collect": False} | keywords
    )


def check_scores(model, frame, target, rows=150, rtol=1e-7, cv=3, scoring=None):
    """Assert that cross-validation gives scikit-learn's scores."""
    options = {"cv": cv, "scoring": scoring}
    scores = run_job(
        fw.cross_val_score, model, frame, target=target, rows=rows, collect=False, **options
    )
    expected = cross_val_score(model, frame.drop(columns=target), frame[target], **options)
    np.testing.assert_allclose(scores, expected, rtol=rtol, equal_nan=False)


def make_scaled_pipeline(step):
    return make_pipeline(StandardScaler(), step)


def make_one_hot_pipeline(step, **parameters):
    return make_pipeline(OneHotEncoder(**parameters), step)
