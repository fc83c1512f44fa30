"""Time the most common uses: rows with reasons, data frames, CSV files, groups and stored models.

    python -m benchmarks.everyday [JOB ...]

The tables have 10 columns and 1% outliers. Each output row compares one job with one peer, and its
ratio is the peer's time divided by the job's. The job `summary` prints the table of
docs/performance.md, and runs only if it is named.
"""

import contextlib
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

import duckoutlier
from benchmarks import harness, mlrsb_peers, peers
from benchmarks.harness import format_duration
from duckoutlier.frontends.api.calls import write_method_call
from duckoutlier.methods import METHODS

COLUMN_COUNT = 10
OUTLIER_FRACTION = 0.01


def create_table(con, row_count, **group_counts):
    """Create the table `t`. Each keyword adds a key column with that number of groups."""
    keys = {
        name: np.random.default_rng(1).integers(group_count, size=row_count)
        for name, group_count in group_counts.items()
    }
    harness.store_columns(
        con,
        "t",
        harness.make_contaminated_columns(row_count, COLUMN_COUNT, OUTLIER_FRACTION),
        **keys,
    )


def store_result(con, select_sql):
    con.execute(f"CREATE OR REPLACE TABLE result AS {select_sql}")


def store_peer_flags(con, compute_flags):
    """Store the rows of `t` with the flags that `compute_flags()` returns."""
    con.register("flags", pa.table({"is_outlier": compute_flags()}))
    store_result(con, "FROM t POSITIONAL JOIN flags")


def print_comparison(label, run_job, peer_name, run_peer, min_round_count=3):
    """Time `run_job` and `run_peer` alternately, and print one table row."""
    times, _ = harness.measure_best_times(
        {"job": run_job, "peer": run_peer}, time_budget_seconds=2, min_round_count=min_round_count
    )
    ratio = f"{times['peer'] / times['job']:.2f}x"
    harness.print_row(
        label, format_duration(times["job"]), peer_name, format_duration(times["peer"]), ratio
    )


def time_reasons(con):
    create_table(con, 2_000_000)
    for method in ("outliers", "mlrsb", "boxplot", "mahalanobis", "mcd", "dffits", "mm_residuals"):
        call_sql = write_method_call(method, "t", harness.get_required_options(method))
        print_comparison(
            f"`{method}`, 2M rows, stored",
            partial(store_result, con, f"FROM {call_sql}"),
            "no reasons",
            partial(store_result, con, f"SELECT * EXCLUDE (outlier_reason) FROM {call_sql}"),
        )


def time_mlrsb(con, count_peer_names=tuple(mlrsb_peers.PEERS)):
    """Compare storing the rows with `tuned`, and counting the flags with `count_peer_names`."""
    create_table(con, 8_000_000)
    print_comparison(
        "`mlrsb`, 8M rows, stored",
        partial(store_result, con, "FROM mlrsb('t')"),
        "`tuned`, one flag",
        partial(store_peer_flags, con, partial(mlrsb_peers.flag_tuned, con, "FROM t")),
    )
    for peer_name in count_peer_names:
        print_comparison(
            "`mlrsb`, 8M rows, counted",
            lambda: con.execute("SELECT count_if(is_outlier) FROM mlrsb('t')").fetchall(),
            f"`{peer_name}`",
            partial(mlrsb_peers.PEERS[peer_name], con, "FROM t"),
        )


def time_outliers(con):
    def compute_forest_flags():
        return peers.flag_isolation_forest(con.table("t").df().to_numpy().T)

    create_table(con, 1_000_000)
    print_comparison(
        "`outliers`, 1M rows, stored",
        partial(store_result, con, "FROM outliers('t')"),
        "Isolation Forest",
        partial(store_peer_flags, con, compute_forest_flags),
    )


def time_frame(con):
    create_table(con, 1_000_000)
    frame = con.table("t").df()
    print_comparison(
        "`detect`, `mahalanobis` flags of a frame of 1M rows",
        lambda: duckoutlier.detect(frame, "mahalanobis").select("is_outlier").fetchnumpy(),
        "scikit-learn",
        lambda: peers.flag_empirical_covariance(frame.to_numpy().T),
    )


def time_csv(con, row_counts=(600_000, 6_000_000)):
    def fetch_flags():
        Path("t.csv").touch()  # A new modification time invalidates the cached column types.
        return con.execute("SELECT is_outlier FROM mahalanobis('t.csv')").fetchnumpy()

    for row_count in row_counts:
        create_table(con, row_count)
        con.execute("COPY (SELECT round(COLUMNS(*), 3) FROM t) TO 't.csv'")
        print_comparison(
            f"`mahalanobis` flags of a CSV file of {row_count:,} rows",
            fetch_flags,
            "pandas and scikit-learn",
            lambda: peers.flag_empirical_covariance(pd.read_csv("t.csv").to_numpy().T),
            min_round_count=2,
        )


def time_groups(con):
    for row_count, group_count in ((2_000_000, 20_000), (3_000_000, 4110)):
        create_table(con, row_count, g_id=group_count)
        print_comparison(
            f"`outliers`, {row_count // 10**6}M rows in {group_count:,} groups, stored",
            partial(store_result, con, "FROM outliers('t', group_by := 'g_id')"),
            "one group",
            partial(store_result, con, "FROM outliers('t')"),
            min_round_count=1,
        )


def time_small_models(con, methods=("outliers", "boxplot", "mahalanobis", "mcd")):
    create_table(con, 1_000_000, g_id=10_000)
    for method in methods:
        fit_sql = f"outlier_fit('t', method := '{METHODS[method].public_name}', group_by := 'g_id')"
        con.execute(f"CREATE OR REPLACE TABLE models AS FROM {fit_sql}")
        print_comparison(
            f"`outlier_apply` of `{method}`, 10,000 groups of 100 rows",
            partial(store_result, con, "FROM outlier_apply('t', 'models')"),
            "its detector",
            partial(store_result, con, f"FROM {method}('t', group_by := 'g_id')"),
            min_round_count=1 if method in ("outliers", "mcd") else 3,
        )


def time_apply(con, methods=("outliers", "mlrsb", "boxplot", "mahalanobis", "mcd", "residual_mad")):
    create_table(con, 1_000_000)
    for method in methods:
        options = harness.get_required_options(method)
        fit_options = {"method": METHODS[method].public_name, **options}
        options_sql = ", ".join(f"{name} := '{value}'" for name, value in fit_options.items())
        con.execute(f"CREATE OR REPLACE TABLE models AS FROM outlier_fit('t', {options_sql})")
        print_comparison(
            f"`outlier_apply` of `{method}`, 1M rows, stored",
            partial(store_result, con, "FROM outlier_apply('t', 'models')"),
            "its detector",
            partial(store_result, con, f"FROM {write_method_call(method, 't', options)}"),
        )


def run_command(*arguments):
    command = [sys.executable, "-m", "duckoutlier", *arguments]
    subprocess.run(command, check=True, capture_output=True)


def time_report(con):
    run_detect = partial(run_command, "detect", "t.parquet")
    create_table(con, 1_000_000)
    con.execute("COPY t TO 't.parquet'")
    run_with_report = partial(run_detect, "--report", "report.html")
    print_comparison("`detect --report`, 1M rows", run_with_report, "no report", run_detect)


def time_command_line(con):
    create_table(con, 4_000_000)
    con.execute("COPY t TO 't.parquet'")
    print_comparison(
        "`detect -m mahalanobis -o`, Parquet file of 4M rows",
        partial(run_command, "detect", "t.parquet", "-m", "mahalanobis", "-o", "flags.parquet"),
        "the same query in SQL",
        partial(run_command, "sql", "COPY (FROM mahalanobis('t.parquet')) TO 'flags.parquet'"),
        min_round_count=2,
    )


def time_mcd(con):
    def fetch_flags():
        return con.execute("SELECT is_outlier FROM mcd('t')").fetchnumpy()

    create_table(con, 100_000)
    # MinCovDet takes about 30 s, so only one round is timed. This call is the warm-up for it.
    fetch_flags()
    print_comparison(
        "`mcd` flags of 100,000 rows",
        fetch_flags,
        "scikit-learn's MinCovDet",
        lambda: peers.flag_min_cov_det(con.table("t").df().to_numpy().T),
        min_round_count=1,
    )


def print_summary(con):
    """Print the rows of the table in docs/performance.md."""
    time_outliers(con)
    time_mlrsb(con, count_peer_names=["plain"])
    time_frame(con)
    time_csv(con, row_counts=[600_000])
    time_apply(con, methods=["outliers"])
    time_mcd(con)
    time_groups(con)
    time_small_models(con, methods=["outliers", "mahalanobis"])
    time_command_line(con)


DEFAULT_JOBS = {
    "reasons": time_reasons,
    "mlrsb": time_mlrsb,
    "outliers": time_outliers,
    "frame": time_frame,
    "csv": time_csv,
    "groups": time_groups,
    "apply": time_apply,
    "small_models": time_small_models,
    "command_line": time_command_line,
    "report": time_report,
}
JOBS = DEFAULT_JOBS | {"summary": print_summary}


def main(job_names):
    if unknown_names := [name for name in job_names if name not in JOBS]:
        sys.exit(f"Unknown JOB: {', '.join(unknown_names)}. Valid jobs: {', '.join(JOBS)}.")
    harness.print_environment()
    harness.print_header("job", "time", "peer", "peer's time", "ratio")
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        for name in job_names or DEFAULT_JOBS:
            with harness.connect() as con:
                JOBS[name](con)


if __name__ == "__main__":
    main(sys.argv[1:])
