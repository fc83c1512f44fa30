"""The outlier map of a robust regression (Rousseeuw and Van Zomeren 1990)."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from duckoutlier.core.columns import find_column_indices
from duckoutlier.core.options import Option
from duckoutlier.errors import InputError
from duckoutlier.io.relation import get_relation_columns
from duckoutlier.plot import canvas
from duckoutlier.plot.by_score import draw_cutoffs, get_cutoff_range
from duckoutlier.plot.canvas import (
    INLIER_COLOR,
    LINE_COLOR,
    OUTLIER_COLOR,
    NotebookFigure,
    make_legend_handle,
)
from duckoutlier.plot.points import ScoredRelation, sample_points

METHOD_OPTION = Option("method", str, "lts", "", choices=("lts", "mm"))
# The axes extend to at least this multiple of the cutoffs, so that each region's name fits.
AXIS_CUTOFF_FACTOR = 1.5


def outlier_map(
    data: Any, response: str, method: str = "lts", *, label: str | None = None, **options: Any
) -> Figure:
    """Plot each row's robust residual against the robust distance of its numeric predictors.

    The cutoffs separate regular rows, vertical outliers, and good and bad leverage points.

    Args:
        data: As in `detect`.
        response: The name of the response column.
        method: The robust regression, "lts" or "mm".
        label: The name of a column to write beside the most extreme points.
        **options: As in `detect`.
    """
    method = METHOD_OPTION.parse_value(method.lower().removesuffix("_residuals"))
    # With the direction "up", the score is the signed residual.
    overrides = {"response": response, "prefix": "robust residual ", "direction": "up"}
    regression = ScoredRelation.from_data(data, f"{method}_residuals", options | overrides)
    find_column_indices(
        get_relation_columns(regression.relation), "label", label
    )  # Raises if the column does not exist.
    predictors = regression.numeric_columns[:-1]
    if not predictors:
        raise InputError("the outlier map needs a numeric predictor, to measure a distance in")
    mcd_options = {name: options.get(name) for name in ("group_by", "seed", "con")}
    mcd_options |= {"columns": predictors, "prefix": "robust distance "}
    mcd = ScoredRelation.from_data(regression.drop_reason_column(), "mcd", mcd_options)
    value_sql = {
        "residual": regression.output_sql["score"],
        "residual_cutoff": regression.output_sql["cutoff"],
        **mcd.output_sql,
    }
    points = sample_points(
        mcd.relation, value_sql, highest=["excess"], both_ends=["residual"], label=label
    )

    title = f"Outlier map of the regression of {canvas.format_label(response, 40)}"
    figure = NotebookFigure(7.6, 5, title, points)
    axes = figure.subplots()
    residual_cutoff = points["residual_cutoff"].max()
    x_extents = [AXIS_CUTOFF_FACTOR * cutoff for cutoff in get_cutoff_range(points["cutoff"])]
    y_extent = AXIS_CUTOFF_FACTOR * residual_cutoff
    x = canvas.fit_axis(axes, "x", points["score"], points["is_sampled"], 0, *x_extents)
    y = canvas.fit_axis(axes, "y", points["residual"], points["is_sampled"], -y_extent, y_extent)
    axes.set(
        xlabel="robust distance of the predictors (MCD)",
        ylabel=f"robust residual ({method.upper()}), in scales",
    )
    absolute_residuals = np.abs(points["residual"])
    canvas.draw_points(axes, x, y, absolute_residuals > residual_cutoff)
    cutoff_ratio = np.fmax(absolute_residuals / residual_cutoff, points["score"] / points["cutoff"])
    canvas.annotate_rows(
        axes, x, y, points, np.where(cutoff_ratio > 1, cutoff_ratio, np.nan), max_count=6
    )
    draw_cutoffs(axes, "y", np.array([-residual_cutoff, residual_cutoff]))
    cutoff_entry = draw_cutoffs(axes, "x", points["cutoff"])
    _label_regions(axes, residual_cutoff)
    canvas.add_legend(
        figure,
        ("ordinary", make_legend_handle(INLIER_COLOR)),
        ("flagged", make_legend_handle(OUTLIER_COLOR, "D")),
        cutoff_entry,
    )
    return figure


def _label_regions(axes: Axes, residual_cutoff: float) -> None:
    """Write the names of the six regions that the cutoffs form."""
    for x, alignment, inner_name, outer_name in (
        (0.01, "left", "regular", "vertical outliers"),
        (0.99, "right", "good leverage points", "bad leverage points"),
    ):
        style: dict[str, Any] = {
            "ha": alignment,
            "va": "bottom",
            "fontsize": 8,
            "fontstyle": "italic",
            "color": LINE_COLOR,
            "zorder": 4,
            "bbox": {"color": "white", "alpha": 0.7, "pad": 1},
        }
        axes.text(x, -residual_cutoff, inner_name, transform=axes.get_yaxis_transform(), **style)
        axes.text(x, 1, outer_name, transform=axes.transAxes, **style)
        axes.text(x, 0.01, outer_name, transform=axes.transAxes, **style)
