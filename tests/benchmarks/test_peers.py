"""The benchmarks' baseline implementations must flag the same rows, or timings are incomparable."""

import numpy as np
import pyarrow as pa
import pytest

from benchmarks import mlrsb_peers, peers
from benchmarks.harness import get_required_options
from tests.helpers import (
    call_function,
    compute_reference_mlrsb,
    get_flag_mask,
    make_correlated_rows,
    store_table,
)


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize("implementation", peers.IMPLEMENTATIONS)
@pytest.mark.parametrize("method", peers.NUMPY_PEERS)
def test_baseline_gives_the_same_flags(con, implementation, method):
    store_table(con, make_correlated_rows(600, outlier_count=2), store_id=np.arange(600) % 2)
    result = call_function(con, method, group_by="store_id", **get_required_options(method, "x0"))
    assert (
        get_flag_mask(result) == peers.flag_frame(implementation, method, con.sql("FROM t").df())
    ).all()


# The row counts give each of the four interpolation weights of a quartile. Two columns tie in R
# squared. The last table has two Arrow batches of at most 1,000,000 rows, each of many blocks.
@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.parametrize(
    ("row_count", "column_count"), [(80, 2), (101, 3), (502, 7), (2503, 40), (1_020_000, 2)]
)
@pytest.mark.parametrize("peer", mlrsb_peers.PEERS)
def test_mlrsb_baseline_gives_the_reference_flags(con, peer, row_count, column_count):
    x = make_correlated_rows(row_count, column_count, seed=row_count)[::-1] + 1000
    con.register("t", pa.table({f"x{index}": column for index, column in enumerate(x.T)}))
    residuals, cutoff = compute_reference_mlrsb(x)
    expected = residuals > cutoff
    assert expected.any()
    np.testing.assert_array_equal(mlrsb_peers.PEERS[peer](con, "FROM t"), expected)
