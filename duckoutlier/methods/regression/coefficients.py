"""Regression coefficient tables, as R's `summary` prints them for `lm`, `ltsReg` and `lmrob`.

Infinity marks an undefined statistic, and becomes NULL in the result. NaN cannot be used for this,
because a fit that contains NaN is rejected as an overflow.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from duckoutlier.core.factors import Factor
from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.method import Method, RowStatistics
from duckoutlier.core.options import Option
from duckoutlier.core.terms import CoefficientTable
from duckoutlier.errors import InputError
from duckoutlier.expressions.nodes import where
from duckoutlier.methods.distance.reweighting import (
    RAW_OPTION,
    SEED_OPTION,
    STARTS_OPTION,
    SUPPORT_FRACTION_OPTION,
)
from duckoutlier.methods.regression import lts, mm, mm_standard_errors
from duckoutlier.methods.regression.design import FACTOR_PARAMETERS, DesignMatrix
from duckoutlier.methods.regression.least_squares import (
    LeastSquaresFit,
    compute_coefficient_sensitivity,
)
from duckoutlier.methods.regression.robust_regression import DEFAULT_RESIDUAL_CUTOFF
from duckoutlier.methods.regression.weighted_step import (
    WeightedStep,
    compute_residual,
    is_off_hyperplane,
)
from duckoutlier.numerics import Array
from duckoutlier.numerics.distributions import compute_t_p_value
from duckoutlier.numerics.fast_s import M_TUNING_CONSTANT

ESTIMATOR_OPTION = Option(
    "estimator",
    str,
    "ols",
    "The estimator: ols (least squares), lts (least trimmed squares) or mm (MM-estimator).",
    choices=("ols", "lts", "mm"),
)


def normalize_estimator_option(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return the non-null `arguments`, with the synonym `method` renamed to `estimator`.

    SQL callers write `method`. In Python and on the command line `method` already selects the
    function, so there the option is called `estimator`.

    Raises:
        InputError: If the two synonyms differ, or an LTS option is passed to another estimator.
    """
    options = {name: value for name, value in arguments.items() if value is not None}
    if "method" in options:
        method = replace(ESTIMATOR_OPTION, name="method").parse_value(options.pop("method"))
        estimator = ESTIMATOR_OPTION.parse_value(options.setdefault("estimator", method))
        if estimator != method:
            raise InputError(
                "method and estimator are one option, and they differ: "
                f"'{method}' and '{estimator}'. Give either"
            )
    estimator = ESTIMATOR_OPTION.parse_value(options.get("estimator"))
    for name in (SUPPORT_FRACTION_OPTION.name, RAW_OPTION.name):
        if name in options and estimator != "lts":
            raise InputError(f"{name} is an option of 'lts', and not of '{estimator}'")
    return options


def fit_coefficients(
    context: FitContext, estimator: str, seed: int, starts: int | None, **lts_options: Any
) -> CoefficientTable:
    if estimator == "ols":
        return _tabulate_least_squares(context)
    design = DesignMatrix.from_context(context)
    if estimator == "lts":
        lts_estimate = lts.estimate_lts(context, design, seed=seed, starts=starts, **lts_options)
        return _tabulate_lts(context, design, lts_estimate)
    return _tabulate_mm(context, design, mm.estimate_mm(context, design, seed, starts))


def _tabulate_least_squares(context: FitContext) -> CoefficientTable:
    fit = LeastSquaresFit.from_context(context, min_degrees_of_freedom=1)
    scatter, row_count = fit.scatter, fit.row_count
    degrees_of_freedom = row_count - fit.predictor_scatter.rank - 1
    residual_deviation = scatter.residual_std[:, -1] * scatter.is_free[:, -1]
    sigma = residual_deviation * np.sqrt((row_count - 1) / degrees_of_freedom)

    _, unscaled_errors = compute_coefficient_sensitivity(fit.predictor_scatter, row_count)
    is_estimable = unscaled_errors > 0
    estimates = _compute_coefficients(scatter.center, scatter.weights[:, -1])
    estimates = np.where(is_estimable, estimates, np.inf)
    errors = np.where(is_estimable, unscaled_errors * sigma[:, None], np.inf)
    has_predictors = fit.predictor_scatter.rank > 0
    r_squared = (1 - (residual_deviation / scatter.column_std[:, -1]) ** 2) * has_predictors
    return _build_table(estimates, errors, degrees_of_freedom, r_squared, sigma, fit.factors)


def _tabulate_lts(
    context: FitContext, design: DesignMatrix, fit: lts.LtsEstimate
) -> CoefficientTable:
    """Tabulate an LTS estimate, with the least-squares standard errors of its unflagged rows."""
    is_within_cutoff = (
        abs(compute_residual(design, fit.model)) <= DEFAULT_RESIDUAL_CUTOFF * fit.scale
    )
    is_inlier = where(fit.scale > 0, is_within_cutoff, ~is_off_hyperplane(design, fit.model))
    step = WeightedStep.from_context(context, design, fit.model, fit.scale, is_inlier)
    inlier_count = step.weight_sum

    # The step's scatter is of standardized predictors. Convert it to the columns' units.
    scatter = step.scatter.take_leading_columns(design.column_count - 1)
    unit = fit.model.column_scale[:, :-1]
    scatter = scatter._replace(
        center=fit.model.center[:, :-1] + scatter.center * unit,
        weights=scatter.weights / unit[:, None],
    )
    degrees_of_freedom = inlier_count - scatter.rank - 1
    _, errors = compute_coefficient_sensitivity(
        scatter.scale_covariance(inlier_count / (inlier_count - 1)), inlier_count
    )
    errors *= (fit.scale * np.sqrt(step.residual_sum_of_squares / degrees_of_freedom))[:, None]
    model_squares = _compute_model_sum_of_squares(step)
    r_squared = model_squares / (model_squares + step.residual_sum_of_squares * (fit.scale > 0))
    return _build_robust_table(design, step, errors, degrees_of_freedom, r_squared, fit.scale)


def _tabulate_mm(context: FitContext, design: DesignMatrix, fit: mm.MmEstimate) -> CoefficientTable:
    """Tabulate an MM-estimate, with the standard errors and R² of R's `summary.lmrob`."""
    root_weight = mm.compute_bisquare_root_weight(design, fit.model, fit.scale, M_TUNING_CONSTANT)
    exact_fit_weights = where(is_off_hyperplane(design, fit.model), 0.0, 1.0)
    weights = where(fit.scale > 0, root_weight * root_weight, exact_fit_weights)
    step = WeightedStep.from_context(
        context, design, fit.model, fit.scale, weights > 0, weights=weights
    )
    errors = mm_standard_errors.compute_standard_errors(context, design, fit, step)
    model_squares = _compute_model_sum_of_squares(step)
    residual_squares = (
        mm_standard_errors.R_SQUARED_CONSISTENCY_FACTOR
        * step.residual_sum_of_squares
        * (fit.scale > 0)
    )
    r_squared = model_squares / (model_squares + residual_squares)
    degrees_of_freedom = context.row_counts - fit.coefficient_count
    return _build_robust_table(design, step, errors, degrees_of_freedom, r_squared, fit.scale)


def _compute_model_sum_of_squares(step: WeightedStep) -> Array:
    """Return the fitted values' weighted sum of squares about their mean, divided by scale²."""
    model = step.model
    scatter = step.scatter.take_leading_columns(model.center.shape[1] - 1)
    slopes = model.weights[:, :-1] * model.column_scale[:, :-1] / step.scale[:, None]
    orthogonalizer = np.nan_to_num(scatter.weights).swapaxes(1, 2)
    orthogonal_slopes = np.linalg.solve(orthogonalizer, slopes[..., None])[..., 0]
    return step.weight_sum * (
        (orthogonal_slopes * scatter.residual_std * scatter.is_free) ** 2
    ).sum(1)


def _build_robust_table(
    design: DesignMatrix,
    step: WeightedStep,
    errors: Array,
    degrees_of_freedom: Array,
    r_squared: Array,
    sigma: Array,
) -> CoefficientTable:
    """Build the coefficient table of the model from which `step` starts.

    A coefficient that is determined only by flagged rows has an estimate but no standard error.
    """
    estimates = _compute_coefficients(step.model.center, step.model.weights)
    is_estimable = np.hstack([np.ones((len(sigma), 1), bool), step.scatter.is_free[:, :-1]])
    estimates = np.where(is_estimable | (estimates != 0), estimates, np.inf)
    errors = np.where(is_estimable, errors, np.inf)
    return _build_table(estimates, errors, degrees_of_freedom, r_squared, sigma, design.factors)


def _compute_coefficients(center: Array, weights: Array) -> Array:
    """Return the intercept and slopes of the model whose residual is `weights @ (x - center)`."""
    intercept = (weights * center).sum(1, keepdims=True)
    slopes = 0 - weights[:, :-1]  # Unary minus would turn 0.0 into -0.0.
    return np.hstack([intercept, slopes])


def _build_table(
    estimates: Array,
    errors: Array,
    degrees_of_freedom: Array,
    r_squared: Array,
    sigma: Array,
    factors: tuple[Factor, ...],
) -> CoefficientTable:
    """Add two-sided t-test p-values to the estimates. They are undefined for an exact fit.

    Args:
        estimates: The intercept and slopes, of shape (group, coefficient).
        errors: Their standard errors, of the same shape.
        degrees_of_freedom: Residual degrees of freedom, of shape (group,).
        r_squared: Shape (group,).
        sigma: The residual scale, of shape (group,).
        factors: The categorical predictors, whose levels name the coefficients.
    """
    p_values = compute_t_p_value(np.abs(estimates / errors), degrees_of_freedom[:, None])
    p_values = np.where((errors > 0) & np.isfinite(errors), p_values, np.inf)
    errors, p_values, r_squared = map(_replace_nan_with_infinity, (errors, p_values, r_squared))
    return CoefficientTable(estimates, errors, p_values, r_squared, sigma, factors)


def _replace_nan_with_infinity(values: Array) -> Array:
    return np.where(np.isnan(values), np.inf, values)


COEFFICIENTS = Method(
    "regression_coefficients",
    "Returns one row for each group and regression term, with its estimate and standard error.",
    fit_coefficients,
    lambda row, fit: RowStatistics({}),
    options=(ESTIMATOR_OPTION, SUPPORT_FRACTION_OPTION, SEED_OPTION, STARTS_OPTION, RAW_OPTION),
    response="required",
    get_min_row_count=lambda column_count: column_count + 1,
    unstorable_reason="it shows a fit. Store residual_mad, lts_residuals or mm_residuals",
    alias="coefficients",
    naming_options=(*FACTOR_PARAMETERS, "method"),
    returns_coefficients=True,
)
