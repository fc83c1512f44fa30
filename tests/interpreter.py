"""A context manager that makes a query's UDFs use the compiled interpreter."""

from contextlib import contextmanager

from duckoutlier.engines.compiled import library
from duckoutlier.engines.numpy import evaluators


@contextmanager
def use_interpreter(monkeypatch):
    """Use the compiled interpreter at any size. Yields the row count of each of its runs."""
    row_counts = []
    run_bytecode = library.CompiledLibrary.run_bytecode

    def run_and_count(interpreter, bytecode, inputs, *arguments):
        row_counts.append(len(inputs))
        return run_bytecode(interpreter, bytecode, inputs, *arguments)

    with monkeypatch.context() as patches:
        patches.setattr(library.CompiledLibrary, "run_bytecode", run_and_count)
        patches.setattr(evaluators, "MIN_WORK_TO_LOAD", 0)
        patches.setattr(evaluators, "MIN_WORK_TO_COMPILE", 0)
        yield row_counts
