"""Merge findings by cause, and choose the smallest description that explains each cause.

A fault in one carrier also moves the whole table, and the airports that the carrier serves. Of the
findings that start together, the most direct kind of metric leads, and among those the one with the
highest `Finding.impact`. Each further finding joins the first cause that can explain it.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from duckoutlier.methods.series.incidents.episodes import Kind
from duckoutlier.methods.series.incidents.findings import LOSS_KINDS, VOLUME_KINDS, Finding
from duckoutlier.methods.series.incidents.period_table import FRACTION_KINDS, WHOLE_TABLE

# A change of a metric can cause those of a higher rank: lost rows or NULLs move a median.
_RANKS = {
    "duplicate_share": 0,
    "row_count": 1,
    "share": 1,
    "null_share": 2,
    "zero_share": 2,
    "median": 3,
    "distinct": 4,
}
# The factor on the impact of a description that lists several values of a column.
SEVERAL_VALUES_FACTOR = 0.8
# Another value joins a description if its effect is at least this fraction of the first value's.
MIN_EFFECT_RATIO = 0.5
# A side effect may need this many periods to become significant.
MAX_SIDE_EFFECT_DELAY = 7
# A cause can move the median of a segment if it changes this fraction of that segment's rows.
MIN_MIX_FRACTION = 0.1
# A finding with a lower score is weak, and any change of volume at its time may explain it.
MIN_STRONG_SCORE = 2.0
# A side effect has no more impact than its cause, except for noise of up to this factor.
MAX_IMPACT_RATIO = 2.0
# A vanished and a new value are one renamed value if their row counts are within this factor.
MAX_RENAME_RATIO = 2.0
# A value of this many rows does not vanish merely because the whole table has fewer rows.
MIN_OWN_LOSS_ROWS = 20


@dataclass
class Cause:
    """The findings of one incident."""

    described: list[Finding]
    """Those that its reason describes. They have one column, metric and start."""
    others: list[Finding] = field(default_factory=list)
    new_values: list[Finding] = field(default_factory=list)
    """The values that replace the described ones."""

    @property
    def main(self) -> Finding:
        return self.described[0]

    @property
    def findings(self) -> list[Finding]:
        return [*self.described, *self.new_values, *self.others]

    @property
    def start(self) -> int:
        return min(finding.start for finding in self.findings)

    @property
    def final(self) -> Finding:
        """The finding that ends last."""
        if self.new_values:
            # A renamed value has not lost its rows, so the new name becomes the norm.
            return max(self.new_values, key=lambda finding: finding.stop)
        return max(self.findings, key=lambda finding: finding.stop)

    @property
    def impact(self) -> float:
        total = sum(finding.impact for finding in self.described)
        return max(self.main.impact, SEVERAL_VALUES_FACTOR * total)


def attribute_findings(
    findings: Sequence[Finding], split_names: Sequence[str], cooldown_periods: int
) -> list[Cause]:
    """Return the causes of `findings`, in the order of their starts.

    Args:
        split_names: The name of the column for each split index.
        cooldown_periods: For so many periods after a finding, its series can continue it.
    """
    causes: list[Cause] = []
    active: list[Cause] = []
    for candidate in sorted(_list_descriptions(findings), key=_get_sort_key):
        start = candidate.main.start
        active = [cause for cause in active if start <= cause.final.stop + cooldown_periods]
        unexplained = []
        for finding in candidate.described:
            explaining = (c for c in active if _explains(c, finding, split_names, cooldown_periods))
            if (cause := next(explaining, None)) is None:
                unexplained.append(finding)
            elif _completes_loss(cause, finding):
                cause.others += cause.described
                cause.described = [finding]
            else:
                cause.others.append(finding)
        if unexplained:
            causes.append(Cause(unexplained, new_values=candidate.new_values))
            active.append(causes[-1])
    return causes


def _get_sort_key(cause: Cause) -> tuple[int, int, bool, float, float]:
    main = cause.main
    # Of two equally good descriptions, a segment says more than the whole table.
    return main.start, _RANKS[main.metric.kind], not cause.new_values, -cause.impact, -main.segment


def _list_descriptions(findings: Sequence[Finding]) -> list[Cause]:
    """Return a candidate cause for the values of a column that change alike at the same time."""
    counted = {(f.segment, f.start) for f in findings if f.metric.kind == "row_count"}
    similar = defaultdict(list)
    for finding in sorted(findings, key=lambda finding: (-finding.impact, finding.segment)):
        if finding.metric.kind == "share" and (finding.segment, finding.start) in counted:
            continue
        is_total = finding.kind in (Kind.NEW_VALUE, *LOSS_KINDS)
        key = finding.start, finding.split_index, finding.metric, finding.effect > 0, is_total
        similar[key].append(finding)

    candidates = []
    for members in similar.values():
        min_effect = MIN_EFFECT_RATIO * abs(members[0].effect)
        candidates.append(Cause([f for f in members if abs(f.effect) >= min_effect]))
        candidates += (Cause([f]) for f in members if abs(f.effect) < min_effect)

    arrivals = {
        (c.main.start, c.main.split_index): c for c in candidates if c.main.kind is Kind.NEW_VALUE
    }
    for cause in [c for c in candidates if c.main.kind is Kind.VANISHED_VALUE]:
        arrival = arrivals.get((cause.main.start, cause.main.split_index))
        if arrival is not None and _has_similar_size(cause, arrival):
            cause.new_values = arrival.described
            candidates.remove(arrival)
            del arrivals[cause.main.start, cause.main.split_index]
    return candidates


def _has_similar_size(first: Cause, second: Cause) -> bool:
    sizes = [sum(finding.row_count for finding in cause.described) for cause in (first, second)]
    return max(sizes) <= MAX_RENAME_RATIO * min(sizes)


def _explains(
    cause: Cause, finding: Finding, split_names: Sequence[str], cooldown_periods: int
) -> bool:
    """Return whether `finding`, which starts no earlier than `cause`, is an effect of it."""
    main = cause.main
    starts_together = finding.start == main.start
    if any(_continues(member, finding, cooldown_periods) for member in cause.findings):
        is_new_loss = finding.kind in LOSS_KINDS and main.kind not in LOSS_KINDS
        is_new_problem = finding.is_escalation or is_new_loss
        return starts_together or not is_new_problem or _completes_loss(cause, finding)
    if finding.start > min(main.start + MAX_SIDE_EFFECT_DELAY, main.stop - 1):
        return False

    sources = [member for member in cause.findings if member.split_index == main.split_index]
    if starts_together and any(source.segment == finding.segment for source in sources):
        return True
    if main.split_index == WHOLE_TABLE:
        return _is_part_of_table_change(cause, finding)
    # The value may have been replaced by NULL, or by another value.
    is_own_column = finding.metric.column_name == split_names[main.split_index]
    if is_own_column and main.metric.kind in VOLUME_KINDS:
        return True
    if finding.split_index == main.split_index:
        # The segments of one column share no rows, but their shares add up.
        is_similar = finding.metric == main.metric and finding.effect * main.effect > 0
        return finding.metric.kind == "share" or (is_similar and starts_together)
    # A new name changes no other column.
    return not cause.new_values and any(_has_side_effect(source, finding) for source in sources)


def _completes_loss(cause: Cause, finding: Finding) -> bool:
    """Return whether `finding` is a total loss, and `cause` is the period in which that began."""
    main = cause.main
    is_next_period = finding.start == main.start + 1 and _continues(main, finding, 0)
    return is_next_period and finding.kind in LOSS_KINDS and main.kind not in LOSS_KINDS


def _continues(earlier: Finding, finding: Finding, cooldown_periods: int) -> bool:
    """Return whether `finding` changes the same series as `earlier`, in the same way and time."""
    kinds = {earlier.metric.kind, finding.metric.kind}
    return (
        earlier.segment == finding.segment
        and (earlier.metric == finding.metric or kinds <= set(VOLUME_KINDS))
        and earlier.effect * finding.effect > 0
        and finding.start <= earlier.stop + cooldown_periods
        and not earlier.is_settled
    )


def _is_part_of_table_change(cause: Cause, finding: Finding) -> bool:
    """Return whether a change of the whole table explains `finding`."""
    is_own_loss = finding.kind is Kind.VANISHED_VALUE and finding.row_count >= MIN_OWN_LOSS_ROWS
    if is_own_loss or finding.kind in (Kind.NEW_VALUE, Kind.EMPTY_COLUMN):
        return False
    starts_together, is_weak = finding.start == cause.main.start, finding.score < MIN_STRONG_SCORE
    if any(member.metric == finding.metric and member.segment == 0 for member in cause.findings):
        return starts_together or is_weak
    return starts_together and is_weak


def _has_side_effect(source: Finding, finding: Finding) -> bool:
    """Return whether `source` can cause `finding`, whose segment may share rows with its own."""
    kind = finding.metric.kind
    changes_volume = source.metric.kind in (*VOLUME_KINDS, "duplicate_share")
    if source.metric == finding.metric or (changes_volume and kind in VOLUME_KINDS):
        return kind == "share" or finding.impact <= MAX_IMPACT_RATIO * source.impact
    if not changes_volume and source.metric.column_name != finding.metric.column_name:
        return False
    if kind in FRACTION_KINDS:
        return finding.score < MIN_STRONG_SCORE
    changed_row_count = source.row_count * abs(source.effect)
    return kind == "distinct" or changed_row_count >= MIN_MIX_FRACTION * finding.row_count
