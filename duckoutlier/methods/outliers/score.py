"""The expressions that score and explain one row."""

from duckoutlier.core.explanation import CellDiagnosis, Explanation
from duckoutlier.core.method import RowScore
from duckoutlier.expressions.nodes import (
    Row,
    stack,
    to_expression,
)
from duckoutlier.methods.outliers.dependencies import check_dependencies
from duckoutlier.methods.outliers.evidence import merge_evidence
from duckoutlier.methods.outliers.model import OutliersFit
from duckoutlier.methods.outliers.numeric_score import score_numeric_cells
from duckoutlier.methods.outliers.order import check_order


def score_row(row: Row, fit: OutliersFit) -> RowScore:
    """Return the row's score, which is -log10 of its p-value, and the explanation of its cells."""
    column_count, group_count = row.values.width or 0, len(fit.cutoff)
    text_models = [*fit.categories, *fit.text_columns]
    text_cells = {model.column_index: model.read_cell(row) for model in text_models}
    has_new_level = stack(False, *(cell.is_new_level for cell in text_cells.values())).any()
    evidence = [
        model.build_evidence(row, text_cells[model.column_index], has_new_level, fit.cutoff)
        for model in text_models
    ]
    levels = {index: cell.level_index for index, cell in text_cells.items()}
    for column in fit.code_columns:
        levels[column.column_index] = row.find_code_index(column.column_index, column.vocabulary)
        evidence.append(column.build_evidence(levels[column.column_index], fit.cutoff))
    scores = [to_expression(0 * fit.cutoff), *(item.score for item in evidence)]

    if fit.dependencies:
        own_scores = {item.column_indices[0]: to_expression(item.score) for item in evidence}
        dependency_score, dependency_evidence = check_dependencies(
            row, fit.dependencies, fit.code_columns, levels, own_scores, fit.cutoff
        )
        scores.append(dependency_score)
        evidence += dependency_evidence

    if fit.numeric_indices:
        labels = [model.compute_label(text_cells[model.column_index]) for model in fit.categories]
        numeric_score, numeric_evidence = score_numeric_cells(row, fit, labels)
        scores.append(numeric_score)
        evidence += numeric_evidence

    cells = merge_evidence(evidence, column_count, group_count)
    if fit.order_rules:
        order_score, order_evidence = check_order(row, fit.order_rules, fit.cutoff, cells)
        scores.append(order_score)
        cells = merge_evidence([*order_evidence, cells], column_count, group_count)

    score_offset = fit.cell_model.bonferroni_correction if fit.cell_model else 0 * fit.cutoff
    explanation = Explanation(
        to_expression(cells.score),
        to_expression(cells.expected),
        to_expression(cells.predictor),
        vocabularies={model.column_index: model.vocabulary for model in text_models},
        diagnosis=CellDiagnosis(
            *map(to_expression, (cells.kind, cells.is_repairable, score_offset))
        ),
    )
    return RowScore(stack(*scores).max(), explanation)
