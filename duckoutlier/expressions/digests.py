"""Digests, which stand in for the levels that a stored model must match but may not show.

A digest only keeps a value from being read: whoever can guess the value can confirm the guess.

>>> digest = digest_text("gout", "0123abcd")
>>> digest[:18], find_salt(digest), find_salt("gout")
('$md5$0123abcd$9fde', '0123abcd', None)
"""

import hashlib
import json
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from duckoutlier.expressions.nodes import Expression, clip, floor
from duckoutlier.numerics import Array

_SALT_LENGTH = 8
# Every batch of rows looks up the same rare levels again. This many digests take about 8 MB.
_MAX_CACHED_DIGESTS = 1 << 15
_DIGEST = re.compile(rf"\$md5\$([0-9a-f]{{{_SALT_LENGTH}}})\$[0-9a-f]{{32}}")

# A number is hashed as digits of 10 bits times multipliers of 40 bits. The sum of six such products
# is below 2^53, so it is exact in a DOUBLE and every engine gets the same digest.
_DIGIT_BASE, _MODULUS, _MAX_EXACT_INTEGER = 2.0**10, 2.0**40, 2.0**53
# Arbitrary odd numbers below _MODULUS. They are part of the file format.
_MULTIPLIERS = (679535556991, 455432628211, 804898369007, 259559736439, 710003418853, 348125904637)


def derive_salt(names: Sequence[str]) -> str:
    """Return a salt that depends on `names` alone, so that a refit writes the same model.

    All groups of a fit share it: with a salt for each group, every text would be hashed once
    for each group.
    """
    return hashlib.blake2b(json.dumps(list(names)).encode()).hexdigest()[:_SALT_LENGTH]


def format_prefix(salt: str) -> str:
    """Return the part of a digest that precedes the hexadecimal hash."""
    return f"$md5${salt}$"


@lru_cache(maxsize=_MAX_CACHED_DIGESTS)
def digest_text(text: str, salt: str) -> str:
    """Return the vocabulary entry that matches `text`. MD5 is the hash that every dialect has."""
    hashed = hashlib.md5((salt + text).encode(), usedforsecurity=False)
    return format_prefix(salt) + hashed.hexdigest()


def digest_texts(texts: Array, salt: str) -> Array:
    """Apply `digest_text` to an array of texts. None stays None."""
    digests = [None if text is None else digest_text(text, salt) for text in texts.flat]
    return np.array(digests, object).reshape(texts.shape)


def find_salt(entry: str | None) -> str | None:
    """Return the salt of a vocabulary entry, or None if the entry is not a digest."""
    match = _DIGEST.fullmatch(entry) if entry else None
    return match[1] if match else None


def collect_salts(entries: Iterable[str | None]) -> list[str]:
    """Return the distinct salts of the digests among `entries`, sorted."""
    return sorted({salt for entry in set(entries) if (salt := find_salt(entry))})


def digest_number(x: Expression) -> Expression:
    """Return a multiplicative hash of `x` in [0, 2^40).

    It is arithmetic, since the dialects do not format numbers alike and so cannot hash them as
    text. Two integers collide with a probability of about 1e-12.
    """
    remaining = clip(x, -_MAX_EXACT_INTEGER, _MAX_EXACT_INTEGER)
    terms = []
    for multiplier in _MULTIPLIERS:
        quotient = floor(remaining * (1 / _DIGIT_BASE))
        terms.append((remaining - quotient * _DIGIT_BASE) * multiplier)
        remaining = quotient
    total = sum(terms[1:], terms[0])
    return total - floor(total / _MODULUS) * _MODULUS
