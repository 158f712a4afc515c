"""What runs inside a task: read a block, cut it into panels, and apply a kernel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, Protocol, Self, TypeAlias

import numpy as np
import scipy.sparse

from scalable_fa.algebra.rows.baseline import Baseline
from scalable_fa.algebra.rows.compact import AnyPanel, Compact
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.algebra.rows.preprocessing import Place, Preprocessing, Reversible
from scalable_fa.algebra.types import Array
from scalable_fa.engine.budget.resources import Room
from scalable_fa.engine.budget.schedule import Needs
from scalable_fa.engine.cache.copy import Copy
from scalable_fa.engine.chunks import as_csr, csr_slice, dense, edges_of, is_sparse
from scalable_fa.engine.columns import take_columns
from scalable_fa.engine.matrix import Box, Chunks, Matrix, Part
from scalable_fa.engine.system.blas import blas_threads

Read: TypeAlias = tuple[list[Any], Array, Array | None]  # tables side by side, their row numbers, and any weights


class Statistic(Protocol):
    """A summary of some rows, which can merge with that of other rows."""

    def merge(self, other: Self) -> Self: ...


def merge(*statistics: Any) -> Any:
    """The statistic of all the rows behind `statistics`, merged from left to right."""
    with blas_threads():
        return reduce(lambda first, second: first.merge(second), statistics)


@dataclass(frozen=True)
class Reader:
    """The geometry of a matrix's blocks. It holds no data: the sources come as arguments, the weights' last.

    If it is `compacting`, every block is made compact, so that results do not depend on which of them a copy holds.
    """

    edges: tuple[Array, ...]
    axes: tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]  # of each source: its sample and its feature axes
    weighted: bool
    order: Array | None
    dtype: np.dtype
    edit: Callable[[Panel], Panel] | None = None
    plain: bool = False
    compacting: bool = False
    baseline: Baseline | None = None
    weight_scale: float = 1
    check: Callable[[Any], None] | None = None
    masked: Array | None = None
    compiled: bool = False
    preprocess: tuple[Preprocessing, ...] = ()
    reversible: bool = False

    @classmethod
    def of(cls, matrix: Matrix, chunks: Chunks, compacting: bool = False) -> Reader:
        """The reader of `matrix` in blocks whose lengths along each sample axis are `chunks`."""
        axes = tuple((part.sample_axes, part.feature_axes) for part in matrix.parts_and_weights)
        weighted = matrix.weights is not None
        treatment = (matrix.order, matrix.dtype, matrix.edit, matrix.plain, compacting, matrix.baseline)
        seeing = (matrix.weight_scale, matrix.check, matrix.masked, matrix.compiled)
        return cls(edges_of(chunks), axes, weighted, *treatment, *seeing, matrix.preprocess, matrix.reversible)

    @property
    def grid(self) -> tuple[int, ...]:
        """The number of blocks along each sample axis."""
        return tuple(len(cuts) - 1 for cuts in self.edges)

    def box(self, block: int) -> Box:
        """The slices of the sample axes that a block covers."""
        position = np.unravel_index(block, self.grid)
        return tuple(slice(int(cuts[at]), int(cuts[at + 1])) for cuts, at in zip(self.edges, position, strict=True))

    def panels(self, block: int, sources: Sequence[Any], needs: Needs, copy: Copy | None = None) -> Iterator[Any]:
        """A block as panels of nearly equal length, from `copy` or else from the sources.

        They are dense `Panel`s, or may be `Compact` if `needs` says that the kernel takes those.
        """
        if self.reversible:
            return self._reversible_panels(*self._read_raw(block, sources), needs)
        rows = copy.fetch(block) if copy else None
        if rows is None:
            return self._fresh_panels(block, self._read(block, sources), needs, copy)
        return self._kept_panels(rows, needs)

    def panels_of_run(self, blocks: range, sources: Sequence[Any], needs: Needs, copy: Copy | None) -> Iterator[Any]:
        """The panels of some blocks. Sparse ones that preprocessing has thinned are joined, up to the size of one.

        That spares statistics, which may each take longer to make and merge than a block does to read.
        """
        thinned = len(self.preprocess) == 1 and not self.preprocess[0].used.all()
        joining = thinned and needs.thin and not self.compacting and self.edit is None and self.baseline is None
        waiting: list[Read] = []

        def flushed() -> Iterable[Any]:
            return self._kept_panels(self._compact(*_emptied(waiting)), needs) if waiting else ()

        for block in blocks:
            if not joining or (copy and copy.holds(block)):
                yield from flushed()
                yield from self.panels(block, sources, needs, copy)
                continue
            tables, index, weights = self._read_raw(block, sources)
            room = sum(table.nnz for table in tables if is_sparse(table))
            read = self._preprocessed(tables, index, weights)
            (table,) = read[0]
            if not is_sparse(table) or not np.isfinite(table.data).all():
                yield from flushed()
                yield from self._fresh_panels(block, read, needs, copy)
                continue
            if sum(map(_size, [*waiting, read])) > room:
                yield from flushed()
            waiting.append(read)
        yield from flushed()

    def _fresh_panels(self, block: int, read: Read, needs: Needs, copy: Copy | None) -> Iterator[Any]:
        """The panels of a block that has just been read, and that `copy` may want."""
        tables, index, weights = read
        keeping = copy is not None and copy.wants(tables)
        sparse = needs.thin and self.edit is None and self.baseline is None and all(map(is_sparse, tables))
        if not (keeping or sparse or self.compacting or self.plain):
            return self._dense_panels(tables, index, self._scaled(weights), needs)
        rows = self._compact(tables, index, weights)
        if copy is not None and keeping:
            copy.keep(block, rows)
        return self._kept_panels(rows, needs)

    def _kept_panels(self, rows: Compact, needs: Needs) -> Iterator[Any]:
        return self._compact_panels(replace(rows, weights=self._scaled(rows.weights), compiled=self.compiled), needs)

    def _scaled(self, weights: Array | None) -> Array | None:
        """Weights as kernels see them. A copy holds them as they were read."""
        return None if weights is None else weights * self.weight_scale

    def compact(self, block: int, sources: Sequence[Any]) -> Compact:
        """A block in the form in which it is kept."""
        return self._compact(*self._read(block, sources))

    def _read(self, block: int, sources: Sequence[Any]) -> Read:
        """A block's table of each part, or of each preprocessed field; its row numbers; and its weights."""
        read = self._read_raw(block, sources)
        return self._preprocessed(*read) if self.preprocess else read

    def _preprocessed(self, tables: list[Any], index: Array, weights: Array | None) -> Read:
        """The table of each field after its steps. `tables` is emptied, so that the raw rows can go."""
        fields = []
        for field in self.preprocess:
            fields.append(field(self._floats(tables[: field.parts]), Place(index, weights))[0])
            del tables[: field.parts]
        return fields, index, weights

    def _floats(self, tables: list[Any]) -> Any:
        """Tables side by side, in the type of the panels."""
        if all(map(is_sparse, tables)):
            table = tables[0] if len(tables) == 1 else scipy.sparse.hstack(tables, format="csr")
            return scipy.sparse.csr_array(
                (np.asarray(table.data, self.dtype), table.indices, table.indptr), table.shape
            )
        parts = [dense(table, self.dtype) for table in tables]
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _reversible_panels(
        self, tables: list[Any], index: Array, weights: Array | None, needs: Needs
    ) -> Iterator[Reversible]:
        """Each panel of a field that is preprocessed, beside the same rows as they were given."""
        (field,) = self.preprocess
        unchecked = replace(self, check=None)
        for rows in _runs(len(index), needs.panel_rows):
            place = Place(index[rows], None if weights is None else weights[rows])
            raw = dense(self._floats([table[rows] for table in tables]), self.dtype)
            done, scales = field(raw, place)
            (given,) = unchecked._dense_panels([raw], place.rows, place.weights, needs)
            (panel,) = self._dense_panels([done], place.rows, place.weights, needs)
            yield Reversible(given.values, place.rows, panel, scales)

    def _read_raw(self, block: int, sources: Sequence[Any]) -> Read:
        box = self.box(block)
        parts = [Part(source, axes[0], order=axes[1]) for source, axes in zip(sources, self.axes, strict=True)]
        tables = [_read(part, box) for part in parts]
        weights = checked_weights(tables.pop()[:, 0]) if self.weighted else None
        index = np.zeros(1, int)
        for cuts, side in zip(self.edges, box, strict=True):
            index = (index[:, None] * cuts[-1] + np.arange(side.start, side.stop)).ravel()
        return tables, index, weights

    def _dense_panels(self, tables: list[Any], index: Array, weights: Array | None, needs: Needs) -> Iterator[Panel]:
        for rows in _runs(len(index), needs.panel_rows):
            parts = [table[rows] if len(tables) == 1 else dense(table[rows], self.dtype) for table in tables]
            values = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
            values = dense(values if self.order is None else take_columns(values, self.order), self.dtype)
            if not (needs.by_columns_too and values.strides[0] == values.itemsize):
                values = np.ascontiguousarray(values)
            yield self._finished(Panel(values, index[rows], None if weights is None else weights[rows]))

    def _finished(self, panel: Panel) -> Panel:
        """A panel as kernels see it."""
        if self.check is not None:
            self.check(panel)
        panel = panel if self.baseline is None else self.baseline.remove(panel)
        return panel if self.edit is None else self.edit(panel)

    def _compact(self, tables: list[Any], index: Array, weights: Array | None) -> Compact:
        if all(map(is_sparse, tables)):
            table = tables[0] if len(tables) == 1 else scipy.sparse.hstack(tables, format="csr")
            table = table.astype(self.dtype) if table.dtype.itemsize > 8 else table
        else:
            plain = [dense(table, self.dtype) if _is_special(table) else np.asarray(table) for table in tables]
            table = plain[0] if len(plain) == 1 else np.concatenate(plain, axis=1)
        if self.order is not None:
            table = take_columns(table, self.order)
        if self.plain:
            return Compact.plain(table, self.dtype, index, weights)
        return Compact.of(table, self.dtype, index, weights, self.masked, self.compiled)

    def _compact_panels(self, block: Compact, needs: Needs) -> Iterator[AnyPanel]:
        size = len(block.index)
        as_it_is = needs.compact and self.edit is None and (self.baseline is None or block.sparse_part is None)
        most = needs.panel_rows
        if as_it_is and block.finite and needs.thin:
            most = needs.compact_rows(block.entries / size)
        elif block.sparse_part is not None:  # the kernel would make so many sparse rows dense
            as_it_is = False
            most = needs.for_sparse_rows().panel_rows
        for rows in _runs(size, most):
            some = block.take(rows)
            if as_it_is and self.check is not None:
                self.check(some)
            yield replace(some, baseline=self.baseline) if as_it_is else self._finished(some.whole())


def _size(read: Read) -> int:
    """The size of sparse rows, in entries. A row's own number, weight and pointer count as three."""
    return sum(table.nnz for table in read[0]) + 3 * len(read[1])


def _emptied(reads: list[Read]) -> Read:
    """Blocks of one sparse table each, taken out of their list and joined."""
    tables, indices, weights = zip(*reads, strict=True)
    reads.clear()
    table = scipy.sparse.vstack([table for (table,) in tables], format="csr")
    return [table], np.concatenate(indices), None if weights[0] is None else np.concatenate(weights)


def _runs(size: int, most: int) -> list[slice]:
    """`size` rows in runs of nearly equal length, of at most `most`."""
    step = math.ceil(size / math.ceil(size / most))
    return [slice(start, start + step) for start in range(0, size, step)]


def _is_special(table: Any) -> bool:
    """Whether a table is anything but plain numbers in this machine's byte order, and of a size that it computes in."""
    return is_sparse(table) or np.ma.isMaskedArray(table) or not table.dtype.isnative or table.itemsize > 8


def _read(part: Part, samples: Box) -> Any:
    """A block of a part, flattened to rows and columns."""
    box = part.box(samples)
    if scipy.sparse.issparse(part.source) and part.source.ndim == 2 and part.sample_axes == (0,):
        return csr_slice(part.source, box)
    values = part.source[box]
    if is_sparse(values) and values.ndim == 2 and len(part.sample_axes) == 1:
        return scipy.sparse.csr_array((values.T if part.sample_axes[0] else values).tocsr())
    if is_sparse(values):
        return values.transpose(part.sample_axes + part.feature_axes).reshape((-1, part.width)).tocsr()
    return np.asanyarray(values).transpose(part.sample_axes + part.feature_axes).reshape(-1, part.width)


def checked_weights(weights: Any) -> Array:
    """Row weights as float64, or a ValueError if one is negative or not finite."""
    weights = dense(weights, np.float64)
    if not (np.isfinite(weights) & (weights >= 0)).all():
        raise ValueError("sample_weight has a missing, negative or non-finite value. Use 0 to skip a row.")
    return weights


def fold(
    kernel: Callable[[Any], Any], reader: Reader, blocks: range, sources: Sequence[Any], copy: Copy | None, needs: Needs
) -> Any:
    """The merged statistic of some blocks: `kernel` of each of their panels."""
    statistics = map(kernel, reader.panels_of_run(blocks, sources, needs, copy))
    total = next(statistics)
    for statistic in statistics:
        total = merge(total, statistic)
        del statistic  # or it would be held while the next is made
    return total


def keep_task(reader: Reader, blocks: range, sources: Sequence[Any]) -> Copy:
    """A Dask task that reads some blocks into a copy on a worker."""
    copy = Copy(Room(math.inf, 0))
    for block in blocks:
        copy.keep(block, reader.compact(block, sources))
    return copy


def fold_task(*arguments: Any) -> Any:
    """`fold` as a Dask task, which keeps to one BLAS thread."""
    with blas_threads():
        return fold(*arguments)


@dataclass(frozen=True)
class RowMap:
    """A function applied to a block, panel by panel. Each row's result has the shape `tail`."""

    function: Callable[[Any], Array]
    tail: tuple[int, ...]
    dtype: np.dtype
    needs: Needs

    def __call__(self, reader: Reader, block: int, sources: Sequence[Any], copy: Copy | None = None) -> Array:
        shape = tuple(side.stop - side.start for side in reader.box(block))
        result = np.empty((math.prod(shape), *self.tail), self.dtype)
        start = 0
        with blas_threads() if len(result) > 1 else nullcontext():  # one row is done sooner than the limit is set
            for panel in reader.panels(block, sources, self.needs, copy) if len(result) else ():
                result[start : start + len(panel.index)] = self.function(panel)
                start += len(panel.index)
        return result.reshape(*shape, *self.tail)

    def of_block(self, block: Any) -> Array:
        """The results for rows that are already in memory, as a dense or sparse matrix."""
        return self.of_matrix(Matrix((Part(as_csr(block) if is_sparse(block) else block),)))

    def of_matrix(self, matrix: Matrix) -> Array:
        """The results for a matrix in memory, as one block."""
        reader = Reader.of(matrix, tuple((size,) for size in matrix.sample_shape))
        return self(reader, 0, [part.source for part in matrix.parts_and_weights])
