"""Translates a list of relational steps into one SQL statement."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import pyarrow as pa
from pandas.api.types import is_bool
from sklearn.base import clone
from sklearn.pipeline import FeatureUnion, Pipeline

from foldwise.backends.columnar.schema import Schema
from foldwise.backends.errors import FoldwiseError
from foldwise.backends.relational.algebra import Relation
from foldwise.backends.relational.dialects import Dialect
from foldwise.backends.relational.kinds import Type
from foldwise.backends.relational.query import Query, Statement
from foldwise.monoids.estimators.project import Project
from foldwise.monoids.relational.preserving import Alias, Map, get_named_expressions
from foldwise.monoids.relational.row_changing import Aggregate, Filter, GroupBy, Join, OrderBy, Scan

MAX_STEPS = 128


def build_statement(
    steps: Any, dialect: Dialect, tables: Mapping[str, Mapping[Hashable, Type]]
) -> Statement:
    """Return the statement for `steps`. `tables` maps each input to its column types.

    With a single input, `steps` need not start with a Scan.
    """
    query = Query(dialect)
    relations = {name: Relation.scan(query, name, types) for name, types in tables.items()}
    return Planner(relations).build_relation(steps).to_statement()


class Planner:
    """Applies steps to relations, and tracks the tables that Scan and Join can refer to by name."""

    def __init__(self, relations: dict[str, Relation]) -> None:
        self._relations = relations
        self._step_count = 0

    def build_relation(self, steps: Any) -> Relation:
        """Return the relation that results from applying `steps` to the input tables."""
        inputs = list(self._relations.values())
        return self.apply_steps(steps, inputs[0] if len(inputs) == 1 else None)

    def aggregate(self, keys: Sequence[str], step: Aggregate, relation: Relation) -> Relation:
        return relation.aggregate(keys, get_named_expressions(step))

    def apply_steps(self, steps: Any, relation: Relation | None) -> Relation:
        pending = _flatten_steps(steps)
        for step in pending:
            self._step_count += 1
            if self._step_count > MAX_STEPS:
                raise FoldwiseError(f"There are more than {MAX_STEPS} steps; merge some.")
            if isinstance(step, Scan):
                Schema(dict.fromkeys(self._relations, "")).require_columns([step.table], "table")
                relation = self._relations[step.table]
            elif isinstance(step, FeatureUnion) and _is_concatenation(step):
                relation = self._concatenate(step, relation)
            elif isinstance(step, GroupBy):
                if not isinstance(following := next(pending, None), Aggregate):
                    raise FoldwiseError(f"{step!r} only forms groups; put an Aggregate after it.")
                keys = _to_list(step.by)
                relation = self.aggregate(keys, following, self._require_input(relation))
            else:
                relation = self.apply_step(step, self._require_input(relation))
        return self._require_input(relation)

    def _require_input(self, relation: Relation | None) -> Relation:
        if relation is None:
            example = f"Scan({next(iter(self._relations))!r})"
            raise FoldwiseError(f"Specify which table the steps start from, as with {example}.")
        return relation

    def apply_step(self, step: Any, relation: Relation) -> Relation:
        match step:
            case Map():
                return step.apply_to_relation(relation)
            case Project():
                return _apply_project(step, relation)
            case Filter():
                return relation.filter(step.condition)
            case OrderBy():
                return _apply_order_by(step, relation)
            case Aggregate():
                return self.aggregate([], step, relation)
            case Join():
                return self._join(step, relation)
            case Alias():
                self._relations[step.name] = replace(relation, name=step.name)
                return self._relations[step.name]
        cause = f"{type(step).__name__} is not a relational step"
        raise FoldwiseError(f"{cause}; put it in the pipeline that you train.")

    def _join(self, step: Join, relation: Relation) -> Relation:
        if step.how not in ("inner", "left", "right"):
            raise FoldwiseError(f'how={step.how!r} is not "inner", "left" or "right".')
        on = step.on if isinstance(step.on, Mapping) else {name: name for name in _to_list(step.on)}
        if not on:
            raise FoldwiseError(f"A Join needs keys, but on={step.on!r} names no column.")
        other = Scan(step.table) if isinstance(step.table, str) else step.table
        return relation.join(self.apply_steps(other, relation), on, step.how)

    def _concatenate(self, union: FeatureUnion, relation: Relation | None) -> Relation:
        result = None
        for _, branch in union.transformer_list:
            if relation and result:
                relation = relation.rebase(result)
            part = self.apply_steps(branch, relation)
            result = result.concatenate(part) if result else part
        return self._require_input(result)


def _apply_project(step: Project, relation: Relation) -> Relation:
    if step._get_distinct_limit():
        cause = "categorical(k) is learned from the training rows"
        raise FoldwiseError(f"{cause}; put that Project in the pipeline.")
    layout = pa.schema((name, term.type.arrow) for name, term in relation.columns.items())
    fitted = clone(step).fit(layout.empty_table().to_pandas())
    return relation.project(fitted.get_feature_names_out())


def _apply_order_by(step: OrderBy, relation: Relation) -> Relation:
    keys, flags = _to_list(step.by), step.descending
    descending = [flags] * len(keys) if is_bool(flags) else _to_list(flags)
    if len(descending) != len(keys) or not (keys and all(map(is_bool, descending))):
        message = f"{step!r} needs keys, and descending= one boolean or one for each key."
        raise FoldwiseError(message)
    return relation.order_by(keys, list(map(bool, descending)))


def _is_concatenation(union: FeatureUnion) -> bool:
    return not (union.transformer_weights or union.verbose_feature_names_out)


def _flatten_steps(steps: Any) -> Iterator[Any]:
    if isinstance(steps, Pipeline):
        steps = [step for _, step in steps.steps]
    if isinstance(steps, list | tuple):
        for step in steps:
            yield from _flatten_steps(step)
    else:
        yield steps


def _to_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
