"""The minimum covariance determinant (Rousseeuw and Van Driessen 1999), as in R's `covMcd`."""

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


def fit_mcd(
    context: FitContext,
    alpha: float,
    support_fraction: float,
    seed: int,
    starts: int | None,
    raw: bool,
) -> DistanceFit:
    """Fit FastMCD, with the small-sample factors of Pison, Van Aelst and Willems (2002)."""
    # Step 1: find the h rows whose covariance has the smallest determinant.
    initial = search_raw_estimate(
        context, criteria.compute_log_determinant, support_fraction, starts, seed
    )
    if raw:
        return DistanceFit.from_alpha(alpha, initial.scatter)

    # Step 2: make that covariance consistent at the normal model, and unbiased in small samples.
    p, n = initial.dimension, context.row_counts
    consistency_factor = corrections.compute_consistency_factor(p, initial.support_fraction)
    small_sample_factor = corrections.RAW_MCD.compute_factor(p, n, support_fraction)

    # Step 3: reweight, and apply the same two corrections for the tail that reweighting trims.
    reweighted = reweight_estimate(context, initial, consistency_factor * small_sample_factor)
    consistency_factor = corrections.compute_consistency_factor(p, REWEIGHTING_QUANTILE)
    small_sample_factor = corrections.REWEIGHTED_MCD.compute_factor(p, n, support_fraction)
    return DistanceFit.from_alpha(
        alpha, reweighted.apply_correction(consistency_factor * small_sample_factor)
    )


MCD = Method(
    "mcd",
    "Flags rows far from the most concentrated half of the rows (minimum covariance determinant).",
    fit_mcd,
    score_distance,
    options=ROBUST_DISTANCE_OPTIONS,
    summarize_fit=summarize_distance_fit,
)
