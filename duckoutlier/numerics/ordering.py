"""A canonical row order, which is invariant to column scales; distinct keys, and their repeats."""

import numpy as np

from duckoutlier.numerics import Array

_SIGN_BIT = np.uint64(1 << 63)
# A table with this many entries for each key is still cheaper than sorting the keys.
_MAX_TABLE_ENTRIES_PER_KEY = 8


def argsort_rows(x: Array) -> Array:
    """Return the indices that sort the rows of each group lexicographically, with NaN last.

    `x` has shape (group, column, row), and the result (group, row).

    >>> argsort_rows(np.array([[[1, np.nan, -2, 1], [5, 0, 0, -5]]]))
    array([[2, 3, 0, 1]])
    """
    # Each row is encoded as bytes that compare like its numbers, so that one sort covers all
    # columns. Adding 0.0 converts -0.0 to 0.0.
    bits = np.where(np.isnan(x), np.inf, x + 0.0).swapaxes(1, 2).view(np.uint64)
    keys = np.ascontiguousarray(np.where(bits & _SIGN_BIT, ~bits, bits | _SIGN_BIT), dtype=">u8")
    return np.argsort(keys.view(f"S{8 * x.shape[1]}")[..., 0], kind="stable")


def find_distinct_integers(keys: Array) -> tuple[Array, Array]:
    """Return `np.unique(keys, return_inverse=True)`, without a sort if the `keys` are dense.

    >>> find_distinct_integers(np.array([7, 5, 7]))
    (array([5, 7]), array([1, 0, 1]))
    """
    min_key, max_key = (int(keys.min()), int(keys.max())) if len(keys) else (0, 0)
    if max_key - min_key >= _MAX_TABLE_ENTRIES_PER_KEY * len(keys):
        return np.unique(keys, return_inverse=True)
    offsets = keys - min_key
    is_present = np.zeros(max_key - min_key + 1, bool)
    is_present[offsets] = True
    distinct_offsets = np.flatnonzero(is_present)
    indices = np.empty(len(is_present), np.intp)
    indices[distinct_offsets] = np.arange(len(distinct_offsets))
    return distinct_offsets + min_key, indices[offsets]


def count_earlier_repeats(sorted_keys: Array) -> Array:
    """Return each element's index within its run of equal `sorted_keys`, along the last axis.

    >>> count_earlier_repeats(np.array([2, 2, 2, 5, 5])).tolist()
    [0, 1, 2, 0, 1]
    """
    indices = np.arange(sorted_keys.shape[-1])
    is_run_start = np.ones(sorted_keys.shape, bool)
    is_run_start[..., 1:] = sorted_keys[..., 1:] != sorted_keys[..., :-1]
    return indices - np.maximum.accumulate(indices * is_run_start, axis=-1)
