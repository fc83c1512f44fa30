"""Segmented array operations: sums, quantiles and moving means within many concatenated series."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.numerics.order_statistics import OrderStatistics

# In a short series, this many outliers must not affect `compute_high_quantile`.
TOLERATED_OUTLIER_COUNT = 3
# The resolution of the fixed-point prefix sums.
FIXED_POINT_UNIT = 2.0**-32
# The ratio of the standard deviation to the median absolute deviation, for normal data.
MEDIAN_DEVIATION_TO_STD = 1.4826


class Segments:
    """A partition of an array of points into consecutive, non-empty segments.

    The `values` that the methods take have shape (point,).

    Attributes:
        sizes: The number of points in each segment.
        starts: The index of each segment's first point.
        last_indices: The index of each segment's last point.
        point_indices: 0, 1, 2, ... for all points.
        segment_ids: The segment of each point.
        count_before: For each point, the number of earlier points in its segment.
        count_after: For each point, the number of later points in its segment.

    >>> segments = Segments(np.array([3, 2]))
    >>> segments.to_points(segments.compute_means(np.array([1.0, 2, 6, 10, 20]))).tolist()
    [3.0, 3.0, 3.0, 15.0, 15.0]
    """

    def __init__(self, sizes: Array) -> None:
        self.sizes = sizes
        self.starts = np.cumsum(sizes) - sizes
        self.last_indices = self.starts + sizes - 1
        self.point_indices = np.arange(sizes.sum())
        self.segment_ids = self.to_points(np.arange(len(sizes)))
        self.count_before = self.point_indices - self.to_points(self.starts)
        self.count_after = self.to_points(self.last_indices) - self.point_indices

    @classmethod
    def from_labels(cls, *label_arrays: Array) -> "Segments":
        """Return the segments within which each of `label_arrays` is constant."""
        is_boundary = np.logical_or.reduce([labels[1:] != labels[:-1] for labels in label_arrays])
        boundaries = np.flatnonzero(is_boundary) + 1
        return cls(np.diff(boundaries, prepend=0, append=len(label_arrays[0])))

    def to_points(self, segment_values: Array) -> Array:
        """Repeat the value of each segment for all of its points."""
        return np.repeat(segment_values, self.sizes)

    def compute_sums(self, values: Array) -> Array:
        """Return the sum of each segment, in floating point."""
        return np.add.reduceat(values, self.starts, dtype=np.result_type(values, np.float32))

    def compute_means(self, values: Array) -> Array:
        """Return the mean of each segment."""
        sums = self.compute_sums(values)
        return sums / self.sizes.astype(sums.dtype)

    def compute_quantiles(self, values: Array, *levels: float | Array) -> list[Array]:
        """Return, for each level, the nearest-rank quantile of each segment.

        NaN is ignored, and is the result for a segment without other values.
        """
        padded = np.full((len(self.sizes), self.sizes.max()), np.nan, values.dtype)
        padded.ravel()[self._padded_indices] = values
        statistics = OrderStatistics(padded, self.compute_sums(~np.isnan(values)))
        return [statistics.get_quantile(level) for level in levels]

    def compute_high_quantile(self, values: Array) -> Array:
        """Return, for each point, the 90% quantile of its segment.

        A short segment uses a lower level, down to the median, so that a few outliers cannot
        determine the result.
        """
        level = np.clip(1 - TOLERATED_OUTLIER_COUNT / self.sizes, 0.5, 0.9)
        return self.to_points(self.compute_quantiles(values, level)[0])

    @cached_property
    def _padded_indices(self) -> Array | slice:
        """The flat index of each point in a matrix with one row for each segment."""
        max_size = self.sizes.max()
        if self.sizes.min() == max_size:
            return slice(None)
        return self.segment_ids * max_size + self.count_before

    def compute_differences(self, values: Array) -> Array:
        """Return each value minus the previous one, and 0 at the start of a segment."""
        differences = np.diff(values, prepend=values[:1])
        differences[self.starts] = 0
        return differences

    def compute_cumulative_sums(self, values: Array) -> Array:
        """Return the cumulative sums within each segment."""
        prefix_sums = _compute_prefix_sums(values)
        segment_sums = prefix_sums[1:] - self.to_points(prefix_sums[self.starts])
        return (segment_sums * FIXED_POINT_UNIT).astype(values.dtype)

    def compute_moving_mean(self, values: Array, window_sizes: Array) -> Array:
        """Return the mean of a centered window around each point.

        Near the end of a segment, the window is shifted inwards and keeps its size.

        Args:
            window_sizes: The number of points in the window, for each segment.
        """
        window_size = self.to_points(np.minimum(window_sizes, self.sizes))
        points_before = np.maximum(window_size >> 1, window_size - 1 - self.count_after)
        window_starts = self.point_indices - np.minimum(points_before, self.count_before)
        prefix_sums = _compute_prefix_sums(values)
        sums = prefix_sums[window_starts + window_size] - prefix_sums[window_starts]
        return (sums * FIXED_POINT_UNIT / window_size).astype(values.dtype)

    def compute_side_means(
        self, values: Array, window_sizes: Sequence[int]
    ) -> list[tuple[Array, Array]]:
        """Return, for each window size, the means of the points before and after each point.

        A window is truncated at the end of its segment. If that leaves it empty, the mean of the
        opposite side is used.
        """
        prefix_sums = _compute_prefix_sums(values)
        first, last = self.starts[:, None], self.last_indices[:, None]
        means = []
        for window_size in window_sizes:
            earlier, later = np.empty_like(values), np.empty_like(values)
            sums = prefix_sums[window_size:] - prefix_sums[:-window_size]
            full_means = (sums * (FIXED_POINT_UNIT / window_size)).astype(values.dtype)
            earlier[window_size:] = full_means[:-1]
            later[: max(len(values) - window_size, 0)] = full_means[1:]

            # Overwrite the windows that cross a segment boundary. `count` is (segment, window).
            count = np.minimum(np.arange(1, window_size), self.sizes[:, None] - 1)
            leading_sums = prefix_sums[first + count] - prefix_sums[first]
            trailing_sums = prefix_sums[last + 1] - prefix_sums[last + 1 - count]
            earlier[first + count] = leading_sums * FIXED_POINT_UNIT / count.clip(1)
            later[last - count] = trailing_sums * FIXED_POINT_UNIT / count.clip(1)
            earlier[self.starts], later[self.last_indices] = (
                later[self.starts],
                earlier[self.last_indices],
            )
            means.append((earlier, later))
        return means


def _compute_prefix_sums(values: Array) -> Array:
    """Return the cumulative sums after a leading 0, as integer multiples of `FIXED_POINT_UNIT`.

    Integer sums are exact, so no rounding error carries over from one series to the next.
    """
    prefix_sums = np.zeros(len(values) + 1, np.int64)
    np.cumsum((values / FIXED_POINT_UNIT).astype(np.int64), out=prefix_sums[1:])
    return prefix_sums
