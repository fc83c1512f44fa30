"""Reading a result's text columns as the numbers or times that a method measured in them."""

from collections.abc import Sequence
from dataclasses import replace

import duckdb
import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.columns import COARSE_TIMESTAMPS, TIME_KINDS, Column, ColumnKind
from duckoutlier.core.text_format import ZONED_TIMESTAMP
from duckoutlier.engines.duckdb.text_columns import write_parse_call
from duckoutlier.engines.duckdb.timeseries.time_column import TimeColumn
from duckoutlier.engines.sql.quoting import quote_identifier
from duckoutlier.parsing.inference import (
    MAX_DISTINCT_COUNT,
    SCREENING_ROW_COUNT,
    ValueCounts,
    may_have_format,
)
from duckoutlier.parsing.table_columns import infer_deferred_columns


def resolve_deferred_columns(
    relation: duckdb.DuckDBPyRelation, columns: Sequence[Column]
) -> list[Column]:
    """Return `columns` with the formats that a query on `relation` infers while it runs."""
    indices = [i for i, column in enumerate(columns) if column.deferred_kind]
    value_counts = {}
    for slot, i in enumerate(indices):
        texts = relation.select(f"{quote_identifier(columns[i].name)} AS text")
        first_texts = texts.limit(SCREENING_ROW_COUNT).to_arrow_table()[0]
        if columns[i].forced_kind or may_have_format(first_texts):
            value_counts[slot] = count_texts(texts)
    resolved = infer_deferred_columns([columns[i] for i in indices], value_counts)
    resolved_by_index = dict(zip(indices, resolved, strict=True))
    return [
        replace(resolved_by_index.get(i, column), deferred_kind=None)
        for i, column in enumerate(columns)
    ]


def count_texts(texts: duckdb.DuckDBPyRelation) -> ValueCounts:
    """Count the most frequent values of a relation whose one column is named `text`."""
    counts = texts.aggregate("text, count(*) AS n").order("n DESC, hash(text)")
    distinct_texts, cell_counts = counts.limit(MAX_DISTINCT_COUNT).to_arrow_table().columns
    return ValueCounts(
        arrow.combine_chunks(distinct_texts).cast(pa.large_string()),
        arrow.to_numpy(cell_counts, np.int64),
    )


def write_numeric_value(cell_sql: str, column: Column) -> str:
    """Return SQL for a cell as a DOUBLE: seconds for a time, and NULL for a category."""
    if column.is_parsed:
        return write_parse_call(cell_sql, column)
    if column.kind is ColumnKind.NUMBER:
        return f"{cell_sql}::DOUBLE"
    if column.kind not in TIME_KINDS:
        return "NULL::DOUBLE"
    if column.type in COARSE_TIMESTAMPS:
        return f"epoch({cell_sql}::TIMESTAMP)"
    return f"epoch({cell_sql})"


def write_wall_seconds(cell_sql: str, time: TimeColumn) -> str:
    """Return SQL for a time's seconds since 1970 on the connection's local clock."""
    if time.column.is_parsed:
        seconds = write_parse_call(cell_sql, time.column)
        is_zoned = time.time_type == ZONED_TIMESTAMP
        return f"epoch(to_timestamp({seconds})::TIMESTAMP)" if is_zoned else seconds
    return f"epoch({time.write_conversion(cell_sql)}::TIMESTAMP)"
