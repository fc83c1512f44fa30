"""The LTS and MM regression estimates of in-memory samples."""

from typing import NamedTuple

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.numerics.elemental_starts import compute_bisquare_base
from duckoutlier.numerics.fast_lts import LtsSearch
from duckoutlier.numerics.fast_s import (
    M_TUNING_CONSTANT,
    NORMAL_MEDIAN_SQUARE,
    S_TUNING_CONSTANT,
    BisquareSearch,
    refine_m_scale,
)
from duckoutlier.numerics.regression_problem import RegressionProblem, RobustLinearModel
from duckoutlier.numerics.subsets import compute_radius

# Reweighting has converged once a step moves the fit by less than this many residual scales.
M_TOLERANCE = 1e-8
# The S-estimate only supplies the scale, whose error is quadratic in that of the coefficients.
S_TOLERANCE = 1e-5
# The estimate from a sample of a larger group is refined later, by passes over all rows.
SAMPLE_TOLERANCE = 1e-3
MAX_ITERATIONS = 500
INITIAL_SCALE_STEPS = 8


class LtsSampleEstimate(NamedTuple):
    """The raw LTS estimate of a sample. The arrays have shape (group,)."""

    model: RobustLinearModel
    term_count: Array
    """The number of coefficients that are not aliased."""
    trimmed_rms: Array
    """The root mean square of the h smallest residuals. It is 0 for an exact fit."""
    max_residual: Array
    """The largest absolute value among those residuals."""

    @classmethod
    def create_empty(cls, column_count: int) -> "LtsSampleEstimate":
        """Return an estimate with zero groups."""
        return cls(RobustLinearModel.create_empty(column_count), *np.zeros((3, 0)))


class MmSampleEstimate(NamedTuple):
    """The S-estimate and the M-estimate of a sample. The arrays have shape (group,)."""

    s_model: RobustLinearModel
    m_model: RobustLinearModel
    term_count: Array
    """The number of coefficients that are not aliased."""
    scale: Array
    """The residual scale of the S-estimate. It is 0 for an exact fit."""
    step_multiplier: Array
    """The approximate ratio of a Newton step to a reweighting step, for the S-estimate."""

    @classmethod
    def create_empty(cls, column_count: int) -> "MmSampleEstimate":
        """Return an estimate with zero groups."""
        return cls(
            RobustLinearModel.create_empty(column_count),
            RobustLinearModel.create_empty(column_count),
            *np.zeros((3, 0)),
        )


def fit_lts_sample(
    problem: RegressionProblem, support: float, starts: int | None, seed: int
) -> LtsSampleEstimate:
    """Return the raw least trimmed squares estimate (Rousseeuw and Van Driessen 2006).

    Args:
        support: The support fraction, from 0.5 to 1, which determines h.
        starts: The number of random starts, or None for the default.
    """
    h = problem.compute_support_size(support)
    members = problem.search_subsets(LtsSearch, h, starts, seed)
    coefficients = problem.fit_least_squares(members)
    model = problem.build_model(coefficients, members)

    squared_residuals = problem.compute_squared_residuals(coefficients)
    radius = compute_radius(squared_residuals[:, None], h)
    # Summing the differences from the radius counts exactly h rows, even if several tie at it.
    differences = np.where(squared_residuals < radius, squared_residuals - radius, 0)
    trimmed_sum = differences.sum(1) + h * radius[:, 0]
    is_exact = problem.count_exact_rows(coefficients, model) >= h
    response_scale = np.where(is_exact, 0, problem.column_scale[:, -1])
    return LtsSampleEstimate(
        model,
        problem.term_count,
        trimmed_rms=np.sqrt(np.abs(trimmed_sum) / h) * response_scale,
        max_residual=np.sqrt(radius[:, 0]) * response_scale,
    )


def fit_mm_sample(problem: RegressionProblem, starts: int | None, seed: int) -> MmSampleEstimate:
    """Return the S-estimate, and the M-estimate that starts from it at its scale (Yohai 1987).

    Args:
        starts: The number of random starts, or None for the default.
    """
    sample_size = problem.rows.row_count
    # If h residuals are 0, the losses of the other rows cannot sum to their target.
    h = (sample_size + problem.term_count + 1) // 2
    weights = problem.search_subsets(BisquareSearch, h, starts, seed)
    initial = problem.fit_least_squares(weights)
    is_exact = problem.count_exact_rows(initial, problem.build_model(initial, weights)) >= h

    squared_residuals = problem.compute_squared_residuals(initial)
    scale = np.sqrt(compute_radius(squared_residuals[:, None], h)[:, 0] / NORMAL_MEDIAN_SQUARE)
    scale = refine_m_scale(
        squared_residuals, scale, sample_size, problem.term_count, INITIAL_SCALE_STEPS
    )
    scale = np.where(is_exact, 1, scale)
    s_coefficients, scale = _run_irls(problem, initial, scale, ~is_exact, is_s_estimate=True)
    m_coefficients, _ = _run_irls(problem, s_coefficients, scale, ~is_exact, is_s_estimate=False)

    base = compute_bisquare_base(
        problem.compute_squared_residuals(s_coefficients), S_TUNING_CONSTANT * scale
    )
    curvature = (base * (5 * base - 4)).sum(1)  # The sum of the bisquare's psi'.
    return MmSampleEstimate(
        problem.build_model(s_coefficients, weights),
        problem.build_model(m_coefficients, weights),
        problem.term_count,
        scale=np.where(is_exact, 0, scale * problem.column_scale[:, -1]),
        step_multiplier=(base**2).sum(1) / np.maximum(curvature, 1),
    )


def _run_irls(
    problem: RegressionProblem,
    coefficients: Array,
    scale: Array,
    is_active: Array,
    is_s_estimate: bool,
) -> tuple[Array, Array]:
    """Run iteratively reweighted least squares, and return the coefficients and the scale.

    Args:
        is_active: The groups to iterate, (group,). The others keep their initial values.
        is_s_estimate: Whether to update the scale too. An M-estimate keeps it fixed.
    """
    sample_size = problem.rows.row_count
    tuning_constant = S_TUNING_CONSTANT if is_s_estimate else M_TUNING_CONSTANT
    final_tolerance = S_TOLERANCE if is_s_estimate else M_TOLERANCE
    tolerance = np.where(sample_size < problem.group_row_count, SAMPLE_TOLERANCE, final_tolerance)
    squared_residuals = problem.compute_squared_residuals(coefficients)
    for _ in range(MAX_ITERATIONS):
        if not is_active.any():
            break
        weights = compute_bisquare_base(squared_residuals, tuning_constant * scale) ** 2
        step = problem.compute_weighted_step(coefficients, weights)
        coefficients = np.where(is_active[:, None], coefficients + step, coefficients)
        squared_residuals = problem.compute_squared_residuals(coefficients)
        if is_s_estimate:
            new_scale = refine_m_scale(
                squared_residuals, scale, sample_size, problem.term_count, step_count=1
            )
            scale = np.where(is_active, new_scale, scale)
        is_active = is_active & (np.linalg.norm(step, axis=1) > tolerance * scale)
    return coefficients, scale
