"""Expressions over one row: their nodes, their numpy evaluator and their parameters."""
