"""The summary that `duckoutlier detect` prints."""

from collections.abc import Iterator, Sequence

from duckoutlier.core.coverage import COVERAGE_COLUMNS
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier
from duckoutlier.errors import format_count
from duckoutlier.explanations.views import CELLS_VIEW, REPAIR_VIEW
from duckoutlier.frontends.cli.incidents import format_incidents
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.problems import ProblemCatalog, truncate_text
from duckoutlier.methods import VIEWS
from duckoutlier.methods.column_listing import COLUMN_LISTING
from duckoutlier.methods.problem_summary import PROBLEM_SUMMARY
from duckoutlier.methods.regression.coefficients import COEFFICIENTS

MAX_NAME_COUNT = 20
MAX_PROBLEM_COUNT = 8
MAX_DESCRIPTION_LENGTH = 300
MAX_UNSCORED_REASON_COUNT = 3
MAX_TERM_COUNT = 100
MAX_COLUMN_COUNT = 200
_INDENT = " " * len("Flagged:    ")


def format_summary(
    findings: Findings, problems: ProblemCatalog | None, max_row_count: int
) -> Iterator[str]:
    """Yield the lines of the summary.

    Args:
        findings: A completed run.
        problems: Its suspect cells, or None if the function flags no rows.
        max_row_count: The number of flagged rows or reasons to list.
    """
    yield from _format_reading_notes(findings)
    yield f"Method:     {findings.method_name}"
    if models := findings.options.get("models"):
        yield f"Models:     {models}"
    elif findings.function_name != COLUMN_LISTING.name:
        yield from _format_column_usage(findings)
    if findings.function_name in VIEWS:
        count, reasons = findings.fetch_view_reasons(max_row_count)
        noun = "cell" if findings.function_name == CELLS_VIEW.name else "row"
        yield f"Suspect:    {format_count(count, noun)}"
        yield from (_INDENT + reason for reason in reasons)
    if findings.function_name == REPAIR_VIEW.name:
        changed_count, unchanged_count = findings.count_repaired_cells()
        yield f"Changed:    {format_count(changed_count, 'cell')}"
        yield f"Unchanged:  {format_count(unchanged_count, 'suspect cell')}"
    if findings.function_name == PROBLEM_SUMMARY.name:
        rows = findings.result.select(findings.quote_added_column("description")).fetchall()
        yield f"Problems:   {len(rows):,}"
        yield from format_problem_list([description for (description,) in rows], max_row_count)
    if findings.function_name == COLUMN_LISTING.name:
        yield ""
        yield from _format_coverage(findings)
    if findings.function_name == COEFFICIENTS.name:
        yield ""
        yield from _format_coefficients(findings)
    if findings.has_incidents:
        yield from format_incidents(findings, max_row_count)
    if problems:
        yield from _format_flags(findings, problems, max_row_count)


def _format_reading_notes(findings: Findings) -> Iterator[str]:
    for sheet in findings.file_table.sheets if findings.file_table else ():
        if sheet.layout.skipped_row_count:
            skipped_lines = format_count(sheet.layout.skipped_row_count, "line")
            yield f"Skipped:    {skipped_lines} above the header"
        if not sheet.layout.has_header:
            yield "Header:     none, for the first row looks like the others. If not, pass --header"
        if sheet.has_units_row:
            yield "Skipped:    a row of units below the header"
        if sheet.note_count:
            yield f"Skipped:    {format_count(sheet.note_count, 'note')} below the table"
    if findings.total_row_count:
        yield f"Totals:     {format_count(findings.total_row_count, 'row')} of totals, left out"
    yield from (f"Note:       {note}" for note in findings.reading_notes)


def _format_column_usage(findings: Findings) -> Iterator[str]:
    yield f"Used:       {format_names(findings.used_column_names)}"
    if findings.group_column_names:
        yield f"Grouped by: {format_names(findings.group_column_names)}"
    for reason, names in findings.unused_columns.items():
        yield f"Left out:   {format_names(names)} ({reason})"


def format_names(names: Sequence[str]) -> str:
    text = ", ".join(names[:MAX_NAME_COUNT])
    if len(names) > MAX_NAME_COUNT:
        text += f" and {len(names) - MAX_NAME_COUNT:,} more"
    return text


def _format_flags(
    findings: Findings, problems: ProblemCatalog, max_row_count: int
) -> Iterator[str]:
    row_count, flagged_count, unscored_count = findings.counts
    flagged_fraction = flagged_count / max(row_count, 1)
    # A row of `period_outliers` is not a row of the source.
    noun = "row" if findings.metric_index is None else "metric value"
    all_rows = format_count(row_count, noun)
    yield f"Flagged:    {flagged_count:,} of {all_rows} ({flagged_fraction:.2%})"
    descriptions = [problem.description for problem in problems.by_importance]
    yield from format_problem_list(descriptions, MAX_PROBLEM_COUNT)
    if unscored_count:
        yield f"Not scored: {format_count(unscored_count, noun)}"
        for reason, count in findings.fetch_unscored_reasons(MAX_UNSCORED_REASON_COUNT):
            yield f"{_INDENT}{count:,}: {reason}"
    if flagged_count and max_row_count:
        yield ""
        yield from _format_flagged_rows(findings, problems, max_row_count)
        if flagged_count > max_row_count:
            yield f"... and {flagged_count - max_row_count:,} more"


def format_problem_list(descriptions: Sequence[str], limit: int) -> Iterator[str]:
    """Yield an indented line for each of the first `limit` problems, and count the others."""
    for description in descriptions[:limit]:
        yield _INDENT + truncate_text(description, MAX_DESCRIPTION_LENGTH)
    if len(descriptions) > limit > 0:
        yield f"{_INDENT}and {format_count(len(descriptions) - limit, 'more problem')}"


def _format_flagged_rows(findings: Findings, problems: ProblemCatalog, limit: int) -> Iterator[str]:
    table = [
        [
            "row",
            *(findings.columns[i].name for i in findings.label_column_indices),
            "score",
            "reason",
        ]
    ]
    for row in problems.fetch_flagged_rows(limit, findings.label_column_indices):
        labels = (text or "" for text in row.texts)
        table.append([str(row.row_number), *labels, f"{row.score:,.2f}", row.reason])
    return _align_columns(table)


def _format_coefficients(findings: Findings) -> Iterator[str]:
    header = findings.result.columns
    key_count = len(findings.group_column_names)
    select_list = join_commas(
        f"#{position}::VARCHAR" if position <= key_count else f"#{position}"
        for position in range(1, len(header) + 1)
    )
    rows = findings.result.select(select_list).limit(MAX_TERM_COUNT + 1).fetchall()
    table = [header, *(list(map(_format_value, row)) for row in rows[:MAX_TERM_COUNT])]
    # An empty last column makes `_align_columns` right-align all the real ones.
    yield from (line.rstrip() for line in _align_columns([[*row, ""] for row in table]))
    if len(rows) > MAX_TERM_COUNT:
        yield "... -o writes the others too"


def _format_coverage(findings: Findings) -> Iterator[str]:
    """Yield a table of each column's role, and its checks or why it has none."""
    key_names = findings.result.columns[: -len(COVERAGE_COLUMNS)]
    keys = (f"#{position}::VARCHAR" for position in range(1, len(key_names) + 1))
    others = map(quote_identifier, findings.result.columns[len(key_names) :])
    rows = findings.result.select(join_commas(keys, others)).limit(MAX_COLUMN_COUNT + 1).fetchall()
    table = [[*key_names, "column", "role", "checks"]]
    for *labels, is_checked, checks, note in rows[:MAX_COLUMN_COUNT]:
        description = ", ".join(checks) if is_checked else f"none ({note})"
        table.append([*map(_format_value, labels), description])
    yield from _align_columns(table)
    if len(rows) > MAX_COLUMN_COUNT:
        yield "... -o writes the others too"


def _format_value(value: object) -> str:
    if value is None:
        return ""
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _align_columns(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """Yield the rows of `table` as lines, with all columns except the last right-aligned."""
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for *cells, last_cell in table:
        yield "  ".join([*map(str.rjust, cells, widths), last_cell])
