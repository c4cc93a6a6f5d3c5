"""Relational steps, and the expressions that they take. See docs/relational.md."""

from narwhals import col, lit, nth, when

from foldwise.backends.relational.expressions import collect_set, hashed, replace
from foldwise.flows.relational.prepare import prepare
from foldwise.monoids.estimators.project import Project, categorical
from foldwise.monoids.relational.preserving import Alias, ConcatFeatures, Map
from foldwise.monoids.relational.row_changing import Aggregate, Filter, GroupBy, Join, OrderBy, Scan

__all__ = [
    "Aggregate",
    "Alias",
    "ConcatFeatures",
    "Filter",
    "GroupBy",
    "Join",
    "Map",
    "OrderBy",
    "Project",
    "Scan",
    "categorical",
    "col",
    "collect_set",
    "hashed",
    "lit",
    "nth",
    "prepare",
    "replace",
    "when",
]
