"""Numbers and times that are held as text: inferring a column's format, and parsing its cells.

Files, frames, tables and stored models all use these functions, which work on Arrow arrays.
"""
