"""Tables that are large enough for parallel scans and out-of-core fits."""

import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose

from benchmarks import growth
from duckoutlier.engines.duckdb.gathering import BucketCollector
from duckoutlier.engines.numpy import cells
from duckoutlier.numerics import quantiles
from tests.helpers import (
    compute_reference_boxplot,
    compute_reference_mlrsb,
    make_correlated_rows,
    store_table,
)

ROW_COUNT = 400_000


def fetch_arrays(con, query):
    return con.sql(query).fetchnumpy()


@pytest.mark.parametrize("options", ["", ", group_by := 'g'"])
@pytest.mark.parametrize(
    "query",
    [
        "FROM mlrsb('t'{})",
        "FROM mlrsb('v'{})",
        "FROM mlrsb('frame'{})",
        "FROM mlrsb('{path}'{})",
        "WITH c AS (FROM t) FROM mlrsb('c'{})",
    ],
)
@pytest.mark.slow
def test_row_order_is_preserved_for_every_source(con, tmp_path, query, options):
    store_table(
        con,
        make_correlated_rows(2 * ROW_COUNT, 2),
        id=np.arange(2 * ROW_COUNT),
        g=np.arange(2 * ROW_COUNT) % 50,
    )
    path = tmp_path / "t.parquet"
    con.execute(f"SET threads = 8; CREATE VIEW v AS FROM t; COPY t TO '{path}'")
    con.register("frame", con.sql("FROM t").df())
    query = query.format(options, path=path)
    con.execute(f"CREATE TABLE saved AS {query}")
    for result in (query, "FROM saved"):
        assert (fetch_arrays(con, result)["id"] == np.arange(2 * ROW_COUNT)).all()


def make_tied_and_sorted_columns():
    rng = np.random.default_rng(0)
    constant_runs = np.repeat([1.0, 2.0, 3.0, 4.0], ROW_COUNT // 4)
    return [
        rng.poisson(3, ROW_COUNT),
        np.sort(rng.lognormal(size=ROW_COUNT)),
        constant_runs,
        rng.normal(size=ROW_COUNT).round(2),
    ]


@pytest.mark.slow
@pytest.mark.parametrize("margin", [quantiles.BRACKET_MARGIN, 0])
@pytest.mark.parametrize("step", [1, 10], ids=["in SQL", "in numpy"])
def test_quartiles_are_exact_with_ties_sorted_rows_and_missed_brackets(
    con, monkeypatch, margin, step
):
    monkeypatch.setattr(quantiles, "BRACKET_MARGIN", margin)
    for column in make_tied_and_sorted_columns():
        x = column[::step, None].astype(float)
        store_table(con, x)
        scores = fetch_arrays(con, "SELECT outlier_score FROM boxplot('t')")["outlier_score"]
        assert_allclose(scores, compute_reference_boxplot(x), rtol=1e-12, atol=1e-13)


@pytest.mark.slow
def test_large_group_among_small_groups_matches_the_reference(con):
    x = make_correlated_rows(ROW_COUNT, 3)
    group_keys = np.where(np.arange(ROW_COUNT) % 20, -1, np.arange(ROW_COUNT) // 2000)
    x[[5, 20], 1] = np.nan
    store_table(con, x, g=group_keys)
    scores = con.sql("SELECT outlier_score FROM mlrsb('t', group_by := 'g')").df().outlier_score
    for group in (-1, 0, 199):
        is_in_group = (group_keys == group) & np.isfinite(x).all(1)
        assert_allclose(scores[is_in_group], compute_reference_mlrsb(x[is_in_group])[0], atol=1e-9)
    assert scores.isna().sum() == 2


@pytest.mark.slow
def test_row_order_is_preserved_without_preserve_insertion_order(con):
    store_table(con, make_correlated_rows(2 * ROW_COUNT, 2), id=np.arange(2 * ROW_COUNT))
    con.execute("SET threads = 8; SET preserve_insertion_order = false")
    assert (fetch_arrays(con, "FROM boxplot('t')")["id"] == np.arange(2 * ROW_COUNT)).all()


@pytest.mark.slow
def test_buffered_row_count_is_bounded_with_many_groups(con, monkeypatch):
    monkeypatch.setattr(cells, "MAX_BUCKET_CELLS", cells.MIN_BUCKET_CELLS)
    buffer_counts = []
    finish = BucketCollector.process_bucket

    def count_and_finish(self, bucket_index):
        buffer_counts.append(len(self._open_buckets) + len(self._pending_results))
        return finish(self, bucket_index)

    monkeypatch.setattr(BucketCollector, "process_bucket", count_and_finish)
    store_table(con, make_correlated_rows(ROW_COUNT), g=np.arange(ROW_COUNT) % 1000)
    con.execute("SET threads = 2")
    assert fetch_arrays(con, "FROM mahalanobis('t', group_by := 'g')")["is_outlier"][:5].all()
    assert len(buffer_counts) > 40 and max(buffer_counts) <= 8


@pytest.mark.slow
def test_query_restores_blas_threads_and_runs_after_the_main_thread_exits():
    program = """
import threading, duckoutlier, threadpoolctl, scipy.special
def show():
    print({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
def query():
    threading.main_thread().join()
    con.sql("FROM mahalanobis('t', group_by := 'g')").fetchnumpy()
    show()
con = duckoutlier.connect()
con.sql("CREATE TABLE t AS SELECT i % 99 AS g, random() AS x FROM range(400000) AS r(i)")
show()
threading.Thread(target=query).start()
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "2"}
    output = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    before, after = output.splitlines()
    assert after == before


@pytest.mark.parametrize("source", ["t", "v"])
@pytest.mark.parametrize("method", ["mahalanobis", "outliers"])
def test_unselected_reason_is_not_computed(con, monkeypatch, method, source):
    store_table(con, make_correlated_rows(3000))
    con.execute("CREATE VIEW v AS FROM t")
    monkeypatch.delattr("duckoutlier.explanations.formatting.ReasonFormatter.format_reasons")
    assert fetch_arrays(con, f"SELECT is_outlier FROM {method}('{source}')")["is_outlier"][:5].all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mahalanobis", "outliers"])
@pytest.mark.parametrize(
    "select",
    [
        "FROM t WHERE id % 3 > 0",
        "FROM t JOIN (SELECT id FROM t) USING (id) ORDER BY id",
        "FROM t WHERE id < 200000 UNION ALL FROM t WHERE id >= 200000",
        "SELECT id, x0, x1 FROM boxplot('t')",
    ],
)
def test_row_order_of_a_large_view_is_preserved(con, method, select):
    store_table(con, make_correlated_rows(2 * ROW_COUNT, 2), id=np.arange(2 * ROW_COUNT))
    con.execute(f"SET threads = 6; CREATE VIEW v AS {select}")
    con.execute(f"CREATE TABLE result AS FROM {method}('v')")
    assert np.array_equal(fetch_arrays(con, "FROM result")["id"], fetch_arrays(con, "FROM v")["id"])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "group_count"),
    [("mlrsb", 5000), pytest.param("outliers", 12, marks=pytest.mark.newest_only)],
)
def test_grouped_query_keeps_row_order_with_data_larger_than_the_memory_limit(
    con, tmp_path, method, group_count
):
    row_count, path = 2_500_000, tmp_path / "t.parquet"
    store_table(con, make_correlated_rows(row_count, 10), key=np.arange(row_count) % group_count)
    con.execute(f"COPY t TO '{path}'; DROP TABLE t")
    con.execute(f"SET threads = 2; SET temp_directory = '{tmp_path}'; SET memory_limit = '220MB'")
    con.execute(f"CREATE TABLE result AS FROM {method}('{path}', group_by := 'key')")
    assert (
        fetch_arrays(con, "SELECT key FROM result")["key"] == np.arange(row_count) % group_count
    ).all()


@pytest.mark.slow
def test_row_order_of_csv_with_uneven_batches_is_preserved(con, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    growth.write_input_files(300_000)
    for method in ("outliers", "mlrsb"):
        assert (
            fetch_arrays(con, f"FROM {method}('t.csv')")["order_id"] == np.arange(300_000)
        ).all()


@pytest.mark.slow
@pytest.mark.newest_only
def test_scoring_memory_does_not_grow_with_row_count(con, tmp_path):
    """The scores alone would take more than the memory limit, and nothing may spill."""
    path, columns = tmp_path / "t.parquet", "random() + random() AS x, random() AS y"
    con.execute(f"COPY (SELECT {columns} FROM range(40_000_000)) TO '{path}'")
    con.execute("SET threads = 2; SET temp_directory = ''; SET memory_limit = '300MB'")
    counts = con.sql(f"SELECT count(is_outlier), count(outlier_reason) FROM outliers('{path}')")
    ((scored_count, reason_count),) = counts.fetchall()
    assert scored_count == 40_000_000
    assert reason_count < 400
