"""Evaluation of a stack of groups' expressions, by numpy or by the compiled interpreter.

Both compute the same expressions, and their results differ by rounding at most. numpy needs no
start-up time, and the interpreter is many times faster on each batch.
"""

import threading
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from duckoutlier.engines.compiled.library import CompiledLibrary, load_library
from duckoutlier.engines.compiled.lowering import Bytecode, lower_expressions
from duckoutlier.engines.numpy import threads
from duckoutlier.engines.numpy.buffering import shrink_ufunc_buffer
from duckoutlier.engines.numpy.cells import CellMatrix, batch_by_size, compute_padded_indices
from duckoutlier.engines.numpy.serialization import ExpressionHeader, ExpressionStack, OutputSet
from duckoutlier.expressions.evaluator import NumpyEvaluator
from duckoutlier.expressions.nodes import Expression, walk_nodes
from duckoutlier.expressions.text_operations import compute_text_operation
from duckoutlier.numerics import Array

# Work is the number of operations times the number of source rows. numpy takes about 2 ns for each
# unit, since it runs on small batches. Above these amounts of work, the interpreter repays the time
# to load it, or the time to compile it, which each machine spends once.
MIN_WORK_TO_LOAD = 50_000_000
MIN_WORK_TO_COMPILE = 1_000_000_000
BATCH_ROWS = 2048
# Formatting a reason in Python for 5% of the rows costs as much as this many operations per row.
REASON_OPERATIONS = 300
REASON_OPERATIONS_PER_COLUMN = 10
# On larger matrices, BLAS gains more than the interpreter saves.
MAX_COMPILED_MATRIX_SIZE = 128 * 128

# An expression's intermediate values should stay in the cache, but BLAS needs many rows at once.
MAX_BLOCK_CELLS = 1 << 17
MIN_BLOCK_ROWS = 128
# numpy is fastest along a contiguous last axis. With fewer columns, that repays a transposed copy.
MAX_TRANSPOSED_COLUMN_COUNT = 32
# Evaluating some groups separately costs about as much as this many cells of padding.
MAX_PADDING_CELLS = 1 << 13


class _EvaluationCost(NamedTuple):
    operation_count: int
    """A routine's operations count once for each call."""
    max_matrix_size: int


_costs = WeakKeyDictionary[ExpressionHeader, _EvaluationCost]()
_bytecodes = WeakKeyDictionary[OutputSet, Bytecode]()
_lowering_lock = threading.Lock()
_uncompiled_work = 0
"""The work that this process has done in numpy because no compiled interpreter was cached."""


def choose_library(header: ExpressionHeader, source_row_count: int) -> CompiledLibrary | None:
    """Return the compiled code if it is worth loading for `source_row_count` rows, or None."""
    global _uncompiled_work
    operation_count = _get_cost(header).operation_count
    work = operation_count * source_row_count
    if work < MIN_WORK_TO_LOAD:
        return None
    library = load_library(may_compile=max(work, _uncompiled_work) >= MIN_WORK_TO_COMPILE)
    if library is None:
        _uncompiled_work += operation_count * BATCH_ROWS
    return library


def evaluate_outputs(
    stack: ExpressionStack,
    outputs: OutputSet,
    cells: CellMatrix,
    row_counts: Array,
    library: CompiledLibrary | None,
) -> list[Array]:
    """Return each expression's values as (row, element). A vocabulary gives an array for each row.

    Args:
        cells: The rows of the stack's first group, then those of its second, and so on.
        row_counts: The number of rows of each group.
        library: The result of `choose_library`.
    """
    numeric = [node for node in outputs.expressions if node not in stack.vocabularies]
    if library and _get_cost(stack.header).max_matrix_size <= MAX_COMPILED_MATRIX_SIZE:
        bytecode = _get_bytecode(stack.header, outputs, numeric)
        values = _evaluate_compiled(library, bytecode, stack, numeric, cells, row_counts)
    else:
        with (
            threads.limit_blas_threads(*cells.values.shape),
            shrink_ufunc_buffer(),
            np.errstate(all="ignore"),
        ):
            values = _evaluate_in_numpy(stack, numeric, outputs.use_counts, cells, row_counts)
    results = dict(zip(numeric, values, strict=True))
    return [
        results[node]
        if node in results
        else _repeat_vocabularies(stack.vocabularies[node], row_counts)
        for node in outputs.expressions
    ]


def _repeat_vocabularies(vocabularies: Array, row_counts: Array) -> Array:
    """Return a reference to its group's vocabulary for each row."""
    references = np.fromiter(vocabularies, object, len(vocabularies))
    # numpy 2.0 would `repeat` the objects without the GIL, and corrupt their refcounts.
    return references[np.arange(len(row_counts)).repeat(row_counts)]


def _get_cost(header: ExpressionHeader) -> _EvaluationCost:
    if (cost := _costs.get(header)) is None:
        cost = _costs[header] = _estimate_cost(header)
    return cost


def _estimate_cost(header: ExpressionHeader) -> _EvaluationCost:
    nodes = walk_nodes(header.expressions)
    call_counts = Counter(node.args[1] for node in nodes if node.op == "result")
    repeated_count = len(walk_nodes(call_counts)) * max(call_counts.values(), default=0)
    matrices = (node.args[1].value for node in nodes if node.op == "transform")
    sizes = (matrix.shape[1] * matrix.shape[2] for matrix in matrices)
    reason_count = REASON_OPERATIONS + REASON_OPERATIONS_PER_COLUMN * len(header.slots)
    return _EvaluationCost(len(nodes) + repeated_count + reason_count, max(sizes, default=0))


def _evaluate_compiled(
    library: CompiledLibrary,
    bytecode: Bytecode,
    stack: ExpressionStack,
    expressions: Sequence[Expression],
    cells: CellMatrix,
    row_counts: Array,
) -> list[Array]:
    """Run the interpreter. It handles only numbers, so the text operations are its inputs."""
    inputs = [cells.values.T]
    for node in bytecode.text_nodes:
        vocabularies = [stack.indexed_vocabularies[arg] for arg in node.args]
        column = cells.values[:, node.value]
        inputs.append(compute_text_operation(node, vocabularies, column, row_counts, cells.texts))
    rows = cells.values
    if bytecode.text_nodes:
        # Column-major order keeps the copies of the many text results contiguous.
        rows = np.concatenate(inputs, out=np.empty((sum(map(len, inputs)), len(rows)))).T
    matrix = library.run_bytecode(bytecode, rows, stack.numbers, row_counts.cumsum())
    ends = accumulate((1 if node.width is None else node.width for node in expressions), initial=0)
    return [matrix[:, start:end] for start, end in pairwise(ends)]


def _get_bytecode(
    header: ExpressionHeader, outputs: OutputSet, expressions: Sequence[Expression]
) -> Bytecode:
    with _lowering_lock:  # otherwise every thread would lower them for its first batch
        if (bytecode := _bytecodes.get(outputs)) is None:
            bytecode = lower_expressions(expressions, header.parameters, len(header.slots))
            _bytecodes[outputs] = bytecode
        return bytecode


def _evaluate_in_numpy(
    stack: ExpressionStack,
    expressions: Sequence[Expression],
    use_counts: Mapping[Expression, int],
    cells: CellMatrix,
    row_counts: Array,
) -> list[Array]:
    results: list[Array] = []
    for groups, rows, x in _split_into_blocks(cells.values, row_counts):
        evaluator = NumpyEvaluator(x, cells.texts, stack.get_parameters(groups), use_counts)
        block = [evaluator.evaluate(expression).swapaxes(1, 2) for expression in expressions]
        if not results:
            results = [np.empty((len(cells.values), part.shape[2]), part.dtype) for part in block]
        for result, values in zip(results, block, strict=True):
            result[rows] = values
    return results


def _split_into_blocks(
    values: Array, row_counts: Array
) -> Iterator[tuple[Array, Array | slice, Array]]:
    """Yield each block's groups, its rows, and their values as (group, column, row). A group that
    is shorter than the others of its block repeats its last row."""
    row_count, column_count = values.shape
    block_rows = max(MAX_BLOCK_CELLS // column_count, MIN_BLOCK_ROWS)
    groups = np.arange(len(row_counts))
    if len(groups) == 1:
        for start in range(0, row_count, block_rows):
            rows = slice(start, start + block_rows)
            x = values[rows].T
            yield (
                groups,
                rows,
                (x.copy() if column_count < MAX_TRANSPOSED_COLUMN_COUNT else x)[None],
            )
        return
    first_rows = row_counts.cumsum() - row_counts
    for block in batch_by_size(row_counts, block_rows, MAX_PADDING_CELLS // column_count):
        indices = compute_padded_indices(first_rows[block], row_counts[block])
        yield block, indices, np.ascontiguousarray(values[indices].swapaxes(1, 2))
