"""The Python side of the incident functions: each bucket of groups is examined once it is full."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from duckoutlier import arrow
from duckoutlier.engines.duckdb import udfs
from duckoutlier.engines.duckdb.gathering import BucketCollector, RowBucket
from duckoutlier.engines.duckdb.timeseries.series_udfs import POINT_COLUMNS, read_points
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier, quote_string
from duckoutlier.methods.series.incidents.incident import Incident
from duckoutlier.methods.series.incidents.period_incidents import find_period_incidents
from duckoutlier.methods.series.incidents.period_table import UNCHECKED, Metric, PeriodRows
from duckoutlier.methods.series.incidents.series_incidents import find_series_incidents
from duckoutlier.methods.series.segments import Segments
from duckoutlier.numerics import Array

PERIOD_COLUMNS = ("split_index", "epoch_seconds", "wall_seconds")
"""The numbers that precede the metrics of a period, as in `PeriodRows`."""
_NUMBER_FIELDS = (
    "start_seconds",
    "end_seconds",
    "value",
    "expected",
    "score",
    "later_period_count",
)
_TEXT_FIELDS = ("kind", "metric", "reason")
_SEGMENT_FIELDS = ("segment_column", "segment_literal", "segment_filter")
_FIELDS = join_commas(
    "gid INTEGER",
    (f"{name} DOUBLE" for name in _NUMBER_FIELDS),
    (f"{name} VARCHAR" for name in (*_TEXT_FIELDS, *_SEGMENT_FIELDS)),
    "period_seconds DOUBLE[]",
)
INCIDENTS_SQL_TYPE = f"STRUCT({_FIELDS})[]"
"""The return type of `duckoutlier_find_incidents`. See `Incident`."""
INCIDENT_LOGGER = logging.getLogger("duckoutlier.incidents")
_NO_SEGMENT = ("", "", "")


def _convert_incidents(
    incidents: Sequence[Incident], segment_texts: Sequence[tuple[str, str, str]]
) -> pa.Array:
    """Return elements of `INCIDENTS_SQL_TYPE`, given the `_SEGMENT_FIELDS` of each incident."""
    fields = {"gid": arrow.from_numpy(np.array([row.group for row in incidents], np.int32))}
    for name in _NUMBER_FIELDS:
        numbers = np.array([getattr(row, name) for row in incidents], float)
        fields[name] = arrow.from_numpy(numbers, ~np.isnan(numbers))
    for name in _TEXT_FIELDS:
        fields[name] = arrow.from_strings([getattr(row, name) for row in incidents])
    for name, texts in zip(_SEGMENT_FIELDS, zip(*segment_texts, strict=True), strict=True):
        fields[name] = arrow.from_strings(texts)
    periods = np.array([seconds for row in incidents for seconds in row.period_seconds], float)
    period_counts = np.array([len(row.period_seconds) for row in incidents])
    fields["period_seconds"] = arrow.make_list_array(arrow.from_numpy(periods), period_counts)
    return arrow.make_struct_array(**fields)


def _examine_series(
    column_names: Sequence[str], options: Mapping[str, Any], bucket: RowBucket
) -> pa.Array:
    with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
        incidents = find_series_incidents(read_points(bucket), column_names, options)
    return _convert_incidents(incidents, [_NO_SEGMENT] * len(incidents))


def _examine_periods(
    metrics: Sequence[Metric],
    split_names: Sequence[str],
    options: Mapping[str, Any],
    bucket: RowBucket,
) -> pa.Array:
    value_indices, literals = _encode_values(bucket.concatenate_texts())
    split_indices, epoch_seconds, wall_seconds = bucket.numbers[: len(PERIOD_COLUMNS)]
    all_rows = PeriodRows(
        np.nan_to_num(split_indices, nan=UNCHECKED).astype(np.int64),
        value_indices,
        epoch_seconds,
        wall_seconds,
        bucket.numbers[len(PERIOD_COLUMNS) :],
    )
    order = np.argsort(bucket.group_ids, kind="stable")
    incidents, segment_texts = [], []
    for indices in np.split(order, Segments.from_labels(bucket.group_ids[order]).starts[1:]):
        rows = PeriodRows(*(array[..., indices] for array in all_rows))
        group = int(bucket.group_ids[indices[0]])
        with np.errstate(over="ignore", divide="ignore", invalid="ignore"):
            found = find_period_incidents(group, rows, metrics, split_names, literals, options)
        incidents += found
        for segment_rows in (list(incident.segment_rows) for incident in found):
            if not segment_rows:
                segment_texts.append(_NO_SEGMENT)
                continue
            name = split_names[rows.split_index[segment_rows[0]]]
            values = [literals[index] for index in rows.value_index[segment_rows]]
            segment_texts.append((name, values[0], _write_segment_filter(name, values)))
    return _convert_incidents(incidents, segment_texts)


def _encode_values(texts: pa.Array) -> tuple[Array, list[str]]:
    """Return `PeriodRows.value_index` for each text, and the SQL literal for each index."""
    codes, dictionary = arrow.dictionary_encode(texts)
    order = sorted(range(len(dictionary)), key=dictionary.__getitem__)
    # NULL gets the last code, and the index 0.
    indices_by_code = np.append(np.argsort(order) + 1, 0)
    literals = ["NULL", *(quote_string(dictionary[code]) for code in order)]
    return indices_by_code[np.nan_to_num(codes, nan=-1).astype(np.int64)], literals


def _write_segment_filter(column_name: str, literals: Sequence[str]) -> str:
    """Return the predicate that a column has one of the values.

    >>> print(_write_segment_filter("kind", ["'a'", "NULL", "'b'"]))
    ("kind" IN ('a', 'b') OR "kind" IS NULL)
    """
    column = quote_identifier(column_name)
    values = [literal for literal in literals if literal != "NULL"]
    if not values:
        return f"{column} IS NULL"
    matches = (
        f"{column} = {values[0]}" if len(values) == 1 else f"{column} IN ({join_commas(values)})"
    )
    return matches if len(values) == len(literals) else f"({matches} OR {column} IS NULL)"


def begin_series_incidents(
    task_json: Any, connection_name: Any, transaction_id: Any, thread_count: Any, group_sizes: Any
) -> pa.Array:
    """Create the collector for `series_incidents`, and return the execution's id. This is a UDF."""
    column_names, options = json.loads(task_json[0].as_py())
    number_count = len(POINT_COLUMNS) + len(column_names) - 1  # The first name is the time's.
    examine = partial(_examine_series, column_names, options)
    collector = _create_collector(examine, number_count, thread_count, group_sizes)
    return udfs.register_collector(collector, connection_name, transaction_id)


def begin_period_incidents(
    task_json: Any, connection_name: Any, transaction_id: Any, thread_count: Any, group_sizes: Any
) -> pa.Array:
    """Create the collector for `period_incidents`, and return the execution's id. This is a UDF."""
    metrics, split_names, options = json.loads(task_json[0].as_py())
    examine = partial(
        _examine_periods, [Metric(*fields) for fields in metrics], split_names, options
    )
    collector = _create_collector(
        examine, len(PERIOD_COLUMNS) + len(metrics), thread_count, group_sizes
    )
    return udfs.register_collector(collector, connection_name, transaction_id)


def _create_collector(
    examine: Callable[[RowBucket], pa.Array], number_count: int, thread_count: Any, group_sizes: Any
) -> BucketCollector:
    sizes = arrow.list_scalar_to_numpy(group_sizes[0], np.int64)
    return BucketCollector(sizes, number_count, examine, thread_count[0].as_py())


def log_incident(messages: Any) -> pa.Array:
    """Log each message to `INCIDENT_LOGGER`, and return TRUE for it. This is a UDF."""
    for message in messages.to_pylist():
        INCIDENT_LOGGER.info("%s", message)
    return arrow.from_booleans(np.ones(len(messages), bool))
