"""Translation of expressions into the interpreter's instructions.

Each element of a vector gets a register, so `pick` and `stack` need no instruction. A routine
becomes a procedure, and so does a branch that a condition on the whole row selects.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np

from duckoutlier.engines.compiled.opcodes import HEADER_LENGTH, Opcode
from duckoutlier.expressions.nodes import Expression, walk_nodes
from duckoutlier.expressions.parameters import ParameterLayout
from duckoutlier.expressions.text_operations import TEXT_OPERATIONS
from duckoutlier.numerics import Array

_ROW_OPERATIONS = ("cells", "finite", "complete", *TEXT_OPERATIONS)
_CONSTANT_OPERATIONS = ("literal", "missing", "parameter")
_OPCODES = {opcode.name.lower(): opcode for opcode in Opcode} | {
    "and": Opcode.MINIMUM,
    "or": Opcode.MAXIMUM,
    "all": Opcode.MIN,
    "any": Opcode.MAX,
    "rarely": Opcode.WHERE,
}


class Bytecode(NamedTuple):
    """The input has a column for each cell of a row, and then each element of `text_nodes`.
    The output has a column for each element of each expression."""

    instructions: Array
    entry_address: int
    literals: Array
    text_nodes: Sequence[Expression]
    output_width: int
    register_count: int
    procedure_count: int


def lower_expressions(
    expressions: Sequence[Expression], parameters: ParameterLayout, column_count: int
) -> Bytecode:
    """Return the code that computes `expressions` for rows of `column_count` cells.

    `parameters` gives the offset of each parameter in a group's numbers.
    """
    module = _Module(expressions, parameters)
    row_nodes = _find_row_nodes(expressions)
    text_nodes = [node for node in row_nodes if node.op in TEXT_OPERATIONS]
    builder = _ProcedureBuilder(module, expressions, row_nodes)
    builder.load_rows(row_nodes, column_count)
    outputs = builder.build_outputs()
    builder.emit_instruction(Opcode.STORE, outputs)
    entry_address = builder.finish_procedure()
    return Bytecode(
        instructions=np.array(module.instructions, np.int64),
        entry_address=entry_address,
        literals=np.array(list(module.literals), np.float64),
        text_nodes=text_nodes,
        output_width=len(outputs),
        register_count=module.register_count,
        procedure_count=module.procedure_count,
    )


def _find_row_nodes(expressions: Iterable[Expression]) -> list[Expression]:
    return [node for node in walk_nodes(expressions) if node.op in _ROW_OPERATIONS]


def _count_elements(node: Expression) -> int:
    return 1 if node.width is None else node.width


def _is_branch(node: Expression) -> bool:
    """Return whether `node` has a scalar condition, and a first alternative that is no leaf."""
    is_choice = node.op in ("where", "rarely")
    return is_choice and node.args[0].width is None and bool(node.args[1].args)


class _Procedure(NamedTuple):
    address: int
    argument_registers: list[int]
    result_registers: list[int]


class _Routine(NamedTuple):
    """The results and the inputs of the routine that one `call` node invokes."""

    results: tuple[Expression, ...]
    arguments: list[Expression]
    row_nodes: list[Expression]


class _Module:
    """The code of all procedures, and the literals and registers that they share."""

    def __init__(self, expressions: Sequence[Expression], parameters: ParameterLayout) -> None:
        nodes = walk_nodes(expressions)
        values = [0.0, 1.0, np.nan, *(node.value for node in nodes if node.op == "literal")]
        self.literals = {value: index for index, value in enumerate(dict.fromkeys(values))}
        self.parameters = parameters
        self.instructions: list[int] = []
        self.register_count = self.procedure_count = 0
        self._procedures: dict[tuple[int, ...], _Procedure] = {}

        results_by_call = defaultdict[Expression, list[Expression]](list)
        for node in nodes:
            if node.op == "result":
                results_by_call[node.args[0]].append(node.args[1])
        self.routines = {}
        for call, results in results_by_call.items():
            body = walk_nodes(results)
            self.routines[call] = _Routine(
                tuple(sorted(results, key=id)),
                [node for node in body if node.op == "argument"],
                [node for node in body if node.op in _ROW_OPERATIONS],
            )

    def get_literal(self, value: float) -> int:
        return ~self.literals[value]

    def get_constant_operands(self, node: Expression) -> list[int]:
        if node.op != "parameter":
            return [self.get_literal(np.nan if node.op == "missing" else node.value)]
        first = len(self.literals) + self.parameters.slices[node].start
        # The operand of a constant is the complement of its index, so the range descends.
        return list(range(~first, ~first - _count_elements(node), -1))

    def list_dependencies(self, node: Expression) -> Sequence[Expression]:
        """Return the nodes that must be computed before `node`, except a routine's body."""
        if node.op == "result":
            return node.args[:1]
        if node.op == "call":
            return [*node.args, *self.routines[node].row_nodes]
        return node.args

    def get_procedure(
        self, results: Sequence[Expression], inputs: Sequence[Expression]
    ) -> _Procedure:
        """Return the procedure that computes `results` from `inputs`, built on first use."""
        key = (*map(id, results), 0, *map(id, inputs))
        if key not in self._procedures:
            builder = _ProcedureBuilder(self, results, inputs)
            arguments = [register for node in inputs for register in builder.bind_input(node)]
            outputs = builder.build_outputs()
            self._procedures[key] = _Procedure(builder.finish_procedure(), arguments, outputs)
        return self._procedures[key]

    def count_elements(self, node: Expression) -> int:
        """Return the number of elements of `node`. A `call` has those of all its results."""
        if node.op == "call":
            return sum(map(_count_elements, self.routines[node].results))
        return _count_elements(node)


@dataclass(eq=False)
class _Allocation:
    registers: list[int]
    reference_count: int = 0


class _LoweredValue(NamedTuple):
    operands: list[int]
    allocations: Sequence[_Allocation] = ()
    """The allocations that own the registers among `operands`."""


class _ProcedureBuilder:
    """Emits one procedure. A register is reused once the last node that reads it is computed."""

    def __init__(
        self, module: _Module, results: Sequence[Expression], inputs: Collection[Expression]
    ) -> None:
        self._module = module
        self._results = results
        self._instructions: list[int] = []
        self._values: dict[Expression, _LoweredValue] = {}
        self._free_registers: list[int] = []
        self._temporaries: list[_Allocation] = []

        nodes = self._sort_nodes(results, inputs, enters_branches=False)
        available = {*inputs, *nodes}
        self._branch_inputs = {
            node: self._find_inputs(node.args[1], available)
            for node in nodes
            if _is_branch(node) and node.args[1] not in available
        }
        reads = chain.from_iterable(map(self._list_reads, nodes))
        self._remaining_reads = Counter([*results, *reads])

    def _sort_nodes(
        self, results: Iterable[Expression], inputs: Collection[Expression], enters_branches: bool
    ) -> list[Expression]:
        """Return the nodes between `inputs` and `results`, each after its dependencies."""
        visited, nodes = set(inputs), []

        def visit_node(node: Expression) -> None:
            if node in visited or node.op in _CONSTANT_OPERATIONS:
                return
            visited.add(node)
            if _is_branch(node) and not enters_branches:
                dependencies: Sequence[Expression] = node.args[::2]
            else:
                dependencies = self._module.list_dependencies(node)
            for dependency in dependencies:
                visit_node(dependency)
            nodes.append(node)

        for result in results:
            visit_node(result)
        return nodes

    def _find_inputs(
        self, branch: Expression, available: Collection[Expression]
    ) -> list[Expression]:
        """Return the `available` nodes that a branch reads."""
        body = self._sort_nodes([branch], available, enters_branches=True)
        dependencies = chain.from_iterable(map(self._module.list_dependencies, body))
        return [node for node in dict.fromkeys(dependencies) if node in available]

    def _list_reads(self, node: Expression) -> Sequence[Expression]:
        if node in self._branch_inputs:
            return [*node.args[::2], *self._branch_inputs[node]]
        return self._module.list_dependencies(node)

    def bind_input(self, node: Expression) -> list[int]:
        """Return the registers in which the caller puts `node`."""
        value = self._allocate_registers(self._module.count_elements(node))
        self._define_value(node, value)
        return value.operands

    def load_rows(self, row_nodes: Sequence[Expression], column_count: int) -> None:
        """Emit the instructions that compute `row_nodes` from the input's columns."""
        cells = self._load_columns(range(column_count))
        next_column = column_count
        for node in row_nodes:
            if node.op == "cells":
                zero = self._module.get_literal(0.0)
                operands = [
                    zero if j in node.value else register
                    for j, register in enumerate(cells.operands)
                ]
                value = _LoweredValue(operands, cells.allocations)
            elif node.op in TEXT_OPERATIONS:
                value = self._load_columns(range(next_column, next_column + (node.width or 1)))
                next_column += node.width or 1
            else:
                value = self._emit_elementwise(Opcode.FINITE, column_count, [cells.operands])
                if node.op == "complete":
                    value = self._emit_reduction(Opcode.MIN, value.operands)
            self._define_value(node, value)

    def _load_columns(self, columns: Sequence[int]) -> _LoweredValue:
        value = self._allocate_registers(len(columns))
        self.emit_instruction(Opcode.LOAD, _interleave_operands(value.operands, columns))
        return value

    def build_outputs(self) -> list[int]:
        """Emit the body, and return a register for each element of each result."""
        return [
            register
            for result in self._results
            for register in self._move_to_registers(self._compute_node(result).operands)
        ]

    def finish_procedure(self) -> int:
        """Append the procedure to the module, and return its address."""
        self.emit_instruction(Opcode.RETURN, [])
        address = len(self._module.instructions)
        self._module.instructions += self._instructions
        self._module.procedure_count += 1
        return address

    def emit_instruction(self, opcode: Opcode, arguments: Iterable[int]) -> None:
        start = len(self._instructions)
        self._instructions += (opcode.value, 0, *arguments)
        self._instructions[start + HEADER_LENGTH - 1] = len(self._instructions) - start

    def _compute_node(self, node: Expression) -> _LoweredValue:
        if node.op in _CONSTANT_OPERATIONS:
            return _LoweredValue(self._module.get_constant_operands(node))
        if node not in self._values:
            reads = self._list_reads(node)
            sources = [self._compute_node(read) for read in reads]
            first_temporary = len(self._temporaries)
            self._define_value(node, self._emit_node(node, sources))
            for allocation in self._temporaries[first_temporary:]:
                if not allocation.reference_count:
                    self._free_registers += allocation.registers
            del self._temporaries[first_temporary:]
            for read in reads:
                self._release_node(read)
        return self._values[node]

    def _define_value(self, node: Expression, value: _LoweredValue) -> None:
        self._values[node] = value
        for allocation in value.allocations:
            allocation.reference_count += 1

    def _release_node(self, node: Expression) -> None:
        self._remaining_reads[node] -= 1
        if not self._remaining_reads[node] and node in self._values:
            for allocation in self._values[node].allocations:
                allocation.reference_count -= 1
                if not allocation.reference_count:
                    self._free_registers += allocation.registers

    def _allocate_registers(self, count: int) -> _LoweredValue:
        missing_count = count - len(self._free_registers)
        if missing_count > 0:
            first = self._module.register_count
            self._module.register_count += missing_count
            self._free_registers += range(first, first + missing_count)
        # The registers that were freed last are the likeliest to be in the CPU's cache.
        split = len(self._free_registers) - count
        allocation = _Allocation(self._free_registers[split:])
        del self._free_registers[split:]
        self._temporaries.append(allocation)
        return _LoweredValue(allocation.registers, [allocation])

    def _move_to_registers(self, operands: list[int]) -> list[int]:
        if min(operands, default=0) >= 0:
            return operands
        constants = list(dict.fromkeys(operand for operand in operands if operand < 0))
        copies = dict(zip(constants, self._emit_copy(constants).operands, strict=True))
        return [copies.get(operand, operand) for operand in operands]

    def _emit_node(self, node: Expression, sources: Sequence[_LoweredValue]) -> _LoweredValue:
        element_count = _count_elements(node)
        operands = [source.operands for source in sources]
        if node in self._branch_inputs:
            return self._emit_branch(node, operands)
        match node.op:
            case "pick":
                return _LoweredValue([operands[0][i] for i in node.value], sources[0].allocations)
            case "stack":
                allocations = [
                    allocation for source in sources for allocation in source.allocations
                ]
                return _LoweredValue(list(chain.from_iterable(operands)), allocations)
            case "call":
                return self._emit_routine(node, operands)
            case "result":
                call, expression = node.args
                start = 0
                for result in self._module.routines[call].results:
                    if result is expression:
                        break
                    start += _count_elements(result)
                return _LoweredValue(
                    operands[0][start : start + element_count], sources[0].allocations
                )
            case "dot":
                products = self._emit_elementwise(Opcode.MULTIPLY, len(operands[0]), operands)
                return self._emit_reduction(Opcode.SUM, products.operands)
            case "sum" | "max" | "min" | "all" | "any":
                return self._emit_reduction(_OPCODES[node.op], operands[0])
            case "transform" | "take" | "bin" | "lookup":
                return self._emit_table_operation(node, operands[0])
        return self._emit_elementwise(_OPCODES[node.op], element_count, operands)

    def _emit_copy(self, operands: list[int]) -> _LoweredValue:
        target = self._allocate_registers(len(operands))
        self.emit_instruction(Opcode.COPY, _interleave_operands(target.operands, operands))
        return target

    def _emit_elementwise(
        self, opcode: Opcode, element_count: int, operands: list[list[int]]
    ) -> _LoweredValue:
        first, *others = operands
        if len(others) != 1 or min(others[0], default=0) < 0:
            first = self._move_to_registers(first)
        target = self._allocate_registers(element_count)
        vectors = (_broadcast_operands(vector, element_count) for vector in (first, *others))
        self.emit_instruction(opcode, _interleave_operands(target.operands, *vectors))
        return target

    def _emit_reduction(self, opcode: Opcode, operands: list[int]) -> _LoweredValue:
        sources = self._move_to_registers(operands or [self._module.get_literal(0.0)])
        target = self._allocate_registers(1)
        self.emit_instruction(opcode, target.operands + sources)
        return target

    def _emit_table_operation(self, node: Expression, operands: list[int]) -> _LoweredValue:
        table, element_count = node.args[1], _count_elements(node)
        offset = self._module.parameters.slices[table].start
        sources, target = self._move_to_registers(operands), self._allocate_registers(element_count)
        if node.op in ("transform", "take"):
            arguments = [offset, element_count, len(sources), *target.operands, *sources]
        else:
            pairs = _interleave_operands(
                target.operands, _broadcast_operands(sources, element_count)
            )
            arguments = [offset, table.value.shape[2], *pairs]
        self.emit_instruction(_OPCODES[node.op], arguments)
        return target

    def _emit_branch(self, node: Expression, operands: list[list[int]]) -> _LoweredValue:
        condition, otherwise, *inputs = operands
        procedure = self._module.get_procedure([node.args[1]], self._branch_inputs[node])
        target = self._emit_copy(_broadcast_operands(otherwise, _count_elements(node)))
        self._emit_call(procedure, condition, inputs, target)
        return target

    def _emit_routine(self, call: Expression, operands: list[list[int]]) -> _LoweredValue:
        routine = self._module.routines[call]
        procedure = self._module.get_procedure(
            routine.results, [*routine.arguments, *routine.row_nodes]
        )
        arguments = [
            _broadcast_operands(operands[argument.value], _count_elements(argument))
            for argument in routine.arguments
        ]
        target = self._allocate_registers(len(procedure.result_registers))
        true_condition = [self._module.get_literal(1.0)]
        self._emit_call(
            procedure, true_condition, [*arguments, *operands[len(call.args) :]], target
        )
        return target

    def _emit_call(
        self,
        procedure: _Procedure,
        condition: list[int],
        inputs: list[list[int]],
        target: _LoweredValue,
    ) -> None:
        (condition_register,) = self._move_to_registers(condition)
        sources = self._move_to_registers(list(chain.from_iterable(inputs)))
        results = _broadcast_operands(procedure.result_registers, len(target.operands))
        self.emit_instruction(
            Opcode.CALL,
            [
                procedure.address,
                condition_register,
                len(sources),
                *_interleave_operands(procedure.argument_registers, sources),
                *_interleave_operands(target.operands, results),
            ],
        )


def _broadcast_operands(operands: list[int], element_count: int) -> list[int]:
    """Repeat a single operand `element_count` times, and leave a vector of that length as it is."""
    return operands if len(operands) == element_count else operands * element_count


def _interleave_operands(*vectors: Sequence[int]) -> Iterator[int]:
    return chain.from_iterable(zip(*vectors, strict=True))
