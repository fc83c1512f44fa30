"""A call gives the same result in any query context and under any connection settings."""

import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import duckoutlier
from duckoutlier import arrow
from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.engines.duckdb import query_state
from duckoutlier.explanations.formatting import ReasonFormatter
from tests.helpers import (
    call_function,
    compute_reference_boxplot,
    compute_reference_mlrsb,
    get_flagged_indices,
    make_correlated_rows,
    store_table,
)

ROW_COUNT = 3000
X = make_correlated_rows(ROW_COUNT, 3) * np.resize([1, 10, 100], ROW_COUNT)[:, None]
X[0, 0] = 1e5
CALLS = [
    "outliers('t')",
    "mlrsb('t', group_by := 'g')",
    "mcd('t', group_by := 'g', starts := 5)",
    "outlier_apply('t', 'm')",
]


@pytest.fixture(autouse=True)
def source_and_models(con):
    store_table(con, X, id=np.arange(ROW_COUNT), g=np.resize(["a", "A", "b"], ROW_COUNT))
    con.execute("CREATE TABLE m AS FROM outlier_fit('t', method := 'mlrsb', group_by := 'g')")


def fetch_rows(con, query):
    return con.execute(query).fetchall()


SETTINGS = [
    "SET default_order = 'DESC'; SET default_null_order = 'NULLS_FIRST'",
    "SET integer_division = true; SET ieee_floating_point_ops = false",
    "SET default_collation = 'nocase'",
    "SET preserve_insertion_order = false; SET preserve_identifier_case = false",
    "SET arrow_large_buffer_size = true; SET arrow_lossless_conversion = true",
    "SET arrow_output_version = '1.4'; SET arrow_output_list_view = true; "
    "SET produce_arrow_string_view = true",
    "PRAGMA disable_optimizer",
]


@pytest.mark.slow
@pytest.mark.usefixtures("both_fit_modes")
def test_connection_settings_do_not_change_results(con):
    queries = [
        f"SELECT id, round(outlier_score, 6), outlier_reason FROM {function}" for function in CALLS
    ]
    queries.append("SELECT g, n_rows FROM outlier_fit('t', method := 'boxplot', group_by := 'g')")
    queries.append(f"FROM ({duckoutlier.to_sql(con, 'm', 't')}) ORDER BY id ASC")
    expected = [fetch_rows(con, query) for query in queries]
    data = {name: con.table(name).to_arrow_table() for name in "tm"}
    for setting in SETTINGS:
        with duckoutlier.connect() as configured_con:
            for name, table in data.items():
                configured_con.from_arrow(table).create(name)
            configured_con.execute(setting)
            assert [fetch_rows(configured_con, query) for query in queries] == expected, setting


@pytest.mark.slow
@pytest.mark.parametrize("function", CALLS)
@pytest.mark.usefixtures("both_fit_modes")
def test_correlated_subqueries_give_the_same_flags(con, function):
    expected = fetch_rows(con, f"SELECT id FROM {function} WHERE is_outlier")
    correlated_sql = f"FROM {function} AS o WHERE o.id = u.id"
    con.execute("CREATE TABLE u AS SELECT id, NULL::BOOLEAN AS odd FROM t")
    con.execute(f"UPDATE u SET odd = (SELECT is_outlier {correlated_sql})")
    for from_clause in (
        f"u WHERE EXISTS ({correlated_sql} AND is_outlier)",
        f"u, LATERAL (SELECT is_outlier {correlated_sql}) WHERE is_outlier",
        "u WHERE odd",
    ):
        assert fetch_rows(con, f"SELECT id FROM {from_clause} ORDER BY id") == expected != []


@pytest.mark.parametrize("function", CALLS)
@pytest.mark.parametrize("materialization", ["", "NOT MATERIALIZED"])
def test_cte_read_twice_gives_the_same_result(con, function, materialization):
    expected = fetch_rows(con, f"SELECT id, outlier_reason FROM {function} WHERE is_outlier")
    selects = (
        f"SELECT id, outlier_reason FROM c WHERE is_outlier AND g {operator} 'b'"
        for operator in ("=", "<>")
    )
    query = (
        f"WITH c AS {materialization} (FROM {function}) {' UNION ALL '.join(selects)} ORDER BY id"
    )
    assert fetch_rows(con, query) == expected


def test_sources_with_the_same_name_resolve_in_their_own_scopes(con):
    con.execute("""
        CREATE VIEW fit AS
        WITH s AS (SELECT x0, x1 FROM t) FROM outlier_fit('s', method := 'boxplot')
    """)
    result = con.sql("WITH s AS (SELECT x1, id, x0 FROM t) FROM outlier_apply('s', 'fit')").df()
    assert np.array_equal(result[["x0", "x1"]], X[:, :2])
    assert np.allclose(result.outlier_score, compute_reference_boxplot(X[:, :2]))


def test_detector_reads_a_view_of_the_same_detector_through_a_cte(con):
    con.execute("CREATE VIEW clean AS SELECT x0, x1, x2 FROM mlrsb('t') WHERE NOT is_outlier")
    scores = con.sql("WITH c AS (FROM clean) SELECT outlier_score FROM mlrsb('c')").df()
    first_scores, cutoff = compute_reference_mlrsb(X)
    assert np.allclose(scores.outlier_score, compute_reference_mlrsb(X[first_scores <= cutoff])[0])


@pytest.mark.slow
def test_arrow_reader_outlives_its_connection():
    x = make_correlated_rows(300_000, 2, outlier_count=0)
    x[-1] = 50

    def open_reader():
        con = duckoutlier.connect()
        store_table(con, x)
        return con.sql("FROM boxplot('t')").to_arrow_reader(2048)

    reader = open_reader()
    gc.collect()
    assert reader.read_all()["outlier_reason"][-1].as_py().startswith("x")


@pytest.mark.slow
def test_detect_is_thread_safe():
    def detect_spike(row):
        values = np.where(np.arange(500) == row, 99.0, np.arange(500) % 7)
        return get_flagged_indices(duckoutlier.detect(pa.table({"a": values}), "boxplot").df())

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(detect_spike, range(24))) == [[row] for row in range(24)]


@pytest.mark.parametrize("function", CALLS)
def test_limit_and_offset_follow_the_source_order(con, function):
    assert (
        fetch_rows(con, f"FROM {function} LIMIT 3 OFFSET 1")
        == fetch_rows(con, f"FROM {function}")[1:4]
    )


def test_finished_query_releases_its_state(con):
    initial_executions = set(query_state.active_executions)
    for function in CALLS:
        fetch_rows(con, f"FROM {function}")
        fetch_rows(con, f"FROM {function} LIMIT 1")
    assert set(query_state.active_executions) <= initial_executions


@pytest.mark.parametrize(
    "patch_target",
    [(arrow, "lists_to_matrix"), (FitSpec, "fit_groups"), (ReasonFormatter, "format_reasons")],
    ids=lambda target: target[1],
)
def test_failed_query_releases_its_state(con, monkeypatch, patch_target):
    initial_executions = set(query_state.active_executions)
    monkeypatch.setattr(*patch_target, lambda *_: 1 / 0)
    with pytest.raises(duckdb.Error, match="ZeroDivisionError"):
        call_function(con, "boxplot")
    assert set(query_state.active_executions) <= initial_executions


def test_rows_of_an_interrupted_fit_are_freed_by_the_next_fit(con, monkeypatch):
    initial_executions = set(query_state.active_executions)
    begin = query_state.begin_execution

    def begin_and_interrupt(*arguments):
        con.interrupt()
        return begin(*arguments)

    with monkeypatch.context() as patches:
        patches.setattr(query_state, "begin_execution", begin_and_interrupt)
        with pytest.raises(duckdb.Error, match=r"(?i)interrupt"):
            call_function(con, "boxplot")
    assert set(query_state.active_executions) - initial_executions
    call_function(con, "boxplot")
    assert set(query_state.active_executions) <= initial_executions


@pytest.mark.usefixtures("both_fit_modes")
def test_column_collation_determines_group_equality(con):
    con.execute("CREATE TABLE u AS SELECT * REPLACE (g COLLATE nocase AS g) FROM t")
    con.execute("CREATE TABLE lowered AS SELECT * REPLACE (lower(g) AS g) FROM t")
    actual, expected = (
        call_function(con, "mlrsb", name, group_by="g") for name in ("u", "lowered")
    )
    pd.testing.assert_frame_equal(actual.drop(columns="g"), expected.drop(columns="g"))
    with pytest.raises(duckdb.Error, match="a collation holds equal"):
        fetch_rows(con, "FROM outlier_apply('u', 'm')")
    exported = f"SELECT id, is_outlier FROM ({duckoutlier.to_sql(con, 'm', 'u')}) ORDER BY id"
    assert fetch_rows(con, exported) == fetch_rows(
        con, "SELECT id, is_outlier FROM outlier_apply('t', 'm')"
    )


SMALL_GROUPS_SCRIPT = """
import duckoutlier
con = duckoutlier.connect()
con.execute(f"CREATE TABLE t AS SELECT {'random(), ' * 9} range AS id FROM range(60000)")
peaks = []
for rows in ("t LIMIT 9", "t"):
    query = f"WITH s AS (FROM {rows}) SELECT count(outlier_reason) FROM mcd('s', group_by := 'id')"
    con.execute(query).fetchall()
    peaks.append(int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]))
print(peaks[1] - peaks[0])
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_groups_that_are_too_small_to_fit_take_little_memory():
    kilobytes = int(
        subprocess.check_output([sys.executable, "-c", SMALL_GROUPS_SCRIPT]).split()[-1]
    )
    assert kilobytes < 100_000
