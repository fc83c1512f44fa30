"""`annotate` and `repair`, which return the same type of data frame that they receive."""

from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from duckoutlier.core.text_format import TextFormat
from duckoutlier.engines.duckdb.binding import SUMMARY_FUNCTIONS
from duckoutlier.errors import InputError
from duckoutlier.frontends.api.detection import run_on_frame
from duckoutlier.io import frames
from duckoutlier.methods import VIEWS, get_method
from duckoutlier.parsing.cells import format_cell

Frame = TypeVar("Frame")


def annotate(frame: Frame, method: str = "auto", **options: Any) -> Frame:
    """Return a copy of a data frame with the columns that `detect` adds.

    The index and the column types are preserved. `is_outlier` is false for a row that could not be
    scored.

    Args:
        frame: A pandas, Polars or Arrow frame.
        method: "auto" for the recommended detector, or the name of a SQL function such as "mcd".
        **options: The same options as for `detect`, including `models` and `accepted`.

    >>> annotate(pa.table({"qty": [3, 4, None, 4, 3, 90]}), "boxplot")["is_outlier"].to_pylist()
    [False, False, False, False, False, True]
    """
    frames.require_frame(frame)
    function = get_method(method, include_all_functions=True).name
    if function in VIEWS or function in SUMMARY_FUNCTIONS:
        raise InputError(f"{function} does more than add columns to the rows. Call it with detect")
    source, result, _ = run_on_frame(frame, method, options)
    added_indices = range(len(source.columns), len(result.columns))
    added_columns = result.select(", ".join(f"#{i + 1}" for i in added_indices)).to_arrow_table()
    # The first added column is `is_outlier`, unless the function flags no rows.
    if pa.types.is_boolean(added_columns[0].type):
        flags = added_columns[0].fill_null(False)
        added_columns = added_columns.set_column(0, added_columns.column_names[0], flags)
    return frames.apply_frame_changes(frame, {}, added_columns)


def repair(frame: Frame, fill: str = "null", **options: Any) -> Frame:
    """Return a copy of a data frame with its wrong cells replaced and `outlier_reason` added.

    The index and all other cells are preserved. If a pandas column of numpy integers or booleans
    gets a missing value, it is converted to the nullable type of the same size.

    Args:
        frame: A pandas, Polars or Arrow frame.
        fill: "null" to empty the wrong cells, or "expected" to set them to their expected values.
        **options: The same options as for `outlier_repair`, such as `all_suspects=True`.

    >>> repair(pa.table({"qty": [3, 4, 5, 4, 3, 9000]}))["qty"].to_pylist()
    [3, 4, 5, 4, 3, None]
    """
    frames.require_frame(frame)
    source, result, text_formats = run_on_frame(frame, "repair", {"fill": fill, **options})
    repaired = result.to_arrow_table()
    # Only a row that has a reason can have changed.
    row_indices = np.flatnonzero(repaired.columns[-1].is_valid())
    original_rows = source.to_arrow_table().take(row_indices)
    changes = {}
    for column_index, old_values in enumerate(original_rows.columns):
        new_values = repaired[column_index].take(row_indices).combine_chunks()
        pairs = zip(old_values.to_pylist(), new_values.to_pylist(), strict=True)
        # Comparing with `repr` treats NaN as equal to itself.
        is_changed = np.array([repr(old) != repr(new) for old, new in pairs], bool)
        if is_changed.any():
            new_values = _restore_texts(
                new_values.filter(is_changed), text_formats.get(column_index)
            )
            changes[column_index] = frames.ColumnChange(row_indices[is_changed], new_values)
    return frames.apply_frame_changes(frame, changes, repaired.select([repaired.num_columns - 1]))


def _restore_texts(values: pa.Array, text_format: TextFormat | None) -> pa.Array:
    """Return `values` in `text_format`, if the query has converted their column from text."""
    if text_format is None or not pa.types.is_floating(values.type):
        return values
    texts = [
        None if value is None else format_cell(value, text_format) for value in values.to_pylist()
    ]
    return pa.array(texts, pa.string())
