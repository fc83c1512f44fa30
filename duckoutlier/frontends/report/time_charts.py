"""Line charts of the series that have incidents or unusual points, with their dates as labels."""

from collections.abc import Sequence

import numpy as np

from duckoutlier.core.columns import ColumnKind
from duckoutlier.frontends.coverage import split_metric_name
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.incidents import ListedIncident
from duckoutlier.frontends.problems import truncate_text
from duckoutlier.frontends.report.chart_layout import (
    FRACTION_UNIT,
    LINE_HEIGHT_PIXELS,
    PLOT_TOP,
    Chart,
    ChartAxis,
    PointChart,
)
from duckoutlier.frontends.report.time_curves import SeriesKey, fetch_curve
from duckoutlier.frontends.report.timeline import Timeline, UnusualPoint
from duckoutlier.numerics import Array

MAX_CHART_COUNT = 12
MAX_MARKER_COUNT = 300
MAX_SPAN_COUNT = 100
# The labels of incidents that start close together are stacked in this many lines.
LABEL_LINE_COUNT = 3
MIN_SPAN_PIXELS = 2


def build_time_charts(points: Findings, timeline: Timeline) -> tuple[list[Chart], int]:
    """Return the charts of the most affected series, and the number of affected series."""
    incidents_by_key: dict[SeriesKey, list[ListedIncident]] = {}
    for item in timeline.incidents:
        key = SeriesKey(item.group_key, item.metric, item.segment_column, item.segment_value)
        incidents_by_key.setdefault(key, []).append(item)
    points_by_key: dict[SeriesKey, list[UnusualPoint]] = {}
    for point in timeline.points:
        points_by_key.setdefault(SeriesKey(point.group_key, point.metric), []).append(point)

    keys = list(incidents_by_key | points_by_key)
    charts: list[Chart] = []
    for key in keys[:MAX_CHART_COUNT]:
        curve = fetch_curve(points, key, timeline.period_unit)
        if len(curve):
            chart = _draw_curve(points, timeline, key, curve)
            _add_incidents(chart, incidents_by_key.get(key, []))
            _add_points(chart, points_by_key.get(key, []), incidents_by_key.get(key, []))
            charts.append(chart)
    return charts, len(keys)


def _draw_curve(points: Findings, timeline: Timeline, key: SeriesKey, curve: Array) -> PointChart:
    conditions = list(zip(points.group_column_names, key.group_key, strict=True))
    if key.segment_column is not None:
        conditions.append((key.segment_column, key.segment_value))
    labels = [f"{name} {'(missing)' if text is None else text}" for name, text in conditions]
    subject = ", ".join(map(truncate_text, [key.metric, *labels]))
    caption = "against time" + (f" ({timeline.time_zone})" if timeline.time_zone else "")
    is_fraction = timeline.period_unit and split_metric_name(key.metric)[0].endswith("share")

    seconds, values = curve.T
    x_axis = ChartAxis.from_values(seconds, seconds, False, ColumnKind.TIME)
    # The whole range is shown, since the extremes of a series are what its incidents are about.
    value_range = np.array([values.min(), values.max()])
    y_axis = ChartAxis.from_values(
        value_range, values, True, FRACTION_UNIT if is_fraction else None
    )
    chart = PointChart(subject, caption, x_axis, y_axis)

    # The points that share a pixel column are reduced to their extremes.
    x, y = x_axis.to_pixels(seconds), y_axis.to_pixels(values)
    _, starts = np.unique(np.round(x), return_index=True)
    vertices = np.c_[x[starts], np.minimum.reduceat(y, starts), np.maximum.reduceat(y, starts)]
    chart.line_path = "M" + "L".join(
        f"{x} {top}" + (f"V{bottom}" if bottom > top else "")
        for x, top, bottom in vertices.tolist()
    )
    return chart


def _add_incidents(chart: PointChart, incidents: Sequence[ListedIncident]) -> None:
    axis = chart.x_axis
    baselines = [PLOT_TOP - 6 + line * LINE_HEIGHT_PIXELS for line in range(LABEL_LINE_COUNT)]
    for incident in incidents[:MAX_SPAN_COUNT]:
        end_seconds = axis.high if incident.end_seconds is None else incident.end_seconds
        left, right = axis.to_pixels(np.array([incident.start_seconds, end_seconds])).tolist()
        chart.spans.append((left, round(max(right - left, MIN_SPAN_PIXELS), 1)))
        start_text = axis.format_value(incident.start_seconds)
        chart.add_label(f"since {start_text}" if incident.is_open else start_text, left, baselines)
    if len(chart.labels) < len(incidents):
        chart.notes.append(f"It labels {len(chart.labels):,} of {len(incidents):,} incidents.")


def _add_points(
    chart: PointChart, points: Sequence[UnusualPoint], incidents: Sequence[ListedIncident]
) -> None:
    shown_points = points[:MAX_MARKER_COUNT]
    coordinates = [(point.seconds, point.value, point.expected) for point in shown_points]
    chart.add_markers(np.array(coordinates, float).reshape(-1, 3))
    for point, marker in zip(shown_points, chart.markers, strict=True):
        if not any(map(point.is_during, incidents)):
            chart.add_label(chart.x_axis.format_value(point.seconds), marker.x, [marker.y - 5])
    if len(shown_points) < len(points):
        chart.notes.append(f"It marks {len(shown_points):,} of {len(points):,} unusual points.")
