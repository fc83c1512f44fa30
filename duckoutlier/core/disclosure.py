"""Decides which levels a stored model or an exported query may show in plain text."""

import re
from collections.abc import Sequence
from functools import lru_cache

# A level with fewer rows in its group could single out the people in those rows.
MIN_READABLE_ROW_COUNT = 20
# A label is shorter than this. Longer text is free text about one case.
MAX_LABEL_LENGTH, MAX_LABEL_WORD_COUNT = 40, 4
# If this fraction of a column's levels look like identifiers, the others are identifiers too.
MIN_IDENTIFIER_FRACTION = 0.5
# More levels than this, most of them with a digit, are serial codes such as "u17". Fewer are a
# scale, such as sizes or age bands.
MAX_SCALE_LEVEL_COUNT = 12
# A numeric level of six digits or more is an account or phone number, not a class or a year.
MIN_IDENTIFIER_CODE = 100_000

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_IDENTIFIER_WORD = re.compile(
    r"id|key|uuid|guid|ssn|passport|iban|token|password|ip|url|login|e?mail|(tele)?phone|mobile"
    r"|address|street|(first|last|full|sur|fore|nick|user)?name|note|comment|remark|description"
    r"|message|memo"
)
# These identify a person as the whole name of a column, but not in "customer_segment".
_PERSON_WORD = re.compile(
    r"user|customer|client|patient|employee|person|member|student|author|owner|contact|account"
)
# "country_name" holds categories, though "name" and "customer_name" do not.
_CATEGORY_WORD = re.compile(
    r"product|item|brand|category|type|status|country|state|region|city|store|department"
)
_IDENTIFIER_TEXT = re.compile(
    r"\S@\S|^@\w|://|^www\."  # an e-mail address, a handle or a URL
    r"|(\d[ ().:/-]{0,2}){6}|[^\W\d][_#-]?\d{3}"  # a phone or account number, or a serial code
    r"|\d+\.\d+\.\d+\.\d+|[0-9a-fA-F]{12}"  # an IP address, a UUID or a hash
    r"|^\d+\w? [A-Z]\w* [A-Z]"  # a street address
)
_NAME_PART = re.compile(r"[^\W\d_]+([.'\u2019-][^\W\d_]*)*,?")


@lru_cache(maxsize=1024)
def is_identifier_name(column_name: str) -> bool:
    """Return whether a column's name says that it holds identifiers or free text.

    >>> [is_identifier_name(name) for name in ("customerEmail", "notes", "city_name", "paid")]
    [True, True, False, False]
    """
    words = [word.lower() for word in _WORD.findall(column_name)]
    if len(words) == 2 and words[1] == "name" and _CATEGORY_WORD.fullmatch(words[0]):
        return False
    if len(words) == 1 and _PERSON_WORD.fullmatch(words[0]):
        return True
    return any(
        _IDENTIFIER_WORD.fullmatch(form)
        for word in words
        for form in (word, word.removesuffix("s"))
    )


@lru_cache(maxsize=4096)
def is_identifier_text(text: str) -> bool:
    """Return whether `text` is an identifier or free text by its form alone.

    >>> [is_identifier_text(text) for text in ("ann@example.org", "555-0100", "Very Good")]
    [True, True, False]
    """
    is_long = len(text) > MAX_LABEL_LENGTH or len(text.split()) > MAX_LABEL_WORD_COUNT
    return is_long or bool(_IDENTIFIER_TEXT.search(text))


@lru_cache(maxsize=4096)
def _resembles_full_name(text: str) -> bool:
    """Return True for "Ann Lee", but also for "New York": it counts only for a whole column."""
    words = text.split()
    return (
        len(words) > 1
        and all(map(_NAME_PART.fullmatch, words))
        and words[0][0].isupper()
        and words[-1][0].isupper()
    )


def is_identifier_column(column_name: str, levels: Sequence[str]) -> bool:
    """Return whether a column with these distinct `levels` holds identifiers or free text."""
    if set(levels) <= {"true", "false"}:
        return False  # a boolean such as "has_email"
    if is_identifier_name(column_name):
        return True
    has_many_levels = len(levels) > MAX_SCALE_LEVEL_COUNT
    identifier_count = sum(
        is_identifier_text(level)
        or _resembles_full_name(level)
        or (has_many_levels and any(map(str.isdigit, level)))
        for level in levels
    )
    return identifier_count >= MIN_IDENTIFIER_FRACTION * len(levels)


def find_readable_levels(
    column_name: str, levels: Sequence[str | None], row_counts: Sequence[float]
) -> list[bool]:
    """Return whether each of one group's text levels may be shown.

    Args:
        column_name: The name of the column that has the levels.
        levels: Distinct texts, and None as padding.
        row_counts: The rows of each level, or a lower bound such as its count in a sample.
    """
    pairs = list(zip(levels, row_counts, strict=True))
    if max(row_counts, default=0) < MIN_READABLE_ROW_COUNT:
        return [False] * len(pairs)
    # Both sets are tested: rare labels may outnumber frequent identifiers, and the identifiers may
    # all be rare.
    frequent = [text for text, count in pairs if text and count >= MIN_READABLE_ROW_COUNT]
    observed = [text for text, count in pairs if text and count]
    if is_identifier_column(column_name, frequent) or is_identifier_column(column_name, observed):
        return [False] * len(pairs)
    return [
        text is not None and count >= MIN_READABLE_ROW_COUNT and not is_identifier_text(text)
        for text, count in pairs
    ]
