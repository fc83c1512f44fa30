"""Writes result rows to CSV, Parquet, JSON and workbook files, atomically."""

import re
import shutil
import sys
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb

from duckoutlier.core.columns import ENUM_TYPE_PATTERN, Column, ColumnKind
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier, quote_string, write_case
from duckoutlier.errors import InputError
from duckoutlier.io import workbooks
from duckoutlier.io.paths import get_extension
from duckoutlier.io.relation import get_relation_columns

CSV_EXTENSIONS = (".csv", ".tsv", ".txt")
_COPY_OPTIONS = {
    ".parquet": "FORMAT parquet",
    ".json": "FORMAT json, ARRAY true",
    ".jsonl": "FORMAT json",
    ".ndjson": "FORMAT json",
}
OUTPUT_EXTENSIONS = (*CSV_EXTENSIONS, *_COPY_OPTIONS, ".xlsx")

# These two patterns guard against CSV formula injection. They must be valid in Python, in DuckDB
# and in the report's JavaScript.
FORMULA_START_PATTERN = r"^\s*[-=+@]"
HARMLESS_FORMULA_PATTERN = (
    r"^\s*(?:[-+]+|[-+](?:[-\d\s().,/%$€£¥']*|[\d.,]+[eE][-+]?\d+|[Ii]nf(?:inity)?)"
    r"|\+[-\d\s().]+(?:x|ext\.? ?)\d+|@[^(|!=+*/^&<>]*)\s*$"
)
"""Texts that start like a formula and need no escaping: numbers, phone numbers, dashes, @names."""
_TEMP_TABLE = '"duckoutlier output"'
_RELATION_NAME = "duckoutlier_rows"


def check_output_paths(
    sources: Iterable[Path], output: Path | None, report: Path | None = None
) -> None:
    """Raise InputError if `output` or `report` cannot be written, before any work is done."""
    for path in filter(None, (output, report)):
        check_not_an_input(path, sources)
        if not path.resolve().parent.is_dir():
            raise InputError(f"cannot write {path}: there is no directory {path.parent}")
    if output and report and output.resolve() == report.resolve():
        raise InputError("the output and the report need different names")
    if output and get_extension(output) not in OUTPUT_EXTENSIONS:
        raise InputError(
            f"the name of the output must end in one of {join_commas(OUTPUT_EXTENSIONS)}"
        )
    if output and workbooks.is_workbook(output):
        workbooks.import_openpyxl()


def check_not_an_input(target: Path, sources: Iterable[Path]) -> None:
    if target.exists() and any(source.exists() and target.samefile(source) for source in sources):
        raise InputError(f"{target} is the input, which is never replaced. Choose another name")


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path on the same file system, which replaces `path` if no error occurs."""
    target = path.resolve()
    directory = target.with_name(f".duckoutlier-{uuid.uuid4().hex[:16]}")
    # On Windows, mode 0o700 (which mkdtemp uses) sets an owner-only ACL. The new file would inherit
    # it, and keep it after the rename. Any other mode inherits the parent directory's ACL.
    directory.mkdir(0o777 if sys.platform == "win32" else 0o700)
    try:
        temporary_path = directory / path.name
        yield temporary_path
        if target.exists():
            temporary_path.chmod(target.stat().st_mode)
        temporary_path.replace(target)
    finally:
        shutil.rmtree(directory, ignore_errors=True)


def write_rows(
    con: duckdb.DuckDBPyConnection,
    rows: duckdb.DuckDBPyRelation,
    path: Path,
    verbatim: bool = False,
    delimiter: str = ",",
    has_highlights: bool = False,
) -> int:
    """Write `rows` in the format that the extension of `path` indicates.

    Args:
        verbatim: If True, CSV cells that a spreadsheet would run as formulas are not escaped.
        delimiter: The delimiter of a CSV file. A .tsv file always has tabs.
        has_highlights: Whether the last column lists the column indices of the cells to highlight
            in a workbook.

    Returns:
        The number of CSV cells that were escaped.
    """
    columns = get_relation_columns(rows)
    extension = get_extension(path)
    if extension in CSV_EXTENSIONS:
        return _write_csv(con, rows, path, verbatim, "\t" if extension == ".tsv" else delimiter)
    if extension == ".xlsx":
        _materialize_rows(con, rows)
        _write_workbook(con, columns, path, has_highlights)
        return 0
    write_cell_sql = _write_parquet_cell_sql if extension == ".parquet" else _write_json_cell_sql
    cells = [
        f"{write_cell_sql(column, f'#{j}')} AS {quote_identifier(column.name)}"
        for j, column in enumerate(columns, 1)
    ]
    _copy_to_file(con, rows.select(join_commas(cells)), path, _COPY_OPTIONS[extension])
    return 0


def _copy_to_file(
    con: duckdb.DuckDBPyConnection, rows: duckdb.DuckDBPyRelation, path: Path, options: str
) -> None:
    _execute_on_rows(
        con, rows, f"COPY (FROM {_RELATION_NAME}) TO {quote_string(str(path))} ({options})"
    )


def _materialize_rows(con: duckdb.DuckDBPyConnection, rows: duckdb.DuckDBPyRelation) -> None:
    """Store `rows` in a temporary table, so that counting and writing them computes them once."""
    _execute_on_rows(
        con, rows, f"CREATE OR REPLACE TEMP TABLE {_TEMP_TABLE} AS FROM {_RELATION_NAME}"
    )


def _execute_on_rows(
    con: duckdb.DuckDBPyConnection, rows: duckdb.DuckDBPyRelation, statement: str
) -> None:
    """Run `statement` in a scope where DuckDB's replacement scan finds `rows` as `_RELATION_NAME`.

    A relation's own `query` would not stop for a signal, and SHOW TABLES would list a view.
    """
    scope = {_RELATION_NAME: rows, "execute": con.execute, "statement": statement}
    eval("execute(statement)", scope)


def _write_csv(
    con: duckdb.DuckDBPyConnection,
    rows: duckdb.DuckDBPyRelation,
    path: Path,
    verbatim: bool,
    delimiter: str,
) -> int:
    """Write a CSV file, and return the number of cells that were escaped with an apostrophe."""
    cells = []
    escape_conditions = []
    escaped_count = 0
    for j, column in enumerate(get_relation_columns(rows), 1):
        cell, name = f"#{j}", column.name
        if (
            not verbatim
            and re.search(FORMULA_START_PATTERN, name)
            and not re.search(HARMLESS_FORMULA_PATTERN, name)
        ):
            name = f"'{name}"
            escaped_count += 1
        if not verbatim and re.fullmatch(
            f"VARCHAR|JSON|BLOB|{ENUM_TYPE_PATTERN}|UNION.*|VARIANT", column.type
        ):
            cell = f"{cell}::VARCHAR"
            is_harmful = f"NOT regexp_matches({cell}, {quote_string(HARMLESS_FORMULA_PATTERN)})"
            needs_escape = write_case(
                f"regexp_matches({cell}, {quote_string(FORMULA_START_PATTERN)})",
                is_harmful,
                "FALSE",
            )
            escape_conditions.append(needs_escape)
            cell = write_case(needs_escape, f"'''' || {cell}", cell)
        cells.append(f"{cell} AS {quote_identifier(name)}")
    if escape_conditions:
        _materialize_rows(con, rows)
        rows = con.sql(f"FROM {_TEMP_TABLE}")
        aggregates = join_commas(f"count_if({condition})" for condition in escape_conditions)
        (counts,) = rows.aggregate(aggregates).fetchall()
        escaped_count += sum(filter(None, counts))
    options = f"FORMAT csv, DELIMITER {quote_string(delimiter)}"
    _copy_to_file(con, rows.select(join_commas(cells)), path, options)
    return escaped_count


def _write_parquet_cell_sql(column: Column, cell: str) -> str:
    """Cast 128-bit integers to DECIMAL. Parquet lacks them, and DuckDB would write DOUBLE."""
    return f"{cell}::VARCHAR::DECIMAL(38, 0)" if column.type.endswith("HUGEINT") else cell


def _write_json_cell_sql(column: Column, cell: str) -> str:
    """Quote infinity and NaN, which JSON lacks, at any depth of a nested value."""
    if not re.search(r"\b(DOUBLE|FLOAT|JSON)\b", column.type):
        return cell
    # JSON text has no unescaped control characters, so chr(1) and chr(2) can delimit the non-finite
    # numbers outside of strings. Empty pairs are removed, and the others become quotes.
    tokens = quote_string(r'("(?:[^"\\]|\\.)*")|(-?Infinity|NaN)')
    marked = rf"regexp_replace(to_json({cell}), {tokens}, '\1' || chr(1) || '\2' || chr(2), 'g')"
    quoted = f"translate(replace({marked}, chr(1) || chr(2), ''), chr(1) || chr(2), '\"\"')::JSON"
    return write_case(f"isfinite({cell})", f"to_json({cell})", quoted) if column.kind else quoted


def _write_workbook(
    con: duckdb.DuckDBPyConnection, columns: list[Column], path: Path, has_highlights: bool
) -> None:
    data_columns = columns[:-1] if has_highlights else columns
    workbooks.check_sheet_size(len(con.table(_TEMP_TABLE)), len(data_columns))
    native_types = ("BOOLEAN", "DATE", "TIMESTAMP")
    cells = [
        f"#{j}"
        if column.kind is ColumnKind.NUMBER or column.type in native_types
        else f"#{j}::VARCHAR"
        for j, column in enumerate(data_columns, 1)
    ]
    select_list = join_commas(cells, f"#{len(columns)}" if has_highlights else "NULL")
    rows = con.execute(f"SELECT {select_list} FROM {_TEMP_TABLE}")

    def fetch_rows() -> Iterator[Any]:
        while batch := rows.fetchmany(2048):
            yield from ((values, highlighted or ()) for *values, highlighted in batch)

    workbooks.write_workbook(path, [column.name for column in data_columns], fetch_rows())
