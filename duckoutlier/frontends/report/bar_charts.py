"""How rare a problem's texts or codes are, next to the usual ones."""

from duckoutlier.engines.sql.quoting import write_case
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.problems import Problem, ProblemCatalog, truncate_text
from duckoutlier.frontends.report.chart_layout import Bar, BarChart

# Each applies to the suspect values, and again to the usual ones.
MAX_BAR_COUNT = 5
MAX_LABEL_LENGTH = 40


def build_bar_chart(findings: Findings, catalog: ProblemCatalog, problem: Problem) -> BarChart:
    """Count the rows with the problem's values, the expected ones, and the most frequent ones."""
    index = problem.column_index
    problem_rows = f"""(
        FROM {catalog.flagged_table} JOIN (
            SELECT row_num, rank_in_problem, expected_text, related_name
            FROM {catalog.cells_table} WHERE problem_index = {problem.problem_index}
        ) USING (row_num))"""
    label, condition, caption = f"c{index}::VARCHAR", "TRUE", "by number of rows"
    if problem.kind == "format":
        label = rf"regexp_replace(regexp_replace({label}, '\pL', 'A', 'g'), '\d', '9', 'g')"
        caption = "by format (A is a letter, 9 a digit)"
    elif problem.kind == "invalid" and findings.columns[index].is_parsed:
        label = write_case(f"{findings.write_numeric_cell(index)} IS NULL", label, "'(valid)'")

    worst_row = f"(FROM {problem_rows} WHERE rank_in_problem = 1)"
    ((related_name,),) = findings.fetch_rows(f"SELECT related_name FROM {worst_row}")
    if related_name is not None and problem.kind in ("dependency", "conditional"):
        # Such a value is rare only among the rows that agree in the related column.
        related = f"c{[column.name for column in findings.columns].index(related_name)}"
        condition = f"{related} IS NOT DISTINCT FROM (SELECT {related} FROM {worst_row})"
        ((value,),) = findings.fetch_rows(f"SELECT {related}::VARCHAR FROM {worst_row}")
        caption = f"where {truncate_text(related_name)} is {truncate_text(value or 'missing')}"

    rows = findings.fetch_rows(f"""
        WITH suspects AS (
            SELECT {label} AS label, expected_text FROM {problem_rows} WHERE {condition})
        SELECT label, row_count, is_suspect, (SELECT count(*) FROM suspects) FROM (
            SELECT *, coalesce(label IN (SELECT label FROM suspects), FALSE) AS is_suspect,
                coalesce(label IN (SELECT expected_text FROM suspects), FALSE) AS is_expected
            FROM (
                SELECT {label} AS label, count(*) AS row_count FROM {findings.numbered_rows_sql}
                WHERE c{index} IS NOT NULL AND {condition} GROUP BY 1))
        QUALIFY row_number() OVER (
            PARTITION BY is_suspect ORDER BY is_expected DESC, row_count DESC, label
        ) <= {MAX_BAR_COUNT}
        ORDER BY is_suspect, row_count DESC, label
    """)
    bars = [Bar(truncate_text(text, MAX_LABEL_LENGTH), *fields) for text, *fields, _ in rows]
    notes = []
    shown_count = min(sum(bar.row_count for bar in bars if bar.is_suspect), rows[0][-1])
    if shown_count < problem.row_count:
        notes.append(f"It shows {shown_count:,} of the {problem.row_count:,} cells.")
    name = truncate_text(problem.column_name)
    return BarChart(name, caption, [problem.problem_index], bars, notes)
