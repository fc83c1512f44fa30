"""The geometry of the report's charts, in the pixel coordinates of their SVG.

The SVG is written directly, because importing a plotting library would take longer than building
the rest of the report.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import ColumnKind
from duckoutlier.explanations.sentences import SECONDS_PER_DAY, format_cell_value
from duckoutlier.methods.series.reason_text import format_percentage
from duckoutlier.numerics import Array

# An axis extends beyond the inliers by at most this multiple of their range. An outlier that lies
# further out is drawn on the edge.
MAX_AXIS_EXTENSION = 1.0
AXIS_MARGIN_FRACTION = 0.04
# Larger values could overflow in the axis arithmetic.
MAX_PLOTTED_MAGNITUDE = 1e300
# A narrower range, relative to its values, has too few distinct doubles for ticks.
MIN_RELATIVE_RANGE = 1e-9
# About 3,000 years on either side of 1970. A time outside is shown as a number.
MAX_TIME_SECONDS = 1e11
# The edges of the plot area, in the coordinates of the SVG's viewBox.
PLOT_LEFT, PLOT_RIGHT, PLOT_TOP, PLOT_BOTTOM = 66, 396, 18, 226
# The space that a label's characters take.
CHARACTER_WIDTH_PIXELS, LINE_HEIGHT_PIXELS = 6, 12
# Where so many inliers coincide, as small integers do, their dot is drawn larger.
MIN_STACK_SIZE = 20
FRACTION_UNIT = "fraction"


class ChartAxis(NamedTuple):
    """A linear map from the values `low` to `high` onto the pixels `start` to `end`."""

    low: float
    high: float
    start: float
    end: float
    unit: str | None
    """A `ColumnKind`, or `FRACTION_UNIT`."""

    @classmethod
    def from_values(
        cls, inliers: Array, outliers: Array, is_vertical: bool, unit: str | None
    ) -> "ChartAxis":
        """Return an axis that covers the central 99.8% of `inliers`, and nearby `outliers`."""
        low, high = np.quantile(inliers, [0.001, 0.999])
        span = high - low if high - low > MIN_RELATIVE_RANGE * abs(high) else abs(high) or 1
        extension = MAX_AXIS_EXTENSION * span
        nearby = outliers[(outliers >= low - extension) & (outliers <= high + extension)]
        low, high = nearby.min(initial=low), nearby.max(initial=high)
        margin = AXIS_MARGIN_FRACTION * max(high - low, span)
        pixels = (PLOT_BOTTOM, PLOT_TOP) if is_vertical else (PLOT_LEFT, PLOT_RIGHT)
        return cls(float(low - margin), float(high + margin), *pixels, unit)

    def to_pixels(self, values: Array) -> Array:
        """Convert values to pixel coordinates, clipped to the axis."""
        fraction = (np.clip(values, self.low, self.high) - self.low) / (self.high - self.low)
        return np.round(self.start + fraction * (self.end - self.start), 1)

    def format_value(self, value: float) -> str:
        if self.unit == FRACTION_UNIT:
            return format_percentage(value)
        unit = self.unit if abs(value) < MAX_TIME_SECONDS else ColumnKind.NUMBER
        return format_cell_value(unit, value + 0, ())  # Adding 0 turns -0.0 into 0.0.

    @property
    def ticks(self) -> list[tuple[float, str]]:
        """The pixel coordinate and label of each tick."""
        span = self.high - self.low
        values: Array
        if self.unit in (ColumnKind.TIME, ColumnKind.TIME_OF_DAY):
            step = SECONDS_PER_DAY if span > 6 * SECONDS_PER_DAY else min(60, span / 6)
            values = np.round(np.linspace(self.low, self.high, 7)[1::2] / step) * step
        else:
            power_of_ten = 10.0 ** math.floor(math.log10(span / 5))
            step = next(power_of_ten * k for k in (1, 2, 5, 10) if power_of_ten * k >= span / 5)
            values = step * np.arange(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        labels = map(self.format_value, values.tolist())
        return list(zip(self.to_pixels(values).tolist(), labels, strict=True))


class Marker(NamedTuple):
    """A suspect cell."""

    x: float
    y: float
    expected_y: float | None


class Label(NamedTuple):
    """A text that is centered at `x`, with its baseline at `y`."""

    x: float
    y: float
    text: str


@dataclass
class PointChart:
    """A scatter plot or a line chart."""

    subject: str
    caption: str
    """What follows `subject`, such as "against time"."""
    x_axis: ChartAxis
    y_axis: ChartAxis
    problem_indices: Collection[int] = ()
    """The problems whose cells it shows."""
    notes: list[str] = field(default_factory=list)
    dot_path: str = ""
    stack_path: str = ""
    """The dots that stand for many inliers."""
    line_path: str = ""
    spans: list[tuple[float, float]] = field(default_factory=list)
    """The left edge and the width of each shaded range."""
    markers: list[Marker] = field(default_factory=list)
    labels: list[Label] = field(default_factory=list)

    def add_inliers(self, points: Array) -> None:
        """Draw `points` (point, 2) as SVG paths, with a zero-length segment for each position."""
        pixels = np.c_[self.x_axis.to_pixels(points[:, 0]), self.y_axis.to_pixels(points[:, 1])]
        positions, counts = np.unique(pixels, axis=0, return_counts=True)
        self.dot_path, self.stack_path = (
            "".join(f"M{x} {y}h0" for x, y in positions[mask].tolist())
            for mask in (counts < MIN_STACK_SIZE, counts >= MIN_STACK_SIZE)
        )

    def add_markers(self, points: Array) -> None:
        """Add `points` (point, 3): x, y, and the expected y. A missing x is on the left edge."""
        x = np.nan_to_num(self.x_axis.to_pixels(points[:, 0]), nan=PLOT_LEFT)
        y, expected_y = self.y_axis.to_pixels(points[:, 1:]).T
        expected = [None if math.isnan(value) else value for value in expected_y.tolist()]
        self.markers += map(Marker, x.tolist(), y.tolist(), expected)

    def add_label(self, text: str, x: float, baselines: Sequence[float]) -> None:
        """Add a label at the first of `baselines` where it covers no other, if there is one."""
        half_width = len(text) * CHARACTER_WIDTH_PIXELS / 2
        x = round(min(max(x, PLOT_LEFT + half_width), PLOT_RIGHT - half_width), 1)
        neighbors = [
            label
            for label in self.labels
            if abs(label.x - x) < half_width + len(label.text) * CHARACTER_WIDTH_PIXELS / 2
        ]
        for y in baselines:
            if all(abs(label.y - y) >= LINE_HEIGHT_PIXELS for label in neighbors):
                self.labels.append(Label(x, round(y, 1), text))
                return


class Bar(NamedTuple):
    label: str
    row_count: int
    is_suspect: bool


class BarChart(NamedTuple):
    """The number of rows that have each of some values."""

    subject: str
    caption: str
    problem_indices: Collection[int]
    bars: Sequence[Bar]
    notes: Sequence[str] = ()


Chart = PointChart | BarChart


def drop_unplottable_points(points: Array) -> Array:
    """Drop the rows of `points` that have a NaN, infinite or huge coordinate."""
    return points[(np.abs(points) < MAX_PLOTTED_MAGNITUDE).all(1)]
