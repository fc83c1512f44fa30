"""The S-estimator (Rousseeuw and Yohai 1984) with Tukey's bisquare loss.

It follows the fast algorithm of Salibian-Barrera and Yohai (2006). This is the search of FAST-LTS,
in which a subset is a weight for each row and not a mask.
"""

import numpy as np

from duckoutlier.numerics import TINY, Array
from duckoutlier.numerics.elemental_starts import compute_bisquare_base
from duckoutlier.numerics.fast_lts import LtsSearch
from duckoutlier.numerics.fast_mcd import ScoredSubsets, select_candidates
from duckoutlier.numerics.subsets import compute_radius

# The bisquare's tuning constants, in residual scales.
S_TUNING_CONSTANT = 1.54764  # For a breakdown point of 50%.
M_TUNING_CONSTANT = 4.685061  # For an efficiency of 95%.
BREAKDOWN_POINT = 0.5
# The median of the square of a standard normal variable.
NORMAL_MEDIAN_SQUARE = 0.4549
# During the search the scale only ranks the fits, so a few Newton steps suffice. A small group
# needs more, because its median is a poor initial value.
LARGE_GROUP_SCALE_STEPS = 2
SMALL_GROUP_SCALE_STEPS = 5
# A Newton step on the log scale is clipped here, since the equation is flat far from its root.
MAX_LOG_SCALE_STEP = 0.5
# A subset has converged once a step lowers the logarithm of its squared scale by less than this.
MIN_STEP_GAIN = 1e-5


def compute_scale_update(excess_loss: Array, slope: Array) -> Array:
    """Return the factor by which one Newton step on the M-scale equation multiplies the scale.

    Args:
        excess_loss: The sum of the losses, minus its target.
        slope: The sum of weight * (residual / (tuning constant * scale))².
    """
    step = excess_loss / np.maximum(6 * slope, TINY)
    return np.exp(np.clip(step, -MAX_LOG_SCALE_STEP, MAX_LOG_SCALE_STEP))


def refine_m_scale(
    squared_residuals: Array, scale: Array, row_count: Array, term_count: Array, step_count: int
) -> Array:
    """Take Newton steps towards the scale at which the losses sum to half the degrees of freedom.

    Args:
        squared_residuals: Shape (..., row), with infinity for padding rows.
        scale: The initial value, of shape (...).
        row_count: Broadcast against `scale`.
        term_count: The number of coefficients. Broadcast against `scale`.
    """
    for _ in range(step_count):
        base = compute_bisquare_base(squared_residuals, S_TUNING_CONSTANT * scale)
        weights = base * base
        cube_sum = np.einsum("...n,...n->...", weights, base)
        excess_loss = row_count - cube_sum - BREAKDOWN_POINT * (row_count - term_count)
        scale = scale * compute_scale_update(excess_loss, weights.sum(-1) - cube_sum)
    return scale


class BisquareSearch(LtsSearch):
    """The search for the regression whose residuals have the smallest M-scale."""

    # A smooth loss has far fewer local minima, so on many rows one step identifies the good starts.
    screening_steps = 1
    finalist_count = 10
    loss_power = 3

    def compute_loss_cutoff(self, squared_residuals: Array) -> Array:
        log_squared_scale, _ = self.evaluate_fits(squared_residuals)
        return S_TUNING_CONSTANT * np.exp(log_squared_scale / 2)

    def evaluate_fits(self, squared_residuals: Array) -> tuple[Array, Array]:
        """Return the logarithm of each fit's squared scale, and the row weights at that scale."""
        radius = compute_radius(squared_residuals, self.h)
        scale = np.sqrt(np.maximum(radius, TINY) / NORMAL_MEDIAN_SQUARE)
        term_count = self.rank[:, None] + 1
        step_count = SMALL_GROUP_SCALE_STEPS if self.is_small else LARGE_GROUP_SCALE_STEPS
        scale = refine_m_scale(
            squared_residuals, scale, self.rows.row_count[:, None], term_count, step_count
        )
        weights = np.square(compute_bisquare_base(squared_residuals, S_TUNING_CONSTANT * scale))
        return self.handle_exact_fits(squared_residuals, radius, 2 * np.log(scale), weights)

    def choose_next_members(self, members: Array, next_members: Array, gain: Array) -> Array:
        is_active = gain > MIN_STEP_GAIN
        if is_active.all():
            return next_members
        return np.where(is_active[..., None], next_members, members)

    def refine_best_subset(self, subsets: ScoredSubsets, seed: int) -> Array:
        return select_candidates(self.shift_classes(subsets), 1)[:, 0]
