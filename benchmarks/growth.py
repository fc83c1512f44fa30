"""Measure time and peak memory of each function and interface, on 300,000 and on 3M rows.

    python -m benchmarks.growth [JOB ...]

The table has four numeric columns, a category, a date, free text and 1% NULLs. Each job runs in a
separate process with no memory limit, and writes or returns all columns with the reasons.
"""

import contextlib
import io
import resource
import sys
import tempfile
import time
from functools import partial

import pandas as pd

import duckoutlier
from benchmarks import harness
from benchmarks.scale import run_in_subprocess
from duckoutlier.frontends import cli

BASE_ROW_COUNT = 300_000
DAY_COUNT = 730
ORDERS_SQL = f"""
    SELECT
        i AS order_id, i // {DAY_COUNT} AS store_id,
        DATE '2024-01-01' + (i % {DAY_COUNT})::INTEGER AS day,
        ['tools', 'toys', 'food', 'books'][draw(i, 0, 4) + 1] AS product, md5(i::VARCHAR) AS note,
        1 + draw(i, 1, 5) AS qty,
        qty * (1 + draw(i, 0, 4)) * (9 + draw(i, 2, 300) / 100) * if(draw(i, 3, 500) = 0, 100, 1)
            AS price,
        qty * (100 + draw(i, 4, 170)) / 100 AS weight,
        if(draw(i, 5, 100) = 0, NULL, 3 + 2 * weight + draw(i, 6, 100) / 100) AS shipping
    FROM range({{}}) AS rows(i)
"""
REGRESSION_OPTIONS = "response := 'shipping', columns := ['weight', 'qty', 'product']"


def write_input_files(row_count):
    """Write t.parquet, t.csv and models.parquet to the working directory."""
    with harness.connect() as con:
        con.execute("CREATE MACRO draw(i, k, n) AS (hash(i * 7 + k) % n)::INTEGER")
        con.execute(f"CREATE TABLE t AS {ORDERS_SQL.format(row_count)}")
        con.execute("COPY t TO 't.parquet'; COPY t TO 't.csv'")
        con.execute("COPY (FROM outlier_fit('t')) TO 'models.parquet'")


def prepare_sql_job(call_sql):
    return partial(harness.connect().execute, f"COPY (FROM {call_sql}) TO 'result.parquet'")


def prepare_python_job(function):
    return partial(function, pd.read_parquet("t.parquet"))


def prepare_cli_job(arguments):
    return partial(cli.main, ["detect", *arguments.split()], standalone_mode=False)


# Each job is an untimed function that returns the function to time, and its argument.
JOBS = {
    "outliers": (prepare_sql_job, "outliers('t.parquet')"),
    "outlier_cells": (prepare_sql_job, "outlier_cells('t.parquet')"),
    "outlier_repair": (prepare_sql_job, "outlier_repair('t.parquet', fill := 'expected')"),
    "outlier_apply": (prepare_sql_job, "outlier_apply('t.parquet', 'models.parquet')"),
    "outliers, groups of 730": (prepare_sql_job, "outliers('t.parquet', group_by := 'store_id')"),
    "mlrsb, groups of 730": (prepare_sql_job, "mlrsb('t.parquet', group_by := 'store_id')"),
    "mlrsb, CSV": (prepare_sql_job, "mlrsb('t.csv')"),
    "lts_residuals": (prepare_sql_job, f"lts_residuals('t.parquet', {REGRESSION_OPTIONS})"),
    "mm_residuals": (prepare_sql_job, f"mm_residuals('t.parquet', {REGRESSION_OPTIONS})"),
    "regression_coefficients": (
        prepare_sql_job,
        f"regression_coefficients('t.parquet', {REGRESSION_OPTIONS})",
    ),
    "series_outliers": (
        prepare_sql_job,
        "series_outliers('t.parquet', columns := 'price', group_by := 'store_id')",
    ),
    "period_outliers": (prepare_sql_job, "period_outliers('t.parquet', every := 'day')"),
    "annotate": (prepare_python_job, duckoutlier.annotate),
    "repair": (prepare_python_job, duckoutlier.repair),
    "detect -o, CSV": (prepare_cli_job, "t.csv -o result.csv"),
    "detect --report, Parquet": (prepare_cli_job, "t.parquet --report report.html"),
}


def measure_job(name):
    """Run the job `name`, and return its time and this process's peak memory as text."""
    prepare_job, argument = JOBS[name]
    run_job = prepare_job(argument)
    start_time = time.perf_counter()
    with contextlib.redirect_stdout(io.StringIO()):
        run_job()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return f"{time.perf_counter() - start_time:.1f} s, {peak_bytes / 1e9:.2f} GB"


def main(job_names):
    harness.print_environment()
    row_counts = (BASE_ROW_COUNT, 10 * BASE_ROW_COUNT)
    measurements = {name: [] for name in job_names or JOBS}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for row_count in row_counts:
            run_in_subprocess(write_input_files, row_count)
            for name, cells in measurements.items():
                cells.append(run_in_subprocess(measure_job, name))
    harness.print_header("job", *(f"{row_count:,} rows" for row_count in row_counts))
    for name, cells in measurements.items():
        harness.print_row(name, *cells)


if __name__ == "__main__":
    main(sys.argv[1:])
