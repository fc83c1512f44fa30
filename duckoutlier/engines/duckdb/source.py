"""What is known during binding about the relation that a call names, and about the connection."""

import json
import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.columns import Column, normalize_name
from duckoutlier.core.method import Method
from duckoutlier.core.text_format import MISSING_TEXTS, TextFormat
from duckoutlier.engines.duckdb import file_scans
from duckoutlier.engines.duckdb.compat import (
    PARQUET_POSITION_COLUMNS,
    PARQUET_POSITION_SQL,
    StorageInfo,
)
from duckoutlier.engines.duckdb.file_access import read_source, write_blob_scan
from duckoutlier.engines.sql.quoting import (
    join_commas,
    quote_identifier,
    quote_string,
    write_ascending,
)
from duckoutlier.io import relation, totals
from duckoutlier.io.column_versions import ChosenColumn, ModelColumns, choose_columns, get_values
from duckoutlier.io.files import FileTable
from duckoutlier.io.options import current_options
from duckoutlier.io.relation import QUOTED_IDENTIFIER_PATTERN
from duckoutlier.numerics import Array
from duckoutlier.parsing.table_columns import defer_text_columns

_TYPE_TOKEN_PATTERN = re.compile(rf"""{QUOTED_IDENTIFIER_PATTERN}|'(?:[^']|'')*'|[(),]|[^"'(),]+""")
_FIELD_PATTERN = re.compile(rf"\s*({QUOTED_IDENTIFIER_PATTERN}|\S+) (.*)", re.DOTALL)
_NULL_TYPE = '"NULL"'
_FRAME_NAME_PATTERN = re.compile(r"duckoutlier_frame_([0-9a-f]+)")


class ConnectionSettings(NamedTuple):
    """The DuckDB settings, by name, that would change a result unless the query compensated."""

    default_collation: str
    preserve_insertion_order: bool

    @classmethod
    def write_json_sql(cls) -> str:
        """Return SQL for the current values, as a JSON array."""
        values = ", ".join(f"current_setting('{name}')" for name in cls._fields)
        return f"json_array({values})::VARCHAR"

    @classmethod
    def from_json(cls, text: str) -> "ConnectionSettings":
        """Parse the value that `write_json_sql` evaluates to."""
        return cls(*json.loads(text))


class ProbeResult(NamedTuple):
    """What a probe reports. See `compat.write_probe`."""

    row_type: str
    rowid_type: str
    count_plan: str


class FrameInfo(NamedTuple):
    """Facts about a data frame that a probe cannot find. They are encoded in the frame's name."""

    row_count: int
    total_rows: Sequence[int]
    """The indices of the rows that hold totals of other rows."""
    text_formats: Mapping[int, TextFormat]
    """By column index."""

    def to_name(self) -> str:
        formats = [
            (index, text_format.to_dict()) for index, text_format in self.text_formats.items()
        ]
        encoded = json.dumps([self.row_count, self.total_rows, formats]).encode()
        return f"duckoutlier_frame_{encoded.hex()}"

    @classmethod
    def from_name(cls, name: str) -> "FrameInfo | None":
        """Decode the result of `to_name`. Return None for any other name."""
        match = _FRAME_NAME_PATTERN.fullmatch(name)
        if match is None:
            return None
        row_count, total_rows, formats = json.loads(bytes.fromhex(match[1]))
        text_formats = {index: TextFormat.from_dict(data) for index, data in formats}
        return cls(row_count, total_rows, text_formats)


class SourceRequest(NamedTuple):
    """The parts of a call that determine how a source's text is parsed."""

    connection_name: str
    arguments: Mapping[str, Any]
    reader: Method | ModelColumns
    """The method that will be fitted, or the columns that the stored models expect."""


@dataclass(frozen=True)
class Source:
    """A relation that a call reads. It is hashable, and part of the key of the plan cache."""

    name: str
    columns: tuple[Column, ...]
    scan: str
    """The FROM item that reads it."""
    row_position_sql: str | None = None
    """SQL that increases with each row. None unless a rescan is cheap and returns the same rows."""
    max_row_count: int | None = None
    """An upper bound on its row count at bind time. It only selects among plans that are correct
    at any size."""
    is_table: bool = False
    """Whether it is a table that DuckDB itself stores."""
    missing_texts: tuple[str, ...] = ()
    """The texts that are read as NULL."""
    text_scan: str | None = None
    """For a parsed file, a FROM item with all its rows, before any text was converted."""
    totals_scan: str | None = None
    """A FROM item with the rows that hold totals of other rows. `scan` excludes them."""
    rows_above_totals: tuple[int, ...] = ()
    """For each row of totals, how many rows of `scan` precede it."""
    first_model: str | None = None
    """For a model table, the JSON of the model that `preview.py` has read."""
    read_numbers: Callable[[int], Array] | None = field(default=None, compare=False)
    """If Python holds the rows: returns the numeric column at an index, with NaN for NULL."""

    @classmethod
    def from_probe(cls, name: str, probe_result: ProbeResult, request: SourceRequest) -> "Source":
        """Describe the table, view, frame or files that `name` refers to."""
        if write_blob_scan(name):
            return cls._from_files(name, request)
        columns = parse_row_type(probe_result.row_type)
        scan_sql = relation.write_scan_sql(name)
        is_table, max_row_count = StorageInfo.from_probe(
            [column.name for column in columns], probe_result.rowid_type, probe_result.count_plan
        )
        if isinstance(request.reader, ModelColumns):
            # pandas has no type for a column that is all None. Any model can read it as text.
            untyped_names = [quote_identifier(c.name) for c in columns if c.type == _NULL_TYPE]
            if untyped_names:
                casts = join_commas(f"{name}::VARCHAR AS {name}" for name in untyped_names)
                scan_sql = f"(SELECT * REPLACE ({casts}) FROM {scan_sql})"
                is_table = False  # The subquery has no rowid.
            columns = tuple(
                replace(column, type="VARCHAR") if column.type == _NULL_TYPE else column
                for column in columns
            )
        if frame_info := FrameInfo.from_name(name):
            columns = tuple(
                replace(column, text_format=frame_info.text_formats.get(index))
                for index, column in enumerate(columns)
            )
            source = cls(name, columns, scan_sql, max_row_count=frame_info.row_count)
            return source._exclude_totals(frame_info.total_rows)
        if isinstance(request.reader, Method):
            columns = defer_text_columns(columns, request.reader, request.arguments)
        row_position = "rowid" if is_table else None
        shadows_position = any(
            normalize_name(column.name) in PARQUET_POSITION_COLUMNS for column in columns
        )
        if _is_parquet(scan_sql) and not shadows_position:
            row_position = PARQUET_POSITION_SQL
        return cls(name, columns, scan_sql, row_position, max_row_count, is_table)

    @classmethod
    def _from_files(cls, name: str, request: SourceRequest) -> "Source":
        read_table = partial(read_source, name, request.connection_name, current_options.get())
        table = read_table()
        chosen = choose_columns(table.fields, request.reader, request.arguments, table.options)
        originals = [
            ChosenColumn(Column(field.name, field.raw.values.type), "text")
            for field in table.fields
        ]
        source = cls(
            name,
            tuple(column for column, _ in chosen),
            file_scans.write_scan(table, read_table, chosen),
            max_row_count=table.row_count,
            text_scan=file_scans.write_scan(table, read_table, originals),
            read_numbers=partial(_read_numbers, read_table, table.version, chosen),
            missing_texts=(*MISSING_TEXTS, *table.options.missing),
        )
        return source._exclude_totals(table.total_rows)

    def _exclude_totals(self, total_rows: Sequence[int]) -> "Source":
        if not total_rows:
            return self
        row_indices = join_commas(map(str, total_rows))
        is_total = f"row_number() OVER () - 1 IN ({row_indices})"
        return replace(
            self,
            scan=f"(FROM {self.scan} QUALIFY NOT ({is_total}))",
            totals_scan=f"(FROM {self.scan} QUALIFY {is_total})",
            rows_above_totals=tuple(row - count for count, row in enumerate(total_rows)),
        )

    def write_row_number(self, scan_row_number: str) -> str:
        """Return SQL for a row's number in the source, given its number among those of `scan`."""
        if not self.totals_scan:
            return scan_row_number
        preceding_totals = (
            f"list_filter({list(self.rows_above_totals)}, lambda n: n < {scan_row_number})"
        )
        return f"({scan_row_number} + length({preceding_totals}))"

    def insert_totals(self, select_sql: str, reason_column: str) -> str:
        """Return a SELECT that reinserts the rows of totals into a result, in the source's order.

        Args:
            select_sql: A query with one row for each row of `scan`, in the same order.
            reason_column: The name of the column that says why a row of totals has no score.
        """
        sort_key = '"duckoutlier row"'
        numbered = f"SELECT *, row_number() OVER () AS {sort_key} FROM ({select_sql})"
        row_number = self.write_row_number(sort_key)
        data_rows = f"SELECT * REPLACE ({row_number} AS {sort_key}) FROM ({numbered})"

        total_numbers = [count + index + 1 for index, count in enumerate(self.rows_above_totals)]
        reason = quote_string(totals.TOTAL_ROW_REASON)
        total_rows = (
            f"SELECT *, {reason} AS {quote_identifier(reason_column)}, "
            f"{total_numbers}[row_number() OVER ()] AS {sort_key} FROM {self.totals_scan}"
        )
        union = f"({data_rows} UNION ALL BY NAME {total_rows})"
        return f"SELECT * EXCLUDE ({sort_key}) FROM {union} ORDER BY {write_ascending(sort_key)}"


def _read_numbers(
    read_table: Callable[[], FileTable],
    version: Hashable,
    chosen: Sequence[ChosenColumn],
    column_index: int,
) -> Array:
    # The table is looked up on each call, or the plan cache would keep it alive through `Source`.
    fields = file_scans.get_file_table(version, read_table).fields
    values = get_values(fields[column_index], chosen[column_index].version).array
    return arrow.to_numpy(values.cast(pa.float64(), safe=False))


def write_probe_scans(name: str) -> tuple[str, str | None]:
    """Return the arguments `relation` and `counted_relation` of `compat.write_probe` for a source.

    For files that `io.files` parses, the probe only verifies that the connection may read them.
    """
    if blob_scan := write_blob_scan(name):
        return blob_scan, None
    scan_sql = relation.write_scan_sql(name)
    # Parquet files have no rowid, but their metadata gives the row count.
    return scan_sql, scan_sql if _is_parquet(scan_sql) else None


def _is_parquet(scan_sql: str) -> bool:
    return scan_sql.startswith("read_parquet(")


def parse_row_type(row_type: str) -> tuple[Column, ...]:
    """Return the columns of a STRUCT type, as DuckDB's `typeof` formats it.

    >>> [(c.name, c.type) for c in parse_row_type('STRUCT("a, b" DECIMAL(9,2), c INTEGER)')]
    [('a, b', 'DECIMAL(9,2)'), ('c', 'INTEGER')]
    """
    fields = [""]
    depth = 0
    for token in _TYPE_TOKEN_PATTERN.findall(row_type[len("STRUCT(") : -1]):
        if token == "(":
            depth += 1
        elif token == ")":
            depth -= 1
        if token == "," and depth == 0:
            fields.append("")
        else:
            fields[-1] += token
    matches = filter(None, map(_FIELD_PATTERN.fullmatch, fields))
    return tuple(Column(relation.unquote_identifier(match[1]), match[2]) for match in matches)
