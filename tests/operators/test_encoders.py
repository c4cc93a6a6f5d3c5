import pickle

import category_encoders as ce
import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, SGDClassifier, SGDRegressor
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import TargetEncoder
from support.operators import Case, check_case, check_scores, fit_in_batches, format_case_id
from support.tables import TEXT_COLUMNS, make_table, make_table_subset

import foldwise as fw
from foldwise.backends.columnar import batch as batches
from foldwise.backends.columnar import features
from foldwise.backends.columnar.table import Table
from foldwise.flows.api.check_operator import assert_close
from foldwise.flows.runtime.budget import MemoryBudget
from foldwise.monoids.operator import FitContext
from foldwise.monoids.registry import create_operator
from foldwise.monoids.requests import FullDataRequest, run_generator

MIXED = ["normal", *TEXT_COLUMNS]
CODES = ["count", "late", "city"]
NAN = {"handle_missing": "return_nan", "handle_unknown": "return_nan"}
NOISE = {"randomized": True, "random_state": 3}
PAIR = {"composite_cols": [("colour", "city")]}
HIERARCHY = {"colour": {"warm": ("red", "amber"), "cold": ("green", "blue")}}
MAPPING = [{"col": "colour", "mapping": {"red": 5, "green": 7}}]
SHUFFLED = KFold(3, shuffle=True, random_state=0)
STRATIFIED = StratifiedKFold(4, shuffle=True, random_state=1)

CASES = [
    Case(ce.OrdinalEncoder(), MIXED),
    Case(ce.OrdinalEncoder(cols=CODES, index_start=0, **NAN), CODES),
    Case(
        ce.OrdinalEncoder(mapping=MAPPING, handle_unknown=lambda value, _: len(value)), ["colour"]
    ),
    Case(ce.OrdinalEncoder(min_group_size=8, return_df=False), MIXED),
    Case(ce.OneHotEncoder(use_cat_names=True), MIXED),
    Case(ce.OneHotEncoder(handle_unknown="indicator", drop_invariant=True), TEXT_COLUMNS),
    Case(ce.OneHotEncoder(min_group_size=0.03, handle_missing="return_nan"), ["city"]),
    Case(ce.BinaryEncoder(), MIXED),
    Case(ce.BaseNEncoder(base=3, cols=CODES, handle_missing="indicator"), CODES),
    Case(ce.CountEncoder(), MIXED),
    Case(ce.CountEncoder(normalize=True, min_group_size=6, min_group_name="rare"), TEXT_COLUMNS),
    Case(ce.CountEncoder(cols=CODES, **NAN), CODES),
    Case(ce.HashingEncoder(), MIXED),
    Case(ce.HashingEncoder(cols=["count", "late"], hash_method="sha1", n_components=5), CODES),
    Case(ce.HashingEncoder(n_components=32, drop_invariant=True, min_group_size=9), MIXED),
    Case(make_pipeline(SimpleImputer(strategy="constant"), ce.HashingEncoder()), CODES[::2]),
    Case(ce.TargetEncoder(), MIXED, "amount"),
    Case(ce.TargetEncoder(cols=CODES, smoothing=2, min_samples_leaf=3, **NAN), CODES, "label"),
    Case(ce.TargetEncoder(cols=["colour"], hierarchy=HIERARCHY, smoothing=90), MIXED, "amount"),
    Case(ce.TargetEncoder(min_group_size=4, keep_components=True, **PAIR), MIXED, "binary"),
    Case(
        make_pipeline(SimpleImputer(strategy="constant"), ce.TargetEncoder()), TEXT_COLUMNS, "count"
    ),
    Case(ce.MEstimateEncoder(m=4), MIXED, "count"),
    Case(ce.MEstimateEncoder(cols=["normal", "city"], **NOISE), MIXED, "amount"),
    Case(ce.WOEEncoder(regularization=0.5, **NOISE), MIXED, "binary"),
    Case(ce.JamesSteinEncoder(), MIXED, "amount"),
    Case(ce.JamesSteinEncoder(model="pooled"), TEXT_COLUMNS, "amount"),
    Case(ce.JamesSteinEncoder(model="beta"), TEXT_COLUMNS, "binary"),
    Case(ce.JamesSteinEncoder(model="binary"), TEXT_COLUMNS, "binary"),
    Case(ce.LeaveOneOutEncoder(), MIXED, "amount"),
    Case(ce.LeaveOneOutEncoder(cols=CODES, sigma=0.1, random_state=0, **NAN), CODES, "label"),
    Case(ce.LeaveOneOutEncoder(min_group_size=5, **PAIR), MIXED, "binary"),
    Case(ce.CatBoostEncoder(), MIXED, "amount"),
    Case(ce.CatBoostEncoder(cols=CODES, a=3, sigma=0.1, random_state=0, **NAN), CODES, "binary"),
    Case(ce.CatBoostEncoder(min_group_size=5, return_df=False), MIXED, "count"),
    Case(TargetEncoder(cv=SHUFFLED), CODES, "amount"),
    Case(TargetEncoder(cv=STRATIFIED).set_output(transform="pandas"), TEXT_COLUMNS, "label"),
    Case(TargetEncoder(smooth=3.0, random_state=2), TEXT_COLUMNS, "binary"),
    Case(TargetEncoder(smooth=0.0, shuffle=False, target_type="continuous"), TEXT_COLUMNS, "count"),
    Case(TargetEncoder(cv=3, random_state=0), TEXT_COLUMNS, "count"),
    Case(TargetEncoder(categories=[["red", "blue", "pink"]], cv=KFold()), ["colour"], "amount"),
]
CROSS_FITTED = [
    ce.MEstimateEncoder(**NOISE),
    ce.LeaveOneOutEncoder(),
    ce.CatBoostEncoder(sigma=0.1, random_state=0),
    TargetEncoder(cv=SHUFFLED),
]


def run_operator(estimator, parts, memory_limit):
    """Run an operator directly, so that a test can set its memory limit and call its kernel."""

    def resolve(request):
        if isinstance(request, FullDataRequest):
            return request.function(parts)
        return request.to_monoid(batches.stack(parts))

    return run_generator(
        create_operator(estimator).learn(
            FitContext(parts[0], memory_limit, column_names=TEXT_COLUMNS)
        ),
        resolve,
    )


def make_batches(frame, count):
    """Return `count` batches with non-consecutive row IDs, like the training rows of a fold."""
    return [
        batches.Batch(
            Table.from_pandas(part[TEXT_COLUMNS]),
            batches.make_row_ids(index, 2 * len(part))[::2],
            Table.from_pandas(part.amount),
        )
        for index, (_, part) in enumerate(frame.groupby(frame.index * count // len(frame)))
    ]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_operator_matches_library(case):
    check_case(case)


@pytest.mark.parametrize(
    "encoder", [ce.BinaryEncoder(), ce.HashingEncoder(), ce.CatBoostEncoder()], ids=repr
)
def test_text_of_any_dtype(encoder):
    city = make_table().city
    frame = make_table_subset([], "amount").assign(
        **{dtype: city.astype(dtype) for dtype in ("object", "category", "string")}
    )
    fw.check_operator(encoder, frame, target="amount", batch_counts=[3])


@pytest.mark.parametrize(
    "encoder", [ce.CountEncoder(), ce.HashingEncoder(), *CROSS_FITTED[1:]], ids=repr
)
def test_none_and_nan_in_same_column(encoder):
    x = pd.Series(["a", None, np.nan, "b", None, "a", "a", np.nan, "b"], dtype=object)
    frame = pd.DataFrame({"x": x, "y": np.sqrt(np.arange(9))})
    fw.check_operator(encoder, frame, target="y", batch_counts=[5])


@pytest.mark.parametrize("rows", [1, 2, 5])
def test_ordinal_codes_follow_first_appearance(rows):
    frame = pd.DataFrame({"x": ["m", np.nan, "z", "m", "b", "a"]})
    codes = fit_in_batches(ce.OrdinalEncoder(), frame, rows=rows).transform(frame)
    assert codes.x.tolist() == [1, 5, 2, 1, 3, 4]


def test_ordered_categorical_preserves_order():
    sizes = pd.Categorical(["L", "S", "M", "S"] * 2, ["XS", "S", "M", "L"], ordered=True)
    fw.check_operator(ce.OrdinalEncoder(), pd.DataFrame({"size": sizes}), batch_counts=[4])


def test_boolean_and_date_categories():
    days = pd.date_range("2020-01-01", periods=3).repeat(4)
    frame = pd.DataFrame({"flag": [True, False] * 6, "day": days, "y": np.sqrt(np.arange(12))})
    for encoder_class in (ce.OrdinalEncoder, ce.HashingEncoder, ce.LeaveOneOutEncoder):
        fw.check_operator(encoder_class(cols="all"), frame, target="y", batch_counts=[3])


def test_target_far_from_zero():
    frame = make_table_subset(TEXT_COLUMNS, "amount").assign(
        amount=lambda data: data.amount + 1.7e9
    )
    fitted = fit_in_batches(ce.JamesSteinEncoder(), frame, "amount")
    expected = (
        ce.JamesSteinEncoder()
        .fit(frame[TEXT_COLUMNS], frame.amount - 1.7e9)
        .transform(frame[TEXT_COLUMNS])
    )
    np.testing.assert_allclose(fitted.transform(frame[TEXT_COLUMNS]) - 1.7e9, expected, atol=1e-5)


@pytest.mark.parametrize(
    "encoder",
    [
        ce.OrdinalEncoder(),
        ce.OneHotEncoder(handle_unknown="indicator"),
        ce.CountEncoder(handle_unknown=-3),
        ce.TargetEncoder(handle_unknown="return_nan", **PAIR),
        TargetEncoder(),
    ],
    ids=repr,
)
def test_values_first_seen_in_new_data(encoder):
    frame, new = make_table_subset(TEXT_COLUMNS, "amount"), make_table_subset(TEXT_COLUMNS, seed=1)
    new.loc[::9, "colour"], new.loc[5::50, "colour"] = "pink", np.nan
    fitted = fit_in_batches(encoder, frame, "amount")
    output = fw.transform(fitted, fw.read(new, batch_rows=90), orchestrate=False)
    expected = clone(encoder).fit(frame[TEXT_COLUMNS], frame.amount).transform(new)
    np.testing.assert_allclose(np.asarray(output), np.asarray(expected))
    assert b"foldwise." not in pickle.dumps(fitted)


@pytest.mark.parametrize("encoder", CROSS_FITTED, ids=repr)
def test_training_kernel_on_row_subset(encoder):
    frame = make_table_subset(TEXT_COLUMNS, "amount", rows=40_000)
    parts = make_batches(frame, 3)
    kernel = pickle.loads(pickle.dumps(run_operator(encoder, parts, 10**8).training_kernel))
    rows = np.random.default_rng(0).permutation(len(frame))[:500]
    expected = np.asarray(clone(encoder).fit_transform(frame[TEXT_COLUMNS], frame.amount))[rows]
    output = features.to_numeric_matrix(kernel(batches.stack(parts).take(rows)))
    assert_close(output, expected, 1e-9, "fit_transform")


def test_catboost_with_low_memory_limit():
    parts = make_batches(make_table_subset(TEXT_COLUMNS, "amount", rows=4000), 4)
    small_budget, large_budget = (
        run_operator(ce.CatBoostEncoder(), parts, memory_limit).training_kernel
        for memory_limit in (50_000, 10**8)
    )
    for part in parts:
        assert np.array_equal(
            features.to_numeric_matrix(small_budget(part)),
            features.to_numeric_matrix(large_budget(part)),
        )
    with pytest.raises(fw.BudgetError, match="'city' are too many to be shuffled"):
        small_budget(parts[0].take(slice(5)))


def test_shuffled_sgd_trains_on_cross_fitted_codes():
    """`transform` would leak each row's target to the model through the `id` column."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"id": (np.arange(600) // 2).astype(str), "y": rng.normal(size=600)})
    model = make_pipeline(ce.CatBoostEncoder(), SGDRegressor(random_state=0))
    assert abs(fit_in_batches(model, frame, "y", rows=200)[-1].coef_[0]) < 0.3


@pytest.mark.parametrize("encoder", [ce.OrdinalEncoder(), *CROSS_FITTED], ids=repr)
@pytest.mark.usefixtures("one_worker")
def test_cross_validation(encoder):
    check_scores(
        make_pipeline(encoder, Ridge()),
        make_table_subset(TEXT_COLUMNS, "amount"),
        "amount",
        cv=SHUFFLED,
    )


@pytest.mark.parametrize(
    ("encoder", "target"),
    [(ce.HashingEncoder(), "label"), (ce.TargetEncoder(), "count"), (ce.TargetEncoder(), "label")],
)
@pytest.mark.usefixtures("one_worker")
def test_partial_transform_regime(encoder, target):
    frame = make_table_subset(TEXT_COLUMNS, target).sort_values(target, ascending=False)
    model = make_pipeline(encoder, SGDClassifier(random_state=0))
    fitted = fit_in_batches(model, frame, target, 70, regime="partial-transform")
    expected = clone(encoder).fit_transform(frame[TEXT_COLUMNS], frame[target])
    assert_close(fitted[0].transform(frame[TEXT_COLUMNS]), expected, 1e-7, "transform")


@pytest.mark.parametrize(
    ("encoder", "target", "message"),
    [
        (ce.OrdinalEncoder(handle_missing="error"), "amount", "cannot contain null"),
        (ce.OneHotEncoder(cols=["town"]), "amount", "does not contain the columns"),
        (ce.WOEEncoder(), "label", "must be binary"),
        (ce.TargetEncoder(), "endless", "infinite"),
        (TargetEncoder(), "endless", "infinite"),
        (make_pipeline(TargetEncoder(cv=STRATIFIED), Ridge()), "amount", "continuous"),
    ],
)
def test_invalid_input_raises(encoder, target, message):
    with pytest.raises(ValueError, match=message):
        fit_in_batches(
            encoder,
            make_table().assign(endless=[0.5, np.inf] * 200)[[*TEXT_COLUMNS, target]],
            target,
        )


def test_handle_unknown_error_raises():
    fitted = fit_in_batches(ce.BinaryEncoder(handle_unknown="error"), make_table_subset(["colour"]))
    new = pd.DataFrame({"colour": ["red"] * 99 + ["pink"]})
    with pytest.raises(ValueError, match="new values"):
        fw.transform(fitted, new, orchestrate=False)


def test_composite_collision_across_batches_raises():
    frame = pd.DataFrame({"colour": ["a|b", "a"], "city": ["c", "b|c"], "y": [0.5, 1]})
    with pytest.raises(ValueError, match="ambiguous"):
        fit_in_batches(ce.TargetEncoder(**PAIR), frame, "y", rows=1)


@pytest.mark.parametrize("before", ["passthrough", SimpleImputer(strategy="constant")])
@pytest.mark.parametrize("encoder", [ce.OneHotEncoder(), ce.TargetEncoder(), TargetEncoder()])
def test_too_many_categories_error_names_column(before, encoder, monkeypatch):
    monkeypatch.setattr(MemoryBudget, "step_limit", 4_000_000)
    frame = pd.DataFrame({"colour": "red", "id": np.arange(20_000).astype(str), "y": 0.5})
    with pytest.raises(fw.BudgetError, match="'id' has 20,000 distinct values"):
        fit_in_batches(make_pipeline(before, encoder), frame, "y", 10_000)


def test_prepended_file_shifts_cached_ordinal_codes(tmp_path):
    (directory := tmp_path / "data").mkdir()
    job = {"orchestrate": False, "store": tmp_path / "store"}
    for name, values in (("b", ["x", "y", "z"]), ("a", ["w", "w", "z"])):
        pd.DataFrame({"code": values}).to_parquet(directory / f"{name}.parquet")
        fitted = fw.fit(ce.OrdinalEncoder(), fw.read(directory, batch_rows=3), **job)
    assert fitted.mapping[0]["mapping"].index.tolist()[:4] == ["w", "z", "x", "y"]
