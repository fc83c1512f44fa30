"""Columns that look like numbers and are text: codes and ranges."""

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.numerics import Array
from duckoutlier.parsing import compute
from duckoutlier.parsing.texts import match_fully, select_texts

_OCTET = r"(?:25[0-5]|2[0-4]\d|1?\d?\d)"
# A postcode, a phone number, a long serial number, an article such as 1E3, or an IP address.
_NUMERIC_CODE = rf"0\d+|\+\d[\d ]{{7,}}|\d{{16,}}|\d+[eE]\d+|{_OCTET}(?:\.{_OCTET}){{3}}"
# 112A, A112, 02535-1546, 1962 to 1967. The letters I and O are typos for digits.
_LETTERS = "[A-HJ-NP-Z]{1,3}"
_OTHER_CODE = rf"\d+[- ]?{_LETTERS}\d*|{_LETTERS}[- ]?\d+|\d+(?: ?[-\x{{2013}}] ?| to )\d+|\d+ 1/2"

# These fractions of a column's cells make it one of codes. Leading zeros and long numbers also
# occur as errors, so they need more.
MIN_NUMERIC_CODE_FRACTION, MIN_OTHER_CODE_FRACTION = 0.05, 0.01
# Among this many distinct numbers with a decimal comma, 98% of columns have one such as 3,05.
MIN_DISTINCT_RANGE_COUNT = 40


def has_codes(texts: pa.Array, counts: Array, is_number: Array) -> bool:
    """Return whether a column holds codes.

    Args:
        texts: Its distinct trimmed texts.
        counts: The number of cells with each text.
        is_number: The mask of the texts that parse as numbers.
    """
    is_fraction = is_number & match_fully(texts, r".*\d[.,]\d\d?\D*|-?\d+[.,]\d+")
    if counts[is_fraction].sum() >= MIN_NUMERIC_CODE_FRACTION * counts.sum():
        return False
    is_numeric_code = match_fully(texts, _NUMERIC_CODE)
    if counts[is_numeric_code].sum() >= MIN_NUMERIC_CODE_FRACTION * counts.sum():
        return True
    if is_numeric_code.any():
        lengths = compute.binary_length(select_texts(texts, is_number | is_numeric_code))
        if len(lengths.unique()) == 1:
            return True
    other_code_count = counts[match_fully(texts, _OTHER_CODE) & ~is_number].sum()
    return other_code_count >= max(2, MIN_OTHER_CODE_FRACTION * counts.sum())


def has_ranges(texts: pa.Array, other_columns_mark: str | None) -> bool:
    """Return whether distinct `texts` such as 9,22 are pairs of a minimum and a maximum.

    Args:
        other_columns_mark: The decimal mark that the source's other columns need.
    """
    if other_columns_mark == ",":
        return False
    if other_columns_mark is None and len(texts) < MIN_DISTINCT_RANGE_COUNT:
        return False
    pairs = compute.extract_regex(texts, r"^(?P<minimum>-?\d+),(?P<maximum>[1-9]\d?\d?)$")
    if pairs.null_count:
        return False
    minimum, maximum = (arrow.to_numpy(field.cast(pa.float64())) for field in pairs.flatten())
    return bool(np.all(minimum <= maximum) and minimum.any())
