"""The minimum vector variance (Herdiani, Sari and Sunusi 2019), made consistent and reweighted."""

from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.method import Method
from duckoutlier.methods.distance.distance_fit import (
    DistanceFit,
    score_distance,
    summarize_distance_fit,
)
from duckoutlier.methods.distance.reweighting import (
    REWEIGHTING_QUANTILE,
    ROBUST_DISTANCE_OPTIONS,
    reweight_estimate,
    search_raw_estimate,
)
from duckoutlier.numerics import corrections, criteria


def fit_mvv(
    context: FitContext,
    alpha: float,
    support_fraction: float,
    seed: int,
    starts: int | None,
    raw: bool,
) -> DistanceFit:
    # Step 1: find the h rows whose squared covariance matrix has the smallest trace.
    initial = search_raw_estimate(
        context, criteria.compute_log_vector_variance, support_fraction, starts, seed
    )
    if raw:
        return DistanceFit.from_alpha(alpha, initial.scatter)

    # Step 2: scale that covariance to cover h rows, reweight, and correct for the trimmed tail.
    reweighted = reweight_estimate(context, initial, initial.coverage_factor)
    consistency_factor = corrections.compute_consistency_factor(
        initial.dimension, REWEIGHTING_QUANTILE
    )
    return DistanceFit.from_alpha(alpha, reweighted.apply_correction(consistency_factor))


MVV = Method(
    "mvv",
    "Flags rows far from the half of the rows that has the minimum vector variance. "
    "The result depends on the columns' units.",
    fit_mvv,
    score_distance,
    options=ROBUST_DISTANCE_OPTIONS,
    summarize_fit=summarize_distance_fit,
)
