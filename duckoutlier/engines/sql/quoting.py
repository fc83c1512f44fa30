"""Quoting of identifiers and literals, and small SQL fragments.

Names and values that come from the user must enter SQL only through these functions.
"""

import math
from collections.abc import Iterable


def quote_identifier(name: str) -> str:
    """Return `name` as a quoted SQL identifier.

    >>> print(quote_identifier('a "b"'))
    "a ""b\"""
    """
    return '"' + name.replace('"', '""') + '"'


def quote_string(text: str) -> str:
    """Return `text` as a SQL string literal."""
    return "'" + text.replace("'", "''") + "'"


def write_number(value: float) -> str:
    """Return `value` as a DOUBLE literal, or as a BOOLEAN literal if it is a bool.

    A finite number always gets an exponent, because DuckDB would parse 0.1 as a DECIMAL.

    >>> write_number(0.1), write_number(-2), write_number(True)
    ('0.1e0', '(-2.0e0)', 'TRUE')
    >>> write_number(math.inf)
    "CAST('Infinity' AS DOUBLE)"
    """
    if isinstance(value, bool):
        return str(value).upper()
    if math.isnan(value):
        return "CAST('NaN' AS DOUBLE)"
    if math.isinf(value):
        return "CAST('Infinity' AS DOUBLE)" if value > 0 else "CAST('-Infinity' AS DOUBLE)"
    literal = repr(float(value))
    if "e" not in literal:
        literal += "e0"
    return f"({literal})" if literal.startswith("-") else literal


def write_case(condition: str, then: str, otherwise: str = "NULL") -> str:
    """Return a CASE expression with one condition."""
    return f"CASE WHEN {condition} THEN {then} ELSE {otherwise} END"


def write_ascending(*sort_keys: str) -> str:
    """Return an ORDER BY list with an explicit direction, independent of the settings."""
    return join_commas(f"{sort_key} ASC NULLS LAST" for sort_key in sort_keys)


def join_commas(*parts: str | Iterable[str]) -> str:
    """Join strings, and the items of iterables of strings, with commas.

    >>> join_commas("a", ["b", "c"], [])
    'a, b, c'
    """
    items: list[str] = []
    for part in parts:
        if isinstance(part, str):
            items.append(part)
        else:
            items.extend(part)
    return ", ".join(items)


INFINITY = write_number(math.inf)
NAN = write_number(math.nan)
