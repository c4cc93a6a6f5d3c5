"""Input beyond the limits is rejected, and large input is read in little memory."""

import io
import json
import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from foldwise.storage.sources.formats import records

MEGABYTE = 1 << 20
MAX_MEMORY_GROWTH = 300 * MEGABYTE
FILE_MEGABYTES = 2 * MAX_MEMORY_GROWTH // MEGABYTE

# One process reads all files, and exits if it exceeds the memory cap.
READER_SCRIPT = """
import json, os, sys, threading, time, psutil
from foldwise.backends.errors import DataError
from foldwise.storage.sources import factory, read

def watch_memory(cap):
    while psutil.Process().memory_info().rss < cap:
        time.sleep(0.005)
    os._exit(3)

cap = psutil.Process().memory_info().rss + int(sys.argv[1])
threading.Thread(target=watch_memory, args=(cap,), daemon=True).start()
for path in sys.argv[2:]:
    try:
        source = read(path)
        tables = (partition.read(source.schema.names) for partition in source.iter_partitions())
        result = f"{sum(table.row_count for table in tables)} rows"
    except DataError as error:
        result = str(error)
    print(json.dumps([os.path.basename(path), result]), flush=True)
"""


def write_compressed(path, prefix, chunk, repeat_count):
    with pa.output_stream(path, compression="zstd") as stream:
        stream.write(prefix)
        for _ in range(repeat_count):
            stream.write(chunk)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    directory = tmp_path_factory.mktemp("limits")
    write_compressed(directory / "line.csv.zst", b"", b"x" * MEGABYTE, FILE_MEGABYTES)
    json_prefix = b'{"a": 1}\n' * 30 + b'{"a": "'
    write_compressed(directory / "line.jsonl.zst", json_prefix, b"x" * MEGABYTE, FILE_MEGABYTES)
    csv_prefix = b"a,b\n" + b"1,2\n" * 50_000 + b'1,"'
    write_compressed(directory / "quote.csv.zst", csv_prefix, b"1,2\n" * 2**18, FILE_MEGABYTES)
    write_compressed(directory / "blank.csv.zst", b"a,b\n1,2\n", b"\n" * MEGABYTE, 20)
    write_compressed(directory / "columns.csv.zst", b"a", b",a" * 2**19, 10)
    write_compressed(directory / "nested.jsonl.zst", b'{"a": ', b"[" * MEGABYTE, 1)
    zeros = pa.repeat(0, 2**20)
    table = pa.table([zeros] * 130, list(map(str, range(130))))
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with pa.ipc.new_file(directory / "block.arrow", table.schema, options=options) as writer:
        writer.write_table(table)
    pq.write_table(table.select(range(60)), directory / "group.parquet", row_group_size=len(zeros))
    command = [
        sys.executable,
        "-c",
        READER_SCRIPT,
        str(MAX_MEMORY_GROWTH),
        *sorted(directory.iterdir()),
    ]
    process = subprocess.run(command, capture_output=True, text=True, timeout=600)
    return dict(map(json.loads, process.stdout.splitlines()))


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("line.csv.zst", "line 1: the row is longer than the limit of 16 MB"),
        ("line.jsonl.zst", "line 31: the row is longer"),
        ("quote.csv.zst", "line 50002: the row is longer"),
        ("blank.csv.zst", "1 rows"),
        ("columns.csv.zst", "columns, and the limit is 100,000"),
        ("nested.jsonl.zst", "nested too deeply"),
        ("block.arrow", "unpacks to 1,040 MB"),
        ("group.parquet", "1048576 rows"),
    ],
)
def test_reader_stays_within_memory_limit(name, expected, results):
    assert name in results, "the reader exceeded MAX_MEMORY_GROWTH, or crashed"
    assert expected in results[name]


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\r"])
def test_iter_blocks_blank_line_count_without_scan(line_end, monkeypatch):
    scanned_sizes, find_records = [], records.find_records

    def record_size(block, *args, **kwargs):
        scanned_sizes.append(len(block.text))
        return find_records(block, *args, **kwargs)

    monkeypatch.setattr(records, "find_records", record_size)
    stream = io.BytesIO(b"1" + line_end * 100_000 + b"2" + line_end)
    blocks = list(records.iter_blocks(stream, records.EMPTY_BLOCK, records.CsvDialect(), "", 999))
    assert sum(block.row_count for block, _ in blocks) == 100_001
    assert [line for _, rows in blocks for line in rows.first_lines] == [1, 100_001]
    assert sum(scanned_sizes) < 5000
