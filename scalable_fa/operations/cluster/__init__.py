"""Starting or reaching a Dask cluster."""

from scalable_fa.operations.cluster.connecting import connect

__all__ = ["connect"]
