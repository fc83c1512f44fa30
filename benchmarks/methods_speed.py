"""Compare methods' speed with R, scikit-learn and numpy, on 10 columns with 5% outliers.

Needs Rscript on the PATH, with robustbase 0.99 and rrcov. R's time excludes loading the data.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from scipy.special import chdtri

from benchmarks import harness, peers
from benchmarks.harness import format_duration

COLUMN_COUNT = 10
GROUPED_MCD = "mcd, 300 groups"


def make_r_timer(method):
    """Return a function of (con, x) that returns the seconds and flags of `method` in peers.R."""

    def time_peer(con, x):
        with tempfile.TemporaryDirectory() as directory:
            input_path, flags_path = Path(directory, "x"), Path(directory, "flags")
            x.tofile(input_path)
            script = Path(__file__).with_name("peers.R")
            arguments = [method, input_path, str(x.shape[1]), str(COLUMN_COUNT), flags_path]
            seconds = float(subprocess.check_output(["Rscript", script, *arguments]))
            return seconds, np.fromfile(flags_path, bool)

    return time_peer


def make_python_timer(flag_rows):
    """Return a function of (con, x) that returns the seconds and flags of `flag_rows` on `t`."""

    def time_peer(con, x):
        def fetch_and_flag():
            return flag_rows(np.stack(list(con.sql("FROM t").fetchnumpy().values())))

        times, results = harness.measure_best_times({"peer": fetch_and_flag}, min_round_count=1)
        return times["peer"], results["peer"]

    return time_peer


def flag_mahalanobis_in_place(x):
    """Center `x` in place, which is faster than the copy that `peers.flag_mahalanobis` makes."""
    x -= x.mean(1, keepdims=True)
    z = np.linalg.inv(np.linalg.cholesky(x @ x.T / (x.shape[1] - 1))) @ x
    return np.einsum("ij,ij->j", z, z) > chdtri(COLUMN_COUNT, 0.025)


time_min_cov_det = make_python_timer(peers.flag_min_cov_det)
time_isolation_forest = make_python_timer(peers.flag_isolation_forest)
# Each case has a method, a row count and the timers of its peers.
CASES = [
    ("mcd", 1000, {"R covMcd": make_r_timer("mcd")}),
    ("mcd", 100_000, {"R covMcd": make_r_timer("mcd"), "scikit-learn MinCovDet": time_min_cov_det}),
    ("mcd", 1_000_000, {"R covMcd": make_r_timer("mcd")}),
    (GROUPED_MCD, 400_000, {"R covMcd on each": make_r_timer("mcd_groups")}),
    ("mve", 100_000, {"R CovMve": make_r_timer("mve")}),
    ("influence", 1_000_000, {"R influence.measures": make_r_timer("influence")}),
    ("outliers", 1_000_000, {"scikit-learn IsolationForest": time_isolation_forest}),
    ("mahalanobis", 10_000_000, {"fetch and numpy": make_python_timer(flag_mahalanobis_in_place)}),
]


def time_method(con, method, row_count):
    """Return the seconds to fetch the flags (for `influence`, all columns), and the flags."""
    query = {
        "influence": "FROM influence('t', response := 'x0')",
        GROUPED_MCD: "SELECT is_outlier FROM mcd('t', group_by := 'g')",
    }.get(method, f"SELECT is_outlier FROM {method}('t')")
    times, results = harness.measure_best_times({"ours": lambda: con.sql(query).to_arrow_table()})
    if method == "influence":
        return times["ours"], results["ours"]["cooks_distance"].to_numpy() > 4 / row_count
    return times["ours"], results["ours"]["is_outlier"].to_numpy()


def main(methods):
    harness.print_environment()
    harness.print_header("method", "rows", "ours", "peer", "its time", "ratio", "equal flags")
    for method, row_count, peer_timers in CASES:
        if methods and method not in methods:
            continue
        with harness.connect() as con:
            x = harness.make_contaminated_columns(row_count, COLUMN_COUNT)
            keys = {"g": np.arange(1, row_count + 1) % 300} if method == GROUPED_MCD else {}
            harness.store_columns(con, "t", x, **keys)
            seconds, flags = time_method(con, method, row_count)
            for name, time_peer in peer_timers.items():
                peer_seconds, peer_flags = time_peer(con, x)
                agreement = f"{np.mean(flags == peer_flags):.2%}"
                ratio = f"{peer_seconds / seconds:.1f}x"
                cells = (
                    format_duration(seconds),
                    name,
                    format_duration(peer_seconds),
                    ratio,
                    agreement,
                )
                harness.print_row(f"`{method}`", f"{row_count:,}", *cells)


if __name__ == "__main__":
    main(sys.argv[1:])
