"""Rounding of fitted parameters, so that a stored model does not disclose a row's exact value."""

import numpy as np

from duckoutlier.numerics import Array

# Adjacent grid points differ by 1.1%, which is far below the sampling error of a tail quantile.
STEPS_PER_OCTAVE = 64


def coarsen_size(size: Array) -> Array:
    """Round positive sizes to the nearest point of a geometric grid. Others are returned as is.

    The grid contains no integer, so a result is never mistaken for a row's value.

    >>> coarsen_size(np.array([52_341.0, 52_400.0, 0.0])).round(1).tolist()
    [52345.6, 52345.6, 0.0]
    """
    is_positive = (size > 0) & np.isfinite(size)
    # Sizes are often powers of two. The offset of 0.25 keeps those away from a rounding boundary.
    steps = np.round(np.log2(np.where(is_positive, size, 1)) * STEPS_PER_OCTAVE - 0.25) + 0.25
    return np.where(is_positive, np.exp2(steps / STEPS_PER_OCTAVE), size)


def coarsen_size_upward(size: Array) -> Array:
    """Round like `coarsen_size`, but never to a result below `size`."""
    return coarsen_size(size * 2 ** (1 / STEPS_PER_OCTAVE))


def round_upward(value: Array, max_change: Array | float) -> Array:
    """Round `value` up to a multiple of the largest power of two that is at most `max_change`.

    It is returned as is where `max_change` is not positive and finite.

    >>> round_upward(np.array([52_341.0, -0.3]), np.array([1500.0, 0.0])).tolist()
    [53248.0, -0.3]
    """
    can_round = (max_change > 0) & np.isfinite(max_change)
    step = np.exp2(np.floor(np.log2(np.where(can_round, max_change, 1))))
    rounded = np.ceil(value / step) * step
    return np.where(can_round & np.isfinite(rounded), rounded, value)
