"""Operations on Arrow arrays of text, with numpy masks."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.numerics import Array
from duckoutlier.parsing import compute

# Enough cells to rule out most wrong types.
_PROBE_LENGTH = 64


def to_mask(booleans: Any) -> Array:
    """Return an Arrow array of booleans as a numpy array, in which NULL is false."""
    booleans = arrow.combine_chunks(booleans)
    if not len(booleans):
        return np.zeros(0, bool)
    bits = np.frombuffer(booleans.buffers()[1], np.uint8)
    mask = np.unpackbits(bits, count=booleans.offset + len(booleans), bitorder="little")
    return mask[booleans.offset :].view(bool) & arrow.get_validity_mask(booleans)


def match_fully(texts: Any, pattern: str) -> Array:
    """Return the mask of the texts that match the RE2 `pattern` from start to end."""
    return to_mask(compute.match_substring_regex(texts, f"^(?:{pattern})$"))


def match_any(texts: Any, words: Iterable[str]) -> Array:
    """Return the mask of the texts that are among `words`."""
    encoded = [word.encode() for word in words]
    offsets = np.cumsum([0, *map(len, encoded)], dtype=np.int64)
    value_set = arrow.from_utf8(np.frombuffer(b"".join(encoded), np.uint8), offsets)
    return to_mask(compute.is_in(texts, value_set=value_set.cast(texts.type)))


def select_texts(texts: Any, mask: Array) -> Any:
    return texts if mask.all() else texts.filter(arrow.from_booleans(mask))


def set_null(texts: Any, mask: Array) -> Any:
    if not mask.any():
        return texts
    return compute.if_else(arrow.from_booleans(mask), pa.nulls(1, texts.type)[0], texts)


def trim_whitespace(texts: Any) -> Any:
    return compute.utf8_trim_whitespace(texts)


def try_cast(texts: Any, arrow_type: pa.DataType) -> Any:
    """Return `texts` cast to `arrow_type`, or None if any of them is not valid."""
    try:
        # Arrow goes on after the first failure, and each failure is slow.
        texts[:_PROBE_LENGTH].cast(arrow_type)
        return texts.cast(arrow_type)
    except pa.ArrowInvalid:
        return None
