import numpy as np
import pytest
from numpy.testing import assert_allclose

from scalable_fa.algebra.kernels import kalman
from scalable_fa.algebra.latent.autoregression import StateSpace, stable

pytest.importorskip("numba")
pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("order", "count", "length"), [(1, 1, 1), (1, 4, 30), (3, 2, 17)])
def test_the_compiled_recursions_equal_their_twins(order, count, length):
    rng = np.random.default_rng(length)
    space = StateSpace.of(0.9 * stable(rng.normal(size=(order, count, count))))
    roots = rng.normal(size=(length, count, count)) * rng.choice([0, 0.1, 30], (length, 1, 1))
    terms = (space.transition, space.noise, roots @ roots.mT, (roots @ rng.normal(size=(length, count, 1)))[..., 0])
    size = order * count
    before, after = (rng.normal(size=size), space.stationary), (rng.normal(size=size), space.stationary)
    calls = [(kalman.condense, terms), *((kalman.smooth, (*terms, before, after, back)) for back in (False, True))]
    for kernel, arguments in calls:
        for plain, fast in zip(kernel(*arguments), kernel(*arguments, compiled=True), strict=True):
            assert_allclose(fast, plain, rtol=1e-7, atol=1e-8)
