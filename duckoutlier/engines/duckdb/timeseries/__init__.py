"""The queries and UDFs of the table functions that score values over time."""
