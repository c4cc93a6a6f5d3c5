"""Operators for Project, Map and Alias, which select, compute and rename columns."""

from typing import Any

from sklearn.base import clone

from foldwise.backends.columnar import features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.relational import duckdb_engine
from foldwise.monoids.estimators.project import Project
from foldwise.monoids.operator import FitContext, Kernel, Operator, StatelessOperator
from foldwise.monoids.registry import register
from foldwise.monoids.relational.preserving import Alias, Map
from foldwise.monoids.requests import AggregateRequest, FitGenerator
from foldwise.monoids.summaries.distinct import lift_distinct_values


@register(Project)
class ProjectOperator(Operator):
    """It reads the data only for `categorical(k)`, and keeps at most k values per column."""

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.requires_fit = bool(estimator._get_distinct_limit())
        self.min_passes = self.max_passes = int(self.requires_fit)
        self.convergent = not self.requires_fit

    def learn(self, context: FitContext) -> FitGenerator[Any]:
        fitted, limit = clone(self.estimator), self.estimator._get_distinct_limit()
        X = fitted._validate(features.to_native(context.example.X), reset=True)
        values = (yield AggregateRequest(lift_distinct_values, {"limit": limit})) if limit else ()
        return fitted._select_columns(X, values)

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return lambda batch: features.take_columns(batch.X, fitted.columns_)


@register(Map)
class MapOperator(StatelessOperator):
    """An expression that depends on other rows is rejected. See [relational.md](relational.md)."""

    def get_fingerprint_state(self, fitted: Any) -> Any:
        return fitted, duckdb_engine.get_version()

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return lambda batch: fitted.evaluate(features.to_table(batch.X))


@register(Alias)
class AliasOperator(StatelessOperator):
    algebra = "affine"

    def make_kernel(self, fitted: Any, method: str, example: Batch) -> Kernel | None:
        return lambda batch: batch.X
