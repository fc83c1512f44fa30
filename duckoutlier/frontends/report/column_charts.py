"""The choice of charts for a table: those of its most important problems."""

from duckoutlier.core.columns import ColumnKind
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.problems import Problem, ProblemCatalog
from duckoutlier.frontends.report.bar_charts import build_bar_chart
from duckoutlier.frontends.report.chart_layout import Chart
from duckoutlier.frontends.report.scatter_charts import build_scatter_chart

MAX_CHART_COUNT = 6
# These kinds say that a value is wrong as a code, and not that it is too large or too small.
_CODE_KINDS = ("invalid", "typo", "format", "dependency")


def build_column_charts(findings: Findings, catalog: ProblemCatalog) -> list[Chart]:
    """Return a scatter plot for each numeric column, and a bar chart for each other problem."""
    groups: dict[tuple[bool, int], list[Problem]] = {}
    for problem in catalog.by_importance:
        is_category = findings.columns[problem.column_index].kind is ColumnKind.CATEGORY
        is_numeric = not (is_category or problem.kind in _CODE_KINDS)
        index = problem.column_index if is_numeric else problem.problem_index
        groups.setdefault((is_numeric, index), []).append(problem)

    charts = [
        build_scatter_chart(findings, catalog, problems)
        if is_numeric
        else build_bar_chart(findings, catalog, problems[0])
        for (is_numeric, _), problems in list(groups.items())[:MAX_CHART_COUNT]
    ]
    return [chart for chart in charts if chart is not None]
