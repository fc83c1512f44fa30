"""Compiled versions of the two functions of `reason_writer` that need Python's runtime."""

import math

from duckoutlier.engines.compiled.jit import compile_function
from duckoutlier.explanations.reason_writer import ReasonWriter

_ZERO, _POINT, _COMMA, _PLUS, _MINUS, _E = b"0.,+-e"
_INFINITY, _NAN = tuple(b"inf"), tuple(b"nan")
# The largest power of ten that a DOUBLE holds exactly.
_MAX_EXACT_POWER = 22
# Python's "g" format uses an exponent below this one.
_MIN_FIXED_EXPONENT = -4
# Veltkamp's constant, which splits a number into halves whose products are exact.
_SPLITTER = 2.0**27 + 1
# Scaling by a power of two is exact, and keeps those products clear of overflow and underflow.
_RANGE_SHIFT = 2.0**200


def append_text(writer: ReasonWriter, length: int, index: int) -> int:
    for offset in range(writer.text_offsets[index], writer.text_offsets[index + 1]):
        length = _append_byte(writer, length, writer.texts[offset])
    return length


def append_number(writer: ReasonWriter, length: int, value: float, digit_count: int) -> int:
    """Append `format(value, f",.{digit_count}g")` for up to 15 digits, and return the length."""
    if math.copysign(1.0, value) < 0 and not math.isnan(value):
        length = _append_byte(writer, length, _MINUS)
    if not math.isfinite(value):
        for byte in _NAN if math.isnan(value) else _INFINITY:
            length = _append_byte(writer, length, byte)
        return length
    if value == 0:
        return _append_byte(writer, length, _ZERO)

    digits, exponent = _round_to_digits(abs(value), digit_count)
    if _MIN_FIXED_EXPONENT <= exponent < digit_count:
        return _append_decimal(writer, length, digits, digit_count - 1 - exponent)
    length = _append_decimal(writer, length, digits, digit_count - 1)
    length = _append_byte(writer, length, _E)
    length = _append_byte(writer, length, _MINUS if exponent < 0 else _PLUS)
    if abs(exponent) < 10:
        length = _append_byte(writer, length, _ZERO)
    return _append_decimal(writer, length, abs(exponent), 0)


@compile_function
def _append_byte(writer: ReasonWriter, length: int, byte: int) -> int:
    writer.output[length] = byte
    return length + 1


@compile_function
def _append_decimal(writer: ReasonWriter, length: int, digits: int, decimal_count: int) -> int:
    """Append `digits / 10**decimal_count`, with thousands separators and no trailing zeros."""
    while decimal_count > 0 and digits % 10 == 0:
        digits //= 10
        decimal_count -= 1
    # The digits come out from the last to the first, and are reversed afterwards.
    first, power = length, -decimal_count
    while digits > 0 or power <= 0:
        if power == 0 and decimal_count > 0:
            length = _append_byte(writer, length, _POINT)
        elif power > 0 and power % 3 == 0:
            length = _append_byte(writer, length, _COMMA)
        length = _append_byte(writer, length, _ZERO + digits % 10)
        digits //= 10
        power += 1
    output = writer.output
    for i in range((length - first) // 2):
        output[first + i], output[length - 1 - i] = output[length - 1 - i], output[first + i]
    return length


@compile_function
def _round_to_digits(magnitude: float, digit_count: int) -> tuple[int, int]:
    """Return the first digits of a positive number, rounded half to even, and its exponent."""
    exponent, limit = math.floor(math.log10(magnitude)), _compute_power_of_ten(digit_count)
    scaled, error = _scale_by_ten(magnitude, digit_count - 1 - exponent)
    if not limit / 10 <= scaled < limit:  # the logarithm was rounded across an integer
        exponent += 1 if scaled >= limit else -1
        scaled, error = _scale_by_ten(magnitude, digit_count - 1 - exponent)
    digits = math.floor(scaled)
    beyond_half = (scaled - digits - 0.5) + error
    if beyond_half > 0 or (beyond_half == 0 and digits % 2 == 1):
        digits += 1
    return (digits // 10, exponent + 1) if digits >= limit else (digits, exponent)


@compile_function
def _scale_by_ten(magnitude: float, power: int) -> tuple[float, float]:
    """Return `magnitude * 10**power` as a number and its rounding error."""
    shift = _RANGE_SHIFT if power > 0 else 1 / _RANGE_SHIFT
    value, error = magnitude * shift, 0.0
    while power != 0:
        step = min(abs(power), _MAX_EXACT_POWER)
        factor = _compute_power_of_ten(step)
        if power > 0:
            value, product_error = _multiply_exactly(value, factor)
            error, power = error * factor + product_error, power - step
        else:
            quotient = value / factor
            product, product_error = _multiply_exactly(quotient, factor)
            error = ((value - product) - product_error + error) / factor
            value, power = quotient, power + step
    total = value + error
    return total / shift, (error - (total - value)) / shift


@compile_function
def _multiply_exactly(a: float, b: float) -> tuple[float, float]:
    """Return the product and its rounding error, by Dekker's algorithm."""
    a_high = a * _SPLITTER - (a * _SPLITTER - a)
    b_high = b * _SPLITTER - (b * _SPLITTER - b)
    a_low, b_low = a - a_high, b - b_high
    product = a * b
    return product, (a_high * b_high - product) + a_high * b_low + a_low * b_high + a_low * b_low


@compile_function
def _compute_power_of_ten(exponent: int) -> float:
    power = 1.0
    for _ in range(exponent):
        power *= 10.0
    return power
