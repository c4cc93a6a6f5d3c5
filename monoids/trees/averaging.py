"""Ensembles that average independent trees, each grown on its own sample of the rows."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from typing import Any
from warnings import warn

import numpy as np

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import BudgetError
from foldwise.monoids.blocks import Block, Blocks
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.summaries.counts import ListMonoid, Sum
from foldwise.monoids.trees.config import count_node_bytes
from foldwise.monoids.trees.inputs import get_row_weights
from foldwise.monoids.trees.node_rows import set_sample
from foldwise.monoids.trees.operator import TrainingSet, TreeOperator
from foldwise.monoids.trees.sampling import RowSample, sum_by_block


@dataclass(frozen=True)
class OutOfBag:
    """For each row, the sum of the values of the trees that did not draw it, and their number."""

    sums: Array
    counts: Array
    targets: Array


class AveragingOperator(TreeOperator):
    """The shared training of forests and bagging."""

    def get_row_fraction(self, row_count: int) -> float:
        size = self.estimator.max_samples or 1.0
        fraction = float(size) / (row_count if isinstance(size, Integral) else 1)
        return 1 - math.exp(-fraction) if self.estimator.bootstrap else min(fraction, 1)

    def count_row_bytes(self, value_count: int) -> int:
        # The predictions exist per block and joined, and the metric makes a few copies of y.
        return (16 * value_count + 64) * bool(self.estimator.oob_score)

    def draw_samples(
        self, data: TrainingSet, blocks: Blocks, class_weights: list[Array], seeds: list[int]
    ) -> tuple[int, list[RowSample]]:
        """Return the size of each tree's sample, and the samples, which follow the row weights."""
        model = self.estimator
        totals = sum_by_block(blocks, partial(get_row_weights, class_weights=class_weights))
        is_weighted = data.format.is_weighted or class_weights
        weights = np.array(list(totals.values())) if is_weighted else None
        size = compat.count_bootstrap_rows(data.row_count, model.max_samples, weights)
        if not model.bootstrap and size > data.row_count:
            raise ValueError(
                f"max_samples={size} must be <= {data.row_count} with bootstrap=False."
            )
        if not model.bootstrap and is_weighted:
            raise BudgetError(
                "it can draw weighted rows with bootstrap=False only in memory. Raise memory=, or "
                "set bootstrap=True."
            )
        return size, [RowSample.draw(totals, size, seed, model.bootstrap) for seed in seeds]

    def set_out_of_bag(self, model: Any, out_of_bag: OutOfBag) -> None:
        raise NotImplementedError

    def grow_trees(
        self,
        model: Any,
        data: TrainingSet,
        blocks: Blocks,
        runtime: FitRuntime,
        inputs: Iterable[TreeInput],
    ) -> None:
        """Replace the dummy tree of `model` with one tree for each of `inputs`."""
        template = model.estimators_.pop()

        def grow_estimator(tree_input: TreeInput, scope: FitRuntime) -> Any:
            if tree_input.is_balanced:
                tree_input = replace(
                    tree_input, tree_weights=tree_input.balance_classes(data, blocks)
                )
            blocks.update(tree_input.set_sample)
            return data.grow_estimator(blocks, template, tree_input.seed, scope, tree_input.columns)

        for index, tree_input in enumerate(inputs):
            scope = runtime.get_scope(str(index))
            tree = scope.checkpoints.compute("tree", grow_estimator, tree_input, scope)
            model.estimators_.append(tree)
            self._check_growth(data, model.estimators_, runtime)
            if model.oob_score:
                blocks.update(partial(tree_input.add_out_of_bag, data, tree, index == 0))
        if model.oob_score:
            self.set_out_of_bag(model, _collect_out_of_bag(blocks))

    def _check_growth(self, data: TrainingSet, trees: list[Any], runtime: FitRuntime) -> None:
        """Report progress, and raise BudgetError as soon as `trees` show that the rest cannot fit."""
        size, total = data.model_size, self.estimator.n_estimators
        runtime.report_progress(len(trees), total)
        node_bytes = count_node_bytes(trees[0].tree_.value[0].size)
        used = node_bytes * sum(tree.tree_.node_count for tree in trees)
        try:
            runtime.check_memory(used * (total - len(trees)) // len(trees))
        except BudgetError:
            limit = int(0.8 * (runtime.measure_headroom() + used))
            raise size.make_error(used * total // len(trees), limit) from None


@dataclass(frozen=True)
class TreeInput:
    """The seed, rows and `columns` of one tree.

    The rows are drawn with probabilities from `class_weights` and the sample weights. Without a
    `sample`, all rows are used, with those weights. They are then weighted by `tree_weights`, or so
    that their classes are balanced.
    """

    seed: int
    sample: RowSample | None
    class_weights: Sequence[Array] = ()
    tree_weights: Sequence[Array] = ()
    is_balanced: bool = False
    columns: Array | None = None

    def get_weights(self, block: Block) -> Array:
        weights = get_row_weights(block, self.class_weights)
        return self.sample.count_draws(block, weights) if self.sample else weights

    def set_sample(self, block: Block) -> None:
        weights = self.get_weights(block) * get_row_weights(block, self.tree_weights, False)
        set_sample(block, block["targets"], weights)

    def balance_classes(self, data: TrainingSet, blocks: Blocks) -> list[Array]:
        """Return the weights that give each class of these rows the same total."""
        totals = blocks.aggregate(partial(self._count_classes, list(map(len, data.format.classes))))
        return data.format.compute_class_weights("balanced", [total.value for total in totals])

    def _count_classes(self, class_counts: list[int], block: Block) -> tuple[Sum, ...]:
        weights, outputs = self.get_weights(block), block["targets"].T
        pairs = zip(outputs, class_counts, strict=True)
        return tuple(Sum(np.bincount(labels, weights, count)) for labels, count in pairs)

    def add_out_of_bag(self, data: TrainingSet, tree: Any, is_first: bool, block: Block) -> None:
        is_unused, values = self.get_weights(block) == 0, tree.tree_.value
        rows = np.flatnonzero(is_unused)
        sums = np.zeros((len(is_unused), *values.shape[1:]))
        sums[rows] = values[data.find_leaves(tree, block, rows, self.columns)]
        block["oob_sums"] = sums if is_first else sums + block["oob_sums"]
        block["oob_counts"] = is_unused + (0 if is_first else block["oob_counts"])


def _collect_out_of_bag(blocks: Blocks) -> OutOfBag:
    """Return what `TreeInput.add_out_of_bag` has summed, in row order."""
    parts = list(zip(*blocks.aggregate(_copy_out_of_bag).items, strict=True))
    row_ids, *arrays = (np.concatenate(parts.pop(0)) for _ in range(4))
    order = slice(None) if (np.diff(row_ids) > 0).all() else row_ids.argsort()
    result = OutOfBag(*(array[order] for array in arrays))
    if not result.counts.all():
        message = "Some inputs do not have OOB scores, because every tree was trained on them."
        warn(f"{message} Use more trees for a reliable OOB estimate.", stacklevel=1)
    return result


def _copy_out_of_bag(block: Block) -> ListMonoid:
    names = "row_ids", "oob_sums", "oob_counts", "targets"
    return ListMonoid((tuple(block[name].copy() for name in names),))
