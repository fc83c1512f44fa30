"""The lower fence at zero. A missing amount is often recorded as 0 or as a negative number."""

import numpy as np

from duckoutlier.methods.outliers.arrays import SortedValues
from duckoutlier.numerics import Array

# A larger fraction of negative values or zeros is valid, as refunds are, unless it is a sentinel.
MAX_INVALID_FRACTION = 0.01
MAX_SENTINEL_FRACTION = 0.3
MIN_SENTINEL_REPEAT_COUNT = 3
# A negative value with this many repeats is a sentinel if it is the only negative value.
MIN_SOLE_SENTINEL_REPEAT_COUNT = 10
# The density just above zero is measured over this many values for each possibly invalid one.
NEIGHBORS_PER_INVALID_VALUE = 10
# An invalid value's distance from the smallest positive value is this many times the range of
# those neighbors.
MIN_GAP_RATIO = 2.5
# A fence that excludes 0 lies at this fraction of the smallest positive value.
POSITIVE_FENCE_FRACTION = 1e-9
# A column is right-skewed, as amounts are, if its 99th percentile exceeds this many medians.
MIN_SKEW_RATIO = 2.5
# A column with fewer distinct values is a rating scale, on which -1 and 0 are ordinary levels.
MIN_DISTINCT_COUNT = 6
# Fewer values cannot show that a sign is rare.
MIN_VALUE_COUNT = 50
# Zero is no natural value of a column if this quantile lies this many resolutions above it.
SMALL_VALUE_QUANTILE = 0.02
MIN_SMALL_VALUE_RESOLUTIONS = 5
# A uniform scale has 5 values within that many resolutions for each 0.
MAX_NEAR_VALUES_PER_ZERO = 2


def fit_zero_fence(sorted_cells: SortedValues) -> Array:
    """Return each column's lower fence, as (group, column).

    It is 0 if negative values are invalid, slightly above 0 if zeros are invalid too, and
    otherwise minus infinity.
    """
    negative_count = (sorted_cells.values < 0).sum(2)
    nonpositive_count = (sorted_cells.values <= 0).sum(2)
    max_invalid_count = np.maximum(MAX_INVALID_FRACTION * sorted_cells.count, 1)
    has_enough_values = sorted_cells.count >= MIN_VALUE_COUNT
    is_skewed = sorted_cells.get_quantile(0.99) > MIN_SKEW_RATIO * sorted_cells.get_quantile(0.5)

    def get_value(rank: Array) -> Array:
        return sorted_cells.take_ranks(rank[..., None])[..., 0]

    def get_last_neighbor(invalid_count: Array) -> Array:
        return get_value(invalid_count + NEIGHBORS_PER_INVALID_VALUE * np.maximum(invalid_count, 1))

    max_negative = get_value(negative_count - 1)
    min_positive = get_value(nonpositive_count)
    # The values of a skewed column are closer together near zero than elsewhere.
    next_positive = get_value((sorted_cells.values <= min_positive[..., None]).sum(2))
    resolution = np.minimum(sorted_cells.median_gap, next_positive - min_positive)

    # Rare negative values are invalid if the density drops sharply below zero, or if a gap
    # separates them from the positive values.
    nonnegative_range = get_last_neighbor(negative_count)
    has_density_drop = nonnegative_range < -max_negative
    positive_range = get_value(nonpositive_count + NEIGHBORS_PER_INVALID_VALUE) - min_positive
    min_gap = np.where(is_skewed, 1, MIN_GAP_RATIO) * np.maximum(positive_range, resolution)
    has_gap = min_positive - max_negative > min_gap
    # Without negative values in the sample, skew or repeated zeros show that 0 is a bound.
    excludes_negatives = np.where(
        negative_count > 0, has_density_drop | has_gap, is_skewed | (nonnegative_range == 0)
    )
    excludes_negatives &= (negative_count <= max_invalid_count) & has_enough_values
    excludes_negatives |= _is_sentinel(
        sorted_cells, max_negative, negative_count, nonpositive_count - negative_count
    )

    # The gap is at least the resolution, because in counts that start at 1, zero is plausible.
    neighbor_range = get_last_neighbor(nonpositive_count) - min_positive
    excludes_zero = min_positive > MIN_GAP_RATIO * np.maximum(neighbor_range, resolution)
    excludes_zero &= (nonpositive_count <= max_invalid_count) & has_enough_values

    fence = np.where(excludes_negatives, 0, -np.inf)
    fence = np.where(excludes_zero, min_positive * POSITIVE_FENCE_FRACTION, fence)
    return np.where(sorted_cells.count_distinct() >= MIN_DISTINCT_COUNT, fence, -np.inf)


def find_columns_with_rare_zeros(sorted_cells: SortedValues) -> Array:
    """Return a (group, column) mask of the columns that are nearly always positive, and are not
    counts that come close to 0."""
    small_value = sorted_cells.get_quantile(SMALL_VALUE_QUANTILE)
    # 0 is an ordinary end of the scale if the next values are close, and about as frequent.
    zero_count = (sorted_cells.values == 0).sum(2)
    near_limit = MIN_SMALL_VALUE_RESOLUTIONS * sorted_cells.median_gap * (1 + 1e-9)
    near_count = (sorted_cells.values <= near_limit[..., None]).sum(2) - zero_count
    return (
        (near_count <= zero_count * MAX_NEAR_VALUES_PER_ZERO)
        & (small_value > MIN_SMALL_VALUE_RESOLUTIONS * sorted_cells.median_gap)
        & (sorted_cells.count >= MIN_VALUE_COUNT)
        & (sorted_cells.get_quantile(0) >= 0)
    )


def _is_sentinel(
    sorted_cells: SortedValues, max_negative: Array, negative_count: Array, zero_count: Array
) -> Array:
    """Return whether `max_negative`, the negative value nearest to 0, encodes a missing value.

    On a scale that continues below zero, -1 would be rarer than 0, and -2 would occur too.
    """
    repeat_count = (sorted_cells.values == max_negative[..., None]).sum(2)
    is_sole = (repeat_count == negative_count) & (repeat_count >= MIN_SOLE_SENTINEL_REPEAT_COUNT)
    min_spike_count = np.maximum(negative_count / 2, MIN_SENTINEL_REPEAT_COUNT)
    is_spike = (repeat_count > zero_count) & (repeat_count >= min_spike_count)
    is_negative_integer = (max_negative < 0) & (max_negative == np.floor(max_negative))
    is_minority = negative_count <= MAX_SENTINEL_FRACTION * sorted_cells.count
    return (is_sole | is_spike) & is_negative_integer & is_minority
