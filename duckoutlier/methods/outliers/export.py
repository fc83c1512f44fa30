"""Restricting a fit to what plain SQL can compute, for `to_sql`."""

from collections.abc import Sequence

import numpy as np

from duckoutlier.core.columns import Column
from duckoutlier.methods.outliers.categories import MAX_LEVEL_COUNT, CategoryModel
from duckoutlier.methods.outliers.code_columns import CodeColumn
from duckoutlier.methods.outliers.dependencies import Dependency
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.numerics import Array


def restrict_to_sql(fit: OutliersFit, columns: Sequence[Column]) -> tuple[OutliersFit, list[str]]:
    """Return `fit` without the checks of unknown texts, and with shorter vocabularies.

    SQL has no portable edit distance or character classes, and each level is a branch of a CASE.

    Returns:
        The fit, and a description of each check that it lacks.
    """
    omitted_checks = []
    for model in (*fit.categories, *fit.text_columns):
        checks = model.unknown_checks
        if checks is None:
            continue
        is_performed = {
            "typos": checks.targets.astype(bool).any(),
            "formats": checks.format_margins.any(),
            "placeholders": checks.placeholder_margin.any(),
        }
        if names := [name for name, is_used in is_performed.items() if is_used]:
            name = columns[model.column_index].name
            omitted_checks.append(f'"{name}": {", ".join(names)} that the fit has not seen')
    listed_columns: list[CategoryModel | CodeColumn] = [
        *fit.categories,
        *fit.text_columns,
        *fit.code_columns,
    ]
    omitted_checks += [
        f'"{columns[model.column_index].name}": all but its {MAX_LEVEL_COUNT} most frequent values'
        for model in listed_columns
        if model.vocabulary[:, MAX_LEVEL_COUNT:].astype(bool).any()
    ]
    restricted = fit._replace(
        categories=tuple(map(_restrict_text_column, fit.categories)),
        text_columns=tuple(map(_restrict_text_column, fit.text_columns)),
        code_columns=tuple(
            column._replace(
                vocabulary=column.vocabulary[:, :MAX_LEVEL_COUNT],
                margins=_shorten_table(column.margins),
            )
            for column in fit.code_columns
        ),
        dependencies=tuple(map(_restrict_dependency, fit.dependencies)),
    )
    return restricted, omitted_checks


def _shorten_table(table: Array) -> Array:
    return table[..., : MAX_LEVEL_COUNT + 1]


def _restrict_text_column(model: CategoryModel) -> CategoryModel:
    if model.margins is None:
        return model
    return model._replace(
        vocabulary=model.vocabulary[:, :MAX_LEVEL_COUNT],
        is_flagged=_shorten_table(model.is_flagged),
        margins=_shorten_table(model.margins),
        unknown_checks=None,
    )


def _restrict_dependency(dependency: Dependency) -> Dependency:
    expected_levels = _shorten_table(dependency.expected_levels)
    margins = np.where(expected_levels < MAX_LEVEL_COUNT, _shorten_table(dependency.margins), 0)
    return dependency._replace(expected_levels=expected_levels, margins=margins)
