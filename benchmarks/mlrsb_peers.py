"""MLRSB in numpy, as speed baselines for `mlrsb`.

Each peer runs `query` on the DuckDB connection `con`, and returns a boolean flag for each row. The
columns must be DOUBLE, without NULL, and of full rank.
"""

import numpy as np

from benchmarks import peers

# A block of 10 columns then takes 1.3 MB, and stays in the CPU cache between operations.
BLOCK_ROW_COUNT = 2**14
WHISKER = 1.5
# Two columns have the same R squared on each other, up to rounding. The first is the response.
TIE_TOLERANCE = 1e-9


def flag_plain(con, query):
    """Flag rows with whole-array operations, as in a notebook."""
    return peers.flag_mlrsb(np.vstack([*con.sql(query).fetchnumpy().values()]))


def flag_tuned(con, query):
    """Flag rows with zero-copy Arrow input, selection for the quartiles and cache-sized blocks."""
    table = con.sql(query).to_arrow_table()
    batches = [[column.to_numpy() for column in batch.columns] for batch in table.to_batches()]
    lower_quartile, upper_quartile = _compute_column_quartiles(batches, table.num_rows)
    center = (lower_quartile + upper_quartile) / 2
    whisker_length = WHISKER * (upper_quartile - lower_quartile)
    lower_fence = (lower_quartile - whisker_length - center)[:, None]
    upper_fence = (upper_quartile + whisker_length - center)[:, None]

    is_inlier = np.empty(table.num_rows, bool)
    sums, products = np.zeros(len(center)), np.zeros((len(center), len(center)))
    for rows, block in _iterate_blocks(batches, center):
        is_inside = block >= lower_fence
        is_inside &= block <= upper_fence
        is_inside.all(axis=0, out=is_inlier[rows])
        inlier_weights = is_inlier[rows].astype(float)
        block *= inlier_weights
        sums += block @ inlier_weights
        products += block @ block.T
    mean = sums / np.count_nonzero(is_inlier)
    residual_weights = _compute_residual_weights(products - np.outer(sums, mean))

    residuals = np.empty(table.num_rows)
    for rows, block in _iterate_blocks(batches, center + mean):
        np.abs(residual_weights @ block, out=residuals[rows])
    return residuals > residuals.max(where=is_inlier, initial=0)


def _compute_column_quartiles(batches, row_count):
    """Return the lower and upper quartiles, as `np.quantile` defines them, with shape (2, columns).

    Args:
        batches: For each batch of rows, a list with one array per column.
        row_count: Number of rows in all batches, at least 3.
    """
    lower_index, lower_remainder = divmod(row_count - 1, 4)
    upper_index, upper_remainder = divmod(3 * (row_count - 1), 4)
    values, quartiles = np.empty(row_count), []
    for chunks in zip(*batches, strict=True):
        np.concatenate(chunks, out=values)
        upper = _select_interpolated(values, upper_index, upper_remainder / 4)
        # The first selection moved the smallest upper_index + 1 values to the front.
        lower = _select_interpolated(values[: upper_index + 1], lower_index, lower_remainder / 4)
        quartiles.append((lower, upper))
    return np.transpose(quartiles)


def _select_interpolated(values, rank, fraction):
    """Partition `values` in place at `rank`, and interpolate by `fraction` to the next value."""
    values.partition(rank)
    return values[rank] + fraction * (values[rank + 1 :].min() - values[rank])


def _iterate_blocks(batches, center):
    """Yield each block's row slice, and its values minus `center` with shape (columns, rows).

    All blocks use the same buffer.
    """
    buffer, row_offset = np.empty((len(center), BLOCK_ROW_COUNT)), 0
    for columns in batches:
        for start in range(0, len(columns[0]), BLOCK_ROW_COUNT):
            row_count = min(BLOCK_ROW_COUNT, len(columns[0]) - start)
            block = buffer[:, :row_count]
            for column, column_center, output in zip(columns, center, block, strict=True):
                np.subtract(column[start : start + row_count], column_center, out=output)
            yield slice(row_offset, row_offset + row_count), block
            row_offset += row_count


def _compute_residual_weights(scatter):
    """Return weights that give the best regression's residual, up to a factor, from a centered row.

    The highest R squared belongs to the column with the highest variance inflation factor.
    """
    precision = np.linalg.inv(scatter)
    inflation_factors = scatter.diagonal() * precision.diagonal()
    is_best = np.isclose(inflation_factors, inflation_factors.max(), rtol=TIE_TOLERANCE, atol=0)
    return precision[np.flatnonzero(is_best)[0]]


PEERS = {"plain": flag_plain, "tuned": flag_tuned}
