"""The standard errors of an MM-estimate and the factor for its R², as in R's `summary.lmrob`."""

import numpy as np

from duckoutlier.core.fit_context import Aggregate, FitContext
from duckoutlier.expressions.nodes import Expression, stack
from duckoutlier.methods.regression.design import DesignMatrix
from duckoutlier.methods.regression.mm import (
    MmEstimate,
    compute_bisquare_root_weight,
    compute_psi_derivative,
)
from duckoutlier.methods.regression.weighted_step import (
    WeightedStep,
    compute_gram_matrix,
    compute_residual,
    replace_zero_scale,
    standardize_predictors,
)
from duckoutlier.numerics import Array
from duckoutlier.numerics.fast_lts import solve_normal_equations
from duckoutlier.numerics.fast_s import BREAKDOWN_POINT, M_TUNING_CONSTANT, S_TUNING_CONSTANT

# This factor makes R² consistent at the normal model (Renaud and Victoria-Feser 2010).
R_SQUARED_CONSISTENCY_FACTOR = 1.207617


def compute_standard_errors(
    context: FitContext, design: DesignMatrix, fit: MmEstimate, step: WeightedStep
) -> Array:
    """Compute the sandwich standard errors of Croux, Dhaene and Hoorelbeke (2003).

    They include the sampling error of the scale estimate.

    Args:
        context: The rows.
        design: Their design matrix.
        fit: The MM-estimate.
        step: A reweighting step that starts from `fit.model`.

    Returns:
        Shape (group, coefficient), intercept first. The errors are 0 for an exact fit, and
        meaningless for an aliased term.
    """
    model = fit.model
    has_scale = fit.scale > 0
    scale = replace_zero_scale(fit.scale)
    scaled_residual = compute_residual(design, model) * (1 / scale)
    root_weight = compute_bisquare_root_weight(design, model, scale, M_TUNING_CONSTANT)
    psi = scaled_residual * root_weight * root_weight
    s_root_weight = compute_bisquare_root_weight(design, fit.s_model, scale, S_TUNING_CONSTANT)
    s_loss = 1.0 - s_root_weight * s_root_weight * s_root_weight

    # Work in an orthonormal basis, so that nearly collinear predictors lose no precision.
    scatter = step.scatter.take_leading_columns(design.column_count - 1)
    basis = np.where(scatter.is_free[:, :, None] & has_scale[:, None, None], scatter.whitener, 0)
    z = (standardize_predictors(design, model) - scatter.center).apply_matrix(
        basis, triangular=True
    )

    def sum_products(weights: Expression) -> Array:
        """Return the weighted Gram matrix of (1, z, scaled_residual)."""
        return compute_gram_matrix(
            context, stack(z, scaled_residual), root_weight > 0, has_scale, weights
        )

    hessian = sum_products(compute_psi_derivative(root_weight))
    meat = sum_products(psi * psi)[:, :-1, :-1]
    psi_loss_sums = sum_products(psi * s_loss)[:, 0, :-1]
    # This is the derivative of the S-estimate's loss with respect to -log(scale).
    loss_derivative = s_root_weight * s_root_weight * (1.0 - s_root_weight) * 6.0
    aggregates = context.compute_aggregates(
        (Aggregate.SUM, loss_derivative), (Aggregate.SUM, s_loss * s_loss), group_mask=has_scale
    )
    loss_derivative_sum, loss_square_sum = np.hstack(aggregates).T

    # Each row of `back_transform` maps the coefficients in that basis to one original coefficient.
    slopes = basis.swapaxes(1, 2) / model.column_scale[:, :-1, None]
    center = model.center[:, :-1] + scatter.center * model.column_scale[:, :-1]
    back_transform = np.zeros_like(meat)
    back_transform[:, 0, 0] = 1
    back_transform[:, 0, 1:] = -(center[:, None] @ slopes)[:, 0]
    back_transform[:, 1:, 1:] = slopes
    # Normalize the rows, so that the variances neither overflow nor underflow.
    row_norms = np.abs(back_transform).max(2)
    normalized_transform = back_transform.swapaxes(1, 2) / replace_zero_scale(row_norms)[:, None]

    bread = solve_normal_equations(
        np.nan_to_num(hessian[:, :-1, :-1]), normalized_transform
    ).swapaxes(1, 2)
    scale_sensitivity = (bread @ hessian[:, :-1, -1:])[..., 0] / loss_derivative_sum[:, None]
    variance = ((bread @ meat) * bread).sum(2)
    variance -= 2 * scale_sensitivity * (bread @ psi_loss_sums[..., None])[..., 0]
    variance += (
        scale_sensitivity**2 * (loss_square_sum - context.row_counts * BREAKDOWN_POINT**2)[:, None]
    )
    errors = np.sqrt(np.maximum(variance, 0)) * row_norms * scale[:, None]
    return np.where(has_scale[:, None], errors, 0)
