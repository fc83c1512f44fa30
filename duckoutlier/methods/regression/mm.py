"""Yohai's (1987) MM-estimator with the bisquare loss, as in the defaults of R's `lmrob`."""

from functools import partial
from typing import NamedTuple

import numpy as np

from duckoutlier.core.fit_context import Aggregate, FitContext
from duckoutlier.core.method import Method
from duckoutlier.expressions.nodes import Expression, maximum, stack, where
from duckoutlier.methods.distance.reweighting import SAMPLE_ROWS, SEED_OPTION, STARTS_OPTION
from duckoutlier.methods.regression import robust_regression
from duckoutlier.methods.regression.design import FACTOR_PARAMETERS, DesignMatrix
from duckoutlier.methods.regression.robust_regression import (
    CUTOFF_OPTION,
    DIRECTION_OPTION,
    RobustRegressionFit,
    estimate_on_sample,
)
from duckoutlier.methods.regression.weighted_step import (
    WeightedStep,
    compute_gram_matrix,
    compute_residual,
    is_off_hyperplane,
    replace_zero_scale,
    standardize_predictors,
)
from duckoutlier.numerics import Array
from duckoutlier.numerics.fast_s import (
    BREAKDOWN_POINT,
    M_TUNING_CONSTANT,
    S_TUNING_CONSTANT,
    compute_scale_update,
)
from duckoutlier.numerics.regression_estimates import MmSampleEstimate, fit_mm_sample
from duckoutlier.numerics.regression_problem import RobustLinearModel

# Limits on the steps over all rows of a group that is larger than the sample. A fit typically
# converges in half of them.
MAX_S_STEP_COUNT = 4
# The M-estimate's Newton steps run in rounds, and each round starts by recomputing the Hessian.
MAX_M_STEPS_BY_ROUND = (3, 2)
# The optimal step size for normal errors is 2.9. A much larger one could overshoot.
MAX_S_STEP_SIZE = 3.0
# The S-estimate has converged when a step changes the scale by less than this fraction.
SCALE_TOLERANCE = 3e-4
# The M-estimate has converged when a step is shorter than this many standard errors.
COEFFICIENT_TOLERANCE = 0.05


class MmEstimate(NamedTuple):
    model: RobustLinearModel
    scale: Array
    """The scale of the S-estimate, of shape (group,). It is 0 for an exact fit."""
    coefficient_count: Array
    """The number of coefficients that are not aliased, of shape (group,)."""
    s_model: RobustLinearModel
    """The S-estimate from which the M-estimate starts."""


def estimate_mm(
    context: FitContext, design: DesignMatrix, seed: int, starts: int | None
) -> MmEstimate:
    """Compute the MM-estimate, with a 50% breakdown point and 95% efficiency."""
    design.require_row_count(context, design.count_coefficients(context) + 2)
    estimator = partial(fit_mm_sample, starts=starts, seed=seed)
    initial = estimate_on_sample(
        context, design, SAMPLE_ROWS, estimator, MmSampleEstimate.create_empty(design.column_count)
    )
    is_sampled = context.row_counts > SAMPLE_ROWS

    # Step 1: the S-estimate is the model whose residuals have the smallest robust scale.
    s_model, scale = _refine_s_estimate(context, design, initial, is_sampled)

    # Step 2: at that scale, find the nearest minimum of a bisquare with a larger tuning constant.
    model = _refine_m_estimate(context, design, initial.m_model, scale, is_sampled & (scale > 0))
    return MmEstimate(model, scale, initial.term_count, s_model)


def compute_bisquare_root_weight(
    design: DesignMatrix, model: RobustLinearModel, scale: Array, tuning_constant: float
) -> Expression:
    """Return w = max(1 - u², 0), where u = residual / (`tuning_constant` * `scale`).

    The bisquare's weight is w², and its loss is 1 - w³.
    """
    u = compute_residual(design, model) * (1 / (tuning_constant * replace_zero_scale(scale)))
    return maximum(1.0 - u * u, 0.0)


def compute_psi_derivative(root_weight: Expression) -> Expression:
    """Return the second derivative of the bisquare loss, relative to its value at 0."""
    return root_weight * (root_weight * 5.0 - 4.0)


def _compute_bisquare_step(
    context: FitContext,
    design: DesignMatrix,
    model: RobustLinearModel,
    scale: Array,
    tuning_constant: float,
    group_mask: Array,
) -> WeightedStep:
    root_weight = compute_bisquare_root_weight(design, model, scale, tuning_constant)
    weights = root_weight * root_weight
    return WeightedStep.from_context(
        context, design, model, scale, root_weight > 0, group_mask, weights
    )


def _refine_s_estimate(
    context: FitContext, design: DesignMatrix, initial: MmSampleEstimate, is_sampled: Array
) -> tuple[RobustLinearModel, Array]:
    """Return the S-estimate's model and scale, refined on all rows of the sampled groups."""
    model, scale = initial.s_model, initial.scale
    target_loss = BREAKDOWN_POINT * (context.row_counts - initial.term_count)

    # An exact fit on the sample need not hold for half of all rows. If it does not, the scale
    # restarts from the smallest nonzero residual.
    is_exact_on_sample = is_sampled & (scale == 0)
    has_residual = is_off_hyperplane(design, model)
    aggregates = context.compute_aggregates(
        (Aggregate.SUM, has_residual),
        (Aggregate.MIN, where(has_residual, abs(compute_residual(design, model)), np.inf)),
        group_mask=is_exact_on_sample,
    )
    nonzero_count, min_residual = np.hstack(aggregates).T
    scale = np.where(is_exact_on_sample & (nonzero_count > target_loss), min_residual, scale)

    is_active = is_sampled & (scale > 0)
    step_size = np.minimum(initial.step_multiplier, MAX_S_STEP_SIZE)
    for _ in range(MAX_S_STEP_COUNT):
        if context.try_skip_pass(is_active):
            continue
        step = _compute_bisquare_step(context, design, model, scale, S_TUNING_CONSTANT, is_active)
        # This is the sum of w²u², and the loss is 1 - w³ = 1 - w² + w²u².
        weighted_squares = step.residual_sum_of_squares / S_TUNING_CONSTANT**2
        total_loss = context.row_counts - step.weight_sum + weighted_squares
        loss_reduction = 3 * step_size * step.explained_sum_of_squares / S_TUNING_CONSTANT**2
        scale_ratio = compute_scale_update(
            total_loss - loss_reduction - target_loss, weighted_squares
        )
        model = step.apply_step(is_active, step_size)
        scale = np.where(is_active, scale * scale_ratio, scale)
        relative_change = np.abs(scale_ratio - 1) + loss_reduction / (6 * weighted_squares)
        is_active = is_active & (relative_change > SCALE_TOLERANCE)
    return model, scale


def _refine_m_estimate(
    context: FitContext,
    design: DesignMatrix,
    model: RobustLinearModel,
    scale: Array,
    is_active: Array,
) -> RobustLinearModel:
    """Return the M-estimate after Newton steps on all rows of the groups in `is_active`."""
    for step_count in MAX_M_STEPS_BY_ROUND:
        if not context.try_skip_pass(is_active):
            root_weight = compute_bisquare_root_weight(design, model, scale, M_TUNING_CONSTANT)
            # The extra 0 keeps the vector from being empty in a model without predictors.
            values = stack(standardize_predictors(design, model), 0.0)
            hessian = compute_gram_matrix(
                context, values, root_weight > 0, is_active, compute_psi_derivative(root_weight)
            )
            hessian = hessian[:, :-1, :-1]
        for _ in range(step_count):
            if not context.try_skip_pass(is_active):
                step = _compute_bisquare_step(
                    context, design, model, scale, M_TUNING_CONSTANT, is_active
                )
                model = step.apply_newton_step(is_active, hessian)
                is_active = is_active & (step.explained_sum_of_squares > COEFFICIENT_TOLERANCE**2)
    return model


def fit_mm(
    context: FitContext, cutoff: float | None, direction: str, seed: int, starts: int | None
) -> RobustRegressionFit:
    design = DesignMatrix.from_context(context)
    result = estimate_mm(context, design, seed, starts)
    return RobustRegressionFit.from_estimate(
        context, design, result.model, result.scale, cutoff, direction
    )


MM_RESIDUALS = Method(
    "mm_residuals",
    "Flags rows whose response is far from a regression that is both robust and efficient "
    "(the MM-estimator, R's lmrob).",
    fit_mm,
    robust_regression.score_robust_residual,
    options=(CUTOFF_OPTION, DIRECTION_OPTION, SEED_OPTION, STARTS_OPTION),
    response="required",
    summarize_fit=robust_regression.summarize_robust_fit,
    naming_options=FACTOR_PARAMETERS,
)
