"""Writing of the result file for `detect --output`."""

from collections.abc import Iterator
from pathlib import Path

import click

from duckoutlier.engines.duckdb.score import CELLS_COLUMN
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier, quote_string
from duckoutlier.errors import format_count
from duckoutlier.explanations.views import CELLS_VIEW, REPAIR_VIEW
from duckoutlier.frontends.findings import Findings
from duckoutlier.io import workbooks, writing
from duckoutlier.io.fields import Field
from duckoutlier.io.files import FileTable
from duckoutlier.io.paths import get_extension

_ROW_NUMBER = '"duckoutlier row number"'
_SORT_KEY = '"duckoutlier sort key"'


def write_result(findings: Findings, path: Path, verbatim: bool) -> None:
    """Write the result to `path`, in the format that its extension names.

    A workbook highlights the suspect cells. A CSV file keeps the text and the delimiter of a CSV
    source. Unless `verbatim` is set, CSV cells that look like formulas are escaped.
    """
    query = f"FROM {findings.result_sql}"
    delimiter = ","
    file_table = findings.file_table
    highlights_sql = _write_suspect_indices(findings) if workbooks.is_workbook(path) else None
    if highlights_sql:
        select_list = join_commas(map(quote_identifier, findings.result.columns), highlights_sql)
        query = f"SELECT {select_list} FROM {findings.result_table}"
    elif (
        file_table
        and file_table.sheets
        and get_extension(path) in writing.CSV_EXTENSIONS
        and findings.added_columns
    ):
        query = _write_original_text_query(findings, file_table)
        delimiter = file_table.sheets[0].delimiter or ","
    con = findings.con
    with writing.write_atomically(path) as temp_path:
        escaped_count = writing.write_rows(
            con, con.sql(query), temp_path, verbatim, delimiter, bool(highlights_sql)
        )
    report_escaped_formulas(escaped_count)


def report_escaped_formulas(escaped_count: int) -> None:
    """Print to stderr how many cells were escaped as formulas, if any were."""
    if escaped_count:
        click.echo(
            f"Guarded:    {format_count(escaped_count, 'cell')} that a spreadsheet would run as a "
            "formula, with a leading '. --verbatim turns that off",
            err=True,
        )


def _write_suspect_indices(findings: Findings) -> str | None:
    """Return SQL for the column indices of a row's suspect cells, if the result has them."""
    if findings.has_cell_lists:
        return f"list_transform({CELLS_COLUMN}, lambda cell: cell.position)"
    if findings.function_name != CELLS_VIEW.name:
        return None
    column_names = join_commas(quote_string(column.name) for column in findings.columns)
    # The second added column of `outlier_cells` holds the name of the suspect cell's column.
    return (
        f"[list_position([{column_names}], {quote_identifier(findings.added_columns[1].name)}) - 1]"
    )


def _write_original_text_query(findings: Findings, file_table: FileTable) -> str:
    """Return a query for the result in which the source's cells keep their original text.

    Parsing and printing them again would turn 1.50 into 1.5, drop NA, and reorder date fields.
    """
    text_scan = findings.write_file_scan(as_written=True)
    source_marks = set(map(_get_decimal_mark, file_table.fields)) - {""}
    decimal_mark = file_table.options.decimal_mark or ("," if source_marks == {","} else ".")
    if findings.function_name == REPAIR_VIEW.name:
        return (
            f"SELECT {join_commas(_write_repaired_columns(findings, file_table, decimal_mark))} "
            f"FROM {findings.write_file_scan(as_written=False)} AS old "
            f"POSITIONAL JOIN {findings.result_table} AS new "
            f"POSITIONAL JOIN {text_scan} AS original_text"
        )

    added_items = []
    for column in findings.added_columns:
        name = quote_identifier(column.name)
        value = _write_decimal_text(name, decimal_mark) if column.type == "DOUBLE" else name
        added_items.append(f"{value} AS {name}")
    if findings.function_name == CELLS_VIEW.name:
        # This result has one row for each suspect cell. Its first added column is the row number.
        return f"""
            SELECT * EXCLUDE ({_ROW_NUMBER}, {_SORT_KEY})
            FROM (SELECT *, row_number() OVER () AS {_ROW_NUMBER} FROM {text_scan})
            JOIN (SELECT {join_commas(added_items)}, rowid AS {_SORT_KEY}
                FROM {findings.result_table})
                ON {_ROW_NUMBER} = {quote_identifier(findings.added_columns[0].name)}
            ORDER BY {_SORT_KEY}
        """
    added_columns = f"SELECT {join_commas(added_items)} FROM {findings.result_table}"
    return f"FROM {text_scan} POSITIONAL JOIN ({added_columns})"


def _write_repaired_columns(
    findings: Findings, file_table: FileTable, default_decimal_mark: str
) -> Iterator[str]:
    """Yield SELECT items with each cell's repaired value or original text, and then the reason."""
    for column, field in zip(findings.columns, file_table.fields, strict=True):
        name = quote_identifier(column.name)
        decimal_mark = "."
        if column.is_fractional:
            decimal_mark = _get_decimal_mark(field) or default_decimal_mark
        repaired = _write_decimal_text(f"new.{name}", decimal_mark)
        is_repaired = f"new.{name} IS DISTINCT FROM old.{name}"
        yield f"if({is_repaired}, {repaired}, original_text.{name}) AS {name}"
    yield f"new.{quote_identifier(findings.added_columns[0].name)}"


def _get_decimal_mark(field: Field) -> str:
    """Return the decimal mark that a column's text uses, or "" if the text does not show one."""
    text_format = field.inference.text_format
    return text_format.decimal_mark if text_format and field.inference.has_separators else ""


def _write_decimal_text(value_sql: str, decimal_mark: str) -> str:
    return f"replace({value_sql}::VARCHAR, '.', {quote_string(decimal_mark)})"
