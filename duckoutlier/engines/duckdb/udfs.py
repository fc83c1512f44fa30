"""The Arrow UDFs through which a statement passes rows and pass results to a fit.

Each argument is an Arrow array with an element for each row. A constant is read from its first one.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.engines.duckdb import accepted_cells, apply, query_state, tasks
from duckoutlier.engines.duckdb.gathering import BucketCollector, RowBucket
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.numpy import in_memory_fit, threads
from duckoutlier.engines.numpy.cells import assign_slots
from duckoutlier.engines.numpy.products import compute_cross_products
from duckoutlier.engines.sql import replay
from duckoutlier.engines.sql.fits import FIT_SQL_TYPE, FitTask
from duckoutlier.engines.sql.passes import PassResult


def begin_fit(
    task_json: Any, connection_name: Any, transaction_id: Any, thread_count: Any, group_sizes: Any
) -> pa.Array:
    """Create the collector for the in-memory fits of some groups, and return the execution's id."""
    task = tasks.deserialize_task(task_json[0].as_py())
    collector = BucketCollector(
        arrow.list_scalar_to_numpy(group_sizes[0], np.int64),
        task.spec.column_count,
        partial(_fit_bucket, task),
        thread_count[0].as_py(),
        task.spec.has_fixed_shape,
    )
    return register_collector(collector, connection_name, transaction_id)


def register_collector(
    collector: BucketCollector, connection_name: Any, transaction_id: Any
) -> pa.Array:
    """Begin an execution with `collector` as its state, and return its id as a UDF's result."""
    owner = query_state.ExecutionOwner(connection_name[0].as_py(), transaction_id[0].as_py())
    return arrow.from_numpy(np.array([query_state.begin_execution(collector, owner)]))


def _fit_bucket(task: FitTask, bucket: RowBucket) -> pa.Array:
    """Return a STRUCT of `FIT_COLUMNS` for each group in the bucket."""
    texts = bucket.concatenate_texts()
    return task.build_fit_rows(
        in_memory_fit.fit_groups(task.spec, bucket.group_ids, bucket.numbers.T, texts)
    )


def gather_rows(
    execution_id: Any, group_ids: Any, numbers: Any, texts: Any, _varying: Any
) -> pa.Array:
    """Collect rows. Return each full bucket's id on one of its rows, and NULL on all other rows."""
    with query_state.resume_execution(execution_id[0].as_py(), BucketCollector) as collector:
        full_bucket_ids = collector.add_rows(
            arrow.to_numpy(group_ids, np.int32),
            arrow.lists_to_matrix(numbers),
            arrow.flatten_texts(texts),
        )
    return arrow.from_numpy(full_bucket_ids, full_bucket_ids >= 0)


def process_buckets(execution_id: Any, bucket_ids: Any) -> pa.Array:
    """Process full buckets. Return the available results as one list in the first row."""
    results: list[pa.Array] = []
    with query_state.resume_execution(execution_id[0].as_py(), BucketCollector) as collector:
        for bucket_id in bucket_ids.to_pylist():
            results += collector.process_bucket(bucket_id)
    if not results:
        return pa.nulls(len(bucket_ids))
    structs = pa.concat_arrays(results)
    is_first_row = np.arange(len(bucket_ids)) == 0
    return arrow.make_list_array(structs, np.where(is_first_row, len(structs), 0), is_first_row)


def advance_fits(
    task_json: Any, group_ids: Any, row_counts: Any, earlier_results: Any, numbers: Any, texts: Any
) -> pa.Array:
    """Continue some out-of-core fits after a pass, and return the parameters of the next pass.

    Args:
        task_json: Constant. The serialized task.
        group_ids: Each group's id.
        row_counts: Each group's number of usable rows.
        earlier_results: The field of that name in the previous call's result, or NULL.
        numbers: The lists of numbers that the latest pass returned, or NULL.
        texts: The lists of texts that the latest pass returned, or NULL.
    """
    spec = tasks.deserialize_task(task_json[0].as_py()).spec
    states = list(_replay_fits(task_json, group_ids, row_counts, earlier_results, numbers, texts))
    needs_pass = np.zeros(len(states), bool)
    parameters = [np.zeros(0)] * len(states)
    serialized_expressions = [b""] * len(states)
    for index, state in enumerate(states):
        if state.next_pass is not None and state.next_pass.is_needed[0]:
            stage = state.next_pass.create_stage(DuckTable.capabilities)
            needs_pass[index] = True
            parameters[index] = stage.parameters.pack(1)[0]
            serialized_expressions[index] = stage.serialize_by_group(
                spec, assign_slots(spec.columns), 1
            )[0]
    parameter_counts = np.array(list(map(len, parameters)))
    return arrow.make_struct_array(
        earlier_results=arrow.from_bytes([state.checkpoint for state in states]),
        needs_pass=arrow.from_booleans(needs_pass),
        numbers=arrow.make_list_array(
            arrow.from_numpy(np.concatenate(parameters)), parameter_counts
        ),
        program=arrow.from_bytes(serialized_expressions),
    )


def finish_fits(
    task_json: Any, group_ids: Any, row_counts: Any, earlier_results: Any, numbers: Any, texts: Any
) -> pa.Array:
    """Return each group's fit in a list, after the last pass. See `advance_fits` for arguments."""
    task = tasks.deserialize_task(task_json[0].as_py())
    states = _replay_fits(task_json, group_ids, row_counts, earlier_results, numbers, texts)
    fits = [task.build_fit_rows(state.results) for state in states]
    return arrow.make_list_array(pa.concat_arrays(fits), np.array(list(map(len, fits))))


def _replay_fits(
    task_json: Any, group_ids: Any, row_counts: Any, earlier_results: Any, numbers: Any, texts: Any
) -> Iterator[replay.FitProgress]:
    """Run each group's fit on the pass results so far, up to its next pass or its end."""
    spec = tasks.deserialize_task(task_json[0].as_py()).spec
    groups = zip(group_ids.to_pylist(), row_counts.to_pylist(), strict=True)
    for index, (group_id, row_count) in enumerate(groups):
        latest = (
            PassResult.from_arrow(numbers[index], texts[index])
            if numbers[index].is_valid
            else PassResult()
        )
        earlier = earlier_results[index].as_py() or b""
        result_row_count = sum(map(len, latest.numbers)) // spec.column_count
        with threads.limit_blas_threads(result_row_count, spec.column_count):
            state = replay.advance_fit(spec, group_id, row_count, earlier, latest)
        yield state


_FIT_STATE_SQL_TYPE = (
    "STRUCT(earlier_results BLOB, needs_pass BOOLEAN, numbers DOUBLE[], program BLOB)"
)
UDFS: dict[str, tuple[Callable[..., pa.Array], str]] = {
    "begin_fit": (begin_fit, "BIGINT"),
    "gather_rows": (gather_rows, "INTEGER"),
    "fit_buckets": (process_buckets, f"{FIT_SQL_TYPE}[]"),
    "advance_fits": (advance_fits, _FIT_STATE_SQL_TYPE),
    "finish_fits": (finish_fits, f"{FIT_SQL_TYPE}[]"),
    "products": (compute_cross_products, "STRUCT(cell INTEGER, amount DOUBLE)[]"),
    "match_accepted": (accepted_cells.match_accepted_cells, accepted_cells.MATCHES_SQL_TYPE),
    "load": (apply.load_models, apply.LOADED_MODEL_SQL_TYPE),
}
"""Each UDF and its return type, by the name that follows `duckoutlier_` in SQL."""
