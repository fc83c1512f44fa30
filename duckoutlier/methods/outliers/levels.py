"""The distinct values of a column in every group, as flat arrays.

An entry is one level in one group. Evidence is computed once for each entry, and sums over a
group's entries are `np.bincount`, so no Python loop runs over the groups or the rows.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.outliers.arrays import sum_by_index
from duckoutlier.numerics import Array
from duckoutlier.numerics.ordering import count_earlier_repeats, find_distinct_integers


class LevelCounts(NamedTuple):
    """Parallel arrays of entries, sorted by group and then by code."""

    groups: Array
    codes: Array
    """Each level's index among the distinct values of all groups."""
    counts: Array
    group_count: int

    def sum_by_group(self, weights: Array) -> Array:
        """Return each group's sum of `weights`, which has an element for each entry."""
        return np.bincount(self.groups, weights, self.group_count)

    def broadcast_sum(self, weights: Array) -> Array:
        """Return for each entry the sum of `weights` over its group."""
        return self.sum_by_group(weights)[self.groups]

    def max_by_group(self, values: Array) -> Array:
        """Return each group's maximum of the nonnegative `values`, or 0."""
        maxima = np.zeros(self.group_count)
        np.maximum.at(maxima, self.groups, values)
        return maxima

    def rank_entries(self, priorities: Array) -> Array:
        """Return each entry's rank in its group, by descending priority and then by code."""
        order = np.lexsort((-priorities, self.groups))
        ranks = np.empty(len(order), np.intp)
        ranks[order] = count_earlier_repeats(self.groups)
        return ranks

    def find_entries(self, groups: Array, codes: Array) -> Array:
        """Return the index of the entry with each group and code, or -1 if there is none."""
        stride = max(self.codes.max(initial=0), codes.max(initial=0)) + 1
        keys = np.append(self.groups * stride + self.codes, np.iinfo(np.intp).max)
        requested_keys = groups * stride + codes
        indices = np.searchsorted(keys, requested_keys)
        return np.where(keys[indices] == requested_keys, indices, -1)


def count_levels(
    groups: Array, codes: Array, group_count: int, weights: Array | None = None
) -> tuple[LevelCounts, Array]:
    """Count the occurrences, or sum the `weights`, of each pair of a group and a code.

    Returns:
        The counts, and the index of each occurrence's entry.
    """
    stride = codes.max(initial=0) + 1
    keys, entries = find_distinct_integers(groups * stride + codes)
    counts = np.bincount(entries, weights, len(keys)).astype(np.float64)
    return LevelCounts(keys // stride, keys % stride, counts, group_count), entries


def compute_midranks(cells: Array) -> Array:
    """Return the rank of each of the `cells` in its group, between 0 and 1, as (group, row). Equal
    cells share their mean rank, and a missing cell gets NaN.

    >>> compute_midranks(np.array([[5, 1, np.nan, 5, 9]])).tolist()
    [[0.5, 0.125, nan, 0.5, 0.875]]
    """
    column = DiscreteColumn.from_cells(0, cells, None)
    levels = column.levels
    totals = levels.sum_by_group(levels.counts)
    rows_before = (np.cumsum(totals) - totals)[levels.groups]
    ranks = (np.cumsum(levels.counts) - levels.counts / 2 - rows_before) / totals[levels.groups]
    return np.append(ranks, np.nan)[column.row_entries]


class DiscreteColumn(NamedTuple):
    """A sampled column of texts, or of integers that may be codes."""

    column_index: int
    values: Array
    """The distinct values of all groups in ascending order, which `levels.codes` index."""
    levels: LevelCounts
    row_entries: Array
    """(group, row): each cell's entry, or -1 if it is missing."""

    @classmethod
    def from_cells(cls, column_index: int, cells: Array, texts: Array | None) -> "DiscreteColumn":
        """Count `cells`, of shape (group, row). They are indices into `texts` if those are given,
        and NaN if they are missing."""
        not_null = np.isfinite(cells)
        if texts is None:
            values, codes = np.unique(cells[not_null], return_inverse=True)
        else:
            values, codes = texts, cells[not_null].astype(np.intp)
        levels, entries = count_levels(np.nonzero(not_null)[0], codes, len(cells))
        row_entries = np.full(cells.shape, -1)
        row_entries[not_null] = entries
        return cls(column_index, values, levels, row_entries)

    def sum_moments(self, cells: Array, row_mask: Array | bool = True) -> list[Array]:
        """Return each entry's count, sum and sum of squares of `cells`, each as (..., entry).

        Args:
            cells: (..., group, row). NaN is skipped.
            row_mask: (group, row): the rows to include.
        """
        is_used = (self.row_entries >= 0) & row_mask
        entries, cells = self.row_entries[is_used], cells[..., is_used]
        not_null = ~np.isnan(cells)
        cells = np.where(not_null, cells, 0)
        entry_count = len(self.levels.counts)
        return [sum_by_index(entries, terms, entry_count) for terms in (not_null, cells, cells**2)]

    def select_groups(self, group_mask: Array) -> "DiscreteColumn":
        """Return the column of the groups in `group_mask`, with groups and entries renumbered."""
        is_kept = group_mask[self.levels.groups]
        levels = LevelCounts(
            (np.cumsum(group_mask) - 1)[self.levels.groups[is_kept]],
            self.levels.codes[is_kept],
            self.levels.counts[is_kept],
            group_mask.sum(),
        )
        new_entries = np.append(np.cumsum(is_kept) - 1, -1)
        return self._replace(levels=levels, row_entries=new_entries[self.row_entries[group_mask]])

    @property
    def is_text(self) -> bool:
        return bool(self.values.dtype == object)

    def mask_entries(self, is_masked: Array) -> "DiscreteColumn":
        """Return a copy in which the cells of the masked entries are missing."""
        return self._replace(
            levels=self.levels._replace(counts=self.levels.counts * ~is_masked),
            row_entries=np.where(
                np.append(is_masked, True)[self.row_entries], -1, self.row_entries
            ),
        )


def encode_texts(texts: list[str]) -> tuple[Array, Array]:
    """Return the distinct `texts` in ascending order, and the index of each text among them."""
    codes = {text: code for code, text in enumerate(sorted(set(texts)))}
    indices = np.fromiter(map(codes.__getitem__, texts), np.intp, len(texts))
    return np.array(list(codes), object), indices


def keep_texts(mask: Array, texts: Array) -> Array:
    """Return `texts` with None where `mask` is false."""
    return np.where(mask, texts, np.array(None))


def join_codes(left_codes: Array, right_codes: Array) -> tuple[Array, Array]:
    """Return the indices of all pairs of a left and a right element that have the same code."""
    order = np.argsort(right_codes, kind="stable")
    starts = np.searchsorted(right_codes[order], left_codes, "left")
    ends = np.searchsorted(right_codes[order], left_codes, "right")
    lengths = ends - starts
    left_indices = np.repeat(np.arange(len(left_codes)), lengths)
    offsets = np.arange(len(left_indices)) - (np.cumsum(lengths) - lengths)[left_indices]
    return left_indices, order[starts[left_indices] + offsets]


def select_first(keys: Array, *sort_keys: Array) -> Array:
    """Return, for each distinct key, the index of its first element in the order of `sort_keys`."""
    order = np.lexsort((*reversed(sort_keys), keys))
    return order[np.diff(keys[order], prepend=-1) != 0]
