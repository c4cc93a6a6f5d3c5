"""`HistGradientBoosting` has scikit-learn's bins, early-stopping split and trees."""

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.ensemble._hist_gradient_boosting.binning import _BinMapper
from sklearn.metrics import make_scorer, mean_absolute_error
from support.trees import AMOUNT, INCOMPLETE, WEIGHTS, WITH_CATEGORIES, fit_blocks, fit_both

import foldwise as fw
from foldwise.monoids.trees.histogram import grower, rounds, row_roles
from foldwise.monoids.trees.histogram.bundles import Bundles, CellLayout

ROUNDS = {"max_iter": 3, "max_leaf_nodes": 12, "random_state": 0}
STOPPING = ROUNDS | {"early_stopping": True}
Classifier, Regressor = HistGradientBoostingClassifier, HistGradientBoostingRegressor


def assert_same_model(actual, expected):
    for pair in zip(
        actual._bin_mapper.bin_thresholds_, expected._bin_mapper.bin_thresholds_, strict=True
    ):
        np.testing.assert_array_equal(*pair)
    assert actual.n_iter_ == expected.n_iter_
    for trees in zip(actual._predictors, expected._predictors, strict=True):
        for tree, expected_tree in zip(*trees, strict=True):
            np.testing.assert_array_equal(tree.nodes["count"], expected_tree.nodes["count"])
    np.testing.assert_allclose(
        actual._raw_predict(WITH_CATEGORIES), expected._raw_predict(WITH_CATEGORIES), atol=1e-9
    )
    np.testing.assert_allclose(actual.train_score_, expected.train_score_)
    np.testing.assert_allclose(actual.validation_score_, expected.validation_score_)


@pytest.mark.parametrize(
    ("model", "target", "weights"),
    [
        (Regressor(**ROUNDS, max_depth=3, l2_regularization=2), "amount", None),
        (Regressor(**ROUNDS, max_features=0.5), "amount", WEIGHTS),
        (Regressor(**ROUNDS, loss="quantile", quantile=0.3), "amount", WEIGHTS),
        (Regressor(**ROUNDS, loss="absolute_error"), "amount", None),
        (
            Regressor(**ROUNDS, loss="gamma", max_bins=20, monotonic_cst={"normal": 1}),
            "positive",
            None,
        ),
        (Regressor(**ROUNDS, loss="poisson", interaction_cst="pairwise"), "positive", None),
        (Regressor(**STOPPING, validation_fraction=None, scoring=None), "amount", None),
        (Regressor(**STOPPING, scoring=make_scorer(mean_absolute_error)), "amount", WEIGHTS),
        (Classifier(**STOPPING, class_weight="balanced"), "label", None),
        (Classifier(**STOPPING, scoring="roc_auc", validation_fraction=200), "binary", WEIGHTS),
        (
            Classifier(**STOPPING | {"max_iter": 50}, learning_rate=0.8, n_iter_no_change=2),
            "binary",
            None,
        ),
    ],
    ids=lambda value: getattr(value, "loss", None),
)
def test_model_equals_scikit_learn(model, target, weights):
    actual, expected = fit_both(model, WITH_CATEGORIES, target, weights)
    assert fw.last_report().steps[-1].fidelity == "exact"
    assert_same_model(actual, expected)
    assert vars(expected).keys() <= vars(actual).keys()


@pytest.mark.parametrize(
    ("model", "target", "weights"),
    [
        (Regressor(**ROUNDS), "amount", WEIGHTS),
        (Regressor(**STOPPING), "amount", None),
        (Classifier(**STOPPING), "label", None),
        (Classifier(**STOPPING, class_weight={0: 3}), "binary", WEIGHTS),
    ],
)
def test_bin_sample_equals_scikit_learn(model, target, weights, monkeypatch):
    monkeypatch.setattr(row_roles, "BIN_SAMPLE_ROWS", 500)
    original = _BinMapper.fit
    monkeypatch.setattr(
        _BinMapper,
        "fit",
        lambda mapper, *arguments, **keywords: original(
            mapper.set_params(subsample=500), *arguments, **keywords
        ),
    )
    assert_same_model(*fit_both(model, WITH_CATEGORIES, target, weights))


def test_split_beyond_budget_is_equivalent(monkeypatch):
    monkeypatch.setattr(row_roles, "ROW_BYTES", 10**12)
    monkeypatch.setattr(row_roles, "BIN_SAMPLE_ROWS", 500)
    actual, expected = fit_both(Regressor(**STOPPING), INCOMPLETE, "amount", WEIGHTS)
    assert fw.last_report().steps[-1].fidelity == "equivalent"
    assert 1310 < actual._predictors[0][0].nodes["count"][0] < 1390
    assert actual.score(INCOMPLETE, AMOUNT) == pytest.approx(
        expected.score(INCOMPLETE, AMOUNT), abs=0.02
    )


@pytest.mark.parametrize("seed", range(5))
def test_bundles_preserve_bins_and_counts(seed):
    rng = np.random.default_rng(seed)
    bin_counts = rng.choice([1, 2, 5, 40, 255], 30).astype(np.uint32)
    bins = np.asfortranarray(rng.integers(0, bin_counts, (700, 30), np.uint8))
    bins[rng.random(bins.shape) < 0.01] = 255
    bundles = Bundles.from_bins(bins, bin_counts, 255)
    assert bundles.codes.shape[1] < 30
    np.testing.assert_array_equal(
        bundles.tables[np.arange(30), bundles.codes[:, bundles.bundle_indices]], bins
    )
    counts = np.concatenate([np.bincount(codes, minlength=256) for codes in bundles.codes.T])
    pairs = zip(bins.T, bin_counts, strict=True)
    expected = [
        np.bincount(np.minimum(column, count), minlength=count + 1) for column, count in pairs
    ]
    histogram = CellLayout(bin_counts, 255).build_histogram(bundles.expansion @ counts[:, None])
    np.testing.assert_array_equal(histogram[:, 0], np.concatenate(expected))


def test_negative_target_in_late_row_raises():
    with pytest.raises(ValueError, match="requires non-negative y"):
        fit_blocks(Regressor(loss="poisson"), INCOMPLETE, "amount")


def test_same_bits_with_stored_partitions_and_single_trees(monkeypatch):
    expected = fit_blocks(Classifier(**STOPPING), WITH_CATEGORIES, "label")
    monkeypatch.setattr(rounds, "_MAX_RESIDENT_FRACTION", 0)
    monkeypatch.setattr(grower, "_MAX_GROUP_CELLS", 0)
    actual = fit_blocks(Classifier(**STOPPING), WITH_CATEGORIES, "label")
    np.testing.assert_array_equal(
        actual.predict_proba(WITH_CATEGORIES), expected.predict_proba(WITH_CATEGORIES)
    )
