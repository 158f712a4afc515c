"""Planted data, the command as a process, and the comparison of two fits."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import yaml
import zarr

ROOT = Path(__file__).resolve().parents[2]
CONFIGS = ROOT / "cluster_configs"
COMMAND = [sys.executable, "-m", "scalable_fa"]


def planted(rows=1200, width=12, gaps=0.0):
    """Three Laplace sources of distinct strength, with noise."""
    generator = np.random.default_rng(0)
    loadings = generator.normal(size=(3, width)) * [[3], [2], [1.2]]
    values = generator.laplace(size=(rows, 3)) @ loadings + generator.normal(5, 0.6, (rows, width))
    return np.where(generator.random(values.shape) < gaps, np.nan, values)


def stored(path, values, chunks=(200, -1)):
    chunks = tuple(size if chunk < 0 else chunk for chunk, size in zip(chunks, values.shape, strict=True))
    zarr.create_array(str(path), data=values, chunks=chunks)
    return str(path)


def assert_same(found, expected, tolerance=1e-6):
    for name in ("mean_", "components_", "noise_variance_"):
        if hasattr(expected, name):
            np.testing.assert_allclose(getattr(found, name), getattr(expected, name), tolerance, tolerance)


def command(*arguments, **environment):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=240,
    )


def edited(name, folder, changes):
    """A copy of a shipped configuration, with some dotted keys changed."""
    settings = yaml.safe_load((CONFIGS / name).read_text())
    for dotted, value in changes.items():
        *sections, key = dotted.split(".")
        place = settings
        for section in sections:
            place = place.setdefault(section, {})
        place[key] = value
    (copy := folder / Path(name).name).write_text(yaml.safe_dump(settings))
    return str(copy)


@contextmanager
def reserved_port():
    """A loopback port that nothing else can take, and that refuses connections."""
    with socket.socket() as holder:
        holder.bind(("127.0.0.1", 0))
        yield holder.getsockname()[1]


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)


def require(present, reason):
    """Skip, unless CI has installed the service and so counts on the tests."""
    if not present:
        (pytest.fail if os.environ.get("SCALABLE_FA_REQUIRE_SERVICES") else pytest.skip)(reason)
