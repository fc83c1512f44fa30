"""A check for each assumption that `compat.py` makes about DuckDB.

Each check gets a connection to a new database without the package's functions, and returns whether
its assumption holds.
"""

import tempfile
import time
from collections.abc import Callable
from functools import cache
from typing import Any

import duckdb
import pyarrow as pa

from duckoutlier.arrow import from_strings
from duckoutlier.engines.duckdb import compat, source
from duckoutlier.engines.sql.quoting import INFINITY, NAN, join_commas, quote_string, write_case
from duckoutlier.io.relation import get_relation_columns

NEWEST_TESTED_RELEASE = (2, 0)
# A table of this size has several row groups, so several threads scan it.
ROW_COUNT = 400_000
LIST_AGGREGATES_SQL = "list(a) AS a, list(b) AS b"
# The resolution on Windows, which is the coarsest of the supported platforms.
CLOCK_RESOLUTION_SECONDS = 0.016


def _check_bind_order(con: Any) -> bool:
    bound_probes: dict[str, str] = {}
    _create_udf(con, "record", lambda token, row, rowid, plan: bound_probes.setdefault(token, "k"))
    _create_udf(con, "plan", lambda _: f"SELECT {len(bound_probes)} AS probe_count")
    probes = [
        compat.write_probe(f"(SELECT 1 AS {name})", "record", name, "range(1)") for name in "ab"
    ]
    return con.sql(compat.write_after_probes(probes, "FROM query(plan(''))")).fetchall() == [(2,)]


def _check_stored_tables(con: Any) -> bool:
    is_table: dict[str, bool] = {}

    def record_probe(token: str, row_type: str, rowid_type: str, count_plan: str) -> str:
        is_table[token] = compat.StorageInfo.from_probe(["a"], rowid_type, count_plan).is_table
        return "k"

    _create_udf(con, "record", record_probe)
    con.execute("CREATE TABLE t AS SELECT 1 AS a; CREATE VIEW v AS FROM t")
    for name in ("t", "v"):
        probe_sql = compat.write_probe(name, "record", name, None)
        con.execute(f"FROM t WHERE EXISTS ({probe_sql})")
    return is_table == {"t": True, "v": False}


def _check_row_order(con: Any) -> bool:
    con.execute(f"SET threads = 4; BEGIN; CREATE TABLE t AS FROM range({ROW_COUNT})")
    single_row = compat.write_single_row("(SELECT max(range) AS gid FROM t)")
    con.execute(f"CREATE TABLE joined AS FROM t CROSS JOIN {single_row}")
    return not con.sql("FROM joined QUALIFY range <> row_number() OVER () - 1").fetchall()


def _check_called_once(con: Any) -> bool:
    row_counts: list[int] = []

    def count_rows(group_ids: pa.Array) -> pa.Array:
        row_counts.append(len(group_ids))
        return group_ids

    _create_udf(con, "udf", count_rows, "arrow", "BIGINT")
    # Every plan has a materialized CTE. Without it, DuckDB 1.5 repeats the call for each outer row.
    cte = "WITH groups AS MATERIALIZED (FROM range(5) AS r(gid))"
    udf_call = compat.write_optimization_barrier("udf(gid)")
    query = f"{cte} SELECT {udf_call} AS b FROM groups"
    con.sql(f"FROM range(9) WHERE EXISTS (FROM ({query}) WHERE b = range AND b > 1)").fetchall()
    con.sql(f"FROM ({query}) UNION ALL FROM ({query})").fetchall()
    return sum(row_counts) == 3 * 5  # The query occurs three times, and has five rows.


def _check_same_batch(con: Any) -> bool:
    def mark_first_row(ids: pa.Array, _: pa.Array) -> pa.Array:
        return pa.array([index == 0 for index in range(len(ids))])

    def repeat_first_value(values: pa.Array) -> pa.Array:
        return pa.repeat(values[0], len(values))

    _create_udf(con, "duckoutlier_first", mark_first_row, "arrow", "BOOLEAN")
    _create_udf(con, "udf", repeat_first_value, "arrow", "BIGINT")
    argument = compat.write_once_per_batch("gid", "gid")
    udf_call = f"CASE WHEN gid % 3 = 1 THEN udf({argument}) ELSE 0 END"
    rows = "(SELECT range AS gid, 0::BIGINT AS program_id FROM range(9000))"
    return not con.sql(f"FROM {rows} WHERE {udf_call} IS NULL").fetchall()


def _check_lazy_branches(con: Any) -> bool:
    row_counts: list[int] = []

    def format_multiples(numbers: pa.Array, divisors: pa.Array) -> pa.Array:
        row_counts.append(len(numbers))
        divisor = divisors[0].as_py()
        return from_strings([None if n % divisor else f"{n:040}" for n in numbers.to_pylist()])

    _create_udf(con, "udf", format_multiples, "arrow")
    calls = map(compat.write_text_copy, ("udf(range, 2)", "udf(range, 1)"))
    text_sql = write_case("range % 3 = 0", f"coalesce({join_commas(calls)})")
    texts = con.sql(f"SELECT {text_sql} FROM range(6000)").fetchall()
    is_intact = texts == [(None if n % 3 else f"{n:040}",) for n in range(6000)]
    # The multiples of 3 reach the first call, and only the odd ones reach the second.
    return is_intact and sum(row_counts) == 2000 + 1000


def _check_scan_positions(con: Any) -> bool:
    con.execute(f"SET threads = 4; CREATE TABLE t AS FROM range({ROW_COUNT})")
    numbered = "SELECT range, row_number() OVER () - 1 AS row_index FROM t"
    misplaced = f"WITH numbered AS MATERIALIZED ({numbered}) FROM numbered WHERE range <> row_index"
    if con.sql(misplaced).fetchall():
        return False
    with tempfile.TemporaryDirectory() as directory:
        for part in range(3):
            path = quote_string(f"{directory}/{part}.parquet")
            con.execute(f"COPY (FROM t WHERE range * 3 // {ROW_COUNT} = {part}) TO {path}")
        files = f"read_parquet({quote_string(f'{directory}/*.parquet')})"
        previous = f"lag(range) OVER (ORDER BY {compat.PARQUET_POSITION_SQL})"
        return not con.sql(f"SELECT range FROM {files} QUALIFY {previous} <> range - 1").fetchall()


def _check_table_statistics(con: Any) -> bool:
    for value in (NAN, INFINITY, f"-{INFINITY}"):
        con.execute(f"CREATE OR REPLACE TABLE t AS SELECT unnest([1.0, {value}, 2.0]) AS x")
        query = f"SELECT count_if({compat.write_is_finite_in_table('x')}) FROM t"
        if con.sql(query).fetchall() != [(2,)]:
            return False
    return True


def _check_aligned_lists(con: Any) -> bool:
    con.execute("SET threads = 4")
    con.execute(f"CREATE TABLE t AS SELECT range a, -range b FROM range({ROW_COUNT})")
    lists = f"SELECT {LIST_AGGREGATES_SQL} FROM t"
    pairs = f"SELECT unnest(a) AS a, unnest(b) AS b FROM ({lists} UNION ALL {lists} GROUP BY a % 3)"
    return not con.sql(f"FROM ({pairs}) WHERE a <> -b").fetchall()


def _check_transaction_time(con: Any) -> bool:
    def fetch_id() -> int:
        return con.execute(f"SELECT {compat.TRANSACTION_ID_SQL}").fetchall()[0][0]

    con.begin()
    first_id, second_id = fetch_id(), fetch_id()
    con.commit()
    time.sleep(CLOCK_RESOLUTION_SECONDS)
    return first_id == second_id and second_id != fetch_id()


def _check_row_type_text(con: Any) -> bool:
    relation = con.sql("""SELECT 1 AS "a, ""b"" (", {'c d': [1.5]} AS "select", 'x' AS e""")
    ((row_type,),) = relation.query("t", "SELECT typeof(t) FROM t").fetchall()
    return list(source.parse_row_type(row_type)) == get_relation_columns(relation)


def _check_binding_test(con: Any) -> bool:
    queries = (
        compat.write_binding_test(f"SELECT {function}(1)") for function in ("abs", "missing")
    )
    return [con.sql(query).fetchall() for query in queries] == [[(True,)], [(False,)]]


def _check_variables(con: Any) -> bool:
    relation = compat.call_with_variables(con.sql, "FROM frame", {"frame": con.sql("SELECT 7")})
    return relation.fetchall() == [(7,)]


def _create_udf(
    con: Any,
    name: str,
    function: Callable[..., Any],
    udf_type: str = "native",
    return_type: str = "VARCHAR",
) -> None:
    """Create a UDF whose parameters are all VARCHAR if it is native, and otherwise all BIGINT."""
    parameter_type = "VARCHAR" if udf_type == "native" else "BIGINT"
    parameter_types = [parameter_type] * function.__code__.co_argcount
    con.create_function(
        name, function, parameter_types, return_type, type=udf_type, null_handling="special"
    )


CHECKS = {
    compat.BIND_ORDER: _check_bind_order,
    compat.STORED_TABLES: _check_stored_tables,
    compat.ROW_ORDER: _check_row_order,
    compat.CALLED_ONCE: _check_called_once,
    compat.SAME_BATCH: _check_same_batch,
    compat.LAZY_BRANCHES: _check_lazy_branches,
    compat.SCAN_POSITIONS: _check_scan_positions,
    compat.TABLE_STATISTICS: _check_table_statistics,
    compat.ALIGNED_LISTS: _check_aligned_lists,
    compat.TRANSACTION_TIME: _check_transaction_time,
    compat.ROW_TYPE_TEXT: _check_row_type_text,
    compat.BINDING_TEST: _check_binding_test,
    compat.FINDS_VARIABLES: _check_variables,
}


def check_assumption(assumption: str) -> None:
    """Raise InputError unless `assumption`, a key of `CHECKS`, holds for the installed DuckDB."""
    try:
        with duckdb.connect() as con:
            is_satisfied = CHECKS[assumption](con)
    except duckdb.Error as error:
        raise compat.create_assumption_error(assumption) from error
    if not is_satisfied:
        raise compat.create_assumption_error(assumption)


@cache
def check_untested_release() -> None:
    """Check every assumption, once per process, if DuckDB is newer than the tested releases."""
    if compat.DUCKDB_RELEASE > NEWEST_TESTED_RELEASE:
        for assumption in CHECKS:
            check_assumption(assumption)
