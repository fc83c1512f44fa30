"""Find the three mistyped orders among 10,000 generated ones."""

from pathlib import Path

import duckoutlier

con = duckoutlier.connect()
con.execute((Path(__file__).parents[1] / "sql" / "example_orders.sql").read_text())
con.sql("""
    SELECT order_id, round(outlier_score, 1) AS score, outlier_reason
    FROM outliers('orders')
    WHERE is_outlier
""").show(max_width=160)
