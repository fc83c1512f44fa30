"""The checks of a text that the fit has not seen, because it is new or was not sampled.

They are the checks of `value_checks`, for a value that occurs once.
"""

from typing import NamedTuple

import numpy as np

from duckoutlier.core.explanation import NO_LEVEL, CellKind
from duckoutlier.expressions.nodes import (
    Expression,
    InspectedText,
    look_up_entries,
    to_expression,
    where,
)
from duckoutlier.methods.outliers.calibration import compute_log_odds, load_weights
from duckoutlier.methods.outliers.levels import keep_texts
from duckoutlier.methods.outliers.text_formats import ColumnFormats
from duckoutlier.methods.outliers.typos import MAX_TARGET_COUNT, MIN_FREQUENCY_RATIO, TypoCandidates
from duckoutlier.methods.outliers.value_checks import ValueFindings, compute_variant_log_odds
from duckoutlier.methods.outliers.vocabularies import VocabularyLayout, pack_texts
from duckoutlier.numerics import Array
from duckoutlier.texts.edits import EditFeatures

# The margin of a level that corrects no typo. No edit can make up for it.
NO_TARGET_MARGIN = -100.0
# A format level with more accepted keys is too loose to judge a new value by.
MAX_FORMAT_KEY_COUNT = 340
# An unknown value is unexpected in a column in which at most this fraction of the cells is unique.
MAX_SINGLETON_FRACTION = 0.01


class TextScore(NamedTuple):
    """The result for one text cell. Each field is a scalar."""

    margin: Expression
    """Positive for a suspect cell."""
    kind: Expression
    correction: Expression
    """The index of the expected text in the column's vocabulary, or `NO_LEVEL`."""

    def replace_where(
        self, condition: Expression, *other: Expression | Array | float
    ) -> "TextScore":
        """Return a copy that has the fields `other` where `condition` holds."""
        return TextScore(
            *(where(condition, new, old) for new, old in zip(other, self, strict=True))
        )


class UnknownTextChecks(NamedTuple):
    """A field has the shape (group,) unless stated otherwise. A margin of 0 disables its check."""

    targets: Array
    """(group, level): a prefix of the vocabulary, with None for a level that corrects no typo."""
    target_margins: Array
    """(group, 1, level): the margin of a typo of each target, without the terms of the edit."""
    edit_weights: Array
    """(group, feature): the weight of each of the `EditFeatures`."""
    variant_margin: Array
    placeholder_margin: Array
    format_keys: Array
    """(group, key): the accepted keys of the format levels that are checked."""
    format_margins: Array
    """(group, format level)."""
    mask_index: Array
    """The index of the column's usual mask in the vocabulary, or `NO_LEVEL`."""
    expects_known: Array
    """Whether nearly every cell has a value that the fit has seen."""

    def score_text(self, inspected: Expression) -> TextScore:
        """Return the score of an unknown text, given its elements of `InspectedText`."""
        format_margin = (inspected[InspectedText.BREAKS_FORMAT] * self.format_margins).max()
        text_score = TextScore(
            format_margin, to_expression(float(CellKind.FORMAT)), to_expression(self.mask_index)
        )

        target = inspected[InspectedText.TARGET]
        edit_terms = inspected[InspectedText.EDIT].dot(self.edit_weights)
        edit_margin = look_up_entries(self.target_margins, target)[0] + edit_terms
        typo_margin = where(
            inspected[InspectedText.DISTANCE] > 0.0, edit_margin, self.variant_margin
        )
        is_typo = (target >= 0.0) & (typo_margin > 0.0)
        text_score = text_score.replace_where(is_typo, typo_margin, float(CellKind.TYPO), target)

        placeholder_margin = inspected[InspectedText.IS_PLACEHOLDER] * self.placeholder_margin
        return text_score.replace_where(
            placeholder_margin > 0.0, placeholder_margin, float(CellKind.PLACEHOLDER), NO_LEVEL
        )


def compute_format_margins(findings: ValueFindings, formats: ColumnFormats) -> Array:
    """Return the margin of a key that no sampled value has, as (group, format level)."""
    margins = []
    for candidates in formats.candidates:
        margin = candidates.compute_unseen_log_odds() - findings.required_log_odds
        key_levels = candidates.key_counts.levels
        has_few_keys = key_levels.sum_by_group(key_levels.counts > 0) <= MAX_FORMAT_KEY_COUNT
        margins.append(np.maximum(margin, 0) * has_few_keys)
    return np.stack(margins, 1)


def fit_unknown_text_checks(
    findings: ValueFindings,
    layout: VocabularyLayout,
    candidates: TypoCandidates,
    formats: ColumnFormats,
    placeholder_log_odds: Array,
    mask_index: Array,
) -> UnknownTextChecks:
    """Collect the parameters from the results of the checks on the sample."""
    column, required = findings.column, findings.required_log_odds
    levels = column.levels
    is_checked = levels.sum_by_group(findings.is_checked) > 0
    # A typo that is not listed can be told from a valid level only if all levels are listed.
    lists_all = levels.sum_by_group(layout.indices < 0) == 0
    is_target = findings.is_trusted & (levels.counts >= MIN_FREQUENCY_RATIO)
    is_target &= lists_all[levels.groups] & (layout.indices < MAX_TARGET_COUNT)
    target_margins = compute_log_odds("typo", candidates.target_features) - required
    weights = [load_weights()["typo"][name] for name in EditFeatures._fields]
    edit_weights = np.tile(weights, (levels.group_count, 1))
    for name, group_mask in candidates.valid_edits.items():
        edit_weights[group_mask, EditFeatures._fields.index(name)] = NO_TARGET_MARGIN
    format_margins = compute_format_margins(findings, formats)
    singleton_count = levels.sum_by_group(findings.is_trusted & (levels.counts == 1))
    return UnknownTextChecks(
        targets=layout.scatter(keep_texts(is_target, column.values[levels.codes]), None)[
            :, :MAX_TARGET_COUNT
        ],
        target_margins=layout.scatter(
            np.where(is_target, np.round(target_margins, 3), NO_TARGET_MARGIN), NO_TARGET_MARGIN
        )[:, None, :MAX_TARGET_COUNT],
        edit_weights=edit_weights,
        variant_margin=np.maximum(compute_variant_log_odds(column, candidates) - required, 0),
        placeholder_margin=np.maximum(placeholder_log_odds - required, 0) * is_checked,
        format_keys=_list_accepted_keys(findings, formats, format_margins),
        format_margins=format_margins,
        mask_index=mask_index,
        expects_known=lists_all
        & (singleton_count <= MAX_SINGLETON_FRACTION * levels.sum_by_group(levels.counts)),
    )


def _list_accepted_keys(
    findings: ValueFindings, formats: ColumnFormats, format_margins: Array
) -> Array:
    """Return the keys of the trusted values, for the format levels that have a margin."""
    _, mask_levels, value_entries, value_masks = formats.mask_counts
    is_accepted = np.zeros(len(mask_levels.counts), bool)
    is_accepted[value_masks[findings.is_trusted[value_entries]]] = True
    groups, keys = [], []
    for candidates, margins in zip(formats.candidates, format_margins.T, strict=True):
        counts = candidates.key_counts
        accepted = np.unique(counts.key_entries[is_accepted[counts.mask_entries]])
        accepted = accepted[margins[counts.levels.groups[accepted]] > 0]
        groups.append(counts.levels.groups[accepted])
        keys.append(counts.keys[counts.levels.codes[accepted]])
    return pack_texts(np.concatenate(groups), np.concatenate(keys), len(format_margins))
