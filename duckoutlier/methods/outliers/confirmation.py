"""Confirming a rare value that resembles a frequent one, by the other cells of its rows.

The rows of a typo are like those of its correction. The rows of Gambia are not like those of
Zambia: they have another currency, or other prices.
"""

from collections.abc import Sequence

import numpy as np

from duckoutlier.methods.outliers.levels import (
    DiscreteColumn,
    compute_midranks,
    count_levels,
    join_codes,
)
from duckoutlier.numerics import TINY, Array

# A value's rows are foreign to its target if this fraction of them have a value in another column
# that no row of the target has, and if that would happen by chance with at most this probability.
MIN_FOREIGN_FRACTION = 0.8
MAX_P_VALUE = 0.02
# The mean ranks of a number differ if they are this many standard errors apart. It takes at least
# this many rows, so that one wrong number confirms nothing.
MIN_SHIFT_Z_SCORE = 4.5
MIN_SHIFTED_ROW_COUNT = 3


def find_confirmed_values(
    column: DiscreteColumn,
    entries: Array,
    targets: Array,
    text_columns: Sequence[DiscreteColumn],
    numbers: Array,
) -> Array:
    """Return whether the rows of each of the `entries` differ from those of its target.

    Args:
        column: The column that has the entries and the targets.
        text_columns: All text columns, in which the cells that may be typos are missing.
        numbers: (group, column, row): the other columns, with NaN for a missing cell.
    """
    is_confirmed = np.zeros(len(entries), bool)
    if not len(entries):
        return is_confirmed
    for other in text_columns:
        if other.column_index != column.column_index:
            is_confirmed |= _has_foreign_rows(column, entries, targets, other)
    if (column.levels.counts[entries] >= MIN_SHIFTED_ROW_COUNT).any():
        for cells in numbers.swapaxes(0, 1):
            is_confirmed |= _has_shifted_ranks(column, entries, targets, cells)
    return is_confirmed


def _has_foreign_rows(
    column: DiscreteColumn, entries: Array, targets: Array, other: DiscreteColumn
) -> Array:
    """Return whether each entry's rows have values in `other` that its target's rows never have."""
    is_used = (column.row_entries >= 0) & (other.row_entries >= 0)
    # Here an entry of `column` takes the place of a group.
    pairs, _ = count_levels(
        column.row_entries[is_used], other.row_entries[is_used], len(column.levels.counts)
    )
    sizes = pairs.sum_by_group(pairs.counts)
    # Good and Turing's estimate of the probability that a further row has a new value.
    novelty = (pairs.sum_by_group(pairs.counts == 1) + 1) / (sizes + 1)

    candidates, own_pairs = join_codes(entries, pairs.groups)
    is_foreign = pairs.find_entries(targets[candidates], pairs.codes[own_pairs]) < 0
    foreign_counts = np.bincount(candidates, pairs.counts[own_pairs] * is_foreign, len(entries))
    return (foreign_counts >= MIN_FOREIGN_FRACTION * sizes[entries]) & (
        novelty[targets] ** foreign_counts <= MAX_P_VALUE
    )


def _has_shifted_ranks(
    column: DiscreteColumn, entries: Array, targets: Array, cells: Array
) -> Array:
    """Compare each entry's mean rank in `cells`, of shape (group, row), with its target's."""
    counts, sums, squares = column.sum_moments(compute_midranks(cells))
    means = sums / np.maximum(counts, 1)
    variances = np.maximum(squares / np.maximum(counts, 1) - means**2, TINY)
    shifts = np.abs(means[entries] - means[targets])
    z_scores = shifts * np.sqrt(
        counts[entries] / np.maximum(variances[targets], variances[entries])
    )
    return (z_scores > MIN_SHIFT_Z_SCORE) & (counts[entries] >= MIN_SHIFTED_ROW_COUNT)
