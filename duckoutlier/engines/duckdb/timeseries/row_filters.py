"""SQL that computes an incident's `row_filter`, which is itself SQL over the user's table."""

from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.duckdb.timeseries.time_column import TimeColumn
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier, quote_string

# So many rows decide whether a plain cast reads a text column's times as our parser does.
SAMPLE_ROW_COUNT = 2048


def write_row_filter(table: DuckTable, time: TimeColumn) -> str:
    """Return SQL over the group keys, `segment_filter`, `started_at` and `recovered_at`."""
    conditions = []
    for index in table.key_indices:
        name = quote_identifier(table.columns[index].name)
        equality = f"{quote_string(f'{name} = ')} || {_write_quoting(f'result.k{index}')}"
        conditions.append(f"coalesce({equality}, {quote_string(f'{name} IS NULL')})")
    time_text = _write_time_text(table, time)
    conditions += [
        "segment_filter",
        f"{time_text} || ' >= ' || {_write_quoting('started_at')}",
        f"{time_text} || ' < ' || {_write_quoting('recovered_at')}",
    ]
    return f"concat_ws(' AND ', {join_commas(conditions)})"


def _write_quoting(value_sql: str) -> str:
    """Return SQL that turns a value into a string literal, and NULL into NULL."""
    return f"'''' || replace(CAST({value_sql} AS VARCHAR), '''', '''''') || ''''"


def _write_time_text(table: DuckTable, time: TimeColumn) -> str:
    """Return SQL for the text of the expression that gives a row's time."""
    name = quote_identifier(table.columns[time.column_index].name)
    cast_text = quote_string(time.write_conversion(name))
    if not time.column.is_parsed:
        return cast_text
    index = time.column_index
    agrees = f"{time.write_conversion(f'c{index}')} IS NOT DISTINCT FROM {table.write_time(index)}"
    # The column's format may only be known while the query runs.
    before, after = table.write_time_from_text(index, name, "\0").split("\0")
    format_literal = _write_quoting(table.write_column_json(index))
    parse_text = f"{quote_string(before)} || {format_literal} || {quote_string(after)}"
    sample = f"(FROM {table.renamed_source} LIMIT {SAMPLE_ROW_COUNT})"
    return f"if((SELECT bool_and({agrees}) FROM {sample}), {cast_text}, {parse_text})"
