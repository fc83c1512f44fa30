"""The report's table of flagged rows."""

import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from duckoutlier.frontends.accepted_rows import AcceptedRows
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.problems import FlaggedRow, ProblemCatalog
from duckoutlier.frontends.report.row_keys import choose_key_columns
from duckoutlier.frontends.report.sort_keys import fetch_sort_keys
from duckoutlier.frontends.report.templates import render_template
from duckoutlier.methods.outliers import OUTLIERS

# Together, these limits keep the page under 2 MB.
MAX_ROW_COUNT = 2000
MAX_TABLE_BYTES = 1_200_000
MAX_SHOWN_COLUMN_COUNT = 200
# The size of a short cell with its tags. It limits the number of rows that are worth fetching.
MIN_CELL_BYTES = 12
# A longer text is clipped on the screen until it is clicked.
MAX_UNCLIPPED_LENGTH = 40
# JavaScript reads such a text as the same number as Python does.
_PLAIN_NUMBER_PATTERN = re.compile(r"-?[0-9]+(\.[0-9]+)?")


class TableColumn(NamedTuple):
    name: str
    sorts_by_value: bool
    is_key: bool


class TableCell(NamedTuple):
    text: str
    sort_key: str | None
    """None if the text itself is the key."""
    is_suspect: bool

    @property
    def is_long(self) -> bool:
        return len(self.text) > MAX_UNCLIPPED_LENGTH or "\n" in self.text


class RenderedRow(NamedTuple):
    html: str
    byte_count: int
    score: float
    problem_indices: Sequence[int]


@dataclass(frozen=True)
class RowTable:
    columns: Sequence[TableColumn]
    total_column_count: int
    rows: Sequence[RenderedRow]
    """Taken from the problems in round-robin order."""
    numbering: str | None
    """"spreadsheet" or "position", or None if the rows are not those of the source."""

    @property
    def key_names(self) -> list[str]:
        """The columns that are saved with an accepted cell. Empty if no cell can be accepted."""
        return [column.name for column in self.columns if column.is_key]

    @property
    def byte_count(self) -> int:
        return sum(row.byte_count for row in self.rows)

    def count_rows_by_problem(self) -> Counter[int]:
        return Counter(index for row in self.rows for index in row.problem_indices)

    def limit_size(self, max_byte_count: int) -> "RowTable":
        """Return the table with the first rows that fit. A row is never shortened."""
        kept_rows = []
        for row in self.rows:
            if row.byte_count <= max_byte_count:
                max_byte_count -= row.byte_count
                kept_rows.append(row)
        return replace(self, rows=kept_rows)


def build_row_table(
    findings: Findings, catalog: ProblemCatalog, earlier_cells: AcceptedRows | None
) -> RowTable:
    """Render as many flagged rows as fit in `MAX_TABLE_BYTES`."""
    can_accept = findings.function_name == OUTLIERS.name and findings.counts.flagged_count
    key_indices = choose_key_columns(findings, earlier_cells) if can_accept else []
    column_indices = _select_shown_columns(findings, catalog, key_indices)
    limit = min(MAX_ROW_COUNT, MAX_TABLE_BYTES // (MIN_CELL_BYTES * len(column_indices)))
    rows = catalog.fetch_flagged_rows(
        limit, column_indices, interleave_problems=True, as_written=True
    )
    rows = catalog.attach_suspects(rows)
    sort_keys = fetch_sort_keys(findings, catalog, rows, column_indices) if rows else {}

    numbering, row_numbers = None, {}
    if findings.added_columns:
        numbering, row_numbers = "position", {row.row_number: row.row_number for row in rows}
        if findings.file_table and findings.file_table.sheets:
            numbering = "spreadsheet"
            row_numbers = findings.file_table.sheets[0].get_row_numbers(row_numbers)

    rendered_rows = []
    remaining_bytes = MAX_TABLE_BYTES
    for row in rows:
        if findings.metric_index is not None:
            row = _restate_metric_value(row, column_indices)
        if sum(len(text or "") for text in row.texts) > remaining_bytes:
            continue
        html = render_template(
            "row.html",
            row=row,
            row_number=row_numbers.get(row.row_number),
            cells=_build_cells(row, column_indices, sort_keys),
            annotation=_extract_annotation(row),
            can_accept=bool(key_indices),
        )
        problem_indices = [cell.problem_index for cell in row.cells]
        rendered_rows.append(RenderedRow(html, len(html.encode()), row.score, problem_indices))
        remaining_bytes -= rendered_rows[-1].byte_count

    columns = [
        TableColumn(findings.columns[i].name, i in sort_keys, i in key_indices)
        for i in column_indices
    ]
    table = RowTable(columns, len(findings.columns), rendered_rows, numbering)
    return table.limit_size(MAX_TABLE_BYTES)


def _select_shown_columns(
    findings: Findings, catalog: ProblemCatalog, key_indices: Sequence[int]
) -> list[int]:
    """Return the indices of the columns to show, preferring keys, labels and suspect columns."""
    suspect_indices = [problem.column_index for problem in catalog.by_importance]
    all_indices = range(len(findings.columns))
    by_priority = dict.fromkeys(
        [*key_indices, *findings.label_column_indices, *suspect_indices, *all_indices]
    )
    return sorted(list(by_priority)[:MAX_SHOWN_COLUMN_COUNT])


def _restate_metric_value(row: FlaggedRow, column_indices: Sequence[int]) -> FlaggedRow:
    """Give a metric's value the unit of its reason, so that a fraction is a percentage in both."""
    cells = [cell._replace(value_text=cell.stated_value) for cell in row.cells]
    stated_values = {cell.column_index: cell.value_text for cell in cells}
    texts = [stated_values.get(i, text) for i, text in zip(column_indices, row.texts, strict=True)]
    return row._replace(texts=texts, cells=cells)


def _extract_annotation(row: FlaggedRow) -> str:
    """Return the part of a row's reason that none of its cells' sentences has."""
    annotation = f"{row.reason}; "
    for cell in row.cells:
        # The reason of a series with one column does not name that column.
        unnamed_sentence = cell.reason.removeprefix(f"{cell.subject} ")
        sentence = cell.reason if cell.reason in annotation else unnamed_sentence
        annotation = annotation.replace(f"{sentence}; ", "", 1)
    return annotation.removesuffix("; ")


def _build_cells(
    row: FlaggedRow,
    column_indices: Sequence[int],
    sort_keys: Mapping[int, Mapping[int, float | None]],
) -> list[TableCell]:
    suspect_indices = {cell.column_index for cell in row.cells}
    cells = []
    for index, text in zip(column_indices, row.texts, strict=True):
        sort_key = None
        if text and index in sort_keys:
            sort_key = _format_sort_key(sort_keys[index][row.row_number], text)
        cells.append(TableCell(text or "", sort_key, index in suspect_indices))
    return cells


def _format_sort_key(value: float | None, text: str) -> str | None:
    """Return `value` as JavaScript reads it, or None if it reads `text` as the same number."""
    if value is None or math.isnan(value):
        return "NaN"
    if _PLAIN_NUMBER_PATTERN.fullmatch(text) and float(text) == value:
        return None
    return repr(value).replace("inf", "Infinity").removesuffix(".0")
