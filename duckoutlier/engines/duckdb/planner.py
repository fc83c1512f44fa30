"""Translating a call of a function that fits a method into the SQL statement that answers it."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from duckoutlier.core.column_selection import select_method_columns
from duckoutlier.core.coverage import (
    COVERAGE_COLUMNS,
    describe_unused_columns,
    list_unfitted_coverage,
    serialize_coverage,
)
from duckoutlier.core.fit_spec import parse_fit_request, parse_prefix
from duckoutlier.core.method import ACCEPTANCE_OPTIONS, Method
from duckoutlier.core.terms import TERM_COLUMNS
from duckoutlier.engines.duckdb import apply
from duckoutlier.engines.duckdb.binding import BoundCall
from duckoutlier.engines.duckdb.fit import add_group_fits
from duckoutlier.engines.duckdb.in_memory import fit_in_place
from duckoutlier.engines.duckdb.padding import select_sorted_models
from duckoutlier.engines.duckdb.score import ScoringQuery
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.sql.fits import FitTask
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_ascending, write_case
from duckoutlier.errors import InputError
from duckoutlier.explanations.views import (
    CELLS_VIEW,
    REPAIR_VIEW,
    CellView,
    RepairPolicy,
    select_fit_options,
)
from duckoutlier.methods import get_method
from duckoutlier.methods.column_listing import COLUMN_LISTING
from duckoutlier.methods.outliers import OUTLIERS
from duckoutlier.methods.regression.coefficients import COEFFICIENTS, normalize_estimator_option
from duckoutlier.models.table import MODEL_COLUMNS

FINDINGS_FUNCTION = "duckoutlier_findings"
"""The name of the internal table function that the command line calls."""


class _FitPlan:
    """The fit that a call requests, and the query that is being built for it."""

    def __init__(self, method: Method, call: BoundCall, options: Mapping[str, Any]) -> None:
        (source,) = call.sources
        self.builder = QueryBuilder()
        self.spec, selected, self.prefix = parse_fit_request(method, source.columns, options)
        self.table = DuckTable(
            self.builder, source, call.settings, selected.used_indices, selected.key_indices
        )
        if selected.error_message:
            raise InputError(selected.error_message)
        self.table.enable_key_hashes(self.spec, selected.identifying_indices, source.max_row_count)

    def add_fits(self, task: FitTask) -> str:
        """Return a FROM item with each group's fit. Without `group_by`, a failed fit raises."""
        fit_check = (
            "TRUE"
            if self.table.key_aliases
            else write_case("problem IS NULL", "TRUE", "error(problem)")
        )
        return add_group_fits(self.builder, self.table, task, fit_check)

    def build_scoring_query(self) -> ScoringQuery:
        task = FitTask(self.spec)
        stage = task.build_stage(self.spec.empty_scoring)
        return ScoringQuery(self.builder, self.table, self.add_fits(task), stage, self.prefix)


def _select_by_group(
    table: DuckTable,
    fits: str,
    result_columns: Mapping[str, str],
    prefix: str,
    order_within_group: Sequence[str],
) -> str:
    """Return the SELECT of the group keys and `result_columns`, sorted by group.

    Args:
        fits: A subquery over the groups' fits, without an alias.
        result_columns: SQL over `fits`, by the result column's name without `prefix`.
        order_within_group: The columns of `fits` that order the rows of one group.
    """
    select_list = table.write_group_result_columns(result_columns, prefix)
    sort_keys = [f"fits.{name}" for name in (*table.key_aliases, *order_within_group)]
    order_by = f" ORDER BY {write_ascending(*sort_keys)}" if sort_keys else ""
    return f"SELECT {select_list} FROM {fits} AS fits{order_by}"


def write_detector_query(method: Method, call: BoundCall, include_cells: bool = False) -> str:
    """Return the statement of a detector. `include_cells` is as in `ScoringQuery.select_flags`."""
    # After an in-place fit, DuckDB scans a file's rows on one thread. That is only fast enough for
    # a score that SQL computes, which requires a fit of fixed shape.
    if method.has_fixed_shape:
        query = fit_in_place(call.sources[0], call.settings, method, call.arguments)
        if query is not None:
            return query.select_flags(include_cells)
    plan = _FitPlan(method, call, call.arguments)
    query = plan.build_scoring_query()
    if plan.spec.empty_scoring.explanation is None:
        return query.select_statistics(plan.spec.empty_scoring)
    return query.exclude_accepted_cells(call).select_flags(include_cells)


def write_findings_query(call: BoundCall) -> str:
    """Return the statement that computes a result and the details of its cells from one fit.

    The details are a detector's suspect cells, or the numbers of cells that a repair changes.
    """
    options = dict(call.arguments)
    method = get_method(options.pop("method"), include_all_functions=True)
    method.check_argument_names(options)
    call = call._replace(arguments=options)
    if method.name == REPAIR_VIEW.name:
        return write_view_query(REPAIR_VIEW, OUTLIERS, call, include_counts=True)
    return write_detector_query(method, call, include_cells=True)


def write_view_query(
    cell_view: CellView, method: Method, call: BoundCall, include_counts: bool = False
) -> str:
    """Return the statement of `outlier_cells` or `outlier_repair`.

    It fits `method`, unless the call names stored `models`. `include_counts` is as in
    `cell_views.select_repairs`.
    """
    policy = RepairPolicy.from_arguments(call.sources[0].columns, call.arguments)
    fit_options = select_fit_options(method, call.arguments)
    if call.arguments["models"] is None:
        query = _FitPlan(method, call, fit_options).build_scoring_query()
    else:
        query = apply.build_apply_scoring(call)
    query = query.exclude_accepted_cells(call)
    if cell_view is CELLS_VIEW:
        return query.select_cells()
    return query.select_repairs(policy, include_counts)


def write_columns_query(call: BoundCall) -> str:
    """Return the statement of `outlier_columns`, with a row for each group and source column."""
    source = call.sources[0]
    options = select_fit_options(OUTLIERS, call.arguments)
    if call.arguments["models"] is not None:
        builder = QueryBuilder()
        table, fits = apply.add_model_coverage(builder, call)
        return builder.build_query(_select_coverage(table, fits, parse_prefix(options)))

    selection = select_method_columns(COLUMN_LISTING, source.columns, options)
    notes = describe_unused_columns(COLUMN_LISTING, source.columns, options, selection)
    unfitted = list_unfitted_coverage(source.columns, notes)
    unfitted_sql = quote_string(serialize_coverage(unfitted))
    if not (selection.used_indices or selection.key_indices):
        table = DuckTable(QueryBuilder(), source, call.settings, (), ())
        return _select_coverage(
            table, f"(SELECT {unfitted_sql} AS coverage)", parse_prefix(options)
        )

    plan = _FitPlan(COLUMN_LISTING, call, options)
    task = FitTask(plan.spec, unfitted_coverage=unfitted)
    fits = add_group_fits(plan.builder, plan.table, task, "TRUE")
    if not selection.key_indices:  # An empty source has no fit, and its columns are still listed.
        fits = f"(SELECT coalesce(max(coverage), {unfitted_sql}) AS coverage FROM {fits})"
    return plan.builder.build_query(_select_coverage(plan.table, fits, plan.prefix))


def _select_coverage(table: DuckTable, fits: str, prefix: str) -> str:
    """Return the SELECT that unnests the column `coverage` of the FROM item `fits`."""
    list_type = quote_string(json.dumps([COVERAGE_COLUMNS]))
    lists = f"(SELECT *, from_json(coverage, {list_type}) AS entries FROM {fits})"
    entry_columns = "unnest(entries) AS entry, generate_subscripts(entries, 1) AS entry_number"
    result_columns = {name: f"fits.entry.{name}" for name in COVERAGE_COLUMNS}
    rows = f"(SELECT *, {entry_columns} FROM {lists})"
    return _select_by_group(table, rows, result_columns, prefix, ["entry_number"])


def write_fit_query(call: BoundCall) -> str:
    """Return the statement of `outlier_fit`, which has a row for each group's model."""
    options = dict(call.arguments)
    method = get_method(str(options.pop("method") or "auto"))
    method.require_storable()
    for name in ACCEPTANCE_OPTIONS:
        if options[name] is not None:
            raise InputError(
                f"{name} does not change a fit, and is not stored. "
                "Pass it to outlier_apply, outlier_cells or outlier_repair"
            )
    plan = _FitPlan(method, call, options)
    fits = plan.add_fits(FitTask(plan.spec, stored_group_by=plan.table.key_names))
    column_names = join_commas(quote_string(column.name) for column in plan.spec.columns)
    values = [
        quote_string(method.public_name),
        f"[{column_names}]",
        "n_rows",
        "cutoff",
        "model::JSON",
    ]
    result_columns = dict(zip(MODEL_COLUMNS, values, strict=True))
    select_list = plan.table.write_group_result_columns(result_columns, plan.prefix)
    models = select_sorted_models(f"SELECT * FROM {fits}", plan.table.key_aliases)
    return plan.builder.build_query(f"SELECT {select_list} FROM ({models})")


def write_coefficients_query(call: BoundCall) -> str:
    """Return the statement of `regression_coefficients`, with a row for each group and term."""
    plan = _FitPlan(COEFFICIENTS, call, normalize_estimator_option(call.arguments))
    fits = plan.add_fits(FitTask(plan.spec))
    term_columns = "unnest(terms) AS term, generate_subscripts(terms, 1) AS term_number"
    result_columns = {name: f"fits.term.{name}" for name in TERM_COLUMNS}
    terms = f"(SELECT *, {term_columns} FROM {fits})"
    return plan.builder.build_query(
        _select_by_group(plan.table, terms, result_columns, plan.prefix, ["term_number"])
    )
