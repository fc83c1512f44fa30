"""Resolution of the FILE argument to a source name that the table functions accept."""

import shutil
import sys
from pathlib import Path

import duckdb

from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.errors import InputError, format_suggestion
from duckoutlier.io import workbooks
from duckoutlier.io.relation import write_scan_sql

PIPE_FORMATS = ("csv", "csv.gz", "csv.zst", "json", "jsonl", "parquet", "xlsx")
"""The values of --format. Each is also the file extension of that format."""


def resolve_file_source(
    file: Path, sheet: str | None, pipe_format: str | None, temp_directory: Path
) -> str:
    """Return the source name of a file. Standard input or a pipe is saved to a file first."""
    if str(file) == "-" or not file.is_file():
        file = _save_pipe(file, temp_directory / f"input.{pipe_format or 'csv'}")
    elif pipe_format:
        raise InputError(f"--format is for a pipe. The name of {file.name} tells its format")
    if sheet and not workbooks.is_workbook(file):
        raise InputError(f"--sheet is for a workbook, and {file.name} is none")
    return f"{file.absolute()}#{sheet}" if sheet else str(file.absolute())


def _save_pipe(pipe: Path, destination: Path) -> Path:
    """Copy a pipe, which can be read only once, to `destination` and return that path."""
    with (
        sys.stdin.buffer if str(pipe) == "-" else pipe.open("rb") as stream,
        destination.open("wb") as file,
    ):
        shutil.copyfileobj(stream, file)
    return destination


def resolve_table_source(con: duckdb.DuckDBPyConnection, table: str | None) -> str:
    """Return `table` after checking that it exists. If it is None, return the only table."""
    rows = con.execute("""
        SELECT if(table_schema = 'main', '', table_schema || '.') || table_name
        FROM information_schema.tables WHERE table_catalog = current_database() ORDER BY 1
    """).fetchall()
    table_names: list[str] = [name for (name,) in rows]
    if table is None:
        if len(table_names) != 1:
            choices = join_commas(table_names) or "none"
            raise InputError(f"choose one of the database's tables with --table. It has: {choices}")
        table = table_names[0]
    try:
        con.sql(f"FROM {write_scan_sql(table)}")
    except duckdb.CatalogException as error:
        suggestion = format_suggestion(table, table_names)
        raise InputError(f'the database has no table "{table}".{suggestion}') from error
    return table
