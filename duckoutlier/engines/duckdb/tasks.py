"""Serializing a `FitTask` as JSON, the form in which a statement passes it to the UDFs."""

import json
from dataclasses import replace
from functools import lru_cache

from duckoutlier.core.columns import Column
from duckoutlier.core.coverage import ColumnCoverage
from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.engines.sql.fits import FitTask
from duckoutlier.engines.sql.quoting import quote_string
from duckoutlier.methods import get_method


def _serialize_task(task: FitTask) -> str:
    spec = task.spec
    column_data = []
    for column in spec.columns:
        # An ENUM type lists all its values, and only a factor needs their order.
        if column.type.startswith("ENUM") and not column.is_factor:
            column = replace(column, type="VARCHAR")
        column_data.append(column.to_json_data())
    purpose = task.stored_group_by, task.unfitted_coverage
    return json.dumps([spec.method.name, spec.options, column_data, *purpose])


def write_task(task: FitTask, resolved_columns_sql: str | None) -> str:
    """Return SQL for the text that `deserialize_task` reads.

    Its first line is the task's JSON. Each further line is a column with an inferred text format.

    Args:
        task: The task, as far as it is known during binding.
        resolved_columns_sql: SQL for the list of those further lines, if there are any.
    """
    literal = quote_string(_serialize_task(task))
    if resolved_columns_sql is None:
        return literal
    return f"({literal} || chr(10) || array_to_string({resolved_columns_sql}, chr(10)))"


@lru_cache(maxsize=16)
def deserialize_task(text: str) -> FitTask:
    """Return the task that `write_task` wrote, with the inferred formats applied to its columns."""
    task_data, *resolved_data = map(json.loads, text.split("\n"))
    method_name, options, column_data, group_by, coverage_data = task_data
    resolved_columns = map(Column.from_json_data, resolved_data)
    formats = {column.name: column.text_format for column in resolved_columns}
    columns = [
        replace(column, text_format=formats.get(column.name, column.text_format))
        for column in map(Column.from_json_data, column_data)
    ]
    spec = FitSpec(get_method(method_name, include_all_functions=True), options, columns)
    coverage = coverage_data and [ColumnCoverage(*fields) for fields in coverage_data]
    return FitTask(spec, group_by, unfitted_coverage=coverage)
