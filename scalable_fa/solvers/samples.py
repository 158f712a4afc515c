"""A sample of rows from across a whole input. It depends on the seed, and not on the chunking."""

from __future__ import annotations

from functools import partial

import numpy as np

from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.first_pass.forms import Marginals
from scalable_fa.solvers.passes import Passes


def choose_rows(total: int, size: int, generator: np.random.Generator) -> Array:
    return np.arange(total) if total <= size else np.sort(generator.choice(total, size, replace=False, shuffle=False))


def pick(chosen: Array, panel: AnyPanel) -> Panel:
    """A kernel: the rows of a panel whose numbers are in the sorted `chosen`."""
    nearest = np.minimum(np.searchsorted(chosen, panel.index), len(chosen) - 1)
    return panel.take(np.flatnonzero(chosen[nearest] == panel.index)).weighted().whole()


def in_order(sample: Panel) -> Panel:
    return sample.take(np.argsort(sample.index))


def choose_within_labels(labels: Array, size: int, generator: np.random.Generator) -> Array:
    """About `size` rows in proportion to their labels, with enough of even the rarest."""
    if len(labels) <= size:
        return np.arange(len(labels))
    groups = [np.flatnonzero(labels == label) for label in range(labels.max() + 1)]
    quotas = [max(size * len(group) // len(labels), size // (4 * len(groups)), 1) for group in groups]
    return np.sort(
        np.concatenate(
            [group[choose_rows(len(group), quota, generator)] for group, quota in zip(groups, quotas, strict=True)]
        )
    )


def draw_usable(first: FirstPass, passes: Passes, scaling: Scaling, size: int) -> Panel:
    """About `size` of the rows that a fit uses, in one sweep."""
    rows = passes.shape[0]
    chosen = choose_rows(rows, size * rows // first.moments.size, passes.seeded(2))
    kernel = partial(_pick_usable, scaling, chosen)
    return in_order(passes.blocks.reduce(kernel, Marginals.needs(passes.shape), "sampling"))


def _pick_usable(scaling: Scaling, chosen: Array, panel: AnyPanel) -> Panel:
    some = pick(chosen, panel)
    return some.take(scaling.rows(some)[1])
