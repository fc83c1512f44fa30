"""Fits as the rows of a table, one for each group, which a query joins to the source."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.core.coverage import ColumnCoverage, serialize_coverage
from duckoutlier.core.fit_spec import FitBatch, FitSpec
from duckoutlier.core.scoring import ScoringExpressions
from duckoutlier.core.terms import TERM_COLUMNS
from duckoutlier.engines.numpy.cells import ColumnSlot, assign_slots
from duckoutlier.engines.sql import labels
from duckoutlier.engines.sql.sql_types import to_arrow_type, write_struct_type
from duckoutlier.engines.sql.stage import EvaluationStage
from duckoutlier.engines.sql.table import EngineCapabilities, SourceTable
from duckoutlier.methods.column_listing import list_group_coverage
from duckoutlier.models import serialization

_TERM_SQL_TYPE = write_struct_type(TERM_COLUMNS)
FIT_COLUMNS = {
    "gid": "INTEGER",  # The group's id.
    "n_rows": "BIGINT",
    "problem": "VARCHAR",  # Why the group could not be fitted, or NULL.
    "cutoff": "DOUBLE",
    "numbers": "DOUBLE[]",  # The parameters of the expressions that SQL computes.
    "program": "BLOB",  # The serialized expressions that UDFs compute.
    "model": "VARCHAR",  # The stored model's JSON.
    "levels": "VARCHAR[][]",  # For each factor, the levels that have a coefficient.
    "terms": f"{_TERM_SQL_TYPE}[]",  # A regression's table of coefficients.
    "coverage": "VARCHAR",  # The rows of `outlier_columns`, as JSON.
}
"""The SQL type of each column of a table of fits."""
FIT_SQL_TYPE = write_struct_type(FIT_COLUMNS)
FIT_SCHEMA = pa.schema({name: to_arrow_type(sql_type) for name, sql_type in FIT_COLUMNS.items()})


@dataclass(frozen=True)
class FitTask:
    """A `FitSpec` and the purpose of its fits, which determines the columns that are computed."""

    spec: FitSpec
    stored_group_by: Sequence[str] | None = None
    """The names of the group columns if the fits are to be stored, or None if they score rows."""
    capabilities: EngineCapabilities = SourceTable.capabilities
    scores_in_numpy: bool = False
    """Whether a UDF computes the scores, even if SQL could."""
    column_slots: Sequence[ColumnSlot] | None = None
    """Where a UDF finds each of the fit's columns, if the query was written without the spec."""
    unfitted_coverage: Sequence[ColumnCoverage] | None = None
    """An entry for each source column, if the fits are to be described instead of scoring rows."""

    def build_stage(self, scoring: ScoringExpressions) -> EvaluationStage:
        """Divide the expressions of `scoring` between SQL and the UDFs."""
        all_in_numpy = self.scores_in_numpy or not self.spec.has_fixed_shape
        return EvaluationStage.from_scoring(scoring, self.capabilities, all_in_numpy)

    def build_fit_rows(self, batches: Iterable[FitBatch]) -> pa.Array:
        """Return a STRUCT of `FIT_COLUMNS` for each group. Unneeded fields are NULL or empty."""
        return pa.concat_arrays([self._build_batch_rows(batch) for batch in batches])

    def _build_batch_rows(self, batch: FitBatch) -> pa.Array:
        spec = self.spec
        fit = batch.fit
        group_count = len(batch.group_ids)
        parameters = np.zeros((group_count, 0))
        serialized_expressions = [b""] * group_count
        models = [""] * group_count
        coverage = [""] * group_count
        factors = ()
        if self.unfitted_coverage is not None:
            coverage_by_group = list_group_coverage(spec, batch, self.unfitted_coverage)
            coverage = list(map(serialize_coverage, coverage_by_group))
        elif self.stored_group_by is not None:
            models = serialization.serialize_models(spec, self.stored_group_by, batch)
        elif fit is not None and not spec.method.returns_coefficients:
            scoring = spec.build_scoring(fit)
            stage = self.build_stage(scoring)
            if scoring.by_level:
                factors = fit.factors
            parameters = stage.parameters.pack(group_count)
            input_slots = self.column_slots or assign_slots(spec.columns)
            serialized_expressions = stage.serialize_by_group(spec, input_slots, group_count)
        cutoff = np.asarray(getattr(fit, "cutoff", np.full(group_count, np.nan)), np.float64)
        return arrow.make_struct_array(
            gid=arrow.from_numpy(batch.group_ids.astype(np.int32)),
            n_rows=arrow.from_numpy(batch.row_counts.astype(np.int64)),
            problem=arrow.from_strings(batch.error_messages),
            cutoff=arrow.from_numpy(cutoff, ~np.isnan(cutoff)),
            numbers=arrow.from_matrix(parameters),
            program=arrow.from_bytes(serialized_expressions),
            model=arrow.from_strings(models),
            levels=labels.build_level_lists(factors, group_count),
            terms=labels.build_term_lists(spec, batch),
            coverage=arrow.from_strings(coverage),
        )
