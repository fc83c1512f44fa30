"""Means and covariance matrices, computed from aggregate passes over the rows."""

import numpy as np

from duckoutlier.core import tree_utils
from duckoutlier.core.fit_context import Aggregate, FitContext
from duckoutlier.expressions.nodes import Expression
from duckoutlier.methods.regression.design import DesignMatrix
from duckoutlier.numerics import TINY, Array, any_per_group
from duckoutlier.numerics.scatter import Scatter, factorize_covariance

# Sums of products lose twice as many digits as a regression cancels. If the terms of a residual
# exceed its standard deviation by more than this ratio, a second pass sums the residuals instead.
MAX_CANCELLATION_RATIO = 1e3
# As in R's `lm`, a column is collinear if its residual on the preceding columns has less than this
# fraction of its standard deviation.
COLLINEARITY_TOLERANCE = 1e-7


def _compute_moments(
    context: FitContext,
    values: Expression,
    row_filter: Expression | None = None,
    group_mask: Array | None = None,
) -> tuple[Array, Array, Array]:
    """Return the row count, mean and sample covariance of the vector `values`, for each group."""
    row_count, sums, products = context.compute_cross_products(values, row_filter, group_mask)
    mean = sums / row_count[:, None]
    centered_products = products - mean[:, :, None] * sums[:, None, :]
    return row_count, mean, centered_products / np.maximum(row_count - 1, 1)[:, None, None]


def compute_scatter(
    context: FitContext,
    shift: Array,
    scale: Array,
    row_filter: Expression | None = None,
    design: DesignMatrix | None = None,
) -> tuple[Array, Scatter]:
    """Return the row count and the scatter of each group, in one pass over `(x - shift) / scale`.

    Args:
        context: The rows.
        shift: An approximate center, of shape (group, column). Subtracting it preserves the
            precision of values such as 1e9 + 0.5.
        scale: An approximate scale, of the same shape. It keeps the squares from overflowing.
        row_filter: The condition for a row to take part. By default, all rows do.
        design: The design matrix whose columns to use. By default, the source columns.
    """
    scale = np.where(scale > TINY, scale, 1.0)
    design = design or DesignMatrix(context.row)
    row_count, mean, covariance = _compute_moments(
        context, (design.values - shift) * (1 / scale), row_filter
    )
    center = shift + mean * scale
    standard_deviation = np.sqrt(np.abs(np.diagonal(covariance, axis1=1, axis2=2))) * scale
    rounding_error = design.compute_rounding_errors(context) * (np.abs(center) + standard_deviation)
    return row_count, factorize_covariance(center, covariance, scale, rounding_error)


def compute_classical_scatter(
    context: FitContext, design: DesignMatrix | None = None, has_response: bool = False
) -> Scatter:
    """Return the mean and covariance of all rows, with the precision of a QR decomposition.

    Args:
        context: The rows.
        design: The design matrix whose columns to use. By default, the source columns.
        has_response: Whether the last column is a response. Its residual is then resolved down to
            the rounding error, and not only to `COLLINEARITY_TOLERANCE`.
    """
    design = design or DesignMatrix(context.row)
    sums, max_magnitude = context.compute_aggregates(
        (Aggregate.SUM, context.x), (Aggregate.MAX, abs(context.x))
    )
    sums = design.expand_to_design_columns(sums, lambda factor: factor.row_counts)
    max_magnitude = design.expand_to_design_columns(max_magnitude, 1.0)
    _, initial = compute_scatter(
        context, sums / context.row_counts[:, None], max_magnitude, design=design
    )
    context.require_in_range(np.isfinite(initial.center + initial.residual_std).all(1))
    absolute_weights = np.abs(initial.weights)
    term_magnitude = (absolute_weights @ initial.column_std[:, :, None])[..., 0]
    is_ill_conditioned = any_per_group(
        term_magnitude / initial.residual_std > MAX_CANCELLATION_RATIO
    )

    # For ill-conditioned groups, factorize the covariance of the first pass's whitened residuals.
    residuals = (design.values - initial.center).apply_matrix(initial.whitener, triangular=True)
    _, mean, covariance = _compute_moments(context, residuals, group_mask=is_ill_conditioned)
    column_errors = design.compute_rounding_errors(context) * max_magnitude
    tolerance = (absolute_weights @ column_errors[:, :, None])[..., 0]
    predictors = slice(0, design.column_count - 1 if has_response else design.column_count)
    predictor_tolerance = np.maximum(tolerance, COLLINEARITY_TOLERANCE * initial.column_std)
    tolerance[:, predictors] = predictor_tolerance[:, predictors]
    correction = factorize_covariance(mean, covariance, initial.residual_std, tolerance)
    refined = initial._replace(
        weights=correction.weights @ initial.weights,
        residual_std=correction.residual_std,
        is_free=correction.is_free,
    )

    def select_by_group(refined_array: Array, initial_array: Array) -> Array:
        return np.where(is_ill_conditioned, refined_array.T, initial_array.T).T

    return tree_utils.map_structures(select_by_group, refined, initial)
