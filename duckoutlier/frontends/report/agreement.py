"""Comparison of a run's flagged rows with those of the other methods."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import duckdb

from duckoutlier.errors import strip_error_prefix
from duckoutlier.frontends.api import calls
from duckoutlier.frontends.findings import Findings
from duckoutlier.methods import METHODS

# If a method flags more than this fraction of the rows, its overlap can be due to chance.
MAX_INFORMATIVE_FLAGGED_FRACTION = 0.1


class MethodComparison(NamedTuple):
    method_name: str
    description: str
    flagged_count: int = 0
    overlap_count: int = 0
    """The number of rows that both this method and the reported run flag."""
    is_informative: bool = False
    scored_count: int = 0
    column_names: Sequence[str] = ()
    """Those of the reported run's columns that this method can read."""
    error_message: str | None = None
    """Why the method could not run on this table, if it could not."""


def compare_methods(findings: Findings) -> Iterator[MethodComparison]:
    """Run each other applicable detector with its defaults, on the same groups."""
    if not findings.has_cell_lists:
        return
    response = findings.options.get("response")
    numeric_names = [findings.columns[i].name for i in findings.numeric_column_indices]
    for method in METHODS.values():
        takes_response = method.response != "none"
        if method is findings.declaration or (takes_response and not response):
            continue
        reads_all_columns = method.allows_missing and len(method.kinds) > 1
        column_names = findings.used_column_names if reads_all_columns else numeric_names
        if not column_names:
            message = "it reads only numbers, and none were checked"
            yield MethodComparison(method.public_name, method.description, error_message=message)
            continue
        options = {
            "columns": column_names,
            "group_by": findings.group_column_names or None,
            "prefix": "other ",
            "response": response if takes_response else None,
        }
        call_sql = calls.write_method_call(method.name, findings.source_name, options)
        try:
            if "other is_outlier" not in findings.con.sql(f"FROM {call_sql}").columns:
                continue
            ((scored_count, flagged_count, overlap_count),) = findings.fetch_rows(f"""
                SELECT count(is_flagged_by_other), count(*) FILTER (is_flagged_by_other),
                    count(*) FILTER (is_flagged_by_other AND is_flagged)
                FROM (
                    SELECT {findings.quote_added_column("is_outlier")} AS is_flagged
                    FROM {findings.result_table})
                POSITIONAL JOIN (SELECT "other is_outlier" AS is_flagged_by_other FROM {call_sql})
            """)
        except duckdb.InvalidInputException as error:
            yield MethodComparison(
                method.public_name, method.description, error_message=strip_error_prefix(error)
            )
            continue
        is_informative = (
            flagged_count <= MAX_INFORMATIVE_FLAGGED_FRACTION * findings.counts.row_count
        )
        yield MethodComparison(
            method.public_name,
            method.description,
            flagged_count,
            overlap_count,
            is_informative,
            scored_count,
            column_names,
        )
