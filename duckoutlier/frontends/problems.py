"""A run's flagged rows and suspect cells, with the problems of `outlier_summary`."""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

from duckoutlier.engines.duckdb.problem_grouping import ProblemTables, add_problems, write_value_key
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string
from duckoutlier.frontends.findings import Findings
from duckoutlier.methods.outliers import OUTLIERS

MAX_NAME_LENGTH = 60
# A usual cutoff of `outliers`. It puts any other method's score on the scale of that detector.
SEVERITY_AT_CUTOFF = 6
_SEVERITY_ORDER = "if(cutoff > 0, score / cutoff, 'inf') DESC, score DESC, row_num"


class Problem(NamedTuple):
    """The suspect cells of one column that have the same kind of error."""

    problem_index: int
    """The index in `ProblemCatalog.by_importance`."""
    column_index: int
    importance: int
    """Comparable between tables."""
    column_name: str
    """This field and the following ones are the columns of `outlier_summary`."""
    kind: str
    row_count: int
    max_score: float
    description: str
    example: str


class Suspect(NamedTuple):
    """A suspect cell of a flagged row."""

    column_index: int
    problem_index: int
    subject: str
    """The name of its column, or of the metric that it holds."""
    value_text: str
    """As `outlier_value` has it."""
    reason: str
    stated_value: str
    """The value as `reason` shows it."""
    detail: str
    """The part of `reason` that is in parentheses."""


class FlaggedRow(NamedTuple):
    row_number: int
    """The row's position in the result, starting at 1."""
    score: float
    reason: str
    texts: Sequence[str | None]
    """The requested columns as text."""
    cells: Sequence[Suspect] = ()
    """Empty until `ProblemCatalog.attach_suspects` adds them."""


def truncate_text(text: str, max_length: int = MAX_NAME_LENGTH) -> str:
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


class ProblemCatalog:
    """The flagged rows and suspect cells of a run, and their problems.

    Attributes:
        flagged_table: A temporary table with the flagged rows of `Findings.numbered_rows_sql`.
        by_importance: All problems, the most important first.
    """

    def __init__(self, findings: Findings) -> None:
        self._findings = findings
        indices = range(len(findings.columns))
        flagged_sql = f"FROM {findings.numbered_rows_sql} WHERE is_flagged"
        has_own_texts = findings.file_table and findings.added_columns
        if has_own_texts:
            aliases = join_commas(f"original{i}" for i in indices)
            flagged_sql = f"""
                FROM ({flagged_sql}) JOIN (
                    SELECT row_number() OVER () AS row_num, *
                    FROM {findings.write_file_scan(as_written=True)} AS originals({aliases})
                ) USING (row_num)
            """
        # Converting a number to text is slow, so only the cells that a query reads are converted.
        self._text_sqls = [f"{'original' if has_own_texts else 'c'}{i}::VARCHAR" for i in indices]
        self.flagged_table = findings.store_table(flagged_sql)
        builder = QueryBuilder()
        problems_sql = (
            "SELECT problem_index, column_index, importance, subject, kind, row_count, max_score, "
            f"description, example FROM {self._add_problems(builder).problems} "
            "ORDER BY problem_index ASC"
        )
        rows = findings.fetch_rows(builder.build_query(problems_sql))
        self.by_importance = [Problem(*row) for row in rows]

    @cached_property
    def cells_table(self) -> str:
        """A temporary table of the suspect cells, which only the report needs.

        It has `row_num`, `column_index`, `problem_index`, `subject`, `severity`, `expected`,
        `expected_text`, `related_name` (the other column that the reason mentions) and
        `rank_in_problem`, which is 1 for a problem's most severe cell.
        """
        builder = QueryBuilder()
        rank = "row_number() OVER (PARTITION BY problem_index ORDER BY severity DESC, row_num)"
        cells_sql = f"SELECT *, {rank} AS rank_in_problem FROM {self._add_problems(builder).cells}"
        return self._findings.store_table(builder.build_query(cells_sql))

    def _add_problems(self, builder: QueryBuilder) -> ProblemTables:
        findings = self._findings
        names = join_commas(quote_string(column.name) for column in findings.columns)
        subject, value_key = f"[{names}][column_index + 1]", write_value_key(findings.columns)
        row_noun = "row"
        if findings.metric_index is not None:
            # The values of all metrics share one column, so their repeats cannot be counted in it.
            subject, value_key, row_noun = f"c{findings.metric_index}", "NULL::BLOB", "period"
        score, severity = "score", f"{SEVERITY_AT_CUTOFF} * if(cutoff > 0, score / cutoff, 'inf')"
        if findings.function_name == OUTLIERS.name:
            score = severity = "cell.score"
        text_branches = " ".join(f"WHEN {i} THEN {sql}" for i, sql in enumerate(self._text_sqls))

        cells = builder.make_subquery(
            "cells",
            f"""
            SELECT row_num, column_index, cell_number, cell.expected, cell.expected_text,
                cell.kind, cell.reason, {subject} AS subject, {score} AS score,
                {severity} AS severity,
                CASE column_index {text_branches} END AS value_text, {value_key} AS value_key
            FROM (
                SELECT *, cell.position AS column_index FROM (
                    SELECT *, unnest(cells) AS cell, generate_subscripts(cells, 1) AS cell_number
                    FROM {self.flagged_table}))
            """,
        )
        return add_problems(builder, cells, findings.numbered_rows_sql, findings.columns, row_noun)

    def fetch_flagged_rows(
        self,
        limit: int,
        column_indices: Sequence[int],
        interleave_problems: bool = False,
        as_written: bool = False,
    ) -> list[FlaggedRow]:
        """Return the most severe flagged rows.

        Args:
            limit: The maximum number of rows.
            column_indices: The columns whose values to fetch as text.
            interleave_problems: Take rows from the problems in round-robin order, so that rare
                problems are represented too.
            as_written: Fetch a file's own text, and not that of the parsed values.
        """
        rows_sql = f"{self.flagged_table} ORDER BY {_SEVERITY_ORDER}"
        if interleave_problems:
            rows_sql = f"""
                {self.flagged_table} LEFT JOIN (
                    SELECT row_num, min([rank_in_problem, problem_index]) AS best_rank
                    FROM {self.cells_table} GROUP BY row_num) USING (row_num)
                ORDER BY best_rank, {_SEVERITY_ORDER}
            """
        texts_sql = join_commas(
            self._text_sqls[i] if as_written else f"c{i}::VARCHAR" for i in column_indices
        )
        rows = self._findings.fetch_rows(
            f"SELECT row_num, score, reason, [{texts_sql}] FROM {rows_sql} LIMIT {limit}"
        )
        return [FlaggedRow(*row) for row in rows]

    def attach_suspects(self, rows: Sequence[FlaggedRow]) -> list[FlaggedRow]:
        """Return `rows` with their suspect cells, in the order of each row's reason."""
        cells_by_row: dict[int, list[Suspect]] = {row.row_number: [] for row in rows}
        for row_number, *fields in self._findings.fetch_rows(
            f"SELECT row_num, {join_commas(Suspect._fields)} FROM {self.cells_table} "
            f"WHERE row_num IN (SELECT unnest({list(cells_by_row)}::BIGINT[])) ORDER BY cell_number"
        ):
            cells_by_row[row_number].append(Suspect(*fields))
        return [row._replace(cells=cells_by_row[row.row_number]) for row in rows]
