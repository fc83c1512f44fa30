"""A method's declaration, from which its SQL function, validation and reference are derived."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from duckoutlier.core.columns import Column, ColumnKind
from duckoutlier.core.explanation import Annotation, Explanation
from duckoutlier.core.options import Option
from duckoutlier.errors import InputError, format_suggestion
from duckoutlier.expressions.nodes import Expression, Row

Fit: TypeAlias = Any
"""A method's NamedTuple of arrays (see `tree_utils`). A detector's has the field `cutoff`."""
Summary: TypeAlias = dict[str, Any]

DETECTOR_COLUMNS = {
    "is_outlier": "BOOLEAN",
    "outlier_score": "DOUBLE",
    "outlier_cutoff": "DOUBLE",
    "outlier_reason": "VARCHAR",
}
COMMON_OPTIONS = {
    "response": "The column to predict; `columns` are then the predictors.",
    "columns": "The columns to use. By default, all that it reads. Only auto reads identifiers.",
    "exclude": "Columns to leave out.",
    "group_by": "Fit each group of rows on its own.",
    "prefix": "Put before the names of the added columns.",
}
ACCEPTANCE_OPTIONS = {
    "accepted": "A table of reviewed cells, such as rows of outlier_cells, that are not flagged.",
    "key_columns": "The columns that identify a row in accepted. By default, all shared columns.",
}
NAMING_OPTIONS = {
    **ACCEPTANCE_OPTIONS,
    "categorical": "Predictors whose values are levels, such as integer codes.",
    "method": "Another name for `estimator`.",
    "models": "A result of outlier_fit, to use in place of a new fit.",
    "only": "The columns that may be changed. By default, all.",
    "segments": "The columns by whose values the rows are split. By default, the categories.",
}


class RowScore(NamedTuple):
    """The expressions with which a detector scores and explains a row."""

    score: Expression
    explanation: Explanation
    undefined_cases: Sequence[Annotation] = ()
    """The conditions under which a row has no score. The last that holds gives the reason."""


class RowStatistics(NamedTuple):
    """The result columns of a method that computes statistics instead of a score."""

    columns: Mapping[str, Expression]
    """By column name. A vector has an element for the intercept, then one for each predictor."""
    by_level: Mapping[int, Expression] = {}
    """By a factor's column index, the values that replace its element of the vector: one for each
    level except the reference level."""


class Migration(NamedTuple):
    """How to read the parameters of an earlier format."""

    convert: Callable[[Any], Fit]
    """Takes an instance of `stored_type`, and returns the current fit."""
    stored_type: type | None = None
    """The NamedTuple that the format held. Without one, `convert` takes the arrays by key."""


@dataclass(frozen=True, eq=False)
class Method:
    """The declaration of a method. docs/architecture.md has an example."""

    name: str
    description: str
    fit: Callable[..., Fit]
    """Takes a `FitContext`, and the options as keyword arguments."""
    score_row: Callable[[Row, Fit], RowScore | RowStatistics]
    options: tuple[Option, ...] = ()
    response: Literal["none", "optional", "required"] = "none"
    """The response is the last of the columns."""
    kinds: tuple[ColumnKind, ...] = (ColumnKind.NUMBER,)
    allows_missing: bool = False
    """Whether it fits and scores rows in which some cells are missing."""
    has_fixed_shape: bool = True
    """Whether the shapes of the fit's arrays depend only on the columns. If so, the score is
    rendered as SQL. Otherwise numpy computes it."""
    get_min_row_count: Callable[[int], int] = lambda column_count: column_count + 2
    """Returns the number of rows that a fit needs, given the number of columns. The default
    leaves enough rows to estimate a covariance matrix when one row is left out."""
    summarize_fit: Callable[[Fit, Sequence[Column]], Summary] = lambda fit, columns: {}
    """Returns the human-readable keys of a stored model, given a fit without the group axis."""
    restrict_to_sql: Callable[[Fit, Sequence[Column]], tuple[Fit, list[str]]] = (
        lambda fit, columns: (fit, [])
    )
    """Returns the part of a fit that `to_sql` can export, and a text for each check it omits."""
    unstorable_reason: str = ""
    """Why the method cannot score new rows, or empty if it can."""
    migrations: Mapping[int, Migration] = field(default_factory=dict)
    """By format number, for each earlier format in which the fit had other fields."""
    alias: str = ""
    naming_options: tuple[str, ...] = ()
    """The keys of `NAMING_OPTIONS` that it takes."""
    returns_coefficients: bool = False
    """Whether its result is the fitted `CoefficientTable` instead of the source's rows."""

    @property
    def public_name(self) -> str:
        """Its name as the value of `method`."""
        return self.alias or self.name

    @property
    def takes_factors(self) -> bool:
        """Whether it treats the categorical columns that are named as predictors as factors."""
        return "categorical" in self.naming_options

    @property
    def parameter_names(self) -> list[str]:
        """The named arguments of its table function."""
        common = [name for name in COMMON_OPTIONS if name != "response" or self.response != "none"]
        return [*common, *(option.name for option in self.options), *self.naming_options]

    def check_argument_names(self, arguments: Mapping[str, Any]) -> None:
        """Raise InputError if `arguments` has a value for an option that the method lacks."""
        valid_names = self.parameter_names
        for name, value in arguments.items():
            if value is not None and name not in valid_names:
                suggestion = format_suggestion(name, valid_names)
                raise InputError(
                    f'{self.public_name} has no option "{name}".{suggestion} '
                    f"It takes {', '.join(valid_names)}"
                )

    def require_storable(self) -> None:
        if self.unstorable_reason:
            raise InputError(f"{self.name} cannot score new rows: {self.unstorable_reason}")
