"""Building a text column's `CategoryModel` from the findings of its checks."""

import numpy as np

from duckoutlier.core.explanation import NO_LEVEL, CellKind
from duckoutlier.methods.outliers.categories import (
    MAX_LEVEL_COUNT,
    MIN_LEVEL_ROW_COUNT,
    CategoryModel,
)
from duckoutlier.methods.outliers.levels import keep_texts
from duckoutlier.methods.outliers.roles import Role
from duckoutlier.methods.outliers.text_formats import ColumnFormats
from duckoutlier.methods.outliers.typos import TypoCandidates
from duckoutlier.methods.outliers.unknown_texts import (
    compute_format_margins,
    fit_unknown_text_checks,
)
from duckoutlier.methods.outliers.value_checks import ValueFindings
from duckoutlier.methods.outliers.vocabularies import VocabularyLayout, round_up_length
from duckoutlier.numerics import Array

# If the labeled levels would cover a smaller fraction of the rows, the column predicts no number.
MIN_LABELED_FRACTION = 0.5
# The set of levels is closed if every repeated level has this many rows for each singleton.
# Singletons and unknown levels are then flagged.
MIN_CLOSED_SET_FREQUENCY_RATIO = 100


def fit_category(
    findings: ValueFindings,
    roles: Array,
    is_complete: Array,
    is_in_dependency: Array | None,
    candidates: TypoCandidates,
    formats: ColumnFormats,
    placeholder_log_odds: Array,
) -> tuple[CategoryModel, VocabularyLayout, Array]:
    """Choose the column's vocabulary and labels, and tabulate the score of each level.

    Args:
        roles: (group,): the column's role.
        is_complete: (group,): whether the sample holds all rows of the group.
        is_in_dependency: The mask of the entries that a dependency refers to, if any does.
        candidates: The result of `check_typos`. The last two arguments are those of
            `check_formats` and `check_placeholders`.

    Returns:
        The model, the layout of its vocabulary, and the rows' labels as (group, row).
    """
    column = findings.column
    levels = column.levels
    is_category = roles == Role.CATEGORY
    is_labeled = _select_labeled_levels(findings, roles)
    # A vocabulary that is too long drops the levels with the lowest priority.
    priorities = np.select(
        [is_labeled, findings.is_suspect, False if is_in_dependency is None else is_in_dependency],
        [4, 3, 2],
        is_category[levels.groups],
    )
    layout = VocabularyLayout.from_priorities(levels, priorities)

    has_format = compute_format_margins(findings, formats).any(1)
    has_format |= levels.sum_by_group(findings.kinds == CellKind.FORMAT) > 0
    layout, vocabulary, corrections, mask_index = _list_expected_texts(
        findings, layout, keep_texts(has_format, formats.usual_masks)
    )

    # A sample misses rare levels, so rarity is evidence only if the fit has seen every row.
    is_closed = is_category & is_complete & _is_closed_set(findings)
    is_stray = is_closed[levels.groups] & findings.is_trusted & (levels.counts == 1)
    is_flagged = layout.make_table(is_stray, 0)
    is_flagged[:, 0, 0] = is_closed
    is_shown = is_category & (levels.sum_by_group(is_labeled) > 0)
    model = CategoryModel(
        column_index=column.column_index,
        vocabulary=vocabulary,
        labeled_level_count=levels.sum_by_group(is_labeled).astype(np.intp),
        is_flagged=is_flagged,
        corrections=layout.make_table(corrections, NO_LEVEL),
        row_counts=layout.scatter(levels.counts * is_shown[levels.groups], 0),
        margins=layout.make_table(np.round(findings.margins, 3), 0),
        kinds=layout.make_table(findings.kinds, 0),
        unknown_checks=fit_unknown_text_checks(
            findings, layout, candidates, formats, placeholder_log_odds, mask_index
        ),
    )
    entry_labels = np.append((layout.indices + 1) * is_labeled, 0)
    return model, layout, entry_labels[column.row_entries]


def _select_labeled_levels(findings: ValueFindings, roles: Array) -> Array:
    levels = findings.column.levels
    is_labeled = (levels.counts >= MIN_LEVEL_ROW_COUNT) & (roles != Role.FREE_TEXT)[levels.groups]
    is_labeled &= levels.rank_entries(levels.counts) < MAX_LEVEL_COUNT
    labeled_count = levels.broadcast_sum(levels.counts * is_labeled)
    return is_labeled & (
        labeled_count >= MIN_LABELED_FRACTION * levels.broadcast_sum(levels.counts)
    )


def _is_closed_set(findings: ValueFindings) -> Array:
    """Return whether each group's repeated levels are all far more frequent than its singletons."""
    levels = findings.column.levels
    is_repeated = findings.is_trusted & (levels.counts > 1)
    singleton_count = levels.broadcast_sum(findings.is_trusted & ~is_repeated)
    is_too_rare = levels.counts < MIN_CLOSED_SET_FREQUENCY_RATIO * np.maximum(singleton_count, 1)
    return (levels.sum_by_group(is_repeated) > 0) & (
        levels.sum_by_group(is_repeated & is_too_rare) == 0
    )


def _list_expected_texts(
    findings: ValueFindings, layout: VocabularyLayout, masks: Array
) -> tuple[VocabularyLayout, Array, Array, Array]:
    """Build the vocabulary: the listed levels, and then the expected texts that are not among them.

    Args:
        masks: (group,): the usual mask, or None if the group does not need it.

    Returns:
        The widened `layout`, the vocabulary, the index of each entry's correction, and the index of
        each group's mask.
    """
    levels = findings.column.levels
    listed = layout.scatter(findings.column.values[levels.codes], None)
    corrected = np.flatnonzero(findings.corrections.astype(bool) & (layout.indices >= 0))
    masked_groups = np.flatnonzero(masks.astype(bool))
    groups = np.concatenate([masked_groups, levels.groups[corrected]]).tolist()
    texts = np.concatenate([masks[masked_groups], findings.corrections[corrected]]).tolist()

    indices_by_group = {
        group: {text: index for index, text in enumerate(listed[group, : layout.lengths[group]])}
        for group in set(groups)
    }
    indices = np.zeros(len(texts), np.intp)
    for position, (group, text) in enumerate(zip(groups, texts, strict=True)):
        indices[position] = indices_by_group[group].setdefault(text, len(indices_by_group[group]))

    layout = layout._replace(
        capacity=max(layout.capacity, round_up_length(indices.max(initial=0) + 1))
    )
    vocabulary = layout.scatter(findings.column.values[levels.codes], None)
    vocabulary[groups, indices] = texts
    corrections, mask_index = np.full(len(levels.counts), NO_LEVEL), np.full(len(masks), NO_LEVEL)
    mask_index[masked_groups], corrections[corrected] = np.split(indices, [len(masked_groups)])
    return layout, vocabulary, corrections, mask_index
