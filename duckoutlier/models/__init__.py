"""Stored models: their JSON serialization, their redaction and the table that holds them."""
