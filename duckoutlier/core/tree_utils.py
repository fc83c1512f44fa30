"""Utilities for nested structures of arrays, such as fits.

A structure is a NamedTuple or a tuple of parts. A part is another structure, None, an integer that
all groups share, or an array of numbers or texts whose first axis is the group.
"""

import types
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

import numpy as np

from duckoutlier.numerics import Array

Structure = TypeVar("Structure")


def iterate_arrays(structure: Any) -> Iterator[Array]:
    """Yield the arrays of `structure`, depth first."""
    if isinstance(structure, np.ndarray):
        yield structure
    elif isinstance(structure, tuple):
        for part in structure:
            yield from iterate_arrays(part)


def map_structures(function: Callable[..., Any], first: Structure, *others: Any) -> Structure:
    """Apply `function` to the corresponding arrays of several structures of the same form."""
    if isinstance(first, np.ndarray):
        return function(first, *others)
    if not isinstance(first, tuple):
        return first
    parts = [map_structures(function, *siblings) for siblings in zip(first, *others, strict=True)]
    return type(first)(*parts) if hasattr(first, "_fields") else tuple(parts)  # type: ignore[return-value]


def replace_parts(structure: Structure, replace: Callable[[Any], Any]) -> Structure:
    """Return `structure` with each outermost part replaced for which `replace` is not None."""
    if (replacement := replace(structure)) is not None:
        return replacement
    if not isinstance(structure, tuple):
        return structure
    parts = [replace_parts(part, replace) for part in structure]
    return type(structure)(*parts) if hasattr(structure, "_fields") else tuple(parts)  # type: ignore[return-value]


def select_groups(structure: Structure, group_index: Array | slice) -> Structure:
    """Index the group axis of every array with a mask, an array of indices or a slice."""
    return map_structures(lambda array: array[group_index], structure)


def to_json_data(structure: Any, encode_array: Callable[[Array], Any]) -> Any:
    """Convert `structure` to nested dicts and lists, with `encode_array` applied to each array."""
    if isinstance(structure, np.ndarray):
        return encode_array(structure)
    if not isinstance(structure, tuple):
        return structure
    parts = [to_json_data(part, encode_array) for part in structure]
    fields = getattr(structure, "_fields", None)
    return dict(zip(fields, parts, strict=True)) if fields else parts


def from_json_data(annotation: Any, data: Any, decode_array: Callable[[Any], Array]) -> Any:
    """Invert `to_json_data` for a structure whose type is `annotation`."""
    if isinstance(annotation, types.UnionType) or type(None) in get_args(annotation):
        return None if data is None else from_json_data(get_args(annotation)[0], data, decode_array)
    if tuple in (annotation, get_origin(annotation)):
        item_type = get_args(annotation)[0] if get_args(annotation) else Array
        return tuple(from_json_data(item_type, item, decode_array) for item in data)
    if hasattr(annotation, "_fields"):
        parts = [
            from_json_data(field_type, data[name], decode_array)
            for name, field_type in get_field_types(annotation).items()
        ]
        return annotation(*parts)
    if annotation in (int, bool):
        if not isinstance(data, int):
            raise ValueError(f"expected an integer, not {data!r}")
        return data
    return decode_array(data)


@cache
def get_field_types(tuple_type: type) -> dict[str, Any]:
    """Return the resolved annotation of each field of a NamedTuple."""
    return get_type_hints(tuple_type)
