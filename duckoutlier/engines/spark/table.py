"""The Spark implementation of `SourceTable`, which also runs the shared SQL on a DataFrame."""

import uuid
from collections.abc import Sequence

from pyspark.sql import DataFrame, types
from pyspark.sql.functions import broadcast
from pyspark.sql.internal import InternalFunction

from duckoutlier.core.columns import Column, ColumnKind
from duckoutlier.engines.spark.dialect import GROUPS_FRAME, ROWS_FRAME, translate_to_spark
from duckoutlier.engines.spark.udfs import create_udf
from duckoutlier.engines.sql.dialects import MIDNIGHT_SECONDS_TEMPLATES
from duckoutlier.engines.sql.quoting import join_commas, write_case
from duckoutlier.engines.sql.table import EngineCapabilities, ScoringUdf, SourceTable
from duckoutlier.errors import InputError

_TYPE_NAMES = {
    types.IntegralType: "BIGINT",
    types.StringType: "VARCHAR",
    types.TimestampType: "TIMESTAMP WITH TIME ZONE",
    types.TimestampNTZType: "TIMESTAMP",
}
# The microseconds since 1970, by type. None of these depends on the session's time zone.
_MICROSECONDS_SQL = {
    "DATE": "unix_date({}) * 864e8",
    "TIMESTAMP": "epoch_microseconds({})",
    "TIMESTAMP WITH TIME ZONE": "unix_micros({})",
}


def describe_columns(df: DataFrame) -> list[Column]:
    """Return the columns of `df` with DuckDB's type names. Raise InputError for a stream."""
    if not isinstance(df, DataFrame):
        raise InputError(f"this needs a Spark DataFrame, not {type(df).__name__}")
    if df.isStreaming:
        raise InputError("a stream cannot be read twice. Call this in its foreachBatch")
    return [Column(field.name, _get_type_name(field.dataType)) for field in df.schema]


def _get_type_name(data_type: types.DataType) -> str:
    for type_class, name in _TYPE_NAMES.items():
        if isinstance(data_type, type_class):
            return name
    return data_type.simpleString().upper()


class SparkTable(SourceTable):
    """A DataFrame as the source of the shared SQL.

    The user's column names never enter the SQL, where Spark would substitute a `${name}`. The
    groups are joined by broadcast, which preserves the order of the rows.
    """

    # More terms generate a method too long for the JVM's JIT compiler, which is ten times slower.
    capabilities = EngineCapabilities(
        short_circuits_udfs=False, max_term_count=60, max_product_columns=10
    )
    unnests_in_order = True

    def __init__(
        self, df: DataFrame, used_indices: Sequence[int], key_indices: Sequence[int]
    ) -> None:
        columns = [
            Column(f"c{index}", column.type) for index, column in enumerate(describe_columns(df))
        ]
        super().__init__(columns, used_indices, key_indices)
        self.column_names = df.columns
        self.session = df.sparkSession
        # Without the filter, dropping the query's temporary view would drop the user's cache too.
        self._renamed_frame = df.toDF(*(column.name for column in columns)).where("TRUE")
        self._pending_udfs: dict[str, str] = {}
        """The unique SQL name of each UDF that the next query calls."""

    @property
    def renamed_source(self) -> str:
        return ROWS_FRAME

    def number_rows(self) -> None:
        """Add `row_ordinal` to the source. A window function would move all rows to one task."""
        row_index = InternalFunction.distributed_sequence_id()
        numbered = self._renamed_frame.select(row_index.alias("row_ordinal"), "*")
        self._renamed_frame = numbered.withColumn("row_ordinal", numbered["row_ordinal"] + 1)

    def write_type(self, column_index: int) -> str:
        data_type = self._renamed_frame.schema[f"c{column_index}"].dataType
        if isinstance(data_type, types.IntegralType):  # `columns` has BIGINT for all of them.
            return data_type.simpleString()
        return super().write_type(column_index)

    def write_epoch_seconds(self, column_index: int) -> str:
        if self.columns[column_index].kind is ColumnKind.TIME_OF_DAY:
            return MIDNIGHT_SECONDS_TEMPLATES["spark"].format(f"c{column_index}")
        template = _MICROSECONDS_SQL[self.columns[column_index].type]
        return f"{template.format(f'c{column_index}')} / 1e6"

    def write_udf_call(self, function: ScoringUdf, index: int = 0, predicate: str = "") -> str:
        condition = f"{predicate or 'TRUE'} AND program IS NOT NULL"
        numbers = write_case(condition, f"CAST([{join_commas(self.number_aliases)}] AS DOUBLE[])")
        texts = write_case(condition, f"CAST([{join_commas(self.text_aliases)}] AS VARCHAR[])")
        return f"{self._request_udf(function)}(program, {numbers}, {texts}, {index})"

    def write_text_hash(self, text: str) -> str:
        return f"CAST(conv(left(md5({text}), 8), 16, 10) AS BIGINT)"

    def write_products_call(self, block: str) -> str:
        return f"{self._request_udf('products')}(gid, {block})"

    def _request_udf(self, name: str) -> str:
        """Return the SQL name under which the UDF will be registered for the next query only."""
        return self._pending_udfs.setdefault(name, f"duckoutlier_{name}_{uuid.uuid4().hex}")

    def run_query(
        self,
        sql: str,
        groups: DataFrame | None = None,
        serialized_expressions: Sequence[bytes] = (),
    ) -> DataFrame:
        """Register the UDFs that were requested while `sql` was written, and return its result.

        Args:
            sql: A query in DuckDB's dialect over `ROWS_FRAME` and `GROUPS_FRAME`.
            groups: The frame that `GROUPS_FRAME` refers to.
            serialized_expressions: What the UDFs compute, indexed by the column `program`.
        """
        sql_names = self._pending_udfs
        self._pending_udfs = {}
        for name, sql_name in sql_names.items():
            self.session.udf.register(sql_name, create_udf(name, serialized_expressions))
        frames = {ROWS_FRAME: self._renamed_frame}
        if groups is not None:
            frames[GROUPS_FRAME] = broadcast(groups)
        try:
            return self.session.sql(translate_to_spark(sql), None, **frames)
        finally:
            # Spark Connect resolves the UDFs again when the result is read, so they must remain.
            is_spark_connect = "connect" in type(self.session).__module__
            if not is_spark_connect:
                for sql_name in sql_names.values():
                    self.session.sql(f"DROP TEMPORARY FUNCTION {sql_name}")
