"""Least trimmed squares (Rousseeuw and Van Driessen 2006), as in R's `ltsReg`.

As in the paper, n is the number of rows and h the number of residuals that are not trimmed.
"""

from functools import partial
from typing import Any, NamedTuple

import numpy as np

from duckoutlier.core.fit_context import Aggregate, FitContext
from duckoutlier.core.method import Method
from duckoutlier.expressions.nodes import minimum, where
from duckoutlier.methods.distance.reweighting import (
    RAW_OPTION,
    SAMPLE_ROWS,
    SEED_OPTION,
    STARTS_OPTION,
    SUPPORT_FRACTION_OPTION,
)
from duckoutlier.methods.regression import robust_regression
from duckoutlier.methods.regression.design import FACTOR_PARAMETERS, DesignMatrix
from duckoutlier.methods.regression.robust_regression import (
    CUTOFF_OPTION,
    DEFAULT_RESIDUAL_CUTOFF,
    DIRECTION_OPTION,
    RobustRegressionFit,
    estimate_on_sample,
)
from duckoutlier.methods.regression.weighted_step import (
    WeightedStep,
    compute_residual,
    is_off_hyperplane,
    replace_zero_scale,
)
from duckoutlier.numerics import Array, corrections
from duckoutlier.numerics.raw_estimate import compute_subset_size
from duckoutlier.numerics.regression_estimates import LtsSampleEstimate, fit_lts_sample
from duckoutlier.numerics.regression_problem import RobustLinearModel
from duckoutlier.numerics.scatter import ROUNDING_TOLERANCE_FACTOR

# Searching few columns is cheap, so without factors the sample has at least this many cells.
MIN_SAMPLE_CELL_COUNT = 200_000
# The number of C-steps on all rows of a group that is larger than the sample.
REFINEMENT_STEP_COUNT = 2
# Those steps are over-relaxed. Any step size below 2 still decreases the objective.
REFINEMENT_STEP_SIZE = 1.8


class LtsEstimate(NamedTuple):
    model: RobustLinearModel
    scale: Array
    """The residual scale, of shape (group,). It is 0 for an exact fit."""
    coefficient_count: Array
    """The number of coefficients that are not aliased, of shape (group,)."""


def estimate_lts(
    context: FitContext,
    design: DesignMatrix,
    support_fraction: float,
    seed: int,
    starts: int | None,
    raw: bool,
) -> LtsEstimate:
    """Compute the LTS estimate with FAST-LTS. Unless `raw` is set, correct and reweight it."""
    n = context.row_counts
    design.require_row_count(context, 2 * design.count_coefficients(context) + 1)

    # Step 1: find the model whose h smallest squared residuals have the smallest sum.
    sample_size = SAMPLE_ROWS
    if not design.factors:
        sample_size = max(sample_size, MIN_SAMPLE_CELL_COUNT // context.column_count)
    estimator = partial(fit_lts_sample, support=support_fraction, starts=starts, seed=seed)
    initial = estimate_on_sample(
        context, design, sample_size, estimator, LtsSampleEstimate.create_empty(design.column_count)
    )
    h = compute_subset_size(n, initial.term_count, support_fraction)
    model, raw_scale = _refine_on_all_rows(
        context, design, initial, h, support_fraction, n > sample_size
    )
    if raw:
        return LtsEstimate(model, raw_scale, initial.term_count)

    # Step 2: make the scale consistent at the normal model, and unbiased in small samples.
    predictor_count = initial.term_count - 1
    scale = raw_scale * _compute_consistency_factor(h / n)
    scale *= corrections.RAW_LTS.compute_factor(predictor_count, n, support_fraction)

    # Step 3: refit on the rows within the cutoff, and apply the same two corrections.
    is_inlier = abs(compute_residual(design, model)) <= DEFAULT_RESIDUAL_CUTOFF * scale
    step = WeightedStep.from_context(context, design, model, scale, is_inlier, scale > 0)
    inlier_count = step.weight_sum
    variance = np.maximum(step.residual_sum_of_squares - step.explained_sum_of_squares, 0) / (
        inlier_count - 1
    )
    # R applies this extra factor to a model that has only an intercept.
    variance *= np.where(predictor_count > 0, 1, inlier_count / (inlier_count - 1))
    small_sample_factor = corrections.REWEIGHTED_LTS.compute_factor(
        predictor_count, n, support_fraction
    )
    correction = _compute_consistency_factor(inlier_count / n) * small_sample_factor
    scale_ratio = np.sqrt(variance) * np.where(inlier_count < n, correction, 1)
    model = step.apply_step(scale > 0)
    # The inliers can fit exactly even if the h rows did not, so floor the scale at rounding level.
    scale = np.where(
        scale > 0,
        np.maximum(scale * scale_ratio, ROUNDING_TOLERANCE_FACTOR * model.rounding_error),
        0,
    )
    return LtsEstimate(model, scale, initial.term_count)


def _compute_consistency_factor(retained_fraction: Array) -> Array:
    """Return the factor that corrects the scale of normal residuals for trimming."""
    return np.sqrt(
        corrections.compute_consistency_factor(np.ones_like(retained_fraction), retained_fraction)
    )


def _refine_on_all_rows(
    context: FitContext,
    design: DesignMatrix,
    initial: LtsSampleEstimate,
    h: Array,
    support_fraction: float,
    is_sampled: Array,
) -> tuple[RobustLinearModel, Array]:
    """Refine the `initial` estimate by C-steps on all rows, for the groups in `is_sampled`.

    Returns:
        The model, and the root mean square of its h smallest residuals.
    """
    model = initial.model
    is_active = is_sampled & (initial.trimmed_rms > 0)
    for _ in range(REFINEMENT_STEP_COUNT):
        if context.try_skip_pass(is_active):
            continue
        is_in_subset = abs(compute_residual(design, model)) <= initial.max_residual
        step = WeightedStep.from_context(
            context, design, model, initial.trimmed_rms, is_in_subset, is_active
        )
        model = step.apply_step(is_active, REFINEMENT_STEP_SIZE)

    absolute_residual = where(
        is_off_hyperplane(design, model, tolerance_factor=1),
        abs(compute_residual(design, model)),
        0.0,
    )
    threshold = context.compute_quantiles(
        absolute_residual, [support_fraction], group_mask=is_sampled
    )[:, 0, 0]
    # Each of the n - h trimmed rows adds exactly 1 to the sum of capped squares. Subtracting n - h
    # therefore leaves the sum over the h smallest residuals, even if some tie at the threshold.
    capped = minimum(absolute_residual * (1 / replace_zero_scale(threshold)), 1.0)
    (capped_squares,) = context.compute_aggregates(
        (Aggregate.SUM, capped * capped), group_mask=is_sampled
    )
    raw_scale = threshold * np.sqrt(
        np.maximum(capped_squares[:, 0] - (context.row_counts - h), 0) / h
    )
    return model, np.where(is_sampled, raw_scale, initial.trimmed_rms)


def fit_lts(
    context: FitContext, cutoff: float | None, direction: str, **options: Any
) -> RobustRegressionFit:
    design = DesignMatrix.from_context(context)
    model, scale, _ = estimate_lts(context, design, **options)
    return RobustRegressionFit.from_estimate(context, design, model, scale, cutoff, direction)


LTS_RESIDUALS = Method(
    "lts_residuals",
    "Flags rows whose response is far from the regression that best fits half of the rows "
    "(least trimmed squares, R's ltsReg).",
    fit_lts,
    robust_regression.score_robust_residual,
    options=(
        CUTOFF_OPTION,
        DIRECTION_OPTION,
        SUPPORT_FRACTION_OPTION,
        SEED_OPTION,
        STARTS_OPTION,
        RAW_OPTION,
    ),
    response="required",
    get_min_row_count=lambda column_count: 2 * column_count + 1,
    summarize_fit=robust_regression.summarize_robust_fit,
    naming_options=FACTOR_PARAMETERS,
)
