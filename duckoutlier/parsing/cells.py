"""Parsing a column's cells under its format. Each is a value, missing, or invalid."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.text_format import MISSING_TEXTS, TextFormat, digest_marker
from duckoutlier.numerics import Array
from duckoutlier.parsing.numbers import format_numbers, parse_numbers
from duckoutlier.parsing.texts import select_texts, trim_whitespace
from duckoutlier.parsing.times import MICROSECONDS_PER_SECOND, ParsedTimes, format_time, parse_times

# A reason quotes this much of an invalid cell, which may be a whole paragraph.
MAX_QUOTED_LENGTH = 60


class ParsedCells(NamedTuple):
    values: Array
    """Numbers, or seconds since 1970. A missing or invalid cell is NaN."""
    is_parsed: Array
    is_invalid: Array
    times: ParsedTimes | None


def parse_cells(texts: pa.Array, text_format: TextFormat) -> ParsedCells:
    """Parse `texts` under a determined `text_format`.

    >>> parsed = parse_cells(arrow.from_strings(["1.5", "NA", "1o5"]), TextFormat("DOUBLE"))
    >>> parsed.values, parsed.is_invalid
    (array([1.5, nan, nan]), array([False, False,  True]))
    """
    assert text_format.is_determined
    texts, times = trim_whitespace(texts), None
    if text_format.is_number:
        values, is_parsed = parse_numbers(texts, text_format)
    else:
        times = parse_times(texts, text_format)
        is_parsed = times.is_valid
        values = np.where(is_parsed, times.microseconds / MICROSECONDS_PER_SECOND, np.nan)

    is_invalid = arrow.get_validity_mask(texts) & ~is_parsed
    if is_invalid.any():
        indices, distinct = arrow.dictionary_encode(select_texts(texts, is_invalid))
        is_missing = np.array([_is_missing(text, text_format) for text in distinct])
        is_invalid[is_invalid] = ~is_missing[indices.astype(np.intp)]
    return ParsedCells(values, is_parsed, is_invalid, times)


def _is_missing(text: str, text_format: TextFormat) -> bool:
    digests = text_format.marker_digests
    return text in MISSING_TEXTS or (bool(digests) and digest_marker(text) in digests)


def format_cell(value: float, text_format: TextFormat) -> str:
    """Return a text that `parse_cells` reads as `value`, to the resolution of the format's type."""
    if text_format.is_number:
        return format_numbers([value], text_format)[0]
    return format_time(value, text_format)


def describe_invalid_cell(name: str, text: str, text_format: TextFormat) -> str:
    """Return the reason for an invalid cell of the column `name`.

    >>> describe_invalid_cell("price", "1o5", TextFormat("DOUBLE"))
    "price '1o5' (not a number)"
    """
    if not text_format.is_number:
        noun = "a valid date"
    elif text_format.unit:
        noun = "a percentage" if text_format.unit == "%" else f"an amount in {text_format.unit}"
    elif text_format.decimal_mark == ",":
        noun = "a number with a decimal comma"
    else:
        noun = "a number"
    if len(text) > MAX_QUOTED_LENGTH:
        text = text[: MAX_QUOTED_LENGTH - 1] + "…"
    return f"{name} {text!r} (not {noun})"
