"""Abilities that several estimators share."""
