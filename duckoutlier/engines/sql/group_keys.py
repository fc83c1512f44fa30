"""The group columns of exported models, and how each dialect matches them to a source's rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property

import numpy as np

from duckoutlier.core.columns import (
    DECIMAL_TYPE_PATTERN,
    ENUM_TYPE_PATTERN,
    INTEGER_TYPE_PATTERN,
    Column,
    ColumnKind,
)
from duckoutlier.core.disclosure import find_readable_levels
from duckoutlier.engines.sql.dialects import Dialect
from duckoutlier.engines.sql.quoting import quote_string, write_case
from duckoutlier.engines.sql.renderer import render_digest
from duckoutlier.errors import InputError
from duckoutlier.expressions.digests import derive_salt, digest_text

_ZONED_TIMESTAMP = "TIMESTAMP WITH TIME ZONE"
_COMMON_TYPES = (
    f"VARCHAR|BOOLEAN|FLOAT|DOUBLE|{DECIMAL_TYPE_PATTERN}|DATE|TIMESTAMP|{_ZONED_TIMESTAMP}"
)
# Only PostgreSQL reads DuckDB's text of an interval. Snowflake's max_magnitude scale is 37.
_SUPPORTED_TYPES = {
    "postgres": f"{_COMMON_TYPES}|TIME|UUID|INTERVAL",
    "spark": _COMMON_TYPES,
    "snowflake": rf"(?!DECIMAL\(38,38\))(?:{_COMMON_TYPES}|TIME)",
    "bigquery": f"{_COMMON_TYPES}|TIME",
}
# These dialects have no 32-bit float, and support only the years 1 to 9999.
_WAREHOUSES = ("snowflake", "bigquery")
_MAX_DECIMAL_DIGITS = 38
_NAN_TEXTS = ("nan", "-nan")


@dataclass(frozen=True)
class GroupKey:
    """A group column of the models, with each group's value as text."""

    column: Column
    values: Sequence[str | None]
    dialect: Dialect
    salt: str | None = None
    """If set, the query holds the digests of the values, and hashes the source's column."""

    def redact_values(self, row_counts: Mapping[int, int]) -> "GroupKey":
        """Return the key to export, given the row count of each exported group by its id.

        If one text must be hidden then all are, so that the join stays a single equality.
        """
        if self._sql_type not in ("VARCHAR", "UUID"):
            return self
        counts_by_value = Counter[str]()
        for group_id, row_count in row_counts.items():
            if (value := self.values[group_id]) is not None:
                counts_by_value[value] += row_count
        values, counts = list(counts_by_value), list(counts_by_value.values())
        if all(find_readable_levels(self.column.name, values, counts)):
            return self
        return replace(self, salt=derive_salt([self.column.name]))

    def write_literal(self, group_id: int) -> str:
        """Return SQL for the key of one group."""
        value = self.values[group_id]
        if value is None:
            return f"CAST(NULL AS {self._sql_type})"
        if self.salt:
            value = digest_text(value, self.salt)
        elif self.dialect.name in _WAREHOUSES:
            value = self._format_for_warehouse(value)
        return f"CAST({quote_string(value)} AS {self._sql_type})"

    def write_join_condition(self, model_key: str) -> str:
        """Return a condition that this column of the source `s` equals the SQL `model_key`."""
        source_key = f"s.{self.dialect.quote_name(self.column.name)}"
        if self._sql_type == "VARCHAR":
            source_key = self._write_text_cast(source_key)
            if self.salt:
                source_key = render_digest(source_key, self.salt)
            elif len(set(map(_normalize_for_collation, self._distinct_values))) < len(
                self._distinct_values
            ):
                # A collation could make two keys equal, and the join would then duplicate rows.
                source_key, model_key = f"md5({source_key})", f"md5({model_key})"
        elif self._sql_type == "REAL":
            source_key = f"CAST({source_key} AS REAL)"
        # Some databases use a hash join only for a plain equality. In BigQuery, NaN = NaN is false.
        has_nan = self._sql_type in ("FLOAT", "DOUBLE") and not self._distinct_values.isdisjoint(
            _NAN_TEXTS
        )
        is_null_safe = None in self.values or (has_nan and self.dialect.name == "bigquery")
        operator = "IS NOT DISTINCT FROM" if is_null_safe else "="
        return f"{source_key} {operator} {model_key}"

    def _write_text_cast(self, source_key: str) -> str:
        if self.dialect.name == "postgres" and any(
            value.endswith(" ") for value in self._distinct_values
        ):
            # A cast to TEXT would strip the padding of a char(n), and concat keeps it.
            return write_case(f"{source_key} IS NOT NULL", f"concat({source_key})")
        return f"CAST({source_key} AS TEXT)"

    @cached_property
    def _distinct_values(self) -> set[str]:
        return {value for value in self.values if value is not None}

    @cached_property
    def _sql_type(self) -> str:
        """The type, as DuckDB spells it, that the query casts the keys to."""
        sql_type = (
            "VARCHAR" if self.salt else re.sub(ENUM_TYPE_PATTERN, "VARCHAR", self.column.type)
        )
        if self.dialect.name == "duckdb":
            return sql_type
        if re.fullmatch(INTEGER_TYPE_PATTERN, sql_type):
            max_magnitude = max((abs(int(value)) for value in self._distinct_values), default=0)
            if max_magnitude >= 10**_MAX_DECIMAL_DIGITS:
                raise self._make_error(f"numbers of over {_MAX_DECIMAL_DIGITS} digits")
            return "BIGINT" if max_magnitude < 2**63 else f"DECIMAL({_MAX_DECIMAL_DIGITS}, 0)"
        if re.fullmatch("TIMESTAMP_[A-Z]+", sql_type):
            if any(re.search(r"\.\d{7}", value) for value in self._distinct_values):
                raise self._make_error("nanoseconds")
            sql_type = "TIMESTAMP"
        if sql_type == "UUID" and self.dialect.name != "postgres":
            return "VARCHAR"
        if not re.fullmatch(_SUPPORTED_TYPES[self.dialect.name], sql_type):
            raise self._make_error(f"the type {sql_type}")
        # In PostgreSQL, FLOAT has 64 bits.
        return "REAL" if sql_type == "FLOAT" and self.dialect.name == "postgres" else sql_type

    def _format_for_warehouse(self, value: str) -> str:
        """Return DuckDB's text of a key in a form that Snowflake and BigQuery document."""
        if self._sql_type in ("FLOAT", "DOUBLE") and value in _NAN_TEXTS:
            return "NaN"
        if self._sql_type == "FLOAT" and float(value) != float(np.float32(value)):
            # The source could hold the 64-bit float nearest to the text, or to the 32-bit value.
            raise self._make_error(f"the 32-bit float {value}")
        if self.column.kind is not ColumnKind.TIME:
            return value
        try:
            instant = datetime.fromisoformat(value)
            return instant.astimezone(UTC).isoformat(" ") if instant.tzinfo else value
        except (ValueError, OverflowError):
            raise self._make_error(f"a date outside the years 1 to 9999 ({value})") from None

    def _make_error(self, cause: str) -> InputError:
        return InputError(
            f'the group column "{self.column.name}" has {cause}, which cannot be written for '
            f"{self.dialect.name}. Fit again with that column cast to VARCHAR"
        )


def _normalize_for_collation(text: str) -> str:
    """Remove case, accents, punctuation and spaces, any of which a collation may ignore."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text))).casefold()
