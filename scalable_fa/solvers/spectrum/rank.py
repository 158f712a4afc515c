"""Turning `n_components`, which may be a fraction, a rule or None, into a number."""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.notes import Note
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.spectrum import Spectrum
from scalable_fa.algebra.statistics.dimension import RULES, count_above_noise, rows_for_size
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.components import Components
from scalable_fa.solvers.first_pass.findings import FirstPass


def count_from_spectrum(wanted: Components, spectrum: Spectrum, variances: Array, first: FirstPass) -> int:
    """The number that a fraction, a rule or None asks for. `spectrum` goes down to the numerical rank."""
    rank = len(spectrum.values)
    if wanted is None:
        return rank
    if isinstance(wanted, str):
        moments = first.moments
        variances = variances[variances > 0]
        wide = moments.size <= len(variances)  # repeating a row adds nothing to the rank
        rows = moments.size if wide else moments.counted_rows
        independent = rows_for_size(rows, len(variances), moments.memory)
        count = RULES[wanted](spectrum.values, independent, variances)
        if independent == rows or (2 * rank < min(len(variances), first.free_rows) and count == rank):
            return count
        # Noise with memory has a sloping spectrum, which every rule could take for components.
        return min(count, count_above_noise(spectrum.values, independent, len(variances)))
    return min(int(np.searchsorted(np.cumsum(spectrum.values), (wanted - 1e-12) * spectrum.total)) + 1, rank)


def dependence_notes(spectrum: Spectrum, count: int, scaling: Scaling, first: FirstPass) -> tuple[Note, ...]:
    """A note if a rule chose `count` among features that depend on each other, which every rule assumes they do not.

    `spectrum` goes down to the numerical rank.
    """
    rank = len(spectrum.values)
    varying = first.variance(scaling) > 0
    full = min(int(varying.sum()), first.moments.size - 1, first.free_rows)
    if rank >= full or count >= rank:
        return ()
    outside_span = 1 - (spectrum.vectors**2).sum(axis=0)
    text = (
        f"The data's numerical rank is {rank}, not {full}: rows repeat, or features among {{features}} are "
        "combinations of others or all but constant. The rule for n_components chose within that rank, and may be "
        f"misled. Leave out the redundant features, or pass n_components={rank} to keep everything."
    )
    return (Note.about(scaling.columns[varying & (outside_span > 1e-9)], text),)


def cut_to_rank(wanted: int, rank: int, first: FirstPass) -> tuple[int, tuple[Note, ...]]:
    """No more components than the data's rank, with a note if that is fewer than were wanted."""
    awaiting_rows = first.growing and first.moments.size <= wanted
    if wanted <= rank or awaiting_rows:
        return min(wanted, rank), ()
    return rank, (Note(f"n_components={wanted} is above the data's numerical rank, so only {rank} are kept."),)
