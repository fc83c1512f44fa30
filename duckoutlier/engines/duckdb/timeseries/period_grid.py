"""The SQL that lists all periods, including empty ones, and marks those that cannot be scored."""

from collections.abc import Sequence

from duckoutlier.engines.duckdb.timeseries.series_scoring import write_key_equality
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas, quote_string, write_ascending, write_case

MAX_PERIOD_COUNT = 1_000_000
MAX_RESULT_ROW_COUNT = 200_000_000
# The first period is incomplete if the gap before its first row exceeds the 90th percentile of that
# gap over all periods by this fraction of the period's length. The last period is treated likewise.
GAP_TOLERANCE_FRACTION = 0.05
# The periods with rows form clusters, between which are gaps of more than this many periods.
MAX_CLUSTER_GAP_PERIODS = 7
# The central range of the periods excludes this fraction of their weight at either end. A period
# weighs the square root of its row count, so that neither one sentinel date with many rows nor many
# mistyped dates with one row each can dominate.
TRIMMED_WEIGHT_FRACTION = 0.1
# A cluster outside the central range is stray if its periods have less than this fraction of the
# rows of a central period. It is also stray if its distance from that range exceeds the range's
# length, unless it has MIN_LOAD_PERIODS within MAX_LOAD_DISTANCE_SECONDS, as after a long outage.
MIN_ROW_FRACTION = 0.1
MIN_LOAD_PERIODS = 3
MAX_LOAD_DISTANCE_SECONDS = 366 * 86_400

INCOMPLETE_END_REASON = "the period is still being filled"
INCOMPLETE_START_REASON = "the data begin after the start of this period"
CLOCK_CHANGE_REASON = "a change of the clocks shortens this period"
OUT_OF_RANGE_REASON = "the period is far from the bulk of the rows"


class PeriodCalendar:
    """Writes the SQL that divides time into periods. A period is represented by its start.

    Args:
        unit: The option `every`, such as "day".
        has_time_zone: Whether the time column is a TIMESTAMP WITH TIME ZONE.
    """

    def __init__(self, unit: str, has_time_zone: bool) -> None:
        self.unit = unit
        self.interval_sql = f"INTERVAL 1 {unit}"
        self.is_shorter_than_day = unit in ("minute", "hour")
        self._has_time_zone = has_time_zone
        # When the clocks go back, a local hour occurs twice, so short periods keep the time zone.
        self._sql_type = (
            "TIMESTAMPTZ" if has_time_zone and self.is_shorter_than_day else "TIMESTAMP"
        )
        # Where the UTC offset changes by a fraction of an hour, hours are not equally spaced.
        self.may_be_irregular = has_time_zone and unit == "hour"

    def write_timestamp(self, time_sql: str) -> str:
        """Return SQL that casts a date or a timestamp to the type of the periods."""
        return f"CAST({time_sql} AS {self._sql_type})"

    def write_period_start(self, timestamp_sql: str) -> str:
        """Return SQL for the start of the period that contains a result of `write_timestamp`."""
        if self._sql_type == "TIMESTAMP":
            return self.write_timestamp(f"date_trunc('{self.unit}', {timestamp_sql})")
        local_time = f"CAST({timestamp_sql} AS TIMESTAMP)"
        offset = f"epoch_us({local_time}) - epoch_us(date_trunc('{self.unit}', {local_time}))"
        return f"({timestamp_sql} - to_microseconds({offset}))"

    def write_is_shortened(self, period: str) -> str:
        """Return SQL that tells whether a change of the UTC offset leaves `period` incomplete."""
        if not self.may_be_irregular:
            return "FALSE"
        first_period = self.write_period_start(period)
        last_period = self.write_period_start(
            f"({period} + {self.interval_sql} - INTERVAL 1 microsecond)"
        )
        return f"({first_period} <> {period} OR {last_period} <> {period})"

    def write_through_period(self, through: str) -> str:
        """Return SQL for the period that contains the option `through`. It raises if invalid."""
        sql_type = "TIMESTAMPTZ" if self._has_time_zone else "TIMESTAMP"
        parsed = f"TRY_CAST({quote_string(through)} AS {sql_type})"
        message = quote_string(f"through must be a date or a timestamp, not {through!r}")
        return self.write_period_start(
            self.write_timestamp(write_case(f"isfinite({parsed})", parsed, f"error({message})"))
        )


def add_period_grid(
    builder: QueryBuilder,
    calendar: PeriodCalendar,
    aggregates: str,
    key_aliases: Sequence[str],
    through: str | None,
    metric_count: int,
) -> str:
    """Return a FROM item like `aggregates`, with the empty periods and a `period_skip_reason`.

    Each group gets every period from its own first one to the last one of any group. An empty
    period has NULL metrics. The reason is NULL for a period that can be scored.

    Args:
        builder: Receives the CTEs that the FROM item reads.
        calendar: Defines the periods.
        aggregates: A CTE with the result of `aggregate_periods`.
        key_aliases: The columns that identify a group.
        through: SQL for the last period, if the call sets it.
        metric_count: The number of metrics, which counts towards the limit on the result's size.
    """
    period_range = _add_period_range(builder, calendar, aggregates, through)
    grid_columns = [*key_aliases, "period"]
    grid_list = join_commas(grid_columns)
    in_range = "BETWEEN first_period AND last_period"
    group_by = join_commas(key_aliases, "last_period")
    group_starts = builder.make_subquery(
        "group_starts",
        f"SELECT {group_by}, min(period) AS start FROM {aggregates}, {period_range} "
        f"WHERE period {in_range} GROUP BY {group_by}",
    )
    period_count = f"sum(date_diff('{calendar.unit}', start, last_period)) OVER ()"
    message = quote_string(
        f"groups times periods times metrics are more than the limit of {MAX_RESULT_ROW_COUNT:,}. "
        "Choose fewer groups or columns, or a longer period with every"
    )
    exceeds_limit = f"{period_count} * {metric_count} > {MAX_RESULT_ROW_COUNT}"
    is_valid = write_case(exceeds_limit, f"error({message})", "TRUE")
    group_starts = builder.make_subquery("checked", f"FROM {group_starts} QUALIFY {is_valid}")

    if calendar.may_be_irregular:
        hours = _list_local_hours(builder, calendar, period_range)
        regular = f"SELECT {grid_list} FROM {group_starts} JOIN {hours} ON period >= start"
    else:
        generated = (
            f"unnest(generate_series(start, last_period, {calendar.interval_sql})) AS period"
        )
        regular = f"SELECT {join_commas(key_aliases, generated)} FROM {group_starts}"
    out_of_range = (
        f"SELECT {grid_list} FROM {aggregates}, {period_range} WHERE period NOT {in_range}"
    )

    current_period = calendar.write_period_start(calendar.write_timestamp("now()"))
    reasons_by_condition = {
        f"grid.period NOT {in_range}": OUT_OF_RANGE_REASON,
        f"grid.period IN (incomplete_last, {current_period})": INCOMPLETE_END_REASON,
        "grid.period = incomplete_first": INCOMPLETE_START_REASON,
        calendar.write_is_shortened("grid.period"): CLOCK_CHANGE_REASON,
    }
    branches = " ".join(
        f"WHEN {condition} THEN {quote_string(reason)}"
        for condition, reason in reasons_by_condition.items()
    )
    keys_match = write_key_equality("grid", "aggregates", grid_columns)
    return builder.make_subquery(
        "periods",
        f"SELECT grid.*, aggregates.* EXCLUDE ({grid_list}), "
        f"CASE {branches} END AS period_skip_reason "
        f"FROM ({regular} UNION ALL {out_of_range}) AS grid "
        f"LEFT JOIN {aggregates} AS aggregates ON {keys_match} CROSS JOIN {period_range}",
    )


def _list_local_hours(builder: QueryBuilder, calendar: PeriodCalendar, period_range: str) -> str:
    """Return a FROM item with each `period` of the local clock within `period_range`."""
    # Time zones differ by multiples of 15 minutes, so these times include one in every period.
    times = (
        f"generate_series(first_period, last_period + {calendar.interval_sql}, INTERVAL 15 minute)"
    )
    quarter_hours = builder.make_subquery(
        "quarter_hours", f"SELECT *, unnest({times}) AS quarter_hour FROM {period_range}"
    )
    period = calendar.write_period_start("quarter_hour")
    return builder.make_subquery(
        "hours",
        f"SELECT DISTINCT {period} AS period FROM {quarter_hours} WHERE period <= last_period",
    )


def _add_period_range(
    builder: QueryBuilder, calendar: PeriodCalendar, aggregates: str, through: str | None
) -> str:
    """Return a CTE with one row: the `first_period` and the `last_period` that are in range.

    Its `incomplete_first` and `incomplete_last` repeat these periods if their rows cover only a
    part of them, and are otherwise NULL.
    """
    end = f"epoch(period + {calendar.interval_sql})"
    coverage = builder.make_subquery(
        "coverage",
        "SELECT period, epoch(period) AS start, epoch(min(earliest)) - start AS leading_gap, "
        f"{end} - epoch(max(latest)) AS trailing_gap, "
        f"{GAP_TOLERANCE_FRACTION} * ({end} - start) AS tolerance, sum(row_count) AS period_rows "
        f"FROM {aggregates} GROUP BY period",
    )
    regular_periods = _remove_stray_periods(builder, calendar, coverage)

    def write_incomplete_period(extremum: str, gap: str) -> str:
        is_incomplete = f"arg_{extremum}({gap} - tolerance, period) > quantile_disc({gap}, 0.9)"
        return write_case(is_incomplete, f"{extremum}(period)")

    incomplete_first = write_incomplete_period("min", "leading_gap")
    incomplete_last = "NULL" if through else write_incomplete_period("max", "trailing_gap")
    last_period = through or "max(period)"
    period_count = f"date_diff('{calendar.unit}', min(period), {last_period})"
    limit_error = (
        f"error(concat('from ', min(period), ' to ', {last_period}, ' are more than the limit of "
        f"{MAX_PERIOD_COUNT:,} periods. Choose a longer period with every'))"
    )
    checked_last_period = write_case(
        f"{period_count} > {MAX_PERIOD_COUNT}", limit_error, last_period
    )
    return builder.add_materialized_cte(
        "period_range",
        f"SELECT min(period) AS first_period, {checked_last_period} AS last_period, "
        f"{incomplete_first} AS incomplete_first, {incomplete_last} AS incomplete_last "
        f"FROM {regular_periods}",
    )


def _remove_stray_periods(builder: QueryBuilder, calendar: PeriodCalendar, coverage: str) -> str:
    """Return the rows of `coverage` without the periods of sentinel dates and mistyped dates.

    Args:
        coverage: A FROM item with each `period` that has rows, its `start` in seconds since 1970,
            and its number of `period_rows`.
    """
    in_order = f"OVER (ORDER BY {write_ascending('period')})"
    weighted = builder.make_subquery(
        "weighted",
        f"SELECT *, date_diff('{calendar.unit}', lag(period) {in_order}, period) AS gap_periods, "
        f"sum(sqrt(period_rows)) {in_order} / sum(sqrt(period_rows)) OVER () AS weight_fraction "
        f"FROM {coverage}",
    )
    clustered = builder.add_materialized_cte(
        "clustered",
        f"SELECT *, count(*) FILTER (gap_periods > {MAX_CLUSTER_GAP_PERIODS}) {in_order} "
        f"AS cluster_id FROM {weighted}",
    )
    central_range = builder.make_subquery(
        "central_range",
        f"SELECT min(start) FILTER (weight_fraction >= {TRIMMED_WEIGHT_FRACTION}) AS low, "
        f"min(start) FILTER (weight_fraction >= 1 - {TRIMMED_WEIGHT_FRACTION}) AS high, "
        f"median(period_rows) FILTER (weight_fraction >= {TRIMMED_WEIGHT_FRACTION} "
        f"AND weight_fraction <= 1 - {TRIMMED_WEIGHT_FRACTION}) AS usual_rows FROM {clustered}",
    )
    distance = "greatest(low - max(start) OVER cluster, min(start) OVER cluster - high)"
    is_load = (
        f"count(*) OVER cluster >= {MIN_LOAD_PERIODS} AND {distance} <= {MAX_LOAD_DISTANCE_SECONDS}"
    )
    has_usual_size = f"avg(period_rows) OVER cluster >= {MIN_ROW_FRACTION} * usual_rows"
    return builder.make_subquery(
        "regular_periods",
        f"FROM {clustered}, {central_range} WINDOW cluster AS (PARTITION BY cluster_id) "
        f"QUALIFY {distance} <= 0 "
        f"OR ({has_usual_size} AND ({distance} <= high - low OR {is_load}))",
    )
