"""Exact quantiles of the residuals in each leaf, for losses that have no Newton step."""

from functools import partial
from typing import Any

import numpy as np
from scipy import sparse

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block, BlockFunction, Blocks
from foldwise.monoids.operator import FitContext
from foldwise.monoids.requests import AggregateRequest, run_generator
from foldwise.monoids.summaries.quantiles import compute_order_statistics

#: The leaf index, residual and weight of some rows. The weights may be None.
type Residuals = tuple[Array, Array, Array | None]


def compute_leaf_quantiles(
    blocks: Blocks,
    get_residuals: BlockFunction[Residuals],
    leaf_count: int,
    quantile: float,
    is_weighted: bool,
) -> Array:
    """Return what scikit-learn's losses compute: `np.percentile`, or its weighted percentile."""
    blocks.update(partial(_store_residuals, get_residuals, leaf_count))
    example = Batch(np.empty((0, leaf_count)), np.empty(0), weights=np.empty(0))
    level = 100 * quantile
    search = compute_order_statistics(
        FitContext(example, 0), level, weighted=is_weighted, implicit_zeros=False
    )
    histograms = run_generator(search, lambda request: blocks.aggregate(partial(_lift, request)))
    method = "compute_weighted_percentiles" if is_weighted else "compute_percentiles"
    return np.array([getattr(histogram, method)(level) for histogram in histograms])


def _store_residuals(
    get_residuals: BlockFunction[Residuals], leaf_count: int, block: Block
) -> None:
    leaves, residuals, weights = get_residuals(block)
    rows = np.arange(len(leaves) + 1)
    matrix = sparse.csr_matrix((residuals.copy(), leaves, rows), (len(leaves), leaf_count))
    block["residuals"] = Batch(
        matrix, rows[1:], weights=None if weights is None else weights.copy()
    )


def _lift(request: AggregateRequest, block: Block) -> Any:
    return request.to_monoid(block["residuals"])
