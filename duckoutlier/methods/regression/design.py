"""The design matrix of a regression, with factors coded as in R's treatment contrasts."""

from collections.abc import Callable, Sequence

import numpy as np

from duckoutlier.core.explanation import (
    INTERCEPT_TERM,
    MARGINAL,
    OBSERVED_LEVEL,
    Annotation,
    Explanation,
    mark_conditional,
    predict_cells,
)
from duckoutlier.core.factors import Factor
from duckoutlier.core.fit_context import FitContext
from duckoutlier.errors import format_count
from duckoutlier.expressions.nodes import (
    Expression,
    Row,
    look_up_entries,
    stack,
    to_expression,
    where,
)
from duckoutlier.numerics import EPSILON, Array

FACTOR_PARAMETERS = ("categorical",)
"""The `naming_options` of a method that accepts factors as predictors."""


class DesignMatrix:
    """Expressions for one row of the design matrix, followed by the response if there is one.

    A numeric source column is one design column. A factor is one dummy (0 or 1) column for each
    level except the first. Groups with fewer levels than others are padded with all-zero dummies.
    There is no intercept column.

    Attributes:
        values: The vector of design columns.
        column_count: The length of `values`.
        factors: The categorical predictors.
        level_indices: For each factor's source column index, the index of the row's level. It is
            negative for a level that the fit has not seen.
    """

    def __init__(self, row: Row, factors: Sequence[Factor] = ()) -> None:
        self._row = row
        self.factors = tuple(factors)
        self.level_indices = {
            factor.column_index: factor.find_level_index(row) for factor in factors
        }

        span_lengths = [1] * (row.values.width or 0)
        for factor in factors:
            span_lengths[factor.column_index] = factor.levels.shape[1] - 1
        ends = np.cumsum(span_lengths).tolist()
        self.column_count = ends[-1]
        # For each source column, the slice of its design columns.
        self._spans = [
            slice(end - length, end) for length, end in zip(span_lengths, ends, strict=True)
        ]
        # For each design column, the index of its source column.
        self._source_indices = np.repeat(np.arange(len(span_lengths)), span_lengths)
        self.values = self._encode_factors() if factors else row.values

    def _encode_factors(self) -> Expression:
        parts = [self._row.values[j : j + 1] for j in range(len(self._spans))]
        for factor in self.factors:
            is_level = self.level_indices[factor.column_index].equals(factor.level_indices[:, 1:])
            parts[factor.column_index] = where(is_level, 1.0, 0.0)
        return stack(*parts)

    @classmethod
    def from_context(cls, context: FitContext) -> "DesignMatrix":
        return cls(context.row, context.collect_factors())

    def count_coefficients(self, context: FitContext) -> Array:
        """Return each group's number of coefficients, including the intercept."""
        predictor_count = context.column_count - int(context.columns[-1].is_response)
        numeric_count = predictor_count - len(self.factors)
        coefficient_count = np.full(len(context.row_counts), numeric_count + 1)
        return sum((factor.level_count - 1 for factor in self.factors), coefficient_count)

    def require_row_count(self, context: FitContext, min_row_count: Array) -> None:
        """Reject the groups that have fewer than `min_row_count` rows, of shape (group,)."""
        coefficient_count = self.count_coefficients(context)

        def format_error(group: int) -> str:
            return (
                f"too few rows: {format_count(context.row_counts[group], 'complete row')}, "
                f"and the fit needs at least {min_row_count[group]:,} "
                f"for {format_count(coefficient_count[group], 'coefficient')}"
            )

        context.require_condition(context.row_counts >= min_row_count, format_error)

    def expand_to_design_columns(
        self, column_values: Array, level_values: Callable[[Factor], Array] | float
    ) -> Array:
        """Expand values for the source columns to an array of shape (group, design column).

        Args:
            column_values: Shape (group, source column). The entries of factors are ignored.
            level_values: One value for all dummy columns, or a function that returns a factor's
                values with shape (group, level).
        """
        expanded = column_values[:, self._source_indices]
        for factor in self.factors:
            dummy_values = level_values(factor)[:, 1:] if callable(level_values) else level_values
            expanded[:, self._spans[factor.column_index]] = dummy_values
        return expanded

    def compute_rounding_errors(self, context: FitContext) -> Array:
        """Return the relative rounding error of each design column."""
        return self.expand_to_design_columns(context.rounding_errors[None], EPSILON)[0]

    @property
    def is_dummy(self) -> Array:
        """Whether each design column codes a level of a factor."""
        return np.isin(self._source_indices, list(self.level_indices))

    def split_by_predictor(
        self, term_values: Expression
    ) -> tuple[Expression, dict[int, Expression]]:
        """Split a vector with one value per coefficient into the fields of `RowStatistics`.

        Returns:
            A vector for the intercept and the source predictors, in which a factor's element is
            unused, and each factor's vector of values by source column index.
        """
        if not self.factors:
            return term_values, {}
        intercept = term_values[0]
        parts = [term_values[span.start + 1 : span.stop + 1] for span in self._spans[:-1]]
        predictor_values = (
            intercept if j in self.level_indices else part for j, part in enumerate(parts)
        )
        return stack(intercept, *predictor_values), {j: parts[j] for j in self.level_indices}

    def select_largest_term(self, term_values: Expression, group_count: int) -> Expression:
        """Return the term with the largest value, as the `subject` of an `Annotation`.

        Args:
            term_values: A vector with one value per coefficient, starting with the intercept.
            group_count: The number of fitted groups.
        """
        ones = np.ones((group_count, 1))
        is_largest = term_values >= term_values.max()
        term_index = where(is_largest, np.arange(self.column_count) * ones, 0.0).max()
        source_indices = self._source_indices[:-1]
        span_starts = np.searchsorted(source_indices, source_indices)
        level_indices = np.arange(len(source_indices)) - span_starts + 1
        subjects = np.array([[INTERCEPT_TERM, *source_indices], [0, *level_indices]])
        return look_up_entries(subjects * ones[:, :, None], term_index)

    @property
    def unseen_level_annotations(self) -> list[Annotation]:
        """For each factor, an annotation for rows whose level the fit has not seen."""
        text = "the model has no coefficient for {}, a level that its rows did not have"
        return [
            Annotation(level_index < 0, text, stack(column_index, OBSERVED_LEVEL))
            for column_index, level_index in self.level_indices.items()
        ]

    def annotate_singleton_levels(self, text: str) -> list[Annotation]:
        """Return, for each factor, an annotation for rows whose level has only one row."""
        annotations = []
        for factor in self.factors:
            row_count = look_up_entries(
                factor.row_counts[:, None], self.level_indices[factor.column_index]
            )[0]
            annotations.append(
                Annotation(row_count.equals(1), text, stack(factor.column_index, OBSERVED_LEVEL))
            )
        return annotations

    def predict_response(self, center: Array, weights: Array) -> Expression:
        """Return the fitted value of the model whose residual is `(values - center) @ weights`."""
        is_predictor = np.arange(self.column_count) < self.column_count - 1
        slopes = -weights * is_predictor
        return predict_cells(self.values - center, slopes[:, None], center[:, -1:])[0]

    def attribute_to_response(
        self, fitted: Expression, group_count: int, *annotations: Annotation
    ) -> Explanation:
        """Return an explanation whose suspect cell is the response, expected to be `fitted`."""
        source_count = len(self._spans)
        is_response = np.arange(source_count) == source_count - 1
        return Explanation(
            to_expression(is_response * np.ones((group_count, 1))),
            stack(self._row.values[:-1], fitted),
            mark_conditional(source_count > 1),
            annotations,
            vocabularies=self._vocabularies,
        )

    def merge_dummy_attributions(self, explanation: Explanation) -> Explanation:
        """Convert an explanation of the design columns to one of the source columns.

        A factor gets the largest attribution among its dummy columns.
        """
        if not self.factors:
            return explanation
        attribution = explanation.attribution
        parts: list[tuple[Expression | float, ...]] = []
        for j, span in enumerate(self._spans):
            if j in self.level_indices:
                parts.append((stack(0.0, attribution[span]).max(), 0.0, MARGINAL))
            elif span.start < (attribution.width or 0):
                parts.append(
                    (attribution[span], explanation.expected[span], explanation.predictor[span])
                )
        attributions, expected_values, predictors = zip(*parts, strict=True)
        return Explanation(
            stack(*attributions),
            stack(*expected_values),
            stack(*predictors),
            vocabularies=self._vocabularies,
        )

    @property
    def _vocabularies(self) -> dict[int, Array]:
        return {factor.column_index: factor.levels for factor in self.factors}
