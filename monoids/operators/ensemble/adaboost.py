"""The operators for AdaBoost of decision trees: SAMME for classes and AdaBoost.R2 for numbers."""

import math
from functools import partial
from typing import Any
from warnings import warn

import numpy as np
from sklearn import ensemble
from sklearn.base import clone, is_classifier
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block, Blocks
from foldwise.monoids.common.targets import require_weight
from foldwise.monoids.compat import override_methods
from foldwise.monoids.operator import suppress_warnings
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.summaries.counts import ListMonoid, Sum
from foldwise.monoids.trees.criteria import EPSILON
from foldwise.monoids.trees.inputs import get_row_weights
from foldwise.monoids.trees.node_rows import set_sample
from foldwise.monoids.trees.operator import TrainingSet, TreeOperator, is_numeric_tree
from foldwise.monoids.trees.sampling import RowSample, sum_by_block


@register(ensemble.AdaBoostClassifier, ensemble.AdaBoostRegressor)
class AdaBoostOperator(TreeOperator):
    """Boosts decision trees, with each row's weight kept in its block. Any other base estimator is
    fitted in memory, and so is a tree with `categorical_features`.
    """

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return is_numeric_tree(cls.get_tree(estimator), estimator)

    @classmethod
    def get_tree(cls, estimator: Any) -> Any:
        if estimator.estimator is not None:
            return estimator.estimator
        if is_classifier(estimator):
            return DecisionTreeClassifier(max_depth=1)
        return DecisionTreeRegressor(max_depth=3)

    def fit_dummy_data(self, batch: Batch, y: Any) -> Any:
        # On dummy rows the tree may be no better than chance, which `fit` would reject.
        def add_tree(iboost: int, X: Any, y: Any, *_: Any) -> tuple[None, None, None]:
            tree = model._make_estimator().fit(X, y)
            if is_classifier(model):
                model.classes_, model.n_classes_ = tree.classes_, len(tree.classes_)
            return None, None, None

        model = clone(self.estimator)
        with override_methods(model, {"_boost": add_tree}), suppress_warnings():
            return model.fit(batch.native()[0], y)

    def train(self, model: Any, data: TrainingSet, blocks: Blocks, runtime: FitRuntime) -> None:
        template = model.estimators_.pop()
        blocks.update(_reset_weights)
        for index, seed in enumerate(self.draw_seeds(model.n_estimators)):
            scope = runtime.get_scope(str(index))
            compute = scope.checkpoints.compute
            totals = compute("totals", sum_by_block, blocks, _get_weights)
            if not math.isfinite(total := sum(totals.values())):
                message = (
                    f"The sample weights overflowed in round {index - 1}, so boosting stopped."
                )
                warn(f"{message} Lower learning_rate={model.learning_rate}.", stacklevel=1)
            if index and not 0 < total < math.inf:
                break
            require_weight(total)
            blocks.update(partial(_normalize_weights, total))
            sample = None if is_classifier(model) else RowSample.draw(totals, data.row_count, seed)
            tree = compute("tree", _grow_estimator, data, blocks, template, sample, seed, scope)
            blocks.update(partial(_store_errors, data, tree))
            if not is_classifier(model):
                largest = max(compute("largest", blocks.aggregate, _find_largest_error).items)
                blocks.update(partial(_scale_errors, largest or 1, model.loss))
            error_sum, weight_sum = compute("error", blocks.aggregate, _sum_errors).value
            if not self._add_tree(model, tree, error_sum / weight_sum):
                break
            shift = 0 if is_classifier(model) else 1  # AdaBoost.R2 lowers the weights of good rows
            blocks.update(partial(_raise_weights, model.estimator_weights_[index], shift))
            runtime.check_memory(0)
            runtime.report_progress(index + 1, model.n_estimators)

    def _add_tree(self, model: Any, tree: Any, error: float) -> bool:
        """Add `tree` with its weight, unless it is too weak. Return whether boosting continues."""
        index, class_count = len(model.estimators_), getattr(model, "n_classes_", 2)
        if error > 0 and error >= 1 - 1 / class_count:
            if not index and is_classifier(model):
                raise ValueError(f"The first tree's error of {error:.3g} is no better than chance.")
            model.estimators_ = model.estimators_ or [tree]
            return False
        model.estimators_.append(tree)
        model.estimator_errors_[index], model.estimator_weights_[index] = error, 1
        if error > 0:
            log_odds = math.log((1 - error) / error) + math.log(class_count - 1)
            model.estimator_weights_[index] = model.learning_rate * log_odds
        return error > 0


def _grow_estimator(
    data: TrainingSet,
    blocks: Blocks,
    template: Any,
    sample: RowSample | None,
    seed: int,
    runtime: FitRuntime,
) -> Any:
    class_weights = data.format.compute_class_weights(template.class_weight)
    blocks.update(partial(_set_sample, sample, class_weights))
    return data.grow_estimator(blocks, template, seed, runtime)


def _set_sample(sample: RowSample | None, class_weights: list[Array], block: Block) -> None:
    weights = _get_weights(block) * get_row_weights(block, class_weights, use_samples=False)
    rows = None
    if sample:
        rows = np.arange(len(weights)).repeat(sample.count_draws(block, weights))
        weights = np.ones(len(weights))
    set_sample(block, block["targets"], weights, rows)


def _get_weights(block: Block) -> Array:
    weights: Array = block["boost_weights"]
    return weights


def _reset_weights(block: Block) -> None:
    block["boost_weights"] = get_row_weights(block, []).copy()


def _normalize_weights(total: float, block: Block) -> None:
    is_used = get_row_weights(block, []) > 0
    block["boost_weights"] = np.maximum(_get_weights(block) / total, EPSILON) * is_used


def _store_errors(data: TrainingSet, tree: Any, block: Block) -> None:
    targets, values = block["targets"][:, 0], tree.tree_.value[:, 0]
    leaves = data.find_leaves(tree, block, np.arange(len(targets)))
    if is_classifier(tree):
        errors = values.argmax(axis=1).take(leaves) != targets
    else:
        errors = np.abs(values.take(leaves) - targets)
    block["errors"] = errors * (_get_weights(block) > 0)


def _find_largest_error(block: Block) -> ListMonoid:
    return ListMonoid((float(block["errors"].max()),))


def _scale_errors(largest: float, loss: str, block: Block) -> None:
    errors = block["errors"] / largest
    block["errors"] = {"linear": errors, "square": errors**2}.get(loss, 1 - np.exp(-errors))


def _sum_errors(block: Block) -> Sum:
    weights = _get_weights(block)
    return Sum(np.array([(weights * block["errors"]).sum(), weights.sum()]))


def _raise_weights(tree_weight: float, shift: int, block: Block) -> None:
    with np.errstate(over="ignore"):
        factors = np.exp(tree_weight * (block["errors"].astype(float) - shift))
    block["boost_weights"] = _get_weights(block) * factors
