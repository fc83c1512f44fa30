"""The Python API: `detect`, `annotate`, `repair`, `explain` and `to_sql`."""
