"""What the series functions share: the columns that a call selects, and their points."""

from duckoutlier.core.column_selection import select_columns
from duckoutlier.core.method import Method
from duckoutlier.engines.duckdb.binding import BoundCall
from duckoutlier.engines.duckdb.table import DuckTable
from duckoutlier.engines.duckdb.timeseries import series_scoring
from duckoutlier.engines.duckdb.timeseries.time_column import find_time_column
from duckoutlier.engines.sql.query_builder import QueryBuilder
from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.errors import InputError
from duckoutlier.methods.series import request


class SeriesSource:
    """The validated call of a series function, and the query that is being built for it.

    Attributes:
        rows: A FROM item with the source's rows and their `row_ordinal`.
        points: A FROM item with `POINT_COLUMNS`, the keys and `value_aliases`.
        column_names: The name of the time column, followed by those of the value columns.
    """

    def __init__(self, method: Method, call: BoundCall) -> None:
        (source,) = call.sources
        self.options = request.parse_series_options(method, call.arguments)
        self.time = time = find_time_column(method.name, source.columns, call.arguments)
        arguments = time.exclude_from_arguments(source.columns, call.arguments)
        selected = select_columns(source.columns, arguments)
        if selected.error_message:
            raise InputError(selected.error_message)
        self.builder = QueryBuilder()
        self.table = table = DuckTable(
            self.builder, source, call.settings, selected.used_indices, selected.key_indices
        )
        self.rows = table.write_rows("row_ordinal")
        self.value_aliases = list(map(table.get_value_alias, table.used_indices))
        point_columns = join_commas(
            "row_ordinal, NULL AS denominator, NULL AS value_range, NULL AS min_width",
            series_scoring.write_key_columns(table),
            series_scoring.write_time_columns(time.write_time(table)),
            self.value_aliases,
        )
        self.points = self.builder.make_subquery(
            "points", f"SELECT {point_columns} FROM {self.rows}"
        )
        self.column_names = [
            time.column.name,
            *(source.columns[i].name for i in table.used_indices),
        ]
