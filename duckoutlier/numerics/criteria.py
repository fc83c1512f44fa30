"""The objectives that MCD, MVE and MVV minimize over subsets of h rows.

Each returns the logarithm of its objective, with shape (group, subset).
"""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import numpy as np

from duckoutlier.numerics import TINY, Array


class SubsetStatistics(NamedTuple):
    """The statistics of candidate subsets from which a criterion is computed."""

    moments: Array
    """(group, subset, column + 1, column + 1), from `AugmentedRows.compute_moments`."""
    log_determinant: Array
    """(group, subset): of the covariance matrix."""
    get_squared_radius: Callable[[], Array]
    """Returns the squared distance that covers h rows. It is lazy, since only MVE needs it."""
    rank: Array
    """(group,): the number of linearly independent columns."""
    column_scale: Array
    """(group, column): the scale by which each column was standardized."""


Criterion: TypeAlias = Callable[[SubsetStatistics], Array]


def compute_log_determinant(subsets: SubsetStatistics) -> Array:
    """Return the MCD objective: the determinant of the covariance matrix."""
    return subsets.log_determinant


def compute_log_volume(subsets: SubsetStatistics) -> Array:
    """Return the MVE objective: the squared volume of the ellipsoid that covers h rows."""
    squared_radius = np.maximum(subsets.get_squared_radius(), TINY)
    return subsets.log_determinant + subsets.rank[:, None] * np.log(squared_radius)


def compute_log_vector_variance(subsets: SubsetStatistics) -> Array:
    """Return the MVV objective: the trace of the squared covariance, in the original units."""
    mean = subsets.moments[..., 0, 1:]
    covariance = subsets.moments[..., 1:, 1:] - mean[..., :, None] * mean[..., None, :]
    relative_scale = subsets.column_scale / subsets.column_scale.max(1, keepdims=True)
    scaled = covariance * (relative_scale[:, :, None] * relative_scale[:, None, :])[:, None]
    return np.log((scaled**2).sum((2, 3)) + TINY)
