"""The forms under which an accepted text equals a source's cell.

A CSV reader, dbt or a spreadsheet may have converted an accepted key or value: `00123` to `123`, or
`2026-01-05` to `1/5/2026`. Two texts match if they share a form. The forms are asymmetric, because
a conversion only removes detail: an accepted `123` matches `00123`, but not the reverse.
"""

import re
from collections.abc import Hashable, Iterator, Sequence
from decimal import Decimal
from typing import NamedTuple, TypeAlias

import numpy as np

from duckoutlier import arrow
from duckoutlier.core.text_format import MISSING_TEXTS
from duckoutlier.io.writing import FORMULA_START_PATTERN
from duckoutlier.parsing.times import parse_times_in_order

Forms: TypeAlias = dict[Hashable, int]
"""The cost of each form of one text. A match with a lower cost is a closer one."""

# The costs. In order: the same text, the same value, and a value that has lost information.
IDENTICAL, EQUIVALENT, LOSSY = range(3)
# A spreadsheet keeps 15 significant digits, and Excel's General format saves as few as 9.
MAX_SPREADSHEET_DIGITS = 15
MIN_SPREADSHEET_DIGITS = 9

_MISSING = ("missing",)
_MISSING_TEXTS = {*MISSING_TEXTS, "nan", "NaN", "None"}
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(
    ("false", "f", "no", "n"), False
)
_UNIT_PATTERN = re.compile(r"[%$€£¥]")
_EXPONENT = r"(?:[eE][-+]?\d{1,3})?"
_POINT_NUMBER_PATTERN = re.compile(
    rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:,\d{{3}})+)(?:\.\d*)?|\.\d+){_EXPONENT}"
    r"|[-+]?(?i:inf(?:inity)?)"
)
_COMMA_NUMBER_PATTERN = re.compile(rf"[-+]?(?:\d+|\d{{1,3}}(?:\.\d{{3}})+),\d+{_EXPONENT}")
_PADDED_NUMBER_PATTERN = re.compile(r"\s.*|.*\s|[-+]?0\d.*|\d+\.\d+0")
_ZONE_PATTERN = re.compile(r"(?<=:\d\d)([.,]\d+)? ?(?:Z|[-+]\d\d(?::?\d\d)?)$")
_TIME_OF_DAY_PATTERN = re.compile(r"\d\d?:\d\d")
_DATE_LAYOUTS = (("ymd", 4), ("dmy", 4), ("dmy", 2), ("mdy", 4), ("mdy", 2))


class _Time(NamedTuple):
    date_order: str
    has_zone: bool
    microseconds: int
    """Since 1970, in UTC if `has_zone`."""


def remove_formula_guard(text: str) -> str:
    """Return `text` without the apostrophe that the CSV writer puts before a formula.

    >>> remove_formula_guard("'=A1"), remove_formula_guard("'tis")
    ('=A1', "'tis")
    """
    is_guarded = text.startswith("'") and re.search(FORMULA_START_PATTERN, text[1:])
    return text[1:] if is_guarded else text


def list_source_forms(texts: Sequence[str | None]) -> list[Forms]:
    """Return for each of a source's `texts` the forms to which it may have been converted."""
    stripped_texts = [(text or "").strip() for text in texts]
    local_texts = [_ZONE_PATTERN.sub(r"\1", text) for text in stripped_texts]
    all_times, all_local_times = _parse_times(stripped_texts), _parse_times(local_texts)
    all_forms = []
    for index, (text, stripped) in enumerate(zip(texts, stripped_texts, strict=True)):
        forms: Forms = {stripped: LOSSY}
        if stripped in _MISSING_TEXTS:
            forms[_MISSING] = EQUIVALENT
        if stripped.lower() in _BOOLEANS:
            forms["boolean", _BOOLEANS[stripped.lower()]] = EQUIVALENT
        forms |= _list_source_number_forms(stripped)
        for time in all_local_times[index]:
            local_forms = (form for form in _list_source_time_forms(time) if not form.has_zone)
            forms |= dict.fromkeys(local_forms, LOSSY)
        for time in all_times[index]:
            forms |= dict.fromkeys(_list_source_time_forms(time), EQUIVALENT)
        forms[text] = IDENTICAL
        all_forms.append(forms)
    return all_forms


def list_accepted_forms(texts: Sequence[str | None], source_type: str) -> list[Forms]:
    """Return the forms of each of the accepted `texts` of a column of the SQL `source_type`."""
    is_text_column = source_type.startswith(("VARCHAR", "ENUM"))
    unguarded_texts = [remove_formula_guard(text or "") for text in texts]
    all_times = _parse_times([text.strip() for text in unguarded_texts])
    all_forms = []
    for text, unguarded, times in zip(texts, unguarded_texts, all_times, strict=True):
        forms: Forms = {}
        stripped = unguarded.strip()
        # Among texts, `NA` and `null` are two different values.
        if not unguarded or (stripped in _MISSING_TEXTS and not is_text_column):
            forms[_MISSING] = EQUIVALENT
        if source_type == "BOOLEAN":
            boolean = (_BOOLEANS | {"1": True, "0": False}).get(stripped.lower())
            forms["boolean", boolean] = EQUIVALENT
        elif stripped.lower() in ("true", "false"):
            forms["boolean", _BOOLEANS[stripped.lower()]] = EQUIVALENT
        # No conversion pads a number, so such a text is still as the source had it.
        if not (is_text_column and _PADDED_NUMBER_PATTERN.fullmatch(unguarded)):
            forms |= _list_accepted_number_forms(stripped, is_text_column)
        if source_type == "FLOAT":
            forms |= _list_single_precision_forms(stripped)
        forms |= dict.fromkeys(times, EQUIVALENT)
        forms[unguarded] = EQUIVALENT
        forms[text] = IDENTICAL
        all_forms.append(forms)
    return all_forms


def _parse_number(text: str) -> tuple[Decimal | None, str]:
    """Return the exact number in `text`, if any, and its unit.

    >>> _parse_number("£1,220.50"), _parse_number("-137,94")
    ((Decimal('1220.50'), '£'), (Decimal('-137.94'), ''))
    """
    unit = "".join(_UNIT_PATTERN.findall(text))
    digits = _UNIT_PATTERN.sub("", text).strip()
    if _POINT_NUMBER_PATTERN.fullmatch(digits):
        return Decimal(digits.replace(",", "")), unit
    if _COMMA_NUMBER_PATTERN.fullmatch(digits):
        return Decimal(digits.replace(".", "").replace(",", ".")), unit
    return None, unit


def _round_number(number: Decimal, digit_count: int) -> Decimal:
    return Decimal(f"{number:.{digit_count}g}")


def _list_source_number_forms(text: str) -> Forms:
    number, unit = _parse_number(text)
    if number is None:
        return {}
    rounded = _round_number(number, MAX_SPREADSHEET_DIGITS)
    forms: Forms = {("rounded", rounded, unit): LOSSY, ("number", rounded, unit): LOSSY}
    if len(number.as_tuple().digits) > MIN_SPREADSHEET_DIGITS:
        # The General format rounds the fraction, but keeps at least one of its digits.
        min_digit_count = max(MIN_SPREADSHEET_DIGITS, number.adjusted() + 2)
        for digit_count in range(min_digit_count, MAX_SPREADSHEET_DIGITS):
            forms["number", _round_number(number, digit_count), unit] = LOSSY
    forms["number", number, unit] = EQUIVALENT
    return forms


def _list_accepted_number_forms(text: str, keeps_unit: bool) -> Forms:
    number, unit = _parse_number(text)
    if number is None:
        return {}
    forms: Forms = {}
    for form_unit in (unit,) if keeps_unit else (unit, ""):
        forms["number", number, form_unit] = EQUIVALENT
        if number.as_tuple().exponent != 0:  # It may have been a DOUBLE. An integer is exact.
            forms["rounded", _round_number(number, MAX_SPREADSHEET_DIGITS), form_unit] = LOSSY
    return forms


def _list_single_precision_forms(text: str) -> Forms:
    """Undo the widening of a FLOAT to a DOUBLE, which turns 0.1 into 0.10000000149011612."""
    number, _ = _parse_number(text)
    if number is None:
        return {}
    with np.errstate(over="ignore"):
        return {("number", Decimal(str(np.float32(float(number)))), ""): EQUIVALENT}


def _parse_times(texts: Sequence[str]) -> list[list[_Time]]:
    """Return each valid reading of each text as a time. A time of day is one on 1 January 1970."""
    dated_texts = arrow.from_strings(
        [f"1970-01-01 {text}" if _TIME_OF_DAY_PATTERN.match(text) else text for text in texts]
    )
    readings: list[list[_Time]] = [[] for _ in texts]
    for date_order, year_digits in _DATE_LAYOUTS:
        times = parse_times_in_order(dated_texts, date_order, year_digits)
        for index in np.flatnonzero(times.is_valid).tolist():
            has_zone, microseconds = bool(times.has_zone[index]), int(times.microseconds[index])
            readings[index].append(_Time(date_order, has_zone, microseconds))
    return readings


def _list_source_time_forms(time: _Time) -> Iterator[_Time]:
    """Yield `time` with and without a zone, in each date order to which a tool may convert it."""
    # No tool swaps the day and the month, so 01/02/2026 does not match 02/01/2026.
    is_iso = time.date_order == "ymd"
    for date_order in ("ymd", "dmy", "mdy") if is_iso else ("ymd", time.date_order):
        for has_zone in (False, True):
            yield _Time(date_order, has_zone, time.microseconds)
