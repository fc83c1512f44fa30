"""The statements that return a source's rows with their scores, suspect cells or repairs.

All of them build on `add_scores` in `engines/sql`, which scores each row as it streams by.
"""

import logging
from dataclasses import dataclass, replace

from duckoutlier.accepted.table import AcceptedTableSchema
from duckoutlier.core.scoring import ScoringExpressions
from duckoutlier.engines.duckdb import compat
from duckoutlier.engines.duckdb.accepted_cells import AcceptedCellFilter
from duckoutlier.engines.duckdb.binding import BoundCall
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.sql import cell_views, scoring
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import write_case
from duckoutlier.engines.sql.stage import EvaluationStage, StageRenderer
from duckoutlier.errors import InputError
from duckoutlier.explanations.views import RepairPolicy

CELLS_COLUMN = '"duckoutlier cells"'

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ScoringQuery:
    """A query that has computed its fits. Call one `select_` method to complete it."""

    builder: QueryBuilder
    table: DuckTable
    fits: str
    """A FROM item with the keys and `FIT_COLUMNS` of each group."""
    stage: EvaluationStage
    """The expressions that are computed for each row."""
    prefix: str
    """Precedes the name of each added column."""
    filter_suspects: cell_views.SuspectFilter | None = None

    def __post_init__(self) -> None:
        logger.info(
            "scoring: %s", "by a UDF on each batch" if self.stage.is_delegated else "in SQL"
        )

    def exclude_accepted_cells(self, call: BoundCall) -> "ScoringQuery":
        """Return a query that does not flag the accepted cells of `call`, if it has any."""
        if call.accepted is None:
            if call.arguments.get("key_columns") is not None:
                raise InputError("key_columns has no effect without accepted")
            return self
        schema = AcceptedTableSchema.from_columns(
            call.accepted.columns, self.table.columns, call.arguments
        )
        self.table.needs_sorting = True  # The filter joins the rows by `rowid`.
        cell_filter = AcceptedCellFilter(self.builder, self.table, call.accepted, schema)
        return replace(self, filter_suspects=cell_filter)

    def select_statistics(self, statistics: ScoringExpressions) -> str:
        """Return the statement of a method that computes `statistics` instead of a score."""
        stage_sql = StageRenderer(self.stage, self.table)
        select_sql = scoring.select_statistics(
            self.builder, self.table, self._write_fits(), stage_sql, statistics, self.prefix
        )
        return self.builder.build_query(select_sql)

    def select_flags(self, include_cells: bool = False) -> str:
        """Return a detector's statement. `include_cells` appends the list `CELLS_COLUMN`."""
        rows = scoring.add_scores(*self._build_score_arguments())
        if not (self.filter_suspects or include_cells):
            return scoring.select_flags(self.table, rows, self.prefix)
        # One UDF call explains a flagged row, for both its reason and its suspect cells.
        suspects = self.table.add_optimization_barrier(cell_views.write_suspects(self.table))
        rows = self.builder.make_subquery(
            "suspects", f"SELECT *, {suspects} AS suspects FROM {rows}"
        )
        reason = scoring.write_reason(self.table, flagged_reason="suspects[1].row_reason")
        if self.filter_suspects:
            rows = self.builder.make_subquery(
                "reasons", f"SELECT *, {reason} AS reason FROM {rows}"
            )
            rows = self.filter_suspects(rows, ["reason"])
            reason = write_case("has_accepted_cell", cell_views.write_joined_reasons(), "reason")
        extra_columns = []
        if include_cells:
            column_index = f"{self.table.udf_column_indices}[s.slot + 1]"
            names = "expected", "expected_text", "reason", "kind", "score"
            fields = ", ".join(f"{name}: s.{name}" for name in names)
            cell = f"{{position: {column_index}, {fields}}}"
            extra_columns.append(f"list_transform(suspects, lambda s: {cell}) AS {CELLS_COLUMN}")
        return scoring.select_flags(self.table, rows, self.prefix, extra_columns, reason)

    def select_cells(self) -> str:
        """Return the statement of `outlier_cells`, which has a row for each suspect cell."""
        return cell_views.select_cells(
            *self._build_score_arguments(), self.prefix, self.filter_suspects
        )

    def select_repairs(self, policy: RepairPolicy, include_counts: bool = False) -> str:
        """Return the statement of `outlier_repair`. See `cell_views.select_repairs`."""
        arguments = self._build_score_arguments()
        return cell_views.select_repairs(
            *arguments, self.prefix, policy, include_counts, self.filter_suspects
        )

    def _write_fits(self) -> str:
        return self.fits if self.table.key_aliases else compat.write_single_row(self.fits)

    def _build_score_arguments(self) -> tuple[QueryBuilder, DuckTable, str, StageRenderer]:
        """Return the leading arguments of `add_scores`."""
        return self.builder, self.table, self._write_fits(), StageRenderer(self.stage, self.table)
