"""Random samples of all rows, of which each block draws its own share."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block, Blocks
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.summaries.counts import ListMonoid

#: A number for the index of each block.
type BlockTotals = dict[Any, float]


def sum_by_block(blocks: Blocks, get_weights: Callable[[Block], Array]) -> BlockTotals:
    return dict(blocks.aggregate(partial(_sum_block, get_weights)).items)


def _sum_block(get_weights: Callable[[Block], Array], block: Block) -> ListMonoid:
    return ListMonoid(((block["index"], float(get_weights(block).sum())),))


@dataclass(frozen=True)
class RowSample:
    """A sample of which `counts[index]` rows are in the block with that index."""

    seed: int
    counts: dict[Any, int]
    replace: bool

    @classmethod
    def draw(cls, totals: BlockTotals, size: int, seed: int, replace: bool = True) -> Self:
        """Draw `size` rows by their weights, which must be 0 or 1 without `replace`."""
        rng, weights = np.random.default_rng(seed), np.array(list(totals.values()))
        require_weight(weights)
        if replace:
            counts = rng.multinomial(size, weights / weights.sum())
        else:
            counts = rng.multivariate_hypergeometric(weights.astype(np.int64), size)
        return cls(seed, dict(zip(totals, counts.tolist(), strict=True)), replace)

    def count_draws(self, block: Block, weights: Array) -> Array:
        """Return how often each row of `block` is drawn. `weights` are those of `totals`."""
        rng, size = (
            np.random.default_rng([self.seed, *block["index"], 1]),
            self.counts[block["index"]],
        )
        if not size:
            rows = np.empty(0, np.intp)
        elif not self.replace:
            rows = rng.choice(np.flatnonzero(weights), size, replace=False, shuffle=False)
        elif weights.min() == weights.max():
            rows = rng.integers(len(weights), size=size)
        else:
            return np.asarray(rng.multinomial(size, weights / weights.sum()) * (weights > 0))
        return np.bincount(rows, minlength=len(weights))
