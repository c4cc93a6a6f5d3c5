"""Invalid arguments raise a one-line error that names the cause, before training starts."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.linear_model import (
    LogisticRegression,
    PoissonRegressor,
    Ridge,
    RidgeClassifier,
    SGDClassifier,
)
from sklearn.model_selection import KFold
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    OneHotEncoder,
    OrdinalEncoder,
    StandardScaler,
)
from sklearn.tree import DecisionTreeRegressor
from support.jobs import FEATURES, make_preprocessed_pipeline, run_job
from support.tables import NUMERIC_COLUMNS, make_table_subset

import foldwise as fw
from foldwise.flows.data.dataset import Dataset
from foldwise.flows.runtime.budget import MemoryBudget

FRAME = make_table_subset(FEATURES, "label")


def build_nested_pipeline(depth):
    return Pipeline([("inner", build_nested_pipeline(depth - 1))]) if depth else StandardScaler()


@pytest.mark.parametrize(
    ("pipeline", "data", "kwargs", "message"),
    [
        (Ridge(), "nowhere/*.csv", {}, "nowhere"),
        (Ridge(), FRAME, {"target": "lable"}, "no target column 'lable'; did you mean 'label'"),
        (Ridge(), FRAME, {"target": "LABEL"}, "did you mean 'label'"),
        (Ridge(), FRAME, {"target": None}, "Ridge needs a target"),
        (Ridge(), FRAME, {"target": FRAME.label}, r"pass arrays as \(X, y\)"),
        (Ridge(), FRAME, {"memory": "20MB"}, r"budget of 20 MB is too small.*at least \d+"),
        (Ridge(), FRAME, {"memory": "plenty"}, "not a size"),
        (Ridge(), FRAME, {"priority": "fast"}, "priority='fast' is not one of"),
        (Ridge(), FRAME, {"sample_weight": "wieght"}, "no column 'wieght'"),
        (Ridge(), FRAME, {"sample_weight": "gapped"}, "weights in 'gapped' must be finite"),
        (
            make_preprocessed_pipeline(KNeighborsClassifier()),
            FRAME.assign(w=1),
            {"sample_weight": "w"},
            "Classifier. takes no weights",
        ),
        (Ridge(), FRAME[:0], {}, "no rows"),
        (Ridge(), FRAME.assign(label=np.nan), {}, "no rows"),
        (Ridge(), FRAME[["label"]], {}, "no columns besides the target"),
        ("ridge", FRAME, {}, "not a scikit-learn estimator"),
        (RidgeClassifier(), FRAME[["colour", "label"]], {}, "Column 'colour' is not numeric"),
        (
            StandardScaler(),
            FRAME[[*NUMERIC_COLUMNS, "label"]].replace(FRAME.normal[300], np.inf),
            {},
            "'normal'.*infinite",
        ),
        (build_nested_pipeline(40), FRAME, {}, "nested more than 32"),
        (
            Pipeline([(str(index), StandardScaler()) for index in range(130)]),
            FRAME,
            {},
            "more than 128 steps",
        ),
    ],
)
def test_invalid_argument_raises_one_line_error(pipeline, data, kwargs, message):
    with pytest.raises(fw.FoldwiseError, match=message) as error_info:
        run_job(fw.fit, pipeline, data, **{"target": "label", **kwargs})
    assert "\n" not in str(error_info.value)


MIXED = FRAME[NUMERIC_COLUMNS].assign(bad=np.resize(["p", "q"], len(FRAME)), y=FRAME.index % 2)
DAYS = pd.date_range("2020", periods=len(FRAME))


def build_passthrough_pipeline(last, first=None):
    """Return a pipeline in which the last column reaches `last` without its name."""
    branch = (first or StandardScaler(), NUMERIC_COLUMNS[1:2])
    return make_pipeline(make_column_transformer(branch, remainder="passthrough"), last)


@pytest.mark.parametrize("bad", [MIXED.bad, DAYS], ids=["text", "date"])
@pytest.mark.parametrize(
    ("pipeline", "step", "kwargs"),
    [
        (make_pipeline(StandardScaler(), LogisticRegression()), "standardscaler", {}),
        (make_pipeline(SimpleImputer(), Ridge()), "simpleimputer", {}),
        (make_pipeline(KNeighborsClassifier()), "kneighborsclassifier", {}),
        (make_pipeline(FunctionTransformer(np.exp), Ridge()), "functiontransformer", {}),
        (build_passthrough_pipeline(Ridge()), "ridge", {}),
        (build_passthrough_pipeline(RandomForestClassifier()), "randomforestclassifier", {}),
        (
            build_passthrough_pipeline(Ridge(), KBinsDiscretizer(100, strategy="uniform")),
            "columntransformer",
            {},
        ),
        (
            build_passthrough_pipeline(SGDClassifier()),
            "sgdclassifier",
            {"regime": "partial-transform"},
        ),
    ],
)
def test_non_numeric_column_error_names_column_and_step(pipeline, step, kwargs, bad):
    with pytest.raises(fw.DataError, match=f"^Step '{step}' .*: Column 'bad' is not numeric"):
        run_job(fw.fit, pipeline, MIXED.assign(bad=bad), target="y", **kwargs)


def test_non_numeric_error_names_late_and_multiple_columns():
    late = MIXED.assign(bad=["1"] * (len(MIXED) - 1) + ["n/a"])
    with pytest.raises(fw.DataError, match=r"Column 'bad' is not numeric .*'n/a'"):
        run_job(fw.fit, KNeighborsClassifier(), late, target="y", rows=100)
    with_categories = pd.concat([FRAME.colour.astype("category"), MIXED], axis=1)
    with pytest.raises(fw.DataError, match="Column 'bad' is not numeric"):
        run_job(fw.fit, HistGradientBoostingClassifier(), with_categories, target="y")
    with pytest.raises(fw.DataError, match="Columns 'bad', 'day' are not numeric"):
        run_job(fw.fit, KNeighborsClassifier(), MIXED.assign(bad=DAYS, day=DAYS), target="y")


@pytest.mark.parametrize("last", [Ridge(), PoissonRegressor()])
def test_invalid_target_error_names_consuming_step(last):
    prefix = f"^Step '{type(last).__name__.lower()}' .*: The target 'label'"
    with pytest.raises(fw.DataError, match=f"{prefix} is not numeric"):
        run_job(fw.fit, make_preprocessed_pipeline(last), FRAME, target="label")
    infinite = FRAME.assign(label=np.where(FRAME.index == 300, np.inf, 1))
    with pytest.raises(fw.DataError, match=f"{prefix} holds a missing or infinite value"):
        run_job(fw.fit, make_preprocessed_pipeline(last), infinite, target="label")


def test_text_target_error_for_in_memory_fit():
    with pytest.raises(fw.DataError, match=r"The target 'label' is not numeric.*use a classifier"):
        run_job(fw.fit, make_preprocessed_pipeline(DecisionTreeRegressor()), FRAME, target="label")


def test_in_memory_step_error_mentions_collect():
    with pytest.raises(fw.BudgetError, match="in memory, which collect=False forbids"):
        run_job(
            fw.fit,
            make_preprocessed_pipeline(KNeighborsClassifier()),
            FRAME,
            target="label",
            collect=False,
        )


def test_scaler_rejects_zero_weights_and_accepts_all_missing():
    frame = FRAME[NUMERIC_COLUMNS].assign(w=0.0)
    with pytest.raises(fw.DataError, match="weight of zero"):
        run_job(fw.fit, StandardScaler(), frame, sample_weight="w")
    empty = pd.DataFrame({"x": [np.nan] * 3, "w": 1.0})
    assert np.isnan(run_job(fw.fit, StandardScaler(), empty, sample_weight="w").mean_).all()


def test_library_error_names_step():
    branch = (OneHotEncoder(categories=[["mauve"]]), ["colour"])
    pipeline = make_pipeline(make_column_transformer(branch), RidgeClassifier())
    with pytest.raises(ValueError, match=r"(?s)unknown.*step 'columntransformer__onehotencoder'"):
        run_job(fw.fit, pipeline, FRAME, target="label")
    with pytest.raises(TypeError, match=r"'delimiter' is not a keyword.*foldwise.read"):
        run_job(fw.fit, pipeline, FRAME, target="label", delimiter=";")


def test_predict_requires_fitted_model_and_input_columns():
    with pytest.raises(NotFittedError):
        run_job(fw.predict, Ridge(), FRAME)
    model = run_job(
        fw.fit,
        make_preprocessed_pipeline(RidgeClassifier()),
        FRAME.assign(unused=1),
        target="label",
    )
    assert len(run_job(fw.predict, model, FRAME)) == len(FRAME)
    with pytest.raises(fw.DataError, match="no input column 'city'"):
        run_job(fw.predict, model, FRAME.drop(columns="city"))
    with pytest.raises(fw.FoldwiseError, match="has no predict_proba"):
        run_job(fw.predict, model, FRAME, method="predict_proba")
    with pytest.raises(fw.FoldwiseError, match="name their column with target="):
        run_job(fw.score, model, FRAME)


def test_invalid_cv_arguments():
    pipeline, frame = (
        make_preprocessed_pipeline(RidgeClassifier()),
        FRAME.assign(group=FRAME.index % 9),
    )
    with pytest.raises(fw.FoldwiseError, match=r"write KFold\(\)"):
        run_job(fw.cross_val_score, pipeline, frame, target="label", cv=KFold)
    with pytest.warns(UserWarning, match="KFold ignores groups="):
        run_job(fw.cross_val_score, pipeline, frame, target="label", cv=KFold(2), groups="group")
    options = {"cv": fw.HashedKFold(12), "groups": "group", "error_score": "raise"}
    with pytest.raises(
        fw.DataError, match=r"a fold has no rows with n_splits=\d+\. Decrease n_splits"
    ):
        run_job(fw.cross_val_score, pipeline, frame, target="label", **options)


def test_check_operator_rejects_estimator_without_operator():
    with pytest.raises(AssertionError, match="KNeighborsClassifier has no operator"):
        fw.check_operator(
            KNeighborsClassifier(), FRAME[[*NUMERIC_COLUMNS, "label"]], target="label"
        )


def test_oversized_in_memory_step_raises_before_full_scan(monkeypatch):
    frame, scanned = pd.concat([FRAME] * 100), []
    scan = Dataset.scan_batch
    monkeypatch.setattr(MemoryBudget, "step_limit", 5_000_000)
    monkeypatch.setattr(
        Dataset,
        "scan_batch",
        lambda *args, **kwargs: scanned.append(len(batch := scan(*args, **kwargs))) or batch,
    )
    message = r"'kneighborsclassifier' .*: it can only be fitted in memory.*40,000 rows"
    with pytest.raises(fw.BudgetError, match=message):
        run_job(fw.fit, make_preprocessed_pipeline(KNeighborsClassifier()), frame, target="label")
    assert max(scanned) == 1000  # the head
    with pytest.raises(fw.BudgetError, match=message):
        run_job(
            fw.fit,
            make_preprocessed_pipeline(KNeighborsClassifier()),
            iter([FRAME] * 100),
            target="label",
        )


@pytest.mark.parametrize("encoder", [OneHotEncoder(), OrdinalEncoder()])
def test_unbounded_state_error_names_column(monkeypatch, encoder):
    frame = pd.DataFrame(
        {"kind": ["a", "b"] * 20_000, "order": [f"order {row}" for row in range(40_000)]}
    )
    monkeypatch.setattr(MemoryBudget, "step_limit", 2_000_000)
    with pytest.raises(fw.BudgetError, match=r"Encoder\): the summary of column 'order'"):
        run_job(
            fw.fit, make_pipeline(SimpleImputer(strategy="constant"), encoder), frame, rows=5000
        )
