"""The format in which a text column holds numbers or times."""

import hashlib
import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

MISSING_TEXTS = ("", "NA", "N/A", "NULL", "na", "n/a", "null", "#N/A")
"""These are missing values in every column."""
ZONED_TIMESTAMP = "TIMESTAMP WITH TIME ZONE"
NUMBER_TYPES, TIME_TYPES = ("BIGINT", "DOUBLE"), ("DATE", "TIMESTAMP", ZONED_TIMESTAMP)
DATE_ORDERS = ("ymd", "dmy", "mdy")
# Cells with more decimals were printed from a DOUBLE without rounding.
MAX_DECIMAL_COUNT = 12


class TextFormat(NamedTuple):
    type: str
    """One of `NUMBER_TYPES` or `TIME_TYPES`."""
    decimal_mark: str = "."
    """Empty if the cells do not determine it."""
    unit: str = ""
    """A currency, which a cell may omit, or a percent sign, which only 0 may omit."""
    date_order: str = "ymd"
    """Empty if the cells do not determine it."""
    year_digits: int = 4
    marker_digests: tuple[str, ...] = ()
    """Digests of the column's own words for a missing value. A stored model shows no cell."""
    is_ambiguous: bool = False
    """Whether every cell is also valid with the other decimal mark, and some then differ."""
    decimal_count: int | None = None
    """The number of decimals to which a repair rounds. It does not affect parsing."""

    @property
    def is_number(self) -> bool:
        return self.type in NUMBER_TYPES

    @property
    def is_determined(self) -> bool:
        return bool(self.decimal_mark and self.date_order)

    def resolve_with_defaults(self) -> "TextFormat":
        """Fill in the undetermined fields. The choice does not affect which cells are valid."""
        return self._replace(
            decimal_mark=self.decimal_mark or ".", date_order=self.date_order or "dmy"
        )

    def add_markers(self, markers: Iterable[str]) -> "TextFormat":
        return self.add_marker_digests(map(digest_marker, markers))

    def add_marker_digests(self, digests: Iterable[str]) -> "TextFormat":
        return self._replace(marker_digests=tuple(sorted({*self.marker_digests, *digests})))

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that differ from their defaults, as JSON data.

        >>> TextFormat("DOUBLE", decimal_mark=",").to_dict()
        {'type': 'DOUBLE', 'decimal_mark': ','}
        """
        defaults = self._field_defaults
        return {key: value for key, value in self._asdict().items() if value != defaults.get(key)}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "TextFormat":
        """Invert `to_dict`. Raise ValueError or TypeError for invalid `fields`."""
        text_format = cls(**fields)
        choices: dict[str, tuple[Any, ...]] = {
            "type": (*NUMBER_TYPES, *TIME_TYPES),
            "decimal_mark": (".", ",", ""),
            "date_order": (*DATE_ORDERS, ""),
            "year_digits": (2, 4),
        }
        for key, valid in choices.items():
            if getattr(text_format, key) not in valid:
                raise ValueError(f"{key} must be one of {valid}, not {json.dumps(fields[key])}")
        if text_format.decimal_count not in (None, *range(MAX_DECIMAL_COUNT + 1)):
            raise ValueError(f"decimal_count must be from 0 to {MAX_DECIMAL_COUNT}")
        return text_format.add_marker_digests(())


def digest_marker(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=8).hexdigest()
