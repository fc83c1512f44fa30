"""Measure each detector's scans, data transfer and time on Spark.

python -m benchmarks.spark [METHOD ...]
"""

import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

from pyspark.sql import SparkSession

import duckoutlier.spark
from benchmarks import harness
from duckoutlier.engines.spark import fit
from duckoutlier.methods import METHODS

COLUMN_COUNT = 10
SAMPLING_METHODS = ("outliers", "mcd", "mve", "mvv", "lts_residuals", "mm_residuals")
# The smaller table is fitted in the memory of one task. The larger one exceeds that limit.
IN_MEMORY_ROW_COUNT = 2_000_000
OUT_OF_CORE_ROW_COUNT = 4_000_000


def get_shuffle_bytes(spark):
    context = spark.sparkContext._jsc.sc()
    context.listenerBus().waitUntilEmpty()
    return context.statusStore().executorSummary("driver").totalShuffleWrite()


def measure_method(spark, frame, method):
    """Return the scan count, the bytes sent to the driver, the shuffled bytes and the time."""
    pass_results = []
    original_run_pass = fit.run_pass

    def record_pass(*arguments):
        pass_results.append(original_run_pass(*arguments))
        return pass_results[-1]

    options = harness.get_required_options(method)
    flag = "cooks_distance > 1" if method == "influence" else "is_outlier"
    initial_shuffle_bytes = get_shuffle_bytes(spark)
    start_time = time.perf_counter()
    with mock.patch.object(fit, "run_pass", record_pass):
        duckoutlier.spark.detect(frame, method, **options).selectExpr(f"count_if({flag})").collect()
    seconds = time.perf_counter() - start_time
    # Counting and scoring read the rows too, and a hashed sample reads them twice.
    scan_count = len(pass_results) + 2
    if method in SAMPLING_METHODS:
        scan_count += 1
    byte_counts = (
        sum(table.nbytes for table in pass_results),
        get_shuffle_bytes(spark) - initial_shuffle_bytes,
    )
    return scan_count, *(f"{size / 1000:,.0f} kB" for size in byte_counts), f"{seconds:.1f} s"


def create_parquet_frame(spark, directory, row_count):
    path = str(Path(directory, f"{row_count}.parquet"))
    with harness.connect() as con:
        harness.store_columns(con, "t", harness.make_contaminated_columns(row_count, COLUMN_COUNT))
        con.table("t").write_parquet(path)
    return spark.read.parquet(path)


def main(methods):
    os.environ.update(PYSPARK_PYTHON=sys.executable, SPARK_LOCAL_IP="127.0.0.1")
    settings = {
        "spark.ui.enabled": "false",
        "spark.ui.showConsoleProgress": "false",
        "spark.driver.memory": "4g",
    }
    with (
        tempfile.TemporaryDirectory() as directory,
        SparkSession.builder.master("local[*]").config(map=settings).getOrCreate() as spark,
    ):
        in_memory_frame = create_parquet_frame(spark, directory, IN_MEMORY_ROW_COUNT)
        out_of_core_frame = create_parquet_frame(spark, directory, OUT_OF_CORE_ROW_COUNT)
        measure_method(spark, out_of_core_frame, "mahalanobis")  # Warm up the JVM.
        harness.print_header("method", "2M rows", "4M: scans", "to the driver", "shuffled", "time")
        for method in methods or METHODS:
            *_, in_memory_time = measure_method(spark, in_memory_frame, method)
            harness.print_row(
                f"`{method}`", in_memory_time, *measure_method(spark, out_of_core_frame, method)
            )


if __name__ == "__main__":
    main(sys.argv[1:])
