"""Measure time and peak memory under memory_limit='1GB', each case in a separate process.

    python -m benchmarks.scale DIRECTORY [--rows N ...] [--methods M ...] [--sources S ...] ...

Each source is written to DIRECTORY once, and takes about 8 GB for 100M rows. `clean` is a Parquet
file of correlated sums of uniform numbers with no outliers. Grouped cases spill up to 20 GB more.
"""

import argparse
import itertools
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import harness
from duckoutlier.frontends.api.calls import write_method_call
from duckoutlier.methods import METHODS

BLOCK_ROW_COUNT = 1_000_000
GROUP_COUNT = 100_000
GROUPINGS = {"none": None, "many": "many_id", "few": "few_id", "skewed": "skewed_id"}


def make_block(seed):
    x = harness.make_contaminated_columns(BLOCK_ROW_COUNT, 10, seed=seed)
    rng = np.random.default_rng([seed, 1])
    group_ids = rng.integers(GROUP_COUNT, size=BLOCK_ROW_COUNT, dtype=np.int32)
    # With skewed_id, 90% of the rows are in one group, and the rest in 10,000 groups.
    keys = {
        "many_id": group_ids,
        "few_id": group_ids % 100,
        "skewed_id": np.minimum(group_ids, GROUP_COUNT // 10),
    }
    return pa.table({f"x{j}": column for j, column in enumerate(x)} | keys)


def write_parquet(directory, row_count):
    path = directory / f"{row_count}.parquet"
    if not path.exists():
        partial_path = path.with_suffix(".partial")
        with pq.ParquetWriter(partial_path, make_block(0).schema, use_dictionary=False) as writer:
            for seed in range(row_count // BLOCK_ROW_COUNT):
                writer.write_table(make_block(seed), row_group_size=125_000)
        partial_path.rename(path)
    return path


def write_database(directory, row_count):
    """Write the rows of the Parquet file to a DuckDB file, unless it exists."""
    path = directory / f"{row_count}.duckdb"
    if not path.exists():
        parquet_path = write_parquet(directory, row_count)
        with harness.connect(path) as con:
            con.execute("CREATE TABLE t AS FROM read_parquet(?)", [str(parquet_path)])


def write_clean(directory, row_count):
    path = directory / f"{row_count}_clean.parquet"
    if not path.exists():
        columns = ", ".join(f"common + random() + random() AS x{j}" for j in range(10))
        query = f"SELECT {columns} FROM (SELECT random() AS common FROM range({row_count}))"
        with harness.connect() as con:
            con.execute(f"COPY ({query}) TO '{path}'")


WRITERS_BY_SOURCE = {"parquet": write_parquet, "duckdb": write_database, "clean": write_clean}


def measure_case(directory, row_count, source, grouping, method, starts):
    """Return the time, this process's peak memory and the flagged fraction, as text."""
    if source == "duckdb":
        con = harness.connect(directory / f"{row_count}.duckdb", read_only=True)
        name = "t"
    else:
        suffix = "_clean" if source == "clean" else ""
        con = harness.connect()
        name = str(directory / f"{row_count}{suffix}.parquet")
    con.execute(f"SET memory_limit = '1GB'; SET temp_directory = '{directory / 'spill'}'")
    options = {
        "group_by": GROUPINGS[grouping],
        "starts": starts,
        **harness.get_required_options(method),
    }
    flag = f"cooks_distance > 4 / {row_count}" if method == "influence" else "is_outlier"
    query = f"SELECT avg(({flag})::INTEGER) FROM {write_method_call(method, name, options)}"
    start_time = time.perf_counter()
    ((flagged_fraction,),) = con.execute(query).fetchall()
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return (
        f"{time.perf_counter() - start_time:.1f} s",
        f"{peak_bytes / 1e9:.2f} GB",
        f"{flagged_fraction:.2%}",
    )


def run_in_subprocess(function, *arguments):
    """Return `function(*arguments)` from a new process, which has its own peak memory."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", metavar="DIRECTORY", type=Path)
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000_000, 100_000_000])
    parser.add_argument(
        "--sources", nargs="+", choices=WRITERS_BY_SOURCE, default=["parquet", "duckdb"]
    )
    parser.add_argument("--groups", nargs="+", choices=GROUPINGS, default=["none"])
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--starts", type=int, help="for mcd, mve and mvv")
    arguments = parser.parse_args()
    arguments.directory.mkdir(exist_ok=True)
    harness.print_environment()
    harness.print_header("method", "groups", "source", "rows", "time", "peak memory", "flagged")
    for source, row_count in itertools.product(arguments.sources, arguments.rows):
        run_in_subprocess(WRITERS_BY_SOURCE[source], arguments.directory, row_count)
    cases = itertools.product(
        arguments.methods, arguments.groups, arguments.sources, arguments.rows
    )
    for method, grouping, source, row_count in cases:
        cells = run_in_subprocess(
            measure_case, arguments.directory, row_count, source, grouping, method, arguments.starts
        )
        harness.print_row(f"`{method}`", grouping, source, f"{row_count:,}", *cells)


if __name__ == "__main__":
    main()
