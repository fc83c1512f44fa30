"""A whole column of text as typed values."""

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.text_format import TextFormat
from duckoutlier.parsing.cells import ParsedCells, parse_cells
from duckoutlier.parsing.lossless_casts import ARROW_TYPES, TypedValues
from duckoutlier.parsing.times import MICROSECONDS_PER_DAY

_MAX_EXACT_INTEGER = 2.0**53


def convert_column(texts: pa.ChunkedArray, text_format: TextFormat) -> TypedValues | None:
    """Return the values with NULL for a missing one, or None if a cell's content would be lost:
    it is invalid, it has nanoseconds, or its century is a guess."""
    if text_format.year_digits == 2:
        return None
    chunks = []
    for chunk in texts.chunks:
        parsed = parse_cells(chunk, text_format)
        if parsed.is_invalid.any() or (parsed.times and parsed.times.has_nanoseconds.any()):
            return None
        chunks.append(parsed)

    # The format may come from the most frequent cells, or from a stored model.
    type_name = text_format.type
    if type_name == "BIGINT" and not all(map(_has_only_integers, chunks)):
        type_name = "DOUBLE"
    if type_name == "DATE" and any(
        parsed.times and parsed.times.has_time_of_day.any() for parsed in chunks
    ):
        type_name = "TIMESTAMP"
    arrays = [_to_arrow(parsed, type_name) for parsed in chunks]
    return TypedValues(type_name, pa.chunked_array(arrays, ARROW_TYPES[type_name]))


def _has_only_integers(parsed: ParsedCells) -> bool:
    values = parsed.values[parsed.is_parsed]
    return bool(np.all((values == np.round(values)) & (np.abs(values) < _MAX_EXACT_INTEGER)))


def _to_arrow(parsed: ParsedCells, type_name: str) -> pa.Array:
    if parsed.times is None:
        values = parsed.values
        if type_name == "BIGINT":
            values = np.nan_to_num(values).astype(np.int64)
    elif type_name == "DATE":
        values = (parsed.times.microseconds // MICROSECONDS_PER_DAY).astype(np.int32)
    else:
        values = parsed.times.microseconds
    return arrow.from_numpy(values, parsed.is_parsed).view(ARROW_TYPES[type_name])
