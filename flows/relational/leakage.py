"""Rejects the cross-validation of prepared data whose features aggregate the target."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

from foldwise.backends.errors import FoldwiseError
from foldwise.backends.relational.kinds import Type
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.sources.source import Source
from foldwise.storage.sources.split import SplitSource
lazy from foldwise.backends.spark import relational
lazy from foldwise.monoids.relational.lineage import Lineage, find_leaking_features, trace_lineage
lazy from foldwise.storage.relational import inputs

_PREPARATION_ATTRIBUTE = "_foldwise_preparation"


def record_preparation[T](result: T, steps: Any, tables: Mapping[str, Any]) -> T:
    """Record on `result`, a Source or a Spark DataFrame, what it was prepared from."""
    vars(result)[_PREPARATION_ATTRIBUTE] = steps, tables
    return result


def copy_preparation(source: Source, subset: Source) -> Source:
    """Record on `subset`, some rows of `source`, what `source` was prepared from."""
    if preparation := vars(_unwrap(source)).get(_PREPARATION_ATTRIBUTE):
        record_preparation(_unwrap(subset), *preparation)
    return subset


def check_target_leakage(
    source: Source, targets: Iterable[Hashable], features: Iterable[Hashable]
) -> None:
    """Raise FoldwiseError if `source` is prepared and one of `features` aggregates a target."""
    if _PREPARATION_ATTRIBUTE not in vars(table := _unwrap(source)):
        return
    lineages = _trace_table(table)
    feature_lineages = {name: lineages[name] for name in features}
    for target in targets:
        if names := find_leaking_features(feature_lineages, lineages[target]):
            raise FoldwiseError(
                f"The features {names} aggregate the target {target!r} over rows of all folds, "
                "which would inflate the scores. Leave them out of prepare(), and learn them in "
                "the pipeline with sklearn.preprocessing.TargetEncoder. If they aggregate only "
                "other rows, such as an earlier period, pass those rows as a file or frame of "
                "their own."
            )


def _unwrap(table: Any) -> Any:
    """Return the table that a split or a Spark source reads, or else `table` itself."""
    if isinstance(table, SplitSource):
        return _unwrap(table.source)
    is_spark_source = isinstance(table, Source) and table.backend == "spark"
    return vars(table)["_frame"] if is_spark_source else table


def _trace_table(table: Any) -> dict[Hashable, Lineage]:
    if preparation := vars(table).get(_PREPARATION_ATTRIBUTE):
        steps, input_tables = preparation
        tables = {name: _unwrap(value) for name, value in input_tables.items()}
        types = {name: get_table_types(value) for name, value in tables.items()}
        lineages = {name: _trace_table(value) for name, value in tables.items()}
        return trace_lineage(steps, types, lineages)
    key = _get_table_key(table)
    return {name: Lineage(frozenset({(key, name)})) for name in get_table_types(table)}


def get_table_types(table: Any) -> dict[Hashable, Type]:
    """Return the column types of `table`, a Source or a Spark DataFrame."""
    if isinstance(table, Source):
        return inputs.infer_column_types(table)
    return relational.get_column_types(table)


def _get_table_key(table: Any) -> Hashable:
    """Return a key that is equal for the same data, whatever its name in `prepare`."""
    if not isinstance(table, Source):
        return int(table.semanticHash())
    if table.describe_files():
        return table.identity
    return combine_keys(*(partition.key for partition in table.iter_partitions()))
