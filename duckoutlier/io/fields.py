"""The columns of a file or a frame, each with its inferred format and its converted values."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from dataclasses import field as dataclass_field
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.column_selection import is_identifier
from duckoutlier.core.columns import Column, ColumnKind
from duckoutlier.core.text_format import NUMBER_TYPES, TIME_TYPES, TextFormat
from duckoutlier.io import spooling
from duckoutlier.numerics import Array
from duckoutlier.parsing import compute
from duckoutlier.parsing.conversion import convert_column
from duckoutlier.parsing.inference import (
    SCREENING_ROW_COUNT,
    FormatHints,
    FormatInference,
    ValueCounts,
    find_revised_marks,
    infer_column_format,
    infer_format,
    may_have_format,
)
from duckoutlier.parsing.lossless_casts import TypedValues, cast_losslessly
from duckoutlier.parsing.numbers import count_decimals
from duckoutlier.parsing.texts import match_any, match_fully, select_texts

# Below this many cells, starting threads takes longer than converting the columns.
MIN_CELLS_FOR_THREADS = 100_000
_FITS_BOTH_MARKS = r"-?(?:[1-9]\d{0,2}\.\d{3}|\d+)|\D*"


class RawColumn(NamedTuple):
    name: str
    values: TypedValues
    """Text, unless the source has typed the whole column."""
    typed_numbers: Array | None = None
    """The mask of the cells that the source stores as numbers. No option changes those."""
    is_declared_text: bool = False
    """Whether the source has types and says that this is text. It then stays text unless it is
    measured, and as a predictor it is a factor."""
    is_frame_column: bool = False


@dataclass(frozen=True, eq=False)
class Field:
    raw: RawColumn
    lossless: TypedValues
    """Typed if that loses nothing, and otherwise the text."""
    inference: FormatInference = dataclass_field(default_factory=FormatInference)
    is_large: bool = False
    hints: FormatHints = dataclass_field(default_factory=FormatHints)
    """Those under which it was inferred."""
    _conversions: dict[TextFormat, TypedValues | None] = dataclass_field(
        default_factory=dict, init=False
    )

    @property
    def name(self) -> str:
        return self.raw.name

    def convert_values(self, text_format: TextFormat) -> TypedValues | None:
        """Return the values under `text_format`, or None if that would lose a cell's content."""
        if self.lossless.type != "VARCHAR" and text_format == self.inference.text_format:
            return self.lossless
        if text_format not in self._conversions:
            values = convert_column(self.raw.values.array, text_format)
            self._conversions[text_format] = values and _map_large_values(values, self.is_large)
        return self._conversions[text_format]

    def force_kind(self, kind: ColumnKind) -> "Field":
        """Return this field of text with a format of `kind`, however few cells have one."""
        if Column(self.name, "VARCHAR", text_format=self.inference.text_format).kind is kind:
            return self
        value_counts = ValueCounts.from_column(self.raw.values.array)
        hints = self.hints._replace(forced_kind=kind)
        inference = infer_column_format(self.name, value_counts, hints)
        return replace(self, lossless=self.raw.values, inference=inference)


def infer_fields(columns: Sequence[RawColumn], hints: FormatHints) -> list[Field]:
    """Infer each column alone, and then again those whose decimal mark the others may decide."""
    byte_count = sum(column.values.array.get_total_buffer_size() for column in columns)
    infer = partial(_infer_field, is_large=byte_count > spooling.MAX_MEMORY_BYTES)
    cell_count = sum(len(column.values.array) for column in columns)
    if cell_count < MIN_CELLS_FOR_THREADS:
        fields = [infer(column, hints) for column in columns]
    else:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            fields = list(pool.map(partial(infer, hints=hints), columns))

    for j, mark in find_revised_marks([field.inference for field in fields]).items():
        fields[j] = infer(columns[j], hints._replace(other_columns_mark=mark))
    return fields


def _infer_field(column: RawColumn, hints: FormatHints, is_large: bool) -> Field:
    if column.values.type != "VARCHAR":
        return Field(column, column.values)
    texts, typed_numbers = column.values.array, column.typed_numbers
    typed_count = 0 if typed_numbers is None else int(typed_numbers.sum())
    if not len(texts) and not column.is_declared_text:
        return Field(column, TypedValues("BIGINT", pa.chunked_array([], pa.int64())))

    plain = _infer_plain_field(column, hints, typed_count == len(texts) - texts.null_count)
    if plain is not None:
        return replace(
            plain, lossless=_map_large_values(plain.lossless, is_large), is_large=is_large
        )
    step = max(len(texts) // SCREENING_ROW_COUNT, 1)
    sample = texts.filter(arrow.from_booleans(np.arange(len(texts)) % step == 0))
    if not may_have_format(sample):
        return Field(column, column.values, is_large=is_large, hints=hints)

    if typed_numbers is None or not typed_count:
        inference = _infer_text_format(ValueCounts.from_column(texts), hints)
    else:
        inference = _infer_among_typed_numbers(
            select_texts(texts, ~typed_numbers), typed_count, hints
        )
        if inference.text_format and inference.text_format.decimal_mark == ",":
            respelled = compute.replace_substring(texts, ".", ",")
            texts = compute.if_else(arrow.from_booleans(typed_numbers), respelled, texts)
            column = column._replace(values=TypedValues("VARCHAR", texts))
    field = Field(column, column.values, inference, is_large, hints)
    return replace(field, lossless=_get_lossless_values(field))


def _infer_plain_field(column: RawColumn, hints: FormatHints, is_typed: bool) -> Field | None:
    texts = column.values.array
    if hints.markers and match_any(texts, hints.markers).any():
        return None
    values = cast_losslessly(texts)
    if values is None:
        return None
    inference = FormatInference()
    if values.type == "DOUBLE" and not is_typed:
        # Most columns fail this test in their first rows.
        parts = (texts[:SCREENING_ROW_COUNT], texts)
        is_ambiguous = all(match_fully(part.drop_null(), _FITS_BOTH_MARKS).all() for part in parts)
        may_have_comma = hints.other_columns_mark == "," or hints.delimiter == ";"
        if hints.decimal_mark == "," or (is_ambiguous and may_have_comma):
            return None
        text_format = TextFormat(
            "DOUBLE",
            is_ambiguous=is_ambiguous and not hints.decimal_mark,
            decimal_count=count_decimals(texts[:SCREENING_ROW_COUNT], "."),
        )
        inference = FormatInference(text_format, has_separators=True)
    elif values.type in (*NUMBER_TYPES, *TIME_TYPES):
        inference = FormatInference(TextFormat(values.type))
    if values.type == "DOUBLE" and _is_identifier_with_gaps(column.name, texts):
        values = TypedValues("BIGINT", values.array.cast(pa.int64()))
        inference = FormatInference(TextFormat("BIGINT"))
    keeps_text = column.is_declared_text and (values.type != "DATE" or column.is_frame_column)
    return Field(column, column.values if keeps_text else values, inference)


def _is_identifier_with_gaps(name: str, texts: pa.ChunkedArray) -> bool:
    """pandas writes the integers of a column with a missing value as 1100.0."""
    if not is_identifier([Column(name, "BIGINT")], 0):
        return False
    return bool(match_fully(texts.drop_null(), r"(?:0|[1-9]\d{0,14})(?:\.0)?").all())


def _infer_text_format(value_counts: ValueCounts, hints: FormatHints) -> FormatInference:
    """Infer the format. Numbers that contradict the user's decimal mark are ambiguous, not text."""
    inference = infer_format(value_counts, hints)
    if inference.text_format or not hints.decimal_mark:
        return inference
    text_format = infer_format(value_counts, hints._replace(decimal_mark=None)).text_format
    if text_format is None:
        return inference
    texts = value_counts.drop_missing().texts
    example = select_texts(texts, match_fully(texts, r".*\d[.,]\d.*"))[0].as_py()
    return FormatInference(text_format._replace(decimal_mark=""), ambiguous_cell=example)


def _infer_among_typed_numbers(
    texts: pa.ChunkedArray, typed_count: int, hints: FormatHints
) -> FormatInference:
    """Infer the format of `texts`, in a column that also has `typed_count` cells stored as numbers.

    Those count as valid values, and do not affect the decimal mark.
    """
    value_counts = ValueCounts.from_column(texts)
    with_zero = pa.concat_arrays([value_counts.texts, arrow.from_strings(["0"]).cast(texts.type)])
    inference = infer_format(
        ValueCounts(with_zero, np.append(value_counts.counts, typed_count)), hints
    )
    text_format = inference.text_format
    if text_format is None or not text_format.is_number:
        return inference
    return inference._replace(text_format=text_format._replace(type="DOUBLE", decimal_count=None))


def _get_lossless_values(field: Field) -> TypedValues:
    """Return ISO times converted, since that loses nothing, and any other column as text."""
    text_format = field.inference.text_format
    if text_format is None or field.inference.marker_counts or field.raw.is_declared_text:
        return field.raw.values
    is_iso_time = not text_format.is_number and text_format.date_order == "ymd"
    return (is_iso_time and field.convert_values(text_format)) or field.raw.values


def _map_large_values(values: TypedValues, is_large: bool) -> TypedValues:
    """Return `values`, moved to a memory-mapped file if the source `is_large`."""
    if not is_large or values.type == "VARCHAR":
        return values
    return values._replace(array=spooling.map_column_to_file(values.array))
