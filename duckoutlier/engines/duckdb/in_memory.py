"""Fitting in place: numpy fits the numbers of a large frame or parsed file that Python holds.

Otherwise DuckDB would copy the numbers, scan the copy for each pass, and sort the result back into
the source's order. After an in-place fit, the query contains the fit as constants and only scores.
"""

import logging
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import duckdb
import numpy as np

from duckoutlier import arrow
from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.fit_spec import FitSpec, parse_fit_request
from duckoutlier.core.method import Method
from duckoutlier.engines.duckdb import compat
from duckoutlier.engines.duckdb.score import ScoringQuery
from duckoutlier.engines.duckdb.source import ConnectionSettings, Source
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.numpy import in_memory_fit
from duckoutlier.engines.sql.fits import FitTask
from duckoutlier.engines.sql.groups import select_group_sizes
from duckoutlier.engines.sql.key_hashes import write_key_hash
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, write_ascending, write_number
from duckoutlier.errors import InputError
from duckoutlier.io.relation import get_relation_columns
from duckoutlier.numerics import Array

# With fewer rows, fitting inside the query is just as fast.
MIN_ROW_COUNT = 50_000
# The fit copies the numbers, and a larger copy would take too much memory.
MAX_CELL_COUNT = 1 << 27
_FRAME_VARIABLE = "duckoutlier_frame"

logger = logging.getLogger(__name__)


class FrameNumbers(NamedTuple):
    """Direct access to the numeric columns of a data frame."""

    row_count: int
    read_column: Callable[[int], Array]
    """Returns the column at an index, with NaN for a missing value."""


def fit_in_place(
    source: Source,
    settings: ConnectionSettings,
    method: Method,
    arguments: Mapping[str, Any],
    fetch_column: Callable[[str], Array] | None = None,
) -> ScoringQuery | None:
    """Fit `method` on the source's own arrays, and return the query that scores `source`.

    Return None if the call is not eligible or the fit fails. The caller then uses the general
    query, which does the work or raises the error.

    Args:
        source: Eligible only if it has `read_numbers`.
        settings: Those of the caller's connection.
        method: The method to fit.
        arguments: The call's named arguments.
        fetch_column: Runs a SELECT of one DOUBLE over the source. Sampling by key hash needs it.
    """
    row_count = source.max_row_count or 0
    if source.read_numbers is None or source.totals_scan or row_count < MIN_ROW_COUNT:
        return None
    spec, selected, prefix = parse_fit_request(method, source.columns, arguments)
    if (
        selected.key_indices
        or selected.error_message
        or row_count * spec.column_count > MAX_CELL_COUNT
    ):
        return None
    if not _has_only_plain_numbers(spec) or not spec.empty_scoring.explanation:
        return None
    builder = QueryBuilder()
    numbered_source = replace(source, row_position_sql="row_number() OVER ()")
    table = DuckTable(
        builder, numbered_source, settings, selected.used_indices, selected.key_indices
    )
    table.enable_key_hashes(spec, selected.identifying_indices, row_count)
    if table.identifying_columns and fetch_column is None:
        return None

    logger.info("fit: in memory, on the source's own arrays")
    hash_column_count = 1 if table.identifying_columns else 0
    values = np.empty((spec.column_count + hash_column_count, row_count))
    # Converting one column at a time avoids holding all of them twice.
    for index, source_index in enumerate(selected.used_indices):
        values[index] = source.read_numbers(source_index)
    if table.identifying_columns and fetch_column:
        values[-1] = fetch_column(_select_key_hashes(table, spec))
    (fit_batch,) = in_memory_fit.fit_groups(spec, np.zeros(row_count, np.int32), values.T)
    if fit_batch.fit is None:
        return None
    task = FitTask(spec)
    fits = builder.add_materialized_cte(
        "fit", _select_fit(task.build_fit_rows([fit_batch])[0].as_py())
    )
    return ScoringQuery(builder, table, fits, task.build_stage(spec.empty_scoring), prefix)


def detect_in_frame(
    con: duckdb.DuckDBPyConnection,
    frame: duckdb.DuckDBPyRelation,
    numbers: FrameNumbers,
    method: Method,
    arguments: Mapping[str, Any],
) -> duckdb.DuckDBPyRelation | None:
    """Return a detector's result on `frame`, or None if it cannot be fitted in place."""
    if numbers.row_count < MIN_ROW_COUNT:
        return None

    def run_query(sql: str) -> duckdb.DuckDBPyRelation:
        return compat.call_with_variables(con.sql, sql, {_FRAME_VARIABLE: frame})

    def fetch_column(sql: str) -> Array:
        return arrow.to_numpy(run_query(sql).to_arrow_table()[0])

    columns = tuple(get_relation_columns(frame))
    source = Source(
        "frame",
        columns,
        _FRAME_VARIABLE,
        max_row_count=numbers.row_count,
        read_numbers=numbers.read_column,
    )
    settings = ConnectionSettings.from_json(
        con.execute(f"SELECT {ConnectionSettings.write_json_sql()}").fetchall()[0][0]
    )
    try:
        query = fit_in_place(source, settings, method, arguments, fetch_column)
        return None if query is None else run_query(query.select_flags())
    except (InputError, duckdb.CatalogException):
        # The catalog error means that the connection has disabled scans of Python variables.
        return None


def _has_only_plain_numbers(spec: FitSpec) -> bool:
    """Return whether all columns are integers or floats, and none is a factor."""
    return not spec.has_factors and all(
        column.storage_kind is ColumnKind.NUMBER and not column.type.startswith("DECIMAL")
        for column in spec.columns
    )


def _select_key_hashes(table: DuckTable, spec: FitSpec) -> str:
    """Return the SELECT of each row's key hash, in the source's order."""
    sizes_sql = select_group_sizes(table, spec, count_usable=False)
    rows = table.join_groups(f"({sizes_sql})", "row_ordinal")
    key_hash = f"CAST({write_key_hash(table)} AS DOUBLE)"
    return f"SELECT {key_hash} FROM {rows} ORDER BY {write_ascending('row_ordinal')}"


def _select_fit(fit_row: Mapping[str, Any]) -> str:
    """Return a SELECT of the constants that scoring needs from one row of `FIT_COLUMNS`."""
    cutoff = write_number(fit_row["cutoff"])
    parameters = join_commas(map(write_number, fit_row["numbers"]))
    return (
        f"SELECT 0 AS gid, NULL::VARCHAR AS problem, {cutoff} AS cutoff, "
        f"[{parameters}]::DOUBLE[] AS numbers, from_hex('{fit_row['program'].hex()}') AS program"
    )
