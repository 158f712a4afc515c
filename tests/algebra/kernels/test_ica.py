import numpy as np
import pytest
from numpy.testing import assert_allclose

from scalable_fa.algebra.kernels.ica import source_sums

pytestmark = pytest.mark.slow  # each loop takes a second or two to compile


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("rows", [0, 1, 37, 2501])
def test_source_sums_are_those_of_the_plain_formulas(rows, dtype, weighted, compiled):
    rng = np.random.default_rng(0)
    sources = (rng.standard_t(4, (5, rows)) * np.c_[[1, 1e6, 1e-4, 0, 1]]).astype(dtype)
    sources[4, -1:] = np.nan
    weights = rng.random(2 * rows).astype(dtype)[::2] if weighted else None
    found = source_sums(sources, np.tanh(sources), weights, compiled=compiled)

    exact = sources.astype(float)
    tanh = np.tanh(exact)
    with np.errstate(invalid="ignore"):
        log_cosh = np.logaddexp(exact, -exact) - np.log(2)
    terms = np.array([exact, exact**3, exact**4, tanh, tanh**2, tanh**3, tanh**2 * exact, log_cosh])
    each = weights if weighted else np.ones(rows)
    scale = (1 + np.abs(np.nan_to_num(terms))) @ each + 1
    assert_allclose(found / scale, terms @ each / scale, rtol=0, atol=20 * np.finfo(dtype).eps)
