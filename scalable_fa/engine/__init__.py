"""Reductions and maps over blocks of rows, within a memory budget, on Dask."""
