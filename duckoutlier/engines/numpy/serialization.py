"""Serialization of each group's fitted expressions, so that a query can carry them as a BLOB.

A group's bytes are the length of a header, the header, the parameters and the vocabularies. Groups
whose expressions have the same template have the same header. It holds no executable code, only
the names of operations.
"""

import json
import zlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import cached_property, lru_cache

import numpy as np

from duckoutlier.engines.numpy.cells import ColumnSlot
from duckoutlier.explanations.formatting import ReasonFormatter
from duckoutlier.expressions.evaluator import count_uses
from duckoutlier.expressions.nodes import Expression, walk_nodes
from duckoutlier.expressions.parameters import (
    ExpressionTemplate,
    ParameterLayout,
    merge_common_subexpressions,
)
from duckoutlier.expressions.text_operations import Vocabulary, index_vocabularies
from duckoutlier.numerics import Array

_LENGTH_BYTES = 8
# The groups of one batch seldom have more distinct headers than this.
_MAX_CACHED_HEADERS = 16


def serialize_expressions(
    expressions: Sequence[Expression],
    group_count: int,
    slots: Sequence[ColumnSlot],
    formatter: ReasonFormatter | None,
    explanation_length: int,
) -> list[bytes]:
    """Return the serialized `expressions` of each group.

    Args:
        slots: The location of each column in the rows that a UDF will receive.
        formatter: Formats reasons from the last `explanation_length` expressions.
    """
    expressions = merge_common_subexpressions(expressions)
    formatter_fields = astuple(formatter) if formatter else None
    fields = [
        ExpressionTemplate.from_expressions(expressions),
        slots,
        formatter_fields,
        explanation_length,
    ]
    header = zlib.compress(json.dumps(fields).encode())
    header = len(header).to_bytes(_LENGTH_BYTES, "little") + header
    parameters = ParameterLayout(expressions)
    blobs = [header + numbers.tobytes() for numbers in parameters.pack(group_count)]
    if parameters.vocabularies:
        for group in range(group_count):
            texts = [node.value[group].tolist() for node in parameters.vocabularies]
            blobs[group] += json.dumps(texts).encode()
    return blobs


class OutputSet:
    """Expressions that are evaluated together, and share their common subexpressions."""

    def __init__(self, expressions: Sequence[Expression]) -> None:
        self.expressions = expressions

    @cached_property
    def use_counts(self) -> dict[Expression, int]:
        return count_uses(self.expressions)


class ExpressionHeader:
    """The decoded header: all that groups with the same expression template have in common."""

    def __init__(self, compressed: bytes) -> None:
        fields = json.loads(zlib.decompress(compressed))
        template_fields, slots, formatter_fields, explanation_length = fields
        self.expressions = ExpressionTemplate(*template_fields).to_expressions()
        self.parameters = ParameterLayout(self.expressions)
        self.slots = [ColumnSlot.from_json_data(slot) for slot in slots]
        self.formatter = ReasonFormatter(*formatter_fields) if formatter_fields else None
        value_count = len(self.expressions) - explanation_length
        self.value_outputs = [
            OutputSet([expression]) for expression in self.expressions[:value_count]
        ]
        self.explanation_outputs = OutputSet(self.expressions[value_count:])

    @cached_property
    def level_columns(self) -> set[int]:
        """The categories whose levels are read. Encoding the others, often free text, is slow."""
        return {
            node.value for node in walk_nodes(self.expressions) if node.op in ("level", "inspect")
        }


_decode_header = lru_cache(maxsize=_MAX_CACHED_HEADERS)(ExpressionHeader)


@dataclass(frozen=True, eq=False)
class ExpressionStack:
    """The stacked parameters of the groups that share a header."""

    header: ExpressionHeader
    group_indices: Array
    """The indices of those groups in the input of `deserialize_expressions`."""
    numbers: Array
    """(group, parameter)."""
    vocabularies: Mapping[Expression, Array]
    """Each is (group, level)."""

    @cached_property
    def indexed_vocabularies(self) -> dict[Expression, list[Vocabulary]]:
        """`vocabularies` in the form that the text operations take."""
        return {node: index_vocabularies(entries) for node, entries in self.vocabularies.items()}

    def get_parameters(self, selection: Array | slice) -> dict[Expression, Array]:
        """Return the value of every parameter node for the selected groups."""
        vocabularies = {node: texts[selection] for node, texts in self.vocabularies.items()}
        return self.header.parameters.unpack(self.numbers[selection]) | vocabularies


def deserialize_expressions(blobs: Iterable[bytes]) -> list[ExpressionStack]:
    """Return a stack for each distinct header among the groups' serialized expressions."""
    bodies_by_header: dict[bytes, dict[int, bytes]] = {}
    header = b""
    bodies: dict[int, bytes] = {}
    for index, blob in enumerate(blobs):
        # Comparing with the previous header is faster than hashing this one.
        if not (header and blob.startswith(header)):
            header = blob[: _LENGTH_BYTES + int.from_bytes(blob[:_LENGTH_BYTES], "little")]
            bodies = bodies_by_header.setdefault(header, {})
        bodies[index] = blob[len(header) :]
    return [
        _decode_bodies(_decode_header(header[_LENGTH_BYTES:]), bodies)
        for header, bodies in bodies_by_header.items()
    ]


def _decode_bodies(header: ExpressionHeader, bodies: Mapping[int, bytes]) -> ExpressionStack:
    """Stack the parameters and vocabularies in `bodies`, which are keyed by group index."""
    byte_count = header.parameters.size * np.dtype(np.float64).itemsize
    numbers = np.frombuffer(b"".join([body[:byte_count] for body in bodies.values()]), np.float64)
    vocabularies = {}
    if header.parameters.vocabularies:
        texts_by_group = [json.loads(body[byte_count:]) for body in bodies.values()]
        texts_by_node = zip(*texts_by_group, strict=True)
        for node, texts in zip(header.parameters.vocabularies, texts_by_node, strict=True):
            vocabularies[node] = np.array(texts, dtype=object)
    group_indices = np.fromiter(bodies, np.intp, len(bodies))
    return ExpressionStack(header, group_indices, numbers.reshape(len(bodies), -1), vocabularies)
