"""A fast robust covariance from deterministic starts.

It is a simplified DetMCD (Hubert, Rousseeuw and Verdonck 2012). In this module `z` holds
standardized values, with shape (group, column, row).
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.numerics.quantiles import compute_masked_quantiles

SUPPORT_FRACTION = 0.75
C_STEP_COUNT = 4


class CovarianceEllipsoid(NamedTuple):
    """A mean and a covariance matrix of full rank."""

    center: Array
    """(group, column)"""
    whitener: Array
    """(group, column, column): the inverse of the covariance's lower Cholesky factor."""
    log_determinant: Array
    """(group,)"""

    def compute_squared_distances(self, z: Array) -> Array:
        """Return the squared Mahalanobis distances of `z`, as (group, row)."""
        whitened = self.whitener @ (z - self.center[:, :, None])
        return np.einsum("gpn,gpn->gn", whitened, whitened)


def fit_covariance_ellipsoid(
    z: Array, weights: Array, ridge: Array, shrinkage: Array
) -> CovarianceEllipsoid:
    """Return the weighted mean and the regularized covariance of `z`.

    Args:
        weights: Row weights or a row mask, (group, row).
        ridge: Added to the variances. Broadcast against (group, column).
        shrinkage: The fraction by which the correlations are shrunk towards 0, (group,).
    """
    weights = weights.astype(np.float64, copy=False)
    total_weight = weights.sum(1)[:, None]
    center = (z @ weights[:, :, None])[..., 0] / total_weight
    centered = z - center[:, :, None]
    covariance = (centered * weights[:, None]) @ centered.swapaxes(1, 2) / total_weight[:, :, None]
    variances = np.diagonal(covariance, axis1=1, axis2=2) * (1 + 1e-12) + ridge
    covariance *= 1 - shrinkage[:, None, None]
    np.einsum("gii->gi", covariance)[...] = variances
    cholesky = np.linalg.cholesky(covariance)
    log_determinant = 2 * np.log(np.diagonal(cholesky, axis1=1, axis2=2)).sum(1)
    return CovarianceEllipsoid(center, _invert_lower_triangular(cholesky), log_determinant)


def _invert_lower_triangular(matrices: Array) -> Array:
    """Invert by forward substitution. For many small matrices, it is faster than LAPACK."""
    reciprocals = 1 / np.diagonal(matrices, axis1=1, axis2=2)
    negated = matrices * -reciprocals[..., None]
    inverse = np.zeros_like(matrices)
    np.einsum("gii->gi", inverse)[...] = reciprocals
    for row in range(1, matrices.shape[1]):
        inverse[:, row : row + 1, :row] = negated[:, row : row + 1, :row] @ inverse[:, :row, :row]
    return inverse


def find_support_subset(z: Array, mask: Array, ridge: Array, shrinkage: Array) -> Array:
    """Return a mask of the most concentrated `SUPPORT_FRACTION` of the rows in `mask`.

    Args:
        z: Must be centered on its column medians.
        mask: The rows to consider, (group, row).
        ridge: As in `fit_covariance_ellipsoid`.
        shrinkage: As in `fit_covariance_ellipsoid`.
    """

    def select_support(squared_distances: Array) -> Array:
        radius = compute_masked_quantiles(squared_distances[:, None], mask, [SUPPORT_FRACTION])[
            :, 0
        ]
        return mask & (squared_distances <= radius)

    squared_norms = np.einsum("gpn,gpn->gn", z, z)
    median_squared_norm = (
        compute_masked_quantiles(squared_norms[:, None], mask, [0.5])[:, 0] + 1e-12
    )
    # The first start is the ball around the medians. The second bounds the influence of each row,
    # like a spatial sign covariance, and so preserves the correlations.
    ball_start = select_support(squared_norms)
    spatial_sign_start = mask / np.maximum(squared_norms / median_squared_norm, 1)

    best_members = mask
    best_log_determinant = np.full(len(z), np.inf)
    for members in (ball_start, spatial_sign_start):
        for _ in range(C_STEP_COUNT):
            fitted = fit_covariance_ellipsoid(z, members, ridge, shrinkage)
            members = select_support(fitted.compute_squared_distances(z))
        is_better = fitted.log_determinant < best_log_determinant - 1e-9
        best_members = np.where(is_better[:, None], members, best_members)
        best_log_determinant = np.minimum(fitted.log_determinant, best_log_determinant)
    return best_members
