"""The column types that both engines treat identically, and their Arrow equivalents."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa

from foldwise.backends.columnar import columns

type Kind = Literal[
    "integer", "float", "boolean", "text", "datetime", "duration", "list", "missing", "other"
]
MICROSECONDS_PER_DAY = 86_400_000_000


@dataclass(frozen=True)
class Type:
    """A column type. Fitted `Map` steps pickle it, so its path and fields must not change.

    Inside a query, datetimes and durations are integer microseconds, which are independent of the
    session's time zone. `inner` is the element type of a list.
    """

    kind: Kind
    zone: str | None = None
    inner: Type | None = None

    def __str__(self) -> str:
        return f"{self.kind} in {self.zone}" if self.zone else self.kind

    @classmethod
    def from_arrow(cls, data_type: pa.DataType) -> Type:
        if pa.types.is_dictionary(data_type):
            return cls.from_arrow(data_type.value_type)
        if pa.types.is_timestamp(data_type):
            return cls("datetime", data_type.tz)
        return cls(next((kind for test, kind in _KIND_PREDICATES if test(data_type)), "other"))

    @property
    def sql(self) -> str:
        return _SQL_TYPES.get(self.kind, "BIGINT")

    @property
    def arrow(self) -> pa.DataType:
        """The Arrow type outside a query."""
        if self.inner:
            return pa.list_(self.inner.arrow)
        return pa.timestamp("us", self.zone) if self.kind == "datetime" else _ARROW_TYPES[self.kind]

    @property
    def physical_type(self) -> pa.DataType:
        """The Arrow type inside a query."""
        return pa.int64() if self.kind in ("datetime", "duration") else self.arrow

    def encode(self, values: pa.Array) -> pa.Array:
        # The only loss allowed is truncation to microseconds.
        is_safe = self.physical_type == self.arrow
        return values.cast(self.arrow, safe=is_safe).cast(self.physical_type)


type ColumnTypes = Mapping[Hashable, Type]

INTEGER, FLOAT, BOOLEAN, TEXT = Type("integer"), Type("float"), Type("boolean"), Type("text")
DATETIME, DURATION, MISSING = Type("datetime"), Type("duration"), Type("missing")

_KIND_PREDICATES: tuple[tuple[pa.DataType, Kind], ...] = (
    (pa.types.is_integer, "integer"),
    (pa.types.is_floating, "float"),
    (pa.types.is_decimal, "float"),
    (pa.types.is_boolean, "boolean"),
    (columns.is_text, "text"),
    (pa.types.is_date, "datetime"),
    (pa.types.is_duration, "duration"),
    (pa.types.is_null, "missing"),
)
_SQL_TYPES = {"float": "DOUBLE", "missing": "DOUBLE", "boolean": "BOOLEAN", "text": "STRING"}
_ARROW_TYPES = {
    "integer": pa.int64(),
    "float": pa.float64(),
    "missing": pa.float64(),
    "boolean": pa.bool_(),
    "text": pa.string(),
    "duration": pa.duration("us"),
    "other": pa.binary(),
}
