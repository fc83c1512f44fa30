"""Dates and timestamps in the common spellings. Month names are English."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.text_format import ZONED_TIMESTAMP, TextFormat
from duckoutlier.numerics import Array
from duckoutlier.parsing import compute
from duckoutlier.parsing.texts import match_fully

MICROSECONDS_PER_SECOND = 1_000_000
MICROSECONDS_PER_DAY = 86_400 * MICROSECONDS_PER_SECOND
# As in POSIX strptime, a two-digit year lies from 1969 to 2068.
_FIRST_TWO_DIGIT_YEAR = 1969
_MONTH_NAMES = (
    "january february march april may june july august september october november december"
)
_MONTHS = {
    spelling: number
    for number, name in enumerate(_MONTH_NAMES.split(), 1)
    for spelling in (name, name[:3], str(number), f"{number:02}")
} | {"sept": 9}

_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?"
_DAY = r"(?P<day>\d\d?)(?:st|nd|rd|th)?"
_MONTH = r"(?P<month>\d\d?|[a-z]{3,9})"
_SEPARATOR = r"(?:[-/. ]|[.,] )"
_TIME_OF_DAY = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)"
    r"(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)? ?(?:(?P<meridiem>[ap])\.?m\.?)?"
    r" ?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?"
)
# Two-digit years make dates of version numbers, such as 1.2.10, and of codes, such as 10-11-12.
_SHORT_DATE = r"(?:\d\d?/\d\d?/|\d\d\.\d\d\.|.*[A-Za-z]{3}).*"


class ParsedTimes(NamedTuple):
    """Each array has an element for each text."""

    microseconds: Array
    """Since 1970, in UTC for a text with a zone."""
    is_valid: Array
    has_time_of_day: Array
    has_zone: Array
    has_nanoseconds: Array


def parse_times(texts: pa.Array, text_format: TextFormat) -> ParsedTimes:
    """Parse trimmed `texts`. ISO dates are valid under any `date_order`, and a cell has a zone if
    and only if the format has one.

    >>> texts = arrow.from_strings(["07-Jun-2025", "2025-06-07", "30/02/2025"])
    >>> times = parse_times(texts, TextFormat("DATE", date_order="dmy"))
    >>> times.microseconds[:2] // MICROSECONDS_PER_DAY, times.is_valid
    (array([20246, 20246]), array([ True,  True, False]))
    """
    encoded = texts.dictionary_encode(null_encoding="encode")
    times = parse_times_in_order(
        encoded.dictionary, text_format.date_order, text_format.year_digits
    )
    if text_format.date_order != "ymd" and not times.is_valid.all():
        pairs = zip(times, parse_times_in_order(encoded.dictionary, "ymd", 4), strict=True)
        times = ParsedTimes(*(np.where(times.is_valid, local, iso) for local, iso in pairs))
    is_valid = times.is_valid & (times.has_zone == (text_format.type == ZONED_TIMESTAMP))
    indices = arrow.to_numpy(encoded.indices, np.int32)
    return ParsedTimes(*(array[indices] for array in times._replace(is_valid=is_valid)))


def parse_times_in_order(texts: pa.Array, date_order: str, year_digits: int) -> ParsedTimes:
    """Parse the texts that have exactly this order and this length of the year."""
    parts = {"y": rf"(?P<year>\d{{{year_digits}}})", "m": _MONTH, "d": _DAY}
    date = _SEPARATOR.join(parts[letter] for letter in date_order)
    matches = compute.extract_regex(texts, f"(?i)^{_WEEKDAY}{date}{_TIME_OF_DAY}$")
    is_valid = arrow.get_validity_mask(matches)
    if year_digits == 2:
        is_valid = is_valid & match_fully(texts, _SHORT_DATE)
    times = ParsedTimes(np.zeros(len(texts), np.int64), *np.zeros((4, len(texts)), bool))
    if is_valid.any():
        matched = _convert_matches(matches.filter(arrow.from_booleans(is_valid)), year_digits)
        for array, values in zip(times, matched, strict=True):
            array[is_valid] = values
    return times


def _convert_matches(matches: pa.StructArray, year_digits: int) -> ParsedTimes:
    def read_integers(group: str, width: int = 1) -> Array:
        padded = compute.ascii_rpad(matches.field(group), width, "0")
        return arrow.to_numpy(padded.cast(pa.int64()), np.int64)

    def read_words(group: str) -> tuple[Array, list[str]]:
        indices, words = arrow.dictionary_encode(compute.ascii_lower(matches.field(group)))
        return indices.astype(np.intp), words

    year, day, hour, minute, second = map(
        read_integers, ("year", "day", "hour", "minute", "second")
    )
    if year_digits == 2:
        year = _FIRST_TWO_DIGIT_YEAR + (year - _FIRST_TWO_DIGIT_YEAR) % 100
    indices, words = read_words("month")
    month = np.array([_MONTHS.get(word, 0) for word in words])[indices]
    first_month = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    first_day, next_first_day = (
        months.astype("datetime64[D]").astype(np.int64) for months in (first_month, first_month + 1)
    )
    is_valid = (month > 0) & (day > 0) & (first_day + day <= next_first_day)

    indices, words = read_words("meridiem")
    has_meridiem, is_afternoon = np.array([(bool(word), word == "p") for word in words])[indices].T
    is_valid &= (hour <= np.where(has_meridiem, 12, 23)) & (minute < 60) & (second < 60)
    hour = np.where(has_meridiem, hour % 12 + 12 * is_afternoon, hour)

    indices, words = read_words("zone")
    has_zone = np.array(list(map(bool, words)))[indices]
    offset_minutes = np.array(list(map(_get_offset_minutes, words)))[indices]
    seconds = (hour * 60 + minute - offset_minutes) * 60 + second
    nanoseconds = read_integers("fraction", 9)
    microseconds = (first_day + day - 1) * MICROSECONDS_PER_DAY
    microseconds += seconds * MICROSECONDS_PER_SECOND + nanoseconds // 1000
    has_clock = match_fully(matches.field("hour"), ".+")
    return ParsedTimes(microseconds, is_valid, has_clock, has_zone, nanoseconds % 1000 > 0)


def _get_offset_minutes(zone: str) -> int:
    if not zone.startswith(("+", "-")):
        return 0
    digits = zone[1:].replace(":", "")
    minutes = int(digits[:2]) * 60 + int(digits[2:] or 0)
    return -minutes if zone[0] == "-" else minutes


def format_time(seconds: float, text_format: TextFormat) -> str:
    """Return the ISO text of a time, which `parse_times` reads under any format of this type."""
    if text_format.type == "DATE":
        day = round(seconds * MICROSECONDS_PER_SECOND / MICROSECONDS_PER_DAY)
        return str(np.datetime64(day, "D"))
    text = str(np.datetime64(round(seconds), "s")).replace("T", " ")
    return text + ("Z" if text_format.type == ZONED_TIMESTAMP else "")
