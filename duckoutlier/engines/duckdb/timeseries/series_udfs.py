"""The Python side of scoring time series: each bucket of series is scored once it is full."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.engines.duckdb import udfs
from duckoutlier.engines.duckdb.gathering import BucketCollector, RowBucket
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.methods.series import row_scoring
from duckoutlier.methods.series.points import SeriesPoints

POINT_COLUMNS = (
    "row_ordinal",
    "epoch_seconds",
    "wall_seconds",
    "denominator",
    "value_range",
    "min_width",
)
"""The numbers that precede a point's values: its row number, and then as in `SeriesPoints`."""
_OUTPUT_FIELDS = join_commas(f"{name} DOUBLE" for name in row_scoring.NUMERIC_OUTPUTS)
POINT_SCORES_SQL_TYPE = (
    f"STRUCT(row_ordinal BIGINT, {_OUTPUT_FIELDS}, reason VARCHAR, is_rejected BOOLEAN)[]"
)
"""The return type of `duckoutlier_score_series`."""


def read_points(bucket: RowBucket) -> SeriesPoints:
    """Return the points in a bucket whose numbers are `POINT_COLUMNS`, followed by the values."""
    _, epoch_seconds, wall_seconds, denominator, value_range, min_width, *_ = bucket.numbers
    values = bucket.numbers[len(POINT_COLUMNS) :]
    return SeriesPoints(
        bucket.group_ids, epoch_seconds, wall_seconds, denominator, value_range, min_width, values
    )


def _score_bucket(
    column_names: Sequence[str], options: Mapping[str, Any], bucket: RowBucket
) -> pa.Array:
    """Return an element of `POINT_SCORES_SQL_TYPE` for each point in the bucket."""
    point_scores = row_scoring.SeriesScores(read_points(bucket), column_names, options)
    outputs = {
        name: arrow.from_numpy(output, ~np.isnan(output))
        for name, output in point_scores.outputs.items()
    }
    return arrow.make_struct_array(
        row_ordinal=arrow.from_numpy(bucket.numbers[0].astype(np.int64)),
        **outputs,
        reason=arrow.from_strings(point_scores.reason_texts).take(
            arrow.from_numpy(point_scores.reason_indices)
        ),
        is_rejected=arrow.from_booleans(point_scores.is_rejected),
    )


def begin_series(
    task_json: Any, connection_name: Any, transaction_id: Any, thread_count: Any, series_sizes: Any
) -> pa.Array:
    """Create the collector for some series, and return the execution's id. This is an Arrow UDF."""
    column_names, options = json.loads(task_json[0].as_py())
    value_count = len(column_names) - 1  # The first name is the time column's.
    collector = BucketCollector(
        arrow.list_scalar_to_numpy(series_sizes[0], np.int64),
        len(POINT_COLUMNS) + value_count,
        partial(_score_bucket, column_names, options),
        thread_count[0].as_py(),
    )
    return udfs.register_collector(collector, connection_name, transaction_id)
