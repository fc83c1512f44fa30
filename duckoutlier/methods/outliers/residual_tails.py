"""The tails of the conditional residuals, fitted so that many errors cannot hide each other."""

import numpy as np

from duckoutlier.methods.outliers.arrays import any_along_axis, compute_weighted_mean
from duckoutlier.methods.outliers.tails import TailDistribution, fit_tail
from duckoutlier.numerics import Array

# The outer quantile of the residuals' tail is at least this many residual scales.
MIN_OUTER_QUANTILE = 1.8
# The following sizes are in standard deviations of the column. A misplaced value is far from its
# prediction, and not at the column's low end, where valid data have clusters. A cluster of
# misplaced values, such as wrong signs within a category, is no part of the tail.
MIN_MISPLACED_ERROR = 1.5
MIN_MISPLACED_Z_SCORE = -2.5
MAX_MISPLACED_FRACTION = 0.15
# The residuals of a column form clusters by themselves if its resolution is coarser, or if its
# predictions vary less, as those of a mostly zero column do.
MIN_PREDICTED_VARIANCE = 0.3
MAX_CONTINUOUS_RESOLUTION = 0.05
# A residual breaks a close relation if it has this size, and this many residual scales.
MIN_GROSS_ERROR = 0.5
MIN_GROSS_RESIDUAL = 4.0
# Errors fall on both sides of a relation, unlike exceptions such as discounts. So each side has at
# least this fraction of them.
MIN_SIDE_FRACTION = 0.25
# Fewer gross residuals do not affect the tails.
MIN_GROSS_FRACTION = 0.025


def fit_residual_tail(
    y: Array, errors: Array, studentized: Array, training_mask: Array, resolution: Array
) -> TailDistribution:
    """Fit the tails of the `studentized` residuals, without those that are evidently errors.

    Args:
        y: (group, column, row): the cells, on the scale of their prediction.
        errors: (group, column, row): their differences from the predictions.
        studentized: (group, column, row): the errors divided by their residual scales.
        training_mask: (group, column, row): the residuals to fit on.
        resolution: (group, column): the standardized gap between distinct values.
    """
    predictions = y - errors
    centered = predictions - compute_weighted_mean(predictions, training_mask)[..., None]
    is_predicted = compute_weighted_mean(centered**2, training_mask) > MIN_PREDICTED_VARIANCE
    is_eligible = is_predicted & (resolution < MAX_CONTINUOUS_RESOLUTION)
    magnitudes = np.abs(errors) * (training_mask & is_eligible[..., None])
    is_gross = (magnitudes > MIN_GROSS_ERROR) & (np.abs(studentized) > MIN_GROSS_RESIDUAL)
    gross_count, positive_count = is_gross.sum(2), (is_gross & (errors > 0)).sum(2)
    minority_count = np.minimum(positive_count, gross_count - positive_count)
    is_contaminated = (minority_count >= MIN_SIDE_FRACTION * gross_count) & (
        gross_count > MIN_GROSS_FRACTION * training_mask.sum(2)
    )
    # A wrong cell also distorts the predictions of the other cells in its row.
    is_excluded = any_along_axis(is_gross & is_contaminated[..., None], 1)
    return fit_tail(
        studentized,
        training_mask & ~is_excluded[:, None],
        np.full(resolution.shape, MIN_OUTER_QUANTILE),
        may_be_clustered=(magnitudes > MIN_MISPLACED_ERROR) & (y > MIN_MISPLACED_Z_SCORE),
        max_cluster_fraction=MAX_MISPLACED_FRACTION,
    )
