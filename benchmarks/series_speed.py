"""Compare the speed of `series_outliers` with robust STL, and `period_outliers` with GROUP BY."""

import argparse
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa
from statsmodels.tsa.seasonal import STL

from benchmarks import harness

DAY_COUNT = 730
STL_SERIES_COUNT = 100  # STL's time is extrapolated from this many series.
GROUP_BY_SQL = """
    SELECT date_trunc('day', sold_at), count(*), count(store), count(qty), count(price),
        count(DISTINCT store), median(qty), median(price)
    FROM sales GROUP BY 1
"""


def time_series_outliers(series_count):
    rng = np.random.default_rng(0)
    day = np.arange(DAY_COUNT)
    weekly_effects = rng.normal(0, 0.2, (series_count, 7))[:, day % 7]
    trend = (
        rng.normal(6, 1, (series_count, 1))
        + rng.normal(0, 0.3, (series_count, 1)) * day / DAY_COUNT
    )
    values = np.exp(trend + weekly_effects + rng.normal(0, 0.05, (series_count, DAY_COUNT)))
    values[rng.random(values.shape) < 0.005] *= 0.4
    days = np.tile(np.datetime64("2024-01-01") + day, series_count)
    table = pa.table(
        {"id": np.arange(series_count).repeat(DAY_COUNT), "day": days, "amount": values.ravel()}
    )
    con = harness.connect()
    con.from_arrow(table).create("daily")
    query = "CREATE OR REPLACE TABLE result AS FROM series_outliers('daily', group_by := 'id')"
    stl_sample = values[:STL_SERIES_COUNT]
    best_times, _ = harness.measure_best_times(
        {
            "ours": lambda: con.execute(query),
            "stl": lambda: [STL(series, period=7, robust=True).fit() for series in stl_sample],
        }
    )
    stl_seconds = best_times["stl"] * series_count / len(stl_sample)
    harness.print_header("daily series of two years", "series_outliers", "robust STL", "as fast")
    times = map(harness.format_duration, (best_times["ours"], stl_seconds))
    harness.print_row(f"{series_count:,}", *times, f"{stl_seconds / best_times['ours']:.1f}x")


def time_period_outliers(row_count, memory_limit):
    with (
        tempfile.TemporaryDirectory() as directory,
        harness.connect(Path(directory) / "t.db") as con,
    ):
        con.execute(f"""
            CREATE TABLE sales AS
            SELECT
                TIMESTAMP '2024-01-01' + to_seconds(i * {DAY_COUNT * 86_400} // {row_count})
                    AS sold_at,
                'store ' || hash(i, 1) % 50 AS store,
                (1 + hash(i, 2) % 9)::INTEGER AS qty,
                if(hash(i, 3) % 100 > 0, hash(i, 4) % 10000000 / 1e5, NULL) AS price
            FROM range({row_count}) AS ids(i)
        """)
        queries = {"ours": "FROM period_outliers('sales')", "plain": GROUP_BY_SQL}
        functions = {
            name: lambda query=query: con.sql(query).fetchall() for name, query in queries.items()
        }
        best_times, _ = harness.measure_best_times(functions)
        con.execute(f"SET memory_limit = '{memory_limit}'")
        limited_times = [_format_query_time(con, query) for query in queries.values()]
    harness.print_header("rows", "memory limit", "period_outliers", "GROUP BY", "times as long")
    ratio = f"{best_times['ours'] / best_times['plain']:.2f}"
    harness.print_row(
        f"{row_count:,}", "default", *map(harness.format_duration, best_times.values()), ratio
    )
    harness.print_row(f"{row_count:,}", memory_limit, *limited_times, "")


def _format_query_time(con, query):
    start = time.perf_counter()
    try:
        con.sql(query).fetchall()
    except duckdb.OutOfMemoryException:
        return "out of memory"
    return harness.format_duration(time.perf_counter() - start)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=10_000)
    parser.add_argument("--rows", type=int, default=100_000_000)
    parser.add_argument("--memory", default="1GB")
    arguments = parser.parse_args()
    harness.print_environment()
    time_series_outliers(arguments.series)
    print()
    time_period_outliers(arguments.rows, arguments.memory)


if __name__ == "__main__":
    main()
