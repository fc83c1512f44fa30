"""Everything that the report says about one table. It is read once, and holds no connection."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from duckoutlier.frontends.accepted_rows import AcceptedRows
from duckoutlier.frontends.coverage import ColumnStatus, fetch_coverage
from duckoutlier.frontends.findings import Findings, RowCounts
from duckoutlier.frontends.problems import Problem, ProblemCatalog
from duckoutlier.frontends.report.agreement import MethodComparison, compare_methods
from duckoutlier.frontends.report.chart_layout import Chart
from duckoutlier.frontends.report.column_charts import build_column_charts
from duckoutlier.frontends.report.earlier_cells import read_earlier_cells
from duckoutlier.frontends.report.row_table import RowTable, build_row_table
from duckoutlier.frontends.report.time_charts import build_time_charts
from duckoutlier.frontends.report.timeline import Timeline, build_timeline
from duckoutlier.methods.series import PERIOD_INCIDENTS, PERIODS, SERIES

MAX_GROUP_COUNT = 200
MAX_UNSCORED_REASON_COUNT = 3
_PHRASE_BY_ROLE = {
    None: "",
    "number": " as numbers",
    "time": " as dates or times",
    "time_of_day": " as times of day",
    "category": " as categories",
    "identifier": " as codes",
    "free_text": " as text",
    "row_count": "",
    "null_share": " for missing values",
    "median": " by their median",
    "distinct": " by their number of values",
}
_UNREAD_DATE_NOTE = "could not be read as dates, so at most the spelling was examined"


@dataclass
class TableReport:
    name: str
    counts: RowCounts
    checked_names: Mapping[str, Sequence[str]]
    """By the phrase that says how they were checked."""
    unchecked_names: Mapping[str, Sequence[str]]
    """By the cause."""
    unscored_reasons: Sequence[tuple[str, int]]
    reading_notes: Sequence[str]
    total_row_count: int
    earlier_cells: AcceptedRows | None
    problems: Sequence[Problem]
    row_table: RowTable
    charts: Sequence[Chart]
    affected_series_count: int
    timeline: Timeline | None
    group_names: Sequence[str]
    group_count: int
    groups: Sequence[tuple[Sequence[str | None], RowCounts]]
    function_name: str
    method_name: str
    method_description: str
    method_options: Mapping[str, Any]
    response_name: str | None
    used_column_count: int
    comparisons: Sequence[MethodComparison]

    @property
    def scored_count(self) -> int:
        """The number of rows that were checked. Without a checked column, a score means nothing."""
        return self.counts.row_count - self.counts.unscored_count if self.checked_names else 0

    @property
    def undrawn_problem_count(self) -> int:
        drawn_indices = {index for chart in self.charts for index in chart.problem_indices}
        return len(self.problems) - len(drawn_indices)


def build_table_report(
    name: str, requested: Findings, catalog: ProblemCatalog | None, compare: bool = False
) -> TableReport:
    """Read the report's content from a completed run.

    Args:
        name: The name of the source.
        requested: A run of a function that flags rows or lists incidents.
        catalog: Its suspect cells, or None if it lists incidents.
        compare: Also run the other applicable methods, and list their counts.
    """
    findings = requested
    if catalog is None:
        is_periodic = requested.declaration is PERIOD_INCIDENTS
        findings = requested.run_related(PERIODS if is_periodic else SERIES)
        catalog = ProblemCatalog(findings)
    timeline, series_count = None, 0
    if findings.time_column is None:
        charts = build_column_charts(findings, catalog)
    else:
        timeline = build_timeline(findings, catalog, requested)
        charts, series_count = build_time_charts(findings, timeline)
    group_count = 0
    groups: list[tuple[list[str | None], RowCounts]] = []
    if findings.group_column_names:
        group_count, groups = findings.fetch_top_groups(MAX_GROUP_COUNT)
    checked_names, unchecked_names = _group_names(findings, fetch_coverage(findings))
    earlier_cells = read_earlier_cells(findings)

    declaration = requested.declaration
    return TableReport(
        name=name,
        counts=findings.counts,
        checked_names=checked_names,
        unchecked_names=unchecked_names,
        unscored_reasons=findings.fetch_unscored_reasons(MAX_UNSCORED_REASON_COUNT),
        reading_notes=findings.reading_notes,
        total_row_count=findings.total_row_count,
        earlier_cells=earlier_cells,
        problems=catalog.by_importance,
        row_table=build_row_table(findings, catalog, earlier_cells),
        charts=charts,
        affected_series_count=series_count,
        timeline=timeline,
        group_names=findings.group_column_names,
        group_count=group_count,
        groups=groups,
        function_name=declaration.name,
        method_name=findings.declaration.public_name,
        method_description=declaration.description,
        method_options={
            option.name: option.parse_value(requested.options.get(option.name))
            for option in declaration.options
        },
        response_name=findings.options.get("response"),
        used_column_count=len(findings.used_column_names),
        comparisons=list(compare_methods(findings)) if compare else [],
    )


def _group_names(
    findings: Findings, coverage: Sequence[ColumnStatus]
) -> tuple[dict[str, list[str]], dict[str, list[str]]]:
    """Return `TableReport.checked_names` and `TableReport.unchecked_names`."""
    fields = findings.file_table.fields if findings.file_table else ()
    unread_names = {
        field.name
        for field in fields
        if field.inference.ambiguous_cell is not None and field.name in findings.used_column_names
    }
    checked_names: dict[str, list[str]] = {}
    unchecked_names: dict[str, list[str]] = {}
    for status in coverage:
        if status.name in unread_names and status.role not in ("number", "time"):
            unchecked_names.setdefault(_UNREAD_DATE_NOTE, []).append(status.name)
        elif status.is_checked:
            phrase = _PHRASE_BY_ROLE[status.role] + (f" {status.note}" if status.note else "")
            checked_names.setdefault(phrase, []).append(status.name)
        else:
            unchecked_names.setdefault(status.note or "no check applies", []).append(status.name)
    return checked_names, unchecked_names
