"""A factorization of covariance matrices of any rank, for distances and regressions."""

from typing import NamedTuple

import numpy as np

from duckoutlier.numerics import Array, ensure_positive

# A residual variance that is computed from sums of products is accurate to about this fraction of
# the variances that it is derived from.
PRODUCT_RESOLUTION = 1e-13
# A row is off a hyperplane if its residual exceeds this many times the rounding error.
ROUNDING_TOLERANCE_FACTOR = 10.0


class Scatter(NamedTuple):
    """A center, and a covariance matrix as the regression of each column on those before it.

    A column is free unless its regression explains it completely, in which case it is constant or
    a linear combination of earlier columns. This is a Cholesky factorization that tolerates such
    columns. Unlike an eigendecomposition, it does not depend on the columns' units.

    `weights` has shape (group, column, column), and the other fields (group, column).
    """

    center: Array
    column_std: Array
    """The standard deviation of each column, or 0 if that is within its rounding error."""
    weights: Array
    """Lower triangular, with a unit diagonal: `weights @ (x - center)` are the residuals."""
    residual_std: Array
    """The standard deviation of each residual, or its rounding error if the column is not free."""
    is_free: Array

    @property
    def whitener(self) -> Array:
        """The matrix that maps `x - center` to uncorrelated, standardized residuals."""
        return self.weights / self.residual_std[:, :, None]

    @property
    def is_varying(self) -> Array:
        return self.column_std > 0

    @property
    def rank(self) -> Array:
        return self.is_free.sum(1)

    @classmethod
    def create_empty(cls, column_count: int) -> "Scatter":
        """Return a scatter with zero groups."""
        vector = np.zeros((0, column_count))
        matrix = np.zeros((0, column_count, column_count))
        return cls(vector, vector, matrix, vector, vector.astype(bool))

    def take_leading_columns(self, column_count: int) -> "Scatter":
        """Return the scatter of the first `column_count` columns."""
        truncated = Scatter(*(field[:, :column_count] for field in self))
        return truncated._replace(weights=truncated.weights[:, :, :column_count])

    def scale_covariance(self, factor: Array) -> "Scatter":
        """Return the scatter with its covariance multiplied by `factor`, of shape (group,)."""
        std_factor = np.sqrt(factor)[:, None]
        residual_std = np.where(self.is_free, self.residual_std * std_factor, self.residual_std)
        return self._replace(column_std=self.column_std * std_factor, residual_std=residual_std)


def factorize_covariance(
    center: Array,
    covariance: Array,
    column_scale: Array,
    rounding_error: Array,
    min_variance_fraction: float = 0,
) -> Scatter:
    """Return the `Scatter` of x.

    Args:
        center: The center of x, (group, column).
        covariance: The covariance of x / `column_scale`, (group, column, column).
        column_scale: Shape (group, column).
        rounding_error: The absolute rounding error of x, (group, column).
        min_variance_fraction: A column is also not free if its regression leaves less than this
            fraction of its variance unexplained.
    """
    scaled_std = np.sqrt(np.maximum(np.diagonal(covariance, axis1=1, axis2=2), 0))
    is_varying = scaled_std * column_scale > rounding_error
    column_std = np.where(is_varying, scaled_std * column_scale, 0.0)
    inverse_std = np.where(is_varying, 1 / scaled_std, 0.0)
    correlation = covariance * inverse_std[:, :, None] * inverse_std[:, None, :]
    nonzero_std = np.where(is_varying, column_std, 1.0)
    weights, residual_std, is_free = _factorize_correlation(
        correlation, rounding_error / nonzero_std, min_variance_fraction
    )
    weights = weights * nonzero_std[:, :, None] / nonzero_std[:, None, :]
    # A slope overflows if the scales of two columns are too far apart.
    weights[np.isinf(weights)] = np.nan
    residual_std = np.where(is_varying, residual_std * nonzero_std, ensure_positive(rounding_error))
    return Scatter(center, column_std, weights, residual_std, is_free & is_varying)


def _factorize_correlation(
    correlation: Array, rounding_error: Array, min_variance: float
) -> tuple[Array, Array, Array]:
    """Regress each standardized column on those before it.

    Returns:
        The fields `weights`, `residual_std` and `is_free` of a `Scatter`.
    """
    # With the group axis last, each step is a few long vector operations, even for few columns.
    correlation = np.ascontiguousarray(correlation.T)
    rounding_error = rounding_error.T
    weights = np.zeros_like(correlation)
    variance = np.empty(rounding_error.shape)
    precision = np.zeros(rounding_error.shape)
    for j in range(len(correlation)):
        earlier_weights = weights[:j, :j]
        column_weights = weights[j, : j + 1]  # A view, which is filled below.
        # The earlier residuals are uncorrelated, so each slope is a simple regression.
        covariances = np.einsum("ikg,kg->ig", earlier_weights, correlation[j, :j])
        slopes = covariances * precision[:j]
        column_weights[:j] = -np.einsum("ig,ikg->kg", slopes, earlier_weights)
        column_weights[j] = 1
        residual_variance = correlation[j, j] - (slopes * covariances).sum(0)

        product_error = PRODUCT_RESOLUTION * (column_weights**2).sum(0)
        input_error = (np.abs(column_weights) * rounding_error[: j + 1]).sum(0) ** 2
        variance_floor = np.maximum(product_error + input_error, min_variance)
        variance[j] = np.maximum(residual_variance, variance_floor)
        precision[j] = np.where(residual_variance > variance_floor, 1 / variance[j], 0)
    return np.ascontiguousarray(weights.transpose(2, 0, 1)), np.sqrt(variance.T), precision.T > 0


def regress_on_others(scatter: Scatter, factor_mask: Array | None = None) -> tuple[Array, Array]:
    """Regress each column on all the others, with one inverse of the correlation matrix.

    Args:
        factor_mask: The rows of the factorization to use, (group, column). By default, those of
            all columns that are not constant.

    Returns:
        The weights (group, column, column), whose row j maps `x - center` to the residual of
        column j, and the standard deviations of the residuals (group, column).
    """
    is_varying = scatter.is_varying
    nonzero_std = np.where(is_varying, scatter.column_std, 1.0)
    if factor_mask is None:
        factor_mask = is_varying
    whitener = np.where(factor_mask[:, :, None], scatter.whitener * nonzero_std[:, None, :], 0.0)
    precision = whitener.swapaxes(1, 2) @ whitener
    variance_inflation = np.diagonal(precision, axis1=1, axis2=2)
    has_regression = variance_inflation > 0
    std_ratios = nonzero_std[:, :, None] / nonzero_std[:, None, :]
    weights = precision / variance_inflation[:, :, None] * std_ratios
    weights = np.where(has_regression[:, :, None], weights, np.eye(nonzero_std.shape[1]))
    residual_std = np.where(has_regression, nonzero_std / np.sqrt(variance_inflation), np.inf)
    return weights, np.where(is_varying, residual_std, scatter.residual_std)
