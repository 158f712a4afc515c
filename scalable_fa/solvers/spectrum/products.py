"""Sweeps that stand in for the covariance of the scaled rows, where it is too large to form."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from scalable_fa.algebra.latent.em import Expectations, expect_from_covariance
from scalable_fa.algebra.latent.gaussian import EXPANDED_SIGNAL_TO, Factors
from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.compact import AnyPanel
from scalable_fa.algebra.rows.operator import Thin, scaled_rows
from scalable_fa.algebra.rows.panel import Scaling
from scalable_fa.algebra.types import Array
from scalable_fa.engine.blocks import Blocks
from scalable_fa.solvers.em.driver import streamed
from scalable_fa.solvers.passes import FirstPass, Passes
from scalable_fa.solvers.plan.costs import sketch_needs, survey_needs


def streamed_product(first: FirstPass, blocks: Blocks, scaling: Scaling) -> Callable[[Array, bool], Array]:
    """The product of some rows with the covariance, in one sweep, and if asked in float32. Gaps count as the mean."""
    deviation = np.sqrt(first.features.variance[scaling.columns])

    def multiply(block: Array, single: bool) -> Array:
        matrix = np.empty(block.shape[::-1], np.float32 if single else np.float64)
        np.multiply(block.T, scaling.gain[:, None], out=matrix)
        kernel = partial(_product, Thin(scaling, matrix, deviation))
        needs = sketch_needs(blocks.matrix.shape[1], len(block))
        (product,) = blocks.reduce(kernel, needs, "product with the covariance").terms
        return product * (scaling.gain / first.moments.weight)

    return multiply


def _product(thin: Thin, panel: AnyPanel) -> Sums:
    return Sums((thin.scatter_product(panel),))


def by_products(first: FirstPass, passes: Passes, scaling: Scaling) -> Callable[[Factors], Expectations]:
    """An E-step for one cluster of complete rows. It is one product with their covariance, so sparse rows stay so."""
    multiply = streamed_product(first, passes.blocks, scaling)
    by_rows = streamed(passes.blocks, scaling, gaps=False)

    @cache
    def variance() -> Array:
        if not passes.large_in_float32:
            return first.variance(scaling)
        # A small noise variance is the difference of this and what the products explain, so it needs all its digits.
        kernel = Survey(None, first.treatment.missing, first.treatment.weights == 0)
        moments = passes.blocks.reduce(kernel, survey_needs(None, passes.shape), "variances")
        return moments.squares[scaling.columns] * scaling.gain**2 / first.moments.weight

    def expect(model: Factors) -> Expectations:
        if replace(model).signal_to_noise > EXPANDED_SIGNAL_TO:
            return by_rows(model)
        return expect_from_covariance(
            replace(model), lambda rows: multiply(rows, False), variance(), first.moments.weight
        )

    return expect


def variance_outside(first: FirstPass, blocks: Blocks, scaling: Scaling, vectors: Array) -> float:
    """The variance of the scaled rows outside the span of orthonormal `vectors`, in one sweep in float64."""
    needs = replace(sketch_needs(blocks.matrix.shape[1], len(vectors)), thin=0)
    (squares,) = blocks.reduce(partial(_residual, scaling, vectors), needs, "residual").terms
    return float(squares) / first.moments.weight


def _residual(scaling: Scaling, vectors: Array, panel: AnyPanel) -> Sums:
    rows = scaled_rows(scaling, panel)
    residuals = (rows.values @ vectors.T) @ vectors
    residuals -= rows.values
    return Sums((np.asarray(rows.weights @ np.einsum("nd,nd->n", residuals, residuals)),))
