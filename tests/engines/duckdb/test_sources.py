"""Detectors on every kind of source, and in views, joins, prepared statements and threads."""

import hashlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from pyarrow import parquet

import duckoutlier
from tests.helpers import (
    call_function,
    compute_reference_mlrsb,
    get_flag_mask,
    make_correlated_rows,
    store_table,
)

X = make_correlated_rows()
EXPECTED_SCORES, CUTOFF = compute_reference_mlrsb(X)
EXPECTED_FLAGS = (EXPECTED_SCORES > CUTOFF).tolist()


@pytest.fixture(autouse=True)
def source_table(con):
    store_table(con, X)


def fetch_column(con, query, parameters=None):
    return [flag for (flag,) in con.execute(query, parameters).fetchall()]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("setup_sql", "name"),
    [
        ("SELECT 1", "T"),
        ("SELECT 1", "memory.main.t"),
        ("CREATE VIEW v AS FROM t", "v"),
        ("CREATE TEMP TABLE u AS FROM t", "u"),
        ("CREATE SCHEMA sales; CREATE TABLE sales.orders AS FROM t", "sales.orders"),
        ("ATTACH ':memory:' AS other; CREATE TABLE other.u AS FROM t", "other.u"),
        ("""CREATE TABLE "it's my table" AS FROM t""", "it's my table"),
        ('CREATE TABLE "a.b/""c" AS FROM t', '"a.b/""c"'),
        ('CREATE TABLE "select" AS FROM t', "select"),
        ("CREATE TABLE renamed AS FROM t", "renamed"),
        ("BEGIN; CREATE TABLE u AS FROM t LIMIT 9; INSERT INTO u FROM t OFFSET 9", "u"),
    ],
)
@pytest.mark.usefixtures("both_fit_modes")
def test_qualified_and_quoted_source_names_resolve(con, setup_sql, name):
    con.execute(setup_sql)
    assert get_flag_mask(call_function(con, "mlrsb", name)).tolist() == EXPECTED_FLAGS


@pytest.mark.parametrize("name", ["a.parquet", "a.csv", "a.CSV", "a.tsv", "a.csv.gz", "a.json"])
def test_file_paths_and_globs_are_read(con, tmp_path, name):
    con.execute(f"COPY t TO '{tmp_path / name}'")
    assert (
        get_flag_mask(call_function(con, "mlrsb", str(tmp_path / name))).tolist() == EXPECTED_FLAGS
    )
    assert (
        get_flag_mask(call_function(con, "mlrsb", str(tmp_path / f"*{name[1:]}"))).tolist()
        == EXPECTED_FLAGS
    )


@pytest.mark.parametrize(
    "convert", [lambda t: t, pa.Table.to_pandas, pl.DataFrame, pa.Table.to_reader]
)
def test_local_and_registered_frames_are_read(con, convert):
    arrow_table = con.sql("FROM t").to_arrow_table()
    frame = convert(arrow_table)  # noqa: F841
    assert [
        flag for (flag,) in con.sql("SELECT is_outlier FROM mlrsb('frame')").fetchall()
    ] == EXPECTED_FLAGS
    con.register("registered", convert(arrow_table))
    assert fetch_column(con, "SELECT is_outlier FROM mlrsb('registered')") == EXPECTED_FLAGS


def test_cte_shadows_a_table_of_the_same_name(con):
    con.execute("ALTER TABLE t RENAME TO u; CREATE TABLE t AS SELECT 1 AS a")
    assert (
        fetch_column(con, "WITH t AS (FROM u) SELECT is_outlier FROM mlrsb('t')") == EXPECTED_FLAGS
    )


@pytest.mark.usefixtures("both_fit_modes")
def test_nondeterministic_view_is_read_once(con):
    con.execute("CREATE VIEW v AS SELECT random() ^ 9 AS a, random() AS b FROM range(500)")
    result = call_function(con, "mlrsb", "v")
    assert np.allclose(
        result.outlier_score, compute_reference_mlrsb(result[["a", "b"]].to_numpy())[0]
    )


def test_detector_works_in_views_tables_and_joins(con):
    con.execute("CREATE VIEW v AS FROM mlrsb('t'); CREATE TABLE saved AS FROM v")
    assert fetch_column(con, "SELECT is_outlier FROM saved") == EXPECTED_FLAGS
    join_sql = "FROM v a JOIN boxplot('t') b USING (x0) WHERE a.is_outlier AND b.is_outlier"
    pairs = con.sql(f"SELECT a.outlier_reason, b.outlier_reason {join_sql}").fetchall()
    assert len(pairs) == sum(EXPECTED_FLAGS)
    assert all(
        "given" in mlrsb_reason and "given" not in boxplot_reason
        for mlrsb_reason, boxplot_reason in pairs
    )


def test_view_of_a_detector_refits_after_its_table_changes(con):
    con.execute("CREATE VIEW v AS FROM mlrsb('t'); DELETE FROM t WHERE rowid >= 100")
    assert np.allclose(
        fetch_column(con, "SELECT outlier_score FROM v"), compute_reference_mlrsb(X[:100])[0]
    )


def test_detector_calls_can_be_nested(con):
    query = """
        WITH once AS (FROM mlrsb('t', prefix := 'first_'))
        SELECT is_outlier FROM mlrsb('once', columns := ['x0', 'x1', 'x2', 'x3'])
        WHERE outlier_reason IS NOT DISTINCT FROM first_outlier_reason
    """
    assert fetch_column(con, query) == EXPECTED_FLAGS


def test_filter_on_the_result_does_not_change_the_fit(con):
    scores = fetch_column(con, "SELECT outlier_score FROM mlrsb('t') WHERE x0 > 1")
    assert np.allclose(scores, EXPECTED_SCORES[X[:, 0] > 1])


@pytest.mark.parametrize("function", ["mlrsb('u')", "outlier_apply('u', 'm')"])
@pytest.mark.parametrize(("setup_sql", "filter_count"), [("BEGIN", 0), ("SELECT 1", 12)])
def test_row_order_is_preserved_when_cardinality_is_underestimated(
    con, function, setup_sql, filter_count
):
    con.execute("SET threads = 4; CREATE TABLE m AS FROM outlier_fit('t', method := 'mlrsb')")
    columns = "range AS id, sin(range) AS x0, cos(range) AS x1, id % 7 AS x2, id % 9 AS x3"
    con.execute(f"{setup_sql}; CREATE TABLE u AS SELECT {columns} FROM range(600000)")
    conditions = [
        f"round(x{k % 4} / {k + 20}) = 0 AND x{k % 4} <> {k}.5" for k in range(filter_count)
    ]
    query = f"SELECT id, is_outlier FROM {function} WHERE {' AND '.join(['TRUE', *conditions])}"
    assert np.array_equal(con.sql(query).fetchnumpy()["id"], np.arange(600_000))


def test_prepared_statement_refits_on_each_execution(con):
    con.execute("PREPARE plain AS SELECT outlier_score FROM mlrsb('t')")
    con.execute("PREPARE open AS SELECT outlier_score FROM mlrsb($1, whisker := $2)")
    assert np.allclose(fetch_column(con, "EXECUTE plain"), EXPECTED_SCORES)
    con.execute("DELETE FROM t WHERE rowid >= 100")
    assert np.allclose(fetch_column(con, "EXECUTE plain"), compute_reference_mlrsb(X[:100])[0])
    assert np.allclose(
        fetch_column(con, "EXECUTE open('t', 0.5)"), compute_reference_mlrsb(X[:100], 0.5)[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "change_sql",
    [
        "INSERT INTO t VALUES ({}, 0, 0, 0)",
        "BEGIN; INSERT INTO t VALUES ({}, 0, 0, 0)",
        f"INSERT INTO t FROM t LIMIT 1; UPDATE t SET x0 = {{}} WHERE rowid = {len(X)}",
    ],
)
@pytest.mark.parametrize(("value", "flag"), [("NULL", None), ("'nan'", None), ("'-inf'", True)])
@pytest.mark.usefixtures("both_fit_modes")
def test_prepared_statement_handles_a_new_null_or_non_finite_value(con, change_sql, value, flag):
    con.execute("PREPARE p AS SELECT is_outlier FROM mlrsb('t'); EXECUTE p")
    con.execute(change_sql.format(value))
    assert fetch_column(con, "EXECUTE p") == [*EXPECTED_FLAGS, flag]


@pytest.mark.usefixtures("both_fit_modes")
def test_nan_missing_from_parquet_statistics_is_unscored(con, tmp_path):
    x = np.vstack([X, [np.nan, 0, 0, 0]])
    parquet.write_table(pa.table(list(x.T), list("abcd")), tmp_path / "a.parquet")
    assert fetch_column(con, f"SELECT is_outlier FROM mlrsb('{tmp_path}/a.parquet')") == [
        *EXPECTED_FLAGS,
        None,
    ]


@pytest.mark.parametrize("read_only", [True, False])
def test_database_file_is_not_modified(tmp_path, read_only):
    path = tmp_path / "shop.duckdb"
    with duckdb.connect(path) as unregistered_con:
        store_table(unregistered_con, X)
    initial_digest = hashlib.sha256(path.read_bytes()).digest()
    with duckoutlier.connect(path, read_only=read_only) as con:
        assert fetch_column(con, "SELECT is_outlier FROM mlrsb('t')") == EXPECTED_FLAGS
    assert hashlib.sha256(path.read_bytes()).digest() == initial_digest
    assert os.listdir(tmp_path) == ["shop.duckdb"]


def test_registering_again_keeps_an_open_transaction(con):
    cursor = con.cursor()
    cursor.execute("BEGIN; CREATE TABLE u AS FROM t")
    duckoutlier.register(duckoutlier.register(cursor))
    assert fetch_column(cursor, "SELECT is_outlier FROM mlrsb('u')") == EXPECTED_FLAGS


def test_register_restores_the_functions_after_a_rollback():
    con = duckdb.connect()
    store_table(con, X)
    con.begin()
    duckoutlier.register(con)
    con.rollback()
    assert (
        fetch_column(duckoutlier.register(con), "SELECT is_outlier FROM mlrsb('t')")
        == EXPECTED_FLAGS
    )


def test_register_uses_the_default_connection():
    duckoutlier.register()
    frame = pa.table({"a": [1, 2, 3, 2, 50]})  # noqa: F841
    assert duckdb.sql("SELECT a FROM boxplot('frame') WHERE is_outlier").fetchall() == [(50,)]


@pytest.mark.slow
def test_threads_run_detectors_on_separate_cursors():
    con = duckdb.connect()

    def check_cursor(seed):
        x = make_correlated_rows(column_count=2 + seed % 4, seed=seed)
        with duckoutlier.register(con.cursor()) as cursor:
            store_table(cursor, x, f"t{seed}")
            result = call_function(cursor, "mlrsb", f"t{seed}")
        assert np.allclose(result.outlier_score, compute_reference_mlrsb(x)[0])
        assert result.outlier_reason.notna().equals(result.is_outlier)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(check_cursor, range(40)))


INTERRUPT_SCRIPT = """
import os, signal, threading, duckoutlier
con = duckoutlier.connect(config={"threads": 1})
con.execute("CREATE VIEW endless AS SELECT 1.5 AS a FROM range(10000000000000) WHERE random() < 0")
con.execute("WITH t AS (FROM range(9)) FROM mlrsb('t')").df()  # so that no import gets the signal
threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    con.execute("FROM mlrsb('endless')")
except (KeyboardInterrupt, RuntimeError):
    print(con.execute("WITH t AS (FROM range(9)) FROM mlrsb('t')").df().is_outlier.count())
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name == "nt", reason="needs POSIX signals")
def test_sigint_stops_a_query_and_leaves_the_connection_usable():
    assert (
        subprocess.check_output([sys.executable, "-c", INTERRUPT_SCRIPT], timeout=60).strip()
        == b"9"
    )


@pytest.mark.parametrize("column_sql", ["5.0::DOUBLE", "range // 5000", "'v' || range % 7"])
def test_runs_of_equal_rows_in_a_compressed_table_are_all_fitted(tmp_path, column_sql):
    with duckoutlier.connect(tmp_path / "runs.duckdb") as con:
        con.execute(f"CREATE TABLE t AS SELECT {column_sql} AS x FROM range(15_000); CHECKPOINT")
        assert con.sql("SELECT n_rows FROM outlier_fit('t')").fetchall() == [(15_000,)]
