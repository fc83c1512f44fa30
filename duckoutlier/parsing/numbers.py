"""Numbers as people write them: with a unit, grouped digits, and a minus sign or brackets."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.text_format import MAX_DECIMAL_COUNT, TextFormat
from duckoutlier.numerics import Array
from duckoutlier.parsing import compute
from duckoutlier.parsing.texts import match_fully, select_texts, to_mask, try_cast

OTHER_MARK = {".": ",", ",": "."}
ANY_UNIT_PATTERN = r"[A-Z]{1,2}\$|\p{Sc}|%|USD|EUR|GBP|CHF|JPY|CNY|INR|CAD|AUD|SEK|NOK|DKK|PLN"
NON_FINITE_PATTERN = r"(?i:[-+]?(?:inf|infinity|nan))"
_SPACES = r" \x{a0}\x{202f}"
_GROUP_MARKS = _SPACES + r"'\x{2019}"
_GAP, _SIGN, _EXPONENT = f"[{_SPACES}]*", r"[-+\x{2212}]?", r"(?:[eE][-+]?\d+)?"
_NEGATIVE = r"^\D*[-(\x{2212}]|-$"
# A column's number of decimals suffices for this fraction of its cells. The others may be errors.
MIN_ROUNDED_FRACTION = 0.9


def write_number_pattern(decimal_mark: str, unit_pattern: str = ANY_UNIT_PATTERN) -> str:
    """Return the RE2 pattern of a finite number, with or without a unit."""
    thousands = OTHER_MARK[decimal_mark]
    integer = (
        rf"[1-9]\d{{0,2}}(?:[{thousands}]\d{{2,3}})*[{thousands}]\d{{3}}"
        rf"|\d{{1,3}}(?:[{_GROUP_MARKS}]\d{{3}})+|\d+"
    )
    digits = rf"(?:(?:{integer})(?:[{decimal_mark}]\d*)?|[{decimal_mark}]\d+){_EXPONENT}"
    unit = f"(?:{unit_pattern})?"
    unsigned = f"{unit}{_GAP}{digits}{_GAP}{unit}"
    signed = f"{_SIGN}{_GAP}{unsigned}|{unit}{_GAP}{_SIGN}{digits}"
    negated = rf"\({unsigned}\){_GAP}{unit}|{unit}{_GAP}\({digits}\)|{unsigned}-"
    return f"{signed}|{negated}"


def parse_numbers(texts: pa.Array, text_format: TextFormat) -> tuple[Array, Array]:
    """Return the values of trimmed `texts`, and the mask of those that are valid.

    >>> texts = arrow.from_strings(["1.200,5 €", "(7,5)", "1o5"])
    >>> parse_numbers(texts, TextFormat("DOUBLE", ",", "€"))
    (array([1200.5,   -7.5,    nan]), array([ True,  True, False]))
    """
    mark, is_percentage = text_format.decimal_mark, text_format.unit == "%"
    if mark == "." and not is_percentage and (plain := try_cast(texts, pa.float64())) is not None:
        return arrow.to_numpy(plain), arrow.get_validity_mask(plain)

    values = np.full(len(texts), np.nan)
    bare_number = rf"-?\d+(?:[{mark}]\d+)?{_EXPONENT}" if not is_percentage else "0"
    is_bare = match_fully(texts, f"{bare_number}|{NON_FINITE_PATTERN}")
    values[is_bare] = _cast_digits(select_texts(texts, is_bare), mark)

    is_decorated = ~is_bare & arrow.get_validity_mask(texts)
    if is_decorated.any():
        values[is_decorated] = _parse_decorated(select_texts(texts, is_decorated), text_format)
    return values, is_bare | ~np.isnan(values)


def _parse_decorated(texts: pa.Array, text_format: TextFormat) -> Array:
    mark, unit = text_format.decimal_mark, text_format.unit
    is_valid = match_fully(texts, write_number_pattern(mark, re.escape(unit)))
    if unit == "%":
        is_valid &= to_mask(compute.match_substring(texts, unit))
    texts = select_texts(texts, is_valid)
    is_negative = to_mask(compute.match_substring_regex(texts, _NEGATIVE))
    decoration = rf"^[^\d{mark}]+|[^\d{mark}]+$|[{OTHER_MARK[mark]}{_GROUP_MARKS}]"
    digits = compute.replace_substring_regex(texts, decoration, "")
    values = np.full(len(is_valid), np.nan)
    values[is_valid] = _cast_digits(digits, mark) * np.where(is_negative, -1, 1)
    return values


def _cast_digits(texts: pa.Array, decimal_mark: str) -> Array:
    if decimal_mark != ".":
        texts = compute.replace_substring(texts, decimal_mark, ".")
    return arrow.to_numpy(texts.cast(pa.float64()))


def count_decimals(texts: Any, decimal_mark: str, cell_counts: Array | None = None) -> int | None:
    """Return the number of decimals that suffices for most `texts`, or None if none does.

    Args:
        cell_counts: The number of cells with each text. By default, each has one.

    >>> count_decimals(arrow.from_strings(["1,5 €", "2,25 €", "3", None]), ",")
    2
    """
    pattern = rf"^[^{decimal_mark}]*\d(?:[{decimal_mark}](?P<decimals>\d*))?[^\d{decimal_mark}]*$"
    matches = arrow.combine_chunks(compute.extract_regex(texts, pattern))
    is_number = arrow.get_validity_mask(matches)
    if not is_number.any() or match_fully(texts, r".*\d[eE][-+]?\d.*").any():
        return None
    lengths = compute.binary_length(select_texts(matches, is_number).field("decimals"))
    weights = None if cell_counts is None else cell_counts[is_number]
    cumulative = np.bincount(arrow.to_numpy(lengths.cast(pa.int64()), np.int64), weights).cumsum()
    decimal_count = int(np.searchsorted(cumulative, MIN_ROUNDED_FRACTION * cumulative[-1]))
    return decimal_count if decimal_count <= MAX_DECIMAL_COUNT else None


def format_numbers(values: Iterable[float], text_format: TextFormat) -> list[str]:
    """Return texts that `parse_numbers` reads as `values`, rounded like the column's cells."""
    if text_format.type == "BIGINT":
        texts = [str(round(value)) for value in values]
    elif text_format.decimal_count is None:
        texts = [repr(value).removesuffix(".0") for value in values]
    else:
        texts = [f"{value:z.{text_format.decimal_count}f}" for value in values]
    decimal_mark, suffix = text_format.decimal_mark, "%" if text_format.unit == "%" else ""
    return [text.replace(".", decimal_mark) + suffix for text in texts]
