"""Scoring a Spark DataFrame with stored models."""

from dataclasses import replace

from pyspark.sql import DataFrame

from duckoutlier.core import column_selection
from duckoutlier.core.coverage import list_model_coverage
from duckoutlier.core.fit_spec import parse_prefix
from duckoutlier.engines.numpy.cells import assign_slots
from duckoutlier.engines.spark.dialect import GROUPS_FRAME
from duckoutlier.engines.spark.fit import to_fit_table
from duckoutlier.engines.spark.groups import CollectedKeys
from duckoutlier.engines.spark.score import FittedFrame, score_frame
from duckoutlier.engines.spark.table import SparkTable, describe_columns
from duckoutlier.engines.sql.fits import FitTask
from duckoutlier.engines.sql.groups import select_max_match_count
from duckoutlier.methods import get_method
from duckoutlier.models import serialization
from duckoutlier.models.table import ModelTableSchema


def apply(df: DataFrame, models: DataFrame, prefix: str | None = None) -> DataFrame:
    """Score the rows of `df` with stored models, as `outlier_apply` does.

    Args:
        df: The rows to score.
        models: A result of `fit`, or one of `outlier_fit` that was read from a file.
        prefix: Precedes the name of each added column.
    """
    return score_frame(load_models(df, models, prefix))


def load_models(
    df: DataFrame, models: DataFrame, prefix: str | None, lists_coverage: bool = False
) -> FittedFrame:
    """Match stored `models` to `df`. With `lists_coverage`, they are described and cannot score."""
    columns = describe_columns(df)
    schema = ModelTableSchema.from_columns("models", describe_columns(models))
    key_indices = schema.find_key_indices(columns)
    key_aliases = [f"k{index}" for index in key_indices]
    other_aliases = [f"m{index}" for index in range(len(key_indices), len(models.columns))]
    models = models.toDF(*key_aliases, *other_aliases)
    model_rows = models.toArrow()
    spec, group_by, batches = serialization.deserialize_models(
        model_rows[schema.model_column_index].to_pylist(), get_method
    )

    columns = column_selection.apply_model_formats(columns, spec.columns)
    used_indices = column_selection.find_model_column_indices(columns, spec.columns)
    table = SparkTable(df, used_indices, key_indices)
    table.has_unseen_groups = True
    max_match_count = table.run_query(
        select_max_match_count(table, GROUPS_FRAME), models
    ).collect()[0][0]
    schema.check_keys(group_by, max_match_count)

    used_columns = [columns[index] for index in used_indices]
    parses_text = any(column.is_parsed for column in used_columns)
    task = FitTask(
        spec,
        None,
        table.capabilities,
        scores_in_numpy=parses_text,
        column_slots=assign_slots(used_columns),
    )
    if lists_coverage:
        coverage = list_model_coverage(columns, schema.key_columns)
        task = FitTask(replace(spec, columns=used_columns), unfitted_coverage=coverage)
    fits = to_fit_table(task.build_fit_rows(batches))
    keys = CollectedKeys(models, model_rows, table.key_aliases)
    return FittedFrame(table, task, keys, fits, parse_prefix({"prefix": prefix}))
