"""The logarithm and the exponential function, in a form that LLVM can vectorize.

The C library's functions take one number for each call, and would dominate the interpreter's time.
These agree with them to within two units in the last place.
"""

import math

import numpy as np

from duckoutlier.engines.compiled.jit import compile_inline

_MANTISSA_BITS, _EXPONENT_BIAS = 52, 1023
_SQRT_HALF_BITS = int(np.float64(math.sqrt(0.5)).view(np.int64))
# ln 2 as a sum. The first term ends in 21 zero bits, so its products with exponents are exact.
_LN2_HIGH, _LN2_LOW = 6.93147180369123816490e-01, 1.90821492927058770002e-10
_SMALLEST_NORMAL = float(np.finfo(np.float64).tiny)
_SUBNORMAL_SHIFT = 54
# exp is 0 or infinite beyond this.
_MAX_EXP_ARGUMENT = 750.0

# Taylor coefficients, from the highest order down. The next term is below the rounding error.
_ATANH_COEFFICIENTS = tuple(2 / order for order in range(21, 1, -2))
_EXP_COEFFICIENTS = tuple(1 / math.factorial(order) for order in range(13, 1, -1))


@compile_inline
def compute_log(x: float) -> float:
    """Write x as m * 2^k with m near 1, and sum the series of ln m = 2 atanh((m-1) / (m+1))."""
    is_subnormal = x < _SMALLEST_NORMAL
    bits = np.float64(x * 2.0**_SUBNORMAL_SHIFT if is_subnormal else x).view(np.int64)
    exponent = (bits - _SQRT_HALF_BITS) >> _MANTISSA_BITS
    offset = np.int64(bits - (exponent << _MANTISSA_BITS)).view(np.float64) - 1.0
    k = np.float64(np.int32(exponent)) - (_SUBNORMAL_SHIFT if is_subnormal else 0)

    ratio = offset / (offset + 2.0)
    square = ratio * ratio
    series = 0.0
    for coefficient in _ATANH_COEFFICIENTS:
        series = (series + coefficient) * square
    # 2 * ratio is written as offset - offset * ratio, since `offset` has no rounding error.
    result: float = k * _LN2_HIGH + (offset - (ratio * (offset - series) - k * _LN2_LOW))

    if x == np.inf:
        result = np.inf
    if not x > 0.0:
        result = -np.inf if x == 0.0 else np.nan
    return result


@compile_inline
def compute_exp(x: float) -> float:
    """Write x as k ln 2 + r with r near 0, and sum the series of exp r."""
    bounded = x if x < _MAX_EXP_ARGUMENT else _MAX_EXP_ARGUMENT
    bounded = bounded if bounded > -_MAX_EXP_ARGUMENT else -_MAX_EXP_ARGUMENT
    k = np.floor(bounded * (1 / math.log(2.0)) + 0.5)
    remainder = (bounded - k * _LN2_HIGH) - k * _LN2_LOW

    series = 0.0
    for coefficient in _EXP_COEFFICIENTS:
        series = (series + coefficient) * remainder
    result = 1.0 + (remainder + remainder * series)

    # 2^k itself may be out of range, so it is applied in two halves.
    exponent = np.int64(np.int32(k))
    half = exponent >> 1
    result = result * _compute_power_of_two(half) * _compute_power_of_two(exponent - half)
    return x if np.isnan(x) else result


@compile_inline
def _compute_power_of_two(exponent: np.int64) -> np.float64:
    return np.int64((exponent + _EXPONENT_BIAS) << _MANTISSA_BITS).view(np.float64)
