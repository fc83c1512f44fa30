"""Serializes each group's fit as JSON, and reads it back. docs/models.md describes the formats.

Every format is read, and only the newest is written. A change to the fields of a method's fit needs
a new `FORMAT_VERSION`, and an entry in the method's `migrations` unless new fields have defaults.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import orjson

from duckoutlier.core import tree_utils
from duckoutlier.core.columns import Column, ColumnKind, normalize_name
from duckoutlier.core.fit_spec import FitBatch, FitSpec
from duckoutlier.core.method import Fit, Method
from duckoutlier.core.text_format import TextFormat
from duckoutlier.errors import InputError, MethodError
from duckoutlier.models.packing import compute_packed_checksum, pack_parameters, unpack_parameters
from duckoutlier.models.parameter_tree import (
    Tree,
    build_tree,
    compute_nested_checksum,
    conform_arrays,
    decode_array,
    decode_part,
    encode_value,
    map_arrays,
    nest_parameters,
)
from duckoutlier.models.redaction import label_hidden_levels, redact_fit
from duckoutlier.models.table import EMPTY_TABLE_MESSAGE
from duckoutlier.numerics import Array

FORMAT_VERSION = 3
FIRST_PACKED_FORMAT = 3
MIXED_MODELS_MESSAGE = (
    "the models differ in their format, method, columns or group_by; apply one fit at a time"
)
_SHARED_KEYS = ("format", "method", "columns", "kinds", "group_by")
_LOADED_KEYS = {
    *_SHARED_KEYS,
    *("options", "text_formats", "text_columns", "rows", "problem", "parameters", "checksum"),
}
_SQL_TYPES = {
    ColumnKind.NUMBER: "DOUBLE",
    ColumnKind.CATEGORY: "VARCHAR",
    ColumnKind.TIME: "TIMESTAMP",
    ColumnKind.TIME_OF_DAY: "TIME",
}
_FACTOR_KINDS = {"factor": ColumnKind.CATEGORY, "code": ColumnKind.NUMBER}


def serialize_models(spec: FitSpec, group_by: Sequence[str], batch: FitBatch) -> list[str]:
    """Return the JSON of each group's model."""
    header = _build_header(spec, group_by)
    documents = [header | {"rows": row_count} for row_count in batch.row_counts.tolist()]
    if batch.fit is None:
        for document, error_message in zip(documents, batch.error_messages, strict=True):
            document["problem"] = error_message
    else:
        redacted = build_tree(redact_fit(batch.fit, spec.columns))
        labelled = label_hidden_levels(batch.fit, spec.columns)
        for group, parameters in enumerate(pack_parameters(redacted, len(documents))):
            group_fit = tree_utils.map_structures(itemgetter((group, ...)), labelled)
            with np.errstate(all="ignore"):
                summary = spec.method.summarize_fit(group_fit, spec.columns)
            checksum = compute_packed_checksum(header, parameters)
            documents[group] |= encode_value(summary)
            documents[group] |= {"parameters": parameters, "checksum": checksum}
    return [orjson.dumps(document).decode() for document in documents]


def _build_header(spec: FitSpec, group_by: Sequence[str]) -> dict[str, Any]:
    options = dict(spec.options)
    if spec.method.response == "optional":
        options["response"] = spec.columns[-1].is_response
    factor_labels = {kind: label for label, kind in _FACTOR_KINDS.items()}
    text_formats = {
        column.name: column.text_format._replace(is_ambiguous=False).to_dict()
        for column in spec.columns
        if column.text_format is not None
    }
    header = {
        "format": FORMAT_VERSION,
        "method": spec.method.public_name,
        "columns": [column.name for column in spec.columns],
        "kinds": [
            factor_labels[column.kind] if column.kind and column.is_factor else column.kind
            for column in spec.columns
        ],
        "group_by": list(group_by),
        # Unlike orjson, the standard library writes a seed of more than 64 bits.
        "options": orjson.Fragment(json.dumps(options, ensure_ascii=False, allow_nan=False)),
    }
    if text_formats:
        header["text_formats"] = text_formats
    if text_columns := [c.name for c in spec.columns if c.is_parsed and c.deferred_kind]:
        header["text_columns"] = text_columns
    return header


class StoredModels(NamedTuple):
    """The deserialized models of one fit."""

    spec: FitSpec
    group_by: list[str]
    batches: list[FitBatch]
    """The models, batched by their array shapes. A model's group id is its index in the input."""


def deserialize_models(
    texts: Sequence[str | None], find_method: Callable[[str], Method]
) -> StoredModels:
    """Parse and validate the JSON `texts`. `find_method` returns the method with a given name."""
    if not texts:
        raise InputError(EMPTY_TABLE_MESSAGE)
    try:
        return _deserialize_documents(list(map(_parse_document, texts)), find_method)
    except InputError:
        raise
    except (
        ValueError,
        TypeError,
        KeyError,
        AttributeError,
        IndexError,
        OverflowError,
        MethodError,
    ) as error:
        detail = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"a stored model is damaged ({detail}). Fit it again") from None


def _parse_document(text: str | None) -> dict[str, Any]:
    """Return a model without its summary. If the summaries of thousands of models stayed alive,
    the garbage collector would take longer than the parser."""
    document = orjson.loads(text or "")
    return {key: value for key, value in document.items() if key in _LOADED_KEYS}


def _deserialize_documents(
    documents: Sequence[Any], find_method: Callable[[str], Method]
) -> StoredModels:
    first = documents[0]
    shared_values = list(map(first.get, _SHARED_KEYS))
    for document in documents:
        if document["format"] > FORMAT_VERSION:
            raise InputError(
                f"a stored model has format {document['format']}, from a newer release of "
                f"duckoutlier; this one reads up to format {FORMAT_VERSION}. Upgrade duckoutlier"
            )
        if document["format"] not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"there is no format {document['format']}")
        if list(map(document.get, _SHARED_KEYS)) != shared_values:
            raise InputError(MIXED_MODELS_MESSAGE)
    spec = _deserialize_spec(first, find_method(first["method"]))
    batches = []
    for group_ids, fit in _deserialize_fits(spec, documents):
        row_counts = np.array([documents[i]["rows"] for i in group_ids], dtype=np.int64)
        error_messages = [
            None if fit else _require_text(documents[i]["problem"], "problem") for i in group_ids
        ]
        if fit:
            spec.build_scoring(fit)  # This raises if the shapes of the arrays are inconsistent.
        batches.append(FitBatch(np.array(group_ids), row_counts, fit, error_messages))
    return StoredModels(
        spec, [_require_text(name, "group_by") for name in first["group_by"]], batches
    )


def _deserialize_spec(document: Any, method: Method) -> FitSpec:
    method.require_storable()
    names = [_require_text(name, "columns") for name in document["columns"]]
    if not names or len(set(map(normalize_name, names))) < len(names):
        raise ValueError("its columns are none, or the same one twice")
    kinds = document["kinds"] if document["format"] > 1 else [ColumnKind.NUMBER] * len(names)
    if document["format"] == 1:
        method = _restrict_to_complete_rows(method)
    has_response = method.response == "required" or document["options"].get("response") is True
    text_formats = document.get("text_formats", {})
    text_columns = text_formats.keys() & document.get("text_columns", ())
    columns = [
        Column(
            name,
            "VARCHAR"
            if name in text_columns
            else _SQL_TYPES[ColumnKind(_FACTOR_KINDS.get(kind, kind))],
            has_response and name == names[-1],
            kind in _FACTOR_KINDS,
            TextFormat.from_dict(text_formats[name]) if name in text_formats else None,
        )
        for name, kind in zip(names, kinds, strict=True)
    ]
    return FitSpec(method, {option.name: option.default for option in method.options}, columns)


@cache
def _restrict_to_complete_rows(method: Method) -> Method:
    """Return `method` as it was in format 1, which scores no row that has a missing cell."""
    return replace(method, allows_missing=False)


def _deserialize_fits(spec: FitSpec, documents: Sequence[Any]) -> Iterator[tuple[list[int], Fit]]:
    """Yield the indices and the stacked fit of the `documents` with the same array shapes. The fit
    is None for those that could not be fitted."""
    indices_by_layout: dict[str | None, list[int]] = {}
    nested_fits = {}
    for index, document in enumerate(documents):
        if "problem" in document:
            layout = None
        elif document["format"] >= FIRST_PACKED_FORMAT:
            layout = document["parameters"]["layout"]
            _verify_checksum(document, compute_packed_checksum(document, document["parameters"]))
        else:
            nested_fits[index] = _deserialize_nested_fit(spec, document)
            layout = repr(map_arrays(_get_array_signature, build_tree(nested_fits[index])))
        indices_by_layout.setdefault(layout, []).append(index)

    for layout, indices in indices_by_layout.items():
        if layout is None:
            yield indices, None
        elif nested_fits:
            fits = [nested_fits[index] for index in indices]
            yield indices, tree_utils.map_structures(lambda *parts: np.concatenate(parts), *fits)
        else:
            tree = unpack_parameters([documents[index]["parameters"] for index in indices])
            yield indices, _build_fit(spec, documents[0]["format"], tree)[0]


def _deserialize_nested_fit(spec: FitSpec, document: Any) -> Fit:
    """Return the fit in a `document` of format 1 or 2. Every array has the shape (1, ...)."""
    fit, tree = _build_fit(spec, document["format"], document["parameters"])
    # Early models of format 1 have no checksum.
    if tree is not None and (document["format"] > 1 or "checksum" in document):
        _verify_checksum(document, compute_nested_checksum(document, tree))
    return fit


def _build_fit(spec: FitSpec, format_version: int, parameters: Any) -> tuple[Fit, Tree]:
    """Return the fit in the newest format, and the tree of its `parameters` if they have one."""
    empty_fit = spec.trace.empty_fit
    migration = spec.method.migrations.get(format_version)
    if migration is None:
        if format_version == 1:
            parameters = nest_parameters(build_tree(empty_fit), parameters)
        fit, tree = decode_part(type(empty_fit), parameters)
        return conform_arrays(empty_fit, fit) if spec.has_fixed_shape else fit, tree
    if migration.stored_type is None:
        earlier_fit, tree = {key: decode_array(data) for key, data in parameters.items()}, None
    else:
        earlier_fit, tree = decode_part(migration.stored_type, parameters)
    with np.errstate(all="ignore"):
        return migration.convert(earlier_fit), tree


def _verify_checksum(document: Any, computed_checksum: str) -> None:
    if document["checksum"] != computed_checksum:
        raise ValueError("it was edited")


def _get_array_signature(array: Array) -> Any:
    return array.shape, array.dtype.kind


def _require_text(value: Any, key: str) -> str:
    if not isinstance(value, str) or not value:
        raise ValueError(f"its {key} must be text, not {value!r}")
    return value
