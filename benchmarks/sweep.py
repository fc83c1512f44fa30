"""Time every detector through every interface, against the usual library and plain numpy.

    python -m benchmarks.sweep [--cases C ...] [--methods M ...] [--all]

A ratio is the peer's time over ours. The peers return flags alone, without scores or reasons.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import duckoutlier
from benchmarks import harness, peers
from benchmarks.harness import format_duration
from duckoutlier.frontends.api.calls import write_method_call

ROOT = Path(__file__).parents[1]
# These peers take minutes on more rows. methods_speed has MinCovDet at 100,000 rows.
MAX_PEER_ROW_COUNTS = {peers.flag_min_cov_det: 10_000, peers.flag_robust_linear_model: 1_000_000}


class SweepCase(NamedTuple):
    """An input table, and the interface through which the detectors read it."""

    interface: str
    row_count: int
    column_count: int
    column_template: str = "{}"
    """SQL for each feature column. The placeholder is a skewed DOUBLE column."""
    source: str = "t"
    group_count: int = 0
    select_suffix: str = ""
    """SQL after the feature columns in the table's SELECT, including the FROM clause."""


INTEGER_SQL = "round({} * 300)::INTEGER"
DECIMAL_SQL = "{}::DECIMAL(12, 2)"
NULLABLE_SQL = "if(random() < 0.01, NULL, {})"
TIED_SQL = "round({} * 2)"
TEXT_SUFFIX = ", repeat(md5(x0::VARCHAR), 6) AS note FROM raw"
MIXED_SUFFIX = (
    ", 'kind ' || hash(x0) % 12 AS kind, DATE '2024-01-01' + (hash(x1) % 900)::INTEGER AS day"
    + TEXT_SUFFIX
)
CASES = {
    "tiny": SweepCase("flags", 100, 3),
    "small": SweepCase("flags", 7000, 8),
    "pairs": SweepCase("flags", 3_000_000, 2),
    "integers": SweepCase("flags", 150_000, 7, INTEGER_SQL),
    "decimals": SweepCase("flags", 600_000, 5, DECIMAL_SQL),
    "nulls": SweepCase("flags", 900_000, 12, NULLABLE_SQL),
    "ties": SweepCase("flags", 1_500_000, 4, TIED_SQL),
    "sorted": SweepCase("flags", 10_000_000, 6, select_suffix=" FROM raw ORDER BY x1"),
    "wide": SweepCase("flags", 300_000, 30),
    "widest": SweepCase("flags", 100_000, 200),
    "groups": SweepCase("flags", 400_000, 4, group_count=300),
    "parquet": SweepCase("flags", 2_000_000, 8, source="t.parquet"),
    "csv": SweepCase("flags", 500_000, 8, DECIMAL_SQL, source="t.csv"),
    "reasons": SweepCase("table", 1_000_000, 8),
    "text": SweepCase("table", 400_000, 5, select_suffix=TEXT_SUFFIX),
    "detect": SweepCase("detect", 800_000, 9),
    "command-csv": SweepCase("command", 300_000, 6, DECIMAL_SQL, source="t.csv"),
    "command-parquet": SweepCase("command", 1_200_000, 6, source="t.parquet"),
    "dbt": SweepCase("dbt", 700_000, 7),
    "mixed-small": SweepCase("table", 20_000, 6, NULLABLE_SQL, select_suffix=MIXED_SUFFIX),
    "mixed-sql": SweepCase("table", 450_000, 6, NULLABLE_SQL, select_suffix=MIXED_SUFFIX),
    "mixed-detect": SweepCase("detect", 250_000, 7, NULLABLE_SQL, select_suffix=MIXED_SUFFIX),
    "mixed-command": SweepCase(
        "command", 200_000, 5, NULLABLE_SQL, source="t.csv", select_suffix=MIXED_SUFFIX
    ),
    "mixed-dbt": SweepCase("dbt", 350_000, 4, NULLABLE_SQL, select_suffix=MIXED_SUFFIX),
}


def create_input(con, case):
    """Create the table `t`, and copy it to `case.source` if that is a file."""
    rng = np.random.default_rng(case.row_count)
    x = harness.make_contaminated_columns(
        case.row_count, case.column_count, 0.01, seed=case.row_count
    )
    keys = {}
    if case.group_count:
        keys["store_id"] = rng.integers(case.group_count, size=case.row_count)
    harness.store_columns(con, "raw", np.exp(x / 4) * 5, **keys)
    columns_sql = ", ".join(
        f"{case.column_template.format(f'x{j}')} AS x{j}" for j in range(case.column_count)
    )
    suffix = case.select_suffix or " FROM raw"
    con.execute(f"CREATE TABLE t AS SELECT * REPLACE ({columns_sql}){suffix}")
    con.execute("DROP TABLE raw; CHECKPOINT")
    if case.source != "t":
        con.execute(f"COPY t TO '{case.source}'")


def get_options(case, method):
    grouping = {"group_by": "store_id"} if case.group_count else {}
    return harness.get_required_options(method) | grouping


def fetch_frame(con, case, includes_mixed_columns):
    """Return the input as a data frame. `includes_mixed_columns` adds `kind` and `day`."""
    if case.source.endswith("csv"):
        return pd.read_csv(case.source, engine="pyarrow")
    pattern = "x|store_id|kind|day" if includes_mixed_columns else "x|store_id"
    return con.sql(f"SELECT COLUMNS('^({pattern})') FROM '{case.source}'").df()


def list_implementations(case, method):
    """Return the names of the peer implementations of `method`, or [] if they are too slow."""
    if case.row_count > MAX_PEER_ROW_COUNTS.get(peers.LIBRARY_PEERS[method], case.row_count):
        return []
    return [name for name, methods in peers.IMPLEMENTATIONS.items() if method in methods]


def make_timed_functions(con, case, method):
    """Return a function that runs `method`, and one that runs the peer implementation it names."""
    options = get_options(case, method)
    call_sql = write_method_call(method, case.source, options)

    def compute_peer_flags(implementation):
        frame = fetch_frame(con, case, includes_mixed_columns=method == "outliers")
        return peers.flag_frame(implementation, method, frame)

    def fetch_flags():
        if case.source != "t":
            Path(case.source).touch()  # A new modification time invalidates the cached CSV layout.
        return con.execute(f"SELECT is_outlier FROM {call_sql}").to_arrow_table()

    def store_result():
        con.execute(f"CREATE OR REPLACE TABLE ours AS FROM {call_sql}")

    def store_peer_flags(implementation):
        con.register("flags", pd.DataFrame({"flag": compute_peer_flags(implementation)}))
        con.execute("CREATE OR REPLACE TABLE theirs AS FROM t POSITIONAL JOIN flags")

    def run_command():
        arguments = [f"--{name}={value}" for name, value in options.items()]
        arguments += ["-o", "output.parquet"]
        run_module("duckoutlier", "detect", case.source, "-m", method, *arguments)

    def run_peer_command(implementation):
        run_module("benchmarks.peers", implementation, method, case.source, "output.parquet")

    if case.interface == "flags":
        return fetch_flags, compute_peer_flags
    if case.interface == "table":
        return store_result, store_peer_flags
    if case.interface == "detect":
        frame = fetch_frame(con, case, includes_mixed_columns=True)
        return (
            lambda: duckoutlier.detect(frame, method, **options).df(),
            lambda name: frame.assign(is_outlier=peers.flag_frame(name, method, frame)),
        )
    return run_command, run_peer_command


def run_module(module, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "DO_NOT_TRACK": "1"}
    command = [sys.executable, "-m", module, *arguments]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL, env=environment)


PEER_MODEL_TEMPLATE = """from benchmarks.peers import flag_frame
def model(dbt, session):
    frame = session.sql("FROM t").df()
    return frame.assign(is_outlier=flag_frame("{}", "{}", frame))
"""


def time_dbt_models(case, methods):
    """Return the times that dbt reports for our SQL models and for the peers' Python models."""
    target = {"type": "duckdb", "path": "shop.duckdb", "plugins": [{"module": "duckoutlier.dbt"}]}
    project = {"name": "p", "profile": "p", "models": {"+materialized": "table"}}
    Path("profiles.yml").write_text(json.dumps({"p": {"target": "t", "outputs": {"t": target}}}))
    Path("dbt_project.yml").write_text(json.dumps(project))
    Path("models").mkdir()
    for method in methods:
        query = f"FROM {write_method_call(method, 't', get_options(case, method))}"
        Path(f"models/ours_{method}.sql").write_text(query)
        for name in list_implementations(case, method):
            Path(f"models/{name}_{method}.py").write_text(PEER_MODEL_TEMPLATE.format(name, method))
    run_module("dbt.cli.main", "run")
    times = {method: {} for method in methods}
    for result in json.loads(Path("target/run_results.json").read_text())["results"]:
        implementation, method = result["unique_id"].split(".")[-1].split("_", 1)
        times[method][implementation] = result["execution_time"]
    return times


def time_case(case, methods):
    """Return {method: {implementation: seconds}}, where "ours" is this package."""
    with harness.connect("shop.duckdb" if case.interface == "dbt" else ":memory:") as con:
        create_input(con, case)
        if case.interface != "dbt":
            return {method: time_method(con, case, method) for method in methods}
    return time_dbt_models(case, methods)


def time_method(con, case, method):
    run_method, run_peer = make_timed_functions(con, case, method)
    functions = {"ours": run_method}
    for implementation in list_implementations(case, method):
        functions[implementation] = partial(run_peer, implementation)
    is_slow = case.interface == "command" or case.row_count > 5_000_000 or method == "outliers"
    return harness.measure_best_times(
        functions, time_budget_seconds=0.4, min_round_count=1 if is_slow else 2
    )[0]


def format_ratios(case_times, implementation):
    """Return the median and the lowest ratio over the methods, or None if there is no ratio."""
    ratios = {
        method: times[implementation] / times["ours"]
        for method, times in case_times.items()
        if implementation in times
    }
    if not ratios:
        return None
    worst_method = min(ratios, key=ratios.get)
    median = statistics.median(ratios.values())
    return f"{median:.1f}x; {ratios[worst_method]:.1f}x `{worst_method}`"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument(
        "--methods", nargs="+", choices=peers.LIBRARY_PEERS, default=list(peers.LIBRARY_PEERS)
    )
    parser.add_argument("--all", action="store_true", help="print each method's times too")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_environment()
    shown_methods = [
        method for method in ("outliers", "mcd", "mlrsb", "dffits") if method in arguments.methods
    ]
    method_headers = [f"`{method}`" for method in shown_methods]
    ratio_headers = [f"{implementation}: median; worst" for implementation in peers.IMPLEMENTATIONS]
    harness.print_header("case", "input", *method_headers, *ratio_headers)
    is_slower_on_large, is_slower_on_small = [], []
    for name in arguments.cases:
        case = CASES[name]
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
            case_times = time_case(case, arguments.methods)
        durations = [format_duration(case_times[method]["ours"]) for method in shown_methods]
        ratios = [
            format_ratios(case_times, implementation) for implementation in peers.IMPLEMENTATIONS
        ]
        harness.print_row(name, f"{case.row_count:,} x {case.column_count}", *durations, *ratios)
        for method, times in case_times.items():
            if arguments.all:
                print(f"    {method}:", *(f"{key} {format_duration(times[key])}" for key in times))
            if "library" not in times:
                continue
            if case.row_count >= 100_000:
                is_slower_on_large.append(times["ours"] > times["library"])
            else:
                is_slower_on_small.append(times["ours"] > times["library"] + 0.1)
    print(
        "\nSlower than the library from 100,000 rows on: "
        f"{sum(is_slower_on_large)} of {len(is_slower_on_large)}"
    )
    print(f"Over 0.1 s slower below that: {sum(is_slower_on_small)} of {len(is_slower_on_small)}")


if __name__ == "__main__":
    main()
