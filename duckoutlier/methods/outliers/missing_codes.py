"""Codes such as -9999 that fill much of a column, and so are its way to say "not known".

A rarer code is flagged as a sentinel. A frequent one would become the column's usual value, and
make the real values look wrong.
"""

import numpy as np

from duckoutlier.methods.outliers.arrays import count_true
from duckoutlier.methods.outliers.fences import MAX_SENTINEL_FRACTION
from duckoutlier.numerics import Array

# -9 and -1 are left out, since they are often real values.
_CODES = 1 - 10.0 ** np.arange(2, 10)
# No cell that the numeric models read has this value.
NO_CODE = np.inf


def find_missing_codes(x: Array) -> Array | None:
    """Return each column's code or `NO_CODE`, as (group, column), or None if no column has one.

    Args:
        x: (group, column, row), with NaN for a missing cell.
    """
    minima = np.fmin.reduce(x, 2)
    is_code = np.isin(minima, _CODES)
    if not is_code.any():
        return None
    is_code &= count_true(x == minima[..., None]) > MAX_SENTINEL_FRACTION * count_true(~np.isnan(x))
    return np.where(is_code, minima, NO_CODE) if is_code.any() else None
