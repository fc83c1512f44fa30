"""The state that Python keeps for a query between UDF calls: the rows that it is still collecting.

Each execution of a plan gets an id, which its UDF calls pass along. The state is freed when the
last row has been processed, or when a UDF fails.
"""

import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple, Protocol, TypeVar

from duckoutlier.engines.duckdb.compat import TRANSACTION_ID_SQL
from duckoutlier.errors import InputError

SOURCE_CHANGED_MESSAGE = "the source changed while it was being read"
# DuckDB does not notify a UDF when it abandons a query. The query's state is freed when its
# connection begins an execution in another transaction, or after this timeout.
IDLE_TIMEOUT_SECONDS = 6 * 3600
EXECUTION_OWNER_SQL = f"duckoutlier_connection(), {TRANSACTION_ID_SQL}"
"""SQL for the two fields of an `ExecutionOwner`."""


class ExecutionOwner(NamedTuple):
    connection_name: str
    transaction_id: int


class ExecutionState(Protocol):
    @property
    def is_finished(self) -> bool: ...


@dataclass
class _Execution:
    state: ExecutionState
    owner: ExecutionOwner
    last_used_seconds: float


_id_counter = itertools.count()
active_executions: dict[int, _Execution] = {}


def begin_execution(state: ExecutionState, owner: ExecutionOwner) -> int:
    """Register a new execution and return its id. Also free the state of abandoned executions."""
    now = time.monotonic()
    for other_id, other in list(active_executions.items()):
        is_superseded = (
            other.owner.connection_name == owner.connection_name and other.owner != owner
        )
        if is_superseded or now - other.last_used_seconds > IDLE_TIMEOUT_SECONDS:
            active_executions.pop(other_id, None)
    execution_id = next(_id_counter)
    if not state.is_finished:
        active_executions[execution_id] = _Execution(state, owner, now)
    return execution_id


StateT = TypeVar("StateT", bound=ExecutionState)


@contextmanager
def resume_execution(execution_id: int, state_type: type[StateT]) -> Iterator[StateT]:
    """Yield an execution's state, and free it afterwards if it has finished or the block raises."""
    execution = active_executions.get(execution_id)
    if execution is None or not isinstance(execution.state, state_type):
        raise InputError(SOURCE_CHANGED_MESSAGE)
    execution.last_used_seconds = time.monotonic()
    try:
        yield execution.state
    except BaseException:
        active_executions.pop(execution_id, None)
        raise
    if execution.state.is_finished:
        active_executions.pop(execution_id, None)
