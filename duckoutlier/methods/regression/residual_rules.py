"""Doulah and Islam's (2018) MAD and harmonic-mean rules for absolute least-squares residuals."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.core.fit_context import Aggregate, FitContext
from duckoutlier.core.method import Method, RowScore, Summary
from duckoutlier.expressions.nodes import Expression, Row, maximum
from duckoutlier.methods.regression.design import FACTOR_PARAMETERS
from duckoutlier.methods.regression.least_squares import (
    LeastSquaresFit,
    RowDiagnostics,
    make_cutoff_option,
    resolve_cutoff,
)
from duckoutlier.methods.summaries import describe_regression
from duckoutlier.numerics import TINY, Array, ensure_positive
from duckoutlier.numerics.distributions import compute_chi_square_quantile, compute_t_quantile

# The MAD of a standard normal distribution (its quantile at 0.75), rounded as in the paper.
NORMAL_MAD = 0.6745
CUTOFF_QUANTILE_LEVEL = 0.975


class ResidualRule(NamedTuple):
    """The location and scale of the absolute residuals, and the default cutoff."""

    location: Array
    scale: Array
    cutoff: Array


class ResidualRuleFit(NamedTuple):
    regression: LeastSquaresFit
    location: Array
    scale: Array
    cutoff: Array


def fit_mad_rule(context: FitContext, absolute_residual: Expression) -> ResidualRule:
    """Compute the median and the normalized MAD, with a chi-square cutoff."""
    median = context.compute_quantiles(absolute_residual, [0.5])[:, 0, 0]
    mad = context.compute_quantiles(abs(absolute_residual - median), [0.5])[:, 0, 0]
    cutoff = np.sqrt(compute_chi_square_quantile(CUTOFF_QUANTILE_LEVEL, np.ones(1)))
    return ResidualRule(median, mad / NORMAL_MAD, cutoff)


def fit_harmonic_mean_rule(context: FitContext, absolute_residual: Expression) -> ResidualRule:
    """Compute the harmonic mean and the standard deviation about it, with a Student's t cutoff.

    This scale departs from the paper, whose formula adds quantities that have different units.
    """
    row_count = context.row_counts
    aggregates = context.compute_aggregates(
        (Aggregate.SUM, 1.0 / maximum(absolute_residual, TINY)), (Aggregate.MAX, absolute_residual)
    )
    reciprocal_sum, max_residual = np.hstack(aggregates).T
    # A residual of 0 adds 1 / TINY to the sum, and makes the harmonic mean 0.
    harmonic_mean = np.where(reciprocal_sum < 1 / TINY / 2, row_count / reciprocal_sum, 0)
    # Dividing by the largest residual keeps the squares from overflowing.
    normalizer = np.maximum(max_residual, TINY)
    deviation = (absolute_residual - harmonic_mean) * (1 / normalizer)
    (sum_of_squares,) = context.compute_aggregates((Aggregate.SUM, deviation * deviation))
    scale = normalizer * np.sqrt(sum_of_squares[:, 0] / (row_count - 1))
    return ResidualRule(
        harmonic_mean, scale, compute_t_quantile(CUTOFF_QUANTILE_LEVEL, row_count - 1)
    )


def score_row(row: Row, fit: ResidualRuleFit) -> RowScore:
    diagnostics = RowDiagnostics(row, fit.regression)
    score = (abs(diagnostics.residual) - fit.location) * (1 / fit.scale)
    return RowScore(score, diagnostics.explain_row(), diagnostics.design.unseen_level_annotations)


def summarize_fit(fit: ResidualRuleFit, columns: Sequence[Column]) -> Summary:
    scatter = fit.regression.scatter
    regression_summary = describe_regression(
        columns, fit.regression.factors, scatter.weights[-1], scatter.center
    )
    return {**regression_summary, "location": fit.location, "scale": fit.scale}


def _declare_rule_method(
    name: str,
    description: str,
    fit_rule: Callable[[FitContext, Expression], ResidualRule],
    default_cutoff_text: str,
) -> Method:
    def fit_method(context: FitContext, cutoff: float | None) -> ResidualRuleFit:
        regression = LeastSquaresFit.from_context(context)
        rule = fit_rule(context, abs(RowDiagnostics(context.row, regression).residual))
        # The floor keeps residuals that differ only by rounding error from getting high scores.
        scale = ensure_positive(np.maximum(rule.scale, regression.rounding_error))
        cutoffs = resolve_cutoff(context, cutoff, rule.cutoff)
        return ResidualRuleFit(regression, rule.location, scale, cutoffs)

    return Method(
        name,
        description,
        fit_method,
        score_row,
        options=(make_cutoff_option(default_cutoff_text),),
        response="required",
        summarize_fit=summarize_fit,
        naming_options=FACTOR_PARAMETERS,
    )


RESIDUAL_MAD = _declare_rule_method(
    "residual_mad",
    "Flags rows whose absolute least-squares residual is far above the median one, "
    "measured in median absolute deviations.",
    fit_mad_rule,
    "2.2414, the square root of the chi-square(1) quantile at 0.975",
)
RESIDUAL_HM = _declare_rule_method(
    "residual_hm",
    "Flags rows whose absolute least-squares residual is far above the harmonic mean of all.",
    fit_harmonic_mean_rule,
    "the t(n-1) quantile at 0.975, for n rows",
)
