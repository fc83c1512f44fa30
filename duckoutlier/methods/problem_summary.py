"""The declaration of `outlier_summary`, which groups the rows of `outlier_cells` into problems."""

from dataclasses import replace

from duckoutlier.explanations.views import CELLS_VIEW
from duckoutlier.methods.outliers import OUTLIERS

SUMMARY_COLUMNS = {
    "column_name": "VARCHAR",
    "kind": "VARCHAR",
    "row_count": "BIGINT",
    "max_score": "DOUBLE",
    "description": "VARCHAR",
    "example": "VARCHAR",
}
PROBLEM_SUMMARY = replace(
    CELLS_VIEW.derive_method(OUTLIERS),
    name="outlier_summary",
    alias="summary",
    description="A row for each problem that the suspect cells have, the most important first.",
)
