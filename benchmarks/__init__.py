"""Benchmarks of scalable-fa against its peers. Run ``python -m benchmarks --help``."""
