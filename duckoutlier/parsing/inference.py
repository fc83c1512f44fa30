"""Inferring a column's format from its distinct texts and their counts.

The format is that of most cells. The others are markers of a missing value if they are words that
recur, and otherwise invalid. docs/files.md states the rules.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.text_format import MISSING_TEXTS, ZONED_TIMESTAMP, TextFormat
from duckoutlier.errors import InputError, format_count
from duckoutlier.numerics import Array
from duckoutlier.parsing import compute
from duckoutlier.parsing.codes import has_codes, has_ranges
from duckoutlier.parsing.numbers import (
    ANY_UNIT_PATTERN,
    OTHER_MARK,
    count_decimals,
    parse_numbers,
    write_number_pattern,
)
from duckoutlier.parsing.texts import match_any, match_fully, select_texts, trim_whitespace
from duckoutlier.parsing.times import parse_times, parse_times_in_order

# Only this many of the most frequent texts are examined: enough for every day of 25 years.
MAX_DISTINCT_COUNT = 10_000
# A column with more recurring words than this has them as values or as errors.
MAX_MARKER_COUNT = 5
# Where markers outnumber the values, fewer distinct values than this are levels of a category.
MIN_DISTINCT_COUNT_AMONG_MARKERS = 10
# One cell that needs the other decimal mark may be a typo, unless it is this fraction of the cells
# that have a separator.
MIN_DECIDING_FRACTION = 0.05
# A column is examined in full if this fraction of a sample's distinct texts may be values.
MIN_SCREENING_FRACTION, SCREENING_ROW_COUNT = 0.25, 2048

_MARKER = re.compile(r"\D*|#DIV/0!|[<>≤≥].*|[\d.,]+ ?\+")
_DATE_START = r"(?:[A-Za-z]{3,9}\.?,? ){0,1}(?:\d{1,4}|[A-Za-z]{3,9})(?:st|nd|rd|th)?"
_DATE_LIKE = rf"{_DATE_START}[-/., ]+(?:\d\d?|[A-Za-z]{{3,9}})(?:st|nd|rd|th)?[-/., ]+\d.*"
_NUMBER_LIKE = f"{write_number_pattern('.')}|{write_number_pattern(',')}"
_SPELLINGS = (("ymd", 4), ("dmy", 4), ("mdy", 4), ("dmy", 2), ("mdy", 2))


class FormatHints(NamedTuple):
    """What is known from outside the column."""

    decimal_mark: str | None = None
    """The decimal mark that the user has specified."""
    date_order: str | None = None
    """The date order that the user has specified."""
    markers: tuple[str, ...] = ()
    """The user's words for a missing value."""
    other_columns_mark: str | None = None
    """The decimal mark that the source's other columns need."""
    delimiter: str | None = None
    forced_kind: ColumnKind | None = None
    """The kind that the user has declared. One valid cell is then enough for a format."""


class ValueCounts(NamedTuple):
    texts: pa.Array
    counts: Array

    @classmethod
    def from_column(cls, texts: Any) -> "ValueCounts":
        """Count an Arrow array or chunked array, and keep the most frequent texts."""
        distinct = compute.value_counts(texts)
        counts = arrow.to_numpy(distinct.field("counts"), np.int64)
        order = np.argsort(-counts, kind="stable")
        if len(order) > MAX_DISTINCT_COUNT:
            # Texts that are equally frequent are taken at even steps, since a file is often sorted.
            is_tied = counts[order] == counts[order[MAX_DISTINCT_COUNT]]
            frequent, tied = order[: is_tied.argmax()], order[is_tied]
            steps = np.linspace(0, len(tied) - 1, MAX_DISTINCT_COUNT - len(frequent)).astype(int)
            order = np.concatenate([frequent, tied[steps]])
        return cls(distinct.field("values").take(arrow.from_numpy(order)), counts[order])

    def select_entries(self, mask: Array) -> "ValueCounts":
        return ValueCounts(select_texts(self.texts, mask), self.counts[mask])

    def count_cells(self, mask: Array) -> int:
        return int(self.counts[mask].sum())

    def drop_missing(self, markers: Sequence[str] = ()) -> "ValueCounts":
        """Return the counts of the trimmed texts that are not missing."""
        texts = trim_whitespace(self.texts)
        is_present = arrow.get_validity_mask(texts) & ~match_any(texts, (*MISSING_TEXTS, *markers))
        return ValueCounts(texts, self.counts).select_entries(is_present)


class FormatInference(NamedTuple):
    text_format: TextFormat | None = None
    """None for a column of text."""
    marker_counts: tuple[tuple[str, int], ...] = ()
    ambiguous_cell: str | None = None
    """A cell that has two readings, if nothing tells which is meant."""
    has_separators: bool = False
    """Whether some of its numbers have a point or a comma."""


def describe_ambiguity(name: str, inference: FormatInference) -> str:
    """Return why the column `name` cannot be measured, given that it has an `ambiguous_cell`."""
    cell = inference.ambiguous_cell or ""
    if inference.text_format and inference.text_format.is_number:
        return (
            f'column "{name}" holds numbers, but "{cell}" may have a decimal '
            f"{'comma' if ',' in cell else 'point'} or a thousands separator"
        )
    return f'column "{name}" holds dates, but "{cell}" may start with the day or with the month'


def describe_markers(name: str, inference: FormatInference) -> list[str]:
    return [
        f'{marker!r} in {format_count(count, "cell")} of "{name}" counts as missing'
        for marker, count in inference.marker_counts
    ]


def find_revised_marks(inferences: Sequence[FormatInference]) -> dict[int, str]:
    """Return `other_columns_mark`, by index, for the columns that it may change."""
    required_marks = {
        j: inference.text_format.decimal_mark
        for j, inference in enumerate(inferences)
        if inference.text_format and inference.has_separators
        if not inference.text_format.is_ambiguous
    }
    mark_counts = Counter(required_marks.values())
    revised = {}
    for j, (text_format, *_) in enumerate(inferences):
        other_marks = [
            mark
            for mark, count in mark_counts.items()
            if count > 1 or mark != required_marks.get(j)
        ]
        if text_format is None or len(other_marks) != 1:
            continue
        may_change = text_format.is_ambiguous or text_format.decimal_mark == ","
        if may_change and other_marks[0] != text_format.decimal_mark:
            revised[j] = other_marks[0]
    return revised


def may_have_format(sample: Any) -> bool:
    """Return whether a column is worth passing to `infer_format`, given some of its cells."""
    texts = ValueCounts.from_column(sample).drop_missing().texts
    if len(texts) <= 1:  # The sample may have only a marker.
        return True
    return match_fully(texts, f"{_NUMBER_LIKE}|{_DATE_LIKE}").mean() >= MIN_SCREENING_FRACTION


def infer_format(value_counts: ValueCounts, hints: FormatHints) -> FormatInference:
    """Infer a column's format and its markers of a missing value.

    >>> texts = arrow.from_strings(["1,5", "2,25", "3", "s", "s", "4", "1o5"])
    >>> inference = infer_format(ValueCounts.from_column(texts), FormatHints())
    >>> inference.text_format.decimal_mark, inference.marker_counts
    (',', (('s', 2),))
    """
    value_counts = value_counts.drop_missing(hints.markers)
    is_number = match_fully(value_counts.texts, _NUMBER_LIKE)
    is_date = match_fully(value_counts.texts, _DATE_LIKE) & ~is_number
    if hints.forced_kind:
        is_number &= hints.forced_kind is ColumnKind.NUMBER
        is_date &= hints.forced_kind is ColumnKind.TIME
    if value_counts.count_cells(is_date) > value_counts.count_cells(is_number):
        inference = _infer_time_format(value_counts.select_entries(is_date), hints)
    elif is_number.any():
        inference = _infer_number_format(value_counts.select_entries(is_number), hints)
    else:
        return FormatInference()
    if (text_format := inference.text_format) is None:
        return inference

    either_reading = text_format.resolve_with_defaults()
    if text_format.is_number:
        _, is_valid = parse_numbers(value_counts.texts, either_reading)
        if not hints.forced_kind and has_codes(*value_counts, is_valid):
            return FormatInference()
        if text_format.type == "DOUBLE":
            texts, cell_counts = value_counts.select_entries(is_valid)
            decimal_count = count_decimals(texts, either_reading.decimal_mark, cell_counts)
            text_format = text_format._replace(decimal_count=decimal_count)
    else:
        is_valid = parse_times(value_counts.texts, either_reading).is_valid
    marker_counts = _find_markers(value_counts.select_entries(~is_valid))
    marker_count = sum(count for _, count in marker_counts)
    if not (hints.forced_kind or _is_majority(value_counts, is_valid, marker_count)):
        return FormatInference()
    text_format = text_format.add_markers([*hints.markers, *dict(marker_counts)])
    return inference._replace(text_format=text_format, marker_counts=marker_counts)


def infer_column_format(
    name: str, value_counts: ValueCounts, hints: FormatHints
) -> FormatInference:
    """Like `infer_format`, but raise InputError if no cell of the column has the forced kind."""
    inference = infer_format(value_counts, hints)
    texts = value_counts.drop_missing(hints.markers).texts
    if hints.forced_kind and inference.text_format is None and len(texts):
        noun = "a number" if hints.forced_kind is ColumnKind.NUMBER else "a date or a timestamp"
        raise InputError(
            f'roles: no cell of the text column "{name}" is {noun}, as its role requires. One is '
            f"{texts[0].as_py()!r}. Cast the column, or choose another role"
        )
    return inference


def _find_markers(unparsed: ValueCounts) -> tuple[tuple[str, int], ...]:
    totals: dict[str, int] = {}
    for text, count in zip(unparsed.texts.to_pylist(), unparsed.counts.tolist(), strict=True):
        if _MARKER.fullmatch(text):
            totals[text] = totals.get(text, 0) + count
    recurring = sorted((-count, text) for text, count in totals.items() if count > 1)
    return tuple((text, -negated) for negated, text in recurring[:MAX_MARKER_COUNT])


def _is_majority(value_counts: ValueCounts, is_valid: Array, marker_count: int) -> bool:
    valid_count, other_count = map(value_counts.count_cells, (is_valid, ~is_valid))
    if is_valid.sum() >= MIN_DISTINCT_COUNT_AMONG_MARKERS:
        other_count -= marker_count
    return valid_count > other_count


def _infer_number_format(numbers: ValueCounts, hints: FormatHints) -> FormatInference:
    unit = _find_unit(numbers)
    fits = {mark: match_fully(numbers.texts, write_number_pattern(mark)) for mark in OTHER_MARK}
    has_separator = match_fully(numbers.texts, ".*[.,].*")
    is_integer = match_fully(numbers.texts, r"-?\d{1,15}").all()
    text_format = TextFormat("BIGINT" if is_integer else "DOUBLE", unit=unit)
    if hints.decimal_mark or not has_separator.any():
        mark = hints.decimal_mark or "."
        return FormatInference(text_format._replace(decimal_mark=mark))

    fits_both = has_separator & fits["."] & fits[","]
    votes = {mark: numbers.count_cells(fits[mark] & ~fits[OTHER_MARK[mark]]) for mark in fits}
    mark = max(votes, key=votes.__getitem__)
    min_votes = min(2, MIN_DECIDING_FRACTION * numbers.count_cells(has_separator))
    if votes[mark] >= min_votes or not fits_both.any():
        may_be_ranges = mark == "," and not (unit or hints.forced_kind)
        if may_be_ranges and has_ranges(numbers.texts, hints.other_columns_mark):
            return FormatInference()
        return FormatInference(text_format._replace(decimal_mark=mark), has_separators=True)

    example = select_texts(numbers.texts, fits_both)[0].as_py()
    mark = hints.other_columns_mark or _get_default_mark(example, unit, hints.delimiter)
    text_format = text_format._replace(decimal_mark=mark, is_ambiguous=True)
    return FormatInference(
        text_format, ambiguous_cell=None if mark else example, has_separators=True
    )


def _get_default_mark(example: str, unit: str, delimiter: str | None) -> str:
    """Return the decimal mark for a cell such as 1.234 or 1,234, or "" if nothing decides it."""
    if "," in example:
        return "." if delimiter == "," or unit not in ("", "%") else ""
    # Spreadsheets save with semicolons where the decimal mark is a comma.
    return "" if delimiter == ";" else "."


def _find_unit(numbers: ValueCounts) -> str:
    """Return the most frequent unit. A currency is often written on some rows only, whereas a
    percent sign changes the scale, and so counts only if most cells have it."""
    matches = compute.extract_regex(numbers.texts, f"(?P<unit>{ANY_UNIT_PATTERN})")
    has_unit = arrow.get_validity_mask(matches)
    indices, units = arrow.dictionary_encode(select_texts(matches, has_unit).field("unit"))
    counts = np.bincount(indices.astype(np.intp), numbers.counts[has_unit], len(units))
    bare_count = numbers.count_cells(~has_unit & ~match_fully(numbers.texts, "0"))
    candidates = [
        (count, unit)
        for count, unit in zip(counts.tolist(), units, strict=True)
        if unit != "%" or count > bare_count
    ]
    return max(candidates, default=(0, ""))[1]


def _infer_time_format(dates: ValueCounts, hints: FormatHints) -> FormatInference:
    spellings = [
        (order, digit_count)
        for order, digit_count in _SPELLINGS
        if hints.date_order in (None, order) or order == "ymd"
    ]
    readings = {spelling: parse_times_in_order(dates.texts, *spelling) for spelling in spellings}
    votes = {spelling: dates.count_cells(times.is_valid) for spelling, times in readings.items()}
    date_order, year_digits = max(votes, key=votes.__getitem__)
    times = readings[date_order, year_digits]
    if not times.is_valid.any():
        return FormatInference()

    if 2 * dates.count_cells(times.has_zone) > votes[date_order, year_digits]:
        type_name = ZONED_TIMESTAMP
    else:
        type_name = "TIMESTAMP" if times.has_time_of_day.any() else "DATE"
    text_format = TextFormat(type_name, date_order=date_order, year_digits=year_digits)
    is_tied = date_order == "dmy" and votes.get(("mdy", year_digits)) == votes["dmy", year_digits]
    if is_tied:
        # With points between its parts, a date starts with the day.
        is_ambiguous = times.is_valid & ~match_fully(dates.texts, r"\d+\..*")
        if is_ambiguous.any():
            example = select_texts(dates.texts, is_ambiguous)[0].as_py()
            return FormatInference(text_format._replace(date_order=""), ambiguous_cell=example)
    return FormatInference(text_format)
