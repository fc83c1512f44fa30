"""Residual expressions of a linear model, and one step of iteratively reweighted least squares.

LTS and MM search on a sample, and then use these steps to refine the model on all rows.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.core.fit_context import FitContext
from duckoutlier.expressions.nodes import Expression, stack
from duckoutlier.methods.regression.design import DesignMatrix
from duckoutlier.numerics import Array
from duckoutlier.numerics.regression_problem import RobustLinearModel
from duckoutlier.numerics.scatter import (
    PRODUCT_RESOLUTION,
    ROUNDING_TOLERANCE_FACTOR,
    Scatter,
    factorize_covariance,
)

# A floor on the loss's curvature, relative to that of weighted least squares. It limits a Newton
# step to five times the reweighting step, which converges slowly but never overshoots.
MIN_RELATIVE_CURVATURE = 0.2


def compute_residual(design: DesignMatrix, model: RobustLinearModel) -> Expression:
    return (design.values - model.center).dot(model.weights)


def is_off_hyperplane(
    design: DesignMatrix,
    model: RobustLinearModel,
    tolerance_factor: float = ROUNDING_TOLERANCE_FACTOR,
) -> Expression:
    """Return whether a row's residual exceeds `tolerance_factor` times its rounding error.

    The rounding error grows with the distance of the predictors from the model's center.
    """
    max_deviation = stack(abs(standardize_predictors(design, model)), 1.0).max()
    return abs(compute_residual(design, model)) > max_deviation * (
        tolerance_factor * model.rounding_error
    )


def replace_zero_scale(scale: Array) -> Array:
    """Return `scale` with 0 replaced by 1, so that it is safe to divide by.

    A scale of 0 marks an exact fit, whose scaled residuals are not used.
    """
    return np.where(scale > 0, scale, 1)


def standardize_predictors(design: DesignMatrix, model: RobustLinearModel) -> Expression:
    """Return the predictors, centered and divided by the model's column scales."""
    return (design.values[:-1] - model.center[:, :-1]) * (1 / model.column_scale[:, :-1])


class WeightedStep(NamedTuple):
    """A weighted regression of a model's scaled residuals on its standardized predictors.

    The coefficients of this regression are the update that one reweighting step makes to the model.
    """

    model: RobustLinearModel
    """The model before the step."""
    scale: Array
    """The divisor of the residuals, of shape (group,)."""
    weight_sum: Array
    """The sum of the row weights, of shape (group,)."""
    residual_sum_of_squares: Array
    """The weighted sum of the squared scaled residuals before the step, of shape (group,)."""
    scatter: Scatter
    """The weighted mean and covariance of the predictors, followed by the scaled residual."""
    explained_sum_of_squares: Array
    """The amount by which the step reduces `residual_sum_of_squares`."""
    gradient: Array
    """The weighted sums of residual * (1, predictors), of shape (group, coefficient)."""

    @classmethod
    def from_context(
        cls,
        context: FitContext,
        design: DesignMatrix,
        model: RobustLinearModel,
        scale: Array,
        row_filter: Expression,
        group_mask: Array | None = None,
        weights: Expression | None = None,
    ) -> "WeightedStep":
        """Compute the step in one pass over the rows.

        Args:
            context: The rows.
            design: Their design matrix.
            model: The current model.
            scale: The residual scale, of shape (group,). It is 0 for an exact fit.
            row_filter: The condition for a row to take part.
            group_mask: The groups that need the step. By default, all.
            weights: A row's weight. By default, 1.
        """
        scale = replace_zero_scale(scale)
        values = stack(
            standardize_predictors(design, model), compute_residual(design, model) * (1 / scale)
        )
        weight_sum, sums, products = context.compute_cross_products(
            values, row_filter, group_mask, weights
        )
        mean = sums / weight_sum[:, None]
        covariance = products / weight_sum[:, None, None] - mean[:, :, None] * mean[:, None]

        rounding_error = design.compute_rounding_errors(context) * (
            np.abs(model.center) / model.column_scale + 1
        )
        rounding_error[:, -1] = 0
        # The computed variance of a constant column is the rounding error of its squares.
        rounding_error += np.sqrt(PRODUCT_RESOLUTION) * np.abs(mean)
        scatter = factorize_covariance(mean, covariance, np.ones_like(mean), rounding_error)

        explained = sums[:, -1] * mean[:, -1]
        explained -= weight_sum * (scatter.weights[:, -1, :-1] * covariance[:, -1, :-1]).sum(1)
        gradient = np.hstack([sums[:, -1:], products[:, -1, :-1]])
        return cls(model, scale, weight_sum, products[:, -1, -1], scatter, explained, gradient)

    def apply_step(self, group_mask: Array, step_size: Array | float = 1) -> RobustLinearModel:
        """Return the model after `step_size` times the step, for the groups in `group_mask`."""
        weights = self.scatter.weights[:, -1]
        update = np.column_stack([(weights * self.scatter.center).sum(1), -weights[:, :-1]])
        return self._update_model(group_mask, (update.T * step_size).T)

    def apply_newton_step(self, group_mask: Array, hessian: Array) -> RobustLinearModel:
        """Return the model after a Newton step, for the groups in `group_mask`.

        Args:
            group_mask: Shape (group,). Other groups keep their model.
            hessian: The loss's second derivatives, of shape (group, coefficient, coefficient).
        """
        basis = np.nan_to_num(self._compute_basis() / np.sqrt(self.weight_sum)[:, None, None])
        relative_hessian = np.nan_to_num(basis @ hessian @ basis.swapaxes(1, 2))
        eigenvalues, eigenvectors = np.linalg.eigh(relative_hessian)
        basis = eigenvectors.swapaxes(1, 2) @ basis
        curvature = np.maximum(eigenvalues, MIN_RELATIVE_CURVATURE)
        coordinates = (basis @ self.gradient[..., None])[..., 0] / curvature
        return self._update_model(group_mask, (coordinates[:, None] @ basis)[:, 0])

    def _compute_basis(self) -> Array:
        """Return the matrix that maps (1, predictors) to coordinates orthonormal under the weights.

        Its shape is (group, coefficient, coefficient), and its rows for aliased terms are 0.
        """
        predictors = self.scatter.take_leading_columns(self.gradient.shape[1] - 1)
        whitener = np.where(predictors.is_free[:, :, None], predictors.whitener, 0)
        basis = np.pad(whitener, ((0, 0), (1, 0), (1, 0)))
        basis[:, 0, 0] = 1
        basis[:, 1:, :1] = -whitener @ predictors.center[..., None]
        return basis

    def _update_model(self, group_mask: Array, update: Array) -> RobustLinearModel:
        """Add `update`, a standardized intercept and slopes of shape (group, coefficient)."""
        model = self.model
        update = np.where(group_mask[:, None], update * self.scale[:, None], 0)
        center = model.center.copy()
        center[:, -1] += update[:, 0]
        weights = model.weights.copy()
        weights[:, :-1] -= update[:, 1:] / model.column_scale[:, :-1]
        return model._replace(center=center, weights=weights)


def compute_gram_matrix(
    context: FitContext,
    values: Expression,
    row_filter: Expression,
    group_mask: Array,
    weights: Expression,
) -> Array:
    """Return the weighted Gram matrix of (1, `values`), of shape (group, 1 + p, 1 + p)."""
    weight_sum, sums, products = context.compute_cross_products(
        values, row_filter, group_mask, weights
    )
    first_row = np.hstack([weight_sum[:, None], sums])[:, None]
    other_rows = np.concatenate([sums[:, :, None], products], axis=2)
    return np.concatenate([first_row, other_rows], axis=1)
