"""The test of a factor model on rows that are not normal.

The likelihood ratio is then a weighted sum of chi-squares. The weights follow from the information A and the scatter B
of the rows' scores under the unrestricted model. Its parameters are the lower triangle of the covariance, row by row,
and then the means. P, z and Q are as in `information`.

Yuan and Bentler (2000), Three likelihood-based methods for mean and covariance structure analysis with nonnormal
missing data, Sociol. Methodol. 30. Satorra and Bentler (1994), Corrections to test statistics and standard errors in
covariance structure analysis, in Latent Variables Analysis.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import scipy.linalg

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.latent.saturated import Normal
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.statistics.information import BATCH_ENTRIES, sandwich_sums, score_scatter
from scalable_fa.algebra.types import Array

FLAT = 1e-9  # an eigenvalue of the information, over the largest, along which the model does not change


class Correction(NamedTuple):
    """The statistic over `scale` is lavaan's scaled one. Over `divisor`, it is about a chi-square on `dof`."""

    scale: float
    divisor: float
    dof: float


def correction_sums(model: Factors, unrestricted: Normal, scaling: Scaling, counts: bool, panel: Panel) -> Sums:
    """The kernel of a sweep: `sandwich_sums`; and under the `unrestricted` fit, the sums of P [Q', z', 1], and B."""
    width = len(unrestricted.mean)
    first, second = np.tril_indices(width)
    pairs = len(first)
    products = np.zeros((pairs, pairs + width + 1))
    scatter = np.zeros((pairs + width,) * 2)
    step = max(pairs // 8, BATCH_ENTRIES // width**2)  # enough rows to outweigh adding up their sums
    for rows in scaling.rows(panel.weighted())[0].split():
        for start in range(0, len(rows), step):
            some = rows.take(slice(start, start + step))
            precisions = unrestricted.precision[None] if some.observed is None else _precisions(unrestricted, some.mask)
            slopes = (precisions @ (some.values - unrestricted.mean)[:, :, None])[:, :, 0]
            p = precisions[:, first, second]
            squares = slopes[:, first] * slopes[:, second]
            # Complete rows share one P, so they are summed before the product with it.
            weighted = some.weights[:, None] * np.c_[squares - p / 2, slopes, np.ones(len(some))]
            products += p.T @ (weighted.sum(axis=0, keepdims=True) if some.observed is None else weighted)
            scatter += score_scatter(np.c_[(squares - p) * _halves(width), slopes], some.weights, counts)
    return Sums((*sandwich_sums(model, scaling, counts, panel).terms, products, scatter))


def correction(model: Factors, held: Array, dof: int, sums: Sums) -> Correction:
    """From the `correction_sums` of all rows. The noise of the features that are `held` (D) lies on its bound."""
    own_information, own_scatter, products, scatter = sums.terms
    information = _information(products, len(held))
    free = np.r_[np.ones(model.loadings.size, bool), ~held, np.ones(len(held), bool)]
    among = np.ix_(free, free)
    slopes = _slopes(model.loadings[0])[:, free]
    weighted = np.linalg.solve(information, scatter)
    scale = (weighted.trace() - np.vdot(_inverse(own_information[among]), own_scatter[among])) / dof
    weighted -= slopes @ (_inverse(slopes.T @ information @ slopes) @ (slopes.T @ scatter))
    total = weighted.trace()
    total_square = np.einsum("ij,ji->", weighted, weighted)
    return Correction(float(scale if scale > 0 else total / dof), total_square / total, total**2 / total_square)


def _inverse(information: Array) -> Array:
    """A generalised inverse, since a rotation of the loadings changes nothing."""
    size = np.sqrt(np.abs(information.diagonal()))
    sizes = np.outer(size, size) + np.finfo(float).tiny
    return scipy.linalg.pinvh(information / sizes, rtol=FLAT) / sizes


def _halves(width: int) -> Array:
    """For each pair of features, 1; or 1/2 on the diagonal, where a parameter is in the covariance only once."""
    return 1 - np.eye(width)[np.tril_indices(width)] / 2


def _precisions(normal: Normal, masks: Array) -> Array:
    """P (n, D, D) for each mask of observed features."""
    both = masks[:, :, None] * masks[:, None]
    return np.linalg.inv(np.where(both, normal.covariance, np.eye(masks.shape[1]))) * both


def _information(products: Array, width: int) -> Array:
    """The observed information A of the unrestricted model, from the sums of P Q', P z' and P."""
    with_q, with_z, total = products[:, : len(products)], products[:, len(products) : -1], products[:, -1]
    first, second = np.tril_indices(width)
    place = np.zeros((width, width), int)
    place[first, second] = place[second, first] = np.arange(len(first))
    halves = _halves(width)
    both = with_q + with_q.T
    among = both[place[np.ix_(first, first)], place[np.ix_(second, second)]]
    among += both[place[np.ix_(first, second)], place[np.ix_(second, first)]]
    among *= np.outer(halves, halves)
    across = (with_z[place[first], second[:, None]] + with_z[place[second], first[:, None]]) * halves[:, None]
    return np.block([[among, across], [across.T, total[place]]])


def _slopes(loadings: Array) -> Array:
    """The derivatives of the unrestricted parameters by the factor model's."""
    width = len(loadings)
    first, second = np.tril_indices(width)
    unit = np.eye(width)
    by_loadings = unit[first, :, None] * loadings[second, None] + unit[second, :, None] * loadings[first, None]
    return scipy.linalg.block_diag(np.c_[by_loadings.reshape(len(first), -1), unit[first] * unit[second]], unit)
