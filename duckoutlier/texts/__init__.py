"""Comparisons of single texts: edit distances, formats and placeholder words."""
