"""The ways to run a method. DuckDB and Spark are siblings over shared SQL and numpy."""
