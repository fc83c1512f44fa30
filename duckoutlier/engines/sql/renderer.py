"""Rendering of expressions as scalar SQL, with one SQL expression for each element of a vector."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_case, write_number
from duckoutlier.expressions.digests import collect_salts, format_prefix
from duckoutlier.expressions.nodes import Expression, walk_nodes
from duckoutlier.expressions.text_operations import MAX_CODE

_ELEMENTWISE_TEMPLATES = {
    "add": "({} + {})",
    "subtract": "({} - {})",
    "multiply": "({} * {})",
    "divide": "({} / {})",
    "greater": "({} > {})",
    "at_least": "({} >= {})",
    "equals": "({} = {})",
    "between": "({} BETWEEN {} AND {})",
    "and": "({} AND {})",
    "or": "({} OR {})",
    "not": "(NOT {})",
    "abs": "abs({})",
    "sqrt": "sqrt({})",
    "log": "ln({})",
    "exp": "exp({})",
    "sign": "sign({})",
    "floor": "floor({})",
    "maximum": "greatest({}, {})",
    "minimum": "least({}, {})",
    # When most values are within the bounds, this is several times faster than least(greatest()).
    "clip": "CASE WHEN {0} BETWEEN {1} AND {2} THEN {0} WHEN {0} > {2} THEN {2} ELSE {1} END",
    "where": "CASE WHEN {} THEN {} ELSE {} END",
    "rarely": "CASE WHEN {} THEN {} ELSE {} END",
}
_TABLE_OPERATIONS = ("transform", "take", "bin", "lookup")
_OPERATIONS_THAT_REPEAT_ARGUMENTS = ("clip", *_TABLE_OPERATIONS)
# A longer sum is split into a balanced tree, to stay within the parsers' limits on nesting depth.
_MAX_FLAT_SUM_TERMS = 16


class CellSql(NamedTuple):
    """SQL for each cell of a row."""

    values: Sequence[str]
    finite_tests: Sequence[str] = ()
    """For each cell, a condition that it is finite. It may be NULL where the cell is NULL."""
    texts: Mapping[int, str] = {}
    """The entries of `values` that are categories, by index."""


class ParameterRenderer(Protocol):
    """Supplies the SQL for a fit's parameters."""

    def render_parameter(self, node: Expression, index: int) -> str:
        """Return SQL for the element at the flat `index` of the parameter `node`."""

    def get_constant_condition(self, condition: Expression) -> bool | None:
        """Return the value of a boolean parameter if all groups are known to share it, or None."""


class ExpressionRenderer:
    """Renders expressions, and turns common subexpressions into columns of nested subqueries.

    The rendered SQL is valid over the FROM item that `wrap_source` returns.

    Args:
        cells: SQL for the cells of a row.
        expressions: All expressions that will be rendered, to count the uses of each node.
        parameters: Supplies SQL for the parameter nodes.
        delegated: SQL to substitute for some nodes. It must give a list for a vector.
        prefix: The prefix of the generated column aliases.
        write_literal: Converts a number to SQL.
        nan_is_greatest: Whether the engine orders NaN above infinity.
    """

    def __init__(
        self,
        cells: CellSql,
        expressions: Sequence[Expression],
        parameters: ParameterRenderer,
        delegated: Mapping[Expression, str] | None = None,
        prefix: str = "t",
        write_literal: Callable[[float], str] = write_number,
        nan_is_greatest: bool = True,
    ) -> None:
        self._cells = cells
        self._parameters = parameters
        self._delegated = delegated or {}
        self._prefix = prefix
        self._write_literal = write_literal
        self._nan_is_greatest = nan_is_greatest
        self._use_counts = _count_sql_uses(expressions, self._delegated)
        self._elements: dict[Expression, list[str]] = {}
        self._depths: dict[Expression, int] = {}
        """For each node, the index of the first layer that can read its SQL."""
        self._filter_depth = 0
        """The index of the layer that has the WHERE clause, or 0 if there is no filter."""
        self.layers: list[dict[str, str]] = []
        """For each subquery from the innermost, the SQL of the columns that it adds, by alias."""
        self.column_aliases: list[str] = []

    def render_elements(self, node: Expression) -> list[str]:
        """Return a SQL expression for each element of `node`."""
        if node not in self._elements:
            self._elements[node] = self._render_node(node)
            self._depths[node] = max(self._depths.get(part, 0) for part in (node, *node.args))
            if self._use_counts[node] > 1:
                self.render_columns(node)
        return self._elements[node]

    def render_columns(self, node: Expression) -> list[str]:
        """Like `render_elements`, but return aliases or literals, which are cheap to repeat."""
        elements = self.render_elements(node)
        if node.args and not all(element.isidentifier() for element in elements):
            self._elements[node] = self.add_columns(elements, node)
        return self._elements[node]

    def add_columns(self, elements: Sequence[str], node: Expression | None = None) -> list[str]:
        """Add a column for each SQL expression in `elements`, and return the aliases.

        Args:
            node: The node that `elements` render. Without it, they may read only the source.
        """
        node_depth = 0 if node is None else self._depths.get(node, 0)
        depth = max(self._filter_depth, node_depth)
        if depth == len(self.layers):
            self.layers.append({})
        first_index = len(self.column_aliases)
        aliases = [f"{self._prefix}{first_index + i}" for i in range(len(elements))]
        self.column_aliases += aliases
        self.layers[depth].update(zip(aliases, elements, strict=True))
        if node is not None:
            self._depths[node] = depth + 1
        return aliases

    def add_filter(self, condition: str) -> None:
        """Filter the rows by `condition` before any column that is added later is computed."""
        self.layers += [{"passes_filter": condition}, {}]
        self._filter_depth = len(self.layers) - 1

    def wrap_source(self, builder: QueryBuilder, from_item: str) -> str:
        """Return `from_item` wrapped in the subqueries that compute the added columns."""
        for depth, layer in enumerate(self.layers):
            projections = join_commas("*", (f"{sql} AS {alias}" for alias, sql in layer.items()))
            select_sql = f"SELECT {projections} FROM {from_item}"
            if depth > 0 and depth == self._filter_depth:
                select_sql += " WHERE passes_filter"
            from_item = builder.make_subquery("terms", select_sql)
        return from_item

    def _render_node(self, node: Expression) -> list[str]:
        indices = range(1 if node.width is None else node.width)
        if node in self._delegated:
            return self._render_delegated(node)
        if node.op in ("where", "rarely") and node.args[0].op == "parameter":
            condition_value = self._parameters.get_constant_condition(node.args[0])
            if condition_value is not None:
                branch = self.render_elements(node.args[1 if condition_value else 2])
                return [_get_broadcast_element(branch, i) for i in indices]
        if node.op in _ELEMENTWISE_TEMPLATES:
            template = _ELEMENTWISE_TEMPLATES[node.op]
            operands = [self._render_operand(node, argument) for argument in node.args]
            return [
                template.format(*(_get_broadcast_element(operand, i) for operand in operands))
                for i in indices
            ]
        if node.op == "parameter":
            return [self._parameters.render_parameter(node, i) for i in indices]
        if node.op in _TABLE_OPERATIONS:
            return [self._render_table_operation(node, i) for i in indices]
        if node.op in ("level", "code_level"):
            return [self._render_level(node)]
        return self._render_vector_operation(node) if node.args else self._render_leaf(node)

    def _render_operand(self, node: Expression, argument: Expression) -> list[str]:
        if node.op == "where" and not node.is_condition and argument.op == "finite":
            # CASE treats NULL as false, and is faster without a coalesce around its condition.
            return list(self._cells.finite_tests)
        return self.render_elements(argument)

    def _render_delegated(self, node: Expression) -> list[str]:
        elements = [self._delegated[node]]
        if node.width is not None:
            (list_alias,) = self.add_columns(elements, node)
            elements = [f"{list_alias}[{i + 1}]" for i in range(node.width)]
        return [f"({element} > 0)" for element in elements] if node.is_condition else elements

    def _render_leaf(self, node: Expression) -> list[str]:
        cells = self._cells
        match node.op:
            case "cells":
                zero = self._write_literal(0)
                return [zero if j in cells.texts else sql for j, sql in enumerate(cells.values)]
            case "finite":
                return [f"coalesce({test}, FALSE)" for test in cells.finite_tests]
            case "complete":
                return [f"({' AND '.join(cells.finite_tests)})"]
            case "missing":
                return ["NULL"]
            case "literal":
                return [self._write_literal(node.value)]
        raise ValueError(f"there is no SQL for the operation {node.op!r}")

    def _render_level(self, node: Expression) -> str:
        """Return SQL for the index of a cell's text in its group's vocabulary, or for -1."""
        if node.op == "level":
            text_sql = self._cells.texts[node.value]
        else:
            number = self._cells.values[node.value]
            limit = self._write_literal(MAX_CODE)
            is_code = f"abs({number}) < {limit} AND {number} = floor({number})"
            code_sql = write_case(is_code, f"CAST(CAST({number} AS BIGINT) AS VARCHAR)")
            (text_sql,) = self.add_columns([code_sql], node)
        (vocabularies,) = node.args
        digest_aliases = {
            salt: self.add_columns([render_digest(text_sql, salt)], node)[0]
            for salt in collect_salts(vocabularies.value.flat)
        }
        branches = []
        for index, entries in enumerate(vocabularies.value.T.tolist()):
            if all(entry is None for entry in entries):
                continue
            entry_sql = self._parameters.render_parameter(vocabularies, index)
            digests = [digest_aliases[salt] for salt in collect_salts(entries)]
            if digests:
                test = f"{entry_sql} IN ({join_commas(text_sql, digests)})"
            else:
                test = f"{text_sql} = {entry_sql}"
            branches.append(f"WHEN {test} THEN {self._write_literal(index)}")
        unmatched = self._write_literal(-1)
        return f"CASE {' '.join(branches)} ELSE {unmatched} END" if branches else unmatched

    def _render_vector_operation(self, node: Expression) -> list[str]:
        operands = [self.render_elements(argument) for argument in node.args]
        first = operands[0]
        match node.op:
            case "overflow":
                infinity = self._write_literal(float("inf"))
                if self._nan_is_greatest:
                    return [f"least({element}, {infinity})" for element in first]
                aliases = self.render_columns(node.args[0])
                return [write_case(f"{alias} < {infinity}", alias, infinity) for alias in aliases]
            case "pick":
                return [first[i] for i in node.value]
            case "stack":
                return [element for operand in operands for element in operand]
            case "dot":
                pairs = zip(*operands, strict=True)
                return [self._write_sum([f"{left} * {right}" for left, right in pairs])]
            case "sum":
                return [self._write_sum(first)]
            case "all":
                return [f"({' AND '.join(first)})"]
            case "any":
                return [f"({' OR '.join(first)})"]
            case "max" | "min":
                function = "greatest" if node.op == "max" else "least"
                return [f"{function}({join_commas(first)})" if len(first) > 1 else first[0]]
        raise ValueError(f"there is no SQL for the operation {node.op!r}")

    def _render_table_operation(self, node: Expression, index: int) -> str:
        """Return one element of an operation whose second argument is a table of parameters."""
        operand = self.render_elements(node.args[0])
        table = node.args[1]
        if node.op == "take":
            return _write_binary_search(self._parameters.render_parameter(table, index), operand)

        row_length = table.value.shape[2]
        is_triangular = node.op == "transform" and node.value
        entry_count = index + 1 if is_triangular else row_length
        entries = [
            self._parameters.render_parameter(table, index * row_length + j)
            for j in range(entry_count)
        ]
        zero, one = self._write_literal(0), self._write_literal(1)
        if node.op == "transform":
            pairs = zip(operand, entries, strict=False)
            return self._write_sum([f"{x} * {weight}" for x, weight in pairs if weight != zero])
        element = _get_broadcast_element(operand, index)
        if node.op == "lookup":
            return _write_binary_search(element, entries)
        return self._write_sum([write_case(f"{element} >= {edge}", one, zero) for edge in entries])

    def _write_sum(self, addends: Sequence[str]) -> str:
        if len(addends) <= _MAX_FLAT_SUM_TERMS:
            return f"({' + '.join(addends) or self._write_literal(0)})"
        half = len(addends) // 2
        return f"({self._write_sum(addends[:half])} + {self._write_sum(addends[half:])})"


def _count_sql_uses(
    expressions: Sequence[Expression], delegated: Mapping[Expression, str]
) -> Counter[Expression]:
    """Count the uses of each node. A use that repeats the node's SQL counts as two."""
    use_counts = Counter(expressions)
    for node in walk_nodes(expressions, excluded=delegated):
        for argument in node.args:
            is_broadcast = node.op in _ELEMENTWISE_TEMPLATES and argument.width != node.width
            is_repeated = is_broadcast or node.op in _OPERATIONS_THAT_REPEAT_ARGUMENTS
            use_counts[argument] += 2 if is_repeated else 1
    return use_counts


def _get_broadcast_element(elements: Sequence[str], index: int) -> str:
    return elements[index % len(elements)]


def _write_binary_search(index_sql: str, entries: Sequence[str], first_index: int = 0) -> str:
    """Return nested CASE expressions that select the entry nearest to `index_sql`."""
    if len(set(entries)) == 1:
        return entries[0]
    half = len(entries) // 2
    lower = _write_binary_search(index_sql, entries[:half], first_index)
    upper = _write_binary_search(index_sql, entries[half:], first_index + half)
    return write_case(f"{index_sql} < {first_index + half}", lower, upper)


def render_digest(text_sql: str, salt: str) -> str:
    """Return SQL for the `digest_text` of the expression `text_sql`."""
    prefix_sql = quote_string(format_prefix(salt))
    return f"({prefix_sql} || md5({quote_string(salt)} || {text_sql}))"


class _NoParameters:
    def render_parameter(self, node: Expression, index: int) -> str:
        raise ValueError("an expression that is rendered inline may not have parameters")

    def get_constant_condition(self, condition: Expression) -> None:
        return None


def render_inline(expression: Expression, cells: CellSql) -> str:
    """Return self-contained SQL for a short scalar `expression` that has no parameters."""
    return ExpressionRenderer(cells, [], _NoParameters()).render_elements(expression)[0]
