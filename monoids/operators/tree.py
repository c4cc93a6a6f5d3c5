"""The operator for single decision trees."""

from functools import partial
from typing import Any

from sklearn import tree

from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block, Blocks
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitRuntime
from foldwise.monoids.trees.inputs import get_row_weights
from foldwise.monoids.trees.node_rows import set_sample
from foldwise.monoids.trees.operator import TrainingSet, TreeOperator


@register(
    tree.DecisionTreeClassifier,
    tree.DecisionTreeRegressor,
    tree.ExtraTreeClassifier,
    tree.ExtraTreeRegressor,
)
class DecisionTreeOperator(TreeOperator):
    """Each split is the best one over all distinct values. With all features and no tied splits,
    the tree is scikit-learn's. `criterion="absolute_error"` is fitted in memory.
    """

    @classmethod
    def get_tree(cls, estimator: Any) -> Any:
        return estimator

    def count_trees(self, value_count: int) -> int:
        return 1

    def fit_dummy_data(self, batch: Batch, y: Any) -> Any:
        return self.fit_witness(batch, y, max_depth=1)

    def train(self, model: Any, data: TrainingSet, blocks: Blocks, runtime: FitRuntime) -> None:
        blocks.update(partial(_use_all_rows, data.format.compute_class_weights(model.class_weight)))
        model.tree_ = data.grow_estimator(blocks, model, self.draw_seeds(1)[0], runtime).tree_


def _use_all_rows(class_weights: list[Array], block: Block) -> None:
    weights = get_row_weights(block, class_weights)
    set_sample(block, block["targets"], weights)
