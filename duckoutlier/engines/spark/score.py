"""Scoring the rows of a Spark DataFrame with their groups' fits."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.types import StructField, StructType

from duckoutlier import arrow
from duckoutlier.core.columns import check_names_unused
from duckoutlier.core.terms import list_coefficient_names
from duckoutlier.engines.spark.dialect import GROUPS_FRAME
from duckoutlier.engines.spark.groups import CollectedKeys
from duckoutlier.engines.spark.table import SparkTable
from duckoutlier.engines.sql import cell_views
from duckoutlier.engines.sql.fits import FitTask
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.scoring import add_scores, select_flags, select_statistics
from duckoutlier.engines.sql.stage import StageRenderer
from duckoutlier.explanations.views import RepairPolicy


class FittedFrame(NamedTuple):
    """A source, with the fit or the stored model of each group."""

    table: SparkTable
    task: FitTask
    """The task that produced `fits`."""
    keys: CollectedKeys
    """The key values of each group id."""
    fits: pa.Table
    """It has `FIT_SCHEMA`."""
    prefix: str
    """Precedes the name of each added column."""


def score_frame(fitted: FittedFrame) -> DataFrame:
    """Return every row of the source, followed by the columns that the method adds."""
    scoring = fitted.task.spec.empty_scoring

    def write_query(
        builder: QueryBuilder,
        table: SparkTable,
        fits_from: str,
        stage_sql: StageRenderer,
        prefix: str,
    ) -> str:
        if scoring.explanation:
            return select_flags(table, add_scores(builder, table, fits_from, stage_sql), prefix)
        return select_statistics(builder, table, fits_from, stage_sql, scoring, prefix)

    return _name_columns(fitted, _run_scoring_query(fitted, write_query))


def list_cells(fitted: FittedFrame) -> DataFrame:
    """Return the result of `outlier_cells`."""
    table = fitted.table
    table.number_rows()
    cells = _run_scoring_query(fitted, cell_views.select_cells)
    names = {table.columns[i].name: table.column_names[i] for i in table.used_indices}
    return _name_columns(fitted, cells.replace(names, subset=["outlier_column"]))


def repair_frame(fitted: FittedFrame, policy: RepairPolicy) -> DataFrame:
    """Return the result of `outlier_repair`."""
    write_query = partial(cell_views.select_repairs, policy=policy)
    return _name_columns(fitted, _run_scoring_query(fitted, write_query))


def _run_scoring_query(
    fitted: FittedFrame,
    write_query: Callable[[QueryBuilder, SparkTable, str, StageRenderer, str], str],
) -> DataFrame:
    """Run the SQL of `write_query`, which takes the arguments of `add_scores` and a prefix."""
    table, task, keys, fits, _ = fitted
    scoring = task.spec.empty_scoring
    stage = task.build_stage(scoring)
    is_fitted = np.asarray(fits["problem"].is_null())
    parameters = arrow.to_numpy(arrow.flatten_lists(arrow.combine_chunks(fits["numbers"])))
    parameters = parameters.reshape(is_fitted.sum(), stage.parameters.size)
    # A group without a fit gets NULL, not an empty list: Spark raises on an index past the end.
    list_lengths = np.where(is_fitted, stage.parameters.size, 0)
    fit_columns = {
        "problem": fits["problem"],
        "cutoff": fits["cutoff"],
        "numbers": arrow.make_list_array(arrow.from_numpy(parameters), list_lengths, is_fitted),
        "program": arrow.from_numpy(np.arange(len(fits), dtype=np.int32), is_fitted),
    }
    if scoring.by_level:
        fit_columns["levels"] = fits["levels"]
    groups = keys.create_frame(fits["gid"].to_numpy(), **fit_columns)

    stage_sql = StageRenderer(stage, table, parameters)
    sql = write_query(QueryBuilder(), table, GROUPS_FRAME, stage_sql, "")
    return table.run_query(sql, groups, fits["program"].to_pylist())


def _name_columns(fitted: FittedFrame, rows: DataFrame) -> DataFrame:
    """Rename the columns and STRUCT fields of `rows`, whose SQL has none of the user's names."""
    table, task, _, _, prefix = fitted
    added_names = rows.columns[len(table.column_names) :]
    for name in added_names:
        data_type = rows.schema[name].dataType
        if isinstance(data_type, StructType):
            field_names = list_coefficient_names(task.spec.columns[:-1])
            fields = [
                StructField(field_name, field.dataType)
                for field_name, field in zip(field_names, data_type.fields, strict=True)
            ]
            rows = rows.withColumn(name, rows[name].cast(StructType(fields)))
    prefixed_names = [prefix + name for name in added_names]
    check_names_unused(table.column_names, prefixed_names)
    return rows.toDF(*table.column_names, *prefixed_names)
