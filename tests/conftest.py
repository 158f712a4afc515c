import os
from pathlib import Path

import dask
import pytest
from hypothesis import HealthCheck, settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the tests already run one process a core

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=15,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared():
    """The folder of real data with reference answers."""
    if not SHARED.is_dir():
        pytest.skip("the real data sets are not beside this checkout, in ../shared/data")
    return SHARED


@pytest.fixture
def small_blocks():
    """Make the engine cut even small data into many blocks and panels, as it does large data."""
    from scalable_fa.engine.budget import schedule

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(schedule, "BLOCK_BYTES", 1)
        patch.setattr(schedule.Needs, "panel_rows", property(lambda needs: 57))
        yield


@pytest.fixture(params=[False, pytest.param(True, marks=pytest.mark.slow)], ids=["numpy", "compiled"])
def compiled(request):
    """Run a test with the kernels in NumPy, and again with their compiled twins, however small its input is."""
    if request.param:
        pytest.importorskip("numba")
    with dask.config.set({"scalable_fa.compiled": request.param}):
        yield request.param
