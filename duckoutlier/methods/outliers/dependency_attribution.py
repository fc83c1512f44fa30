"""Which column of a dependency has the errors, judged from all of its violations together."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from duckoutlier.methods.outliers.arrays import any_along_axis, sum_by_index
from duckoutlier.methods.outliers.levels import (
    DiscreteColumn,
    LevelCounts,
    compute_midranks,
)
from duckoutlier.numerics import Array
from duckoutlier.numerics.ordering import count_earlier_repeats

# The prior weight, in rows, of a column's ordinary distribution among its wrong values.
URN_SIZE = 3.0
# Only the first numeric columns are compared, which bounds the time for a wide table.
MAX_NUMERIC_COLUMN_COUNT = 16
# In log10. A number may be unusual for other reasons, so one row counts at most this much.
MAX_ROW_LOG_RATIO = 1.5
# The variance of a rank that is uniform between 0 and 1.
UNIFORM_VARIANCE = 1 / 12
# No level is trusted to predict a rank with a smaller variance.
MIN_RANK_VARIANCE = 1e-4


class DependencyAttribution:
    """Compares the two columns of each dependency, and caches what several dependencies share."""

    def __init__(self, values: Array, numeric_indices: Sequence[int]) -> None:
        """`values` holds the sample as (group, column, row)."""
        self._values = values
        self._numeric_indices = numeric_indices[:MAX_NUMERIC_COLUMN_COUNT]

    @cached_property
    def _ranks(self) -> Array:
        """The midranks of the numeric columns, as (column, group, row)."""
        ranks = [compute_midranks(self._values[:, index]) for index in self._numeric_indices]
        return np.reshape(ranks, (len(ranks), *self._values[:, 0].shape))

    def compute_determinant_log_odds(
        self, determinant: DiscreteColumn, dependent: DiscreteColumn, is_violation: Array
    ) -> Array:
        """Return each group's log10 odds that the violations are errors of the `determinant`.

        Args:
            is_violation: (group, row): the rows that lack the majority value of their key.
        """
        log_odds = np.zeros(len(is_violation))
        group_mask = any_along_axis(is_violation, 1)
        if not group_mask.any():
            return log_odds
        is_violation = is_violation[group_mask]
        pair_indices = determinant.column_index, dependent.column_index
        is_other = np.array([index not in pair_indices for index in self._numeric_indices], bool)
        ranks = self._ranks[:, group_mask][is_other]
        for whole_column, sign in ((determinant, 1), (dependent, -1)):
            column = whole_column.select_groups(group_mask)
            log_odds[group_mask] += sign * (
                _compute_clustering_log_factor(column.levels, column.row_entries[is_violation])
                + _compute_mismatch_log_factor(column, is_violation, ranks)
            )
        return log_odds


def _compute_clustering_log_factor(levels: LevelCounts, violating_entries: Array) -> Array:
    """Return each group's log10 Bayes factor that the violations favor some levels of a column.

    Errors occur in random rows, so among them the intact column has its ordinary distribution.
    The alternative is a Dirichlet-multinomial distribution around that one.
    """
    totals = np.maximum(levels.broadcast_sum(levels.counts), 1)
    probabilities = np.maximum(levels.counts, 1) / totals
    # This is the Pólya urn: each draw of a level makes that level likelier.
    entries = np.sort(violating_entries)
    groups = levels.groups[entries]
    ratios = (URN_SIZE + count_earlier_repeats(entries) / probabilities[entries]) / (
        URN_SIZE + count_earlier_repeats(groups)
    )
    return np.bincount(groups, np.log10(ratios), levels.group_count)


def _compute_mismatch_log_factor(
    column: DiscreteColumn, is_violation: Array, ranks: Array
) -> Array:
    """Return each group's log10 Bayes factor that the violating rows have the numbers of random
    rows, and not those of their level in `column`. It uses the number that the levels predict best.

    Args:
        is_violation: (group, row). These rows have a level.
        ranks: The midranks of the numeric columns, as (column, group, row).
    """
    levels = column.levels
    if not len(ranks):
        return np.zeros(levels.group_count)

    def sum_by_group(weights: Array) -> Array:
        return sum_by_index(levels.groups, weights, levels.group_count)

    counts, sums, squares = column.sum_moments(ranks, ~is_violation)
    means = sums / np.maximum(counts, 1)
    # One further row with the uniform variance keeps few rows from seeming exact.
    within_squares = sum_by_group(squares - sums * means) + UNIFORM_VARIANCE
    variance = within_squares / (sum_by_group(np.maximum(counts - 1, 0)) + 1)
    variance = np.maximum(variance, MIN_RANK_VARIANCE)
    # Ties reduce the variance of the ranks, within the levels as well as overall.
    total_squares = sum_by_group(squares - sums + counts / 4) + UNIFORM_VARIANCE
    total_variance = total_squares / (sum_by_group(counts) + 1)
    relative_variance = variance / total_variance

    groups, rows = np.nonzero(is_violation)
    best_columns, entries = relative_variance.argmin(0)[groups], column.row_entries[groups, rows]
    tested_ranks, level_counts = ranks[best_columns, groups, rows], counts[best_columns, entries]
    level_variance = variance[best_columns, groups] * (1 + 1 / np.maximum(level_counts, 1))
    log_ratios = _compute_normal_log_density(
        tested_ranks - 0.5, total_variance[best_columns, groups]
    ) - _compute_normal_log_density(tested_ranks - means[best_columns, entries], level_variance)
    log_ratios = np.clip(log_ratios, -MAX_ROW_LOG_RATIO, MAX_ROW_LOG_RATIO)
    is_tested = (level_counts > 0) & ~np.isnan(tested_ranks)
    log_factor = np.bincount(groups[is_tested], log_ratios[is_tested], levels.group_count)
    return log_factor * (relative_variance.min(0) < 1)


def _compute_normal_log_density(deviations: Array, variance: Array) -> Array:
    """Return the density in log10, up to a constant."""
    return -(np.log(variance) + deviations**2 / variance) / (2 * np.log(10))
