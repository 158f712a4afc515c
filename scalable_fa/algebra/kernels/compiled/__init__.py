"""The hot loops as Numba compiles them. Importing one of these modules imports Numba, so only `twins.py` does."""
