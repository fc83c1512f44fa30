"""Exact quantiles by linear interpolation (R's type 7).

A quantile of a long column is selected without a sort. A random sample gives a bracket, which is a
pair of bounds that almost surely contains the quantile. It then suffices to count the values below
the bracket, and to select among those inside it.
"""

from collections.abc import Sequence

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.numerics.order_statistics import OrderStatistics

# Standard errors on each side of a sample quantile: a bracket misses about once in 5 million.
BRACKET_MARGIN = 5.2
# From this many rows, brackets or partitioning are faster than one vectorized sort.
MIN_SELECTION_ROWS = 8192


def compute_exact_quantiles(values: Array, count: Array, levels: Sequence[float]) -> Array:
    """Return the quantiles at `levels`, as (group, level, column).

    Args:
        values: Shape (group, column, row). Entries to ignore are NaN or positive infinity.
        count: The number of other entries, (group,) or (group, column).

    >>> values = np.array([[[4.0, 1.0, np.inf, 2.0, 3.0]]])
    >>> compute_exact_quantiles(values, np.array([4]), [0.25, 0.5])
    array([[[1.75],
            [2.5 ]]])
    """
    group_count, column_count, row_count = values.shape
    count = count.reshape(group_count, -1)
    use_selection = group_count == 1 and row_count >= MIN_SELECTION_ROWS
    if use_selection and (count == row_count).all():
        bracketed = _compute_bracketed_quantiles(values[0], levels)
        if not np.isnan(bracketed).any():
            return bracketed[None]
    lower_ranks, upper_ranks, fraction = _compute_ranks(count, levels)
    ranks = np.concatenate([lower_ranks, upper_ranks], axis=2)
    if use_selection:
        ranks = np.broadcast_to(ranks[0], (column_count, ranks.shape[2]))
        selected = np.array([list(map(_select_ranks, values[0], ranks))])
    else:
        selected = OrderStatistics(values.copy(), count).take_ranks(ranks)
    lower, upper = np.split(selected, 2, axis=2)
    return _interpolate_values(lower, upper, fraction).swapaxes(1, 2)


def compute_masked_quantiles(values: Array, mask: Array, levels: Sequence[float]) -> Array:
    """Return `compute_exact_quantiles` of the rows in `mask`, which has shape (group, row)."""
    return compute_exact_quantiles(np.where(mask[:, None], values, np.inf), mask.sum(1), levels)


def compute_brackets(sample: Array, levels: Sequence[float]) -> tuple[Array, Array, Array]:
    """Return bounds that almost surely contain the population quantiles at `levels`.

    Args:
        sample: A random sample, (column, row). NaN is ignored.

    Returns:
        The lower and the upper bounds, each as (level, column), and for each column whether any
        of its bounds occurs more than once in the sample.
    """
    sample_size = (~np.isnan(sample)).sum(1, keepdims=True)
    level = np.asarray(levels)
    expected_rank = sample_size * level
    margin = BRACKET_MARGIN * np.sqrt(expected_rank * (1 - level)) + 1
    ranks = np.hstack([expected_rank - margin, expected_rank + margin]).astype(np.intp)
    # A bound beyond the sample's range is infinite. With two infinities on each side, it also
    # counts as tied.
    padded = np.pad(sample, ((0, 0), (2, 2)), constant_values=(-np.inf, np.inf))
    bounds = np.array(list(map(_select_ranks, padded, np.clip(ranks + 2, 1, sample_size + 2))))
    has_tied_bound = (np.count_nonzero(padded[:, None] == bounds[..., None], axis=2) > 1).any(1)
    lower_bounds, upper_bounds = np.split(bounds.T, 2)
    return lower_bounds, upper_bounds, has_tied_bound


def compute_bracket_fraction(sample_size: Array) -> Array:
    """Return the largest expected fraction of the values inside a bracket from such a sample."""
    return BRACKET_MARGIN / np.sqrt(sample_size)


def narrow_bracket(bounds: Array, sample: Array, expected_rank: float) -> tuple[float, float]:
    """Return a narrower bracket within `bounds`.

    Args:
        sample: A second random sample of the column, sorted.
        expected_rank: The expected number of its values between the lower bound and the quantile.
    """
    low, high = bounds
    inside = np.concatenate([[low], sample[(sample > low) & (sample < high)], [high]])
    margin = BRACKET_MARGIN * np.sqrt(max(expected_rank, 0)) + 10
    lower_index = int(np.clip(expected_rank - margin, 0, len(inside) - 2))
    upper_index = int(np.clip(expected_rank + margin, 1, len(inside) - 1))
    return inside[lower_index], inside[upper_index]


def select_from_bracket(
    count: Array | int,
    level: float,
    bounds: tuple[float, float],
    bound_counts: tuple[float, float, float],
    collected: Array,
) -> float:
    """Return the exact quantile at `level`, or NaN if it lies outside `bounds`.

    Args:
        count: The number of values in the whole column.
        bounds: The bracket, (low, high).
        bound_counts: The numbers of values < low, <= low and <= high. The first and the last may
            be NaN: they only matter if a bound is a tied value.
        collected: At least all values that are strictly between the bounds.
    """
    low, high = bounds
    below_low, up_to_low, up_to_high = bound_counts
    inside = collected.compress((collected > low) & (collected < high))
    lower_rank, upper_rank, fraction = _compute_ranks(np.array(count), [level])
    ranks = np.concatenate([lower_rank, upper_rank])
    low_or_missed = np.where(ranks >= below_low, low, np.nan)
    selected = np.select([ranks < up_to_low, ranks < up_to_high], [low_or_missed, high], np.nan)
    is_inside = (ranks >= up_to_low) & (ranks < up_to_low + len(inside))
    selected[is_inside] = _select_ranks(inside, ranks[is_inside] - int(up_to_low))
    return _interpolate_values(selected[0], selected[1], fraction)[0]


def _compute_bracketed_quantiles(columns: Array, levels: Sequence[float]) -> Array:
    """Return the quantiles of (column, row) as (level, column), with NaN if a bracket misses."""
    row_count = columns.shape[1]
    sampled_rows = np.random.default_rng(0).integers(row_count, size=int(row_count ** (2 / 3)))
    lower_bounds, upper_bounds, _ = compute_brackets(columns[:, sampled_rows], levels)
    result = np.empty(lower_bounds.shape)
    for j, column in enumerate(columns):
        for k, level in enumerate(levels):
            low, high = lower_bounds[k, j], upper_bounds[k, j]
            bound_counts = (
                float(np.count_nonzero(column < low)),
                float(np.count_nonzero(column <= low)),
                float(np.count_nonzero(column <= high)),
            )
            result[k, j] = select_from_bracket(row_count, level, (low, high), bound_counts, column)
    return result


def _compute_ranks(count: Array, levels: Sequence[float]) -> tuple[Array, Array, Array]:
    """Return the ranks below and above each quantile, and the interpolation fraction."""
    position = np.maximum(count - 1, 0)[..., None] * np.asarray(levels)
    lower_rank = np.floor(position).astype(np.intp)
    return lower_rank, np.ceil(position).astype(np.intp), position - lower_rank


def _interpolate_values(lower: Array, upper: Array, fraction: Array) -> Array:
    # Equal infinities would otherwise give NaN.
    return np.where(lower == upper, lower, lower + fraction * (upper - lower))


def _select_ranks(column: Array, ranks: Array) -> list[float]:
    """Return the order statistics of `column` at `ranks`, by successive partitioning."""
    partitioned = column.copy()
    start = 0  # No value before this index exceeds a value from it onwards.
    values_by_rank = {}
    for rank in sorted(set(ranks)):
        if rank == start:
            values_by_rank[rank] = np.fmin.reduce(partitioned[rank:])
        else:
            partitioned[start:].partition(rank - start)
            values_by_rank[rank] = partitioned[rank]
            start = rank + 1
    return [values_by_rank[rank] for rank in ranks]
