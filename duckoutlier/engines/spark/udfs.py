"""The UDFs that Spark's executors compute in numpy. They mirror those of the DuckDB engine."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql.functions import arrow_udf  # type: ignore[attr-defined]
from pyspark.sql.pandas.types import from_arrow_type

from duckoutlier import arrow
from duckoutlier.engines.numpy.batch import BatchExpressions, ScoringBatch
from duckoutlier.engines.numpy.products import compute_cross_products
from duckoutlier.engines.numpy.suspects import SUSPECT_FIELDS
from duckoutlier.engines.sql.sql_types import to_arrow_type, write_struct_type

_SCORING_UDFS: dict[str, tuple[Callable[[ScoringBatch, int], pa.Array], str]] = {
    "value": (ScoringBatch.compute_value, "DOUBLE"),
    "values": (ScoringBatch.compute_vector, "DOUBLE[]"),
    "ragged": (ScoringBatch.compute_ragged_vector, "DOUBLE[]"),
    "reason": (ScoringBatch.format_reasons, "VARCHAR"),
    "suspects": (ScoringBatch.find_suspects, f"{write_struct_type(SUSPECT_FIELDS)}[]"),
}
"""By name: the function, and its return type in DuckDB's SQL."""


def create_udf(name: str, serialized_expressions: Sequence[bytes]) -> Any:
    """Create the Spark UDF `name`, which is "products" or a key of `_SCORING_UDFS`.

    Args:
        name: The UDF to create.
        serialized_expressions: Those of each group, which are sent to the executors with the UDF.
            A row's column `program` is an index into them.
    """
    if name == "products":
        return _create_products_udf()
    compute, sql_type = _SCORING_UDFS[name]
    arrow_type = to_arrow_type(sql_type)

    def score_batch(
        group_indices: pa.Array, numbers: pa.Array, texts: pa.Array, expression_index: pa.Array
    ) -> pa.Array:
        # Spark calls a UDF for every row, even inside a CASE. The query therefore passes NULL for
        # the rows that it does not need, and those are skipped here.
        is_requested = arrow.get_validity_mask(numbers)
        requested_rows = np.flatnonzero(is_requested)
        if len(requested_rows) == 0:
            return pa.nulls(len(is_requested), arrow_type)
        if len(requested_rows) < len(is_requested):
            group_indices = group_indices.take(requested_rows)
            numbers = numbers.take(requested_rows)
            texts = texts.take(requested_rows)
        ids = arrow.to_numpy(group_indices, np.int32)
        expressions = BatchExpressions.from_ids(
            ids, lambda rows: [serialized_expressions[index] for index in ids[rows]]
        )
        batch = ScoringBatch(
            expressions, arrow.lists_to_matrix(numbers), arrow.flatten_lists(texts)
        )
        results = compute(batch, expression_index[0].as_py()).cast(arrow_type)
        return results.take(arrow.from_numpy(np.cumsum(is_requested) - 1, is_requested))

    udf = arrow_udf(score_batch, from_arrow_type(arrow_type))
    # Otherwise Spark derives a filter from the unnested list, and computes the list twice.
    return udf.asNondeterministic() if name == "suspects" else udf


def _create_products_udf() -> Any:
    # Spark infers the kind of UDF from the type hints, so the function needs this wrapper.
    def sum_products(group_ids: pa.Array, blocks: pa.Array) -> pa.Array:
        return compute_cross_products(group_ids, blocks)

    # The function sums over its batch. Marked as nondeterministic, it is not repeated or moved.
    return arrow_udf(sum_products, "array<struct<cell: int, amount: double>>").asNondeterministic()
