"""The read options.

The command line is generated from them, so no numerical library is imported.
"""

import codecs
import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import Field, dataclass, field, fields
from typing import Any, TypedDict
lazy import zoneinfo

from foldwise.backends.errors import DataError
from foldwise.backends.runtime.signatures import expose_options

_FORMATS = ("csv", "parquet", "arrow", "jsonl")
DTYPES = ("str", "category", "float64", "float32", "int64", "bool", "datetime")
_DTYPE_ALIASES = {"float": "float64", "int": "int64", "object": "str", "string": "str"}
_KIND_NAMES = {str: "a str", int: "an int", bool: "True or False", list: "a list", dict: "a dict"}
_PANDAS_OPTION_HINTS = {
    "sep": "use delimiter",
    "quotechar quoting": "use quote",
    "escapechar": "use escape",
    "skiprows": "use skip_lines",
    "na_values": "use missing",
    "keep_default_na na_filter": "to keep a column as it is written, declare it 'str' in dtypes",
    "dtype converters": "use dtypes, by column",
    "on_bad_lines": "use ragged",
    "delim_whitespace": "use delimiter=' '",
    "skipfooter": "use skip_rows_with",
    "thousands": "use decimal, and the other mark may separate thousands",
    "parse_dates dayfirst": "dates are detected, and date_format sets their format",
    "chunksize": "use batch_rows",
    "lines": "use format='jsonl'",
    "usecols columns index_col": "choose columns with Project, and a job reads only those",
    "nrows": "the first rows are in the source's head()",
    "compression": "it is detected from the file extension",
    "low_memory engine iterator skipinitialspace": "it is not needed",
}


def _define_option(
    kind: type, help_text: str, choices: Sequence[str] = (), *, secret: bool = False
) -> Any:
    metadata = {"kind": kind, "help": help_text, "choices": tuple(choices), "secret": secret}
    return field(default=None, repr=not secret, metadata=metadata)


@dataclass(frozen=True)
class ReadOptions:
    """The options of `read`. An option that is None is detected from the data.

    Each field's metadata holds its `help` text, its `kind` (str, int, bool, list or dict), the
    `choices` for its value or values, and whether it is `secret`.

    Parameters
    ----------
    $options

    Raises
    ------
    DataError
        If an option has the wrong type or an invalid value.

    Examples
    --------
    >>> import foldwise as fw
    >>> fw.ReadOptions(delimiter=";", dtypes={"store": str}).to_dict()
    {'delimiter': ';', 'dtypes': {'store': 'str'}}
    """

    format: str | None = _define_option(
        str, "File format. By default, detected from the extension or the content.", _FORMATS
    )
    encoding: str | None = _define_option(str, "Text encoding, such as utf-8 or cp1251.")
    delimiter: str | None = _define_option(str, "The character between fields; 'tab' for a tab.")
    quote: str | None = _define_option(str, "The character around fields; empty for none.")
    escape: str | None = _define_option(str, "The character before a quote inside a field, if any.")
    skip_lines: int | None = _define_option(int, "The number of lines to skip above the table.")
    header: bool | None = _define_option(bool, "Whether the table's first row names the columns.")
    names: Sequence[str] | None = _define_option(
        list, "Names for the columns, in the file's order."
    )
    ragged: str | None = _define_option(
        str,
        "For a row with the wrong number of fields: raise an error, skip it, or pad it if short.",
        ("error", "skip", "pad"),
    )
    empty_rows: str | None = _define_option(
        str,
        "Whether to skip or keep a CSV row of empty fields. By default, only predictions keep it.",
        ("skip", "keep"),
    )
    skip_rows_with: Sequence[str] | None = _define_option(
        list, "Skip each CSV row that has one of these values as a field, such as Total."
    )
    missing: Sequence[str] | None = _define_option(
        list, "Additional strings that denote a missing value."
    )
    decimal: str | None = _define_option(
        str, "The decimal mark. The other of the two may separate thousands.", (".", ",")
    )
    date_format: str | None = _define_option(
        str, "'day first', 'month first', or a strptime format such as %d%m%Y."
    )
    dtypes: Mapping[Any, str] | None = _define_option(
        dict, "Types for some columns, by name.", DTYPES
    )
    batch_rows: int | None = _define_option(int, "The approximate number of rows per batch.")
    storage_options: Mapping[str, Any] | None = _define_option(
        dict, "Settings for the fsspec file system, such as an endpoint.", secret=True
    )

    @classmethod
    def from_mapping(cls, options: Mapping[str, Any]) -> ReadOptions:
        """Create the options from a mapping. An unknown name raises DataError with a suggestion."""
        valid_names = [option.name for option in fields(cls)]
        for name in options.keys() - valid_names:
            hint = _suggest_option(name, valid_names)
            raise DataError(f"There is no reading option {name!r}; {hint}.")
        return cls(**options)

    def __post_init__(self) -> None:
        for option in fields(self):
            if (value := getattr(self, option.name)) is not None:
                object.__setattr__(self, option.name, _normalize_option(option, value))

    def to_dict(self) -> dict[str, Any]:
        """Return the options that are not None, except the secret ones."""
        public = (option.name for option in fields(self) if not option.metadata["secret"])
        return {name: value for name in public if (value := getattr(self, name)) is not None}


expose_options(ReadOptions)(ReadOptions)  # expands $options in the docstring


class ReadKeywords(TypedDict, total=False):
    """The fields of `ReadOptions` as keyword arguments, for type checkers."""

    format: str | None
    encoding: str | None
    delimiter: str | None
    quote: str | None
    escape: str | None
    skip_lines: int | None
    header: bool | None
    names: Sequence[str] | None
    ragged: str | None
    empty_rows: str | None
    skip_rows_with: Sequence[str] | None
    missing: Sequence[str] | None
    decimal: str | None
    date_format: str | None
    dtypes: Mapping[Any, str] | None
    batch_rows: int | None
    storage_options: Mapping[str, Any] | None


def _suggest_option(name: str, valid_names: Sequence[str]) -> str:
    for names, hint in _PANDAS_OPTION_HINTS.items():
        if name in names.split():
            return hint
    matches = difflib.get_close_matches(name, valid_names, n=1)
    return f"use {matches[0]}" if matches else f"the options are {', '.join(valid_names)}"


def _add_float_variants(texts: tuple[str, ...]) -> tuple[str, ...]:
    """Add -999.0 for -999 and vice versa, since a column of floats writes integers with a point."""
    integers = [match[1] for text in texts if (match := re.fullmatch(r"(-?\d+)(\.0)?", text))]
    return tuple(dict.fromkeys([*texts, *integers, *(f"{integer}.0" for integer in integers)]))


def _is_zoned_dtype(dtype: str) -> bool:
    match = re.fullmatch(r"datetime64\[us, (.+)\]", dtype)
    return match is not None and match[1] in zoneinfo.available_timezones()


def _normalize_option(option: Field[Any], value: Any) -> Any:
    """Validate the `value` of `option`, and return it in canonical form."""
    name, kind, choices = option.name, option.metadata["kind"], option.metadata["choices"]
    if kind is list and isinstance(value, str | list | tuple | set):
        items = sorted(value, key=str) if isinstance(value, set) else value
        texts = (value,) if isinstance(value, str) else tuple(map(str, items))
        return _add_float_variants(texts) if name == "missing" else texts
    if kind is int and hasattr(value, "__index__"):
        value = int(value)
    if not isinstance(value, Mapping if kind is dict else kind):
        received = type(value).__name__ if option.metadata["secret"] else repr(value)
        raise DataError(f"The option {name} takes {_KIND_NAMES[kind]}, not {received}.")
    if name == "dtypes":
        value = {column: getattr(dtype, "__name__", str(dtype)) for column, dtype in value.items()}
        value = {column: _DTYPE_ALIASES.get(dtype, dtype) for column, dtype in value.items()}
    for item in (value.values() if kind is dict else [value]) if choices else ():
        if item not in choices and not (name == "dtypes" and _is_zoned_dtype(item)):
            raise DataError(f"The option {name} cannot be {item!r}; choose from {choices}.")
    if name in ("delimiter", "quote", "escape"):
        value = "\t" if value in ("tab", "\\t") else value
        if not (name == "delimiter") <= len(value.encode()) <= 1 or value in ("\n", "\r"):
            raise DataError(f"The option {name} takes one ASCII character, not {value!r}.")
    if kind is int and value < (minimum := int(name == "batch_rows")):
        raise DataError(f"The option {name} must be at least {minimum}, not {value}.")
    if name == "encoding":
        try:
            value = codecs.lookup(value).name
        except LookupError:
            raise DataError(f"There is no encoding {value!r}; try utf-8 or cp1252.") from None
    return value
