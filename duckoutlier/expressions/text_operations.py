"""The operations that read a cell's text. Python computes them once for each distinct cell.

Both numpy's evaluator and the compiled interpreter take their results from here.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from itertools import compress, pairwise, repeat

import numpy as np

from duckoutlier.expressions.digests import collect_salts, digest_text, find_salt
from duckoutlier.expressions.nodes import Expression, InspectedText
from duckoutlier.numerics import Array
from duckoutlier.numerics.ordering import find_distinct_integers
from duckoutlier.texts.edits import describe_edit, find_similar_pairs, guess_originals
from duckoutlier.texts.formats import list_format_keys, mask_texts
from duckoutlier.texts.placeholders import find_placeholders

# A query without groups has up to three vocabularies for each text column.
_MAX_CACHED_VOCABULARIES = 256
# From here on, a DOUBLE does not hold every integer.
MAX_CODE = 2.0**53


class Vocabulary:
    """One group's texts, digests of texts, and None as padding.

    >>> vocabulary = Vocabulary(("flu", None, digest_text("gout", "0123abcd")))
    >>> vocabulary.find_indices(["gout", "cold", "flu"]).tolist()
    [2, -1, 0]
    """

    def __init__(self, entries: tuple[str | None, ...]) -> None:
        self.entries = entries
        # Of two equal entries, the first wins, as it does in a SQL CASE.
        self._indices = dict(zip(reversed(entries), reversed(range(len(entries))), strict=True))
        self._indices.pop(None, None)
        self.salts = collect_salts(entries)

    def __len__(self) -> int:
        return len(self._indices)

    @cached_property
    def readable_texts(self) -> list[str]:
        """The entries, with an empty text for each digest and for the padding."""
        return ["" if entry is None or find_salt(entry) else entry for entry in self.entries]

    def find_indices(self, texts: Sequence[str]) -> Array:
        """Return the index of each text, or -1."""
        indices = np.fromiter(map(self._indices.get, texts, repeat(-1)), np.intp, len(texts))
        for salt in self.salts:
            unmatched = np.flatnonzero(indices < 0)
            unmatched_texts = list(map(texts.__getitem__, unmatched.tolist()))
            digests = map(digest_text, unmatched_texts, repeat(salt))
            indices[unmatched] = list(map(self._indices.get, digests, repeat(-1)))
        return indices


_get_vocabulary = lru_cache(maxsize=_MAX_CACHED_VOCABULARIES)(Vocabulary)


def index_vocabularies(entries: Array) -> list[Vocabulary]:
    """Return each group's vocabulary, given the `entries` as (group, level)."""
    return list(map(_get_vocabulary, map(tuple, entries.tolist())))


def _inspect_texts(
    texts: Sequence[str], vocabulary: Vocabulary, targets: Vocabulary, formats: Vocabulary
) -> Array:
    """Return the fields of `InspectedText` as (text, element)."""
    results = np.zeros((len(texts), InspectedText.WIDTH))
    results[:, InspectedText.LEVEL] = vocabulary.find_indices(texts)
    results[:, InspectedText.TARGET] = -1
    is_unknown = results[:, InspectedText.LEVEL] < 0
    rows = np.flatnonzero(is_unknown)
    if not len(rows):
        return results

    texts = list(compress(texts, is_unknown.tolist()))
    results[rows, InspectedText.IS_PLACEHOLDER] = find_placeholders(texts)
    if formats:
        results[rows, InspectedText.BREAKS_FORMAT] = _find_broken_formats(texts, formats)
    if targets:
        for index, (distance, target, target_text) in _find_nearest(texts, targets).items():
            edit = describe_edit(texts[index], target_text, distance)
            results[rows[index], InspectedText.TARGET :] = target, distance, *edit
    return results


def _find_nearest(texts: Sequence[str], targets: Vocabulary) -> dict[int, tuple[int, int, str]]:
    """Return, by the index of a text, the distance, index and text of its nearest target."""
    pairs = (side.tolist() for side in find_similar_pairs(texts, targets.readable_texts))
    matches = [
        (index, (distance, target, targets.readable_texts[target]))
        for index, target, distance in zip(*pairs, strict=True)
    ]
    if targets.salts:
        for index, text in enumerate(texts):
            matches += [(index, match) for match in _guess_hidden_targets(text, targets)]
    # The last match of a text stays, which is the nearest.
    return dict(sorted(matches, reverse=True))


@lru_cache(maxsize=1 << 12)
def _guess_hidden_targets(text: str, targets: Vocabulary) -> list[tuple[int, int, str]]:
    """A digest has no edit distance, but it confirms a guess."""
    guesses = guess_originals(text)
    found = zip(guesses, targets.find_indices(list(guesses)).tolist(), strict=True)
    return [(guesses[guess], target, guess) for guess, target in found if target >= 0]


def _find_broken_formats(texts: Sequence[str], formats: Vocabulary) -> Array:
    """Return, as (text, format level), whether a text has a key that is not among `formats`."""
    masks = mask_texts(texts)
    codes = {mask: code for code, mask in enumerate(set(masks))}
    is_broken = np.array([_check_mask(mask, formats) for mask in codes])
    return is_broken[np.fromiter(map(codes.__getitem__, masks), np.intp, len(masks))]


@lru_cache(maxsize=1 << 14)
def _check_mask(mask: str, formats: Vocabulary) -> tuple[bool, ...]:
    is_blank = not mask.strip()
    return tuple(
        not is_blank and formats.find_indices(keys).min() < 0 for keys in list_format_keys(mask)
    )


def format_codes(numbers: Array) -> list[str]:
    """Return the text under which a vocabulary lists each of the integer `numbers`."""
    return list(map(str, numbers.astype(np.int64).tolist()))


def is_code(numbers: Array) -> Array:
    """Return the mask of the `numbers` that a vocabulary can list."""
    return (numbers == np.floor(numbers)) & (np.abs(numbers) < MAX_CODE)


_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "level": lambda texts, vocabulary: vocabulary.find_indices(texts),
    "code_level": lambda texts, vocabulary: vocabulary.find_indices(texts),
    "inspect": _inspect_texts,
}
TEXT_OPERATIONS = tuple(_FUNCTIONS)


def compute_text_operation(
    node: Expression,
    vocabularies: Sequence[Sequence[Vocabulary]],
    cells: Array,
    row_counts: Array,
    texts: Sequence[str] | Array,
) -> Array:
    """Return the values of one of the `TEXT_OPERATIONS` as (element, row).

    Args:
        vocabularies: For each of the node's arguments, each group's vocabulary.
        cells: The node's column, sorted by group. A text cell is an index into `texts`.
        row_counts: The number of cells in each group.
    """
    is_numeric = node.op == "code_level"
    is_readable = is_code(cells) if is_numeric else ~np.isnan(cells)
    missing_result = InspectedText.MISSING if node.op == "inspect" else (-1.0,)
    tables = [np.array([missing_result])]
    table_rows = np.zeros(len(cells), np.intp)
    table_length = 1
    for group, (start, end) in enumerate(pairwise([0, *row_counts.cumsum().tolist()])):
        rows = start + np.flatnonzero(is_readable[start:end])
        distinct, indices = find_distinct_integers(cells[rows].astype(np.int64))
        group_texts = (
            format_codes(distinct)
            if is_numeric
            else list(map(texts.__getitem__, distinct.tolist()))
        )
        arguments = (argument[group] for argument in vocabularies)
        results = _FUNCTIONS[node.op](group_texts, *arguments)
        tables.append(results.reshape(len(distinct), len(missing_result)))
        table_rows[rows] = table_length + indices
        table_length += len(distinct)
    return np.concatenate(tables).T.take(table_rows, axis=1)
