"""The declarations of the functions that score values over time, and that report incidents.

The entry point is `row_scoring`, which sorts and validates the rows. `series_fit` then transforms
each series (`transforms`), predicts each point from the others (`prediction`), and computes a
tolerance band around the prediction (`bands`). Many series are processed at once, concatenated in
one array (`segments`). The package `incidents` builds on these modules.
"""

from dataclasses import replace
from typing import Any, NoReturn

from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.method import Method
from duckoutlier.core.options import Option

TIME = Option(
    "time",
    str,
    None,
    "The column or STRUCT field of dates, timestamps, years or yyyymmdd keys. "
    "By default, the only column of dates or timestamps.",
)
PERIOD = Option(
    "period",
    str,
    None,
    "The length of the season: hour, day, week, month, year, none, or a number of time steps. "
    "By default, it is inferred.",
)
DIRECTION = Option(
    "direction",
    str,
    "both",
    "The direction of the changes to flag: both, up or down.",
    choices=("both", "up", "down"),
)
MIN_CHANGE = Option(
    "min_change",
    float,
    0.0,
    "The smallest change to flag, as a fraction of the expected value.",
    minimum=0,
)
BAND = Option(
    "band", bool, False, "Add outlier_low and outlier_high, the bounds of the expected range."
)
EVERY = Option(
    "every",
    str,
    "day",
    "The length of a period: minute, hour, day, week, month, quarter or year.",
    choices=("minute", "hour", "day", "week", "month", "quarter", "year"),
)
THROUGH = Option("through", str, None, "The last period that should exist, as a date or a time.")
ACCEPTED_AT = Option(
    "accepted_at",
    str,
    None,
    "Dates or times, as a list or separated by commas. An incident that is open at one is closed.",
)


def _reject_row_scoring(*_: Any, **__: Any) -> NoReturn:
    raise TypeError(
        "a series method has no fit or row expression: it scores a point by its neighbors"
    )


SERIES = Method(
    "series_outliers",
    "Points of a time series that are far from its trend and season.",
    _reject_row_scoring,
    _reject_row_scoring,
    (TIME, PERIOD, DIRECTION, MIN_CHANGE, BAND),
    unstorable_reason=(
        "it judges each point by its neighbours in time, so it has no fit to store, export or send "
        "to Spark. Run it in DuckDB on the history and the new rows together"
    ),
    alias="series",
)
PERIODS = replace(
    SERIES,
    name="period_outliers",
    description="Periods with an unusual row count, fraction of NULLs, median or distinct count.",
    options=(TIME, EVERY, THROUGH, *SERIES.options[1:]),
    kinds=(ColumnKind.NUMBER, ColumnKind.CATEGORY, ColumnKind.TIME),
    alias="periods",
)
SERIES_INCIDENTS = replace(
    SERIES,
    name="series_incidents",
    description="One row for each incident of a time series, such as a spike or a level shift.",
    options=(TIME, PERIOD, DIRECTION, MIN_CHANGE, ACCEPTED_AT),
    alias="",
)
PERIOD_INCIDENTS = replace(
    PERIODS,
    name="period_incidents",
    description="One row for each incident in a table's loads, with the segment that it affects.",
    options=(TIME, EVERY, THROUGH, *SERIES_INCIDENTS.options[1:]),
    naming_options=("segments",),
    alias="",
)
INCIDENT_DECLARATIONS = (SERIES_INCIDENTS, PERIOD_INCIDENTS)
DECLARATIONS = (SERIES, PERIODS, *INCIDENT_DECLARATIONS)
