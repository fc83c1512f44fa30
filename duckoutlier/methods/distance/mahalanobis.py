"""The classical Mahalanobis (1936) distance, from the sample mean and covariance."""

from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.method import Method
from duckoutlier.methods.distance.distance_fit import (
    ALPHA_OPTION,
    DistanceFit,
    score_distance,
    summarize_distance_fit,
)
from duckoutlier.methods.moments import compute_classical_scatter


def fit_mahalanobis(context: FitContext, alpha: float) -> DistanceFit:
    return DistanceFit.from_alpha(alpha, compute_classical_scatter(context))


MAHALANOBIS = Method(
    "mahalanobis",
    "Flags rows far from the mean, allowing for the correlations between columns. "
    "It is not robust: several outliers can mask each other.",
    fit_mahalanobis,
    score_distance,
    options=(ALPHA_OPTION,),
    summarize_fit=summarize_distance_fit,
)
