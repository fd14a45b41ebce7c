"""From a file to a table of cells, and what each cell means."""
