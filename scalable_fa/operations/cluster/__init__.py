"""Starting or reaching a Dask cluster."""

from scalable_fa.operations.cluster.connection import connect

__all__ = ["connect"]
