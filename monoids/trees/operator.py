"""The base of the operators whose models consist of scikit-learn's decision trees."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.tree import DecisionTreeClassifier
from sklearn.utils import check_random_state

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch, stack
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.blocks import Block, BlockEncoder, Blocks, Piece, get_row_limit
from foldwise.monoids.fallback import InMemoryOperator, estimate_collected_size
from foldwise.monoids.operator import FitContext, FitResult, make_budget_error
from foldwise.monoids.requests import (
    AggregateRequest,
    FitGenerator,
    FitRuntime,
    ResumableFitRequest,
)
from foldwise.monoids.summaries.counts import ROW_COUNT, ListMonoid, Sum
from foldwise.monoids.trees.codes import Codebook, DistinctValues
from foldwise.monoids.trees.config import TreeConfig
from foldwise.monoids.trees.grower import grow_tree
from foldwise.monoids.trees.inputs import InputFormat, request_input_format
from foldwise.monoids.trees.model_size import ModelSize, count_values
from foldwise.monoids.validation import hash_row_ids

# A thread holds a bucket twice while it reads it, and then histograms. Small inputs take less.
_THREAD_BYTES, _THREAD_COPIES = 120_000_000, 20
_STATE_BYTES = 24
_SAMPLE_ROWS, _SAMPLE_VALUES = 20_000, 1_000_000
_DECODED_VALUES = 1 << 18


@dataclass(frozen=True)
class TrainingSet:
    """The encoded input of one fit. A row of a block takes `row_size` bytes."""

    format: InputFormat
    codebook: Codebook
    model_size: ModelSize
    row_size: float

    @property
    def row_count(self) -> int:
        return self.model_size.row_count

    def grow_estimator(
        self,
        blocks: Blocks,
        template: Any,
        seed: int,
        runtime: FitRuntime,
        columns: Array | None = None,
    ) -> Any:
        """Return a copy of the fitted tree `template`, grown from the sample of `blocks`."""
        columns = np.arange(self.codebook.width) if columns is None else columns
        config = TreeConfig.from_estimator(
            template, seed, self.codebook, columns, self.row_count, self.row_size
        )
        tree = copy.copy(template)
        tree.random_state = seed
        tree.tree_ = grow_tree(blocks, config, runtime.checkpoints, runtime.check_memory)
        tree._prune_tree()
        return tree

    def find_leaves(
        self, tree: Any, block: Block, rows: Array, columns: Array | None = None
    ) -> Array:
        """Return the leaf of `tree`, which takes `columns`, for each of `rows` of `block`."""
        leaves, step = np.empty(len(rows), np.intp), max(int(_DECODED_VALUES / self.row_size), 256)
        for start in range(0, len(rows), step):
            X = self.codebook.decode(block, rows[start : start + step])
            leaves[start : start + step] = tree.tree_.apply(X if columns is None else X[:, columns])
        return leaves


class TreeOperator(InMemoryOperator):
    """Fits in memory if the rows and the model fit there, and otherwise from blocks."""

    fidelity = "equivalent"
    min_passes, max_passes = 2, 3
    allows_reordering = True
    #: The bytes of a block for each row and class, such as the sums of out-of-bag predictions.
    class_state_bytes = 8

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        return bool(cls.get_tree(estimator).criterion != "absolute_error")

    @classmethod
    def get_tree(cls, estimator: Any) -> Any:
        """Return an unfitted tree with the parameters of those in `estimator`."""
        raise NotImplementedError

    def count_trees(self, value_count: int) -> int:
        return int(self.estimator.n_estimators)

    def get_row_fraction(self, row_count: int) -> float:
        """Return the expected fraction of the rows that one tree is trained on."""
        return 1.0

    def count_row_bytes(self, value_count: int) -> int:
        """Return the bytes that the fitted model keeps for each training row."""
        return 0

    def fit_dummy_data(self, batch: Batch, y: Any) -> Any:
        """Return the estimator with all attributes set, of which `train` replaces the trees."""
        raise NotImplementedError

    def train(self, model: Any, data: TrainingSet, blocks: Blocks, runtime: FitRuntime) -> None:
        """Fill in `model`, the result of `fit_dummy_data`."""
        raise NotImplementedError

    def check_memory(self, context: FitContext, row_count: int) -> None:
        """Raise BudgetError if `context.sample` makes it likely that the model exceeds the budget."""
        self._check_size(context, row_count, is_certain=False)

    def check_minimum_memory(self, context: FitContext, row_count: int) -> None:
        self._check_size(context, row_count, is_certain=True)

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        self.estimator._validate_params()
        row_count, limit = (yield ROW_COUNT).value, _get_model_limit(context)
        if can_collect := self.can_collect(context, row_count):
            limit -= estimate_collected_size(context.example, row_count) // 2
        if self._get_model_size(context, row_count).upper_bound > limit:
            width = features.count_row_elements(context.example.X)
            options = {"fraction": min(_SAMPLE_ROWS, _SAMPLE_VALUES / width) / row_count}
            parts = yield AggregateRequest(_draw_sample, options, positional=True)
            context = replace(context, sample=stack(parts.items))
            can_collect &= self._estimate_size(context, row_count) <= limit
        if can_collect:
            return (yield from self.fit_collected(context, row_count))
        return FitResult((yield from self._fit_blocks(context, row_count)), "equivalent")

    def _get_model_size(self, context: FitContext, row_count: int) -> ModelSize:
        value_count = count_values(self.estimator, context.sample or context.example)
        tree, fraction = self.get_tree(self.estimator), self.get_row_fraction(row_count)
        node_values = value_count if is_classifier(tree) == is_classifier(self.estimator) else 1
        return ModelSize(tree, self.count_trees(value_count), row_count, fraction, node_values)

    def _check_size(self, context: FitContext, row_count: int, is_certain: bool) -> None:
        self.estimator._validate_params()
        if self._get_model_size(context, row_count).upper_bound > _get_model_limit(context):
            self._estimate_size(context, row_count, is_certain)

    def _estimate_size(self, context: FitContext, row_count: int, is_certain: bool = True) -> int:
        """Return the model's bytes, by a low estimate if `is_certain`, or raise BudgetError."""
        size, limit = self._get_model_size(context, row_count), _get_model_limit(context)
        low, likely = size.estimate_bytes(context.sample) if context.sample else (0, 0)
        if (estimate := low if is_certain else likely) > limit:
            raise size.make_error(likely, max(limit - _THREAD_BYTES, limit // 2))
        return estimate

    def _fit_blocks(self, context: FitContext, row_count: int) -> FitGenerator[Any]:
        input_format = yield from request_input_format(self.estimator, context)
        model = self.fit_dummy_data(*input_format.make_dummy_data(context.example))
        output_count = context.example.target.shape[1]
        value_count = sum(map(len, input_format.classes)) or output_count
        if (kept := self.count_row_bytes(value_count) * row_count) > context.memory_limit:
            cause = f"the out-of-bag predictions of {row_count:,} rows take"
            raise make_budget_error(cause, kept, context.memory_limit, "or set oob_score=False")
        features_format = replace(input_format, classes=(), class_counts=())
        options = {"input_format": features_format, "channel_count": value_count}
        distinct, stored = yield AggregateRequest(_summarize_values, options)
        codebook = Codebook.from_values(distinct, context.is_sparse)
        if context.is_sparse:  # a code, a value and two indices
            row_size = (codebook.dtype.itemsize + 12) * stored.value / row_count
        else:
            row_size = codebook.dtype.itemsize * context.width + 4 * codebook.is_ranged.sum()
        row_size = float(row_size + _STATE_BYTES + 8 * output_count)
        size = self._get_model_size(replace(context, sample=None), row_count)
        fit = partial(self._train_model, model, TrainingSet(input_format, codebook, size, row_size))
        thread_memory = min(_THREAD_BYTES, int(_THREAD_COPIES * row_size * row_count))
        return (yield ResumableFitRequest(fit, thread_memory, thread_memory=thread_memory))

    def _train_model(self, model: Any, data: TrainingSet, _: Any, runtime: FitRuntime) -> Any:
        class_count = sum(map(len, data.format.classes))
        row_limit = get_row_limit(data.row_size + self.class_state_bytes * class_count)
        encode = partial(_encode_batch, data.format, data.codebook)
        blocks = runtime.create_blocks(BlockEncoder(encode, data.row_count, row_limit))
        if self.get_tree(model).criterion == "poisson" and not blocks.aggregate(_sum_counts).value:
            raise ValueError("Sum of y is not positive, which criterion='poisson' requires.")
        self.train(model := copy.deepcopy(model), data, blocks, runtime)
        return model

    def draw_seeds(self, count: int) -> list[int]:
        """Return the seeds that scikit-learn would give to `count` trees."""
        random_state = check_random_state(copy.deepcopy(self.estimator.random_state))
        return list(random_state.randint(np.iinfo(np.int32).max, size=count).tolist())


def _get_model_limit(context: FitContext) -> int:
    return (context.memory_limit + context.extra_memory) // context.model_count


def _draw_sample(batch: Batch, fraction: float) -> ListMonoid:
    rows = batch.take(np.flatnonzero(hash_row_ids(batch.row_ids, 1) < fraction))
    return ListMonoid((replace(rows, fold=None, extras=None),))


def _summarize_values(
    batch: Batch, input_format: InputFormat, channel_count: int
) -> tuple[DistinctValues, Sum]:
    X = input_format.to_checked_matrix(batch)
    return DistinctValues.from_matrix(X, channel_count), Sum(X.size)


def _encode_batch(input_format: InputFormat, codebook: Codebook, batch: Batch) -> Piece:
    piece = codebook.encode(input_format.to_matrix(batch, np.float32))
    return piece | input_format.encode_targets(batch) | {"row_ids": batch.row_ids}


def _sum_counts(block: Block) -> Sum:
    if (block["targets"] < 0).any():
        raise ValueError("Some values of y are negative, which criterion='poisson' does not allow.")
    return Sum(block["targets"].sum())


def is_numeric_tree(tree: Any, ensemble: Any) -> bool:
    """Return whether `tree` is a decision tree that can be grown from the blocks of `ensemble`."""
    return (
        type(tree).__module__ == DecisionTreeClassifier.__module__
        and is_classifier(tree) == is_classifier(ensemble)
        and tree.criterion != "absolute_error"
        and tree.categorical_features is None
    )
