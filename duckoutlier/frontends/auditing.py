"""An audit: `outliers` on each of several tables, with their problems ranked together."""

import logging
import re
import uuid
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import duckdb
import pyarrow as pa

from duckoutlier.errors import InputError, strip_error_prefix
from duckoutlier.frontends.accepted_rows import AcceptedRows
from duckoutlier.frontends.audit_sources import AuditSource, exclude_source
from duckoutlier.frontends.coverage import fetch_coverage
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.problems import Problem, ProblemCatalog
from duckoutlier.methods.outliers import OUTLIERS
from duckoutlier.methods.problem_summary import SUMMARY_COLUMNS

EMPTY_KIND, UNREADABLE_KIND, UNCHECKED_KIND = "empty", "unreadable", "unchecked"
# A table may be a stored result, which has columns such as `is_outlier`.
_PREFIX = "duckoutlier audit "
# The errors that are raised for a table which was read, but gives `outliers` nothing to fit.
_CAUSE_PATTERNS = {
    EMPTY_KIND: r" is empty$",
    UNCHECKED_KIND: r"^too few rows|^there is no column to use",
}
_ARROW_TYPES = {"VARCHAR": pa.string(), "BIGINT": pa.int64(), "DOUBLE": pa.float64()}

TableCallback: TypeAlias = Callable[[str, Findings, ProblemCatalog], None]
"""Takes a table's name and its run, before the run's temporary tables are dropped."""

logger = logging.getLogger(__name__)


class RankedProblem(NamedTuple):
    table_name: str
    problem: Problem


class UncheckedTable(NamedTuple):
    name: str
    kind: str
    """`EMPTY_KIND`, `UNREADABLE_KIND`, or `UNCHECKED_KIND` if no check applies to its rows."""
    cause: str


@dataclass
class AuditResult:
    checked_names: list[str] = field(default_factory=list)
    ranked_problems: list[RankedProblem] = field(default_factory=list)
    """The most important first."""
    unchecked_tables: list[UncheckedTable] = field(default_factory=list)
    ignored_names: Sequence[str] = ()
    """The files whose names are not those of data files."""
    note: str | None = None
    """A warning about `accepted`."""

    def to_arrow(self) -> pa.Table:
        """Return a row for each problem, and then one for each table that was not checked."""
        rows = [{"table_name": name, **problem._asdict()} for name, problem in self.ranked_problems]
        for name, kind, cause in self.unchecked_tables:
            rows.append({"table_name": name, "kind": kind, "description": f"not checked: {cause}"})
        types = {"table_name": "VARCHAR", **SUMMARY_COLUMNS}
        schema = pa.schema([(name, _ARROW_TYPES[type_name]) for name, type_name in types.items()])
        return pa.Table.from_pylist(rows, schema)


class Audit:
    """The tables to check, and what applies to all of them.

    Args:
        con: A connection with the functions registered. The audit leaves nothing behind in it.
        sources: The tables. The attribute of that name omits the one that holds `accepted`.
        fdr: The option of `outliers`.
        accepted: The name of a table or file of accepted cells, or its rows.

    Raises:
        InputError: If `fdr` or `accepted` is invalid.
    """

    def __init__(
        self,
        con: duckdb.DuckDBPyConnection,
        sources: Iterable[AuditSource],
        fdr: float | None = None,
        accepted: str | AcceptedRows | None = None,
    ) -> None:
        self._con = con
        self._options: dict[str, Any] = {"prefix": _PREFIX}
        if fdr is not None:
            (fdr_option,) = (option for option in OUTLIERS.options if option.name == "fdr")
            self._options["fdr"] = fdr_option.parse_value(fdr)
        self.sources = list(sources)
        if isinstance(accepted, str):
            self.sources = exclude_source(self.sources, accepted)
            accepted = AcceptedRows.from_source(con, accepted)
        self.accepted_rows = accepted
        self._accepted_by_table = accepted.split_by_table() if accepted else {}

    def check_tables(
        self, sources: Iterable[AuditSource], on_table: TableCallback | None = None
    ) -> AuditResult:
        """Check each table. One that fails is listed with the cause, and the others still run.

        Args:
            sources: The attribute `sources`, or an iterator over it that shows progress.
            on_table: Called for each table that was checked.
        """
        result = AuditResult()
        for source in sources:
            logger.info("auditing %r", source.name)
            try:
                self._check_table(source, result, on_table)
            except (duckdb.InterruptException, duckdb.TransactionException, duckdb.FatalException):
                raise  # No later query could succeed.
            except Exception as error:  # The parser of a damaged file may raise any type.
                if str(error) == "Query interrupted":  # DuckDB raises this on Ctrl-C.
                    raise
                logger.debug("cannot check %r", source.name, exc_info=True)
                result.unchecked_tables.append(_describe_failure(source, error))
        result.ranked_problems.sort(
            key=lambda item: (-item.problem.importance, -item.problem.max_score)
        )
        unknown_names = self._accepted_by_table.keys() - {source.name for source in self.sources}
        if unknown_names:
            listing = ", ".join(map(repr, sorted(unknown_names)))
            result.note = f"accepted names tables that the audit does not have: {listing}"
        return result

    def _check_table(
        self, source: AuditSource, result: AuditResult, on_table: TableCallback | None
    ) -> None:
        """Check one table, and add it to `result`."""
        if source.error_message:
            raise InputError(source.error_message)
        with ExitStack() as cleanup:
            options = dict(self._options)
            if accepted := self._accepted_by_table.get(source.name):
                options["accepted"] = f"duckoutlier_accepted_{uuid.uuid4().hex}"
                self._con.register(options["accepted"], accepted.to_arrow())
                cleanup.callback(self._con.unregister, options["accepted"])
            findings = Findings(self._con, source.source_name, OUTLIERS.public_name, options)
            cleanup.callback(findings.drop_tables)
            findings.run_method()
            if unchecked := _describe_unchecked_run(source.name, findings):
                result.unchecked_tables.append(unchecked)
                return
            catalog = ProblemCatalog(findings)
            if on_table:
                on_table(source.name, findings, catalog)
            result.ranked_problems += [RankedProblem(source.name, p) for p in catalog.by_importance]
            result.checked_names.append(source.name)


def _describe_unchecked_run(name: str, findings: Findings) -> UncheckedTable | None:
    """Return why a run without an error has checked nothing, or None if it has."""
    counts = findings.counts
    if counts.flagged_count:
        return None
    if not counts.row_count:
        return UncheckedTable(name, EMPTY_KIND, "the table is empty")
    coverage = fetch_coverage(findings)
    if any(status.is_checked for status in coverage):
        return None
    notes = "; ".join(dict.fromkeys(status.note or "" for status in coverage))
    return UncheckedTable(name, UNCHECKED_KIND, f"no column can be checked ({notes})")


def _describe_failure(source: AuditSource, error: Exception) -> UncheckedTable:
    # The user wrote no SQL, so the excerpt of the query is removed.
    message = re.sub(r"\s*LINE \d+:.*", "", strip_error_prefix(error), flags=re.DOTALL)
    if source.path:
        message = message.replace(str(source.path.absolute()), source.path.name)
    cause = " ".join(message.split())
    kinds = (kind for kind, pattern in _CAUSE_PATTERNS.items() if re.search(pattern, cause))
    return UncheckedTable(source.name, next(kinds, UNREADABLE_KIND), cause)
