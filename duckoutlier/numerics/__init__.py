"""Numerical routines on numpy arrays, independent of any SQL engine.

They process many groups at once. Unless a docstring says otherwise, the first axis of every array
is the group.
"""

from typing import Any, TypeAlias

import numpy as np

Array: TypeAlias = np.ndarray[Any, np.dtype[Any]]

EPSILON = float(np.finfo(np.float64).eps)
# A lower bound for denominators and for the arguments of logarithms.
TINY = 1e-300


def ensure_positive(scale: Array) -> Array:
    """Replace each `scale` that is not positive by 1e-100, so that it can be a denominator.

    The replacement is large enough that the square of a quotient does not overflow, which would
    be an error in PostgreSQL.
    """
    return np.where(scale > 0, scale, 1e-100)


def any_per_group(mask: Array) -> Array:
    """Return whether any entry of each group is true. `mask` has shape (group, ...)."""
    return np.asarray(mask.any(axis=tuple(range(1, mask.ndim))))


def all_per_group(mask: Array) -> Array:
    """Return whether all entries of each group are true. `mask` has shape (group, ...)."""
    return ~any_per_group(~mask)
