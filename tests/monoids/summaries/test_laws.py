"""Monoid laws: every partition and grouping of the rows gives the same summary.

This file covers the shared summaries; `check_operator` tests the laws for each operator.
"""

import numpy as np
import pytest
from scipy import sparse
from support.tables import NULLABLE_COLUMNS, NUMERIC_COLUMNS, TEXT_COLUMNS, make_table

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.table import Table
from foldwise.flows.api.check_operator import assert_close, to_comparable
from foldwise.monoids.common import algebra
from foldwise.monoids.metrics import classification, score_histogram
from foldwise.monoids.monoid import ReductionTree, combine
from foldwise.monoids.requests import AggregateRequest
from foldwise.monoids.summaries import counts, gram, min_max, missing_counts, moments
from foldwise.storage.hashing.keys import compute_fingerprint

FRAME = make_table(rows=120)


def make_batch(features, target="label", is_sparse=False):
    X = Table.from_pandas(FRAME[features])
    if is_sparse:
        X = sparse.csr_matrix(FRAME[features].where(FRAME[features] > 2, 0))
    return Batch(
        X, np.arange(len(FRAME)), Table.from_pandas(FRAME[target]), FRAME.weight.to_numpy()
    )


def normalize_order(summary):
    """Return a form of `summary` that is independent of the order of its values."""
    if isinstance(summary, tuple):
        return list(map(normalize_order, summary))
    if isinstance(summary, counts.ValueCounts | moments.GroupedMoments):
        return to_comparable(summary.to_sorted())
    if isinstance(summary, algebra.BasisGram):
        return to_comparable(summary.min_max), normalize_order(summary.gram)
    if isinstance(summary, gram.Gram):
        levels = (
            summary.get_level_indices(index)[:-2][np.argsort(level.tolist())]
            for index, level in enumerate(summary.levels)
        )
        order = np.concatenate([np.arange(summary.numeric_count), *levels])
        return summary.weight, summary.mean[order], summary.scatter[np.ix_(order, order)]
    if isinstance(summary, classification.Confusion):
        names = np.array(summary.labels.tolist())
        return dict(
            zip(
                zip(names[summary.true], names[summary.predicted], strict=True),
                summary.weights,
                strict=True,
            )
        )
    return to_comparable(summary)


RANKING_OPTIONS = {
    "classes": np.array(["no", "yes"], object),
    "problem": score_histogram.BinaryProblem(1, 0),
    "span": (0, 2**64 - 1),
}
CASES = {
    "rows": (counts.ROW_COUNT, make_batch(NUMERIC_COLUMNS)),
    "labels": (counts.WEIGHTED_LABEL_COUNTS, make_batch(NUMERIC_COLUMNS)),
    "values": (counts.VALUE_COUNTS, make_batch(TEXT_COLUMNS + NULLABLE_COLUMNS)),
    "nnz": (counts.NNZ_COUNT, make_batch(NUMERIC_COLUMNS, is_sparse=True)),
    "missing counts": (missing_counts.MISSING_COUNTS, make_batch(TEXT_COLUMNS + NULLABLE_COLUMNS)),
    "min max": (min_max.MIN_MAX, make_batch(NUMERIC_COLUMNS + NULLABLE_COLUMNS)),
    "moments": (moments.MOMENTS, make_batch(NUMERIC_COLUMNS + NULLABLE_COLUMNS)),
    "weighted moments": (moments.WEIGHTED_MOMENTS, make_batch(NUMERIC_COLUMNS + NULLABLE_COLUMNS)),
    "sparse moments": (moments.WEIGHTED_MOMENTS, make_batch(NUMERIC_COLUMNS, is_sparse=True)),
    "grouped moments": (moments.WEIGHTED_CLASS_MOMENTS, make_batch(NUMERIC_COLUMNS, "colour")),
    "sparse grouped moments": (moments.CLASS_MOMENTS, make_batch(NUMERIC_COLUMNS, is_sparse=True)),
    "gram": (gram.REGRESSION_GRAM, make_batch(NUMERIC_COLUMNS, "amount")),
    "class gram": (
        AggregateRequest(gram.compute_class_gram, {"weighted": True}),
        make_batch(NUMERIC_COLUMNS, "colour"),
    ),
    "sparse gram": (gram.CLASS_GRAM, make_batch(NUMERIC_COLUMNS, is_sparse=True)),
    "basis": (
        algebra.Basis((*NUMERIC_COLUMNS, *NULLABLE_COLUMNS), (*TEXT_COLUMNS,), True).request,
        make_batch(NUMERIC_COLUMNS + NULLABLE_COLUMNS + TEXT_COLUMNS),
    ),
    "confusion": (classification.CONFUSION, make_batch(["colour"])),
    "ranked": (
        AggregateRequest(score_histogram._lift_scores, RANKING_OPTIONS),
        make_batch(["count"], "binary"),
    ),
    "coarse ranked": (
        AggregateRequest(score_histogram._lift_scores, RANKING_OPTIONS),
        make_batch(["normal"], "binary"),
    ),
}


def combine_randomly(summaries, rng):
    summaries = list(summaries)
    while len(summaries) > 1:
        index = rng.integers(len(summaries) - 1)
        summaries[index : index + 2] = [combine(*summaries[index : index + 2])]
    return summaries[0]


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("seed", range(4))
def test_summary_is_invariant_to_batching_and_grouping(name, seed, monkeypatch):
    monkeypatch.setattr(score_histogram, "MAX_DISTINCT_SCORES", 20)
    (request, rows), rng = CASES[name], np.random.default_rng(seed)
    boundaries = np.sort(rng.integers(0, len(rows) + 1, 12))
    # The repeated boundary creates an empty batch, whose summary is the identity.
    parts = [
        request.to_monoid(rows.take(part))
        for part in np.split(np.arange(len(rows)), [boundaries[0], *boundaries])
    ]
    assert any(part is None for part in parts)
    before = compute_fingerprint(parts)
    total = combine_randomly(parts, rng)
    assert_close(normalize_order(total), normalize_order(request.to_monoid(rows)), 1e-9, name)
    assert compute_fingerprint(parts) == before


@pytest.mark.parametrize("count", [1, 2, 5, 8, 37])
def test_reduction_tree_is_invariant_to_arrival_order(count):
    rng, totals = np.random.default_rng(count), set()
    values = rng.lognormal(0, 8, count)
    for _ in range(20):
        tree = ReductionTree()
        for index in rng.permutation(count).tolist():
            tree.add(index, (counts.ListMonoid((index,)), counts.Sum(values[index])))
        order, total = tree.pop_total()
        assert order.items == tuple(range(count))
        totals.add(total.value)
    assert len(totals) == 1
