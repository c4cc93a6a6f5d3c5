"""Conversion between tables and the Arrow inputs and results of a query."""

from collections.abc import Hashable

import numpy as np
import pyarrow as pa

from foldwise.backends.columnar import columns
from foldwise.backends.columnar.batch import make_row_ids
from foldwise.backends.columnar.columns import Column, DictionaryColumn
from foldwise.backends.columnar.table import Table
from foldwise.backends.errors import DataError
from foldwise.backends.relational.kinds import MISSING, Type
from foldwise.backends.relational.query import ROW_ID_COLUMN, Input, Statement


def infer_type(column: Column) -> Type:
    if isinstance(column, DictionaryColumn):
        return Type.from_arrow(column.values.type)
    try:
        sample = column[:0] if isinstance(column, np.ndarray) else column
        return Type.from_arrow(columns.to_arrow(sample).type)
    except pa.ArrowException, OverflowError:
        return Type("other")


def get_input_schema(query_input: Input) -> pa.Schema:
    """Return the schema of the tables that `encode` returns for `query_input`."""
    fields = ((term.sql, term.type.physical_type) for term in query_input.columns.values())
    return pa.schema([(ROW_ID_COLUMN, pa.int64()), *fields])


def encode(table: Table, query_input: Input, partition: int = 0) -> pa.Table:
    arrays = (_encode_column(table[name], name, query_input) for name in query_input.columns)
    row_ids = make_row_ids(partition, table.row_count)
    return pa.table([row_ids, *arrays], schema=get_input_schema(query_input))


def decode(result: pa.Table, statement: Statement) -> pa.Table:
    pairs = zip(result.columns, statement.outputs.values(), strict=True)
    arrays = [values.cast(term.type.arrow) for values, term in pairs]
    return pa.table(arrays, list(map(str, statement.outputs)))


def _encode_column(column: Column, name: Hashable, query_input: Input) -> pa.Array:
    column_type = query_input.columns[name].type
    try:
        values = columns.to_arrow(column)
        if values.null_count == len(values):
            return pa.nulls(len(values), column_type.physical_type)
        # Later rows of an object column may have another type, which a cast would turn into text.
        if Type.from_arrow(values.type) == column_type != MISSING:
            return column_type.encode(values)
        reason = f"{values.type} among {column_type}"
    except (pa.ArrowException, OverflowError) as error:
        reason = str(error)
    raise DataError(
        f"Column {name!r} of {query_input.table!r} cannot be used ({reason}); give it one 64-bit type."
    )
