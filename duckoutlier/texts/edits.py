"""Finding the texts that are a few edits apart, and describing those edits."""

import re
import string
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from duckoutlier.numerics import Array
from duckoutlier.texts.formats import collapse_runs, mask_text

# Two texts are similar if at most one in this many characters is edited, or one character.
CHARACTERS_PER_EDIT = 3
# The time to compare two texts grows with their length and with the distance that is allowed.
MAX_TEXT_LENGTH = 250
MAX_DISTANCE = 12
# A text has about 50 guesses for each of its characters, and each guess takes a microsecond.
MAX_GUESSED_LENGTH = 32
# A word this short is a grade or a suffix, as in "type b", and its neighbors are valid too.
MAX_SHORT_WORD_LENGTH = 2

_WORD = re.compile(r"[^\W\d_]+")
_NUMBER = re.compile(r"(?:\b[a-zA-Z]{1,2}|[<>]=?)?\d+(?:-\d+|\+|[a-zA-Z]{1,2}\b)?")


class SimilarPairs(NamedTuple):
    """Parallel arrays with an element for each pair."""

    text_indices: Array
    target_indices: Array
    distances: Array
    """0 for two texts that differ at most in letter case and whitespace."""


class EditFeatures(NamedTuple):
    """How a text differs from its target. A stored model has a weight for each, in this order."""

    log_distance: float
    edited_fraction: float
    only_digits: float
    only_short_words: float
    is_affix: float
    """One text starts or ends with the other, as "female" ends with "male"."""
    same_length: float
    same_first_character: float
    is_transposition: float
    changes_format: float


def normalize_text(text: str) -> str:
    """Return `text` in lower case, with single spaces between its words.

    >>> normalize_text(" New  York")
    'new york'
    """
    return " ".join(text.casefold().split())


def remove_numbers(text: str) -> str:
    """Return `text` without its numbers and ranges, and without their short prefixes or suffixes.

    >>> list(map(remove_numbers, ["Room 12B", "N338AT", "5-9 years", "60+ years"]))
    ['Room ', '', ' years', ' years']
    """
    return _NUMBER.sub("", text)


def compute_distances(targets: list[str], texts: list[str], max_distance: int) -> Array:
    """Return the optimal string alignment distances as (target, text), or more than `max_distance`.

    They count the characters that are inserted, deleted, substituted, or swapped with a neighbor.
    """
    if not targets:
        return np.zeros((0, len(texts)), np.int8)
    # Imported here, since a table without text should not wait for it.
    from rapidfuzz import distance, process

    scorer = distance.OSA.distance
    return process.cdist(targets, texts, scorer=scorer, score_cutoff=max_distance, dtype=np.int8)


def find_similar_pairs(texts: Sequence[str], targets: Sequence[str]) -> SimilarPairs:
    """Return all similar pairs of a text and a target, compared after `normalize_text`.

    >>> pairs = find_similar_pairs(["Bostno", "Salem", "boston"], ["Boston"])
    >>> pairs.text_indices.tolist(), pairs.distances.tolist()
    ([0, 2], [1, 0])
    """
    queries, choices = (
        [normalize_text(text) if len(text) <= MAX_TEXT_LENGTH else "" for text in side]
        for side in (texts, targets)
    )
    query_lengths, lengths = (np.array(list(map(len, side)), int) for side in (queries, choices))
    limits = np.where(lengths > 0, np.clip(lengths // CHARACTERS_PER_EDIT, 1, MAX_DISTANCE), -1)
    distances = compute_distances(choices, queries, MAX_DISTANCE).T
    is_similar = (distances <= limits.astype(np.int8)) & (query_lengths > 0)[:, None]
    # Two different single characters have nothing in common.
    single = np.ix_(query_lengths == 1, lengths == 1)
    is_similar[single] &= distances[single] == 0
    text_indices, target_indices = np.nonzero(is_similar)
    return SimilarPairs(text_indices, target_indices, distances[is_similar].astype(np.intp))


def guess_originals(text: str) -> dict[str, int]:
    """Return the texts of which `text` may be a variant or a typo with one edit, and the distance.

    >>> guesses = guess_originals("Bostn")
    >>> guesses["Boston"], guesses["BOSTN"]
    (1, 0)
    """
    if not text.strip() or len(text) > MAX_GUESSED_LENGTH:
        return {}
    letters = string.ascii_uppercase if text.isupper() else string.ascii_lowercase
    guesses: dict[str, int] = {}
    for index in range(len(text) + 1):
        before, after = text[:index], text[index:]
        edited_endings = [after[1:], after[1:2] + after[:1] + after[2:]]
        for letter in letters + " ":
            edited_endings += [letter + after, letter + after[1:]]
        guesses |= dict.fromkeys((before + ending for ending in edited_endings), 1)
    spaced = " ".join(text.split())
    variants = spaced, spaced.lower(), spaced.upper(), spaced.title(), spaced.capitalize()
    return guesses | dict.fromkeys(variants, 0)


def describe_edit(text: str, target: str, distance: int) -> EditFeatures:
    """Return the features of the `distance` edits that turn `target` into `text`."""
    edited, original = normalize_text(text), normalize_text(target)
    shorter, longer = sorted((edited, original), key=len)
    changed_words = set(_WORD.findall(edited)) ^ set(_WORD.findall(original))
    only_digits = remove_numbers(edited) == remove_numbers(original)
    longest_changed_word = max(map(len, changed_words), default=0)
    return EditFeatures(
        log_distance=np.log10(max(distance, 1)),
        edited_fraction=distance / len(longer),
        only_digits=only_digits,
        only_short_words=not only_digits and longest_changed_word <= MAX_SHORT_WORD_LENGTH,
        is_affix=longer.startswith(shorter) or longer.endswith(shorter),
        same_length=len(edited) == len(original),
        same_first_character=edited[0] == original[0],
        is_transposition=not only_digits and sorted(edited) == sorted(original),
        changes_format=collapse_runs(mask_text(text)) != collapse_runs(mask_text(target)),
    )
