"""Sweeps that stand in for the covariance of the scaled rows, where it is too large to form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.operator import Thin, scaled_rows
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.engine.blocks import Blocks
from scalable_fa.solvers.first_pass.findings import FirstPass
from scalable_fa.solvers.plan.costs import product_needs


def streamed_product(first: FirstPass, blocks: Blocks, scaling: Scaling) -> Callable[[Array, bool], Array]:
    """The product of some rows with the covariance, in one sweep, and if asked in float32. Gaps count as the mean."""
    deviation = np.sqrt(first.features.variance[scaling.columns])

    def multiply(block: Array, float32: bool) -> Array:
        matrix = np.empty(block.shape[::-1], np.float32 if float32 else np.float64)
        np.multiply(block.T, scaling.gain[:, None], out=matrix)
        kernel = partial(_product, Thin(scaling, matrix, deviation))
        needs = product_needs(blocks.matrix.shape[1], len(block))
        (product,) = blocks.reduce(kernel, needs, "product with the covariance").terms
        return product * (scaling.gain / first.moments.weight)

    return multiply


def _product(thin: Thin, panel: AnyPanel) -> Sums:
    return Sums((thin.scatter_product(panel),))


def variance_outside(first: FirstPass, blocks: Blocks, scaling: Scaling, vectors: Array) -> float:
    """The variance of the scaled rows outside the span of orthonormal `vectors`, in one sweep in float64."""
    needs = replace(product_needs(blocks.matrix.shape[1], len(vectors)), thin=0)
    (squares,) = blocks.reduce(partial(_residual, scaling, vectors), needs, "residual").terms
    return float(squares) / first.moments.weight


def _residual(scaling: Scaling, vectors: Array, panel: AnyPanel) -> Sums:
    rows = scaled_rows(scaling, panel)
    residuals = (rows.values @ vectors.T) @ vectors
    residuals -= rows.values
    return Sums((np.asarray(rows.weights @ np.einsum("nd,nd->n", residuals, residuals)),))
