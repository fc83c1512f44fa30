"""The result of the incident functions, and the rules that both of them share."""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.series.calendar import HOUR_SECONDS
from duckoutlier.methods.series.incidents.episodes import Kind

# A series that deviates again so soon after it has recovered still has the same problem. The
# shorter of the two limits applies.
MAX_COOLDOWN_SECONDS = 6 * HOUR_SECONDS
MAX_COOLDOWN_STEPS = 48
# Normal noise starts an episode at a point with at most this probability.
MAX_POINT_P_VALUE = 2e-5
# The probability that normal noise starts an episode in any of a group's series at one time.
FAMILY_P_VALUE = 0.002


class Incident(NamedTuple):
    """A row of the result. Times are in seconds since 1970.

    Each group also has one status row, which has no `kind`. Its `reason` says why the group could
    not be checked, and is empty if it could.
    """

    group: int
    reason: str
    kind: Kind | None = None
    start_seconds: float = np.nan
    end_seconds: float = np.nan
    """The first time at which it no longer applies, or NaN while it is open."""
    metric: str = ""
    value: float = np.nan
    expected: float = np.nan
    score: float = np.nan
    segment_rows: tuple[int, ...] = ()
    """For each affected segment, the index of an input row that belongs to it."""
    period_seconds: tuple[float, ...] = ()
    """The start of each of its periods."""
    later_period_count: int = 0
    """The number of checked periods after its last one."""


def compute_cooldown_seconds(step_seconds: float) -> float:
    """Return how long after a recovery a further episode joins the same incident."""
    return min(MAX_COOLDOWN_SECONDS, MAX_COOLDOWN_STEPS * step_seconds)


def compute_point_p_value(series_count: int) -> float:
    """Return `Tracks.p_value` for a group of `series_count` series, by Bonferroni's correction."""
    return min(MAX_POINT_P_VALUE, FAMILY_P_VALUE / series_count)
