"""The four standard diagnostic plots of a least-squares regression."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import ndtri

from duckoutlier.core.columns import find_column_indices
from duckoutlier.engines.sql.quoting import quote_identifier
from duckoutlier.frontends.api.detection import detect
from duckoutlier.io.relation import get_relation_columns
from duckoutlier.numerics import Array
from duckoutlier.plot import canvas
from duckoutlier.plot.canvas import (
    INLIER_COLOR,
    LINE_COLOR,
    OUTLIER_COLOR,
    NotebookFigure,
    make_legend_handle,
)
from duckoutlier.plot.points import EXTREME_ROWS, PlotPoints, sample_points

SIGNED_STATISTICS = ("standardized_residual", "fitted", "residual")
NON_NEGATIVE_STATISTICS = ("leverage", "cooks_distance")
COOKS_CONTOUR_LEVELS = (0.5, 1)
REFERENCE_LINE_STYLE: dict[str, Any] = {"color": LINE_COLOR, "lw": 0.9, "ls": "--"}


def diagnostics(data: Any, response: str, *, label: str | None = None, **options: Any) -> Figure:
    """Draw the diagnostic plots of the least-squares fit of `response` on the other columns.

    They are residuals against fitted values, the normal QQ plot, scale against location, and
    residuals against leverage.

    Args:
        data: As in `detect`.
        response: The name of the response column.
        label: The name of a column to write beside the most extreme points, instead of their row
            numbers.
        **options: As in `detect`.
    """
    result = detect(data, "influence", response=response, **options | {"prefix": "regression "})
    find_column_indices(
        get_relation_columns(result), "label", label
    )  # Raises if the column does not exist.
    value_sql = {
        name: quote_identifier(f"regression {name}")
        for name in (*SIGNED_STATISTICS, *NON_NEGATIVE_STATISTICS)
    }
    points = sample_points(
        result, value_sql, highest=NON_NEGATIVE_STATISTICS, both_ends=SIGNED_STATISTICS, label=label
    )
    absolute_standardized = np.abs(points["standardized_residual"])
    flags = (absolute_standardized > 3) | (points["cooks_distance"] > 1)
    figure = NotebookFigure(9.5, 6.6, f"Regression of {canvas.format_label(response, 50)}", points)

    def draw_panel(
        axes: Axes,
        title: str,
        x_axis: tuple[str, Array],
        y_axis: tuple[str, Array],
        priority: Array,
    ) -> None:
        """Draw one scatter plot. Each axis is given as its label and its values."""
        x = canvas.fit_axis(axes, "x", x_axis[1], points["is_sampled"], tick_count=5)
        y = canvas.fit_axis(axes, "y", y_axis[1], points["is_sampled"])
        axes.set(title=title, xlabel=x_axis[0], ylabel=y_axis[0])
        canvas.draw_points(axes, x, y, flags)
        canvas.annotate_rows(axes, x, y, points, np.where(np.isnan(x), np.nan, priority))

    fitted = ("fitted value", points["fitted"])
    residual = ("residual", points["residual"])
    standardized = ("standardized residual", points["standardized_residual"])
    theoretical = ("normal quantile", _compute_qq_positions(points))
    root_residual = ("√|standardized residual|", np.sqrt(absolute_standardized))
    leverage = ("leverage", points["leverage"])
    residual_axes, qq_axes, scale_axes, leverage_axes = figure.subplots(2, 2).ravel()
    draw_panel(
        residual_axes, "Residuals against fitted", fitted, residual, np.abs(points["residual"])
    )
    draw_panel(qq_axes, "Normal QQ", theoretical, standardized, absolute_standardized)
    draw_panel(scale_axes, "Scale against location", fitted, root_residual, absolute_standardized)
    draw_panel(
        leverage_axes,
        "Residuals against leverage",
        leverage,
        standardized,
        points["cooks_distance"],
    )

    residual_axes.axhline(0, **REFERENCE_LINE_STYLE)
    leverage_axes.axhline(0, **REFERENCE_LINE_STYLE)
    _draw_cooks_contours(leverage_axes, points)
    _draw_qq_line(qq_axes, points)
    canvas.add_legend(
        figure,
        ("ordinary", make_legend_handle(INLIER_COLOR)),
        ("|standardized| > 3 or\n Cook's distance > 1", make_legend_handle(OUTLIER_COLOR, "D")),
        ("Cook's distance\n 0.5 and 1", make_legend_handle(OUTLIER_COLOR, "", ":")),
    )
    return figure


def _draw_qq_line(axes: Axes, points: PlotPoints) -> None:
    """Draw the line through the quartiles, as R's `qqline` does."""
    sample = points["standardized_residual"][points["is_sampled"] > 0]
    q1, q3 = np.quantile(sample, [0.25, 0.75])
    left, right = axes.get_xlim()
    x = np.linspace(left, right, 200)  # On a compressed axis, the line is a curve.
    axes.plot(x, (q1 + q3) / 2 + x * (q3 - q1) / 2 / ndtri(0.75), **REFERENCE_LINE_STYLE)


def _draw_cooks_contours(axes: Axes, points: PlotPoints) -> None:
    """Draw the contours of Cook's distance D = r² h / (k (1 - h)).

    Here r is the standardized residual and h the leverage. The coefficient count k is recovered
    from the same equation. If it differs between groups, its median over the rows is used.
    """
    is_positive = points["cooks_distance"] > 0
    if not is_positive.any():
        return
    r = points["standardized_residual"][is_positive]
    h = points["leverage"][is_positive]
    k = np.round(np.median(r**2 * h / (1 - h) / points["cooks_distance"][is_positive]))
    left, right = axes.get_xlim()
    leverage = np.geomspace(max(left, points["leverage"].min() / 10), min(right, 1), 300)
    for level in COOKS_CONTOUR_LEVELS:
        residual = np.sqrt(level * k * (1 - leverage) / leverage)
        for y in (residual, -residual):
            axes.plot(
                leverage, y, color=OUTLIER_COLOR, lw=0.9, ls=":", label=f"Cook's distance {level:g}"
            )


def _compute_qq_positions(points: PlotPoints) -> Array:
    """Return the normal quantile for the rank of each standardized residual among all rows.

    Both tails are included in full, so their ranks are exact. The uniform sample is spaced evenly
    over the ranks between them. Any other row gets NaN.
    """
    order = np.argsort(points["standardized_residual"], kind="stable")
    row_count = points.total_row_count
    tail_size = min(EXTREME_ROWS, len(order) // 2)
    middle = order[tail_size : len(order) - tail_size]
    middle = middle[points["is_sampled"][middle] > 0]
    middle_rank_count = row_count - 2 * tail_size
    ranks = np.full(len(order), np.nan)
    ranks[order[:tail_size]] = np.arange(tail_size) + 0.5
    ranks[order[::-1][:tail_size]] = row_count - np.arange(tail_size) - 0.5
    middle_offsets = (np.arange(len(middle)) + 0.5) * middle_rank_count / max(len(middle), 1)
    ranks[middle] = tail_size + middle_offsets
    return ndtri(ranks / row_count)
