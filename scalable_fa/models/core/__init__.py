"""The estimators' base: the steps of a fit, and running a fitted model over rows."""
