"""Fitting of groups that fit in memory. Groups are stacked, so no Python loop runs over them."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, TypeVar, cast

import numpy as np

from duckoutlier.core import tree_utils
from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.factors import MAX_LEVEL_COUNT, Factor
from duckoutlier.core.fit_context import (
    Aggregate,
    CrossProducts,
    Estimate,
    FitContext,
    FitSetup,
    Sample,
)
from duckoutlier.core.fit_spec import FitBatch, FitSpec
from duckoutlier.core.sampling import create_sampling_rule
from duckoutlier.engines.numpy.buffering import shrink_ufunc_buffer
from duckoutlier.engines.numpy.cells import (
    CellMatrix,
    assign_slots,
    batch_by_size,
    compute_padded_indices,
)
from duckoutlier.engines.numpy.row_sampling import build_sample, select_sample_rows, sort_categories
from duckoutlier.engines.numpy.threads import limit_blas_threads
from duckoutlier.errors import MethodError
from duckoutlier.expressions.evaluator import NumpyEvaluator, evaluate_expression
from duckoutlier.expressions.nodes import Expression, stack
from duckoutlier.numerics import Array, any_per_group
from duckoutlier.numerics.quantiles import compute_exact_quantiles

# A batch of groups, and a block of one large group's rows, should stay in the CPU's cache.
MAX_BATCH_CELLS = 1 << 19
MAX_BLOCK_CELLS = 1 << 17
MIN_BLOCK_ROWS = 2048
# An estimator allocates dozens of arrays of its input's size, so it gets smaller batches.
MAX_ESTIMATOR_CELLS = 5 << 16
# Fitting one more batch costs about as much as this many cells of padding.
MAX_PADDING_CELLS = 1 << 15
# For the limits above, the dummy coding of factors is assumed to add this many columns.
ASSUMED_DUMMY_COLUMN_COUNT = 32

PassMethod = TypeVar("PassMethod", bound=Callable[..., Any])
logger = logging.getLogger(__name__)


def fit_groups(
    spec: FitSpec, group_ids: Array, numbers: Array, texts: Any = None
) -> list[FitBatch]:
    """Fit each group of some rows.

    Args:
        group_ids: Each row's group id, from a small range.
        numbers: (row, element). An element after those of `spec.columns` is the hash of the row's
            keys, or NaN if its numbers are to be hashed.
        texts: As `CellMatrix.from_batch` takes them.
    """
    cells = CellMatrix.from_batch(assign_slots(spec.columns), numbers, texts)
    number_count = sum(not column.is_text for column in spec.columns)
    key_hashes = numbers[:, -1] if numbers.shape[1] > number_count else None
    coded_column_count = _estimate_coded_columns(spec.column_count, spec.has_factors)
    with limit_blas_threads(len(group_ids), coded_column_count), shrink_ufunc_buffer():
        return list(_fit_in_batches(spec, group_ids, cells, key_hashes))


def _fit_in_batches(
    spec: FitSpec, row_group_ids: Array, cells: CellMatrix, key_hashes: Array | None
) -> Iterator[FitBatch]:
    values = cells.values.T
    texts = sort_categories(values, spec.columns, cells.texts)
    is_usable = evaluate_expression(spec.usable_row_condition, values[None])[0, 0]
    # In a narrow integer type, numpy's stable sort is a radix sort.
    min_id = row_group_ids.min()
    relative_ids = (row_group_ids - min_id).astype(np.min_scalar_type(row_group_ids.max() - min_id))
    distinct_ids, row_counts = _count_usable_rows(relative_ids, is_usable)
    group_ids = distinct_ids + min_id
    is_large_enough = spec.has_enough_rows(row_counts)
    if not is_large_enough.all():
        yield spec.reject_small_groups(group_ids[~is_large_enough], row_counts[~is_large_enough])

    setup = spec.trace.setup
    if len(group_ids) == 1 and is_large_enough[0]:
        if not is_usable.all():
            values = np.compress(is_usable, values, axis=1)
        hashes = None if key_hashes is None else key_hashes[is_usable][None]
        yield from spec.fit_groups(
            group_ids, InMemoryContext(setup, row_counts, values[None], texts, hashes)
        )
        return

    order = np.argsort(relative_ids, kind="stable")
    order = order[is_usable[order]]
    first_rows = (np.cumsum(row_counts) - row_counts)[is_large_enough]
    group_ids, row_counts = group_ids[is_large_enough], row_counts[is_large_enough]
    max_cells = MAX_ESTIMATOR_CELLS if spec.requests_pass("estimate") else MAX_BATCH_CELLS
    coded_column_count = _estimate_coded_columns(spec.column_count, spec.has_factors)
    for batch in batch_by_size(
        row_counts,
        max_cells // coded_column_count,
        MAX_PADDING_CELLS // coded_column_count,
        min_group_rows=spec.column_count,
    ):
        indices = order[compute_padded_indices(first_rows[batch], row_counts[batch])]
        stacked = values.take(indices, axis=1).swapaxes(0, 1)
        hashes = None if key_hashes is None else key_hashes[indices]
        context = InMemoryContext(setup, row_counts[batch], stacked, texts, hashes)
        yield from spec.fit_groups(group_ids[batch], context)


def _count_usable_rows(relative_ids: Array, is_usable: Array) -> tuple[Array, Array]:
    """Return the distinct ids, of which the smallest is 0, and the usable row count of each."""
    if not relative_ids.any():
        return np.zeros(1, np.intp), np.array([np.count_nonzero(is_usable)])
    distinct_ids = np.flatnonzero(np.bincount(relative_ids))
    usable_counts = np.bincount(relative_ids[is_usable], minlength=distinct_ids[-1] + 1)
    return distinct_ids, usable_counts[distinct_ids]


def _log_duration(pass_name: str) -> Callable[[PassMethod], PassMethod]:
    """Return a decorator that logs the duration of a pass at level DEBUG."""

    def decorate_pass(method: PassMethod) -> PassMethod:
        @wraps(method)
        def run_timed_pass(context: FitContext, *arguments: Any) -> Any:
            start_time = time.perf_counter()
            output = method(context, *arguments)
            logger.debug(
                "in-memory pass %s: %d rows in %d groups, %.3f s",
                pass_name,
                context.row_counts.sum(),
                len(context.row_counts),
                time.perf_counter() - start_time,
            )
            return output

        return cast(PassMethod, run_timed_pass)

    return decorate_pass


class InMemoryContext(FitContext):
    """A context whose passes run in numpy on a stack of groups.

    Args:
        row_counts: The number of rows of each group.
        values: (group, column, row), padded past each group's row count.
        texts: The sorted texts that the categories' cells index.
        key_hashes: (group, row). NaN where a row's numbers are to be hashed instead.
    """

    def __init__(
        self,
        setup: FitSetup,
        row_counts: Array,
        values: Array,
        texts: Sequence[str],
        key_hashes: Array | None = None,
    ) -> None:
        super().__init__(setup, row_counts)
        self._values = values
        self._texts = texts
        self._key_hashes = key_hashes
        self._row_mask = (np.arange(values.shape[2]) < row_counts[:, None])[:, None, :]
        self._filter_masks: dict[tuple[Expression, int], Array] = {}
        """A cache of the row masks, by row filter and first row of a block."""

    def _evaluate_in_blocks(
        self, expressions: Sequence[Expression], row_filter: Expression | None, group_mask: Array
    ) -> Iterator[tuple[list[Array], Array]]:
        """Yield the values of `expressions` and the mask of included rows, for each block of rows.

        The values are (group, element, row), and the mask is (group, 1, row).
        """
        if not group_mask.any():
            return
        group_count, column_count, row_count = self._values.shape
        block_rows = row_count
        if group_count == 1:
            coded_column_count = _estimate_coded_columns(column_count, self.has_factors)
            block_rows = max(MAX_BLOCK_CELLS // coded_column_count, MIN_BLOCK_ROWS)
        for start in range(0, row_count, block_rows):
            evaluator = NumpyEvaluator(self._values[..., start : start + block_rows], self._texts)
            row_mask = self._row_mask[..., start : start + block_rows]
            if row_filter is not None:
                if (row_filter, start) not in self._filter_masks:
                    self._filter_masks[row_filter, start] = row_mask & evaluator.evaluate(
                        row_filter
                    )
                row_mask = self._filter_masks[row_filter, start]
            yield [evaluator.evaluate(expression) for expression in expressions], row_mask

    def _evaluate_all_rows(self, expression: Expression) -> Array:
        """Return the values of `expression` as (group, element, row)."""
        if not self.has_factors:
            return evaluate_expression(expression, self._values, self._texts)
        # The dummy coding of all rows at once could exhaust the memory.
        blocks = self._evaluate_in_blocks([expression], None, self.row_counts > 0)
        return np.concatenate([values for (values,), _ in blocks], axis=2)

    @_log_duration("quantiles")
    def _compute_quantiles(
        self, values: Expression, probabilities: Sequence[float], group_mask: Array
    ) -> Array:
        if not group_mask.any():
            return np.zeros((len(group_mask), len(probabilities), values.width or 1))
        evaluated = _fill_masked(self._evaluate_all_rows(values), self._row_mask, np.nan)
        value_counts = (
            (~np.isnan(evaluated)).sum(2) if self.setup.allows_missing else self.row_counts
        )
        return compute_exact_quantiles(evaluated, value_counts, probabilities)

    @_log_duration("totals")
    def _compute_aggregates(
        self,
        aggregates: Sequence[Aggregate],
        expressions: Sequence[Expression],
        row_filter: Expression | None,
        group_mask: Array,
    ) -> Sequence[Array]:
        results = [
            np.full((len(self.row_counts), expression.width or 1), aggregate.identity)
            for expression, aggregate in zip(expressions, aggregates, strict=True)
        ]
        for block, row_mask in self._evaluate_in_blocks(expressions, row_filter, group_mask):
            for result, values, aggregate in zip(results, block, aggregates, strict=True):
                filled = _fill_masked(values, row_mask, aggregate.identity)
                aggregate.ufunc(result, aggregate.ufunc.reduce(filled, axis=2), out=result)
        return results

    @_log_duration("products")
    def _compute_cross_products(
        self,
        values: Expression,
        weights: Expression | None,
        row_filter: Expression | None,
        group_mask: Array,
    ) -> CrossProducts:
        group_count, element_count = len(self.row_counts), values.width or 1
        total_weights = np.zeros(group_count)
        sums = np.zeros((group_count, element_count))
        products = np.zeros((group_count, element_count, element_count))
        expressions = [values] if weights is None else [values, weights]
        for block, row_mask in self._evaluate_in_blocks(expressions, row_filter, group_mask):
            # A single group can drop its excluded rows. A stack must keep its shape.
            if group_count == 1 and not row_mask.all():
                block = [array.compress(row_mask[0, 0], axis=2) for array in block]
            else:
                block = [_fill_masked(array, row_mask, 0.0) for array in block]
            x = block[0]
            if weights is None:
                weighted = x
                total_weights += np.count_nonzero(row_mask, axis=(1, 2))
            else:
                weighted = x * block[1]
                total_weights += block[1].sum((1, 2))
            sums += weighted @ np.ones(x.shape[2])
            products += weighted @ x.swapaxes(1, 2)
        return CrossProducts(total_weights, sums, products)

    @_log_duration("factor")
    def _collect_factor(self, column_index: int) -> Factor:
        row_mask, column = self._row_mask[:, 0], self.columns[column_index]
        cells = self._values[:, column_index][row_mask]
        distinct_values, value_indices = np.unique(cells, return_inverse=True)
        # Each pair of a group and a value is encoded as one integer, to count them all at once.
        pair_codes = np.nonzero(row_mask)[0] * len(distinct_values) + value_indices
        pair_codes, level_counts = np.unique(pair_codes, return_counts=True)
        group_indices, value_indices = np.divmod(pair_codes, len(distinct_values))

        is_within_limit = np.bincount(group_indices)[group_indices] <= MAX_LEVEL_COUNT
        group_indices, level_counts = group_indices[is_within_limit], level_counts[is_within_limit]
        levels = distinct_values[value_indices[is_within_limit]]
        if column.kind is ColumnKind.CATEGORY:
            levels = np.array([self._texts[int(code)] for code in levels.tolist()], object)
        return Factor.from_level_counts(
            column, column_index, len(row_mask), group_indices, levels, level_counts
        )

    @_log_duration("estimate")
    def _estimate_from_sample(
        self,
        sample_size: int,
        estimator: Callable[[Sample], Estimate],
        empty_estimate: Estimate,
        covered_factors: Sequence[Factor] | None,
    ) -> Estimate:
        sample = self._draw_sample(sample_size, covered_factors)
        estimate = estimator(sample)
        # With factors, the estimator holds the levels of all groups, and cannot run on just one.
        if not self.has_factors:
            _check_padding_is_ignored(estimator, sample, estimate)
        return estimate

    def _draw_sample(self, sample_size: int, covered_factors: Sequence[Factor] | None) -> Sample:
        if (self.row_counts <= sample_size).all():
            return build_sample(
                self._values, None, self.row_counts, self.row_counts, self.columns, self._texts
            )
        rule = create_sampling_rule(
            self, sample_size, covered_factors, self._compute_quantiles, self._compute_aggregates
        )
        hashes, rates = self._evaluate_all_rows(stack(*rule)).swapaxes(0, 1)
        if self._key_hashes is not None:
            hashes = np.where(np.isnan(self._key_hashes), hashes, self._key_hashes)
        group_samples = [
            select_sample_rows(
                self._values[group, :, :end], hashes[group, :end], rates[group, :end]
            )
            for group, end in enumerate(self.row_counts)
        ]
        sizes = np.array([len(group_offsets) for _, group_offsets in group_samples])
        values = np.zeros((len(sizes), self.column_count, sizes.max()))
        offsets = np.zeros((len(sizes), sizes.max()))
        for group, (group_values, group_offsets) in enumerate(group_samples):
            values[group, :, : sizes[group]] = group_values
            offsets[group, : sizes[group]] = group_offsets
        return build_sample(values, offsets, sizes, self.row_counts, self.columns, self._texts)


def _check_padding_is_ignored(
    estimator: Callable[[Sample], Estimate], sample: Sample, estimate: Estimate
) -> None:
    """Raise MethodError if a padded group's `estimate` has a NaN that it lacks without padding.

    Padding is NaN, so an estimator that reads it fails only for the smaller groups of a stack.
    """
    is_padded = ~sample.row_mask[:, -1]
    suspect_groups = np.flatnonzero(_find_groups_with_nan(estimate) & is_padded)
    if not len(suspect_groups):
        return
    group = suspect_groups[0]
    unpadded = sample._replace(
        values=sample.values[[group], :, : sample.sample_sizes[group]],
        sample_sizes=sample.sample_sizes[[group]],
        row_counts=sample.row_counts[[group]],
    )
    if not _find_groups_with_nan(estimator(unpadded)).any():
        raise MethodError("the estimator reads a sample past its size. Use `sample.row_mask`")


def _find_groups_with_nan(estimate: Any) -> Array:
    float_arrays = (
        array for array in tree_utils.iterate_arrays(estimate) if array.dtype.kind == "f"
    )
    return np.any([any_per_group(np.isnan(array)) for array in float_arrays], axis=0)


def _estimate_coded_columns(column_count: int, has_factors: bool) -> int:
    return column_count + ASSUMED_DUMMY_COLUMN_COUNT if has_factors else column_count


def _fill_masked(values: Array, row_mask: Array, fill_value: float) -> Array:
    """Return `values` with `fill_value` in the rows where `row_mask` is false."""
    return values if row_mask.all() else np.where(row_mask, values, fill_value)
