"""Zarr stores: their arrays, the stored chunks of those, and groups as datasets."""
