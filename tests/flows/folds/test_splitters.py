"""Every splitter gives scikit-learn's folds, whatever the dtype of the groups."""

import inspect

import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.model_selection import GroupKFold, LeaveOneGroupOut, PredefinedSplit
from support.jobs import run_job

import foldwise as fw
from foldwise.flows.api.fit import create_trainer, get_column_roles
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.flows.data.fold_factory import learn_folds

ROW_COUNT = 24
SPLITTER_CLASSES = [
    member
    for name in model_selection.__all__
    if hasattr(member := getattr(model_selection, name, None), "get_n_splits")
    and not inspect.isabstract(member)
    and not name.startswith("Base")
]
GROUP_CONVERTERS = {
    "integers": lambda ids: ids - 3,
    "large integers": lambda ids: ids + 2**60,
    "floats": lambda ids: ids / 8 - 0.5,
    "booleans": lambda ids: ids > ids.median(),
    "text": lambda ids: ids.map(lambda value: "aÉ"[value % 2] + str(value)),
    "categories": lambda ids: ids.astype(str).astype(pd.CategoricalDtype([*"9876543210"], True)),
    "integer categories": lambda ids: ids.astype(pd.CategoricalDtype(range(9, -1, -1))),
    "dates": lambda ids: pd.to_datetime(ids, unit="D"),
    "date objects": lambda ids: pd.to_datetime(ids, unit="D").dt.date,
    "zoned dates": lambda ids: pd.to_datetime(ids, unit="h", utc=True).dt.tz_convert("Asia/Tokyo"),
    "nullable integers": lambda ids: ids.astype("Int64"),
    "nullable floats": lambda ids: (ids / 8).astype("Float64"),
    "nullable booleans": lambda ids: (ids > ids.median()).astype("boolean"),
    "nullable text": lambda ids: ids.astype("string"),
}


def build_splitters(generator, group_count):
    """Return an instance of each class, both with and without shuffling where it has a choice."""
    arguments = {
        "n_splits": 2,
        "n_repeats": 2,
        "n_groups": min(group_count - 1, 2),
        "p": 1,
        "test_size": None,
        "test_fold": generator.integers(-1, 3, ROW_COUNT),
    }
    splitters = [fw.HashedKFold(2)]
    for splitter_class in SPLITTER_CLASSES:
        names = inspect.signature(splitter_class).parameters
        options = {name: value for name, value in arguments.items() if name in names}
        if "shuffle" in names:
            splitters.append(splitter_class(**options))
            options["shuffle"] = True
        if "random_state" in names:
            options["random_state"] = int(generator.integers(1000))
        splitters.append(splitter_class(**options))
    return splitters


def compute_splits(splitters, data, **options):
    """Return the sorted training and test values of column "row" in each split of each splitter."""
    source, options = prepare_job(data, options)

    def run_splitters(job):
        trainer, _ = create_trainer(job, [Ridge()], get_column_roles(source, "y", options))
        dataset, results = trainer.dataset, []
        for splitter in splitters:
            learning = learn_folds(splitter, dataset, job.budget.step_limit, job.scratch)
            folds = trainer.run_generator("Folds", learning)
            dataset = dataset.with_folds(folds)
            batches = [dataset.scan_batch(index, ["row"]) for index in dataset.manifest]
            results.append(
                [
                    [
                        [row for batch in batches for row in folds.split(batch, fold).X["row"]]
                        for fold in (folds.get_merged_training_fold(holdout), holdout)
                    ]
                    for holdout in folds.holdouts
                ]
            )
        return results, trainer

    return launch_job("cv", source, options, {}, run_splitters)


@pytest.mark.filterwarnings("ignore:.*groups")
@pytest.mark.parametrize(("seed", "dtype"), list(enumerate(GROUP_CONVERTERS)))
@pytest.mark.usefixtures("one_worker")
def test_every_splitter_equals_scikit_learn(seed, dtype):
    generator = np.random.default_rng(seed)
    ids = pd.Series(generator.choice(generator.permutation(10)[:6], ROW_COUNT))
    frame = pd.DataFrame({"row": range(ROW_COUNT), "y": generator.integers(0, 2, ROW_COUNT)})
    frame["group"] = GROUP_CONVERTERS[dtype](ids)
    splitters = build_splitters(generator, frame.group.nunique())
    assert len(splitters) >= 20
    results = run_job(compute_splits, splitters, frame, rows=13, groups="group")
    for splitter, actual in zip(splitters, results, strict=True):
        expected = [list(map(sorted, pair)) for pair in splitter.split(frame, frame.y, frame.group)]
        assert actual == expected, splitter


def test_missing_groups_form_one_group():
    frame = pd.DataFrame({"row": range(6), "y": 1.0, "group": [2, np.nan, 2, 1, np.nan, 1]})
    [splits] = run_job(compute_splits, [LeaveOneGroupOut()], frame, rows=4, groups="group")
    assert [test for _, test in splits] == [[1, 4], [3, 5], [0, 2]]


def test_custom_splitter_receives_group_values():
    class YearSplitter:
        def split(self, X, y, groups):
            yield groups < 2020, groups >= 2020

    frame = pd.DataFrame({"row": range(4), "y": 1.0, "year": [2021, 2018, 2020, 2019]})
    assert run_job(compute_splits, [YearSplitter()], frame, groups="year") == [[[[1, 3], [0, 2]]]]


@pytest.fixture
def partly_labeled():
    """The second batch of ten rows has no target at all."""
    frame = pd.DataFrame({"row": np.arange(40.0), "y": np.sin(np.arange(40))})
    frame.loc[[0, 3, *range(10, 20), 39], "y"] = np.nan
    return frame


@pytest.mark.parametrize(
    "cv",
    [
        [(np.arange(25), np.arange(25, 32))],
        [(list(range(24, -1, -1)), list(range(-15, -8)))],
        [(np.arange(40) < 25, np.isin(np.arange(40), range(25, 32)))],
    ],
)
def test_index_splits_count_rows_without_target(partly_labeled, cv, tmp_path):
    train, test = partly_labeled[:25].dropna(), partly_labeled[25:32]
    expected = Ridge().fit(train[["row"]], train.y).score(test[["row"]], test.y)
    for _ in ("computed", "stored"):
        options = {"target": "y", "cv": cv, "rows": 10, "store": tmp_path}
        assert run_job(fw.cross_val_score, Ridge(), partly_labeled, **options) == pytest.approx(
            expected
        )


def test_predefined_split_counts_rows_without_target(partly_labeled):
    test_fold, labeled = np.arange(40) % 3, partly_labeled.dropna()
    cv = PredefinedSplit(test_fold[labeled.index])
    expected = model_selection.cross_val_score(Ridge(), labeled[["row"]], labeled.y, cv=cv)
    options = {"target": "y", "rows": 10}
    actual = run_job(
        fw.cross_val_score, Ridge(), partly_labeled, cv=PredefinedSplit(test_fold), **options
    )
    np.testing.assert_allclose(actual, expected)
    with pytest.raises(fw.FoldwiseError, match="has 27 entries, but the data has 40 rows"):
        run_job(fw.cross_val_score, Ridge(), partly_labeled, cv=cv, **options)


def test_index_out_of_range_raises(partly_labeled):
    with pytest.raises(fw.FoldwiseError, match="does not fit the 40 rows"):
        run_job(fw.cross_val_score, Ridge(), partly_labeled, target="y", cv=[([1, 2], [40])])


@pytest.mark.parametrize(
    ("group_count", "cv", "splitter"),
    [(60, 3, fw.HashedKFold(3)), (60, None, fw.HashedKFold(5)), (5, 5, GroupKFold(5))],
)
def test_fold_count_keeps_groups_together(group_count, cv, splitter):
    frame = pd.DataFrame({"x": np.sin(np.arange(120)), "group": np.arange(120) % group_count})
    frame["y"] = frame.x + frame.group
    expected = model_selection.cross_val_score(
        Ridge(), frame[["x"]], frame.y, groups=frame.group, cv=splitter
    )
    result = run_job(fw.search, Ridge(), {}, frame, target="y", groups="group", cv=cv, refit=False)
    actual = [
        result.cv_results_[f"split{index}_test_score"][0] for index in range(result.n_splits_)
    ]
    np.testing.assert_allclose(actual, expected)


def test_numpy_integer_cv_is_stratified():
    X, y = np.sin(np.arange(30.0))[:, None] + np.arange(30)[:, None] / 9, np.arange(30) // 10
    expected = model_selection.cross_val_score(RidgeClassifier(), X, y, cv=3)
    actual = run_job(fw.cross_val_score, RidgeClassifier(), (X, y), cv=np.int64(3))
    np.testing.assert_allclose(actual, expected)


def test_numpy_scalar_arguments_equal_python_scalars():
    table = np.c_[np.sin(np.arange(60)), np.arange(60) % 20, np.arange(60) % 3 + 1, np.arange(60)]
    options = {"target": 3, "groups": 1, "sample_weight": 2, "cv": 2, "n_iter": 2, "rows": 25}
    options |= {"random_state": 1, "memory": 4 * 10**9, "error_score": 0.0, "refit": True}

    def run_search(convert):
        grid = {"alpha": [convert(alpha) for alpha in (1, 5, 50)]}
        converted = {name: convert(value) for name, value in options.items()}
        return run_job(fw.search, Ridge(), grid, table, **converted).cv_results_

    expected, actual = (
        run_search(lambda value: value),
        run_search(lambda value: np.array(value)[()]),
    )
    for name in ("param_alpha", "mean_test_score"):
        np.testing.assert_array_equal(actual[name], expected[name], strict=True)


@pytest.mark.parametrize("classes", [(1, 2), (-1, 0), (0, 1), (3, 5)])
def test_brier_score_on_fold_of_one_class_equals_scikit_learn(classes):
    X, y = np.sin(np.arange(20.0))[:, None], np.repeat(classes, 10)
    options = {"cv": model_selection.KFold(3), "scoring": "neg_brier_score"}
    expected = model_selection.cross_val_score(LogisticRegression(), X, y, **options)
    actual = run_job(fw.cross_val_score, LogisticRegression(), (X, y), **options)
    np.testing.assert_allclose(actual, expected, rtol=1e-3)
