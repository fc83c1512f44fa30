"""The effects of a row's categories on each column, fitted by backfitting (Friedman and Stuetzle
1981)."""

import numpy as np

from duckoutlier.methods.outliers.arrays import count_true
from duckoutlier.methods.outliers.vocabularies import round_up_length
from duckoutlier.numerics import Array

# A category has effects only if the variance between its levels exceeds the expectation under
# pure noise by this many standard errors.
MIN_EFFECT_Z_SCORE = 4.0
# A negligible weight or residual. It prevents division by zero where the fit is exact.
EPSILON = 1e-7


class CategoryEffects:
    """The current estimates of the effects, which start at 0.

    Args:
        labels: (group, category, row): the rows' category labels.
        label_sources: (group, category): the index of the column that a numeric category derives
            from, or -1 for a text category. A category never predicts its own source.
        column_count: The number of columns to predict.

    Attributes:
        tables: For each category, its effects as (group, column, label).
        cell_sums: (group, column, row): each cell's sum of effects.
    """

    def __init__(self, labels: Array, label_sources: Array, column_count: int) -> None:
        group_count, _, row_count = labels.shape
        self._labels = labels
        self._allows_effect = label_sources[..., None] != np.arange(column_count)
        self.tables = [
            np.zeros((group_count, column_count, round_up_length(int(max_label)) + 1))
            for max_label in labels.max((0, 2))
        ]
        self.cell_sums = np.zeros((group_count, column_count, row_count))

    def scale_effects(self, factors: Array) -> None:
        """Multiply each column's effects by its element of `factors`, of shape (group, column)."""
        for array in (*self.tables, self.cell_sums):
            array *= factors[..., None]

    def refit_tables(self, residuals: Array, weights: Array) -> None:
        """Refit each table in turn, given the others.

        Args:
            residuals: (group, column, row): what the current effects leave. It is updated in place.
            weights: (group, column, row): the weights of the cells.
        """
        cell_counts = count_true(weights > 0)
        self.cell_sums += residuals
        for index, table in enumerate(self.tables):
            offsets = np.arange(0, table.size, table.shape[2]).reshape(*table.shape[:2], 1)
            entries = self._labels[:, index, None] + offsets
            weighted_residuals = residuals * weights
            level_weights, level_sums = (
                np.bincount(entries.ravel(), cells.ravel(), table.size).reshape(table.shape)
                for cells in (weights, weighted_residuals)
            )
            # The table's own effects are added back to the sums, which saves passes over the cells.
            restored_sums = level_sums + table * level_weights
            raw_squares = np.vecdot(weighted_residuals, residuals)
            raw_squares += np.vecdot(table, level_sums + restored_sums)
            refitted = _estimate_random_effects(
                level_weights, restored_sums, raw_squares, cell_counts
            )
            refitted *= self._allows_effect[:, index, :, None]
            residuals -= (refitted - table).take(entries)
            table[:] = refitted
        self.cell_sums -= residuals


def _estimate_random_effects(
    level_weights: Array, level_sums: Array, raw_squares: Array, cell_counts: Array
) -> Array:
    """Return the levels' shrunken means from a weighted one-way analysis of variance, as
    (group, column, label). They are 0 where the category is not significant.

    Args:
        level_weights: (group, column, label): the sum of the weights of each level's cells.
        level_sums: (group, column, label): the weighted sum of those cells.
        raw_squares: (group, column): the weighted sum of the squares of all cells.
        cell_counts: (group, column): the number of cells with a positive weight.
    """
    total_weight = np.maximum(level_weights.sum(2), EPSILON)
    grand_mean = level_sums.sum(2) / total_weight
    level_sums = level_sums - grand_mean[..., None] * level_weights

    between_squares = (level_sums**2 / np.maximum(level_weights, EPSILON)).sum(2)
    within_squares = raw_squares - grand_mean**2 * total_weight - between_squares
    between_degrees = np.maximum(count_true(level_weights > 0) - 1, 1)
    within_degrees = np.maximum(cell_counts - between_degrees, 1)
    noise_variance = np.maximum(within_squares, EPSILON**2) / within_degrees
    effect_variance = (between_squares - between_degrees * noise_variance) / total_weight

    critical_value = between_degrees + MIN_EFFECT_Z_SCORE * np.sqrt(2 * between_degrees)
    is_significant = between_squares > noise_variance * critical_value
    prior_weight = np.where(is_significant, noise_variance / effect_variance, np.inf)
    return level_sums / (level_weights + prior_weight[..., None])
