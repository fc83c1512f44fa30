"""A surrogate for each column's main predictor, for the rows in which that predictor is missing.

The idea is that of the surrogate splits of Breiman, Friedman, Olshen and Stone (1984).
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, stack, where, where_rare
from duckoutlier.methods.coarsening import coarsen_size
from duckoutlier.methods.outliers.arrays import SortedValues, take_per_group
from duckoutlier.methods.outliers.feature_selection import densify_slopes
from duckoutlier.methods.outliers.linear_model import (
    NORMAL_TAIL_QUANTILE,
    TAIL_QUANTILE,
    LinearModel,
)
from duckoutlier.numerics import TINY, Array

# The surrogates are fitted on this many leading rows, which suffice for one slope.
MAX_ROW_COUNT = 1000
# A weaker surrogate is chance, or hardly narrows the prediction.
MIN_R_SQUARED = 0.3
MIN_SHARED_ROW_COUNT = 30
# A standardized feature with less variance is constant in those rows, apart from rounding errors.
MIN_FEATURE_VARIANCE = 1e-6


class Surrogates(NamedTuple):
    """Each column's regression of its main predictor's term on one feature of a third column. All
    fields have shape (group, column)."""

    main_indices: Array
    """The index of the main predictor's column."""
    feature_indices: Array
    slope: Array
    intercept: Array
    explained_variance: Array
    """The part of the variance that the missing predictor adds, and that the surrogate removes."""
    min_scale: Array
    """The minimum residual scale if the main predictor is missing, and the surrogate is not."""
    min_scale_without_surrogate: Array

    def compute_adjustments(
        self, features: Expression, is_valid: Expression
    ) -> tuple[Expression, Expression, Expression]:
        """Return the amounts to add to each prediction and to subtract from its variance, and its
        minimum residual scale. All are 0 if the main predictor is valid."""
        is_missing = ~is_valid.take(self.main_indices)
        is_replaced = is_missing & is_valid.take(self.feature_indices % self.slope.shape[1])
        term = features.take(self.feature_indices) * self.slope + self.intercept
        min_scale = where(is_missing, self.min_scale_without_surrogate, 0.0)
        adjustments = stack(
            where(is_replaced, term, 0.0),
            where(is_replaced, self.explained_variance, 0.0),
            where(is_replaced, self.min_scale, min_scale),
        )
        adjustments = where_rare(~is_valid.all(), adjustments, 0.0)
        width = self.slope.shape[1]
        return adjustments[:width], adjustments[width : 2 * width], adjustments[2 * width :]


def fit_surrogates(model: LinearModel, features: Array, training_mask: Array) -> Surrogates:
    """Select and fit a surrogate for the main predictor of each column in `model`.

    Args:
        model: The linear models.
        features: (group, 2 * column, row): the standardized and then the log-transformed cells.
        training_mask: (group, column, row): the valid cells of the rows to fit on.
    """
    features, training_mask = features[..., :MAX_ROW_COUNT], training_mask[..., :MAX_ROW_COUNT]
    column_count = training_mask.shape[1]
    added_variance = model.added_variance[..., :column_count]
    main_indices = added_variance.argmax(2)
    feature_columns = np.arange(2 * column_count) % column_count
    is_main = feature_columns == main_indices[..., None]
    is_own = feature_columns == np.arange(column_count)[:, None]
    slopes = densify_slopes(model.predictor_indices, model.slopes, 2 * column_count)
    has_term = take_per_group(training_mask, main_indices)
    terms = (slopes * is_main) @ features * has_term

    # The moments of each pair of a term and a feature, over the rows that have both.
    term_mask, feature_mask = has_term * 1.0, np.tile(training_mask, (1, 2, 1)).swapaxes(1, 2) * 1.0
    masked_features = features.swapaxes(1, 2) * feature_mask
    counts = np.maximum(term_mask @ feature_mask, 1)
    term_means, feature_means = terms @ feature_mask / counts, term_mask @ masked_features / counts
    term_variances = terms**2 @ feature_mask / counts - term_means**2
    feature_variances = term_mask @ masked_features**2 / counts - feature_means**2
    covariances = terms @ masked_features / counts - term_means * feature_means
    r_squared = np.minimum(covariances**2 / np.maximum(term_variances * feature_variances, TINY), 1)
    is_candidate = ~is_main & ~is_own & (counts >= MIN_SHARED_ROW_COUNT)
    is_candidate &= (r_squared > MIN_R_SQUARED) & (feature_variances > MIN_FEATURE_VARIANCE)
    feature_indices = np.round(r_squared * is_candidate, 6).argmax(2)

    def select_surrogate(pairwise: Array) -> Array:
        candidates = np.where(is_candidate, pairwise, 0)
        return np.take_along_axis(candidates, feature_indices[..., None], 2)[..., 0]

    def compute_min_scale(errors: Array, mask: Array) -> Array:
        quantile = SortedValues(np.abs(errors), mask).get_quantile(TAIL_QUANTILE)
        return coarsen_size(quantile / NORMAL_TAIL_QUANTILE)

    slope = select_surrogate(covariances / feature_variances)
    intercept = select_surrogate(term_means) - slope * select_surrogate(feature_means)
    estimates = slope[..., None] * take_per_group(features, feature_indices) + intercept[..., None]
    has_both = has_term & take_per_group(training_mask, feature_indices % column_count)
    return Surrogates(
        main_indices,
        feature_indices,
        slope,
        intercept,
        added_variance.max(2) * select_surrogate(r_squared),
        compute_min_scale(terms - estimates, has_both),
        compute_min_scale(terms, has_term),
    )
