"""The input and output tables of category_encoders' encoders, including composite columns."""

import json
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from foldwise.backends.columnar import columns, features
from foldwise.backends.columnar.batch import Batch
from foldwise.backends.columnar.columns import Array, DictionaryColumn
from foldwise.backends.columnar.table import Table
from foldwise.monoids.compat.category_encoders import join_composite
from foldwise.monoids.operator import Kernel
from foldwise.monoids.summaries.counts import ValueCounts

type Composites = Mapping[str, tuple[str, ...]]
#: Maps the input table and its batch to the encoded columns, by name.
type EncodeFunction = Callable[[Table, Batch], dict[Hashable, Array]]


def get_input_table(fitted: Any, batch: Batch) -> Table:
    """Return the batch's columns under the names that `fitted` uses."""
    table = features.to_table(batch.X)
    if table.form == "array":
        table = replace(table, names=tuple(fitted.feature_names_in_))
    return add_composites(table, fitted.composite_members_)


def add_composites(table: Table, composites: Composites) -> Table:
    """Return `table` with one column of joined strings appended per composite."""
    joined = []
    for name, members in composites.items():
        codes, distinct = _factorize_rows(table.select(members))
        texts = columns.dictionary_encode(join_composite(distinct, members, name))
        joined.append(DictionaryColumn(texts.codes[codes], texts.values))
    return Table((*table.columns, *joined), (*table.names, *composites), table.row_count)


def count_ambiguous(batch: Batch, members: tuple[str, ...]) -> ValueCounts:
    """Collect the value combinations that contain the separator, and so may collide when joined."""
    distinct = _factorize_rows(features.to_table(batch.X).select(members))[1].dropna().astype(str)
    ambiguous = [json.dumps(row) for row in distinct.to_numpy().tolist() if "|" in "".join(row)]
    column = DictionaryColumn(np.arange(len(ambiguous)), pa.array(ambiguous, pa.string()))
    return ValueCounts.from_column(column)


def check_unambiguous(name: str, members: tuple[str, ...], ambiguous: ValueCounts) -> None:
    """Raise the library's error if two of the `ambiguous` combinations join to the same string."""
    if rows := list(map(json.loads, ambiguous.values.to_pylist())):
        join_composite(pd.DataFrame(rows, columns=members), members, name)


def find_representative_rows(codes: Array, size: int) -> Array:
    """Return one row index for each of `size` codes, or -1 for a code that does not occur."""
    rows = np.full(size, -1)
    rows[codes] = np.arange(len(codes))
    return rows


def build_kernel(fitted: Any, example: Batch, encode: EncodeFunction) -> Kernel:
    """Return a kernel with the output columns of `fitted`, encoded by `encode` or passed through."""
    output = fitted.transform(features.to_native(example.X), override_return_df=True)
    return partial(_apply_encoding, fitted, tuple(output.columns), encode)


def _apply_encoding(
    fitted: Any, names: tuple[Hashable, ...], encode: EncodeFunction, batch: Batch
) -> Table:
    table = get_input_table(fitted, batch)
    encoded = encode(table, batch)
    parts = tuple(encoded[name] if name in encoded else table[name] for name in names)
    return Table(parts, names, table.row_count)


def _factorize_rows(table: Table) -> tuple[Array, pd.DataFrame]:
    """Return a code per row, and the distinct rows that the codes index."""
    codes = np.zeros(table.row_count, np.int64)
    for coded in (columns.dictionary_encode(column, allow_mixed=True) for column in table.columns):
        keys = codes * (len(coded.values) + 2) + coded.get_dictionary_indices()
        codes, distinct = pd.factorize(keys)
    return codes, table.take(find_representative_rows(codes, len(distinct))).to_pandas()
