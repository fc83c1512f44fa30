"""The `parameters` of a stored model, in a form that is decoded for many models at once.

They have three keys. `layout` is the fit's tree as JSON text, with each array replaced by its type
and shape, as in "f 10 2". `numbers` holds the numeric arrays in that order, as little-endian
doubles in Base64. `texts` lists the elements of the other arrays.
"""

import base64
import hashlib
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import orjson

from duckoutlier.models.parameter_tree import Tree, map_arrays, require_texts
from duckoutlier.numerics import Array

PackedParameters: TypeAlias = Mapping[str, Any]

_CHECKED_KEYS = ("method", "columns", "kinds", "text_formats")
_NUMBER_TYPE = np.dtype("<f8")
_TYPES_BY_KIND = {"b": bool, "i": np.int64, "u": np.int64, "f": np.float64}


def pack_parameters(tree: Tree, group_count: int) -> list[PackedParameters]:
    """Return the parameters of each group. The first axis of `tree`'s arrays is the group."""
    number_blocks = [np.empty((group_count, 0))]
    text_blocks = [np.empty((group_count, 0), object)]

    def collect_array(array: Array) -> str:
        blocks = text_blocks if array.dtype == object else number_blocks
        blocks.append(array.reshape(group_count, -1))
        return " ".join([array.dtype.kind, *map(str, array.shape[1:])])

    layout = json.dumps(map_arrays(collect_array, tree), separators=(",", ":"))
    all_numbers = np.hstack(number_blocks).astype(_NUMBER_TYPE)
    return [
        {"layout": layout, "numbers": base64.b64encode(numbers.tobytes()).decode(), "texts": texts}
        for numbers, texts in zip(all_numbers, np.hstack(text_blocks).tolist(), strict=True)
    ]


def unpack_parameters(all_parameters: Sequence[PackedParameters]) -> Tree:
    """Invert `pack_parameters` for groups that have the same layout."""
    group_count = len(all_parameters)
    numbers = np.stack(
        [np.frombuffer(base64.b64decode(item["numbers"]), _NUMBER_TYPE) for item in all_parameters]
    )
    if np.isnan(numbers).any():
        raise ValueError("a number is missing")
    texts = require_texts(np.array([item["texts"] for item in all_parameters], object))

    def take_array(signature: str) -> Array:
        nonlocal numbers, texts
        kind, *lengths = signature.split()
        shape = tuple(map(int, lengths))
        if kind == "O":
            elements, texts = np.split(texts, [math.prod(shape)], axis=1)
        else:
            elements, numbers = np.split(numbers, [math.prod(shape)], axis=1)
            elements = elements.astype(_TYPES_BY_KIND[kind])
        return elements.reshape(group_count, *shape)

    return map_arrays(take_array, json.loads(all_parameters[0]["layout"]), leaf_type=str)


def compute_packed_checksum(header: Mapping[str, Any], parameters: PackedParameters) -> str:
    """Hash compact JSON with sorted keys, since a database's JSON type may change the spelling."""
    content = [*map(header.get, _CHECKED_KEYS), parameters]
    return hashlib.sha256(orjson.dumps(content, option=orjson.OPT_SORT_KEYS)).hexdigest()[:16]
