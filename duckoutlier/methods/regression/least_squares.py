"""Least-squares regression of the last column on the others, and its per-row diagnostics.

The diagnostics use the closed forms of Belsley, Kuh and Welsch (1980), so no row needs a refit.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from duckoutlier.core.explanation import Annotation, Explanation
from duckoutlier.core.factors import Factor
from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.options import Option
from duckoutlier.expressions.nodes import Expression, Row, maximum, sqrt, where
from duckoutlier.methods.moments import compute_classical_scatter
from duckoutlier.methods.regression.design import DesignMatrix
from duckoutlier.numerics import TINY, Array
from duckoutlier.numerics.scatter import ROUNDING_TOLERANCE_FACTOR, Scatter

# A leverage within this distance of 1 is treated as exactly 1.
LEVERAGE_TOLERANCE = 1e-11
# When the other rows fit perfectly, rounding leaves this fraction of the residual sum of squares.
MIN_RESIDUAL_FRACTION = 1e-15


def make_cutoff_option(default_text: str) -> Option:
    """Return the `cutoff` option of a method whose default is described by `default_text`."""
    help_text = f"The score above which a row is flagged. By default, {default_text}."
    return Option("cutoff", float, None, help_text, minimum=0)


def resolve_cutoff(context: FitContext, cutoff: float | None, default: Array | float) -> Array:
    """Return `cutoff`, or `default` if it is None, broadcast to shape (group,)."""
    return np.zeros(len(context.row_counts)) + (default if cutoff is None else cutoff)


class LeastSquaresFit(NamedTuple):
    """An ordinary least-squares fit with an intercept."""

    scatter: Scatter
    """The scatter of the predictors and the response. Its last row of weights is the regression."""
    row_count: Array
    rounding_error: Array
    """The largest absolute residual that counts as a rounding error, of shape (group,)."""
    factors: tuple[Factor, ...] = ()

    @classmethod
    def from_context(
        cls, context: FitContext, min_degrees_of_freedom: int = 2
    ) -> "LeastSquaresFit":
        """Fit each group that has `min_degrees_of_freedom` more rows than coefficients."""
        design = DesignMatrix.from_context(context)
        design.require_row_count(
            context, design.count_coefficients(context) + min_degrees_of_freedom
        )
        scatter = compute_classical_scatter(context, design, has_response=True)
        column_errors = design.compute_rounding_errors(context) * (
            np.abs(scatter.center) + scatter.column_std
        )
        residual_error = (np.abs(scatter.weights[:, -1]) * column_errors).sum(1)
        # For an exact fit, the scatter already holds the residual's rounding error.
        residual_error = np.where(
            scatter.is_free[:, -1], residual_error, scatter.residual_std[:, -1]
        )
        return cls(
            scatter, context.row_counts, ROUNDING_TOLERANCE_FACTOR * residual_error, design.factors
        )

    @property
    def predictor_scatter(self) -> Scatter:
        return self.scatter.take_leading_columns(self.scatter.center.shape[1] - 1)


def whiten_predictors(predictors: Expression, scatter: Scatter, row_count: Array) -> Expression:
    """Return a row's coordinates in an orthonormal basis of the centered predictor columns."""
    basis = _compute_orthonormal_basis(scatter, row_count)
    return (predictors - scatter.center).apply_matrix(basis, triangular=True)


def _compute_orthonormal_basis(scatter: Scatter, row_count: Array) -> Array:
    whitener = np.where(scatter.is_free[:, :, None], scatter.whitener, 0)
    return whitener / np.sqrt(row_count - 1)[:, None, None]


def compute_coefficient_sensitivity(
    predictor_scatter: Scatter, row_count: Array
) -> tuple[Array, Array]:
    """Compute how the coefficients (intercept first) respond to a change in one row's response.

    Returns:
        The matrix that maps a row's whitened predictors to the changes, of shape (group,
        coefficient, predictor), and the coefficients' standard errors for a residual standard
        deviation of 1, of shape (group, coefficient). Both are 0 for an aliased term.
    """
    basis = _compute_orthonormal_basis(predictor_scatter, row_count)
    intercept_sensitivity = -(basis @ predictor_scatter.center[:, :, None])
    sensitivity = np.concatenate([intercept_sensitivity, basis], axis=2).swapaxes(1, 2)
    errors = np.hypot.reduce(sensitivity, axis=2, initial=0)
    errors[:, 0] = np.hypot(errors[:, 0], 1 / np.sqrt(row_count))
    return sensitivity, errors


class RowDiagnostics:
    """Expressions for one row's regression diagnostics.

    Attributes:
        design: The row's design columns.
        row_count: The number of fitted rows, of shape (group,).
        coefficient_count: The number of estimable coefficients including the intercept.
        fitted: The fitted value.
        residual: The residual, or 0 if it is within rounding error.
        leverage: The hat value.
        has_unit_leverage: Whether the leverage is 1, which leaves most diagnostics undefined.
    """

    def __init__(self, row: Row, fit: LeastSquaresFit) -> None:
        self.design = DesignMatrix(row, fit.factors)
        self._predictor_scatter = fit.predictor_scatter
        self.row_count = fit.row_count
        self.coefficient_count = self._predictor_scatter.rank + 1
        self._degrees_of_freedom = self.row_count - self.coefficient_count
        variance_ratio = (self.row_count - 1) / self._degrees_of_freedom
        self._sigma = fit.scatter.residual_std[:, -1] * np.sqrt(variance_ratio)

        center, weights = fit.scatter.center, fit.scatter.weights[:, -1]
        raw_residual = (self.design.values - center).dot(weights)
        self.fitted = self.design.predict_response(center, weights)
        self.residual = where(abs(raw_residual) > fit.rounding_error, raw_residual, 0.0)

        self._coordinates = whiten_predictors(
            self.design.values[:-1], self._predictor_scatter, self.row_count
        )
        self.leverage = self._coordinates.dot(self._coordinates) + 1 / self.row_count
        self._one_minus_leverage = maximum(1.0 - self.leverage, LEVERAGE_TOLERANCE)
        self.has_unit_leverage = self.leverage > 1 - LEVERAGE_TOLERANCE

    @property
    def unscored_annotations(self) -> list[Annotation]:
        """The reasons for which a row has no score, from the general to the most specific."""
        reason = "its leverage is 1: the fit passes through this row whatever its response is"
        singleton_annotations = self.design.annotate_singleton_levels(
            f"no other row has {{}}, so {reason}"
        )
        return [Annotation(self.has_unit_leverage, reason), *singleton_annotations]

    @cached_property
    def standardized_residual(self) -> Expression:
        """The internally studentized residual (R's `rstandard`)."""
        return self.residual * (1 / self._sigma) / sqrt(self._one_minus_leverage)

    @cached_property
    def studentized_residual(self) -> Expression:
        """The externally studentized residual (R's `rstudent`)."""
        degrees_of_freedom = self._degrees_of_freedom
        # The floor prevents a division by zero when the other rows fit perfectly.
        remaining_squares = maximum(
            degrees_of_freedom - self.standardized_residual * self.standardized_residual,
            degrees_of_freedom * MIN_RESIDUAL_FRACTION + TINY,
        )
        return (
            self.standardized_residual * np.sqrt(degrees_of_freedom - 1) / sqrt(remaining_squares)
        )

    @property
    def dffits(self) -> Expression:
        return self.studentized_residual * sqrt(self.leverage / self._one_minus_leverage)

    @property
    def cooks_distance(self) -> Expression:
        squared_residual = self.standardized_residual * self.standardized_residual
        return (
            squared_residual
            * self.leverage
            / self._one_minus_leverage
            * (1 / self.coefficient_count)
        )

    def compute_dfbetas(self, aliased_value: float) -> Expression:
        """Return DFBETAS for the intercept and each slope. Aliased terms get `aliased_value`."""
        sensitivity, errors = compute_coefficient_sensitivity(
            self._predictor_scatter, self.row_count
        )
        offset = np.zeros(errors.shape)
        offset[:, 0] = 1 / self.row_count
        is_estimable = errors > 0
        change = self._coordinates.apply_matrix(
            np.where(is_estimable[..., None], sensitivity / errors[..., None], 0)
        )
        change += np.where(is_estimable, offset / errors, aliased_value)
        return change * (self.studentized_residual / sqrt(self._one_minus_leverage))

    def explain_row(self) -> Explanation:
        """Attribute the score to the response, with an annotation if the leverage is high."""
        has_high_leverage = self.leverage > 2 * self.coefficient_count / self.row_count
        annotation = Annotation(has_high_leverage, "its predictors are unusual (high leverage)")
        return self.design.attribute_to_response(self.fitted, len(self.row_count), annotation)
