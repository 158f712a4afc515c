"""The estimators: each checks its parameters, picks a solver and exposes the results."""
