"""The schema of a table of accepted cells: key columns, `outlier_column` and `outlier_value`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from duckoutlier.accepted.text_forms import remove_formula_guard
from duckoutlier.core.columns import (
    Column,
    find_column_indices,
    index_columns_by_name,
    normalize_name,
)
from duckoutlier.core.fit_spec import parse_prefix
from duckoutlier.errors import InputError, format_suggestion

NAME_COLUMN = "outlier_column"
VALUE_COLUMN = "outlier_value"


class AcceptedTableSchema(NamedTuple):
    """The indices of the columns that identify an accepted cell."""

    name_index: int
    value_index: int
    key_indices: Sequence[int]
    source_key_indices: Sequence[int]
    """For each of `key_indices`, the index of the same column in the source."""

    @classmethod
    def from_columns(
        cls,
        columns: Sequence[Column],
        source_columns: Sequence[Column],
        arguments: Mapping[str, Any],
    ) -> "AcceptedTableSchema":
        """Locate the columns, given a call's `key_columns` and `prefix` in `arguments`.

        Raises:
            InputError: If the table of accepted cells lacks a column, or there is no key.
        """
        indices: dict[str, int] = {}
        for name, index in index_columns_by_name(columns).items():
            indices[name] = index
            indices.setdefault(remove_formula_guard(name), index)
        source_indices = index_columns_by_name(source_columns)
        prefix = _find_prefix(indices, source_indices, normalize_name(parse_prefix(arguments)))
        name_index = indices.pop(prefix + NAME_COLUMN)
        value_index = indices.pop(prefix + VALUE_COLUMN)

        key_names = arguments.get("key_columns")
        if key_names == []:
            raise InputError("key_columns must name at least one column")
        if key_names is None:
            source_keys = [index for name, index in source_indices.items() if name in indices]
        else:
            source_keys = find_column_indices(source_columns, "key_columns", key_names)
        if not source_keys:
            raise InputError(
                "accepted shares no column with the source, so it identifies no row. "
                "Add the source's key columns to it"
            )

        keys = []
        for name in (source_columns[index].name for index in source_keys):
            if normalize_name(name) not in indices:
                suggestion = format_suggestion(name, (column.name for column in columns))
                raise InputError(f'key_columns: accepted has no column "{name}".{suggestion}')
            keys.append(indices[normalize_name(name)])
        return cls(name_index, value_index, keys, source_keys)


def _find_prefix(
    indices: Mapping[str, int], source_indices: Mapping[str, int], call_prefix: str
) -> str:
    """Return the prefix of `NAME_COLUMN` and `VALUE_COLUMN`, which need not be `call_prefix`."""
    candidates = [name.removesuffix(NAME_COLUMN) for name in indices if name.endswith(NAME_COLUMN)]
    prefixes = [prefix for prefix in candidates if prefix + VALUE_COLUMN in indices]
    if not prefixes:
        missing_name = candidates[0] + VALUE_COLUMN if candidates else NAME_COLUMN
        raise InputError(
            f'accepted has no column "{missing_name}". It needs the key columns, '
            f"{NAME_COLUMN} and {VALUE_COLUMN}, as in the result of outlier_cells"
        )
    # Rows of outlier_cells repeat the source's columns, which may have the same names.
    return min(
        prefixes, key=lambda prefix: (prefix + NAME_COLUMN in source_indices, prefix != call_prefix)
    )
