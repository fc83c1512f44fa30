"""Numeric categorical features, such as a firm's number, a year, or the hour of a time."""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import (
    Expression,
    find_bin_index,
    floor,
    look_up_entries,
    stack,
    where,
)
from duckoutlier.methods.outliers.arrays import (
    SortedValues,
    compute_weighted_mean,
    evaluate_on_array,
    sum_by_index,
    take_per_group,
)
from duckoutlier.methods.outliers.categories import (
    MAX_LEVEL_COUNT,
    MIN_LEVEL_ROW_COUNT,
    rank_by_frequency,
)
from duckoutlier.methods.outliers.vocabularies import round_up_length
from duckoutlier.numerics import TINY, Array

# A third category does not improve the results on real tables.
MAX_CATEGORY_COUNT = 2
# The linear models and the trees already capture the effects of fewer levels.
MIN_LEVEL_COUNT = 7
# A category's frequent levels cover at least this fraction of the rows.
MIN_COVERED_FRACTION = 0.8
# Its levels explain more than this fraction of the residual variance of some other column.
MIN_R_SQUARED = 0.2
# With more columns, testing each one against all others takes too long.
MAX_COLUMN_COUNT = 40
# With fewer rows, levels explain much of the variance by chance.
MIN_ROW_COUNT = 200
# Residuals are clipped at this quantile of their magnitudes, so that outliers do not decide.
CLIP_QUANTILE = 0.95
SECONDS_PER_HOUR = 3600.0
SECONDS_PER_DAY = 86_400.0


class NumericCategories(NamedTuple):
    """The selected categories. The candidates are the numeric columns, followed by the hour of
    each time column, and then by the weekday of each."""

    time_indices: tuple[int, ...]
    """The indices of the time columns."""
    source_indices: Array
    """(group, category): indices among the candidates."""
    levels: Array
    """(group, category, level): the values in ascending order, padded with infinity."""

    def get_column_indices(self, column_count: int) -> Array:
        """Return the index of the column that each category derives from, as (group, category)."""
        return np.array(_list_candidate_columns(column_count, self.time_indices))[
            self.source_indices
        ]

    def compute_labels(self, x: Expression, is_valid: Expression) -> list[Expression]:
        """Return the label of the row `x` in each category: its level index plus 1, or 0."""
        values = _append_calendar_features(x, self.time_indices).take(self.source_indices)
        bin_indices = find_bin_index(values, self.levels)
        is_level = look_up_entries(self.levels, bin_indices - 1.0).equals(values)
        is_source_valid = is_valid.take(self.get_column_indices(x.width or 0))
        labels = where(is_level & is_source_valid, bin_indices, 0.0)
        return [labels[index] for index in range(self.source_indices.shape[1])]


def _list_candidate_columns(column_count: int, time_indices: tuple[int, ...]) -> list[int]:
    """Return the index of the column that each candidate derives from."""
    return [*range(column_count), *time_indices, *time_indices]


def _append_calendar_features(x: Expression, time_indices: tuple[int, ...]) -> Expression:
    """Append the hour of the day and the day of the week of each time column to the row `x`."""
    if not time_indices:
        return x
    hours = floor(x[time_indices] / SECONDS_PER_HOUR)
    days = floor(x[time_indices] / SECONDS_PER_DAY)
    return stack(x, hours - days * 24.0, days - floor(days / 7.0) * 7.0)


def find_numeric_categories(
    x: Array, is_valid: Array, residuals: Array, training_mask: Array, time_indices: tuple[int, ...]
) -> NumericCategories | None:
    """Select the candidates whose levels explain most of the linear models' residuals.

    Args:
        x: (group, column, row): the sample.
        is_valid: (group, column, row): the cells that can be levels.
        residuals: (group, column, row): the residuals of the linear models.
        training_mask: (group, column, row): the residuals to explain.
        time_indices: The indices of the time columns.

    Returns:
        The categories, or None if no group has one.
    """
    column_count = x.shape[1]
    has_enough_rows = training_mask.any(1).sum(1) >= MIN_ROW_COUNT
    if column_count > MAX_COLUMN_COUNT or not has_enough_rows.any():
        return None
    candidate_columns = _list_candidate_columns(column_count, time_indices)
    values = evaluate_on_array(lambda row: _append_calendar_features(row, time_indices), x)
    has_value = is_valid[:, candidate_columns] & has_enough_rows[:, None, None]
    value_counts = has_value.sum(2)
    level_counts = SortedValues(values, has_value).count_distinct()
    is_eligible = (level_counts >= MIN_LEVEL_COUNT) & (
        level_counts * MIN_LEVEL_ROW_COUNT <= value_counts
    )
    if not is_eligible.any():
        return None
    limit = SortedValues(np.abs(residuals), training_mask).get_quantile(CLIP_QUANTILE)[..., None]
    residuals = np.clip(residuals, -limit, limit)
    residuals = (
        residuals - compute_weighted_mean(residuals, training_mask)[..., None]
    ) * training_mask

    gains = np.zeros(is_eligible.shape)
    levels = np.full((*is_eligible.shape, MAX_LEVEL_COUNT), np.inf)
    for candidate in np.flatnonzero(is_eligible.any(0)):
        codes = np.where(has_value[:, candidate], values[:, candidate], np.nan)
        level_values, counts, ranks = rank_by_frequency(codes)
        is_frequent = (counts >= MIN_LEVEL_ROW_COUNT) & is_eligible[:, candidate, None]
        frequent_values = np.sort(np.where(is_frequent, level_values, np.inf))
        levels[:, candidate, : is_frequent.shape[1]] = frequent_values
        labels = np.where(ranks < is_frequent.sum(1)[:, None], ranks + 1, 0)
        r_squared = _compute_adjusted_r_squared(labels, residuals, training_mask)
        r_squared[:, candidate_columns[candidate]] = 0
        covered_count = (counts * is_frequent).sum(1)
        has_coverage = covered_count >= MIN_COVERED_FRACTION * value_counts[:, candidate]
        gains[:, candidate] = (r_squared * (r_squared > MIN_R_SQUARED)).sum(1) * has_coverage

    category_count = min(int((gains > 0).sum(1).max()), MAX_CATEGORY_COUNT)
    if not category_count:
        return None
    source_indices = np.argsort(-np.round(gains, 9), kind="stable")[:, :category_count]
    is_selected = take_per_group(gains, source_indices) > 0
    levels = np.where(is_selected[..., None], take_per_group(levels, source_indices), np.inf)
    level_count = round_up_length(int((levels < np.inf).sum(2).max()))
    return NumericCategories(time_indices, source_indices, levels[..., :level_count])


def _compute_adjusted_r_squared(labels: Array, residuals: Array, training_mask: Array) -> Array:
    """Return the adjusted R squared of the level means, as (group, column).

    `labels` has shape (group, row). `residuals` must be centered, and 0 outside `training_mask`.
    """
    row_counts = sum_by_index(labels[:, None], training_mask * 1.0, MAX_LEVEL_COUNT + 1)
    sums = sum_by_index(labels[:, None], residuals, MAX_LEVEL_COUNT + 1)
    total_squares = np.maximum((residuals**2).sum(2), TINY)
    unexplained_fraction = 1 - (sums**2 / np.maximum(row_counts, 1)).sum(2) / total_squares
    row_count = row_counts.sum(2)
    degrees_of_freedom = np.maximum(row_count - (row_counts > 0).sum(2), 1)
    return 1 - unexplained_fraction * row_count / degrees_of_freedom
