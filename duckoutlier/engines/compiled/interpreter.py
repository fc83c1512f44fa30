"""The interpreter, as numba compiles it. `opcodes` describes its instructions.

Every array is a raw pointer. The loops over a block's rows have no branch that depends on a row,
so LLVM vectorizes them.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from duckoutlier.engines.compiled.elementary import compute_exp, compute_log
from duckoutlier.engines.compiled.jit import compile_function, compile_inline, compile_into_caller
from duckoutlier.engines.compiled.opcodes import (
    BLOCK_ROWS,
    FRAME_LENGTH,
    HEADER_LENGTH,
    REGISTER_STRIDE,
    Opcode,
)

Pointer: TypeAlias = Any


class MachineState(NamedTuple):
    """The state with which one instruction runs."""

    code: Pointer
    start: int
    end: int
    """`code[start:end]` are the instruction's arguments."""
    registers: Pointer
    row_count: int
    literals: Pointer
    literal_count: int
    parameters: Pointer
    parameter_start: int


def run_bytecode(
    code: Pointer,
    entry_address: int,
    literals: Pointer,
    literal_count: int,
    parameters: Pointer,
    parameter_count: int,
    group_ends: Pointer,
    group_count: int,
    inputs: Pointer,
    row_stride: int,
    column_stride: int,
    outputs: Pointer,
    registers: Pointer,
    stack: Pointer,
) -> int:
    """Compute the outputs of rows that are sorted by group.

    Args:
        parameters: (group, parameter).
        group_ends: The index of the row after each group's last.
        inputs: (row, column), with strides that count elements.
        outputs: (row, element).
        registers: Scratch space of `REGISTER_STRIDE` numbers for each register.
        stack: Scratch space of `FRAME_LENGTH` integers for each procedure.
    """
    first_row = 0
    for group in range(group_count):
        while first_row < group_ends[group]:
            row_count = min(BLOCK_ROWS, group_ends[group] - first_row)
            address, frame = entry_address, 0
            while frame >= 0:
                opcode, next_address = code[address], address + code[address + 1]
                machine = MachineState(
                    code,
                    address + HEADER_LENGTH,
                    next_address,
                    registers,
                    row_count,
                    literals,
                    literal_count,
                    parameters,
                    group * parameter_count,
                )
                if opcode == Opcode.LOAD:
                    _load_inputs(machine, inputs, first_row * row_stride, row_stride, column_stride)
                elif opcode == Opcode.STORE:
                    _store_outputs(machine, outputs, first_row)
                elif opcode == Opcode.CALL:
                    selected_count = _pass_arguments(machine, stack, frame + 2)
                    if selected_count > 0:
                        stack[frame], stack[frame + 1] = address, row_count
                        frame += FRAME_LENGTH
                        next_address, row_count = code[machine.start], selected_count
                elif opcode == Opcode.RETURN:
                    frame -= FRAME_LENGTH
                    if frame >= 0:
                        call_address, row_count = stack[frame], stack[frame + 1]
                        _return_results(machine, call_address, stack, frame + 2, row_count)
                        next_address = call_address + code[call_address + 1]
                else:
                    _execute_instruction(machine, opcode)
                address = next_address
            first_row += row_count
    return 0


@compile_into_caller
def _execute_instruction(machine: MachineState, opcode: int) -> None:
    if opcode == Opcode.COPY:
        for index in range(machine.start, machine.end, 2):
            _copy_operand(machine, machine.code[index], machine.code[index + 1])
    elif opcode == Opcode.ABS:
        _apply_unary(machine, np.abs)
    elif opcode == Opcode.SQRT:
        _apply_unary(machine, np.sqrt)
    elif opcode == Opcode.LOG:
        _apply_unary(machine, compute_log)
    elif opcode == Opcode.EXP:
        _apply_unary(machine, compute_exp)
    elif opcode == Opcode.SIGN:
        _apply_unary(machine, _get_sign)
    elif opcode == Opcode.FLOOR:
        _apply_unary(machine, np.floor)
    elif opcode == Opcode.NOT:
        _apply_unary(machine, np.logical_not)
    elif opcode == Opcode.OVERFLOW:
        _apply_unary(machine, _replace_nan)
    elif opcode == Opcode.FINITE:
        _apply_unary(machine, np.isfinite)
    elif opcode == Opcode.ADD:
        _apply_binary(machine, np.add)
    elif opcode == Opcode.SUBTRACT:
        _apply_binary(machine, np.subtract)
    elif opcode == Opcode.MULTIPLY:
        _apply_binary(machine, np.multiply)
    elif opcode == Opcode.DIVIDE:
        _apply_binary(machine, np.divide)
    elif opcode == Opcode.GREATER:
        _apply_binary(machine, np.greater)
    elif opcode == Opcode.AT_LEAST:
        _apply_binary(machine, np.greater_equal)
    elif opcode == Opcode.EQUALS:
        _apply_binary(machine, np.equal)
    elif opcode == Opcode.MAXIMUM:
        _apply_binary(machine, _get_maximum)
    elif opcode == Opcode.MINIMUM:
        _apply_binary(machine, _get_minimum)
    elif opcode == Opcode.WHERE:
        _apply_ternary(machine, _select_value)
    elif opcode == Opcode.CLIP:
        _apply_ternary(machine, _clip_value)
    elif opcode == Opcode.BETWEEN:
        _apply_ternary(machine, _is_between)
    elif opcode == Opcode.SUM:
        _reduce_registers(machine, np.add)
    elif opcode == Opcode.MAX:
        _reduce_registers(machine, _get_maximum)
    elif opcode == Opcode.MIN:
        _reduce_registers(machine, _get_minimum)
    elif opcode == Opcode.TRANSFORM:
        _multiply_by_matrix(machine)
    elif opcode == Opcode.TAKE:
        _take_elements(machine)
    elif opcode == Opcode.BIN:
        _count_edges(machine)
    elif opcode == Opcode.LOOKUP:
        _look_up_entries(machine)


@compile_inline
def _get_sign(x: float) -> float:
    return 1.0 if x > 0.0 else (-1.0 if x < 0.0 else x)


@compile_inline
def _replace_nan(x: float) -> float:
    return np.inf if np.isnan(x) else x


@compile_inline
def _get_maximum(x: float, y: float) -> float:
    """Return the larger number, or NaN if either is NaN, as numpy does."""
    return x if (x > y) | np.isnan(x) else y


@compile_inline
def _get_minimum(x: float, y: float) -> float:
    return x if (x < y) | np.isnan(x) else y


@compile_inline
def _select_value(condition: float, then: float, otherwise: float) -> float:
    return then if condition > 0.0 else otherwise


@compile_inline
def _clip_value(x: float, low: float, high: float) -> float:
    return _get_minimum(high, _get_maximum(low, x))


@compile_inline
def _is_between(x: float, low: float, high: float) -> bool:
    return (x >= low) & (x <= high)


@compile_inline
def _clip_index(index: float, length: int) -> int:
    """Return the nearest valid index, or 0 for NaN."""
    bounded = index if index > 0.0 else 0.0
    return int(bounded if bounded < length - 1 else length - 1.0)


@compile_inline
def _get_constant(machine: MachineState, operand: int) -> float:
    index = ~operand
    if index < machine.literal_count:
        return machine.literals[index]
    return machine.parameters[machine.parameter_start + index - machine.literal_count]


@compile_inline
def _get_register_offset(machine: MachineState, address: int) -> int:
    return machine.code[address] * REGISTER_STRIDE


@compile_function
def _fill_register(machine: MachineState, target: int, value: float) -> None:
    for row in range(machine.row_count):
        machine.registers[target + row] = value


@compile_function
def _copy_operand(machine: MachineState, target_register: int, operand: int) -> None:
    target, source = target_register * REGISTER_STRIDE, operand * REGISTER_STRIDE
    if operand < 0:
        _fill_register(machine, target, _get_constant(machine, operand))
    else:
        for row in range(machine.row_count):
            machine.registers[target + row] = machine.registers[source + row]


@compile_function
def _apply_unary(machine: MachineState, function: Callable[..., Any]) -> None:
    registers = machine.registers
    for address in range(machine.start, machine.end, 2):
        target = _get_register_offset(machine, address)
        source = _get_register_offset(machine, address + 1)
        for row in range(machine.row_count):
            registers[target + row] = function(registers[source + row])


@compile_function
def _apply_binary(machine: MachineState, function: Callable[..., Any]) -> None:
    code, registers = machine.code, machine.registers
    for address in range(machine.start, machine.end, 3):
        target = _get_register_offset(machine, address)
        left = _get_register_offset(machine, address + 1)
        right = _get_register_offset(machine, address + 2)
        if left < 0:
            constant = _get_constant(machine, code[address + 1])
            for row in range(machine.row_count):
                registers[target + row] = function(constant, registers[right + row])
        elif right < 0:
            constant = _get_constant(machine, code[address + 2])
            for row in range(machine.row_count):
                registers[target + row] = function(registers[left + row], constant)
        else:
            for row in range(machine.row_count):
                registers[target + row] = function(registers[left + row], registers[right + row])


@compile_function
def _apply_ternary(machine: MachineState, function: Callable[..., Any]) -> None:
    code, registers = machine.code, machine.registers
    for address in range(machine.start, machine.end, 4):
        target = _get_register_offset(machine, address)
        first = _get_register_offset(machine, address + 1)
        second = _get_register_offset(machine, address + 2)
        third = _get_register_offset(machine, address + 3)
        second_constant = _get_constant(machine, code[address + 2]) if second < 0 else 0.0
        third_constant = _get_constant(machine, code[address + 3]) if third < 0 else 0.0
        if second < 0 and third < 0:
            for row in range(machine.row_count):
                x = registers[first + row]
                registers[target + row] = function(x, second_constant, third_constant)
        elif second < 0:
            for row in range(machine.row_count):
                x = registers[first + row]
                registers[target + row] = function(x, second_constant, registers[third + row])
        elif third < 0:
            for row in range(machine.row_count):
                x = registers[first + row]
                registers[target + row] = function(x, registers[second + row], third_constant)
        else:
            for row in range(machine.row_count):
                x, y = registers[first + row], registers[second + row]
                registers[target + row] = function(x, y, registers[third + row])


@compile_function
def _reduce_registers(machine: MachineState, function: Callable[..., Any]) -> None:
    registers, target = machine.registers, _get_register_offset(machine, machine.start)
    _copy_operand(machine, machine.code[machine.start], machine.code[machine.start + 1])
    for address in range(machine.start + 2, machine.end):
        source = _get_register_offset(machine, address)
        for row in range(machine.row_count):
            registers[target + row] = function(registers[target + row], registers[source + row])


@compile_function
def _multiply_by_matrix(machine: MachineState) -> None:
    """Execute TRANSFORM. Zero weights are skipped, and each loop over the rows adds two terms."""
    code, registers, start = machine.code, machine.registers, machine.start
    matrix = machine.parameter_start + code[start]
    target_count, source_count = code[start + 1], code[start + 2]
    for i in range(target_count):
        target = _get_register_offset(machine, start + 3 + i)
        _fill_register(machine, target, 0.0)
        pending_source, pending_weight = 0, 0.0
        for j in range(source_count):
            weight = machine.parameters[matrix + i * source_count + j]
            source = _get_register_offset(machine, start + 3 + target_count + j)
            if pending_weight == 0.0:
                pending_source, pending_weight = source, weight
            elif weight != 0.0:
                for row in range(machine.row_count):
                    pending_term = registers[pending_source + row] * pending_weight
                    registers[target + row] += pending_term + registers[source + row] * weight
                pending_weight = 0.0
        if pending_weight != 0.0:
            for row in range(machine.row_count):
                registers[target + row] += registers[pending_source + row] * pending_weight


@compile_function
def _take_elements(machine: MachineState) -> None:
    code, start = machine.code, machine.start
    indices = machine.parameter_start + code[start]
    target_count, source_count = code[start + 1], code[start + 2]
    for i in range(target_count):
        index = _clip_index(machine.parameters[indices + i], source_count)
        _copy_operand(machine, code[start + 3 + i], code[start + 3 + target_count + index])


@compile_function
def _count_edges(machine: MachineState) -> None:
    code, registers = machine.code, machine.registers
    edges, edge_count = machine.parameter_start + code[machine.start], code[machine.start + 1]
    for address in range(machine.start + 2, machine.end, 2):
        target = _get_register_offset(machine, address)
        source = _get_register_offset(machine, address + 1)
        _fill_register(machine, target, 0.0)
        for index in range(edges, edges + edge_count):
            edge = machine.parameters[index]
            for row in range(machine.row_count):
                registers[target + row] += 1.0 if registers[source + row] >= edge else 0.0
        edges += edge_count


@compile_function
def _look_up_entries(machine: MachineState) -> None:
    code, registers = machine.code, machine.registers
    table, entry_count = machine.parameter_start + code[machine.start], code[machine.start + 1]
    for address in range(machine.start + 2, machine.end, 2):
        target = _get_register_offset(machine, address)
        source = _get_register_offset(machine, address + 1)
        for row in range(machine.row_count):
            index = _clip_index(registers[source + row], entry_count)
            registers[target + row] = machine.parameters[table + index]
        table += entry_count


@compile_function
def _load_inputs(
    machine: MachineState, inputs: Pointer, offset: int, row_stride: int, column_stride: int
) -> None:
    for address in range(machine.start, machine.end, 2):
        target = _get_register_offset(machine, address)
        column = offset + machine.code[address + 1] * column_stride
        for row in range(machine.row_count):
            machine.registers[target + row] = inputs[column + row * row_stride]


@compile_function
def _store_outputs(machine: MachineState, outputs: Pointer, first_row: int) -> None:
    column_count = machine.end - machine.start
    for column in range(column_count):
        source = _get_register_offset(machine, machine.start + column)
        for row in range(machine.row_count):
            outputs[(first_row + row) * column_count + column] = machine.registers[source + row]


@compile_function
def _pass_arguments(machine: MachineState, stack: Pointer, selection: int) -> int:
    """List the rows that meet a CALL's condition at `stack[selection:]`, gather their arguments,
    and return their number."""
    code, registers, start = machine.code, machine.registers, machine.start
    condition, selected_count = _get_register_offset(machine, start + 1), 0
    for row in range(machine.row_count):
        stack[selection + selected_count] = row
        selected_count += 1 if registers[condition + row] > 0.0 else 0
    if selected_count == 0:
        return 0
    for address in range(start + 3, start + 3 + 2 * code[start + 2], 2):
        if selected_count == machine.row_count:
            _copy_operand(machine, code[address], code[address + 1])
            continue
        target = _get_register_offset(machine, address)
        source = _get_register_offset(machine, address + 1)
        for index in range(selected_count):
            registers[target + index] = registers[source + stack[selection + index]]
    return selected_count


@compile_function
def _return_results(
    machine: MachineState, call_address: int, stack: Pointer, selection: int, caller_row_count: int
) -> None:
    """Scatter a procedure's results to the caller's rows at `stack[selection:]`."""
    code, registers, start = machine.code, machine.registers, call_address + HEADER_LENGTH
    for address in range(start + 3 + 2 * code[start + 2], call_address + code[call_address + 1], 2):
        if machine.row_count == caller_row_count:
            _copy_operand(machine, code[address], code[address + 1])
            continue
        target = _get_register_offset(machine, address)
        source = _get_register_offset(machine, address + 1)
        for index in range(machine.row_count):
            registers[target + stack[selection + index]] = registers[source + index]
