"""Outlier detection and stored models on Spark DataFrames. See docs/spark.md."""

import json
from collections.abc import Sequence
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from duckoutlier.core.column_selection import select_method_columns
from duckoutlier.core.columns import Column, ColumnKind, check_names_unused
from duckoutlier.core.coverage import (
    COVERAGE_COLUMNS,
    describe_unused_columns,
    list_unfitted_coverage,
)
from duckoutlier.core.fit_spec import FitSpec, parse_fit_request
from duckoutlier.core.method import ACCEPTANCE_OPTIONS, Method
from duckoutlier.core.options import normalize_options
from duckoutlier.engines.spark.apply import apply, load_models
from duckoutlier.engines.spark.fit import fit_groups
from duckoutlier.engines.spark.groups import CollectedGroups, CollectedKeys
from duckoutlier.engines.spark.score import FittedFrame, list_cells, repair_frame, score_frame
from duckoutlier.engines.spark.table import SparkTable, describe_columns
from duckoutlier.engines.spark.text_columns import infer_text_formats
from duckoutlier.engines.sql.fits import FitTask
from duckoutlier.engines.sql.sql_types import to_arrow_type, write_struct_type
from duckoutlier.errors import InputError
from duckoutlier.explanations.views import CELLS_VIEW, RepairPolicy, select_fit_options
from duckoutlier.methods import VIEWS, get_method
from duckoutlier.methods.column_listing import COLUMN_LISTING
from duckoutlier.methods.outliers import OUTLIERS
from duckoutlier.methods.regression.coefficients import COEFFICIENTS, normalize_estimator_option
from duckoutlier.models.table import MODEL_COLUMNS
from duckoutlier.parsing.table_columns import defer_text_columns

__all__ = ["apply", "coefficients", "detect", "fit"]


def detect(df: DataFrame, method: str = "auto", **options: Any) -> DataFrame:
    """Return every row of `df`, followed by the columns that the method's SQL function adds.

    The fit runs immediately. Scoring is lazy, and runs each time the result is read.

    Args:
        df: The rows to check.
        method: "auto" for the recommended detector, or the name of a SQL function such as "mcd".
            "cells", "repair" and "columns" give the results of `outlier_cells`, `outlier_repair`
            and `outlier_columns`.
        **options: The same options as for `duckoutlier.detect`. `models` is a DataFrame.
    """
    declaration = get_method(method, include_all_functions=True)
    if declaration is COEFFICIENTS:
        return coefficients(df, **options)
    if declaration.name not in (*VIEWS, COLUMN_LISTING.name):
        return score_frame(_fit_frame(df, get_method(method), options))

    _reject_accepted_cells(options)
    declaration.check_argument_names(options)
    models = options.pop("models", None)
    options = normalize_options(options)
    fit_options = select_fit_options(OUTLIERS, {**options, "models": models})
    policy = RepairPolicy.from_arguments(describe_columns(df), options)
    lists_coverage = declaration is COLUMN_LISTING
    if models is None:
        fitted = _fit_frame(df, COLUMN_LISTING if lists_coverage else OUTLIERS, fit_options)
    else:
        fitted = load_models(df, models, options.get("prefix"), lists_coverage)
    if lists_coverage:
        return _list_columns(fitted)
    return (
        list_cells(fitted) if declaration.name == CELLS_VIEW.name else repair_frame(fitted, policy)
    )


def fit(df: DataFrame, method: str = "auto", **options: Any) -> DataFrame:
    """Return one stored model for each group, as `outlier_fit` does.

    Both Spark and DuckDB can apply the models. The arguments are the same as for `detect`.
    """
    declaration = get_method(method)
    declaration.require_storable()
    table, spec, prefix = _prepare_fit(df, declaration, options)
    key_names = [table.column_names[i] for i in table.key_indices]
    added_names = [prefix + name for name in MODEL_COLUMNS]
    check_names_unused(key_names, added_names)

    groups = CollectedGroups(table, spec)
    fits = fit_groups(table, groups, FitTask(spec, stored_group_by=key_names))
    used_names = [column.name for column in spec.columns]
    models = groups.create_frame(
        fits["gid"].to_numpy(),
        method=pa.repeat(spec.method.public_name, len(fits)),
        columns=pa.array([used_names] * len(fits), pa.list_(pa.string())),
        **{name: fits[name] for name in ("n_rows", "cutoff", "model")},
    ).drop("gid")
    if key_names:
        models = models.sort(*table.key_aliases)
    return models.toDF(*key_names, *added_names)


def coefficients(df: DataFrame, **options: Any) -> DataFrame:
    """Return one row for each group and regression term, as `regression_coefficients` does."""
    table, _, keys, fits, prefix = _fit_frame(df, COEFFICIENTS, normalize_estimator_option(options))
    return _unnest_by_group(table, keys, fits["gid"], fits["terms"].combine_chunks(), prefix)


def _fit_frame(df: DataFrame, method: Method, options: dict[str, Any]) -> FittedFrame:
    table, spec, prefix = _prepare_fit(df, method, options)
    coverage = None
    if method is COLUMN_LISTING:
        columns = describe_columns(df)
        selection = select_method_columns(method, columns, options)
        notes = describe_unused_columns(method, columns, options, selection)
        coverage = list_unfitted_coverage(columns, notes)
    groups = CollectedGroups(table, spec)
    task = FitTask(spec, capabilities=table.capabilities, unfitted_coverage=coverage)
    return FittedFrame(table, task, groups, fit_groups(table, groups, task), prefix)


def _list_columns(fitted: FittedFrame) -> DataFrame:
    """Return one row for each group and source column, as `outlier_columns` does."""
    table, task, keys, fits, prefix = fitted
    entry_lists = list(map(json.loads, fits["coverage"].to_pylist()))
    group_ids = fits["gid"]
    if not (len(fits) or table.key_aliases):  # An empty source has no fit.
        entry_lists = [[entry.to_row() for entry in task.unfitted_coverage or ()]]
        group_ids = pa.array([0])
    list_type = to_arrow_type(f"{write_struct_type(COVERAGE_COLUMNS)}[]")
    return _unnest_by_group(table, keys, group_ids, pa.array(entry_lists, list_type), prefix)


def _unnest_by_group(
    table: SparkTable, keys: CollectedKeys, group_ids: pa.Array, struct_lists: pa.Array, prefix: str
) -> DataFrame:
    """Return the group keys and the fields of each struct, sorted by group.

    Args:
        struct_lists: A list of structs for each of `group_ids`.
    """
    key_names = [table.column_names[i] for i in table.key_indices]
    structs = struct_lists.flatten()
    fields = dict(zip((field.name for field in structs.type), structs.flatten(), strict=True))
    added_names = [prefix + name for name in fields]
    check_names_unused(key_names, added_names)
    row_group_ids = group_ids.take(struct_lists.value_parent_indices()).to_numpy()
    row_index = pa.array(range(len(structs)), pa.int64())
    rows = keys.create_frame(row_group_ids, row_index=row_index, **fields)
    rows = rows.sort(*table.key_aliases, "row_index").drop("gid", "row_index")
    return rows.toDF(*key_names, *added_names)


def _reject_accepted_cells(options: dict[str, Any]) -> None:
    for name in ACCEPTANCE_OPTIONS:
        if options.get(name) is not None:
            raise InputError(
                f'{name} is not supported on Spark. Anti-join the result of detect(df, "cells") '
                "with the accepted cells instead"
            )


def _prepare_fit(
    df: DataFrame, method: Method, options: dict[str, Any]
) -> tuple[SparkTable, FitSpec, str]:
    """Validate `options` against `df`. Return the table, the fit's spec and the column prefix."""
    _reject_accepted_cells(options)
    columns: Sequence[Column] = describe_columns(df)
    options = normalize_options(options)
    if ColumnKind.CATEGORY in method.kinds:  # SQL computes the other methods, and cannot parse.
        columns = defer_text_columns(columns, method, options)
    spec, selection, prefix = parse_fit_request(method, columns, options)
    if selection.error_message:
        raise InputError(selection.error_message)
    table = SparkTable(df, selection.used_indices, selection.key_indices)
    table.enable_key_hashes(spec, selection.identifying_indices, max_rows=None)
    return table, infer_text_formats(df, spec, selection.used_indices), prefix
