"""Conversion of a batch of rows to one numeric matrix, and batching of groups by size."""

import math
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.columns import Column, ColumnKind
from duckoutlier.core.text_format import TextFormat
from duckoutlier.numerics import Array
from duckoutlier.parsing.cells import parse_cells
from duckoutlier.parsing.texts import select_texts

# Groups are stacked if the largest has at most this many times the rows of the smallest.
MAX_PADDING_RATIO = 1.4
# A small source is still split into MIN_BUCKET_COUNT buckets, so that several threads can fit it,
# unless a bucket would have fewer than MIN_BUCKET_CELLS cells.
MAX_BUCKET_CELLS = 1 << 19
MIN_BUCKET_CELLS = 1 << 15
MIN_BUCKET_COUNT = 4
# If the shape of a fit depends on the data, each bucket has its own expressions. Building and
# lowering them takes up to half a second under the GIL, which only a larger bucket repays.
MIN_VARIABLE_SHAPE_BUCKET_CELLS = 1 << 18
# A group's fit takes about as much memory as this many rows for each column.
FIT_ROWS_PER_COLUMN = 8


class ColumnSlot(NamedTuple):
    """The location of a column in a row that SQL passes as a list of numbers and one of texts."""

    is_text: bool
    index: int  # type: ignore[assignment]
    """The column's index in its list."""
    text_format: TextFormat | None = None
    """Set for a text column that is parsed as numbers or times."""
    is_integer_level: bool = False
    """Whether the column is a category that is passed as an integer."""

    @classmethod
    def from_json_data(cls, data: Sequence[Any]) -> "ColumnSlot":
        is_text, index, format_fields, is_integer_level = data
        text_format = TextFormat(*format_fields).add_markers(()) if format_fields else None
        return cls(is_text, index, text_format, is_integer_level)


def assign_slots(columns: Sequence[Column]) -> list[ColumnSlot]:
    """Return each column's slot. Both lists keep the order of `columns`."""
    column_slots = []
    list_lengths = {False: 0, True: 0}
    for column in columns:
        is_text = column.is_text
        text_format = column.text_format if column.is_parsed else None
        is_integer_level = column.kind is ColumnKind.CATEGORY and not is_text
        column_slots.append(
            ColumnSlot(is_text, list_lengths[is_text], text_format, is_integer_level)
        )
        list_lengths[is_text] += 1
    return column_slots


class CellMatrix(NamedTuple):
    """Rows with columns of any kind, as one matrix of doubles."""

    values: Array
    """(row, column). A missing cell is NaN, and a category's cell is an index into `texts`."""
    texts: Sequence[str]
    invalid_texts: Array | None = None
    """(row, column): the text of each cell that does not parse, which is NaN in `values`. None if
    there is no such cell."""

    def select_rows(self, rows: Array | slice) -> "CellMatrix":
        invalid_texts = None if self.invalid_texts is None else self.invalid_texts[rows]
        return CellMatrix(self.values[rows], self.texts, invalid_texts)

    @classmethod
    def from_batch(
        cls,
        column_slots: Sequence[ColumnSlot],
        numbers: Array,
        texts: Any = None,
        encoded_columns: Collection[int] | None = None,
    ) -> "CellMatrix":
        """Combine the numbers and texts of a batch of rows.

        Args:
            numbers: (row, element).
            texts: A flat Arrow array of the texts, in row-major order.
            encoded_columns: The indices of the text categories to encode, or None for all. A cell
                of any other text category is 0, or NaN if it is missing.
        """
        distinct_texts: list[str] = []
        invalid_texts = None
        number_count = numbers.shape[1]
        if any(slot.is_text for slot in column_slots):
            text_cells = np.where(arrow.get_validity_mask(texts), 0.0, np.nan).reshape(
                len(numbers), -1
            )
            invalid_texts = _parse_texts(column_slots, texts, text_cells)
            distinct_texts = _encode_texts(column_slots, texts, text_cells, encoded_columns)
            numbers = np.hstack([numbers, text_cells])
        indices = [
            number_count + slot.index if slot.is_text else slot.index for slot in column_slots
        ]
        values = numbers if indices == list(range(numbers.shape[1])) else numbers[:, indices]
        if any(slot.is_integer_level for slot in column_slots):
            values = values.copy()
            _encode_integers(column_slots, values, distinct_texts)
        return cls(values, distinct_texts, invalid_texts)


def _take_columns(texts: pa.Array, shape: tuple[int, ...], indices: Sequence[int]) -> pa.Array:
    """Return the columns at `indices` of the row-major `texts`, whose `shape` is (row, text)."""
    if list(indices) == list(range(shape[1])):
        return texts
    row_starts = np.arange(0, len(texts), shape[1])
    return texts.take(arrow.from_numpy(row_starts[:, None] + np.array(indices, np.intp)))


def _parse_texts(
    column_slots: Sequence[ColumnSlot], texts: pa.Array, text_cells: Array
) -> Array | None:
    """Write the parsed columns into `text_cells`, and return `CellMatrix.invalid_texts`."""
    invalid_texts = None
    for j, slot in enumerate(column_slots):
        if slot.text_format is None:
            continue
        column = _take_columns(texts.cast(pa.large_string()), text_cells.shape, [slot.index])
        parsed = parse_cells(column, slot.text_format)
        text_cells[:, slot.index] = parsed.values
        if parsed.is_invalid.any():
            if invalid_texts is None:
                invalid_texts = np.full((len(text_cells), len(column_slots)), None)
            invalid = select_texts(column, parsed.is_invalid)
            invalid_texts[parsed.is_invalid, j] = invalid.to_pylist()
    return invalid_texts


def _encode_texts(
    column_slots: Sequence[ColumnSlot],
    texts: pa.Array,
    text_cells: Array,
    encoded_columns: Collection[int] | None,
) -> list[str]:
    """Write the categories' codes into `text_cells`, and return the distinct texts."""
    indices = []
    for j, slot in enumerate(column_slots):
        is_category = slot.is_text and slot.text_format is None
        if is_category and (encoded_columns is None or j in encoded_columns):
            indices.append(slot.index)
    codes, distinct_texts = arrow.dictionary_encode(_take_columns(texts, text_cells.shape, indices))
    text_cells[:, indices] = codes.reshape(len(text_cells), len(indices))
    return distinct_texts


def _encode_integers(
    column_slots: Sequence[ColumnSlot], values: Array, distinct_texts: list[str]
) -> None:
    """Replace each integer level in `values` by a code, and append its text to `distinct_texts`."""
    for j, slot in enumerate(column_slots):
        if not slot.is_integer_level:
            continue
        is_present = ~np.isnan(values[:, j])
        integers, indices = np.unique(values[is_present, j], return_inverse=True)
        values[is_present, j] = len(distinct_texts) + indices
        distinct_texts += [str(int(integer)) for integer in integers]


def batch_by_size(
    row_counts: Array, max_batch_rows: int, max_padding_rows: int, min_group_rows: int = 1
) -> list[Array]:
    """Partition groups into batches that can be stacked with little padding.

    Args:
        row_counts: The number of rows of each group.
        max_batch_rows: The most rows in a batch of several groups, including the padding.
        max_padding_rows: Groups of any sizes are stacked if they need at most this much padding.
        min_group_rows: A smaller group counts as this many rows.

    Returns:
        The indices of each batch's groups.
    """
    order = np.argsort(row_counts, kind="stable")
    sorted_counts = row_counts[order]
    batches = []
    start = 0
    while start < len(order):
        counts = sorted_counts[start:]
        padding = counts * np.arange(1, len(counts) + 1) - np.cumsum(counts)
        is_similar = (counts <= counts[0] * MAX_PADDING_RATIO) | (padding <= max_padding_rows)
        similar_count = int(is_similar.sum())
        padded_length = max(sorted_counts[start + similar_count - 1], min_group_rows)
        max_group_count = max(1, max_batch_rows // padded_length)
        # Each batch has a fixed cost, so the groups are divided evenly among as few as possible.
        batch_count = math.ceil(similar_count / max_group_count)
        batches += np.array_split(order[start : start + similar_count], batch_count)
        start += similar_count
    return batches


def compute_padded_indices(first_rows: Array, row_counts: Array) -> Array:
    """Return the row indices of contiguous groups as (group, row), padded with each last index."""
    return first_rows[:, None] + np.minimum(np.arange(row_counts.max()), row_counts[:, None] - 1)


def assign_buckets(row_counts: Array, column_count: int, has_fixed_shape: bool = True) -> Array:
    """Return each group's bucket index. A bucket is a run of groups that are fitted together."""
    cumulative_cells = np.cumsum(row_counts + FIT_ROWS_PER_COLUMN * column_count) * column_count
    even_split = cumulative_cells.max(initial=0) // MIN_BUCKET_COUNT + 1
    min_cells = MIN_BUCKET_CELLS if has_fixed_shape else MIN_VARIABLE_SHAPE_BUCKET_CELLS
    return cumulative_cells // np.clip(even_split, min_cells, MAX_BUCKET_CELLS)
