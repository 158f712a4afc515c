"""Planted data, the command as a process, and the comparison of two fits."""

import os
import socket
import ssl
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil
import pytest
import yaml
import zarr
from distributed import Client, Security

ROOT = Path(__file__).resolve().parents[3]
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


def assert_closed(client):
    """The cluster that a test has started serves holders of its certificate, and no one else."""
    address = client.scheduler.address
    assert all(item.startswith("tls://127.0.0.1:") for item in (address, *client.nthreads()))
    with Client(address, security=client.security, set_as_default=False) as second:
        assert second.submit(abs, -1).result(30) == 1
    # These two trust the scheduler, so it is the scheduler that refuses.
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.check_hostname = False
    trusting.verify_mode = ssl.CERT_NONE
    another = Security.temporary()
    another.tls_ca_file = client.security.tls_ca_file
    strangers = [
        (address.replace("tls://", "tcp://"), Security()),
        (address, WithoutCertificate(trusting)),
        (address, another),
    ]
    for target, security in strangers:
        with pytest.raises(OSError):
            Client(target, security=security, timeout=0.5, set_as_default=False)


class WithoutCertificate(Security):
    """A client that speaks TLS and presents no certificate."""

    def __init__(self, context):
        super().__init__()
        self.context = context

    def get_connection_args(self, role):
        return {**super().get_connection_args(role), "ssl_context": self.context}


def listening_hosts(client, *others):
    """The addresses on which this process, the workers, their nannies and any other processes listen."""
    numbers = {os.getpid(), *others, *client.run(os.getpid).values(), *client.run(os.getppid).values()}
    sockets = [item for number in numbers for item in psutil.Process(number).net_connections()]
    return {item.laddr.ip for item in sockets if item.status == "LISTEN"}


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.05)


def require(present, reason):
    """Skip, unless CI has installed the service and so counts on the tests."""
    if not present:
        (pytest.fail if os.environ.get("SCALABLE_FA_REQUIRE_SERVICES") else pytest.skip)(reason)
