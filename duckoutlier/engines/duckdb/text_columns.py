"""Inferring, inside the query, which text columns of a table hold numbers or times.

No row can be read while a statement is bound. So the query itself screens the first rows, counts
the texts of the columns that pass, and has a UDF infer their formats.
"""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.column_selection import select_columns
from duckoutlier.core.columns import (
    Column,
    ColumnKind,
    find_column_indices,
    index_columns_by_name,
    normalize_name,
)
from duckoutlier.core.method import Method
from duckoutlier.core.text_format import TextFormat
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_case
from duckoutlier.errors import InputError
from duckoutlier.parsing.cells import describe_invalid_cell, parse_cells
from duckoutlier.parsing.inference import (
    MAX_DISTINCT_COUNT,
    SCREENING_ROW_COUNT,
    ValueCounts,
    may_have_format,
)
from duckoutlier.parsing.table_columns import infer_deferred_columns


def defer_text_columns(
    columns: Sequence[Column], method: Method, arguments: Mapping[str, Any]
) -> tuple[Column, ...]:
    """Return `columns` with a `deferred_kind` for each text column that the call may parse.

    `outliers` reads any kind of column, so all its text columns are examined. The SQL of the other
    methods depends on the number of numeric columns, so they parse only the ones that the call
    names.
    """
    kinds: dict[int, ColumnKind] = {}
    if ColumnKind.CATEGORY not in method.kinds:
        options = ["response"] if method.takes_factors else ["response", "columns"]
        for option in options:
            kinds |= dict.fromkeys(
                find_column_indices(columns, option, arguments.get(option)), ColumnKind.NUMBER
            )
    elif "time" not in method.parameter_names:
        kinds |= dict.fromkeys(
            select_columns(columns, arguments, method.kinds).used_indices, ColumnKind.CATEGORY
        )
    if "time" in method.parameter_names:
        # Any other value of `time`, such as the path of a STRUCT field, is resolved later.
        time_name = normalize_name(str(arguments.get("time") or ""))
        if (time_index := index_columns_by_name(columns).get(time_name)) is not None:
            kinds[time_index] = ColumnKind.TIME
    return tuple(
        replace(column, deferred_kind=kinds.get(index)) if column.type == "VARCHAR" else column
        for index, column in enumerate(columns)
    )


def add_format_inference(builder: QueryBuilder, rows: str, columns: Mapping[int, Column]) -> str:
    """Add the CTEs that infer formats. Return SQL for the list of the resolved `columns` as JSON.

    Args:
        builder: Receives the CTEs.
        rows: A FROM item whose columns are named c0, c1, and so on.
        columns: The columns that have a `deferred_kind`, by index.
    """
    aliases = [f"c{index}" for index in columns]
    first_rows = f"(SELECT {join_commas(aliases)} FROM {rows} LIMIT {SCREENING_ROW_COUNT})"
    samples = join_commas(f"list({alias})" for alias in aliases)
    screened = builder.add_materialized_cte(
        "screened",
        f"SELECT duckoutlier_screen_texts([{samples}]) AS is_candidate FROM {first_rows}",
    )
    # Texts are compared as bytes, so that no collation merges different ones.
    texts = join_commas(
        write_case(f"is_candidate[{subscript}]", f"encode({alias})")
        for subscript, alias in enumerate(aliases, 1)
    )
    # If no column is a candidate, one side of the cross product is empty and `rows` is not scanned.
    cells = (
        f"SELECT unnest(range({len(aliases)})) AS slot, unnest([{texts}]) AS text "
        f"FROM {rows}, (FROM {screened} WHERE list_contains(is_candidate, TRUE))"
    )
    counts = f"SELECT slot, text, count(*) AS n FROM ({cells}) WHERE text IS NOT NULL GROUP BY 1, 2"
    # The text's hash breaks ties between equal counts reproducibly.
    most_frequent = (
        "SELECT slot, max_by({text: text, n: n}, (n << 24) + (hash(text) >> 40)::BIGINT, "
        f"{MAX_DISTINCT_COUNT}) AS counts FROM ({counts}) GROUP BY slot"
    )
    columns_json = quote_string(json.dumps([column.to_json_data() for column in columns.values()]))
    udf_call = f"duckoutlier_infer_formats({columns_json}, list(slot), list(counts))"
    inferred = builder.add_materialized_cte(
        "inferred", f"SELECT {udf_call} AS inference FROM ({most_frequent})"
    )
    resolved = write_case(
        "inference.error_message IS NULL", "inference.columns", "error(inference.error_message)"
    )
    return f"(SELECT {resolved} FROM {inferred})"


def _serialize_column(column: Column) -> str:
    return json.dumps(column.to_json_data())


def write_column_json(column: Column) -> str:
    """Return the SQL literal in which the UDFs of this module take `column`."""
    return quote_string(_serialize_column(column))


def write_parse_call(text_sql: str, column: Column) -> str:
    """Return SQL that parses `text_sql` with the text format of `column`."""
    return f"duckoutlier_parse_texts({text_sql}, {write_column_json(column)})"


def _screen_texts(samples: Any) -> pa.Array:
    """Return one list that says for each column whether it may have a format. This is a UDF.

    Args:
        samples: One list, which holds for each column the list of its first cells.
    """
    is_candidate = []
    for sample in samples[0].values:
        texts = pa.nulls(0) if sample.values is None else sample.values
        is_candidate.append(may_have_format(texts.cast(pa.large_string())))
    return arrow.make_list_array(
        arrow.from_booleans(np.array(is_candidate)), np.array([len(is_candidate)])
    )


def _infer_formats(columns_json: Any, slots: Any, counts: Any) -> pa.Array:
    """Return one STRUCT with the resolved columns as JSON, and any error message. This is a UDF.

    Args:
        columns_json: The deferred columns.
        slots: One list of the indices, among those columns, of the ones that passed screening.
        counts: One list, which holds for each of `slots` the most frequent texts and their counts.
    """
    columns = list(map(Column.from_json_data, json.loads(columns_json[0].as_py())))
    value_counts = {}
    for slot, entries in zip(slots[0].as_py() or (), counts[0].values or (), strict=True):
        texts, cell_counts = entries.values.flatten()
        texts = texts.cast(pa.large_binary()).cast(pa.large_string())
        value_counts[slot] = ValueCounts(texts, arrow.to_numpy(cell_counts, np.int64))
    error_message = None
    try:
        columns = infer_deferred_columns(columns, value_counts)
    except InputError as error:
        error_message = str(error)
    resolved = arrow.from_strings(list(map(_serialize_column, columns)))
    return arrow.make_struct_array(
        error_message=arrow.from_strings([error_message]),
        columns=arrow.make_list_array(resolved, np.array([len(columns)])),
    )


def _parse_texts(texts: Any, column_json: Any) -> pa.Array:
    """Return each text's number, or its seconds since 1970, or NULL. This is a UDF."""
    texts = arrow.combine_chunks(texts).cast(pa.large_string())
    values = parse_cells(texts, _get_text_format(column_json[0].as_py())).values
    return arrow.from_numpy(values, ~np.isnan(values))


def _describe_invalid_texts(texts: Any, column_json: Any) -> pa.Array:
    """Return the reason for each text that does not parse, and NULL for others. This is a UDF."""
    name, *_ = json.loads(column_json[0].as_py())
    text_format = _get_text_format(column_json[0].as_py())
    texts = arrow.combine_chunks(texts).cast(pa.large_string())
    cells = zip(texts.to_pylist(), parse_cells(texts, text_format).is_invalid, strict=True)
    return arrow.from_strings(
        [
            describe_invalid_cell(name, text, text_format) if is_invalid else None
            for text, is_invalid in cells
        ]
    )


@lru_cache(maxsize=64)
def _get_text_format(column_json: str) -> TextFormat:
    text_format = Column.from_json_data(json.loads(column_json)).text_format
    assert text_format is not None
    return text_format


UDFS: dict[str, tuple[Callable[..., pa.Array], str]] = {
    "screen_texts": (_screen_texts, "BOOLEAN[]"),
    "infer_formats": (_infer_formats, "STRUCT(error_message VARCHAR, columns VARCHAR[])"),
    "parse_texts": (_parse_texts, "DOUBLE"),
    "describe_invalid_texts": (_describe_invalid_texts, "VARCHAR"),
}
