"""Rotations of loadings: the methods by name, what each minimises, and the descent."""
