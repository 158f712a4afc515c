"""How far an answer is from the reference. Each function returns the measure's name and its value."""

import numpy as np

Error = tuple[str, float]

SINGULAR_VALUES = "singular values"
APPROXIMATE = "approximate singular values"
NOISE = "noise variances"
AMARI = "Amari distance"
FILLED = "filled values"
LIKELIHOOD = "log-likelihood gain"
DIGITS = {FILLED: 5, "contrast": 7, "held-out log-likelihood": 6}  # in which contenders differ, if not the first two


def singular_values(found: np.ndarray, reference: dict) -> Error:
    """The largest relative error."""
    return SINGULAR_VALUES, float(np.abs(found / reference["singular_values"] - 1).max())


def singular_values_of_chosen(found: np.ndarray, reference: dict) -> Error:
    """The same, of only the chosen features."""
    return singular_values(found, {"singular_values": reference["chosen_singular_values"]})


def noise_variances(found: np.ndarray, reference: dict) -> Error:
    """The largest relative error against scikit-learn; on wide data, the typical one against the truth."""
    if "fitted_noise" in reference:
        return NOISE, float(np.abs(found / reference["fitted_noise"] - 1).max())
    return "noise against planted", float(np.sqrt(np.mean((found / reference["planted_noise"] - 1) ** 2)))


def amari(unmixing: np.ndarray, reference: dict) -> Error:
    """From 0, when the planted sources come back up to order and scale, to 1."""
    gains = np.abs(unmixing @ reference["mixing"])
    leakage = sum((gains.sum(axis) / gains.max(axis) - 1).sum() for axis in (0, 1))
    return AMARI, float(leakage / (2 * len(gains) * (len(gains) - 1)))


def subspace(components: np.ndarray, reference: dict) -> Error:
    """The sine of the largest angle to the principal subspace of the complete data."""
    basis, axes = np.linalg.qr(components.T).Q, reference["axes"]
    return "subspace angle", float(np.linalg.norm(basis - axes.T @ (axes @ basis), ord=2))


def log_likelihood(found: float, reference: dict) -> Error:
    """Mean log-likelihood a row, minus that of the planted parameters."""
    return LIKELIHOOD, float(found - reference["log_likelihood"])


def filled_values(found: np.ndarray, reference: dict) -> Error:
    """The root mean square error under the clouds, on the days that are judged."""
    hidden = reference["hidden"]
    return FILLED, float(np.sqrt(np.nanmean((found.reshape(hidden.shape) - hidden) ** 2, dtype=np.float64)))


def approximate_singular_values(found: np.ndarray, reference: dict) -> tuple[str, float]:
    """The same error as `singular_values`, of an answer that says that it is approximate."""
    return APPROXIMATE, singular_values(np.sort(found)[::-1], reference)[1]
