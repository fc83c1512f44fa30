"""FAST-LTS (Rousseeuw and Van Driessen 2006): the subset search of least trimmed squares.

This is the search of FAST-MCD, in which the distance of a row from a subset is its squared
residual from the subset's regression. The response is the last column. Residuals and subsets have
shape (group, subset, row).
"""

from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.numerics.elemental_starts import (
    compute_start_residuals,
    optimize_class_offsets,
    subtract_class_medians,
)
from duckoutlier.numerics.fast_mcd import (
    MAX_SEARCH_STEPS,
    SURVIVOR_COUNT,
    ScoredSubsets,
    SubsetSearch,
    concentrate_subsets,
    draw_initial_subsets,
    polish_subsets,
    select_candidates,
)
from duckoutlier.numerics.subsets import compute_radius, compute_whitener, select_nearest

# Just large enough to solve the normal equations of a rank-deficient subset.
RIDGE = 1e-14
# The search treats a standardized residual up to this size as 0.
EXACT_FIT_TOLERANCE = 1e-9
# As in lmrob, the starts of a larger group are screened on five partitions of this many rows.
REGRESSION_PARTITION_ROWS = 400
MIN_PARTITION_ROWS_PER_COLUMN = 10
MAX_PARTITION_COUNT = 5
# C-steps converge to the nearest of very many local minima. So the search is restarted from
# random fractions of the best subset's rows, with these fractions in each round.
RESTART_FRACTIONS = (0.02, 0.05, 0.1, 0.2, 0.4) * 3
MAX_RESTART_ROUNDS = 5
# The bound on rounds times rows. With more rows, the local minima differ less.
MAX_RESTART_ROWS = 18_000
# The class offsets of the best SHIFTED_SUBSET_COUNT subsets are optimized in this many rounds.
CLASS_SHIFT_ROUNDS = 2
SHIFTED_SUBSET_COUNT = 3
# Without predictors, the standardized response is clipped here. Its best half is well within this.
MAX_STANDARDIZED_RESPONSE = 1e4


def solve_normal_equations(gram: Array, right_hand_side: Array) -> Array:
    """Solve `gram @ solution = right_hand_side`, with a ridge in case `gram` is singular."""
    identity = np.eye(gram.shape[-1])
    return np.linalg.solve(gram * (1 + RIDGE * identity) + RIDGE * identity, right_hand_side)


@dataclass
class LtsSearch(SubsetSearch):
    """The search for the h rows whose regression has the smallest sum of squared residuals."""

    classes: Array
    """(group, classification, row): the levels of factors and of predictors with many ties."""
    is_small: bool
    """Whether the groups have at most `REGRESSION_PARTITION_ROWS` rows."""
    loss_power: ClassVar[int] = 1
    """See `optimize_class_offsets`."""

    def take_subsample(self, groups: Array | slice, max_rows: int) -> Self:
        subsample = super().take_subsample(groups, max_rows)
        return replace(subsample, classes=self.classes[groups, :, :max_rows])

    def evaluate_fits(self, squared_residuals: Array) -> tuple[Array, Array]:
        """Return each fit's log mean square over its h smallest residuals, and those rows."""
        members, radius = select_nearest(squared_residuals, self.h)
        capped = np.minimum(squared_residuals, radius[..., None])
        if self.rows.row_mask.all():
            trimmed_sum = np.einsum("gsn,gsn->gs", capped, members)
        else:
            trimmed_sum = (capped * members).sum(2)
        criterion = np.log(trimmed_sum / self.h[:, None])
        return self.handle_exact_fits(squared_residuals, radius, criterion, members)

    def handle_exact_fits(
        self, squared_residuals: Array, radius: Array, criterion: Array, members: Array
    ) -> tuple[Array, Array]:
        """Update `criterion` and `members` in place for the exact fits, and return both.

        An exact fit keeps all rows whose residual is 0. It ranks before every other fit, and
        before an exact fit with fewer rows.

        Args:
            radius: The h-th smallest squared residual, (group, subset).
        """
        exact_fits = np.nonzero(radius <= EXACT_FIT_TOLERANCE**2)
        members[exact_fits] = squared_residuals[exact_fits] <= EXACT_FIT_TOLERANCE**2
        exact_fraction = members[exact_fits].sum(1) / self.rows.row_count[exact_fits[0]]
        criterion[exact_fits] = 4 * np.log(EXACT_FIT_TOLERANCE) - exact_fraction
        return criterion, members

    def run_c_step(self, members: Array, needs_next: bool = True) -> tuple[Array, Array]:
        return self.evaluate_fits(self.compute_distances(self.rows.compute_moments(members)))

    def compute_distances(self, moments: Array) -> Array:
        return self._square_residuals(self._compute_residuals(moments))

    def compute_criteria(self, moments: Array) -> Array:
        # The whitener's last diagonal entry is 1 / the residual standard deviation.
        whitener, _ = compute_whitener(moments)
        return -2 * np.log(whitener[..., -1, -1])

    def screen_starts(self, start_count: int, seed: int, is_subsample: bool) -> Array:
        if self.is_small:
            return super().screen_starts(start_count, seed, is_subsample=False)
        partition_rows = max(
            REGRESSION_PARTITION_ROWS, MIN_PARTITION_ROWS_PER_COLUMN * self.rows.values.shape[1]
        )
        # Only the first partition is guaranteed to contain every class.
        partition_count = 1 if self.classes.size else min(MAX_PARTITION_COUNT, start_count)
        moments = self.screen_partitions(start_count, seed, partition_count, partition_rows)
        return self.evaluate_fits(self.compute_distances(moments))[1]

    def select_survivors(self, subsample: Self, members: Array) -> Array:
        """Choose the survivors on all rows.

        On the subsample, two distinct local minima may rank in the wrong order, or merge.
        """
        moments = subsample.rows.compute_moments(subsample.run_c_step(members)[1])
        _, members = self.evaluate_fits(self.compute_distances(moments))
        return select_candidates(
            concentrate_subsets(self, members, self.screening_steps), SURVIVOR_COUNT
        )

    def make_starts(self, start_count: int, seed: int) -> Array:
        rows = self.rows
        if self.classes.size:
            x, y = rows.values[:, :-1], rows.values[:, -1]
            residuals = compute_start_residuals(x, y, rows.row_mask, start_count, seed)
            residuals[:, ::2] = subtract_class_medians(
                residuals[:, ::2], self.classes, rows.row_mask
            )
        else:
            moments = rows.compute_moments(draw_initial_subsets(self, start_count, seed))
            residuals = self._compute_residuals(moments)
        return select_nearest(self._square_residuals(residuals), self.h)[0]

    def compute_loss_cutoff(self, squared_residuals: Array) -> Array:
        """Return the absolute residual beyond which the loss is constant, as (group, subset)."""
        return np.sqrt(compute_radius(squared_residuals, self.h))

    def refine_best_subset(self, subsets: ScoredSubsets, seed: int) -> Array:
        subsets = self.shift_classes(subsets)
        if self.rank.max() == 0:
            subsets = self._append_starts(subsets, self._find_best_window())
            return select_candidates(subsets, 1)[:, 0]
        subsets = self._restart_from_best(subsets, seed)
        return polish_subsets(self, self.shift_classes(subsets))

    def shift_classes(self, subsets: ScoredSubsets) -> ScoredSubsets:
        """Extend `subsets` by variants of the best ones with optimized class offsets.

        A C-step alone cannot move the fit of a class from one cluster of its rows to another.
        """
        if not self.classes.size:
            return subsets
        for _ in range(CLASS_SHIFT_ROUNDS):
            moments = self.rows.compute_moments(select_candidates(subsets, SHIFTED_SUBSET_COUNT))
            residuals = self._compute_residuals(moments)
            loss_cutoff = self.compute_loss_cutoff(self._square_residuals(residuals))
            loss_cutoff = np.maximum(loss_cutoff, EXACT_FIT_TOLERANCE)
            residuals = optimize_class_offsets(
                residuals, self.classes, self.rows.row_mask, loss_cutoff, self.loss_power
            )
            _, members = self.evaluate_fits(self._square_residuals(residuals))
            subsets = self._append_starts(subsets, members)
        return subsets

    def _compute_residuals(self, moments: Array) -> Array:
        """Return the residuals of all rows from the least-squares fit of each subset."""
        coefficients = solve_normal_equations(moments[..., :-1, :-1], moments[..., :-1, -1:])[
            ..., 0
        ]
        weights = np.concatenate([-coefficients, np.ones_like(coefficients[..., :1])], axis=2)
        return weights @ self.rows.values

    def _square_residuals(self, residuals: Array) -> Array:
        """Return the squares of `residuals`, with infinity for padding rows."""
        squared_residuals = np.square(residuals)
        if self.rows.row_mask.all():
            return squared_residuals
        return np.where(self.rows.row_mask[:, None], squared_residuals, np.inf)

    def _restart_from_best(self, subsets: ScoredSubsets, seed: int) -> ScoredSubsets:
        """Extend `subsets` by restarts from random fractions of the best subset's rows."""
        # A restart needs about two rows for each coefficient.
        min_fraction = np.minimum(2 * (self.rank + 1) / self.h, 0.75)[:, None, None]
        fractions = np.maximum(np.array(RESTART_FRACTIONS)[:, None], min_fraction)
        round_counts = np.minimum(MAX_RESTART_ROWS // self.rows.row_count, MAX_RESTART_ROUNDS)
        row_count = subsets.members.shape[2]
        for round_index in range(round_counts.max()):
            rng = np.random.default_rng([seed, round_index])
            is_drawn = fractions > rng.random((row_count, len(RESTART_FRACTIONS))).T
            best_members = select_candidates(subsets, 1)
            is_finished = round_index >= round_counts[:, None, None]
            is_empty = ~(best_members & is_drawn).any(2, keepdims=True)
            _, members = self.run_c_step(best_members & (is_drawn | is_finished | is_empty))
            subsets = self._append_starts(subsets, members)
        return subsets

    def _append_starts(self, subsets: ScoredSubsets, members: Array) -> ScoredSubsets:
        """Run C-steps from `members` to convergence, and append the results to `subsets`."""
        converged = concentrate_subsets(self, members, MAX_SEARCH_STEPS)
        return ScoredSubsets(
            np.concatenate([subsets.members, converged.members], axis=1),
            np.concatenate([subsets.criterion, converged.criterion], axis=1),
        )

    def _find_best_window(self) -> Array:
        """Return the optimal subset of a regression without predictors, as (group, 1, row).

        Its h rows are consecutive in sorted order, so every such window is evaluated.
        """
        y = self.rows.values[:, -1]
        limit = MAX_STANDARDIZED_RESPONSE
        sorted_y = np.sort(np.where(self.rows.row_mask, np.clip(y, -limit, limit), limit))
        prefix_sums = np.pad(np.cumsum([sorted_y, sorted_y**2], axis=2), ((0, 0), (0, 0), (1, 0)))
        window_ends = np.arange(y.shape[1]) + self.h[:, None]
        end_sums = np.take_along_axis(prefix_sums, np.minimum(window_ends, y.shape[1])[None], 2)
        sums, square_sums = end_sums - prefix_sums[..., :-1]
        is_complete = window_ends <= self.rows.row_count[:, None]
        squared_errors = np.where(is_complete, square_sums - sums**2 / self.h[:, None], np.inf)
        center = sums[np.arange(len(y)), squared_errors.argmin(1)] / self.h
        return self.evaluate_fits(self._square_residuals((y - center[:, None])[:, None]))[1]
