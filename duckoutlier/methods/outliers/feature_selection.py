"""Forward selection of each column's predictors, and of the scale on which it is predicted.

The features are the standardized columns, followed by the log-transformed columns.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.outliers.arrays import (
    SortedValues,
    compute_weighted_mean,
    count_true,
    sum_by_index,
    take_per_group,
)
from duckoutlier.numerics import Array

# Each predictor costs a pass over the sample in every iteration of the linear fit.
MAX_PREDICTOR_COUNT = 10
# A table with more columns gets half as many predictors, which bounds time and memory.
MAX_NARROW_COLUMN_COUNT = 50
# With fewer rows per predictor, a linear model would overfit.
MIN_ROWS_PER_PREDICTOR = 8
# A predictor's likelihood-ratio statistic must exceed by this margin 2 ln(candidate count), which
# is about the largest statistic among that many irrelevant features.
LIKELIHOOD_RATIO_MARGIN = 5.0
# A feature is collinear with the selected ones if they leave at most this fraction of its variance.
COLLINEARITY_TOLERANCE = 1e-6
# A negligible fraction of the variance.
EPSILON = 1e-10
# The log scale is chosen unless the other scale's mean log-likelihood is higher by this margin,
# because it exposes errors of the unit.
LOG_SCALE_MARGIN = 0.08
# Among features with equal gains, this makes the first one win regardless of rounding errors.
TIE_BREAK = 1e-7
# The reference size of rows and of residuals is this quantile: large, but not outlying.
REFERENCE_QUANTILE = 0.9
# A residual above this many reference residuals is an outlier. Its row is heavily downweighted in
# the second round.
MAX_RESIDUAL_RATIO = 4.0


class FeatureSelection(NamedTuple):
    uses_log_scale: Array
    """(group, column): whether the column is predicted on the log scale."""
    predictor_indices: Array
    """(group, column, slot): indices among the features."""
    is_slot_used: Array
    """(group, column, slot): whether the slot holds a predictor."""
    correlation: Array
    """(group, column, column): robust correlations on the log scale."""


def select_features(
    features: Array, is_valid: Array, training_rows: Array, mean_log_jacobian: Array
) -> FeatureSelection:
    """Select predictors for each column on both scales, and keep the scale that fits better.

    Args:
        features: (group, 2 * column, row), with 0 for the cells that are not valid.
        is_valid: (group, column, row): the cells that have a usable value.
        training_rows: (group, row): the rows to fit on.
        mean_log_jacobian: (group, column): the log transform's term in the mean log-likelihood.
    """
    column_count = is_valid.shape[1]
    is_feature_valid = np.tile(is_valid, (1, 2, 1))
    training_mask = is_feature_valid & training_rows[:, None]
    row_counts = training_mask.sum(2)
    squared_norms = np.einsum("gpn,gpn->gn", features, features)
    reference_norm = (
        SortedValues(squared_norms, training_rows).get_quantile(REFERENCE_QUANTILE)[:, None]
        + EPSILON
    )
    weights = training_rows / np.maximum(squared_norms / reference_norm, 1)

    # The second round repeats the selection without the outliers that the first one reveals.
    for is_first_round in (True, False):
        means = compute_weighted_mean(features, is_feature_valid * weights[:, None])
        centered = (features - means[..., None]) * is_feature_valid
        cross_products = (centered * weights[:, None]) @ centered.swapaxes(1, 2)
        norms = np.sqrt(np.diagonal(cross_products, axis1=1, axis2=2)) + EPSILON
        correlation = cross_products / norms[:, :, None] / norms[:, None]
        predictor_indices, is_slot_used = _select_forward(correlation, row_counts)
        slopes = _solve_slopes(correlation, predictor_indices, is_slot_used)
        normalized = centered / norms[..., None]
        predictions = densify_slopes(predictor_indices, slopes, 2 * column_count) @ normalized
        magnitudes = np.abs(normalized - predictions)
        reference = (
            SortedValues(magnitudes, training_mask).get_quantile(REFERENCE_QUANTILE)[..., None]
            + EPSILON
        )
        if is_first_round:
            max_ratios = (magnitudes * is_feature_valid / reference).max(1)
            weights = weights / np.maximum(max_ratios / MAX_RESIDUAL_RATIO, 1) ** 4

    # Compare the scales by their Laplace likelihoods, with the outliers' residuals clipped.
    clipped = np.minimum(magnitudes, MAX_RESIDUAL_RATIO * reference)
    mean_error = compute_weighted_mean(clipped, training_mask) * norms + EPSILON
    log_error_ratio = np.log(mean_error[:, column_count:] / mean_error[:, :column_count])
    uses_log_scale = log_error_ratio < mean_log_jacobian + LOG_SCALE_MARGIN
    response_features = np.arange(column_count) + column_count * uses_log_scale
    return FeatureSelection(
        uses_log_scale,
        take_per_group(predictor_indices, response_features),
        take_per_group(is_slot_used, response_features),
        correlation[:, column_count:, column_count:],
    )


def densify_slopes(predictor_indices: Array, slopes: Array, feature_count: int) -> Array:
    """Scatter `slopes` from (group, response, slot) into a (group, response, feature) matrix."""
    return sum_by_index(predictor_indices, slopes, feature_count)


def _select_forward(correlation: Array, row_counts: Array) -> tuple[Array, Array]:
    """Run forward selection with every feature as the response, by Gram-Schmidt orthogonalization.

    Args:
        correlation: (group, feature, feature).
        row_counts: (group, feature): the number of training rows of each response.

    Returns:
        The predictor indices and a mask of the used slots, both as (group, response, slot).
    """
    feature_count = correlation.shape[1]
    column_count = feature_count // 2
    slot_count = MAX_PREDICTOR_COUNT
    if column_count > MAX_NARROW_COLUMN_COUNT:
        slot_count //= 2
    feature_columns = np.arange(feature_count) % column_count
    tie_break_factors = 1 - TIE_BREAK * np.arange(feature_count)
    predictor_indices = np.zeros((*row_counts.shape, slot_count), np.intp)
    is_slot_used = np.zeros(predictor_indices.shape, bool)

    # These have an element for each response that is still taking predictors. The variances and
    # covariances are partial: conditional on those predictors. A response's own column has
    # variance 0, which excludes it from the candidates.
    groups, responses = np.indices(row_counts.shape).reshape(2, -1)
    variances = np.diagonal(correlation, axis1=1, axis2=2)
    response_variances = variances[groups, responses]
    is_other_column = feature_columns[responses, None] != feature_columns
    candidate_variances = variances[groups] * is_other_column
    covariances = correlation[groups, responses]
    basis = np.zeros((len(groups), 0, feature_count))

    for slot in range(slot_count):
        is_candidate = candidate_variances > COLLINEARITY_TOLERANCE
        gains = covariances**2 / np.where(is_candidate, candidate_variances, np.inf)
        best = (gains * tie_break_factors).argmax(1)
        best_gain = take_per_group(gains, best)
        response_row_counts = row_counts[groups, responses]
        r_squared = np.minimum(best_gain / np.maximum(response_variances, EPSILON), 1 - EPSILON)
        likelihood_ratio = -response_row_counts * np.log1p(-r_squared)
        candidate_count = np.maximum(count_true(is_candidate), 1)
        is_significant = likelihood_ratio > 2 * np.log(candidate_count) + LIKELIHOOD_RATIO_MARGIN
        has_enough_rows = response_row_counts >= MIN_ROWS_PER_PREDICTOR * (slot + 1)
        is_active = is_significant & has_enough_rows & (response_variances > EPSILON)
        if not is_active.any():
            break
        groups, responses, best, candidate_variances, covariances, basis = (
            array[is_active]
            for array in (groups, responses, best, candidate_variances, covariances, basis)
        )
        response_variances = (response_variances - best_gain)[is_active]
        predictor_indices[groups, responses, slot] = best
        is_slot_used[groups, responses, slot] = True

        norm = np.sqrt(take_per_group(candidate_variances, best))[:, None]
        loadings = take_per_group(basis.swapaxes(1, 2), best)
        direction = (correlation[groups, best] - (loadings[:, None] @ basis)[:, 0]) / norm
        basis = np.concatenate([basis, direction[:, None]], 1)
        covariances -= direction * (take_per_group(covariances, best)[:, None] / norm)
        candidate_variances -= direction**2
    used_slots = np.s_[..., : max(is_slot_used.sum(2).max(), 1)]
    return predictor_indices[used_slots], is_slot_used[used_slots]


def _solve_slopes(correlation: Array, predictor_indices: Array, is_slot_used: Array) -> Array:
    """Solve the normal equations, and return the slopes as (group, response, slot)."""
    groups = np.arange(len(correlation))[:, None, None, None]
    gram = correlation[groups, predictor_indices[..., None], predictor_indices[..., None, :]]
    is_pair_used = is_slot_used[..., None] & is_slot_used[..., None, :]
    gram = np.where(is_pair_used, gram, np.eye(predictor_indices.shape[2]))
    response_correlations = np.take_along_axis(correlation, predictor_indices, 2) * is_slot_used
    return np.linalg.solve(gram, response_correlations[..., None])[..., 0]
