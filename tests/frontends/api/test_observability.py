"""`explain`, logging, and the names that the package exports."""

import logging
import re
from importlib.metadata import version

import duckdb
import pyarrow as pa
import pytest
from pandas.testing import assert_frame_equal

import duckoutlier
from tests.helpers import call_function, make_correlated_rows, store_table


@pytest.mark.parametrize("function", ["outliers", "mlrsb", "outlier_cells", "outlier_repair"])
def test_explain_returns_sql_with_the_same_result(con, function):
    store_table(con, make_correlated_rows())
    query = f"FROM {function}('t', exclude := ['x0'])"

    sql = duckoutlier.explain(con, query)

    assert sql.splitlines()[0] == f"-- {function}('t', exclude := ['x0'])"
    assert "duckoutlier_bind" not in sql
    assert_frame_equal(con.sql(sql).df(), con.sql(query).df())


def test_explain_lists_each_call_once_and_runs_nothing(con):
    store_table(con, make_correlated_rows())
    sql = duckoutlier.explain(
        con,
        """CREATE TABLE result AS
           WITH inliers AS (SELECT x0, x1 FROM boxplot('t') WHERE NOT is_outlier)
           FROM mcd('inliers')""",
    )

    assert re.findall(r"^-- (.*)", sql, re.MULTILINE) == ["boxplot('t')", "mcd('inliers')"]
    assert con.sql("SHOW TABLES").fetchall() == [("t",)]


def test_explain_finds_the_callers_frame_and_keeps_a_line_break_out_of_the_comment():
    frame = pa.table({"a\nSELECT 1": range(9)})
    query = "FROM boxplot('frame', columns := 'a\nSELECT 1')"

    con = duckdb.connect()
    sql = duckoutlier.explain(con, query)

    assert len(con.execute(sql).fetchall()) == len(frame)


@pytest.mark.parametrize(
    ("query", "message"),
    [("SELECT 1", "calls no duckoutlier function"), ("FROM mcd('t'); DROP TABLE t", "it has 2")],
)
def test_explain_rejects_a_query(con, query, message):
    store_table(con, make_correlated_rows())
    with pytest.raises(duckoutlier.InputError, match=message):
        duckoutlier.explain(con, query)
    assert len(con.table("t")) == 300


def test_log_names_the_plan_of_every_call(con, caplog):
    store_table(con, make_correlated_rows())
    call_function(con, "boxplot")
    with caplog.at_level(logging.INFO, "duckoutlier"):
        call_function(con, "boxplot")

    messages = list(dict.fromkeys(caplog.messages))
    # DuckDB 1.5 does not tell the size of so small a table while it binds.
    assert re.fullmatch(
        "planning boxplot\\('t'\\)\n"
        "source: (300|an unknown number of) rows, scanned for each pass\n"
        "fit: in memory.*\n"
        "scoring: in SQL",
        "\n".join(messages),
    )


@pytest.mark.usefixtures("both_fit_modes")
def test_log_gives_the_time_of_each_pass(con, caplog, request):
    store_table(con, make_correlated_rows())
    with caplog.at_level(logging.DEBUG, "duckoutlier"):
        call_function(con, "mahalanobis")

    context = "in-memory" if request.node.callspec.id == "in_memory" else "out-of-core"
    assert re.search(rf"{context} pass products: 300 rows.* \d+\.\d{{3}} s", caplog.text)


def test_version_is_that_of_the_distribution():
    assert duckoutlier.__version__ == version("duckoutlier")
