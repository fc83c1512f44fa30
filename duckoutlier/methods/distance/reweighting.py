"""The steps that MCD, MVE and MVV share: a raw estimate from h rows, and its reweighting.

The robust regressions reuse the search options and the sample size.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.core.fit_context import FitContext, Sample
from duckoutlier.core.options import Option
from duckoutlier.methods.distance.distance_fit import ALPHA_OPTION, compute_squared_distance
from duckoutlier.methods.moments import compute_scatter
from duckoutlier.numerics import Array
from duckoutlier.numerics.criteria import Criterion
from duckoutlier.numerics.distributions import compute_chi_square_quantile
from duckoutlier.numerics.raw_estimate import RawEstimate, compute_raw_estimate
from duckoutlier.numerics.scatter import Scatter

SUPPORT_FRACTION_OPTION = Option(
    "support_fraction",
    float,
    0.5,
    "Fraction of the rows that the initial robust fit uses. Lower values resist more outliers.",
    minimum=0.5,
    maximum=1,
)
SEED_OPTION = Option("seed", int, 0, "Seed for the random starts of the search.", minimum=0)
STARTS_OPTION = Option(
    "starts",
    int,
    None,
    "Number of random starts of the search. By default 500, or fewer for more than 20 columns.",
    minimum=1,
    maximum=20_000,
)
RAW_OPTION = Option(
    "raw", bool, False, "Use the raw estimate, without correction factors or reweighting."
)
ROBUST_DISTANCE_OPTIONS = (
    ALPHA_OPTION,
    SUPPORT_FRACTION_OPTION,
    SEED_OPTION,
    STARTS_OPTION,
    RAW_OPTION,
)

# A sample is enough for the search, because it only has to find an uncontaminated starting point.
# The reweighting step uses all rows.
SAMPLE_ROWS = 20_000
MIN_SAMPLE_ROWS_PER_COLUMN = 20
REWEIGHTING_QUANTILE = 0.975
# Relative tolerances for the rounding error of a squared distance, and of the retained fraction.
DISTANCE_TOLERANCE = 1e-6
FRACTION_TOLERANCE = 1e-9


class Reweighted(NamedTuple):
    """The scatter of the rows that reweighting retains, and their fraction of shape (group,)."""

    scatter: Scatter
    retained_fraction: Array

    def apply_correction(self, factor: Array) -> Scatter:
        """Multiply the covariance by `factor`, except in groups where no row was trimmed."""
        is_untrimmed = self.retained_fraction > 1 - FRACTION_TOLERANCE
        return self.scatter.scale_covariance(np.where(is_untrimmed, 1, factor))


def search_raw_estimate(
    context: FitContext,
    criterion: Criterion,
    support_fraction: float,
    starts: int | None,
    seed: int,
) -> RawEstimate:
    """Return the mean and covariance of the h sampled rows that minimize `criterion`."""

    def estimate_sample(sample: Sample) -> RawEstimate:
        return compute_raw_estimate(
            sample.values,
            sample.sample_sizes,
            sample.row_counts,
            context.rounding_errors,
            criterion,
            support_fraction,
            starts,
            seed,
        )

    sample_size = max(SAMPLE_ROWS, MIN_SAMPLE_ROWS_PER_COLUMN * context.column_count)
    return context.estimate_from_sample(
        sample_size, estimate_sample, RawEstimate.create_empty(context.column_count)
    )


def reweight_estimate(context: FitContext, initial: RawEstimate, correction: Array) -> Reweighted:
    """Return the mean and covariance of all rows within the raw estimate's 97.5% ellipsoid.

    Args:
        context: The rows.
        initial: The raw estimate.
        correction: The factor by which to multiply its covariance first, of shape (group,).
    """
    corrected = initial.scatter.scale_covariance(correction)
    threshold = compute_chi_square_quantile(REWEIGHTING_QUANTILE, initial.dimension)
    # Always retain the raw estimate's own h rows. The quantile alone can reject some of them when
    # they are duplicates of a few distinct points.
    threshold = np.maximum(
        threshold, initial.max_squared_distance / correction * (1 + DISTANCE_TOLERANCE)
    )
    is_retained = compute_squared_distance(context.x, corrected) < threshold
    retained_count, scatter = compute_scatter(
        context, corrected.center, corrected.column_std, row_filter=is_retained
    )
    return Reweighted(
        scatter, np.minimum(retained_count / (context.row_counts * initial.on_plane_fraction), 1)
    )
