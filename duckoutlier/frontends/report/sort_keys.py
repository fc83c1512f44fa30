"""The numbers by which the page sorts a column, whether or not a method has measured it."""

from collections.abc import Sequence
from dataclasses import replace

from duckoutlier import arrow
from duckoutlier.core.columns import Column, ColumnKind
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.frontends.api.text_values import count_texts, write_numeric_value
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.problems import FlaggedRow, ProblemCatalog
from duckoutlier.parsing.inference import FormatHints, infer_format, may_have_format


def fetch_sort_keys(
    findings: Findings,
    catalog: ProblemCatalog,
    rows: Sequence[FlaggedRow],
    column_indices: Sequence[int],
) -> dict[int, dict[int, float | None]]:
    """Return each cell's number or time in seconds, by column index and then by row number.

    A column that holds neither is left out. `rows` have the texts of `column_indices`.
    """
    key_sqls = {}
    for slot, index in enumerate(column_indices):
        column = _infer_format(findings, index, [row.texts[slot] for row in rows])
        if column.kind not in (None, ColumnKind.CATEGORY):
            key_sqls[index] = write_numeric_value(f"c{index}", column)
    key_rows = findings.fetch_rows(
        f"SELECT {join_commas('row_num', key_sqls.values())} FROM {catalog.flagged_table} "
        f"WHERE row_num IN (SELECT unnest({[row.row_number for row in rows]}::BIGINT[]))"
    )
    return {
        index: {row[0]: row[slot] for row in key_rows} for slot, index in enumerate(key_sqls, 1)
    }


def _infer_format(findings: Findings, index: int, shown_texts: Sequence[str | None]) -> Column:
    """Return the column at `index`, with the format of its text if that holds numbers or times."""
    column = findings.columns[index]
    if column.type != "VARCHAR" or column.is_parsed:
        return column
    text_format = None
    if findings.file_table and findings.added_columns:
        text_format = findings.file_table.fields[index].inference.text_format
    if text_format is None and may_have_format(arrow.from_strings(shown_texts)):
        # All rows are read, since one of them may settle the order of day and month.
        texts = findings.con.sql(f"SELECT c{index} AS text FROM {findings.numbered_rows_sql}")
        text_format = infer_format(count_texts(texts), FormatHints()).text_format
    return replace(column, text_format=text_format and text_format.resolve_with_defaults())
