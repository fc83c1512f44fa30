"""Fences in a wide gap that separates a few values from a symmetric, light-tailed rest.

A small sample cannot show how heavy its tails are, and its outliers widen the fitted tails. A gap
does not depend on either: under a tail of index a, the largest deviation exceeds r times the next
with a probability of r ** -a (Renyi 1953).
"""

import numpy as np

from duckoutlier.methods.outliers.arrays import SortedValues, compute_weighted_mean
from duckoutlier.numerics import Array, ensure_positive

# The ratio of the deviations on the two sides of the gap. Small samples have wide gaps by chance,
# so the second constant over the count is added.
MIN_GAP_RATIO = 1.6
CHANCE_GAP_RATIO = 60.0
# The values beyond the gap are at least this many standard deviations of the rest from its median.
MIN_Z_SCORE = 7.0
# The 95% quantile of the Jarque-Bera statistic of a normal sample.
MAX_JARQUE_BERA = 6.0
# Rows are a subgroup if their mean in another column is off by this many standard errors.
MIN_SUBGROUP_Z_SCORE = 3.5


def fit_gap_fences(
    x: Array, is_valid: Array, sorted_cells: SortedValues, max_outlier_count: Array
) -> tuple[Array, Array]:
    """Return each column's lower and upper fence. They are infinite unless a gap separates up to
    `max_outlier_count` values, which has shape (group, column). `x` holds the sample, and
    `sorted_cells` its cells in the mask `is_valid`."""
    median, count = sorted_cells.get_quantile(0.5), sorted_cells.count
    ranks = np.arange(int(max_outlier_count.max()) + 1)[None, None]
    # With few values, the two ends overlap, so each keeps only its own side of the median.
    below = median[..., None] - sorted_cells.take_ranks(ranks)
    above = sorted_cells.take_ranks(count[..., None] - 1 - ranks) - median[..., None]
    descending = -np.sort(-np.concatenate([below, above], 2))[..., : ranks.size]
    # A discrete value stands for an interval, so a gap must exceed the resolution too.
    outer = descending[..., :-1]
    inner = descending[..., 1:] + sorted_cells.median_gap[..., None] / 2
    ratio = MIN_GAP_RATIO + CHANCE_GAP_RATIO / np.maximum(count, 1)
    is_gap = (outer > ratio[..., None] * inner) & (descending[..., 1:] > 0)
    is_gap &= ranks[..., 1:] <= max_outlier_count[..., None]
    limit = np.where(is_gap, np.sqrt(outer) * np.sqrt(inner), np.inf).min(2)

    groups, columns = has_gap = np.nonzero(limit < np.inf)
    # These are in units of the limit, so the rest lies between -1 and 1.
    z = (np.where(is_valid[has_gap], x[has_gap], np.nan) - median[has_gap][:, None]) / limit[
        has_gap
    ][:, None]
    is_rest, is_beyond = np.abs(z) <= 1, np.abs(z) > 1
    rest = _standardize(z, is_rest)
    deviation = np.sqrt(compute_weighted_mean(np.where(is_rest, z, 0) ** 2, is_rest))
    is_far = np.where(is_beyond, np.abs(z), np.inf).min(1) > MIN_Z_SCORE * deviation
    squares = rest * rest
    skewness = compute_weighted_mean(squares * rest, is_rest)
    kurtosis = compute_weighted_mean(squares * squares, is_rest)
    # A light tail is no reason to doubt the gap, so only a positive excess kurtosis counts.
    jarque_bera = is_rest.sum(1) / 6 * (skewness**2 + np.maximum(kurtosis - 3, 0) ** 2 / 4)

    applies = is_far & (jarque_bera < MAX_JARQUE_BERA)

    may_be_subgroup = applies & (is_beyond.sum(1) > 1)
    applies[may_be_subgroup] = ~_is_subgroup(
        x, is_valid, groups[may_be_subgroup], columns[may_be_subgroup], is_beyond[may_be_subgroup]
    )
    limit[has_gap] = np.where(applies, limit[has_gap], np.inf)
    return median - limit, median + limit


def _is_subgroup(
    x: Array, is_valid: Array, groups: Array, columns: Array, is_beyond: Array
) -> Array:
    """Return whether the rows beyond each gap are also shifted in another column of `x`.

    `groups` and `columns` locate the gaps, and `is_beyond` has shape (gap, row).
    """
    distinct_groups, group_indices = np.unique(groups, return_inverse=True)
    z = _standardize(x[distinct_groups], is_valid[distinct_groups])
    shifts = np.abs(z[group_indices] @ is_beyond[..., None])[..., 0]
    shifts[np.arange(len(groups)), columns] = 0
    return shifts.max(1) > MIN_SUBGROUP_Z_SCORE * np.sqrt(is_beyond.sum(1))


def _standardize(x: Array, mask: Array) -> Array:
    """Return the z-scores of the masked `x` along the last axis, and 0 for the other values."""
    x = np.where(mask, x, 0)
    centered = (x - compute_weighted_mean(x, mask)[..., None]) * mask
    deviation = np.sqrt(compute_weighted_mean(centered**2, mask))
    return centered / ensure_positive(deviation)[..., None]
