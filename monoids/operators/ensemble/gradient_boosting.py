"""The operator for `GradientBoostingClassifier` and `GradientBoostingRegressor`."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn import ensemble
from sklearn.base import is_classifier
from sklearn.tree import DecisionTreeRegressor

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block, Blocks
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.trees.inputs import get_row_weights
from foldwise.monoids.trees.leaf_quantiles import Residuals, compute_leaf_quantiles
from foldwise.monoids.trees.node_rows import set_sample
from foldwise.monoids.trees.operator import TrainingSet, TreeOperator
from foldwise.monoids.trees.sampling import RowSample, sum_by_block
from foldwise.monoids.validation import hash_row_ids

_TREE_PARAMETERS = (
    *("ccp_alpha", "max_depth", "max_features", "max_leaf_nodes", "min_impurity_decrease"),
    *("min_samples_leaf", "min_samples_split", "min_weight_fraction_leaf"),
)
_ROBUST_LOSSES = ("absolute_error", "huber", "quantile")
# The values of the part "roles".
_IN_BAG, _OUT_OF_BAG, _VALIDATION = range(3)


@register(ensemble.GradientBoostingClassifier, ensemble.GradientBoostingRegressor)
class GradientBoostingOperator(TreeOperator):
    """Each row's score is kept in its block. Without subsampling and tied splits, the trees are
    scikit-learn's. `n_iter_no_change` holds out each row with probability `validation_fraction`.
    An estimator as `init` is fitted in memory.
    """

    class_state_bytes = 16  # a score and a gradient

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return estimator.init is None or isinstance(estimator.init, str)

    @classmethod
    def get_tree(cls, estimator: Any) -> Any:
        return DecisionTreeRegressor(
            **{name: getattr(estimator, name) for name in _TREE_PARAMETERS}
        )

    def count_trees(self, value_count: int) -> int:
        # Early stopping may end it after few rounds, and each round is checked as it is added.
        rounds = self.estimator.n_iter_no_change or self.estimator.n_estimators
        return int(rounds * (value_count if value_count > 2 else 1))

    def get_row_fraction(self, row_count: int) -> float:
        return float(self.estimator.subsample)

    def fit_dummy_data(self, batch: Batch, y: Any) -> Any:
        return self.fit_witness(
            batch, y, n_estimators=1, n_iter_no_change=None, subsample=1.0, verbose=0
        )

    def train(self, model: Any, data: TrainingSet, blocks: Blocks, runtime: FitRuntime) -> None:
        booster = _Booster(model, data, blocks, self.draw_seeds(1)[0])
        totals = booster.initialize()
        sample_size = max(int(model.subsample * sum(totals.values())), 1)
        rounds, losses, best_losses = [], [], np.full(model.n_iter_no_change or 0, np.inf)
        for index, seed in enumerate(self.draw_seeds(model.n_estimators)):
            scope = runtime.get_scope(str(index))
            compute = scope.checkpoints.compute
            if model.subsample < 1:
                blocks.update(partial(_draw_bag, RowSample.draw(totals, sample_size, seed, False)))
            if model.loss == "huber":
                model._loss.closs.delta = compute("delta", booster.compute_huber_delta)
            if not index:
                first_losses = compute("first losses", booster.compute_losses)
            rounds.append(compute("trees", booster.grow_round, seed, scope))
            blocks.update(partial(_add_trees, data, rounds[-1], model.learning_rate))
            losses.append(compute("losses", booster.compute_losses))
            runtime.check_memory(0)
            runtime.report_progress(index + 1, model.n_estimators)
            if model.n_iter_no_change:
                if not (losses[-1][_VALIDATION] + model.tol < best_losses).any():
                    break
                best_losses[index % len(best_losses)] = losses[-1][_VALIDATION]
        model.estimators_, model.n_estimators_ = np.array(rounds, object), len(rounds)
        model.train_score_, oob_scores, _ = np.array(losses).T.copy()
        if model.subsample < 1:
            model.oob_scores_, model.oob_score_ = oob_scores, oob_scores[-1]
            model.oob_improvement_ = -np.diff(oob_scores, prepend=first_losses[_OUT_OF_BAG])


@dataclass(frozen=True)
class _Booster:
    """The passes of one fit. Blocks have the parts "scores", "gradients" and "roles"."""

    model: Any
    data: TrainingSet
    blocks: Blocks
    seed: int

    def initialize(self) -> dict[Any, float]:
        """Fit `init_` and start at its scores. Return the training row count of each block."""
        model, blocks = self.model, self.blocks
        fraction = model.validation_fraction if model.n_iter_no_change else 0
        blocks.update(partial(_hold_out_rows, fraction, self.seed))
        scores = np.zeros((1, model.n_trees_per_iteration_))
        blocks.update(partial(_set_scores, scores))
        totals = blocks.aggregate(partial(_sum_targets, getattr(model, "n_classes_", 0))).value
        require_weight(totals if is_classifier(model) else totals[1])
        if is_classifier(model) and np.count_nonzero(totals) < 2:
            raise ValueError("y has 1 class with a non-zero weight, and at least 2 are required.")
        if is_classifier(model) and not totals.all() and model.n_iter_no_change:
            raise ValueError(
                f"validation_fraction={fraction} leaves no training row of some class. Use another "
                "random_state, or set n_iter_no_change=None."
            )
        if model.init_ != "zero":
            if is_classifier(model):
                model.init_.class_prior_ = totals / totals.sum()
            elif model.loss in _ROBUST_LOSSES:
                arguments = 1, model.init_.quantile, self.data.format.is_weighted
                model.init_.constant_[0] = compute_leaf_quantiles(
                    blocks, _get_residuals, *arguments
                )
            else:
                model.init_.constant_[0] = totals[0] / totals[1]
            X = np.zeros((1, model.n_features_in_))
            scores = compat.compute_initial_scores(
                X, model.init_, model._loss, is_classifier(model)
            )
            blocks.update(partial(_set_scores, scores))
        return sum_by_block(blocks, _is_training)

    def compute_huber_delta(self) -> float:
        return float(
            compute_leaf_quantiles(self.blocks, _get_distances, 1, self.model.alpha, True)[0]
        )

    def compute_losses(self) -> Array:
        """Return the mean loss of the rows of each role, as `train_score_` has it."""
        losses, weights = self.blocks.aggregate(partial(_sum_losses, self.model._loss)).value
        is_halved = self.model.loss in ("log_loss", "squared_error")
        factor = 2 if is_halved and self.model.n_trees_per_iteration_ == 1 else 1
        with np.errstate(invalid="ignore"):
            return np.asarray(factor * losses / weights)

    def grow_round(self, seed: int, runtime: FitRuntime) -> list[Any]:
        model, trees = self.model, []
        self.blocks.update(partial(_store_gradients, copy.deepcopy(model._loss)))
        for column in range(model.n_trees_per_iteration_):
            self.blocks.update(partial(_set_sample, column))
            scope, template = runtime.get_scope(str(column)), model.estimators_[0, 0]
            trees.append(
                tree := self.data.grow_estimator(self.blocks, template, seed + column, scope)
            )
            if model.loss in _ROBUST_LOSSES:
                self._set_leaf_quantiles(tree)
            elif is_classifier(model):
                self._set_newton_steps(tree, column)
        return trees

    def _set_newton_steps(self, tree: Any, column: int) -> None:
        class_count = self.model.n_classes_
        label = column if class_count > 2 else 1
        lift = partial(_sum_derivatives, self.data, tree, label, self.model.loss == "exponential")
        gradients, hessians = self.blocks.aggregate(lift).value
        gradients *= (class_count - 1) / class_count if class_count > 2 else 1
        is_curved = np.abs(hessians) > 1e-150
        tree.tree_.value[:, 0, 0] = gradients * is_curved / np.where(is_curved, hessians, 1)

    def _set_leaf_quantiles(self, tree: Any) -> None:
        model, leaves = self.model, np.flatnonzero(tree.tree_.children_left < 0)
        get_residuals = partial(_get_leaf_residuals, self.data, tree, leaves)
        quantile = model.alpha if model.loss == "quantile" else 0.5
        values = compute_leaf_quantiles(self.blocks, get_residuals, len(leaves), quantile, True)
        if model.loss == "huber":
            lift = partial(_sum_clipped_residuals, get_residuals, values, model._loss.closs.delta)
            values += self.blocks.aggregate(lift).value / tree.tree_.weighted_n_node_samples[leaves]
        tree.tree_.value[leaves, 0, 0] = values


def _is_training(block: Block) -> Array:
    return np.asarray(block["roles"] != _VALIDATION)


def _get_training_weights(block: Block) -> Array:
    return np.asarray(get_row_weights(block, []) * _is_training(block))


def _hold_out_rows(fraction: float, seed: int, block: Block) -> None:
    block["roles"] = (hash_row_ids(block["row_ids"], seed) < fraction) * np.uint8(_VALIDATION)


def _draw_bag(sample: RowSample, block: Block) -> None:
    is_training = _is_training(block)
    roles = np.where(sample.count_draws(block, is_training), _IN_BAG, _OUT_OF_BAG)
    block["roles"] = np.where(is_training, roles, _VALIDATION).astype(np.uint8)


def _sum_targets(class_count: int, block: Block) -> Sum:
    targets, weights = block["targets"][:, 0], _get_training_weights(block)
    if class_count:
        return Sum(np.bincount(targets, weights, class_count))
    return Sum(np.array([(targets * weights).sum(), weights.sum()]))


def _set_scores(scores: Array, block: Block) -> None:
    block["scores"] = scores.repeat(len(block["targets"]), axis=0)


def _add_trees(data: TrainingSet, trees: list[Any], learning_rate: float, block: Block) -> None:
    rows = np.arange(len(block["targets"]))
    values = [tree.tree_.value.take(data.find_leaves(tree, block, rows)) for tree in trees]
    block["scores"] = block["scores"] + learning_rate * np.column_stack(values)


def _store_gradients(loss: Any, block: Block) -> None:
    gradients = loss.gradient(block["targets"][:, 0].astype(float), block["scores"])
    block["gradients"] = -gradients.reshape(len(gradients), -1)


def _set_sample(column: int, block: Block) -> None:
    weights = get_row_weights(block, []) * (block["roles"] == _IN_BAG)
    set_sample(block, block["gradients"][:, [column]], weights)


def _sum_losses(loss: Any, block: Block) -> Sum:
    weights = get_row_weights(block, [])
    losses = loss.loss(block["targets"][:, 0].astype(float), block["scores"], weights)
    return Sum(np.array([np.bincount(block["roles"], values, 3) for values in (losses, weights)]))


def _sum_derivatives(
    data: TrainingSet, tree: Any, label: int, is_exponential: bool, block: Block
) -> Sum:
    rows = block["sample"]
    leaves, gradients = data.find_leaves(tree, block, rows), block["y"].take(rows)
    probabilities = (block["targets"].take(rows) == label) - gradients
    hessians = np.abs(gradients) if is_exponential else probabilities * (1 - probabilities)
    terms = (values * block["weights"].take(rows) for values in (gradients, hessians))
    return Sum(np.array([np.bincount(leaves, values, tree.tree_.node_count) for values in terms]))


def _get_residuals(block: Block) -> Residuals:
    residuals = (block["targets"] - block["scores"])[_is_training(block), 0]
    weights = get_row_weights(block, [])[_is_training(block)]
    return np.zeros(len(residuals), np.intp), residuals, weights


def _get_distances(block: Block) -> Residuals:
    leaves, residuals, weights = _get_residuals(block)
    return leaves, np.abs(residuals), weights


def _get_leaf_residuals(data: TrainingSet, tree: Any, leaves: Array, block: Block) -> Residuals:
    rows = block["sample"]
    indices = leaves.searchsorted(data.find_leaves(tree, block, rows))
    return indices, (block["targets"] - block["scores"]).take(rows), block["weights"].take(rows)


def _sum_clipped_residuals(get_residuals: Any, medians: Array, delta: float, block: Block) -> Sum:
    leaves, residuals, weights = get_residuals(block)
    terms = (residuals - medians.take(leaves)).clip(-delta, delta) * weights
    return Sum(np.bincount(leaves, terms, len(medians)))
