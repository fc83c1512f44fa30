"""Order statistics of many padded samples of different sizes, from one vectorized sort."""

from typing import Any

import numpy as np

from duckoutlier.numerics import Array


class OrderStatistics:
    """Samples that are sorted along the last axis. An empty sample returns its padding value.

    >>> samples = OrderStatistics(np.array([[3, np.nan, 1, 2], [9, 7, 8, 6]]), np.array([3, 4]))
    >>> samples.get_quantile(1).tolist()
    [3.0, 9.0]
    """

    def __init__(self, values: Array, count: Array) -> None:
        """Sort `values`.

        Args:
            values: Shape (..., row), with infinity or NaN as padding, in any position. A
                C-contiguous array is sorted in place.
            count: The size of each sample without its padding. Broadcast against (...).
        """
        self.values = np.ascontiguousarray(values)
        self.values.sort()
        # With the type `Array`, mypy would type reductions of derived masks as possible scalars.
        self.count: Any = count
        *batch_shape, padded_size = self.values.shape
        self._offsets = np.arange(0, self.values.size, padded_size).reshape(batch_shape)

    def take_ranks(self, ranks: Array) -> Array:
        """Return the values at `ranks` (..., rank), which are valid indices of the last axis."""
        return self.values.take(ranks + self._offsets[..., None])

    def get_quantile(self, level: float | Array) -> Array:
        """Return the quantile at `level` in [0, 1] by the nearest rank, with shape (...)."""
        ranks = np.rint(np.maximum(self.count - 1, 0) * level).astype(np.intp)
        return self.values.take(ranks + self._offsets)
