"""MLRSB: multiple linear regression on data split by a box plot (Thanwisset and Srisodaphol 2023).

The step numbers in the comments follow the paper. An "exact constraint" is a linear equation that
all inliers satisfy, such as total = net + tax. The paper does not treat that case.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.core.explanation import Explanation, mark_conditional, predict_cells
from duckoutlier.core.fit_context import Aggregate, FitContext
from duckoutlier.core.method import Method, RowScore, Summary
from duckoutlier.errors import format_count
from duckoutlier.expressions.nodes import Expression, Row, clip, maximum, where, where_rare
from duckoutlier.methods.boxplot import WHISKER_OPTION, Quartiles
from duckoutlier.methods.moments import compute_scatter
from duckoutlier.methods.summaries import describe_equation, key_by_column_name
from duckoutlier.numerics import EPSILON, Array, any_per_group
from duckoutlier.numerics.scatter import Scatter, regress_on_others

# Two regressions tie if their variance inflation factors differ by less than this fraction.
TIE_TOLERANCE = 1e-9
# A column is part of an exact constraint if its weight exceeds this fraction of the largest weight.
MIN_RELATIVE_WEIGHT = 1e-5
# The error of an exact constraint's weights, relative to the columns' standard deviations.
WEIGHT_ERROR = 1e-12
# The arithmetic error of a residual is bounded using values this many fence widths from the center.
ERROR_BOUND_FENCE_WIDTHS = 16
# The attribution of a cell inside its fences is multiplied by this factor.
INSIDE_ATTRIBUTION_FACTOR = 0.01
MAX_COLUMNS_IN_ERROR = 3


class BoxplotFences(NamedTuple):
    """The box plot fences, each of shape (group, column)."""

    lower_fence: Array
    upper_fence: Array

    def contains_cells(self, values: Expression) -> Expression:
        """Return, for each cell, whether it lies within its column's fences, ends included."""
        return values.between(self.lower_fence, self.upper_fence)

    @property
    def width(self) -> Array:
        return self.upper_fence - self.lower_fence


class BestRegression(NamedTuple):
    """The regression of one column on all others that has the highest R² among the inliers."""

    response_index: Array
    r_squared: Array
    weights: Array
    """Shape (group, column): 1 for the response, and the negated slope for each predictor."""
    intercept: Array
    is_exact: Array
    """Whether the inliers satisfy an exact constraint, so their residuals are rounding errors."""

    def compute_residual(self, values: Expression) -> Expression:
        return values.dot(self.weights) - self.intercept


class MlrsbFit(NamedTuple):
    fences: BoxplotFences
    inlier_count: Array
    center: Array
    """The inliers' mean, of shape (group, column)."""
    column_std: Array
    """The inliers' standard deviation, of shape (group, column)."""
    residual_weights: Array
    """Shape (group, column, column). Row j maps `x - center` to the residual of column j."""
    best_regression: BestRegression
    rounding_error: Array
    """The rounding error of an inlier's residual, of shape (group,)."""
    cutoff: Array


def fit_mlrsb(context: FitContext, whisker: float) -> MlrsbFit:
    # Step 1: split the rows by box plots. The inliers lie within the fences of every column.
    quartiles = Quartiles.from_context(context)
    whisker_length = whisker * quartiles.iqr + quartiles.compute_fence_tolerance(whisker)
    fences = BoxplotFences(
        quartiles.lower_quartile - whisker_length, quartiles.upper_quartile + whisker_length
    )
    is_inlier = fences.contains_cells(context.x).all()

    # Step 2: on the inliers, regress each column on the others.
    inlier_count, scatter = compute_scatter(
        context, quartiles.midhinge, quartiles.iqr, row_filter=is_inlier
    )
    _require_inliers(context, inlier_count, scatter, fences)
    residual_weights, residual_deviations = regress_on_others(scatter)

    # Step 3: select the highest R². The cutoff is the inliers' largest absolute residual.
    best = select_best_regression(scatter, residual_weights, residual_deviations)
    absolute_residual = abs(best.compute_residual(context.x))
    (max_residual,) = context.compute_aggregates(
        (Aggregate.MAX, absolute_residual), row_filter=is_inlier
    )
    data_error, arithmetic_error = _bound_rounding_errors(
        best, scatter, fences, context.rounding_errors
    )
    # Adding the arithmetic error ensures that the inlier that sets the cutoff is never flagged.
    cutoff = np.maximum(max_residual[:, 0] + arithmetic_error, data_error)
    return MlrsbFit(
        fences,
        inlier_count,
        scatter.center,
        scatter.column_std,
        residual_weights,
        best,
        data_error,
        cutoff,
    )


def score_row(row: Row, fit: MlrsbFit) -> RowScore:
    # Steps 4 and 5: a row is an outlier if its absolute residual is above the cutoff.
    residual = fit.best_regression.compute_residual(row.values)
    centered = row.values - fit.center
    score = _subtract_rounding_error(abs(residual), centered, fit)
    return RowScore(score, _explain_residual(row.values, centered, residual, fit))


def select_best_regression(
    scatter: Scatter, residual_weights: Array, residual_deviations: Array
) -> BestRegression:
    """Select the regression with the highest R². In a tie, the first column is the response.

    Args:
        scatter: The inliers' mean and covariance.
        residual_weights: Each column's regression on the others, of shape (group, column, column).
        residual_deviations: The standard deviations of their residuals, of shape (group, column).
    """
    is_dependent = scatter.is_varying & ~scatter.is_free
    is_exact = any_per_group(is_dependent) | ~any_per_group(scatter.is_varying)
    # The variance inflation factor, 1 / (1 - R²), stays precise when R² is close to 1.
    inflation = np.where(scatter.is_varying, (scatter.column_std / residual_deviations) ** 2, 0)
    is_best = inflation >= inflation.max(1, keepdims=True) * (1 - TIE_TOLERANCE)
    if is_exact.any():
        # Every column of an exact constraint has an R² of 1.
        constraint_weights, deviations = regress_on_others(scatter, factor_mask=is_dependent)
        relative_weight = scatter.column_std / deviations
        min_weight = MIN_RELATIVE_WEIGHT * relative_weight.max(1, keepdims=True)
        is_best = np.where(is_exact[:, None], relative_weight > min_weight, is_best)
        residual_weights = np.where(is_exact[:, None, None], constraint_weights, residual_weights)
    group_indices = np.arange(len(is_best))
    response_index = is_best.argmax(1)
    r_squared = np.where(is_exact, 1.0, 1 - 1 / inflation[group_indices, response_index])
    weights = residual_weights[group_indices, response_index]
    intercept = (weights * scatter.center).sum(1)
    return BestRegression(response_index, r_squared, weights, intercept, is_exact)


def _require_inliers(
    context: FitContext, inlier_count: Array, scatter: Scatter, fences: BoxplotFences
) -> None:
    """Reject groups with too few inliers, naming the columns whose fences exclude most rows."""
    min_inlier_count = (
        np.where(inlier_count > 1, scatter.is_varying.sum(1), context.column_count) + 1
    )
    has_too_few = inlier_count < min_inlier_count
    is_excluded = ~fences.contains_cells(context.x)
    (excluded_counts,) = context.compute_aggregates(
        (Aggregate.SUM, is_excluded), group_mask=has_too_few
    )

    def format_error(group: int) -> str:
        counts = excluded_counts[group]
        top_indices = np.argsort(-counts, kind="stable")[:MAX_COLUMNS_IN_ERROR]
        column_list = ", ".join(
            f'"{context.columns[j].name}" ({counts[j]:,.0f})' for j in top_indices if counts[j]
        )
        return (
            f"too few inliers: {inlier_count[group]:,.0f} of "
            f"{format_count(context.row_counts[group], 'row')} lie within all fences, "
            f"and the regression needs at least {min_inlier_count[group]:,}. The fences "
            f"that exclude most rows are those of {column_list}; exclude them or raise whisker"
        )

    context.require_condition(~has_too_few, format_error)


def _bound_rounding_errors(
    best: BestRegression, scatter: Scatter, fences: BoxplotFences, relative_errors: Array
) -> tuple[Array, Array]:
    """Bound the error of an inlier's residual, given each column type's `relative_errors`.

    Returns:
        The error caused by the rounding of the data, and the error of the residual's own
        floating-point arithmetic. Each has shape (group,).
    """
    magnitude = np.abs(scatter.center)
    weights = np.abs(best.weights)
    data_errors = (
        relative_errors * (magnitude + scatter.column_std) + WEIGHT_ERROR * scatter.column_std
    )
    arithmetic_errors = 4 * EPSILON * (magnitude + ERROR_BOUND_FENCE_WIDTHS * fences.width)
    return (weights * data_errors).sum(1), (weights * arithmetic_errors).sum(1)


def _subtract_rounding_error(
    absolute_residual: Expression, centered: Expression, fit: MlrsbFit
) -> Expression:
    """Return the score: the absolute residual, adjusted in two degenerate cases.

    Under an exact constraint, a valid row's rounding error grows with its distance from the
    center, and is subtracted. If all inliers are the same point, that distance is added instead,
    since there is no regression to score against.
    """
    is_single_point = ~any_per_group(fit.column_std > 0)
    error_per_unit = np.where(fit.column_std > 0, fit.rounding_error[:, None] / fit.column_std, 0)
    error_per_unit = np.where(is_single_point[:, None], -1.0, error_per_unit)
    adjusted = maximum(absolute_residual - abs(centered).dot(error_per_unit), 0.0)
    threshold = np.where(
        is_single_point, -1, np.where(fit.best_regression.is_exact, fit.rounding_error, np.inf)
    )
    return where_rare(absolute_residual > threshold, adjusted, absolute_residual)


def _explain_residual(
    values: Expression, centered: Expression, residual: Expression, fit: MlrsbFit
) -> Explanation:
    """Attribute a residual to the cells that increase it, preferring those outside their fences."""
    is_single_point = ~any_per_group(fit.column_std > 0)
    contribution = centered * fit.best_regression.weights * residual
    contribution += abs(centered) * is_single_point.astype(float)
    is_inside = fit.fences.contains_cells(values)
    attribution = contribution * where(is_inside, INSIDE_ATTRIBUTION_FACTOR, 1.0)
    # Clip the predictors, so that a second extreme cell does not distort the expected value.
    max_deviation = np.where(fit.best_regression.is_exact[:, None], np.inf, fit.fences.width / 2)
    clipped = clip(centered, -max_deviation, max_deviation)
    slopes = -fit.residual_weights * (1 - np.eye(max_deviation.shape[1]))
    expected = predict_cells(clipped, slopes, fit.center)
    return Explanation(attribution, expected, mark_conditional(~is_single_point))


def summarize_fit(fit: MlrsbFit, columns: Sequence[Column]) -> Summary:
    return {
        "fences": key_by_column_name(columns, *fit.fences),
        "inliers": int(fit.inlier_count),
        "r_squared": fit.best_regression.r_squared,
        **describe_equation(
            columns,
            int(fit.best_regression.response_index),
            fit.best_regression.weights,
            fit.center,
        ),
    }


MLRSB = Method(
    "mlrsb",
    "Flags rows far from the best linear regression among the rows inside all box plot fences.",
    fit_mlrsb,
    score_row,
    get_min_row_count=lambda column_count: max(column_count + 1, 4),
    options=(WHISKER_OPTION,),
    summarize_fit=summarize_fit,
)
