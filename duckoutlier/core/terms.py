"""A regression's table of coefficients."""

from collections.abc import Sequence
from typing import NamedTuple

from duckoutlier.core.columns import Column, normalize_name
from duckoutlier.core.factors import Factor
from duckoutlier.numerics import Array

TERM_COLUMNS = {
    "term": "VARCHAR",
    "estimate": "DOUBLE",
    "std_error": "DOUBLE",
    "p_value": "DOUBLE",
    "n": "BIGINT",
    "r_squared": "DOUBLE",
    "sigma": "DOUBLE",
}


class CoefficientTable(NamedTuple):
    """A fit that is returned as a table and scores no rows. An undefined value is infinite."""

    estimate: Array
    """Shape (group, term): the intercept, each numeric predictor, and each non-reference level."""
    std_error: Array
    p_value: Array
    r_squared: Array
    sigma: Array
    factors: tuple[Factor, ...]


def list_coefficient_names(predictors: Sequence[Column]) -> list[str]:
    """Return "intercept", with underscores appended until it is unique, and the column names."""
    names = ["intercept", *(column.name for column in predictors)]
    while names[0] in map(normalize_name, names[1:]):
        names[0] += "_"
    return names


def list_term_names(
    predictors: Sequence[Column], levels: Sequence[Sequence[str | None]]
) -> list[str | None]:
    """Return the name of each term in one group, or None where its levels are padding.

    `levels` has the result of `Factor.format_levels` for each factor among the `predictors`.

    >>> predictors = [Column("size", "VARCHAR", is_factor=True), Column("qty", "DOUBLE")]
    >>> list_term_names(predictors, [["L", "M", None]])
    ['intercept', 'size=M', None, 'qty']
    """
    names: list[str | None] = [list_coefficient_names(predictors)[0]]
    factor_levels = iter(levels)
    for column in predictors:
        if column.is_factor:
            for level in next(factor_levels)[1:]:
                names.append(None if level is None else f"{column.name}={level}")
        else:
            names.append(column.name)
    return names
