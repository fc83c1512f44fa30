"""The UDF for the cross products of many columns, which BLAS computes faster than SQL."""

from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.numerics import Array


def compute_cross_products(group_id_column: Any, weighted_row_column: Any) -> pa.Array:
    """Return each group's weighted cross products of (1, values) over one batch of rows.

    Args:
        group_id_column: An Arrow column with each row's group id.
        weighted_row_column: An Arrow column with each row's weight followed by its values. It is
            either a STRUCT, or a list whose length varies by group.

    Returns:
        On each group's first row, a list of the entries of the matrix's lower triangle. An entry
        has its row-major index `cell` and its value `amount`. All other rows are NULL.
    """
    group_ids = arrow.to_numpy(group_id_column, np.int32)
    weighted_rows = arrow.combine_chunks(weighted_row_column)
    first_rows = np.sort(np.unique(group_ids, return_index=True)[1])
    matrices = _split_by_group(weighted_rows, group_ids, group_ids[first_rows])
    triangles = [_compute_lower_triangle(matrix) for matrix in matrices]

    list_lengths = np.zeros(len(group_ids), np.int64)
    list_lengths[first_rows] = [len(triangle) for triangle in triangles]
    indices = np.concatenate([np.arange(len(triangle), dtype=np.int32) for triangle in triangles])
    entries = arrow.make_struct_array(
        cell=arrow.from_numpy(indices), amount=arrow.from_numpy(np.concatenate(triangles))
    )
    return arrow.make_list_array(entries, list_lengths, list_lengths > 0)


def _split_by_group(weighted_rows: pa.Array, group_ids: Array, distinct_ids: Array) -> list[Array]:
    """Return a writable (element, row) matrix for each of `distinct_ids`."""
    if pa.types.is_struct(weighted_rows.type):
        matrix = np.stack([arrow.to_numpy(field) for field in weighted_rows.flatten()])
        if len(distinct_ids) == 1:
            return [matrix]
        return [matrix[:, group_ids == group_id] for group_id in distinct_ids]
    matrices = []
    for group_id in distinct_ids:
        row_indices = arrow.from_numpy(np.flatnonzero(group_ids == group_id))
        matrices.append(arrow.lists_to_matrix(weighted_rows.take(row_indices)).T.copy())
    return matrices


def _compute_lower_triangle(matrix: Array) -> Array:
    """Return the flat lower triangle of the cross products. The weights in `matrix[0]` become 1."""
    weights = matrix[0].copy()
    matrix[0] = 1
    with np.errstate(all="ignore"):
        weighted = matrix if (weights == 1).all() else matrix * weights
        return (weighted @ matrix.T)[np.tri(len(matrix), dtype=bool)]
