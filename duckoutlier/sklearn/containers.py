"""Conversion between scikit-learn's inputs and frames with known column names."""

import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier.errors import InputError
from duckoutlier.io import frames
from duckoutlier.numerics import Array


def is_frame(data: Any) -> bool:
    return frames.is_pandas(data) or frames.is_polars(data) or isinstance(data, pa.Table)


def get_column_labels(frame: Any) -> Any:
    return frame.column_names if isinstance(frame, pa.Table) else frame.columns


def to_frame(data: Any, column_labels: Sequence[Any]) -> Any:
    """Return a frame as the same type, or a matrix as an Arrow table, with `column_labels`."""
    if frames.is_pandas(data):
        return data.set_axis(column_labels, axis="columns")
    if frames.is_polars(data):
        return data.rename(dict(zip(data.columns, column_labels, strict=True)))
    if isinstance(data, pa.Table):
        return data.rename_columns(column_labels)
    return pa.table([_convert_column(column) for column in data.T], column_labels)


def drop_last_column(frame: Any) -> Any:
    if frames.is_pandas(frame):
        return frame.iloc[:, :-1]
    if frames.is_polars(frame):
        return frame.drop(frame.columns[-1])
    return frame.remove_column(frame.num_columns - 1)


def replace_changed_cells(matrix: Array, original: pa.Table, changed: pa.Table) -> Array:
    """Return a copy of `matrix` with the cells in which `changed` differs from `original`.

    A removed cell becomes NaN, or NaT. A type that has neither becomes float64 or object.
    """
    result = matrix.copy()
    for index, (old, new) in enumerate(zip(original.columns, changed.columns, strict=True)):
        if old.equals(new):
            continue
        pairs = zip(old.to_pylist(), new.to_pylist(), strict=True)
        for row, (old_value, new_value) in enumerate(pairs):
            if old_value == new_value:
                continue
            if result.dtype.kind == "U":  # A longer text would be truncated.
                result = result.astype(object)
            elif new_value is None and result.dtype.kind in "iub":
                result = result.astype(np.float64)
            is_nan = new_value is None and result.dtype.kind != "M"
            result[row, index] = np.nan if is_nan else new_value
    return result


def resolve_column_names(option: str, selection: Any, column_names: Sequence[str]) -> list[Any]:
    """Return the names in `selection`: a column or several, each given by name or by index."""
    is_collection = isinstance(selection, Iterable) and not isinstance(selection, str)
    names = []
    for item in selection if is_collection else [selection]:
        if isinstance(item, numbers.Integral) and not isinstance(item, bool):
            if not -len(column_names) <= int(item) < len(column_names):
                raise InputError(
                    f"{option} has the index {item}, but X has {len(column_names)} columns"
                )
            names.append(column_names[int(item)])
        else:
            names.append(item)
    return names


def _convert_column(column: Array) -> pa.Array:
    """Return a matrix's column with NULL for NaN. Cells without a common type become text."""
    if column.dtype == np.float16:
        column = column.astype(np.float32)  # DuckDB has no 16-bit float.
    try:
        return pa.array(column, from_pandas=True)
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        is_missing = [pa.array([cell], from_pandas=True).null_count > 0 for cell in column]
        return pa.array(list(map(str, column)), pa.string(), mask=np.array(is_missing))
