"""Format the reason for a flagged point, and the errors for a series that cannot be scored."""

import math
from functools import lru_cache

import numpy as np

from duckoutlier.core.columns import ColumnKind
from duckoutlier.errors import format_count
from duckoutlier.explanations.sentences import format_cell_value
from duckoutlier.methods.series import calendar
from duckoutlier.methods.series.series_fit import MIN_POINT_COUNT

# The names in the standard library depend on the locale.
WEEKDAY_NAMES = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
MONTH_NAMES = (
    "January",
    "February",
    "March",
    "April",
    "May",
    "June",
    "July",
    "August",
    "September",
    "October",
    "November",
    "December",
)
MINUTES_PER_DAY = 24 * 60
# From this ratio of a value to its expected value, a reason gives a multiple and not a percentage.
MIN_RATIO_FOR_MULTIPLE = 3
# From this ratio, it gives neither.
MAX_REPORTED_RATIO = 1e9


def format_point_reason(
    value: float, expected: float, season_phrase: str, value_kind: str, starts_shift: bool
) -> str:
    """Return the reason for a flagged point.

    Args:
        season_phrase: From `format_season_phrase`.
        value_kind: "fraction", "amount", or "number" for a series that may be negative.
        starts_shift: Whether a lasting level shift starts at the point.

    >>> format_point_reason(412, 1031.7, " on a Tuesday", "amount", False)
    '412 (expected about 1,030 on a Tuesday; 60% lower)'
    >>> format_point_reason(1, 0.0123, "", "fraction", True)
    '100% (expected about 1.2%; a lasting shift starts here)'
    """
    if value_kind == "fraction":
        value_text = format_percentage(value)
        expected_text = format_percentage(expected)
    else:
        value_text = format_cell_value(ColumnKind.NUMBER, value, ())
        expected_text = format_rounded(expected, abs(value - expected))
    details = [f"expected about {expected_text}{season_phrase}"]
    if value_kind == "amount" and expected > 0 and value / expected < MAX_REPORTED_RATIO:
        details.append(_format_ratio(value / expected))
    if starts_shift:
        details.append("a lasting shift starts here")
    return f"{value_text} ({'; '.join(details)})"


def format_flat_line_reason(value: float, point_count: int, noun: str) -> str:
    """Return the reason for a point of a stuck run.

    >>> format_flat_line_reason(51.25, 48, "row")
    '51.25 (stuck at this value for 48 rows)'
    """
    value_text = format_cell_value(ColumnKind.NUMBER, value, ())
    return f"{value_text} (stuck at this value for {format_count(point_count, noun)})"


def format_season_phrase(basis: str, wall_seconds: float, is_intraday: bool) -> str:
    """Return the phrase for a point's phase in its season.

    Args:
        basis: One of `EXPECTATION_BASES`. Any but the name of a season is returned unchanged.
        wall_seconds: The local time of the point, in seconds since 1970.
        is_intraday: Whether to include the time of day.

    >>> format_season_phrase("week", 5.5 * 86_400, True)
    ' on a Tuesday at 12:00'
    """
    return _format_phrase_for_minute(basis, int(wall_seconds // 60), is_intraday)


@lru_cache(maxsize=4096)
def _format_phrase_for_minute(basis: str, wall_minutes: int, is_intraday: bool) -> str:
    day_number, minute_of_day = divmod(wall_minutes, MINUTES_PER_DAY)
    date = np.array(day_number, "datetime64[D]")
    hour, minute = divmod(minute_of_day, 60)
    time_phrase = f" at {hour:02}:{minute:02}" if is_intraday else ""
    weekday_phrase = f" on a {WEEKDAY_NAMES[calendar.get_weekday(date)]}{time_phrase}"
    phrases = {
        "hour": f" at minute {minute} of an hour",
        "day": time_phrase,
        "weekend": weekday_phrase,
        "week": weekday_phrase,
        "month": " on this day of the month",
        "weeks": " at this time of year",
        "months": f" in {MONTH_NAMES[calendar.get_month(date)]}",
    }
    return phrases.get(basis, basis)


def format_duplicate_time_error(column_name: str, wall_seconds: float) -> str:
    time_text = format_cell_value(ColumnKind.TIME, wall_seconds, ())
    return (
        f'the time {time_text} is repeated in "{column_name}", and a series has one row '
        "for each time. Tell the series apart with group_by, or use period_outliers on raw rows"
    )


def format_short_history_error(point_count: int, noun: str) -> str:
    return (
        f"the history is too short: {format_count(point_count, noun)} with a value, "
        f"and at least {MIN_POINT_COUNT} are needed"
    )


def format_missing_season_error(period: str | int) -> str:
    return (
        f"the history is too short for period := {period!r}: it needs two cycles, "
        "each of several points"
    )


def format_percentage(fraction: float) -> str:
    return f"{100 * fraction:.1f}".removesuffix(".0") + "%"


def format_rounded(value: float, difference: float) -> str:
    """Round to three significant digits, or to as many as are needed to show `difference`."""
    if not value or not math.isfinite(value + difference):
        return f"{value:.3g}"
    digit_count = max(3, 2 + math.floor(math.log10(abs(value)) - math.log10(difference)))
    rounded = float(f"{value:.{digit_count}g}")
    return f"{rounded:,.15g}"


def _format_ratio(ratio: float) -> str:
    """Describe the `ratio` of a value to its expected value, as in "60% lower"."""
    if ratio >= MIN_RATIO_FOR_MULTIPLE:
        return f"{format_rounded(round(ratio, 1), ratio)} times as high"
    percent = abs(ratio - 1) * 100
    if 0 < ratio < 1:
        percent = min(percent, 99)  # "100% lower" is reserved for a value of exactly 0.
    percent_text = f"{percent:.0f}" if percent >= 1 else f"{percent:.1g}"
    return f"{percent_text}% {'higher' if ratio > 1 else 'lower'}"
