"""Each column's fences. A cell outside them is flagged, whatever the rest of its row holds.

The fences exclude extreme values, sentinel values such as 9999, and values of an invalid sign.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.coarsening import round_upward
from duckoutlier.methods.outliers.arrays import SortedValues
from duckoutlier.methods.outliers.exemptions import find_category_exemptions, find_repeated_levels
from duckoutlier.methods.outliers.gap_fences import fit_gap_fences
from duckoutlier.methods.outliers.level_fences import fit_level_fences
from duckoutlier.methods.outliers.zero_fence import fit_zero_fence
from duckoutlier.numerics import Array

# The values of the parameter `side`.
LOWER_SIDE = -1
UPPER_SIDE = 1
SECONDS_PER_YEAR = 86_400.0 * 365

# An extreme value is this many times as far from the median as the next value. Even a Pareto tail
# of index 2 has such a gap in only 1% of its samples.
MIN_EXTREME_RATIO = 10.0
# Small samples have wide gaps by chance, so this over the squared count is added to the ratio.
CHANCE_EXTREME_RATIO = 200.0
# A column with fewer values gets no fence against extreme values.
MIN_VALUE_COUNT = 4
# A larger fraction of values beyond a gap is a subgroup, unless it is one repeated value.
MAX_EXTREME_FRACTION = 0.03
# A few values are too few to be a subgroup, if they are at most the second fraction of a column.
MAX_FEW_COUNT = 8
MAX_FEW_FRACTION = 0.15
# The growth of a tail per tenfold increase in rows is measured between these tail fractions.
TAIL_GROWTH_FRACTIONS = (0.002, 0.02)

# Sentinels may fill a quarter of a column, plus a margin for sampling noise.
MAX_SENTINEL_FRACTION = 0.3
# A value with fewer repeats can only be excluded as an extreme value.
MIN_SENTINEL_REPEAT_COUNT = 3
# A frequent sentinel is negative, or lies just below a power of ten, as 97, 998 and 99.9 do.
MIN_CODE_LEADING_DIGITS = 0.97
# Any other frequent sentinel makes up this fraction of the values beyond the gap.
SOLE_SENTINEL_FRACTION = 0.75
# The gap before a sentinel, as a multiple of the range of the other values. It must be wider in a
# discrete column, where every value is repeated.
MIN_SENTINEL_GAP = 1.5
MIN_DISCRETE_SENTINEL_GAP = 8.0
MAX_DISCRETE_LEVEL_COUNT = 20
# The range of the other values omits this fraction of the values at the opposite end.
TRIMMED_FRACTION = 0.01
# The fence lies this fraction of the gap inside the sentinel.
SENTINEL_MARGIN_FRACTION = 0.01

# A nearly constant column has no spread of its own. It gets this fraction of its value, or a fixed
# spread if it holds zeros or times.
CONSTANT_SPREAD_FRACTION = 0.3
ZERO_COLUMN_SPREAD = 50.0
TIME_COLUMN_SPREAD_SECONDS = SECONDS_PER_YEAR
# New rows have later times than the sample, so a time's upper fence is extended up to this far
# past the median.
MAX_FUTURE_SECONDS = 20 * SECONDS_PER_YEAR
# Rounding moves a fence by at most these fractions of its distance from the nearest value inside
# it, and of its magnitude. The second keeps a fence that only excludes 0 close to 0.
MAX_GAP_CHANGE_FRACTION = 0.03
MAX_MAGNITUDE_CHANGE_FRACTION = 0.3


class ColumnFences(NamedTuple):
    """Inclusive bounds of shape (group, column). A bound that does not apply is infinite."""

    lower: Array
    upper: Array
    sentinels: Array | None = None
    """(group, column, side): the repeated value that each fence excludes, or infinity."""


def fit_fences(
    x: Array,
    not_null: Array,
    labels: Array,
    is_time: Array,
    row_weight: Array,
    is_exempt: Array,
    is_category: Array | bool = False,
) -> ColumnFences:
    """Fit the fences of every column.

    Args:
        x: (group, column, row): the sample, with NaN for a missing cell.
        not_null: (group, column, row): the cells that have a value.
        labels: (group, category, row): the rows' category labels.
        is_time: (column,): whether each column is a time, in seconds.
        row_weight: (group,): the number of rows of the group for each row of the sample.
        is_exempt: (group, column): the columns that are no quantities, and get no fences.
        is_category: (group, column): those of them that get fences around a single level.
    """
    fences = ColumnFences(np.full(x.shape[:2], -np.inf), np.full(x.shape[:2], np.inf))
    is_inside = not_null
    sorted_cells = SortedValues(x, is_inside)
    # Sentinels at one end widen the range against which those at the other end are measured, so
    # the search is repeated once without them.
    for _ in range(2):
        lower = _fit_sentinel_fence(sorted_cells, LOWER_SIDE)
        upper = _fit_sentinel_fence(sorted_cells, UPPER_SIDE)
        is_sentinel = is_inside & ((x < lower[..., None]) | (x > upper[..., None]))
        has_exemptions = find_category_exemptions(is_sentinel, not_null, labels).any(2)
        lower = np.where(has_exemptions, -np.inf, lower)
        upper = np.where(has_exemptions, np.inf, upper)
        lower = np.maximum(lower, np.where(is_time, -np.inf, fit_zero_fence(sorted_cells)))
        fences = ColumnFences(np.maximum(fences.lower, lower), np.minimum(fences.upper, upper))
        was_inside = is_inside
        is_inside = is_inside_fences(x, fences)
        if (was_inside == is_inside).all():
            break
        sorted_cells = SortedValues(x, is_inside)

    spread = _estimate_spread(sorted_cells, is_time)
    lower = _fit_extreme_fence(sorted_cells, LOWER_SIDE, row_weight, spread)
    upper = _fit_extreme_fence(sorted_cells, UPPER_SIDE, row_weight, spread)
    is_extreme = is_inside & ~is_inside_fences(x, ColumnFences(lower, upper))
    is_explained = _find_explained_cells(is_extreme, x, not_null, labels)
    if is_explained.any():
        offsets = np.where(is_explained, x - sorted_cells.get_quantile(0.5)[..., None], 0)
        lower = _fit_extreme_fence(
            sorted_cells, LOWER_SIDE, row_weight, np.maximum(spread, -offsets.min(2))
        )
        upper = _fit_extreme_fence(
            sorted_cells, UPPER_SIDE, row_weight, np.maximum(spread, offsets.max(2))
        )
    lower = np.maximum(fences.lower, lower)
    upper = np.minimum(fences.upper, upper)
    lower, upper = np.where(is_exempt, -np.inf, lower), np.where(is_exempt, np.inf, upper)

    gap_fences = fit_gap_fences(
        x, is_inside, sorted_cells, _compute_max_extreme_count(sorted_cells.count)
    )
    level_fences = fit_level_fences(sorted_cells, row_weight > 1, is_category)
    for (narrow_lower, narrow_upper), is_allowed in (
        (gap_fences, ~is_exempt & ~is_time),
        (level_fences, ~is_exempt | is_category),
    ):
        if np.isinf(narrow_upper).all():
            continue
        is_beyond = is_inside & ~is_inside_fences(x, ColumnFences(narrow_lower, narrow_upper))
        applies = is_allowed & ~_find_explained_cells(is_beyond, x, not_null, labels).any(2)
        lower = np.where(applies, np.maximum(lower, narrow_lower), lower)
        upper = np.where(applies, np.minimum(upper, narrow_upper), upper)

    if is_time.any():
        first_excluded = np.where(x > upper[..., None], x, np.inf).min(2)
        extended = np.minimum(
            sorted_cells.get_quantile(0.5) + MAX_FUTURE_SECONDS, first_excluded - 1
        )
        upper = np.where(is_time, np.maximum(upper, extended), upper)
    fences = ColumnFences(_coarsen_lower_fence(lower, x), -_coarsen_lower_fence(-upper, -x))
    return fences._replace(sentinels=_find_sentinels(x, fences))


def _find_explained_cells(is_extreme: Array, x: Array, not_null: Array, labels: Array) -> Array:
    """Return a mask of the extreme cells that are typical of a category, or are a rare level."""
    return find_category_exemptions(is_extreme, not_null, labels) | find_repeated_levels(
        is_extreme, x, not_null
    )


def _compute_max_extreme_count(value_count: Array) -> Array:
    """Return how many values beyond a gap may be errors, and not a subgroup."""
    few_count = np.clip(MAX_FEW_FRACTION * value_count, 1, MAX_FEW_COUNT)
    return np.maximum(MAX_EXTREME_FRACTION * value_count, few_count)


def _find_sentinels(x: Array, fences: ColumnFences) -> Array:
    """Return the value that most cells beyond each fence have, as (group, column, side), or
    infinity if there is none."""
    sentinels = np.full((*x.shape[:2], 2), np.inf)
    for side, is_beyond in enumerate((x < fences.lower[..., None], x > fences.upper[..., None])):
        selected = np.nonzero(is_beyond.sum(2) >= MIN_SENTINEL_REPEAT_COUNT)
        beyond = SortedValues(x[selected], is_beyond[selected])
        median = beyond.get_quantile(0.5)
        repeat_count = (beyond.values == median[:, None]).sum(1)
        is_sentinel = repeat_count >= np.maximum(beyond.count / 2, MIN_SENTINEL_REPEAT_COUNT)
        sentinels[..., side][selected] = np.where(is_sentinel, median, np.inf)
    return sentinels


def _coarsen_lower_fence(fence: Array, x: Array) -> Array:
    """Round `fence` up without passing a value of `x`. An exact fence is a simple function of the
    outermost value inside it, so a stored model would reveal that value."""
    gap = np.where(x >= fence[..., None], x, np.inf).min(2) - fence
    max_change = np.minimum(
        MAX_GAP_CHANGE_FRACTION * gap, MAX_MAGNITUDE_CHANGE_FRACTION * np.abs(fence)
    )
    return round_upward(fence, max_change)


def is_inside_fences(x: Array, fences: ColumnFences) -> Array:
    """Return whether each cell of `x` lies inside its column's fences. NaN does not."""
    return (x >= fences.lower[..., None]) & (x <= fences.upper[..., None])


def _get_tail_values(sorted_cells: SortedValues, side: int, count: float) -> Array:
    """Return the outermost `count` values on one `side` and a few more, in order from
    the outside in."""
    ranks = np.arange(int(count) + 3)[None, None]
    if side == UPPER_SIDE:
        ranks = sorted_cells.count[..., None] - 1 - ranks
    return sorted_cells.take_ranks(ranks)


def _count_values_beyond_gap(is_gap: Array) -> Array:
    """Return the number of tail values beyond the innermost gap, or 0, as (group, column, 1).

    `is_gap[..., k]` tells whether there is a gap between the tail values k and k + 1.
    """
    return (is_gap * np.arange(1, is_gap.shape[2] + 1)).max(2, keepdims=True)


def _fit_sentinel_fence(sorted_cells: SortedValues, side: int) -> Array:
    """Return the fence on one `side` that excludes a value which is repeated, far from the other
    values, and of a different magnitude. It is infinite if there is no such value."""
    # After multiplying by `side`, the tail is descending on either side.
    tail = side * _get_tail_values(
        sorted_cells, side, MAX_SENTINEL_FRACTION * sorted_cells.count.max()
    )
    outer, inner = tail[..., :-1], tail[..., 1:]
    beyond_counts = np.arange(1, tail.shape[2])

    # The repeats need only be a quarter of the values beyond the gap, so that other invalid values
    # may lie further out.
    repeat_counts = np.maximum(beyond_counts // 4, MIN_SENTINEL_REPEAT_COUNT)
    first_repeat = tail[..., np.maximum(beyond_counts - repeat_counts, 0)]
    is_repeated = (beyond_counts >= repeat_counts) & (first_repeat == outer)

    opposite_end = (
        side * sorted_cells.get_quantile(0.5 - (0.5 - TRIMMED_FRACTION) * side)[..., None]
    )
    other_range = inner - opposite_end
    is_continuous = sorted_cells.count_distinct() > MAX_DISCRETE_LEVEL_COUNT
    gap_factor = np.where(is_continuous, MIN_SENTINEL_GAP, MIN_DISCRETE_SENTINEL_GAP)[..., None]
    min_gap = np.maximum(gap_factor * other_range, np.minimum(abs(outer), abs(inner)))
    is_separated = (other_range > 0) & (outer - inner > min_gap)

    # Many rows beyond a gap are usually valid, as zeros and the upper mode of a skewed column are.
    # They are sentinels if they look like a code, or share one value that no skew explains.
    is_dominant = (
        tail[..., beyond_counts - np.ceil(SOLE_SENTINEL_FRACTION * beyond_counts).astype(np.intp)]
        == outer
    )
    median = side * sorted_cells.get_quantile(0.5)[..., None]
    is_beyond_skew = (side == LOWER_SIDE) | (outer * median > inner * inner) | (opposite_end < 0)
    leading_digits = abs(outer) / 10 ** np.ceil(np.log10(abs(outer) + 0.5))
    is_code = (side * outer < 0) | (leading_digits >= MIN_CODE_LEADING_DIGITS)
    may_be_frequent = (outer != 0) & (is_code | (is_dominant & is_beyond_skew))
    max_fraction = np.where(may_be_frequent, MAX_SENTINEL_FRACTION, MAX_EXTREME_FRACTION)
    is_minority = beyond_counts <= max_fraction * sorted_cells.count[..., None]

    excluded_count = _count_values_beyond_gap(is_repeated & is_separated & is_minority)
    sentinel = np.take_along_axis(tail, np.maximum(excluded_count - 1, 0), 2)
    outermost_valid = np.take_along_axis(tail, excluded_count, 2)
    fence = sentinel - (sentinel - outermost_valid) * SENTINEL_MARGIN_FRACTION
    return side * np.where(excluded_count > 0, fence, np.inf)[..., 0]


def _fit_extreme_fence(
    sorted_cells: SortedValues, side: int, row_weight: Array, min_deviation: Array
) -> Array:
    """Return the fence on one `side` that excludes extreme values.

    Its deviation from the median is a multiple of that of the last value before the innermost gap,
    or of the outermost value if there is no gap. Deviations up to `min_deviation`, which has
    shape (group, column), are known to be valid.
    """
    median, value_count = sorted_cells.get_quantile(0.5), sorted_cells.count
    max_extreme_count = _compute_max_extreme_count(value_count)
    tail = _get_tail_values(sorted_cells, side, max_extreme_count.max())
    deviations = np.maximum(side * (tail - median[..., None]), min_deviation[..., None])

    # The rows outside the sample extend further. The tail is extrapolated at half of the growth
    # rate that the sample shows.
    ranks = (value_count[..., None] * np.array(TAIL_GROWTH_FRACTIONS)).astype(np.intp)
    far, near = np.moveaxis(np.take_along_axis(deviations, ranks, 2), 2, 0)
    growth = np.minimum(far / near, MIN_EXTREME_RATIO) ** (np.log10(row_weight)[:, None] / 2)
    ratio = (MIN_EXTREME_RATIO + CHANCE_EXTREME_RATIO / np.maximum(value_count, 1) ** 2) * growth

    is_gap = deviations[..., :-1] > ratio[..., None] * deviations[..., 1:]
    is_minority = np.arange(1, deviations.shape[2]) <= max_extreme_count[..., None]
    excluded_count = _count_values_beyond_gap(is_gap & is_minority)
    max_deviation = ratio * np.take_along_axis(deviations, excluded_count, 2)[..., 0]
    return np.where(value_count >= MIN_VALUE_COUNT, median + side * max_deviation, side * np.inf)


def _estimate_spread(sorted_cells: SortedValues, is_time: Array) -> Array:
    """Return the median of the nonzero absolute deviations from the median.

    If at most `MAX_EXTREME_FRACTION` of the values deviate, they may all be errors, and the column
    gets the default spread of a constant column.
    """
    median = sorted_cells.get_quantile(0.5)
    deviations = np.abs(sorted_cells.values - median[..., None])
    nonzero = SortedValues(deviations, (deviations > 0) & (deviations < np.inf))
    median_deviation = nonzero.take_ranks((nonzero.count[..., None] - 1) // 2)[..., 0]
    zero_default = np.where(nonzero.count > 1, median_deviation, ZERO_COLUMN_SPREAD)
    default = np.where(median == 0, zero_default, CONSTANT_SPREAD_FRACTION * np.abs(median))
    default = np.where(is_time, TIME_COLUMN_SPREAD_SECONDS, default)
    max_extreme_count = np.maximum(MAX_EXTREME_FRACTION * sorted_cells.count, 1)
    return np.where(nonzero.count > max_extreme_count, median_deviation, default)
