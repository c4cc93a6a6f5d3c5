"""Writers for CSV, TSV and JSON Lines that preserve every value."""

import json
import re
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from foldwise.backends.columnar import columns
from foldwise.backends.errors import DataError

# RE2 patterns. An operand follows the leading sign or a later operator.
_OPERAND_START = r"(?:.*[-+*/^&=<>(!])?\s*"
_CALL = rf".*\pL[\w.]*\(|{_OPERAND_START}\pL[\w.]*\s+\("
_LINK = rf".*\|.*!|.*[\w'\]]![\pL$]|{_OPERAND_START}\w+://"  # DDE, another sheet, or a URL
_CELL_REFERENCE = rf"{_OPERAND_START}\$?[a-z]{{1,3}}(?:\$?\d+|:\$?[a-z]{{1,3}})\b"
_SIGN = r"^\s*[-+@=]"
_FORMULA = rf"(?is)^\s*(?:=|[-+@](?:{_CALL}|{_LINK}|{_CELL_REFERENCE}))"

_JSON_CHUNK_VALUES = 100_000
# RFC 8259 has no token for infinity, but allows a number that overflows to it.
_JSON_REPLACEMENTS = {"Infinity": "1e999", "NaN": "null"}
_JSON_STRING_OR_CONSTANT = re.compile(r'"(?:[^"\\]++|\\.)*+"|Infinity|NaN')


def write_delimited(delimiter: str, file: IO[bytes], table: pa.Table, is_first: bool) -> int:
    """Append `table` to `file`, with a header if `is_first`. Return the number of escaped cells.

    Text that a spreadsheet would evaluate is escaped with a leading apostrophe.
    """
    names, header_count = _escape_formulas(pa.array(table.column_names, pa.string()))
    arrays, escaped_count = [], header_count if is_first else 0
    for name, values in zip(table.column_names, table.columns, strict=True):
        if pa.types.is_nested(values.type):
            raise DataError(f"Column {name!r} holds lists or dicts; use .parquet or .jsonl.")
        values, count = _escape_formulas(_format_values(name, values))
        arrays.append(values)
        escaped_count += count
    if len(arrays) == 1 and arrays[0].null_count:  # readers skip a blank line
        arrays = [arrays[0].cast(pa.string()).fill_null("")]
    options = pyarrow.csv.WriteOptions(include_header=is_first, delimiter=delimiter)
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.table(arrays, names.to_pylist()), sink, options)
    file.write(sink.getvalue())
    return escaped_count


def write_json_lines(file: IO[bytes], table: pa.Table, is_first: bool) -> int:
    """Append one JSON object per row, and return 0 escaped cells. pandas would round floats."""
    encode = json.JSONEncoder(ensure_ascii=False, default=str, separators=(",", ":")).encode
    names = table.column_names
    table = pa.table(list(map(_format_values, names, table.columns, strict=True)), names)
    for batch in table.to_batches(max(1, _JSON_CHUNK_VALUES // max(table.num_columns, 1))):
        lines = (_replace_constants(encode(row)) + "\n" for row in batch.to_pylist())
        file.write("".join(lines).encode())
    return 0


def _format_values(name: str, values: pa.ChunkedArray) -> pa.ChunkedArray:
    """Convert bytes, durations and extension types to text, and return other types unchanged.

    Arrow would write a duration or a period as an integer without its unit.
    """
    data_type = values.type
    if pa.types.is_duration(data_type) or isinstance(data_type, pa.BaseExtensionType):
        text = values.to_pandas().map(str, na_action="ignore").astype(object)
        return pa.chunked_array([pa.array(text, pa.string(), from_pandas=True)])
    is_binary = data_type in (pa.binary(), pa.large_binary(), pa.binary_view())
    if not (is_binary or pa.types.is_fixed_size_binary(data_type) or columns.is_text(data_type)):
        return values
    try:
        return values.cast(pa.string())
    except pa.ArrowInvalid:
        message = f"Column {name!r} holds bytes that are not UTF-8; write Parquet or Arrow."
        raise DataError(message) from None


def _escape_formulas(values: Any) -> tuple[Any, int]:
    """Return `values` with an apostrophe before each formula, and the number of formulas."""
    # The full pattern takes milliseconds to compile, and few columns need it.
    if values.type != pa.string() or not pc.any(pc.match_substring_regex(values, _SIGN)).as_py():
        return values, 0
    is_formula = pc.match_substring_regex(values, _FORMULA)
    if formula_count := pc.sum(is_formula, min_count=0).as_py():
        values = pc.if_else(is_formula, pc.binary_join_element_wise("'", values, ""), values)
    return values, formula_count


def _replace_constants(line: str) -> str:
    """Replace the `Infinity` and `NaN` tokens that `json` writes, except inside strings."""
    if "Infinity" not in line and "NaN" not in line:
        return line
    return _JSON_STRING_OR_CONSTANT.sub(lambda m: _JSON_REPLACEMENTS.get(m[0], m[0]), line)
