"""Wider predictions for rows that lack a cell and differ in kind, as diverted flights do.

Such rows can be too few for a tree to separate them.
"""

import numpy as np

from duckoutlier.methods.outliers.arrays import any_along_axis
from duckoutlier.methods.outliers.linear_model import LinearModel
from duckoutlier.numerics import Array

# This many rows that lack a cell can show that their residuals are larger than predicted.
MIN_MISSING_ROW_COUNT = 8
# The standard deviation of the logarithm of a normal residual's square.
LOG_SQUARE_DEVIATION = 2.2
# The variance is raised to the upper end of a confidence interval of this many standard errors, if
# the lower end exceeds the prediction.
CONFIDENCE_Z_SCORE = 2.0
# The geometric mean of the squares of normal residuals, in squared residual scales.
NORMAL_GEOMETRIC_MEAN_SQUARE = 0.171
# Keeps the logarithm of an exact prediction's residual finite.
MIN_SQUARE = 1e-4


def widen_for_missing_predictors(
    model: LinearModel, residuals: Array, is_valid: Array, training_mask: Array
) -> LinearModel | None:
    """Return `model` with more variance for each missing column whose rows have large residuals, or
    None if there is no such column.

    Args:
        model: The linear models.
        residuals: (group, column, row): the studentized residuals.
        is_valid: (group, column, row): the cells that have a usable value.
        training_mask: (group, column, row): the residuals to use.
    """
    is_missing = ~is_valid & any_along_axis(training_mask, 1)[:, None]
    if (is_missing.sum(2) < MIN_MISSING_ROW_COUNT).all():
        return None
    indicators = is_missing.swapaxes(1, 2) * 1.0
    counts = training_mask @ indicators
    # A geometric mean is robust to the errors among these rows.
    log_squares = np.log(residuals**2 + MIN_SQUARE) * training_mask
    ratios = np.exp(log_squares @ indicators / np.maximum(counts, 1)) / NORMAL_GEOMETRIC_MEAN_SQUARE
    margins = np.exp(CONFIDENCE_Z_SCORE * LOG_SQUARE_DEVIATION / np.sqrt(np.maximum(counts, 1)))
    is_wider = (counts >= MIN_MISSING_ROW_COUNT) & (ratios > margins)
    if not is_wider.any():
        return None
    added_variance = model.added_variance.copy()
    column_variance = added_variance[..., : is_valid.shape[1]]
    total_variance = column_variance + model.residual_variance[..., None]
    column_variance += np.where(is_wider, (ratios * margins - 1) * total_variance, 0)
    return model._replace(added_variance=added_variance)
