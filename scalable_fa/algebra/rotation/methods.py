"""Rotations of factor loadings towards simple structure, or towards a target.

A rotation is an (L, L) matrix T: the rotated loadings are ``loadings @ T`` and the factor correlation is
``inv(T.T @ T)``.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from scalable_fa.algebra.rotation import criteria
from scalable_fa.algebra.rotation.criteria import Criterion, panels
from scalable_fa.algebra.rotation.descent import (
    OBLIQUE,
    ORTHOGONAL,
    ROUGH,
    TIGHT,
    Geometry,
    Optimum,
    descend,
    evaluate,
    inverse_transpose,
    nearest_orthogonal,
    unit_columns,
)
from scalable_fa.algebra.types import Array

PROMAX_POWER = 4
_SCREEN_ROWS = 2_000
_STEP = 1e-5  # of a numerical derivative
_FLAT = 1e-7  # a curvature, beside the greatest, below which a criterion does not fix its rotation


def _promax(loadings: Array, varimax: Array) -> Array:
    """The oblique least-squares fit to a power of the varimax loadings. Needs full column rank.

    As in R's `stats::promax`, Kaiser's normalisation applies to the varimax step and not to this one.
    Hendrickson and White (1964), Promax, British Journal of Statistical Psychology 17.
    """
    patterns = (panel @ varimax for panel in panels(loadings))
    moments = sum(pattern.T @ (np.sign(pattern) * np.abs(pattern) ** PROMAX_POWER) for pattern in patterns)
    fit = np.linalg.solve(loadings.T @ loadings, varimax @ moments)
    # The power leaves the columns of very different lengths, which the inverse should not have to bear.
    return inverse_transpose(unit_columns(inverse_transpose(unit_columns(fit))))


@dataclass(frozen=True)
class Method:
    """A kind of rotation: the least of a `criterion` within a `geometry`.

    Attributes
    ----------
    starts : how many are tried, against local optima
    scale_free : whether loadings of any overall size have the same best rotation
    general : how many factors stay in front, whatever their size
    final_step : a last step, from the loadings and the best rotation to an oblique one
    """

    criterion: Callable[[Array], Criterion]
    geometry: Geometry
    starts: int = 12
    scale_free: bool = True
    general: int = 0
    final_step: Callable[[Array, Array], Array] | None = None

    @property
    def oblique(self) -> bool:
        """Whether the factors may be correlated."""
        return self.geometry is OBLIQUE or self.final_step is not None

    def rotation(self, loadings: Array, axes: Array) -> Array:
        """The final rotation of some loadings, from the axes at which the criterion is least."""
        best = self.geometry.rotation(axes)
        return best if self.final_step is None else self.final_step(loadings, best)

    @property
    def needs_target(self) -> bool:
        return self.criterion is criteria.distance


ROTATIONS = {
    "varimax": Method(criteria.varimax, ORTHOGONAL),
    "quartimax": Method(criteria.quartimax, ORTHOGONAL),
    "promax": Method(criteria.varimax, ORTHOGONAL, final_step=_promax),
    "oblimin": Method(criteria.oblimin, OBLIQUE),
    "geomin": Method(criteria.geomin, OBLIQUE, starts=100, scale_free=False),
    "bifactor": Method(criteria.bifactor, ORTHOGONAL, starts=60, general=1),
    "target": Method(criteria.distance, OBLIQUE, starts=30, scale_free=False),
    "procrustes": Method(criteria.distance, ORTHOGONAL, starts=30, scale_free=False),
}


@dataclass(frozen=True)
class Aim:
    """What a rotation is to achieve.

    Attributes
    ----------
    name : a key of `ROTATIONS`
    normalize : whether every feature has the same say, whatever its communality, as Kaiser proposed
    target : (D, L), the wanted loadings, for a method that needs them
    """

    name: str
    normalize: bool = True
    target: Array | None = None

    @property
    def method(self) -> Method:
        if not isinstance(self.name, str) or self.name not in ROTATIONS:
            raise ValueError(f"Unknown rotation {self.name!r}; choose one of {', '.join(map(repr, ROTATIONS))}.")
        return ROTATIONS[self.name]

    def among(self, features: Array) -> "Aim":
        """The aim for some of the features."""
        return self if self.target is None else replace(self, target=self.target[features])

    def rows(self, loadings: Array) -> Array:
        """What the criterion is given: the loadings, weighted, with any target beside them."""
        rows = loadings if self.target is None else np.hstack([loadings, self.target])
        if not self.normalize:
            return rows
        lengths = np.sqrt(np.einsum("ij,ij->i", loadings, loadings))
        return rows / np.where(lengths > 0, lengths, 1.0)[:, None]


def find_rotation(loadings: Array, aim: Aim | str, start: Array | None = None) -> tuple[Array, bool]:
    """Find the best rotation of standardised loadings.

    Parameters
    ----------
    loadings : array of shape (D, L)
        Rows of zeros or of NaN have no say. Directions in which there are no loadings, such as a column of
        zeros, stay empty and uncorrelated with the rest.
    aim : Aim, or a key of `ROTATIONS`
    start : array of shape (L, L), optional
        A rotation from which to descend to the nearest optimum, in place of the random starts. It is passed over if
        the loadings lack a direction.

    Returns
    -------
    rotation : array of shape (L, L)
        The rotated loadings are ``loadings @ rotation``. Only a target or a general factor fixes their order or signs.
    converged : bool
    """
    aim = aim if isinstance(aim, Aim) else Aim(aim)
    method = aim.method
    loadings = np.asarray(loadings, dtype=np.float64)
    sizes = np.nan_to_num(np.abs(loadings).max(axis=1, initial=0.0))
    informative = sizes > 1e-12 * sizes.max(initial=0.0)  # Kaiser's normalisation would inflate rounding errors
    aim = aim.among(informative)
    rows = loadings[informative]
    if method.scale_free:
        rows /= sizes.max(initial=0.0)
    basis, rank = _principal_axes(rows)
    if method.needs_target and rank < len(basis):
        raise ValueError(f"Only {rank} of the {len(basis)} components have loadings. Fit {rank} to reach a target.")
    if rank < 2 and not method.needs_target:
        return (basis if 0 < rank < len(basis) else np.eye(len(basis))), True
    rows = rows @ basis[:, :rank]
    if start is None or rank < len(basis):
        optimum = _search(aim.rows(rows), method, rank)
    else:
        geometry = method.geometry
        axes = geometry.project(geometry.rotation(basis.T @ start))  # the map from axes to T is its own inverse
        optimum = descend(method.criterion(aim.rows(rows)), geometry, axes, TIGHT)
    rotation = method.rotation(rows, optimum.axes)
    return np.hstack([basis[:, :rank] @ rotation, basis[:, rank:]]), optimum.converged


def rotation_near(loadings: Array, aim: Aim) -> Callable[[Array], Array] | None:
    """The best rotation as a function of loadings that are close to these, right to first order.

    It is one Newton step from the optimum, and so keeps that one's order and signs. None if the optimum is not sharp.
    """
    method = aim.method
    geometry = method.geometry
    count = loadings.shape[1]
    if count == 1:
        return lambda _: np.eye(1)
    basis = _principal_axes(loadings)[0]
    unit = np.abs(loadings).max() if method.scale_free else 1.0

    def gradient(nearby: Array, axes: Array) -> Array:
        return evaluate(method.criterion(aim.rows(nearby @ basis / unit)), geometry, geometry.project(axes))[1].ravel()

    best = _search(aim.rows(loadings @ basis / unit), method, count).axes
    steps = _STEP * np.eye(count**2).reshape(-1, count, count)
    changes = [gradient(loadings, best + step) - gradient(loadings, best - step) for step in steps]
    curvature = np.transpose(changes) / (2 * _STEP)
    freedom = count * (count - 1) // (2 if geometry is ORTHOGONAL else 1)
    if np.linalg.matrix_rank(curvature, rtol=_FLAT) < freedom:
        return None
    left, values, right = np.linalg.svd(curvature)
    inverse = (right[:freedom].T / values[:freedom]) @ left[:, :freedom].T

    def rotation(nearby: Array) -> Array:
        axes = geometry.project(best - (inverse @ gradient(nearby, best)).reshape(count, count))
        return basis @ method.rotation(nearby @ basis, axes)

    return rotation


def _principal_axes(rows: Array) -> tuple[Array, int]:
    """An orthogonal basis, longest axis first, and how many of its axes the rows use."""
    squares, basis = np.linalg.eigh(rows.T @ rows)
    return basis[:, ::-1], int(np.sum(squares > 1e-13 * squares.max(initial=0.0)))


def _search(rows: Array, method: Method, count: int) -> Optimum:
    """Descend roughly from several starts on a sample of the rows, then finish the best on all of them."""
    rng = np.random.default_rng(0)
    geometry = method.geometry
    screen = method.criterion(_sample(rows, rng))
    criterion = method.criterion(rows)
    # The unrotated axes are not among the starts: in a symmetric problem they are a stationary point.
    starts = rng.standard_normal((method.starts, count, count))
    candidates = [descend(screen, geometry, nearest_orthogonal(start), ROUGH).axes for start in starts]
    if method.needs_target:  # a descent cannot change the signs or the order, so one start has those of the target
        loadings, target = np.hsplit(rows, 2)
        start = nearest_orthogonal(loadings.T @ np.nan_to_num(target))
        candidates.insert(0, descend(screen, geometry, start, ROUGH).axes)
    values = np.array([criterion(geometry.rotation(axes))[0] for axes in candidates])
    # The first of the equally good, so that rounding does not choose among them.
    best = candidates[int(np.argmax(values <= values.min() + 1e-9))]
    return descend(criterion, geometry, best, TIGHT)


def _sample(rows: Array, rng: np.random.Generator) -> Array:
    """A random sample of the rows, together with the row that loads most on each factor."""
    if len(rows) <= _SCREEN_ROWS:
        return rows
    # Chance alone could miss a factor that few features load on.
    extremes = [np.abs(column).argmax() for column in rows.T]
    return rows[np.union1d(rng.choice(len(rows), _SCREEN_ROWS, replace=False), extremes)]
