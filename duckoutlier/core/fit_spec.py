"""The specification of a fit: a method, its options and its columns, checked against the source."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from duckoutlier.core import tree_utils
from duckoutlier.core.column_selection import ColumnSelection, select_method_columns
from duckoutlier.core.columns import Column
from duckoutlier.core.declared_roles import ROLES_OPTION_NAME, check_role
from duckoutlier.core.dry_run import DryRunContext
from duckoutlier.core.factors import find_factor_indices
from duckoutlier.core.fit_context import AllGroupsRejectedError, FitContext, FitSetup
from duckoutlier.core.method import Fit, Method
from duckoutlier.core.scoring import (
    ScoringExpressions,
    build_scoring_expressions,
    build_usable_row_condition,
)
from duckoutlier.errors import InputError, MethodError, format_count
from duckoutlier.expressions.nodes import Expression
from duckoutlier.expressions.parameters import ExpressionTemplate, check_group_axis
from duckoutlier.numerics import Array, any_per_group


class FitBatch(NamedTuple):
    """The outcome of fitting some groups. Either all of them were fitted, or all were rejected."""

    group_ids: Array
    row_counts: Array
    """The number of usable rows in each group."""
    fit: Fit
    """None if the groups were rejected."""
    error_messages: Sequence[str | None]
    """Why each group was rejected, or None if it was fitted."""


class FitTrace(NamedTuple):
    """The result of a dry run of the method's `fit` on zero groups."""

    setup: FitSetup
    """It includes the passes that the method requested."""
    empty_fit: Fit
    """A fit whose arrays have zero groups."""


@dataclass(frozen=True)
class FitSpec:
    """A method with validated options, and the columns that it is fitted on."""

    method: Method
    options: Mapping[str, Any]
    columns: Sequence[Column]

    @property
    def column_count(self) -> int:
        return len(self.columns)

    @cached_property
    def has_factors(self) -> bool:
        return bool(find_factor_indices(self.columns))

    @property
    def has_fixed_shape(self) -> bool:
        """Whether the shapes of the fit's arrays are known before any row is read."""
        return self.method.has_fixed_shape and not self.has_factors

    @cached_property
    def usable_row_condition(self) -> Expression:
        return build_usable_row_condition(self.column_count, self.method.allows_missing)

    @cached_property
    def trace(self) -> FitTrace:
        context = DryRunContext(FitSetup(self.columns, self.method.allows_missing, None))
        empty_fit = self.run_fit(context)
        return FitTrace(context.setup._replace(passes=context.requested_passes), empty_fit)

    @cached_property
    def empty_scoring(self) -> ScoringExpressions:
        """The scoring expressions of the empty fit, from which SQL is generated."""
        return build_scoring_expressions(self.method, self.trace.empty_fit, self.columns)

    @cached_property
    def _scoring_template(self) -> ExpressionTemplate:
        check_group_axis(self.empty_scoring.expressions, 0)
        return ExpressionTemplate.from_expressions(self.empty_scoring.expressions)

    def requests_pass(self, *pass_kinds: str) -> bool:
        """Return whether the fit requests a pass of one of the `pass_kinds`."""
        return any(kind in pass_kinds for kind, *_ in self.trace.setup.passes or ())

    @property
    def sample_size(self) -> int | None:
        """The number of rows that the fit samples from a larger group, if it takes a sample."""
        passes = self.trace.setup.passes or ()
        return min((size for kind, size, _ in passes if kind == "estimate"), default=None)

    def has_enough_rows(self, row_counts: Array) -> Array:
        return row_counts >= self.method.get_min_row_count(self.column_count)

    def reject_small_groups(self, group_ids: Array, row_counts: Array) -> FitBatch:
        """Return the outcome for groups that have too few rows to be fitted."""
        noun = "row" if self.method.allows_missing else "complete row"
        min_row_count = self.method.get_min_row_count(self.column_count)
        minimum = f"{min_row_count:,} for {format_count(self.column_count, 'column')}"
        requirement = f"{self.method.name} needs at least {minimum}"
        messages = {
            row_count: f"too few rows: {format_count(row_count, noun)}, and {requirement}"
            for row_count in set(row_counts.tolist())
        }
        return FitBatch(
            group_ids, row_counts, None, [messages[row_count] for row_count in row_counts.tolist()]
        )

    def run_fit(self, context: FitContext) -> Fit:
        """Run the method's `fit` on all groups of `context`, and reject those with a NaN."""
        # Rejected groups stay in the batch, and their arithmetic is allowed to end in NaN.
        with np.errstate(all="ignore"):
            fit = self.method.fit(context, **self.options)
        context.check_all_passes_requested()
        for array in tree_utils.iterate_arrays(fit):
            if array.shape[:1] != context.row_counts.shape:
                raise MethodError(
                    f"an array of the fit, of shape {array.shape}, lacks the groups on its first "
                    f"axis, which must have the length {len(context.row_counts)}"
                )
            if array.dtype.kind == "f":
                context.require_in_range(~any_per_group(np.isnan(array)))
        return fit

    def fit_groups(self, group_ids: Array, context: FitContext) -> list[FitBatch]:
        """Fit the groups, and return separate batches for the rejected and the fitted ones."""
        try:
            fit = self.run_fit(context)
        except AllGroupsRejectedError:
            return [FitBatch(group_ids, context.row_counts, None, list(context.error_messages))]
        is_accepted = context.is_accepted
        if is_accepted.all():
            return [FitBatch(group_ids, context.row_counts, fit, list(context.error_messages))]
        subsets = [(~is_accepted, None), (is_accepted, tree_utils.select_groups(fit, is_accepted))]
        return [
            FitBatch(
                group_ids[mask],
                context.row_counts[mask],
                subset_fit,
                list(context.error_messages[mask]),
            )
            for mask, subset_fit in subsets
            if mask.any()
        ]

    def build_scoring(self, fit: Fit) -> ScoringExpressions:
        """Return the scoring expressions of `fit`. A fixed shape must match the dry run's."""
        result = build_scoring_expressions(self.method, fit, self.columns)
        if (
            self.has_fixed_shape
            and ExpressionTemplate.from_expressions(result.expressions) != self._scoring_template
        ):
            raise MethodError(
                "score_row builds another expression for this fit than in the dry run. "
                "Branch with `where`, or declare has_fixed_shape=False"
            )
        return result


class FitRequest(NamedTuple):
    """The validated arguments of one call."""

    spec: FitSpec
    selection: ColumnSelection
    prefix: str
    """The prefix of the added columns' names."""


def parse_fit_request(
    method: Method, columns: Sequence[Column], arguments: Mapping[str, Any]
) -> FitRequest:
    """Validate a call's named `arguments` against `method` and the source's `columns`."""
    method.check_argument_names(arguments)
    options = {
        option.name: option.parse_value(arguments.get(option.name)) for option in method.options
    }
    if method.response == "required" and not arguments.get("response"):
        raise InputError(f"{method.name} needs the column to predict, as in response := 'price'")
    prefix = parse_prefix(arguments)
    selection = select_method_columns(method, columns, arguments)
    for index, role in selection.roles.items():
        check_role(columns[index], role)
    if options.get(ROLES_OPTION_NAME):
        # A stored model lists its options, and must not name a column that it does not read.
        options[ROLES_OPTION_NAME] = {columns[i].name: role for i, role in selection.roles.items()}
    used_columns = [
        replace(columns[i], is_factor=i in selection.factor_indices) for i in selection.used_indices
    ]
    if arguments.get("response"):
        used_columns[-1] = replace(used_columns[-1], is_response=True)
    return FitRequest(FitSpec(method, options, used_columns), selection, prefix)


def parse_prefix(arguments: Mapping[str, Any]) -> str:
    prefix = arguments.get("prefix")
    if not isinstance(prefix, str | None):
        raise InputError(f"prefix must be text, not {prefix!r}")
    return prefix or ""
