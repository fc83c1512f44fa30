"""An empty table of models is an error only if the source has rows to score."""

import duckdb
import pytest

pytestmark = pytest.mark.tables_only

CALLS = [
    "outlier_apply('{}', 'models')",
    "outlier_cells('{}', models := 'models')",
    "outlier_repair('{}', models := 'models')",
]


@pytest.mark.parametrize("group_by", ["[]", "'store'"])
def test_empty_models_are_accepted_only_for_empty_source(con, group_by):
    con.execute(f"""
        CREATE TABLE orders AS SELECT range % 2 AS store, range % 7 AS qty FROM range(40);
        CREATE TABLE empty_table AS FROM orders LIMIT 0;
        CREATE VIEW empty_view AS FROM orders LIMIT 0;
        CREATE TABLE models AS
        FROM outlier_fit('orders', method := 'boxplot', group_by := {group_by}) LIMIT 0
    """)
    for call in CALLS:
        for source in ("empty_table", "empty_view"):
            assert con.execute(f"FROM {call.format(source)}").fetchall() == []
        with pytest.raises(duckdb.Error, match="the table of models is empty"):
            con.execute(f"FROM {call.format('orders')}").fetchall()
