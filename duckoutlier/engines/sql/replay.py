"""Execution of a method's fit one pass at a time, between the subqueries of a statement.

A fit is an ordinary function that requests passes. After each pass it is rerun from the start with
the recorded outputs, until it requests a new pass or returns. Only a little algebra is repeated.
The recorded outputs are a checkpoint, which the query carries as a BLOB.
"""

import json
import logging
import math
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from duckoutlier.core import tree_utils
from duckoutlier.core.fit_spec import FitBatch, FitSpec
from duckoutlier.engines.sql.out_of_core_fit import OutOfCoreContext
from duckoutlier.engines.sql.passes import PassResult, SqlPass
from duckoutlier.engines.sql.quantiles import NO_COLLECTION_LIMIT, CollectionLimit
from duckoutlier.errors import MethodError
from duckoutlier.expressions.parameters import ParameterLayout
from duckoutlier.numerics import Array

_LENGTH_BYTES = 8

logger = logging.getLogger(__name__)


class FitProgress(NamedTuple):
    """The state of one group's fit between two passes."""

    checkpoint: bytes
    next_pass: SqlPass | None
    results: Sequence[FitBatch] = ()
    """The finished fit or its error message, once `next_pass` is None."""


def list_passes(spec: FitSpec) -> list[SqlPass]:
    """Return the passes that every out-of-core group requests, from a dry run."""
    recorder = _PassRecorder(spec)
    spec.run_fit(recorder)
    return recorder.recorded_passes


def advance_fit(
    spec: FitSpec,
    group_id: int,
    row_count: int,
    checkpoint: bytes,
    pass_result: PassResult | None,
    limit: CollectionLimit = NO_COLLECTION_LIMIT,
) -> FitProgress:
    """Run one group's fit until it requests a pass that has not run yet, or finishes.

    Args:
        row_count: The number of usable rows in the group.
        checkpoint: That of the previous call, or empty for the first.
        pass_result: The result of the pass that the previous call requested, if any.
        limit: Bounds the number of values that a quantile pass may fetch.
    """
    group_ids = np.array([group_id])
    row_counts = np.array([row_count], np.float64)
    if not spec.has_enough_rows(row_counts)[0]:
        return FitProgress(checkpoint, None, [spec.reject_small_groups(group_ids, row_counts)])
    context = _ReplayContext(spec, row_counts, limit, checkpoint, pass_result)
    try:
        results = spec.fit_groups(group_ids, context)
    except _PassNeededError as suspension:
        return FitProgress(context.checkpoint, suspension.sql_pass)
    # A fit that ended early is replayed after each of the query's remaining passes.
    return FitProgress(context.checkpoint, None, results)


class _PassRecorder(OutOfCoreContext):
    """Records the SQL passes of a dry run. One pass of a `FitContext` may take several of them."""

    def __init__(self, spec: FitSpec) -> None:
        super().__init__(spec.trace.setup, np.zeros(0))
        self.recorded_passes: list[SqlPass] = []

    def run_pass(self, sql_pass: SqlPass) -> Any:
        self.recorded_passes.append(sql_pass)
        return sql_pass.empty_output


class _PassNeededError(Exception):
    """Suspends a fit at a pass whose result is not available yet."""

    def __init__(self, sql_pass: SqlPass) -> None:
        self.sql_pass = sql_pass


class _ReplayContext(OutOfCoreContext):
    """Answers passes from a checkpoint, and extends it by the newest pass's output.

    The checkpoint has two records for each pass: its fingerprint and start time, and then its
    output. A record is the length of a JSON header, the header, and the data of its arrays.
    """

    def __init__(
        self,
        spec: FitSpec,
        row_counts: Array,
        limit: CollectionLimit,
        checkpoint: bytes,
        pass_result: PassResult | None,
    ) -> None:
        super().__init__(spec.trace.setup, row_counts, limit)
        self.checkpoint = checkpoint
        self._pass_result = pass_result
        self._read_offset = 0

    def run_pass(self, sql_pass: SqlPass) -> Any:
        fingerprint = _compute_fingerprint(sql_pass)
        if self._is_at_end():
            self._append_record((np.array([fingerprint, time.perf_counter()]),))
            raise _PassNeededError(sql_pass)
        ((recorded_fingerprint, start_time),) = self._read_record(tuple)
        if not math.isclose(recorded_fingerprint, fingerprint, rel_tol=1e-6):
            raise MethodError("fit is not repeatable: seed its random numbers from an option")
        if self._is_at_end():
            assert self._pass_result is not None
            self._append_record(sql_pass.compute_output(self._pass_result))
            if sql_pass.is_needed.any():
                logger.debug(
                    "out-of-core pass %s: %d rows, %.3f s",
                    sql_pass.name,
                    self.row_counts[0],
                    time.perf_counter() - start_time,
                )
        return self._read_record(type(sql_pass.empty_output))

    def _is_at_end(self) -> bool:
        return self._read_offset == len(self.checkpoint)

    def _append_record(self, record: Any) -> None:
        buffers = []

        def describe_array(array: Array) -> Any:
            if array.dtype == object:
                return [array.shape, "object", array.ravel().tolist()]
            buffers.append(array.tobytes())
            return [array.shape, array.dtype.str, None]

        header = json.dumps(tree_utils.to_json_data(record, describe_array)).encode()
        header_length = len(header).to_bytes(_LENGTH_BYTES, "little")
        self.checkpoint = b"".join([self.checkpoint, header_length, header, *buffers])

    def _read_record(self, record_type: type) -> Any:
        def read_array(description: Any) -> Array:
            shape, dtype, texts = description
            if texts is not None:
                return np.array(texts, object).reshape(shape)
            byte_count = math.prod(shape) * np.dtype(dtype).itemsize
            return np.frombuffer(self._read_bytes(byte_count), dtype).reshape(shape)

        header_length = int.from_bytes(self._read_bytes(_LENGTH_BYTES), "little")
        header = json.loads(self._read_bytes(header_length))
        return tree_utils.from_json_data(record_type, header, read_array)

    def _read_bytes(self, byte_count: int) -> bytearray:
        start = self._read_offset
        self._read_offset += byte_count
        return bytearray(memoryview(self.checkpoint)[start : self._read_offset])


def _compute_fingerprint(sql_pass: SqlPass) -> float:
    """Return a continuous checksum of the pass's parameters, which rounding barely changes."""
    parameter_values = ParameterLayout(sql_pass.all_expressions).pack(1)
    return float(np.nansum(np.abs(np.arctan(parameter_values))))
