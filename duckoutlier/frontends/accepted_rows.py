"""A table of accepted cells as text, which an audit splits by table and a report saves again."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import duckdb
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.accepted.table import NAME_COLUMN, VALUE_COLUMN
from duckoutlier.accepted.text_forms import remove_formula_guard
from duckoutlier.core.columns import normalize_name
from duckoutlier.engines.duckdb.file_scans import write_scan
from duckoutlier.errors import InputError, strip_error_prefix
from duckoutlier.io.column_versions import choose_original_texts
from duckoutlier.io.files import FileSet, read_files
from duckoutlier.io.options import ReadOptions
from duckoutlier.io.paths import LocalFiles
from duckoutlier.io.relation import write_scan_sql

TABLE_NAME_COLUMN = "table_name"


class AcceptedRows(NamedTuple):
    column_names: Sequence[str]
    rows: Sequence[Sequence[str | None]]

    @classmethod
    def from_source(cls, con: duckdb.DuckDBPyConnection, name: str) -> "AcceptedRows":
        """Read a table or a file. A file's cells keep their text, so the key 007 is not 7."""
        try:
            return cls.from_relation(con.sql(f"FROM {_write_text_scan(name)}"))
        except duckdb.Error as error:
            cause = strip_error_prefix(error).splitlines()[0]
            raise InputError(f'accepted: "{name}" cannot be read: {cause}') from error

    @classmethod
    def from_relation(cls, relation: duckdb.DuckDBPyRelation) -> "AcceptedRows":
        return cls(relation.columns, relation.select("COLUMNS(*)::VARCHAR").fetchall())

    def select_columns(self, indices: Sequence[int]) -> "AcceptedRows":
        rows = [[row[index] for index in indices] for row in self.rows]
        return AcceptedRows([self.column_names[index] for index in indices], rows)

    def split_by_table(self) -> dict[str, "AcceptedRows"]:
        """Return each table's rows by `TABLE_NAME_COLUMN`, without the keys that they leave empty.

        Raises:
            InputError: If that column, `NAME_COLUMN` or `VALUE_COLUMN` is missing.
        """
        names = list(map(normalize_name, self.column_names))
        for name in (TABLE_NAME_COLUMN, NAME_COLUMN, VALUE_COLUMN):
            if name not in names:
                raise InputError(
                    f'accepted has no column "{name}". For an audit, it needs {TABLE_NAME_COLUMN}, '
                    f"the tables' key columns, {NAME_COLUMN} and {VALUE_COLUMN}"
                )
        table_index = names.index(TABLE_NAME_COLUMN)
        rows_by_table: dict[str, list[Sequence[str | None]]] = {}
        for row in self.rows:
            rows_by_table.setdefault(remove_formula_guard(row[table_index] or ""), []).append(row)

        tables = {}
        for table_name, rows in rows_by_table.items():
            indices = [
                index
                for index, name in enumerate(names)
                if name in (NAME_COLUMN, VALUE_COLUMN)
                or (index != table_index and any(row[index] for row in rows))
            ]
            tables[table_name] = self._replace(rows=rows).select_columns(indices)
        return tables

    def to_arrow(self) -> pa.Table:
        indices = range(len(self.column_names))
        columns = [arrow.from_strings([row[index] for row in self.rows]) for index in indices]
        return pa.Table.from_arrays(columns, list(self.column_names))


def _write_text_scan(name: str) -> str:
    local_files = LocalFiles.from_name(name)
    if local_files is None or local_files.format == "parquet":
        return write_scan_sql(name)
    read_table = partial(read_files, FileSet.from_local(local_files, ReadOptions(header=True)))
    table = read_table()
    return write_scan(table, read_table, choose_original_texts(table.fields))
