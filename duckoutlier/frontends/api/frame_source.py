"""Conversion of a pandas, Polars or Arrow frame to the source relation of a function call."""

import re
from collections.abc import Collection, Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.columns import Column, ColumnKind
from duckoutlier.core.declared_roles import find_declared_roles
from duckoutlier.core.options import normalize_options
from duckoutlier.core.text_format import TextFormat
from duckoutlier.engines.duckdb.in_memory import FrameNumbers
from duckoutlier.engines.duckdb.source import FrameInfo
from duckoutlier.engines.duckdb.text_columns import write_parse_call
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier
from duckoutlier.errors import InputError
from duckoutlier.io import frames, pandas_frames, totals
from duckoutlier.io.column_versions import ChosenColumn, ModelColumns, choose_columns
from duckoutlier.io.fields import Field, RawColumn, infer_fields
from duckoutlier.io.options import ReadOptions
from duckoutlier.io.relation import get_relation_columns
from duckoutlier.methods import get_method
from duckoutlier.numerics import Array
from duckoutlier.parsing.inference import SCREENING_ROW_COUNT, FormatHints, may_have_format
from duckoutlier.parsing.lossless_casts import TypedValues

_COLUMN_OPTIONS = (
    "columns",
    "exclude",
    "group_by",
    "response",
    "only",
    "time",
    "categorical",
    "segments",
    "key_columns",
)


class FrameSource(NamedTuple):
    relation: duckdb.DuckDBPyRelation
    name: str
    """The name by which the query refers to `relation`. It can encode a `FrameInfo`."""
    arguments: Mapping[str, Any]
    """The call's arguments, with column labels replaced by DuckDB's column names."""
    numeric_columns: FrameNumbers | None = None
    """Direct access to the frame's numbers, if `relation` holds exactly the frame's contents."""
    text_formats: Mapping[int, TextFormat] = {}


def prepare_frame_source(
    frame: Any, con: duckdb.DuckDBPyConnection, method: str, arguments: Mapping[str, Any]
) -> FrameSource:
    """Wrap `frame` in a relation, parse its text columns and find its rows of totals.

    An Arrow stream or dataset is wrapped as is, without inspecting its rows.
    """
    if frames.is_polars(frame):
        frame = frame.lazy().collect()
    labels_by_option = {
        option: _to_list(arguments[option])
        for option in _COLUMN_OPTIONS
        if arguments.get(option) is not None
    }

    # The screening rows are the first rows, which suggest the text formats, and the last row,
    # which may hold totals.
    casts: dict[int, str] = {}
    index_ends_in_total = False
    if frames.is_pandas(frame):
        requested_labels = [label for labels in labels_by_option.values() for label in labels]
        if index_keys := _list_unmeasured_index_keys(frame, labels_by_option, arguments):
            labels_by_option["exclude"] = [*labels_by_option.get("exclude", []), *index_keys]
        frame, casts = pandas_frames.prepare_pandas_frame(frame, requested_labels)
        column_labels = list(frame.columns)
        relation = con.from_df(frame)
        screening_relation = con.from_df(frame.iloc[_list_screening_rows(len(frame))])
        index_ends_in_total = bool(
            len(frame) and re.fullmatch(totals.TOTAL_LABEL_PATTERN, str(frame.index[-1]))
        )
    else:
        frame = frame.to_arrow() if hasattr(frame, "to_arrow") else frame
        if not isinstance(frame, pa.Table):
            return FrameSource(_wrap_arrow_stream(frame, con), "input", arguments)
        column_labels = frame.column_names
        relation = con.from_arrow(frame)
        head_row_count = max(len(_list_screening_rows(len(frame))) - 1, 0)
        screening_relation = con.from_arrow(
            pa.concat_tables([frame[:head_row_count], frame[len(frame) - 1 :]])
        )

    arguments = {**arguments, **_translate_labels(labels_by_option, column_labels, relation)}
    if isinstance(roles := arguments.get("roles"), Mapping):
        names = _list_column_names(roles, column_labels, relation)
        arguments["roles"] = dict(zip(names, roles.values(), strict=True))
    original_columns = get_relation_columns(relation)
    if casts:
        relation = cast_columns(relation, casts)
        screening_relation = cast_columns(screening_relation, casts)

    screening_rows = _fetch_numbers_and_texts(screening_relation)
    declaration = get_method(method, include_all_functions=True)
    declared_roles = find_declared_roles(
        declaration, original_columns, normalize_options(arguments)
    )
    fields = _infer_fields(relation, screening_rows, declared_roles)
    total_rows = totals.find_total_rows(
        screening_rows,
        partial(_fetch_numbers_and_texts, relation),
        [field.inference.text_format for field in fields],
        index_ends_in_total,
    )

    reader = ModelColumns() if arguments.get("models") else declaration
    chosen_columns = choose_columns(
        fields, reader, normalize_options(arguments), ReadOptions(for_file=False)
    )
    if any(isinstance(version, TextFormat) for _, version in chosen_columns):
        relation = relation.select(join_commas(map(_write_select_item, chosen_columns)))
    text_formats = {
        index: column.text_format
        for index, (column, _) in enumerate(chosen_columns)
        if column.text_format is not None
    }

    is_unchanged = (
        not (total_rows or text_formats) and get_relation_columns(relation) == original_columns
    )
    numeric_columns = None
    if is_unchanged:
        numeric_columns = FrameNumbers(len(frame), partial(_read_numeric_column, frame))
    name = FrameInfo(len(frame), total_rows, text_formats).to_name()
    return FrameSource(relation, name, arguments, numeric_columns, text_formats)


def _list_unmeasured_index_keys(
    frame: Any, labels_by_option: Mapping[str, list[Any]], arguments: Mapping[str, Any]
) -> list[Any]:
    """Return the index levels that only `key_columns` adds, and that a fit must leave out."""
    if "columns" in labels_by_option or arguments.get("models") is not None:
        return []
    return [
        label
        for label in labels_by_option.get("key_columns", [])
        if label in frame.index.names
        and label not in frame.columns
        and label not in labels_by_option.get("group_by", [])
    ]


def _translate_labels(
    labels_by_option: Mapping[str, list[Any]],
    column_labels: list[Any],
    relation: duckdb.DuckDBPyRelation,
) -> dict[str, Any]:
    """Replace the frame's column labels in each option with the names that `relation` uses."""
    translated = {}
    for option, labels in labels_by_option.items():
        names = _list_column_names(labels, column_labels, relation)
        translated[option] = names[0] if len(names) == 1 else names
    return translated


def _list_column_names(
    labels: Iterable[Any], column_labels: list[Any], relation: duckdb.DuckDBPyRelation
) -> list[Any]:
    """Return the name in `relation` of each of the `labels`. An unknown label is kept.

    DuckDB renames a column whose label is a number, or differs from another only in letter case.
    """
    # Reversing makes the first of several columns with the same label take precedence.
    name_by_label = dict(zip(reversed(column_labels), reversed(relation.columns), strict=True))
    return [name_by_label.get(label, label) for label in labels]


def _read_numeric_column(frame: Any, column_index: int) -> Array:
    if frames.is_pandas(frame):
        return frame.iloc[:, column_index].to_numpy(float, na_value=np.nan)
    return arrow.to_numpy(frame[column_index].cast(pa.float64(), safe=False))


def _to_list(labels: Any) -> list[Any]:
    is_collection = isinstance(labels, Iterable) and not isinstance(labels, str)
    return list(labels) if is_collection else [labels]


def _list_screening_rows(row_count: int) -> list[int]:
    """Return the indices of the first `SCREENING_ROW_COUNT` rows and of the last row."""
    if not row_count:
        return []
    return [*range(min(row_count - 1, SCREENING_ROW_COUNT)), row_count - 1]


def _wrap_arrow_stream(data: Any, con: duckdb.DuckDBPyConnection) -> duckdb.DuckDBPyRelation:
    if hasattr(data, "__arrow_c_stream__") or hasattr(data, "scanner"):
        return con.from_arrow(data)
    raise InputError(
        "data must be a pandas, Polars or Arrow frame, a DuckDB relation, a path or a table's "
        f"name, not {type(data).__name__}"
    )


def cast_columns(
    relation: duckdb.DuckDBPyRelation, casts: Mapping[int, str]
) -> duckdb.DuckDBPyRelation:
    """Cast the columns in `casts`, which maps a column index to a SQL type."""
    select_items = (
        f"{name}::{casts[index]} AS {name}" if index in casts else name
        for index, name in enumerate(map(quote_identifier, relation.columns))
    )
    return relation.select(join_commas(select_items))


def _fetch_numbers_and_texts(relation: duckdb.DuckDBPyRelation) -> pa.Table:
    """Fetch numeric columns as DOUBLE and text as VARCHAR. Other columns keep only their NULLs."""

    def write_cell(position: int, column: Column) -> str:
        if column.kind is ColumnKind.NUMBER:
            return f"#{position}::DOUBLE"
        return f"#{position}::VARCHAR" if column.is_text else f"nullif(#{position} IS NULL, TRUE)"

    columns = get_relation_columns(relation)
    cells = (write_cell(position, column) for position, column in enumerate(columns, 1))
    return _cast_string_views(relation.select(join_commas(cells)).to_arrow_table())


def _cast_string_views(table: pa.Table) -> pa.Table:
    """Cast string views, which DuckDB returns under some connection settings, to large strings."""
    columns = [
        column.cast(pa.large_string()) if pa.types.is_string_view(column.type) else column
        for column in table.columns
    ]
    return pa.Table.from_arrays(columns, table.column_names)


def _infer_fields(
    relation: duckdb.DuckDBPyRelation, screening_rows: pa.Table, declared_indices: Collection[int]
) -> list[Field]:
    """Infer the format of each text column that may hold numbers or times.

    A column is read in full only if its `screening_rows` suggest a format, or if it is among the
    `declared_indices`, which have a role. The fields of all other columns have no values.
    """
    columns = get_relation_columns(relation)
    fields = []
    for column in columns:
        raw_column = RawColumn(column.name, TypedValues(column.type, None), None, True, True)
        fields.append(Field(raw_column, raw_column.values))
    candidate_indices = [
        j
        for j, column in enumerate(columns)
        if column.type == "VARCHAR"
        and (j in declared_indices or may_have_format(screening_rows[j]))
    ]
    if not candidate_indices:
        return fields
    candidates = relation.select(join_commas(f"#{j + 1}" for j in candidate_indices))
    text_columns = _fetch_numbers_and_texts(candidates).columns
    raw_columns = [
        fields[j].raw._replace(values=TypedValues("VARCHAR", texts))
        for j, texts in zip(candidate_indices, text_columns, strict=True)
    ]
    for j, field in zip(candidate_indices, infer_fields(raw_columns, FormatHints()), strict=True):
        fields[j] = field
    return fields


def _write_select_item(chosen: ChosenColumn) -> str:
    """Return the SELECT item for a column, which parses it if it is text with a known format."""
    name = quote_identifier(chosen.column.name)
    if not isinstance(chosen.version, TextFormat):
        return name
    value = write_parse_call(name, chosen.column)
    if chosen.column.type == "BIGINT":
        # The parser returns a DOUBLE, which would round integers above 2**53.
        value = f"coalesce(TRY_CAST({name} AS BIGINT), {value}::BIGINT)"
    return f"{value} AS {name}"
