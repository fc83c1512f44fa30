"""The components that all plots use: the figure, axis scaling, markers, labels and the legend."""

import io
from typing import Any, Literal

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from duckoutlier.numerics import Array
from duckoutlier.plot.points import PlotPoints

INLIER_COLOR = "#6b8fb3"
OUTLIER_COLOR = "#d1410c"
LINE_COLOR = "#333333"
# An axis is compressed if the central 80% of the values would cover less than this fraction of it.
MIN_CENTRAL_FRACTION = 0.1
# Larger values are treated as infinite, since the length of an axis would overflow.
MAX_AXIS_VALUE = 1e300
# From these counts of all points and of flagged points, smaller markers are used.
DENSE_POINT_COUNT = 1000
DENSE_FLAG_COUNT = 200
# Two annotations overlap if they are closer than this, horizontally and vertically.
ANNOTATION_SIZE_INCHES = (1.2, 0.14)
# An annotation is written to the left of its point within this distance of the right edge.
RIGHT_MARGIN_INCHES = 0.6


class NotebookFigure(Figure):
    """A figure that a notebook can display without pyplot, which would keep every figure alive."""

    def __init__(
        self, width_inches: float, height_inches: float, title: str, points: PlotPoints
    ) -> None:
        super().__init__(figsize=(width_inches, height_inches), layout="constrained")
        self.suptitle(title, fontweight="bold", fontsize=12)
        if points.caption:
            self.supxlabel(points.caption, fontsize=8, color="#666666")

    def _repr_png_(self) -> bytes:
        image = io.BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()


def format_label(text: str, max_length: int = 28) -> str:
    r"""Return a user's `text` as a truncated, printable label, with mathtext escaped.

    >>> print(format_label("cost $ / US$\n"))
    cost \$ / US\$
    """
    text = "".join(character if character.isprintable() else " " for character in text).strip()
    if len(text) > max_length:
        text = text[: max_length - 1] + "…"
    return text.replace("$", r"\$")


def fit_axis(
    axes: Axes,
    axis_name: Literal["x", "y"],
    values: Array,
    is_sampled: Array,
    *extra_values: float,
    tick_count: int = 7,
) -> Array:
    """Set the scale and the limits of an axis, and return `values` clipped to those limits.

    On a linear axis, one extreme value would collapse all others into a line. In that case the
    axis is linear only around the median, and increasingly compressed far from it.

    Args:
        is_sampled: Positive for the `values` of the uniform sample, which define the central range.
        *extra_values: Further values that the axis must include, such as cutoffs.
    """
    is_finite = np.abs(values) < MAX_AXIS_VALUE
    covered = np.append(values[is_finite], extra_values)
    if not len(covered):
        covered = np.zeros(1)
    sample = values[is_finite & (is_sampled > 0)]
    q10, median, q90 = np.quantile(sample if len(sample) else covered, [0.1, 0.5, 0.9])
    central_range = q90 - q10
    low, high = covered.min(), covered.max()
    is_compressed = 0 < central_range < MIN_CENTRAL_FRACTION * (high - low)

    def to_position(value: Any) -> Any:
        if not is_compressed:
            return value
        return np.arcsinh(np.arcsinh((value - median) / central_range))

    def to_value(position: Any) -> Any:
        if not is_compressed:
            return position
        with np.errstate(over="ignore", invalid="ignore"):
            value = median + central_range * np.sinh(np.sinh(position))
        return np.clip(value, -10 * MAX_AXIS_VALUE, 10 * MAX_AXIS_VALUE)

    start, end = to_position(low), to_position(high)
    axis = getattr(axes, f"{axis_name}axis")
    if is_compressed:
        getattr(axes, f"set_{axis_name}scale")("function", functions=(to_position, to_value))
        tick_values = _round_ticks(to_value(np.linspace(start, end, tick_count)), median)
        axis.set_ticks(tick_values, [f"{value:,.10g}" for value in tick_values])
    else:
        axis.get_major_locator().set_params(nbins=tick_count)
    margin = 0.05 * ((end - start) or abs(end) or 1)
    limits = to_value(start - margin), to_value(end + margin)
    getattr(axes, f"set_{axis_name}lim")(*limits)
    axes.spines[["top", "right"]].set_visible(False)
    axes.tick_params(labelsize=8)
    return np.clip(values, *limits)


def _round_ticks(tick_values: Array, median: float) -> Array:
    """Round each tick as coarsely as its distances from its neighbors and the median allow."""
    gaps = np.minimum(np.diff(tick_values, prepend=-np.inf), np.diff(tick_values, append=np.inf))
    steps = 10 ** np.floor(np.log10(np.maximum(gaps, np.abs(tick_values - median) / 5)))
    return np.round(tick_values / steps) * steps + 0  # Adding 0 converts -0.0 to 0.0.


def draw_points(axes: Axes, x: Array, y: Array, flags: Array, colors: Array | None = None) -> None:
    """Draw unflagged rows as dots, and flagged rows as diamonds on top of them.

    Args:
        flags: 1 or True for a flagged row.
        colors: A color for each row, which replaces the default colors.
    """
    is_flagged = flags == 1
    is_sparse = len(x) < DENSE_POINT_COUNT
    inlier_style = {"s": 14 if is_sparse else 4, "alpha": 0.8 if is_sparse else 0.45}
    outlier_style = {"s": 22 if is_flagged.sum() < DENSE_FLAG_COUNT else 6, "marker": "D"}
    layers: list[tuple[Array, str, dict[str, Any]]] = [
        (~is_flagged, INLIER_COLOR, inlier_style),
        (is_flagged, OUTLIER_COLOR, outlier_style),
    ]
    for mask, default_color, style in layers:
        color = default_color if colors is None else list(colors[mask])
        axes.scatter(
            x[mask], y[mask], color=color, linewidths=0, clip_on=False, rasterized=True, **style
        )


def make_legend_handle(
    color: str, marker: str = "o", linestyle: Literal["", "--", ":"] = ""
) -> Line2D:
    return Line2D([], [], color=color, marker=marker, linestyle=linestyle, markersize=5)


def add_legend(figure: Figure, *entries: tuple[str, Line2D]) -> None:
    """Add a legend of (text, handle) entries to the right of the axes."""
    handles = [handle for _, handle in entries]
    # Without the space, matplotlib would drop an entry that starts with an underscore.
    texts = [f" {text}" for text, _ in entries]
    figure.legend(handles, texts, loc="outside right center", frameon=False, fontsize=9)


def annotate_rows(
    axes: Axes,
    x: Array,
    y: Array,
    points: PlotPoints,
    priority: Array,
    max_count: int = 3,
    use_labels: bool = True,
) -> None:
    """Write labels or row numbers beside the `max_count` points with the highest `priority`.

    A point is skipped if its priority is NaN, or if its text would overlap an earlier one.

    Args:
        use_labels: Whether to write the column "label" of `points`, if there is one.
    """
    labels = points.columns.get("label") if use_labels else None
    annotated_positions: list[Array] = []
    for i in np.argsort(-np.nan_to_num(priority, nan=-np.inf), kind="stable")[:max_count]:
        position_inches = axes.transData.transform((x[i], y[i])) / axes.figure.dpi
        overlaps = any(
            (abs(position_inches - other) < ANNOTATION_SIZE_INCHES).all()
            for other in annotated_positions
        )
        if np.isnan(priority[i]) or overlaps:
            continue
        annotated_positions.append(position_inches)
        is_near_edge = axes.bbox.x1 / axes.figure.dpi - position_inches[0] < RIGHT_MARGIN_INCHES
        axes.annotate(
            f"row {points['row'][i]:,.0f}" if labels is None else format_label(labels[i], 20),
            (x[i], y[i]),
            xytext=(-5 if is_near_edge else 5, 0),
            textcoords="offset points",
            ha="right" if is_near_edge else "left",
            va="center",
            fontsize=8,
            annotation_clip=False,
        )
