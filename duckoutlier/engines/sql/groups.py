"""Queries that count the rows of each group, in a source and in a table of models."""

from collections.abc import Sequence

from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.engines.sql.key_hashes import write_key_hash, write_key_mask
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.engines.sql.renderer import render_inline
from duckoutlier.engines.sql.table import EngineCapabilities, SourceTable

# With few columns, the SQL passes are faster than numpy for a group with more rows.
MAX_IN_MEMORY_ROWS = 1 << 18
# With many columns or with factors, numpy is always faster, and only memory sets the limit.
MAX_IN_MEMORY_CELLS = 1 << 25
# The texts and codes of a row's factors take as much memory as this many cells.
FACTOR_OVERHEAD_CELLS = 6


def get_max_in_memory_rows(spec: FitSpec) -> int:
    """Return the row count of the largest group that is fitted in memory."""
    if spec.has_factors:
        return MAX_IN_MEMORY_CELLS // (spec.column_count + FACTOR_OVERHEAD_CELLS)
    if spec.column_count > EngineCapabilities().max_product_columns:
        return MAX_IN_MEMORY_CELLS // spec.column_count
    return MAX_IN_MEMORY_ROWS


def write_is_usable(table: SourceTable, spec: FitSpec) -> str:
    """Return a condition that a row has the cells that the fit needs."""
    return render_inline(spec.usable_row_condition, table.cells)


def select_group_sizes(table: SourceTable, spec: FitSpec, count_usable: bool) -> str:
    """Return a SELECT of each group's keys, row count `n` and `key_mask` (see `key_hashes`).

    Args:
        count_usable: Whether to add the column `usable`, with the number of usable rows.
    """
    keys = [table.write_key(i) for i in table.key_indices]
    projections = [f"{key} AS {alias}" for key, alias in zip(keys, table.key_aliases, strict=True)]
    projections.append("count(*) AS n")
    usable_count = f"CAST(coalesce(count_if({write_is_usable(table, spec)}), 0) AS BIGINT)"
    if count_usable:
        projections.append(f"{usable_count} AS usable")
    key_mask = "0"
    if table.identifying_columns and spec.sample_size is not None:
        key_mask = write_key_mask(table, usable_count, spec.sample_size)
    projections.append(f"{key_mask} AS key_mask")
    select_list = join_commas(projections)
    return f"SELECT {select_list} FROM {table.write_rows()}{_write_group_by(keys)}"


def list_fitted_numbers(table: SourceTable) -> list[str]:
    """Return SQL for the numbers that an in-memory fit takes for a row. It reads `key_mask`."""
    if not table.identifying_columns:
        return table.number_aliases
    return [*table.number_aliases, f"CAST({write_key_hash(table)} AS DOUBLE)"]


def select_max_duplicate_count(from_item: str, keys: Sequence[str]) -> str:
    """Return a SELECT of the largest number of rows in `from_item` that have equal `keys`."""
    counts = f"SELECT count(*) AS row_count FROM {from_item}{_write_group_by(keys)}"
    return f"SELECT coalesce(max(row_count), 0) FROM ({counts}) AS counts"


def select_max_match_count(table: SourceTable, models_from: str) -> str:
    """Return a SELECT of the largest number of models that one source row could be joined to."""
    # In a union with zero rows of the source, the models' keys get the source's type and collation.
    source_keys = join_commas((f"{table.write_key(i)} AS k{i}" for i in table.key_indices), "1")
    model_keys = join_commas(table.key_aliases, "1")
    union = (
        f"SELECT {source_keys} FROM {table.renamed_source} WHERE FALSE "
        f"UNION ALL SELECT {model_keys} FROM {models_from}"
    )
    return select_max_duplicate_count(f"({union}) AS keys", table.key_aliases)


def _write_group_by(keys: Sequence[str]) -> str:
    # On DuckDB 1.5, GROUP BY ALL ignores a collation that a join applies.
    return f" GROUP BY {join_commas(keys)}" if keys else ""
