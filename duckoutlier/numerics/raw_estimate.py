"""The raw MCD, MVE or MVV estimate of a sample: the mean and covariance of its best h rows."""

from typing import NamedTuple

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.numerics.criteria import Criterion
from duckoutlier.numerics.distributions import compute_chi_square_quantile
from duckoutlier.numerics.fast_mcd import SCREENING_ROWS, SubsetSearch, find_best_subset
from duckoutlier.numerics.ordering import argsort_rows
from duckoutlier.numerics.scatter import ROUNDING_TOLERANCE_FACTOR, Scatter, factorize_covariance
from duckoutlier.numerics.subsets import AugmentedRows, StandardizedSample, standardize_sample

DEFAULT_START_COUNT = 500
# With more columns there are fewer starts: a random start is then almost never free of outliers,
# and its cost grows with the square of the column count.
MAX_COLUMNS_FOR_ALL_STARTS = 20
MIN_START_COUNT = 4


class RawEstimate(NamedTuple):
    """An estimate before correction and reweighting. The arrays have shape (group,)."""

    scatter: Scatter
    on_plane_fraction: Array
    """The fraction of the rows in the subset's affine span: 1, unless it is an exact fit."""
    support_fraction: Array
    """The size of the subset, as a fraction of the rows in its span."""
    coverage_factor: Array
    """The factor on the covariance that makes the normal tolerance ellipsoid for
    `support_fraction` cover that fraction of the rows."""
    max_squared_distance: Array
    """The largest squared distance of a row in the subset."""

    @classmethod
    def create_empty(cls, column_count: int) -> "RawEstimate":
        """Return an estimate with zero groups."""
        return cls(Scatter.create_empty(column_count), *np.zeros((4, 0)))

    @property
    def dimension(self) -> Array:
        """The degrees of freedom of a squared distance."""
        return np.maximum(self.scatter.rank, 1)


def compute_subset_size(row_count: Array, rank: Array, support_fraction: float) -> Array:
    """Return h, which is (n + p + 1) // 2 at a `support_fraction` of 0.5 and n at 1."""
    min_size = (row_count + rank + 1) // 2
    size = 2 * min_size - row_count + 2 * (row_count - min_size) * support_fraction
    return np.floor(size).astype(np.intp)


def get_default_start_count(column_count: int) -> int:
    fraction = min(MAX_COLUMNS_FOR_ALL_STARTS / column_count, 1) ** 2
    return max(int(DEFAULT_START_COUNT * fraction), MIN_START_COUNT)


def compute_raw_estimate(
    x: Array,
    sample_size: Array,
    group_row_count: Array,
    relative_precision: Array,
    criterion: Criterion,
    support_fraction: float,
    start_count: int | None,
    seed: int,
) -> RawEstimate:
    """Search for the h rows that minimize `criterion`, and return their mean and covariance.

    Args:
        x: The samples, (group, column, row).
        sample_size: The number of rows in `x` before the padding, (group,).
        group_row_count: The number of rows in the whole group, (group,).
        relative_precision: The relative rounding error of each column's values.
        support_fraction: Determines h, see `compute_subset_size`.
        start_count: The number of starts, or None for the default.
    """
    x = _sort_small_groups(x, sample_size)
    group_row_count = group_row_count.astype(np.intp)
    standardized = standardize_sample(x, sample_size)
    is_independent = AugmentedRows(standardized.z, sample_size).find_independent_columns()
    rank = is_independent.sum(1)
    group_h = compute_subset_size(group_row_count, rank, support_fraction)
    h = -(-group_h * sample_size // group_row_count)  # Rounds up.
    if start_count is None:
        start_count = get_default_start_count(x.shape[1])
    rows = AugmentedRows(standardized.z * is_independent[:, :, None], sample_size)
    search = SubsetSearch(rows, h, rank, standardized.column_scale, criterion)
    members = find_best_subset(search, start_count, seed) > 0

    scatter = _compute_subset_scatter(members, standardized, relative_precision)
    squared_distances = np.where(rows.row_mask, _compute_squared_distances(x, scatter), np.inf)
    is_on_plane = np.isfinite(squared_distances)
    on_plane_count = np.maximum(is_on_plane.sum(1), h)
    subset_fraction = h / on_plane_count
    radius = _interpolate_rank(np.sort(squared_distances), (on_plane_count - 1) * subset_fraction)
    level = np.minimum(subset_fraction, 1 - 0.5 / on_plane_count)
    coverage_factor = radius / compute_chi_square_quantile(level, scatter.rank)
    return RawEstimate(
        scatter,
        on_plane_fraction=on_plane_count / sample_size,
        support_fraction=subset_fraction,
        coverage_factor=np.where(coverage_factor > 0, coverage_factor, 1),
        max_squared_distance=np.where(members & is_on_plane, squared_distances, 0).max(1),
    )


def _compute_subset_scatter(
    members: Array, standardized: StandardizedSample, relative_precision: Array
) -> Scatter:
    """Return the mean and covariance of the rows in `members`, in the original units."""
    z, median, column_scale = standardized
    member_count = members.sum(1)[:, None]
    mean = (z * members[:, None]).sum(2) / member_count
    centered = (z - mean[:, :, None]) * members[:, None]
    covariance = centered @ centered.swapaxes(1, 2) / (member_count[:, :, None] - 1)
    center = median + mean * column_scale
    rounding_error = relative_precision * (np.abs(center) + column_scale)
    return factorize_covariance(center, covariance, column_scale, rounding_error)


def _compute_squared_distances(x: Array, scatter: Scatter) -> Array:
    """Return squared distances as (group, row), with infinity for rows off an exact fit."""
    z = scatter.whitener @ (x - scatter.center[:, :, None])
    off_plane_penalty = np.where(np.abs(z) > ROUNDING_TOLERANCE_FACTOR, np.inf, 0)
    return np.where(scatter.is_free[:, :, None], z**2, off_plane_penalty).sum(1)


def _interpolate_rank(sorted_values: Array, rank: Array) -> Array:
    """Interpolate `sorted_values` (group, row) at the fractional `rank` (group,)."""
    groups = np.arange(len(rank))
    lower = sorted_values[groups, np.floor(rank).astype(int)]
    upper = sorted_values[groups, np.ceil(rank).astype(int)]
    return lower + (rank % 1) * (upper - lower)


def _sort_small_groups(x: Array, sample_size: Array) -> Array:
    """Sort the rows of each small group, so that its starts depend only on its values and the seed.

    Only a larger group, which is screened on its first rows, must stay in random order.
    """
    is_small = sample_size <= SCREENING_ROWS
    if not is_small.any():
        return x
    small_samples = x[is_small, :, :SCREENING_ROWS]
    order = argsort_rows(small_samples)[:, None]
    x = x.copy()
    x[is_small, :, :SCREENING_ROWS] = np.take_along_axis(small_samples, order, 2)
    return x
