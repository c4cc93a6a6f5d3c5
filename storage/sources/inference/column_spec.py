"""Column parse specifications, and the read configuration that constrains them."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import pandas as pd
import pyarrow as pa

from foldwise.backends.columnar.schema import Schema
from foldwise.storage.hashing.keys import combine_keys
from foldwise.storage.sources.inference.labels import get_padding_width
from foldwise.storage.sources.options import ReadOptions

type Kind = Literal["text", "number", "bool", "date", "other"]
# The dtype of a model's input column where neither a recipe nor the model records one.
UNKNOWN_DTYPE = "unknown"
# Saved models contain the keys and values of a recipe, so they must not change. This key holds
# `ColumnSpec.format`; every other key is the name of a field.
_RECIPE_FORMAT_KEY = "spelling"


class TypeMismatchError(Exception):
    """A value does not parse as the type of its column."""


@dataclass(frozen=True)
class ColumnSpec:
    """The dtype of a column and, for values that are parsed from text, their `format` and `unit`.

    `may_be_code` marks integers that become text if a later row has a leading zero or too many
    digits. `deferred_error` is raised when the column is read, unless the remaining rows resolve
    it, so a column that a job does not read never fails the job.

    A "category" column has the same `categories`, in the same order, in every batch. `is_index`
    marks a stored pandas index, which is read only if it is selected by name.

    The remaining fields describe the training data to the reader of new data: the `missing` option
    under which the column was parsed, the text `labels` that the model was fitted on, whether some
    were `zero_padded` integers, and which `null` represented a missing object.
    """

    dtype: str
    kind: Kind
    format: str = ""
    unit: str = ""
    may_be_code: bool = False
    note: str = ""
    deferred_error: str = ""
    categories: tuple[Any, ...] = ()
    ordered: bool = False
    is_index: bool = False
    missing: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()
    zero_padded: bool = False
    null: Literal["", "None", "NaN"] = ""

    @property
    def has_time_zone(self) -> bool:
        return self.kind == "date" and "," in self.dtype

    @cached_property
    def label_array(self) -> pa.Array:
        return pa.array(self.labels, pa.string())

    @cached_property
    def padding_width(self) -> int | None:
        """The length of zero-padded labels: 0 if there are none, None if it varies or is unknown."""
        if self.labels:
            return get_padding_width(self.label_array)
        return None if self.zero_padded else 0

    @cached_property
    def categorical_dtype(self) -> pd.CategoricalDtype:
        return pd.CategoricalDtype(list(self.categories), self.ordered)

    @classmethod
    def from_recipe(cls, entry: Mapping[str, Any]) -> ColumnSpec:
        """Restore a spec from the output of `to_recipe`, or from a mapping of its fields."""
        tuples = {key: tuple(value) for key, value in entry.items() if isinstance(value, list)}
        fields: dict[str, Any] = {**entry, **tuples}
        if _RECIPE_FORMAT_KEY in fields:
            fields["format"] = fields.pop(_RECIPE_FORMAT_KEY)
        if categories := fields.get("categories"):
            fields["kind"] = cls.from_dtype(type(categories[0]).__name__).kind
        if fields["dtype"] == "str" or fields["kind"] == "bool":
            fields.setdefault("null", "NaN")
        return cls(**fields)

    def to_recipe(self) -> dict[str, Any]:
        """Return the fields that also apply to new data, as JSON-compatible values."""
        entry: dict[str, Any] = {"dtype": self.dtype, "kind": self.kind}
        entry |= {_RECIPE_FORMAT_KEY: self.format, "unit": self.unit}
        if self.categories and all(isinstance(v, str | int | float) for v in self.categories):
            entry |= {"categories": list(self.categories), "ordered": self.ordered}
        return entry | ({"missing": list(self.missing)} if self.missing else {})

    @classmethod
    def from_dtype(cls, dtype: str) -> ColumnSpec:
        """Return the spec of values that have `dtype` and need no parsing."""
        name = dtype.lower()
        if name in ("str", "string", "category"):
            return cls(dtype, "text")
        if name.startswith(("int", "uint", "float")) and not name.startswith("interval"):
            return cls(dtype, "number")
        if name.startswith("datetime"):
            return cls("datetime64[us]" if name == "datetime" else dtype, "date")
        return cls(dtype, "bool" if name.startswith("bool") else "other")


type Specs = Mapping[Any, ColumnSpec]  # by column name


@dataclass(frozen=True)
class ReadConfig:
    """The read `options`, and the specs of the training data, keyed by `str(column_name)`."""

    options: ReadOptions
    trained_specs: Mapping[str, ColumnSpec]

    @classmethod
    def from_recipe(cls, options: ReadOptions, recipe: Mapping[str, Any]) -> ReadConfig:
        """Combine `options` with a `recipe`, whose options apply where `options` has None."""
        stored = {name: value for name, value in recipe.get("options", {}).items() if value}
        defaults = {name: value for name, value in stored.items() if getattr(options, name) is None}
        entries = recipe.get("columns", {})
        trained = {name: ColumnSpec.from_recipe(entry) for name, entry in entries.items()}
        return cls(replace(options, **defaults), trained)

    @cached_property
    def key(self) -> str:
        return combine_keys(self.options.to_dict(), self.trained_specs)

    @property
    def missing(self) -> tuple[str, ...]:
        return tuple(self.options.missing or ())

    def get_declared_spec(self, name: Hashable) -> ColumnSpec | None:
        """Return the spec that the `dtypes` option declares for column `name`, if any."""
        dtypes = self.options.dtypes or {}
        dtype = dtypes.get(name) or dtypes.get(str(name))
        trained = self.trained_specs.get(str(name))
        if dtype == "category" and trained and trained.categories:
            return None  # the trained spec has this dtype already, and also fixes the codes
        return ColumnSpec.from_dtype(dtype) if dtype else None

    def get_requested_spec(self, name: Hashable) -> ColumnSpec | None:
        """Return the declared spec of column `name`, or else its spec in training, if any."""
        requested = self.get_declared_spec(name) or self.trained_specs.get(str(name))
        return requested if requested and requested.kind != "other" else None

    def is_unknown(self, name: Hashable) -> bool:
        """Return whether a model reads the column `name` and its type in training is unknown."""
        trained = self.trained_specs.get(str(name))
        return bool(trained and trained.dtype == UNKNOWN_DTYPE and not self.get_declared_spec(name))

    def match_names(self, names: Iterable[str]) -> tuple[str, ...]:
        """Replace `names` by those of training where only case or surrounding spaces differ."""
        names, trained = tuple(names), self.trained_specs
        unmatched = {name.strip().casefold(): name for name in trained.keys() - set(names)}
        return tuple(n if n in trained else unmatched.pop(n.strip().casefold(), n) for n in names)

    def build_schema(self, specs: Specs) -> Schema:
        columns = Schema(dict.fromkeys(map(str, specs), ""))
        columns.require_columns(map(str, self.options.dtypes or ()), "dtypes entry")
        return Schema(
            {name: spec.dtype for name, spec in specs.items()},
            {name: note for name, s in specs.items() if (note := s.deferred_error or s.note)},
            tuple(name for name, spec in specs.items() if spec.is_index),
            tuple(name for name, spec in specs.items() if spec.deferred_error),
        )

    def build_recipe(self, specs: Specs) -> dict[str, Any]:
        # An option that applied to no column in training must not apply to new data.
        is_parsed = self.options.dtypes or any(spec.missing for spec in specs.values())
        return {
            "options": {"missing": list(self.missing) if is_parsed else []},
            "columns": {str(name): spec.to_recipe() for name, spec in specs.items()},
        }
