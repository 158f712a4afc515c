"""The process and its file system: atomic files, locks, BLAS threads and warnings."""
