import doctest

import numpy as np
import pandas as pd
import pytest
from sklearn.utils.estimator_checks import check_estimator
from support.jobs import run_job

import foldwise as fw
from foldwise.selection import imputer


def make_incomplete_frame(rows=600, seed=0):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "spread": rng.normal(size=rows),
            "mostly_zero": np.where(rng.random(rows) < 0.8, 0, rng.exponential(size=rows)),
            "word": pd.Series(rng.choice(["a", "b", "c"], rows, p=[0.7, 0.2, 0.1]), dtype="str"),
        }
    )
    return frame.mask(rng.random(frame.shape) < 0.3).assign(whole=rng.permutation(rows))


def test_estimator_checks_pass():
    check_estimator(fw.DrawingImputer(), on_skip=None)


def test_operator_check_passes():
    frame = make_incomplete_frame(1500).assign(
        empty=np.nan,
        late=pd.Series([None] * 1400 + ["z"] * 100, dtype="str"),
        counted=pd.array([1, None, 3] * 500, "Int64"),
        level=pd.Categorical(["x", None, "y"] * 500),
        flag=[True, None, False] * 500,
    )
    fw.check_operator(fw.DrawingImputer(random_state=0), frame)


def test_draws_follow_observed_distribution():
    frame = make_incomplete_frame(30_000)
    filled = fw.DrawingImputer(random_state=0).fit_transform(frame)
    drawn = filled.where(frame.isna())
    pd.testing.assert_frame_equal(filled.where(frame.notna()), frame)
    for name in ("spread", "mostly_zero", "word"):
        assert filled[name].isin(frame[name].dropna()).all()
    assert drawn.spread.mean() == pytest.approx(frame.spread.mean(), abs=0.04)
    assert drawn.spread.std() == pytest.approx(frame.spread.std(), abs=0.04)
    assert (drawn.mostly_zero.dropna() == 0).mean() == pytest.approx(0.8, abs=0.02)
    assert list(drawn.word.value_counts(normalize=True)) == pytest.approx([0.7, 0.2, 0.1], abs=0.02)


def test_draws_depend_on_seed_not_row_order():
    frame = make_incomplete_frame()
    first, second = (fw.DrawingImputer(random_state=seed).fit(frame) for seed in (0, 1))
    pd.testing.assert_frame_equal(first.transform(frame[::-1])[::-1], first.transform(frame))
    assert not first.transform(frame).equals(second.transform(frame))


def test_transform_fills_all_missing_column():
    fitted = fw.DrawingImputer(random_state=0).fit(make_incomplete_frame())
    filled = fitted.transform(make_incomplete_frame(20).assign(word=np.nan, spread=None))
    assert filled.notna().all(axis=None)


def test_object_array_matches_frame():
    filled = fw.DrawingImputer(random_state=0).fit_transform
    np.testing.assert_array_equal(
        filled(make_incomplete_frame().to_numpy()), filled(make_incomplete_frame()).to_numpy()
    )


def test_numeric_state_has_bounded_size():
    fitted = run_job(fw.fit, fw.DrawingImputer(), make_incomplete_frame(20_000), rows=3000)
    assert max(map(len, fitted.values_)) <= 1024


def test_docstring_example_runs():
    assert doctest.testmod(imputer) == (0, 4)
