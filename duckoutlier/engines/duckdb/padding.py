"""Padding rows, with which DuckDB can spill rows that hold a large fit.

DuckDB keeps a fixed number of rows in memory on each thread, whatever their size: 2,048 for each of
a hash join's 16 partitions, and 122,880 while it merges a sort. With fits of 15 kB, either exceeds
a `memory_limit` of 1 GB. Small padding rows between the fits bound the average size of a row. Only
memory use depends on this behaviour, so `compat_checks.py` has no check for it.
"""

from collections.abc import Sequence

from duckoutlier.engines.duckdb import compat
from duckoutlier.engines.sql.quoting import join_commas, write_ascending, write_case

# At this average row size, a join needs 32 MB on each thread, and a sort 120 MB.
_AVERAGE_ROW_BYTES = 1024


def select_padded_fits(fits_sql: str, large_column: str, byte_count_sql: str) -> str:
    """Return a SELECT that follows each row of `fits_sql` with a padding row for each kB it has.

    A padding row is a copy in which `is_padding` is true, `large_column` is NULL, and `gid` is a
    unique number that matches no group.

    Args:
        fits_sql: A SELECT with the columns `gid` and `large_column`.
        large_column: The column that accounts for most of a row's size.
        byte_count_sql: SQL for the size of that column's value.
    """
    padding_count = f"coalesce({byte_count_sql}, 0) // {_AVERAGE_ROW_BYTES}"
    copy_index = f"unnest(generate_series(0, {padding_count})) AS copy_index"
    replacements = join_commas(
        "gid + (copy_index << 32) AS gid",
        f"{write_case('copy_index = 0', large_column)} AS {large_column}",
    )
    return (
        f"SELECT * EXCLUDE (copy_index) REPLACE ({replacements}), copy_index > 0 AS is_padding "
        f"FROM (SELECT *, {copy_index} FROM ({fits_sql}))"
    )


def select_sorted_models(fits_sql: str, key_aliases: Sequence[str]) -> str:
    """Return a SELECT of the rows of `fits_sql`, which have a `model`, sorted by `key_aliases`."""
    if not key_aliases:
        return fits_sql
    padded = select_padded_fits(fits_sql, "model", "strlen(model)")
    sorted_rows = f"{padded} ORDER BY {write_ascending(*key_aliases)}"
    # Without the barrier, the optimizer would remove the padding before the sort.
    is_fit = compat.write_optimization_barrier("NOT is_padding")
    return f"FROM (SELECT *, {is_fit} AS is_fit FROM ({sorted_rows})) WHERE is_fit"
