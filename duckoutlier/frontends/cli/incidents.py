"""What `duckoutlier detect` prints for the functions that return incidents."""

from collections.abc import Iterator

from duckoutlier.errors import InputError
from duckoutlier.frontends.findings import Findings
from duckoutlier.frontends.incidents import fetch_incidents


def format_incidents(findings: Findings, max_incident_count: int) -> Iterator[str]:
    """Yield the lines of the summary that count and list the incidents."""
    incidents = fetch_incidents(findings)
    open_count = sum(incident.is_open for incident in incidents)
    yield f"Incidents:  {len(incidents):,}, of which {open_count:,} open"
    for incident in incidents[:max_incident_count]:
        yield f"{'Open:' if incident.is_open else 'Closed:':<12}{incident.text}"
    if 0 < max_incident_count < len(incidents):
        yield f"... and {len(incidents) - max_incident_count:,} more"


def has_open_incident(findings: Findings) -> bool:
    """Return whether an incident is open. A source without rows is an error."""
    if not findings.count_source_rows():
        raise InputError("there are no rows, so nothing was checked")
    return any(incident.is_open for incident in fetch_incidents(findings))
