"""`outlier_apply`: scoring a source with stored models.

The method and its columns are data in the model table, so they are unknown when the query is
written. The query therefore passes every readable column to a UDF, which can score any model.

If a preview of the models shows a fit of fixed shape, the query also contains the faster SQL for
that fit. It is used at run time if the loaded models match the preview.
"""

import json
import zlib
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core import column_selection
from duckoutlier.core.columns import Column
from duckoutlier.core.coverage import list_model_coverage
from duckoutlier.core.fit_spec import FitSpec, parse_prefix
from duckoutlier.engines.duckdb import compat, preview
from duckoutlier.engines.duckdb.binding import BoundCall
from duckoutlier.engines.duckdb.score import ScoringQuery
from duckoutlier.engines.duckdb.source import Source
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.numpy.cells import assign_slots
from duckoutlier.engines.sql.fits import FitTask
from duckoutlier.engines.sql.groups import select_max_match_count
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_case
from duckoutlier.engines.sql.stage import EvaluationStage
from duckoutlier.errors import InputError
from duckoutlier.expressions.nodes import MISSING
from duckoutlier.methods import get_method
from duckoutlier.models import serialization
from duckoutlier.models.table import EMPTY_TABLE_MESSAGE, ModelTableSchema

_LOADED_MODEL_FIELDS = {
    "load_error": "VARCHAR",
    "spec_hash": "BIGINT",
    "reads_texts": "BOOLEAN",
    "needs_invalid_scan": "BOOLEAN",
    "problem": "VARCHAR",
    "cutoff": "DOUBLE",
    "program": "BLOB",
    "coverage": "VARCHAR",
    "numbers": "DOUBLE[]",
}
LOADED_MODEL_SQL_TYPE = f"STRUCT({join_commas(map(' '.join, _LOADED_MODEL_FIELDS.items()))})"
"""The return type of `load_models`."""


class _PreviewedFit(NamedTuple):
    """The fit that the preview found, matched to the source's columns."""

    spec: FitSpec
    source_columns: list[Column]
    """All columns of the source, with the text formats in which the fit reads them."""
    used_indices: list[int]
    """For each of the fit's columns, its index in the source."""


class ModelScoredTable(DuckTable):
    """A source that is scored by stored models.

    A model that matches the preview has `numbers`, the parameters of the score's SQL. For any other
    model `numbers` is NULL, and a UDF computes the score from its serialized expressions.
    """

    has_unseen_groups = True
    # No fit needs all rows, and materializing them would keep the caller's filter out of the scan.
    sorts_before_join = False
    fit_columns = ("numbers IS NOT NULL AS matches_preview", "reads_texts", "needs_invalid_scan")

    def __init__(
        self,
        builder: QueryBuilder,
        call: BoundCall,
        schema: ModelTableSchema,
        previewed: _PreviewedFit | None,
    ) -> None:
        source = call.sources[0]
        # SQL parses only the text columns of the previewed fit. For other models, the UDF parses.
        columns = [
            replace(column, text_format=None) if column.is_text else column
            for column in source.columns
        ]
        if previewed is not None:
            for index in previewed.used_indices:
                columns[index] = previewed.source_columns[index]
        source = replace(source, columns=tuple(columns))
        readable_indices = [index for index, column in enumerate(columns) if column.kind]
        key_indices = schema.find_key_indices(source.columns)
        super().__init__(builder, source, call.settings, readable_indices, key_indices)
        self._has_preview = previewed is not None
        if previewed is not None:
            self.cells = self.write_cells(previewed.used_indices)

    @property
    def udf_row_arguments(self) -> tuple[str, str]:
        numbers, texts = super().udf_row_arguments
        if self.text_aliases:
            texts = write_case("reads_texts", texts)
        return numbers, texts

    @property
    def invalid_cell_predicate(self) -> str | None:
        return "needs_invalid_scan" if self.text_aliases else None

    def choose_score(self, score: str) -> str:
        if not self._has_preview:
            return score
        return write_case("matches_preview", score, self.write_udf_call("value"))


def write_apply_query(call: BoundCall) -> str:
    """Return the statement that answers a call of `outlier_apply`."""
    return build_apply_scoring(call).exclude_accepted_cells(call).select_flags()


def build_apply_scoring(call: BoundCall) -> ScoringQuery:
    """Build the scoring query of a call whose two sources are the rows and the model table."""
    source, models = call.sources
    builder = QueryBuilder()
    schema = ModelTableSchema.from_columns(models.name, models.columns)
    previewed = _match_previewed_fit(source, models)
    table = ModelScoredTable(builder, call, schema, previewed)
    if previewed is None:
        # A placeholder suffices: the score is always the first of a model's serialized expressions.
        stage = EvaluationStage([MISSING], table.capabilities, all_in_numpy=True)
    else:
        stage = FitTask(previewed.spec).build_stage(previewed.spec.empty_scoring)
    fits = _add_loaded_models(builder, table, call, schema, previewed)
    return ScoringQuery(builder, table, fits, stage, parse_prefix(call.arguments))


def add_model_coverage(builder: QueryBuilder, call: BoundCall) -> tuple[DuckTable, str]:
    """Return the source, and a FROM item with the group keys and the `coverage` of each model."""
    models = call.sources[1]
    schema = ModelTableSchema.from_columns(models.name, models.columns)
    table = ModelScoredTable(builder, call, schema, None)
    return table, _add_loaded_models(builder, table, call, schema, None, lists_coverage=True)


def _match_previewed_fit(source: Source, models: Source) -> _PreviewedFit | None:
    """Return the fit of the first model, or None if SQL cannot be written for it."""
    spec = preview.read_fit_spec(models.first_model)
    if spec is None or not spec.has_fixed_shape:
        return None
    try:
        columns = column_selection.apply_model_formats(source.columns, spec.columns)
        return _PreviewedFit(
            spec, columns, column_selection.find_model_column_indices(columns, spec.columns)
        )
    except InputError:
        return None  # If the actual models have the same error, the query raises it.


def _add_loaded_models(
    builder: QueryBuilder,
    table: DuckTable,
    call: BoundCall,
    schema: ModelTableSchema,
    previewed: _PreviewedFit | None,
    lists_coverage: bool = False,
) -> str:
    """Return a FROM item with a row for each model. Reading it raises if any model is invalid."""
    source, models = call.sources
    aliases = join_commas(f"m{index}" for index in range(len(models.columns)))
    key_columns = [
        f"{table.write_comparable_key(f'm{model_index}', index)} AS k{index}"
        for model_index, index in enumerate(table.key_indices)
    ]
    select_list = join_commas(
        "CAST(row_number() OVER () - 1 AS INTEGER) AS gid",
        key_columns,
        f"m{schema.model_column_index}::VARCHAR AS model",
    )
    numbered = builder.add_materialized_cte(
        "models", f"SELECT {select_list} FROM {models.scan} AS renamed({aliases})"
    )

    columns_json = json.dumps(
        [
            [column.to_json_data() for column in part]
            for part in (source.columns, schema.key_columns)
        ]
    )
    signature = "" if previewed is None else _format_signature(previewed.spec)
    max_match_count = f"({select_max_match_count(table, numbered)})"
    arguments = join_commas(
        quote_string(columns_json),
        quote_string(signature),
        max_match_count,
        str(lists_coverage),
        "model",
    )
    load_call = compat.write_optimization_barrier(f"duckoutlier_load({arguments})")
    loading = builder.make_subquery(
        "loading", f"SELECT * EXCLUDE (model), {load_call} AS fit FROM {numbered}"
    )
    loaded = builder.add_materialized_cte("loaded", f"SELECT * EXCLUDE (fit), fit.* FROM {loading}")

    # An empty source needs no model: `dbt build --empty` passes both relations with LIMIT 0.
    has_source_rows = f"EXISTS (SELECT 1 FROM {table.renamed_source})"
    is_valid = (
        f"CASE WHEN count(*) = 0 AND {has_source_rows} "
        f"THEN error({quote_string(EMPTY_TABLE_MESSAGE)}) "
        "WHEN count(load_error) > 0 THEN error(min(load_error)) "
        "WHEN min(spec_hash) <> max(spec_hash) "
        f"THEN error({quote_string(serialization.MIXED_MODELS_MESSAGE)}) ELSE TRUE END"
    )
    # The check is the left side of the join, so that it also runs on an empty model table.
    checked = builder.make_subquery("checked", f"SELECT {is_valid} AS is_valid FROM {loaded}")
    return builder.make_subquery(
        "valid_models", f"SELECT * FROM {checked} LEFT JOIN {loaded} ON TRUE WHERE is_valid"
    )


def _format_signature(spec: FitSpec) -> str:
    """Return a string that is equal for two fits of fixed shape whose scoring SQL is the same."""
    return repr((spec.method.name, spec.method.allows_missing, spec.columns))


def load_models(
    columns_json: Any, signature: Any, max_match_count: Any, lists_coverage: Any, models: Any
) -> pa.Array:
    """Deserialize stored models into fits that read the source's columns. This is an Arrow UDF.

    An invalid model is reported in the field `load_error`, for SQL to raise without a traceback.

    Args:
        columns_json: Constant. The source's columns, and the key columns of the model table.
        signature: Constant. That of the fit whose SQL the query contains, or an empty string.
        max_match_count: Constant. The most models that one source row could be joined to.
        lists_coverage: Constant. Whether to describe the models' columns instead of scoring rows.
        models: Each model's JSON.
    """
    source_columns, key_columns = (
        list(map(Column.from_json_data, part)) for part in json.loads(columns_json[0].as_py())
    )
    model_count = len(models)
    try:
        spec, group_by, batches = serialization.deserialize_models(models.to_pylist(), get_method)
        ModelTableSchema(key_columns, 0).check_keys(group_by, max_match_count[0].as_py())
        source_columns = column_selection.apply_model_formats(source_columns, spec.columns)
        readable_columns = [column for column in source_columns if column.kind]
        slot_by_column = dict(zip(readable_columns, assign_slots(readable_columns), strict=True))
        used_indices = column_selection.find_model_column_indices(source_columns, spec.columns)
        used_columns = [source_columns[index] for index in used_indices]
        used_slots = [slot_by_column[column] for column in used_columns]
        matches_preview = _format_signature(spec) == signature[0].as_py()
        task = FitTask(spec, scores_in_numpy=not matches_preview, column_slots=used_slots)
        if lists_coverage[0].as_py():
            coverage = list_model_coverage(source_columns, key_columns)
            task = FitTask(replace(spec, columns=used_columns), unfitted_coverage=coverage)
        fits = task.build_fit_rows(batches)
    except InputError as error:
        fields = dict.fromkeys(_LOADED_MODEL_FIELDS, pa.nulls(model_count))
        fields["load_error"] = arrow.from_strings([str(error)] * model_count)
        return arrow.make_struct_array(**fields)

    if len(batches) > 1:
        model_order = np.argsort(np.concatenate([batch.group_ids for batch in batches]))
        fits = fits.take(arrow.from_numpy(model_order))
    spec_hash = zlib.crc32(f"{_format_signature(spec)}{group_by}".encode())
    reads_texts = any(slot.is_text for slot in used_slots)
    # A method with a diagnosis flags every row that has an invalid cell.
    explanation = spec.empty_scoring.explanation
    flags_invalid_cells = explanation is not None and explanation.diagnosis is not None
    needs_invalid_scan = any(slot.text_format for slot in used_slots) and not flags_invalid_cells
    return arrow.make_struct_array(
        load_error=pa.nulls(model_count),
        spec_hash=arrow.from_numpy(np.full(model_count, spec_hash)),
        reads_texts=arrow.from_booleans(np.full(model_count, reads_texts)),
        needs_invalid_scan=arrow.from_booleans(np.full(model_count, needs_invalid_scan)),
        **{name: fits.field(name) for name in ("problem", "cutoff", "program", "coverage")},
        numbers=fits.field("numbers") if matches_preview else pa.nulls(model_count),
    )
