"""A text's format, at four levels of detail.

Its mask has 9 for each digit, A for each capital and a for any other letter. Its shape is the mask
with each run collapsed, and with a name of several capitalized words as one. Its transitions are
the pairs of neighboring characters in the shape. Its tokens are the shape's runs of letters and
digits, of which the first is marked.

>>> mask_text("Ave 12")
'Aaa 99'
>>> list_format_keys("Aaa 99")
(('=Aaa 99',), ('~Aa 9',), ('+^A', '+Aa', '+a ', '+ 9', '+9$'), ('#^Aa', '#9'))
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise

FORMAT_LEVELS = ("mask", "shape", "transition", "token")
# Most columns have far fewer distinct masks than this.
_MAX_CACHED_MASKS = 1 << 14
_SEPARATOR = "\0"
_TOKEN = re.compile(r"\^?[Aa9]+|\^")
_CAPITALIZED_WORDS = re.compile(r"\bAa(?: Aa)+\b")
_REPEATS = re.compile(r"(?<=A)A+|(?<=a)a+|(?<=9)9+")


class _CharacterClasses(dict[int, str]):
    """The table for `str.translate`, which grows as characters occur."""

    def __missing__(self, code_point: int) -> str:
        character = chr(code_point)
        if character.isdigit():
            character = "9"
        elif character.isalpha():
            character = "A" if character.isupper() else "a"
        self[code_point] = character
        return character


_CLASSES = _CharacterClasses()


def mask_text(text: str) -> str:
    return text.translate(_CLASSES)


def mask_texts(texts: Sequence[str]) -> list[str]:
    """Apply `mask_text` to each text. One long string translates several times as fast."""
    masks = mask_text(_SEPARATOR.join(texts)).split(_SEPARATOR)
    return masks if len(masks) == len(texts) else list(map(mask_text, texts))


@lru_cache(maxsize=_MAX_CACHED_MASKS)
def collapse_runs(mask: str) -> str:
    return _REPEATS.sub("", mask)


@lru_cache(maxsize=_MAX_CACHED_MASKS)
def list_format_keys(mask: str) -> tuple[tuple[str, ...], ...]:
    """Return the keys of `mask` for each of `FORMAT_LEVELS`. A key's first character is that of its
    level. A text conforms to a level if all its keys are accepted."""
    shape = _CAPITALIZED_WORDS.sub("Aa", collapse_runs(mask))
    return (f"={mask}",), (f"~{shape}",), _list_transitions(shape), _list_tokens(shape)


@lru_cache(maxsize=_MAX_CACHED_MASKS)
def _list_transitions(shape: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(f"+{first}{second}" for first, second in pairwise(f"^{shape}$")))


@lru_cache(maxsize=_MAX_CACHED_MASKS)
def _list_tokens(shape: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(f"#{token}" for token in _TOKEN.findall(f"^{shape}")))
