"""Resolves the option `roles` against a source's columns."""

from collections.abc import Mapping, Sequence
from typing import Any

from duckoutlier.core.columns import Column, ColumnKind, find_column_indices
from duckoutlier.core.method import Method
from duckoutlier.errors import InputError

ROLES_OPTION_NAME = "roles"
TEXT_KIND_BY_ROLE = {
    "number": ColumnKind.NUMBER,
    "time": ColumnKind.TIME,
    "time_of_day": ColumnKind.NUMBER,  # HHMM, such as 0530.
    "category": ColumnKind.CATEGORY,
    "identifier": ColumnKind.CATEGORY,
    "free_text": ColumnKind.CATEGORY,
}
"""The kind as which a text column with each role is read."""
_ROLES_BY_STORAGE_KIND = {
    ColumnKind.NUMBER: ("number", "time_of_day", "category", "identifier"),
    ColumnKind.CATEGORY: ("category", "identifier", "free_text"),
    ColumnKind.TIME: ("time",),
    ColumnKind.TIME_OF_DAY: ("time_of_day",),
    None: (),
}


def takes_roles(method: Method) -> bool:
    return ROLES_OPTION_NAME in method.parameter_names


def find_declared_roles(
    method: Method, columns: Sequence[Column], arguments: Mapping[str, Any]
) -> dict[int, str]:
    """Return the roles that a call's `arguments` declare, by index in `columns`."""
    roles: Mapping[str, str] = {}
    for option in method.options:
        if option.name == ROLES_OPTION_NAME:
            roles = option.parse_value(arguments.get(option.name)) or {}
    key_indices = find_column_indices(columns, "group_by", arguments.get("group_by"))
    roles_by_index = {}
    for name, role in roles.items():
        (index,) = find_column_indices(columns, ROLES_OPTION_NAME, name)
        if index in key_indices:
            raise InputError(f'roles: "{name}" is in group_by, so it cannot have a role')
        if index in roles_by_index:
            raise InputError(f'roles: column "{columns[index].name}" is named twice')
        roles_by_index[index] = role
    return roles_by_index


def check_role(column: Column, role: str) -> None:
    """Raise InputError unless a column of this type can have `role`. VARCHAR can have any."""
    valid_roles = _ROLES_BY_STORAGE_KIND[column.storage_kind]
    if column.type == "VARCHAR" or role in valid_roles:
        return
    choices = " or ".join(map(repr, valid_roles))
    advice = f"Cast it, or choose {choices}" if choices else "Cast it to a supported type"
    raise InputError(
        f'roles: column "{column.name}" is {column.type}, so its role cannot be {role!r}. {advice}'
    )
