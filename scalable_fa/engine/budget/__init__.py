"""What fits in memory: the resources at hand, the size of blocks, and the room for a copy."""

import sys
from importlib.util import find_spec

MIB = 2**20
# Python and the libraries. It is not measured, so that the same budget always gives the same plan. Dask
# loads Numba where `sparse` is installed.
BASELINE = (320 if "numba" in sys.modules or find_spec("sparse") else 240) * MIB
