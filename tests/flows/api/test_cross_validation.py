"""Cross-validation scores equal scikit-learn's, fold by fold, for any splitter and batch size."""

import numpy as np
import pandas as pd
import pytest
from category_encoders import CatBoostEncoder, OrdinalEncoder
from sklearn import model_selection as selection
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import Ridge, RidgeClassifier, SGDClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    MinMaxScaler,
    OneHotEncoder,
    StandardScaler,
    TargetEncoder,
)
from support.jobs import (
    FEATURES,
    ONE_EPOCH,
    call_without_warnings,
    make_preprocessed_pipeline,
    run_job,
    use_workers,
)
from support.tables import NULLABLE_COLUMNS, NUMERIC_COLUMNS, make_table, make_table_subset

import foldwise as fw
from foldwise.flows.api.check_operator import assert_close
from foldwise.flows.runtime.budget import MemoryBudget

FRAME = (
    make_table_subset(FEATURES, "label").assign(team=np.arange(400) * 7 % 31).astype({"team": str})
)
X, Y = FRAME[FEATURES], FRAME.label


class Bootstrap:
    """A custom splitter whose training indices repeat and are unordered."""

    def get_n_splits(self, X=None, y=None, groups=None):
        return 3

    def split(self, X, y=None, groups=None):
        for seed in range(3):
            train = np.random.default_rng(seed).integers(len(X), size=len(X))
            yield train, np.setdiff1d(np.flatnonzero(np.asarray(y) != "mid"), train)


SPLITTERS = [
    None,
    3,
    selection.KFold(7),
    selection.KFold(3, shuffle=True, random_state=1),
    selection.StratifiedKFold(4, shuffle=True, random_state=1),
    selection.TimeSeriesSplit(3),
    selection.TimeSeriesSplit(4, max_train_size=130, test_size=33, gap=9),
    selection.ShuffleSplit(3, train_size=0.5, test_size=0.2, random_state=1),
    selection.StratifiedShuffleSplit(2, random_state=1),
    selection.RepeatedKFold(n_splits=3, n_repeats=2, random_state=1),
    selection.GroupKFold(3),
    selection.StratifiedGroupKFold(3),
    selection.GroupShuffleSplit(2, random_state=1),
    selection.LeaveOneGroupOut(),
    selection.PredefinedSplit(np.arange(400) % 4 - 1),
    [(np.arange(250), np.arange(200, 400)), (np.arange(400) % 3 > 0, np.arange(400) % 3 == 0)],
    Bootstrap(),
    fw.HashedKFold(3, random_state=4),
]


RESULT_OPTIONS = {"return_train_score": True, "return_estimator": True}


def cross_validate_in_memory(pipeline, cv, frame=FRAME):
    options = {"cv": cv, "groups": frame.team, **RESULT_OPTIONS}
    return call_without_warnings(
        selection.cross_validate, pipeline, frame[FEATURES], frame.label, **options
    )


def assert_matches_scikit_learn(pipeline, cv, rows, frame=FRAME, expected=None, **kwargs):
    expected = expected or cross_validate_in_memory(pipeline, cv, frame)
    result = call_without_warnings(
        run_job,
        fw.cross_validate,
        pipeline,
        frame,
        target="label",
        groups=None if isinstance(cv, int | None) else "team",
        rows=rows,
        cv=cv,
        **RESULT_OPTIONS,
        **kwargs,
    )
    assert result.keys() == expected.keys()
    for name in ("test_score", "train_score"):
        assert result[name] == pytest.approx(expected[name], abs=1e-12)
    method = "predict_proba" if hasattr(pipeline, "predict_proba") else "decision_function"
    for actual_model, expected_model in zip(
        result["estimator"], expected["estimator"], strict=True
    ):
        assert_close(
            getattr(actual_model, method)(X), getattr(expected_model, method)(X), 1e-7, method
        )


@pytest.mark.parametrize("cv", SPLITTERS, ids=lambda cv: type(cv).__name__)
def test_splitter_matches_scikit_learn(cv):
    pipeline = make_preprocessed_pipeline(RidgeClassifier())
    is_fold_per_group = isinstance(cv, selection.LeaveOneGroupOut)
    frame = FRAME.assign(team=(np.arange(400) * 7 % 5).astype(str)) if is_fold_per_group else FRAME
    expected = cross_validate_in_memory(pipeline, cv, frame)
    with use_workers(1):
        assert_matches_scikit_learn(pipeline, cv, 87, frame, expected)
    assert_matches_scikit_learn(pipeline, cv, 230, frame, expected, algebra=False)


@pytest.mark.parametrize("cv", SPLITTERS[2:8:2], ids=lambda cv: type(cv).__name__)
def test_single_batch_matches_scikit_learn(cv):
    assert_matches_scikit_learn(make_preprocessed_pipeline(RidgeClassifier()), cv, 400)


@pytest.mark.parametrize(
    "cv", [SPLITTERS[index] for index in (1, 3, 6, 9, 17)], ids=lambda cv: type(cv).__name__
)
def test_incremental_model_receives_rows_in_order(cv):
    assert_matches_scikit_learn(make_preprocessed_pipeline(SGDClassifier(**ONE_EPOCH)), cv, 90)


@pytest.mark.parametrize(
    "cv", [SPLITTERS[index] for index in (1, 7, 16)], ids=lambda cv: type(cv).__name__
)
def test_in_memory_model_receives_rows_in_splitter_order(cv):
    assert_matches_scikit_learn(
        make_preprocessed_pipeline(RandomForestClassifier(3, random_state=0)), cv, 90
    )


@pytest.mark.parametrize(
    "encoder", [CatBoostEncoder(), OrdinalEncoder(), TargetEncoder(cv=selection.KFold(3))]
)
def test_order_dependent_step_follows_shuffling_splitter(encoder):
    frame = FRAME.assign(label=(Y == "high").astype(int))
    cv = selection.ShuffleSplit(2, random_state=0)
    assert_matches_scikit_learn(
        make_preprocessed_pipeline(SGDClassifier(**ONE_EPOCH), encoder=encoder), cv, 90, frame
    )
    with pytest.raises(fw.BudgetError, match=r"Encoder\): its result depends on the order"):
        assert_matches_scikit_learn(
            make_preprocessed_pipeline(RidgeClassifier(), encoder=encoder),
            cv,
            90,
            frame,
            collect=False,
        )


def test_row_dependent_function_receives_full_train_and_test_sets():
    assert_matches_scikit_learn(
        make_preprocessed_pipeline(
            FunctionTransformer(lambda x: x - x.mean(axis=0)), RidgeClassifier()
        ),
        3,
        90,
    )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.usefixtures("one_worker")
def test_sorted_labels_with_rare_classes_match_scikit_learn(seed):
    generator = np.random.default_rng(seed)
    frame = FRAME.assign(label=generator.choice([5, 1, 9, 3], 400, p=[0.7, 0.2, 0.09, 0.01]))
    frame = frame.sort_values("label", ascending=bool(seed % 2), kind="stable") if seed else frame
    assert_matches_scikit_learn(
        make_preprocessed_pipeline(RidgeClassifier()),
        int(generator.integers(2, 8)),
        int(generator.integers(20, 200)),
        frame,
    )


def test_random_labels_score_at_chance():
    generator = np.random.default_rng(0)
    frame = (
        pd.DataFrame(generator.normal(size=(300, 150)))
        .add_prefix("x")
        .assign(y=generator.integers(2, size=300))
    )
    model = SGDClassifier(max_iter=3, tol=None, random_state=0)
    assert (
        abs(
            run_job(fw.cross_val_score, model, frame, target="y", rows=60, collect=False).mean()
            - 0.5
        )
        < 0.08
    )


def test_integer_regression_target_is_not_stratified():
    frame = make_table_subset(["normal", "skewed"], "count")
    expected = selection.cross_val_score(Ridge(), frame.iloc[:, :2], frame["count"])
    assert run_job(fw.cross_val_score, Ridge(), frame, target="count", rows=70) == pytest.approx(
        expected, 1e-9
    )


def test_unknown_category_in_test_fold_gets_error_score():
    frame = make_table_subset(["colour"], "amount")
    pipeline = make_pipeline(OneHotEncoder(sparse_output=False), Ridge())
    expected = call_without_warnings(
        selection.cross_val_score, pipeline, frame[["colour"]], frame.amount
    )
    assert np.isnan(expected).tolist() == [False] * 4 + [True]
    with pytest.warns(UserWarning, match="(?s)Scoring failed.*unknown categories.*amber"):
        scores = run_job(
            fw.cross_val_score, pipeline, frame, target="amount", rows=70, error_score=-9
        )
    assert scores == pytest.approx(np.nan_to_num(expected, nan=-9), 1e-9)
    with pytest.raises(ValueError, match=r"unknown categories.*amber"):
        run_job(fw.cross_val_score, pipeline, frame, target="amount", rows=70, error_score="raise")


def test_failure_of_all_folds_raises():
    with pytest.raises(fw.DataError, match=r"Ridge: Column 'gapped'.*missing"):
        run_job(
            fw.cross_val_score, Ridge(), make_table_subset(["gapped"], "amount"), target="amount"
        )


def test_hashed_folds_match_splitter_and_persist_after_append():
    frame, cv = make_table_subset(FEATURES, "label"), fw.HashedKFold(4)
    expected = selection.cross_val_score(make_preprocessed_pipeline(RidgeClassifier()), X, Y, cv=cv)
    for rows in (33, 400):
        scores = run_job(
            fw.cross_val_score,
            make_preprocessed_pipeline(RidgeClassifier()),
            frame,
            target="label",
            cv=cv,
            rows=rows,
        )
        assert scores == pytest.approx(expected, abs=1e-12)
    extended = pd.concat([X, make_table(seed=9)[FEATURES].assign(count=0.5)])
    for (_, before), (_, after) in zip(cv.split(X), cv.split(extended), strict=True):
        assert 70 < len(before) < 130
        assert after[after < len(X)].tolist() == before.tolist()


def test_oversized_splitter_error_suggests_hashed_folds(monkeypatch):
    monkeypatch.setattr(MemoryBudget, "step_limit", 30_000)
    frame = make_table_subset(NUMERIC_COLUMNS, "amount")
    assert len(run_job(fw.cross_val_score, Ridge(), frame, target="amount", cv=3)) == 3
    with pytest.raises(fw.BudgetError, match=r"ShuffleSplit needs .*foldwise.HashedKFold"):
        run_job(fw.cross_val_score, Ridge(), frame, target="amount", cv=selection.ShuffleSplit())


def test_out_of_fold_trains_on_out_of_fold_outputs():
    frame = make_table_subset(NULLABLE_COLUMNS[:1] + NUMERIC_COLUMNS, "amount")
    inputs, y = frame.iloc[:, :-1].to_numpy(), frame.amount.to_numpy()
    splits, outputs = list(selection.KFold(3).split(inputs)), inputs
    for step in (SimpleImputer(), MinMaxScaler()):
        outputs = np.vstack(
            [step.fit(outputs[train]).transform(outputs[test]) for train, test in splits]
        )
    expected = selection.cross_val_score(Ridge(), outputs, y, cv=splits)
    pipeline = make_pipeline(SimpleImputer(), MinMaxScaler(), Ridge())
    for rows in (45, 400):
        scores = run_job(
            fw.cross_val_score,
            pipeline,
            frame,
            target="amount",
            cv=3,
            regime="out-of-fold",
            rows=rows,
        )
        assert scores == pytest.approx(expected, 1e-9)


@pytest.mark.parametrize(
    "last", [SGDClassifier(**ONE_EPOCH), RandomForestClassifier(3, random_state=0)]
)
def test_out_of_fold_supports_any_final_estimator(last):
    frame, identity = (
        make_table_subset(NUMERIC_COLUMNS, "label"),
        StandardScaler(with_mean=False, with_std=False),
    )
    expected = selection.cross_val_score(
        last, frame[NUMERIC_COLUMNS], frame.label, cv=selection.KFold(3)
    )
    options = {"target": "label", "cv": selection.KFold(3), "regime": "out-of-fold", "rows": 90}
    assert run_job(
        fw.cross_val_score, make_pipeline(identity, last), frame, **options
    ) == pytest.approx(expected)


def test_out_of_fold_rejects_unsupported_step_and_splitter():
    options = {"target": "label", "regime": "out-of-fold"}
    with pytest.raises(
        fw.FoldwiseError, match=r"onehotencoder' \(OneHotEncoder\) is not convergent"
    ):
        run_job(fw.cross_val_score, make_preprocessed_pipeline(RidgeClassifier()), FRAME, **options)
    with pytest.raises(fw.FoldwiseError, match="folds that partition the rows"):
        run_job(
            fw.cross_val_score,
            RidgeClassifier(),
            make_table_subset(NUMERIC_COLUMNS, "label"),
            cv=selection.ShuffleSplit(3),
            **options,
        )
