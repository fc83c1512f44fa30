"""Casts for columns of plain numbers, booleans and ISO times, which lose no information.

Most columns are of these kinds, and Arrow's casts validate them faster than a pattern does.
Each `_cast_` function returns None if any cell is not of its type.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa

from duckoutlier.core.text_format import MISSING_TEXTS, ZONED_TIMESTAMP
from duckoutlier.parsing import compute
from duckoutlier.parsing.numbers import NON_FINITE_PATTERN
from duckoutlier.parsing.texts import match_any, match_fully, set_null, try_cast

ARROW_TYPES = {
    "VARCHAR": pa.string(),
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "BOOLEAN": pa.bool_(),
    "DATE": pa.date32(),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP_NS": pa.timestamp("ns"),
    ZONED_TIMESTAMP: pa.timestamp("us", "UTC"),
    "TIME": pa.time64("us"),
}
# A DOUBLE holds every integer of 15 digits.
_MAX_EXACT_DOUBLE = 1e15
# The first cells choose the cast that is tried on all.
_PROBE_CELL_COUNT = 100
_PLAIN_FRACTION = r"-?(?:(?:0|[1-9]\d*)(?:\.\d*)?|\.\d+)(?:[eE][-+]\d+)?|-?\d*\.\d+[eE]\d+"
_TIME_OF_DAY = r"\d\d?:\d\d(?::\d\d(?:\.\d{1,6})?)?"


class TypedValues(NamedTuple):
    type: str
    """The name of the DuckDB type."""
    array: Any
    """An Arrow chunked array. It has JSON text for a type that is not among `ARROW_TYPES`."""


def cast_losslessly(texts: pa.ChunkedArray) -> TypedValues | None:
    """Return the column's values, or None unless all its cells are plain and of one type."""
    # The first cells that are not missing choose the candidate types.
    head = texts[:_PROBE_CELL_COUNT]
    if head.null_count == len(head):
        head = texts.drop_null()[:_PROBE_CELL_COUNT]
    is_missing = match_any(head, MISSING_TEXTS)
    head = set_null(head, is_missing).drop_null()
    if not len(head):
        has_only_missing = not is_missing.any() or match_any(texts.drop_null(), MISSING_TEXTS).all()
        return None if has_only_missing else cast_losslessly(_set_missing_to_null(texts))

    casts = [cast for pattern, cast in _CASTS if match_fully(head, pattern).all()]
    if not casts:
        return None
    # Searching for words such as NA takes as long as the cast, so the cast is first tried without.
    if not is_missing.any() and (values := casts[0](texts)) is not None:
        return values
    texts = _set_missing_to_null(texts)
    for cast in casts:
        if (values := cast(texts)) is not None:
            return values
    return None


def _set_missing_to_null(texts: pa.ChunkedArray) -> pa.ChunkedArray:
    chunks = [set_null(chunk, match_any(chunk, MISSING_TEXTS)) for chunk in texts.chunks]
    return pa.chunked_array(chunks, texts.type)


def _cast_integers(texts: pa.ChunkedArray) -> TypedValues | None:
    integers = try_cast(texts, pa.int64())
    if integers is None:
        return None
    # Arrow also takes 007 and 0x1F.
    is_canonical = integers.cast(texts.type).equals(texts)
    return TypedValues("BIGINT", integers) if is_canonical else None


def _cast_fractions(texts: pa.ChunkedArray) -> TypedValues | None:
    """Return DOUBLEs, unless a cell has too many digits or is a code such as 007 among integers."""
    numbers = try_cast(texts, pa.float64())
    if numbers is None:
        return None
    extremes = compute.min_max(numbers).as_py()
    is_large = max(-extremes["min"], extremes["max"]) >= _MAX_EXACT_DOUBLE
    if is_large and match_fully(texts, r"-?\d{16}.*").any():
        return None
    has_fraction = match_fully(texts[:_PROBE_CELL_COUNT], r".*\D.*").any()
    if not has_fraction and match_fully(texts, r"0\d+|\+\d+|\d+[eE]\d+").any():
        return None
    return TypedValues("DOUBLE", numbers)


def _cast_booleans(texts: pa.ChunkedArray) -> TypedValues | None:
    if not match_fully(texts.unique().drop_null(), "(?i:true|false)").all():
        return None
    return TypedValues("BOOLEAN", texts.cast(pa.bool_()))


def _cast_iso_times(texts: pa.ChunkedArray) -> TypedValues | None:
    for type_name in ("DATE", "TIMESTAMP", "TIMESTAMP_NS", ZONED_TIMESTAMP):
        if (times := try_cast(texts, ARROW_TYPES[type_name])) is not None:
            return TypedValues(type_name, times)
    return None


def _cast_times_of_day(texts: pa.ChunkedArray) -> TypedValues | None:
    """Arrow cannot cast text to a time of day, so the cells are parsed as timestamps of one day."""
    padded = compute.replace_substring_regex(texts, r"^(\d):", r"0\1:")
    dated = compute.replace_substring_regex(padded, r"^(\d\d:)", r"1970-01-01 \1")
    if not match_fully(texts.drop_null(), _TIME_OF_DAY).all():
        return None
    times = try_cast(dated, ARROW_TYPES["TIMESTAMP"])
    return None if times is None else TypedValues("TIME", times.cast(ARROW_TYPES["TIME"]))


_CASTS: list[tuple[str, Callable[[pa.ChunkedArray], TypedValues | None]]] = [
    (r"-?\d+", _cast_integers),
    (f"{_PLAIN_FRACTION}|{NON_FINITE_PATTERN}", _cast_fractions),
    ("(?i:true|false)", _cast_booleans),
    (r"\d{4}-\d\d-\d\d(?:[ T]\d\d:.*)?", _cast_iso_times),
    (_TIME_OF_DAY, _cast_times_of_day),
]
"""Each cast, with the pattern that the first cells must match."""
