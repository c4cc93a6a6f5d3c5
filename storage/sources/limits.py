"""Partition sizes, and the limits on the size of an input."""

from foldwise.backends.errors import DataError

MEGABYTE = 1 << 20

HEAD_ROWS = 1_000
MAX_PARTITION_ROWS = 500_000
PARTITION_TEXT_BYTES = 16 * MEGABYTE
PARTITION_DECODED_BYTES = 32 * MEGABYTE

MAX_COLUMNS = 100_000
MAX_LINE_BYTES = 16 * MEGABYTE
MAX_BLOCK_BYTES = 1024 * MEGABYTE


def get_partition_rows(row_bytes: float, batch_rows: int | None) -> int:
    """Return `batch_rows` if set, or else the rows per partition at `row_bytes` per decoded row."""
    max_rows = int(PARTITION_DECODED_BYTES / max(row_bytes, 1))
    return batch_rows or max(1, min(MAX_PARTITION_ROWS, max_rows))


def check_columns(count: int, label: str) -> None:
    if count > MAX_COLUMNS:
        raise DataError(
            f"{label} has {count:,} columns, and the limit is {MAX_COLUMNS:,}; "
            "check its delimiter and line ends, or keep fewer columns."
        )


def check_line(size: int, label: str, line: int, *, has_quotes: bool = False) -> None:
    if size > MAX_LINE_BYTES:
        remedy = "close any open quote, or pass quote=''" if has_quotes else "check its line ends"
        raise DataError(
            f"{label}, line {line}: the row is longer than the limit of "
            f"{MAX_LINE_BYTES // MEGABYTE} MB; {remedy}."
        )


def check_block(size: float, label: str) -> None:
    if size > MAX_BLOCK_BYTES:
        raise DataError(
            f"{label} holds a block that unpacks to {size / MEGABYTE:,.0f} MB, and the limit is "
            f"{MAX_BLOCK_BYTES // MEGABYTE:,} MB; write it again in smaller batches."
        )
