"""Exemptions for extreme values that are valid: those of a subgroup, and a column's rare levels."""

import numpy as np

from duckoutlier.methods.outliers.arrays import SortedValues, sum_by_index
from duckoutlier.methods.outliers.categories import (
    MAX_LEVEL_COUNT,
    MIN_LEVEL_ROW_COUNT,
    rank_by_frequency,
)
from duckoutlier.numerics import Array

# A category's level exempts its extreme values if at least this fraction of its rows have one.
MIN_EXTREME_FRACTION = 0.8
# A value is a level of its column if at least this number and this fraction of the rows have it.
MIN_REPEAT_COUNT = 8
MIN_REPEAT_FRACTION = 0.002
# Within this factor of the median, a value has the same magnitude as the others.
MAX_MEDIAN_RATIO = 3.0


def find_category_exemptions(is_extreme: Array, not_null: Array, labels: Array) -> Array:
    """Return a mask of the extreme cells that are typical of one of their row's levels, as long
    flights are of the destination Honolulu.

    Args:
        is_extreme: (group, column, row): the cells that may be exempted.
        not_null: (group, column, row): the cells that count towards the size of a level.
        labels: (group, category, row): the rows' category labels. Label 0 exempts nothing.
    """
    is_exempt = np.zeros(is_extreme.shape, bool)
    groups, columns = np.nonzero(is_extreme.sum(2) >= MIN_LEVEL_ROW_COUNT)
    is_extreme, not_null = is_extreme[groups, columns], not_null[groups, columns]
    for category_labels in labels[groups].swapaxes(0, 1):
        extreme_counts = sum_by_index(category_labels, is_extreme * 1.0, MAX_LEVEL_COUNT + 1)
        row_counts = sum_by_index(category_labels, not_null * 1.0, MAX_LEVEL_COUNT + 1)
        is_typical = extreme_counts >= np.maximum(
            MIN_LEVEL_ROW_COUNT, MIN_EXTREME_FRACTION * row_counts
        )
        is_typical[:, 0] = False
        in_typical_level = np.take_along_axis(is_typical, category_labels, 1)
        is_exempt[groups, columns] |= is_extreme & in_typical_level
    return is_exempt


def find_repeated_levels(is_extreme: Array, x: Array, not_null: Array) -> Array:
    """Return a mask of the extreme cells whose value is a level of the column.

    Such a value is repeated, unlike a random error, and has the magnitude of the other values,
    unlike a sentinel. All arrays have shape (group, column, row).
    """
    is_level = np.zeros(is_extreme.shape, bool)
    min_counts = np.maximum(MIN_REPEAT_COUNT, MIN_REPEAT_FRACTION * not_null.sum(2))
    groups, columns = np.nonzero(is_extreme.sum(2) >= min_counts)
    if not len(groups):
        return is_level
    values = x[groups, columns]
    medians = SortedValues(values, not_null[groups, columns]).get_quantile(0.5)
    # The extreme cells are moved to the front, so that only they are ranked.
    extreme_count = is_extreme[groups, columns].sum(1).max()
    rows = np.argsort(~is_extreme[groups, columns], kind="stable")[:, :extreme_count]
    cells = groups[:, None], columns[:, None], rows
    _, counts, ranks = rank_by_frequency(np.where(is_extreme[cells], x[cells], np.nan))
    level_count = (counts >= min_counts[groups, columns][:, None]).sum(1)
    is_repeated = (ranks >= 0) & (ranks < level_count[:, None])
    ratios = x[cells] / medians[:, None]
    has_same_magnitude = (ratios < MAX_MEDIAN_RATIO) & (ratios > 1 / MAX_MEDIAN_RATIO)
    is_level[cells] = is_repeated & has_same_magnitude
    return is_level
