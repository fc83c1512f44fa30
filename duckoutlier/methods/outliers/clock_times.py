"""Times of day, which wrap at midnight. They are unwrapped, so that linear models apply to them.

A time of day is either HHMM, which is modeled in minutes, or a number of seconds.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.expressions.nodes import Expression, clip, floor, where
from duckoutlier.methods.outliers.arrays import (
    compute_weighted_mean,
    evaluate_on_arrays,
    take_per_group,
)
from duckoutlier.methods.outliers.fences import ColumnFences
from duckoutlier.numerics import Array

HOURS_PER_DAY = 24
MINUTES_PER_DAY = 1440.0
SECONDS_PER_DAY = 86_400.0
MAX_HHMM = 2400.0
# An unwrapped time lies within this many days of 0.
MAX_UNWRAPPED_DAYS = 3.0
# Times whose mean resultant length is below this are spread around the clock, and have no mean.
MIN_RESULTANT_LENGTH = 0.2


class ClockModel(NamedTuple):
    """Each time of day is shifted by whole days to within 12 hours of a reference.

    The reference is the column's center, or the row's time in the anchor column plus an offset.
    The second keeps a difference such as end - start the same on both sides of midnight. The arrays
    have shape (group, column) unless stated otherwise.
    """

    is_clock: Array
    is_hhmm: Array
    center: Array
    """A fraction of a day, like `anchor_offset`."""
    anchor_index: Array
    """(group, 1): the time of day with the fewest missing cells."""
    follows_anchor: Array
    anchor_offset: Array

    @property
    def _period(self) -> Array:
        return np.where(self.is_hhmm, MINUTES_PER_DAY, SECONDS_PER_DAY)

    @property
    def periods(self) -> Array:
        """The length of a day in each unwrapped column, or 0 for the other columns."""
        return self._period * self.is_clock

    def convert_to_days(self, x: Expression) -> tuple[Expression, Expression]:
        """Return each cell of `x` in days since midnight, and whether it is a possible time."""
        hhmm = clip(x, 0.0, MAX_HHMM)
        hours = floor(hhmm / 100.0)
        minutes = hhmm - hours * 100.0
        is_possible = (hhmm.equals(x) & (minutes < 60.0)) | ~self.is_hhmm
        days = where(self.is_hhmm, hours * 60.0 + minutes, x) / self._period
        return days - floor(days), is_possible

    def unwrap(self, x: Expression, not_null: Expression) -> Expression:
        """Return the row `x` with its times of day unwrapped. An impossible time gets a value
        outside the fences of `replace_fences`."""
        days, is_possible = self.convert_to_days(x)
        centered = _shift_towards(days, self.center)
        has_anchor = (not_null & is_possible).take(self.anchor_index)[0]
        anchored = _shift_towards(days, centered.take(self.anchor_index)[0] + self.anchor_offset)
        unwrapped = where(has_anchor & self.follows_anchor, anchored, centered)
        unwrapped = where(is_possible, unwrapped, 2 * MAX_UNWRAPPED_DAYS)
        return where(self.is_clock, floor(unwrapped * self._period + 0.5), x)

    def wrap(self, unwrapped: Expression, x: Expression) -> Expression:
        """Convert `unwrapped` to the columns' own units. A timestamp keeps its date in `x`."""
        time = unwrapped - floor(unwrapped / self._period) * self._period
        hhmm = time + floor(time / 60.0) * 40.0
        seconds = time + floor(x / SECONDS_PER_DAY) * SECONDS_PER_DAY
        return where(self.is_clock, where(self.is_hhmm, hhmm, seconds), unwrapped)

    def replace_fences(self, fences: ColumnFences) -> ColumnFences:
        """Return `fences`, in which those of the times of day exclude only impossible times."""
        limit = MAX_UNWRAPPED_DAYS * self._period
        return fences._replace(
            lower=np.where(self.is_clock, -limit, fences.lower),
            upper=np.where(self.is_clock, limit, fences.upper),
        )


def _shift_towards(days: Expression, reference: Expression | Array) -> Expression:
    # The offset keeps a time that is exactly 12 hours away off the rounding boundary.
    return days - floor(days - reference + (0.5 + 0.25 / SECONDS_PER_DAY))


def fit_clocks(x: Array, is_clock: Array, is_hhmm: Array) -> ClockModel | None:
    """Choose how to unwrap each time of day. Return None if there is none.

    Args:
        x: (group, column, row): the sample, with NaN for a missing cell.
        is_clock: (group, column): whether the column is a time of day.
        is_hhmm: (column,): whether a time of day in this column is HHMM, and not seconds.
    """
    if not is_clock.any():
        return None
    zeros = np.zeros(is_clock.shape)
    model = ClockModel(is_clock, is_clock & is_hhmm, zeros, zeros[:, :1], zeros > 0, zeros)
    days, is_possible = evaluate_on_arrays(model.convert_to_days, np.nan_to_num(x))
    is_time = np.isfinite(x) & is_possible & is_clock[..., None]
    center, concentration = _compute_circular_mean(days, is_time)
    anchor_index = is_time.sum(2).argmax(1)[:, None]
    anchor_offset, offset_concentration = _compute_circular_mean(
        days - take_per_group(days, anchor_index), is_time & take_per_group(is_time, anchor_index)
    )
    return model._replace(
        center=np.where(concentration > MIN_RESULTANT_LENGTH, center % 1, 0.5),
        anchor_index=anchor_index,
        follows_anchor=offset_concentration > np.maximum(concentration, MIN_RESULTANT_LENGTH),
        anchor_offset=anchor_offset,
    )


def _compute_circular_mean(days: Array, mask: Array) -> tuple[Array, Array]:
    """Return the circular mean of `days`, rounded to an hour, and their mean resultant length."""
    angles = 2 * np.pi * days
    sine, cosine = (compute_weighted_mean(part(angles), mask) for part in (np.sin, np.cos))
    hours = np.round(np.arctan2(sine, cosine) / (2 * np.pi) * HOURS_PER_DAY)
    return hours / HOURS_PER_DAY, np.hypot(sine, cosine)
