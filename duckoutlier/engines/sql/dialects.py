"""The databases that models are exported to, and how each quotes names and casts cells."""

import re
from dataclasses import dataclass

from duckoutlier.core.columns import Column, ColumnKind
from duckoutlier.core.text_format import TextFormat
from duckoutlier.engines.sql.quoting import quote_identifier
from duckoutlier.errors import InputError, format_suggestion

# SQL for a date or timestamp in seconds since 1970. A value without a zone is taken as UTC.
_EPOCH_SECONDS_TEMPLATES = {
    "duckdb": (  # See COARSE_TIMESTAMPS.
        "CASE WHEN typeof({0}) IN ('TIMESTAMP_S', 'TIMESTAMP_MS') "
        "THEN epoch(CAST({0} AS TIMESTAMP)) ELSE epoch({0}) END"
    ),
    "postgres": "EXTRACT(epoch FROM {})",
    "spark": (
        "CASE WHEN typeof({0}) = 'timestamp' THEN unix_micros(CAST({0} AS TIMESTAMPTZ)) "
        "ELSE date_diff('microsecond', TIMESTAMP '1970-01-01', CAST({0} AS TIMESTAMP)) END / 1e6"
    ),
    # Adding a time unit makes a DATE a TIMESTAMP_NTZ. A cast would drop a timestamp's zone.
    "snowflake": "EXTRACT(epoch_microsecond FROM DATEADD('microsecond', 0, {})) / 1e6",
    "bigquery": "UNIX_MICROS(CAST({} AS TIMESTAMPTZ)) / 1e6",
}
MIDNIGHT_SECONDS_TEMPLATES = {
    "duckdb": "epoch({})",
    "postgres": "EXTRACT(epoch FROM {})",
    "spark": (
        "(EXTRACT(hour FROM {0}) * 3600 + EXTRACT(minute FROM {0}) * 60 + EXTRACT(second FROM {0}))"
    ),
    "snowflake": "date_diff('microsecond', TIME '00:00:00', {}) / 1e6",
    "bigquery": "TIME_DIFF({}, TIME '00:00:00', MICROSECOND) / 1e6",
}
"""SQL for a TIME in seconds since midnight."""


@dataclass(frozen=True)
class Dialect:
    name: str

    @classmethod
    def from_name(cls, name: str) -> "Dialect":
        """Return the dialect called `name`, in any case. Raises InputError if there is none."""
        name = name.lower().replace("postgresql", "postgres")
        if name not in _EPOCH_SECONDS_TEMPLATES:
            suggestion = format_suggestion(name, _EPOCH_SECONDS_TEMPLATES)
            raise InputError(f'there is no dialect "{name}".{suggestion}')
        return cls(name)

    def quote_name(self, name: str) -> str:
        """Return `name` as a quoted identifier, still in DuckDB's syntax."""
        if self.name == "spark" and "${" in name:
            raise InputError(
                f'Spark\'s SQL cannot quote the name "{name}". Use duckoutlier.spark.apply'
            )
        if self.name == "snowflake" and re.fullmatch("[a-z_][a-z0-9_]*", name):
            # Snowflake stores an unquoted name in upper case, and quoted names are case-sensitive.
            name = name.upper()
        return quote_identifier(name)

    def write_cell(self, column: Column) -> str:
        """Return SQL for `column` of the source `s`: TEXT for a category, and else a DOUBLE."""
        value = f"s.{self.quote_name(column.name)}"
        if column.kind is ColumnKind.CATEGORY:
            return f"CAST({value} AS TEXT)"
        if column.is_parsed and column.text_format:
            value = _cast_text(value, column.name, column.text_format)
        if column.kind is ColumnKind.TIME:
            value = _EPOCH_SECONDS_TEMPLATES[self.name].format(value)
        elif column.kind is ColumnKind.TIME_OF_DAY:
            value = MIDNIGHT_SECONDS_TEMPLATES[self.name].format(value)
        return f"CAST({value} AS DOUBLE)"

    def translate_sql(self, sql: str) -> str:
        """Return DuckDB's `sql` in this dialect. Raises InputError past a limit of the engine."""
        if self.name == "duckdb":
            return sql
        from duckoutlier.engines.sql.translation import translate_query  # sqlglot imports slowly

        return translate_query(sql, self.name)


def _cast_text(value: str, name: str, text_format: TextFormat) -> str:
    """Return SQL for the text column `name` as a number or a time, if a cast reads its format."""
    if text_format._replace(decimal_count=None) != TextFormat(text_format.type):
        raise InputError(
            f'the model parses the text in column "{name}", and exported SQL reads only plain '
            "numbers and ISO dates. Convert the column in a view, and fit the model on that view"
        )
    return value if text_format.is_number else f"CAST({value} AS {text_format.type})"
