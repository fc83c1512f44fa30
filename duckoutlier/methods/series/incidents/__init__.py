"""Incidents: one result for each problem, however many points, metrics and segments it moves.

`forecast` predicts each point from the earlier ones. `onsets` decides whether a deviation is new
for its series, and `episodes` follows it until the series recovers. `series_incidents` merges the
episodes of a group's columns. `period_incidents` tracks the metrics of a table and its segments,
and `attribution` merges their episodes by cause.
"""
