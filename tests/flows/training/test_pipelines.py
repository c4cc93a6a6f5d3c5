"""Any nesting of pipelines gives scikit-learn's result."""

import pickle

import numpy as np
import pyarrow as pa
import pytest
import sklearn
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.compose import ColumnTransformer, make_column_selector, make_column_transformer
from sklearn.ensemble import RandomForestClassifier
from sklearn.feature_selection import SelectKBest, mutual_info_classif
from sklearn.frozen import FrozenEstimator
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import Ridge, RidgeClassifier, SGDClassifier
from sklearn.manifold import Isomap
from sklearn.pipeline import FeatureUnion, Pipeline, make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)
from sklearn.tree import DecisionTreeClassifier
from support.jobs import (
    FEATURES,
    ONE_EPOCH,
    call_without_warnings,
    make_preprocessed_pipeline,
    run_job,
)
from support.tables import (
    NULLABLE_COLUMNS,
    NUMERIC_COLUMNS,
    TEXT_COLUMNS,
    load_flights,
    make_table,
    make_table_subset,
)

import foldwise as fw
from foldwise.backends.columnar import batch
from foldwise.flows.api.check_operator import assert_close
from foldwise.storage.hashing.keys import compute_fingerprint

FRAME = make_table_subset(FEATURES, "label")
X, Y = FRAME[FEATURES], FRAME.label


def make_dense_encoder():
    return OneHotEncoder(sparse_output=False)


TRANSFORMERS = {
    "names": make_column_transformer(
        (StandardScaler(), NUMERIC_COLUMNS), (OneHotEncoder(), TEXT_COLUMNS)
    ),
    "positions": make_column_transformer((StandardScaler(), [0, -3]), (OrdinalEncoder(), [6])),
    "slices": make_column_transformer(
        (MinMaxScaler(), slice(0, 2)), (SimpleImputer(), slice("gapped", "late"))
    ),
    "mask": make_column_transformer((StandardScaler(), np.arange(8) < 3)),
    "selectors": make_column_transformer(
        (SimpleImputer(), make_column_selector(dtype_include="number")),
        (make_dense_encoder(), make_column_selector("^c.[lt]")),
    ),
    "function of names": make_column_transformer(
        (StandardScaler(), lambda X: [name for name in X if name[0] == "n"])
    ),
    "one column": make_column_transformer(
        (FunctionTransformer(lambda x: x.str.len().to_frame()), "colour")
    ),
    "remainder passed": make_column_transformer(
        (OneHotEncoder(), TEXT_COLUMNS), remainder="passthrough"
    ),
    "remainder fitted": make_column_transformer(
        ("drop", TEXT_COLUMNS), (MinMaxScaler(), ["count"]), remainder=SimpleImputer()
    ),
    "text passed": make_column_transformer(
        (StandardScaler(), NUMERIC_COLUMNS), remainder="passthrough"
    ),
    "no remainder": make_column_transformer(("passthrough", FEATURES), remainder=StandardScaler()),
    "empty choice": make_column_transformer(
        (make_pipeline(SimpleImputer(), MinMaxScaler()), []), ("passthrough", NUMERIC_COLUMNS)
    ),
    "weights": ColumnTransformer(
        [("a", "passthrough", NUMERIC_COLUMNS), ("b", OneHotEncoder(), TEXT_COLUMNS)],
        transformer_weights={"a": 3, "b": 0.5},
    ),
    "pandas": make_column_transformer(
        (make_dense_encoder(), TEXT_COLUMNS), remainder="passthrough"
    ).set_output(transform="pandas"),
    "named after pandas": make_pipeline(
        make_column_transformer(
            (SimpleImputer(), NULLABLE_COLUMNS),
            remainder="passthrough",
            verbose_feature_names_out=False,
        ),
        make_column_transformer(
            (StandardScaler(), ["gapped", "count"]), (make_dense_encoder(), ["city"])
        ),
    ).set_output(transform="pandas"),
    "positions after objects": make_pipeline(
        SimpleImputer(strategy="most_frequent"),
        make_column_transformer((OrdinalEncoder(), [6, 7]), remainder=StandardScaler()),
    ),
    "positions after sparse": make_pipeline(
        make_column_transformer((OneHotEncoder(), TEXT_COLUMNS)),
        make_column_transformer((StandardScaler(with_mean=False), [0, 3, 5])),
    ),
    "union": make_pipeline(
        make_column_transformer(("passthrough", NUMERIC_COLUMNS)),
        FeatureUnion(
            [("a", StandardScaler()), ("b", "passthrough"), ("c", "drop"), ("d", SelectKBest(k=1))],
            transformer_weights={"d": 2},
        ),
    ),
    "sparse union": make_union(
        make_column_transformer((OneHotEncoder(), TEXT_COLUMNS)),
        make_column_transformer((MinMaxScaler(), NUMERIC_COLUMNS)),
    ),
    "nested": make_column_transformer(
        (
            make_union(
                make_pipeline(SimpleImputer(), make_column_transformer((MinMaxScaler(), [1]))),
                SimpleImputer(),
            ),
            NULLABLE_COLUMNS,
        ),
        (
            Pipeline([("nothing", None), ("also", "passthrough"), ("code", OrdinalEncoder())]),
            TEXT_COLUMNS,
        ),
    ),
    "frozen": make_column_transformer(
        (FrozenEstimator(make_preprocessed_pipeline().fit(make_table(seed=5)[FEATURES])), FEATURES)
    ),
}


@pytest.mark.parametrize("name", TRANSFORMERS)
@pytest.mark.usefixtures("one_worker")
def test_compositions(name):
    transformer = TRANSFORMERS[name]
    expected_model = clone(transformer)
    expected = expected_model.fit_transform(X, Y)
    for rows in (61, 400):
        fitted = run_job(fw.fit, transformer, FRAME, target="label", rows=rows, collect=False)
        assert_close(fitted.transform(X), expected, 1e-9, "own transform")
        assert_close(run_job(fw.transform, fitted, FRAME, rows=rows), expected, 1e-9, "transform")
        assert compute_fingerprint(clone(fitted)) == compute_fingerprint(clone(expected_model))
    assert_close(
        run_job(fw.transform, expected_model, FRAME[FEATURES[::-1]], rows=90),
        expected,
        1e-9,
        "foreign model",
    )
    if name != "one column":
        assert (
            fitted.get_feature_names_out().tolist()
            == expected_model.get_feature_names_out().tolist()
        )


class CountingClassifier(ClassifierMixin, BaseEstimator):
    """A third-party incremental classifier."""

    def fit(self, X, y):
        return self.partial_fit(X, y, np.unique(y))

    def partial_fit(self, X, y, classes):
        self.classes_, self.seen_ = classes, getattr(self, "seen_", 0) + len(y)
        return self


PREDICTORS = {
    "ridge": make_preprocessed_pipeline(RidgeClassifier()),
    "paper's RQ1": make_preprocessed_pipeline(
        SelectKBest(k=4), SGDClassifier(**ONE_EPOCH), encoder=OrdinalEncoder()
    ),
    "forest": make_preprocessed_pipeline(RandomForestClassifier(5, random_state=0)),
    "own fit_transform": make_preprocessed_pipeline(
        Isomap(eigen_solver="dense"), RidgeClassifier()
    ),
    "unknown option": make_preprocessed_pipeline(
        SelectKBest(lambda X, y: mutual_info_classif(X, y, random_state=0), k=3), RidgeClassifier()
    ),
    "unknown step": make_pipeline(
        make_column_transformer((KNNImputer(), NUMERIC_COLUMNS + NULLABLE_COLUMNS)),
        RidgeClassifier(),
    ),
    "choice by values": make_pipeline(
        make_column_transformer(
            (
                SimpleImputer(),
                lambda X: X.columns[(X.isna().mean() > 0.3) & (X.isna().mean() < 0.9)],
            )
        ),
        DecisionTreeClassifier(random_state=0),
    ),
}


@pytest.mark.parametrize("rows", [87, 400])
@pytest.mark.parametrize("name", PREDICTORS)
def test_predictors(name, rows):
    fitted = run_job(fw.fit, PREDICTORS[name], FRAME, target="label", rows=rows)
    expected_model = clone(PREDICTORS[name]).fit(X, Y)
    method = "predict_proba" if hasattr(expected_model, "predict_proba") else "decision_function"
    assert_close(getattr(fitted, method)(X), getattr(expected_model, method)(X), 1e-7, name)
    assert_close(
        run_job(fw.predict, fitted, X, rows=rows, method=method),
        getattr(expected_model, method)(X),
        1e-7,
        name,
    )
    assert (
        run_job(fw.predict, fitted, FRAME, rows=rows).tolist() == expected_model.predict(X).tolist()
    )


def test_subclass_bypasses_parent_operator():
    class DoublingScaler(StandardScaler):
        def fit(self, X, y=None):
            return super().fit(2 * X)

    fitted = run_job(fw.fit, DoublingScaler(), FRAME[NUMERIC_COLUMNS], rows=50)
    assert fitted.mean_ == pytest.approx(2 * FRAME[NUMERIC_COLUMNS].mean())


def test_incremental_classifier_receives_all_classes():
    fitted = run_job(
        fw.fit,
        CountingClassifier(),
        FRAME.sort_values("label"),
        target="label",
        rows=50,
        collect=False,
    )
    assert (fitted.classes_.tolist(), fitted.seen_) == (["high", "low", "mid"], len(FRAME))
    assert fw.last_report().steps[0].fidelity == "sequential"


def test_all_input_types_give_same_model(tmp_path):
    FRAME.to_csv(tmp_path / "all.csv", index=False)
    (tmp_path / "parts").mkdir()
    for start in range(0, 400, 150):
        FRAME[start : start + 150].to_parquet(
            tmp_path / "parts" / f"{start:03}.parquet", index=False
        )
    pairs = ((X[start : start + 90], Y[start : start + 90]) for start in range(0, 400, 90))
    expected = make_preprocessed_pipeline(RidgeClassifier()).fit(X, Y)[-1].coef_
    for data in (
        tmp_path / "all.csv",
        tmp_path / "parts",
        f"{tmp_path}/parts/*",
        pa.table(FRAME),
        (X, Y),
        pairs,
    ):
        target = None if data is pairs or isinstance(data, tuple) else "label"
        assert run_job(fw.fit, make_preprocessed_pipeline(RidgeClassifier()), data, target=target)[
            -1
        ].coef_ == pytest.approx(expected, 1e-7)


def test_arrays():
    pipeline = make_pipeline(
        make_column_transformer((SimpleImputer(), [4]), (OneHotEncoder(), [2])), RidgeClassifier()
    )
    numbers = FRAME[NUMERIC_COLUMNS + NULLABLE_COLUMNS].to_numpy()
    fitted = run_job(fw.fit, pipeline, (numbers, Y.to_numpy()), rows=70)
    assert not hasattr(fitted, "feature_names_in_")
    assert (
        run_job(fw.predict, fitted, numbers, rows=70).tolist()
        == pipeline.fit(numbers, Y).predict(numbers).tolist()
    )


def test_flights_with_missing_targets_match_scikit_learn():
    frame = load_flights()[["dep_delay", "air_time", "distance", "carrier", "dest", "arr_delay"]][
        ::5
    ]
    encode = make_column_transformer(
        (OneHotEncoder(), ["carrier", "dest"]), remainder=SimpleImputer(), sparse_threshold=0
    )
    fitted = run_job(
        fw.fit, pipeline := make_pipeline(encode, Ridge()), frame, target="arr_delay", rows=9000
    )
    labeled = frame.dropna(subset="arr_delay")
    assert_close(
        fitted[-1].coef_,
        pipeline.fit(labeled.iloc[:, :-1], labeled.arr_delay)[-1].coef_,
        1e-7,
        "coef_",
    )
    assert (fw.last_report().rows, fw.last_report().rows_without_target) == (
        len(labeled),
        len(frame) - len(labeled),
    )


@pytest.mark.parametrize("last", [RidgeClassifier(), SGDClassifier(**ONE_EPOCH)])
@pytest.mark.parametrize("fuse", [True, False])
def test_wide_output_is_processed_in_slices(monkeypatch, last, fuse):
    monkeypatch.setattr(batch, "MAX_MATERIALIZED_ELEMENTS", 500)
    monkeypatch.setattr(batch, "SLICE_ELEMENTS", 200)
    pipeline = make_preprocessed_pipeline(MinMaxScaler(), last)
    fitted = run_job(fw.fit, pipeline, FRAME, target="label", rows=150, algebra=False, fuse=fuse)
    expected = pipeline.fit(X, Y).decision_function(X)
    assert_close(
        run_job(fw.predict, fitted, X, rows=150, method="decision_function"),
        expected,
        1e-7,
        "scores",
    )


def test_global_output_config_reaches_workers():
    pipeline = make_pipeline(SimpleImputer(), make_column_transformer((StandardScaler(), ["late"])))
    with sklearn.config_context(transform_output="pandas"):
        fitted = run_job(fw.fit, pipeline, FRAME[NULLABLE_COLUMNS], rows=50)
        assert_close(
            run_job(fw.transform, fitted, FRAME, rows=50),
            pipeline.fit_transform(FRAME[NULLABLE_COLUMNS]),
            1e-9,
            "frame",
        )


def test_jobs_do_not_mutate_arguments():
    pipeline = make_preprocessed_pipeline(
        SGDClassifier(**ONE_EPOCH), scaler=StandardScaler(copy=False)
    )
    frame = FRAME.copy()
    original = pickle.dumps(pipeline)
    first = run_job(fw.fit, pipeline, frame, target="label", rows=90)
    saved = pickle.dumps(first)
    run_job(fw.predict, first, frame, rows=90)
    second = run_job(fw.fit, first, frame, target="label", rows=90)
    assert (pickle.dumps(pipeline), pickle.dumps(first)) == (original, saved)
    assert frame.equals(FRAME)
    assert (second[-1].t_, second[-1].coef_.tolist()) == (first[-1].t_, first[-1].coef_.tolist())


def test_weights_reach_all_supporting_steps():
    frame = make_table_subset(NUMERIC_COLUMNS, "amount", "weight")
    pipeline = make_pipeline(StandardScaler(), MinMaxScaler(), Ridge(20))
    call_without_warnings(
        fw.check_operator, pipeline, frame, target="amount", sample_weight="weight"
    )


def test_unseeded_identical_steps_use_different_seeds():
    X = np.random.default_rng(0).normal(size=(30, 2))
    union = run_job(fw.fit, make_union(RBFSampler(n_components=3), RBFSampler(n_components=3)), X)
    left, right = np.hsplit(union.transform(X), 2)
    assert not np.allclose(left, right)
