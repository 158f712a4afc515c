"""Analyses of two fields: MCA and CCA."""
