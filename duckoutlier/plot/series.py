"""The plot of time series, with their expected values, bands and incidents."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import duckdb
import numpy as np
from matplotlib.axes import Axes
from matplotlib.dates import AutoDateLocator, ConciseDateFormatter
from matplotlib.figure import Figure

from duckoutlier.core.column_selection import select_columns
from duckoutlier.core.columns import Column, ColumnKind, find_column_indices, normalize_name
from duckoutlier.core.options import normalize_options
from duckoutlier.engines.duckdb.timeseries.time_column import TimeColumn, find_time_column
from duckoutlier.engines.sql.quoting import (
    join_commas,
    quote_identifier,
    quote_string,
    write_ascending,
)
from duckoutlier.errors import InputError
from duckoutlier.frontends.api import calls
from duckoutlier.frontends.api.detection import detect
from duckoutlier.frontends.api.text_values import (
    resolve_deferred_columns,
    write_numeric_value,
    write_wall_seconds,
)
from duckoutlier.io.relation import get_relation_columns
from duckoutlier.methods import get_method
from duckoutlier.methods.series import PERIOD_INCIDENTS, PERIODS, SERIES, SERIES_INCIDENTS
from duckoutlier.methods.series.calendar import DAY_SECONDS
from duckoutlier.plot import canvas, incidents
from duckoutlier.plot.canvas import (
    INLIER_COLOR,
    LINE_COLOR,
    OUTLIER_COLOR,
    NotebookFigure,
    make_legend_handle,
)
from duckoutlier.plot.points import SAMPLE_ROWS, PlotPoints

MAX_PANEL_COUNT = 6
BAND_COLOR = "#d5e0ec"
# Distinguishes the result columns from those of the source.
_OUTPUT_PREFIX = "series "
_OUTPUT_COLUMNS_BY_ALIAS = {
    "flag": "is_outlier",
    "expected": "outlier_expected",
    "low": "outlier_low",
    "high": "outlier_high",
}


def series(data: Any, time: str | None = None, method: str | None = None, **options: Any) -> Figure:
    """Plot the values, band, flags and incidents of the six series with the highest scores.

    Args:
        data: As in `detect`.
        time: The name of the time column. By default, the only such column.
        method: "series", for one column of values, or "periods". The default is "periods" if the
            option `every` or `through` is given, and otherwise "series".
        **options: As in `detect`. `segments` and `accepted_at` apply to the incidents.
    """
    default_method = "periods" if "every" in options or "through" in options else "series"
    declaration = get_method(method or default_method, include_all_functions=True)
    if declaration not in (SERIES, PERIODS):
        raise InputError(f"method must be 'series' or 'periods', not {method!r}")
    incident_options = options | {"time": time, "prefix": _OUTPUT_PREFIX, "band": None}
    options = incident_options | {"band": True, "segments": None, "accepted_at": None}
    result = detect(data, declaration.name, **options)
    columns = [
        column
        for column in get_relation_columns(result)
        if not column.name.startswith(_OUTPUT_PREFIX)
    ]
    if declaration is PERIODS:
        group_names = [column.name for column in columns]
        key_names = [*group_names, f"{_OUTPUT_PREFIX}metric"]
        time_column = TimeColumn(len(columns), (), Column(f"{_OUTPUT_PREFIX}period", "TIMESTAMP"))
        value_column = Column(f"{_OUTPUT_PREFIX}value", "DOUBLE")
        title = "Metrics for each period"
    else:
        columns = _add_text_formats(result, columns, normalize_options(options))
        time_column = find_time_column(SERIES.name, columns, normalize_options(options))
        selection = select_columns(
            columns, time_column.exclude_from_arguments(columns, normalize_options(options))
        )
        if len(selection.used_indices) > 1:
            names = join_commas(quote_string(columns[i].name) for i in selection.used_indices)
            raise InputError(f"a picture shows one column. Give columns one of {names}")
        group_names = key_names = [columns[i].name for i in selection.key_indices]
        value_column = columns[selection.used_indices[0]]
        title = f"{canvas.format_label(value_column.name, 50)} over time"

    sql = _write_panels_sql(key_names, time_column, value_column)
    points = PlotPoints.from_relation(calls.query_relation(result, sql))
    incident_function = PERIOD_INCIDENTS if declaration is PERIODS else SERIES_INCIDENTS
    found = detect(data, incident_function.name, **incident_options)
    spans = incidents.fetch_spans(found, group_names, _OUTPUT_PREFIX)
    panel_count = int(points["panel"].max())
    figure = NotebookFigure(9.5, 1.6 + 1.7 * panel_count, title, points)
    panel_axes = figure.subplots(panel_count, sharex=True, squeeze=False)[:, 0]
    for panel_number, axes in enumerate(panel_axes, 1):
        mask = points["panel"] == panel_number
        _draw_panel(
            axes, PlotPoints({name: column[mask] for name, column in points.columns.items()})
        )
    _draw_incidents(list(panel_axes), points, spans, has_metrics=declaration is PERIODS)
    canvas.add_legend(
        figure,
        ("value", make_legend_handle(INLIER_COLOR)),
        ("expected", make_legend_handle(LINE_COLOR, "", "--")),
        ("band", make_legend_handle(BAND_COLOR, "s")),
        ("outlier", make_legend_handle(OUTLIER_COLOR, "D")),
        ("incident", make_legend_handle(incidents.INCIDENT_COLOR, "s")),
    )
    return figure


def _add_text_formats(
    result: duckdb.DuckDBPyRelation, columns: list[Column], options: Mapping[str, Any]
) -> list[Column]:
    """Return `columns` with formats for the time and the value, if `result` holds them as text."""
    named = find_column_indices(columns, "columns", options.get("columns"))
    time_name = normalize_name(options.get("time") or "")
    named += [i for i, column in enumerate(columns) if normalize_name(column.name) == time_name]
    lacks_time = not any(column.kind is ColumnKind.TIME for column in columns)
    lacks_value = not select_columns(columns, options).used_indices
    deferred = [
        replace(column, deferred_kind=ColumnKind.CATEGORY)
        if column.type == "VARCHAR" and (i in named or lacks_time or lacks_value)
        else column
        for i, column in enumerate(columns)
    ]
    return resolve_deferred_columns(result, deferred)


def _write_panels_sql(key_names: list[str], time_column: TimeColumn, value_column: Column) -> str:
    """Return a query for the points of the series with the highest ratios of score to cutoff.

    A series of more than `SAMPLE_ROWS` points is downsampled, but keeps its flagged points.
    """
    outputs = join_commas(
        f"{quote_identifier(_OUTPUT_PREFIX + name)} AS {alias}"
        for alias, name in _OUTPUT_COLUMNS_BY_ALIAS.items()
    )
    score = quote_identifier(f"{_OUTPUT_PREFIX}outlier_score")
    cutoff = quote_identifier(f"{_OUTPUT_PREFIX}outlier_cutoff")
    wall_seconds = write_wall_seconds(f"#{time_column.column_index + 1}", time_column)
    return f"""
        WITH scored_points AS (
            SELECT {incidents.write_group_label(key_names)} AS label,
                {wall_seconds} AS wall_seconds,
                {write_numeric_value(quote_identifier(value_column.name), value_column)} AS value,
                {outputs}, {score} / {cutoff} AS ratio
            FROM input WHERE {score} IS NOT NULL
        ),
        numbered_points AS (
            SELECT *, max(ratio) OVER per_series AS max_ratio,
                count(*) OVER per_series AS point_count, count(*) OVER () AS total,
                row_number() OVER (per_series ORDER BY wall_seconds ASC) AS row
            FROM scored_points WINDOW per_series AS (PARTITION BY label)
        )
        SELECT *, dense_rank() OVER (ORDER BY max_ratio DESC, label ASC) AS panel
        FROM numbered_points WHERE flag OR row % (1 + point_count // {SAMPLE_ROWS}) = 0
        QUALIFY panel <= {MAX_PANEL_COUNT} ORDER BY {write_ascending("panel", "row")}
    """


def _draw_panel(axes: Axes, points: PlotPoints) -> None:
    days = points["wall_seconds"] / DAY_SECONDS  # matplotlib's dates are days since 1970.
    low, high = points["low"], points["high"]
    all_values = np.concatenate([points["value"], low, high])
    values = canvas.fit_axis(axes, "y", all_values, np.ones_like(all_values), tick_count=5)[
        : len(days)
    ]
    axes.fill_between(days, low, high, color=BAND_COLOR, linewidth=0)
    axes.plot(days, points["expected"], color=LINE_COLOR, lw=0.6, ls="--")
    axes.plot(days, values, color=INLIER_COLOR, lw=0.8)
    canvas.draw_points(axes, days, values, points["flag"])
    axes.set_title(canvas.format_label(points["label"][0], 70), loc="left", fontsize=9)
    locator = AutoDateLocator()  # type: ignore[no-untyped-call]
    axes.xaxis.set_major_locator(locator)
    axes.xaxis.set_major_formatter(ConciseDateFormatter(locator))  # type: ignore[no-untyped-call]


def _draw_incidents(
    panel_axes: list[Axes],
    points: PlotPoints,
    spans: list[incidents.IncidentSpan],
    has_metrics: bool,
) -> None:
    """Shade each incident in all panels of its group, and label it in one: its metric's, if any.

    Args:
        has_metrics: Whether a panel's label ends with its metric.
    """
    masks = [points["panel"] == number for number in range(1, len(panel_axes) + 1)]
    labels = [points["label"][mask][0] for mask in masks]
    shaded: list[list[incidents.IncidentSpan]] = [[] for _ in labels]
    labelled: list[list[incidents.IncidentSpan]] = [[] for _ in labels]
    for span in spans:
        if has_metrics:
            start = f"{span.group_label}, " if span.group_label else ""
            panels = [i for i, label in enumerate(labels) if label.startswith(start)]
            panels.sort(key=lambda i: labels[i] != start + span.metric)
        else:
            panels = [i for i, label in enumerate(labels) if label == span.group_label]
        for panel in panels:
            shaded[panel].append(span)
        if panels:
            labelled[panels[0]].append(span)
    for panel, (axes, mask) in enumerate(zip(panel_axes, masks, strict=True)):
        intervals = np.diff(points["wall_seconds"][mask]) / DAY_SECONDS
        step_days = float(np.median(intervals)) if len(intervals) else 0.0
        incidents.draw_spans(axes, shaded[panel], labelled[panel], step_days)
