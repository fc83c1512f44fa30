"""FAST-MCD (Rousseeuw and Van Driessen 1999): the search for the best h rows, by any criterion.

A subset is a mask over the rows, called `members`. All subsets of all groups take their
concentration steps (C-steps) together, in arrays of shape (group, subset, row). The result for one
group does not depend on the other groups. The robust regressions run the same search through
subclasses of `SubsetSearch`.
"""

from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple, Self

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.numerics.criteria import Criterion, SubsetStatistics
from duckoutlier.numerics.subsets import (
    RELATIVE_RIDGE,
    AugmentedRows,
    compute_whitener,
    select_nearest,
)

# As in the paper's selective iteration, every start takes two C-steps on a subsample of the rows.
SCREENING_ROWS = 1000
MIN_SCREENING_ROWS_PER_COLUMN = 5
SCREENING_STEPS = 2
# The subsample of a larger group is split again, into partitions of at least this many rows.
MIN_PARTITION_ROWS = 300
MIN_PARTITION_ROWS_PER_COLUMN = 30
# The finalists are the best starts, and converge on the subsample. The survivors are the best
# finalists, and converge on all rows.
FINALIST_COUNT = 25
SURVIVOR_COUNT = 2
MAX_SEARCH_STEPS = 60
# C-steps stall early in a small group. There, the best POLISHED_SUBSET_COUNT subsets also try to
# exchange one of their outermost rows for one of the nearest rows outside.
MAX_EXCHANGE_ROWS = 100
POLISHED_SUBSET_COUNT = 5
EXCHANGE_CANDIDATE_COUNT = 12
# An exchange must lower the criterion by more than rounding error.
MIN_EXCHANGE_GAIN = 1e-9
# Subsets whose criteria differ by less than this are treated as duplicates.
DUPLICATE_TOLERANCE = 1e-11
# In the start at the medians, added to the squared distance of a row for each column in which it
# differs from a value that at least h rows have.
TIE_PENALTY = 1e6
# The bound on the largest array of a step, which should fit in the CPU cache.
MAX_BATCH_CELLS = 1 << 19


class ScoredSubsets(NamedTuple):
    """Subsets with the value of their criterion."""

    members: Array
    """(group, subset, row)"""
    criterion: Array
    """(group, subset). Lower is better."""


@dataclass
class SubsetSearch:
    """The steps of the search that draw, evaluate and improve subsets.

    In this class, the distance of a row is its squared Mahalanobis distance from a subset.
    """

    rows: AugmentedRows
    h: Array
    """(group,): the number of rows in a subset."""
    rank: Array
    """(group,): the number of linearly independent columns, or predictors in a regression."""
    column_scale: Array
    """(group, column): the scale by which each column was standardized."""
    criterion: Criterion
    screening_steps: ClassVar[int] = SCREENING_STEPS
    finalist_count: ClassVar[int] = FINALIST_COUNT

    def take_subsample(self, groups: Array | slice, max_rows: int) -> Self:
        """Return the search on the first `max_rows` rows of `groups`, with h in proportion."""
        row_count = self.rows.row_count[groups]
        subsample_size = np.minimum(row_count, max_rows)
        return replace(
            self,
            rows=AugmentedRows(self.rows.values[groups, 1:, :max_rows], subsample_size),
            h=-(-self.h[groups] * subsample_size // row_count),  # Rounds up.
            rank=self.rank[groups],
            column_scale=self.column_scale[groups],
        )

    def screen_starts(self, start_count: int, seed: int, is_subsample: bool) -> Array:
        """Take a few C-steps from each start, and return the members of the finalists.

        Args:
            is_subsample: Whether the rows are a subsample of larger groups. Only such a
                subsample is split into partitions.
        """
        _, column_count, row_count = self.rows.values.shape
        min_rows = max(MIN_PARTITION_ROWS, MIN_PARTITION_ROWS_PER_COLUMN * column_count)
        partition_count = min(row_count // min_rows, start_count)
        if is_subsample and partition_count > 1:
            partition_rows = row_count // partition_count
            moments = self.screen_partitions(start_count, seed, partition_count, partition_rows)
            return select_nearest(self.compute_distances(moments), self.h)[0]
        subsets = concentrate_subsets(self, self.make_starts(start_count, seed), SCREENING_STEPS)
        return select_candidates(subsets, FINALIST_COUNT)

    def screen_partitions(
        self, start_count: int, seed: int, partition_count: int, partition_rows: int
    ) -> Array:
        """Screen the starts on partitions of the rows, and return the finalists' moments.

        As in the paper, the starts are divided among several partitions of the shuffled rows, so
        that a good fit is not lost because it ranks poorly on one of them.
        """
        group_count, column_count, row_count = self.rows.values.shape
        # Each partition is searched as a separate group: a copy of the rows, rotated to begin at
        # the partition's offset and then truncated.
        copies = self.take_subsample(np.repeat(np.arange(group_count), partition_count), row_count)
        copy_sizes = copies.rows.row_count
        offsets = np.tile(np.arange(partition_count), group_count) * copy_sizes // partition_count
        order = (offsets[:, None] + np.arange(row_count)) % copy_sizes[:, None]
        rotated_values = np.take_along_axis(copies.rows.values[:, 1:], order[:, None], 2)
        rotated = replace(copies, rows=AugmentedRows(rotated_values, copy_sizes))
        partitions = rotated.take_subsample(slice(None), partition_rows)

        members = partitions.make_starts(start_count // partition_count, seed)
        subsets = concentrate_subsets(partitions, members, self.screening_steps)
        members = select_candidates(subsets, self.finalist_count // partition_count)
        return partitions.rows.compute_moments(members).reshape(
            group_count, -1, column_count, column_count
        )

    def make_starts(self, start_count: int, seed: int) -> Array:
        """Return `start_count` subsets of h rows, each grown from one of `draw_initial_subsets`."""
        return self.run_c_step(draw_initial_subsets(self, start_count, seed))[1]

    def run_c_step(self, members: Array, needs_next: bool = True) -> tuple[Array, Array]:
        """Return the criterion of each subset, and the h rows that are nearest to it.

        Args:
            needs_next: If false, only the criterion is needed, and the second result may be
                `members` itself.
        """
        moments = self.rows.compute_moments(members)
        if not needs_next:
            return self.compute_criteria(moments), members
        whitener, log_determinant = compute_whitener(moments)
        next_members, radius = select_nearest(self.rows.compute_distances(whitener), self.h)
        statistics = SubsetStatistics(
            moments, log_determinant, lambda: radius, self.rank, self.column_scale
        )
        return self.criterion(statistics), next_members

    def choose_next_members(self, members: Array, next_members: Array, gain: Array) -> Array:
        """Return the subsets for the next C-step. A subclass may stop those with a small `gain`.

        Args:
            gain: The decrease of the criterion in the last step, (group, subset).
        """
        return next_members

    def select_survivors(self, subsample: Self, members: Array) -> Array:
        """Return the best of the finalists `members` of `subsample`, extended to all rows."""
        subsets = concentrate_subsets(subsample, members, MAX_SEARCH_STEPS)
        moments = subsample.rows.compute_moments(select_candidates(subsets, SURVIVOR_COUNT))
        return select_nearest(self.compute_distances(moments), self.h)[0]

    def compute_distances(self, moments: Array) -> Array:
        """Return the squared distance of each row from each subset, as (group, subset, row)."""
        whitener, _ = compute_whitener(moments)
        return self.rows.compute_distances(whitener)

    def compute_criteria(self, moments: Array) -> Array:
        """Return the criterion of each subset from its moments, as (group, subset)."""
        whitener, log_determinant = compute_whitener(moments)

        def get_squared_radius() -> Array:
            return select_nearest(self.rows.compute_distances(whitener), self.h)[1]

        return self.criterion(
            SubsetStatistics(
                moments, log_determinant, get_squared_radius, self.rank, self.column_scale
            )
        )

    def refine_best_subset(self, subsets: ScoredSubsets, seed: int) -> Array:
        """Improve the converged `subsets` by local search, and return the best as (group, row)."""
        return polish_subsets(self, subsets)


def find_best_subset(search: SubsetSearch, start_count: int, seed: int) -> Array:
    """Return the row weights of each group's best subset, as (group, row)."""
    _, column_count, padded_row_count = search.rows.values[:, 1:].shape
    row_count = search.rows.row_count
    screening_rows = max(SCREENING_ROWS, MIN_SCREENING_ROWS_PER_COLUMN * column_count)

    # Groups that are screened on a subsample take different steps, so they are batched separately.
    large_groups = np.flatnonzero(row_count > screening_rows)
    large_group_cells = padded_row_count * max(FINALIST_COUNT, column_count**2)
    small_groups = np.flatnonzero(row_count <= screening_rows)
    small_group_cells = start_count * max(min(padded_row_count, screening_rows), column_count**2)
    batches = _split_batches(large_groups, large_group_cells)
    batches += _split_batches(small_groups, small_group_cells)

    weights = np.zeros(search.rows.row_mask.shape)
    for groups in batches:
        max_rows = row_count[groups].max()
        batch = search.take_subsample(groups, max_rows)
        weights[groups, :max_rows] = _search_batch(batch, screening_rows, start_count, seed)
    return weights


def _split_batches(groups: Array, cells_per_group: int) -> list[Array]:
    batch_size = max(1, MAX_BATCH_CELLS // cells_per_group)
    return [groups[i : i + batch_size] for i in range(0, len(groups), batch_size)]


def _search_batch(search: SubsetSearch, screening_rows: int, start_count: int, seed: int) -> Array:
    """Run FAST-MCD on groups that are all above, or all within, `screening_rows` rows."""
    if search.rows.row_count.max() > screening_rows:
        finalists = [
            search.take_subsample(groups, screening_rows).screen_starts(
                start_count, seed, is_subsample=True
            )
            for groups in _split_batches(np.arange(len(search.h)), start_count * MIN_PARTITION_ROWS)
        ]
        subsample = search.take_subsample(slice(None), screening_rows)
        members = search.select_survivors(subsample, np.concatenate(finalists))
    else:
        members = search.screen_starts(start_count, seed, is_subsample=False)
    subsets = concentrate_subsets(search, members, MAX_SEARCH_STEPS)
    return search.refine_best_subset(subsets, seed) if start_count > 1 else subsets.members[:, 0]


def draw_initial_subsets(search: SubsetSearch, start_count: int, seed: int) -> Array:
    """Return random subsets of rank + 1 rows, as (group, start, row).

    If `start_count` is above 1, the first subset is instead the h rows nearest to the medians.
    """
    rows, rank = search.rows, search.rank
    draws = np.random.default_rng(seed).random((int(rank.max()) + 1, start_count))
    members = np.zeros((len(rank), start_count, rows.row_mask.shape[1]), bool)
    group, start = np.ogrid[: len(rank), :start_count]
    # Floyd's algorithm samples without replacement with one random number per row.
    for drawn_count, draw in enumerate(draws):
        last_row = np.minimum(rows.row_count - rank - 1 + drawn_count, rows.row_count - 1)[:, None]
        row = (draw * (last_row + 1)).astype(np.intp)
        row = np.where(members[group, start, row], last_row, row)
        members[group, start, row] |= (drawn_count <= rank)[:, None]
    if start_count > 1:
        z = rows.values[:, 1:]
        # A column in which h rows equal the median suggests an exact fit.
        is_tied = ((z == 0) & rows.row_mask[:, None]).sum(2) >= search.h[:, None]
        distances = (z**2 + TIE_PENALTY * (is_tied[..., None] & (z != 0))).sum(1)
        members[:, :1], _ = select_nearest(
            np.where(rows.row_mask, distances, np.inf)[:, None], search.h
        )
    return members


def concentrate_subsets(search: SubsetSearch, members: Array, max_steps: int) -> ScoredSubsets:
    """Run up to `max_steps` C-steps from each subset, and return the best one visited from each."""
    best_members = members
    best_criterion = np.full(members.shape[:2], np.inf)
    for remaining_steps in reversed(range(max_steps)):
        criterion, next_members = search.run_c_step(members, needs_next=remaining_steps > 0)
        next_members = search.choose_next_members(members, next_members, best_criterion - criterion)
        is_better = criterion < best_criterion
        if is_better.all():
            best_members = members
        else:
            best_members = _merge_subsets(is_better, members, best_members)
        best_criterion = np.minimum(criterion, best_criterion)
        if np.array_equal(next_members, members):
            break
        members = next_members
    return ScoredSubsets(best_members, best_criterion)


def _merge_subsets(condition: Array, if_true: Array, if_false: Array) -> Array:
    """Return `np.where(condition[..., None], if_true, if_false)`, several times faster."""
    merged = if_true.astype(np.result_type(if_true, if_false))
    merged[~condition] = if_false[~condition]
    return merged


def select_candidates(subsets: ScoredSubsets, candidate_count: int) -> Array:
    """Return the members of the best `candidate_count` subsets, with duplicates ranked last."""
    order = np.argsort(subsets.criterion, kind="stable")
    gaps = np.diff(np.take_along_axis(subsets.criterion, order, 1), prepend=-np.inf)
    is_duplicate = gaps < DUPLICATE_TOLERANCE
    order = np.take_along_axis(order, np.argsort(is_duplicate, kind="stable"), 1)
    return np.take_along_axis(subsets.members, order[:, :candidate_count, None], 1)


def polish_subsets(search: SubsetSearch, subsets: ScoredSubsets) -> Array:
    """Return the best subset as (group, row), after row exchanges in the small groups."""
    best_members = select_candidates(subsets, 1)[:, 0]
    small_groups = np.flatnonzero(search.rows.row_count <= MAX_EXCHANGE_ROWS)
    if len(small_groups):
        small_subsets = ScoredSubsets(
            subsets.members[small_groups, :, :MAX_EXCHANGE_ROWS], subsets.criterion[small_groups]
        )
        candidates = select_candidates(small_subsets, POLISHED_SUBSET_COUNT)
        _, candidate_count, row_count = candidates.shape
        # Each candidate is processed as a separate group.
        copies = search.take_subsample(np.repeat(small_groups, candidate_count), row_count)
        members, criterion = _exchange_rows(copies, candidates.reshape(-1, row_count))
        polished = ScoredSubsets(
            members.reshape(candidates.shape), criterion.reshape(-1, candidate_count)
        )
        best_members[small_groups, :row_count] = select_candidates(polished, 1)[:, 0]
    return best_members


def _exchange_rows(search: SubsetSearch, members: Array) -> tuple[Array, Array]:
    """Exchange one member for one other row at a time, while that lowers the criterion.

    Args:
        members: One subset for each group, (group, row). It is modified in place.

    Returns:
        `members`, and their criterion as (group,).
    """
    criterion = search.run_c_step(members[:, None])[0][:, 0]
    groups = np.arange(len(members))
    group = groups[:, None]
    row_vectors = search.rows.values.swapaxes(1, 2)
    outer_products = row_vectors[..., None] * row_vectors[:, :, None]
    for _ in range(MAX_SEARCH_STEPS):
        moments = search.rows.compute_moments(members[:, None])
        distances = search.compute_distances(moments)[:, 0]
        farthest_inside = np.argsort(np.where(members, -distances, np.inf), kind="stable")
        nearest_outside = np.argsort(np.where(members, np.inf, distances), kind="stable")
        candidate_count = min(EXCHANGE_CANDIDATE_COUNT, members.shape[1])
        # Every pair of a leaving and an entering row, as (group, pair).
        leaving = np.repeat(farthest_inside[:, :candidate_count], candidate_count, 1)
        entering = np.tile(nearest_outside[:, :candidate_count], candidate_count)
        is_valid = (
            members[group, leaving]
            & ~members[group, entering]
            & search.rows.row_mask[group, entering]
        )
        update = outer_products[group, entering] - outer_products[group, leaving]
        update *= is_valid[..., None, None]
        # Subtracting an extreme row leaves its rounding error in the moments. The ridge keeps
        # them positive definite.
        regularized = moments * (1 + RELATIVE_RIDGE * np.eye(moments.shape[-1]))
        pair_criteria = search.compute_criteria(
            regularized + update / search.h[:, None, None, None]
        )
        best_pair = np.where(is_valid, pair_criteria, np.inf).argmin(1)
        new_criterion = pair_criteria[groups, best_pair]
        is_better = is_valid[groups, best_pair] & (new_criterion < criterion - MIN_EXCHANGE_GAIN)
        if not is_better.any():
            break
        members[groups[is_better], leaving[groups, best_pair][is_better]] = False
        members[groups[is_better], entering[groups, best_pair][is_better]] = True
        criterion = np.where(is_better, new_criterion, criterion)
    return members, criterion
