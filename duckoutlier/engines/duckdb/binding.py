"""Table functions built from macros and scalar UDFs, since DuckDB's Python client has no others.

`query()` needs a constant, so DuckDB evaluates its argument while it binds the caller's statement.
Each table function is a macro that uses this twice:

1. `duckoutlier_bind` returns a query that consists of a probe for each source, followed by step 3.
   A probe is a subquery without rows, whose only purpose is to be bound.
2. Binding a probe passes the source's row type to `duckoutlier_record_probe`, with a unique token.
3. `duckoutlier_plan` looks up the tokens, and returns the statement for exactly those columns.

The rows therefore flow through the caller's own query, which sees the caller's CTEs, temporary
tables, data frames and uncommitted rows. None of these is read during binding.
"""

import itertools
import json
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

from duckoutlier.core.fit_spec import parse_prefix
from duckoutlier.core.method import Method
from duckoutlier.engines.duckdb import compat, preview
from duckoutlier.engines.duckdb.source import (
    ConnectionSettings,
    ProbeResult,
    Source,
    SourceRequest,
    write_probe_scans,
)
from duckoutlier.engines.sql.quoting import join_commas, quote_identifier, quote_string
from duckoutlier.errors import InputError
from duckoutlier.io.column_versions import ModelColumns
from duckoutlier.io.options import ReadOptions, use_read_options
from duckoutlier.methods import ALL_DECLARATIONS, get_method
from duckoutlier.models.table import ModelTableSchema

# Per thread. A probe's result must outlast those of any calls nested in the call's next source.
MAX_PROBE_RESULT_COUNT = 256
SUMMARY_FUNCTIONS = (
    "outlier_fit",
    "outlier_cells",
    "outlier_columns",
    "outlier_summary",
    "period_outliers",
    "regression_coefficients",
    "series_incidents",
    "period_incidents",
    "duckoutlier_period_gate",
)
"""The table functions that do not return one row for each source row."""

_token_counter = itertools.count()
_thread_state = threading.local()
logger = logging.getLogger(__name__)


class BoundCall(NamedTuple):
    """A call of a table function, with the columns of its sources resolved."""

    sources: Sequence[Source]
    arguments: Mapping[str, Any]
    """The named arguments. One that the call omits is None."""
    settings: ConnectionSettings
    accepted: Source | None = None
    """The table that the argument `accepted` names."""


@dataclass(frozen=True)
class TableFunction:
    """The declaration of a table function. Constructing it makes it known to the bind-time UDFs."""

    name: str
    source_parameters: Sequence[str]
    """The positional parameters, each of which names a relation."""
    parameters: Sequence[str]
    """The named parameters."""
    write_query: Callable[[BoundCall], str]
    """Returns the statement that a call expands to."""

    def __post_init__(self) -> None:
        _functions_by_name[self.name] = self

    @property
    def keeps_rows(self) -> bool:
        """Whether it returns one row for each source row."""
        return self.name not in SUMMARY_FUNCTIONS

    @property
    def macro_sql(self) -> str:
        """The statement that creates the function's macro."""
        # The macros share no helper macro: if a view that calls one detector were passed to
        # another, DuckDB would report infinite recursion.
        names = list(map(quote_identifier, self.parameters))
        signature = join_commas(self.source_parameters, (f"{name} := NULL" for name in names))
        source_names = join_commas(f"{source}::VARCHAR" for source in self.source_parameters)
        fields = join_commas(f"sources: [{source_names}]", (f"{name}: {name}" for name in names))
        return (
            f"CREATE OR REPLACE TEMP MACRO {self.name}({signature}) AS TABLE "
            f"FROM query(duckoutlier_bind('{self.name}', to_json({{{fields}}})::VARCHAR))"
        )


_functions_by_name: dict[str, TableFunction] = {}


def _bind_call(function_name: str, arguments_json: str) -> str:
    """Step 1: return the query that probes each source and then calls `duckoutlier_plan`."""
    arguments = json.loads(arguments_json)
    try:
        names = _list_source_names(arguments)
        if (accepted_name := _get_accepted_name(arguments)) is not None:
            names.append(accepted_name)
        probe_scans = list(map(write_probe_scans, names))
    except InputError as error:
        return _write_error_query(error)
    tokens = [str(next(_token_counter)) for _ in probe_scans]
    probes = [
        compat.write_probe(probed_scan, "duckoutlier_record_probe", token, counted_scan)
        for (probed_scan, counted_scan), token in zip(probe_scans, tokens, strict=True)
    ]
    literals = map(quote_string, (function_name, arguments_json, " ".join(tokens)))
    plan_arguments = join_commas(
        literals, ConnectionSettings.write_json_sql(), preview.CALLER_CONTEXT_SQL
    )
    query = f"FROM query(duckoutlier_plan({plan_arguments}))"
    return compat.write_after_probes(probes, query) if probes else query


def _record_probe(token: str, row_type: str, rowid_type: str, count_plan: str) -> str:
    """Step 2: store a probe's result, and return the field name that `write_probe` expects."""
    _get_probe_results().appendleft((token, ProbeResult(row_type, rowid_type, count_plan)))
    return "k"


def _plan_call(
    function_name: str,
    arguments_json: str,
    tokens: str,
    settings_json: str,
    connection_name: str,
    search_path: str,
) -> str:
    """Step 3: return the statement that answers a call. `tokens` are separated by spaces."""
    arguments = json.loads(arguments_json)
    call_text = _describe_call(function_name, arguments)
    try:
        probes = _find_probe_results(tokens.split())
        sources = _resolve_sources(function_name, arguments, probes, connection_name, search_path)
        accepted = _resolve_accepted(arguments, probes, connection_name)
        logger.info("planning %s", call_text)
        # Planning logs its choices, so a cached plan would hide them.
        write_uncached = _write_query.__wrapped__
        write_sql = write_uncached if logger.isEnabledFor(logging.INFO) else _write_query
        sql = write_sql(function_name, sources, accepted, arguments_json, settings_json)
    except InputError as error:
        return _write_error_query(error)
    expansions = getattr(_thread_state, "expansions", None)
    if expansions is not None:
        expansions.append((call_text, sql))
    return sql


@contextmanager
def record_expansions() -> Iterator[list[tuple[str, str]]]:
    """Yield a list that receives the text and the SQL of each call that this thread binds."""
    _thread_state.expansions = []
    try:
        yield _thread_state.expansions
    finally:
        del _thread_state.expansions


def _resolve_sources(
    function_name: str,
    arguments: Mapping[str, Any],
    probes: Sequence[ProbeResult],
    connection_name: str,
    search_path: str,
) -> tuple[Source, ...]:
    """Return the call's sources: none, the rows, or the rows and the model table."""
    names = _list_source_names(arguments)
    if not names:
        return ()
    if len(names) == 1:
        method = _find_called_method(function_name, arguments)
        return (
            Source.from_probe(
                names[0], probes[0], SourceRequest(connection_name, arguments, method)
            ),
        )

    # The models are resolved first, because they decide how the source's text columns are parsed.
    models = Source.from_probe(
        names[1], probes[1], SourceRequest(connection_name, arguments, ModelColumns())
    )
    model_json = preview.fetch_first_model(connection_name, search_path, models)
    spec = preview.read_fit_spec(model_json)
    key_columns = ModelTableSchema.from_columns(models.name, models.columns).key_columns
    model_columns = ModelColumns(spec.columns if spec else (), key_columns)
    source = Source.from_probe(
        names[0], probes[0], SourceRequest(connection_name, arguments, model_columns)
    )
    return source, replace(models, first_model=model_json)


def _resolve_accepted(
    arguments: Mapping[str, Any], probes: Sequence[ProbeResult], connection_name: str
) -> Source | None:
    """Return the table of accepted cells, which has the last of the `probes`, if there is one."""
    name = _get_accepted_name(arguments)
    if name is None:
        return None
    # The user's read options describe the source's file. This file always has a header.
    with use_read_options(ReadOptions(header=True)):
        return Source.from_probe(
            name, probes[-1], SourceRequest(connection_name, arguments, ModelColumns())
        )


def _get_accepted_name(arguments: Mapping[str, Any]) -> str | None:
    name = arguments.get("accepted")
    if name == "" or not isinstance(name, str | None):
        raise InputError(f"accepted must name a table, view, CTE or file, not {name!r}")
    return name


def _describe_call(function_name: str, arguments: Mapping[str, Any]) -> str:
    """Return the call as text. It is a single line, since `repr` escapes line breaks."""
    options = (
        f"{name} := {value!r}"
        for name, value in arguments.items()
        if name != "sources" and value is not None
    )
    return f"{function_name}({join_commas(map(repr, arguments['sources']), options)})"


def _find_called_method(function_name: str, arguments: Mapping[str, Any]) -> Method:
    # A declared method may have an option of its own that is named `method`.
    parameters = _functions_by_name[function_name].parameters
    if "method" in parameters and function_name not in ALL_DECLARATIONS:
        return get_method(str(arguments["method"] or "auto"), include_all_functions=True)
    return get_method(function_name, include_all_functions=True)


@lru_cache(maxsize=16)
def _write_query(
    function_name: str,
    sources: tuple[Source, ...],
    accepted: Source | None,
    arguments_json: str,
    settings_json: str,
) -> str:
    options = json.loads(arguments_json)
    del options["sources"]
    function = _functions_by_name[function_name]
    sql = function.write_query(
        BoundCall(sources, options, ConnectionSettings.from_json(settings_json), accepted)
    )
    if sources and sources[0].totals_scan and function.keeps_rows:
        return sources[0].insert_totals(sql, f"{parse_prefix(options)}outlier_reason")
    return sql


def _list_source_names(arguments: Mapping[str, Any]) -> list[str]:
    """Return the positional sources, followed by the named argument `models` if it is given."""
    names = [name or "" for name in arguments["sources"]]
    if arguments.get("models") is not None:
        names.append(str(arguments["models"]))
    return names


def _get_probe_results() -> deque[tuple[str, ProbeResult]]:
    """Return this thread's most recent probe results, each with its token."""
    if not hasattr(_thread_state, "probe_results"):
        _thread_state.probe_results = deque(maxlen=MAX_PROBE_RESULT_COUNT)
    return _thread_state.probe_results


def _find_probe_results(tokens: Sequence[str]) -> list[ProbeResult]:
    results_by_token = dict(_get_probe_results())
    if any(token not in results_by_token for token in tokens):
        raise compat.create_assumption_error(compat.BIND_ORDER)
    return [results_by_token[token] for token in tokens]


def _write_error_query(error: InputError) -> str:
    """Return a query that fails during binding. An exception in a UDF would add a traceback."""
    return f"FROM query(error({quote_string(str(error))}))"


BIND_TIME_UDFS: dict[str, Callable[..., str]] = {
    "duckoutlier_bind": _bind_call,
    "duckoutlier_record_probe": _record_probe,
    "duckoutlier_plan": _plan_call,
}
"""By SQL name. All their parameters and results are VARCHAR."""
