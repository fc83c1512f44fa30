"""The types of UDF results, in SQL and in Arrow."""

from collections.abc import Mapping

import pyarrow as pa

from duckoutlier.engines.sql.quoting import join_commas

_ARROW_SCALAR_TYPES = {
    "BOOLEAN": pa.bool_(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
    "BLOB": pa.binary(),
}


def write_struct_type(field_types: Mapping[str, str]) -> str:
    fields = join_commas(f"{name} {sql_type}" for name, sql_type in field_types.items())
    return f"STRUCT({fields})"


def to_arrow_type(sql_type: str) -> pa.DataType:
    """Return the Arrow type of a scalar, a list, or a STRUCT that contains no other STRUCT."""
    if sql_type.endswith("[]"):
        return pa.list_(to_arrow_type(sql_type.removesuffix("[]")))
    if sql_type.startswith("STRUCT("):
        fields = map(str.split, sql_type[len("STRUCT(") : -1].split(","))
        return pa.struct({name: to_arrow_type(field_type) for name, field_type in fields})
    return _ARROW_SCALAR_TYPES[sql_type]
