"""Fitting in Spark.

Each small group is fitted in memory by an executor. Large groups, and a frame without groups, are
fitted out of core by SQL passes, unless fitting them in memory in a single Spark task is faster.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

from duckoutlier import arrow
from duckoutlier.core.fit_spec import FitBatch, FitSpec
from duckoutlier.engines.numpy import in_memory_fit
from duckoutlier.engines.numpy.cells import assign_buckets, assign_slots
from duckoutlier.engines.spark.dialect import GROUPS_FRAME
from duckoutlier.engines.spark.groups import CollectedGroups
from duckoutlier.engines.spark.table import SparkTable
from duckoutlier.engines.sql import groups as grouping
from duckoutlier.engines.sql import replay
from duckoutlier.engines.sql.fits import FIT_SCHEMA, FitTask
from duckoutlier.engines.sql.passes import PassResult, SqlPass
from duckoutlier.engines.sql.quantiles import CollectionLimit
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.errors import InputError
from duckoutlier.numerics import Array

# The most values, over all columns, that a pass may collect on the driver for one quantile.
MAX_COLLECTED_CELL_COUNT = 1 << 22
# The most values of large groups that a single Spark task may fit in memory.
MAX_IN_MEMORY_CELL_COUNT = grouping.MAX_IN_MEMORY_CELLS
MAX_SPARK_TASK_COUNT = 2000


def to_fit_table(fits: pa.Array) -> pa.Table:
    """Convert the result of `FitTask.build_fit_rows` to a table with `FIT_SCHEMA`."""
    return pa.Table.from_struct_array(fits).cast(FIT_SCHEMA)


def _get_executor_schema(table: SparkTable) -> pa.Schema:
    """Return `FIT_SCHEMA` in the Arrow types that the session requires of a UDF's result."""
    setting = table.session.conf.get("spark.sql.execution.arrow.useLargeVarTypes")
    has_large_types = str(setting).lower() == "true"
    return to_arrow_schema(from_arrow_schema(FIT_SCHEMA), prefers_large_types=has_large_types)


def fit_groups(table: SparkTable, groups: CollectedGroups, task: FitTask) -> pa.Table:
    """Return each group's `FIT_COLUMNS`, by group id. Without `group_by`, a failed fit raises."""
    max_small_size = grouping.get_max_in_memory_rows(task.spec) if table.key_aliases else 0
    small_count = np.sum(groups.row_counts <= max_small_size)
    small_ids, large_ids = np.split(np.arange(len(groups.row_counts)), [small_count])
    use_single_task = _prefers_single_task(table, task.spec, groups.row_counts[large_ids].sum())
    fit_tables = [FIT_SCHEMA.empty_table()]
    if len(small_ids) > 0:
        fit_tables.append(_fit_in_buckets(table, groups, small_ids, task))
    if len(large_ids) > 0:
        fit_large_groups = _fit_in_single_task if use_single_task else _fit_out_of_core
        fit_tables.append(fit_large_groups(table, groups, large_ids, task))
    fits = pa.concat_tables(fit_tables).sort_by("gid")
    if not table.key_aliases and task.unfitted_coverage is None:
        error_messages = fits["problem"].drop_null().to_pylist()
        if error_messages:
            raise InputError(error_messages[0])
    return fits


def _fit_in_buckets(
    table: SparkTable, groups: CollectedGroups, group_ids: Array, task: FitTask
) -> pa.Table:
    """Fit small groups in memory on the executors, one bucket of consecutive groups at a time."""
    schema = _get_executor_schema(table)

    def fit_bucket(rows: pa.Table) -> pa.Table:
        texts = arrow.flatten_lists(arrow.combine_chunks(rows["texts"]))
        numbers = arrow.lists_to_matrix(rows["numbers"])
        fits = in_memory_fit.fit_groups(task.spec, rows["gid"].to_numpy(), numbers, texts)
        return to_fit_table(task.build_fit_rows(fits)).cast(schema)

    def fit_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for rows in split_by_bucket(batches):
            yield from fit_bucket(rows).to_batches()

    bucket_ids = assign_buckets(
        groups.row_counts[group_ids], task.spec.column_count, task.spec.has_fixed_shape
    )
    numbers = join_commas(grouping.list_fitted_numbers(table))
    texts = join_commas(table.text_aliases)
    sql = (
        f"SELECT bucket, gid, CAST([{numbers}] AS DOUBLE[]) AS numbers, "
        f"CAST([{texts}] AS VARCHAR[]) AS texts FROM {table.join_groups(GROUPS_FRAME)}"
    )
    rows = table.run_query(sql, groups.create_fit_frame(group_ids, bucket=pa.array(bucket_ids)))
    # Spark partitions by size, and would put a few megabytes, but minutes of work, in one task.
    task_count = min(int(bucket_ids[-1]) + 1, MAX_SPARK_TASK_COUNT)
    rows = rows.repartition(task_count, "bucket").sortWithinPartitions("bucket")
    # applyInArrow would be simpler, but with useLargeVarTypes it requires `string` results in
    # Spark 4.1 and `large_string` results in 4.3.
    return rows.mapInArrow(fit_partition, from_arrow_schema(FIT_SCHEMA)).toArrow().cast(FIT_SCHEMA)


def split_by_bucket(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Yield the rows of each bucket, from batches that are sorted by the column `bucket`.

    >>> batches = [pa.record_batch({"bucket": ids}) for ids in ([0, 0, 3], [], [3], [3, 4])]
    >>> [rows["bucket"].to_pylist() for rows in split_by_bucket(batches)]
    [[0, 0], [3, 3, 3], [4]]
    """

    def slice_batches() -> Iterator[pa.RecordBatch]:
        for batch in filter(len, batches):
            boundaries = np.flatnonzero(np.diff(batch["bucket"].to_numpy())) + 1
            for start, end in itertools.pairwise([0, *boundaries.tolist(), len(batch)]):
                yield batch.slice(start, end - start)

    for _, slices in itertools.groupby(slice_batches(), lambda rows: rows["bucket"][0].as_py()):
        yield pa.Table.from_batches(list(slices))


def _prefers_single_task(table: SparkTable, spec: FitSpec, row_count: int) -> bool:
    """Return whether to fit the large groups, with `row_count` rows in total, in one Spark task.

    Quantiles and samples take several Spark jobs, which is slower than moving the numbers to one
    executor. Text columns are never moved, because their size has no bound.
    """
    has_slow_passes = spec.requests_pass("quantiles", "estimate")
    fits_in_memory = row_count * spec.column_count <= MAX_IN_MEMORY_CELL_COUNT
    return has_slow_passes and not table.text_aliases and fits_in_memory


def _fit_in_single_task(
    table: SparkTable, groups: CollectedGroups, group_ids: Array, task: FitTask
) -> pa.Table:
    """Fit groups in memory on one executor. On the driver, all rows would need JVM heap space."""
    schema = _get_executor_schema(table)

    def fit_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        row_group_ids, *columns = pa.Table.from_batches(batches).columns
        values = np.empty((len(columns), len(row_group_ids)))
        for index, column in enumerate(columns):
            values[index] = column.to_numpy()
        fits = in_memory_fit.fit_groups(task.spec, row_group_ids.to_numpy(), values.T)
        yield from to_fit_table(task.build_fit_rows(fits)).cast(schema).to_batches()

    numbers = grouping.list_fitted_numbers(table)
    select_list = join_commas(
        "gid", (f"{value} AS n{index}" for index, value in enumerate(numbers))
    )
    sql = f"SELECT {select_list} FROM {table.join_groups(GROUPS_FRAME)}"
    rows = table.run_query(sql, groups.create_fit_frame(group_ids)).repartition(1)
    return rows.mapInArrow(fit_partition, from_arrow_schema(FIT_SCHEMA)).toArrow().cast(FIT_SCHEMA)


def _fit_out_of_core(
    table: SparkTable, groups: CollectedGroups, group_ids: Array, task: FitTask
) -> pa.Table:
    """Fit groups by SQL passes. All groups request the same passes, so one scan serves them all."""
    spec = task.spec
    limit = CollectionLimit(
        MAX_COLLECTED_CELL_COUNT // spec.column_count, groups.usable_counts.max()
    )
    finished_fits: list[FitBatch] = []
    # By group id. A group has a checkpoint until its fit is finished.
    checkpoints: dict[int, bytes] = dict.fromkeys(group_ids.tolist(), b"")
    pass_results: dict[int, PassResult] = {}
    while checkpoints:
        requested_passes = {}
        for group_id in list(checkpoints):
            checkpoint = checkpoints.pop(group_id)
            latest = pass_results.get(group_id, PassResult())
            row_count = groups.usable_counts[group_id]
            progress = replay.advance_fit(spec, group_id, row_count, checkpoint, latest, limit)
            finished_fits += progress.results
            if progress.next_pass:
                checkpoints[group_id] = progress.checkpoint
                if progress.next_pass.is_needed[0]:
                    requested_passes[group_id] = progress.next_pass
        pass_results = {}
        if requested_passes:
            rows = run_pass(table, groups, spec, requested_passes)
            results = map(PassResult.from_arrow, rows["number_lists"], rows["texts"])
            pass_results = dict(zip(rows["gid"].to_pylist(), results, strict=True))
    return to_fit_table(task.build_fit_rows(finished_fits))


def run_pass(
    table: SparkTable, groups: CollectedGroups, spec: FitSpec, passes: Mapping[int, SqlPass]
) -> pa.Table:
    """Run one pass for several groups, and collect each group's result on the driver.

    Args:
        table: The source.
        groups: All its groups.
        spec: The fit that requests the pass.
        passes: By group id. They differ only in the values of their parameters.
    """
    group_ids = np.array(list(passes))
    stages = [sql_pass.create_stage(table.capabilities) for sql_pass in passes.values()]
    parameters = np.vstack([stage.parameters.pack(1) for stage in stages])
    group_frame = groups.create_fit_frame(
        group_ids,
        all_usable=pa.array((groups.row_counts == groups.usable_counts)[group_ids]),
        numbers=arrow.from_matrix(parameters),
        program=pa.array(range(len(group_ids)), pa.int32()),
    )
    serialized_expressions = [
        stage.serialize_by_group(spec, assign_slots(spec.columns), 1)[0] for stage in stages
    ]
    sql = passes[group_ids[0]].write_sql(QueryBuilder(), table, spec, GROUPS_FRAME, parameters)
    return table.run_query(sql, group_frame, serialized_expressions).toArrow()
