"""Fitting and scoring of rows that are in memory."""
