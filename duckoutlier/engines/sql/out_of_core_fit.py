"""The passes of a fit as SQL aggregates, for a group that is too large to fit in memory.

Only aggregates, samples and the values near a quantile leave the database.
"""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from duckoutlier import arrow
from duckoutlier.core.dry_run import create_empty_aggregates, create_empty_cross_products
from duckoutlier.core.factors import MAX_LEVEL_COUNT, Factor
from duckoutlier.core.fit_context import (
    Aggregate,
    CrossProducts,
    Estimate,
    FitContext,
    FitSetup,
    Sample,
)
from duckoutlier.core.sampling import create_sampling_rule
from duckoutlier.engines.numpy.row_sampling import build_sample, compute_offsets
from duckoutlier.engines.sql import aggregates
from duckoutlier.engines.sql.passes import PassResult, SqlPass
from duckoutlier.engines.sql.quantiles import NO_COLLECTION_LIMIT, CollectionLimit, QuantileSearch
from duckoutlier.expressions.nodes import Expression, mark_numpy_only, stack, to_expression
from duckoutlier.numerics import Array
from duckoutlier.parsing.cells import parse_cells

# approx_count_distinct never overestimates by this factor.
MAX_OVERCOUNT_FACTOR = 5
# A sample's first scan counts the rows in each bucket of hashes. More buckets slow that scan, but
# leave fewer rows for the second scan to sort. The sample does not depend on their number.
ROWS_PER_BUCKET = 4
MAX_BUCKET_COUNT = 1 << 20


class OutOfCoreContext(FitContext):
    """A context that expresses each pass as SQL. It has one group, or none in a dry run.

    Args:
        limit: Bounds the number of values that a quantile pass may fetch.
    """

    def __init__(
        self, setup: FitSetup, row_counts: Array, limit: CollectionLimit = NO_COLLECTION_LIMIT
    ) -> None:
        super().__init__(setup, row_counts)
        self._limit = limit

    @abstractmethod
    def run_pass(self, sql_pass: SqlPass) -> Any:
        """Return the output of `sql_pass`."""

    def _record_skipped_pass(self) -> None:
        write_query = partial(aggregates.write_totals_sql, kinds=(), expressions=())
        self.run_pass(
            SqlPass(write_query, [], np.zeros(len(self.row_counts), bool), lambda result: (), ())
        )

    def _compute_quantiles(
        self, values: Expression, probabilities: Sequence[float], group_mask: Array
    ) -> Array:
        search = QuantileSearch(
            self.run_pass, self.row_counts, group_mask, probabilities, self._limit
        )
        return search.compute_quantiles(values)

    def _compute_aggregates(
        self,
        kinds: Sequence[Aggregate],
        expressions: Sequence[Expression],
        row_filter: Expression | None,
        group_mask: Array,
    ) -> Sequence[Array]:
        def decode_result(result: PassResult) -> tuple[Array, ...]:
            if result.numbers:
                return tuple(values[None] for values in result.numbers)
            return tuple(
                np.full((1, expression.width or 1), kind.identity)
                for kind, expression in zip(kinds, expressions, strict=True)
            )

        write_query = partial(aggregates.write_totals_sql, kinds=kinds, expressions=expressions)
        empty_output = create_empty_aggregates(expressions)
        return self.run_pass(
            SqlPass(write_query, expressions, group_mask, decode_result, empty_output, row_filter)
        )

    def _compute_cross_products(
        self,
        values: Expression,
        weights: Expression | None,
        row_filter: Expression | None,
        group_mask: Array,
    ) -> CrossProducts:
        if self.has_factors:
            weighted_row = mark_numpy_only(stack(1.0 if weights is None else weights, values))
            expressions = [weighted_row]
            write_query = partial(aggregates.write_ragged_products_sql, weighted_row=weighted_row)
        else:
            expressions = [values] if weights is None else [values, weights]
            write_query = partial(aggregates.write_products_sql, values=values, weights=weights)
        decode_result = partial(_decode_cross_products, element_count=values.width or 1)
        empty_output = create_empty_cross_products(values)
        return self.run_pass(
            SqlPass(write_query, expressions, group_mask, decode_result, empty_output, row_filter)
        )

    def _collect_factor(self, column_index: int) -> Factor:
        """Count the levels exactly, unless a cheap first pass shows that there are too many."""
        column = self.columns[column_index]

        def decode_distinct_count(result: PassResult) -> tuple[Array]:
            return (result.numbers[0],)

        def decode_levels(result: PassResult) -> Factor:
            level_counts = result.numbers[0]
            if len(level_counts) > MAX_LEVEL_COUNT:
                return Factor.create_empty(column, column_index, 1)
            if result.texts:
                levels = np.array([bytes(text).decode() for text in result.texts[0]], object)
            else:
                levels = result.numbers[1]
            group_indices = np.zeros(len(level_counts), np.intp)
            return Factor.from_level_counts(
                column, column_index, 1, group_indices, levels, level_counts
            )

        write_query = partial(aggregates.write_distinct_count_sql, column_index=column_index)
        (distinct_count,) = self.run_pass(
            SqlPass(write_query, [], self.is_accepted, decode_distinct_count, (np.zeros(0),))
        )
        has_few_levels = self.is_accepted & (
            distinct_count <= MAX_OVERCOUNT_FACTOR * MAX_LEVEL_COUNT
        )
        write_query = partial(aggregates.write_level_counts_sql, column_index=column_index)
        empty_factor = Factor.create_empty(column, column_index)
        factor = self.run_pass(
            SqlPass(write_query, [], has_few_levels, decode_levels, empty_factor)
        )
        if not has_few_levels.any():
            return Factor.create_empty(column, column_index, len(has_few_levels))
        return factor

    def _estimate_from_sample(
        self,
        sample_size: int,
        estimator: Callable[[Sample], Estimate],
        empty_estimate: Estimate,
        covered_factors: Sequence[Factor] | None,
    ) -> Estimate:
        def decode_result(result: PassResult) -> Estimate:
            return estimator(self._decode_sample(result))

        rule = create_sampling_rule(
            self, sample_size, covered_factors, self._compute_quantiles, self._compute_aggregates
        )
        cells = self.row.nullable_values
        bucket_count = to_expression(
            np.clip(self.row_counts // ROWS_PER_BUCKET, 1, MAX_BUCKET_COUNT)
        )
        write_query = partial(
            aggregates.write_hash_sample_sql, cells=cells, rule=rule, bucket_count=bucket_count
        )
        expressions = [cells, *rule, bucket_count]
        return self.run_pass(
            SqlPass(write_query, expressions, self.is_accepted, decode_result, empty_estimate)
        )

    def _decode_sample(self, result: PassResult) -> Sample:
        """Convert the result of `aggregates.write_hash_sample_sql`."""
        multiplicities, hashes, *number_lists = result.numbers
        distinct_row_count = len(multiplicities)
        text_indices = [j for j, column in enumerate(self.columns) if column.is_sampled_as_text]
        number_indices = [j for j in range(self.column_count) if j not in text_indices]
        values = np.empty((self.column_count, distinct_row_count))
        values[number_indices] = np.reshape(number_lists, (len(number_indices), distinct_row_count))

        encoded_texts = sorted(set().union(*result.texts) - {aggregates.NULL_MARKER.encode()})
        codes = {encoded: code for code, encoded in enumerate(encoded_texts)}
        texts = [
            bytes(encoded).decode().removeprefix(aggregates.TEXT_PREFIX)
            for encoded in encoded_texts
        ]
        for j, encoded_cells in zip(text_indices, result.texts, strict=True):
            if text_format := self.columns[j].text_format:
                cells = [texts[codes[cell]] if cell in codes else None for cell in encoded_cells]
                values[j] = parse_cells(arrow.from_strings(cells), text_format).values
            else:
                values[j] = [codes.get(cell, np.nan) for cell in encoded_cells]

        # SQL counts a row as usable even if all its cells are unparsable texts, so drop it here.
        multiplicities = np.where(np.isfinite(values).any(0), multiplicities, 0)
        row_indices = np.repeat(np.arange(distinct_row_count), multiplicities.astype(np.intp))
        offsets = compute_offsets(hashes[row_indices])[None]
        sample_sizes = np.array([len(row_indices)])
        return build_sample(
            values[None, :, row_indices],
            offsets,
            sample_sizes,
            self.row_counts,
            self.columns,
            texts,
        )


def _decode_cross_products(result: PassResult, element_count: int) -> CrossProducts:
    """Convert the result of `aggregates.write_products_sql`."""
    matrix = np.zeros((1, element_count + 1, element_count + 1))
    if result.numbers and len(result.numbers[0]):
        triangle = result.numbers[0]
        if len(result.numbers) > 1:
            triangle = triangle[np.argsort(result.numbers[1])]
        # The first entry is the total weight. Without rows, SQL's other sums are NULL.
        matrix[0][np.tril_indices(element_count + 1)] = triangle if triangle[0] else 0
        matrix[0] += np.tril(matrix[0], -1).T
    return CrossProducts(matrix[:, 0, 0], matrix[:, 0, 1:], matrix[:, 1:, 1:])
