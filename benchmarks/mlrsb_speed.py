"""Compare the speed of `mlrsb` with numpy baselines, and check that their flags are equal."""

import sys
from functools import partial

import numpy as np
import pyarrow as pa

from benchmarks import harness
from benchmarks.harness import format_duration
from benchmarks.mlrsb_peers import PEERS
from benchmarks.peers import flag_mlrsb

# The row count, column count and group count of each table. 0 means no grouping.
CASES = {
    "long": (10_000_000, 10, 0),
    "wide": (500_000, 50, 0),
    "widest": (100_000, 200, 0),
    "grouped": (2_000_000, 6, 20_000),
}


def flag_groups_with_pandas(con, query):
    frame = con.sql(query).df()
    groups = frame.groupby(frame.pop("g"))
    flags = np.empty(len(frame), bool)
    for key, group_flags in groups.apply(lambda rows: flag_mlrsb(rows.to_numpy().T)).items():
        flags[groups.indices[key]] = group_flags
    return flags


def fetch_rows(con, query):
    return con.execute(query).fetchall()


def run_peer(con, flag_rows, stores_result):
    """Return the flags of `t`. If `stores_result` is true, also store them with the rows."""
    flags = flag_rows(con, "FROM t")
    if stores_result:
        con.register("flags", pa.table({"is_outlier": flags}))
        con.execute("CREATE OR REPLACE TABLE theirs AS FROM t POSITIONAL JOIN flags")
    return flags


def make_queries(call_sql):
    """Return the query of each job, by name."""
    return {
        "count": f"SELECT count_if(is_outlier) FROM {call_sql}",
        "CREATE TABLE AS": f"CREATE OR REPLACE TABLE ours AS FROM {call_sql}",
    }


def compare_with_peers(con, row_count, column_count, group_count):
    label = f"{row_count:,} x {column_count}"
    keys = {}
    call_sql = "mlrsb('t')"
    peers = PEERS
    if group_count:
        label += f" in {group_count:,} groups"
        keys = {"g": np.random.default_rng(1).integers(group_count, size=row_count)}
        call_sql = "mlrsb('t', group_by := 'g')"
        peers = {"pandas": flag_groups_with_pandas}
    harness.store_columns(
        con, "t", harness.make_contaminated_columns(row_count, column_count), **keys
    )
    flags = con.sql(f"SELECT is_outlier FROM {call_sql}").fetchnumpy()["is_outlier"]
    for job, query in make_queries(call_sql).items():
        functions = {"ours": partial(fetch_rows, con, query)}
        for name, flag_rows in peers.items():
            functions[name] = partial(run_peer, con, flag_rows, stores_result=job != "count")
        times, results = harness.measure_best_times(functions)
        ratios = []
        for name in peers:
            assert np.array_equal(results[name], flags), f"the flags of {name} and mlrsb differ"
            ratios.append(
                f"{name} {format_duration(times[name])} ({times[name] / times['ours']:.1f}x)"
            )
        harness.print_row(label, job, format_duration(times["ours"]), ", ".join(ratios))


def compare_with_summarize(con):
    """Compare with SUMMARIZE on a small table, where the fixed cost of a query dominates."""
    harness.store_columns(con, "t", harness.make_contaminated_columns(1000, 10))
    summarize_table = partial(fetch_rows, con, "SUMMARIZE t")
    for job, query in make_queries("mlrsb('t')").items():
        times, _ = harness.measure_best_times(
            {"ours": partial(fetch_rows, con, query), "peer": summarize_table}
        )
        ratio = f"SUMMARIZE {format_duration(times['peer'])} ({times['peer'] / times['ours']:.2f}x)"
        harness.print_row("1,000 x 10", job, format_duration(times["ours"]), ratio)


def main(case_names):
    harness.print_environment()
    harness.print_header("input", "job", "`mlrsb`", "peer (its time over ours)")
    for name in case_names:
        with harness.connect() as con:
            if name == "small":
                compare_with_summarize(con)
            else:
                compare_with_peers(con, *CASES[name])


if __name__ == "__main__":
    main(sys.argv[1:] or [*CASES, "small"])
