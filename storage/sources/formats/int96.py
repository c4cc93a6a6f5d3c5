"""Parquet's legacy INT96 timestamps, whose range and precision no Arrow type covers."""

import base64
from collections.abc import Mapping

import pyarrow as pa
import pyarrow.parquet as pq

from foldwise.storage.sources.inference import dtype_unification


def get_time_zones(footer: pq.FileMetaData) -> dict[str, str | None]:
    """Return the time zone of each INT96 column, which only an embedded Arrow schema records."""
    paths = [column.path for column in footer.schema if column.physical_type == "INT96"]
    zones = dict.fromkeys(paths)
    if zones and (encoded := (footer.metadata or {}).get(b"ARROW:schema")):
        schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(encoded)))
        fields = (field for field in schema if field.name in zones)
        zones |= {field.name: getattr(field.type, "tz", None) for field in fields}
    return zones


def restore_time_zones(table: pa.Table, zones: Mapping[str, str | None]) -> pa.Table:
    for name, zone in zones.items():
        if zone and (index := table.schema.get_field_index(name)) >= 0:
            values = table[index]
            table = table.set_column(index, name, values.cast(pa.timestamp(values.type.unit, zone)))
    return table


def restore_nanoseconds(table: pa.Table, nanoseconds: pa.Table) -> pa.Table:
    """Replace columns of `table`, in microseconds, by those of `nanoseconds` that did not overflow."""
    for name, values in zip(nanoseconds.column_names, nanoseconds.columns, strict=True):
        if dtype_unification.is_in_nanosecond_range(table[name]):
            table = table.set_column(table.schema.get_field_index(name), name, values)
    return table
