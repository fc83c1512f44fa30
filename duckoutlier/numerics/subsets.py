"""The moments of many subsets of the same rows, and the distances of the rows from each subset.

Each row x is augmented with a leading 1. The moment matrix M of a subset, which is the mean of
x x', then holds both its mean and its covariance S: det M = det S, and x' inv(M) x is 1 plus the
squared Mahalanobis distance of x.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.numerics.order_statistics import OrderStatistics
from duckoutlier.numerics.quantiles import compute_exact_quantiles
from duckoutlier.numerics.scatter import Scatter, factorize_covariance

# Added to the variances. A subset on a hyperplane then has by far the smallest determinant and
# still defines distances, which rank the rows on the hyperplane first.
RELATIVE_RIDGE = 1e-12
ABSOLUTE_RIDGE = 1e-14
# Standardized values are clipped here, so that their fourth powers do not overflow.
MAX_STANDARDIZED_VALUE = 1e50
# Up to this many augmented columns, all subsets use one table of each row's pairwise products.
MAX_PRODUCT_TABLE_COLUMNS = 32


class StandardizedSample(NamedTuple):
    z: Array
    """(group, column, row): (x - median) / column_scale, and 0 for padding rows."""
    median: Array
    """(group, column)"""
    column_scale: Array
    """(group, column): the median nonzero absolute deviation, or 1 for a constant column."""


def standardize_sample(x: Array, row_count: Array) -> StandardizedSample:
    """Center and scale each column robustly.

    Args:
        x: Shape (group, column, row).
        row_count: The number of rows before the padding, (group,).
    """
    row_mask = (np.arange(x.shape[2]) < row_count[:, None])[:, None]
    median = compute_exact_quantiles(np.where(row_mask, x, np.inf), row_count, [0.5])[:, 0]
    centered = np.where(row_mask, x - median[:, :, None], 0)
    # Without the zero deviations, the scale is positive even if most values equal the median.
    deviations = np.where(centered != 0, np.abs(centered), np.inf)
    nonzero_count = np.isfinite(deviations).sum(2)
    middle_rank = nonzero_count[..., None] // 2
    column_scale = OrderStatistics(deviations, nonzero_count).take_ranks(middle_rank)[..., 0]
    column_scale = np.where(np.isfinite(column_scale), column_scale, 1.0)
    limit = MAX_STANDARDIZED_VALUE
    z = np.clip(centered / column_scale[:, :, None], -limit, limit)
    return StandardizedSample(z, median, column_scale)


class AugmentedRows:
    """Standardized rows with a leading column of ones.

    Attributes:
        row_count: The number of rows before the padding, (group,).
        row_mask: False for padding rows, (group, row).
        values: Shape (group, column + 1, row).
    """

    def __init__(self, z: Array, row_count: Array) -> None:
        self.row_count = row_count
        self.row_mask = np.arange(z.shape[2]) < row_count[:, None]
        self.values = np.concatenate([np.ones((len(z), 1, z.shape[2])), z], axis=1)
        self._column_pairs = np.tril_indices(self.values.shape[1])

    @cached_property
    def _product_table(self) -> Array:
        """The product of each pair of columns, as (group, pair, row)."""
        i, j = self._column_pairs
        return self.values[:, i] * self.values[:, j]

    def _uses_product_table(self, subset_count: int) -> bool:
        return self.values.shape[1] <= min(MAX_PRODUCT_TABLE_COLUMNS, 4 * subset_count)

    def compute_moments(self, members: Array) -> Array:
        """Return the moment matrix of each subset, as (group, subset, column + 1, column + 1).

        Args:
            members: A mask or row weights, (group, subset, row).
        """
        if self._uses_product_table(members.shape[1]):
            sums = members.astype(np.float64) @ self._product_table.swapaxes(1, 2)
            i, j = self._column_pairs
            pair_indices = np.zeros((self.values.shape[1], self.values.shape[1]), np.intp)
            pair_indices[i, j] = pair_indices[j, i] = np.arange(sums.shape[2])
            return (sums / sums[..., :1]).take(pair_indices, axis=2)
        weighted = (self.values * weights[:, None] for weights in members.swapaxes(0, 1))
        sums = np.stack([values @ self.values.swapaxes(1, 2) for values in weighted], axis=1)
        return sums / sums[..., :1, :1]

    def compute_distances(self, whitener: Array) -> Array:
        """Return squared distances as (group, subset, row), with infinity for padding rows.

        Args:
            whitener: From `compute_whitener`, (group, subset, column, column + 1).
        """
        if self._uses_product_table(whitener.shape[1]):
            quadratic_form = whitener.swapaxes(2, 3) @ whitener
            i, j = self._column_pairs
            pair_weights = quadratic_form[..., i, j] * np.where(i == j, 1, 2)
            distances = pair_weights @ self._product_table
        else:
            whitened = (matrix @ self.values for matrix in whitener.swapaxes(0, 1))
            distances = np.stack([np.einsum("gin,gin->gn", z, z) for z in whitened], axis=1)
        if not self.row_mask.all():
            np.copyto(distances, np.inf, where=~self.row_mask[:, None])
        return distances

    def find_independent_columns(self) -> Array:
        """Return a mask (group, column) of the columns linearly independent of earlier ones."""
        return self.compute_bounded_scatter().is_free[:, 1:]

    def compute_bounded_scatter(self) -> Scatter:
        """Factorize the uncentered moments of the rows, each normalized to length 1.

        Without the normalization, a few extreme rows could make a column appear dependent.
        """
        weights = self.row_mask / (self.values**2).sum(1)
        moments = self.compute_moments(weights[:, None])[:, 0]
        ones = np.ones(moments.shape[:2])
        return factorize_covariance(ones, moments, ones, ones * np.sqrt(RELATIVE_RIDGE))


def compute_whitener(moments: Array) -> tuple[Array, Array]:
    """Return the whitening matrix and log det S of each moment matrix.

    The whitener has shape (..., column, column + 1). It maps an augmented row to its deviation
    from the subset's mean, in coordinates in which S is the identity.
    """
    identity = np.eye(moments.shape[-1])
    regularized = moments * (1 + RELATIVE_RIDGE * identity) + ABSOLUTE_RIDGE * identity
    cholesky = np.linalg.cholesky(regularized)
    pivots = np.diagonal(cholesky, axis1=-2, axis2=-1)
    return _invert_lower_triangular(cholesky)[..., 1:, :], 2 * np.log(pivots).sum(-1)


def _invert_lower_triangular(matrices: Array) -> Array:
    size = matrices.shape[-1]
    if matrices.size < 2 * size**3:
        return np.linalg.inv(matrices)
    # For many small matrices, forward substitution that is vectorized over the batch is faster
    # than one LAPACK call for each matrix.
    batch_last = np.ascontiguousarray(np.moveaxis(matrices, (-2, -1), (0, 1)))
    inverse = np.zeros_like(batch_last)
    for j in range(size):
        inverse[j, j] = 1 / batch_last[j, j]
        products = np.einsum("k...,ki...->i...", batch_last[j, :j], inverse[:j, :j])
        inverse[j, :j] = products * -inverse[j, j]
    return np.ascontiguousarray(np.moveaxis(inverse, (0, 1), (-2, -1)))


def compute_radius(distances: Array, h: Array) -> Array:
    """Return the h-th smallest of `distances` (group, subset, row), with `h` as (group,)."""
    if h.min() == h.max():
        return np.partition(distances, h[0] - 1)[..., h[0] - 1]
    return np.take_along_axis(np.sort(distances), h[:, None, None] - 1, axis=2)[..., 0]


def select_nearest(distances: Array, h: Array) -> tuple[Array, Array]:
    """Return a mask of the `h` nearest rows, and `compute_radius`. Earlier rows win ties."""
    radius = compute_radius(distances, h)[..., None]
    members = distances <= radius
    excess_count = members.sum(2, dtype=np.int32) - h[:, None]
    tied_subsets = np.nonzero(excess_count > 0)
    if len(tied_subsets[0]):
        is_at_radius = distances[tied_subsets] == radius[tied_subsets]
        rank_from_end = np.cumsum(is_at_radius[:, ::-1], axis=1)[:, ::-1]
        is_excess = is_at_radius & (rank_from_end <= excess_count[tied_subsets][:, None])
        members[tied_subsets] &= ~is_excess
    return members, radius[..., 0]
