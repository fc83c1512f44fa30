"""The option `roles`, and the identifiers that `outliers` reads."""

import json

import duckdb
import pytest

import duckoutlier
from tests.frontend_helpers import run_cli

pytestmark = pytest.mark.tables_only

HOMES_SQL = """
CREATE TABLE homes AS
SELECT range AS home_id, range AS id, range % 4 AS agent_id,
    if(range = 5, '112A', (100 + range % 20)::VARCHAR) AS house,
    if(range = 5, '112A', (100 + range % 20)::VARCHAR) AS lot_id,
    if(range = 9, '1o5', lpad((30 + range % 9)::VARCHAR, 4, '0')) AS area,
    ['north', 'south'][range % 2 + 1] AS side
FROM range(60)
"""


@pytest.fixture(autouse=True)
def homes(con):
    con.execute(HOMES_SQL)


@pytest.mark.parametrize("source_type", ["table", "file", "frame"])
def test_roles_force_and_prevent_parsing(con, tmp_path, source_type):
    path = tmp_path / "homes.csv"
    con.execute(f"COPY homes TO '{path}'")
    source = {"table": "homes", "file": path, "frame": con.table("homes").df()}[source_type]

    def find_invalid_cells(**options):
        cells = duckoutlier.detect(source, "cells", con=con, **options)
        return cells.filter("outlier_kind = 'invalid'").select("outlier_reason").fetchall()

    assert find_invalid_cells() == [("house '112A' (not a number)",)]
    roles = {"HOUSE": "identifier", "area": "number"}
    assert find_invalid_cells(roles=roles) == [("area '1o5' (not a number)",)]


def test_model_reads_identifiers_but_no_row_key_without_a_role(con):
    ((columns,),) = con.sql("SELECT columns FROM outlier_fit('homes')").fetchall()
    assert columns == ["agent_id", "house", "lot_id", "area", "side"]
    ((columns, model),) = con.sql("""
        SELECT columns, model FROM outlier_fit('homes',
            roles := {'ID': 'Number', 'side': 'category'}, exclude := ['side', 'house'])
    """).fetchall()
    assert columns == ["id", "agent_id", "lot_id", "area"]
    assert json.loads(model)["options"]["roles"] == {"id": "number"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("roles := {'huose': 'number'}", 'no column "huose". Did you mean "house"'),
        ("roles := {'side': 'category'}, group_by := 'side'", '"side" is in group_by'),
        ("roles := MAP {'id': 'time'}", "is BIGINT, so its role cannot be 'time'"),
        ("roles := {'side': 'number'}", 'no cell of the text column "side" is a number'),
        ("roles := {'side': 'categry'}", 'Did you mean "category"'),
        ("roles := 'side'", "roles must be a mapping"),
        ("columns := 'side', exclude := 'side'", "there is no column to use"),
    ],
)
def test_invalid_options_raise(con, options, message):
    with pytest.raises(duckdb.Error, match=message):
        con.execute(f"FROM outliers('homes', {options})").fetchall()


def test_command_line_takes_roles(con, tmp_path):
    path = f"{tmp_path}/homes.parquet"
    con.execute(f"COPY homes TO '{path}'")
    summary = run_cli("detect", path, "--roles", "house=free_text,area=number")
    assert "area is not a number in 1 row" in summary
    assert "house is not a number" not in summary
    assert "COLUMN=VALUE" in run_cli("detect", path, "--roles", "house", expected_status=2)
