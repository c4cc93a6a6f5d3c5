"""File format detection, by extension or else by the first bytes."""

import codecs
import re
from collections.abc import Sequence
from typing import Any

from foldwise.backends.errors import DataError
from foldwise.storage.sources.formats.arrow import ArrowReader
from foldwise.storage.sources.formats.delimited import CsvReader
from foldwise.storage.sources.formats.format import FormatReader
from foldwise.storage.sources.formats.json_lines import JsonLinesReader
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.formats.parquet import ParquetReader
from foldwise.storage.sources.inference.column_spec import ReadConfig

_READERS: dict[str, type[FormatReader[Any]]] = {
    "csv": CsvReader,
    "jsonl": JsonLinesReader,
    "parquet": ParquetReader,
    "arrow": ArrowReader,
}
_MAGIC = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_BINARY_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b", b"%PDF", b"SQLite", b"\x93NUMPY")
_JSON_OBJECT = re.compile(rb'\s*\{\s*["}]')
_UNSUPPORTED = {
    "ARFF": re.compile(rb"(?:\s|%[^\r\n]*)*+@relation\s", re.IGNORECASE),
    "libsvm": re.compile(
        rb"(?:\s|#[^\r\n]*)*+[-+]?[\d.]+(?:e[-+]?\d+)?(?:,\d+)*"  # comments, then the labels
        rb"(?:[ \t]+qid:\d+)?(?:[ \t]+\d+:[-+.\deE]+)++ *(?:[\r\n#]|$)"
    ),
}
_PREFIX_BYTES = 1 << 16


def create_reader(files: Sequence[File], config: ReadConfig) -> FormatReader[Any]:
    return _READERS[config.options.format or _detect_format(files)](config)


def _detect_format(files: Sequence[File]) -> str:
    files_by_format = {file.format: file for file in files if file.format}
    if len(files_by_format) > 1:
        first, second, *_ = (file.label for file in files_by_format.values())
        raise DataError(f"{first} and {second} differ in format; choose one kind, as in '*.csv'.")
    first_file = next((file for file in files if file.size), files[0])
    with first_file.open() as stream:
        prefix = stream.read(_PREFIX_BYTES).removeprefix(codecs.BOM_UTF8)
    if prefix.startswith(_BINARY_MAGIC):
        raise DataError(
            f"{first_file.label} is a workbook, an archive or another binary file; save it as CSV or "
            "Parquet, or give a compressed file its extension."
        )
    for name, pattern in _UNSUPPORTED.items():
        if first_file.extension == f".{name.lower()}" or pattern.match(prefix):
            raise DataError(
                f"{first_file.label} is in the {name} format, which is not supported; convert it to CSV or "
                "Parquet, or pass format='csv' if it is delimited text."
            )
    magic_formats = (name for magic, name in _MAGIC.items() if prefix.startswith(magic))
    text_format = "jsonl" if _JSON_OBJECT.match(prefix) else "csv"
    return next(iter(files_by_format), None) or next(magic_formats, text_format)
