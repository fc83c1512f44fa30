"""SQL generation shared by DuckDB, Spark and exported models. It writes DuckDB's dialect."""
