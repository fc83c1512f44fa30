"""What the period functions share: their rows, their periods, and the choice of a median."""

from collections.abc import Callable, Sequence

from duckoutlier.core.columns import ColumnKind
from duckoutlier.core.method import Method
from duckoutlier.core.text_format import ZONED_TIMESTAMP
from duckoutlier.engines.duckdb.binding import BoundCall
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.duckdb.timeseries import period_grid, period_metrics, series_scoring
from duckoutlier.engines.duckdb.timeseries.period_metrics import PeriodMetric
from duckoutlier.engines.duckdb.timeseries.time_column import find_time_column
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_case
from duckoutlier.methods.series import request

# DuckDB's `median` stores 8 bytes for each value, and up to twice that while its list grows. The
# estimate is doubled again to leave memory for the rest of the query.
MEDIAN_BYTES_PER_VALUE = 32
_DATE_PARTS = ("year", "quarter", "month", "week", "day", "dayofyear")


def choose_statement(
    call: BoundCall, write_statement: Callable[[bool], str], copy_count: int = 1
) -> str:
    """Return the statement with DuckDB's faster `median` if all values fit within `memory_limit`
    at bind time, and else that with bracketed medians.

    SQL makes the choice, so a cached plan follows the current limit.

    Args:
        write_statement: Takes whether to compute the medians in memory.
        copy_count: The number of medians to which each value contributes.
    """
    (source,) = call.sources
    bracketed_sql = write_statement(False)
    if source.max_row_count is None:
        return bracketed_sql
    numeric_column_count = sum(column.kind is ColumnKind.NUMBER for column in source.columns)
    value_count = source.max_row_count * numeric_column_count * copy_count
    limit_bytes = "try(parse_formatted_bytes(current_setting('memory_limit')))"
    choice = write_case(
        f"{value_count * MEDIAN_BYTES_PER_VALUE} > {limit_bytes}",
        quote_string(bracketed_sql),
        quote_string(write_statement(True)),
    )
    return f"FROM query({choice})"


class PeriodSource:
    """The validated call of a period function, and the query that is being built for it.

    Attributes:
        metrics: The result of `choose_metrics`.
        through: SQL for the last period, if the call sets it.
        rows: The FROM item that `aggregate_periods` takes.
    """

    def __init__(self, method: Method, call: BoundCall) -> None:
        (source,) = call.sources
        self.options = request.parse_series_options(method, call.arguments)
        self.time = find_time_column(method.name, source.columns, call.arguments)
        selected, self.metrics = period_metrics.choose_metrics(
            source.columns, call.arguments, self.time.column_index
        )
        self.builder = builder = QueryBuilder()
        self.table = table = DuckTable(
            builder, source, call.settings, selected.used_indices, selected.key_indices
        )
        has_time_zone = self.time.time_type == ZONED_TIMESTAMP
        self.calendar = calendar = period_grid.PeriodCalendar(self.options["every"], has_time_zone)
        through = self.options["through"]
        self.through = None if through is None else calendar.write_through_period(through)

        row_time = calendar.write_timestamp(self.time.write_time(table))
        select_list = join_commas(
            "*", series_scoring.write_key_columns(table), f"{row_time} AS row_time"
        )
        timed = builder.make_subquery(
            "timed", f"SELECT {select_list} FROM {table.write_rows('position_hash')}"
        )
        period = calendar.write_period_start("row_time")
        self.rows = builder.make_subquery("rows", f"SELECT *, {period} AS period FROM {timed}")

    def add_included_periods(self, aggregates: str) -> str:
        """Return a CTE with the rows of `aggregates` whose period is finite, up to `through`."""
        is_included = "isfinite(period)" + (
            f" AND period <= {self.through}" if self.through else ""
        )
        return self.builder.add_materialized_cte(
            "included", f"FROM {aggregates} WHERE {is_included}"
        )

    def add_grid(self, aggregates: str) -> str:
        """Return the result of `add_period_grid`, joined with `_add_date_part_flags`."""
        grid = period_grid.add_period_grid(
            self.builder,
            self.calendar,
            aggregates,
            self.table.key_aliases,
            self.through,
            len(self.metrics),
        )
        return f"{grid}, {_add_date_part_flags(self.builder, self.metrics, aggregates)}"


def _add_date_part_flags(
    builder: QueryBuilder, metrics: Sequence[PeriodMetric], aggregates: str
) -> str:
    """Return one row with `date_part_flags`: for each metric, whether it is a part of the date.

    Such a metric is not scored. The median of a column such as `month` would otherwise be flagged
    whenever the month changes.
    """

    def write_is_date_part(metric: PeriodMetric) -> str:
        if metric.kind != "median":
            return "FALSE"
        alias = metric.alias
        equals_a_part = " OR ".join(f"bool_and({alias} = {part}(period))" for part in _DATE_PARTS)
        return f"min({alias}) < max({alias}) AND ({equals_a_part})"

    flags = join_commas(map(write_is_date_part, metrics))
    # count(*) makes this an aggregate with one row, even if every flag is a constant.
    return builder.make_subquery(
        "date_parts",
        f"SELECT [{flags}] AS date_part_flags, count(*) AS aggregate_count FROM {aggregates}",
    )
