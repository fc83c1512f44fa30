"""Conversions between Arrow arrays and numpy arrays.

They work on the raw buffers, because `pyarrow.array` and `to_numpy` import pandas if it is
installed, which takes longer than most queries. DuckDB's settings decide which of Arrow's list and
string layouts a UDF receives, so all layouts are accepted.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier.numerics import Array

_TEXT_TYPE = pa.large_string()


def combine_chunks(column: Any) -> pa.Array:
    """Return an array or a chunked array, such as a UDF's argument, as one contiguous array."""
    if isinstance(column, pa.Array):
        return column
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def get_validity_mask(values: pa.Array) -> Array:
    """Return a boolean array that is True where `values` is not NULL."""
    if values.null_count in (0, len(values)):
        return np.full(len(values), not values.null_count)
    bits = np.frombuffer(values.buffers()[0], np.uint8)
    mask = np.unpackbits(bits, count=values.offset + len(values), bitorder="little")
    return mask[values.offset :].view(bool)


def to_numpy(values: Any, dtype: type = np.float64) -> Array:
    """Return `values`, whose type must match `dtype`. It copies only to turn NULL into NaN."""
    values = combine_chunks(values)
    if not len(values):
        return np.zeros(0, dtype)
    numbers: Array = np.frombuffer(values.buffers()[1], dtype, values.offset + len(values))
    numbers = numbers[values.offset :]
    return np.where(get_validity_mask(values), numbers, np.nan) if values.null_count else numbers


def list_scalar_to_numpy(scalar: pa.ListScalar, dtype: type = np.float64) -> Array:
    """Return the elements of one list of numbers. NULL gives an empty array."""
    return np.zeros(0, dtype) if scalar.values is None else to_numpy(scalar.values, dtype)


def lists_to_matrix(lists: Any) -> Array:
    """Return a column of equally long lists as an array of shape (row, element)."""
    lists = combine_chunks(lists)
    numbers = to_numpy(flatten_lists(lists))
    return numbers.reshape(len(lists), len(numbers) // len(lists))


def flatten_lists(lists: pa.Array) -> pa.Array:
    """Concatenate the elements of all lists."""
    if isinstance(lists, pa.ListArray | pa.LargeListArray):
        # Slicing avoids the slow import of pyarrow.compute, which `flatten` triggers.
        offsets = lists.offsets
        return lists.values[offsets[0].as_py() : offsets[-1].as_py()]
    return lists.flatten()


def flatten_texts(lists: Any) -> pa.Array | None:
    """Concatenate each row's list of texts. Return None if the query passed NULL instead."""
    return None if lists.null_count else flatten_lists(combine_chunks(lists))


def get_binary_buffers(column: Any) -> tuple[memoryview, Array]:
    """Return the data buffer of a BLOB column, and its `len(column) + 1` byte offsets."""
    column = combine_chunks(column)
    if pa.types.is_binary_view(column.type):
        column = column.cast(pa.large_binary())
    _, offset_buffer, data = column.buffers()
    dtype = np.int64 if pa.types.is_large_binary(column.type) else np.int32
    offsets = np.frombuffer(offset_buffer, dtype, column.offset + len(column) + 1)[column.offset :]
    return memoryview(data or b"").cast("B"), offsets


def dictionary_encode(texts: pa.Array) -> tuple[Array, list[str]]:
    """Return each text's dictionary index as a float (NaN for NULL), and the dictionary."""
    encoded = texts.cast(pa.large_string()).dictionary_encode()
    indices = to_numpy(encoded.indices, np.int32).astype(np.float64, copy=False)
    return indices, encoded.dictionary.to_pylist()


def from_numpy(values: Array, is_valid: Array | None = None) -> pa.Array:
    """Return the flattened numbers as an Arrow array, with NULL where `is_valid` is False."""
    buffers = [_pack_bits(is_valid), pa.py_buffer(np.ascontiguousarray(values))]
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), values.size, buffers)


def from_booleans(values: Array) -> pa.Array:
    return pa.Array.from_buffers(pa.bool_(), len(values), [None, _pack_bits(values)])


def make_list_array(values: pa.Array, lengths: Array, is_valid: Array | None = None) -> pa.Array:
    """Split `values` into lists of the given `lengths`, with NULL where `is_valid` is False."""
    buffers = [_pack_bits(is_valid), _build_offsets(lengths)]
    list_type = pa.large_list(values.type)
    return pa.Array.from_buffers(list_type, len(lengths), buffers, children=[values])


def from_matrix(values: Array) -> pa.Array:
    """Return an array of shape (row, element) as a column of lists."""
    return make_list_array(from_numpy(values), np.full(len(values), values.shape[1]))


def from_bytes(values: Sequence[bytes], arrow_type: pa.DataType | None = None) -> pa.Array:
    """Return `values` as `arrow_type`, by default large_binary. An empty value becomes NULL."""
    lengths = np.fromiter(map(len, values), np.int64, len(values))
    buffers = [_pack_bits(lengths > 0), _build_offsets(lengths), pa.py_buffer(b"".join(values))]
    return pa.Array.from_buffers(arrow_type or pa.large_binary(), len(values), buffers)


def from_strings(texts: Sequence[str | None]) -> pa.Array:
    """Return `texts` as a large_string array. Both None and an empty text become NULL."""
    return from_bytes([text.encode() if text else b"" for text in texts], pa.large_string())


def from_utf8(data: Array, offsets: Array) -> pa.Array:
    """Return a large_string array, given its UTF-8 bytes and `row_count + 1` int64 offsets."""
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(_TEXT_TYPE, len(offsets) - 1, buffers)


def make_struct_array(**fields: pa.Array) -> pa.Array:
    return pa.StructArray.from_arrays(list(fields.values()), list(fields))


def _pack_bits(values: Array | None) -> pa.Buffer | None:
    return None if values is None else pa.py_buffer(np.packbits(values, bitorder="little"))


def _build_offsets(lengths: Array) -> pa.Buffer:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return pa.py_buffer(offsets)
