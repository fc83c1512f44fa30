"""Human-readable summaries for stored models.

Each function takes the arrays of a single group, without the group axis.
"""

from collections.abc import Sequence

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.core.factors import Factor
from duckoutlier.core.method import Summary
from duckoutlier.core.terms import list_term_names
from duckoutlier.numerics import Array


def key_by_column_name(columns: Sequence[Column | None], *arrays: Array) -> Summary:
    """Map each column's name to its element of `arrays`. Columns that are None are skipped.

    With several arrays, a column's value is the vector of its elements.
    """
    values = arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1)
    return {column.name: value for column, value in zip(columns, values, strict=False) if column}


def list_design_columns(
    columns: Sequence[Column], factors: Sequence[Factor]
) -> list[Column | None]:
    """Return the columns of the design matrix, with None for each dummy that is only padding."""
    level_names = [
        Factor(factor.column_index, factor.levels[None], factor.row_counts[None]).format_levels(0)
        for factor in factors
    ]
    names = list_term_names(columns, level_names)[1:]  # The first term is the intercept.
    return [Column(name, "DOUBLE") if name else None for name in names]


def describe_equation(
    columns: Sequence[Column | None], response_index: int, weights: Array, center: Array
) -> Summary:
    """Describe the regression whose residual is `weights @ (x - center)`."""
    response = columns[response_index]
    assert response is not None
    slopes = key_by_column_name(columns, 0 - weights)  # Unary minus would turn 0.0 into -0.0.
    del slopes[response.name]
    return {"response": response.name, "intercept": weights @ center, "coefficients": slopes}


def describe_regression(
    columns: Sequence[Column], factors: Sequence[Factor], weights: Array, center: Array
) -> Summary:
    """Describe the regression of the last column on the design matrix.

    The intercept is omitted if a reference level has only one row, because it could then disclose
    that row's response.
    """
    description = describe_equation(list_design_columns(columns, factors), -1, weights, center)
    if any(factor.row_counts[0] == 1 for factor in factors):
        del description["intercept"]
    return description
