"""Recognizing the words that are entered in place of a value that is not known."""

from collections.abc import Sequence

import numpy as np

from duckoutlier.numerics import Array

# "NA", "TBA", "none" and "other" are omitted, since they are often real values.
_WORDS = (
    *("n/a", "#n/a", "n.a.", "null", "(null)", "nan", "undefined", "#value!", "#ref!", "(blank)"),
    *("unknown", "missing", "not available", "not known", "no data", "tbd", "todo"),
    *("dummy", "placeholder", "asdf", "qwerty", "zzz", "?", "??", "--"),
)
# One of these, repeated at least three times, is a placeholder too.
_FILLERS = "x?*#-_."
MAX_LENGTH = 16

_PLACEHOLDERS = frozenset(
    [*_WORDS, *(filler * count for filler in _FILLERS for count in range(3, MAX_LENGTH))]
)


def find_placeholders(texts: Sequence[str]) -> Array:
    """Return the mask of the `texts` that are placeholders, in any letter case.

    >>> find_placeholders(["Unknown", "XXXX", "Namibia", "NA"]).tolist()
    [True, True, False, False]
    """
    is_placeholder = np.zeros(len(texts), bool)
    lengths = np.fromiter(map(len, texts), np.intp, len(texts))
    short = np.flatnonzero(lengths <= MAX_LENGTH)
    words = map(str.strip, map(str.lower, map(texts.__getitem__, short.tolist())))
    is_placeholder[short] = np.fromiter(map(_PLACEHOLDERS.__contains__, words), bool, len(short))
    return is_placeholder
