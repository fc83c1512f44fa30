"""Typos: rare values, or rare words in a value, that are similar to a more frequent one."""

import math
import re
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
from duckoutlier.texts.edits import (
    EditFeatures,
    describe_edit,
    find_similar_pairs,
    remove_numbers,
)

# Only a group's most frequent levels can correct a typo. This bounds the number of comparisons.
MAX_TARGET_COUNT = 255
# The groups of a batch are compared in two halves if they have this many pairs of a text and a
# target, and if the halves together have at most this fraction of those pairs.
MIN_SPLIT_PAIR_COUNT = 100_000
MAX_SPLIT_PAIR_FRACTION = 0.8
# A correction is at least this many times as frequent as the typo.
MIN_FREQUENCY_RATIO = 3
# A repeated level counts as valid unless a similar one is this many times as frequent.
DOUBTFUL_FREQUENCY_RATIO = 10
# Among levels that differ only in digits, one must have this fraction of the rows for the others to
# be its typos.
MIN_USUAL_NUMBER_FRACTION = 0.8
# A column holds codes such as "AK" and "AL" if this fraction of its valid levels are this short,
# and one edit from each other.
MIN_CODE_SIBLING_RATE = 0.25
MAX_SHORT_CODE_LENGTH = 4
# Shorter words have too many valid neighbors.
MIN_WORD_LENGTH = 4

_LONG_WORD = re.compile(rf"[^\W\d_]{{{MIN_WORD_LENGTH},}}")


class TypoCandidates(NamedTuple):
    """The entries that have a similar and more frequent level, called their target."""

    entries: Array
    targets: Array
    distances: Array
    features: Features
    """With an element for each candidate."""
    target_features: Features
    """The features that do not depend on the typo, for every entry as its target."""
    valid_edits: Features
    """For some of the `EditFeatures`, the mask of the groups whose valid levels differ in that way,
    as "room 1" and "room 2", "AK" and "AL", or "grade a" and "grade b" do. It is no typo there."""


def find_typo_candidates(levels: LevelCounts, texts: Array, is_checked: Array) -> TypoCandidates:
    """Find each entry's nearest more frequent level. `levels.codes` index `texts`, and only the
    entries in the mask `is_checked` are compared."""
    counts = levels.counts
    # This skips a column of unique values, whose texts would be the slowest to compare.
    is_checked = is_checked & (levels.max_by_group(counts) >= MIN_FREQUENCY_RATIO)[levels.groups]
    entries, targets, distances = _find_similar_entries(levels, texts, is_checked)
    stems, is_numbered = _find_numbered_groups(levels, texts, is_checked)
    ratios = counts[targets] / counts[entries]

    def mark_entries(pair_mask: Array) -> Array:
        return np.bincount(entries[pair_mask], minlength=len(counts)) > 0

    # Similarity means little where valid levels are similar to each other, as codes are, or where
    # many rare levels resemble nothing.
    is_valid = (counts > 1) & ~mark_entries(ratios >= DOUBTFUL_FREQUENCY_RATIO)
    valid_count = levels.broadcast_sum(is_valid)
    is_sibling = is_valid[entries] & is_valid[targets]
    lengths = np.fromiter(map(len, texts), float, len(texts))[levels.codes]
    has_close_sibling = mark_entries(is_sibling & (distances <= 1))
    short_sibling_count = levels.sum_by_group(
        has_close_sibling & (lengths <= MAX_SHORT_CODE_LENGTH)
    )
    min_sibling_count = MIN_CODE_SIBLING_RATE * levels.sum_by_group(is_valid)
    is_coded = short_sibling_count > min_sibling_count
    is_other_code = is_coded[levels.groups[entries]] & (lengths[entries] == lengths[targets])
    is_other_number = is_numbered[levels.groups[entries]] & (stems[entries] == stems[targets])
    has_target = (ratios >= MIN_FREQUENCY_RATIO) & ~(
        (is_other_number | is_other_code) & (distances > 0)
    )
    is_singleton = counts == 1
    similar_singletons = levels.broadcast_sum(is_singleton & mark_entries(has_target))
    other_singletons = levels.broadcast_sum(is_singleton) - similar_singletons
    target_features = {
        "sibling_rate": levels.broadcast_sum(mark_entries(is_sibling)) / (valid_count + 1),
        "close_sibling_rate": (levels.broadcast_sum(has_close_sibling) / (valid_count + 1)),
        "log_valid_count": np.log10(valid_count + 1),
        "log_similar_singletons": np.log10(np.maximum(similar_singletons, 1)),
        "log_other_singletons": np.log10(other_singletons + 1),
        "log_row_count": np.log10(levels.broadcast_sum(counts)),
        "log_target_count": np.log10(counts),
        "log_target_length": np.log10(np.maximum(lengths, 1)),
    }

    entries, targets, distances = entries[has_target], targets[has_target], distances[has_target]
    nearest = select_first(entries, distances, -counts[targets], targets)
    entries, targets, distances = entries[nearest], targets[nearest], distances[nearest]
    edits = _describe_edits(texts, levels.codes[entries], levels.codes[targets], distances)
    is_graded = levels.sum_by_group(has_close_sibling) > min_sibling_count
    is_kept = ~is_graded[levels.groups[entries]] | (edits["only_short_words"] * distances == 0)
    entries, targets, distances = entries[is_kept], targets[is_kept], distances[is_kept]
    edits = {name: values[is_kept] for name, values in edits.items()}
    log_counts = np.log10(counts[entries])
    features = {
        **{name: values[targets] for name, values in target_features.items()},
        **edits,
        # These are all 0 for a value that occurs once.
        "log_count": log_counts,
        "is_repeated": counts[entries] > 1,
        "log_count_of_suffix": log_counts * (edits["only_short_words"] + edits["only_digits"]),
        "log_count_among_typos": log_counts * np.log10(similar_singletons[entries] + 1),
    }
    valid_edits = {
        "only_digits": is_numbered,
        "same_length": is_coded,
        "only_short_words": is_graded,
    }
    return TypoCandidates(entries, targets, distances, features, target_features, valid_edits)


def _find_numbered_groups(
    levels: LevelCounts, texts: Array, is_checked: Array
) -> tuple[Array, Array]:
    """Return a code for each entry's text without its digits, and the mask of the groups in
    which valid levels differ only in digits."""
    codes = np.unique(levels.codes[is_checked])
    text_stems = np.zeros(len(texts), np.intp)
    text_stems[codes] = encode_texts(list(map(remove_numbers, texts[codes])))[1]
    stems, counts = text_stems[levels.codes], levels.counts * is_checked
    families, family_indices = count_levels(levels.groups, stems, levels.group_count, counts)
    top_counts = np.zeros(len(families.counts))
    np.maximum.at(top_counts, family_indices, counts)
    is_varied = top_counts < MIN_USUAL_NUMBER_FRACTION * families.counts
    # A bare number is never a typo of another one.
    is_digits = np.fromiter(map(str.isdigit, texts), bool, len(texts))[levels.codes]
    is_bare = np.bincount(family_indices, counts * is_digits, len(top_counts)) > families.counts / 2
    is_varied |= is_bare & (top_counts < families.counts)
    return stems, families.sum_by_group(is_varied & (families.counts > MIN_FREQUENCY_RATIO)) > 0


def _find_similar_entries(
    levels: LevelCounts, texts: Array, is_checked: Array
) -> tuple[Array, Array, Array]:
    """Return the entry, the target and the distance of each similar pair within a group."""
    is_target = (
        is_checked & (levels.counts > 1) & (levels.rank_entries(levels.counts) < MAX_TARGET_COUNT)
    )
    parts = []
    for part in _partition_entries(levels, is_checked, is_target, slice(0, len(is_checked))):
        codes, target_codes = (_list_codes(levels, mask, part) for mask in (is_checked, is_target))
        pairs = find_similar_pairs(texts[codes].tolist(), texts[target_codes].tolist())
        pair_indices, entries = join_codes(codes[pairs.text_indices], levels.codes[part])
        paired_codes = target_codes[pairs.target_indices[pair_indices]]
        parts.append((part.start + entries, paired_codes, pairs.distances[pair_indices]))
    entries, paired_codes, distances = map(np.concatenate, zip(*parts, strict=True))
    targets = levels.find_entries(levels.groups[entries], paired_codes)
    is_kept = (targets >= 0) & (targets != entries) & is_target[targets] & is_checked[entries]
    return entries[is_kept], targets[is_kept], distances[is_kept]


def _list_codes(levels: LevelCounts, entry_mask: Array, part: slice) -> Array:
    """Return the distinct codes of the entries in `part` that are in `entry_mask`."""
    return np.unique(levels.codes[part][entry_mask[part]])


def _partition_entries(
    levels: LevelCounts, is_checked: Array, is_target: Array, part: slice
) -> list[slice]:
    """Split the entries in `part` between groups, wherever that saves comparisons.

    All texts of a part are compared with all its targets. That saves time if the groups have the
    same texts, and is quadratic in the number of groups if each has its own.
    """

    def count_pairs(entries: slice) -> int:
        return math.prod(
            len(_list_codes(levels, mask, entries)) for mask in (is_checked, is_target)
        )

    pair_count = count_pairs(part)
    if pair_count < MIN_SPLIT_PAIR_COUNT:
        return [part]
    middle_group = (levels.groups[part.start] + levels.groups[part.stop - 1] + 1) // 2
    middle = int(np.searchsorted(levels.groups, middle_group))
    halves = slice(part.start, middle), slice(middle, part.stop)
    if sum(map(count_pairs, halves)) > MAX_SPLIT_PAIR_FRACTION * pair_count:
        return [part]
    return [
        piece
        for half in halves
        for piece in _partition_entries(levels, is_checked, is_target, half)
    ]


def _describe_edits(texts: Array, codes: Array, target_codes: Array, distances: Array) -> Features:
    """Return the `EditFeatures` of some pairs. A pair in several groups is described once."""
    _, first, inverse = np.unique(
        codes * len(texts) + target_codes, return_index=True, return_inverse=True
    )
    arguments = texts[codes[first]], texts[target_codes[first]], distances[first].tolist()
    edits = np.array(list(map(describe_edit, *arguments)), float)
    edits = edits.reshape(len(first), len(EditFeatures._fields))
    return dict(zip(EditFeatures._fields, edits[inverse].T, strict=True))


class WordTypos(NamedTuple):
    """The values that contain a word which may be a typo, with an element for each such word."""

    entries: Array
    words: Array
    targets: Array
    """The more frequent word."""
    features: Features


def find_word_typos(column: DiscreteColumn, is_checked: Array) -> WordTypos:
    """Compare the words of the entries in the mask `is_checked` with each other."""
    levels = column.levels
    checked_entries = np.flatnonzero(is_checked)
    checked_codes = np.unique(levels.codes[checked_entries])
    word_lists = list(map(_LONG_WORD.findall, column.values[checked_codes]))
    words, codes = encode_texts(list(chain.from_iterable(word_lists)))
    text_codes = np.repeat(checked_codes, list(map(len, word_lists)))
    occurrences, entry_indices = join_codes(text_codes, levels.codes[checked_entries])
    entries = checked_entries[entry_indices]

    # A word counts once for each distinct value, so that a frequent value is one witness.
    word_levels, word_entries = count_levels(
        levels.groups[entries], codes[occurrences], levels.group_count
    )
    candidates = find_typo_candidates(word_levels, words, word_levels.counts > 0)
    candidate_indices, occurrences = join_codes(candidates.entries, word_entries)
    is_edit = candidates.distances[candidate_indices] > 0
    candidate_indices, entries = candidate_indices[is_edit], entries[occurrences[is_edit]]
    features = {name: values[candidate_indices] for name, values in candidates.features.items()}
    return WordTypos(
        entries,
        words[word_levels.codes[candidates.entries[candidate_indices]]],
        words[word_levels.codes[candidates.targets[candidate_indices]]],
        {**features, "log_value_count": np.log10(levels.counts[entries])},
    )


def replace_word(text: str, word: str, replacement: str) -> str:
    """Return `text` with `replacement` in place of the whole `word`.

    >>> replace_word("Mian St, Miami", "Mian", "Main")
    'Main St, Miami'
    """
    return re.sub(rf"(?<![^\W\d_]){word}(?![^\W\d_])", replacement, text)
