"""`to_sql`, which exports stored models as a query that runs without duckoutlier."""

from typing import Any

import duckdb

from duckoutlier.engines.sql.dialects import Dialect
from duckoutlier.engines.sql.export import ModelExporter
from duckoutlier.engines.sql.group_keys import GroupKey
from duckoutlier.engines.sql.groups import select_max_duplicate_count
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.frontends.api.table_arguments import TableArguments
from duckoutlier.io.relation import get_relation_columns, split_qualified_name, write_scan_sql
from duckoutlier.methods import get_method
from duckoutlier.models import serialization
from duckoutlier.models.table import ModelTableSchema


def to_sql(
    con: duckdb.DuckDBPyConnection,
    models: Any,
    source: str,
    dialect: str = "duckdb",
    prefix: str = "",
) -> str:
    """Return a SELECT statement that scores rows with stored models, in plain SQL.

    The statement returns the rows of `source` with `is_outlier`, `outlier_score` and
    `outlier_cutoff`, as `outlier_apply(source, models)` computes them. A comment at its start
    lists any checks of `outliers` that it leaves out.

    Args:
        con: A connection that can read `models`.
        models: A result of `outlier_fit`: a frame, a relation, or the name of a table or file.
        source: The name of a table in the database that will run the statement. It need not exist
            in `con`.
        dialect: The SQL dialect of that database.
        prefix: Text to put before the names of the added columns.

    Raises:
        InputError: If the statement would exceed a documented limit of that database.
    """
    target_dialect = Dialect.from_name(dialect)
    named = TableArguments.from_options({"models": models}, con)
    models_name = named.options["models"] or ""
    models_scan = write_scan_sql(models_name)
    schema = ModelTableSchema.from_columns(
        models_name, get_relation_columns(named.run_query(con, f"FROM {models_scan}"))
    )

    # Each fetched row holds the group keys as text, the model's JSON, and the largest number of
    # models that share one key.
    aliases = [f"m{index}" for index in range(schema.model_column_index + 1)]
    key_aliases = aliases[: len(schema.key_columns)]
    max_duplicates_sql = select_max_duplicate_count(
        "listed", [f"encode({alias})" for alias in key_aliases]
    )
    select_list = join_commas(
        f"{alias}::VARCHAR AS {alias}" for alias in [*key_aliases, aliases[-1]]
    )
    models_sql = f"SELECT {select_list} FROM {models_scan} AS renamed({join_commas(aliases)})"
    rows = named.run_query(
        con,
        f"WITH listed AS MATERIALIZED ({models_sql}) SELECT *, ({max_duplicates_sql}) FROM listed",
    ).fetchall()

    spec, group_by, batches = serialization.deserialize_models(
        [row[-2] for row in rows], get_method
    )
    schema.check_keys(group_by, rows[0][-1])
    group_keys = [
        GroupKey(key, [row[j] for row in rows], target_dialect)
        for j, key in enumerate(schema.key_columns)
    ]
    if target_dialect.name == "duckdb":
        source_sql = write_scan_sql(source)
    else:
        source_sql = ".".join(map(target_dialect.quote_name, split_qualified_name(source)))
    return ModelExporter(spec, batches, group_keys, target_dialect).write_query(source_sql, prefix)
