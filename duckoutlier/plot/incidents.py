"""The shaded, labelled spans that mark incidents in the plot of time series."""

from collections.abc import Sequence
from typing import NamedTuple

import duckdb
from matplotlib.axes import Axes

from duckoutlier.engines.sql.quoting import join_commas, quote_identifier
from duckoutlier.methods.series.calendar import DAY_SECONDS
from duckoutlier.plot import canvas

INCIDENT_COLOR = "#f6c98f"
# A panel labels this many incidents, by descending score.
MAX_LABEL_COUNT = 8
# Two labels overlap unless they are this fraction of the axis apart for each character.
CHARACTER_WIDTH = 0.009


class IncidentSpan(NamedTuple):
    """An incident. Its times are in days since 1970 on the local clock, as matplotlib's are."""

    group_label: str
    metric: str
    start_day: float
    end_day: float | None
    """None while it is open."""
    text: str


def write_group_label(key_names: Sequence[str]) -> str:
    """Return SQL that joins the values of the columns `key_names`."""
    key_texts = [f"coalesce({quote_identifier(name)}::VARCHAR, 'NULL')" for name in key_names]
    texts = join_commas(key_texts) or "''"
    return f"concat_ws(', ', {texts})"


def fetch_spans(
    incidents: duckdb.DuckDBPyRelation, key_names: Sequence[str], prefix: str
) -> list[IncidentSpan]:
    """Return the `incidents`, whose added columns start with `prefix`, by descending score."""

    def quote(name: str) -> str:
        return quote_identifier(prefix + name)

    text = f"replace({quote('kind')}, '_', ' ')"
    if f"{prefix}segment_column" in incidents.columns:
        segment = f"{quote('segment_column')} || ' ' || coalesce({quote('segment_value')}, 'NULL')"
        text = f"concat_ws(': ', {segment}, {text})"
    days = (
        f"epoch({quote(name)}::TIMESTAMP) / {DAY_SECONDS}e0" for name in ("started_at", "ended_at")
    )
    select_list = join_commas(write_group_label(key_names), quote("metric"), days, text)
    rows = incidents.order(f"{quote('score')} DESC").select(select_list).fetchall()
    return [IncidentSpan(*row) for row in rows]


def draw_spans(
    axes: Axes, spans: Sequence[IncidentSpan], labelled: Sequence[IncidentSpan], step_days: float
) -> None:
    """Shade `spans`, and write the text of those that are `labelled`, where there is room.

    A span starts half of `step_days` before its first point, so that the point lies inside it.
    """
    left, right = axes.get_xlim()
    for span in spans:
        end_day = right if span.end_day is None else span.end_day - step_days / 2
        axes.axvspan(
            span.start_day - step_days / 2, end_day, color=INCIDENT_COLOR, alpha=0.6, zorder=0
        )
    axes.set_xlim(left, right)

    occupied: list[tuple[float, float]] = []
    for span in labelled:
        text = canvas.format_label(span.text, 40) + (" (open)" if span.end_day is None else "")
        width = CHARACTER_WIDTH * len(text)
        start = min(max((span.start_day - left) / (right - left), 0), 1 - width)
        if any(start < high and low < start + width for low, high in occupied):
            continue
        # At the right edge, the text ends there, and so still touches its span.
        x, alignment = (1.0, "right") if start >= 1 - width else (start, "left")
        axes.text(
            x,
            0.99,
            text,
            transform=axes.transAxes,
            ha=alignment,
            va="top",
            fontsize=7.5,
            color="#7a3e00",
        )
        occupied.append((start, start + width))
        if len(occupied) == MAX_LABEL_COUNT:
            break
