"""Leverage: the diagonal of a regression's hat matrix (Hoaglin and Welsch 1978)."""

from collections.abc import Sequence
from typing import NamedTuple

from duckoutlier.core.columns import Column
from duckoutlier.core.explanation import Annotation
from duckoutlier.core.factors import Factor
from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.method import Method, RowScore, Summary
from duckoutlier.expressions.nodes import Row
from duckoutlier.methods.distance.distance_fit import explain_distance, summarize_scatter
from duckoutlier.methods.moments import compute_classical_scatter
from duckoutlier.methods.regression.design import FACTOR_PARAMETERS, DesignMatrix
from duckoutlier.methods.regression.least_squares import (
    make_cutoff_option,
    resolve_cutoff,
    whiten_predictors,
)
from duckoutlier.methods.summaries import list_design_columns
from duckoutlier.numerics import Array
from duckoutlier.numerics.scatter import Scatter


class LeverageFit(NamedTuple):
    scatter: Scatter
    """The mean and covariance of the predictors' design columns."""
    row_count: Array
    cutoff: Array
    factors: tuple[Factor, ...] = ()


def fit_leverage(context: FitContext, cutoff: float | None) -> LeverageFit:
    # Leverage does not depend on the response, except that rows with a null response are excluded.
    response_count = int(context.columns[-1].is_response)
    design = DesignMatrix.from_context(context)
    design.require_row_count(context, design.count_coefficients(context) + 1 + response_count)
    scatter = compute_classical_scatter(context, design).take_leading_columns(
        design.column_count - response_count
    )
    default_cutoff = 2 * (scatter.rank + 1) / context.row_counts
    cutoffs = resolve_cutoff(context, cutoff, default_cutoff)
    return LeverageFit(scatter, context.row_counts, cutoffs, design.factors)


def score_row(row: Row, fit: LeverageFit) -> RowScore:
    """Score a row by its hat value."""
    design = DesignMatrix(row, fit.factors)
    predictors = design.values[: fit.scatter.center.shape[1]]
    coordinates = whiten_predictors(predictors, fit.scatter, fit.row_count)
    hat_value = coordinates.dot(coordinates) + 1 / fit.row_count
    if not predictors.width:
        annotation = Annotation(
            hat_value > 0, "without predictors, all rows have the same leverage"
        )
        explanation = design.attribute_to_response(row.values[-1], len(fit.row_count), annotation)
        return RowScore(hat_value, explanation)
    explanation = design.merge_dummy_attributions(explain_distance(predictors, fit.scatter))
    return RowScore(hat_value, explanation, design.unseen_level_annotations)


def summarize_fit(fit: LeverageFit, columns: Sequence[Column]) -> Summary:
    return summarize_scatter(fit.scatter, list_design_columns(columns, fit.factors))


LEVERAGE = Method(
    "leverage",
    "Flags rows whose unusual predictors give them a high weight in a regression (hat values).",
    fit_leverage,
    score_row,
    options=(make_cutoff_option("2k/n, for k coefficients and n rows"),),
    response="optional",
    summarize_fit=summarize_fit,
    naming_options=FACTOR_PARAMETERS,
)
