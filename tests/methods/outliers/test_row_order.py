"""The order of a sample's rows, whose prefixes must be stable random subsets."""

import numpy as np
import pytest

from duckoutlier.methods.outliers.row_order import order_rows_by_hash
from tests.methods.outliers.helpers import make_row_mask


def get_leading_rows(x, row_count):
    return order_rows_by_hash(x, make_row_mask(x))[0, :row_count]


def test_appended_rows_barely_change_the_leading_rows(rng):
    x = rng.normal(size=(1, 3, 10_100))
    before, after = (set(get_leading_rows(x[..., :end], 4000)) for end in (10_000, 10_100))
    assert len(before & after) > 0.98 * 4000


def test_leading_rows_have_repeated_rows_in_proportion():
    x = np.repeat([1.0, 2.0], [7000, 3000])[None, None]
    assert (x[0, 0, get_leading_rows(x, 1000)] == 2).mean() == pytest.approx(0.3, abs=0.01)
