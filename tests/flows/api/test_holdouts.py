"""`train_test_split`, `cross_val_predict` and `learning_curve`."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold, ShuffleSplit, TimeSeriesSplit
from sklearn.naive_bayes import GaussianNB
from support.jobs import FEATURES, call_without_warnings, make_preprocessed_pipeline, run_job
from support.tables import NUMERIC_COLUMNS, make_table_subset

import foldwise as fw
from foldwise.relational import Aggregate, GroupBy, Join, Scan, col, prepare

pytestmark = pytest.mark.usefixtures("one_worker")


def list_ids(source):
    return source.to_pandas()["id"].tolist()


def write_part(directory, index):
    frame = pd.DataFrame(
        {"id": np.arange(500) + 500 * index, "x": 1.5, "group": np.arange(500) % 50}
    )
    frame.to_csv(directory / f"part{index}.csv", index=False)


def test_split_stable_after_file_changes(tmp_path):
    (directory := tmp_path / "data").mkdir()
    write_part(directory, 1)
    before = list_ids(fw.train_test_split(directory, test_size=0.2)[1])
    for index in (0, 2):
        write_part(directory, index)
    directory = directory.rename(tmp_path / "moved")
    train, test = (
        list_ids(pickle.loads(pickle.dumps(side)))
        for side in fw.train_test_split(directory, test_size=0.2)
    )
    assert sorted(train + test) == list(range(1500))
    assert [index for index in test if 500 <= index < 1000] == before
    assert len(test) == pytest.approx(300, abs=50)
    assert {index % 500 for index in test} != {index % 500 for index in before}
    assert list_ids(fw.train_test_split(directory, test_size=0.2, random_state=1)[1]) != test


def test_groups_stay_together_and_independent_of_hashed_folds(tmp_path):
    for index in (0, 1):
        write_part(tmp_path, index)
    train, test = (
        side.to_pandas() for side in fw.train_test_split(tmp_path, test_size=0.5, groups="group")
    )
    assert len(train) + len(test) == 1000
    assert set(train.group).isdisjoint(test.group)
    assert all(len(rows) for _, rows in fw.HashedKFold(2).split(train, groups=train.group))


@pytest.mark.parametrize("test_size", [0.25, 0.013, 120])
def test_unshuffled_split_equals_scikit_learn(test_size):
    frame = pd.DataFrame({"id": range(301)})
    sides = fw.train_test_split(fw.read(frame, batch_rows=70), test_size=test_size, shuffle=False)
    expected = model_selection.train_test_split(frame.id, test_size=test_size, shuffle=False)
    assert list(map(list_ids, sides)) == [side.tolist() for side in expected]


def test_split_consistent_across_jobs(tmp_path):
    frame = make_table_subset(FEATURES, "amount")
    lines = frame.to_csv(index=False).splitlines()
    lines[5:5] = ["," * (frame.shape[1] - 1)]  # `predict` keeps an empty row, and `fit` does not
    (path := tmp_path / "data.csv").write_text("\n".join(lines))
    train, test = fw.train_test_split(fw.read(path, batch_rows=150))
    model = run_job(fw.fit, make_preprocessed_pipeline(Ridge()), train, target="amount")
    rows = train.to_pandas()
    expected = make_preprocessed_pipeline(Ridge()).fit(rows[FEATURES], rows.amount)
    np.testing.assert_allclose(run_job(fw.predict, model, test), expected.predict(test.to_pandas()))


def test_split_target_leakage_rejected():
    table = make_table_subset(["count", "amount"])
    means = prepare([GroupBy("count"), Aggregate({"mean": col("amount").mean()})], table)
    train, _ = fw.train_test_split(
        prepare([Scan("rows"), Join("means", on="count")], {"rows": table, "means": means})
    )
    with pytest.raises(fw.FoldwiseError, match="aggregate the target"):
        run_job(fw.cross_val_score, Ridge(), train, target="amount")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_size": 10}, "test_size= takes a fraction"),
        ({"groups": "id", "shuffle": False}, "requires shuffle=True"),
        ({"groups": "ids"}, "did you mean 'id'"),
    ],
)
def test_invalid_split_raises(options, message):
    with pytest.raises(fw.FoldwiseError, match=message):
        fw.train_test_split(pd.DataFrame({"id": range(20)}), **options)


@pytest.mark.parametrize(
    ("model", "target", "method", "cv"),
    [
        (Ridge(), "amount", "predict", KFold(3, shuffle=True, random_state=0)),
        (GaussianNB(), "label", "predict", 3),
        (GaussianNB(), "binary", "predict_log_proba", fw.HashedKFold(2)),
    ],
)
def test_cross_val_predict_equals_scikit_learn(model, target, method, cv):
    frame, model = make_table_subset(FEATURES, target), make_preprocessed_pipeline(model)
    actual = run_job(
        fw.cross_val_predict, model, frame, target=target, cv=cv, method=method, rows=150
    )
    expected = model_selection.cross_val_predict(
        model, frame[FEATURES], frame[target], cv=cv, method=method
    )
    assert actual.shape == expected.shape
    assert actual.ravel().tolist() == pytest.approx(expected.ravel().tolist())


def test_cross_val_predict_writes_every_row_and_class(tmp_path):
    frame = make_table_subset(NUMERIC_COLUMNS, "label").rename_axis("id").reset_index()
    frame.loc[:2, "label"], frame.loc[390:, "label"] = "first", None
    options = {"method": "predict_proba", "cv": KFold(3)}
    output = tmp_path / "out.parquet"
    call_without_warnings(
        run_job,
        fw.cross_val_predict,
        GaussianNB(),
        frame,
        target="label",
        output=output,
        keep="id",
        rows=150,
        **options,
    )
    labeled, actual = frame[:390], pd.read_parquet(output).set_index("id")
    expected = call_without_warnings(
        model_selection.cross_val_predict,
        GaussianNB(),
        labeled.drop(columns="label"),
        labeled.label,
        **options,
    )
    assert list(actual) == [f"probability_{label}" for label in ("first", "high", "low", "mid")]
    assert actual.index.tolist() == list(range(400))
    np.testing.assert_allclose(actual[:390], expected, atol=1e-9)


def test_cross_val_predict_requires_partition():
    with pytest.raises(fw.FoldwiseError, match="only works for partitions"):
        run_job(
            fw.cross_val_predict,
            Ridge(),
            make_table_subset(["normal", "amount"]),
            target="amount",
            cv=TimeSeriesSplit(),
        )


@pytest.mark.parametrize(
    ("model", "target", "options"),
    [
        (Ridge(), "amount", {"cv": 3, "train_sizes": [0.1, 0.6, 1.0]}),
        (GaussianNB(), "label", {"cv": 2, "train_sizes": [30, 160], "scoring": "f1_macro"}),
        (Ridge(), "amount", {"cv": fw.HashedKFold(2), "train_sizes": [0.2, 1.0]}),
        (
            Ridge(),
            "amount",
            {"cv": 2, "train_sizes": [0.2, 1.0], "shuffle": True, "random_state": 1},
        ),
        (Ridge(), "amount", {"cv": ShuffleSplit(2, random_state=0), "train_sizes": [0.2, 0.5]}),
    ],
)
def test_learning_curve_equals_scikit_learn(model, target, options):
    frame = make_table_subset(NUMERIC_COLUMNS, target)
    actual = run_job(
        fw.learning_curve, model, frame, target=target, rows=150, collect=False, **options
    )
    expected = model_selection.learning_curve(
        model, frame[NUMERIC_COLUMNS], frame[target], **options
    )
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-7)
