"""Formats: values whose format is rare in a column that otherwise has few."""

from typing import NamedTuple

import numpy as np

from duckoutlier.methods.outliers.calibration import Features, compute_log_odds
from duckoutlier.methods.outliers.format_keys import KeyCounts, MaskCounts, count_keys, count_masks
from duckoutlier.methods.outliers.levels import DiscreteColumn, encode_texts
from duckoutlier.numerics import Array
from duckoutlier.texts.formats import FORMAT_LEVELS, collapse_runs

# Fewer distinct values do not establish a format.
MIN_VALUE_COUNT = 10
# Serial numbers that reach a power of ten have at least this fraction in a second length.
MAX_OTHER_WIDTH_FRACTION = 0.06
# More rows for each value do not make a column's format any stricter.
MAX_MEAN_COUNT = 20
# A column with a smaller fraction of digits holds labels. A label with more rows than the second
# number is a category of its own, whatever it looks like.
MIN_CODE_DIGIT_FRACTION = 0.3
MAX_RARE_VALUE_COUNT = 2

# The tables that the weights are fitted on have few columns of codes, so those get a rule too. It
# applies if the usual mask has a digit or a symbol, and this fraction of at least this many values
# have one key.
STRICT_LEVELS = ("mask", "shape")
MIN_STRICT_FRACTION = 0.97
MIN_STRICT_VALUE_COUNT = 30
# A smaller fraction suffices if this many different keys are one typing error from a common one.
MIN_MISTYPED_STRICT_FRACTION = 0.7
MIN_MISTYPED_KEY_COUNT = 8
# The rule gives a rare value these log10 odds, if at most this fraction of the cells have its key.
STRICT_LOG_ODDS = 0.7
MAX_ISOLATED_FRACTION = 0.025


class FormatCandidates(NamedTuple):
    """The values whose rarest key at one format level is not common."""

    level: str
    key_counts: KeyCounts
    entries: Array
    features: Features
    breaks_rule: Array
    """These three have an element for each candidate."""
    group_features: Features
    """For each group, the features of a single value whose key no other value has."""
    is_established: Array
    """(group,): whether the column has enough values, and most have common keys."""
    is_strict: Array
    """(group,): whether the rule for codes applies."""

    def compute_log_odds(self) -> Array:
        """Return the log10 odds that each candidate is an error."""
        return _apply_rule(compute_log_odds(self.level, self.features), self.breaks_rule)

    def compute_unseen_log_odds(self) -> Array:
        """Return each group's log10 odds for a value whose key the sample does not have."""
        log_odds = _apply_rule(compute_log_odds(self.level, self.group_features), self.is_strict)
        return np.where(self.is_established, log_odds, -np.inf)


def _apply_rule(log_odds: Array, breaks_rule: Array) -> Array:
    return np.where(breaks_rule, np.maximum(log_odds, STRICT_LOG_ODDS), log_odds)


class ColumnFormats(NamedTuple):
    mask_counts: MaskCounts
    usual_masks: Array
    """(group,): the mask that most cells have, or None."""
    candidates: list[FormatCandidates]
    """For each of `FORMAT_LEVELS`."""


def find_format_candidates(column: DiscreteColumn, is_checked: Array) -> ColumnFormats:
    """Compare the formats of the entries in the mask `is_checked`, at every level."""
    mask_counts = count_masks(column, is_checked)
    masks, mask_levels, *_ = mask_counts
    is_usual = mask_levels.rank_entries(mask_levels.counts) == 0
    usual_masks = np.full(mask_levels.group_count, None)
    usual_masks[mask_levels.groups[is_usual]] = masks[mask_levels.codes[is_usual]]

    digit_fractions = np.array([mask.count("9") / max(len(mask), 1) for mask in masks])
    value_counts = np.maximum(column.levels.sum_by_group(is_checked), 1)
    cell_counts = np.maximum(mask_levels.sum_by_group(mask_levels.counts), 1)
    digit_sums = mask_levels.sum_by_group(mask_levels.counts * digit_fractions[mask_levels.codes])
    features = {
        "log_value_count": np.log10(value_counts),
        "log_mean_count": np.log10(np.minimum(cell_counts / value_counts, MAX_MEAN_COUNT) + 1),
        "digit_fraction": digit_sums / cell_counts,
    }

    is_usable = dict.fromkeys(FORMAT_LEVELS, value_counts >= MIN_VALUE_COUNT)
    is_usable["mask"] = is_usable["mask"] & _has_fixed_width(mask_counts, is_usual)
    is_structured = np.array([bool(mask and mask.strip("Aa ")) for mask in usual_masks])
    holds_codes = is_structured & (value_counts >= MIN_STRICT_VALUE_COUNT)
    candidates = [
        _list_candidates(column, mask_counts, level, features, is_usable[level], holds_codes)
        for level in FORMAT_LEVELS
    ]
    return ColumnFormats(mask_counts, usual_masks, candidates)


def _has_fixed_width(mask_counts: MaskCounts, is_usual: Array) -> Array:
    """Return whether most cells of each group have the usual mask, and no other mask of its shape
    is frequent. Names and serial numbers vary in length, so a rare length says nothing there."""
    masks, levels, *_ = mask_counts
    shapes = encode_texts(list(map(collapse_runs, masks)))[1][levels.codes]
    fractions = levels.counts / levels.broadcast_sum(levels.counts)
    has_usual_shape = shapes == levels.broadcast_sum(shapes * is_usual)
    is_other_width = has_usual_shape & ~is_usual & (fractions >= MAX_OTHER_WIDTH_FRACTION)
    return (levels.sum_by_group(is_other_width) == 0) & (levels.max_by_group(fractions) > 0.5)


def _list_candidates(
    column: DiscreteColumn,
    mask_counts: MaskCounts,
    level: str,
    column_features: Features,
    is_usable: Array,
    holds_codes: Array,
) -> FormatCandidates:
    """Describe the values with a rare key at `level`. The last two arguments are group masks."""
    counts = count_keys(mask_counts, FORMAT_LEVELS.index(level))
    group_features = {**column_features, **counts.group_features}
    entries, keys = mask_counts.value_entries, counts.rarest_keys[mask_counts.value_masks]
    groups = column.levels.groups[entries]
    # One frequent value, such as a dash for "none", establishes no format.
    common_value_counts = np.bincount(groups, counts.is_common[keys], len(is_usable))
    is_established = is_usable & (group_features["common_fraction"] > 0.5)
    is_established &= common_value_counts > np.bincount(groups, minlength=len(is_usable)) / 3
    is_mistyped = counts.levels.sum_by_group(counts.is_near) >= MIN_MISTYPED_KEY_COUNT
    min_fraction = np.where(is_mistyped, MIN_MISTYPED_STRICT_FRACTION, MIN_STRICT_FRACTION)
    is_strict = holds_codes & (level in STRICT_LEVELS)
    is_strict &= group_features["top_fraction"] >= min_fraction

    is_rare_value = column.levels.counts[entries] <= MAX_RARE_VALUE_COUNT
    has_digits = column_features["digit_fraction"] >= MIN_CODE_DIGIT_FRACTION
    is_candidate = (
        ~counts.is_common[keys] & is_established[groups] & (is_rare_value | has_digits[groups])
    )
    entries, keys, groups = entries[is_candidate], keys[is_candidate], groups[is_candidate]

    has_symbol = np.array([bool(key[1:].strip("^$Aa9")) for key in counts.keys], bool)
    key_counts, value_counts = counts.levels.counts[keys], column.levels.counts[entries]
    features = {
        **{name: values[groups] for name, values in group_features.items()},
        "is_near_common": counts.is_near[keys],
        "has_symbol": has_symbol[counts.levels.codes[keys]],
        "log_key_count": np.log10(key_counts),
        "log_count": np.log10(value_counts),
        "is_repeated": value_counts > 1,
    }
    totals = mask_counts.levels.sum_by_group(mask_counts.levels.counts)
    is_isolated = key_counts <= np.maximum(MAX_ISOLATED_FRACTION * totals[groups], 1)
    breaks_rule = is_strict[groups] & is_isolated & is_rare_value[is_candidate]
    return FormatCandidates(
        level, counts, entries, features, breaks_rule, group_features, is_established, is_strict
    )
