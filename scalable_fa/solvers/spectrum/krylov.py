"""Leading eigenpairs of a covariance that is known only by its products with a thin matrix. Vectors are rows.

Golub and Underwood (1977), The block Lanczos method for computing eigenvalues, in Mathematical Software III. The
restart is that of Wu and Simon (2000), Thick-restart Lanczos method for large symmetric eigenvalue problems, SIAM J.
Matrix Anal. Appl. 22.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import DTypeLike

from scalable_fa.algebra.types import Array, Storable
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.solvers.plan.costs import krylov_depth
from scalable_fa.solvers.plan.precision import FLOAT32_SPREAD

FLOAT32_TOLERANCE = 1e-6  # the finest that float32 products serve
TILE_ENTRIES = 2**18  # of the basis, which are taken to float64 at once


@dataclass(frozen=True)
class Lanczos(Storable):
    """An orthonormal `basis`, in blocks; the covariance `projected` on it; its Ritz pairs; and the next block.

    With `single`, products are taken and blocks are stored in float32. If it is `fresh`, `pending` starts a new basis.
    """

    pending: Array
    single: bool
    basis: tuple[Array, ...]
    projected: Array
    coordinates: Array
    values: Array
    fresh: bool = True
    iterations: int = 0
    converged: bool = False

    @classmethod
    def starting(cls, block: Array, float32: bool) -> Lanczos:
        return cls(orthonormal(block), float32, (), np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0))

    def vectors(self, count: int) -> Array:
        """The leading Ritz vectors."""
        vectors = _combined(self.coordinates[:count], self.basis, np.float64)
        return np.linalg.inv(np.linalg.cholesky(vectors @ vectors.T)) @ vectors  # to undo float32's rounding


@dataclass(frozen=True)
class Search(Storable):
    """The state that the first checkpoints of a search held: a basis with its images under the covariance."""

    pending: Array
    single: bool
    basis: Array
    images: Array
    coordinates: Array
    values: Array
    iterations: int = 0
    converged: bool = False

    def upgraded(self) -> Lanczos:
        """The state that goes on from its best vectors."""
        pending = orthonormal(self.coordinates @ self.images) if len(self.images) else self.pending
        fresh = Lanczos(pending, self.single, (self.basis,), np.zeros((0, 0)), self.coordinates, self.values)
        return replace(fresh, iterations=self.iterations, converged=self.converged)


@dataclass(frozen=True)
class Krylov:
    """Block Lanczos, which needs no images of its basis: residuals come from the recurrence.

    With `power`, each step keeps only the last product. That is PPCA's EM as the noise vanishes: scores
    Z = Y W inv(W'W), then W = Y'Z inv(Z'Z), which spans S W.
    """

    multiply: Callable[[Array, bool], Array]
    count: int
    tol: float
    power: bool = False

    def run(
        self,
        start: Callable[[], Array],
        float32: bool,
        max_iter: int,
        checkpoint: Checkpoint | None = None,
    ) -> Lanczos:
        """Search from the rows of `start()`; with `float32`, in that type unless the spectrum proves too wide."""
        return (checkpoint or Checkpoint()).iterate(
            "krylov",
            lambda: Lanczos.starting(start(), float32 and self.tol >= FLOAT32_TOLERANCE),
            self._step,
            lambda search: search.converged or (search.iterations >= max_iter and len(search.values) >= self.count),
        )

    def _step(self, search: Lanczos) -> Lanczos:
        pending = search.pending.astype(np.float32 if search.single else np.float64, copy=False)
        basis = (pending,) if search.fresh else (*search.basis, pending)
        residual = self.multiply(pending, search.single)
        lengths = np.linalg.norm(residual, axis=1)
        following = np.linalg.qr(residual.T)[0].T if self.power else None
        # In exact arithmetic the product lies along the last two blocks and the next. The second round only mends
        # rounding, so the precision of the basis does for it.
        recent = _remove(residual, basis[-2:])
        coupling = _remove(residual, basis, pending.dtype)
        coupling[:, -recent.shape[1] :] += recent
        earlier = len(coupling.T) - len(pending)
        projected = np.pad(search.projected[:earlier, :earlier], (0, len(pending)))
        projected[earlier:] = coupling
        projected[:, earlier:] = coupling.T
        projected[earlier:, earlier:] = (coupling[:, earlier:] + coupling[:, earlier:].T) / 2
        values, turn = np.linalg.eigh(projected)
        # Copies are laid out as a checkpoint restores them, so that a resumed search gives the same bits.
        values = values[::-1].copy()
        coordinates = turn.T[::-1].copy()
        if following is None:
            following = orthonormal(residual, basis, lengths)
            residual = residual @ following.T
        errors = np.linalg.norm(coordinates[: self.count, earlier:] @ residual, axis=1)
        wanted = values[: self.count]
        settled = bool((errors <= self.tol * np.abs(wanted) + 1e-14 * values[0]).all())
        converged = settled and len(wanted) == min(self.count, pending.shape[1])
        iterations = search.iterations + 1
        found = Lanczos(following, search.single, basis, projected, coordinates, values, self.power, iterations)
        spread = (converged or iterations > 1) and values[0] > FLOAT32_SPREAD * wanted[-1]
        if search.single and spread:
            return replace(found, pending=found.vectors(len(pending)), single=False, fresh=True)
        if converged and len(following) and self._may_hide_repeats(wanted, len(pending)):
            block = np.random.default_rng(0).standard_normal((self.count, pending.shape[1]))
            return replace(found, pending=orthonormal(block), fresh=True)
        return replace(found, converged=True) if converged else _within_depth(found, self.count)

    def _may_hide_repeats(self, wanted: Array, width: int) -> bool:
        """Whether an eigenvalue appears as often as a block is wide, which is the most often that it can be found."""
        if width >= self.count:
            return False
        first = wanted[: len(wanted) - width]
        last = wanted[width - 1 : -1]
        return bool(((first - last <= 100 * self.tol * first) & (last > 1e-13 * wanted[0])).any())


def _within_depth(search: Lanczos, count: int) -> Lanczos:
    """A search whose basis has room for its next block: if need be, it shrinks to its leading Ritz vectors."""
    width, features = search.pending.shape
    dtype = search.basis[-1].dtype
    width = max(width, *map(len, search.basis[-1:]))
    depth = krylov_depth(width * features * dtype.itemsize, width < count)
    if len(search.values) + width <= max(depth * width, count + 3 * width) or (depth + 1) * width >= features:
        return search
    size = max(depth // 2 * width, count + width // 2)
    basis = (_combined(search.coordinates[:size], search.basis, dtype),)
    values = search.values[:size]
    return replace(search, basis=basis, projected=np.diag(values), coordinates=np.eye(size), values=values)


def _tiles(basis: Sequence[Array], dtype: DTypeLike = np.float64) -> Iterator[tuple[slice, Array]]:
    """Runs of columns that stay in cache, each with all the blocks' rows."""
    step = max(TILE_ENTRIES // sum(map(len, basis)), 256)
    for start in range(0, basis[0].shape[1], step):
        columns = slice(start, start + step)
        yield columns, np.concatenate([block[:, columns] for block in basis], dtype=dtype)


def _combined(coordinates: Array, basis: Sequence[Array], dtype: np.dtype | type) -> Array:
    """The vectors that have these coordinates in a basis."""
    vectors = np.empty((len(coordinates), basis[0].shape[1]), dtype)
    for columns, tile in _tiles(basis):
        vectors[:, columns] = coordinates @ tile
    return vectors


def _remove(block: Array, basis: Sequence[Array], dtype: DTypeLike = np.float64) -> Array:
    """Take from `block`, in place, what lies along a basis. Gives the coordinates of that. Products are in `dtype`."""
    products = [block[:, columns].astype(dtype, copy=False) @ tile.T for columns, tile in _tiles(basis, dtype)]
    coordinates = np.array(products, np.float64).sum(axis=0)
    for columns, tile in _tiles(basis, dtype):
        block[:, columns] -= coordinates.astype(dtype) @ tile
    return coordinates


def orthonormal(block: Array, basis: Sequence[Array] = (), lengths: Array | None = None) -> Array:
    """Orthonormal rows that span `block`, which has had a `basis` removed from rows of these `lengths`.

    Where it has too few directions, others outside the basis stand in, as far as there are any.
    """
    gram = block @ block.T
    scale = 1 / np.maximum(np.sqrt(gram.diagonal()) if lengths is None else lengths, 1e-150)
    values, turn = np.linalg.eigh(gram * scale * scale[:, None])
    if values[0] > 1e-5:  # squaring has lost few digits, and scaling up brings back little of the basis
        return (turn / np.sqrt(values)).T * scale @ block
    block = np.ascontiguousarray(np.linalg.qr(block.T)[0].T)
    for floor in (1e-8, 0.25) if basis else ():
        _remove(block, basis)
        values, turn = np.linalg.eigh(block @ block.T)
        block = (turn[:, values > floor] / np.sqrt(values[values > floor])).T @ block
    return block
