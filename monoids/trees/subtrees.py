"""Small subtrees, which scikit-learn's own builder grows."""

import numpy as np
from scipy import sparse

from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block
from foldwise.monoids.compat import sklearn as compat
from foldwise.monoids.trees.config import TreeConfig
from foldwise.monoids.trees.nodes import Subtrees


def build_subtree(
    config: TreeConfig, block: Block, rows: Array, depth: int, random_state: np.random.RandomState
) -> Subtrees:
    """Return the subtree of the node at `depth` that has `rows` of a bucket."""
    X, weights = config.codebook.decode(block, rows), block["weights"].take(rows)
    if config.selects_columns:
        X = X[:, config.columns]
    tree, name, is_sparse = config.create_tree(), config.criterion.name, sparse.issparse(X)
    if config.criterion.is_classifier:
        criterion = compat.CRITERIA_CLF[name](tree.n_outputs, tree.n_classes)
    else:
        criterion = compat.CRITERIA_REG[name](tree.n_outputs, len(rows))
    splitters = compat.SPARSE_SPLITTERS if is_sparse else compat.DENSE_SPLITTERS
    leaf_limits = config.min_samples_leaf, config.min_weight
    splitter = splitters["random" if config.is_random else "best"](
        criterion, config.max_features, *leaf_limits, random_state, config.directions
    )
    arguments = splitter, config.min_samples_split, *leaf_limits, config.max_depth - depth
    min_decrease = config.min_decrease / weights.sum()
    if config.max_leaf_nodes:
        builder = compat.BestFirstTreeBuilder(*arguments, config.max_leaf_nodes, min_decrease)
    else:
        builder = compat.DepthFirstTreeBuilder(*arguments, min_decrease)
    has_missing = None if is_sparse else np.isnan(np.ones(len(rows), X.dtype) @ X)
    builder.build(tree, X, block["y"][rows].astype(float, "C"), weights, has_missing)
    state = tree.__getstate__()
    return Subtrees(state["nodes"], state["values"])
