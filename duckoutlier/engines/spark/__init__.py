"""The Spark engine: the shared SQL runs as Spark jobs, which the driver coordinates."""
