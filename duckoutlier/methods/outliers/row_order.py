"""An order of a sample's rows that barely changes when rows are appended to the table.

Several parts of the fit use only the leading rows. The engines shuffle a table that is used whole
by the rows' ranks, so one more row would give these parts a different subset.
"""

import numpy as np

from duckoutlier.core.sampling import GOLDEN_RATIO_FRACTION
from duckoutlier.methods.outliers.arrays import SortedValues
from duckoutlier.numerics import Array

# Every part of the fit uses all rows of a smaller group.
MIN_ROW_COUNT = 5000
# An arbitrary odd multiplier, from Steele, Lea and Flood's (2014) SplitMix64.
_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)


def order_rows_by_hash(x: Array, row_mask: Array) -> Array:
    """Return the indices that sort each large group's rows by a hash of their cells.

    Args:
        x: (group, column, row), with NaN for a missing cell.
        row_mask: (group, row): false for the padding, which stays last.
    """
    # In single precision, the hash ignores rounding errors.
    bits = np.where(np.isfinite(x), x + 0.0, np.inf).astype(np.float32).view(np.uint32)
    hashes = np.zeros(row_mask.shape, np.uint64)
    for column_bits in bits.swapaxes(0, 1):
        hashes = (hashes ^ (hashes >> np.uint64(31)) ^ column_bits) * _MULTIPLIER
    keys = np.where(row_mask, hashes / 2.0**64, np.inf)

    # Equal rows are spread evenly, so that any prefix has them in proportion.
    order = np.argsort(keys, kind="stable")
    sorted_keys = SortedValues(keys, row_mask)
    spread_keys = (
        sorted_keys.values + sorted_keys.compute_run_lengths() * GOLDEN_RATIO_FRACTION
    ) % 1
    order = np.take_along_axis(order, np.argsort(spread_keys, kind="stable"), 1)
    return np.where(row_mask.sum(1)[:, None] > MIN_ROW_COUNT, order, np.arange(x.shape[2]))
