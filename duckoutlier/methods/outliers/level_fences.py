"""Fences around a column that is constant, or has a few close levels, apart from scattered values.

Examples are a year, a county's latitude and an as-of date. Such a column has no spread against
which a value could be extreme.
"""

import numpy as np

from duckoutlier.methods.outliers.arrays import SortedValues
from duckoutlier.numerics import Array

# A level is a value that this number and this fraction of the rows have.
MIN_LEVEL_ROW_COUNT = 10
MIN_LEVEL_FRACTION = 0.05
# With more rows outside the levels, the levels are only the common values of a quantity.
MAX_OTHER_FRACTION = 0.2
# The levels of counts and amounts are close to 0, compared with the range of the levels.
MIN_OFFSET_IN_RANGES = 2.0
# A value within this fraction of a level is a neighbor, as the next year is, and not an error.
NEIGHBOR_FRACTION = 0.001
# A level with few decimals, such as 1.3, is a rounded measurement. A value within this many units
# of its last decimal is a neighbor too.
NEIGHBOR_DECIMAL_UNITS = 5
MAX_DECIMAL_COUNT = 2
# Errors fall on both sides of the levels and seldom repeat, unlike discounts and rare levels. So
# each side has at least this fraction of them, and no value has more.
SCATTER_FRACTION = 0.15
# Up to this number and this fraction of the values may lie on one side by chance.
MAX_ONE_SIDED_COUNT = 5
MAX_ONE_SIDED_FRACTION = 0.02


def fit_level_fences(
    sorted_cells: SortedValues, is_sampled: Array, needs_one_level: Array | bool
) -> tuple[Array, Array]:
    """Return each column's lower and upper fence, which are infinite if they do not apply.

    Args:
        sorted_cells: The cells of each group and column.
        is_sampled: (group,): whether the group has rows outside the sample. Otherwise, only a
            column that has scattered values gets fences.
        needs_one_level: (group, column): whether the values are codes, which have no order.
    """
    values, count = sorted_cells.values, sorted_cells.count
    max_distinct_count = MAX_OTHER_FRACTION * count + 1 / MIN_LEVEL_FRACTION
    if (sorted_cells.count_distinct() > max_distinct_count).all():
        return np.full(count.shape, -np.inf), np.full(count.shape, np.inf)
    run_lengths = sorted_cells.compute_run_lengths()
    min_level_count = np.maximum(MIN_LEVEL_FRACTION * count, MIN_LEVEL_ROW_COUNT)
    is_run_end = np.diff(run_lengths, append=0) <= 0
    is_level = is_run_end & (run_lengths >= min_level_count[..., None])
    other_count = count - (run_lengths * is_level).sum(2)
    has_levels = is_level.any(2) & (other_count <= MAX_OTHER_FRACTION * count)

    lowest = np.where(is_level, values, np.inf).min(2)
    highest = np.where(is_level, values, -np.inf).max(2)
    level_range, offset = highest - lowest, np.maximum(lowest, -highest)
    # 0 and 1 are the defaults of many quantities, such as a discount or a number of items.
    has_levels &= (offset > MIN_OFFSET_IN_RANGES * level_range) & (offset != 1)
    has_levels &= (level_range == 0) | np.logical_not(needs_one_level)
    margin = np.maximum(level_range, NEIGHBOR_FRACTION * offset)
    margin = np.maximum(margin, _compute_rounding_margin(lowest))
    lower, upper = lowest - margin, highest + margin

    is_below = values < lower[..., None]
    is_above = (values > upper[..., None]) & (values < np.inf)
    below_count, above_count = is_below.sum(2), is_above.sum(2)
    outside_count = below_count + above_count
    max_repeat_count = (run_lengths * (is_below | is_above)).max(2)
    is_scattered = max_repeat_count <= np.maximum(SCATTER_FRACTION * outside_count, 2)
    is_two_sided = np.minimum(below_count, above_count) > SCATTER_FRACTION * outside_count
    is_rare = outside_count <= np.minimum(MAX_ONE_SIDED_FRACTION * count, MAX_ONE_SIDED_COUNT)
    # The values of a real quantity become rarer with their distance from the levels.
    has_few_neighbors = 2 * outside_count >= other_count
    applies = has_levels & is_scattered & has_few_neighbors & (is_two_sided | is_rare)
    applies &= (outside_count > 0) | is_sampled[:, None]
    return np.where(applies, lower, -np.inf), np.where(applies, upper, np.inf)


def _compute_rounding_margin(levels: Array) -> Array:
    """Return the distance within which a value differs from each level only in the last digit."""
    margin = np.zeros(levels.shape)
    for decimal_count in range(MAX_DECIMAL_COUNT, 0, -1):
        is_rounded = np.round(levels, decimal_count) == levels
        margin[is_rounded] = NEIGHBOR_DECIMAL_UNITS * 10.0**-decimal_count
    return np.where(levels == np.floor(levels), 1, margin)
