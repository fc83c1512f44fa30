"""The keys and sizes of a frame's groups, collected on the driver."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql.pandas.types import from_arrow_type
from pyspark.sql.types import StructField, StructType

from duckoutlier import arrow
from duckoutlier.core.fit_spec import FitSpec
from duckoutlier.engines.spark.table import SparkTable
from duckoutlier.engines.sql.groups import select_group_sizes
from duckoutlier.numerics import Array


class CollectedKeys:
    """The key values of some groups.

    Args:
        df: A frame with a row for each group. It provides the session and the keys' types.
        rows: The collected rows of `df`. A group's id is its index among them.
        key_aliases: The names of the key columns.
    """

    def __init__(self, df: DataFrame, rows: pa.Table, key_aliases: Sequence[str]) -> None:
        self._session = df.sparkSession
        self._rows = rows
        self._key_fields = [df.schema[alias] for alias in key_aliases]

    def create_frame(self, group_ids: Array, **columns: pa.Array) -> DataFrame:
        """Return a frame with a row for each of `group_ids`: its keys, its `gid`, and `columns`."""
        columns = {"gid": arrow.from_numpy(group_ids.astype(np.int32)), **columns}
        fields = [StructField(name, from_arrow_type(array.type)) for name, array in columns.items()]
        keys = {field.name: self._rows[field.name].take(group_ids) for field in self._key_fields}
        schema = StructType([*self._key_fields, *fields])
        return self._session.createDataFrame(pa.table(keys | columns), schema)


class CollectedGroups(CollectedKeys):
    """The groups of a source, numbered by ascending size. Constructing it runs a Spark job.

    A frame without keys is one group, and an empty frame has none.
    """

    def __init__(self, table: SparkTable, spec: FitSpec) -> None:
        counts = table.run_query(select_group_sizes(table, spec, count_usable=True)).filter("n > 0")
        rows = counts.toArrow().sort_by("n")
        super().__init__(counts, rows, table.key_aliases)
        self.row_counts = rows["n"].to_numpy()
        self.usable_counts = rows["usable"].to_numpy()
        self._key_masks = rows["key_mask"].to_numpy()

    def create_fit_frame(self, group_ids: Array, **columns: pa.Array) -> DataFrame:
        """Return the result of `create_frame`, with the column `key_mask` that a fit needs."""
        return self.create_frame(
            group_ids, key_mask=pa.array(self._key_masks[group_ids]), **columns
        )
