"""Plots of outlier scores: by row number, and robust against classical distance."""

from collections import Counter
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from duckoutlier.core.columns import find_column_indices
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
from duckoutlier.plot.points import ScoredRelation, sample_points

PALETTE = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#7b3294", "#8c6d31")
OTHER_LABELS_COLOR = "#aaaaaa"


def scores(
    data: Any, method: str | None = None, *, label: str | None = None, **options: Any
) -> Figure:
    """Plot each row's score against its row number, with the cutoff.

    Args:
        data: As in `detect`, or a result of `detect`.
        method: As in `detect`.
        label: The name of a column by which to color the rows.
        **options: As in `detect`.
    """
    scored = ScoredRelation.from_data(data, method, options)
    find_column_indices(
        get_relation_columns(scored.relation), "label", label
    )  # Raises if the column does not exist.
    points = sample_points(scored.relation, scored.output_sql, highest=["excess"], label=label)
    title = f"Score by row: {method}" if method else "Score by row"
    figure = NotebookFigure(8, 3.8, title, points)
    axes = figure.subplots()
    x = canvas.fit_axis(axes, "x", points["row"], np.zeros(len(points["row"])))
    y = canvas.fit_axis(
        axes, "y", points["score"], points["is_sampled"], *get_cutoff_range(points["cutoff"])
    )
    axes.xaxis.set_major_formatter("{x:,.0f}")
    axes.set(xlabel="row", ylabel="outlier score")
    if label:
        colors, legend_entries = _assign_label_colors(points["label"])
        legend_entries.append(("flagged", make_legend_handle(LINE_COLOR, "D")))
    else:
        colors = None
        legend_entries = [
            ("ordinary", make_legend_handle(INLIER_COLOR)),
            ("flagged", make_legend_handle(OUTLIER_COLOR, "D")),
        ]
    canvas.draw_points(axes, x, y, points["flag"], colors)
    priority = np.where(points["flag"], points["score"], np.nan)
    canvas.annotate_rows(axes, x, y, points, priority, use_labels=False)
    cutoff_entry = draw_cutoffs(axes, "y", points["cutoff"])
    canvas.add_legend(figure, *legend_entries, cutoff_entry)
    return figure


def distances(data: Any, method: str = "mcd", **options: Any) -> Figure:
    """Plot robust against classical distance (Rousseeuw and Van Driessen 1999).

    Rows at the upper left are outliers that mask each other in the classical distance.

    Args:
        data: As in `detect`.
        method: "mcd", "mve" or "mvv".
        **options: As in `detect`.
    """
    robust = ScoredRelation.from_data(data, method, options | {"prefix": "robust distance "})
    classical_options = {name: options.get(name) for name in ("group_by", "alpha", "con")}
    classical_options |= {"columns": robust.numeric_columns, "prefix": "classical distance "}
    classical = ScoredRelation.from_data(
        robust.drop_reason_column(), "mahalanobis", classical_options
    )
    classical_sql = {f"classical_{alias}": sql for alias, sql in classical.output_sql.items()}
    points = sample_points(
        classical.relation,
        robust.output_sql | classical_sql,
        highest=["excess", "classical_excess"],
    )

    figure = NotebookFigure(6.6, 4.8, "Robust against classical distance", points)
    axes = figure.subplots()
    is_sampled = points["is_sampled"]
    x_cutoffs, y_cutoffs = points["classical_cutoff"], points["cutoff"]
    x = canvas.fit_axis(
        axes, "x", points["classical_score"], is_sampled, 0, *get_cutoff_range(x_cutoffs)
    )
    y = canvas.fit_axis(axes, "y", points["score"], is_sampled, 0, *get_cutoff_range(y_cutoffs))
    axes.set(xlabel="classical (Mahalanobis) distance", ylabel=f"robust distance ({method})")
    canvas.draw_points(axes, x, y, points["flag"])
    canvas.annotate_rows(axes, x, y, points, np.where(points["flag"], points["score"], np.nan))
    draw_cutoffs(axes, "x", x_cutoffs)
    cutoff_entry = draw_cutoffs(axes, "y", y_cutoffs)
    flagged_entry = (f"flagged by {method}", make_legend_handle(OUTLIER_COLOR, "D"))
    canvas.add_legend(
        figure, ("ordinary", make_legend_handle(INLIER_COLOR)), flagged_entry, cutoff_entry
    )
    return figure


def get_cutoff_range(cutoffs: Array) -> list[float]:
    """Return the lowest and the highest finite cutoff: two values, one if equal, or none."""
    finite = cutoffs[np.isfinite(cutoffs)]
    return sorted({finite.min(), finite.max()}) if len(finite) else []


def draw_cutoffs(axes: Axes, axis_name: Literal["x", "y"], cutoffs: Array) -> tuple[str, Line2D]:
    """Draw lines at the lowest and highest of the groups' `cutoffs`, and return a legend entry."""
    cutoff_range = get_cutoff_range(cutoffs)
    draw_line = axes.axhline if axis_name == "y" else axes.axvline
    for cutoff in cutoff_range:
        draw_line(cutoff, color=LINE_COLOR, ls="--", lw=0.9)
    text = "cut-off" if len(cutoff_range) < 2 else "lowest and highest\n cut-off"
    return text, make_legend_handle(LINE_COLOR, "", "--")


def _assign_label_colors(labels: Array) -> tuple[Array, list[tuple[str, Line2D]]]:
    """Return the color of each row, and the legend entries. Rare labels all get one color."""
    common_labels = sorted(label for label, _ in Counter(labels).most_common(len(PALETTE)))
    colors = dict(zip(common_labels, PALETTE, strict=False))
    legend_entries = [
        (canvas.format_label(label), make_legend_handle(colors[label])) for label in common_labels
    ]
    if set(labels) - set(common_labels):
        legend_entries.append(("others", make_legend_handle(OTHER_LABELS_COLOR)))
    return np.array([colors.get(label, OTHER_LABELS_COLOR) for label in labels]), legend_entries
