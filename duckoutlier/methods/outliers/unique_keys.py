"""Repeated values in a column that is a key.

A column of nearly unique values may be a reference, in which a few repeats are chance. Chance
repeats a value about half as often as it gives two adjacent values, such as 1041 and 1042. A key
has many adjacent values and almost no repeats.
"""

import string

import numpy as np

from duckoutlier.methods.outliers.levels import DiscreteColumn, count_levels, encode_texts
from duckoutlier.numerics import Array

MIN_KEY_COUNT = 50
# At most this fraction of the cells repeat an earlier one.
MAX_REPEAT_FRACTION = 0.08
# At least this fraction of the values follow another at the column's usual step, and there are at
# least this many of them for each repeated value.
MIN_ADJACENT_FRACTION = 0.25
MIN_ADJACENT_RATIO = 12
REPEATED_KEY_LOG_ODDS = 1.0

# A DOUBLE holds every integer of this many digits.
MAX_DIGIT_COUNT = 15


def find_repeated_keys(column: DiscreteColumn, group_mask: Array) -> Array:
    """Return the entries that are repeated, in the groups in which `column` is a key.

    Args:
        group_mask: (group,): whether the column is an identifier, and the sample has all rows.
    """
    levels = column.levels
    is_present, is_repeated = levels.counts > 0, levels.counts > 1
    value_counts, cell_counts = levels.sum_by_group(is_present), levels.sum_by_group(levels.counts)
    repeated_counts = levels.sum_by_group(is_repeated)
    is_key = group_mask & (repeated_counts > 0) & (value_counts >= MIN_KEY_COUNT)
    is_key &= value_counts >= (1 - MAX_REPEAT_FRACTION) * cell_counts
    if is_key.any():
        adjacent_counts = _count_adjacent_values(column, is_present & is_key[levels.groups])
        is_key &= adjacent_counts >= MIN_ADJACENT_FRACTION * value_counts
        is_key &= adjacent_counts >= MIN_ADJACENT_RATIO * repeated_counts
    return np.flatnonzero(is_repeated & is_key[levels.groups])


def _count_adjacent_values(column: DiscreteColumn, entry_mask: Array) -> Array:
    """Return how often each group's most frequent step between sorted values occurs. Texts are
    compared by the number at their end, if they are otherwise equal."""
    groups = column.levels.groups[entry_mask]
    codes, code_indices = np.unique(column.levels.codes[entry_mask], return_inverse=True)
    numbers, prefixes = column.values[codes], np.zeros(len(codes))
    if column.is_text:
        stems = [text.rstrip(string.digits) for text in numbers]
        suffixes = [text[len(stem) :] for text, stem in zip(numbers, stems, strict=True)]
        _, prefixes = encode_texts(
            [stem + digits[:-MAX_DIGIT_COUNT] for stem, digits in zip(stems, suffixes, strict=True)]
        )
        numbers = np.array([float(digits[-MAX_DIGIT_COUNT:] or "nan") for digits in suffixes])
    numbers, prefixes = numbers[code_indices], prefixes[code_indices]

    order = np.lexsort((numbers, prefixes, groups))
    steps = np.diff(numbers[order])
    is_step = (np.diff(groups[order]) == 0) & (np.diff(prefixes[order]) == 0) & (steps > 0)
    _, step_codes = np.unique(steps[is_step], return_inverse=True)
    step_levels, _ = count_levels(groups[order[1:]][is_step], step_codes, column.levels.group_count)
    return step_levels.max_by_group(step_levels.counts)
