"""Option declarations, from which validation, help texts and command-line flags are derived."""

import math
import numbers
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from duckoutlier.errors import InputError, format_suggestion


@dataclass(frozen=True)
class Option:
    name: str
    value_type: type
    default: Any
    help: str
    minimum: float = -math.inf
    maximum: float = math.inf
    includes_bounds: bool = True
    """Whether `minimum` and `maximum` are themselves valid."""
    choices: tuple[str, ...] = ()
    """The valid values of a `str` option. If it is empty, any text is valid. A `dict` option
    maps column names to these values."""

    def parse_value(self, value: Any) -> Any:
        """Validate and convert the user's `value`. None gives the default.

        >>> Option("fill", str, "null", "", choices=("null", "expected")).parse_value("Expected")
        'expected'
        """
        if value is None:
            return self.default
        if self.value_type is dict:
            return self._parse_mapping(value)
        if self.value_type is str and not self.choices:
            return str(value)
        if self.value_type is str:
            if str(value).lower() not in self.choices:
                choices = " or ".join(f"'{choice}'" for choice in self.choices)
                suggestion = format_suggestion(str(value), self.choices)
                raise InputError(f"{self.name} must be {choices}, not {value!r}.{suggestion}")
            return str(value).lower()
        if self.value_type is bool:
            if value not in (True, False):
                raise InputError(f"{self.name} must be true or false, not {value!r}")
            return bool(value)
        is_number = isinstance(value, int | float) and not isinstance(value, bool)
        if not (is_number and math.isfinite(value) and self._is_allowed(value)):
            raise InputError(f"{self.name} must be {self._range_description}, not {value!r}")
        return self.value_type(value)

    def _parse_mapping(self, value: Any) -> dict[str, str]:
        if not isinstance(value, dict):
            example = f"{{'column': '{self.choices[0]}'}}"
            raise InputError(f"{self.name} must be a mapping such as {example}, not {value!r}")
        return {
            name: replace(self, name=f'{self.name}: "{name}"', value_type=str).parse_value(
                choice or ""
            )
            for name, choice in value.items()
        }

    def _is_allowed(self, value: float) -> bool:
        is_inside = self.minimum < value < self.maximum
        is_allowed_bound = self.includes_bounds and value in (self.minimum, self.maximum)
        return (is_inside or is_allowed_bound) and self.value_type(value) == value

    @property
    def _range_description(self) -> str:
        noun = "a whole number" if self.value_type is int else "a number"
        low, high = f"{self.minimum:,.15g}", f"{self.maximum:,.15g}"
        if self.maximum == math.inf:
            return f"{noun} of at least {low}" if self.includes_bounds else f"{noun} above {low}"
        return (
            f"{noun} from {low} to {high}"
            if self.includes_bounds
            else f"{noun} above {low} and below {high}"
        )


def normalize_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `options` that are not None, with their values converted to JSON types."""
    return {name: _normalize_value(value) for name, value in options.items() if value is not None}


def _normalize_value(value: Any) -> Any:
    if isinstance(value, bool | np.bool_):
        return bool(value)
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Mapping):
        return {str(key): _normalize_value(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, str | bytes):
        return list(map(_normalize_value, value))
    return str(value)
