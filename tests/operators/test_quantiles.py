import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import KBinsDiscretizer, QuantileTransformer, RobustScaler
from support.operators import (
    Case,
    check_case,
    fit_in_batches,
    format_case_id,
    make_one_hot_pipeline,
)
from support.tables import NULLABLE_COLUMNS, NUMERIC_COLUMNS, TEXT_COLUMNS, make_table_subset

from foldwise.monoids.summaries import random_indices

METHODS = KBinsDiscretizer._parameter_constraints["quantile_method"][0].options
SAMPLED = {"subsample": 150, "random_state": 3}


CASES = [
    Case(SimpleImputer(strategy="median", add_indicator=True), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(SimpleImputer(strategy="median", missing_values=3), ["count", "normal"]),
    Case(make_one_hot_pipeline(SimpleImputer(strategy="median")), TEXT_COLUMNS),
    Case(RobustScaler(), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(
        RobustScaler(with_centering=False, quantile_range=(5, 80), unit_variance=True),
        NUMERIC_COLUMNS,
    ),
    Case(make_one_hot_pipeline(RobustScaler(with_centering=False)), TEXT_COLUMNS),
    Case(QuantileTransformer(), NUMERIC_COLUMNS + NULLABLE_COLUMNS),
    Case(
        QuantileTransformer(n_quantiles=40, output_distribution="normal", **SAMPLED),
        NULLABLE_COLUMNS,
    ),
    Case(QuantileTransformer(n_quantiles=40), NUMERIC_COLUMNS + NULLABLE_COLUMNS, weighted=True),
    Case(
        QuantileTransformer(n_quantiles=40, **SAMPLED),
        NUMERIC_COLUMNS + NULLABLE_COLUMNS,
        weighted=True,
    ),
    Case(make_one_hot_pipeline(QuantileTransformer(n_quantiles=40, **SAMPLED)), TEXT_COLUMNS),
    Case(
        make_one_hot_pipeline(
            QuantileTransformer(n_quantiles=9, ignore_implicit_zeros=True, **SAMPLED)
        ),
        TEXT_COLUMNS,
    ),
    *(
        Case(KBinsDiscretizer(8, quantile_method=method), NUMERIC_COLUMNS)
        for method in sorted(METHODS)
    ),
    Case(KBinsDiscretizer([2, 3, 9, 5], encode="ordinal"), NUMERIC_COLUMNS, weighted=True),
    Case(
        KBinsDiscretizer(strategy="uniform", encode="onehot-dense", dtype=np.float32),
        NUMERIC_COLUMNS,
    ),
    Case(KBinsDiscretizer(3, strategy="kmeans"), ["skewed", "drifting"], weighted=True),
    Case(KBinsDiscretizer(**SAMPLED), NUMERIC_COLUMNS),
    Case(KBinsDiscretizer(strategy="uniform", **SAMPLED), NUMERIC_COLUMNS, weighted=True),
]


@pytest.mark.parametrize("case", CASES, ids=format_case_id)
def test_operator_matches_sklearn(case):
    check_case(case)


@pytest.mark.parametrize("batch_rows", [1, 2, 5])
def test_median_of_few_values(batch_rows):
    frame = pd.DataFrame({"x": [1, 1, np.nan, np.nan, 2, 2], "empty": np.nan})
    imputer = SimpleImputer(strategy="median", keep_empty_features=True)
    assert fit_in_batches(imputer, frame, rows=batch_rows).statistics_.tolist() == [1.5, 0]


@pytest.mark.parametrize("weight", [None, "weight"])
def test_more_values_than_histogram_bins(weight):
    rng, rows = np.random.default_rng(0), 30_000
    frame = pd.DataFrame(
        {
            "sorted": np.sort(rng.lognormal(0, 9, rows)),
            "seconds": np.append(1.7e9 + rng.normal(0, 17, rows - 1), -1e300),
            "tied": rng.normal(size=rows) * (rng.random(rows) < 0.5),
        }
    )
    weights = rng.integers(0, 4, rows).astype(float) if weight else None
    expected = KBinsDiscretizer(20).fit(frame, sample_weight=weights)
    frame = frame.assign(weight=weights) if weight else frame
    fitted = fit_in_batches(KBinsDiscretizer(20), frame, rows=7000, sample_weight=weight)
    for edges, expected_edges in zip(fitted.bin_edges_, expected.bin_edges_, strict=True):
        np.testing.assert_array_equal(edges, expected_edges)


def test_zero_width_last_bin_is_retained():
    frame = pd.DataFrame({"x": np.minimum(np.arange(400.0), 150)})
    with warnings.catch_warnings(action="ignore"):
        fitted, expected = (
            fit_in_batches(KBinsDiscretizer(4), frame),
            KBinsDiscretizer(4).fit(frame),
        )
    assert fitted.bin_edges_[0].tolist() == expected.bin_edges_[0].tolist() == [0, 99.5, 150, 150]


def test_permutation_prefix_matches_numpy(monkeypatch):
    monkeypatch.setattr(random_indices, "_MAX_PERMUTATION_SIZE", 0)
    monkeypatch.setattr(random_indices, "_SWAP_CHUNK_SIZE", 700)
    actual_rng, expected_rng = np.random.RandomState(5), np.random.RandomState(5)
    assert (
        random_indices.draw_permutation_prefix(actual_rng, 9001, 900)
        == expected_rng.permutation(9001)[:900]
    ).all()
    assert actual_rng.random_sample() == expected_rng.random_sample()


@pytest.mark.parametrize(
    ("estimator", "value"),
    [
        (RobustScaler(), np.inf),
        (KBinsDiscretizer(), np.nan),
        (KBinsDiscretizer(**SAMPLED), np.nan),
        (QuantileTransformer(n_quantiles=9, **SAMPLED), np.inf),
    ],
)
def test_invalid_value_in_last_batch_raises(estimator, value):
    frame = make_table_subset(NUMERIC_COLUMNS)
    frame.loc[390, "skewed"] = value
    with pytest.raises(ValueError, match="skewed"):
        fit_in_batches(estimator, frame)
