"""Accepted cells: the findings that a user has reviewed, and that are no longer flagged."""
