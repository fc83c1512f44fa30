"""The SQL that groups suspect cells into problems, describes each problem, and ranks them.

`outlier_summary`, `audit`, the terminal summary and the report all use it. A problem is the same
kind of error in the same column.
"""

from collections.abc import Sequence
from typing import NamedTuple

from duckoutlier.core.columns import Column
from duckoutlier.core.explanation import RULE_VIOLATION_SCORE
from duckoutlier.engines.duckdb.cell_predicates import PLACEHOLDER_PREDICATE, add_predicates
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, write_ascending, write_case

# A repeated value is a separate problem if it has this many occurrences and makes up this fraction
# of the cells with the same predicate. Fewer repeats may be chance, so they count only if that
# predicate has no other value.
MIN_REPEAT_COUNT = 3
MIN_REPEAT_FRACTION = 0.15
# Unless this fraction of a value's occurrences is suspect, the value is only a common one.
MIN_SUSPECT_FRACTION = 0.1
# A problem's importance is the sum of its cells' weights, and a weight grows tenfold with each step
# of this size in the severity. One gross error thus weighs as much as 10,000 cells of severity 12.
SEVERITY_PER_DECADE = 2
# Higher scores are extrapolated. Among such cells, the number of rows decides.
MAX_SEVERITY = RULE_VIOLATION_SCORE
# A value that only the rest of its row contradicts is often rare but correct. Without a likely
# cause, 1,000 such cells weigh as much as one gross error.
MAX_CONDITIONAL_SEVERITY = 14
MAX_VALUE_LENGTH = 60


# The columns whose values are the same for all cells of a problem, and that identify it.
_PROBLEM_KEY = ("column_index", "subject", "kind", "problem_value", "label")


class ProblemTables(NamedTuple):
    """Two FROM items."""

    problems: str
    """`problem_index` (0 for the most important), `column_index`, `subject`, `kind`, `row_count`,
    `max_score`, `importance`, `description` and `example`."""
    cells: str
    """The input's columns, `problem_index`, and those of `add_predicates`."""


def write_value_key(columns: Sequence[Column]) -> str:
    """Return SQL over c0, c1, ... for the `value_key` of the cell at `column_index`."""
    branches = " ".join(f"WHEN {i} THEN {_write_key(i)}" for i in range(len(columns)))
    return f"CASE column_index {branches} END"


def _write_key(column_index: int) -> str:
    # A key is a BLOB, so that no collation applies. 0, 0.0 and 0,00 have the same key.
    return rf"encode(regexp_replace(CAST(c{column_index} AS VARCHAR), '(\d)[.,]00?$', '\1'))"


def add_problems(
    builder: QueryBuilder, cells: str, rows: str, columns: Sequence[Column], row_noun: str = "row"
) -> ProblemTables:
    """Add the CTEs that group `cells` into problems.

    Args:
        builder: Receives the CTEs.
        cells: A FROM item with a row for each suspect cell. It has `column_index`, `subject` (the
            name with which the reason starts), `kind`, `reason`, `score`, `severity` (the score on
            the scale of `outliers`), `value_text` and `value_key`. If `value_key` is NULL, no
            description names the cell's value.
        rows: A FROM item with all rows of the table, whose `columns` are named c0, c1, ...
        row_noun: What a description calls a row.
    """
    described_cells = add_predicates(builder, cells, columns)
    described_cells = builder.add_materialized_cte("described_cells", f"FROM {described_cells}")
    labeled_cells = _label_cells(builder, described_cells, rows, len(columns))
    described = f"""
        SELECT *, {_write_description(row_noun)} AS description FROM (
            SELECT *,
                count(*) OVER (PARTITION BY subject, predicate, problem_value) > 1
                    AS shares_predicate,
                bool_or(problem_value IS NOT NULL) OVER (PARTITION BY subject, kind, predicate)
                    AS has_named_values
            FROM ({_select_groups(labeled_cells)}))
    """
    tie_breakers = write_ascending("column_index", "kind", "description")
    problem_order = f"importance DESC, max_score DESC NULLS LAST, {tie_breakers}"
    problems = builder.add_materialized_cte(
        "problems",
        f"SELECT *, row_number() OVER (ORDER BY {problem_order}) - 1 AS problem_index "
        f"FROM ({described})",
    )
    is_member = _write_same_key("cells", "problems", _PROBLEM_KEY)
    indexed_cells = (
        f"(SELECT cells.*, problem_index FROM {labeled_cells} AS cells "
        f"JOIN {problems} AS problems ON {is_member})"
    )
    return ProblemTables(problems, indexed_cells)


def _write_same_key(left: str, right: str, key_columns: Sequence[str]) -> str:
    return " AND ".join(
        f"{left}.{name} IS NOT DISTINCT FROM {right}.{name}" for name in key_columns
    )


def _label_cells(builder: QueryBuilder, cells: str, rows: str, column_count: int) -> str:
    """Return a subquery of `cells` with `table_count` and the columns of `_PROBLEM_KEY`.
    `problem_value` is NULL unless the cell's value is a problem of its own."""
    is_placeholder = f"'{PLACEHOLDER_PREDICATE}' IN (predicate, cause)"
    predicate_key = ("column_index", "subject", "kind", "predicate")
    value_key = (*predicate_key, "value_key")
    predicate_counts = (
        f"SELECT {join_commas(predicate_key)}, count(*) AS predicate_count FROM {cells} "
        f"GROUP BY {join_commas(predicate_key)}"
    )
    value_counts = f"""
        SELECT {join_commas(value_key)}, count(*) AS repeat_count,
            bool_or({is_placeholder}) AS has_placeholder
        FROM {cells} WHERE NOT is_infinite AND value_key IS NOT NULL
        GROUP BY {join_commas(value_key)} HAVING repeat_count > 1 OR has_placeholder
    """
    repeated_values = builder.add_materialized_cte(
        "repeated_values",
        f"""
        SELECT value_counts.*,
            (repeat_count >= {MIN_REPEAT_COUNT}
                AND repeat_count >= {MIN_REPEAT_FRACTION} * predicate_count)
            OR (repeat_count > 1 AND repeat_count = predicate_count) AS is_repeated
        FROM ({value_counts}) AS value_counts JOIN ({predicate_counts}) AS predicate_counts
            ON {_write_same_key("value_counts", "predicate_counts", predicate_key)}
        WHERE is_repeated OR has_placeholder
        """,
    )
    counted_values = (
        f"FROM {repeated_values} LEFT JOIN "
        f"({_select_table_counts(repeated_values, rows, column_count)}) "
        "USING (column_index, value_key)"
    )
    counted_cells = (
        f"SELECT cells.*, repeat_count, is_repeated, table_count FROM {cells} AS cells "
        f"LEFT JOIN ({counted_values}) AS counts ON {_write_same_key('cells', 'counts', value_key)}"
    )
    is_mostly_suspect = f"repeat_count >= {MIN_SUSPECT_FRACTION} * table_count"
    problem_value = write_case(
        f"(is_repeated AND {is_mostly_suspect}) OR ({is_placeholder} AND NOT is_infinite)",
        "value_key",
    )
    # The cells of one repeated value stay together, even if their likely causes differ.
    label = write_case("problem_value IS NULL", "coalesce(cause, predicate)", "predicate")
    return (
        f"(SELECT *, {label} AS label FROM "
        f"(SELECT *, {problem_value} AS problem_value FROM ({counted_cells})))"
    )


def _select_groups(labeled_cells: str) -> str:
    """Return a query with a row of aggregates for each problem."""
    max_severity = write_case(
        "kind IN ('conditional', 'dependency') AND cause IS NULL",
        str(MAX_CONDITIONAL_SEVERITY),
        str(MAX_SEVERITY),
    )
    severity = f"least(greatest(severity, 0), {max_severity})"
    # Integer weights have the same sum in any order.
    weight = f"CAST(pow(10, CAST({severity} AS DOUBLE) / {SEVERITY_PER_DECADE}) AS BIGINT)"
    has_one_cause = "count(cause) = count(*) AND min(cause) = max(cause)"
    shortened = write_case(
        f"length(value_text) > {MAX_VALUE_LENGTH}",
        f"left(value_text, {MAX_VALUE_LENGTH - 1}) || '…'",
        "value_text",
    )
    shown_value = write_case(
        "is_text", f"'''' || {shortened} || ''''", r"regexp_replace(value_text, '\.0$', '')"
    )
    return f"""
        SELECT {join_commas(_PROBLEM_KEY)},
            {write_case(has_one_cause, "min(cause)", "min(predicate)")} AS predicate,
            min({write_case("problem_value IS NOT NULL", shown_value)}) AS shown_value,
            count(*) AS row_count,
            max(table_count) AS table_count,
            max(score) AS max_score,
            sum({weight}) AS importance,
            first(reason ORDER BY severity DESC NULLS LAST, {write_ascending("reason")}) AS example
        FROM {labeled_cells} GROUP BY {join_commas(_PROBLEM_KEY)}
    """


def _select_table_counts(values: str, rows: str, column_count: int) -> str:
    """Return a query for `table_count`: the number of `rows` that have each of the `values`."""
    # Without a repeated value, this side of the cross product is empty and `rows` is not scanned.
    repeated_columns = (
        f"(SELECT list(DISTINCT column_index) AS indices FROM {values} HAVING count(*) > 0)"
    )
    keys = join_commas(
        write_case(f"list_contains(indices, {i})", _write_key(i)) for i in range(column_count)
    )
    all_values = (
        f"SELECT unnest(range({column_count})) AS column_index, unnest([{keys}]) AS value_key "
        f"FROM {rows}, {repeated_columns}"
    )
    return (
        f"SELECT column_index, value_key, count(*) AS table_count FROM ({all_values}) "
        f"SEMI JOIN {values} USING (column_index, value_key) GROUP BY 1, 2"
    )


def _write_description(row_noun: str) -> str:
    """Return SQL for a problem's sentence. One that names a value counts it in the whole table."""

    def write_row_count(count: str, adjective: str = "''") -> str:
        plural = write_case(f"{count} = 1", "''", "'s'")
        return f"format('{{:,}} {{}}{row_noun}{{}}', {count}, {adjective}, {plural})"

    basis = write_case("kind = 'extreme'", "' for its column'", "' given the rest of the row'")
    predicate = write_case("shares_predicate", f"predicate || {basis}", "predicate")
    other_rows = write_row_count("row_count", write_case("has_named_values", "'other '", "''"))
    value_rows = write_row_count("table_count")
    return f"""
        CASE WHEN problem_value IS NULL
            THEN format('{{}} {{}} in {{}}', subject, {predicate}, {other_rows})
        WHEN table_count = row_count
            THEN format('{{}} is {{}} in {{}}, which {{}}',
                subject, shown_value, {value_rows}, {predicate})
        ELSE format('{{}} is {{}} in {{}}, and in {{:,}} of them it {{}}',
            subject, shown_value, {value_rows}, row_count, {predicate})
        END
    """
