"""The minimum volume ellipsoid (Van Aelst and Rousseeuw 2009), as in R's `CovMve`."""

from duckoutlier.core.fit_context import FitContext
from duckoutlier.core.method import Method
from duckoutlier.methods.distance.distance_fit import (
    DistanceFit,
    score_distance,
    summarize_distance_fit,
)
from duckoutlier.methods.distance.reweighting import (
    ROBUST_DISTANCE_OPTIONS,
    reweight_estimate,
    search_raw_estimate,
)
from duckoutlier.numerics import corrections, criteria


def fit_mve(
    context: FitContext,
    alpha: float,
    support_fraction: float,
    seed: int,
    starts: int | None,
    raw: bool,
) -> DistanceFit:
    # Step 1: find the smallest ellipsoid that covers h rows.
    initial = search_raw_estimate(
        context, criteria.compute_log_volume, support_fraction, starts, seed
    )
    if raw:
        return DistanceFit.from_alpha(
            alpha, initial.scatter.scale_covariance(initial.coverage_factor)
        )

    # Step 2: reweight, and correct for the fraction of the rows that reweighting retains.
    reweighted = reweight_estimate(context, initial, initial.coverage_factor)
    consistency_factor = corrections.compute_consistency_factor(
        initial.dimension, reweighted.retained_fraction
    )
    return DistanceFit.from_alpha(alpha, reweighted.apply_correction(consistency_factor))


MVE = Method(
    "mve",
    "Flags rows far outside the smallest ellipsoid that covers half of the rows "
    "(minimum volume ellipsoid).",
    fit_mve,
    score_distance,
    options=ROBUST_DISTANCE_OPTIONS,
    summarize_fit=summarize_distance_fit,
)
