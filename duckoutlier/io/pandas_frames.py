"""Converts the columns of a pandas frame to types that DuckDB reads without loss."""

import datetime
from collections.abc import Iterable
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

# DuckDB infers an object column's type from a sample. That is safe if pandas' `infer_dtype` finds
# one of these for the whole column.
_HOMOGENEOUS_TYPES = ("string", "bytes", "boolean", "timedelta", "empty")


def prepare_pandas_frame(frame: Any, requested_names: Iterable[Any]) -> tuple[Any, dict[int, str]]:
    """Return a shallow copy of `frame` that DuckDB can read, and the casts that SQL must apply.

    Args:
        frame: A pandas DataFrame.
        requested_names: Index levels with these names are appended as columns.

    Returns:
        The copy, and the SQL type to cast to, by column index.
    """
    level_names = [
        name for name in frame.index.names if name in requested_names and name not in frame.columns
    ]
    frame = frame.copy(deep=False)
    casts = {}
    for name in filter(None, level_names):
        frame[name] = frame.index.get_level_values(name)
    for column_index, dtype in enumerate(frame.dtypes):
        converted = column = frame.iloc[:, column_index]
        if dtype.name not in ("float64", "int64", "bool", "str"):
            converted, cast = _convert_column(column)
            if cast:
                casts[column_index] = cast
        if _has_unsupported_stride(converted):
            converted = converted.copy()
        if converted is not column:
            frame.isetitem(column_index, converted)
    return frame, casts


def _has_unsupported_stride(column: Any) -> bool:
    """Return whether DuckDB would misread or reject the memory layout of `column`.

    DuckDB 1.5 rejects a negative stride, and ignores the stride of a null mask or of category
    codes. It reads a numpy column with a positive stride, as in a row-major matrix, in place.
    """
    if isinstance(column.dtype, np.dtype):
        return column.to_numpy().strides[0] < 0
    # pandas has no public access to the buffers of an extension array. Arrow's have no stride.
    buffers = (getattr(column.array, name, None) for name in ("_ndarray", "_data", "_mask"))
    return any(
        isinstance(buffer, np.ndarray) and not buffer.flags.c_contiguous for buffer in buffers
    )


def _convert_column(column: Any) -> tuple[Any, str | None]:
    """Return `column` in a type that DuckDB reads, and the SQL type to cast it to, if any."""
    import pandas

    dtype = column.dtype
    if isinstance(dtype, pandas.SparseDtype):
        return _convert_column(column.sparse.to_dense())
    if isinstance(dtype, pandas.PeriodDtype):
        return column.dt.to_timestamp(), None
    if isinstance(dtype, pandas.CategoricalDtype):
        if dtype.categories.inferred_type == "string":
            return column, None
        return _convert_column(column.astype(object))
    if dtype.name == "float16":
        return column.astype("float32"), None
    if isinstance(dtype, pandas.IntervalDtype) or dtype.kind == "c":
        return _convert_to_text(column), None
    if dtype.name != "object":
        return column, None
    non_null = column.dropna()
    inferred_type = pandas.api.types.infer_dtype(non_null)
    if inferred_type in _HOMOGENEOUS_TYPES:
        return column, None
    if inferred_type in ("date", "datetime", "time"):
        return _unify_temporal_cells(column, non_null), None
    if all(isinstance(cell, list | dict | np.ndarray) for cell in non_null):
        return _convert_nested_cells(column)
    if inferred_type in ("floating", "mixed-integer-float"):
        return pandas.to_numeric(column).astype("float64"), None
    if inferred_type == "integer" and max(map(abs, non_null)) < 2**63:
        return column.astype("Int64"), None
    if inferred_type == "decimal" and all(cell.is_finite() for cell in non_null):
        arrow_type = pa.infer_type(non_null.tolist())
        if pa.types.is_decimal128(arrow_type):
            return _convert_to_text(
                column
            ), f"DECIMAL({max(arrow_type.precision, 18)},{arrow_type.scale})"
    return _convert_to_text(column), None


def _unify_temporal_cells(column: Any, non_null: Any) -> Any:
    """Return an object column of dates or times with one type for all cells.

    Dates among datetimes become midnights. No type holds cells both with and without a time zone,
    so those become text. `non_null` has the cells that are not null.
    """
    cells = non_null.tolist()
    if set(map(type, cells)) == {datetime.date}:
        return column
    if len({getattr(cell, "tzinfo", None) is None for cell in cells}) > 1:
        return _convert_to_text(column)
    if not any(map(_is_date_only, cells)):
        return column
    midnight = datetime.time()
    values = column.to_numpy(copy=True)
    values[:] = [
        datetime.datetime.combine(cell, midnight) if _is_date_only(cell) else cell
        for cell in values
    ]
    return type(column)(values, index=column.index, dtype=object)


def _is_date_only(cell: Any) -> bool:
    return isinstance(cell, datetime.date) and not isinstance(cell, datetime.datetime)


def _convert_nested_cells(column: Any) -> tuple[Any, str | None]:
    """Return a column of lists or dicts, and None if DuckDB's sample gives the type of all rows.
    Otherwise return the cells as text, and the type to cast them to."""
    cells = column.copy().to_frame("cell")
    with duckdb.connect() as con:
        try:
            sampled_type = str(con.from_df(cells).types[0])
            con.execute(f"SET pandas_analyze_sample = {len(cells)}")
            relation = con.from_df(cells)
            column_type = str(relation.types[0])
            if column_type == sampled_type:
                return column, None
            texts = [text for (text,) in relation.select("cell::VARCHAR").fetchall()]
        except duckdb.Error:  # The cells have no common type.
            return _convert_to_text(column), None
    cast = None if column_type == "VARCHAR" else column_type
    return type(column)(texts, index=column.index, dtype=object), cast


def _convert_to_text(column: Any) -> Any:
    return column.astype(object).map(str).astype(object).where(column.notna(), None)
