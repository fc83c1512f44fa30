"""Laying out the levels that a fit must recognize, as arrays of shape (group, level)."""

from typing import Any, NamedTuple

import numpy as np

from duckoutlier.methods.outliers.levels import LevelCounts
from duckoutlier.numerics import Array
from duckoutlier.numerics.ordering import count_earlier_repeats

# Enough for the postcodes that repeat in a sample. It bounds the size of a stored model.
MAX_VOCABULARY_LENGTH = 4095


def round_up_length(length: int) -> int:
    """Round `length` up to 3, 15, 63, ..., so that fits have few distinct shapes."""
    capacity = 3
    while capacity < length:
        capacity = 4 * capacity + 3
    return capacity


class VocabularyLayout(NamedTuple):
    groups: Array
    indices: Array
    """Each entry's index in its group's vocabulary, or -1 if it is not listed."""
    lengths: Array
    """(group,): the number of listed entries."""
    capacity: int

    @classmethod
    def from_priorities(cls, levels: LevelCounts, priorities: Array) -> "VocabularyLayout":
        """List the entries with the highest positive `priorities`, most frequent first."""
        ranks = levels.rank_entries(priorities * (levels.counts.max(initial=0) + 1) + levels.counts)
        is_listed = (priorities > 0) & (ranks < MAX_VOCABULARY_LENGTH)
        indices = np.where(is_listed, levels.rank_entries((levels.counts + 1) * is_listed), -1)
        lengths = levels.sum_by_group(is_listed).astype(np.intp)
        return cls(levels.groups, indices, lengths, round_up_length(lengths.max(initial=0)))

    def scatter(self, values: Array, fill_value: Any) -> Array:
        """Return `values`, which has an element for each entry, as (group, level)."""
        is_listed = self.indices >= 0
        table = np.full((len(self.lengths), self.capacity), fill_value, values.dtype)
        table[self.groups[is_listed], self.indices[is_listed]] = values[is_listed]
        return table

    def make_table(self, values: Array, default: float) -> Array:
        """Return a look-up table of shape (group, 1, level + 1), for a level's index plus 1. An
        unknown level gets `default`."""
        table = self.scatter(values.astype(np.float64), default)
        return np.hstack([np.full((len(table), 1), default), table])[:, None]


def pack_texts(groups: Array, texts: Array, group_count: int) -> Array:
    """Return each group's `texts` in their order, as (group, text), padded with None."""
    order = np.argsort(groups, kind="stable")
    groups, texts = groups[order], texts[order]
    indices = count_earlier_repeats(groups)
    table = np.full((group_count, round_up_length(indices.max(initial=0) + 1)), None)
    table[groups, indices] = texts
    return table
