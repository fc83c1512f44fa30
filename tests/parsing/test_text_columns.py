"""Numbers and dates stored as text give the same result from every kind of source."""

import datetime
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest

import duckoutlier
from duckoutlier import plot
from duckoutlier.engines.sql import groups
from tests.frontend_helpers import run_cli
from tests.helpers import call_function, get_flagged_indices

ROW_COUNT = 300
INVALID_NUMBER, INVALID_DATE, EXTREME_NUMBER, MARKERS = 5, 9, 20, [30, 40, 50]
SOURCES = ["orders.csv", "orders.json", "orders.parquet", "orders", "orders_frame", "orders_view"]


@pytest.fixture
def typed_frame():
    generator = np.random.default_rng(1)
    qty = generator.normal(50, 5, ROW_COUNT).round(1)
    days = [datetime.date(2025, 1, 1) + datetime.timedelta(i) for i in range(ROW_COUNT)]
    frame = pd.DataFrame({"qty": qty, "price": generator.normal(20, 2, ROW_COUNT).round(2)})
    frame.loc[EXTREME_NUMBER, "price"] = 2000
    frame.loc[[INVALID_NUMBER, *MARKERS], "price"] = np.nan
    return frame.assign(day=days)


@pytest.fixture
def text_frame(typed_frame, con, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = typed_frame.assign(
        price=[f"${price:,.2f}" for price in typed_frame.price],
        day=[day.strftime("%d-%b-%Y") for day in typed_frame.day],
    )
    frame.loc[INVALID_NUMBER, "price"], frame.loc[MARKERS, "price"] = "1o5", "withheld"
    frame.loc[INVALID_DATE, "day"] = "30-Feb-2025"
    frame.to_csv("orders.csv", index=False)
    frame.to_json("orders.json", orient="records")
    frame.to_parquet("orders.parquet")
    con.register("orders_frame", frame)
    con.register("typed", typed_frame)
    con.execute("CREATE TABLE orders AS FROM orders_frame; CREATE VIEW orders_view AS FROM orders")
    return frame


@pytest.mark.parametrize("source", [*SOURCES, None])
def test_outliers_flags_invalid_cells_and_measures_the_others(con, text_frame, source):
    result = (
        call_function(con, "outliers", source) if source else duckoutlier.detect(text_frame).df()
    )
    assert get_flagged_indices(result) == [INVALID_NUMBER, INVALID_DATE, EXTREME_NUMBER]
    assert result.outlier_reason[INVALID_NUMBER] == "price '1o5' (not an amount in $)"
    assert result.outlier_reason[INVALID_DATE] == "day '30-Feb-2025' (not a valid date)"
    assert result.outlier_reason[EXTREME_NUMBER].startswith("price 2,000 (expected about 20")
    assert (
        result[["price", "day"]].to_numpy().tolist() == text_frame.iloc[:, 1:].to_numpy().tolist()
    )


@pytest.mark.parametrize("is_out_of_core", [False, True])
@pytest.mark.parametrize("source", ["orders.csv", "orders"])
@pytest.mark.parametrize("method", ["mahalanobis", "mcd", "boxplot"])
def test_numeric_method_takes_invalid_cell_as_missing(
    con, text_frame, monkeypatch, source, method, is_out_of_core
):
    if is_out_of_core:
        monkeypatch.setattr(groups, "MAX_IN_MEMORY_ROWS", 10)
    options = {"columns": ["qty", "price"], "prefix": "p" if is_out_of_core else ""}
    result, expected = (call_function(con, method, name, **options) for name in (source, "typed"))
    np.testing.assert_allclose(result.iloc[:, -3], expected.iloc[:, -3], rtol=1e-9)
    assert result.iloc[INVALID_NUMBER, -1] == "price '1o5' (not an amount in $)"


def test_out_of_core_fit_parses_a_tables_text(con, text_frame, monkeypatch):
    expected = call_function(con, "outliers", "orders")
    monkeypatch.setattr(groups, "MAX_IN_MEMORY_ROWS", 10)
    result = call_function(con, "outliers", "orders", prefix="large_")
    np.testing.assert_allclose(result.large_outlier_score, expected.outlier_score)


@pytest.mark.parametrize("source", ["orders.csv", "orders"])
def test_cells_and_repairs_include_invalid_cells(con, text_frame, source):
    cells = call_function(con, "outlier_cells", source)
    assert cells.outlier_column.tolist() == ["price", "day", "price"]
    assert cells.outlier_expected.notna().tolist() == [False, False, True]
    repaired = call_function(con, "outlier_repair", source, fill="expected")
    assert float(repaired.price[EXTREME_NUMBER]) == pytest.approx(20, abs=1)
    assert repaired.index[repaired.price != text_frame.price].tolist() == [INVALID_NUMBER, 20]


@pytest.mark.parametrize("table_kind", ["TABLE", "TEMP TABLE"])
@pytest.mark.parametrize("source", ["orders.csv", "orders"])
@pytest.mark.parametrize(("method", "columns"), [("outliers", "NULL"), ("boxplot", "'price'")])
def test_stored_model_gives_the_detectors_result(
    con, text_frame, table_kind, source, method, columns
):
    fit = f"outlier_fit('{source}', method := '{method}', columns := {columns})"
    con.execute(f"CREATE {table_kind} models AS FROM {fit}")
    assert "withheld" not in con.execute("SELECT model FROM models").fetchone()[0]
    select = "SELECT price, is_outlier, outlier_reason FROM "
    expected = con.execute(f"{select} {method}('{source}', columns := {columns})").fetchall()
    assert con.execute(f"{select} outlier_apply('{source}', 'models')").fetchall() == expected


@pytest.mark.parametrize("table_kind", ["TABLE", "TEMP TABLE"])
def test_stored_model_decides_how_a_daily_file_is_read(con, tmp_path, table_kind):
    lines = (
        f"{1 + i % 28:02}/{1 + i % 4:02}/2025;{('01', '02', '10')[i % 3]};1.{i:03},5;{i % 7}\n"
        for i in range(300)
    )
    header = "day;store;amount;discount\n"
    (tmp_path / "history.csv").write_text(header + "".join(lines))
    (tmp_path / "daily.csv").write_text(header + "12/03/2025;10;1.150;\n" * 3)
    con.execute(f"CREATE {table_kind} models AS FROM outlier_fit('{tmp_path}/history.csv')")
    query = f"SELECT is_outlier FROM outlier_apply('{tmp_path}/daily.csv', 'models')"
    assert con.execute(query).fetchall() == [(False,)] * 3


@pytest.mark.parametrize("source", ["orders.csv", "orders"])
def test_series_reads_a_time_that_is_text(con, text_frame, source):
    result = call_function(con, "series_outliers", source, time="day", columns="price")
    assert get_flagged_indices(result) == [EXTREME_NUMBER]
    assert result.outlier_reason[[INVALID_NUMBER, INVALID_DATE]].tolist() == [
        "price '1o5' (not an amount in $)",
        "day '30-Feb-2025' (not a valid date)",
    ]
    periods = call_function(con, "period_outliers", source, time="day", columns="qty")
    assert periods.value[periods.metric == "row_count"].sum() == ROW_COUNT - 1


def test_named_text_column_without_numbers_is_an_error(con, text_frame):
    with pytest.raises(duckdb.Error, match='"day" is VARCHAR, and most of its cells are not num'):
        call_function(con, "boxplot", "orders", columns="day")


@pytest.mark.parametrize("source", ["orders.csv", "orders.parquet"])
def test_summary_and_charts_read_the_parsed_values(con, text_frame, source):
    printed = run_cli("detect", source, "--report", "report.html")
    assert "price is not a number in 1 row" in printed
    assert "price looks 100 times too large in 1 row" in printed
    assert "day is not a valid date in 1 row" in printed
    assert "<svg" in Path("report.html").read_text(encoding="utf-8")
    options = ["-m", "series", "--time", "day", "--columns", "price", "--report", "series.html"]
    assert "1 of 300 rows" in run_cli("detect", source, *options)
    assert "<svg" in Path("series.html").read_text(encoding="utf-8")
    (axes,) = plot.series(source, "day", columns="price", con=con).axes
    assert np.nanmedian(axes.lines[0].get_ydata()) == pytest.approx(20, abs=1)


def test_export_casts_plain_text_and_refuses_other_formats(con, text_frame):
    con.execute("""
        CREATE TABLE plain AS SELECT COLUMNS(*)::VARCHAR FROM typed;
        CREATE TABLE plain_models AS FROM outlier_fit('plain');
        CREATE TABLE models AS FROM outlier_fit('orders');
    """)
    exported = con.sql(duckoutlier.to_sql(con, "plain_models", "plain")).df()
    assert get_flagged_indices(exported) == [EXTREME_NUMBER]
    with pytest.raises(duckoutlier.InputError, match='parses the text in column "price"'):
        duckoutlier.to_sql(con, "models", "orders")


def test_command_line_reports_a_marker_once(text_frame):
    summary = run_cli("detect", "orders.csv", "-o", "result.csv")
    assert summary.count("withheld") == 1
    assert "'withheld' in 3 cells of \"price\" counts as missing" in summary
    assert pd.read_csv("result.csv").price.tolist() == text_frame.price.tolist()


def test_ambiguous_dates_are_named_and_take_an_option(tmp_path):
    lines = (f"01/{1 + i % 12:02}/{2000 + i // 12},{i % 5}\n" for i in range(60))
    path = tmp_path / "months.csv"
    path.write_text("month,x\n" + "".join(lines))
    assert 'column "month" holds dates' in run_cli("detect", str(path))
    assert "--date-order" in run_cli("detect", str(path), "-m", "series", expected_status=1)
    assert "of 60 rows" in run_cli("detect", str(path), "-m", "series", "--date-order", "dmy")
