import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.linear_model import LinearRegression, SGDRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from support.jobs import ONE_EPOCH, run_job

import foldwise as fw
from foldwise.flows.runtime.node_runner import NodeRunner
from foldwise.flows.training.reductions import TreeReduction
from foldwise.storage.hashing.keys import compute_code_fingerprint

PRELUDE = """
import dataclasses, datetime, enum, functools, json, logging, math, os, pathlib, re, sys, time
import numpy as np, pandas as pd, pyarrow.parquet as pq, scipy.special
from sklearn.base import BaseEstimator, TransformerMixin
"""
IMPURE = [
    "value = lambda: open('rate').read()",
    "value = lambda: os.environ['RATE']",
    "value = lambda: os.getenv('RATE')",
    "value = lambda: sys.argv",
    "value = lambda: time.time()",
    "value = lambda: datetime.date.today()",
    "value = lambda: pd.Timestamp('now')",
    "value = lambda: pd.read_csv('rate')",
    "value = lambda: getattr(pd, 'read_' + 'csv')('rate')",
    "value = lambda: np.loadtxt('rate')",
    "value = lambda: np.random.rand()",
    "value = lambda: pq.ParquetDataset('rate')",
    "value = lambda path=pathlib.Path('rate'): path.stat()",
    "value = lambda X: X.eval('x * @os.environ.get')",
    "value = functools.partial(pd.read_parquet)",
    "value = datetime.datetime.now",
    "from numpy import fromfile as f\nvalue = lambda: f('rate')",
    "from os import environ\nvalue = lambda: environ['RATE']",
    "def value():\n  from sqlite3 import connect\n  return connect('rate')",
    "def value():\n  alias = os\n  return alias.getcwd()",
    "helper = functools.cache(lambda: os.getenv('RATE'))\nvalue = lambda: helper()",
    "class Step(BaseEstimator):\n  rate = property(lambda self: os.getenv('RATE'))\nvalue = Step()",
]
PURE = [
    "value = lambda X: np.log1p(X).clip(0, math.pi) + scipy.special.expit(X.open)",
    "value = lambda X: pd.concat([pd.get_dummies(X), pd.to_datetime(X.day).dt.month], axis=1)",
    "pattern = re.compile('a+')\nvalue = lambda text: pattern.findall(json.loads(text))",
    "rates = pd.DataFrame({'a': ['x'], 'b': pd.Timestamp(0, tz='UTC')})\nvalue = lambda: rates",
    "value = lambda X: print(len(X)) or time.sleep(1) or logging.info('done')",
    "@dataclasses.dataclass\nclass Settings: rate: int = 1\nvalue = Settings()",
    "class Size(enum.Enum): ONE = 1\nvalue = Size.ONE",
    "class Step(TransformerMixin, BaseEstimator):\n  def transform(self, X): return X\nvalue = Step()",
]


@pytest.mark.parametrize("program", IMPURE + PURE)
def test_purity_of_program(program):
    scope = {"__name__": "users"}
    exec(PRELUDE + program, scope)
    assert compute_code_fingerprint(scope["value"]).is_pure == (program in PURE)


@pytest.mark.parametrize(
    "estimator", [CountVectorizer(input="filename"), LGBMRegressor(forcedsplits_filename="a.json")]
)
def test_estimator_with_file_parameter_is_impure(estimator):
    assert compute_code_fingerprint(type(estimator)()).is_pure
    assert not compute_code_fingerprint(estimator).is_pure


X = pd.DataFrame({"x": np.random.default_rng(0).normal(size=300)})


def scale_by_environment(X):
    return X * float(os.environ["RATE"])


def scale_by_file(X, path):
    return X * float(Path(path).read_text())


class ConstantRegressor(RegressorMixin, BaseEstimator):
    def fit(self, X, y):
        self.rate_ = float(os.environ["RATE"])
        return self

    def predict(self, X):
        return np.full(len(X), self.rate_)


def fit(pipeline, store, **options):
    return run_job(fw.fit, pipeline, (X, X.x.rename("y")), rows=100, store=store, **options)


def test_second_fit_sees_changed_file_and_environment(tmp_path, monkeypatch):
    steps = [
        FunctionTransformer(scale_by_environment),
        fw.declare_rowwise(
            FunctionTransformer(scale_by_file, kw_args={"path": str(tmp_path / "rate")})
        ),
    ]
    for rate in (1, 10):
        monkeypatch.setenv("RATE", str(rate))
        (tmp_path / "rate").write_text(str(rate))
        assert fit(ConstantRegressor(), tmp_path).rate_ == rate
        for step in steps:
            model = fit(make_pipeline(step, LinearRegression()), tmp_path)
            assert model[-1].coef_ == pytest.approx([1 / rate])


def test_partial_transform_resume_sees_changed_environment(tmp_path, monkeypatch):
    pipeline = make_pipeline(FunctionTransformer(scale_by_environment), SGDRegressor(**ONE_EPOCH))
    original, calls = NodeRunner.run_nodes, []

    def interrupt_third_batch(job, nodes):
        calls.append(nodes)
        if len(calls) == 3:
            raise KeyboardInterrupt
        original(job, nodes)

    monkeypatch.setattr(NodeRunner, "run_nodes", interrupt_third_batch)
    monkeypatch.setenv("RATE", "1")
    with pytest.raises(KeyboardInterrupt):
        fit(pipeline, tmp_path, regime="partial-transform")
    monkeypatch.setenv("RATE", "2")
    resumed, expected = (
        fit(pipeline, store, regime="partial-transform") for store in (tmp_path, tmp_path / "empty")
    )
    assert resumed[-1].coef_ == expected[-1].coef_


def test_stored_rowwise_result_is_not_reused_for_impure_function(tmp_path, monkeypatch):
    def center_tail(X):
        return X - (X > 2.1) * X.mean() * float(os.environ["RATE"])

    pipeline = make_pipeline(FunctionTransformer(center_tail), LinearRegression())
    monkeypatch.setenv("RATE", "0")
    fit(pipeline, tmp_path, collect=False)
    monkeypatch.setenv("RATE", "1")
    with pytest.raises(fw.BudgetError, match="depends on the other rows"):
        fit(pipeline, tmp_path, collect=False)


def test_pure_function_reuses_results(tmp_path, monkeypatch):
    pipeline = make_pipeline(FunctionTransformer(lambda X: np.exp(X) / 2), LinearRegression())
    expected = fit(pipeline, tmp_path)

    def assert_no_inputs(reduction, inputs):
        assert not inputs, "a stored summary was computed again"

    monkeypatch.setattr(TreeReduction, "train", assert_no_inputs)
    assert fit(pipeline, tmp_path)[-1].coef_ == expected[-1].coef_
