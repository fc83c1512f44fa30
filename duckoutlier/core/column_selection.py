"""Selects the columns that a call uses, and assigns their roles."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from duckoutlier.core.columns import (
    Column,
    ColumnKind,
    find_column_indices,
    index_columns_by_name,
    normalize_name,
)
from duckoutlier.core.declared_roles import find_declared_roles, takes_roles
from duckoutlier.core.method import Method
from duckoutlier.core.text_format import TextFormat
from duckoutlier.errors import InputError, format_suggestion

MAX_COLUMN_COUNT = 1000
# Every scan for a sample reads these columns, and a table's keys are nearly always among the first.
MAX_IDENTIFYING_COLUMNS = 16
UNNAMED_COLUMN_PATTERN = re.compile(r"(column|C)\d+")
_IDENTIFIER_NAME_PATTERN = re.compile(r"(?i:(.*[\W_])?(id|key)|id[\W_].*)|.*[a-z0-9](Id|ID|Key)")
_ROW_INDEX_NAME_PATTERN = re.compile(r"(?i:unnamed: 0|__index_level_\d+__)")
_KIND_NOUNS = {
    ColumnKind.NUMBER: "number",
    ColumnKind.CATEGORY: "text",
    ColumnKind.TIME: "date",
    ColumnKind.TIME_OF_DAY: "clock time",
}
_MAX_LISTED_COLUMN_COUNT = 12


class ColumnSelection(NamedTuple):
    """The roles of a source's columns. Each index refers to the source."""

    used_indices: list[int]
    """The columns that the method reads. The response, if there is one, is the last."""
    key_indices: list[int]
    """The columns of `group_by`."""
    candidate_indices: list[int]
    """The columns whose text may be parsed as numbers or times. An identifier is among them only
    if the call names it."""
    error_message: str | None
    """Why the columns cannot be used, or None. It is returned instead of raised, since the caller
    may give a more specific message from a file's values."""
    factor_indices: Collection[int] = ()
    identifying_indices: Sequence[int] = ()
    """The identifiers, times and texts, used or not, that may distinguish the rows."""
    roles: Mapping[int, str] = {}
    """The roles that the call declares for the used columns."""


def select_method_columns(
    method: Method, columns: Sequence[Column], arguments: Mapping[str, Any]
) -> ColumnSelection:
    """Resolve the column options of a call of `method`, including `roles` if it has that option."""
    roles = find_declared_roles(method, columns, arguments) if takes_roles(method) else None
    return select_columns(columns, arguments, method.kinds, method.takes_factors, roles)


def select_columns(
    columns: Sequence[Column],
    arguments: Mapping[str, Any],
    kinds: Collection[ColumnKind] = (ColumnKind.NUMBER,),
    takes_factors: bool = False,
    roles: Mapping[int, str] | None = None,
) -> ColumnSelection:
    """Resolve the column options of a call.

    Args:
        columns: The columns of the source.
        arguments: The call's `group_by`, `exclude`, `columns`, `response` and `categorical`.
        kinds: The column kinds that the method reads.
        takes_factors: Whether the named categorical columns, and the numeric codes in
            `categorical`, are factors. A response then needs no predictors.
        roles: The declared roles by column index, or None for a method without roles. A method
            with roles reads identifiers too, except those that only number the rows.
    """
    key_indices, excluded, named, response, categorical = (
        find_column_indices(columns, option, arguments.get(option))
        for option in ("group_by", "exclude", "columns", "response", "categorical")
    )
    if conflicts := set(key_indices) & {*named, *response, *categorical}:
        name = columns[min(conflicts)].name
        raise InputError(f'"{name}" is in group_by, so it cannot be measured too')
    has_empty_list = arguments.get("columns") == []
    allows_no_predictors = takes_factors and bool(response)
    if has_empty_list and not (allows_no_predictors or categorical):
        raise InputError("columns is empty. Name some columns, or leave it out to use all columns")
    if len(response) > 1:
        raise InputError(f"response must be one column, not {arguments['response']!r}")
    if response and response[0] in categorical:
        name = columns[response[0]].name
        raise InputError(f'"{name}" is the response, so it cannot be categorical')

    if named or has_empty_list:
        candidates = predictors = list(dict.fromkeys([*named, *categorical]))
    else:
        declared = {*categorical, *(roles or ())}
        is_skipped = is_identifier if roles is None else is_row_key
        all_indices = range(len(columns))
        candidates = [i for i in all_indices if i in declared or not is_identifier(columns, i)]
        predictors = [
            i
            for i in all_indices
            if i in declared or (columns[i].kind in kinds and not is_skipped(columns, i))
        ]
    omitted = {*key_indices, *excluded, *response}
    candidates = [i for i in candidates if i not in omitted and i not in categorical] + response
    predictors = [i for i in predictors if i not in omitted]
    used_indices = predictors + response
    if len(used_indices) > MAX_COLUMN_COUNT:
        raise InputError(
            f"{len(used_indices):,} columns are more than the limit of {MAX_COLUMN_COUNT:,}. "
            "Narrow them with columns or exclude"
        )

    factor_indices = set()
    if takes_factors:
        factor_indices = {i for i in predictors if _is_factor(columns[i], i in categorical)}
    unreadable = [
        i for i in used_indices if columns[i].kind not in kinds and i not in factor_indices
    ]
    error_message = None
    if unreadable:
        error_message = _describe_wrong_kind(columns, unreadable[0], kinds, response, takes_factors)
    elif not (predictors or allows_no_predictors):
        error_message = _describe_no_usable_columns(columns, kinds)

    ignored = {*key_indices, *excluded}
    identifying = [
        i for i in range(len(columns)) if i not in ignored and _may_identify_rows(columns, i)
    ]
    return ColumnSelection(
        used_indices,
        key_indices,
        candidates,
        error_message,
        factor_indices,
        identifying[:MAX_IDENTIFYING_COLUMNS],
        {i: role for i, role in (roles or {}).items() if i in used_indices},
    )


def _is_factor(column: Column, is_declared_categorical: bool) -> bool:
    return column.kind is ColumnKind.CATEGORY or (
        is_declared_categorical and column.kind is ColumnKind.NUMBER
    )


def _describe_wrong_kind(
    columns: Sequence[Column],
    index: int,
    kinds: Collection[ColumnKind],
    response_indices: Collection[int],
    takes_factors: bool,
) -> str:
    """Return the error message for the column at `index`, whose kind is not among `kinds`."""
    column = columns[index]
    nouns = " or ".join(_KIND_NOUNS[kind] for kind in kinds)
    message = f'column "{column.name}" is {column.type}, not a {nouns}.'
    if takes_factors and index not in response_indices:
        return f"{message} Cast it to a number, or to text to give each value a coefficient"
    alternatives = [
        other.name
        for j, other in enumerate(columns)
        if other.kind in kinds and j not in response_indices
    ]
    return message + format_suggestion(column.name, alternatives)


def _may_identify_rows(columns: Sequence[Column], index: int) -> bool:
    column = columns[index]
    if column.kind is ColumnKind.NUMBER:
        return is_identifier(columns, index)
    return column.kind in (ColumnKind.CATEGORY, ColumnKind.TIME) or column.type == "UUID"


def find_model_column_indices(
    columns: Sequence[Column], model_columns: Sequence[Column]
) -> list[int]:
    """Return the index in the source's `columns` of each column that a stored model reads."""
    indices = index_columns_by_name(columns)
    for model_column in model_columns:
        name, kind = model_column.name, model_column.kind
        if normalize_name(name) not in indices:
            suggestion = format_suggestion(
                name, (other.name for other in columns if other.kind is kind)
            )
            raise InputError(
                f'the model needs a column "{name}", which the source lacks.{suggestion}'
            )
        column = columns[indices[normalize_name(name)]]
        if column.kind is not kind:
            noun = _KIND_NOUNS[kind or ColumnKind.NUMBER]
            raise InputError(
                f'the model needs {noun}s in column "{column.name}", which is {column.type}'
            )
    return [indices[normalize_name(model_column.name)] for model_column in model_columns]


def apply_model_formats(columns: Sequence[Column], model_columns: Sequence[Column]) -> list[Column]:
    """Return a source's `columns`, with each text column read as the model's column of its name."""
    columns_by_name = {normalize_name(column.name): column for column in model_columns}
    formatted_columns = []
    for column in columns:
        model_column = columns_by_name.get(normalize_name(column.name))
        formatted_columns.append(
            column if model_column is None else _apply_model_format(column, model_column)
        )
    return formatted_columns


def _apply_model_format(column: Column, model_column: Column) -> Column:
    if model_column.kind is ColumnKind.CATEGORY:
        if column.type == "BIGINT" and column.text_format:  # A file's code, such as store 10.
            return replace(column, deferred_kind=ColumnKind.CATEGORY)
        return replace(column, text_format=None) if column.is_text else column
    if model_column.kind is ColumnKind.TIME_OF_DAY:
        return column
    text_format = choose_model_format(column.text_format, model_column)
    if column.type == "VARCHAR" and text_format.is_determined:
        return replace(column, text_format=text_format)
    if column.text_format and column.text_format.decimal_mark != text_format.decimal_mark:
        raise InputError(
            f'column "{column.name}" was read with another decimal mark than the model\'s. '
            "Store the models in a table or a file, so that they can be read first"
        )
    if not text_format.is_determined:
        raise InputError(
            f'the cells of column "{column.name}" have two readings, and the model does not tell '
            "which is meant. Convert the column, or read the file in a CTE with read_csv"
        )
    return column


def choose_model_format(source_format: TextFormat | None, model_column: Column) -> TextFormat:
    """Return the format in which a column is read for a stored model: its own where its cells
    decide it, and otherwise the one in which the model's column was read."""
    stored_format, is_number = model_column.text_format, model_column.kind is ColumnKind.NUMBER
    if source_format is None or source_format.is_number != is_number:
        return stored_format or TextFormat("DOUBLE" if is_number else "TIMESTAMP")
    if stored_format is None:
        return source_format
    if source_format.is_ambiguous and stored_format.type == "DOUBLE":
        source_format = source_format._replace(
            decimal_mark=stored_format.decimal_mark, decimal_count=stored_format.decimal_count
        )
    if not source_format.date_order and stored_format.date_order != "ymd":
        source_format = source_format._replace(date_order=stored_format.date_order)
    return source_format.add_marker_digests(stored_format.marker_digests)


def is_identifier(columns: Sequence[Column], index: int) -> bool:
    """Return whether the column at `index` is an identifier or a row index, going by its name."""
    column = columns[index]
    has_identifier_name = bool(_IDENTIFIER_NAME_PATTERN.fullmatch(column.name))
    return is_row_index(columns, index) or (has_identifier_name and not column.is_fractional)


def is_row_index(columns: Sequence[Column], index: int) -> bool:
    """Return whether the column at `index` is the exported index of a data frame."""
    column = columns[index]
    if column.is_fractional:
        return False
    # An exported row index is an unnamed first column (column0 or C0) followed by a named one. In a
    # file without a header all columns are unnamed, and none is a row index.
    is_unnamed = [bool(UNNAMED_COLUMN_PATTERN.fullmatch(other.name)) for other in columns[:2]]
    if index == 0 and is_unnamed == [True, False] and not column.name.strip("columnC0"):
        return True
    return bool(_ROW_INDEX_NAME_PATTERN.fullmatch(column.name))


def is_row_key(columns: Sequence[Column], index: int) -> bool:
    """Return whether the column at `index` only numbers the rows.

    It is then a row index, or a numeric identifier that comes first or is named `id` or `key`. Any
    other identifier may repeat or have a format, and so can be checked.
    """
    column = columns[index]
    is_primary = index == 0 or normalize_name(column.name) in ("id", "key")
    is_numeric = column.storage_kind is ColumnKind.NUMBER
    return is_row_index(columns, index) or (
        is_primary and is_numeric and is_identifier(columns, index)
    )


def _describe_no_usable_columns(columns: Sequence[Column], kinds: Collection[ColumnKind]) -> str:
    entries = [f'"{column.name}" {column.type}' for column in columns[:_MAX_LISTED_COLUMN_COUNT]]
    if len(columns) > _MAX_LISTED_COLUMN_COUNT:
        entries.append("...")
    noun, skipped = "numeric column", "identifiers"
    if ColumnKind.CATEGORY in kinds:
        noun, skipped = "column", "row numbers, unsupported types"
    return (
        f"there is no {noun} to use: {skipped}, group columns and excluded columns do "
        f"not count. The source has {', '.join(entries)}"
    )
