import json

import numpy as np
import pytest
from scipy.linalg import expm
from scipy.optimize import linear_sum_assignment

from scalable_fa.algebra.rotation import methods
from scalable_fa.algebra.rotation.methods import find_rotation

ROTATIONS = ["varimax", "quartimax", "promax", "oblimin"]


def rotated(loadings, method):
    matrix, converged = find_rotation(loadings, method)
    assert converged
    np.testing.assert_allclose(np.diag(np.linalg.inv(matrix.T @ matrix)), 1, atol=1e-9)
    return loadings @ matrix


def distance(found, expected):
    """The largest difference once columns are matched in order and sign."""
    expected = np.asarray(expected)
    costs = np.minimum(*(np.abs(found[:, :, None] + s * expected[:, None]).max(axis=0) for s in (1, -1)))
    return costs[linear_sum_assignment(costs)].max()


def simple_structure(n_features, n_factors):
    sizes = np.random.default_rng(0).uniform(0.4, 0.9, (n_features, 1))
    return sizes * np.eye(n_factors)[np.arange(n_features) % n_factors]


def scrambled(loadings, seed=1):
    size = loadings.shape[1]
    return loadings @ np.linalg.qr(np.random.default_rng(seed).standard_normal((size, size)))[0]


def untidy(n_features=30, n_factors=4):
    noise = np.random.default_rng(2).standard_normal((n_features, n_factors))
    return scrambled(simple_structure(n_features, n_factors) + 0.15 * noise)


def criterion(method, loadings, matrix):
    squares = (loadings / np.linalg.norm(loadings, axis=1, keepdims=True) @ matrix) ** 2
    return {
        "varimax": -squares.var(axis=0).sum(),
        "quartimax": -np.sum(squares**2),
        "oblimin": np.triu(squares.T @ squares, 1).sum(),
    }[method]


@pytest.mark.parametrize("name", ["harman74_4", "ability_2", "harman23_2", "harman23_3", "bfi_5"])
def test_agrees_with_r(shared, name):
    case = json.loads((shared / "fa" / "factanal_reference.json").read_text())["cases"][name]
    loadings = np.array(case["tight"]["loadings_unrotated"])
    assert distance(rotated(loadings, "varimax"), case["tight"]["loadings_varimax_eps_1e_14_unsorted"]) < 1e-5
    # R's promax starts from a varimax that has stopped early.
    assert distance(rotated(loadings, "promax"), case["loadings_promax"]) < 0.02


@pytest.mark.parametrize("method", ROTATIONS)
@pytest.mark.parametrize("shape", [(6, 2), (40, 8), (30_000, 3)])
def test_recovers_simple_structure(method, shape):
    truth = simple_structure(*shape)
    assert distance(rotated(scrambled(truth), method), truth) < 1e-9


def test_oblimin_recovers_correlated_factors():
    truth = simple_structure(20, 4)
    loadings = scrambled(truth @ np.linalg.cholesky(0.5 + 0.5 * np.eye(4)))
    assert distance(rotated(loadings, "oblimin"), truth) < 1e-9


@pytest.mark.parametrize("method", ROTATIONS)
def test_finds_a_factor_that_few_of_many_features_load_on(method):
    truth = np.pad(simple_structure(20_000, 2), [(0, 3), (0, 1)])
    truth[-3:, 2] = 0.8
    assert distance(rotated(scrambled(truth), method), truth) < 1e-6


@pytest.mark.parametrize("method", ["varimax", "quartimax", "oblimin"])
def test_no_nearby_rotation_is_better(method):
    loadings = untidy()
    matrix, _ = find_rotation(loadings, method)
    for nudge in 1e-5 * np.random.default_rng(0).standard_normal((20, 4, 4)):
        nearby = matrix @ expm(nudge if method == "oblimin" else nudge - nudge.T)
        nearby *= np.sqrt(np.diag(np.linalg.inv(nearby.T @ nearby)))
        assert criterion(method, loadings, nearby) > criterion(method, loadings, matrix)


@pytest.mark.parametrize("method", ROTATIONS)
def test_leaves_a_stationary_start(method):
    loadings = np.array([[0.5, 0.5], [0.5, -0.5]] * 3)
    assert distance(rotated(loadings, method), np.tile(np.eye(2), (3, 1)) * np.sqrt(0.5)) < 1e-9


@pytest.mark.parametrize("method", ROTATIONS)
def test_is_repeatable_and_ignores_orientation_and_scale(method):
    expected = rotated(untidy(), method)
    np.testing.assert_array_equal(rotated(untidy(), method), expected)
    assert distance(rotated(scrambled(untidy()) * 1e-100, method) * 1e100, expected) < 1e-9


@pytest.mark.parametrize("method", ROTATIONS)
def test_empty_rows_and_columns_have_no_say(method):
    expected = np.pad(rotated(untidy(), method), [(0, 2), (1, 0)])
    padded = np.pad(untidy(), [(0, 2), (1, 0)])
    assert distance(rotated(padded, method), expected) < 1e-9
    padded[-1] = np.nan
    assert distance(rotated(padded, method)[:-1], expected[:-1]) < 1e-9


@pytest.mark.parametrize("method", ROTATIONS)
def test_nothing_to_rotate(method):
    for loadings in (np.ones((5, 1)), np.zeros((5, 3)), np.ones((5, 1)) * [0, 1]):
        assert distance(rotated(loadings, method), loadings) < 1e-12


@pytest.mark.parametrize("method", ROTATIONS)
def test_converges_when_the_factors_differ_greatly_in_strength(method):
    rotated(np.random.default_rng(0).standard_normal((200, 10)) * 0.55 ** np.arange(10), method)


def test_says_when_it_stops_short(monkeypatch):
    monkeypatch.setattr(methods, "TIGHT", methods.TIGHT._replace(iterations=1))
    assert not find_rotation(untidy(), "promax")[1]


def test_an_unknown_method_lists_the_valid_ones():
    with pytest.raises(ValueError, match="'varimax', 'quartimax', 'promax', 'oblimin'"):
        find_rotation(untidy(), "equamax")
