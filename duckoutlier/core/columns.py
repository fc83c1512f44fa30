"""Column descriptions, their kinds, and case-insensitive lookup by name."""

import re
import string
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from duckoutlier.core.text_format import TextFormat
from duckoutlier.errors import InputError, format_suggestion
from duckoutlier.numerics import EPSILON

INTEGER_TYPE_PATTERN = r"U?(?:TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BIGNUM"
DECIMAL_TYPE_PATTERN = r"DECIMAL\(\d+,\d+\)"
ENUM_TYPE_PATTERN = r"ENUM\((?:'(?:[^']|'')*'(?:, )?)*\)"
COARSE_TIMESTAMPS = ("TIMESTAMP_S", "TIMESTAMP_MS")
"""On DuckDB 2, `epoch` casts these to TIMESTAMP_NS, whose range ends in 2262."""
_ASCII_LOWER = str.maketrans(string.ascii_uppercase, string.ascii_lowercase)


class ColumnKind(StrEnum):
    NUMBER = "number"
    CATEGORY = "category"
    TIME = "time"
    TIME_OF_DAY = "time_of_day"
    """A SQL TIME. A method reads it as seconds since midnight."""


TIME_KINDS = (ColumnKind.TIME, ColumnKind.TIME_OF_DAY)


_TYPE_PATTERNS = {
    ColumnKind.NUMBER: re.compile(f"{INTEGER_TYPE_PATTERN}|FLOAT|DOUBLE|{DECIMAL_TYPE_PATTERN}"),
    ColumnKind.CATEGORY: re.compile(f"VARCHAR|BOOLEAN|{ENUM_TYPE_PATTERN}"),
    ColumnKind.TIME: re.compile(r"DATE|TIMESTAMP(_S|_MS|_NS| WITH TIME ZONE)?"),
    ColumnKind.TIME_OF_DAY: re.compile(r"TIME(_NS|\(\d\))?"),
}


@dataclass(frozen=True)
class Column:
    """A column of a source, and its role in a fit."""

    name: str
    type: str
    """The name of its DuckDB type."""
    is_response: bool = False
    is_factor: bool = False
    """Whether a regression gives each of its values a coefficient."""
    text_format: TextFormat | None = None
    """The format of its cells, if they are text that is parsed, or were converted from text."""
    deferred_kind: ColumnKind | None = None
    """The kind for which the SQL was generated. It is set for a table's text column, whose format
    is inferred only while the query runs."""
    forced_kind: ColumnKind | None = None
    """With a `deferred_kind`: the kind that its declared role demands, whatever most cells are."""

    @cached_property
    def kind(self) -> ColumnKind | None:
        """The kind that a method sees, or None for a type that no method reads."""
        if self.type == "VARCHAR" and self.text_format is not None:
            return ColumnKind.NUMBER if self.text_format.is_number else ColumnKind.TIME
        return self.deferred_kind or self.storage_kind

    @cached_property
    def storage_kind(self) -> ColumnKind | None:
        """The kind of its SQL type, regardless of `text_format`."""
        for kind, pattern in _TYPE_PATTERNS.items():
            if pattern.fullmatch(self.type):
                return kind
        return None

    @property
    def is_text(self) -> bool:
        """Whether SQL passes its cells to numpy as text."""
        return self.storage_kind is ColumnKind.CATEGORY

    @property
    def is_parsed(self) -> bool:
        """Whether it is text that is parsed as numbers or times."""
        return self.is_text and self.kind is not ColumnKind.CATEGORY

    @property
    def is_sampled_as_text(self) -> bool:
        return (self.deferred_kind or self.kind) is ColumnKind.CATEGORY

    def to_json_data(self) -> list[Any]:
        text_format = self.text_format and self.text_format.to_dict()
        flags = self.is_response, self.is_factor
        return [self.name, self.type, *flags, text_format, self.deferred_kind, self.forced_kind]

    @classmethod
    def from_json_data(cls, data: Sequence[Any]) -> "Column":
        name, type_name, is_response, is_factor, text_format, deferred_kind, forced_kind = data
        return cls(
            name,
            type_name,
            is_response,
            is_factor,
            text_format and TextFormat.from_dict(text_format),
            deferred_kind and ColumnKind(deferred_kind),
            forced_kind and ColumnKind(forced_kind),
        )

    @property
    def enum_values(self) -> dict[str, int]:
        """The index of each value of an ENUM. It is empty for other types."""
        if not self.type.startswith("ENUM"):
            return {}
        literals = re.findall(r"'((?:[^']|'')*)'", self.type)
        return {text.replace("''", "'"): index for index, text in enumerate(literals)}

    @property
    def is_fractional(self) -> bool:
        return self.kind is ColumnKind.NUMBER and not re.fullmatch(INTEGER_TYPE_PATTERN, self.type)

    @property
    def is_always_finite(self) -> bool:
        """Whether every value other than NULL is finite and valid."""
        if self.is_parsed:
            return False
        return self.kind is not ColumnKind.TIME and self.type not in ("FLOAT", "DOUBLE", "BIGNUM")

    @property
    def rounding_error(self) -> float:
        """A bound on a value's relative rounding error after storage and a few operations."""
        return 2 * float(np.finfo(np.float32).eps) if self.type == "FLOAT" else 16 * EPSILON


def normalize_name(name: str) -> str:
    """Return `name` with ASCII letters in lower case, which is how DuckDB compares names."""
    return name.translate(_ASCII_LOWER)


def find_non_category_indices(columns: Sequence[Column]) -> list[int]:
    return [index for index, column in enumerate(columns) if column.kind is not ColumnKind.CATEGORY]


def find_category_indices(columns: Sequence[Column]) -> list[int]:
    return [index for index, column in enumerate(columns) if column.kind is ColumnKind.CATEGORY]


def index_columns_by_name(columns: Sequence[Column]) -> dict[str, int]:
    """Return the index of each column by its normalized name."""
    return {normalize_name(column.name): index for index, column in enumerate(columns)}


def find_column_indices(columns: Sequence[Column], option_name: str, names: Any) -> list[int]:
    """Return the distinct indices of the named columns, in the order of `names`.

    Args:
        columns: The columns of the source.
        option_name: The option that `names` came from, for error messages.
        names: A column name, a list of names, or None.
    """
    if names is None:
        return []
    if not isinstance(names, list):
        names = [names]
    indices = index_columns_by_name(columns)
    for name in names:
        if not isinstance(name, str):
            raise InputError(f"{option_name} takes column names in quotes, not {name!r}")
        if normalize_name(name) not in indices:
            suggestion = format_suggestion(name, (column.name for column in columns))
            raise InputError(f'{option_name}: the source has no column "{name}".{suggestion}')
    return list(dict.fromkeys(indices[normalize_name(name)] for name in names))


def check_names_unused(source_names: Iterable[str], added_names: Sequence[str]) -> None:
    """Raise InputError if an added column has the name of one of the source's columns."""
    used_names = set(map(normalize_name, source_names))
    for name in added_names:
        if normalize_name(name) in used_names:
            raise InputError(
                f'the source already has a column "{name}". '
                "Give the added columns other names, for example with prefix := 'new_'"
            )
