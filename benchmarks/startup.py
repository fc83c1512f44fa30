"""Time the import, `register` and the first query in a new process.

python -m benchmarks.startup
"""

import statistics
import subprocess
import sys

from benchmarks.harness import format_duration, print_environment, print_header, print_row

TARGET_SECONDS = 0.3
RUN_COUNT = 15
PROGRAM = """
import time, duckdb, pyarrow
con = duckdb.connect()
timestamps = [time.perf_counter()]
import duckoutlier
timestamps.append(time.perf_counter())
duckoutlier.register(con)
timestamps.append(time.perf_counter())
con.execute("WITH t AS (FROM range(99)) FROM outliers('t')").fetchall()
timestamps.append(time.perf_counter())
start, imported, registered, queried = timestamps
print(imported - start, registered - imported, registered - start, queried - registered)
"""
STEPS = ("import", "register", f"both (target: {TARGET_SECONDS} s)", "first query")

if __name__ == "__main__":
    print_environment()
    runs = [
        subprocess.check_output([sys.executable, "-c", PROGRAM]).split() for _ in range(RUN_COUNT)
    ]
    print_header("step, after importing duckdb and pyarrow", f"median of {RUN_COUNT}")
    for step, times in zip(STEPS, zip(*runs, strict=True), strict=True):
        print_row(step, format_duration(statistics.median(map(float, times))))
