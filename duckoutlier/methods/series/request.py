"""Validate the arguments of a series function."""

import re
from collections.abc import Mapping
from typing import Any

from duckoutlier.core.method import Method
from duckoutlier.errors import InputError
from duckoutlier.methods.series.season_candidates import SEASONS_BY_PERIOD

MAX_PERIOD_STEPS = 1_000_000


def parse_series_options(method: Method, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Validate the named `arguments`, and return the method's options with their defaults."""
    method.check_argument_names(arguments)
    options = {
        option.name: option.parse_value(arguments.get(option.name)) for option in method.options
    }
    return options | {"period": _parse_period(options["period"])}


def _parse_period(text: str | None) -> str | int | None:
    """Return a key of `SEASONS_BY_PERIOD`, a number of steps above 1, or None to detect it."""
    if text is None:
        return None
    if text.lower() in SEASONS_BY_PERIOD:
        return text.lower()
    if re.fullmatch(r"\d{1,9}(\.0*)?", text) and 1 <= float(text) <= MAX_PERIOD_STEPS:
        step_count = int(float(text))
        return step_count if step_count > 1 else "none"
    valid_names = ", ".join(f"'{name}'" for name in SEASONS_BY_PERIOD)
    raise InputError(
        f"period must be {valid_names} or a whole number of steps from 1 to {MAX_PERIOD_STEPS:,}, "
        f"not {text!r}"
    )
