"""outlier_columns, in SQL and on the command line."""

import duckdb
import pytest

from tests.frontend_helpers import run_cli

pytestmark = pytest.mark.tables_only


@pytest.fixture(autouse=True)
def sales(con):
    con.execute("""
        CREATE TABLE sales AS
        SELECT range AS id, if(range < 2, 'it''s', 'big') AS store,
            ['red', 'blue'][range % 2 + 1] AS colour, (10 + range * 7 % 23)::VARCHAR AS qty,
            NULL::DOUBLE AS weight, [range] AS tags, range % 5 AS label
        FROM range(100)
    """)


def fetch_notes(con, call):
    return con.sql(f"SELECT column_name, note FROM {call}").fetchall()


@pytest.mark.usefixtures("both_fit_modes")
def test_each_column_has_checks_or_a_note(con):
    rows = con.sql("FROM outlier_columns('sales', exclude := ['label', 'store'])").fetchall()
    assert [(name, role, is_checked, note) for name, role, is_checked, _, note in rows] == [
        ("id", "identifier", False, "row number or key"),
        ("store", None, False, "excluded"),
        ("colour", "category", True, None),
        ("qty", "number", True, None),
        ("weight", "number", False, "all NULL"),
        ("tags", None, False, "unsupported type"),
        ("label", None, False, "excluded"),
    ]
    assert "typo" in rows[2][3]
    assert {"extreme", "invalid"} <= set(rows[3][3])


def test_groups_have_the_same_checks_in_a_stored_model(con):
    options = "group_by := 'store', columns := ['qty', 'colour']"
    con.execute(f"CREATE TABLE fit AS FROM outlier_fit('sales', {options})")
    fitted = con.sql(f"FROM outlier_columns('sales', {options})").fetchall()
    stored = con.sql("FROM outlier_columns('sales', models := 'fit')").fetchall()
    assert [row[0] for row in fitted] == ["big"] * 7 + ["it's"] * 7
    assert [row[-1] for row in fitted[:4]] == ["not in columns", "group column", None, None]
    assert fitted[10][-1].startswith("too few rows: 2 rows")
    assert [row[:-1] for row in stored] == [row[:-1] for row in fitted]
    assert stored[0][-1] == "not in the model"


def test_source_that_cannot_be_fitted_is_still_listed(con):
    con.execute("CREATE VIEW empty AS SELECT qty FROM sales LIMIT 0")
    assert fetch_notes(con, "outlier_columns('empty')") == [("qty", "there are no rows")]
    assert fetch_notes(con, "outlier_columns('empty', exclude := 'qty')") == [("qty", "excluded")]


def test_models_of_another_method_raise(con):
    con.execute("CREATE TABLE fit AS FROM outlier_fit('sales', method := 'boxplot')")
    with pytest.raises(duckdb.Error, match="models of 'auto', not of 'boxplot'"):
        fetch_notes(con, "outlier_columns('sales', models := 'fit')")


def test_command_line_prints_a_row_for_each_column(con, tmp_path):
    con.execute(f"COPY sales TO '{tmp_path}/sales.parquet'")
    summary = run_cli("detect", f"{tmp_path}/sales.parquet", "-m", "columns")
    assert "weight      number  none (all NULL)" in summary
