"""SQL templates for the functions that differ between DuckDB and Spark."""

from collections.abc import Mapping

type Dialect = Mapping[str, str]

_EPOCH = "TIMESTAMP_NTZ '1970-01-01 00:00:00'"
_SPARK_DIVIDE = "CASE WHEN {1} = 0 THEN {0} * CAST('Infinity' AS DOUBLE) ELSE {0} / {1} END"
# Spark's timestampdiff would first convert both timestamps to the session's time zone.
_SPARK_MICROSECONDS = f"CAST(CAST({{0}} - {_EPOCH} AS DECIMAL(19, 6)) * 1000000 AS BIGINT)"
# Each value is the pair (DuckDB, Spark).
_TEMPLATES = {
    "parameter": ("${0}", ":{0}"),
    "fail": ("error({0})", "raise_error({0})"),
    "without_nan": ("nullif({0}, CAST('NaN' AS DOUBLE))", "nanvl({0}, CAST(NULL AS DOUBLE))"),
    "divide": ("({0} / {1})", _SPARK_DIVIDE),
    "quotient": ("({0} // {1})", "({0} DIV {1})"),
    "truncate": ("CAST(trunc({0}) AS BIGINT)", "CAST({0} AS BIGINT)"),
    "round": ("round_even({0}, 0)", "rint({0})"),
    "from_hex": ("CAST('0x' || {0} AS BIGINT)", "CAST(conv({0}, 16, 10) AS BIGINT)"),
    "matches": ("regexp_matches({0}, {1})", "regexp_like({0}, {1})"),
    "starts_with": ("starts_with({0}, {1})", "startswith({0}, {1})"),
    "ends_with": ("ends_with({0}, {1})", "endswith({0}, {1})"),
    # These timestamps have no time zone.
    "timestamp": ("make_timestamp({0})", f"timestampadd(MICROSECOND, {{0}}, {_EPOCH})"),
    "parse_timestamp": ("CAST({0} AS TIMESTAMP)", "CAST({0} AS TIMESTAMP_NTZ)"),
    "to_local": ("timezone({1}, timezone('UTC', {0}))", "convert_timezone('UTC', {1}, {0})"),
    "microseconds": ("epoch_us({0})", _SPARK_MICROSECONDS),
    "weekday": ("isodow({0})", "(weekday({0}) + 1)"),
    "sorted_list": (
        "coalesce(list_sort(list({0}) FILTER (WHERE {1})), [])",
        "sort_array(collect_list({0}) FILTER (WHERE {1}))",
    ),
}
DUCKDB: Dialect = {name: templates[0] for name, templates in _TEMPLATES.items()}
SPARK: Dialect = {name: templates[1] for name, templates in _TEMPLATES.items()}
