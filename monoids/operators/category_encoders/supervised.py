"""Operators for the supervised encoders. They run the library's formulas on aggregated moments."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

import category_encoders as library
import numpy as np
import pandas as pd
import pyarrow as pa

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.columns import Array
from foldwise.monoids.common.targets import require_one_target
from foldwise.monoids.compat import MethodOverrides
from foldwise.monoids.operator import FitContext, FitResult
from foldwise.monoids.operators.category_encoders import fit_transform, ordered_statistics
from foldwise.monoids.operators.category_encoders.encoder import CategoryEncoderOperator, DummyData
from foldwise.monoids.operators.category_encoders.fit_transform import Grouping, NoisyEncoding
from foldwise.monoids.operators.category_encoders.inputs import EncodeFunction, build_kernel
from foldwise.monoids.operators.category_encoders.lookup_tables import LookupEncoding
from foldwise.monoids.registry import register
from foldwise.monoids.requests import FitGenerator, FullDataRequest
from foldwise.monoids.summaries.categories import merge_all_groups
from foldwise.monoids.summaries.counts import LABEL_COUNTS
from foldwise.monoids.summaries.moments import Moments
from foldwise.monoids.summaries.ranks import RANKS, Ranks


@dataclass(frozen=True)
class _TargetProxy:
    """Replaces the target series, and computes its aggregates from the moments of the full data.

    `column` is the default grouping column.
    """

    dummy: DummyData
    column: Hashable = None

    def __len__(self) -> int:
        return self.dummy.row_count

    def __getattr__(self, statistic: str) -> Callable[[], Any]:
        moments = merge_all_groups(next(iter(self.dummy.moments.values())))
        return lambda: self._compute_statistics(moments)[statistic]

    def groupby(self, keys: Any) -> SimpleNamespace:
        name = getattr(keys, "name", self.column)
        if name not in self.dummy.moments:  # a hierarchy level, named HIER_<column>_<level>
            name = str(name).removeprefix("HIER_").rpartition("_")[0]
        distinct, moments = self.dummy.pool_moments(name, keys, sort=True)
        statistics = pd.DataFrame(self._compute_statistics(moments), distinct)
        return SimpleNamespace(agg=statistics.__getitem__)

    def _compute_statistics(self, moments: Moments) -> dict[str, Array]:
        total = moments.mean * moments.weight
        return {
            "count": moments.weight.astype(np.int64),
            "sum": np.rint(total).astype(np.int64) if self.dummy.has_integer_target else total,
            "mean": moments.mean,
            "var": moments.squares / np.where(moments.weight > 1, moments.weight - 1, np.nan),
        }


class _TrainingData(NamedTuple):
    dummy: DummyData
    classes: pa.Array | None
    ranks: Ranks
    context: FitContext


class SupervisedEncoderOperator(CategoryEncoderOperator):
    """Base class. A non-numeric target is replaced by its class indices, as in the library."""

    is_supervised = True
    #: The encoder's methods that take the ordinal codes and the target, and return the mapping.
    fit_methods: ClassVar[Sequence[str]] = ("_train",)
    #: Whether a training row's encoding excludes its target. These encoders also draw the noise of
    #: all columns from one generator; the others reseed for each column.
    is_leave_one_out: ClassVar[bool] = False

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.uses_random_state = self.is_noisy
        # A training kernel is valid only for the rows that it was fitted on.
        self.convergent = not (self.is_noisy or self.is_leave_one_out or estimator.drop_invariant)

    @property
    def is_noisy(self) -> bool:
        return bool(getattr(self.estimator, "randomized", False))

    @property
    def is_binary(self) -> bool:
        """Whether the target must be 0 and 1."""
        return False

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        require_one_target(context.example)
        target = columns.to_pandas(context.example.target.columns[0])
        has_labels = not pd.api.types.is_numeric_dtype(target)
        needs_labels = has_labels or self.is_binary
        needs_ranks = context.has_consumers and (self.is_noisy or self.is_leave_one_out)
        requests = [RANKS] * needs_ranks + [LABEL_COUNTS] * needs_labels
        dummy, responses = yield from self.read_dummy_data(context, has_labels, requests)
        dummy = replace(dummy, has_integer_target=needs_labels or target.dtype.kind != "f")
        values = responses[-1].to_sorted()[0] if needs_labels else target.to_numpy()[:1]
        fitted = self.fit_dummy_data(dummy, values)
        classes = pa.array(values) if has_labels else None
        if not (RANKS in requests and dummy.categories):
            return fitted
        data = _TrainingData(dummy, classes, responses[0], context)
        encode = yield from self.make_encoder(fitted, data)
        if self.is_noisy:
            encode = NoisyEncoding.from_encoder(fitted, encode, data.ranks, self.is_leave_one_out)
        return FitResult(fitted, self.fidelity, build_kernel(fitted, context.example, encode))

    def make_encoder(self, fitted: Any, data: _TrainingData) -> FitGenerator[EncodeFunction]:
        """Return the function that encodes the training rows, before noise is applied."""
        yield from ()
        return LookupEncoding.from_encoder(fitted, data.context.example)

    def make_method_overrides(self, fitted: Any, dummy: DummyData) -> MethodOverrides:
        targets = _TargetProxy(dummy)
        return {name: partial(_train, getattr(fitted, name), targets) for name in self.fit_methods}


@register(library.TargetEncoder)
class TargetEncoderOperator(SupervisedEncoderOperator):
    """`hierarchy` must be None or a dictionary that forms a tree."""

    fit_methods = ("fit_target_encoding",)

    @classmethod
    def accepts(cls, estimator: Any) -> bool:
        if not isinstance(estimator.hierarchy, dict):
            return estimator.hierarchy is None
        trees = estimator._generate_inverted_hierarchy()[0].values()
        hierarchies = [set(tree.values()) for tree in trees]
        return all(
            len({path[:depth] for path in paths}) == len({path[depth - 1] for path in paths})
            for paths in hierarchies
            for depth in range(1, max(map(len, paths)) + 1)
        )


@register(library.MEstimateEncoder)
class MEstimateEncoderOperator(SupervisedEncoderOperator):
    """With `randomized=True`, later steps train on the same noise that the library would draw."""


@register(library.WOEEncoder)
class WOEEncoderOperator(SupervisedEncoderOperator):
    is_binary = True


@register(library.JamesSteinEncoder)
class JamesSteinEncoderOperator(SupervisedEncoderOperator):
    fit_methods = ("_train_independent", "_train_pooled", "_train_beta", "_train_log_odds_ratio")

    @property
    def is_binary(self) -> bool:
        return bool(self.estimator.model == "binary")


@register(library.LeaveOneOutEncoder)
class LeaveOneOutEncoderOperator(SupervisedEncoderOperator):
    """Later steps train on means that exclude the target of the row itself."""

    is_leave_one_out = True

    @property
    def is_noisy(self) -> bool:
        return self.estimator.sigma is not None

    def make_method_overrides(self, fitted: Any, dummy: DummyData) -> MethodOverrides:
        targets = _TargetProxy(replace(dummy, has_integer_target=False))
        fit_column_map = fitted._fit_column_map

        def map_column(column: pd.Series, y: pd.Series) -> Any:
            fitted._mean = targets.mean()
            return fit_column_map(column, replace(targets, column=column.name))

        return {"_fit_column_map": map_column}

    def make_encoder(self, fitted: Any, data: _TrainingData) -> FitGenerator[EncodeFunction]:
        yield from ()
        groupings = Grouping.from_encoder(fitted, data.dummy)
        return fit_transform.LeaveOneOutEncoding(groupings, data.classes, fitted._mean)


@register(library.CatBoostEncoder)
class CatBoostEncoderOperator(LeaveOneOutEncoderOperator):
    """Later steps train on the mean target of the preceding rows, which takes a second pass. If a
    later step shuffles the rows, each encoded column needs 8 bytes per row.
    """

    max_passes = 2

    def make_encoder(self, fitted: Any, data: _TrainingData) -> FitGenerator[EncodeFunction]:
        dummy, classes, ranks, context = data
        # The other half is for the copies made when the result is stored, and for later steps.
        memory, size = context.memory_limit // 2, 8 * ranks.rows * len(dummy.categories)
        groupings = Grouping.from_encoder(fitted, dummy)
        name = max(groupings, key=lambda name: len(groupings[name].counts))
        largest = self.get_display_name(context, name)
        by_row = 2 * size <= memory
        arguments = fitted, groupings, largest, classes, ranks, None if by_row else memory
        function = partial(ordered_statistics.compute_ordered_statistics, *arguments)
        encode: EncodeFunction = yield FullDataRequest(function, 2 * size if by_row else memory)
        return encode


def _train(method: Callable[..., Any], targets: _TargetProxy, X: pd.DataFrame, y: Any) -> Any:
    return method(X, targets)
