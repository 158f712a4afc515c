"""What a dataset's metadata means, by the CF conventions: its variables, grid, dates and units."""
