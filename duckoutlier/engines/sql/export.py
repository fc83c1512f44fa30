"""Export of stored models as one SELECT that needs neither Python nor this package."""

import re
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from duckoutlier.core.columns import find_category_indices
from duckoutlier.core.fit_spec import FitBatch, FitSpec
from duckoutlier.core.scoring import SCORE_OUTPUT
from duckoutlier.engines.sql.constants import (
    ALIAS_PREFIX,
    DOUBLE,
    GROUP_ALIAS,
    NUMERIC,
    ConstantRenderer,
    NumericType,
)
from duckoutlier.engines.sql.dialects import Dialect
from duckoutlier.engines.sql.group_keys import GroupKey
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import INFINITY, join_commas, write_case, write_number
from duckoutlier.engines.sql.renderer import CellSql, ExpressionRenderer
from duckoutlier.engines.sql.scoring import build_score_columns
from duckoutlier.errors import InputError
from duckoutlier.expressions.nodes import walk_nodes

# PostgreSQL raises an error if a product of doubles overflows or underflows. That cannot happen
# while all magnitudes lie between these bounds and their reciprocals. Other rows are scored in
# NUMERIC, which is slow.
MAX_SAFE_VALUE = 1e30
MAX_SAFE_PARAMETER = 1e110
# A parameter this small is only ever added, so it cannot cause an underflow.
MAX_NEGLIGIBLE_PARAMETER = 1e-299

# This keeps PostgreSQL from inlining a subquery's expressions into the enclosing query.
_OPTIMIZATION_BARRIER = " OFFSET 0"
_BATCH_ALIAS = f"{ALIAS_PREFIX}batch"
_SCORE_ALIAS = f"{ALIAS_PREFIX}score"
_CUTOFF_ALIAS = f"{ALIAS_PREFIX}cutoff"


class ModelExporter:
    """Writes the query that scores a source with stored models.

    Args:
        spec: The method, options and columns of the models.
        batches: The models. The groups of one batch have the same shape, and share an expression.
        keys: The group columns.
        dialect: That of the database that will run the query.
    """

    def __init__(
        self, spec: FitSpec, batches: Sequence[FitBatch], keys: Sequence[GroupKey], dialect: Dialect
    ) -> None:
        self._spec = spec
        self._dialect = dialect
        self._batches: list[FitBatch] = []
        self._omitted_checks: list[str] = []
        for batch in batches:
            if batch.fit is not None:
                fit, omitted_checks = spec.method.restrict_to_sql(batch.fit, spec.columns)
                self._batches.append(batch._replace(fit=fit))
                self._omitted_checks += omitted_checks
        if not self._batches:
            raise InputError(f"no group has a model: {batches[0].error_messages[0]}")
        row_counts: dict[int, int] = {}
        for batch in self._batches:
            row_counts.update(zip(batch.group_ids.tolist(), batch.row_counts.tolist(), strict=True))
        self._keys = [key.redact_values(row_counts) for key in keys]
        self._score_expressions = [
            spec.build_scoring(batch.fit).outputs[SCORE_OUTPUT] for batch in self._batches
        ]
        self._cell_aliases = [f"{ALIAS_PREFIX}x{j}" for j in range(spec.column_count)]
        self._category_indices = find_category_indices(spec.columns)
        self._parameter_columns: dict[str, dict[int, str]] = {}

    def write_query(self, source: str, prefix: str) -> str:
        """Return the query over the table `source`. `prefix` starts each added column's name."""
        score_columns = build_score_columns(
            f"o.{_SCORE_ALIAS}", f"CAST(o.{_CUTOFF_ALIAS} AS DOUBLE)"
        )
        result_names = [self._dialect.quote_name(prefix + name) for name in score_columns]
        result_list = _write_select_list(score_columns.values(), result_names)
        cells = [self._dialect.write_cell(column) for column in self._spec.columns]
        cell_list = _write_select_list(cells, self._cell_aliases)
        if self._dialect.name == "postgres":
            query = self._write_lateral_query(source, cell_list, result_list)
        else:
            query = self._write_nested_query(source, cell_list, result_list)
        return _write_omission_comment(self._omitted_checks) + self._dialect.translate_sql(query)

    def _write_nested_query(self, source: str, cell_list: str, result_list: str) -> str:
        """Add columns in nested subqueries, and exclude the internal ones at the end."""
        builder = QueryBuilder()
        score, renderers = self._render_score(self._cell_aliases, DOUBLE)
        projections = join_commas("s.*", cell_list, self._group_aliases)
        rows = builder.make_subquery(
            "cells", f"SELECT {projections} FROM {source} AS s {self._write_groups_join()}"
        )
        internal_aliases = [*self._cell_aliases, *self._group_aliases]
        for renderer in renderers:
            rows = renderer.wrap_source(builder, rows)
            internal_aliases += renderer.column_aliases
        excluded = join_commas(internal_aliases, _SCORE_ALIAS)
        scored = f"SELECT *, {score} AS {_SCORE_ALIAS} FROM {rows}"
        return f"SELECT * EXCLUDE ({excluded}), {result_list} FROM ({scored}) AS o"

    def _write_lateral_query(self, source: str, cell_list: str, result_list: str) -> str:
        """Compute the score in a lateral subquery, since PostgreSQL has no `* EXCLUDE`."""
        score = self._write_numeric_score()
        if self._has_safe_parameters():
            double_score = self._select_score(self._cell_aliases, DOUBLE)
            score = write_case(self._write_has_unsafe_cell(), score, f"({double_score})")
        cells = f"(SELECT {cell_list}{_OPTIMIZATION_BARRIER}) AS x"
        scored = (
            f"SELECT {_SCORE_ALIAS}, {_CUTOFF_ALIAS} FROM {cells} "
            f"CROSS JOIN LATERAL {_hide_cost(score)}{_OPTIMIZATION_BARRIER}"
        )
        rows = f"{source} AS s {self._write_groups_join()}"
        return f"SELECT s.*, {result_list} FROM {rows} CROSS JOIN LATERAL ({scored}) AS o"

    def _write_numeric_score(self) -> str:
        """Return SQL that computes the score in NUMERIC, and converts it to a DOUBLE."""
        # A cast through TEXT keeps all digits of a double.
        cells = [
            alias if j in self._category_indices else f"CAST(CAST({alias} AS TEXT) AS NUMERIC)"
            for j, alias in enumerate(self._cell_aliases)
        ]
        select_sql = self._select_score(cells, NUMERIC)
        # A cast to DOUBLE raises an error outside that type's range.
        as_double = write_case("abs(score) < 1e-307", "0", "CAST(score AS DOUBLE)")
        as_double = write_case("score > 1e308", INFINITY, as_double)
        return f"(SELECT {as_double} FROM ({select_sql}{_OPTIMIZATION_BARRIER}) AS exact)"

    def _write_has_unsafe_cell(self) -> str:
        """Return a condition that a row has a finite, nonzero cell outside the safe range."""
        unsafe_ranges = [
            (write_number(0), write_number(1 / MAX_SAFE_VALUE)),
            (write_number(MAX_SAFE_VALUE), INFINITY),
        ]
        tests = [
            f"(abs({alias}) > {low} AND abs({alias}) < {high})"
            for j, alias in enumerate(self._cell_aliases)
            if j not in self._category_indices
            for low, high in unsafe_ranges
        ]
        return " OR ".join(tests) or "FALSE"

    def _select_score(self, cells: Sequence[str], numeric_type: NumericType) -> str:
        """Return a correlated SELECT of one row's `score`, given SQL for its cells."""
        builder = QueryBuilder(_OPTIMIZATION_BARRIER)
        aliases = [f"{ALIAS_PREFIX}y{j}" for j in range(len(cells))]
        score, renderers = self._render_score(aliases, numeric_type)
        rows = builder.make_subquery("cells", f"SELECT {_write_select_list(cells, aliases)}")
        layers = [layer for renderer in renderers for layer in renderer.layers]
        for projections in _prune_projections(layers, score, aliases):
            rows = builder.make_subquery("terms", f"SELECT {join_commas(projections)} FROM {rows}")
        return f"SELECT {score} AS score FROM {rows}"

    def _render_score(
        self, cell_aliases: Sequence[str], numeric_type: NumericType
    ) -> tuple[str, list[ExpressionRenderer]]:
        """Return SQL for the score, and the renderers whose added columns it reads."""
        texts = {j: cell_aliases[j] for j in self._category_indices}
        finite_tests = [
            f"({alias} IS NOT NULL)" if j in texts else self._write_finite_test(alias, numeric_type)
            for j, alias in enumerate(cell_aliases)
        ]
        cells = CellSql(cell_aliases, finite_tests, texts)
        renderers, branches = [], []
        for batch_index, batch in enumerate(self._batches):
            expression = self._score_expressions[batch_index]
            renderer = ExpressionRenderer(
                cells,
                [expression],
                ConstantRenderer(batch.group_ids, self._parameter_columns, numeric_type),
                prefix=f"{ALIAS_PREFIX}t{batch_index}_",
                write_literal=numeric_type.write_literal,
                nan_is_greatest=self._dialect.name != "bigquery",
            )
            score = renderer.render_elements(expression)[0]
            branches.append(f"WHEN {_BATCH_ALIAS} = {batch_index} THEN {score}")
            renderers.append(renderer)
        return f"CASE {' '.join(branches)} END", renderers

    def _write_finite_test(self, alias: str, numeric_type: NumericType) -> str:
        if self._dialect.name == "duckdb":
            # DuckDB would answer a comparison from a Parquet file's statistics, which omit NaN.
            return f"isfinite({alias})"
        return f"(abs({alias}) < {numeric_type.write_literal(np.inf)})"

    def _has_safe_parameters(self) -> bool:
        for node in walk_nodes(self._score_expressions):
            if node.op == "parameter" and node.value.dtype.kind == "f":
                magnitudes = np.abs(node.value[np.isfinite(node.value)])
                magnitudes = magnitudes[magnitudes > MAX_NEGLIGIBLE_PARAMETER]
                is_too_large = magnitudes > MAX_SAFE_PARAMETER
                is_too_small = magnitudes < 1 / MAX_SAFE_PARAMETER
                if (is_too_large | is_too_small).any():
                    return False
        return True

    @property
    def _group_aliases(self) -> list[str]:
        return [GROUP_ALIAS, _BATCH_ALIAS, _CUTOFF_ALIAS, *self._parameter_columns]

    def _write_groups_join(self) -> str:
        """Return the JOIN to a VALUES list of the groups, with the parameters rendered so far."""
        columns = [
            (literals, _write_typed_null(literals.values()))
            for literals in self._parameter_columns.values()
        ]
        rows = []
        for batch_index, batch in enumerate(self._batches):
            cutoffs = batch.fit.cutoff.tolist()
            for group_id, cutoff in zip(batch.group_ids.tolist(), cutoffs, strict=True):
                row = join_commas(
                    (key.write_literal(group_id) for key in self._keys),
                    (str(group_id), str(batch_index), write_number(cutoff)),
                    (literals.get(group_id, null) for literals, null in columns),
                )
                rows.append(f"({row})")
        key_aliases = [f"{ALIAS_PREFIX}k{j}" for j in range(len(self._keys))]
        aliases = join_commas(key_aliases, self._group_aliases)
        groups = f"(VALUES {join_commas(rows)}) AS m({aliases})"
        if not self._keys:
            return f"CROSS JOIN {groups}"
        condition = " AND ".join(
            key.write_join_condition(f"m.{alias}")
            for key, alias in zip(self._keys, key_aliases, strict=True)
        )
        return f"LEFT JOIN {groups} ON {condition}"


def _write_omission_comment(omitted_checks: Sequence[str]) -> str:
    """Return a comment that lists the checks, or nothing if there are none.

    The texts contain the user's column names. Any character that could end the comment, or that a
    driver or a template would interpret, is replaced.
    """
    if not omitted_checks:
        return ""
    lines = (re.sub(r'[^\w ,.:"-]', "_", check) for check in dict.fromkeys(omitted_checks))
    listing = "".join(f"   - {line}\n" for line in lines)
    return f"/* This query leaves out these checks of outlier_apply:\n{listing}*/\n"


def _hide_cost(score: str) -> str:
    """Return a FROM item and a WHERE clause that give one row with `score`, at a constant cost.

    PostgreSQL JIT-compiles a query whose estimated cost passes a threshold, and compiling a large
    expression takes far longer than scoring a table of moderate size. The estimate omits the
    expressions in a VALUES list of at least two rows.
    """
    is_score = f"{ALIAS_PREFIX}is_score"
    rows = f"(VALUES (TRUE, {score}), (FALSE, NULL)) AS v({is_score}, {_SCORE_ALIAS})"
    return f"{rows} WHERE {is_score}"


def _write_typed_null(literals: Iterable[str]) -> str:
    """Return a NULL of the type of `literals`. BigQuery would type a bare NULL as an integer."""
    literal = next(iter(literals))
    if literal.endswith(("'", "VARCHAR)")):
        return "CAST(NULL AS VARCHAR)"
    return "CAST(NULL AS BOOLEAN)" if literal in ("TRUE", "FALSE") else "CAST(NULL AS DOUBLE)"


def _prune_projections(
    layers: Sequence[Mapping[str, str]], result_sql: str, cell_aliases: Sequence[str]
) -> list[list[str]]:
    """Return each subquery's SELECT list, with only the columns that an outer query reads.

    PostgreSQL allows at most 1,664 columns in a SELECT list.

    Args:
        layers: As in `ExpressionRenderer.layers`.
        result_sql: The SQL that reads the outermost subquery.
        cell_aliases: The columns that the innermost subquery reads.
    """
    known_aliases = set(cell_aliases).union(*layers)
    select_lists = []
    outer_sql = result_sql
    for layer in reversed(layers):
        aliases = sorted(known_aliases.intersection(re.findall(rf"{ALIAS_PREFIX}\w+", outer_sql)))
        projections = [
            f"{layer[alias]} AS {alias}" if alias in layer else alias for alias in aliases
        ]
        select_lists.append(projections or ["1"])
        outer_sql = " ".join(layer.get(alias, alias) for alias in aliases)
    return select_lists[::-1]


def _write_select_list(values: Iterable[str], aliases: Iterable[str]) -> str:
    return join_commas(f"{value} AS {alias}" for value, alias in zip(values, aliases, strict=True))
