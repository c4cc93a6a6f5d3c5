import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import cohen_kappa_score
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neighbors import KNeighborsClassifier
from support.jobs import run_job
from support.tables import make_table

import foldwise as fw
from foldwise.flows.api.launcher import launch_job, prepare_job
from foldwise.selection.metafeatures import compute_metafeatures
from foldwise.selection.profiling import (
    compute_profile,
    get_classification_roles,
    make_stratified_order,
)

NUMBERS = ["normal", "skewed", "gapped", "late", "epoch"]


def make_frame(rows=400):
    rows = make_table(rows=rows)
    return rows.assign(epoch=1.7e9 + rows.drifting)[[*NUMBERS, "colour", "city", "label"]]


def run_profile(data, seed=0, **keywords):
    source, options = prepare_job(data, keywords)
    roles = get_classification_roles(source, "label", options)
    return launch_job("profile", source, options, {}, lambda job: compute_profile(job, roles, seed))


@pytest.mark.parametrize("rows", [None, 57])
def test_metafeatures_match_full_table(rows):
    data = make_frame()
    actual = compute_metafeatures(run_job(run_profile, data, rows=rows))
    numbers, features = data[NUMBERS], data.drop(columns="label")
    correlation = numbers.fillna(numbers.mean()).corr().to_numpy()
    expected = {
        "rows": 400,
        "numeric_columns": 5,
        "cleaned_columns": 5 + data.colour.nunique() + data.city.nunique(),
        "missing_cell_share": features.isna().mean(axis=None),
        "missing_row_share": features.isna().any(axis=1).mean(),
        "least_class_share": data.label.value_counts(normalize=True).min(),
        "class_entropy": stats.entropy(data.label.value_counts(), base=2),
        "mean_skewness": np.abs(stats.skew(numbers, nan_policy="omit")).mean(),
        "mean_kurtosis": stats.kurtosis(numbers, fisher=False, nan_policy="omit").mean(),
        "mean_correlation": np.abs(correlation[np.triu_indices(5, 1)]).mean(),
        "first_component_share": np.linalg.eigvalsh(correlation)[-1] / 5,
        "log_total_variance": np.log10(numbers.var(ddof=0).sum()),
    }
    assert {name: actual[name] for name in expected} == pytest.approx(expected, 1e-6)
    assert list(actual) == list(fw.Study.load().metafeatures)
    assert len(actual) == 41


def test_landmark_matches_scikit_learn():
    profile = run_job(run_profile, make_frame().drop(columns="epoch"))
    predictions = cross_val_predict(KNeighborsClassifier(1), profile.X, profile.y, cv=KFold(2))
    actual = compute_metafeatures(profile)
    assert actual["neighbour_error"] == np.mean(predictions != profile.y)
    assert actual["neighbour_kappa"] == pytest.approx(cohen_kappa_score(predictions, profile.y))


def test_sample_bounded_uniform_and_seeded_without_spills(tmp_path):
    position = np.arange(100_000) + 0.5
    pd.DataFrame({"place": position, "label": position > 90_000}).to_csv(
        tmp_path / "a.csv", index=False
    )
    first, repeated, reseeded = (
        run_job(run_profile, tmp_path / "a.csv", rows=7000, seed=seed) for seed in (0, 0, 1)
    )
    assert (first.row_count, len(first.y)) == (100_000, 20_000)
    assert np.histogram(first.X, 10)[0] == pytest.approx(2000, abs=100)
    np.testing.assert_array_equal(first.X, repeated.X)
    assert len(np.intersect1d(first.X, reseeded.X)) < 20_000
    assert (fw.last_report().passes, fw.last_report().spilled) == (1, 0)


def test_order_slices_stay_stratified():
    y = np.repeat(["common", "rare", "lone"], [900, 99, 1])
    order = make_stratified_order(y, 0)
    assert sorted(order) == list(range(1000))
    assert [np.sum(part == "rare") for part in np.split(y[order], 10)] == pytest.approx(
        [10] * 10, abs=1
    )
