"""The interpreter's instruction set.

The code is an array of integers. An instruction is its opcode, its length and its arguments.

A register holds one number for each row of a block. A condition is 0 or 1. An operand is the index
of a register or, if it is negative, the complement (`~`) of the index of a constant. The constants
are the code's literals, followed by the parameters of the rows' group.
"""

from enum import IntEnum, auto

HEADER_LENGTH = 2
"""An instruction's opcode and length."""
BLOCK_ROWS = 64
"""Longer blocks push the registers out of the CPU's caches, and shorter ones decode more often."""
REGISTER_STRIDE = BLOCK_ROWS + 8
"""With a power of two, all registers would compete for the same cache sets."""
FRAME_LENGTH = BLOCK_ROWS + 2
"""A stack frame has the address of a CALL, the caller's row count, and the selected rows."""


class Opcode(IntEnum):
    # For each element: the target register and one operand. Only COPY takes a constant.
    COPY = auto()
    ABS = auto()
    SQRT = auto()
    LOG = auto()
    EXP = auto()
    SIGN = auto()
    FLOOR = auto()
    NOT = auto()
    OVERFLOW = auto()
    FINITE = auto()

    # For each element: the target register and two operands, of which one may be a constant.
    ADD = auto()
    SUBTRACT = auto()
    MULTIPLY = auto()
    DIVIDE = auto()
    GREATER = auto()
    AT_LEAST = auto()
    EQUALS = auto()
    MAXIMUM = auto()
    MINIMUM = auto()

    # For each element: the target register, a register and two operands.
    WHERE = auto()
    CLIP = auto()
    BETWEEN = auto()

    # The target register, and the registers to reduce.
    SUM = auto()
    MAX = auto()
    MIN = auto()

    # The offset of a parameter, the numbers of targets and of sources, and then their registers.
    TRANSFORM = auto()
    TAKE = auto()

    # The offset of a parameter and the length of its rows. Then, for each element, the target
    # register and the source register.
    BIN = auto()
    LOOKUP = auto()

    # For each element: a register and a column of the input.
    LOAD = auto()
    # For each column of the output: a register.
    STORE = auto()

    # A procedure's address, a condition register and the number of arguments. Then a target
    # register and a source register for each argument, and the same for each result. The procedure
    # runs on the rows that meet the condition, and the results of the other rows are left as is.
    CALL = auto()
    RETURN = auto()
