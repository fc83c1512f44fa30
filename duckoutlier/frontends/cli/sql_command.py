"""The `duckoutlier sql` command."""

import shutil
import sys
from contextlib import suppress
from pathlib import Path

import click
import duckdb

from duckoutlier.errors import InputError
from duckoutlier.frontends.cli.detect_command import FILE_PATH_TYPE, VERBATIM_OPTION
from duckoutlier.frontends.cli.output import report_escaped_formulas
from duckoutlier.frontends.cli.terminal import print_table, show_progress
from duckoutlier.frontends.cli.workspace import open_workspace
from duckoutlier.io import files, writing

_OPENED_FILES_SQL = "SELECT DISTINCT path FROM duckdb_logs_parsed('FileSystem') WHERE op = 'OPEN'"


# A query may start with a "--" comment, which click would otherwise reject as an unknown option.
@click.command(name="sql", context_settings={"ignore_unknown_options": True})
@click.argument("query")
@click.option("-d", "--database", type=FILE_PATH_TYPE, help="A DuckDB file to open, read-only.")
@click.option("--write", is_flag=True, help="Let the query change the database, or create it.")
@click.option(
    "-o", "--output", type=FILE_PATH_TYPE, help="Write the rows to CSV, Parquet, JSON or xlsx."
)
@VERBATIM_OPTION
def run_sql_command(
    query: str, database: Path | None, write: bool, output: Path | None, verbatim: bool
) -> None:
    """Run QUERY with the outlier functions registered. With - for QUERY, read standard input.

    The last statement's rows are printed: as a table on a terminal, and otherwise as CSV.
    """
    query = _read_query_from_stdin() if query == "-" else query
    writing.check_output_paths([database] if database else [], output)
    with open_workspace(database, write) as (con, temp_directory):
        if output:
            with show_progress("Running"):
                escaped_count = _write_query_result(con, query, output, verbatim)
            report_escaped_formulas(escaped_count)
        else:
            _print_query_result(con, query, temp_directory / "rows.csv", verbatim)


def _read_query_from_stdin() -> str:
    """Decode stdin as UTF-8, or else in its own encoding (on Windows, the ANSI code page)."""
    data = sys.stdin.buffer.read()
    for encoding in ("utf-8-sig", sys.stdin.encoding):
        with suppress(UnicodeDecodeError):
            return data.decode(encoding).replace("\r\n", "\n")
    raise InputError("cannot decode the query on standard input. Encode it as UTF-8")


def _print_query_result(
    con: duckdb.DuckDBPyConnection, query: str, temp_path: Path, verbatim: bool
) -> None:
    """Print the rows as a table on a terminal, and otherwise as CSV by way of `temp_path`."""
    is_terminal = sys.stdout.isatty()
    with show_progress("Running"):
        relation = con.sql(query)
        if relation is None:
            return
        if is_terminal:
            table = str(relation)
        else:
            escaped_count = writing.write_rows(con, relation, temp_path, verbatim)
    if is_terminal:
        print_table(table)
        return
    report_escaped_formulas(escaped_count)
    with temp_path.open("rb") as csv_file:
        shutil.copyfileobj(csv_file, sys.stdout.buffer)
        sys.stdout.buffer.flush()


def _write_query_result(
    con: duckdb.DuckDBPyConnection, query: str, output: Path, verbatim: bool
) -> int:
    """Write the rows to `output` unless the query reads it. Return the number of escaped cells."""
    # A query can read a file through a glob, a link or a view, so only DuckDB's log of opened files
    # shows whether `output` is one of its inputs.
    if output.exists():
        con.execute("CALL enable_logging('FileSystem', storage = 'memory')")
    relation = con.sql(query)
    if relation is None:
        raise InputError(f"the last statement returns no rows to write to {output}")
    with writing.write_atomically(output) as temp_path:
        escaped_count = writing.write_rows(con, relation, temp_path, verbatim)
        opened_paths = [Path(path) for (path,) in con.execute(_OPENED_FILES_SQL).fetchall()]
        writing.check_not_an_input(output, [*opened_paths, *files.opened_paths])
    return escaped_count
