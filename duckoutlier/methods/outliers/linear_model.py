"""Each column's robust linear regression on its selected features and on the row's categories."""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import (
    Expression,
    Operand,
    look_up_entries,
    maximum,
    sqrt,
    stack,
    to_expression,
    where,
)
from duckoutlier.methods.coarsening import coarsen_size
from duckoutlier.methods.outliers.arrays import (
    SortedValues,
    compute_weighted_mean,
    sum_by_index,
)
from duckoutlier.methods.outliers.category_effects import CategoryEffects
from duckoutlier.methods.outliers.design_matrices import EFFECT_REGRESSOR, DesignMatrices
from duckoutlier.methods.outliers.feature_selection import FeatureSelection, densify_slopes
from duckoutlier.numerics import Array

# More iterations do not change the results on real tables.
ITERATION_COUNT = 4
# The residual scale is this quantile of the absolute residuals.
RESIDUAL_SCALE_QUANTILE = 0.8
# It is estimated on this fraction of the rows: those whose missing predictors matter least.
BEST_INFORMED_FRACTION = 0.3
# In residual scales: Huber's weight falls above the first, and rows are rejected from the second.
HUBER_THRESHOLD = 0.7
REJECTION_THRESHOLD = 4.0
# Rejected rows keep this fraction of their weight, so that a level whose rows are all rejected at
# first still gets its effect.
REJECTED_WEIGHT = 0.02
# A row has high leverage, and is downweighted, if a predictor exceeds this multiple of this
# quantile of its magnitudes.
LEVERAGE_FACTOR = 2.0
LEVERAGE_QUANTILE = 0.95
# A missing predictor with a heavy tail adds the variance of a normal one whose magnitudes have the
# same quantile at this level. The second constant is that quantile in standard deviations.
TAIL_QUANTILE = 0.99
NORMAL_TAIL_QUANTILE = 2.58
# A floor on the residual scale, for when the fit is exact.
EPSILON = 1e-7
# Up to this many columns, one matrix product is faster in numpy than gathering the predictors.
MAX_DENSE_COLUMN_COUNT = 50


class LinearModel(NamedTuple):
    """One linear model for each group and column."""

    intercept: Array
    """(group, column)."""
    predictor_indices: Array
    """(group, column, slot): indices among the features."""
    slopes: Array
    """(group, column, slot). An unused slot has slope 0."""
    effects: tuple[Array, ...]
    """For each category, a table of shape (group, column, label)."""
    residual_variance: Array
    """(group, column): the squared residual scale of a row in which no predictor is missing."""
    added_variance: Array
    """(group, column, column + category): the variance that each predictor adds if missing."""

    def apply_slopes(self, features: Expression) -> Expression:
        """Return each column's sum of slopes times `features`, which are the standardized cells
        followed by the log-transformed ones."""
        _, column_count, slot_count = self.slopes.shape
        if column_count <= MAX_DENSE_COLUMN_COUNT:
            return features.apply_matrix(
                densify_slopes(self.predictor_indices, self.slopes, 2 * column_count)
            )
        first, *others = (
            features.take(self.predictor_indices[..., slot]) * self.slopes[..., slot]
            for slot in range(slot_count)
        )
        return sum(others, first)

    def compute_offset(self, labels: list[Expression]) -> Expression:
        """Return each column's intercept plus the effects of the row's `labels`."""
        effects = (
            look_up_entries(table, label) for table, label in zip(self.effects, labels, strict=True)
        )
        return sum(effects, to_expression(self.intercept))

    def compute_residual_scale(
        self, is_valid: Expression, labels: list[Expression], explained_variance: Operand = 0.0
    ) -> Expression:
        """Return each column's residual scale, widened for the predictors that the row lacks, less
        the `explained_variance` of their surrogates."""
        is_missing = stack(~is_valid, *(label < 0.5 for label in labels))
        added_variance = where(is_missing, 1.0, 0.0).apply_matrix(self.added_variance)
        widened = sqrt(maximum(added_variance - explained_variance, 0.0) + self.residual_variance)
        return where(is_missing.any(), widened, np.sqrt(self.residual_variance))


def fit_linear_model(
    y: Array,
    features: Array,
    is_valid: Array,
    training_rows: Array,
    selection: FeatureSelection,
    labels: Array,
    label_sources: Array,
) -> tuple[LinearModel, Array]:
    """Fit every column by iteratively reweighted least squares, backfitting the category effects.

    Args:
        y: (group, column, row): the responses, each on its selected scale.
        features: (group, 2 * column, row): the standardized and then the log-transformed cells,
            with 0 for those that are not valid.
        is_valid: (group, column, row): the cells that have a usable value.
        training_rows: (group, row): the rows to fit on.
        selection: Each column's predictors.
        labels: (group, category, row): the rows' category labels.
        label_sources: As `CategoryEffects` takes them.

    Returns:
        The models, and their residuals as (group, column, row).
    """
    column_count = y.shape[1]
    training_mask = is_valid & training_rows[:, None]
    is_feature_valid = np.tile(is_valid, (1, 2, 1))
    feature_variances = (
        compute_weighted_mean(features**2, is_feature_valid)
        - compute_weighted_mean(features, is_feature_valid) ** 2
    )
    sorted_magnitudes = SortedValues(np.abs(features), is_feature_valid)
    tail_deviations = (
        coarsen_size(sorted_magnitudes.get_quantile(TAIL_QUANTILE)) / NORMAL_TAIL_QUANTILE
    )
    feature_variances = np.maximum(feature_variances, tail_deviations**2)
    is_missing = np.concatenate([~is_valid, labels == 0], 1)
    missing_indicators = is_missing * 1.0 * training_rows[:, None]
    has_missing = missing_indicators.any()

    effects = CategoryEffects(labels, label_sources, column_count)
    design = DesignMatrices(y, features, selection, has_effects=bool(effects.tables))
    typical_magnitudes = np.maximum(sorted_magnitudes.get_quantile(LEVERAGE_QUANTILE), 1)
    leverage = design.compute_leverage(LEVERAGE_FACTOR * typical_magnitudes)
    prior_weights = training_mask / leverage**2
    weights = prior_weights / np.maximum(np.abs(y), 1)
    if effects.tables:
        effects.refit_tables(y - compute_weighted_mean(y, weights)[..., None], weights)

    missing_variance = np.zeros(1)
    is_well_informed = training_mask
    for iteration in range(ITERATION_COUNT):
        is_last = iteration == ITERATION_COUNT - 1
        if effects.tables:
            design.set_effect_sums(effects.cell_sums)
        coefficients, residuals = design.solve_least_squares(weights)
        if effects.tables:
            effects.scale_effects(coefficients[..., EFFECT_REGRESSOR])
            effects.refit_tables(residuals, weights)

        slopes = coefficients[..., design.first_slope :]
        if has_missing or is_last:
            slope_matrix = densify_slopes(selection.predictor_indices, slopes, 2 * column_count)
            added_variance = _compute_added_variance(
                slope_matrix, feature_variances, effects.tables, labels, training_mask
            )
        if has_missing:
            missing_variance = added_variance @ missing_indicators
            limit = SortedValues(missing_variance, training_mask).get_quantile(
                BEST_INFORMED_FRACTION
            )
            is_well_informed = training_mask & (missing_variance <= limit[..., None])
        magnitudes = np.abs(residuals)
        residual_scale = SortedValues(magnitudes, is_well_informed).get_quantile(
            RESIDUAL_SCALE_QUANTILE
        )
        residual_variance = np.maximum(residual_scale, EPSILON)[..., None] ** 2
        if is_last:
            break

        row_variance = residual_variance + missing_variance
        magnitudes /= np.sqrt(row_variance)
        weights = prior_weights * residual_variance / row_variance
        weights /= np.maximum(magnitudes / HUBER_THRESHOLD, 1)
        if iteration > 0:
            weights[magnitudes >= REJECTION_THRESHOLD] *= REJECTED_WEIGHT

    model = LinearModel(
        intercept=coefficients[..., 0],
        predictor_indices=selection.predictor_indices,
        slopes=slopes,
        effects=tuple(effects.tables),
        residual_variance=residual_variance[..., 0],
        added_variance=added_variance,
    )
    return model, residuals


def _compute_added_variance(
    slope_matrix: Array,
    feature_variances: Array,
    effects: list[Array],
    labels: Array,
    training_mask: Array,
) -> Array:
    """Return the variance that each column and each category contributes to each prediction, as
    (group, column, column + category). `slope_matrix` has shape (group, column, feature)."""
    # A column's two features are almost perfectly correlated, so their terms are added before
    # they are squared.
    terms = slope_matrix * np.sqrt(np.maximum(feature_variances, 0))[:, None]
    standardized_terms, log_terms = np.split(terms, 2, axis=2)
    variances = [(standardized_terms + log_terms) ** 2]
    for index, table in enumerate(effects):
        row_weights = np.where(training_mask.any(1), 1.0, 0.0)
        row_counts = sum_by_index(labels[:, index], row_weights, table.shape[2])
        variances.append(compute_weighted_mean(table**2, row_counts[:, None])[..., None])
    return np.concatenate(variances, 2)
