"""A compiled interpreter for expressions. It matches the numpy evaluator, and releases the GIL.

`lowering` turns expressions into the instructions of `opcodes`, and `interpreter` executes them.
`library` compiles the interpreter with numba once, and later loads the machine code from a cache.
"""
