"""The DuckDB engine: each call expands to one SQL statement, which calls Python UDFs."""
