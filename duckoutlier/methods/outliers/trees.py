"""Oblivious regression trees (Kohavi 1994), grown for all columns at once.

All nodes at one depth share the same split, so a prediction is a few comparisons and one look-up.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from duckoutlier.expressions.nodes import Expression, look_up_entries, where
from duckoutlier.methods.coarsening import round_upward
from duckoutlier.methods.outliers.arrays import (
    SortedValues,
    count_true,
    sum_by_index,
    take_per_group,
)
from duckoutlier.numerics import Array

BIN_COUNT = 32
# Bins are narrower in the tails, where linear models fit worst. A weight of 0 spaces the quantile
# levels evenly, and 1 spaces them like Chebyshev nodes.
CHEBYSHEV_WEIGHT = 0.85
# Below the root, a tree tries only this many inputs, those with the highest gains at the root.
MAX_CANDIDATE_COUNT = 6
# A leaf value is shrunk as if the leaf had this many more rows with target 0, so that no row can
# fit itself.
PRIOR_ROW_COUNT = 8.0
# A split must gain this many target variances, plus the second constant for each leaf it splits.
MIN_GAIN = 18.0
MIN_GAIN_PER_LEAF = 2.0
# Targets are multiplied by QUANTIZATION_SCALE and rounded, and each row adds COUNT_UNIT. One exact
# floating-point sum then holds both a bin's target sum and its row count.
QUANTIZATION_SCALE = 2.0**10
COUNT_UNIT = 2.0**30
# Keeps a threshold away from the rows' values, where rounding errors would decide the split.
MIN_THRESHOLD_MARGIN = 1e-6
# A threshold lies the first fraction into the gap between two values, rounded up by at most the
# second. Neither is a power of two, so that evenly spaced values avoid the rounding boundaries.
GAP_OFFSET_FRACTION = 0.29
GAP_ROUNDING_FRACTION = 0.43


class ObliviousTree(NamedTuple):
    """One tree for each group and column."""

    input_indices: Array
    """(group, column, level): the index of the input that each level splits on."""
    thresholds: Array
    """(group, column, level). Infinity where a column's tree has stopped growing."""
    leaves: Array
    """(group, column, leaf). Bit k of a leaf's index is set if level k's threshold is exceeded."""

    def predict(self, inputs: Expression) -> Expression:
        """Return each column's leaf value for one row's `inputs`."""
        group_count, column_count, depth = self.input_indices.shape
        flat_shape = (group_count, depth * column_count)
        input_indices = self.input_indices.swapaxes(1, 2).reshape(flat_shape)
        thresholds = self.thresholds.swapaxes(1, 2).reshape(flat_shape)
        bit_values = np.tile(2.0 ** np.arange(depth)[:, None], (group_count, 1, column_count))
        bits = where(inputs.take(input_indices) > thresholds, bit_values.reshape(flat_shape), 0.0)
        first, *others = (
            bits[level * column_count : (level + 1) * column_count] for level in range(depth)
        )
        return look_up_entries(self.leaves, sum(others, first))


GrownTree: TypeAlias = tuple[ObliviousTree | None, Array]
"""The trees, or None if no column has a split with enough gain, and each cell's leaf index."""


class BinnedInputs(NamedTuple):
    edges: Array
    """(group, input, edge): the candidate thresholds."""
    bins: Array
    """(group, input, row): the number of edges below the value."""
    allowed_inputs: Array
    """(group, column, slot): the indices of the inputs that each column's trees may split on."""


def bin_inputs(inputs: Array, row_mask: Array, allowed_inputs: Array) -> BinnedInputs:
    """Discretize `inputs`, of shape (group, input, row), at quantiles of the rows in `row_mask`."""
    sorted_inputs = SortedValues(inputs, row_mask[:, None])
    even_levels = np.arange(1, BIN_COUNT) / BIN_COUNT
    chebyshev_levels = (1 - np.cos(np.pi * even_levels)) / 2
    quantile_levels = even_levels + CHEBYSHEV_WEIGHT * (chebyshev_levels - even_levels)
    ranks = sorted_inputs.count[..., None] * quantile_levels
    below, above = sorted_inputs.take_ranks(ranks), sorted_inputs.take_ranks(ranks + 1)
    # A round number inside the gap gives the same split, and reveals neither neighboring value.
    gap = np.where(above - below > 4 * MIN_THRESHOLD_MARGIN, above - below, 0)
    offset = np.maximum(GAP_OFFSET_FRACTION * gap, MIN_THRESHOLD_MARGIN)
    edges = round_upward(below + offset, GAP_ROUNDING_FRACTION * gap)
    bins = np.zeros(inputs.shape, np.uint8)
    for edge in np.moveaxis(edges, 2, 0):
        bins += (inputs > edge[..., None]).view(np.uint8)
    return BinnedInputs(edges, bins, allowed_inputs)


def grow_tree(
    inputs: BinnedInputs, targets: Array, training_mask: Array, max_depth: int
) -> GrownTree:
    """Grow each column's tree greedily, minimizing the squared error.

    Args:
        inputs: The inputs to split on.
        targets: (group, column, row), between -1 and 1.
        training_mask: (group, column, row): the targets to fit.
        max_depth: The maximum number of levels.
    """
    quantized = np.round(targets * QUANTIZATION_SCALE) * training_mask
    packed = quantized + COUNT_UNIT * training_mask
    variance = np.vecdot(quantized, quantized) / np.maximum(count_true(training_mask), 1)
    leaf_indices = np.zeros(targets.shape, np.uint16)
    # These have an element for each tree that is still growing.
    groups, columns = np.nonzero(variance > 0)
    candidates = inputs.allowed_inputs[groups, columns]
    input_indices, thresholds = [], []
    for level in range(max_depth):
        histograms = _compute_histograms(
            [inputs.bins[groups, indices] for indices in candidates.T],
            leaf_indices[groups, columns],
            packed[groups, columns],
            1 << level,
        )
        gains = _compute_split_gains(histograms)
        min_gain = variance[groups, columns] * (MIN_GAIN + MIN_GAIN_PER_LEAF * 2**level)
        is_growing = gains.max((1, 2)) > min_gain
        if not is_growing.any():
            break
        groups, columns, candidates, gains = (
            array[is_growing] for array in (groups, columns, candidates, gains)
        )

        slot, edge_index = np.divmod(gains.reshape(len(gains), -1).argmax(1), BIN_COUNT - 1)
        input_index = take_per_group(candidates, slot)
        input_indices.append(np.zeros(variance.shape, np.intp))
        input_indices[level][groups, columns] = input_index
        thresholds.append(np.full(variance.shape, np.inf))
        thresholds[level][groups, columns] = inputs.edges[groups, input_index, edge_index]
        is_right = inputs.bins[groups, input_index] > edge_index[:, None]
        leaf_indices[groups, columns] += is_right * np.uint16(1 << level)
        if level == 0:
            best_slots = np.argsort(-gains.max(2), kind="stable")[:, :MAX_CANDIDATE_COUNT]
            candidates = np.take_along_axis(candidates, best_slots, 1)

    if not input_indices:
        return None, leaf_indices
    sums, counts = _unpack_totals(sum_by_index(leaf_indices, packed, 1 << len(input_indices)))
    has_split = thresholds[0] < np.inf
    leaves = sums / (counts + PRIOR_ROW_COUNT) / QUANTIZATION_SCALE * has_split[..., None]
    return ObliviousTree(np.stack(input_indices, 2), np.stack(thresholds, 2), leaves), leaf_indices


def _compute_histograms(
    slot_bins: Sequence[Array], leaf_indices: Array, packed: Array, leaf_count: int
) -> Array:
    """Return the sums of the `packed` targets as (tree, slot, leaf, bin).

    `slot_bins` has an array of bin indices for each slot. Like `leaf_indices` and `packed`, each
    has shape (tree, row). Summing one slot at a time keeps the indices in the CPU's cache.
    """
    shape = len(packed), leaf_count, BIN_COUNT
    offsets = (np.arange(len(packed))[:, None] * leaf_count + leaf_indices) * BIN_COUNT
    histograms = [
        np.bincount((offsets + bins).ravel(), packed.ravel(), math.prod(shape)).reshape(shape)
        for bins in slot_bins
    ]
    return np.stack(histograms, 1)


def _unpack_totals(packed: Array) -> tuple[Array, Array]:
    """Split sums of packed targets into the sums of the quantized targets and the row counts."""
    counts = np.round(packed / COUNT_UNIT)
    return packed - counts * COUNT_UNIT, counts


def _compute_split_gains(histograms: Array) -> Array:
    """Return the reduction of the squared error from splitting all leaves at each edge.

    Args:
        histograms: Packed totals of shape (tree, slot, leaf, bin).

    Returns:
        An array of shape (tree, slot, edge).
    """
    sums, counts = _unpack_totals(np.cumsum(histograms, axis=3))
    # The last edge lies above all bins, so its split explains as much as the leaves do now.
    explained_squares = sums**2 / (counts + PRIOR_ROW_COUNT)
    explained_squares += (sums[..., -1:] - sums) ** 2 / (
        counts[..., -1:] + PRIOR_ROW_COUNT - counts
    )
    total_squares = explained_squares.sum(2)
    return total_squares[..., :-1] - total_squares[..., -1:]
