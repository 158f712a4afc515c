"""A scheduler, two workers and a user, each host a network namespace of its own, talking TLS.

The namespaces have no route to anywhere else. Making them needs root, so these run only when asked: see `.ci/services`.
"""

import os
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest

import scalable_fa as sfa
from tests.operations.cluster.support import COMMAND, ROOT, assert_same, planted, require, stored, until

ADDRESSES = {"head": "192.0.2.1", "first": "192.0.2.2", "second": "192.0.2.3"}
SCHEDULER = "tls://192.0.2.1:8786"
MODELS = {
    **{f"pca-{name}": sfa.PCA(3, solver=name) for name in ("covariance", "tsqr", "gram", "krylov", "em")},
    **{f"ppca-{name}": sfa.PPCA(3, solver=name) for name in ("closed_form", "em")},
    **{f"fa-{name}": sfa.FactorAnalysis(3, solver=name, tol=1e-2) for name in ("profile", "em")},
    "mixture": sfa.MixtureOfFactorAnalyzers(2, 3, n_init=1, tol=1e-2),
    "ica": sfa.ICA(3),
}


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True)


class Site:
    """Three hosts on one bridge. The second worker sees an empty folder where the others have `private`."""

    def __init__(self, folder, stack):
        self.folder = folder
        self.stack = stack
        self.private = folder / "private"
        self.private.mkdir()
        self.spaces = {host: f"scalable-fa-{os.getpid()}-{host}" for host in ADDRESSES}
        self.environment = os.environ | self._tls() | {"PYTHONPATH": str(ROOT)}
        self._wire()
        self.start("head", *self._dask("scheduler"), "--host", ADDRESSES["head"], "--protocol", "tls")
        self.start("first", *self._worker("first"))
        hidden = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && exec "$@"', self.private]
        self.start("second", *hidden, *self._worker("second"))
        self.await_workers()

    def _tls(self):
        key, certificate = self.folder / "key.pem", self.folder / "certificate.pem"
        request = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tests", "-days", "1"]
        subprocess.run([*request, "-keyout", key, "-out", certificate], check=True, capture_output=True)
        settings = {"COMM__REQUIRE_ENCRYPTION": "True", "COMM__TLS__CA_FILE": certificate}
        for role in ("SCHEDULER", "WORKER", "CLIENT"):
            settings |= {f"COMM__TLS__{role}__KEY": key, f"COMM__TLS__{role}__CERT": certificate}
        settings |= {"SCHEDULER__WORKER_TTL": "8s", "COMM__TIMEOUTS__TCP": "11s", "COMM__TIMEOUTS__CONNECT": "15s"}
        return {f"DASK_DISTRIBUTED__{name}": str(value) for name, value in settings.items()}

    def _wire(self):
        for space in self.spaces.values():
            ip("netns", "add", space)
            self.stack.callback(ip, "netns", "delete", space)
            ip("-n", space, "link", "set", "lo", "up")
        head = self.spaces["head"]
        ip("-n", head, "link", "add", "wire", "type", "bridge")
        for host in ("first", "second"):
            ip("-n", head, "link", "add", host, "type", "veth", "peer", "name", "wire", "netns", self.spaces[host])
            ip("-n", head, "link", "set", host, "master", "wire", "up")
        for host, space in self.spaces.items():
            ip("-n", space, "address", "add", f"{ADDRESSES[host]}/24", "dev", "wire")
            ip("-n", space, "link", "set", "wire", "up")

    def _dask(self, role):
        return [sys.executable, "-m", f"distributed.cli.dask_{role}", "--dashboard-address", "127.0.0.1:0"]

    def _worker(self, host):
        options = ["--host", ADDRESSES[host], "--nthreads", 1, "--memory-limit", "2GiB", "--no-nanny"]
        return [*self._dask("worker"), SCHEDULER, *options, "--local-directory", self.folder / host]

    def _on(self, host, command):
        return ["ip", "netns", "exec", self.spaces[host], *map(str, command)]

    def start(self, host, *command, log="log"):
        stream = self.stack.enter_context((self.folder / log).open("a"))
        process = subprocess.Popen(self._on(host, command), env=self.environment, stdout=stream, stderr=stream)
        self.stack.callback(process.wait)
        self.stack.callback(process.kill)
        return process

    def run(self, *command):
        """A user's command, on the head."""
        return subprocess.run(
            self._on("head", command), env=self.environment, capture_output=True, text=True, timeout=240
        )

    def python(self, function, *arguments):
        """One of this module's functions, with a client."""
        call = f"{function.__name__}(client, *{tuple(map(str, arguments))})"
        client = f"distributed.Client('{SCHEDULER}', timeout=60)"
        code = f"import distributed\nfrom {__name__} import *\nwith {client} as client: {call}"
        done = self.run(sys.executable, "-c", code)
        assert done.returncode == 0, done.stderr

    def await_workers(self):
        self.python(both_workers_are_there)


def both_workers_are_there(client):
    client.wait_for_workers(2, 90)
    assert sorted(address.rpartition(":")[0] for address in client.nthreads()) == ["tls://192.0.2.2", "tls://192.0.2.3"]


def fit_everything(client, folder):
    for name, model in MODELS.items():
        model.fit(f"{folder}/data.zarr").save(f"{folder}/{name}.zarr")
    gappy = sfa.FactorAnalysis(3, tol=1e-4).fit(f"{folder}/gappy.zarr")
    gappy.save(f"{folder}/with-gaps.zarr")
    for suffix in ("zarr", "nc"):
        sfa.write(gappy.impute(f"{folder}/gappy.zarr"), f"{folder}/filled.{suffix}")
    assert all(client.run(lambda dask_worker: dask_worker.state.executed_count).values())


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    wanted = os.environ.get("SCALABLE_FA_TEST_HOSTS") and shutil.which("ip") and shutil.which("openssl")
    require(wanted, "needs root, ip, openssl and SCALABLE_FA_TEST_HOSTS=1; see docs/clusters.md")
    with ExitStack() as stack:
        yield Site(tmp_path_factory.mktemp("site"), stack)


def test_every_solver_and_a_write(site, tmp_path):
    stored(tmp_path / "data.zarr", planted())
    stored(tmp_path / "gappy.zarr", planted(gaps=0.05))
    site.python(fit_everything, tmp_path)
    for name, model in MODELS.items():
        assert_same(sfa.load(tmp_path / f"{name}.zarr"), model.fit(tmp_path / "data.zarr"), 1e-5)
    gappy = sfa.load(tmp_path / "with-gaps.zarr")
    assert_same(gappy, sfa.FactorAnalysis(3, tol=1e-4).fit(planted(gaps=0.05)), 1e-5)
    np.testing.assert_allclose(sfa.open_data(tmp_path / "filled.zarr"), gappy.impute(planted(gaps=0.05)))
    np.testing.assert_allclose(sfa.open_data(tmp_path / "filled.nc")["values"], gappy.impute(planted(gaps=0.05)))


def test_a_worker_that_cannot_see_the_store_or_the_output_is_an_error(site, tmp_path):
    options = ["--model", "pca", "-k", 3, "-o", tmp_path / "model.zarr", "--cluster", SCHEDULER]
    done = site.run(*COMMAND, "fit", stored(site.private / "data.zarr", planted(), (50, -1)), *options)
    assert done.returncode == 2 and "every worker must see it" in done.stderr, done.stderr
    assert not (tmp_path / "model.zarr").exists()
    sfa.PCA(3).fit(planted()).save(tmp_path / "model.zarr")
    data, scores = stored(tmp_path / "data.zarr", planted(), (50, -1)), site.private / "scores.zarr"
    done = site.run(*COMMAND, "transform", tmp_path / "model.zarr", data, "-o", scores, "--cluster", SCHEDULER)
    assert done.returncode == 1 and "every worker must see the output" in done.stderr, done.stderr
    assert not scores.exists()


def test_a_link_that_is_cut_during_a_fit_changes_nothing(site, tmp_path):
    values = planted(6000, gaps=0.3)
    options = ["--model", "fa", "-k", 3, "--tol", 0, "--max-iter", 60, "--n-init", 1, "-o", tmp_path / "model.zarr"]
    fit = [*COMMAND, "fit", stored(tmp_path / "data.zarr", values, (300, -1)), *options, "--cluster", SCHEDULER]
    process = site.start("head", *fit, log="fit.log")
    log = Path(site.folder, "fit.log")
    until(lambda: "sweep" in log.read_text() or process.poll() is not None)
    ip("-n", site.spaces["head"], "link", "set", "second", "down")
    assert process.poll() is None, log.read_text()
    assert process.wait(200) in (0, 3), log.read_text()
    assert "Remove worker" in (site.folder / "log").read_text()
    assert_same(sfa.load(tmp_path / "model.zarr"), sfa.FactorAnalysis(3, tol=1e-13).fit(values), 1e-4)
