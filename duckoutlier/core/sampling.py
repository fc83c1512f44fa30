"""The deterministic, hash-based rule by which every engine samples a group's rows.

A row is sampled if its hash falls in a window that is as wide as the sampling rate. So the order of
the rows does not matter, and appended rows only narrow the window. Rows with the same hash are
sorted by their values and taken at equal intervals, so a repeated row is sampled in proportion.

The hash is that of the row's keys where it has any (see `engines.sql.key_hashes`), and otherwise
that of its numbers.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from duckoutlier.core.factors import Factor
from duckoutlier.core.fit_context import Aggregate, FitContext
from duckoutlier.expressions.nodes import (
    Expression,
    floor,
    look_up_entries,
    maximum,
    minimum,
    to_expression,
    where,
)
from duckoutlier.numerics import Array

HASH_MODULUS = 2**31 - 1
"""A prime whose square fits a BIGINT."""
GOLDEN_RATIO_FRACTION = (5**0.5 - 1) / 2
# A predictor is nearly constant if these two quantiles are equal.
TIED_QUANTILES = (0.02, 0.98)
# A sample that covers the levels has about this many rows of each: enough for a robust location.
MIN_SAMPLED_ROWS_PER_LEVEL = 25

# With weights this small, no step of the hash overflows for any finite row.
_WEIGHT_SCALE = 2.0**-60
# Veltkamp's constant, which splits a number into its first 13 bits and its last 40.
_SPLITTER = 2.0**40 + 1

AggregatePass: TypeAlias = Callable[
    [Sequence[Aggregate], Sequence[Expression], None, Array], Sequence[Array]
]


class SamplingRule(NamedTuple):
    """The expressions that decide whether a row is sampled."""

    row_hash: Expression
    """The hash of the row's numeric cells."""
    rate: Expression
    """The probability that the row is sampled."""


def create_sampling_rule(
    context: FitContext,
    sample_size: int,
    covered_factors: Sequence[Factor] | None,
    compute_quantiles: Callable[[Expression, Sequence[float], Array], Array],
    compute_aggregates: AggregatePass,
) -> SamplingRule:
    """Return the rule for a sample of about `sample_size` rows of each group.

    Args:
        covered_factors: See `FitContext.estimate_from_sample`.
        compute_quantiles: The engine's quantile pass.
        compute_aggregates: The engine's aggregate pass.
    """
    rule = _create_uniform_rule(context, sample_size)
    if covered_factors is None:
        return rule
    is_sampled = context.is_accepted & (context.row_counts > sample_size)
    tail_quantiles = compute_quantiles(context.row.nullable_values, TIED_QUANTILES, is_sampled)
    return _oversample_rare_levels(
        rule, context, tail_quantiles, covered_factors, compute_aggregates
    )


def _create_uniform_rule(context: FitContext, sample_size: int) -> SamplingRule:
    """Return a rule with one rate for each group. In a group that is used whole, the weights of
    the hash are 0, so all rows have the same hash."""
    indices = [j for j, column in enumerate(context.columns) if not column.is_sampled_as_text]
    weights = np.random.default_rng(0).uniform(1, 2, len(indices)) * _WEIGHT_SCALE
    rate = to_expression(np.minimum(sample_size / context.row_counts, 1))
    if not indices:
        return SamplingRule(rate * 0.0, rate)
    terms = context.x[indices] * np.outer(context.row_counts > sample_size, weights)
    return SamplingRule(
        _hash_mantissa(_add_pairwise([terms[j] for j in range(len(indices))])), rate
    )


def _add_pairwise(terms: Sequence[Expression]) -> Expression:
    """Add `terms` in a fixed order. The rounding of `sum` and `dot` differs between engines."""
    if len(terms) == 1:
        return terms[0]
    half = len(terms) // 2
    return _add_pairwise(terms[:half]) + _add_pairwise(terms[half:])


def _hash_mantissa(x: Expression) -> Expression:
    """Return an integer below `HASH_MODULUS`, computed from the low mantissa bits of `x`.

    It uses only operations that IEEE 754 defines exactly, so all engines agree on the result.
    """
    x = where(x.equals(0.0), 1.0, x)
    scaled = x * _SPLITTER
    last_bits = x - (scaled - (scaled - x))
    fraction = _get_fractional_part(last_bits / x * 2.0**33)
    # Squaring decorrelates the hashes of equally spaced numbers.
    return floor(_get_fractional_part(fraction * fraction * 2.0**20) * HASH_MODULUS)


def _oversample_rare_levels(
    uniform_rule: SamplingRule,
    context: FitContext,
    tail_quantiles: Array,
    factors: Sequence[Factor],
    compute_aggregates: AggregatePass,
) -> SamplingRule:
    """Raise the rate for the rows of a rare level, and for the few rows that differ in an otherwise
    constant predictor.

    Args:
        tail_quantiles: The `TIED_QUANTILES` of each column, of shape (group, 2, column).
    """
    rate = uniform_rule.rate.value
    is_tied = (tail_quantiles[:, 0] == tail_quantiles[:, 1]) & (rate < 1)[:, None]
    is_tied &= [not (column.is_factor or column.is_response) for column in context.columns]
    differs = where(~context.x.equals(tail_quantiles[:, 0]) & is_tied, 1.0, 0.0)
    group_mask = context.is_accepted & is_tied.any(1)
    (differing_counts,) = compute_aggregates([Aggregate.SUM], [differs], None, group_mask)

    def compute_multipliers(row_counts: Array) -> Array:
        """Return the smallest power of two times `rate` that samples enough of `row_counts`."""
        required_rate = np.minimum(MIN_SAMPLED_ROWS_PER_LEVEL / np.maximum(row_counts, 1), 1)
        return 2 ** np.ceil(np.log2(np.maximum(required_rate / rate[:, None], 1)))

    tie_multiplier = (differs * compute_multipliers(differing_counts)).max()
    multiplier = where(is_tied.any(1), maximum(tie_multiplier, 1.0), 1.0)
    for factor in factors:
        level_multipliers = compute_multipliers(factor.row_counts)[:, None]
        multiplier = maximum(
            multiplier, look_up_entries(level_multipliers, factor.find_level_index(context.row))[0]
        )
    return SamplingRule(uniform_rule.row_hash, minimum(multiplier * rate, 1.0))


def compute_sampling_offset(row_hash: Expression) -> Expression:
    """Map a hash to [0, 1): the offset of systematic sampling among the rows with that hash."""
    return _get_fractional_part(row_hash * (1 / HASH_MODULUS) + GOLDEN_RATIO_FRACTION)


def count_sampled_rows(offset: Expression, rate: Expression, row_count: Expression) -> Expression:
    """Return how many of the first `row_count` rows with one hash are in the sample."""
    return floor(row_count * rate + offset)


def _get_fractional_part(x: Expression) -> Expression:
    return x - floor(x)
