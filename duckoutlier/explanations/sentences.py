"""Formats the sentences for suspect times and levels. `reason_writer` formats those for numbers."""

from collections.abc import Sequence

import numpy as np

from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.explanation import CellKind
from duckoutlier.core.factors import format_level
from duckoutlier.explanations.reason_writer import count_predictor_digits
from duckoutlier.numerics import Array

SECONDS_PER_MINUTE = 60
SECONDS_PER_DAY = 86_400
SECONDS_PER_CENTURY = 100 * 365.2425 * SECONDS_PER_DAY


def describe_suspect_time(
    column_name: str, observed: float, expected: float, predictor_text: str
) -> str:
    """Return the sentence for a suspect time. Both times are in seconds since 1970.

    >>> describe_suspect_time("day", -1378252800, 1782950400.5, "")
    'day 1926-04-30 (expected about 2026-07-02; wrong century?)'
    """
    centuries = (observed - expected) / SECONDS_PER_CENTURY
    rounded_centuries = round(centuries)
    is_wrong_century = rounded_centuries != 0 and abs(centuries - rounded_centuries) < 0.1
    hint = "; wrong century?" if is_wrong_century else ""
    expected = round_expected_time(observed, expected)
    return (
        f"{column_name} {_format_time(observed)} "
        f"(expected about {_format_time(expected)}{predictor_text}{hint})"
    )


def describe_suspect_text(cell: str, kind: CellKind, expected: str | None) -> str:
    """Return the sentence for a text or a code that is wrong on its own.

    >>> describe_suspect_text("zip '1234'", CellKind.FORMAT, "'99999'")
    "zip '1234' (expected a format like '99999')"
    """
    if kind == CellKind.PLACEHOLDER:
        detail = "a placeholder?"
    elif kind == CellKind.CONSTRAINT:
        detail = "repeated, though its column is otherwise unique"
    elif kind == CellKind.FORMAT:
        detail = f"expected a format like {expected}" if expected else "an unusual format"
    elif kind == CellKind.TYPO and not expected:
        detail = "a typo of a more frequent value?"
    else:
        detail = f"expected {expected}" if expected else "not one of its usual values"
    return f"{cell} ({detail})"


def describe_dependency(cell: str, other_cell: str, expected: str | None) -> str:
    """Return the sentence for a cell that contradicts another.

    >>> describe_dependency("city 'Dothan'", "zip 35957", "'Boaz'")
    "city 'Dothan' (expected 'Boaz' for zip 35957)"
    """
    if expected is None:
        return f"{cell} (does not match {other_cell})"
    return f"{cell} (expected {expected} for {other_cell})"


def describe_order(cell: str, other_cell: str, kind: str | None, is_below: bool) -> str:
    """Return the sentence for a cell that is on the wrong side of another.

    >>> describe_order("shipped 2024-01-03", "ordered 2024-01-05", ColumnKind.TIME, True)
    'shipped 2024-01-03 (before ordered 2024-01-05)'
    """
    below, above = ("before", "after") if kind == ColumnKind.TIME else ("below", "above")
    return f"{cell} ({below if is_below else above} {other_cell})"


def round_expected_time(observed: float, expected: float) -> float:
    """Round `expected` to a day if `observed` is a date, and otherwise to a second."""
    unit_seconds = 1 if observed % SECONDS_PER_DAY else SECONDS_PER_DAY
    return round(expected / unit_seconds) * unit_seconds


def describe_suspect_time_of_day(
    column_name: str, observed: float, expected: float, predictor_text: str
) -> str:
    """Return the sentence for a suspect TIME. Both times are in seconds since midnight.

    >>> describe_suspect_time_of_day("opens", 3 * 3600, 9 * 3600 + 100.5, "")
    'opens 03:00:00 (expected about 09:02:00)'
    """
    return (
        f"{column_name} {format_time_of_day(observed)} "
        f"(expected about {format_expected_time_of_day(observed, expected)}{predictor_text})"
    )


def format_expected_time_of_day(observed: float, expected: float) -> str:
    """Format `expected`, to the minute if `observed` has no seconds."""
    unit_seconds = 1 if observed % SECONDS_PER_MINUTE else SECONDS_PER_MINUTE
    return format_time_of_day(round(expected / unit_seconds) * unit_seconds)


def format_time_of_day(seconds: float) -> str:
    """Format seconds since midnight as HH:MM:SS. A value outside the day wraps around."""
    return str(np.datetime64(round(seconds), "s")).partition("T")[2]


def describe_level(column_name: str, level: str | float) -> str:
    return f"{column_name} {repr(level) if isinstance(level, str) else format_level(level)}"


def describe_predictor_levels(levels: Sequence[str], has_numeric_predictors: bool) -> str:
    """Return the clause that names the factor levels on which an expected value is conditioned."""
    listing = " and ".join(filter(None, [", ".join(levels[:-1]), levels[-1]]))
    suffix = ", given the other columns" if has_numeric_predictors else ""
    return f" for {listing}{suffix}"


def describe_unusable_cells(column_names: Sequence[str], x: Array) -> list[str]:
    """Return a text for each row of `x` (row, column) that names its non-finite cells."""
    # A cell's state is 0 if it is finite, 1 if it is missing, and 2 if it is infinite.
    states = np.isnan(x) + 2 * np.isinf(x).view(np.uint8)
    row_patterns = [row.tobytes() for row in states]
    texts_by_pattern: dict[bytes, str] = {}
    for pattern in set(row_patterns):
        texts_by_pattern[pattern] = "; ".join(
            f"{name} is {'missing' if state == 1 else 'infinite'}"
            for name, state in zip(column_names, pattern, strict=True)
            if state
        )
    return [texts_by_pattern[pattern] for pattern in row_patterns]


def format_cell_value(
    kind: str | None, value: float, texts: Sequence[str], is_code: bool = False
) -> str:
    """Format a cell. A categorical `value` is an index into `texts`. A code keeps all its digits,
    and has no separators."""
    if kind == ColumnKind.CATEGORY:
        return repr(texts[int(value)])
    if kind == ColumnKind.TIME:
        return _format_time(value)
    if is_code:
        return f"{value:.15g}"
    if kind == ColumnKind.TIME_OF_DAY:
        return format_time_of_day(value)
    return f"{value:,.{count_predictor_digits(value)}g}"


def _format_time(seconds: float) -> str:
    text = str(np.datetime64(round(seconds), "s"))
    return text.removesuffix("T00:00:00").replace("T", " ")
