"""A fitted model as labelled arrays, maps and tables."""
