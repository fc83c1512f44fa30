"""Consistency and small-sample factors, which make MCD and LTS unbiased for normal data.

The constants are those of robustbase 0.99, so that distances equal those of `covMcd`, and scales
those of `ltsReg`. Throughout, p is the column count and n the row count, each of shape (group,).
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.numerics.distributions import compute_chi_square_cdf, compute_chi_square_quantile


def compute_consistency_factor(dimension: Array, fraction: Array | float) -> Array:
    """Return the consistency factor for the covariance of the most central `fraction` of the rows.

    Follows Croux and Haesbroeck (1999).
    """
    return fraction / compute_chi_square_cdf(
        compute_chi_square_quantile(fraction, dimension), dimension + 2
    )


class BiasCurve(NamedTuple):
    """The small-sample bias 1 - exp(a) / n^b of Pison, Van Aelst and Willems (2002)."""

    one_column: tuple[float, float]
    """(a, b) for p = 1."""
    two_columns: tuple[float, float] | None
    """(a, b) for p = 2, or None if `anchors` applies to p = 2 as well."""
    anchors: tuple[tuple[float, float], tuple[float, float]]
    """For larger p, (c, d) at each of two row counts, where the bias is 1 - c / p^d."""
    anchor_sizes: tuple[int, int] = 2, 3
    """Those two row counts, as multiples of p²."""

    def compute_bias(self, p: Array, n: Array) -> Array:
        """Return the expected ratio of the uncorrected estimate to the true value."""
        first_anchor, second_anchor = (np.log(c) - d * np.log(p) for c, d in self.anchors)
        first_size, second_size = self.anchor_sizes
        b = (first_anchor - second_anchor) / np.log(second_size / first_size)
        a = first_anchor + b * np.log(first_size * p**2)
        for column_count, coefficients in ((1, self.one_column), (2, self.two_columns)):
            if coefficients is not None:
                a = np.where(p == column_count, coefficients[0], a)
                b = np.where(p == column_count, coefficients[1], b)
        return 1 - np.exp(a) / n**b


class SmallSampleCorrection(NamedTuple):
    """The bias curves of one estimator at support fractions of 1/2 and 7/8."""

    half: BiasCurve
    seven_eighths: BiasCurve
    simulated: dict[int, tuple[float, ...]]
    """For each p, the factors for n = 2p, 2p + 1, ..., where the curve `half` is inaccurate."""

    def compute_factor(self, p: Array, n: Array, support_fraction: float) -> Array:
        """Return the small-sample factor, with the bias interpolated in `support_fraction`."""
        n = np.maximum(n, 2 * p)  # For smaller n the curves become negative.
        half_bias = self.half.compute_bias(p, n)
        high_bias = self.seven_eighths.compute_bias(p, n)
        if support_fraction == 0.5:
            for column_count, factors in self.simulated.items():
                is_tabulated = (p == column_count) & (n < 2 * column_count + len(factors))
                indices = (n[is_tabulated] - 2 * column_count).astype(int)
                half_bias[is_tabulated] = 1 / np.array(factors)[indices]
        if support_fraction <= 0.875:
            bias = half_bias + (high_bias - half_bias) * (support_fraction - 0.5) / 0.375
            return 1 / np.maximum(bias, 0.1)
        return 1 / (high_bias + (1 - high_bias) * (support_fraction - 0.875) / 0.125)


RAW_MCD = SmallSampleCorrection(
    BiasCurve(
        (0.262024211897096, 0.604756680630497),
        (0.673292623522027, 0.691365864961895),
        ((1.42764571687802, 1.26263336932151), (1.06141115981725, 1.28907991440387)),
    ),
    BiasCurve(
        (-0.351584646688712, 1.01646567502486),
        (0.446537815635445, 1.06690782995919),
        ((0.455179464070565, 1.11192541278794), (0.294241208320834, 1.09649329149811)),
    ),
    {
        2: (3.15342, 1.799889, 2.258497),
        3: (2.12777, 2.718898, 1.993509, 2.220433, 1.820585),
        4: (2.950549, 2.145387, 2.382224, 1.927077, 2.032489, 1.8371),
        5: (2.229573, 2.494447, 2.016117, 2.190061, 1.877996, 1.978964, 1.767284),
        6: (2.580264, 2.109121, 2.240741, 1.944719, 2.043397, 1.821808, 1.89725),
        7: (2.165233, 2.320281, 2.007836, 2.086471, 1.884052, 1.950563, 1.76926),
        8: (2.340443, 2.048262, 2.161097, 1.926082, 1.995422),
        9: (2.093386, 2.185793, 1.948989),
    },
)
REWEIGHTED_MCD = SmallSampleCorrection(
    BiasCurve(
        (1.11098143415027, 1.5182890270453),
        (3.11101712909049, 1.91401056721863),
        ((1.02842572724793, 1.67659883081926), (0.26800273450853, 1.35968562893582)),
    ),
    BiasCurve(
        (-0.66046776772861, 0.88939595831888),
        (0.79473550581058, 1.10081930350091),
        ((0.544482443573914, 1.25994483222292), (0.343791072183285, 1.25159004257133)),
    ),
    {
        2: (2.216302, 1.418526, 1.635601),
        3: (1.73511, 2.06681, 1.545905, 1.659655, 1.456835),
        4: (2.388892, 1.847626, 1.96998, 1.630723, 1.701272, 1.521008),
        5: (1.968153, 2.168931, 1.784373, 1.894409, 1.667912, 1.693007, 1.545176),
        6: (2.275891, 1.866587, 2.014249, 1.750567, 1.829363, 1.650019, 1.689043),
        7: (1.95771, 2.074066, 1.847385, 1.905408, 1.71393, 1.768425, 1.63908),
        8: (2.164121, 1.871024, 1.979485, 1.782417, 1.84489),
        9: (1.938822, 2.050409, 1.834863),
    },
)


class LtsScaleCorrection(NamedTuple):
    """The small-sample correction of an LTS scale. Without predictors, LTS is a univariate MCD."""

    regression: SmallSampleCorrection
    location: SmallSampleCorrection

    def compute_factor(self, predictor_count: Array, n: Array, support_fraction: float) -> Array:
        """Return the factor by which the residual scale of each group is multiplied."""
        variance_factor = self.location.compute_factor(
            np.ones_like(predictor_count), n, support_fraction
        )
        p = np.maximum(predictor_count, 1)
        regression_factor = self.regression.compute_factor(p, n, support_fraction)
        return np.where(predictor_count, regression_factor, np.sqrt(variance_factor))


def _make_lts_curve(
    one_column: tuple[float, float],
    first_anchor: tuple[float, float],
    second_anchor: tuple[float, float],
) -> BiasCurve:
    return BiasCurve(one_column, None, (first_anchor, second_anchor), anchor_sizes=(3, 5))


RAW_LTS = LtsScaleCorrection(
    SmallSampleCorrection(
        _make_lts_curve(
            (0.630869217886906, 0.650789250442946),
            (0.746945886714663, 0.56264937192689),
            (0.535478048924724, 0.543323462033445),
        ),
        _make_lts_curve(
            (0.565065391014791, 1.03044199012509),
            (0.458580153984614, 1.12236071104403),
            (0.267178168108996, 1.1022478781154),
        ),
        {},
    ),
    RAW_MCD,
)
REWEIGHTED_LTS = LtsScaleCorrection(
    SmallSampleCorrection(
        _make_lts_curve(
            (1.58609654199605, 1.46340162526468),
            (0.773365715932083, 2.02013996406346),
            (0.337571678986723, 2.02037467454833),
        ),
        _make_lts_curve(
            (0.391653958727332, 1.03167487483316),
            (0.474174840843602, 1.39681715704956),
            (0.276640353112907, 1.42543242287677),
        ),
        {},
    ),
    REWEIGHTED_MCD,
)
