"""Scoring and attribution by Mahalanobis distance, shared by all distance methods."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.core.explanation import Annotation, Explanation, mark_conditional, predict_cells
from duckoutlier.core.method import RowScore, Summary
from duckoutlier.core.options import Option
from duckoutlier.expressions.nodes import Expression, Row, maximum, sqrt, to_expression, where
from duckoutlier.methods.summaries import key_by_column_name
from duckoutlier.numerics import TINY, Array, all_per_group
from duckoutlier.numerics.distributions import compute_chi_square_quantile
from duckoutlier.numerics.scatter import ROUNDING_TOLERANCE_FACTOR, Scatter, regress_on_others

ALPHA_OPTION = Option(
    "alpha",
    float,
    0.025,
    "Significance level: the fraction of normally distributed rows that exceed the cutoff.",
    minimum=0,
    maximum=1,
    includes_bounds=False,
)
# A cell counts as extreme when it is more than this many standard deviations from its expectation.
EXTREME_Z_SCORE = 3.0
# The columns of an exact linear constraint all have the same conditional z-score. To break that
# tie, attributions grow by up to this fraction with the marginal z-score.
TIE_BREAK_FRACTION = 0.1


class DistanceFit(NamedTuple):
    scatter: Scatter
    cutoff: Array

    @classmethod
    def from_alpha(cls, alpha: float, scatter: Scatter) -> "DistanceFit":
        """Set the cutoff to the square root of the chi-square quantile at 1 - `alpha`."""
        return cls(scatter, np.sqrt(compute_chi_square_quantile(1 - alpha, scatter.rank)))


def compute_squared_distance(values: Expression, scatter: Scatter) -> Expression:
    """Return the squared Mahalanobis distance of the vector `values`.

    If `scatter` is singular, the distance is measured within the subspace that the fitted rows
    span, and is infinite for a row outside that subspace.
    """
    z = (values - scatter.center).apply_matrix(scatter.whitener, triangular=True)
    off_subspace_penalty = where(abs(z) > ROUNDING_TOLERANCE_FACTOR, np.inf, 0.0)
    singular_distance = where(to_expression(scatter.is_free), z * z, off_subspace_penalty).sum()
    return where(all_per_group(scatter.is_free), z.dot(z), singular_distance)


def score_distance(row: Row, fit: DistanceFit) -> RowScore:
    """Score a row by its Mahalanobis distance (not squared)."""
    distance_squared = compute_squared_distance(row.values, fit.scatter)
    exact_fit_annotation = Annotation(
        (distance_squared >= np.inf) & ~all_per_group(fit.scatter.is_free),
        "it is off the hyperplane on which most rows lie (an exact fit)",
    )
    explanation = explain_distance(row.values, fit.scatter)
    return RowScore(
        sqrt(distance_squared), explanation._replace(annotations=[exact_fit_annotation])
    )


def explain_distance(values: Expression, scatter: Scatter) -> Explanation:
    """Attribute a large distance to the cell with the largest conditional z-score.

    That is the cell that the other columns predict worst, so imputing it would reduce the distance
    most. A row that lies far out along the columns' common direction has no such cell. Its
    attributions are the marginal z-scores instead.
    """
    weights, conditional_deviation = regress_on_others(scatter)
    marginal_deviation = np.where(scatter.is_varying, scatter.column_std, scatter.residual_std)
    centered = values - scatter.center
    conditional_z = abs(centered.apply_matrix(weights)) * (1 / conditional_deviation)
    marginal_z = abs(centered) * (1 / marginal_deviation)
    is_conditional = (conditional_z.max() > EXTREME_Z_SCORE) | (
        conditional_z.max() > marginal_z.max()
    )

    tie_break = marginal_z / maximum(marginal_z.max(), TINY) * TIE_BREAK_FRACTION + 1.0
    attribution = conditional_z * tie_break
    # One extreme cell inflates the conditional z-scores of the cells that it helps to predict.
    # So a cell other than the worst is a suspect only if it is also marginally extreme.
    is_suspect = (attribution >= attribution.max()) | (marginal_z > EXTREME_Z_SCORE)

    slopes = -weights * (1 - np.eye(weights.shape[1]))
    has_predictors = scatter.is_varying & (scatter.is_varying.sum(1, keepdims=True) > 1)
    return Explanation(
        where(is_conditional, where(is_suspect, attribution, 0.0), marginal_z),
        where(is_conditional, predict_cells(centered, slopes, scatter.center), scatter.center),
        mark_conditional(is_conditional & has_predictors),
    )


def summarize_distance_fit(fit: DistanceFit, columns: Sequence[Column]) -> Summary:
    return summarize_scatter(fit.scatter, columns)


def summarize_scatter(scatter: Scatter, columns: Sequence[Column | None]) -> Summary:
    """Return one group's center, covariance matrix and rank. Columns that are None are omitted."""
    cholesky = np.linalg.inv(scatter.weights) * (scatter.residual_std * scatter.is_free)
    cholesky = cholesky[[column is not None for column in columns[: len(cholesky)]]]
    return {
        "center": key_by_column_name(columns, scatter.center),
        "covariance": cholesky @ cholesky.T,
        "rank": scatter.is_free.sum(),
    }
