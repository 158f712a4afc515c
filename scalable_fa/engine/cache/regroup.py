"""Bringing a part's rows together, and holding them: in memory, in scratch, or on the workers."""

from __future__ import annotations

import uuid
from dataclasses import replace

import dask
import numpy as np
from dask.core import flatten

from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.budget.schedule import Schedule
from scalable_fa.engine.cache.scratch import Scratch
from scalable_fa.engine.chunks import ChunkGrid, edges_of
from scalable_fa.engine.matrix import Chunks, Part
from scalable_fa.engine.run import progress_bar, run, sending_parameters


def regrouped(part: Part, chunks: Chunks, resources: Resources, scratch: Scratch) -> Part:
    """A lazy part that can be read in blocks of `chunks`, decoding each stored chunk once."""
    if part.chunks is None:
        return part
    if resources.client:  # workers spill for themselves, and need share no disk
        return replace(part, source=part.as_dask().rechunk(part.row_chunks(chunks)), in_memory=False)
    array = part.as_dask()
    parked = array.map_blocks(scratch, meta=array._meta, name=f"park-{uuid.uuid4().hex}")
    return replace(part, source=parked, in_memory=False, gathered=True)


def hold(part: Part, schedule: Schedule, resources: Resources, scratch: Scratch | None, label: str) -> Part:
    """Read a part now, into `scratch` or else memory. What a worker holds is made again if it dies."""
    if scratch is not None:
        part = regrouped(part, schedule.chunks, resources, scratch)
    array = part.as_dask(schedule.chunks)
    if resources.client:
        with sending_parameters():
            return replace(part, source=resources.client.persist(array), in_memory=False)
    keys = list(flatten(array.__dask_keys__()))
    (optimised,) = dask.optimize(array)
    with progress_bar(label, len(keys)) as advance:
        values = run(dict(optimised.__dask_graph__()), keys, keys, advance, None, schedule.threads)
    grid = ChunkGrid(array.shape, array.dtype, edges_of(array.chunks), np.ndindex(array.numblocks), values)
    return replace(part, source=grid, in_memory=scratch is None, gathered=False)
