"""The user interfaces other than SQL: the Python API, the command line and the HTML report."""
