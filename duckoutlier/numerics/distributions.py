"""Quantiles and tail probabilities of the chi-square, t, normal and F distributions."""

from typing import Any

import numpy as np

from duckoutlier.numerics import Array


def _import_special() -> Any:
    """Import `scipy.special` on first use, since the import is slow."""
    import scipy.special

    return scipy.special


def compute_chi_square_quantile(probability: Array | float, degrees_of_freedom: Array) -> Array:
    """Return the chi-square quantile. `degrees_of_freedom` below 1 is treated as 1."""
    return 2 * _import_special().gammaincinv(np.maximum(degrees_of_freedom, 1) / 2, probability)


def compute_chi_square_cdf(value: Array, degrees_of_freedom: Array) -> Array:
    return _import_special().chdtr(degrees_of_freedom, value)


def compute_t_quantile(probability: Array | float, degrees_of_freedom: Array) -> Array:
    return _import_special().stdtrit(degrees_of_freedom, probability)


def compute_t_p_value(absolute_statistic: Array, degrees_of_freedom: Array) -> Array:
    """Return the two-sided p-value of a t statistic."""
    return 2 * _import_special().stdtr(degrees_of_freedom, -absolute_statistic)


def compute_normal_quantile(probability: Array) -> Array:
    return _import_special().ndtri(probability)


def compute_f_upper_quantile(
    tail_probability: Array | float, numerator_degrees: Array, denominator_degrees: Array
) -> Array:
    """Return the value that an F-distributed variable exceeds with `tail_probability`."""
    beta_quantile = _import_special().betaincinv(
        denominator_degrees / 2, numerator_degrees / 2, tail_probability
    )
    return denominator_degrees / numerator_degrees * (1 / beta_quantile - 1)
