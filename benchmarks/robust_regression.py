"""Compare the speed of `mm_residuals` and `lts_residuals` with R's `lmrob` and `ltsReg`.

    python -m benchmarks.robust_regression [--rows N ...] [--methods M ...] [--timeout SECONDS]

The tables have 10 predictors and 5% outliers. Needs Rscript on the PATH, with robustbase 0.99. R's
time excludes loading the data. A fit in R that exceeds the timeout of SECONDS is stopped, and gives
a lower bound on the ratio.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import harness
from benchmarks.harness import format_duration

PREDICTOR_COUNT = 10
OUTLIER_FRACTION = 0.05
PEERS = {"mm": "lmrob", "lts": "ltsReg"}
# Added to the timeout, for R's start-up and for reading the input.
LOADING_SECONDS = 3


def make_regression_data(row_count):
    """Return shape (columns, rows), the response first. Half of the outliers have high leverage."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(PREDICTOR_COUNT + 1, row_count))
    x[0] += x[1:].sum(0)
    scaled_draws = rng.random(row_count) / OUTLIER_FRACTION
    x[0, scaled_draws < 1] -= 10
    x[1, scaled_draws < 0.5] += 10
    return x


def time_r_peer(method, x, timeout_seconds):
    """Return R's time in seconds and its flags, or `timeout_seconds` and None on a timeout."""
    with tempfile.TemporaryDirectory() as directory:
        input_path, flags_path = Path(directory, "x"), Path(directory, "flags")
        x.tofile(input_path)
        arguments = [method, input_path, str(x.shape[1]), str(len(x)), flags_path]
        command = ["Rscript", Path(__file__).with_suffix(".R"), *arguments]
        try:
            output = subprocess.check_output(command, timeout=timeout_seconds + LOADING_SECONDS)
        except subprocess.TimeoutExpired:
            return timeout_seconds, None
        return float(output), np.fromfile(flags_path, bool)


def compare_with_r(con, method, x, timeout_seconds):
    query = f"SELECT is_outlier FROM {method}_residuals('t', response := 'x0')"
    times, results = harness.measure_best_times(
        {"ours": lambda: con.execute(query).fetchnumpy()}, time_budget_seconds=3
    )
    seconds, flags = time_r_peer(method, x, timeout_seconds)
    prefix = "over " if flags is None else ""
    agreement = "" if flags is None else f"{np.mean(results['ours']['is_outlier'] == flags):.3%}"
    ratio = f"{prefix}{seconds / times['ours']:.1f}x"
    return (
        format_duration(times["ours"]),
        f"`{PEERS[method]}`",
        prefix + format_duration(seconds),
        ratio,
        agreement,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[1000, 100_000, 1_000_000])
    parser.add_argument("--methods", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument(
        "--timeout", dest="timeout_seconds", metavar="SECONDS", type=float, default=170
    )
    arguments = parser.parse_args()
    con = harness.connect()
    harness.print_environment()
    harness.print_header("function", "rows", "time", "peer", "its time", "ratio", "equal flags")
    for row_count in arguments.rows:
        x = make_regression_data(row_count)
        harness.store_columns(con, "t", x)
        for method in arguments.methods:
            cells = compare_with_r(con, method, x, arguments.timeout_seconds)
            harness.print_row(f"`{method}_residuals`", f"{row_count:,}", *cells)


if __name__ == "__main__":
    main()
