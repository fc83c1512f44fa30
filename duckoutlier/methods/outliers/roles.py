"""Inferring each column's role from its values and its name. A role decides a column's checks."""

import re
from collections.abc import Mapping, Sequence
from enum import IntEnum

import numpy as np

from duckoutlier.core.columns import ColumnKind, normalize_name
from duckoutlier.core.fit_context import Sample
from duckoutlier.methods.outliers.arrays import SortedValues
from duckoutlier.methods.outliers.levels import DiscreteColumn
from duckoutlier.numerics import Array


class Role(IntEnum):
    """A stored model holds these numbers, so they must not change."""

    NUMBER = 0
    TIME = 1
    TIME_OF_DAY = 2
    CATEGORY = 3
    IDENTIFIER = 4
    FREE_TEXT = 5


ROLE_NAMES = tuple(role.name.lower() for role in Role)

_CODE_NAME = re.compile(
    r"(?i:(^|[\W_])(id|key|zip|phone|ssn|tract)|code|censustract|(object|geo)id)$|(?i:fips)"
    r"|(?i:^id[\W_])|[a-z\d](Id|ID|Key)$"
)
_FREE_TEXT_NAME = re.compile(r"(?i)(title|comment|description|note|remark|message|text)s?$")
# This fraction of a numeric column's cells may be errors that do not look like its codes.
MAX_IRREGULAR_FRACTION = 0.1
# Serial numbers are at least this many distinct integers that fill this fraction of their range,
# unless they all lie between these years.
MIN_SERIAL_COUNT = 10
MIN_SERIAL_DENSITY = 0.5
MIN_YEAR, MAX_YEAR = 1500, 2200
# Integers of one length are codes if they have this many digits, as phone numbers and census
# tracts do, or if they have the second number of digits and lie in tight clusters, as postcodes do.
MIN_LONG_CODE_DIGITS = 10
MIN_CLUSTERED_CODE_DIGITS = 5
# In such clusters, the median gap is below this fraction of the gap of evenly spread values, and
# below the second fraction of the values themselves.
MAX_CLUSTER_GAP_RATIO = 0.05
MAX_RELATIVE_GAP = 2e-4
# Below this fraction, they are serial numbers after a prefix, and need not have one length.
MAX_PREFIXED_GAP_RATIO = 1e-3
MIN_DISTINCT_CODE_COUNT = 12
# Integers in these ranges are dates: yyyymmdd, and seconds or milliseconds since 1970.
_DATE_RANGES = ((19e6, 21e6), (9e8, 2.2e9), (9e11, 2.2e12))
# A text column is a category if this fraction of its cells have a value that is repeated.
MIN_REPEATED_FRACTION = 0.5
# Otherwise, it is free text if its values have more words than this on average. Names, addresses
# and codes have fewer.
MAX_MEAN_WORD_COUNT = 5.0
# A time of day written as HHMM has minutes below 60. Among this many distinct values, that is
# chance with a probability of 0.6 ** 20, or 4e-5.
MIN_DISTINCT_CLOCK_TIMES = 20
# The values must span four hours, or their minutes might be below 60 because they are small.
MIN_CLOCK_RANGE = 400
# The minutes of a day, and room for errors.
MAX_DISTINCT_CLOCK_TIMES = 1600


def infer_roles(
    sample: Sample, text_columns: Sequence[DiscreteColumn], declared_roles: Mapping[str, str]
) -> Array:
    """Return each column's `Role` as (group, column).

    Args:
        sample: The rows to infer the roles from.
        text_columns: The counts of its categorical columns.
        declared_roles: The option `roles`: the names of roles by column name.
    """
    declared = {normalize_name(name): Role[role.upper()] for name, role in declared_roles.items()}
    counted_texts = {column.column_index: column for column in text_columns}
    roles = np.empty(sample.values.shape[:2], np.intp)
    for index, column in enumerate(sample.columns):
        if (role := declared.get(normalize_name(column.name))) is not None:
            roles[:, index] = role
        elif column.kind is ColumnKind.TIME:
            roles[:, index] = Role.TIME
        elif column.kind is ColumnKind.TIME_OF_DAY:
            roles[:, index] = Role.TIME_OF_DAY
        elif column.kind is ColumnKind.CATEGORY:
            roles[:, index] = _infer_text_role(column.name, counted_texts[index])
        else:
            roles[:, index] = _infer_number_role(
                column.name, sample.values[:, index], sample.row_counts
            )
    return roles


def _infer_text_role(name: str, column: DiscreteColumn) -> Array:
    levels = column.levels
    repeated_count = levels.sum_by_group(levels.counts * (levels.counts > 1))
    is_category = repeated_count >= MIN_REPEATED_FRACTION * levels.sum_by_group(levels.counts)
    word_counts = np.fromiter(map(len, map(str.split, column.values)), float, len(column.values))
    is_long = levels.sum_by_group(word_counts[levels.codes] - MAX_MEAN_WORD_COUNT) > 0
    is_free_text = is_long | bool(_FREE_TEXT_NAME.search(name))
    return np.select([is_category, is_free_text], [Role.CATEGORY, Role.FREE_TEXT], Role.IDENTIFIER)


def _infer_number_role(name: str, x: Array, row_counts: Array) -> Array:
    """Return the role of the column `x`, of shape (group, row), in each group."""
    not_null = np.isfinite(x)
    is_integer = not_null & (x == np.floor(x))
    has_integers = is_integer.sum(1) >= (1 - MAX_IRREGULAR_FRACTION) * not_null.sum(1)
    if not has_integers.any():
        return np.full(len(x), Role.NUMBER)
    integers = SortedValues(x, is_integer)
    distinct = SortedValues(integers.values, np.diff(integers.values, append=np.inf) > 0)
    is_identifier = _holds_serial_numbers(integers, distinct, row_counts) | _holds_codes(
        integers, distinct
    )
    is_identifier |= bool(_CODE_NAME.search(name))
    return np.select(
        [~has_integers, is_identifier, _holds_clock_times(distinct)],
        [Role.NUMBER, Role.IDENTIFIER, Role.TIME_OF_DAY],
        Role.NUMBER,
    )


def _holds_serial_numbers(
    integers: SortedValues, distinct: SortedValues, row_counts: Array
) -> Array:
    """`row_counts` are those of the whole groups, and not of the sample."""
    min_value, max_value = integers.get_quantile(0), integers.get_quantile(1)
    is_dense = MIN_SERIAL_DENSITY * (max_value - min_value) <= row_counts
    is_year = (min_value > MIN_YEAR) & (max_value < MAX_YEAR)
    is_unique = (distinct.count == integers.count) & (distinct.count >= MIN_SERIAL_COUNT)
    return is_unique & is_dense & ~is_year


def _holds_codes(integers: SortedValues, distinct: SortedValues) -> Array:
    median = integers.get_quantile(0.5)
    low_digits, digits, high_digits = (
        np.floor(np.log10(np.maximum(integers.get_quantile(level), 1))) + 1
        for level in (MAX_IRREGULAR_FRACTION / 2, 0.5, 1 - MAX_IRREGULAR_FRACTION / 2)
    )
    is_date = np.any([(median > low) & (median < high) for low, high in _DATE_RANGES], 0)
    even_gap = (distinct.get_quantile(0.9) - distinct.get_quantile(0.1)) / np.maximum(
        distinct.count, 1
    )
    max_gap = np.minimum(MAX_CLUSTER_GAP_RATIO * even_gap, MAX_RELATIVE_GAP * median)
    gaps = np.diff(distinct.values, append=np.inf)
    median_gap = SortedValues(gaps, np.isfinite(gaps)).get_quantile(0.5)
    is_clustered = (digits >= MIN_CLUSTERED_CODE_DIGITS) & (median_gap < max_gap)
    is_fixed_code = (low_digits == high_digits) & (is_clustered | (digits >= MIN_LONG_CODE_DIGITS))
    is_prefixed_code = is_clustered & (median_gap < MAX_PREFIXED_GAP_RATIO * even_gap)
    return (
        (distinct.count >= MIN_DISTINCT_CODE_COUNT) & ~is_date & (is_fixed_code | is_prefixed_code)
    )


def _holds_clock_times(distinct: SortedValues) -> Array:
    """Return whether the `distinct` integers of each group are times of day, written as HHMM."""
    # A remainder of integers is many times as fast as one of floats.
    values = np.clip(distinct.values[:, :MAX_DISTINCT_CLOCK_TIMES], -1, 2401).astype(np.int16)
    is_clock = (values >= 0) & (values <= 2400) & (values % 100 < 60)
    # Multiples of 50 are round amounts too.
    is_telling = is_clock & (values % 50 > 0)
    return (
        (distinct.get_quantile(0.9) - distinct.get_quantile(0.1) >= MIN_CLOCK_RANGE)
        & (is_telling.sum(1) >= MIN_DISTINCT_CLOCK_TIMES)
        & (is_clock.sum(1) >= (1 - MAX_IRREGULAR_FRACTION) * distinct.count)
    )
