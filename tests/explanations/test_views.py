"""outlier_cells and outlier_repair, in SQL, in Python and on the command line."""

import datetime
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import duckoutlier
from tests.frontend_helpers import run_cli
from tests.helpers import call_function

pytestmark = pytest.mark.tables_only

SALES_SQL = """
CREATE TABLE sales AS
SELECT range AS id, ['red', 'blue', 'green'][range % 3 + 1] AS colour,
    DATE '2026-01-01' + (hash(range) % 365)::INTEGER AS day,
    (10 + hash(range + 1) % 40)::INTEGER AS qty,
    (qty * 2.5)::DECIMAL(9, 2) AS total, 20 + (hash(range + 2) % 100) / 10 AS weight,
    [range] AS tags
FROM range(900);
CREATE TABLE truth AS FROM sales;
UPDATE sales SET total = total * 100 WHERE id = 10;
UPDATE sales SET colour = 'gren' WHERE id = 20;
UPDATE sales SET day = day - INTERVAL 100 YEAR WHERE id = 30;
UPDATE sales SET qty = -999, weight = 'inf' WHERE id = 40;
UPDATE sales SET weight = NULL WHERE id = 50;
"""
CORRUPTED_CELLS = [(11, "total"), (21, "colour"), (31, "day"), (41, "weight"), (41, "qty")]


@pytest.fixture(autouse=True)
def sales(con):
    con.execute(SALES_SQL)
    con.execute("CREATE TABLE fit AS FROM outlier_fit('sales')")


def find_changed_cells(before, after):
    """Return (one-based row number, column name) for each cell that differs."""
    differs = before.astype(str) != after[before.columns].astype(str)
    differs &= before.notna() | after[before.columns].notna()
    return {
        (row + 1, before.columns[column]) for row, column in zip(*np.nonzero(differs), strict=True)
    }


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"models": "fit"}, {"fdr": 0.001, "exclude": "tags"}])
@pytest.mark.usefixtures("both_fit_modes")
def test_outlier_cells_returns_one_row_per_suspect_cell(con, options):
    cells, truth = call_function(con, "outlier_cells", "sales", **options), con.table("truth").df()
    assert list(cells.columns[:7]) == list(truth.columns)
    assert list(zip(cells.outlier_row, cells.outlier_column, strict=True)) == CORRUPTED_CELLS
    assert (cells.id == cells.outlier_row - 1).all()
    expected = cells.outlier_expected.tolist()
    assert [expected[0], expected[4]] == pytest.approx([truth.total[10], truth.qty[40]], rel=0.02)
    assert np.isnan(expected[1:3]).all()
    assert 20 < expected[3] < 30
    rows = call_function(con, "outliers", "sales")
    assert (cells.outlier_score > rows.outlier_cutoff[0]).all()
    reasons = cells.groupby("outlier_row").outlier_reason.agg("; ".join)
    assert reasons.tolist() == rows.outlier_reason.dropna().tolist()


def test_reasons_describe_each_kind_of_error(con):
    total, colour, day, weight, qty = call_function(con, "outlier_cells", "sales").outlier_reason
    true_row = con.sql("FROM truth WHERE id = 10").df().iloc[0]
    expected = f"expected about {true_row.total:.3g} for qty {true_row.qty}"
    assert total == f"total {true_row.total * 100:,.0f} ({expected}; 100 times too large?)"
    assert colour == "colour 'gren' (expected 'green')"
    assert day.startswith("day 1926-")
    assert "(expected about 2026-" in day
    assert day.endswith("; wrong century?)")
    assert weight == "weight is infinite"
    assert qty.startswith("qty -999 (expected about ")
    assert qty.endswith("; a placeholder?)")


@pytest.mark.parametrize("options", [{}, {"models": "fit"}, {"fill": "expected"}])
def test_repair_changes_only_the_suspect_cells(con, options):
    before, after = (
        con.table("sales").df(),
        call_function(con, "outlier_repair", "sales", **options),
    )
    assert find_changed_cells(before, after) == set(CORRUPTED_CELLS)
    assert after.outlier_reason.equals(call_function(con, "outliers", "sales").outlier_reason)
    repaired_types = con.sql("FROM outlier_repair('sales', fill := 'expected')").types
    assert repaired_types[:-1] == con.table("sales").types
    if "fill" in options:
        truth = con.table("truth").df()
        assert after.colour[20] == "green"
        assert after.qty[40] == truth.qty[40]
        assert after.day[30].year == 2026
        assert after.total[10] == truth.total[10]
    else:
        assert all(pd.isna(after[column][row - 1]) for row, column in CORRUPTED_CELLS)


def test_only_option_restricts_the_repaired_columns(con):
    after = call_function(con, "outlier_repair", "sales", only=["QTY", "colour"], prefix="why_")
    assert find_changed_cells(con.table("sales").df(), after) == {(21, "colour"), (41, "qty")}
    assert after.why_outlier_reason.count() == 4


def test_views_support_groups_and_models_of_other_methods(con):
    con.execute("""
        UPDATE sales SET colour = 'green' WHERE id = 20;
        CREATE TABLE boxes AS FROM outlier_fit('sales', method := 'boxplot', group_by := 'colour');
        UPDATE sales SET colour = 'new' WHERE id = 0
    """)
    cells = call_function(con, "outlier_cells", "sales", models="boxes")
    assert cells.outlier_column.tolist() == ["total", "weight"]
    repaired = call_function(con, "outlier_repair", "sales", models="boxes")
    assert repaired.outlier_reason[0].startswith("there is no model")
    grouped_cells = call_function(con, "outlier_cells", "sales", group_by="colour")
    assert grouped_cells.outlier_row.unique().tolist() == [11, 31, 41]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fill": "zero"}, "fill must be 'null' or 'expected'"),
        ({"only": "qyt"}, 'only: the source has no column "qyt"'),
        ({"models": "fit", "fdr": 0.1}, "fdr belongs to a fit"),
        ({"models": "truth"}, "not a table of models"),
    ],
)
def test_invalid_options_raise(con, options, message):
    with pytest.raises(duckdb.Error, match=message):
        call_function(con, "outlier_repair", "sales", **options)


@pytest.mark.parametrize("fill", ["null", "expected"])
def test_pandas_frame_keeps_its_index_and_types(con, fill):
    frame = con.sql("SELECT * EXCLUDE (tags) FROM sales").df().set_index(np.arange(900) * -2)
    frame = frame.assign(
        colour=frame.colour.astype("category"), day=frame.day.dt.tz_localize("Asia/Tokyo")
    )
    original, repaired = frame.copy(), duckoutlier.repair(frame, fill=fill)
    assert find_changed_cells(frame, repaired) == set(CORRUPTED_CELLS)
    assert repaired.index.equals(frame.index)
    types = frame.dtypes.to_dict() | ({"qty": pd.Int32Dtype()} if fill == "null" else {})
    assert repaired.dtypes[:-1].to_dict() == types
    annotated = duckoutlier.annotate(frame)
    assert annotated.index[annotated.is_outlier].tolist() == [-20, -40, -60, -80]
    pd.testing.assert_frame_equal(annotated[frame.columns], original)
    pd.testing.assert_frame_equal(frame, original)


@pytest.mark.parametrize("make_frame", [pa.table, pl.DataFrame, pl.LazyFrame])
def test_arrow_and_polars_frames_keep_their_class_and_schema(con, make_frame):
    frame = make_frame(con.table("sales").to_arrow_table())
    repaired = duckoutlier.repair(frame, fill="expected")
    annotated = duckoutlier.annotate(frame, "mcd", columns="weight")
    assert type(repaired) is type(annotated) is type(frame)
    frame, repaired, annotated = (
        pl.DataFrame(result.collect() if make_frame is pl.LazyFrame else result)
        for result in (frame, repaired, annotated)
    )
    assert repaired.drop("outlier_reason").schema == frame.schema
    assert find_changed_cells(frame.to_pandas(), repaired.to_pandas()) == set(CORRUPTED_CELLS)
    assert repaired["day"][30] > datetime.date(2025, 1, 1)
    assert annotated["is_outlier"][40, 50].to_list() == [True, False]


@pytest.mark.slow
def test_command_line_preserves_the_text_of_unchanged_cells(con, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    con.execute(
        "COPY (SELECT id, colour, qty, total FROM sales) TO 'a.csv' (DELIMITER ';');"
        "COPY fit TO 'fit.parquet'"
    )
    Path("a.csv").write_text(Path("a.csv").read_text().replace(".", ","))
    before = Path("a.csv").read_text().splitlines()
    common_arguments = ["detect", "a.csv", "--decimal-separator", ","]
    assert "Suspect:    3 rows" in run_cli(
        *common_arguments,
        "-m",
        "repair",
        "--fill",
        "expected",
        "--only",
        "total,colour",
        "-o",
        "b.csv",
    )
    after = Path("b.csv").read_text().splitlines()
    changed_lines = [i for i, line in enumerate(after) if not line.startswith(f"{before[i]};")]
    assert changed_lines == [11, 21]
    (total,) = con.sql("SELECT total FROM truth WHERE id = 10").fetchall()[0]
    assert float(after[11].split(";")[3].replace(",", ".")) == pytest.approx(float(total))

    assert "colour 'gren' (expected 'green')" in run_cli(
        *common_arguments, "-m", "cells", "-o", "c.csv"
    )
    cells = Path("c.csv").read_text().splitlines()
    assert [line.split(";")[:6] for line in cells[1:]] == [
        [*before[row].split(";"), str(row), column]
        for row, column in (*CORRUPTED_CELLS[:2], CORRUPTED_CELLS[4])
    ]
    assert 'needs a column "day"' in run_cli(
        *common_arguments, "-m", "cells", "--models", "fit.parquet", expected_status=1
    )
