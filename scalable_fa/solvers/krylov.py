"""Leading eigenpairs of a covariance that is known only by its products with a thin matrix. Vectors are rows.

Musco and Musco (2015), Randomized block Krylov methods for stronger and faster approximate singular value
decomposition, NeurIPS 28. The restart is that of Knyazev (2001), Toward the optimal preconditioned eigensolver,
SIAM J. Sci. Comput. 23.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from scalable_fa.algebra.moments import Sums
from scalable_fa.algebra.panel import Panel, Scaling
from scalable_fa.algebra.types import Array, Storable
from scalable_fa.engine.blocks import Blocks
from scalable_fa.engine.checkpoint import Checkpoint
from scalable_fa.solvers.costs import krylov_depth, survey_needs

# float32 products leave a residual near 1e-8 of the largest eigenvalue. They are given up, and the search begun
# again from its best vectors, if the wanted spectrum is wider than this or they do not finish in a few passes.
SINGLE_SPREAD = 1e3
SINGLE_PASSES = 7


@dataclass(frozen=True)
class Search(Storable):
    """An orthonormal `basis` with its `images`, the Ritz pairs in it, and the block to multiply next.

    Without `images`, the next step starts a new basis.
    """

    pending: Array
    single: bool
    basis: Array
    images: Array
    coordinates: Array
    values: Array
    iterations: int = 0
    converged: bool = False

    @classmethod
    def starting(cls, block: Array, single: bool) -> Search:
        return cls(orthonormal(block), single, block[:0], block[:0], np.zeros((0, 0)), np.zeros(0))

    def vectors(self, count: int) -> Array:
        return self.coordinates[:count] @ self.basis


@dataclass(frozen=True)
class Krylov:
    """Block Krylov, restarted on its last two sets of Ritz vectors to bound memory.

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
        single: bool,
        max_iter: int,
        checkpoint: Checkpoint | None = None,
    ) -> Search:
        """Search from the rows of `start()`; with `single`, in float32 products for as long as they serve."""
        return (checkpoint or Checkpoint()).iterate(
            "krylov",
            lambda: Search.starting(start(), single),
            self._step,
            lambda search: search.converged or search.iterations >= max_iter,
        )

    def _step(self, search: Search) -> Search:
        fresh = not len(search.images)
        product = self.multiply(search.pending, search.single)
        basis = search.pending if fresh else np.vstack([search.basis, search.pending])
        images = product if fresh else np.vstack([search.images, product])
        projected = basis @ images.T
        values, turn = np.linalg.eigh((projected + projected.T) / 2)
        width = len(search.pending) if fresh else len(search.values)
        values = values[::-1][:width]
        coordinates = turn.T[::-1][:width]
        vectors = coordinates @ basis
        residuals = coordinates @ images
        residuals -= values[:, None] * vectors
        unsettled = np.linalg.norm(residuals, axis=1) > self.tol * np.abs(values) + 1e-14 * values[0]
        iterations = search.iterations + 1
        converged = not unsettled[: self.count].any()
        spread = (converged or not fresh) and values[0] > SINGLE_SPREAD * values[: self.count][-1]
        if search.single and (spread or (iterations >= SINGLE_PASSES and not converged)):
            return Search(vectors, False, basis, basis[:0], coordinates, values, iterations)
        if self.power:
            pending = np.linalg.qr((residuals + values[:, None] * vectors).T)[0].T
            return Search(pending, search.single, basis, basis[:0], coordinates, values, iterations, converged)
        if not fresh and len(basis) + width > width * krylov_depth(vectors.nbytes):
            previous = np.pad(search.coordinates, ((0, 0), (0, len(basis) - len(search.basis))))
            shrink = np.linalg.qr(np.vstack([coordinates, previous]).T)[0].T
            basis = shrink @ basis
            images = shrink @ images
            coordinates = coordinates @ shrink.T
        pending = basis[:0] if converged else orthonormal(residuals, basis)
        return Search(
            pending,
            search.single,
            basis,
            images,
            coordinates,
            values,
            iterations,
            converged or not len(pending),
        )


def orthonormal(block: Array, against: Array | None = None) -> Array:
    """Orthonormal rows that span `block` outside `against`, less any directions that are lost in rounding."""
    block = block / np.maximum(np.linalg.norm(block, axis=1, keepdims=True), 1e-300)
    for floor in (1e-13, 0.25):  # the second round mends what the first lost by squaring
        if against is not None:
            block -= (block @ against.T) @ against
        values, turn = np.linalg.eigh(block @ block.T)
        block = (turn[:, values > floor] / np.sqrt(values[values > floor])).T @ block
    return block


def _product(scaling: Scaling, block: Array, panel: Panel) -> Sums:
    rows = scaling.rows(panel.weighted(), block.dtype)[0]
    scores = (rows.values @ block.T).T * rows.weights.astype(block.dtype)
    return Sums(((scores @ rows.values).astype(np.float64, copy=False),))


def _residual(scaling: Scaling, vectors: Array, panel: Panel) -> Sums:
    rows = scaling.rows(panel.weighted())[0]
    residuals = (rows.values @ vectors.T) @ vectors
    residuals -= rows.values
    return Sums((np.asarray(rows.weights @ np.einsum("nd,nd->n", residuals, residuals)),))


def variance_outside(blocks: Blocks, scaling: Scaling, weight: float, vectors: Array) -> float:
    """The variance of the scaled rows outside the span of orthonormal `vectors`, in one pass in float64."""
    needs = survey_needs("sketch", blocks.matrix.shape, len(vectors))
    (squares,) = blocks.reduce(partial(_residual, scaling, vectors), needs, "residual").terms
    return float(squares) / weight


def streamed_product(blocks: Blocks, scaling: Scaling, weight: float, count: int) -> Callable[[Array, bool], Array]:
    """The product with the covariance of the scaled rows, in one pass. Gaps count as the mean."""
    needs = survey_needs("sketch", blocks.matrix.shape, count)
    centring = replace(scaling, gain=np.ones_like(scaling.gain))  # scaling the thin side is far less work

    def multiply(block: Array, single: bool) -> Array:
        dtype = np.float32 if single else np.float64
        kernel = partial(_product, centring, (block * scaling.gain).astype(dtype, copy=False))
        (product,) = blocks.reduce(kernel, needs, "covariance product").terms
        product *= scaling.gain / weight
        if single:
            shortfall = scaling.shortfall(dtype)
            product -= np.multiply.outer(block @ shortfall, shortfall)
        return product

    return multiply
