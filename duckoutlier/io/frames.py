"""Copies a pandas, Polars or Arrow frame with some cells replaced. Its index is preserved."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from duckoutlier.errors import InputError
from duckoutlier.numerics import Array


class ColumnChange(NamedTuple):
    """The new values of some cells in one column."""

    row_indices: Array
    values: pa.Array


def is_pandas(data: Any) -> bool:
    return hasattr(data, "iloc") and hasattr(data, "columns")


def is_polars(data: Any) -> bool:
    return type(data).__module__.startswith("polars") and hasattr(data, "with_columns")


def require_frame(data: Any) -> None:
    if not (is_pandas(data) or is_polars(data) or isinstance(data, pa.Table)):
        raise InputError(
            f"this needs a pandas or Polars frame or an Arrow table, not {type(data).__name__}. "
            "detect takes other data"
        )


def apply_frame_changes(
    frame: Any, changes: Mapping[int, ColumnChange], added_columns: pa.Table
) -> Any:
    """Return a modified copy of `frame`, of the same type.

    Args:
        changes: The cells to replace, by column index.
        added_columns: The columns to append.
    """
    if is_pandas(frame):
        return _change_pandas_frame(frame, changes, added_columns)
    if is_polars(frame):
        return _change_polars_frame(frame, changes, added_columns)
    for column_index, change in changes.items():
        frame = frame.set_column(
            column_index,
            frame.field(column_index).with_nullable(True),
            _change_arrow_column(frame[column_index], change),
        )
    for field, column in zip(added_columns.schema, added_columns.columns, strict=True):
        frame = frame.append_column(field, column)
    return frame


def _change_arrow_column(column: pa.ChunkedArray, change: ColumnChange) -> pa.ChunkedArray:
    take_indices = np.arange(len(column))
    take_indices[change.row_indices] = len(column) + np.arange(len(change.row_indices))
    return pa.chunked_array([*column.chunks, change.values.cast(column.type)]).take(take_indices)


def _change_polars_frame(
    frame: Any, changes: Mapping[int, ColumnChange], added_columns: pa.Table
) -> Any:
    import polars

    eager_frame = frame.lazy().collect()
    columns = [polars.Series(name, added_columns[name]) for name in added_columns.column_names]
    for column_index, (row_indices, values) in changes.items():
        original = eager_frame.to_series(column_index)
        take_indices = np.arange(len(original))
        take_indices[row_indices] = len(original) + np.arange(len(row_indices))
        columns.append(
            polars.concat([original, polars.Series(values).cast(original.dtype)]).gather(
                take_indices
            )
        )
    eager_frame = eager_frame.with_columns(columns)
    return eager_frame.lazy() if isinstance(frame, polars.LazyFrame) else eager_frame


def _change_pandas_frame(
    frame: Any, changes: Mapping[int, ColumnChange], added_columns: pa.Table
) -> Any:
    frame = frame.copy()
    for column_index, (row_indices, values) in changes.items():
        column = frame.iloc[:, column_index].copy()
        if values.null_count and isinstance(column.dtype, np.dtype) and column.dtype.kind in "iub":
            column = column.convert_dtypes()  # numpy's integers and booleans have no NULL.
        has_value = np.asarray(values.is_valid())
        if has_value.any():
            new_values = type(column)(values.drop_null().to_pylist())
            column.iloc[row_indices[has_value]] = new_values.astype(column.dtype).array
        frame.isetitem(
            column_index, column.mask(np.isin(np.arange(len(column)), row_indices[~has_value]))
        )
    for name in added_columns.column_names:
        frame[name] = added_columns[name].to_pandas().array
    return frame
