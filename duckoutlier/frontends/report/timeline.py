"""What the report says about values over time: the incidents, and the unusual points."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import duckdb

from duckoutlier.core.text_format import ZONED_TIMESTAMP
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.errors import strip_error_prefix
from duckoutlier.frontends.api.text_values import write_wall_seconds
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.incidents import ListedIncident, fetch_incidents
from duckoutlier.frontends.problems import ProblemCatalog
from duckoutlier.methods.series import EVERY, PERIOD_INCIDENTS, SERIES_INCIDENTS
from duckoutlier.methods.series.incidents.sentences import format_time

# An incident of the whole table affects more rows than that of a segment with the same score.
WHOLE_TABLE_WEIGHT = 3


class UnusualPoint(NamedTuple):
    """A suspect cell of a time series."""

    group_key: tuple[str | None, ...]
    metric: str
    seconds: float
    value: float
    expected: float | None
    problem_index: int

    def is_during(self, incident: ListedIncident) -> bool:
        end_seconds = math.inf if incident.end_seconds is None else incident.end_seconds
        return incident.start_seconds <= self.seconds < end_seconds


class Timeline(NamedTuple):
    incidents: Sequence[ListedIncident]
    """The open ones first, and then the largest."""
    incident_error: str | None
    """Why incidents could not be computed, if they could not."""
    points: Sequence[UnusualPoint]
    """The most severe first."""
    unusual_times: Sequence[str]
    """The distinct times of `points` in words."""
    source_row_count: int
    untimed_row_count: int
    time_range: str
    """The first and the last time in words. It is empty if no row has a time."""
    time_name: str
    time_zone: str | None
    """The zone in which times are shown, or None if the source's times have no zone."""
    period_unit: str | None
    """The option `every`, or None if each row is a point."""


def build_timeline(points: Findings, catalog: ProblemCatalog, requested: Findings) -> Timeline:
    """Describe a run of `series_outliers` or `period_outliers`, and compute its incidents.

    Args:
        points: That run.
        catalog: Its suspect cells.
        requested: The run that the user asked for, which is either `points` or has the incidents.
    """
    is_periodic = points.metric_index is not None
    incidents, incident_error = [], None
    try:
        if not requested.has_incidents:
            requested = points.run_related(PERIOD_INCIDENTS if is_periodic else SERIES_INCIDENTS)
        incidents = fetch_incidents(requested)
    except duckdb.InvalidInputException as error:
        incident_error = strip_error_prefix(error).splitlines()[0]
    incidents.sort(key=_get_incident_rank)

    time = points.source_time
    assert time is not None
    seconds = write_wall_seconds(f"c{time.column_index}", time)
    ((row_count, timed_count, *time_range),) = points.fetch_rows(
        f"SELECT count(*), count(seconds), min(seconds), max(seconds) "
        f"FROM (SELECT {seconds} AS seconds FROM {points.write_renamed_source()})"
    )
    ((time_zone,),) = points.fetch_rows("SELECT current_setting('TimeZone')")
    unusual_points = _fetch_unusual_points(points, catalog)
    return Timeline(
        incidents,
        incident_error,
        unusual_points,
        list(map(format_time, dict.fromkeys(point.seconds for point in unusual_points))),
        row_count,
        row_count - timed_count,
        " to ".join(map(format_time, time_range)) if timed_count else "",
        time.column.name,
        time_zone if time.time_type == ZONED_TIMESTAMP else None,
        EVERY.parse_value(points.options.get(EVERY.name)) if is_periodic else None,
    )


def _get_incident_rank(incident: ListedIncident) -> tuple[bool, float]:
    weight = WHOLE_TABLE_WEIGHT if incident.segment_column is None else 1
    return not incident.is_open, -weight * incident.score


def write_point_seconds(points: Findings) -> str:
    """Return SQL over `numbered_rows_sql` for a point's time, in seconds on the local clock."""
    assert points.time_column is not None
    return write_wall_seconds(f"c{points.time_index}", points.time_column)


def _fetch_unusual_points(points: Findings, catalog: ProblemCatalog) -> list[UnusualPoint]:
    keys = join_commas(f"c{i}::VARCHAR" for i in points.group_column_indices)
    value_branches = " ".join(
        f"WHEN {i} THEN {points.write_numeric_cell(i)}" for i in points.numeric_column_indices
    )
    rows = points.fetch_rows(f"""
        SELECT [{keys}], subject, {write_point_seconds(points)},
            CASE column_index {value_branches} END, expected, problem_index
        FROM {catalog.flagged_table} JOIN {catalog.cells_table} USING (row_num)
        ORDER BY severity DESC, row_num, column_index
    """)
    return [UnusualPoint(tuple(key), *fields) for key, *fields in rows]
