"""Plots of the numeric input columns: box plots and a scatter matrix."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from duckoutlier.engines.sql.quoting import quote_identifier
from duckoutlier.errors import InputError
from duckoutlier.methods.boxplot import WHISKER_OPTION
from duckoutlier.numerics import Array
from duckoutlier.plot import canvas
from duckoutlier.plot.canvas import (
    INLIER_COLOR,
    LINE_COLOR,
    OUTLIER_COLOR,
    NotebookFigure,
    format_label,
    make_legend_handle,
)
from duckoutlier.plot.points import PlotPoints, ScoredRelation, sample_points

MAX_BOX_COUNT = 24
MAX_BOXES_PER_ROW = 6
MAX_MATRIX_COLUMNS = 6


def boxes(data: Any, **options: Any) -> Figure:
    """Draw a box plot of each numeric column, on its own axis.

    Args:
        data: As in `detect`.
        **options: Those of `detect` with the method "boxplot", except `group_by`.
    """
    if options.get("group_by"):
        raise InputError(
            "boxes draws whole columns, and takes no group_by. Filter the data to draw one group"
        )
    scored = ScoredRelation.from_data(data, "boxplot", options | {"prefix": "box plot "})
    whisker = WHISKER_OPTION.parse_value(options.get("whisker"))
    names, title = _truncate_columns(scored.numeric_columns, MAX_BOX_COUNT, "Box plots")
    points = _sample_columns(scored, names)
    grid_columns = min(len(names), MAX_BOXES_PER_ROW)
    grid_rows = math.ceil(len(names) / MAX_BOXES_PER_ROW)
    figure = NotebookFigure(max(1.6 * grid_columns, 4.5), 0.5 + 2.8 * grid_rows, title, points)
    for i, name in enumerate(names):
        axes = figure.add_subplot(grid_rows, grid_columns, i + 1)
        _draw_box(axes, points[f"value_{i}"], points["is_sampled"], whisker)
        axes.set_xlabel(format_label(name, 18))
    return figure


def scatter_matrix(data: Any, method: str | None = None, **options: Any) -> Figure:
    """Draw a scatter plot of each pair of numeric columns, with the flagged rows marked.

    Args:
        data: As in `detect`, or a result of `detect`. For a result, the options `columns` and
            `exclude` only select what is drawn.
        method: As in `detect`.
        **options: As in `detect`.
    """
    scored = ScoredRelation.from_data(data, method, options)
    names, title = _truncate_columns(scored.numeric_columns, MAX_MATRIX_COLUMNS, "Pairs of columns")
    if len(names) < 2:
        raise InputError("a scatter matrix needs two columns of numbers. Draw one with boxes()")
    points = _sample_columns(scored, names)
    is_sampled = points["is_sampled"]
    grid_size = len(names) - 1
    size_inches = max(1.9 * grid_size, 4)
    figure = NotebookFigure(size_inches + 1.6, size_inches + 0.4, title, points)
    for row in range(grid_size):
        for column in range(row + 1):
            axes = figure.add_subplot(grid_size, grid_size, row * grid_size + column + 1)
            x = canvas.fit_axis(axes, "x", points[f"value_{column}"], is_sampled, tick_count=4)
            y = canvas.fit_axis(axes, "y", points[f"value_{row + 1}"], is_sampled, tick_count=5)
            canvas.draw_points(axes, x, y, points["flag"])
            axes.set(
                xlabel=format_label(names[column], 22), ylabel=format_label(names[row + 1], 22)
            )
            axes.label_outer()
    canvas.add_legend(
        figure,
        ("ordinary", make_legend_handle(INLIER_COLOR)),
        ("flagged", make_legend_handle(OUTLIER_COLOR, "D")),
    )
    return figure


def _draw_box(axes: Axes, values: Array, is_sampled: Array, whisker: float) -> None:
    """Draw one box, with quartiles from the uniform sample, and the values outside its fences."""
    y = canvas.fit_axis(axes, "y", values, is_sampled)
    sample = values[(is_sampled > 0) & np.isfinite(values)]
    q1, median, q3 = np.quantile(sample if len(sample) else y, [0.25, 0.5, 0.75])
    is_inside = (values >= q1 - whisker * (q3 - q1)) & (values <= q3 + whisker * (q3 - q1))
    covered = np.append(values[is_inside], [q1, q3])
    axes.bxp(
        [{"q1": q1, "med": median, "q3": q3, "whislo": covered.min(), "whishi": covered.max()}],
        widths=0.5,
        showfliers=False,
        patch_artist=True,
        boxprops={"facecolor": INLIER_COLOR},
        medianprops={"color": LINE_COLOR},
    )
    outlier_y = y[~is_inside]
    canvas.draw_points(axes, np.ones(len(outlier_y)), outlier_y, np.ones(len(outlier_y), bool))
    axes.set_xticks([])


def _truncate_columns(
    names: Sequence[str], max_count: int, title: str
) -> tuple[Sequence[str], str]:
    """Return the first `max_count` names, and `title` with a note if any were dropped."""
    if len(names) > max_count:
        title += f" (the first {max_count} of {len(names)} columns)"
    return names[:max_count], title


def _sample_columns(scored: ScoredRelation, names: Sequence[str]) -> PlotPoints:
    """Sample the flags, and the columns `names` under the aliases value_0, value_1 and so on."""
    value_sql = {f"value_{i}": quote_identifier(name) for i, name in enumerate(names)}
    flag_sql = {alias: scored.output_sql[alias] for alias in ("flag", "excess")}
    return sample_points(
        scored.relation, flag_sql | value_sql, highest=["excess"], both_ends=list(value_sql)
    )
