"""What fits in memory: the resources at hand, the size of blocks, and the room for a copy."""

import sys
from importlib.util import find_spec

MIB = 2**20
# Python and the libraries. It is not measured, so that the same budget always gives the same plan. Dask
# loads Numba where `sparse` is installed.
_WITH_NUMBA = "numba" in sys.modules or find_spec("sparse")
BASELINE = (320 if _WITH_NUMBA else 240) * MIB
COMPILER = (80 if _WITH_NUMBA else 160) * MIB  # what a process takes on top of that, once it has compiled a kernel
