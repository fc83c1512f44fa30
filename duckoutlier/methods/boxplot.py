"""Tukey's (1977) box plot rule, applied to each column separately."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.core.explanation import Explanation
from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.method import Method, Migration, RowScore, Summary
from duckoutlier.core.options import Option
from duckoutlier.expressions.nodes import Row, maximum, to_expression, where
from duckoutlier.methods.summaries import key_by_column_name
from duckoutlier.numerics import EPSILON, TINY, Array

WHISKER_OPTION = Option(
    "whisker",
    float,
    1.5,
    "Distance from a quartile to its fence, in interquartile ranges.",
    minimum=0,
)
# Large enough to contain any realistic value, and small enough that the IQR does not overflow.
EMPTY_COLUMN_QUARTILE = 1e307


class Quartiles(NamedTuple):
    """The first and third quartiles, each of shape (group, column)."""

    lower_quartile: Array
    upper_quartile: Array

    @classmethod
    def from_context(cls, context: FitContext) -> "Quartiles":
        """Compute the quartiles of each column's non-null values, by linear interpolation."""
        return cls(
            *context.compute_quantiles(context.row.nullable_values, (0.25, 0.75)).swapaxes(0, 1)
        )

    @property
    def iqr(self) -> Array:
        return self.upper_quartile - self.lower_quartile

    @property
    def midhinge(self) -> Array:
        return self.lower_quartile / 2 + self.upper_quartile / 2

    @property
    def half_iqr(self) -> Array:
        return self.upper_quartile / 2 - self.lower_quartile / 2

    def compute_fence_tolerance(self, whisker: Array | float) -> Array:
        """Return the rounding error of the fences that lie `whisker` IQRs from the quartiles."""
        magnitude = np.maximum(np.abs(self.lower_quartile), np.abs(self.upper_quartile))
        return _compute_fence_error(magnitude, whisker)


def _compute_fence_error(quartile_magnitude: Array, whisker: Array | float) -> Array:
    """Return the rounding error of a fence.

    Widening the fence by this amount keeps a value that equals the fence inside it in any unit.
    """
    return EPSILON * (2 + 2 * whisker) * quartile_magnitude


class BoxplotFit(NamedTuple):
    """Each column's box, as its midpoint and half width of shape (group, column).

    The quartiles themselves are not stored, because a quartile often equals one row's value.
    """

    midhinge: Array
    half_iqr: Array
    cutoff: Array


class BoxplotFitV2(NamedTuple):
    """The fit in format 2 of stored models."""

    quartiles: Quartiles
    cutoff: Array


def fit_boxplot(context: FitContext, whisker: float) -> BoxplotFit:
    quartiles = Quartiles.from_context(context)
    # A column with no values gets a box that contains everything, so it never flags a row.
    is_empty = np.isnan(quartiles.lower_quartile)
    quartiles = Quartiles(
        np.where(is_empty, -EMPTY_COLUMN_QUARTILE, quartiles.lower_quartile),
        np.where(is_empty, EMPTY_COLUMN_QUARTILE, quartiles.upper_quartile),
    )
    return BoxplotFit(
        quartiles.midhinge, quartiles.half_iqr, np.full(len(context.row_counts), whisker)
    )


def score_row(row: Row, fit: BoxplotFit) -> RowScore:
    """Score a row by the largest distance of a cell outside its column's quartiles, in IQRs."""
    magnitude = np.abs(fit.midhinge) + fit.half_iqr
    # Without TINY, a value that equals a zero-width box would score 0 * infinity, which is NaN.
    tolerance = _compute_fence_error(magnitude, fit.cutoff[:, None]) + TINY
    iqr = 2 * fit.half_iqr
    inverse_iqr = np.where(iqr > tolerance, 1 / iqr, np.inf)
    midhinge = to_expression(fit.midhinge)
    # `row.values` would test each cell for NULL a second time.
    values = Row(fit.midhinge.shape[1]).values
    cell_scores = (abs(values - midhinge) - (fit.half_iqr + tolerance)) * inverse_iqr
    cell_scores = where(row.is_present, cell_scores, 0.0)
    return RowScore(
        maximum(cell_scores.max(), 0.0), Explanation(cell_scores - fit.cutoff, midhinge)
    )


def summarize_fit(fit: BoxplotFit, columns: Sequence[Column]) -> Summary:
    radius = fit.half_iqr * (1 + 2 * fit.cutoff)
    return {"fences": key_by_column_name(columns, fit.midhinge - radius, fit.midhinge + radius)}


def convert_format_1(arrays: dict[str, Array]) -> BoxplotFit:
    quartiles = Quartiles(arrays["lower_quartile"], arrays["upper_quartile"])
    return convert_format_2(BoxplotFitV2(quartiles, arrays["cutoff"]))


def convert_format_2(fit: BoxplotFitV2) -> BoxplotFit:
    return BoxplotFit(fit.quartiles.midhinge, fit.quartiles.half_iqr, fit.cutoff)


BOXPLOT = Method(
    "boxplot",
    "Flags rows with a value far outside its column's quartiles (Tukey's box plot rule).",
    fit_boxplot,
    score_row,
    allows_missing=True,
    get_min_row_count=lambda _: 4,
    options=(WHISKER_OPTION,),
    summarize_fit=summarize_fit,
    migrations={1: Migration(convert_format_1), 2: Migration(convert_format_2, BoxplotFitV2)},
)
