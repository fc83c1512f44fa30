"""Which cells outlier_repair changes, and the texts of outlier_cells."""

import re

import pytest

import duckoutlier
from tests.frontend_helpers import run_cli
from tests.helpers import call_function

pytestmark = pytest.mark.tables_only


def create_amounts(con, name_sql):
    """Create 120 amounts, of which the one at index 60 is a thousand times too large."""
    con.execute(f"""
        CREATE TABLE amounts AS
        SELECT {name_sql} AS name, (90 + range * 8 % 21) * if(range = 60, 1000, 1) AS amount
        FROM range(120)
    """)


@pytest.mark.parametrize(
    ("name_sql", "is_total"),
    [
        ("if(range = 60, 'Total', 'shop ' || range)", True),
        ("if(range % 10 = 0, 'Total:', 'shop ' || range)", True),
        ("if(range % 10 = 0, 'Subtotal', 'shop ' || range % 10)", True),
        ("if(range = 60, 'North total', 'North')", True),
        ("if(range = 60, 'Total Wine', 'shop ' || range)", False),
        ("['Total', 'Shell', 'Esso', 'Aral', 'Agip'][range % 5 + 1]", False),
    ],
)
def test_repair_leaves_only_rows_that_are_labelled_as_totals(con, name_sql, is_total):
    create_amounts(con, name_sql)
    repaired = call_function(con, "outlier_repair", "amounts", columns="amount", all_suspects=True)
    assert repaired.amount.isna().sum() == (not is_total)
    assert repaired.outlier_reason[60].endswith("[not changed: the row is a total]") == is_total


def test_expected_value_that_does_not_fit_the_type_leaves_the_cell(con):
    create_amounts(con, "'shop'")
    con.execute("""
        CREATE TABLE fit AS FROM outlier_fit('amounts', columns := 'amount');
        CREATE TABLE narrow AS SELECT -9.9::DECIMAL(2, 1) * 9 AS wide, wide::DECIMAL(3, 1) AS amount
    """)
    call = "outlier_repair('narrow', models := 'fit', fill := 'expected', all_suspects := true)"
    ((amount, reason),) = con.sql(f"SELECT amount::DOUBLE, outlier_reason FROM {call}").fetchall()
    assert amount == -89.1
    assert reason.endswith("[not changed: it has no expected value]")


@pytest.mark.parametrize("source_type", ["table", "frame"])
def test_number_is_written_like_the_other_texts(con, source_type):
    con.execute("""
        CREATE TABLE prices AS SELECT range % 9 + 1 AS qty, replace(
            printf('%.2f', qty * if(range = 60, 3170, 3.17) + range * 7 % 13 / 50), '.', ','
        ) AS price
        FROM range(120)
    """)
    if source_type == "table":
        repaired = call_function(con, "outlier_repair", "prices", fill="expected")
    else:
        repaired = duckoutlier.repair(con.table("prices").df(), fill="expected")
    assert re.fullmatch(r"22,\d\d", repaired.price[60])


def test_cells_of_a_file_have_its_text_and_the_summary_counts_changes(con, tmp_path):
    path = tmp_path / "prices.csv"
    rows = [f"${20 + i * 7 % 13}.50,{5 + i % 4}\n" for i in range(60)]
    path.write_text("".join(["price,qty\n", *rows, '"$2,650.00",6\n', "$25.50,7000\n"]))
    cells = call_function(con, "outlier_cells", str(path))
    assert cells.outlier_value.tolist() == ["$2,650.00", "7000"]
    assert list(map(float, cells.outlier_expected_text)) == pytest.approx([26.5, 6.5], abs=1)
    assert cells.outlier_expected_text[1].isdigit()

    summary = run_cli("detect", str(path), "-m", "repair", "--only", "price", "--all-suspects")
    assert "[not changed: its column may not be changed]" in summary
    assert "Changed:    1 cell\nUnchanged:  1 suspect cell\n" in summary
