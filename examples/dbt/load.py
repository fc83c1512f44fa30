"""Stand in for a shop's loader: put the example orders and payments into shop.duckdb."""

from pathlib import Path

import duckdb

HERE = Path(__file__).resolve().parent
with duckdb.connect(HERE / "shop.duckdb") as con:
    con.execute((HERE.parents[1] / "sql" / "example_orders.sql").read_text())
    con.execute((HERE / "payments.sql").read_text())
