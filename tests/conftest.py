from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

SHARED = Path(__file__).resolve().parents[2] / "shared" / "data"


@pytest.fixture(scope="session")
def shared():
    """The folder of real data with reference answers."""
    if not SHARED.is_dir():
        pytest.skip("the real data sets are not beside this checkout, in ../shared/data")
    return SHARED
