"""Columns of hours or months, in which the last value is next to the first."""

import numpy as np

from duckoutlier.expressions.nodes import Expression, floor
from duckoutlier.methods.outliers.arrays import SortedValues
from duckoutlier.numerics import Array

# The first and the last value of a month, and of an hour.
CYCLIC_RANGES = ((1, 12), (0, 23))
# At least this fraction of the rows has each of the two, unlike the extremes of a count.
MIN_END_FRACTION = 0.02


def find_periods(sorted_cells: SortedValues) -> Array:
    """Return the period of each cyclic column, and 0 for the others, as (group, column)."""
    low = sorted_cells.get_quantile(MIN_END_FRACTION)
    high = sorted_cells.get_quantile(1 - MIN_END_FRACTION)
    periods = np.zeros(low.shape)
    for first, last in CYCLIC_RANGES:
        has_both_ends = (low == first) & (high == last)
        is_bounded = (sorted_cells.get_quantile(0) == first) & (
            sorted_cells.get_quantile(1) == last
        )
        periods[has_both_ends & is_bounded] = last - first + 1
    return periods


def wrap_residuals(residuals: Expression, periods: Array | None) -> Expression:
    """Shift each of the `residuals` by whole `periods` to the nearest to 0. A period of 0 leaves
    its residual as it is."""
    if periods is None:
        return residuals
    frequencies = np.where(periods > 0, 1 / periods, 0)
    return residuals - floor(residuals * frequencies + 0.5) * periods
