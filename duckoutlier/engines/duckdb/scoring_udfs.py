"""The Arrow UDFs that score a batch of rows, and the SQL that calls them.

A call is self-contained. It passes the rows, and each group's serialized expressions (the column
`program`) on the group's first row in the batch. Finding that row takes a second UDF call. To save
it, the most recent requests are cached by id, and a query without groups first makes a call without
the expressions. That call returns NULL on a cache miss, so any entry may be evicted at any time.
"""

import threading
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.engines.duckdb import compat
from duckoutlier.engines.numpy.batch import BatchExpressions, ScoringBatch
from duckoutlier.engines.numpy.suspects import SUSPECT_FIELDS
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.engines.sql.sql_types import write_struct_type
from duckoutlier.numerics import Array

# A detector needs an entry for its scores and one for its reasons, and `influence` one for each
# statistic. An entry has 1 to 500 kB.
MAX_CACHED_REQUESTS = 24
# A request's id is a digest of the serialized expressions, combined with the source's row count
# shifted by this many bits, plus the index of the requested expression.
_INDEX_BITS = 20


class _ScoringRequest(NamedTuple):
    """Everything that a call passes besides the rows. Each extra argument slows every call."""

    expressions: BatchExpressions
    expression_index: int
    source_row_count: int


_cache_lock = threading.Lock()
_cached_requests = OrderedDict[int, _ScoringRequest]()


def write_program_columns(source_row_count: str) -> list[str]:
    """Return the SELECT list that takes from a group's fit what `write_call` needs."""
    digest = "CAST(md5_number(program) >> 66 AS BIGINT)"
    return [
        "program",
        f"xor({digest}, {source_row_count}::BIGINT << {_INDEX_BITS}) AS program_id",
        f"{source_row_count} AS source_row_count",
    ]


def write_call(
    udf_name: str, row_lists: Sequence[str], index: int, varying_column: str, tries_cache: bool
) -> str:
    """Return SQL that calls a scoring UDF.

    Args:
        udf_name: A key of `UDFS`.
        row_lists: SQL for the list of the row's numbers, and for the list of its texts.
        index: The index of the requested expression among the serialized expressions.
        varying_column: SQL for any of the row's numbers. See `write_once_per_batch`.
        tries_cache: Whether to try the cheaper call without the serialized expressions first.
    """
    arguments = join_commas(f"program_id + {index}", row_lists)
    serialized = compat.write_once_per_batch("program", varying_column)
    full_call = f"duckoutlier_{udf_name}({arguments}, {serialized}, {index}, source_row_count)"
    calls = [f"duckoutlier_{udf_name}({arguments})", full_call] if tries_cache else [full_call]
    _, return_type = UDFS[udf_name]
    if return_type == "VARCHAR" and tries_cache:
        calls = list(map(compat.write_text_copy, calls))
    result = f"coalesce({join_commas(calls)})"
    return f"struct_extract({result}, 'number')" if udf_name == "value" else result


def _mark_first_rows(expression_ids: Any, _varying: Any) -> pa.Array:
    """Return for each row whether it is the first in this batch with its id."""
    ids = arrow.to_numpy(expression_ids, np.int64)
    is_first = np.zeros(len(ids), bool)
    if ids.min() == ids.max():
        is_first[0] = True
    else:
        is_first[np.unique(ids, return_index=True)[1]] = True
    return arrow.from_booleans(is_first)


def _create_udf(compute: Callable[[ScoringBatch, int], pa.Array]) -> Callable[..., pa.Array]:
    """Return a variadic UDF that accepts both of the calls that `write_call` writes."""

    def compute_batch(*arguments: Any) -> pa.Array:
        request_ids, numbers, texts, *request_columns = arguments
        ids = arrow.to_numpy(request_ids, np.int64)
        if request_columns:
            request = _read_request(ids, *request_columns)
        elif (cached := _cached_requests.get(int(ids[0]))) is not None:
            request = cached
        else:
            return pa.nulls(len(ids))
        cells = arrow.lists_to_matrix(numbers), arrow.flatten_texts(texts)
        batch = ScoringBatch(request.expressions, *cells, request.source_row_count)
        return compute(batch, request.expression_index)

    return compute_batch


def _compute_wrapped_value(batch: ScoringBatch, index: int) -> pa.Array:
    """Return each row's number in a STRUCT, so that a NULL is not taken for a miss in the cache."""
    return arrow.make_struct_array(number=batch.compute_value(index))


def _read_request(
    ids: Array, serialized: Any, expression_index: Any, source_row_count: Any
) -> _ScoringRequest:
    """Decode a call's request, and cache it if all rows have the same id."""
    data, offsets = arrow.get_binary_buffers(serialized)

    def get_serialized(rows: Array) -> list[bytes]:
        starts, ends = offsets[rows], offsets[rows + 1]
        if (starts == ends).any():
            raise compat.create_assumption_error(compat.SAME_BATCH)
        return [
            data[start:end].tobytes()
            for start, end in zip(starts.tolist(), ends.tolist(), strict=True)
        ]

    expressions = BatchExpressions.from_ids(ids, get_serialized)
    request = _ScoringRequest(expressions, expression_index[0].as_py(), source_row_count[0].as_py())
    if expressions.indices is None:
        with _cache_lock:
            _cached_requests[int(ids[0])] = request
            if len(_cached_requests) > MAX_CACHED_REQUESTS:
                _cached_requests.popitem(last=False)
    return request


UDFS: dict[str, tuple[Callable[..., pa.Array], str]] = {
    "first": (_mark_first_rows, "BOOLEAN"),
    "value": (_create_udf(_compute_wrapped_value), "STRUCT(number DOUBLE)"),
    "values": (_create_udf(ScoringBatch.compute_vector), "DOUBLE[]"),
    "ragged": (_create_udf(ScoringBatch.compute_ragged_vector), "DOUBLE[]"),
    "reason": (_create_udf(ScoringBatch.format_reasons), "VARCHAR"),
    "invalid": (_create_udf(ScoringBatch.format_invalid_cells), "VARCHAR"),
    "suspects": (_create_udf(ScoringBatch.find_suspects), f"{write_struct_type(SUSPECT_FIELDS)}[]"),
}
"""Each UDF and its return type, by the name that follows `duckoutlier_` in SQL."""
