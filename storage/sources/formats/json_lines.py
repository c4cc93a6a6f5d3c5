"""Reader for JSON Lines: one object per line, whose keys are the columns."""

import codecs
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import json as arrow_json

from foldwise.backends.errors import DataError
from foldwise.storage.sources import limits
from foldwise.storage.sources.formats import csv_header, text
from foldwise.storage.sources.formats.listing import File
from foldwise.storage.sources.formats.records import Block, CsvDialect, count_lines
from foldwise.storage.sources.formats.text import ParsedBlock, TextLayout, TextReader
from foldwise.storage.sources.inference import converters
from foldwise.storage.sources.inference.column_spec import ColumnSpec, Specs, TypeMismatchError
from foldwise.storage.sources.inference.column_statistics import TextStats


class _Literal(str):
    """The source text of a JSON value other than a string."""


def _parse_float(number: str) -> _Literal:
    """Rewrite 1E5 as 1E+5, which type inference cannot mistake for a code."""
    return _Literal(number if "." in number else re.sub(r"(?<=[eE])(?=\d)", "+", number))


_INFINITIES = ("Infinity", "-Infinity")  # Spark writes these numbers as strings
_KEY = re.compile(rb'"([^"]*)" *:')
_NESTED = re.compile(rb'":\s*[\[{]|^\s*\[')
_DECODER = json.JSONDecoder(parse_int=_Literal, parse_float=_parse_float, parse_constant=_Literal)


class JsonLinesReader(TextReader[TextLayout]):
    has_fixed_columns = False
    _types: Mapping[str, pa.DataType] = {}
    _narrowest_types: Mapping[str, pa.DataType] = {}

    def resolve_specs(self, stats: TextStats) -> Specs:
        specs = dict(super().resolve_specs(stats))
        for name, spec in specs.items():
            # A word among numbers stays an error, as in CSV.
            has_stray_word = spec.deferred_error and stats[name].distinct_words
            has_strings = text.TYPED_STRING in stats[name].occurrences
            if has_strings and self._rejects_strings(name, spec) and not has_stray_word:
                text_spec = ColumnSpec("str", "text", converters.WORDS, missing=spec.missing)
                specs[name] = replace(text_spec, note="text, since it has JSON strings")
        self._types = {name: _get_json_type(spec) for name, spec in specs.items()}
        integer_types = {name: pa.int64() for name, spec in specs.items() if spec.may_be_code}
        self._narrowest_types = {**self._types, **integer_types}
        return specs

    def detect_layout(self, file: File, prefix: bytes, is_complete: bool) -> TextLayout | None:
        offset = len(codecs.BOM_UTF8) * prefix.startswith(codecs.BOM_UTF8)
        if is_complete and not prefix[offset:].strip():
            return None
        first_line = prefix[offset:].lstrip().partition(b"\n")[0].partition(b"\r")[0]
        return TextLayout(Block(b"", offset, 1), CsvDialect(), max(first_line.count(b'":'), 1), 0)

    def parse(
        self, file: File, layout: TextLayout, block: Block, specs: Specs | None
    ) -> ParsedBlock:
        with suppress(pa.ArrowInvalid, TypeMismatchError):  # the fallback parses or reports it
            if specs is None:
                return self._parse_as_text(layout, block)
            if not any(map(csv_header.is_value, self.config.missing)):
                return self._parse_typed(layout, block, specs)
        parsed = self._parse_with_python(file, block)
        if specs is not None and parsed.columns.keys() - self._types.keys():
            raise TypeMismatchError
        for name, spec in (specs or {}).items():
            has_strings = name in parsed.string_columns
            if has_strings and self._rejects_strings(name, spec) and not spec.deferred_error:
                raise TypeMismatchError
        return parsed

    def _rejects_strings(self, name: str, spec: ColumnSpec) -> bool:
        """Return whether `spec` is numeric or boolean by inference alone, which excludes strings."""
        return spec.kind in ("number", "bool") and not self.config.get_requested_spec(name)

    def _has_text(self, strings: pa.Array) -> bool:
        tokens = (*converters.MISSING_TOKENS, *_INFINITIES, *self.config.missing)
        values = converters.mask_missing(strings, tokens)
        return bool(values.null_count < len(values))

    def _parse_typed(self, layout: TextLayout, block: Block, specs: Specs) -> ParsedBlock:
        table = _read_json(block, self._types, "error")
        columns = {name: table[name].combine_chunks() for name in specs}
        for name, spec in specs.items():
            may_be_rounded = spec.may_be_code and spec.dtype != "int64"
            if may_be_rounded and not converters.is_exact(columns[name]):
                raise TypeMismatchError
        return ParsedBlock(columns, len(table), text.make_line_number_getter(block, layout))

    def _parse_as_text(self, layout: TextLayout, block: Block) -> ParsedBlock:
        try:
            table = _read_json(block, self._narrowest_types, "error")
        except pa.ArrowInvalid:
            table = _read_with_inference(block)
        texts = (_format_as_text(column.combine_chunks()) for column in table.columns)
        columns = dict(zip(self.config.match_names(table.column_names), texts, strict=True))
        types = zip(columns, table.schema.types, strict=True)
        string_names = (name for name, dtype in types if dtype == pa.string())
        string_columns = {name for name in string_names if self._has_text(columns[name])}
        get_line_numbers = text.make_line_number_getter(block, layout)
        return ParsedBlock(columns, len(table), get_line_numbers, string_columns)

    def _parse_with_python(self, file: File, block: Block) -> ParsedBlock:
        columns: dict[str, list[str | None]] = {}
        lines: list[int] = []
        for line_number, line in enumerate(block.text.splitlines(), block.line):
            if not line.strip():
                continue
            for name, value in _parse_record(Block(line, 0, line_number), file.label).items():
                column = columns.setdefault(name, [])
                column += [None] * (len(lines) - len(column))
                column.append(value)
            lines.append(line_number)
            limits.check_columns(len(columns), file.label)
            limits.check_block(8 * len(columns) * len(lines), file.label)
        padded = (column + [None] * (len(lines) - len(column)) for column in columns.values())
        try:
            arrays = [pa.array(column, pa.string()) for column in padded]
        except UnicodeEncodeError as error:
            raise DataError(
                f"{file.label}, line {block.line} or later: {error.object[:60]!a} holds half a "
                "character; correct it."
            ) from None
        named_arrays = dict(zip(self.config.match_names(columns), arrays, strict=True))
        string_columns = set()
        for name, column in zip(named_arrays, columns.values(), strict=True):
            strings = [value for value in column if type(value) is str]
            if self._has_text(pa.array(strings, pa.string())):
                string_columns.add(name)
        return ParsedBlock(named_arrays, len(lines), lambda: lines, string_columns)


def _read_json(block: Block, types: Mapping[str, pa.DataType], unexpected_fields: str) -> pa.Table:
    table = arrow_json.read_json(
        pa.BufferReader(block.text),
        arrow_json.ReadOptions(use_threads=False, block_size=len(block.text) + 1),
        arrow_json.ParseOptions(pa.schema(types), unexpected_field_behavior=unexpected_fields),
    )
    table.validate(full=True)
    return table


def _read_with_inference(block: Block) -> pa.Table:
    # Arrow allocates a column per key and recurses into brackets, so it gets only flat records.
    keys, row_count = set(_KEY.findall(block.text)), count_lines(block.text) + 1
    if len(keys) * row_count > len(block.text) or _NESTED.search(block.text):
        raise TypeMismatchError
    table = _read_json(block, {}, "infer")
    # Arrow infers timestamps from some strings, which loses their original text.
    overrides = {f.name: pa.string() for f in table.schema if pa.types.is_timestamp(f.type)}
    return _read_json(block, overrides, "infer").select(table.column_names) if overrides else table


def _format_as_text(values: pa.Array) -> pa.Array:
    """Convert `values` to text from which type inference gets the same result as from the file."""
    if pa.types.is_nested(values.type):
        raise TypeMismatchError
    if not pa.types.is_floating(values.type):
        return values.cast(pa.string())
    if not converters.is_exact(values):
        raise TypeMismatchError
    texts = values.cast(pa.string())
    is_integer = pc.ascii_is_decimal(pc.ascii_ltrim(texts, "-"))
    return pc.if_else(is_integer, pc.binary_join_element_wise(texts, ".0", ""), texts)


def _get_json_type(spec: ColumnSpec) -> pa.DataType:
    if converters.is_natively_parsable(spec):
        return converters.get_number_type(spec)
    return pa.bool_() if spec.kind == "bool" else pa.string()


def _parse_record(line: Block, label: str) -> dict[str, str | None]:
    try:
        record = _DECODER.decode(text.decode(line, label))
        if isinstance(record, dict):
            for name, value in record.items():
                if value is not None and not isinstance(value, str):
                    record[name] = _Literal(_serialize_value(value))
            return record
        problem = "this is not a JSON object"
    except (json.JSONDecodeError, RecursionError) as error:
        problem = f"this is not JSON ({getattr(error, 'msg', 'nested too deeply')})"
    raise DataError(f"{label}, line {line.line}: {problem}; write one whole object on each line.")


def _serialize_value(value: Any) -> str:
    """Return the JSON text of a decoded `value`."""
    if isinstance(value, list):
        return f"[{','.join(map(_serialize_value, value))}]"
    if isinstance(value, dict):
        items = (":".join(map(_serialize_value, item)) for item in value.items())
        return f"{{{','.join(items)}}}"
    return value if isinstance(value, _Literal) else json.dumps(value, ensure_ascii=False)
