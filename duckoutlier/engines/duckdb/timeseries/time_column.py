"""The option `time`: a column or a STRUCT field that holds times, date keys or text."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from duckoutlier.core.columns import (
    INTEGER_TYPE_PATTERN,
    Column,
    ColumnKind,
    find_column_indices,
    index_columns_by_name,
    normalize_name,
)
from duckoutlier.core.text_format import ZONED_TIMESTAMP
from duckoutlier.engines.duckdb.source import parse_row_type
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.sql.quoting import quote_string, write_case
from duckoutlier.errors import InputError, format_suggestion

# For each kind of integer key: its range, and the yyyymmdd key of the first day that it covers.
_DATE_KEY_FORMS = (
    (1000, 9999, "{} * 10000 + 101"),
    (1000_01, 9999_12, "{} * 100 + 1"),
    (1000_01_01, 9999_12_31, "{}"),
)


class TimeColumn(NamedTuple):
    """Where a source has its times."""

    column_index: int
    field_names: tuple[str, ...]
    """The path from that column to a STRUCT field. Empty for the column itself."""
    column: Column
    """The column or the field. A field has its dotted path as its name."""

    @property
    def is_date_key(self) -> bool:
        """Whether it holds integers of the form yyyy, yyyymm or yyyymmdd."""
        return bool(re.fullmatch(INTEGER_TYPE_PATTERN, self.column.type))

    @property
    def time_type(self) -> str:
        """The SQL type that represents its times: DATE, TIMESTAMP or `ZONED_TIMESTAMP`."""
        stored_type = (self.column.text_format or self.column).type
        if self.is_date_key or stored_type == "DATE":
            return "DATE"
        return ZONED_TIMESTAMP if stored_type == ZONED_TIMESTAMP else "TIMESTAMP"

    def write_conversion(self, cell_sql: str) -> str:
        """Return SQL for the time in the column's cell `cell_sql`. Text must be in ISO format."""
        value = cell_sql + "".join(f"[{quote_string(name)}]" for name in self.field_names)
        if self.column.is_text:
            return f"TRY_CAST({value} AS {self.time_type})"
        if not self.is_date_key:
            return value
        key = f"TRY_CAST({value} AS INTEGER)"
        branches = " ".join(
            f"WHEN {key} BETWEEN {low} AND {high} THEN {template.format(key)}"
            for low, high, template in _DATE_KEY_FORMS
        )
        return f"CAST(try_strptime(CAST(CASE {branches} END AS VARCHAR), '%Y%m%d') AS DATE)"

    def write_time(self, table: DuckTable) -> str:
        """Return SQL for a row's time in a query over `table`.

        A cell that does not convert is NULL, and it is an error if most cells do not.
        """
        if self.column.kind is ColumnKind.TIME and not self.field_names:
            return table.write_time(self.column_index)
        cell = f"c{self.column_index}"
        converted = self.write_conversion(cell)
        if self.column.kind is ColumnKind.TIME:
            return converted
        forms = "yyyy, yyyymm or yyyymmdd" if self.is_date_key else "ISO dates or timestamps"
        message = quote_string(
            f'time: "{self.column.name}" is {self.column.type}, and most of its values are not '
            f"{forms}. Convert it with make_date, to_timestamp or strptime"
        )
        is_valid = write_case(
            f"2 * count({converted}) < count({cell})", f"error({message})", "TRUE"
        )
        return write_case(f"(SELECT {is_valid} FROM {table.renamed_source})", converted)

    def exclude_from_arguments(
        self, columns: Sequence[Column], arguments: Mapping[str, Any]
    ) -> dict[str, Any]:
        """Return `arguments` with the column in `exclude`, so that a date key is not measured."""
        indices = find_column_indices(columns, "exclude", arguments.get("exclude"))
        return {**arguments, "exclude": [columns[i].name for i in (*indices, self.column_index)]}


def find_time_column(
    function_name: str, columns: Sequence[Column], arguments: Mapping[str, Any]
) -> TimeColumn:
    """Return what the argument `time` names, or else the only time column, or raise InputError."""
    name = arguments.get("time")
    time_indices = [i for i, column in enumerate(columns) if column.kind is ColumnKind.TIME]
    time = _find_struct_field(columns, name) if isinstance(name, str) else None
    if time is None:
        matches = time_indices if name is None else find_column_indices(columns, "time", name)
        if len(matches) != 1:
            example = columns[time_indices[0]].name if time_indices else "day"
            raise InputError(
                f"{function_name} needs one column of dates or timestamps, as in "
                f"time := '{example}'" + ("" if time_indices else ". The source has none")
            )
        time = TimeColumn(matches[0], (), columns[matches[0]])

    column = time.column
    is_text_field = bool(time.field_names) and column.type == "VARCHAR"
    if column.kind is not ColumnKind.TIME and not time.is_date_key and not is_text_field:
        is_number = column.kind is ColumnKind.NUMBER
        conversion = "make_date or to_timestamp" if is_number else "a cast or strptime"
        suggestion = format_suggestion(column.name, (columns[i].name for i in time_indices))
        raise InputError(
            f'time: column "{column.name}" is {column.type}, not a date or a timestamp. '
            f"Convert it with {conversion}.{suggestion}"
        )
    if time.column_index in find_column_indices(columns, "group_by", arguments.get("group_by")):
        raise InputError(f'"{column.name}" is the time, so it cannot be in group_by too')
    return time


def _find_struct_field(columns: Sequence[Column], path: str) -> TimeColumn | None:
    """Return the field at a dotted `path`, or None unless the path leads into a STRUCT column."""
    indices = index_columns_by_name(columns)
    column_name, *requested_names = path.split(".")
    column_index = indices.get(normalize_name(column_name))
    if normalize_name(path) in indices or column_index is None:
        return None
    field, field_names = columns[column_index], []
    for name in requested_names:
        is_struct = field.type.startswith("STRUCT(") and field.type.endswith(")")
        fields = parse_row_type(field.type) if is_struct else ()
        field_index = index_columns_by_name(fields).get(normalize_name(name))
        if field_index is None:
            suggestion = format_suggestion(name, (other.name for other in fields))
            raise InputError(f'time: "{field.name}" has no field "{name}".{suggestion}')
        field = fields[field_index]
        field_names.append(field.name)
    return TimeColumn(column_index, tuple(field_names), Column(path, field.type))
