"""The rows of a file are independent of its partition and block boundaries."""

import csv
import gzip
import io
import random

import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

from foldwise.storage.sources import read
from foldwise.storage.sources.formats import delimited, records
from foldwise.storage.sources.formats.records import Block, CsvDialect

TOKENS = ["a", "é", "字", ",", ";", '"', '""', "\n", "\r\n", "\n\n", "'", " ", "0"]


def make_random_csv(seed):
    """Return a frame, its CSV bytes with special characters and irregular rows, and the delimiter."""
    generator = random.Random(seed)
    delimiter, end = generator.choice(",;\t"), generator.choice(["\n", "\r\n", "\r"])
    text = io.StringIO()
    quoting = generator.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])

    def write(row):
        line = io.StringIO()
        csv.writer(line, delimiter=delimiter, quoting=quoting).writerow(row)
        text.write(line.getvalue().removesuffix("\r\n") + end)

    rows, header = [], ["number", "words", "size"]
    write(header)
    for number in range(generator.randint(1, 60)):
        words = "<" + "".join(generator.choices(TOKENS, k=generator.randint(0, 5))) + ">"
        rows.append([number, words, generator.uniform(-9, 9)])
        if generator.random() < 0.1:
            rows[-1][1] = '5" disk'
            text.write(delimiter.join(map(str, rows[-1])) + end)
        else:
            write(rows[-1])
        if generator.random() < 0.1:
            write(generator.choice([[], ["", "", ""], header]))
    content = text.getvalue().removesuffix(generator.choice(["", end]))
    return pd.DataFrame(rows, columns=header), content.encode(), delimiter


@pytest.mark.parametrize("seed", range(40))
def test_rows_independent_of_partition_size(seed, tmp_path):
    frame, content, _ = make_random_csv(seed)
    path = tmp_path / ("data.csv.gz" if seed % 3 else "data.csv")
    path.write_bytes(gzip.compress(content) if seed % 3 else content)
    for batch_rows in (None, 1, seed % 11 + 2):
        source = read(path, batch_rows=batch_rows)
        assert_frame_equal(source.to_pandas(), frame, check_exact=True)
        assert sum(part.read(["size"]).row_count for part in source.iter_partitions()) == len(frame)


@pytest.mark.parametrize("seed", range(40))
def test_row_bounds_independent_of_block_size(seed):
    _, content, delimiter = make_random_csv(seed)

    def find_rows(size):
        blocks = records.iter_blocks(
            io.BytesIO(content), Block(b"", 0, 1), CsvDialect(delimiter, '"'), "", size
        )
        return [
            (block.offset + end, line)
            for block, bounds in blocks
            for end, line in zip(bounds.ends, bounds.first_lines, strict=True)
        ]

    expected = find_rows(len(content))
    assert len(expected) == sum(
        map(bool, csv.reader(io.StringIO(content.decode(), newline=""), delimiter=delimiter))
    )
    assert find_rows(seed + 1) == expected


def test_pattern_search_at_any_offset():
    generator = random.Random(0)
    for length in range(20):
        pattern = bytes(generator.choices(b",,a", k=length))
        for offset in range(9):
            for data in (
                b"x" * offset + pattern,
                b"x" * offset + pattern[:-1] + b"x" + pattern[1:],
            ):
                assert delimited._contains_marker(data, pattern) == (pattern in data)
