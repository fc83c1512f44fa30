"""`audit` in Python and on the command line."""

import os
import subprocess
import sys

import duckdb
import pandas as pd
import pytest

import duckoutlier
from tests.frontend_helpers import SUBPROCESS_ENVIRONMENT, run_cli

DATABASE_SQL = """
    CREATE TABLE orders AS
        SELECT lpad(i::VARCHAR, 3, '0') AS code, if(i = 5, 1200, 10 + i % 5) AS price
        FROM range(60) AS ids(i);
    CREATE SCHEMA lab;
    CREATE VIEW lab."it's ""odd"".csv" AS
        SELECT i AS id, if(i < 3, -999, 20 + i % 7) AS is_outlier FROM range(200) AS ids(i);
    CREATE TABLE clean AS SELECT 10 + i % 5 AS x FROM range(60) AS ids(i);
    CREATE TABLE empty (x INTEGER);
    CREATE TABLE tiny AS SELECT 1.5 AS x;
    CREATE VIEW failing AS SELECT error('the feed is down')::INTEGER AS x;
"""
ODD_NAME = 'lab.it\'s "odd".csv'
PRICES = pd.DataFrame({"id": range(60), "x": [1200 if i == 5 else 10 + i % 5 for i in range(60)]})


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    path = tmp_path_factory.mktemp("audit") / "shop.duckdb"
    with duckdb.connect(path) as connection:
        connection.execute(DATABASE_SQL)
    return path


def test_problems_are_ranked_together_and_failures_are_listed(con):
    con.execute(DATABASE_SQL)
    list_objects = "SELECT table_name FROM information_schema.tables ORDER BY 1"
    objects_before = con.sql(list_objects).fetchall()
    rows = duckoutlier.audit(con).fetchall()
    assert con.sql(list_objects).fetchall() == objects_before
    assert [row[:4] for row in rows] == [
        (ODD_NAME, "is_outlier", "placeholder", 3),
        ("orders", "price", "extreme", 1),
        ("empty", None, "empty", None),
        ("failing", None, "unreadable", None),
        ("tiny", None, "unchecked", None),
    ]
    assert [rows[1][1:]] == con.sql("FROM outlier_summary('orders')").fetchall()
    assert rows[3][5] == "not checked: the feed is down"


def test_each_table_uses_its_own_accepted_cells_and_keys(con):
    con.execute(DATABASE_SQL)
    con.execute("DROP TABLE clean; DROP TABLE empty; DROP TABLE tiny; DROP VIEW failing")
    con.execute(
        "CREATE TABLE reviewed AS FROM (VALUES ('orders', '005', NULL, 'price', '1200'), "
        "(?, NULL, 1, 'is_outlier', '-999'), ('orders', '001', NULL, 'is_outlier', '-999'), "
        "('gone', NULL, 1, 'x', '1')) AS rows(table_name, code, id, outlier_column, outlier_value)",
        [ODD_NAME],
    )
    with pytest.warns(UserWarning, match="does not have: 'gone'"):
        rows = duckoutlier.audit(con, accepted="reviewed").fetchall()
    assert [row[:4] for row in rows] == [(ODD_NAME, "is_outlier", "placeholder", 2)]
    with pytest.raises(duckoutlier.InputError, match='accepted has no column "table_name"'):
        duckoutlier.audit(con, accepted=con.sql("SELECT * EXCLUDE (table_name) FROM reviewed"))
    with pytest.raises(duckoutlier.InputError, match="fdr"):
        duckoutlier.audit(con, fdr=7)


def test_command_leaves_the_database_unchanged(database, tmp_path):
    content = database.read_bytes()
    arguments = "-o", tmp_path / "list.csv", "--fail-on-outliers"
    output = run_cli("audit", database, *arguments, expected_status=3)
    assert database.read_bytes() == content and os.listdir(database.parent) == [database.name]
    assert "Checked:    3 of 6 tables" in output and "Checking" not in output
    assert "Skipped:    empty: the table is empty" in output
    assert "orders: price looks 100 times too large in 1 row" in output
    assert pd.read_csv(tmp_path / "list.csv").table_name.tolist()[:2] == [ODD_NAME, "orders"]


def test_directory_has_a_table_for_each_file_and_sheet(tmp_path):
    (tmp_path / "old").mkdir()
    PRICES.to_parquet(tmp_path / "old" / "a[1].parquet")
    with pd.ExcelWriter(tmp_path / "book.xlsx") as writer:
        PRICES.to_excel(writer, sheet_name="May", index=False)
        PRICES[:0].to_excel(writer, sheet_name="June", index=False)
    for name, text in {"blank.csv": "", "bad.xlsx": "?", "notes.md": "?", ".a.csv": "?"}.items():
        (tmp_path / name).write_text(text)
    assert duckoutlier.audit(tmp_path).select("table_name, kind").fetchall() == [
        ("book.xlsx#May", "extreme"),
        ("old/a[1].parquet", "extreme"),
        ("bad.xlsx", "unreadable"),
        ("blank.csv", "empty"),
        ("book.xlsx#June", "empty"),
    ]


def test_gate_does_not_pass_what_it_could_not_read(tmp_path):
    assert "nothing was checked" in run_cli("audit", tmp_path, expected_status=1)
    (tmp_path / "bad.parquet").write_text("?")
    PRICES[6:].to_csv(tmp_path / "clean.csv", index=False)
    output = run_cli("audit", tmp_path, "--fail-on-outliers", expected_status=1)
    assert "Problems:   0" in output and "1 table could not be read" in output
    output = run_cli("audit", tmp_path, "-o", tmp_path / "clean.csv", expected_status=1)
    assert "is the input" in output


@pytest.mark.slow
@pytest.mark.newest_only
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_progress_bar_is_shown_on_a_terminal(tmp_path):
    PRICES.to_csv(tmp_path / "prices.csv", index=False)
    reader, terminal = os.openpty()
    command = [sys.executable, "-m", "duckoutlier", "audit", tmp_path]
    stdout = subprocess.check_output(command, stderr=terminal, env=SUBPROCESS_ENVIRONMENT)
    progress = os.read(reader, 10_000).decode()
    os.close(reader)
    os.close(terminal)
    assert "1/1" in progress and "prices.csv" in progress
    assert stdout.startswith(b"Checked:    1 of 1 table")
