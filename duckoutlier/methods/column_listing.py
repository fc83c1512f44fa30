"""`outlier_columns`: fits `outliers`, and lists the role and the checks of each source column."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any, NamedTuple

from duckoutlier.core import tree_utils
from duckoutlier.core.coverage import ColumnCoverage
from duckoutlier.core.fit_context import Aggregate, FitContext
from duckoutlier.core.fit_spec import FitBatch, FitSpec
from duckoutlier.errors import InputError
from duckoutlier.methods.outliers import OUTLIERS
from duckoutlier.methods.outliers.coverage import describe_coverage
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.numerics import Array


class CountedFit(NamedTuple):
    detector: OutliersFit
    value_counts: Array
    """(group, column): the number of cells that have a value, among all rows."""


def _fit_and_count(context: FitContext, **options: Any) -> CountedFit:
    detector = OUTLIERS.fit(context, **options)
    (value_counts,) = context.compute_aggregates((Aggregate.SUM, context.row.is_present))
    return CountedFit(detector, value_counts)


COLUMN_LISTING = replace(
    OUTLIERS,
    name="outlier_columns",
    alias="columns",
    description="A row for each column: its role, its checks, or why it is not checked.",
    fit=_fit_and_count,
    score_row=lambda row, fit: OUTLIERS.score_row(row, fit.detector),
    naming_options=("models",),
    unstorable_reason="it describes a fit. Fit 'auto', and pass the result as models",
)


def list_group_coverage(
    spec: FitSpec, batch: FitBatch, unfitted: Sequence[ColumnCoverage]
) -> list[list[ColumnCoverage]]:
    """Return the coverage of all source columns, for each group of `batch`.

    Args:
        spec: That of `outlier_columns`, or of stored models with the source's columns.
        batch: Its fits.
        unfitted: An entry for each source column. Those that the fit does not read are kept.
    """
    if spec.method.name not in (COLUMN_LISTING.name, OUTLIERS.name):
        raise InputError(
            f"outlier_columns describes models of 'auto', not of '{spec.method.public_name}'"
        )
    coverage_by_group = []
    for group, error_message in enumerate(batch.error_messages):
        if error_message:
            fitted = [ColumnCoverage(column.name, note=error_message) for column in spec.columns]
        else:
            fit = tree_utils.map_structures(itemgetter((group, ...)), batch.fit)
            fitted = _describe_fit(spec, fit)
        fitted_by_name = {entry.column_name: entry for entry in fitted}
        coverage_by_group.append([fitted_by_name.get(e.column_name, e) for e in unfitted])
    return coverage_by_group


def _describe_fit(spec: FitSpec, fit: CountedFit | OutliersFit) -> list[ColumnCoverage]:
    if isinstance(fit, OutliersFit):
        return describe_coverage(fit, spec.columns)
    coverage = describe_coverage(fit.detector, spec.columns)
    return [
        entry if value_count else entry._replace(checks=(), note="all NULL")
        for entry, value_count in zip(coverage, fit.value_counts.tolist(), strict=True)
    ]
