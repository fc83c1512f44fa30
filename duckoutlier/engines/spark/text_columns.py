"""Inferring which text columns of a Spark DataFrame hold numbers or times."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from pyspark.sql import DataFrame, functions

from duckoutlier import arrow
from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.parsing.inference import (
    MAX_DISTINCT_COUNT,
    SCREENING_ROW_COUNT,
    ValueCounts,
    may_have_format,
)
from duckoutlier.parsing.table_columns import infer_deferred_columns


def infer_text_formats(df: DataFrame, spec: FitSpec, source_indices: Sequence[int]) -> FitSpec:
    """Return `spec` with the formats of its text columns, which numpy then parses.

    Args:
        df: The source.
        spec: The fit whose columns are examined.
        source_indices: For each column of `spec`, its index in `df`.
    """
    text_indices = [index for index, column in enumerate(spec.columns) if column.deferred_kind]
    if not text_indices:
        return spec
    renamed = df.toDF(*(f"c{index}" for index in range(len(df.columns))))
    texts = renamed.select(*(f"c{source_indices[index]}" for index in text_indices))
    first_rows = texts.limit(SCREENING_ROW_COUNT).toArrow()
    deferred = [spec.columns[index] for index in text_indices]
    value_counts = {
        slot: _count_texts(texts, name)
        for slot, name in enumerate(first_rows.column_names)
        if deferred[slot].forced_kind or may_have_format(first_rows[name])
    }
    resolved = infer_deferred_columns(deferred, value_counts)
    columns = list(spec.columns)
    for index, column in zip(text_indices, resolved, strict=True):
        columns[index] = column
    return replace(spec, columns=columns)


def _count_texts(texts: DataFrame, name: str) -> ValueCounts:
    """Count the most frequent texts of a column. Their hashes break ties reproducibly."""
    counts = texts.groupBy(name).count().orderBy(functions.desc("count"), functions.hash(name))
    rows = counts.limit(MAX_DISTINCT_COUNT).toArrow()
    return ValueCounts(arrow.combine_chunks(rows[name]), arrow.to_numpy(rows["count"], np.int64))
