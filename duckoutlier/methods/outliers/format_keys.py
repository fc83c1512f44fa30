"""Counting a column's masks, and the keys that they have at one of `FORMAT_LEVELS`."""

from itertools import chain
from typing import NamedTuple

import numpy as np

from duckoutlier.methods.outliers.calibration import Features
from duckoutlier.methods.outliers.levels import (
    DiscreteColumn,
    LevelCounts,
    count_levels,
    encode_texts,
    join_codes,
    select_first,
)
from duckoutlier.numerics import Array
from duckoutlier.texts.edits import compute_distances
from duckoutlier.texts.formats import list_format_keys, mask_texts

# A key is common if this fraction of the cells have it. It is never an error.
MIN_COMMON_FRACTION = 0.1
# One wrong character inside a run adds two characters to a shape.
MAX_NEAR_DISTANCE = 2


class MaskCounts(NamedTuple):
    masks: Array
    """The distinct masks of the checked values of all groups."""
    levels: LevelCounts
    """The number of cells that have each mask."""
    value_entries: Array
    """The entries of the column that were counted."""
    value_masks: Array
    """For each of those, its entry in `levels`."""


def count_masks(column: DiscreteColumn, is_checked: Array) -> MaskCounts:
    """Count the masks of the entries in the mask `is_checked`."""
    entries = np.flatnonzero(is_checked)
    groups, codes, counts, group_count = column.levels
    checked_codes, code_indices = np.unique(codes[entries], return_inverse=True)
    masks, mask_codes = encode_texts(mask_texts(column.values[checked_codes].tolist()))
    levels, value_masks = count_levels(
        groups[entries], mask_codes[code_indices], group_count, counts[entries]
    )
    return MaskCounts(masks, levels, entries, value_masks)


class KeyCounts(NamedTuple):
    """The keys of one format level. A mask is judged by its rarest key."""

    keys: Array
    """The distinct keys of all groups."""
    levels: LevelCounts
    """The number of cells that have each key."""
    mask_entries: Array
    key_entries: Array
    """These two list each pair of a mask and one of its keys."""
    rarest_keys: Array
    """For each mask entry, an entry of `levels`."""
    is_common: Array
    is_near: Array
    """For each key entry: whether it is rare, and one typing error from a common key."""
    group_features: Features


def count_keys(mask_counts: MaskCounts, level_index: int) -> KeyCounts:
    """Count the keys of the format level at `level_index`, and describe their distribution."""
    mask_levels = mask_counts.levels
    key_lists = [list_format_keys(mask)[level_index] for mask in mask_counts.masks]
    keys, key_codes = encode_texts(list(chain.from_iterable(key_lists)))
    key_masks = np.repeat(np.arange(len(key_lists)), list(map(len, key_lists)))
    mask_entries, key_indices = join_codes(mask_levels.codes, key_masks)
    levels, key_entries = count_levels(
        mask_levels.groups[mask_entries],
        key_codes[key_indices],
        mask_levels.group_count,
        mask_levels.counts[mask_entries],
    )
    rarest_keys = key_entries[select_first(mask_entries, levels.counts[key_entries])]

    # Each cell is attributed to its rarest key, so that these counts add up to the column.
    cell_counts = np.bincount(rarest_keys, mask_levels.counts, len(levels.counts))
    totals = np.maximum(levels.sum_by_group(cell_counts), 1)
    is_common = levels.counts >= np.maximum(MIN_COMMON_FRACTION * totals[levels.groups], 2)
    is_rare, is_usual = (cell_counts > 0) & ~is_common, (cell_counts > 0) & is_common
    is_near = is_rare & _find_near_keys(levels, keys, is_usual)

    def count_cells(key_mask: Array) -> Array:
        return levels.sum_by_group(cell_counts * key_mask)

    # Errors have many different keys. Valid exceptions form a long tail of repeated keys.
    features = {
        "log_rare_keys": np.log10(np.maximum(levels.sum_by_group(is_rare), 1)),
        "log_near_keys": np.log10(np.maximum(levels.sum_by_group(is_near), 1)),
        "log_far_cells": np.log10(count_cells(is_rare & ~is_near) + 1),
        "log_singleton_keys": np.log10(np.maximum(count_cells(levels.counts == 1), 1)),
        "log_tail_cells": np.log10(count_cells(is_rare & (levels.counts > 1)) + 1),
        "common_fraction": count_cells(is_common) / totals,
        "top_fraction": levels.max_by_group(cell_counts) / totals,
        "log_common_keys": np.log10(levels.sum_by_group(is_usual) + 1),
    }
    return KeyCounts(
        keys, levels, mask_entries, key_entries, rarest_keys, is_common, is_near, features
    )


def _find_near_keys(levels: LevelCounts, keys: Array, is_target: Array) -> Array:
    """Return the mask of the entries that one typing error turns into a target of their group."""
    target_codes = np.unique(levels.codes[is_target])
    distances = compute_distances(keys[target_codes].tolist(), keys.tolist(), MAX_NEAR_DISTANCE)
    target_indices, near_codes = np.nonzero(distances <= MAX_NEAR_DISTANCE)
    pairs, entries = join_codes(near_codes, levels.codes)
    neighbors = levels.find_entries(levels.groups[entries], target_codes[target_indices[pairs]])
    is_near = np.zeros(len(is_target), bool)
    is_near[entries[(neighbors >= 0) & is_target[neighbors]]] = True
    return is_near
