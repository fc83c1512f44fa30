"""All code that relies on undocumented behaviour of DuckDB.

Each assumption is a string constant, followed by the code that depends on it. `compat_checks.py`
has a check for each. The tests run those checks, and so does `register` on a release of DuckDB that
is newer than the tested ones.
"""

import atexit
import re
import sys
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import duckdb

from duckoutlier.engines.sql.quoting import (
    join_commas,
    quote_string,
    write_ascending,
    write_case,
    write_number,
)
from duckoutlier.errors import InputError

DUCKDB_RELEASE = tuple(map(int, duckdb.__version__.split(".")[:2]))
"""The major and minor version of the installed DuckDB."""

# The alias is random, because a source column of the same name would shadow it.
_ROW_ALIAS = f"row_{uuid.uuid4().hex}"
# In a serialized plan: a count that the optimizer has folded into a constant, and a table scan.
_FOLDED_COUNT_PATTERN = re.compile(r'"LOGICAL_EXPRESSION_GET".*?"is_null":false,"value":(\d+)')
_TABLE_SCAN_PATTERN = re.compile(r'"(name|path)":\[?"seq_scan"')

# Just after a query, one of DuckDB's threads may still wait for the GIL to free a UDF's result.
# If the interpreter is shutting down by then, the process aborts. Sleeping releases the GIL.
atexit.register(time.sleep, 0.01)


def create_assumption_error(assumption: str) -> InputError:
    """Return the error that reports an `assumption` that does not hold."""
    return InputError(
        f"duckoutlier cannot run on DuckDB {duckdb.__version__}: it assumes that {assumption}. "
        "Install another release of either"
    )


BIND_ORDER = "a statement is bound from left to right, on one thread"


def write_after_probes(probes: Sequence[str], select_sql: str) -> str:
    """Wrap `select_sql` so that it is bound after `probes`, which leave nothing in the plan."""
    # The optimizer drops the empty side of a union. In a join, it might only reorder the sides.
    joined_probes = " CROSS JOIN ".join(f"({probe_sql})" for probe_sql in probes)
    union = f"SELECT NULL AS {_ROW_ALIAS} FROM {joined_probes} UNION ALL BY NAME {select_sql}"
    return f"SELECT * EXCLUDE ({_ROW_ALIAS}) FROM ({union})"


def write_probe(relation: str, udf_name: str, token: str, counted_relation: str | None) -> str:
    """Return a query without rows that reports the type of `relation` to a UDF during binding.

    The UDF runs that early because `struct_extract` needs a constant field name.

    Args:
        relation: The FROM item to examine.
        udf_name: The UDF. It receives `token`, the row type, the type of `rowid`, and the
            serialized plan of a `count(*)` query. It must return the field name "k".
        token: Identifies this probe.
        counted_relation: The FROM item of that `count(*)` query. If None, `relation` is counted if
            it has a rowid, and otherwise the plan is an empty string.
    """
    count_query = quote_string(f"SELECT count(*) FROM {counted_relation or relation}")
    count_plan = f"json_serialize_plan({count_query}, optimize := true)::VARCHAR"
    if not counted_relation:
        count_plan = f"if(typeof(rowid) = 'BIGINT', {count_plan}, '')"
    arguments = join_commas(
        quote_string(token), f"typeof({_ROW_ALIAS})", "typeof(rowid)", count_plan
    )
    # If the relation has no rowid, the name resolves to this alias, not to an outer query's table.
    return (
        f"SELECT '' AS rowid, struct_extract({{k: 1}}, {udf_name}({arguments})) "
        f"FROM {relation} AS {_ROW_ALIAS} LIMIT 0"
    )


STORED_TABLES = "a stored table, and nothing else, has a hidden rowid and a plan that scans it"


class StorageInfo(NamedTuple):
    is_table: bool
    """Whether the relation is a table that DuckDB itself stores."""
    max_row_count: int | None
    """An upper bound on its row count, if the optimizer knows one."""

    @classmethod
    def from_probe(
        cls, column_names: Sequence[str], rowid_type: str, count_plan: str
    ) -> "StorageInfo":
        """Interpret the result of a probe."""
        folded_count = _FOLDED_COUNT_PATTERN.search(count_plan)
        has_rowid_column = any(name.lower() == "rowid" for name in column_names)
        has_hidden_rowid = rowid_type == "BIGINT" and not has_rowid_column
        # A rowid alone is not sufficient: a view in an attached PostgreSQL database has one too.
        is_table = has_hidden_rowid and bool(folded_count or _TABLE_SCAN_PATTERN.search(count_plan))
        return cls(is_table, int(folded_count[1]) if folded_count else None)


ROW_ORDER = "a cross product with a sampled top-1 keeps the order of its other side"


def write_single_row(relation: str) -> str:
    """Wrap a one-row FROM item so that a cross product with it preserves the other side's order.

    DuckDB streams the larger side of a cross product, and preserves its order if the other side is
    ordered too, as a top-1 is. The seeded sample drops no row, but lowers the estimated row count
    from 1 to 0. This side is then never the larger one, even beside an uncommitted or heavily
    filtered table.
    """
    sampled = f"FROM (FROM {relation} LIMIT 1) USING SAMPLE 99.9999999999% (bernoulli, 0)"
    return f"(FROM ({sampled}) ORDER BY {write_ascending('gid')} LIMIT 1)"


CALLED_ONCE = (
    "after a materialized CTE, an expression with error() runs once per row, even if correlated"
)


def write_optimization_barrier(expression: str, non_negative_sql: str = "gid") -> str:
    """Wrap `expression` so that the optimizer does not repeat, merge or move it.

    Any volatile function has that effect. But in a correlated subquery, DuckDB reruns a plan for
    each outer row if it contains a volatile function other than error().

    Args:
        expression: The SQL to protect.
        non_negative_sql: Any value that is never negative, so that error() is never reached.
    """
    return write_case(f"{non_negative_sql} < 0", "error('unreachable')", expression)


SAME_BATCH = "a UDF and the UDFs in its arguments get the same batch of rows"


def write_once_per_batch(column: str, varying_column: str) -> str:
    """Return a UDF argument that is `column` on each group's first row in a batch, and else NULL.

    Args:
        column: A large value that is constant within a group, and costly to copy for each row.
        varying_column: Any number that varies between rows. If all arguments were constant, DuckDB
            would call `duckoutlier_first` for one row and use the result for all.
    """
    return write_case(f"duckoutlier_first(program_id, {varying_column})", column)


LAZY_BRANCHES = "CASE and coalesce compute a branch for the rows that reach it, and for no other"


def write_text_copy(udf_call: str) -> str:
    """Copy a UDF's text result. Inside coalesce, DuckDB 1.5 would free it before it is read."""
    return f"({udf_call} || '')"


SCAN_POSITIONS = "row_number() and the positions in Parquet files rise in the order of the rows"
PARQUET_POSITION_COLUMNS = ("file_index", "file_row_number")
PARQUET_POSITION_SQL = "(CAST({} AS BIGINT) << 40) + {}".format(*PARQUET_POSITION_COLUMNS)
"""Orders the rows of one scan. It does not identify a row: pruning files renumbers the others."""

TABLE_STATISTICS = "the statistics of a stored table account for NaN and infinity"


def write_is_finite_in_table(value_sql: str) -> str:
    """Return an equivalent of `isfinite` that DuckDB can often evaluate from column statistics."""
    return f"(abs({value_sql}) <= {write_number(sys.float_info.max)})"


ALIGNED_LISTS = "the list aggregates of one SELECT take their rows in the same order"

TRANSACTION_TIME = "now() is constant within a transaction, and differs in the next"
TRANSACTION_ID_SQL = "epoch_us(now())"
"""Identifies a transaction. Unlike DuckDB's own transaction id, it is not volatile."""

ROW_TYPE_TEXT = "typeof spells a row as a STRUCT, with quotes around the names that need them"

BINDING_TEST = "json_serialize_plan reports a missing function without raising an error"


def write_binding_test(query: str) -> str:
    """Return a SELECT of whether `query` can be bound, which tests that its functions exist.

    Searching duckdb_functions() is much slower.
    """
    return f"SELECT NOT (json_serialize_plan({quote_string(query)})->>'error')::BOOLEAN"


FINDS_VARIABLES = "a query finds a frame among the variables of the code that passes it to DuckDB"

ResultT = TypeVar("ResultT")


def call_with_variables(
    run_query: Callable[[str], ResultT], query: str, variables: Mapping[str, Any]
) -> ResultT:
    """Call `run_query(query)` from a scope in which DuckDB finds the frames in `variables` by name.

    Unlike a registered view, this keeps a frame alive no longer than the result does.
    """
    scope = {**variables, "duckoutlier_run": run_query, "duckoutlier_query": query}
    try:
        return eval("duckoutlier_run(duckoutlier_query)", scope)
    finally:
        scope.clear()
