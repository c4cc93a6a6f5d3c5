"""The boosting rounds of `HistGradientBoosting`, and their early stopping."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import batched
from typing import Any

import numpy as np
from sklearn.metrics import check_scoring, get_scorer_names

from foldwise.backends.columnar.columns import Array
from foldwise.backends.errors import DataError
from foldwise.monoids.blocks import Block, Blocks, Piece, stack_pieces
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.summaries.counts import ListMonoid, Sum
from foldwise.monoids.trees.histogram.grower import GroupGrower, Growth
from foldwise.monoids.trees.histogram.partition import (
    ROOT,
    BinnedTree,
    reset_partitions,
    split_nodes,
)
from foldwise.monoids.trees.inputs import get_row_weights
from foldwise.monoids.trees.leaf_quantiles import Residuals, compute_leaf_quantiles

_COLLECTED_COPIES = 3
# The partitions stay in memory if they take at most this fraction of the free budget.
_MAX_RESIDENT_FRACTION = 0.25


@dataclass(frozen=True)
class Weighting:
    """The weights that scikit-learn gives to some rows: none, their own, or times `class_weights`."""

    class_weights: list[Array]

    def get_weights(self, rows: Block) -> Array | None:
        is_weighted = self.class_weights or "sample_weights" in rows
        return get_row_weights(rows, self.class_weights) if is_weighted else None


class Booster:
    """Trains `model`, whose bins and loss are set, on `blocks`.

    The validation rows are in `validation_blocks`, which may be the same. Blocks get the parts
    "scores", "gradients", "hessians" and "validation scores", with a column per tree of a round.
    """

    def __init__(
        self,
        model: Any,
        blocks: Blocks,
        validation_blocks: Blocks,
        weightings: tuple[Weighting, Weighting],
        runtime: FitRuntime,
    ) -> None:
        self._model, self._runtime = model, runtime
        self._blocks, self._validation_blocks = blocks, validation_blocks
        self._weighting, self._validation_weighting = weightings
        self._columns = range(model.n_trees_per_iteration_)
        self._uses_scorer = model.do_early_stopping_ and model.scoring != "loss"
        self._collected: list[Piece] = []

    def train(self) -> None:
        model, runtime = self._model, self._runtime
        self._initialize()
        self._set_resident_parts()
        grower = GroupGrower(self._blocks, self._row_count, self._get_grower_parameters(), runtime)
        should_stop = self._evaluate(runtime)
        while not should_stop and model.n_iter_ < model.max_iter:
            scope = runtime.get_scope(str(model.n_iter_))
            self._add_round(grower, scope)
            should_stop = self._evaluate(scope)
            runtime.report_progress(model.n_iter_, model.max_iter)
        model.train_score_, model.validation_score_ = map(np.array, self._get_scores())

    def _get_scores(self) -> tuple[list[float], list[float]]:
        return self._model.train_score_, self._model.validation_score_

    def _initialize(self) -> None:
        model, loss = self._model, self._model._loss
        class_count = len(getattr(model, "classes_", ()))
        summary = self._blocks.aggregate(partial(_summarize_targets, self._weighting, class_count))
        self._row_count, self._has_missing, totals, invalid_count = (item.value for item in summary)
        require_weight(totals if class_count else totals[1])
        if model.loss in ("gamma", "poisson") and (
            invalid_count[int(model.loss == "gamma")] or totals[0] <= 0
        ):
            condition = (
                "strictly positive y" if model.loss == "gamma" else "non-negative y and sum(y) > 0"
            )
            raise ValueError(f"loss={model.loss!r} requires {condition}.")
        if class_count:
            baseline = loss.fit_intercept_only(np.arange(class_count, dtype=float), totals)
        elif loss.differentiable:
            baseline = loss.fit_intercept_only(totals[:1] / totals[1])
        else:
            self._blocks.update(partial(_set_scores, np.zeros((1, 1))))
            self._blocks.update(partial(reset_partitions, [0]))
            baseline = self._compute_quantiles(BinnedTree(0, {}, [ROOT]))
        model._baseline_prediction = baseline = np.reshape(baseline, (1, -1))
        model._predictors, model.train_score_, model.validation_score_ = [], [], []
        self._blocks.update(partial(_set_scores, baseline))
        self._validation_blocks.update(partial(_set_validation_scores, baseline))
        if self._uses_scorer:
            self._collect_scored_rows()

    def _set_resident_parts(self) -> None:
        """Keep the partitions in memory if they fit, since each pass changes them."""
        size = np.uint32().nbytes * self._row_count * len(self._columns)
        is_resident = size <= _MAX_RESIDENT_FRACTION * self._runtime.measure_headroom()
        self._blocks.resident_parts = {
            f"partition {column}" for column in self._columns if is_resident
        }

    def _add_round(self, grower: GroupGrower, runtime: FitRuntime) -> None:
        model, blocks, checkpoints = self._model, self._blocks, runtime.checkpoints
        groups = list(batched(self._columns, grower.group_size, strict=False))
        if checkpoints.load(str(groups[-1])) is None:
            blocks.update(partial(_store_gradients, model._loss, self._weighting))
        results = []
        for group in groups:
            blocks.update(partial(reset_partitions, group))
            grow = partial(self._grow_trees, grower, group)
            trees, model._feature_subsample_rng = checkpoints.compute(str(group), grow)
            results += trees
        trees, values, predictors = map(list, zip(*results, strict=True))
        model._predictors.append(predictors)
        blocks.update(partial(_add_leaf_values, trees, values))
        if model.do_early_stopping_ and not self._uses_scorer:
            update = partial(_add_validation_scores, predictors, model.max_bins)
            self._validation_blocks.update(update)
        for rows in self._collected:
            _add_predictions(predictors, model.max_bins, rows["bins"], rows["scores"])

    def _grow_trees(self, grower: GroupGrower, columns: Sequence[int]) -> tuple[list[Any], Any]:
        rng = self._model._feature_subsample_rng
        return list(map(self._finish_tree, grower.grow_trees(columns, rng))), rng

    def _finish_tree(self, growth: Growth) -> tuple[BinnedTree, Array, Any]:
        """Return the tree, the values of its leaves and its `TreePredictor`."""
        model, (tree, leaves) = self._model, growth.describe_tree()
        if not model._loss.differentiable:
            self._blocks.update(partial(split_nodes, {tree.column: tree.splits}))
            for leaf, value in zip(leaves, self._compute_quantiles(tree), strict=True):
                leaf.value = model.learning_rate * value
        values = np.array([leaf.value for leaf in leaves])
        return tree, values, growth.grower.make_predictor(model._bin_mapper.bin_thresholds_)

    def _get_grower_parameters(self) -> dict[str, Any]:
        model, width = self._model, self._model.n_features_in_
        constraints = compat.check_monotonic_constraints(model, model.monotonic_cst)
        if model.is_categorical_ is not None:
            constraints = constraints[np.argsort(~model.is_categorical_, kind="stable")]
        names = "max_leaf_nodes", "max_depth", "min_samples_leaf", "l2_regularization"
        return {name: getattr(model, name) for name in names} | {
            "X_binned": np.zeros((1, width), np.uint8, order="F"),
            "gradients": np.zeros(1, np.float32),
            "hessians": np.ones(1 if model._loss.constant_hessian else 2, np.float32),
            "n_bins": model.max_bins + 1,
            "n_bins_non_missing": model._bin_mapper.n_bins_non_missing_,
            "has_missing_values": self._has_missing > 0,
            "is_categorical": model._is_categorical_remapped,
            "monotonic_cst": constraints,
            "interaction_cst": model._check_interaction_cst(width),
            "feature_fraction_per_split": model.max_features,
            "shrinkage": model.learning_rate,
            "n_threads": 1,
        }

    def _compute_quantiles(self, tree: BinnedTree) -> Array:
        model = self._model
        quantile = model.quantile if model.loss == "quantile" else 0.5
        get_residuals, is_weighted = partial(_get_residuals, tree), not model._loss.constant_hessian
        return compute_leaf_quantiles(
            self._blocks, get_residuals, len(tree.leaves), quantile, is_weighted
        )

    def _evaluate(self, runtime: FitRuntime) -> bool:
        """Append the scores of the model so far, and return whether training should stop."""
        model = self._model
        if self._uses_scorer:
            return self._apply_scorer()
        if not model.do_early_stopping_:
            return False
        losses = runtime.checkpoints.compute("losses", self._compute_losses)
        for scores, loss in zip(self._get_scores(), losses, strict=False):
            scores.append(-loss)
        return bool(model._should_stop(self._get_scores()[len(losses) - 1]))

    def _compute_losses(self) -> list[float]:
        loss = self._model._loss
        sums = [self._blocks.aggregate(partial(_sum_training_loss, loss, self._weighting))]
        if self._model._use_validation_data:
            lift = partial(_sum_validation_loss, loss, self._validation_weighting)
            sums.append(self._validation_blocks.aggregate(lift))
            _require_validation_rows(sums[1].value[1])
        return [float(np.divide(*total.value)) for total in sums]

    def _collect_scored_rows(self) -> None:
        """Load the rows that `scoring` sees, since a scorer needs all its rows at once."""
        model = self._model
        model._scorer = check_scoring(model, model.scoring)
        sources = [("scored", self._blocks, self._weighting)]
        if model._use_validation_data:
            sources.append(("validation", self._validation_blocks, self._validation_weighting))
        for name, blocks, weighting in sources:
            _require_validation_rows(
                row_count := blocks.aggregate(partial(_count_rows, name)).value
            )
            row_size = model.n_features_in_ + 16 * len(self._columns) + 32
            self._runtime.check_memory(_COLLECTED_COPIES * row_count * row_size)
            rows = stack_pieces(blocks.aggregate(partial(_copy_rows, name)).items)
            rows["scores"] = model._baseline_prediction.repeat(row_count, axis=0)
            self._collected.append(rows | {"weights": weighting.get_weights(rows)})

    def _apply_scorer(self) -> bool:
        model = self._model
        data = [(rows["bins"], rows["targets"][:, 0], rows["weights"]) for rows in self._collected]
        # Any other scorer may call the model on other rows.
        scores = [rows["scores"] for rows in self._collected if model.scoring in get_scorer_names()]
        return bool(model._check_early_stopping_scorer(*data[0], *data[-1], *scores))


def _require_validation_rows(weight: float) -> None:
    if not weight:
        raise DataError("it has no validation rows with a non-zero weight; check validation=.")


def _get_targets(rows: Block) -> Array:
    return np.asarray(rows["targets"][:, 0], float)


def _summarize_targets(weighting: Weighting, class_count: int, block: Block) -> tuple[Sum, ...]:
    targets, weights = block["targets"][:, 0], get_row_weights(block, weighting.class_weights)
    if class_count:
        totals = np.bincount(targets, weights, class_count)
    else:
        totals = np.array([(targets * weights).sum(), weights.sum()])
    invalid_counts = np.array([(targets < 0).sum(), (targets <= 0).sum()])
    return tuple(map(Sum, (len(targets), block["has_missing"].astype(int), totals, invalid_counts)))


def _set_scores(baseline: Array, block: Block) -> None:
    block["scores"] = baseline.T.repeat(len(block["targets"]), axis=1).T


def _set_validation_scores(baseline: Array, block: Block) -> None:
    block["validation scores"] = baseline.T.repeat(len(block["validation"]["bins"]), axis=1).T


def _store_gradients(loss: Any, weighting: Weighting, block: Block) -> None:
    y, scores, weights = _get_targets(block), block["scores"], weighting.get_weights(block)
    gradients, hessians = loss.init_gradient_and_hessian(len(y), np.float32, "F")
    if loss.constant_hessian:
        loss.gradient(y, scores, weights, gradients)
    else:
        loss.gradient_hessian(y, scores, weights, gradients, hessians)
    block["gradients"], block["hessians"] = (
        np.atleast_2d(gradients.T).T,
        np.atleast_2d(hessians.T).T,
    )


def _add_leaf_values(trees: list[BinnedTree], values: list[Array], block: Block) -> None:
    split_nodes({tree.column: tree.splits for tree in trees}, block)
    scores = np.require(block["scores"], requirements=["F", "W"])
    for tree, leaf_values in zip(trees, values, strict=True):
        tree.add_values(leaf_values, block, scores[:, tree.column])
    block["scores"] = scores


def _add_validation_scores(predictors: list[Any], missing_bin: int, block: Block) -> None:
    scores = np.require(block["validation scores"], requirements=["F", "W"])
    _add_predictions(predictors, missing_bin, block["validation"]["bins"], scores)
    block["validation scores"] = scores


def _add_predictions(predictors: list[Any], missing_bin: int, bins: Array, scores: Array) -> None:
    for column, predictor in enumerate(predictors):
        scores[:, column] += predictor.predict_binned(bins, missing_bin, 1)


def _get_residuals(tree: BinnedTree, block: Block) -> Residuals:
    residuals = _get_targets(block) - block["scores"][:, 0]
    return tree.find_leaves(block), residuals, block.get("sample_weights")


def _sum_training_loss(loss: Any, weighting: Weighting, block: Block) -> Sum:
    return _sum_loss(loss, weighting, block, block["scores"])


def _sum_validation_loss(loss: Any, weighting: Weighting, block: Block) -> Sum:
    return _sum_loss(loss, weighting, block["validation"], block["validation scores"])


def _sum_loss(loss: Any, weighting: Weighting, rows: Block, scores: Array) -> Sum:
    weights = weighting.get_weights(rows)
    total = loss.loss(_get_targets(rows), scores, weights).sum()
    return Sum(np.array([total, len(scores) if weights is None else weights.sum()]))


def _count_rows(name: str, block: Block) -> Sum:
    return Sum(len(block[name]["bins"]))


def _copy_rows(name: str, block: Block) -> ListMonoid:
    return ListMonoid(({key: values.copy() for key, values in block[name].items()},))
