"""Array utilities for the `outliers` method, whose data has shape (group, column, row)."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np

from duckoutlier.expressions.evaluator import NumpyEvaluator, count_uses
from duckoutlier.expressions.nodes import Expression, Row
from duckoutlier.numerics import TINY, Array
from duckoutlier.numerics.order_statistics import OrderStatistics
from duckoutlier.numerics.ordering import count_earlier_repeats

NamedTupleT = TypeVar("NamedTupleT", bound=tuple[Any, ...])


def evaluate_on_array(build_expression: Callable[[Expression], Expression], x: Array) -> Array:
    """Evaluate `build_expression(row)` on each row of `x`, of shape (group, column, row).

    Fitting uses this so that its arithmetic is identical to that of scoring.
    """
    expression = build_expression(Row(x.shape[1]).values)
    return NumpyEvaluator(x, use_counts=count_uses([expression])).evaluate(expression)


def evaluate_on_arrays(
    build_expressions: Callable[..., Sequence[Expression]], *arrays: Array
) -> list[Array]:
    """Evaluate several expressions of several arrays, as `evaluate_on_array` does for one.

    `build_expressions` receives one vector expression for each array. A mask becomes 0 and 1.
    """
    x = np.concatenate(arrays, 1, dtype=np.float64)
    offsets = np.cumsum([0, *(array.shape[1] for array in arrays)])
    row = Row(x.shape[1]).values
    inputs = [row[start:stop] for start, stop in pairwise(offsets)]
    expressions = build_expressions(*inputs)
    evaluator = NumpyEvaluator(x, use_counts=count_uses(expressions))
    return list(map(evaluator.evaluate, expressions))


def select_fields(condition: Array, if_true: NamedTupleT, if_false: NamedTupleT) -> NamedTupleT:
    """Apply `np.where` to each field of two named tuples."""
    fields = (np.where(condition, *pair) for pair in zip(if_true, if_false, strict=True))
    return type(if_true)(*fields)


def merge_group_fits(
    partial_fit: NamedTupleT, groups: Array, default_fit: NamedTupleT
) -> NamedTupleT:
    """Return a copy of `default_fit` in which `groups` have the values of `partial_fit`.

    Args:
        partial_fit: A nested named tuple of arrays, which was fitted to `groups` only.
        groups: Group indices, or a mask over the groups.
        default_fit: The same structure for all groups. It supplies any field that is no array.
    """

    def merge_field(partial_value: Any, default_value: Any) -> Any:
        if isinstance(partial_value, tuple):
            return merge_group_fits(partial_value, groups, default_value)
        if isinstance(partial_value, np.ndarray):
            merged = default_value.copy()
            merged[groups] = partial_value
            return merged
        return default_value

    return type(partial_fit)(*map(merge_field, partial_fit, default_fit))


def take_per_group(x: Array, indices: Array) -> Array:
    """Return `x[g, indices[g]]` for each group g. `indices` has shape (group, ...)."""
    groups = np.arange(len(x)).reshape(-1, *[1] * (indices.ndim - 1))
    return x[groups, indices]


def take_by_index(table: Array, indices: Array) -> Array:
    """Return `np.take_along_axis(table, indices, -1)`, several times as fast."""
    offsets = np.arange(0, table.size, table.shape[-1]).reshape(*table.shape[:-1], 1)
    return table.take(indices + offsets)


def sum_by_index(indices: Array, weights: Array, bin_count: int) -> Array:
    """Apply `np.bincount` along the last axis, and return shape (..., `bin_count`).

    Args:
        indices: Shape (..., row), with values below `bin_count`.
        weights: Broadcast against `indices`.
    """
    batch_shape = np.broadcast_shapes(indices.shape, weights.shape)[:-1]
    offsets = np.arange(math.prod(batch_shape)).reshape(*batch_shape, 1) * bin_count
    indices, weights = np.broadcast_arrays(indices + offsets, weights)
    sums = np.bincount(indices.ravel(), weights.ravel(), offsets.size * bin_count)
    return sums.reshape(*batch_shape, bin_count)


def any_along_axis(mask: Array, axis: int) -> Array:
    """Return `mask.any(axis)`, typed as an array. numpy's own type may also be a scalar."""
    return np.asarray(mask.any(axis))


def count_true(mask: Array) -> Array:
    """Return `mask.sum(-1)`. Narrow integers are added up to three times as fast."""
    count_type = np.min_scalar_type(mask.shape[-1])
    return np.add.reduce(mask.view(np.uint8), -1, count_type).astype(np.intp)


def compute_weighted_mean(x: Array, weights: Array) -> Array:
    """Return the weighted mean along the last axis, or 0 where all weights are 0."""
    weights = weights.astype(np.float64, copy=False)
    return np.vecdot(x, weights) / np.maximum(weights @ np.ones(weights.shape[-1]), TINY)


class SortedValues(OrderStatistics):
    """The values of `x` within `mask`, sorted along the last axis and padded with infinity.

    Ranks and levels are clamped to each sample, and every order statistic of an empty sample is 0.
    """

    def __init__(self, x: Array, mask: Array) -> None:
        padded = np.where(mask, x, np.inf)
        super().__init__(padded, np.full(padded.shape[:-1], count_true(mask)))

    def take_ranks(self, ranks: Array) -> Array:
        count = self.count[..., None]
        values = super().take_ranks(np.maximum(np.minimum(ranks, count - 1), 0).astype(np.intp))
        return values if count.all() else np.where(count > 0, values, 0)

    def get_quantile(self, level: float | Array) -> Array:
        return self.take_ranks(np.rint((self.count - 1) * level)[..., None])[..., 0]

    def is_repeated(self, level: float) -> Array:
        """Return whether several rows have the quantile at `level`."""
        rank = np.round((self.count - 1) * level)[..., None]
        below, value, above = np.moveaxis(self.take_ranks(rank + np.array([-1, 0, 1])), -1, 0)
        has_below = rank[..., 0] > 0
        has_above = rank[..., 0] < self.count - 1
        return (has_below & (below == value)) | (has_above & (above == value))

    def get_storable_quantile(self, level: float) -> Array:
        """Return the quantile at `level` in a form that does not disclose one row's value.

        If only one row has the quantile, this is the midpoint between it and its neighbor on the
        side of the median. A stored model may hold the result.
        """
        rank = np.round((self.count - 1) * level)
        neighbor_rank = rank + np.where(2 * rank < self.count - 1, 1, -1)
        value = self.take_ranks(rank[..., None])[..., 0]
        neighbor = self.take_ranks(neighbor_rank[..., None])[..., 0]
        return np.where(self.is_repeated(level), value, value / 2 + neighbor / 2)

    def count_distinct(self) -> Array:
        """Return the number of distinct values in each sample."""
        # Each distinct value is followed by an increase, except the last of an unpadded sample.
        increase_count = count_true(self.values[..., 1:] > self.values[..., :-1])
        is_unpadded = self.count == self.values.shape[-1]
        return increase_count + is_unpadded

    @cached_property
    def median_gap(self) -> Array:
        """The median gap between consecutive distinct values."""
        gaps = np.diff(self.values, append=np.inf)
        return SortedValues(gaps, (gaps > 0) & (gaps < np.inf)).get_quantile(0.5)

    def compute_run_lengths(self) -> Array:
        """Count the equal values up to and including each sorted value. Padding counts 0."""
        is_value = np.arange(self.values.shape[-1]) < self.count[..., None]
        return (count_earlier_repeats(self.values) + 1) * is_value

    def compute_tie_statistics(self) -> tuple[Array, Array]:
        """Return the frequency of the mode, and the fraction of the rank variance lost to ties."""
        run_lengths = self.compute_run_lengths()
        count = np.maximum(self.count, 2.0)
        # The sum of 3r(r - 1) for r from 1 to t is t³ - t, the usual correction for t ties.
        tie_correction = 3 * (run_lengths * (run_lengths - 1)).sum(-1)
        return run_lengths.max(-1) / count, tie_correction / (count**3 - count)
