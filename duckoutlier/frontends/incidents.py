"""The result of `series_incidents` or `period_incidents`, for the terminal and the report."""

from collections.abc import Sequence
from typing import NamedTuple

from duckoutlier.engines.sql.quoting import join_commas
from duckoutlier.frontends.findings import Findings
from duckoutlier.methods.series import PERIOD_INCIDENTS


class ListedIncident(NamedTuple):
    """An incident, with its times in seconds since 1970 on the connection's local clock."""

    text: str
    """Its group and its reason."""
    group_key: Sequence[str | None]
    start_seconds: float
    end_seconds: float | None
    metric: str
    score: float
    segment_column: str | None = None
    segment_value: str | None = None

    @property
    def is_open(self) -> bool:
        return self.end_seconds is None


def fetch_incidents(findings: Findings) -> list[ListedIncident]:
    """Return the incidents of a completed run. Open and recent ones come first."""
    quote = findings.quote_added_column
    keys = join_commas(f"#{i + 1}::VARCHAR" for i in range(len(findings.group_column_names)))
    fields = [f"epoch({quote(name)}::TIMESTAMP)" for name in ("started_at", "ended_at")]
    fields += [quote("metric"), quote("score")]
    if findings.declaration is PERIOD_INCIDENTS:
        fields += [quote("segment_column"), quote("segment_value")]

    incidents = []
    for reason, key, *values in findings.fetch_rows(
        f"SELECT {quote('reason')}, [{keys}], {join_commas(fields)} FROM {findings.result_table}"
    ):
        labels = (
            f"{name} {'NULL' if value is None else value}"
            for name, value in zip(findings.group_column_names, key, strict=True)
        )
        incidents.append(ListedIncident(": ".join([*labels, reason]), tuple(key), *values))
    return sorted(incidents, key=lambda item: (not item.is_open, -item.start_seconds, item.text))
