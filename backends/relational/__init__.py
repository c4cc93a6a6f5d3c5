"""Translation of narwhals expressions and relational operators to SQL for DuckDB and Spark.

narwhals' own translations differ between the engines on casts, NaN, time zones and column names,
and some interpolate values into SQL. The SQL generated here contains no user input: column names
are generated, and values are bound parameters.
"""
