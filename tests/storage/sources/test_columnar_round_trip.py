"""Random typed tables, written by pandas, pyarrow and DuckDB, read back equal."""

import datetime
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pandas.testing import assert_frame_equal

import foldwise as fw

ROW_COUNT = 1100  # more than the sample from which the types are first inferred
WORDS = ["", "NA", " a ", "02116", "é🙂", "line\nbreak", "prefix-1", "prefix-2"]
INTEGER_ENCODINGS = ["PLAIN", "DELTA_BINARY_PACKED", "BYTE_STREAM_SPLIT"]
ENCODINGS = {
    "BOOLEAN": ["PLAIN", "RLE"],
    "INT32": INTEGER_ENCODINGS,
    "INT64": INTEGER_ENCODINGS,
    "INT96": ["PLAIN"],
    "FLOAT": ["PLAIN", "BYTE_STREAM_SPLIT"],
    "DOUBLE": ["PLAIN", "BYTE_STREAM_SPLIT"],
    "BYTE_ARRAY": ["PLAIN", "DELTA_BYTE_ARRAY", "DELTA_LENGTH_BYTE_ARRAY"],
    "FIXED_LEN_BYTE_ARRAY": ["PLAIN", "DELTA_BYTE_ARRAY", "BYTE_STREAM_SPLIT"],
}


def choose(generator, options):
    return options[generator.integers(len(options))]


def make_table(generator):
    """Return a table whose columns have no nulls, scattered nulls, or a leading or trailing run."""

    def draw_integers(low, high, dtype=np.int64):
        return generator.integers(low, high, ROW_COUNT, dtype)

    def draw_decimals(scale, factor):
        return [Decimal(f"{int(n) * factor + 1}e-{scale}") for n in draw_integers(0, 10**6)]

    words = generator.choice(WORDS, ROW_COUNT)
    arrays = {
        "int8": pa.array(draw_integers(-128, 128, np.int8)),
        "uint16": pa.array(draw_integers(0, 2**16, np.uint16)),
        "int64": pa.array(draw_integers(-(2**63), 2**63)),
        "uint64": pa.array(
            np.sort(draw_integers(0, 2**64, np.uint64) >> draw_integers(0, 64, np.uint8))
        ),
        "float32": pa.array(generator.normal(size=ROW_COUNT).astype(np.float32)),
        "float64": pa.array(np.append(generator.normal(size=ROW_COUNT - 1), np.inf)),
        "flag": pa.array(draw_integers(0, 2) > 0),
        "word": pa.array(words, choose(generator, [pa.string(), pa.large_string()])),
        "unique_text": pa.array(draw_integers(0, 10**12).astype(str)),
        "category": pa.array(pd.Categorical(words, generator.permutation([*WORDS, "unused"]))),
        "ordered": pa.array(pd.Categorical(words, generator.permutation(WORDS), ordered=True)),
        "date": pa.array(draw_integers(-(10**5), 10**5, np.int32), pa.date32()),
        "distant": pa.array(np.sort(draw_integers(0, 2 * 10**17)), pa.timestamp("us")),
        "nanoseconds": pa.array(draw_integers(0, 2**62), pa.timestamp("ns")),
        "zoned": pa.array(draw_integers(0, 2 * 10**15), pa.timestamp("us", "Europe/Paris")),
        "price": pa.array(draw_decimals(2, 1), pa.decimal128(9, 2)),
        "decimal_id": pa.array(draw_decimals(0, 10**12), pa.decimal128(18)),
        "long_id": pa.array(sorted(draw_decimals(0, 10**14)), pa.decimal128(38)),
    }
    rows = np.arange(ROW_COUNT)
    masks = [rows < 0, generator.random(ROW_COUNT) < 0.2, rows < 400, rows > 1050]
    return pa.table(
        {
            name: array.take(pa.array(rows, mask=choose(generator, masks)))
            for name, array in arrays.items()
        }
    )


def write_with_pandas(table, path, generator):
    frame = table.to_pandas(integer_object_nulls=True)
    frame.index = generator.permutation(ROW_COUNT)
    frame.to_parquet(
        path,
        schema=table.schema,
        row_group_size=choose(generator, [170, None]),
        compression=choose(generator, ["snappy", "gzip", None]),
    )


def write_with_pyarrow(table, path, generator):
    options = {
        "use_deprecated_int96_timestamps": choose(generator, [False, True, True]),
        "store_decimal_as_integer": choose(generator, [False, True]),
    }
    pq.write_table(table[:0], path, **options)
    dictionary_names = ["category", "ordered", *generator.choice(table.column_names, 4).tolist()]
    encodings = {
        column.name: choose(generator, ENCODINGS[column.physical_type])
        for column in pq.read_metadata(path).schema
        if column.name not in dictionary_names
    }
    pq.write_table(
        table,
        path,
        use_dictionary=dictionary_names,
        column_encoding=encodings,
        data_page_version=choose(generator, ["1.0", "2.0"]),
        max_rows_per_page=choose(generator, [50, None]),
        compression=choose(generator, ["none", "snappy", "zstd", "lz4", "brotli"]),
        row_group_size=choose(generator, [170, 600, None]),
        write_statistics=choose(generator, [False, True]),
        write_page_checksum=choose(generator, [False, True]),
        **options,
    )


def write_with_duckdb(table, path, generator):
    options = (
        f"PARQUET_VERSION {choose(generator, ['V1', 'V2', 'V2'])}, "
        f"COMPRESSION {choose(generator, ['uncompressed', 'snappy', 'zstd', 'lz4_raw'])}, "
        f"DICTIONARY_SIZE_LIMIT {choose(generator, [1, 100])}"
    )
    with duckdb.connect() as connection:
        connection.register("input", table)
        connection.execute(f"COPY input TO '{path}' (FORMAT parquet, {options})")


def write_arrow_ipc(table, path, generator):
    open_writer = choose(generator, [pa.ipc.new_file, pa.ipc.new_stream])
    options = pa.ipc.IpcWriteOptions(compression=choose(generator, [None, "lz4", "zstd"]))
    with open_writer(path, table.schema, options=options) as writer:
        writer.write_table(table, choose(generator, [170, None]))


def convert_expected_value(name, value):
    """Apply the documented conversions of dates and decimals."""
    if isinstance(value, Decimal):
        return {"price": float, "decimal_id": int, "long_id": str}[name](value)
    return pd.Timestamp(value) if isinstance(value, datetime.date) else value


@pytest.mark.parametrize(
    ("write", "seed"),
    [
        *((write_with_pyarrow, seed) for seed in range(8)),
        *((write_with_pandas, seed) for seed in range(8, 10)),
        *((write_with_duckdb, seed) for seed in range(10, 14)),
        *((write_arrow_ipc, seed) for seed in range(14, 17)),
    ],
)
def test_typed_table_round_trip(write, seed, tmp_path):
    generator = np.random.default_rng(seed)
    table, path = make_table(generator), tmp_path / "data"
    write(table, path, generator)
    actual = fw.read(path).to_pandas()
    assert actual.columns.tolist() == table.column_names
    for name, values in table.to_pydict().items():
        expected = [convert_expected_value(name, value) for value in values]
        assert [None if pd.isna(v) else v for v in actual[name].tolist()] == expected, name
    if write is not write_with_duckdb:  # which stores categories as text
        for name in ("category", "ordered"):
            expected = table[name].to_pandas().cat
            assert actual[name].cat.categories.tolist() == expected.categories.tolist()
            assert actual[name].cat.ordered == expected.ordered
    for batch_rows in (choose(generator, [230, 370]), 1000):
        source = fw.read(path, batch_rows=batch_rows)
        batched = source.to_pandas()
        batched["flag"] = batched["flag"].where(
            batched["flag"].notna(), actual["flag"]
        )  # None or NaN
        assert_frame_equal(batched, actual, check_exact=True)
        first_batch = next(source.iter_partitions()).read(source.schema.names)
        assert first_batch.to_pandas().dtypes.equals(actual.dtypes)
