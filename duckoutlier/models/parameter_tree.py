"""Converts between a fit and its tree: nested dicts and lists of arrays, named by stored keys.

A stored model and its checksum are derived from the tree, so neither depends on an attribute's
name. Formats 1 and 2 store the tree as nested JSON, and `packing` describes the newest format.
"""

import hashlib
import json
import types
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, get_args, get_origin

import numpy as np

from duckoutlier.core.method import Fit
from duckoutlier.core.tree_utils import get_field_types
from duckoutlier.errors import MethodError
from duckoutlier.numerics import Array

KeyMap: TypeAlias = Mapping[str, str | None]
"""The stored key of each attribute of a NamedTuple, or None if the attribute is not stored."""
Tree: TypeAlias = Any

_KEY_MAPS: dict[type, KeyMap] = {}


def register_key_maps(key_maps: Mapping[type, KeyMap]) -> None:
    """Declare the stored keys of some NamedTuples. This package cannot import `methods`."""
    _KEY_MAPS.update(key_maps)


def get_stored_keys(fit_type: Any) -> dict[str, str]:
    """Return the key of each stored attribute of `fit_type`, in the order of the checksum.

    A type that is defined outside this package, and not registered, uses its attribute names.
    """
    if fit_type not in _KEY_MAPS and not fit_type.__module__.startswith("duckoutlier."):
        return {attribute: attribute for attribute in fit_type._fields}
    key_map = _KEY_MAPS.get(fit_type, {})
    if mismatched := set(key_map) ^ set(fit_type._fields):
        raise MethodError(
            f"{fit_type.__name__} and its entry in methods/stored_keys.py differ in the "
            f"attributes {sorted(mismatched)}"
        )
    return {attribute: key for attribute, key in key_map.items() if key is not None}


def build_tree(part: Any) -> Tree:
    """Return the tree of a fit, or of a part of one."""
    if not isinstance(part, tuple):
        return part
    if not hasattr(part, "_fields"):
        return [build_tree(item) for item in part]
    keys = get_stored_keys(type(part))
    return {key: build_tree(getattr(part, attribute)) for attribute, key in keys.items()}


def map_arrays(function: Callable[[Any], Any], tree: Tree, leaf_type: type = np.ndarray) -> Any:
    """Return `tree` with `function` applied to each array, or to each `leaf_type` in its place."""
    if isinstance(tree, dict):
        return {key: map_arrays(function, part, leaf_type) for key, part in tree.items()}
    if isinstance(tree, list):
        return [map_arrays(function, part, leaf_type) for part in tree]
    return function(tree) if isinstance(tree, leaf_type) else tree


def compute_nested_checksum(header: Mapping[str, Any], tree: Tree) -> str:
    """Return the checksum of formats 1 and 2. It hashes the values and not their spelling, which a
    database's JSON type may change."""
    identity = json.dumps([header.get(key) for key in ("method", "columns", "kinds")])
    if "text_formats" in header:
        identity += json.dumps(header["text_formats"], sort_keys=True)
    digest = hashlib.blake2b(identity.encode(), digest_size=8)

    def hash_array(array: Array) -> None:
        if array.dtype == object:
            digest.update(json.dumps(array.ravel().tolist()).encode())
        else:
            digest.update(np.ravel(array + 0.0).astype("<f8").tobytes())

    skeleton = map_arrays(hash_array, tree)
    digest.update(json.dumps(skeleton).encode())
    return digest.hexdigest()


def encode_value(value: Any) -> Any:
    """Return `value` as JSON data. JSON has no infinity, so it becomes the text "inf"."""
    if isinstance(value, np.ndarray | np.generic):
        is_finite = value.dtype.kind != "f" or np.isfinite(value).all()
        return value.tolist() if is_finite else encode_value(value.tolist())
    if isinstance(value, dict):
        return {key: encode_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(encode_value, value))
    return str(value) if isinstance(value, float) and not np.isfinite(value) else value


def require_texts(texts: Array) -> Array:
    """Return `texts`. Raise ValueError unless each element is a string or None."""
    if other_types := set(map(type, texts.ravel())) - {str, type(None)}:
        raise ValueError(f"its levels must be text, not {other_types.pop().__name__}")
    return texts


def decode_array(data: Any) -> Array:
    """Return an array of nested JSON with a leading group axis of length 1. An unpacked array is
    returned as it is."""
    if isinstance(data, np.ndarray):
        return data
    if isinstance(data, dict) and "shape" in data:
        return np.array([], data["type"]).reshape(1, *data["shape"])
    if isinstance(data, dict):
        return require_texts(np.array([data["texts"]], dtype=object))
    values = np.array([data])
    if values.dtype.kind not in "bi":
        values = np.array([data], dtype=np.float64)
    if np.isnan(values).any():
        raise ValueError("a number is missing")
    return values


def decode_part(annotation: Any, data: Any) -> tuple[Any, Tree]:
    """Return a part of a fit from nested `data`, and the tree of the keys that `data` has.

    An attribute with a default may be absent, as it is from a format older than the attribute.
    """
    if isinstance(annotation, types.UnionType) or type(None) in get_args(annotation):
        return (None, None) if data is None else decode_part(get_args(annotation)[0], data)
    if tuple in (annotation, get_origin(annotation)):
        item_type = get_args(annotation)[0] if get_args(annotation) else Array
        pairs = [decode_part(item_type, item) for item in data]
        return tuple(part for part, _ in pairs), [tree for _, tree in pairs]
    if hasattr(annotation, "_fields"):
        fit_type = _select_type(annotation, data)
        annotations = get_field_types(annotation)
        attributes, tree = {}, {}
        for attribute, key in get_stored_keys(fit_type).items():
            if key in data or attribute not in fit_type._field_defaults:
                attributes[attribute], tree[key] = decode_part(annotations[attribute], data[key])
        return fit_type(**attributes), tree
    if annotation in (int, bool):
        if not isinstance(data, int):
            raise ValueError(f"{data!r} is no whole number")
        return data, data
    array = decode_array(data)
    return array, array


def nest_parameters(empty_tree: Tree, flat: Mapping[str, Any]) -> dict[str, Any]:
    """Nest the parameters of format 1, which has all arrays side by side, like `empty_tree`."""
    return {
        key: nest_parameters(part, flat) if isinstance(part, dict) else flat[key]
        for key, part in empty_tree.items()
        if not isinstance(part, list)
    }


def conform_arrays(empty: Fit, part: Any, key: str = "parameters") -> Any:
    """Return `part` with the dtypes of `empty`, a fit of zero groups. Raise if a shape differs."""
    if isinstance(empty, np.ndarray) and empty.dtype != object:
        if part.shape[1:] != empty.shape[1:] or part.dtype == object:
            shape = " x ".join(map(str, empty.shape[1:])) or 1
            raise ValueError(f"its {key} are not {shape} numbers")
        return part.astype(empty.dtype)
    if not hasattr(empty, "_fields"):
        return part
    return part._replace(
        **{
            attribute: conform_arrays(getattr(empty, attribute), getattr(part, attribute), key)
            for attribute, key in get_stored_keys(type(empty)).items()
        }
    )


def _select_type(declared_type: Any, data: Any) -> Any:
    """Return the registered subclass of `declared_type` whose keys `data` has, or else itself."""
    for subclass in declared_type.__subclasses__():
        if subclass in _KEY_MAPS and set(get_stored_keys(subclass).values()) == set(data):
            return subclass
    return declared_type
