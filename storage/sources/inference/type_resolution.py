"""Resolution of each text column's `ColumnSpec` from its statistics."""

import re
from dataclasses import replace

from foldwise.storage.sources.inference import column_statistics as keys
from foldwise.storage.sources.inference import converters, dates, numbers
from foldwise.storage.sources.inference.column_spec import ColumnSpec, ReadConfig, Specs
from foldwise.storage.sources.inference.column_statistics import MAX_DISTINCT, ColumnTypeStats
from foldwise.storage.sources.inference.numbers import COMMA, POINT

type Mark = str | None  # POINT, COMMA, or None if the decimal mark is unknown
_TOTAL_LABEL = re.compile(r"(?:grand |sub-?)?totals?:?|sum", re.IGNORECASE)
# The largest share of non-numeric values that indicates data errors and not a text column.
_MAX_ERROR_SHARE, _MAX_ERROR_SHARE_IF_VARIED = 0.05, 0.01


def resolve_specs(columns: keys.TextStats, config: ReadConfig, delimiter: str = "") -> Specs:
    """Return the spec of each of `columns`. `delimiter` is empty unless the file is delimited."""
    file_mark = _infer_decimal_mark(columns, config, delimiter)
    specs = {}
    for name, stats in columns.items():
        spec = _ColumnResolver(name, stats, config, file_mark, delimiter).resolve()
        specs[name] = replace(spec, missing=config.missing)
    return specs


def _infer_decimal_mark(columns: keys.TextStats, config: ReadConfig, delimiter: str) -> Mark:
    """Return the decimal mark of the columns that admit only one, if they agree."""
    marks, is_comma_proven = set(), delimiter == ";"
    for name, stats in columns.items():
        requested = config.get_requested_spec(name)
        fitting_marks = list(filter(stats.matches_all, (POINT, COMMA)))
        if len(fitting_marks) == 1 and (not requested or requested.kind == "number"):
            marks.update(fitting_marks)
            is_comma_proven |= bool(requested) or keys.NOT_A_LIST in stats.occurrences
    if marks == {COMMA}:
        # Commas in JSON strings say nothing about JSON numbers.
        return COMMA if is_comma_proven and delimiter else None
    return POINT if marks == {POINT} else None


class _ColumnResolver:
    """Chooses the spec of one column. `file_mark` is the decimal mark of the unambiguous columns."""

    def __init__(
        self, name: str, stats: ColumnTypeStats, config: ReadConfig, file_mark: Mark, delimiter: str
    ) -> None:
        self.name, self.stats, self.config = name, stats, config
        self.file_mark, self.delimiter = file_mark, delimiter
        self.requested = config.get_requested_spec(name)
        self.is_declared = config.get_declared_spec(name) is not None
        decimal, date_format = config.options.decimal, config.options.date_format
        trained_format = self.requested.format if self.requested else ""
        self.decimal_marks = [numbers.MARKS[decimal]] if decimal else [POINT, COMMA]
        self.trained_mark = trained_format if trained_format in (POINT, COMMA) else None
        #: Whether the point in 1.234 may separate thousands, as is usual between semicolons.
        self.is_point_ambiguous = delimiter == ";" or bool(delimiter and trained_format == COMMA)
        all_formats = [*dates.FORMATS] + [trained_format] * ("%" in trained_format)
        self.date_formats = [date_format, dates.ISO, dates.ZONED] if date_format else all_formats
        self.has_fractions = bool(stats.find_key(*map(keys.get_fraction_key, self.decimal_marks)))

    @property
    def is_quantitative(self) -> bool:
        """Whether the numbers resemble measurements and not a few labels."""
        distinct_count, value_count = len(self.stats.distinct_numbers), self.stats.value_count
        is_varied = self.has_fractions or distinct_count > 0.75 * value_count > 5
        return distinct_count > MAX_DISTINCT or (distinct_count > 2 and is_varied)

    def resolve(self) -> ColumnSpec:
        if not (requested := self.requested):
            spec = self.infer_spec()
            return self.check_unknown(spec) if self.config.is_unknown(self.name) else spec
        is_boolean = self.stats.value_count and self.stats.matches_all(keys.BOOL)
        if requested.kind == "text":
            dtype = "object" if requested.null == "None" else "str"
            # A delimited file cannot distinguish the empty label from a missing value.
            labels = tuple(filter(None, requested.labels)) if self.delimiter else requested.labels
            spec = ColumnSpec(dtype, "text", requested.format, labels=labels)
        elif is_boolean and requested.kind == "number" and not self.is_declared:
            spec = self.resolve_boolean()  # a model that reads numbers gets 0 and 1
        else:
            resolvers = {"number": self.resolve_number, "date": self.resolve_date}
            spec = resolvers.get(requested.kind, self.resolve_boolean)()
        if requested.dtype != "category" or spec.deferred_error:
            return replace(spec, null=requested.null)
        observed = converters.parse_categories(self.stats.categories, spec, self.config.missing)
        categories = tuple(dict.fromkeys((*requested.categories, *observed)))
        return replace(spec, dtype="category", categories=categories, ordered=requested.ordered)

    def check_unknown(self, spec: ColumnSpec) -> ColumnSpec:
        """Adapt `spec` to a model that does not record how its training data was read."""
        occurrences, alternatives = self.stats.occurrences, "'str' or 'float64'"
        if spec.has_time_zone:
            key, alternatives = keys.FIRST, "'str' or 'datetime64[us, <time zone>]'"
        elif spec.unit == "%":
            key = keys.UNIT + "%"
        elif spec.kind != "text":
            return spec
        elif keys.LEADING_ZERO in occurrences and self.stats.matches_all(POINT):
            key, spec = keys.LEADING_ZERO, ColumnSpec("float64", "number")
        else:
            return replace(spec, format=converters.UNTRIMMED)
        problem = "is ambiguous, since the model does not record the type that it was fitted on"
        remedy = f"pass that type in dtypes={{{self.name!r}: ...}}, as {alternatives}"
        error = spec.deferred_error or self.format_error(key, problem, remedy)
        return replace(spec, deferred_error=error)

    def infer_spec(self) -> ColumnSpec:
        stats = self.stats
        if not stats.value_count:
            return self.resolve_number()
        if stats.matches_all(keys.BOOL):
            return self.resolve_boolean()
        if any(map(stats.matches_all, self.date_formats)):
            return self.resolve_date()
        number_count = max(map(stats.count_matches, (POINT, COMMA)))
        date_count = max(map(stats.count_matches, (*dates.FORMATS, *self.date_formats)))
        if note := self.describe_codes():
            return self.resolve_text(note if number_count == stats.value_count else "")
        if number_count == stats.value_count or self.has_only_outliers(number_count, date_count):
            return self.resolve_number() if number_count >= date_count else self.resolve_date()
        note = "text, though some values are numbers" if number_count > date_count else ""
        return self.resolve_text(note)

    def has_only_outliers(self, number_count: int, date_count: int) -> bool:
        """Return whether the values that are not numbers or dates are errors in the data."""
        match_count, word_count = max(number_count, date_count), len(self.stats.distinct_words)
        if not word_count:  # every value is a number or a date, but not all in one format
            return self.is_quantitative
        is_varied = word_count > MAX_DISTINCT / 2
        max_share = _MAX_ERROR_SHARE_IF_VARIED if is_varied else _MAX_ERROR_SHARE
        is_rare = self.stats.value_count - match_count < max_share * self.stats.value_count
        # One repeated word marks missing values or totals, whatever its share.
        is_majority = match_count > self.stats.value_count / 2
        has_many_numbers = len(self.stats.distinct_numbers) > MAX_DISTINCT
        is_marker = word_count == 1 and (is_majority or has_many_numbers)
        return self.is_quantitative and (is_rare or is_marker)

    def describe_codes(self) -> str:
        """Return why the digits must be read as text, or "" if numbers would preserve them."""
        occurrences, units = self.stats.occurrences, self.stats.units
        if any(map(str.isalpha, units)) and (len(units) > 3 or not self.is_quantitative):
            return "text, since words follow the numbers"
        if self.has_fractions:
            return ""
        if keys.LEADING_ZERO in occurrences:
            return f"text, to keep the leading zeros of {occurrences[keys.LEADING_ZERO][0]!r}"
        if keys.OVERFLOW in occurrences or occurrences.keys() >= {keys.LARGE_INTEGER, keys.MISSING}:
            return f"text, to keep every digit of {occurrences[keys.LARGE_INTEGER][0]!r}"
        return ""

    def resolve_text(self, note: str) -> ColumnSpec:
        are_codes = keys.NOT_A_CODE not in self.stats.occurrences
        text_format = converters.CODES if are_codes else converters.WORDS
        return ColumnSpec("str", "text", text_format, note=note)

    def resolve_boolean(self) -> ColumnSpec:
        value_format = keys.LENIENT_BOOL if self.requested else keys.BOOL
        if not self.stats.matches_all(value_format):
            error = self.describe_mismatch(value_format, "true or false")
            return ColumnSpec("object", "bool", deferred_error=error)
        dtype = "object" if keys.MISSING in self.stats.occurrences else "bool"
        return ColumnSpec(dtype, "bool", "" if self.requested else value_format)

    def get_expected_date(self) -> ColumnSpec | None:
        """Return the spec whose time zone the dates must have. A declared "datetime" takes any."""
        if self.config.get_declared_spec(self.name) != ColumnSpec.from_dtype("datetime"):
            return self.requested
        trained = self.config.trained_specs.get(self.name)
        is_convertible = trained and trained.has_time_zone and self.stats.matches_all(dates.ZONED)
        return trained if is_convertible else None

    def resolve_date(self) -> ColumnSpec:
        stats, expected = self.stats, self.get_expected_date()
        trained = dates.get_format(expected) if expected else ""
        date_format = stats.choose_format(self.date_formats, trained)
        zone = dates.get_arrow_type(date_format).tz
        spec = ColumnSpec("datetime64[us, UTC]" if zone else "datetime64[us]", "date", date_format)
        if not stats.matches_all(date_format):
            error = self.describe_mismatch(date_format, f"a date ({date_format})")
            return replace(spec, deferred_error=error)
        if expected and expected.has_time_zone != spec.has_time_zone:
            problem = f"has {'a' if zone else 'no'} time zone, but {expected.dtype} is expected"
            remedy = f"convert it, or pass dtypes={{{self.name!r}: 'datetime'}} to accept it"
            return replace(spec, deferred_error=self.format_error(keys.FIRST, problem, remedy))
        spec = replace(spec, dtype=expected.dtype) if expected else spec
        is_ambiguous = stats.matches_all(dates.DAY_FIRST) and stats.matches_all(dates.MONTH_FIRST)
        is_specified = self.config.options.date_format or date_format == trained
        if stats.value_count and is_ambiguous and not is_specified:
            remedy = "pass date_format='day first' or date_format='month first'"
            error = self.format_error(keys.FIRST, "is ambiguous", remedy)
            return replace(spec, deferred_error=error)
        return replace(spec, note=f"dates, {date_format}")

    def resolve_number(self) -> ColumnSpec:
        stats, occurrences, requested = self.stats, self.stats.occurrences, self.requested
        # The mark of the training data applies only to a file of the same convention.
        is_same_convention = (self.delimiter == ";") == (self.trained_mark == COMMA)
        likely_mark = self.file_mark or (self.trained_mark if is_same_convention else None)
        likely_mark = self.decimal_marks[0] if len(self.decimal_marks) == 1 else likely_mark
        mark = stats.choose_format(self.decimal_marks, likely_mark)
        if deferred_error := self.find_number_error(mark, likely_mark):
            return ColumnSpec("float64", "number", mark, deferred_error=deferred_error)
        is_integer = not stats.find_key(keys.get_fraction_key(mark), keys.BARE_EXPONENT)
        is_complete = stats.value_count and keys.MISSING not in occurrences
        dtype = "int64" if is_integer and is_complete else "float64"
        if requested and requested.dtype.startswith("float"):
            dtype = "float32" if requested.dtype == "float32" else "float64"
        observed_marks = [other for other, key in keys.HAS_MARK.items() if key in occurrences]
        default_format = numbers.DIGITS if self.is_point_ambiguous else numbers.DEFAULT_FORMAT
        value_format = mark if observed_marks or likely_mark else default_format
        units = [unit for unit in stats.units if unit]
        drops_units = self.is_declared or (requested and requested.unit == converters.ANY_UNIT)
        unit = converters.ANY_UNIT if units and drops_units else "".join(units)
        notes = [COMMA] * (mark == COMMA and COMMA in observed_marks)
        notes += ["thousands separators" for candidate in observed_marks if candidate != mark]
        notes += [f"without {unit!r}" for unit in units]
        may_be_code = is_integer and not requested
        return ColumnSpec(dtype, "number", value_format, unit, may_be_code, ", ".join(notes))

    def find_number_error(self, mark: str, likely_mark: Mark) -> str:
        """Return the error for reading the column with the decimal `mark`, or "" if there is none."""
        stats, occurrences, requested = self.stats, self.stats.occurrences, self.requested
        if not stats.matches_all(mark):
            expected = "a number" if stats.distinct_words else f"a number with a {mark}"
            return self.describe_mismatch(mark, expected)
        if not likely_mark and all(map(stats.matches_all, self.decimal_marks)):
            ambiguous_marks = (COMMA, POINT) if self.is_point_ambiguous else (COMMA,)
            if key := stats.find_key(*(keys.HAS_MARK[other] for other in ambiguous_marks)):
                return self.format_error(key, "is ambiguous", "pass decimal='.' or decimal=','")
        if not requested and (error := self.find_code_error(mark, likely_mark)):
            return error
        if self.is_declared:
            key = stats.find_key(keys.MISSING, keys.get_fraction_key(mark), keys.BARE_EXPONENT)
            if not (key and requested and requested.dtype == "int64"):
                return ""
            remedy = f"pass dtypes={{{self.name!r}: 'float64'}}"
            return self.format_error(key, "is not an integer", remedy)
        if requested and requested.unit == converters.ANY_UNIT:
            return ""
        units = sorted(stats.units, key=bool)
        # 13% may have become 0.13, while a price without its sign is the same price.
        allowed = {requested.unit, "%" if requested.unit == "%" else ""} if requested else {*units}
        if len(units) > 1 or not allowed.issuperset(units):
            remedy = f"pass dtypes={{{self.name!r}: 'float64'}} to drop all units"
            return self.format_error(keys.UNIT + units[-1], "differs in its unit", remedy)
        if requested and requested.dtype == "int64" and keys.OVERFLOW in occurrences:
            return self.format_error(keys.OVERFLOW, "is too large for int64", "correct it")
        return ""

    def find_code_error(self, mark: str, likely_mark: Mark) -> str:
        """Return the error for valid numbers that may be codes or lists, or "" if there is none."""
        occurrences = self.stats.occurrences
        remedy = f"pass dtypes={{{self.name!r}: 'str'}} or dtypes={{{self.name!r}: 'float64'}}"
        if keys.BARE_EXPONENT in occurrences and keys.get_fraction_key(mark) not in occurrences:
            return self.format_error(keys.BARE_EXPONENT, "may be a code or a number", remedy)
        if mark == COMMA != likely_mark and keys.NOT_A_LIST not in occurrences:
            remedy += ", or decimal=',' for all columns"
            problem = "may be a list or a decimal number"
            return self.format_error(keys.HAS_MARK[COMMA], problem, remedy)
        return ""

    def describe_mismatch(self, value_format: str, expected: str) -> str:
        key = self.stats.find_key(keys.get_mismatch_key(value_format)) or keys.FIRST
        value = self.stats.occurrences[key][0].strip()
        skip_row = f"skip_rows_with=[{value!r}] if the row is not data"
        remedies = [f"missing=[{value!r}] if the value is missing"]
        remedies += [skip_row] * bool(self.delimiter)
        remedies += [f"dtypes={{{self.name!r}: 'str'}}"] * (not self.requested)
        is_total = self.delimiter and _TOTAL_LABEL.fullmatch(value)
        remedy = f"pass {skip_row}" if is_total else f"correct it, or pass {', or '.join(remedies)}"
        return self.format_error(key, f"is not {expected}", remedy)

    def format_error(self, key: str, problem: str, remedy: str) -> str:
        """Return an error message about the first value with the occurrence `key`."""
        value, location = self.stats.occurrences[key]
        return f"{location}, column {self.name!r}: {value!r} {problem}; {remedy}."
