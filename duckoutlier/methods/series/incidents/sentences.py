"""The parts of an incident's reason."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import numpy as np

from duckoutlier.core.columns import ColumnKind
from duckoutlier.explanations.sentences import format_cell_value
from duckoutlier.methods.series.calendar import DAY_SECONDS
from duckoutlier.methods.series.incidents.episodes import MAX_SHIFT_POINTS, Kind
from duckoutlier.methods.series.reason_text import (
    MAX_REPORTED_RATIO,
    MONTH_NAMES,
    format_percentage,
    format_rounded,
)

Unit: TypeAlias = Literal["amount", "fraction", "number"]
"""Only the change of an amount is given as a ratio."""
MAX_LISTED_COUNT = 3
# A smaller ratio of a value to its expected value is given as a percentage, not as a multiple.
MIN_RATIO_FOR_MULTIPLE = 1.5


def format_time(wall_seconds: float) -> str:
    """Return a local time in words.

    >>> format_time(0), format_time(90_000)
    ('1 January 1970', '2 January 1970 at 01:00')
    """
    date_text, time_text = str(np.datetime64(round(wall_seconds), "s")).split("T")
    year, month, day = map(int, date_text.rsplit("-", 2))
    date_text = f"{day} {MONTH_NAMES[month - 1]} {year}"
    if wall_seconds % DAY_SECONDS == 0:
        return date_text
    return f"{date_text} at {time_text.removesuffix(':00')}"


def format_time_range(first_seconds: float, last_seconds: float, is_open: bool) -> str:
    """Return the phrase for an incident whose first and last points have these local times."""
    if is_open:
        return f"since {format_time(first_seconds)}"
    if first_seconds == last_seconds:
        return f"on {format_time(first_seconds)}"
    return f"from {format_time(first_seconds)} to {format_time(last_seconds)}"


def format_change(
    name: str, kind: Kind, value: float, expected: float, unit: Unit, time_range: str
) -> str:
    """Describe how the series `name` has changed.

    >>> format_change("visits", Kind.DIP, 412, 1031.7, "amount", "on 4 March 2025")
    'visits 60% below the usual on 4 March 2025 (412, expected about 1,030)'
    """
    if unit == "fraction":
        value_text, expected_text = format_percentage(value), format_percentage(expected)
    else:
        value_text = format_cell_value(ColumnKind.NUMBER, value, ())
        expected_text = format_rounded(expected, abs(value - expected) or abs(expected))
    comparison = f"{value_text}, expected about {expected_text}"
    if kind is Kind.FLAT_LINE:
        return f"{name} stuck at {value_text} {time_range}"
    if kind is Kind.NEW_LEVEL:
        return f"{name} at a level never seen before {time_range} ({comparison})"
    if unit != "amount" or expected <= 0 or not 0 < value / expected < MAX_REPORTED_RATIO:
        return f"{name} {value_text} {time_range} (expected about {expected_text})"
    ratio = value / expected
    if ratio >= MIN_RATIO_FOR_MULTIPLE:
        change = f"{format_rounded(ratio, ratio)} times"
    else:
        change = f"{np.clip(100 * abs(ratio - 1), 1, 99):.0f}% {'above' if ratio > 1 else 'below'}"
    return f"{name} {change} the usual {time_range} ({comparison})"


def format_list(texts: Sequence[str]) -> str:
    """Join the first `texts`, and count the others.

    >>> format_list(["a", "b", "c", "d", "e"])
    'a, b, c and 2 more'
    """
    omitted_count = len(texts) - MAX_LISTED_COUNT
    listed = ", ".join(texts[:MAX_LISTED_COUNT])
    return f"{listed} and {omitted_count:,} more" if omitted_count > 0 else listed


def format_closing_clauses(other_names: Sequence[str], is_settled: bool) -> str:
    """Return the end of a reason: the other metrics that changed, and a closure by time."""
    clauses = f"; also changed: {format_list(other_names)}" if other_names else ""
    if is_settled:
        clauses += f"; closed after {MAX_SHIFT_POINTS} periods, and the new level is now the norm"
    return clauses
