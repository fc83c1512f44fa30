"""The schema of a table of models: the group key columns, followed by `MODEL_COLUMNS`."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from duckoutlier.core.columns import (
    DECIMAL_TYPE_PATTERN,
    ENUM_TYPE_PATTERN,
    INTEGER_TYPE_PATTERN,
    Column,
    find_column_indices,
    normalize_name,
)
from duckoutlier.errors import InputError

MODEL_COLUMNS = {
    "method": "VARCHAR",
    "columns": "VARCHAR[]",
    "n_rows": "BIGINT",
    "cutoff": "DOUBLE",
    "model": "JSON",
}
UNSEEN_GROUP_MESSAGE = "there is no model for this row's group"
EMPTY_TABLE_MESSAGE = "the table of models is empty"
# A round trip through a file or a data frame may change a key's type but not its value. Each
# pattern maps such interchangeable types to one representative.
_TYPE_FAMILIES = {
    ENUM_TYPE_PATTERN: "VARCHAR",
    rf"\b(?:{INTEGER_TYPE_PATTERN}|DOUBLE)\b|{DECIMAL_TYPE_PATTERN}": "DOUBLE",
    r"\bTIMESTAMP_(?:S|MS|NS)\b": "TIMESTAMP",
    r"\[\d+\]": "[]",
}


class ModelTableSchema(NamedTuple):
    """Where a table of models has its group keys and its JSON."""

    key_columns: Sequence[Column]
    model_column_index: int

    @classmethod
    def from_columns(cls, table_name: str, columns: Sequence[Column]) -> "ModelTableSchema":
        """Locate the `MODEL_COLUMNS`, whose names may have a prefix, among a table's `columns`."""
        names = [normalize_name(column.name) for column in columns]
        for index in reversed(range(len(names))):
            method_column_name = names[index].removesuffix("model") + "method"
            if names[index].endswith("model") and method_column_name in names:
                return cls(columns[: names.index(method_column_name)], index)
        raise InputError(
            f'"{table_name}" is not a table of models: it lacks the columns "method" and "model". '
            "Make one with CREATE TABLE ... AS FROM outlier_fit(...)"
        )

    def find_key_indices(self, source_columns: Sequence[Column]) -> list[int]:
        """Return the index of each group key in the source. Raise if its type is incompatible."""
        indices = find_column_indices(
            source_columns, "the models' group_by", [key.name for key in self.key_columns]
        )
        for key, index in zip(self.key_columns, indices, strict=True):
            source_type = source_columns[index].type
            if _normalize_type(key.type) != _normalize_type(source_type):
                raise InputError(
                    f'the group column "{key.name}" is {key.type} in the models but '
                    f"{source_type} in the source. Cast one to the other, or fit again"
                )
        return indices

    def check_keys(self, group_by: Sequence[str], max_match_count: int) -> None:
        """Raise InputError unless the key columns identify each model.

        Args:
            group_by: The column names that the models' JSON records.
            max_match_count: The largest number of models that match one key.
        """
        if len(group_by) != len(self.key_columns):
            raise InputError(
                f"the models were fitted with group_by {list(group_by)}, but the columns before "
                f"`method` in their table are {[key.name for key in self.key_columns]}"
            )
        if max_match_count > 1:
            scope = (
                " for one group, or for keys that a collation holds equal"
                if self.key_columns
                else ""
            )
            raise InputError(f"there are several models{scope}; apply one fit at a time")


def _normalize_type(type_name: str) -> str:
    for pattern, representative in _TYPE_FAMILIES.items():
        type_name = re.sub(pattern, representative, type_name)
    return type_name
