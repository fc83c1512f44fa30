"""Selection of a flagged row's suspect cells, and formatting of its reason."""
