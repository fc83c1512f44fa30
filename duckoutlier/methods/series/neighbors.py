"""Leave-one-out window statistics: medians, maxima and means of each point's neighbors."""

from functools import cache, reduce

import numpy as np

from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

MAX_RADIUS = 8
"""The most neighbors on each side. It must be even, for the padding in `compute_medians`."""


class Neighbors:
    """For each point, the nearest other points of its series that have the same label.

    The values are copied to a buffer in which each sequence of neighbors is contiguous, with
    `MAX_RADIUS` padding entries on both sides. The neighbors of all points at one lag are then a
    slice of that buffer.

    Attributes:
        count_before: The number of earlier points with the same series and label, (point,).
        count_after: The number of later ones, (point,).
    """

    def __init__(self, series: Segments, labels: Array | None = None) -> None:
        """Index the neighbors by `labels`, which are non-negative integers, or by series alone."""
        self.count_before = series.count_before
        self.count_after = series.count_after
        sequences = series
        if labels is None:
            self._positions = series.point_indices + MAX_RADIUS * series.segment_ids
        else:
            # numpy uses a radix sort for small integer types.
            order = np.argsort(labels.astype(np.min_scalar_type(labels.max())), kind="stable")
            sequences = Segments.from_labels(labels[order], series.segment_ids[order])
            inverse_order = np.empty_like(order)
            inverse_order[order] = series.point_indices
            self._positions = inverse_order + MAX_RADIUS * sequences.segment_ids[inverse_order]
            self.count_before = sequences.count_before[inverse_order]
            self.count_after = sequences.count_after[inverse_order]
        # Unlike these indices, `_positions` does not count the padding at the buffer's start.
        boundaries = np.append(0, sequences.last_indices + 1)
        padding_starts = boundaries + MAX_RADIUS * np.arange(len(boundaries))
        self._padding_indices = padding_starts[:, None] + np.arange(MAX_RADIUS)
        self._buffer_size = padding_starts[-1] + MAX_RADIUS

    def _make_lagged_views(self, values: Array, padding: Array | float, radius: int) -> list[Array]:
        """Return the buffer at the lags -1, 1, -2, 2, ..., each to be indexed by `_positions`."""
        buffer = np.empty(self._buffer_size, np.float32)
        buffer[self._padding_indices] = padding
        buffer[MAX_RADIUS:][self._positions] = values
        lags = (sign * lag for lag in range(1, radius + 1) for sign in (-1, 1))
        return [buffer[MAX_RADIUS + lag : self._buffer_size - MAX_RADIUS + lag] for lag in lags]

    def compute_medians(self, values: Array, radius: int) -> tuple[Array, Array]:
        """Return the lower and upper median of up to `radius` neighbors on each side.

        Both are 0 for a point without neighbors.

        >>> neighbors = Neighbors(Segments(np.array([4])))
        >>> neighbors.compute_medians(np.array([1, 9, 3, 4]), 2)[0].tolist()
        [3.0, 3.0, 4.0, 3.0]
        """
        # Missing neighbors are infinities of alternating sign, so a pair leaves the median as is.
        lagged = self._make_lagged_views(values, np.resize([np.inf, -np.inf], MAX_RADIUS), radius)
        for i, j in _build_sorting_network(len(lagged)):
            lagged[i], lagged[j] = (
                np.minimum(lagged[i], lagged[j]),
                np.maximum(lagged[i], lagged[j]),
            )
        low = lagged[radius - 1][self._positions]
        high = lagged[radius][self._positions]

        # With an unpaired infinity the neighbor count is odd, so only one of the two is the median.
        near_end = np.flatnonzero((self.count_before < radius) | (self.count_after < radius))
        count_before, count_after = self.count_before[near_end], self.count_after[near_end]
        unpaired_sign = (
            np.maximum(radius - count_after, 0) % 2 - np.maximum(radius - count_before, 0) % 2
        )
        with_positive_infinity = near_end[unpaired_sign > 0]
        with_negative_infinity = near_end[unpaired_sign < 0]
        isolated = near_end[count_before + count_after == 0]
        high[with_positive_infinity] = low[with_positive_infinity]
        low[with_negative_infinity] = high[with_negative_infinity]
        low[isolated] = high[isolated] = 0
        return low, high

    def find_previous_indices(self) -> Array:
        """Return the index of each point's nearest earlier neighbor, or 0 if it has none."""
        indices = np.zeros(self._buffer_size, np.int64)
        indices[self._positions + 1] = np.arange(len(self._positions))
        return indices[self._positions]

    def compute_maxima(self, values: Array, radius: int) -> Array:
        """Return the maximum of the non-negative `values` of `radius` neighbors on each side."""
        return reduce(np.maximum, self._make_lagged_views(values, 0, radius))[self._positions]

    def compute_weighted_means(self, values: Array, decay: float) -> Array:
        """Return the exponentially weighted mean of `MAX_RADIUS` neighbors on each side.

        The neighbor at lag k has weight `decay` ** (k - 1). Without neighbors, the mean is 0.
        """
        lagged = self._make_lagged_views(values, 0, MAX_RADIUS)
        sums: Array = np.zeros_like(lagged[0])
        # Horner's scheme, from the largest lag to the smallest.
        for earlier, later in zip(lagged[-2::-2], lagged[::-2], strict=True):
            sums = sums * np.float32(decay) + earlier + later
        weight_sums = np.append(0, np.cumsum(decay ** np.arange(MAX_RADIUS))).astype(np.float32)
        total_weight = weight_sums.take(self.count_before, mode="clip")
        total_weight += weight_sums.take(self.count_after, mode="clip")
        return sums[self._positions] / np.maximum(total_weight, 1)


@cache
def _build_sorting_network(size: int) -> list[tuple[int, int]]:
    """Return the comparator pairs of Batcher's merge exchange (Knuth's algorithm 5.2.2M).

    A network of whole-array operations is faster than numpy's sort of many short rows.
    """
    pairs: list[tuple[int, int]] = []
    powers = [1 << k for k in reversed(range((size - 1).bit_length()))]
    for p in powers:
        for distance, bit in [(p, 0), *((q - p, p) for q in powers if q > p)]:
            pairs += [(i, i + distance) for i in range(size - distance) if i & p == bit]
    return pairs
