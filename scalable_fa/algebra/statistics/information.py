"""Fisher's information about the parameters of a factor model: its loadings (D, L) row by row, then its noise (D).

For rows that observe the same features, let P be the inverse covariance of those, with zeros for the others, and
z = P (x - mean). If they have the weight n, and Q = sum(z z') - n P / 2, the information between two parameters that
change the covariance by A and B is tr(A P B Q), plus a term for the covariance's own curvature. Expected, Q = n P / 2.
"""

from __future__ import annotations

import numpy as np

from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.moments.moments import Sums
from scalable_fa.algebra.rows.panel import Panel, Scaling
from scalable_fa.algebra.types import Array

BATCH_ENTRIES = 2**18  # of the rows' D x D matrices that are held at once


def expected_information(model: Factors, weight: float) -> Array:
    """That of complete rows of this weight."""
    precision = _precisions(model, np.ones(model.noise.shape))
    return _among_covariance_parameters(model.loadings[0], precision, weight / 2 * precision)


def observed_information(model: Factors, scaling: Scaling, panel: Panel) -> Sums:
    """The kernel of a sweep: the negated Hessian of the log-likelihood. The means (D) follow the other parameters."""
    width, count = model.loadings[0].shape
    total = np.zeros((width * (count + 2),) * 2)
    for rows in scaling.rows(panel.weighted())[0].split():
        centred = rows.values - model.means[0]
        if rows.observed is None:
            precision = _precisions(model, np.ones((1, width)))
            slopes = centred @ precision[0]
            weighted = slopes.T * rows.weights
            sums = (rows.weights.sum(keepdims=True), weighted.sum(axis=1)[None], (weighted @ slopes)[None])
            total += _of_groups(model.loadings[0], precision, *sums)
            continue
        step = max(count**2, BATCH_ENTRIES // width**2, 1)  # enough rows to outweigh adding up their information
        for start in range(0, len(rows), step):
            some = slice(start, start + step)
            precisions = _precisions(model, rows.mask[some])
            slopes = np.einsum("nij,nj->ni", precisions, centred[some])
            weighted = slopes * rows.weights[some, None]
            squares = weighted[:, :, None] * slopes[:, None]
            total += _of_groups(model.loadings[0], precisions, rows.weights[some], weighted, squares)
    return Sums((total,))


def sandwich_sums(model: Factors, scaling: Scaling, counts: bool, panel: Panel) -> Sums:
    """The kernel of a sweep: `observed_information`, and the `score_scatter` of the same parameters."""
    loadings = model.loadings[0]
    width, count = loadings.shape
    scatter = np.zeros((width * (count + 2),) * 2)
    for rows in scaling.rows(panel.weighted())[0].split():
        step = max(len(scatter) // 4, BATCH_ENTRIES // len(scatter))
        for start in range(0, len(rows), step):
            some = rows.take(slice(start, start + step))
            scores = _scores(model, some.values, np.ones((1, width)) if some.observed is None else some.mask)
            scatter += score_scatter(scores, some.weights, counts)
    return Sums((*observed_information(model, scaling, panel).terms, scatter))


def score_scatter(scores: Array, weights: Array, counts: bool) -> Array:
    """The variance of the weighted sum of the rows' scores. Weights are `counts` of independent rows, or factors."""
    weighted = scores * (np.sqrt(weights) if counts else weights)[:, None]
    return weighted.T @ weighted


def without_means(information: Array, width: int, matrix: Array | None = None) -> Array:
    """The information about the other parameters, where the last `width`, the means, are estimated too.

    Given the scatter of all the scores as `matrix`, it gives that of the others, less the part that the means take.
    """
    matrix = information if matrix is None else matrix
    shares = np.linalg.solve(information[-width:, -width:], information[-width:, :-width])
    rows = matrix[:-width] - shares.T @ matrix[-width:]
    return rows[:, :-width] - rows[:, -width:] @ shares


def _scores(model: Factors, values: Array, masks: Array) -> Array:
    """Each row's gradient of its log-likelihood: z z' W - P W, the diagonal of (z z' - P) / 2, and z.

    There is a mask of observed features for each row, or one for all.
    """
    loadings = model.loadings[0]
    inverse_noise = masks / model.noise[0]
    weighted = inverse_noise[:, :, None] * loadings
    p_loadings = weighted @ np.linalg.inv(np.eye(model.count) + loadings.T @ weighted)
    centred = values - model.means[0]
    factors = (centred[:, None] @ p_loadings)[:, 0]
    slopes = (centred - factors @ loadings.T) * inverse_noise
    of_loadings = slopes[:, :, None] * factors[:, None] - p_loadings
    of_noise = (slopes**2 - inverse_noise + (p_loadings * weighted).sum(axis=2)) / 2
    return np.c_[of_loadings.reshape(len(values), -1), of_noise, slopes]


def _precisions(model: Factors, masks: Array) -> Array:
    """P (n, D, D) for each mask of observed features, by Woodbury's identity."""
    loadings = model.loadings[0]
    inverse_noise = masks / model.noise[0]
    weighted = inverse_noise[:, :, None] * loadings
    precisions = -weighted @ np.linalg.solve(np.eye(model.count) + loadings.T @ weighted, weighted.mT)
    diagonal = np.arange(len(loadings))
    precisions[:, diagonal, diagonal] += inverse_noise
    return precisions


def _of_groups(loadings: Array, precisions: Array, weights: Array, slopes: Array, squares: Array) -> Array:
    """The observed information of groups of rows, from each one's P, its weight, and its sums of z and z z'."""
    width, count = loadings.shape
    weighted = weights[:, None, None] * precisions
    information = _among_covariance_parameters(loadings, precisions, squares - weighted / 2)
    information[: loadings.size, : loadings.size] += np.kron((weighted - squares).sum(axis=0), np.eye(count))
    with_loadings = _summed("ij,r->jir", precisions, slopes @ loadings)
    with_loadings = with_loadings + _summed("jr,i->jir", precisions @ loadings, slopes)
    across = np.hstack([with_loadings.reshape(width, -1), np.einsum("nji,ni->ji", precisions, slopes)])
    return np.block([[information, across.T], [across, weighted.sum(axis=0)]])


def _among_covariance_parameters(loadings: Array, p: Array, q: Array) -> Array:
    """The sum over groups of tr(A P B Q). Loading (i, r) changes the covariance by e w' + w e', w being column r."""
    p_loadings = p @ loadings
    q_loadings = q @ loadings
    both = _summed("ij,rs->irjs", p, loadings.T @ q_loadings) + _summed("ij,rs->irjs", q, loadings.T @ p_loadings)
    crossed = _summed("is,jr->irjs", p_loadings, q_loadings).reshape(loadings.size, -1)
    among_loadings = both.reshape(loadings.size, -1) + crossed + crossed.T
    # For each feature j, a product over the groups. P and Q are symmetric.
    with_noise = p.transpose(1, 2, 0) @ q_loadings.swapaxes(0, 1) + q.transpose(1, 2, 0) @ p_loadings.swapaxes(0, 1)
    with_noise = with_noise.reshape(len(loadings), -1)
    return np.block([[among_loadings, with_noise.T], [with_noise, np.einsum("nij,nij->ij", p, q)]])


def _summed(subscripts: str, first: Array, second: Array) -> Array:
    """The outer products of two arrays, summed along their first axes and arranged as `subscripts` says."""
    return np.einsum(subscripts.replace(",", ""), np.tensordot(first, second, (0, 0)))
