"""The number of components."""

from scalable_fa.solvers.components import Components, integer_or_none, is_integer, require_integer
from scalable_fa.solvers.spectrum.rank import cut_to_rank, serial_notes

__all__ = ["Components", "cut_to_rank", "integer_or_none", "is_integer", "require_integer", "serial_notes"]
