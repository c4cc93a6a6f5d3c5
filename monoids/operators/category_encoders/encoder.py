"""The base operator for category_encoders, which fits on one dummy row per category."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from sklearn.base import clone

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, Column
from foldwise.backends.columnar.table import Table
from foldwise.monoids.compat import MethodOverrides, override_methods
from foldwise.monoids.compat.category_encoders import build_min_group_map, convert_input
from foldwise.monoids.operator import FitContext, Kernel, Operator, suppress_warnings
from foldwise.monoids.operators.category_encoders import inputs
from foldwise.monoids.operators.category_encoders.lookup_tables import LookupEncoding
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries import categories
from foldwise.monoids.summaries.counts import Sum
from foldwise.monoids.summaries.grouped import GroupedSummary
from foldwise.monoids.summaries.moments import Moments


@dataclass(frozen=True)
class DummyData:
    """Rows that cycle through each encoded column's `categories`, in order of first appearance.

    `moments` holds the row count and target moments of each category. With `has_integer_target`,
    the target sums are rounded to integers.
    """

    table: Table
    categories: dict[Hashable, Column]
    moments: dict[Hashable, Moments]
    has_integer_target: bool = False

    @property
    def row_count(self) -> int:
        return int(next(iter(self.moments.values())).weight.sum())

    def pool_moments(
        self, name: Hashable, keys: Any, sort: bool = False
    ) -> tuple[pd.Index, Moments]:
        """Group the categories of column `name` by `keys`, and return the keys and their moments."""
        moments = self.moments[name]
        keys = pd.Index(keys)[: len(moments.weight)]
        groups, distinct = keys.factorize(sort, use_na_sentinel=False)
        return distinct.rename(keys.name), categories.merge_groups(moments, groups, len(distinct))

    def count_values(self, column: pd.Series) -> pd.Series:
        """Return what `column.value_counts()` would give on the full data."""
        distinct, moments = self.pool_moments(column.name, column)
        counts = pd.Series(moments.weight.astype(np.int64), distinct, name="count")
        return counts.sort_values(ascending=False, kind="stable")


class CategoryEncoderOperator(Operator):
    """Runs the library's `fit` on dummy data, overriding the methods that aggregate rows."""

    #: Whether the encoder reads the target.
    is_supervised: ClassVar[bool] = False

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        dummy, _ = yield from self.read_dummy_data(context)
        return self.fit_dummy_data(dummy)

    def read_dummy_data(
        self, context: FitContext, has_labels: bool = False, extra: Sequence[AggregateRequest] = ()
    ) -> FitGenerator[tuple[DummyData, Sequence[Any]]]:
        """Return the dummy data, and the responses to `extra`, which share its pass.

        With `has_labels`, the target is not numeric and is replaced by its class indices.
        """
        example = features.to_table(context.example.X)
        names, composites = self._get_encoded_columns(context)
        if not names:
            return DummyData(example, {}, {}), (yield tuple(extra)) if extra else ()
        options: dict[str, Any] = {"names": names, "composites": composites}
        options |= {"use_target": self.is_supervised, "has_labels": has_labels}
        requests = [AggregateRequest(_summarize, options, positional=True)]
        for members in composites.values():
            requests.append(AggregateRequest(inputs.count_ambiguous, {"members": members}))
        summaries, *responses = yield (*requests, *extra)
        for composite, members in composites.items():
            inputs.check_unambiguous(composite, members, responses.pop(0))
        templates = inputs.add_composites(example, composites)
        by_name = {name: summaries[templates.names.index(name)] for name in names}
        if has_labels:
            by_name = {name: summary.to_moments() for name, summary in by_name.items()}
        widths = (self.estimate_output_width(len(summary.values)) for summary in by_name.values())
        width = context.width + sum(widths)
        display_names = [self.get_display_name(context, name) for name in names]
        categories.check_library_fit_memory(display_names, list(by_name.values()), width, context)
        listings, moments = {}, {}
        for name, summary in by_name.items():
            slots = categories.sort_by_appearance(summary)
            listings[name] = categories.make_category_column(summary.values, slots, templates[name])
            moments[name] = _to_moments(summary.parts[1])[slots]
        return DummyData(example, listings, moments), responses

    def fit_dummy_data(
        self, dummy: DummyData, target: Array | None = None, **parameters: Any
    ) -> Any:
        """Return the fitted encoder. `target` lists the values that the dummy target must contain."""
        listings = dummy.categories
        names = dummy.table.names
        by_index = {index: listings[name] for index, name in enumerate(names) if name in listings}
        row_count = max([1 if target is None else len(target), *map(len, listings.values())])
        X = categories.replace_columns(dummy.table, by_index, row_count).to_native()
        fitted = clone(self.estimator).set_params(**parameters)
        overrides: dict[str, Any] = {
            "_fit_min_group_lumping": partial(_fit_lumping, fitted, dummy),
            "_join_composite": partial(_get_composite, dummy),
            **(self.make_method_overrides(fitted, dummy) if listings else {}),
        }
        with override_methods(fitted, overrides), suppress_warnings():
            fitted.fit(X, None if target is None else pd.Series(np.resize(target, row_count)))
        return fitted.set_params(**{name: getattr(self.estimator, name) for name in parameters})

    def make_method_overrides(self, fitted: Any, dummy: DummyData) -> MethodOverrides:
        """Return the functions that replace the encoder's methods during `fit`, by method name."""
        return {}

    def estimate_output_width(self, count: int) -> int:
        """Return the approximate number of output columns for `count` categories."""
        return 1

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        if not len(fitted.cols):
            return None
        return inputs.build_kernel(fitted, example, LookupEncoding.from_encoder(fitted, example))

    @staticmethod
    def get_display_name(context: FitContext, name: Hashable) -> Hashable:
        """Return the user's name for column `name`, which is an index if the input is an array."""
        names = features.to_table(context.example.X).names
        return context.column_names[names.index(name)] if name in names else name

    def _get_encoded_columns(self, context: FitContext) -> tuple[list[Hashable], inputs.Composites]:
        """Return the columns that the encoder will select, and the members of composite columns."""
        probe = clone(self.estimator)
        frame = convert_input(features.to_native(context.example.X))
        with suppress_warnings():
            probe._determine_fit_columns(frame)
            probe.cols = list(probe.cols)
            frame = probe._apply_composite_cols(frame)
        if not set(probe.cols) <= set(frame.columns):
            self.fit_witness(context.example)  # raises the library's error
        return probe.cols, probe.composite_members_


def _summarize(
    batch: Batch,
    names: Sequence[Hashable],
    composites: inputs.Composites,
    use_target: bool,
    has_labels: bool,
) -> tuple[GroupedSummary | categories.CategoryClassCounts | None, ...]:
    table = inputs.add_composites(features.to_table(batch.X), composites)
    target = None
    if use_target:
        target = batch.labels.compact() if has_labels else categories.get_numeric_target(batch)
    return tuple(
        categories.summarize_categories(column, batch.row_ids, target) if name in names else None
        for name, column in zip(table.names, table.columns, strict=True)
    )


def _to_moments(part: Sum | Moments) -> Moments:
    if isinstance(part, Moments):
        return part
    return Moments(part.value.astype(np.float64), *np.zeros((2, len(part.value))))


def _get_composite(dummy: DummyData, X: pd.DataFrame, members: Any, name: str) -> pd.Series:
    values = dummy.categories[name]
    return columns.to_pandas(columns.take(values, np.arange(len(X)) % len(values)))


def _fit_lumping(fitted: Any, dummy: DummyData, X: pd.DataFrame) -> dict[Hashable, dict[Any, str]]:
    """Return, per column, the mapping from rare categories to their merged group."""
    if not fitted._min_group_hooks_enabled:
        return {}
    fitted._validate_min_group_params()
    if (min_size := fitted.min_group_size) is None or not dummy.categories:
        return {}
    min_size *= dummy.row_count if isinstance(min_size, float) else 1
    merge_missing = True if fitted.combine_min_nan_groups is None else fitted.combine_min_nan_groups
    lumping = {}
    for name in fitted.cols:
        counts = dummy.count_values(X[name])
        lumping[name] = build_min_group_map(counts, min_size, fitted.min_group_name, merge_missing)
    return {name: lumps for name, (_, lumps) in lumping.items() if lumps}
