"""The final part of a query: every source row, with the columns computed from its group's fit.

A row's score and reason are expressions over only that row and its fit, so they depend neither on
the scan order nor on the filters that a database pushes into the scan.
"""

from collections.abc import Mapping, Sequence

from duckoutlier.core.columns import check_names_unused
from duckoutlier.core.method import DETECTOR_COLUMNS
from duckoutlier.core.scoring import ScoringExpressions
from duckoutlier.core.terms import list_coefficient_names
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import (
    NAN,
    join_commas,
    quote_identifier,
    quote_string,
    write_ascending,
    write_case,
)
from duckoutlier.engines.sql.stage import StageRenderer
from duckoutlier.engines.sql.table import SourceTable
from duckoutlier.expressions.nodes import Expression
from duckoutlier.models.table import UNSEEN_GROUP_MESSAGE

IS_FLAGGED = "score > cutoff"
_IS_FLAGGED_OR_UNSCORED = "NOT coalesce(score <= cutoff, FALSE)"


def add_scores(
    builder: QueryBuilder,
    table: SourceTable,
    fits_from: str,
    stage_renderer: StageRenderer,
    *extra_columns: str,
    fit_columns: Sequence[str] = (),
) -> str:
    """Return a FROM item with each row, the columns of its fit, and its `score`.

    All CTEs of `builder` are enclosed in it, and are out of scope afterwards.

    Args:
        fits_from: A FROM item with the keys and `FIT_COLUMNS` of each group.
        stage_renderer: That of a stage whose only expression is the score.
        extra_columns: As `SourceTable.write_rows` takes them.
        fit_columns: Further projections, which are computed once for each group.
    """
    stage = stage_renderer.stage
    (score,) = stage_renderer.renderer.render_elements(stage.expressions[0])
    score = write_case(_write_is_fitted(table), table.choose_score(score))
    if stage.udf_expressions:
        # Otherwise a filter on the flag would call the UDF a second time.
        score = table.add_optimization_barrier(score)
    fit_columns = [*table.fit_columns, *fit_columns]
    rows = _join_fits(builder, table, fits_from, stage_renderer, fit_columns, extra_columns)
    # With the CTEs around the final SELECT, DuckDB 1.5 would compute the reason even if unselected.
    return builder.enclose_ctes(
        builder.make_subquery("scored", f"SELECT *, {score} AS score FROM {rows}")
    )


def select_flags(
    table: SourceTable,
    scored_from: str,
    prefix: str,
    extra_columns: Sequence[str] = (),
    reason: str | None = None,
) -> str:
    """Return the SELECT of a detector's result, given the FROM item of `add_scores`.

    Args:
        reason: SQL for each row's reason, if the query has it already.
    """
    added_columns = build_score_columns("score", "cutoff", reason or write_reason(table))
    select_sql = select_result(table, added_columns, prefix, scored_from, extra_columns)
    return restore_order(table, select_sql, scored_from)


def write_reason(table: SourceTable, flagged_reason: str | None = None) -> str:
    """Return SQL for the reason of a row of `add_scores`.

    Args:
        flagged_reason: SQL for the reason of a flagged row, if the query has it already.
    """
    if flagged_reason is None:
        reason = table.write_udf_call("reason", predicate=_IS_FLAGGED_OR_UNSCORED)
    else:
        unscored_reason = table.write_udf_call("reason", predicate=f"({IS_FLAGGED}) IS NULL")
        reason = write_case(IS_FLAGGED, flagged_reason, unscored_reason)
    if has_invalid_cell := table.invalid_cell_predicate:
        invalid_cells = table.write_udf_call("invalid", predicate=has_invalid_cell)
        reason = write_case(_IS_FLAGGED_OR_UNSCORED, reason, invalid_cells)
    return write_case(
        _write_is_fitted(table), reason, f"coalesce(problem, {quote_string(UNSEEN_GROUP_MESSAGE)})"
    )


def select_statistics(
    builder: QueryBuilder,
    table: SourceTable,
    fits_from: str,
    stage_renderer: StageRenderer,
    scoring: ScoringExpressions,
    prefix: str,
) -> str:
    """Return the SELECT of each row with the statistics that `scoring` has in place of a score."""
    added_columns = _write_statistics(table, scoring, stage_renderer)
    fit_columns = ["levels"] if scoring.by_level else []
    rows = _join_fits(builder, table, fits_from, stage_renderer, fit_columns, ())
    rows = builder.make_subquery("scored", f"SELECT * FROM {rows}")
    return restore_order(table, select_result(table, added_columns, prefix, rows), rows)


def select_result(
    table: SourceTable,
    added_columns: Mapping[str, str],
    prefix: str,
    from_item: str,
    extra_columns: Sequence[str] = (),
    source_columns: Sequence[str] = (),
) -> str:
    """Return the SELECT of the source's columns, `added_columns` and `extra_columns`.

    Args:
        added_columns: SQL for each result column, by its name without `prefix`.
        extra_columns: Complete projections, which get no prefix.
        source_columns: If given, projections that replace those of the source's columns.
    """
    prefixed = {prefix + name: sql for name, sql in added_columns.items()}
    check_names_unused((column.name for column in table.columns), list(prefixed))
    projections = join_commas(
        source_columns or table.original_columns,
        (f"{sql} AS {quote_identifier(name)}" for name, sql in prefixed.items()),
        extra_columns,
    )
    return f"SELECT {projections} FROM {from_item}"


def restore_order(table: SourceTable, select_sql: str, subquery: str) -> str:
    """Return `select_sql`, which reads `subquery`, sorted into the source's order if necessary."""
    if not table.needs_sorting:
        return select_sql
    # Unqualified, `rowid` could refer to one of the user's columns in the result.
    alias = subquery.rpartition(" ")[2]
    order_by = write_ascending(f"{alias}.rowid")
    return f"{select_sql} ORDER BY {order_by}"


def build_score_columns(score: str, cutoff: str, reason: str | None = None) -> dict[str, str]:
    """Return SQL for a detector's result columns by name. The reason column is optional."""
    values = [f"{score} > {cutoff}", score, cutoff]
    if reason is not None:
        values.append(reason)
    return dict(zip(DETECTOR_COLUMNS, values, strict=False))


def _write_is_fitted(table: SourceTable) -> str:
    return "problem IS NULL AND gid IS NOT NULL" if table.has_unseen_groups else "problem IS NULL"


def _join_fits(
    builder: QueryBuilder,
    table: SourceTable,
    fits_from: str,
    stage_renderer: StageRenderer,
    fit_columns: Sequence[str],
    extra_columns: Sequence[str],
) -> str:
    """Return a FROM item over which all SQL that `stage_renderer` has rendered is valid."""
    projections = join_commas(
        "gid, problem, cutoff", table.key_aliases, stage_renderer.group_columns, fit_columns
    )
    if table.needs_sorting:
        extra_columns = [*extra_columns, "rowid"]
    rows = table.join_fits(
        builder,
        table.write_rows(*extra_columns),
        f"SELECT {projections} FROM {fits_from}",
        stage_renderer.stage.is_delegated,
    )
    return stage_renderer.renderer.wrap_source(builder, rows)


def _write_statistics(
    table: SourceTable, scoring: ScoringExpressions, stage_renderer: StageRenderer
) -> dict[str, str]:
    """Return SQL for each output by name. A vector is a STRUCT with a field for each term."""
    field_names = list_coefficient_names([table.columns[i] for i in table.used_indices[:-1]])
    is_fitted = _write_is_fitted(table)
    statistics = {}
    for name, expression in scoring.outputs.items():
        # NaN marks an undefined statistic, which becomes NULL.
        elements = [
            write_case(f"{is_fitted} AND {alias} <> {NAN}", alias)
            for alias in stage_renderer.renderer.render_columns(expression)
        ]
        if expression.width is None:
            statistics[name] = elements[0]
            continue
        for factor_index, (column_index, values) in enumerate(scoring.by_level.items()):
            level_map = _write_level_map(stage_renderer, factor_index, values)
            elements[column_index + 1] = write_case(is_fitted, level_map)  # the intercept is first
        fields = join_commas(
            f"{quote_identifier(field_name)} := {element}"
            for field_name, element in zip(field_names, elements, strict=False)
        )
        statistics[name] = f"struct_pack({fields})"
    return statistics


def _write_level_map(stage_renderer: StageRenderer, factor_index: int, values: Expression) -> str:
    """Return SQL for a MAP from a factor's levels to the elements of `values`."""
    levels = f"levels[{factor_index + 1}]"
    values_alias = stage_renderer.add_ragged_column(values)
    return f"map({levels}, list_slice({values_alias}, 1, array_length({levels})))"
