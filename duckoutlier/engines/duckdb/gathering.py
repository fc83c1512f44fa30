"""Collecting the rows of small groups in memory while a query streams them in.

The groups are numbered by size, and consecutive groups form a bucket. Rows arrive sorted by group,
although from several threads, so only a few buckets are open at a time. DuckDB emits sorted rows in
long runs, often all on one thread, so full buckets are processed on separate threads.

`gather_plan.py` writes the SQL that drives this.
"""

import itertools
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from duckoutlier.engines.duckdb.query_state import SOURCE_CHANGED_MESSAGE
from duckoutlier.engines.numpy.cells import assign_buckets
from duckoutlier.engines.numpy.threads import start_thread
from duckoutlier.errors import InputError
from duckoutlier.numerics import Array


@dataclass
class RowBucket:
    """All rows of some consecutive groups, in their order of arrival."""

    group_ids: Array
    """Shape (row,)."""
    numbers: Array
    """Shape (column, row)."""
    text_chunks: dict[int, pa.Array] = field(default_factory=dict)
    """The texts of consecutive rows in row-major order, by the index of the chunk's first row."""

    def concatenate_texts(self) -> pa.Array | None:
        """Return all texts in row-major order, or None if the rows have no text columns."""
        chunks = [self.text_chunks[first_row] for first_row in sorted(self.text_chunks)]
        return pa.concat_arrays(chunks) if chunks else None


class BucketCollector:
    """Copies rows into their buckets, and processes each full bucket. It is thread-safe.

    Args:
        group_sizes: Shape (group,). The row count of each group, in ascending order.
        column_count: The number of columns, which determines how many rows a bucket holds.
        compute_result: Computes the result of a full bucket.
        thread_count: The maximum number of buckets that are processed at the same time.
        has_fixed_shape: Whether the results of all buckets have the same shape.
    """

    def __init__(
        self,
        group_sizes: Array,
        column_count: int,
        compute_result: Callable[[RowBucket], pa.Array],
        thread_count: int,
        has_fixed_shape: bool = True,
    ) -> None:
        self._compute_result = compute_result
        self._bucket_by_group = assign_buckets(group_sizes, column_count, has_fixed_shape)
        # By bucket. A thread reserves rows under the lock, and then writes them without it.
        self._unreserved_counts = np.bincount(self._bucket_by_group, group_sizes).astype(np.int64)
        self._unwritten_counts = self._unreserved_counts.copy()
        self._remaining_bucket_count = int(np.count_nonzero(self._unreserved_counts))
        self._open_buckets: dict[int, RowBucket] = {}
        self._lock = threading.Lock()
        self._thread_count = thread_count
        self._worker_semaphore = threading.Semaphore(thread_count)
        self._pending_results: deque[Future[pa.Array]] = deque()

    @property
    def is_finished(self) -> bool:
        return self._remaining_bucket_count == 0

    def add_rows(self, group_ids: Array, numbers: Array, texts: pa.Array | None) -> Array:
        """Copy a batch of rows into their buckets.

        Args:
            group_ids: Shape (row,).
            numbers: Shape (row, column).
            texts: The rows' texts in row-major order, if there are text columns.

        Returns:
            Shape (row,). The id of each bucket that is now full, at one of its rows. -1 elsewhere.
        """
        row_count = len(group_ids)
        bucket_ids = self._bucket_by_group[group_ids]
        full_bucket_ids = np.full(row_count, -1, np.int32)
        boundaries = np.flatnonzero(bucket_ids[1:] != bucket_ids[:-1]) + 1
        for start, end in itertools.pairwise([0, *boundaries.tolist(), row_count]):
            bucket_id = int(bucket_ids[start])
            bucket, first_row = self._reserve_rows(bucket_id, end - start, numbers.shape[1])
            destination = slice(first_row, first_row + end - start)
            bucket.group_ids[destination] = group_ids[start:end]
            bucket.numbers[:, destination] = numbers[start:end].T
            if texts is not None:
                texts_per_row = len(texts) // row_count
                bucket.text_chunks[first_row] = texts[start * texts_per_row : end * texts_per_row]
            with self._lock:
                self._unwritten_counts[bucket_id] -= end - start
                if self._unwritten_counts[bucket_id] == 0:
                    full_bucket_ids[start] = bucket_id
        return full_bucket_ids

    def _reserve_rows(
        self, bucket_id: int, row_count: int, column_count: int
    ) -> tuple[RowBucket, int]:
        """Return the bucket, and the index of the first of `row_count` rows reserved in it."""
        with self._lock:
            free_count = int(self._unreserved_counts[bucket_id])
            if row_count > free_count:
                raise InputError(SOURCE_CHANGED_MESSAGE)
            if bucket_id not in self._open_buckets:
                self._open_buckets[bucket_id] = RowBucket(
                    np.empty(free_count, np.int32), np.empty((column_count, free_count))
                )
            self._unreserved_counts[bucket_id] -= row_count
            bucket = self._open_buckets[bucket_id]
            return bucket, len(bucket.group_ids) - free_count

    def process_bucket(self, bucket_id: int) -> list[pa.Array]:
        """Start processing a full bucket, and return the results of zero or more buckets.

        The call waits for the oldest results until at most `thread_count` are pending, which bounds
        the rows in memory. The call for the last bucket returns all remaining results.
        """
        with self._lock:
            bucket = self._open_buckets.pop(bucket_id)
            self._remaining_bucket_count -= 1
            is_last = self._remaining_bucket_count == 0
            # With no other work to overlap, starting a thread would only add latency.
            runs_inline = is_last and not self._pending_results
            if not runs_inline:
                self._pending_results.append(start_thread(partial(self._run_worker, bucket)))
            max_pending_count = 0 if is_last else self._thread_count
            excess_count = len(self._pending_results) - max_pending_count
            awaited = [self._pending_results.popleft() for _ in range(excess_count)]
        if runs_inline:
            return [self._compute_result(bucket)]
        return [future.result() for future in awaited]

    def _run_worker(self, bucket: RowBucket) -> pa.Array:
        with self._worker_semaphore:
            return self._compute_result(bucket)
