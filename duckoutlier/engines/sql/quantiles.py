"""Exact quantiles of a group whose rows stay in the database.

A random sample gives a bracket, a lower and an upper bound, around each quantile. One pass counts
the values below the bracket and collects those inside it, among which numpy selects the quantile.
If a bracket misses its quantile, a further pass computes it by sorting in the database.

Arrays have a leading group axis, of length 1, or of length 0 while the query is written.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from duckoutlier.core.fit_context import Aggregate
from duckoutlier.engines.sql import aggregates
from duckoutlier.engines.sql.passes import PassResult, SqlPass
from duckoutlier.expressions.nodes import Expression, to_expression, where
from duckoutlier.numerics import Array, any_per_group
from duckoutlier.numerics.quantiles import (
    compute_bracket_fraction,
    compute_brackets,
    narrow_bracket,
    select_from_bracket,
)

# DuckDB's cost for each filtered aggregate grows with their number, so the columns of a wide table
# are split into chunks, with a pass for each.
MIN_CHUNK_COLUMN_COUNT = 5
MAX_CHUNK_COUNT = 8


class CollectionLimit(NamedTuple):
    """A limit on the number of values that one pass may collect for one quantile.

    Staying within it takes more passes for more rows, so only an engine that knows the size of its
    largest group in advance can set it.
    """

    max_value_count: float
    max_group_size: float

    def iterate_sample_sizes(self, row_count: Array) -> Iterator[tuple[Array, Array]]:
        """Yield each successive sample's size, and the number of values that it is drawn from.

        The first is drawn from all rows, and each later one from those in the previous brackets.
        """
        # This size balances the sample against the values that fall inside its brackets.
        sample_size = np.minimum((4 * row_count) ** (2 / 3), self.max_value_count)
        yield sample_size, row_count
        inside_count = row_count * compute_bracket_fraction(sample_size)
        while True:
            sample_size = np.minimum(inside_count, self.max_value_count)
            yield sample_size, inside_count
            inside_count = inside_count * 2 * compute_bracket_fraction(sample_size)

    @property
    def narrowing_count(self) -> int:
        """How many times the brackets must be narrowed before their contents meet the limit."""
        sizes = self.iterate_sample_sizes(np.array(self.max_group_size))
        next(sizes)
        return next(
            count
            for count, (_, inside_count) in enumerate(sizes)
            if inside_count <= self.max_value_count
        )


NO_COLLECTION_LIMIT = CollectionLimit(math.inf, 1)


class Brackets(NamedTuple):
    """A number for each end of each bracket. Both have shape (group, probability, column)."""

    low: Array
    high: Array

    def select_columns(self, columns: slice) -> "Brackets":
        return Brackets(self.low[..., columns], self.high[..., columns])


@dataclass(frozen=True)
class QuantileSearch:
    """The passes that compute the quantiles of one vector expression."""

    run_pass: Callable[[SqlPass], Any]
    row_count: Array
    """Shape (group,)."""
    is_needed: Array
    """Shape (group,). The passes skip a group that does not need the quantiles."""
    probabilities: Sequence[float]
    limit: CollectionLimit

    def compute_quantiles(self, values: Expression) -> Array:
        """Return the quantiles of `values`, with shape (group, probability, column)."""
        sample_sizes = self.limit.iterate_sample_sizes(self.row_count)
        sampling_rates = (np.divide(size, population) for size, population in sample_sizes)
        bounds, has_ties = self._sample_brackets(values, next(sampling_rates))
        for _ in range(self.limit.narrowing_count):
            rate = next(sampling_rates)
            narrowed = [
                self._narrow_brackets(chunk, bounds.select_columns(columns), rate)
                for chunk, columns in _split_columns(values)
            ]
            bounds = Brackets(*_concatenate_columns(narrowed))
            has_ties = np.ones_like(has_ties)  # Narrowing does not detect ties, so assume them.
        tie_counts = self._count_ties(values, bounds, self.is_needed & any_per_group(has_ties))
        chunk_results = [
            self._select_quantiles(
                chunk, bounds.select_columns(columns), tie_counts.select_columns(columns)
            )
            for chunk, columns in _split_columns(values)
        ]
        bracketed, has_values = _concatenate_columns(chunk_results)
        has_missed = self.is_needed & any_per_group(np.isnan(bracketed) & has_values)
        fallback = self._compute_by_sorting(values, has_missed)
        return np.where(has_missed[:, None, None], fallback, bracketed)

    def _create_empty_result(self, values: Expression) -> Array:
        return np.zeros((0, len(self.probabilities), values.width or 1))

    def _sample_brackets(self, values: Expression, rate: Array) -> tuple[Brackets, Array]:
        """Return the first brackets, and for each group and column whether a bound is tied."""

        def decode(result: PassResult) -> tuple[Array, ...]:
            if result.numbers:
                sample = np.stack(result.numbers)
            else:
                sample = np.zeros((values.width or 1, 0))
            return tuple(array[None] for array in compute_brackets(sample, self.probabilities))

        rate_expression = to_expression(rate)
        empty = self._create_empty_result(values)
        empty_output = (empty, empty, empty[:, 0] > 0)
        query = partial(aggregates.write_random_sample_sql, values=values, rate=rate_expression)
        low, high, has_ties = self.run_pass(
            SqlPass(query, [values, rate_expression], self.is_needed, decode, empty_output)
        )
        return Brackets(low, high), has_ties

    def _count_ties(self, values: Expression, bounds: Brackets, is_needed: Array) -> Brackets:
        """Count the values below each lower bound, and those up to each upper bound.

        Values equal to a bound are not collected, since there may be very many. These counts tell
        whether the quantile is such a value. They are NaN for a group that does not need them.
        """
        lows, highs = (_to_bound_expressions(side, values) for side in bounds)
        conditions = [values < low for low in lows] + [values <= high for high in highs]
        indicators = [where(condition, 1.0, 0.0) for condition in conditions]

        def decode(result: PassResult) -> Brackets:
            return Brackets(*np.split(np.stack(result.numbers)[None], 2, axis=1))

        query = partial(
            aggregates.write_totals_sql,
            kinds=[Aggregate.SUM] * len(indicators),
            expressions=indicators,
        )
        empty = self._create_empty_result(values)
        counts = self.run_pass(
            SqlPass(query, indicators, is_needed, decode, Brackets(empty, empty))
        )
        return Brackets(*(np.where(is_needed[:, None, None], side, np.nan) for side in counts))

    def _collect_inside(
        self,
        values: Expression,
        bounds: Brackets,
        rate: Expression,
        process: Callable[[Array, Array, Sequence[Array]], Any],
        empty_output: Any,
    ) -> Any:
        """Run a pass that collects the values inside the brackets, and return `process` of them.

        Args:
            values: The columns.
            bounds: Their brackets.
            rate: The fraction of the values inside that is collected.
            process: Takes the number of values up to each lower bound, with shape
                (probability, column); each column's number of values; and each column's collected
                values.
            empty_output: The result for no groups.
        """
        column_count = values.width or 1
        probability_count = len(self.probabilities)

        def decode(result: PassResult) -> Any:
            counts, *collected = result.numbers
            up_to_low, value_counts = np.split(counts, [probability_count * column_count])
            if len(value_counts) == 0:  # The query omits them if no value can be missing.
                value_counts = np.repeat(self.row_count, column_count)
            up_to_low = up_to_low.reshape(probability_count, column_count)
            return process(up_to_low, value_counts, collected)

        lows, highs = (_to_bound_expressions(side, values) for side in bounds)
        all_bounds = [bound for pair in zip(lows, highs, strict=True) for bound in pair]
        query = partial(
            aggregates.write_bracket_sql, values=values, rate=rate, lows=lows, highs=highs
        )
        expressions = [values, rate, *all_bounds]
        return self.run_pass(SqlPass(query, expressions, self.is_needed, decode, empty_output))

    def _narrow_brackets(self, values: Expression, bounds: Brackets, rate: Array) -> Brackets:
        """Return narrower brackets, from a sample of the values inside `bounds`."""

        def process(up_to_low: Array, value_counts: Array, collected: Sequence[Array]) -> Brackets:
            narrowed = np.stack(bounds)
            samples = list(map(np.sort, collected))
            for level, column in np.ndindex(up_to_low.shape):
                rank = (value_counts[column] - 1) * self.probabilities[level]
                sample_rank = (rank - up_to_low[level, column]) * rate[0]
                bracket = narrowed[:, 0, level, column]
                bracket[:] = narrow_bracket(bracket, samples[column], sample_rank)
            return Brackets(*narrowed)

        empty = self._create_empty_result(values)
        return self._collect_inside(
            values, bounds, to_expression(rate), process, Brackets(empty, empty)
        )

    def _select_quantiles(
        self, values: Expression, bounds: Brackets, tie_counts: Brackets
    ) -> tuple[Array, Array]:
        """Return the quantiles, NaN where a bracket missed, and whether each column has values."""

        def process(
            up_to_low: Array, value_counts: Array, collected: Sequence[Array]
        ) -> tuple[Array, Array]:
            selected = np.full((1, *up_to_low.shape), np.nan)
            for level, column in np.ndindex(up_to_low.shape):
                if value_counts[column] == 0:
                    continue
                index = (0, level, column)
                selected[index] = select_from_bracket(
                    value_counts[column],
                    self.probabilities[level],
                    (bounds.low[index], bounds.high[index]),
                    (
                        tie_counts.low[index],
                        float(up_to_low[level, column]),
                        tie_counts.high[index],
                    ),
                    collected[column],
                )
            return selected, np.broadcast_to(value_counts > 0, selected.shape)

        empty = self._create_empty_result(values)
        return self._collect_inside(values, bounds, to_expression(1.0), process, (empty, empty > 0))

    def _compute_by_sorting(self, values: Expression, is_needed: Array) -> Array:
        """Return the quantiles from the database's own aggregate, which holds all values."""

        def decode(result: PassResult) -> tuple[Array]:
            undefined = np.full(len(self.probabilities), np.nan)
            by_column = [column if len(column) else undefined for column in result.numbers]
            return (np.stack(by_column, axis=1)[None],)

        query = partial(
            aggregates.write_quantiles_sql, values=values, probabilities=self.probabilities
        )
        empty_output = (self._create_empty_result(values),)
        return self.run_pass(SqlPass(query, [values], is_needed, decode, empty_output))[0]


def _split_columns(values: Expression) -> Iterator[tuple[Expression, slice]]:
    """Yield each chunk of the columns of `values`, and its slice. A scalar is one chunk."""
    column_count = values.width or 1
    chunk_size = max(MIN_CHUNK_COLUMN_COUNT, math.ceil(column_count / MAX_CHUNK_COUNT))
    for start in range(0, column_count, chunk_size):
        columns = slice(start, start + chunk_size)
        yield values[columns] if values.width else values, columns


def _concatenate_columns(chunk_results: Sequence[tuple[Array, Array]]) -> list[Array]:
    """Join the chunks' pairs of (group, probability, column) arrays into one pair."""
    return [np.concatenate(arrays, axis=2) for arrays in zip(*chunk_results, strict=True)]


def _to_bound_expressions(bounds: Array, values: Expression) -> list[Expression]:
    """Return for each probability a parameter that holds its `bounds`, shaped like `values`."""
    return [
        to_expression(bound if values.width else bound[:, 0]) for bound in bounds.swapaxes(0, 1)
    ]
