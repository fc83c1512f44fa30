"""Methods that score a row against a least-squares or robust regression of a response column."""
