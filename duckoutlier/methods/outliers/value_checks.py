"""Running the checks that judge a text by its own column, on every distinct value of the sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from duckoutlier.core.explanation import CellKind
from duckoutlier.methods.outliers.calibration import compute_log_odds
from duckoutlier.methods.outliers.confirmation import find_confirmed_values
from duckoutlier.methods.outliers.levels import DiscreteColumn
from duckoutlier.methods.outliers.roles import Role
from duckoutlier.methods.outliers.text_formats import ColumnFormats, find_format_candidates
from duckoutlier.methods.outliers.typos import (
    TypoCandidates,
    find_typo_candidates,
    find_word_typos,
    replace_word,
)
from duckoutlier.numerics import Array
from duckoutlier.texts.placeholders import find_placeholders

# The log10 odds of a value that differs from a more frequent one only in case or whitespace.
VARIANT_LOG_ODDS = 3.0
# If a larger fraction of a column's cells are such variants, its case has a meaning, as in the
# genotypes AA, Aa and aa.
MAX_VARIANT_FRACTION = 0.2
# A placeholder word that fills more of a column is that column's way to say "not known".
MAX_PLACEHOLDER_FRACTION = 0.025
PLACEHOLDER_LOG_ODDS = 2.0
# A value with higher log odds of being a typo is no witness for the other cells of its row.
DOUBTFUL_LOG_ODDS = -1.0


@dataclass
class ValueFindings:
    """The state of one text column's checks. The arrays have an element for each entry."""

    column: DiscreteColumn
    is_checked: Array
    """False in a group in which the column is free text, and for a blank value."""
    required_log_odds: float
    margins: Array
    """Positive for a suspect value, and otherwise 0."""
    kinds: Array
    corrections: Array
    """The expected text, or None."""

    @classmethod
    def create(
        cls, column: DiscreteColumn, roles: Array, required_log_odds: float
    ) -> "ValueFindings":
        """Return the state before any check. `roles` has the column's role in each group."""
        levels = column.levels
        is_filled = np.fromiter(map(bool, map(str.strip, column.values)), bool, len(column.values))
        is_checked = is_filled[levels.codes] & (roles != Role.FREE_TEXT)[levels.groups]
        zeros = np.zeros(len(is_checked))
        no_texts = np.full(len(zeros), None)
        return cls(column, is_checked, required_log_odds, zeros, zeros.copy(), no_texts)

    @property
    def is_suspect(self) -> Array:
        return self.margins > 0

    @property
    def is_trusted(self) -> Array:
        return self.is_checked & ~self.is_suspect

    def add_suspects(
        self, entries: Array, log_odds: Array, kind: CellKind, corrections: Array | None = None
    ) -> None:
        """Record the `entries` whose `log_odds` suffice, unless an earlier check has."""
        margins = np.broadcast_to(log_odds - self.required_log_odds, entries.shape)
        selected = np.flatnonzero((margins > 0) & self.is_trusted[entries])
        # Of several assignments to one entry, the last one stays.
        selected = selected[np.argsort(margins[selected], kind="stable")]
        self.margins[entries[selected]] = margins[selected]
        self.kinds[entries[selected]] = kind
        if corrections is not None:
            self.corrections[entries[selected]] = corrections[selected]


def check_placeholders(findings: ValueFindings) -> Array:
    """Suspect the placeholder words, and return the log odds of one in each group."""
    levels = findings.column.levels
    is_placeholder = find_placeholders(findings.column.values.tolist())[levels.codes]
    placeholder_counts = levels.sum_by_group(levels.counts * is_placeholder)
    max_counts = np.maximum(MAX_PLACEHOLDER_FRACTION * levels.sum_by_group(levels.counts), 1)
    log_odds = np.where(placeholder_counts <= max_counts, PLACEHOLDER_LOG_ODDS, -np.inf)
    entries = np.flatnonzero(is_placeholder)
    findings.add_suspects(entries, log_odds[levels.groups[entries]], CellKind.PLACEHOLDER)
    return log_odds


def compute_variant_log_odds(column: DiscreteColumn, candidates: TypoCandidates) -> Array:
    """Return each group's log odds of a variant in case or whitespace."""
    levels = column.levels
    variants = candidates.entries[candidates.distances == 0]
    variant_counts = np.bincount(
        levels.groups[variants], levels.counts[variants], levels.group_count
    )
    is_rare = variant_counts <= MAX_VARIANT_FRACTION * levels.sum_by_group(levels.counts)
    return np.where(is_rare, VARIANT_LOG_ODDS, -np.inf)


def check_typos(all_findings: Sequence[ValueFindings], numbers: Array) -> list[TypoCandidates]:
    """Suspect the typos of all text columns, except the values that other columns confirm.

    Args:
        numbers: (group, column, row): the cells of the other columns.
    """
    all_candidates = [
        find_typo_candidates(findings.column.levels, findings.column.values, findings.is_trusted)
        for findings in all_findings
    ]
    all_log_odds = [
        np.where(
            candidates.distances == 0,
            compute_variant_log_odds(findings.column, candidates)[
                findings.column.levels.groups[candidates.entries]
            ],
            compute_log_odds("typo", candidates.features),
        )
        for findings, candidates in zip(all_findings, all_candidates, strict=True)
    ]
    states = list(zip(all_findings, all_candidates, all_log_odds, strict=True))
    # A possible typo confirms nothing. Once it is confirmed itself, it counts in the second round.
    for _ in range(2):
        columns = [_mask_possible_typos(*state) for state in states]
        confirmed_count = 0
        for findings, candidates, log_odds in states:
            edits = np.flatnonzero(
                (log_odds > findings.required_log_odds) & (candidates.distances > 0)
            )
            pairs = candidates.entries[edits], candidates.targets[edits]
            is_confirmed = find_confirmed_values(findings.column, *pairs, columns, numbers)
            log_odds[edits[is_confirmed]] = -np.inf
            confirmed_count += is_confirmed.sum()
        if not confirmed_count:
            break

    for findings, candidates, log_odds in states:
        corrections = findings.column.values[findings.column.levels.codes[candidates.targets]]
        findings.add_suspects(candidates.entries, log_odds, CellKind.TYPO, corrections)
    return all_candidates


def _mask_possible_typos(
    findings: ValueFindings, candidates: TypoCandidates, log_odds: Array
) -> DiscreteColumn:
    is_doubtful = ~findings.is_trusted
    is_doubtful[candidates.entries[log_odds > DOUBTFUL_LOG_ODDS]] = True
    return findings.column.mask_entries(is_doubtful)


def check_words(findings: ValueFindings, group_mask: Array) -> None:
    """Suspect the values that have a misspelled word, in the groups of `group_mask`."""
    column = findings.column
    typos = find_word_typos(column, findings.is_trusted & group_mask[column.levels.groups])
    log_odds = compute_log_odds("word", typos.features)
    is_suspect = log_odds > findings.required_log_odds
    entries = typos.entries[is_suspect]
    texts = column.values[column.levels.codes[entries]]
    corrections = map(replace_word, texts, typos.words[is_suspect], typos.targets[is_suspect])
    findings.add_suspects(
        entries, log_odds[is_suspect], CellKind.TYPO, np.array(list(corrections), object)
    )


def check_formats(findings: ValueFindings) -> ColumnFormats:
    """Suspect the values that break their column's format."""
    formats = find_format_candidates(findings.column, findings.is_trusted)
    entries = np.concatenate([candidates.entries for candidates in formats.candidates])
    log_odds = np.concatenate([candidates.compute_log_odds() for candidates in formats.candidates])
    masks = formats.usual_masks[findings.column.levels.groups[entries]]
    findings.add_suspects(entries, log_odds, CellKind.FORMAT, masks)
    return formats
