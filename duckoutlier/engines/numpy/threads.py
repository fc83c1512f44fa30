"""Worker threads, and the process-wide limit on the threads of BLAS."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import numpy  # noqa: F401  # loads the BLAS library, which the controller must find
from threadpoolctl import ThreadpoolController

# With more columns, matrix products dominate the work, and benefit from several threads.
MAX_SERIAL_COLUMN_COUNT = 32
# With fewer cells, BLAS uses one thread anyway.
MIN_PARALLEL_CELL_COUNT = 1 << 15

ResultType = TypeVar("ResultType")

_controller = ThreadpoolController()
_lock = threading.Lock()
_active_limit = ExitStack()
_reference_count = 0


def start_thread(function: Callable[[], ResultType]) -> Future[ResultType]:
    """Run `function` on a new thread. A pool would reject it once the main thread has exited."""
    future: Future[ResultType] = Future()

    def run_function() -> None:
        try:
            future.set_result(function())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function).start()
    return future


@contextmanager
def limit_blas_threads(row_count: int, column_count: int) -> Iterator[None]:
    """Limit BLAS to one thread while working on a matrix with few columns.

    More threads would gain nothing there, and between calls they busy-wait on the cores that the
    database needs. The limit is process-wide, so it is lifted when the last caller exits.
    """
    if column_count > MAX_SERIAL_COLUMN_COUNT or row_count * column_count < MIN_PARALLEL_CELL_COUNT:
        yield
        return
    _update_reference_count(1)
    try:
        yield
    finally:
        _update_reference_count(-1)


def _update_reference_count(change: int) -> None:
    global _reference_count
    with _lock:
        if not _reference_count:
            _active_limit.enter_context(_apply_limit_in_thread())
        _reference_count += change
        if not _reference_count:
            _active_limit.close()


@contextmanager
def _apply_limit_in_thread() -> Iterator[None]:
    """Set the limit on a dedicated thread, since only the thread that sets it can lift it."""
    is_applied, is_released = threading.Event(), threading.Event()

    def hold_limit() -> None:
        try:
            with _controller.limit(limits=1, user_api="blas"):
                is_applied.set()
                is_released.wait()
        finally:
            is_applied.set()

    future = start_thread(hold_limit)
    try:
        is_applied.wait()
        yield
    finally:
        is_released.set()
        future.result()
