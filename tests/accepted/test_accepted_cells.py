"""The option `accepted`, in SQL, in Python and on the command line."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import duckoutlier
from tests.frontend_helpers import run_cli

pytestmark = pytest.mark.tables_only

WRONG_CELLS = [(10, "price"), (10, "weight"), (20, "price"), (30, "city"), (40, "price")]
OPTIONS = "accepted := 'reviewed', key_columns := 'order_id'"


@pytest.fixture
def orders(con):
    """A frame, and the table `orders`, with the `WRONG_CELLS`."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "order_id": np.arange(400),
            "city": rng.choice(["London", "Bristol"], 400),
            "price": rng.normal(50, 5, 400).round(2),
            "weight": rng.normal(10, 1, 400).round(2),
        }
    )
    frame.loc[[10, 20, 40], "price"] = [5000, 7000, 7000]
    frame.loc[10, "weight"] = 900
    frame.loc[30, "city"] = "London "
    con.from_df(frame).create("orders")
    return frame


def store_reviewed(con, *cells):
    con.execute("CREATE TABLE reviewed (order_id INT, outlier_column TEXT, outlier_value TEXT)")
    for cell in cells:
        con.execute("INSERT INTO reviewed VALUES (?, ?, ?)", cell)


def list_cells(relation):
    return sorted(relation.select("order_id, outlier_column").fetchall())


def test_only_the_accepted_cells_change(con, orders):
    accepted_cells = [(10, "price", "5000"), (20, "price", "7000"), (20, "price", "7000.0")]
    store_reviewed(con, *accepted_cells, (30, "city", "Lodnon"), (40, "weight", "7000"))
    before = con.sql("FROM outliers('orders')").df()
    after = con.sql(f"FROM outliers('orders', {OPTIONS})").df()

    assert list(before.order_id[before.is_outlier]) == [10, 20, 30, 40]
    assert list(after.order_id[after.is_outlier]) == [10, 30, 40]
    pd.testing.assert_frame_equal(after.drop([10, 20]), before.drop([10, 20]))
    assert after.outlier_reason[10].startswith("weight 900")
    assert "price 5,000" not in after.outlier_reason[10]
    assert after.outlier_score[20] == 0
    assert pd.isna(after.outlier_reason[20])

    cells = con.sql(f"FROM outlier_cells('orders', {OPTIONS})")
    assert list_cells(cells) == [(10, "weight"), (30, "city"), (40, "price")]
    repaired = con.sql(f"FROM outlier_repair('orders', {OPTIONS})").df()
    assert list(repaired.order_id) == list(range(400))
    assert list(repaired.order_id[repaired.price.isna()]) == [40]
    assert list(repaired.order_id[repaired.weight.isna()]) == [10]
    assert list(repaired.order_id[repaired.outlier_reason.notna()]) == [10, 30, 40]


def test_score_falls_to_that_of_the_remaining_cell(con, orders):
    con.execute("CREATE TABLE models AS FROM outlier_fit('orders')")
    con.execute("CREATE TABLE new AS FROM orders WHERE order_id = 10")
    call = "SELECT outlier_score FROM outlier_apply('new', 'models'{})"
    con.execute("UPDATE new SET price = 50")
    expected_rows = con.sql(call.format("")).fetchall()
    con.execute("UPDATE new SET price = 'inf'")
    store_reviewed(con, (10, "price", "inf"))
    assert con.sql(call.format(f", {OPTIONS}")).fetchall() == expected_rows


def test_prefixed_cells_with_composite_and_null_keys_serve_as_they_are(con, orders):
    flags = con.sql("""
        WITH t AS (SELECT *, nullif(order_id % 4 = 0, TRUE) AS batch FROM orders),
            reviewed AS (FROM outlier_cells('t', prefix := 'x_', group_by := 'batch')
                WHERE order_id <> 10)
        SELECT order_id FROM outliers('t', accepted := 'reviewed', group_by := 'batch')
        WHERE is_outlier
    """)
    assert flags.fetchall() == [(10,)]


def test_models_of_another_method_take_accepted_cells(con, orders):
    con.execute("CREATE TABLE models AS FROM outlier_fit('orders', method := 'mcd')")
    store_reviewed(con, (20, "price", "7000"))
    result = con.sql(f"FROM outlier_apply('orders', 'models', {OPTIONS})").df()
    assert list(result.is_outlier[[10, 20, 40]]) == [True, False, True]


def test_file_with_only_a_header_accepts_nothing(con, orders, tmp_path):
    path = tmp_path / "reviewed.csv"
    path.write_text("order_id,outlier_column,outlier_value\n")
    assert list_cells(duckoutlier.detect("orders", "cells", accepted=path, con=con)) == WRONG_CELLS


@pytest.mark.parametrize(
    ("call", "message"),
    [
        ("outliers('orders', key_columns := 'order_id')", "no effect without accepted"),
        ("outliers('orders', accepted := 'orders')", 'no column "outlier_column"'),
        ("outliers('orders', accepted := 'reviewed', key_columns := 'city')", 'no column "city"'),
        ("outliers('orders', accepted := 'reviewed', key_columns := 'id')", "source has no column"),
        ("outliers('orders', accepted := 'reviewed', key_columns := [])", "at least one column"),
        ("outliers('orders', accepted := 'keyless')", "shares no column"),
        ("outliers('orders', accepted := [1])", "accepted must name a table"),
        ("outlier_fit('orders', accepted := 'reviewed')", "is not stored"),
    ],
)
def test_invalid_call_names_the_cause(con, orders, call, message):
    store_reviewed(con)
    con.execute("CREATE VIEW keyless AS SELECT * EXCLUDE (order_id) FROM reviewed")
    with pytest.raises(duckdb.Error, match=message):
        con.execute(f"FROM {call}")


@pytest.mark.parametrize("convert", [pd.DataFrame, pl.from_pandas, duckdb.from_df])
def test_accepted_and_models_may_be_frames_or_relations(con, orders, convert):
    models = convert(con.sql("FROM outlier_fit('orders')").df())
    accepted = convert(
        pd.DataFrame({"order_id": [20], "outlier_column": "price", "outlier_value": 7000})
    )
    options = {"models": models, "accepted": accepted, "con": con}
    new_orders = orders.iloc[[0, 20, 40]]
    assert list(duckoutlier.annotate(new_orders, **options).is_outlier) == [False, False, True]
    assert list(duckoutlier.repair(new_orders, **options).price.isna()) == [False, False, True]
    cells = duckoutlier.detect(con.table("orders"), "cells", **options)
    assert list_cells(cells) == [cell for cell in WRONG_CELLS if cell != (20, "price")]


def test_to_sql_takes_models_as_a_frame(con, orders):
    con.execute("CREATE TABLE models AS FROM outlier_fit('orders', method := 'boxplot')")
    expected = duckoutlier.to_sql(con, "models", "orders")
    assert duckoutlier.to_sql(con, con.table("models").df(), "orders") == expected


def test_key_may_be_the_index_of_a_frame(con, orders):
    store_reviewed(con, (20, "price", "7000"))
    frame = orders.set_index("order_id")
    result = duckoutlier.annotate(frame, accepted="reviewed", key_columns="order_id", con=con)
    assert list(result.index[result.is_outlier]) == [10, 30, 40]


def test_command_line_takes_its_own_list_of_cells(orders, tmp_path):
    source, reviewed = tmp_path / "orders.csv", tmp_path / "reviewed.csv"
    orders["order_id"] = orders.order_id.map("{:05}".format)
    orders["weight"] = orders.weight.map("{:.2f}".format)
    orders.loc[50, "weight"] = "=1+A1"
    orders.to_csv(source, index=False, sep=";", decimal=",")
    run_cli("detect", source, "-m", "cells", "-o", reviewed)
    assert "'=1+A1" in reviewed.read_text()
    run_cli("detect", source, "--accepted", reviewed, "--fail-on-outliers")

    orders.loc[20, "weight"] = "800.00"
    orders.to_csv(source, index=False, sep=";", decimal=",")
    arguments = "--accepted", reviewed, "--key-columns", "order_id", "--fail-on-outliers"
    output = run_cli("detect", source, *arguments, expected_status=3)
    assert "weight 800" in output
    assert "7,000" not in output
