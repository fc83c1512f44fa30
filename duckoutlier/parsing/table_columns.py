"""Formats for a database table's text columns, from the counts of their texts."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from duckoutlier.core.column_selection import select_method_columns
from duckoutlier.core.columns import (
    Column,
    ColumnKind,
    find_column_indices,
    index_columns_by_name,
    normalize_name,
)
from duckoutlier.core.declared_roles import TEXT_KIND_BY_ROLE
from duckoutlier.core.method import Method
from duckoutlier.core.text_format import TextFormat
from duckoutlier.errors import InputError
from duckoutlier.parsing.inference import (
    FormatHints,
    FormatInference,
    ValueCounts,
    describe_ambiguity,
    describe_markers,
    find_revised_marks,
    infer_column_format,
)

logger = logging.getLogger(__name__)


def defer_text_columns(
    columns: Sequence[Column], method: Method, arguments: Mapping[str, Any]
) -> tuple[Column, ...]:
    """Return `columns` with a `deferred_kind` for each text column that the call may parse.

    `outliers` reads any kind of column, so its text columns are examined unless their role or an
    identifier's name keeps them text. The SQL of the other methods depends on the number of
    numeric columns, so they parse only the ones that the call names.
    """
    kinds: dict[int, ColumnKind] = {}
    forced_kinds: dict[int, ColumnKind] = {}
    if ColumnKind.CATEGORY not in method.kinds:
        options = ["response"] if method.takes_factors else ["response", "columns"]
        for option in options:
            kinds |= dict.fromkeys(
                find_column_indices(columns, option, arguments.get(option)), ColumnKind.NUMBER
            )
    elif "time" not in method.parameter_names:
        selection = select_method_columns(method, columns, arguments)
        kinds |= dict.fromkeys(selection.candidate_indices, ColumnKind.CATEGORY)
        for index, role in selection.roles.items():
            if TEXT_KIND_BY_ROLE[role] is ColumnKind.CATEGORY:
                del kinds[index]
            else:
                forced_kinds[index] = TEXT_KIND_BY_ROLE[role]
    if "time" in method.parameter_names:
        # Any other value of `time`, such as the path of a STRUCT field, is resolved later.
        time_name = normalize_name(str(arguments.get("time") or ""))
        if (time_index := index_columns_by_name(columns).get(time_name)) is not None:
            kinds[time_index] = ColumnKind.TIME
    return tuple(
        replace(column, deferred_kind=kinds.get(index), forced_kind=forced_kinds.get(index))
        if column.type == "VARCHAR"
        else column
        for index, column in enumerate(columns)
    )


def infer_deferred_columns(
    columns: Sequence[Column], value_counts: Mapping[int, ValueCounts]
) -> list[Column]:
    """Return `columns` with their formats.

    Args:
        columns: Each has a `deferred_kind`. One that is planned as a category may get any format.
        value_counts: By index in `columns`, for those that passed the screening or have a
            `forced_kind`.
    """

    def infer_column(j: int, other_columns_mark: str | None = None) -> FormatInference:
        if j not in value_counts:
            return FormatInference()
        hints = FormatHints(
            other_columns_mark=other_columns_mark, forced_kind=columns[j].forced_kind
        )
        return infer_column_format(columns[j].name, value_counts[j], hints)

    inferences = list(map(infer_column, range(len(columns))))
    for j, mark in find_revised_marks(inferences).items():
        inferences[j] = infer_column(j, mark)
    return [
        replace(column, text_format=_require_format(column, inference))
        for column, inference in zip(columns, inferences, strict=True)
    ]


def _require_format(column: Column, inference: FormatInference) -> TextFormat | None:
    text_format, is_required = (
        inference.text_format,
        column.deferred_kind is not ColumnKind.CATEGORY,
    )
    inferred_kind = Column(column.name, column.type, text_format=text_format).kind
    if is_required and inferred_kind is not column.deferred_kind:
        noun = "numbers" if column.deferred_kind is ColumnKind.NUMBER else "dates or timestamps"
        raise InputError(f'column "{column.name}" is VARCHAR, and most of its cells are not {noun}')
    if text_format is None or text_format.is_determined:
        for line in describe_markers(column.name, inference):
            logger.info("%s", line)
        return text_format
    message = describe_ambiguity(column.name, inference)
    if is_required or column.forced_kind or text_format.is_number:
        raise InputError(f"{message}: convert the column, or leave it out with exclude")
    logger.info("%s", message)
    return None
