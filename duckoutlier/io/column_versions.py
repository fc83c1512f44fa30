"""Which version of each column of a file or a frame a call gets.

A column that is measured is converted, unless a cell would lose its content. It then stays text
and carries its format. Any other column is converted only if that loses nothing at all.
"""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

from duckoutlier.core.column_selection import choose_model_format, select_method_columns
from duckoutlier.core.columns import Column, ColumnKind, normalize_name
from duckoutlier.core.declared_roles import TEXT_KIND_BY_ROLE
from duckoutlier.core.method import Method
from duckoutlier.core.text_format import TextFormat
from duckoutlier.errors import InputError
from duckoutlier.io.fields import Field
from duckoutlier.io.options import ReadOptions
from duckoutlier.parsing.inference import describe_ambiguity, describe_markers
from duckoutlier.parsing.lossless_casts import TypedValues

Version: TypeAlias = Literal["lossless", "text"] | TextFormat
"""A format stands for the values that are converted under it."""

logger = logging.getLogger(__name__)


class ChosenColumn(NamedTuple):
    column: Column
    version: Version


class ModelColumns(NamedTuple):
    """What is known of the stored models while a statement is bound."""

    measured: Sequence[Column] = ()
    """Empty if the models cannot be previewed."""
    keys: Sequence[Column] = ()


def get_values(field: Field, version: Version) -> TypedValues:
    if isinstance(version, str):
        return field.lossless if version == "lossless" else field.raw.values
    values = field.convert_values(version)
    assert values is not None
    return values


def choose_columns(
    fields: Sequence[Field],
    reader: Method | ModelColumns,
    arguments: Mapping[str, Any],
    options: ReadOptions,
) -> list[ChosenColumn]:
    """Return the version of each field for a call that fits the method `reader`, or applies it."""
    if isinstance(reader, ModelColumns):
        return _choose_for_models(fields, reader, options)
    return _choose_for_method(fields, reader, arguments, options)


def _choose_for_method(
    fields: Sequence[Field], method: Method, arguments: Mapping[str, Any], options: ReadOptions
) -> list[ChosenColumn]:
    chosen = [_choose_lossless(field) for field in fields]
    selection = select_method_columns(method, [choice.column for choice in chosen], arguments)
    factors = {j for j in selection.factor_indices if fields[j].raw.is_declared_text}
    requested, kinds = set(selection.candidate_indices) - factors, set(method.kinds)
    required = set(requested) if arguments.get("columns") else set()
    if "time" in method.parameter_names:
        times = {j for j, field in enumerate(fields) if _get_kind(field) is ColumnKind.TIME}
        time_name = normalize_name(str(arguments.get("time") or ""))
        required |= {
            j for j in times if len(times) == 1 or normalize_name(fields[j].name) == time_name
        }
        requested |= times
        kinds.add(ColumnKind.TIME)

    fields = list(fields)
    for j, role in selection.roles.items():
        is_clock_time = role == "time_of_day" and fields[j].lossless.type == "TIME"
        if fields[j].raw.values.type != "VARCHAR" or is_clock_time:
            continue
        if TEXT_KIND_BY_ROLE[role] is ColumnKind.CATEGORY:
            requested.remove(j)
            if fields[j].lossless.type != "BOOLEAN":
                chosen[j] = ChosenColumn(Column(fields[j].name, "VARCHAR"), "text")
        else:
            fields[j] = fields[j].force_kind(TEXT_KIND_BY_ROLE[role])
            required.add(j)

    for j in sorted(requested):
        field, text_format = fields[j], fields[j].inference.text_format
        if text_format is None or _get_kind(field) not in kinds:
            continue
        if text_format.is_determined:
            chosen[j] = _choose_converted(field, text_format)
        elif text_format.is_number or j in required:
            raise InputError(describe_ambiguous_field(field, options))
    for line in describe_unread_cells(fields, requested, options):
        logger.info("%s", line)
    return chosen


def _choose_for_models(
    fields: Sequence[Field], models: ModelColumns, options: ReadOptions
) -> list[ChosenColumn]:
    """Choose the versions for stored models.

    A column that may be measured carries its inferred format, so the choice suits any models.
    The preview only decides which columns are converted.
    """
    measured = {normalize_name(column.name): column for column in models.measured}
    key_types = {normalize_name(key.name): key.type for key in models.keys}
    chosen = []
    for field in fields:
        name = normalize_name(field.name)
        source_format = field.inference.text_format
        model_column = measured.get(name)
        is_category = model_column is not None and model_column.kind is ColumnKind.CATEGORY
        if key_types.get(name) == "VARCHAR" or (is_category and field.lossless.type != "BOOLEAN"):
            chosen.append(ChosenColumn(Column(field.name, field.raw.values.type), "text"))
        elif (
            model_column is None
            or model_column.kind in (ColumnKind.CATEGORY, ColumnKind.TIME_OF_DAY)
            or field.raw.values.type != "VARCHAR"
        ):
            text_format = None if name in key_types else source_format
            column = Column(field.name, field.lossless.type, text_format=text_format)
            chosen.append(ChosenColumn(column, "lossless"))
        else:
            text_format = choose_model_format(source_format, model_column)
            if not text_format.is_determined:
                raise InputError(describe_ambiguous_field(field, options))
            chosen.append(_choose_converted(field, text_format))
    return chosen


def _get_kind(field: Field) -> ColumnKind | None:
    return Column(field.name, field.lossless.type, text_format=field.inference.text_format).kind


def _choose_lossless(field: Field) -> ChosenColumn:
    return ChosenColumn(Column(field.name, field.lossless.type), "lossless")


def _choose_converted(field: Field, text_format: TextFormat) -> ChosenColumn:
    # A frame's owner chose text over a date type, and gets the text back.
    keeps_text = field.raw.is_frame_column and not text_format.is_number
    values = None if keeps_text else field.convert_values(text_format)
    if values is None:
        return ChosenColumn(Column(field.name, "VARCHAR", text_format=text_format), "text")
    return ChosenColumn(Column(field.name, values.type, text_format=text_format), text_format)


def describe_ambiguous_field(field: Field, options: ReadOptions) -> str:
    text_format = field.inference.text_format
    if text_format is not None and text_format.is_number:
        if options.decimal_mark:
            return (
                f'column "{field.name}" holds numbers, such as "{field.inference.ambiguous_cell}", '
                "that have another decimal mark: check --decimal-separator and --thousands"
            )
        mark = "," if "," in (field.inference.ambiguous_cell or "") else "."
        flags, arguments = (
            f"--decimal-separator {mark} or --thousands {mark}",
            "decimal_separator or thousands",
        )
    else:
        flags, arguments = "--date-order", "dateformat"
    advice = options.describe_option(flags, arguments)
    return f"{describe_ambiguity(field.name, field.inference)}: {advice}"


def describe_unread_cells(
    fields: Sequence[Field], indices: Collection[int], options: ReadOptions
) -> list[str]:
    """Return a sentence for each marker, and each ambiguous column, at `indices`."""
    lines = []
    for field in (fields[j] for j in sorted(indices)):
        if field.inference.ambiguous_cell is not None:
            lines.append(describe_ambiguous_field(field, options))
        else:
            lines += describe_markers(field.name, field.inference)
    return lines


def choose_original_texts(fields: Sequence[Field]) -> list[ChosenColumn]:
    """Return every column as its file has it, without parsing."""
    return [ChosenColumn(Column(field.name, field.raw.values.type), "text") for field in fields]
