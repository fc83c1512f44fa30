"""The package's exception types, and helpers that format their messages."""

import re
from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The data or the options cannot be used. The message names the cause."""


class MethodError(RuntimeError):
    """A method breaks a rule of the engines. This is its author's mistake, not the user's."""


def strip_error_prefix(error: Exception) -> str:
    """Return the message of `error` without DuckDB's prefix, such as "Binder Error: "."""
    return re.sub(r"^[A-Za-z ]+ Error: ", "", str(error))


def format_suggestion(name: str, choices: Iterable[str]) -> str:
    """Return a sentence that suggests the choice closest to `name`, or "" if there are none.

    >>> format_suggestion("prise", ["qty", "Price"])
    ' Did you mean "Price"?'
    """
    choices_by_lowercase = {choice.lower(): choice for choice in choices}
    matches = get_close_matches(name.lower(), choices_by_lowercase, n=1, cutoff=0)
    return f' Did you mean "{choices_by_lowercase[matches[0]]}"?' if matches else ""


def format_count(count: float, noun: str) -> str:
    """Format `count` with the singular or plural of `noun`.

    >>> format_count(1, "row"), format_count(1200, "row")
    ('1 row', '1,200 rows')
    """
    return f"{count:,.0f} {noun}{'' if count == 1 else 's'}"
