"""Tests, standard errors, intervals and rules for the number of components."""
