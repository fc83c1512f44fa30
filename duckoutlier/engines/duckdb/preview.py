"""Reading the first stored model during binding, to predict the models' method and columns.

The preview uses a second cursor, which may see other data than the caller's query. It therefore
only selects the plan, and every plan is correct for any models.
"""

from contextlib import suppress
from functools import lru_cache

import duckdb

from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.engines.duckdb.cursor_registry import open_read_only_cursor
from duckoutlier.engines.duckdb.file_access import write_blob_scan
from duckoutlier.engines.duckdb.source import Source
from duckoutlier.engines.sql.quoting import quote_identifier, quote_string
from duckoutlier.errors import InputError
from duckoutlier.io.column_versions import ModelColumns
from duckoutlier.io.relation import get_relation_columns
from duckoutlier.methods import get_method
from duckoutlier.models import serialization
from duckoutlier.models.table import ModelTableSchema

CALLER_CONTEXT_SQL = "duckoutlier_connection(), current_setting('search_path')"
"""SQL for the first two arguments of `fetch_first_model`."""


def fetch_first_model(connection_name: str, search_path: str, models: Source) -> str | None:
    """Return the JSON of the first model in a table or a file, or None if it cannot be read.

    A view is not previewed, because reading it could take as long as a fit.
    """
    if not (models.row_position_sql or write_blob_scan(models.name)):
        return None
    schema = ModelTableSchema.from_columns(models.name, models.columns)
    model_column = quote_identifier(models.columns[schema.model_column_index].name)
    query = f"SELECT {model_column}::VARCHAR FROM {models.scan} LIMIT 1"
    with suppress(duckdb.Error), open_read_only_cursor(connection_name) as cursor:
        cursor.execute(f"SET search_path = {quote_string(search_path)}")
        rows = cursor.execute(query).fetchall()
        if rows:
            return rows[0][0]
    return None


def fetch_model_columns(models: duckdb.DuckDBPyRelation, name: str) -> ModelColumns:
    """Return the columns that the first of `models` reads. `name` names them in an error."""
    schema = ModelTableSchema.from_columns(name, get_relation_columns(models))
    rows = models.select(f"#{schema.model_column_index + 1}::VARCHAR").limit(1).fetchall()
    spec = read_fit_spec(rows[0][0] if rows else None)
    return ModelColumns(spec.columns if spec else (), schema.key_columns)


@lru_cache(maxsize=2)
def read_fit_spec(model_json: str | None) -> FitSpec | None:
    """Return the `FitSpec` of a previewed model, or None if the model is absent or invalid.

    If the actual models are invalid too, the query raises the error.
    """
    try:
        return serialization.deserialize_models([model_json], get_method).spec
    except InputError:
        return None
