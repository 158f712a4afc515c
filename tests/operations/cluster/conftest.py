import os
from unittest import mock

import dask
import pytest


@pytest.fixture(scope="module", autouse=True)
def own_environment(tmp_path_factory):
    """Clusters write into the environment, and importing dask-jobqueue into Dask's config folder."""
    folder = str(tmp_path_factory.mktemp("dask-config"))
    with mock.patch.dict(os.environ, DASK_CONFIG=folder), mock.patch.object(dask.config, "PATH", folder):
        yield
