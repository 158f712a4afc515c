"""Expectation maximisation: the driver, and the starts that it is given."""
