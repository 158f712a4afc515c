"""Reductions and maps over blocks of rows, within a memory budget, on Dask.

There are four words for some of the data:

- A *part* is one variable's columns. A matrix is its parts side by side.
- A *chunk* is the unit in which a part is stored, or a chunk of a Dask array.
- A *block* is the whole rows that are read at once. A task reads one block or several.
- A *panel* is the rows of a block that a kernel sees at once, few enough to stay in cache.
"""
