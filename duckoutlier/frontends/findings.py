"""One run of a function, stored in a temporary table, and the queries that summarize it."""

import uuid
from collections.abc import Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

import duckdb

from duckoutlier import methods
from duckoutlier.core.column_selection import is_identifier, select_method_columns
from duckoutlier.core.columns import Column, ColumnKind, find_column_indices
from duckoutlier.core.coverage import describe_unused_columns
from duckoutlier.core.method import Method
from duckoutlier.engines.duckdb import preview
from duckoutlier.engines.duckdb.file_scans import write_scan
from duckoutlier.engines.duckdb.planner import FINDINGS_FUNCTION
from duckoutlier.engines.duckdb.score import CELLS_COLUMN
from duckoutlier.engines.duckdb.timeseries.time_column import TimeColumn, find_time_column
from duckoutlier.engines.sql.cell_views import CHANGED_COUNT_COLUMN, SUSPECT_COUNT_COLUMN
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier, quote_string, write_case
from duckoutlier.explanations.views import REPAIR_VIEW
from duckoutlier.frontends.api import calls
from duckoutlier.frontends.api.text_values import resolve_deferred_columns, write_numeric_value
from duckoutlier.io import totals
from duckoutlier.io.column_versions import (
    ModelColumns,
    choose_columns,
    choose_original_texts,
    describe_unread_cells,
)
from duckoutlier.io.files import FileSet, FileTable, read_files
from duckoutlier.io.options import current_options
from duckoutlier.io.paths import LocalFiles
from duckoutlier.io.relation import get_relation_columns, write_scan_sql
from duckoutlier.methods.column_listing import COLUMN_LISTING
from duckoutlier.methods.problem_summary import PROBLEM_SUMMARY
from duckoutlier.methods.regression.coefficients import COEFFICIENTS
from duckoutlier.methods.series import INCIDENT_DECLARATIONS, PERIODS
from duckoutlier.parsing.table_columns import defer_text_columns

_COUNTS_SQL = "count(*), count(*) FILTER (is_flagged), count(*) - count(is_flagged)"
# What follows the column's name in a sentence about a point of a time series.
_POINT_PATTERN = r" (?:is infinite|-?\d[^ ]* \([^)]*\))"


class RowCounts(NamedTuple):
    row_count: int
    flagged_count: int
    unscored_count: int


class Findings:
    """The result of one function call, as the command line and the HTML report read it.

    The constructor reads the source and validates the call. `run_method` computes the result.

    Attributes:
        declaration: The method that `method_name` selects.
        function_name: The name of its SQL function.
        file_table: The parsed source, if it is a CSV, JSON or workbook file.
        total_row_count: The number of rows in that file that hold totals.
        source_columns: The source's columns, with the formats of those that are parsed.
        source_time: The time among `source_columns`, if the function takes one.
        used_column_names: The source columns that the method reads.
        group_column_names: The `group_by` columns.
        columns: The result's columns before `is_outlier`. These are the source's columns, unless
            the function aggregates rows. All column indices refer to this list.
        added_columns: The columns that the function appends. Empty if it aggregates rows.
        has_flags: Whether the result has an `is_outlier` column.
        has_incidents: Whether the result has a row for each incident.
        has_cell_lists: Whether `result_table` also lists each row's suspect cells.
        result_table: The temporary table of the result, available after `run_method`.
        result_sql: A FROM item over that table, with the function's documented columns.
        result: The relation for `result_sql`.
    """

    def __init__(
        self,
        con: duckdb.DuckDBPyConnection,
        source_name: str,
        method_name: str,
        options: Mapping[str, Any],
    ) -> None:
        self.con = con
        self.source_name = source_name
        self.method_name = method_name
        self.options = options
        self.declaration = methods.get_method(method_name, include_all_functions=True)
        self.function_name = self.declaration.name
        self._stored_tables: list[str] = []
        self._prefix = options.get("prefix", "")
        self._call_sql = calls.write_method_call(method_name, source_name, options)
        result_columns = get_relation_columns(con.sql(f"FROM {self._call_sql}"))

        self.file_table: FileTable | None = None
        local_files = LocalFiles.from_name(source_name)
        if local_files is None or local_files.format == "parquet":
            self.source_columns = self._bind_source()
        else:
            file_set = FileSet.from_local(local_files, current_options.get())
            self._read_file = partial(read_files, file_set)
            self.file_table = self._read_file()
            self._chosen_columns = choose_columns(
                self.file_table.fields, self._get_reader(), options, self.file_table.options
            )
            self.source_columns = [column for column, _ in self._chosen_columns]
        self.total_row_count = len(self.file_table.total_rows) if self.file_table else 0

        self.source_time = None
        if "time" in self.declaration.parameter_names:
            self.source_time = find_time_column(self.function_name, self.source_columns, options)
            options = self.source_time.exclude_from_arguments(self.source_columns, options)
        selection = select_method_columns(self.declaration, self.source_columns, options)
        self._selection = selection
        self.used_column_names = [self.source_columns[i].name for i in selection.used_indices]
        self.group_column_names = [self.source_columns[i].name for i in selection.key_indices]

        flag_column = Column(f"{self._prefix}is_outlier", "BOOLEAN")
        self.has_incidents = self.declaration in INCIDENT_DECLARATIONS
        aggregates_rows = self.has_incidents or self.declaration in (
            PERIODS,
            COEFFICIENTS,
            COLUMN_LISTING,
            PROBLEM_SUMMARY,
        )
        self.added_columns = [] if aggregates_rows else result_columns[len(self.source_columns) :]
        self.has_flags = flag_column in (result_columns if aggregates_rows else self.added_columns)
        self.columns = self.source_columns
        if self.has_flags and aggregates_rows:
            self.columns = result_columns[: result_columns.index(flag_column)]
        self.has_cell_lists = self.has_flags and self.function_name in methods.METHODS
        self._result_names = join_commas(quote_identifier(column.name) for column in result_columns)

    def _bind_source(self) -> list[Column]:
        source = self.con.sql(f"FROM {write_scan_sql(self.source_name)}")
        columns = defer_text_columns(get_relation_columns(source), self.declaration, self.options)
        return resolve_deferred_columns(source, columns)

    def _get_reader(self) -> Method | ModelColumns:
        """Return what determines the column types: the stored models if any, or the method."""
        if "models" not in self.options:
            return self.declaration
        models_name = self.options["models"]
        models = self.con.sql(f"FROM {write_scan_sql(models_name)}")
        return preview.fetch_model_columns(models, models_name)

    def write_file_scan(self, as_written: bool) -> str:
        """Return a FROM item with the file's rows: their original text, or their parsed values."""
        assert self.file_table is not None
        columns = self._chosen_columns
        if as_written:
            columns = choose_original_texts(self.file_table.fields)
        return write_scan(self.file_table, self._read_file, columns)

    @property
    def reading_notes(self) -> list[str]:
        """Notes on the missing-value markers and ambiguous dates in the file's used columns."""
        if self.file_table is None:
            return []
        column_indices = find_column_indices(self.source_columns, "", self.used_column_names)
        return describe_unread_cells(
            self.file_table.fields, column_indices, self.file_table.options
        )

    @cached_property
    def time_column(self) -> TimeColumn | None:
        """The time among `columns`, if the result's rows are points of time series."""
        if self.function_name != PERIODS.name:
            return self.source_time
        index = self._find_result_column("period")
        return TimeColumn(index, (), self.columns[index])

    @property
    def time_index(self) -> int | None:
        """The index of `time_column`."""
        return self.time_column.column_index if self.time_column else None

    @cached_property
    def metric_index(self) -> int | None:
        """The index of the `metric` column of `period_outliers`."""
        return self._find_result_column("metric") if self.function_name == PERIODS.name else None

    @property
    def series_key_indices(self) -> list[int]:
        """The indices of the columns that identify one time series."""
        if self.metric_index is None:
            return self.group_column_indices
        return [*self.group_column_indices, self.metric_index]

    def _find_result_column(self, unprefixed_name: str) -> int:
        return [column.name for column in self.columns].index(self._prefix + unprefixed_name)

    def quote_added_column(self, unprefixed_name: str) -> str:
        return quote_identifier(self._prefix + unprefixed_name)

    def _write_suspect_cells(self) -> str:
        """Return SQL for the list of a flagged row's suspect cells."""
        if self.has_cell_lists:
            return CELLS_COLUMN
        reason = self.quote_added_column("outlier_reason")
        indices = self.numeric_column_indices
        cells = []
        for index in indices:
            subject = quote_string(self.columns[index].name)
            if self.metric_index is not None:
                subject = quote_identifier(self.columns[self.metric_index].name)
            # A point's reason has a sentence for each of its wrong columns, led by the column's
            # name unless the series has only one column.
            sentences = f"'; ' || {reason}"
            if len(indices) == 1:
                has_subject = f"starts_with({reason}, {subject} || ' ')"
                sentences = f"'; ' || if({has_subject}, '', {subject} || ' ') || {reason}"
            pattern = f"'; (' || regexp_escape({subject}) || {quote_string(_POINT_PATTERN)} || ')'"
            sentence = f"regexp_extract({sentences}, {pattern}, 1)"
            # `outlier_expected` belongs to the first sentence.
            is_first = f"starts_with({sentences}, '; ' || {sentence})"
            expected = write_case(is_first, self.quote_added_column("outlier_expected"))
            cells.append(
                f"{{position: {index}, expected: {expected}, reason: {sentence}, "
                f"kind: 'conditional', expected_text: NULL::VARCHAR}}"
            )
        return write_case(
            self.quote_added_column("is_outlier"),
            f"list_filter([{join_commas(cells)}], lambda cell: cell.reason <> '')",
        )

    def write_numeric_cell(self, column_index: int) -> str:
        """Return SQL over `numbered_rows_sql` for a column's value as a DOUBLE."""
        return write_numeric_value(f"c{column_index}", self.columns[column_index])

    def write_source_scan(self) -> str:
        """Return a FROM item with the source's rows, whose columns are `source_columns`."""
        if self.file_table:
            return self.write_file_scan(as_written=False)
        return write_scan_sql(self.source_name)

    def write_renamed_source(self) -> str:
        """Return `write_source_scan` with the columns named c0, c1, ..."""
        aliases = join_commas(f"c{i}" for i in range(len(self.source_columns)))
        return f"{self.write_source_scan()} AS renamed({aliases})"

    def count_source_rows(self) -> int:
        if self.file_table:
            return self.file_table.row_count
        return len(self.con.sql(f"FROM {self.write_source_scan()}"))

    def select_options(self, declaration: Method) -> dict[str, Any]:
        """Return those of this run's options that another function takes too."""
        names = declaration.parameter_names
        return {name: value for name, value in self.options.items() if name in names}

    def run_related(self, declaration: Method) -> "Findings":
        """Run another function on the same source, with the options that both take."""
        options = self.select_options(declaration)
        related = Findings(self.con, self.source_name, declaration.public_name, options)
        related._stored_tables = self._stored_tables
        related.run_method()
        return related

    def store_table(self, query: str) -> str:
        """Store the result of `query` in a new temporary table, and return that table's name."""
        table_name = f'"duckoutlier {uuid.uuid4().hex}"'
        self.con.execute(f"CREATE TEMP TABLE {table_name} AS {query}")
        self._stored_tables.append(table_name)
        return table_name

    def drop_tables(self) -> None:
        """Drop the tables of `store_table`, including the result."""
        while self._stored_tables:
            self.con.execute(f"DROP TABLE {self._stored_tables.pop()}")

    def run_method(self) -> None:
        """Run the function, and store its result in `result_table`."""
        call_sql = self._call_sql
        if self.has_cell_lists or self.function_name == REPAIR_VIEW.name:
            call_sql = calls.write_function_call(
                FINDINGS_FUNCTION, self.source_name, {"method": self.method_name, **self.options}
            )
        self.result_table = self.store_table(f"FROM {call_sql}")
        self.result_sql = f"(SELECT {self._result_names} FROM {self.result_table})"
        self.result = self.con.sql(f"FROM {self.result_sql}")

    @property
    def numeric_column_indices(self) -> list[int]:
        """The indices of the numeric columns that the method checks."""
        if self.function_name == PERIODS.name:
            return [self._find_result_column("value")]
        used_indices = find_column_indices(self.columns, "", self.used_column_names)
        return [i for i in used_indices if self.columns[i].kind is ColumnKind.NUMBER]

    @property
    def numbered_rows_sql(self) -> str:
        """A FROM item with the result under fixed column names, without any rows of totals.

        Its columns are `row_num` (starting at 1), `c0`, `c1`, ... for `columns`, and then
        `is_flagged`, `score`, `cutoff`, `reason` and `cells`.
        """
        select_list = join_commas(
            "row_number() OVER () AS row_num",
            (f"{quote_identifier(column.name)} AS c{i}" for i, column in enumerate(self.columns)),
            f"{self.quote_added_column('is_outlier')} AS is_flagged",
            f"{self.quote_added_column('outlier_score')} AS score",
            f"{self.quote_added_column('outlier_cutoff')} AS cutoff",
            f"{self.quote_added_column('outlier_reason')} AS reason",
            f"{self._write_suspect_cells()} AS cells",
        )
        rows_sql = f"(SELECT {select_list} FROM {self.result_table})"
        if not self.total_row_count:
            return rows_sql
        return f"(FROM {rows_sql} WHERE reason IS DISTINCT FROM '{totals.TOTAL_ROW_REASON}')"

    @cached_property
    def unused_columns(self) -> dict[str, list[str]]:
        """The names of the source columns that the method does not use, grouped by the reason."""
        notes = describe_unused_columns(
            self.declaration, self.source_columns, self.options, self._selection
        )
        names_by_reason: dict[str, list[str]] = {}
        for i, note in notes.items():
            is_time = self.source_time is not None and i == self.source_time.column_index
            if not (is_time or i in self._selection.key_indices):
                names_by_reason.setdefault(note, []).append(self.source_columns[i].name)
        return names_by_reason

    @cached_property
    def group_column_indices(self) -> list[int]:
        return find_column_indices(self.columns, "group_by", self.group_column_names)

    @cached_property
    def label_column_indices(self) -> list[int]:
        """The indices of the columns that label a row: the first identifier, group and time."""
        identifier_indices = [i for i in range(len(self.columns)) if is_identifier(self.columns, i)]
        indices = [*identifier_indices[:1], *self.group_column_indices]
        if self.time_index is not None:
            indices.append(self.time_index)
        return list(dict.fromkeys(indices))

    @cached_property
    def counts(self) -> RowCounts:
        return RowCounts(*self.fetch_rows(f"SELECT {_COUNTS_SQL} FROM {self.numbered_rows_sql}")[0])

    def fetch_top_groups(self, limit: int) -> tuple[int, list[tuple[list[str | None], RowCounts]]]:
        """Return the number of groups, and the key values and row counts of the first `limit`.

        The groups with the most flagged rows come first, and then those with the most unscored.
        """
        keys_sql = join_commas(f"c{i}::VARCHAR" for i in self.group_column_indices)
        rows = self.fetch_rows(
            f"SELECT [{keys_sql}], {_COUNTS_SQL}, count(*) OVER () FROM {self.numbered_rows_sql} "
            f"GROUP BY 1 ORDER BY 3 DESC, 4 DESC, 1 LIMIT {limit}"
        )
        group_count = rows[0][-1] if rows else 0
        return group_count, [(key, RowCounts(*counts)) for key, *counts, _ in rows]

    def fetch_unscored_reasons(self, limit: int) -> list[tuple[str, int]]:
        """Return the most frequent reasons for a row to have no score, with their row counts."""
        return self.fetch_rows(
            f"SELECT reason, count(*) FROM {self.numbered_rows_sql} WHERE is_flagged IS NULL "
            f"GROUP BY 1 ORDER BY 2 DESC, 1 LIMIT {limit}"
        )

    def fetch_view_reasons(self, limit: int) -> tuple[int, list[str]]:
        """Return the number of reasons in a cell or repair view, and the first `limit` of them."""
        reason = self.quote_added_column("outlier_reason")
        # The extra row provides the count when `limit` is 0.
        rows = self.fetch_rows(
            f"SELECT count(*) OVER (), {reason} FROM {self.result_table} "
            f"WHERE {reason} <> '{totals.TOTAL_ROW_REASON}' LIMIT {limit + 1}"
        )
        reason_count = rows[0][0] if rows else 0
        return reason_count, [text for _, text in rows[:limit]]

    def count_repaired_cells(self) -> tuple[int, int]:
        """Return the numbers of suspect cells that a repair has changed and left unchanged."""
        ((changed_count, suspect_count),) = self.fetch_rows(
            f"SELECT coalesce(sum({CHANGED_COUNT_COLUMN}), 0), "
            f"coalesce(sum({SUSPECT_COUNT_COLUMN}), 0) FROM {self.result_table}"
        )
        return changed_count, suspect_count - changed_count

    def fetch_rows(self, sql: str) -> list[Any]:
        return self.con.execute(sql).fetchall()
