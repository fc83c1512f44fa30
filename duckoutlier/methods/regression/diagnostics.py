"""The classical regression diagnostics that Doulah and Islam (2018) compare.

In the cutoff formulas, n is the number of rows, and k the number of coefficients including the
intercept.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from duckoutlier.core.explanation import INTERCEPT_TERM, Annotation
from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.method import Method, RowScore, RowStatistics
from duckoutlier.expressions.nodes import Expression, Row, where
from duckoutlier.methods.regression.design import FACTOR_PARAMETERS
from duckoutlier.methods.regression.least_squares import (
    LeastSquaresFit,
    RowDiagnostics,
    make_cutoff_option,
    resolve_cutoff,
)
from duckoutlier.numerics import Array

_UNSTORABLE_REASON = (
    "it measures a row's part in the fit, and a new row has none. "
    "Use residual_mad for the response, or leverage for the predictors"
)


class DiagnosticFit(NamedTuple):
    regression: LeastSquaresFit
    cutoff: Array


def _declare_diagnostic(
    name: str,
    description: str,
    compute_score: Callable[[RowDiagnostics], Expression],
    default_cutoff_text: str,
    compute_default_cutoff: Callable[[Array, Array], Array | float],
    annotate_row: Callable[[RowDiagnostics], list[Annotation]] = lambda diagnostics: [],
) -> Method:
    """Declare a method that scores a row by one least-squares diagnostic.

    Args:
        name: The name of the SQL function.
        description: One sentence for the reference.
        compute_score: Returns a row's score.
        default_cutoff_text: The default cutoff, as the help of the `cutoff` option shows it.
        compute_default_cutoff: Takes n and k, each of shape (group,).
        annotate_row: Returns additional annotations for a flagged row's reason.
    """

    def fit_diagnostic(context: FitContext, cutoff: float | None) -> DiagnosticFit:
        regression = LeastSquaresFit.from_context(context)
        default_cutoff = compute_default_cutoff(
            context.row_counts, regression.predictor_scatter.rank + 1
        )
        return DiagnosticFit(regression, resolve_cutoff(context, cutoff, default_cutoff))

    def score_row(row: Row, fit: DiagnosticFit) -> RowScore:
        diagnostics = RowDiagnostics(row, fit.regression)
        explanation = diagnostics.explain_row()
        annotations = [*explanation.annotations, *annotate_row(diagnostics)]
        explanation = explanation._replace(annotations=annotations)
        return RowScore(compute_score(diagnostics), explanation, diagnostics.unscored_annotations)

    return Method(
        name,
        description,
        fit_diagnostic,
        score_row,
        options=(make_cutoff_option(default_cutoff_text),),
        response="required",
        unstorable_reason=_UNSTORABLE_REASON,
        naming_options=FACTOR_PARAMETERS,
    )


def _annotate_largest_dfbetas(diagnostics: RowDiagnostics) -> list[Annotation]:
    """Return annotations that name the coefficient with the largest absolute DFBETAS."""
    dfbetas = diagnostics.compute_dfbetas(aliased_value=0)
    term = diagnostics.design.select_largest_term(abs(dfbetas), len(diagnostics.row_count))
    is_slope = term[0] > INTERCEPT_TERM
    return [
        Annotation(is_slope, "it moves the coefficient of {}", term),
        Annotation(~is_slope, "it moves the intercept"),
    ]


STANDARDIZED_RESIDUALS = _declare_diagnostic(
    "standardized_residuals",
    "Flags rows whose least-squares residual is large for its standard error (R's rstandard).",
    lambda diagnostics: abs(diagnostics.standardized_residual),
    "3",
    lambda n, k: 3,
)
STUDENTIZED_RESIDUALS = _declare_diagnostic(
    "studentized_residuals",
    "Flags rows whose response is far from the regression on all other rows (R's rstudent).",
    lambda diagnostics: abs(diagnostics.studentized_residual),
    "3",
    lambda n, k: 3,
)
DFFITS = _declare_diagnostic(
    "dffits",
    "Flags rows whose removal would substantially change their own fitted value.",
    lambda diagnostics: abs(diagnostics.dffits),
    "2 sqrt(k/n), for k coefficients and n rows",
    lambda n, k: 2 * np.sqrt(k / n),
)
DFBETAS = _declare_diagnostic(
    "dfbetas",
    "Flags rows whose removal would substantially change one of the regression coefficients.",
    lambda diagnostics: abs(diagnostics.compute_dfbetas(aliased_value=0)).max(),
    "2/sqrt(n), for n rows",
    lambda n, k: 2 / np.sqrt(n),
    _annotate_largest_dfbetas,
)
COOKS_DISTANCE = _declare_diagnostic(
    "cooks_distance",
    "Flags rows whose removal would substantially change the regression as a whole.",
    lambda diagnostics: diagnostics.cooks_distance,
    "1",
    lambda n, k: 1,
)


def _compute_influence(row: Row, fit: LeastSquaresFit) -> RowStatistics:
    diagnostics = RowDiagnostics(row, fit)
    # Statistics that divide by 1 - leverage are undefined for a row whose leverage is 1.
    nan_if_undefined = where(diagnostics.has_unit_leverage, np.nan, 1.0)
    dfbetas, dfbetas_by_level = diagnostics.design.split_by_predictor(
        diagnostics.compute_dfbetas(aliased_value=np.nan) * nan_if_undefined
    )
    return RowStatistics(
        {
            "fitted": diagnostics.fitted,
            "residual": diagnostics.residual,
            "leverage": diagnostics.leverage,
            "standardized_residual": diagnostics.standardized_residual * nan_if_undefined,
            "studentized_residual": diagnostics.studentized_residual * nan_if_undefined,
            "dffits": diagnostics.dffits * nan_if_undefined,
            "cooks_distance": diagnostics.cooks_distance * nan_if_undefined,
            "dfbetas": dfbetas,
        },
        dfbetas_by_level,
    )


INFLUENCE = Method(
    "influence",
    "Adds all least-squares diagnostics as columns, with their signs. Flags no rows.",
    LeastSquaresFit.from_context,
    _compute_influence,
    response="required",
    unstorable_reason=_UNSTORABLE_REASON,
    naming_options=FACTOR_PARAMETERS,
)
