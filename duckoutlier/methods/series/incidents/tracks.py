"""The input of episode detection: series, with what is known about each of their points."""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array


class Tolerances(NamedTuple):
    """The changes that are too small to be an incident. The arrays have shape (point,)."""

    absolute: Array
    relative: Array
    """As a fraction of the expected value."""
    sampling: Array
    """The factor on the square root of the expected value, for the noise of a count."""

    def compute_min_change(self, points: Array, expected: Array) -> Array:
        """Return the largest tolerated change of `points` from `expected`, in original units."""
        size = np.abs(expected)
        return self.absolute[points] + np.maximum(
            self.relative[points] * size, self.sampling[points] * np.sqrt(size)
        )


class Tracks(NamedTuple):
    """Finite points, sorted by time in each series. A series has at least `MIN_POINT_COUNT`."""

    series: Segments
    wall_seconds: Array
    values: Array
    tolerances: Tolerances
    is_empty: Array
    """(point,): whether the value means that there is no data."""
    min_loss: Array
    """(point,): an empty point that lacks this much starts an episode, whatever the noise."""
    noise_factor: Array
    """(point,): at least 1, and more for a statistic of unusually few rows."""
    is_fraction: Array
    """(series,)"""
    ignored_sign: Array
    """(series,): the sign of the changes that are no incident, or 0."""
    is_detailed: Array
    """(series,): whether to look for gradual changes and flat lines, besides abrupt changes."""
    p_value: Array
    """(series,): the probability that normal noise starts an episode at a point."""
