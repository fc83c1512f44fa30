"""Utilities for all benchmarks: test tables, timing, and Markdown output."""

import math
import os
import platform
import time

import duckdb
import numpy as np
import pyarrow as pa

import duckoutlier
from duckoutlier.methods import METHODS

MAX_ROUND_COUNT = 100


def connect(*arguments, **options):
    con = duckoutlier.connect(*arguments, **options)
    con.execute("SET enable_progress_bar = false")
    return con


def get_required_options(method, response="x0"):
    """Return the options without which `method` cannot be called."""
    return {"response": response} if METHODS[method].response == "required" else {}


def make_contaminated_columns(row_count, column_count, outlier_fraction=0.05, seed=0):
    """Return correlated standard normal columns, with shape (columns, rows).

    Each row is shifted by six standard deviations with probability `outlier_fraction`.
    """
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(column_count, row_count)) * 0.8 + rng.normal(size=row_count) * 0.6
    is_outlier = rng.random(row_count) < outlier_fraction
    x[:, is_outlier] += 6 * rng.choice([-1.0, 1.0], size=(column_count, 1))
    return x


def store_columns(con, name, x, **extra_columns):
    """Create the table `name` from `x`, with shape (columns, rows), as the columns x0, x1, ..."""
    columns = {f"x{j}": column for j, column in enumerate(x)}
    con.register("incoming", pa.table(columns | extra_columns))
    con.execute(f"CREATE OR REPLACE TABLE {name} AS FROM incoming")
    con.unregister("incoming")


def measure_best_times(functions, time_budget_seconds=6.0, min_round_count=3):
    """Return two dicts by name: each function's shortest time in seconds, and its last result.

    Each round calls every function once, so that changes in the machine's load affect all alike.

    Args:
        functions: Functions without arguments, by name.
        time_budget_seconds: No optional round starts after this time.
        min_round_count: Number of round_count that run regardless of the time budget.
    """
    best_times = dict.fromkeys(functions, math.inf)
    results = {}
    deadline = time.perf_counter() + time_budget_seconds
    round_count = 0
    while round_count < min_round_count or (
        round_count < MAX_ROUND_COUNT and time.perf_counter() < deadline
    ):
        for name, function in functions.items():
            start_time = time.perf_counter()
            results[name] = function()
            best_times[name] = min(best_times[name], time.perf_counter() - start_time)
        round_count += 1
    return best_times, results


def format_duration(seconds):
    return f"{seconds * 1000:.1f} ms" if seconds < 0.1 else f"{seconds:.2f} s"


def print_environment():
    print(
        f"DuckDB {duckdb.__version__}, numpy {np.__version__}, Python {platform.python_version()}, "
        f"{os.cpu_count()} cores\n"
    )


def print_header(*names):
    print_row(*names)
    print_row(*["---"] * len(names))


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)
