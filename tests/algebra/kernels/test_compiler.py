import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

pytest.importorskip("numba")

from scalable_fa.algebra.kernels.compiled.compiler import Loop

PRODUCT = """
import numpy as np
from scalable_fa.algebra.kernels.intake import shifted_columns
assert shifted_columns(np.eye(2), np.array([1]), np.ones(1), compiled=True).tolist() == [[-1], [0]]
"""


def run(script, **variables):
    environment = os.environ | {"NUMBA_DEBUG_CACHE": "1"} | {name: str(value) for name, value in variables.items()}
    return subprocess.run([sys.executable, "-c", script], env=environment, check=True, capture_output=True).stdout


@pytest.mark.slow
def test_code_is_cached_and_a_damaged_cache_is_passed_over(tmp_path):
    assert b"data saved" in run(PRODUCT, NUMBA_CACHE_DIR=tmp_path)
    assert b"data loaded" in run(PRODUCT, NUMBA_CACHE_DIR=tmp_path)
    (code,) = tmp_path.rglob("*.nbc")
    code.write_bytes(code.read_bytes()[:100])
    assert b"data loaded" not in run(PRODUCT, NUMBA_CACHE_DIR=tmp_path)


@pytest.mark.slow
def test_nowhere_to_write_the_cache():
    # Permissions do not stop root, so this takes away the means by which Numba tries a folder.
    refusing = "import tempfile\ndef refuse(**_): raise PermissionError\ntempfile.TemporaryFile = refuse\n"
    assert b"[cache]" not in run(refusing + PRODUCT)


@pytest.mark.slow
def test_numpy_serves_where_numba_cannot_be_imported():
    assert not run("import sys\nsys.modules['numba'] = None\n" + PRODUCT)


@pytest.mark.slow
def test_small_inputs_wait_for_no_compiler():
    script = """
import sys, numpy as np, scipy.sparse, scalable_fa as sfa
X = np.random.default_rng(0).laplace(size=(2000, 30))
gappy = np.where(X > 2, np.nan, X)
sfa.PCA(3, solver="krylov").fit(scipy.sparse.csr_array(X * (X > 1))).transform(X)
sfa.PCA(3, solver="gram").fit(X.T)
sfa.ICA(3).fit(X)
sfa.PPCA(3).fit(gappy).impute(gappy)
sfa.MixtureOfFactorAnalyzers(n_clusters=2, n_components=1).fit(X)
assert "scalable_fa.algebra.kernels.compiled.compiler" not in sys.modules
"""
    run(script)


@Loop
def spin(state, turns):
    """Hold `state[0]` at 1 for a while. The loop may read it, so that the compiler cannot leave that out."""
    state[0] = 1
    for _ in range(turns):
        state[1] = state[state[1]]
    state[0] = 2


def test_a_loop_lets_go_of_the_gil():
    state = np.zeros(2, int)
    thread = threading.Thread(target=spin, args=(state, 10**8))
    thread.start()
    seen = set()
    while thread.is_alive():
        seen.add(int(state[0]))
        time.sleep(0.001)
    assert 1 in seen
