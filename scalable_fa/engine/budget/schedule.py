"""Cutting a matrix into blocks of rows that stay within the budget."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import reduce

import numpy as np
from dask.utils import format_bytes

from scalable_fa.engine.budget import BASELINE, MIB
from scalable_fa.engine.budget.resources import Resources
from scalable_fa.engine.matrix import Chunks, Matrix

BLOCK_BYTES = 8 * MIB  # enough work to hide the cost of a task
PANEL_BYTES = 8 * MIB
READING_THREADS = (16, 12, 8, 6, 4, 3)  # for a remote source, so that some compute while the others wait
WAITING_SHARE = 0.9  # of the budget, that so many may take
REMOTE_BLOCK_BYTES = 64 * MIB  # on a cluster, whose threads are fixed
SERIAL_FROM = 16 * MIB  # of a statistic, from which it may be worth having none wait to be merged
MOST_BLOCKS = 2**20
MOST_TASKS = 4096  # in a pass
COPIES = 3  # of a block as it is read: the stored bytes, the decoded chunk and the assembled rows
SPARSE_GROWTH = 3  # of sparse rows, when their well filled columns are made dense


@dataclass(frozen=True)
class Needs:
    """Bytes that a kind of pass takes: a kernel's scratch for each row, one statistic, and what the solver holds.

    A kernel that is `compact` takes `Compact` rows as well as panels. If it is also `thin`, it takes sparse rows as
    they are, and works out that many numbers for each. One that works `by_columns_too` takes a panel in which each
    column lies together, as a table's does, without its being transposed. The scratch of a panel is
    `panel`, or as much as `outweighs` statistics if that is more.
    """

    row: int
    statistic: int = 0
    solver: int = 0
    panel: int = PANEL_BYTES
    output: int = 0  # for each row of a block, in a map
    between: int = 0  # the part of `solver` that is taken only between passes
    compact: bool = False
    thin: int = 0
    by_columns_too: bool = False
    outweighs: float = 2

    @property
    def panel_rows(self) -> int:
        """The rows in a panel: as many as stay in cache, yet enough to outweigh making and merging a statistic."""
        return max(1, max(self.panel, int(self.outweighs * self.statistic)) // self.row)

    def for_sparse_rows(self) -> Needs:
        """The same for sparse rows, which a `thin` kernel is given dense only if they have gaps, a few at a time."""
        return replace(self, outweighs=min(self.outweighs, 2)) if self.thin else self

    def compact_rows(self, entries: float) -> int:
        """The rows in a panel of compact rows that hold so many `entries` each, for a `thin` kernel."""
        return max(1, int(max(self.panel, self.outweighs * self.statistic) / (8 * (entries + self.thin))))

    def working(self, rows: int) -> int:
        """The bytes that one task takes to work on a block of `rows` rows, apart from the block itself."""
        return self.row * min(rows, self.panel_rows) + 3 * self.statistic + self.output * rows


@dataclass(frozen=True)
class Schedule:
    """A plan for reading a matrix within the budget.

    `chunks` gives the lengths of the blocks along each sample axis, in Dask's form. `regroup` says that the stored
    chunks span too many rows, and must first be copied to where fewer can be read. `peak` is the projected memory of
    one process, in bytes. If it is `serial`, each block's statistic joins a running total, and not a tree.
    """

    chunks: Chunks
    threads: int
    regroup: bool
    peak: int
    serial: bool = False

    @property
    def n_blocks(self) -> int:
        return math.prod(map(len, self.chunks))


class BudgetError(MemoryError):
    """A job that needs `least` bytes, which is more than the budget. A smaller model may help, or not."""

    def __init__(self, text: str, least: float = math.inf, smaller_model_helps: bool = False) -> None:
        super().__init__(text)
        self.least = least
        self.smaller_model_helps = smaller_model_helps


def schedule(
    matrix: Matrix,
    needs: list[Needs],
    resources: Resources,
    least_blocks: int = 1,
    regroup_first: bool = False,
    fixed: Schedule | None = None,
) -> Schedule:
    """The quickest way to run each kind of pass in `needs` within the budget, or a `BudgetError` with the numbers.

    Regrouping is the last resort, unless it is to be tried first. With `fixed`, the blocks are that schedule's.
    """
    if resources.client:
        least_blocks = max(least_blocks, 4 * resources.slots)
    target = _target_rows(matrix, needs, least_blocks, resources.slots)
    if resources.client and any(part.remote for part in matrix.parts):  # a block's chunks are asked for at once
        target = max(
            target, min(REMOTE_BLOCK_BYTES * matrix.shape[0] // matrix.nbytes, matrix.shape[0] // least_blocks)
        )
    if resources.client:  # a worker's threads are not ours to turn down
        thread_counts = [resources.threads]
    else:
        thread_counts = sorted({math.ceil(resources.threads / 2**halvings) for halvings in range(12)}, reverse=True)
    if not resources.client and any(part.remote for part in matrix.parts):
        thread_counts = [count for count in READING_THREADS if count > resources.threads] + thread_counts
    ways = [(threads, False) for threads in thread_counts]
    if not resources.client and max(need.statistic for need in needs) > SERIAL_FROM:
        ways.append((1, True))
    regroupings = [regroup_first, not regroup_first] if any(part.chunks for part in matrix.parts) else [False]
    solver = BASELINE + max(need.solver for need in needs)
    least = math.inf
    for regroup in [fixed.regroup] if fixed else regroupings:
        for (threads, serial), shrink in itertools.product(ways, (1, 2, 4, 16, 64)):
            rows = max(1, target * (2 if serial else 1) // shrink, matrix.shape[0] // MOST_BLOCKS)
            chunks = fixed.chunks if fixed else _block_lengths(matrix, rows, regroup)
            peak = _peak(matrix, needs, Schedule(chunks, threads, regroup, 0, serial), resources)
            # Threads that only wait must leave room for a copy, and are not worth smaller blocks.
            room = (
                resources.memory if threads <= resources.threads else WAITING_SHARE * resources.memory * (shrink == 1)
            )
            if peak <= room and solver <= resources.driver_memory:
                return Schedule(chunks, threads, regroup, peak, serial)
            least = min(least, peak)
    raise _refusal(matrix, needs, int(max(solver, least)), resources)


def _target_rows(matrix: Matrix, needs: list[Needs], least_blocks: int, slots: int) -> int:
    """The rows that a block should have, if the chunks and the budget allow."""
    rows, width = matrix.shape
    row_bytes = width * matrix.dtype.itemsize
    panel_rows = max(need.panel_rows for need in needs)
    if matrix.fill is not None and needs[0].thin:
        row_bytes = math.ceil(matrix.stored_bytes / rows) + needs[0].thin
        panel_rows = 2 * needs[0].compact_rows(min(4 * matrix.fill, 1) * width)
    if any(need.thin for need in needs):  # its panels are large, and must not leave a core without a block
        panel_rows = min(panel_rows, rows // (2 * slots))
    target = max(BLOCK_BYTES // max(row_bytes, needs[0].output // 3), panel_rows // 2)
    return max(1, min(target, rows // least_blocks))


def copy_bytes(matrix: Matrix, blocks: int) -> int:
    """The size of a compact copy in so many blocks, with its row and column numbers. Masked columns may take less."""
    rows, width = matrix.shape
    values = matrix.stored_bytes
    if any(part.entries is not None for part in matrix.parts):
        values = min(SPARSE_GROWTH * values, matrix.nbytes + values) if matrix.fill is not None else matrix.nbytes
    elif len({part.source.dtype for part in matrix.parts}) > 1:
        values = matrix.nbytes
    return values + 24 * rows + 16 * width * blocks


def blocks_per_task(matrix: Matrix, needs: Needs, blocks: int, slots: int) -> int:
    """How many blocks one task reads: several where statistics are large or tasks would be many.

    It is one for a Dask array, as a task holds all its inputs at once.
    """
    if any(part.is_graph and not part.gathered for part in matrix.parts_and_weights):
        return 1
    amortised = min(16 * needs.statistic * blocks // max(matrix.stored_bytes, 1), blocks // (4 * slots))
    return max(1, amortised, math.ceil(blocks / MOST_TASKS))


def _block_lengths(matrix: Matrix, target: int, anywhere: bool) -> Chunks:
    """The lengths of blocks of about `target` rows, along each sample axis.

    Unless `anywhere` is set, a block ends only where every part has a chunk's edge.
    """
    smallest: list[np.ndarray | None] = []
    for axis in range(len(matrix.sample_shape)):
        edges = [
            np.cumsum((0, *part.chunks[part.sample_axes[axis]]))
            for part in matrix.parts
            if part.chunks and not anywhere
        ]
        smallest.append(np.diff(np.unique(reduce(np.intersect1d, edges))) if edges else None)
    extents = [1 if sizes is None else int(sizes.max()) for sizes in smallest]
    chunks: list[tuple[int, ...]] = []
    for axis in reversed(range(len(extents))):
        wanted = max(1, target // math.prod(extents[:axis] + extents[axis + 1 :]))
        chunks.insert(0, fuse(smallest[axis], matrix.sample_shape[axis], wanted))
        extents[axis] = max(chunks[0])
    return tuple(chunks)


def fuse(sizes: np.ndarray | None, length: int, wanted: int) -> tuple[int, ...]:
    """Join neighbouring `sizes` into runs of up to `wanted`. With no sizes, cut `length` anywhere."""
    if sizes is None:
        return (wanted,) * (length // wanted) + ((length % wanted,) if length % wanted else ())
    fused: list[int] = []
    for size in sizes.tolist():
        if fused and fused[-1] + size <= wanted:
            fused[-1] += size
        else:
            fused.append(size)
    return tuple(fused)


def _peak(matrix: Matrix, needs: list[Needs], planned: Schedule, resources: Resources) -> int:
    """The most memory, in bytes, that one process takes in any of the passes in `needs`."""
    rows = math.prod(map(max, planned.chunks))
    blocks = planned.n_blocks
    busy = min(planned.threads, blocks)
    row_bytes = sum(part.width * part.reading_bytes * (2 if part.entries else 1) for part in matrix.parts)
    if any(need.compact for need in needs):  # rows that are a view of an array in memory are copied once
        row_bytes = max(row_bytes, matrix.stored_bytes / matrix.shape[0] / COPIES)
    if matrix.preprocess:  # the floats before a step and after it, beside the block as it was read
        row_bytes = max(row_bytes, (row_bytes + 2 * matrix.stored_bytes / matrix.shape[0]) / 2)
    excess = 0 if planned.regroup else max(part.excess_bytes for part in matrix.parts)
    reading = int(COPIES * (rows * row_bytes + excess))
    running = 0
    for need in needs if matrix.fill is None else map(Needs.for_sparse_rows, needs):
        tasks = blocks / blocks_per_task(matrix, need, blocks, resources.slots)
        waiting = 1 if planned.serial else math.ceil(math.log2(tasks))  # statistics that wait to be merged
        held = waiting * need.statistic + (need.statistic if resources.client else need.solver - need.between)
        running = max(running, busy * (reading + need.working(rows)) + held, 0 if resources.client else need.solver)
    parking = planned.threads * COPIES * max(part.chunk_bytes for part in matrix.parts) if planned.regroup else 0
    return resources.baseline + max(running, parking)


def _refusal(matrix: Matrix, needs: list[Needs], least: int, resources: Resources) -> BudgetError:
    """The error for a job that needs `least` bytes. It advises only what would help."""
    chunk = max(part.chunk_bytes for part in matrix.parts)
    model = max(need.solver + need.working(1) for need in needs)
    remedies = ["Raise the budget (scalable_fa.memory, or --memory)"]
    if resources.client:
        remedies.append("give each worker more memory" + (" or fewer threads" if resources.threads > 1 else ""))
    if COPIES * chunk > model and BASELINE + model < resources.memory:
        remedies.append("store the data in smaller chunks")
    text = (
        f"This needs about {format_bytes(least)} and the memory budget is {format_bytes(resources.memory)}: Python "
        f"takes {format_bytes(BASELINE)}, the model {format_bytes(model)}, and one stored chunk is "
        f"{format_bytes(chunk)}, held up to {COPIES} times. {', or '.join(remedies)}."
    )
    return BudgetError(text, least, resources.memory > BASELINE and len(remedies) == 1 + bool(resources.client))
