"""Column lineage: the input columns and aggregates from which each prepared column is computed."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import narwhals as nw

from foldwise.backends.relational.algebra import Relation
from foldwise.backends.relational.dialects import DUCKDB
from foldwise.backends.relational.expressions import Expression
from foldwise.backends.relational.kinds import Type
from foldwise.backends.relational.narwhals_compat import get_nodes
from foldwise.backends.relational.query import Query, Term
from foldwise.monoids.relational.planning import Planner
from foldwise.monoids.relational.preserving import Map
from foldwise.monoids.relational.row_changing import Aggregate, Filter

#: Identifiers of input columns and of aggregates' results.
type Origins = frozenset[Hashable]


class Definition(NamedTuple):
    """A filter's condition or a grouping's key: its text, and the origins of its values."""

    text: str
    origins: Origins


type Grouping = frozenset[Definition]


class Aggregation(NamedTuple):
    """An aggregate of values from `origins`, on the rows that passed `filters`."""

    grouping: Grouping
    origins: Origins
    filters: frozenset[Definition]


@dataclass(frozen=True)
class Lineage:
    """The provenance of a column.

    Its values depend on `origins`, in part through `aggregations`. Its rows have passed `filters`,
    and each row is one group of the latest of `groupings`.
    """

    origins: Origins = frozenset()
    aggregations: frozenset[Aggregation] = frozenset()
    filters: frozenset[Definition] = frozenset()
    groupings: frozenset[Grouping] = frozenset()


def trace_lineage(
    steps: Any,
    types: Mapping[str, Mapping[Hashable, Type]],
    lineages: Mapping[str, Mapping[Hashable, Lineage]],
) -> dict[Hashable, Lineage]:
    """Return the lineage of each output column, given `types` and `lineages` of the input tables."""
    query = Query(DUCKDB)
    scans = {name: Relation.scan(query, name, types[name]) for name in types}
    tables = {name: _set_lineages(scan, lineages[name]) for name, scan in scans.items()}
    return _get_lineages(_TracingPlanner(tables).build_relation(steps))


def find_leaking_features(features: Mapping[Hashable, Lineage], target: Lineage) -> list[Hashable]:
    """Return the features that aggregate what the target is computed from, over several rows."""
    rowwise = _merge_lineages(lineage for lineage in features.values() if not lineage.aggregations)
    # If the target is sales / visits and visits is a feature, only sales is unknown.
    unknown = target.origins - rowwise.origins or target.origins

    def is_leak(aggregation: Aggregation) -> bool:
        if aggregation.grouping in target.groupings:
            return False  # the row's group is not shared with any other fold
        selectors = (*aggregation.grouping, *(aggregation.filters - target.filters))
        origins = aggregation.origins.union(*(selector.origins for selector in selectors))
        return not unknown.isdisjoint(origins)

    return [name for name, lineage in features.items() if any(map(is_leak, lineage.aggregations))]


@dataclass(frozen=True)
class _TracedTerm(Term):
    """Steps that only select, rename or move a column copy its term, and so its lineage."""

    lineage: Lineage = Lineage()


class _TracingPlanner(Planner):
    def apply_step(self, step: Any, relation: Relation) -> Relation:
        result, inputs = super().apply_step(step, relation), _get_lineages(relation)
        outputs: dict[Hashable, Lineage] = {}
        if isinstance(step, Map):
            for output_name, expression in step.columns.items():
                outputs[output_name] = _trace_expression(expression, inputs)
        elif isinstance(step, Filter):
            origins = _trace_expression(step.condition, inputs).origins
            condition = Definition(repr(step.condition), origins)
            for name, lineage in inputs.items():
                outputs[name] = replace(lineage, filters=lineage.filters | {condition})
        return _set_lineages(result, outputs)

    def aggregate(self, keys: Sequence[str], step: Aggregate, relation: Relation) -> Relation:
        result, inputs = super().aggregate(keys, step, relation), _get_lineages(relation)
        grouping = frozenset(Definition(key, inputs[key].origins) for key in keys)
        rows = _merge_lineages(inputs.values())
        outputs: dict[Hashable, Lineage] = {
            key: replace(inputs[key], groupings=inputs[key].groupings | {grouping}) for key in keys
        }
        for name, expression in step.columns.items():
            values = _trace_expression(expression, inputs)
            outputs[name] = Lineage(
                values.origins | {(grouping, repr(expression), values.origins)},
                values.aggregations | {Aggregation(grouping, values.origins, rows.filters)},
                rows.filters,
                values.groupings | {grouping},
            )
        return _set_lineages(result, outputs)


def _trace_expression(expression: Expression, inputs: Mapping[Hashable, Lineage]) -> Lineage:
    if isinstance(expression, str):
        return inputs[expression]
    operands: list[Lineage] = []
    for node in get_nodes(expression):
        if node.name == "len":
            operands = []  # a row count does not depend on any column's values
        elif node.name in ("col", "nth"):
            [[key]] = node.kwargs.values()
            operands.append(inputs[key] if node.name == "col" else list(inputs.values())[key])
        for value in node.exprs:
            if isinstance(value, nw.Expr) or (isinstance(value, str) and not node.str_as_lit):
                operands.append(_trace_expression(value, inputs))
    return _merge_lineages(operands)


def _merge_lineages(lineages: Iterable[Lineage]) -> Lineage:
    """Return the lineage of a row-wise function of these columns."""
    operands = [lineage for lineage in lineages if lineage.origins] or [Lineage()]
    return Lineage(
        frozenset.union(*(lineage.origins for lineage in operands)),
        frozenset.union(*(lineage.aggregations for lineage in operands)),
        frozenset.union(*(lineage.filters for lineage in operands)),
        frozenset.intersection(*(lineage.groupings for lineage in operands)),
    )


def _get_lineages(relation: Relation) -> dict[Hashable, Lineage]:
    return {name: vars(term)["lineage"] for name, term in relation.columns.items()}


def _set_lineages(relation: Relation, lineages: Mapping[Any, Lineage]) -> Relation:
    terms = dict(relation.columns)
    for name, lineage in lineages.items():
        terms[name] = replace(_TracedTerm(**vars(terms[name])), lineage=lineage)
    return replace(relation, columns=terms)
