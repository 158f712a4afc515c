"""Who can connect to a cluster, without a batch system. `test_slurm.py` has the same for real jobs."""

import os
import re
import socket
import ssl
import struct
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import dask
import pytest
import yaml
from distributed import Security
from tornado.iostream import SSLIOStream

from scalable_fa.operations.cluster import connect
from scalable_fa.operations.cluster.security import PEM_SETTINGS, cluster_security, settings_with_files
from tests.operations.cluster.support import CONFIGS, assert_closed, edited, listening_hosts, reserved_port, until

ONE_WORKER = {"scalable_fa.cluster.workers": 1}


def own_certificate(folder):
    """The settings of a user who keeps a certificate and its key in one file."""
    made = Security.temporary()
    (path := folder / "own.pem").write_text(made.tls_client_key + made.tls_client_cert)
    return {key: str(path) for key in PEM_SETTINGS.values() if not key.endswith(".key")}


@pytest.mark.slow
def test_a_local_cluster_is_closed_by_default():
    with dask.config.set(ONE_WORKER), connect("local") as client:
        assert_closed(client)


@pytest.mark.slow
def test_a_file_may_give_its_own_certificate_or_ask_for_plain_tcp(tmp_path):
    with connect(edited("workstation.yaml", tmp_path, ONE_WORKER | own_certificate(tmp_path))) as client:
        assert client.scheduler.address.startswith("tls://")
        assert client.cluster.scheduler.security.tls_scheduler_cert == str(tmp_path / "own.pem")
    plain = {"distributed.comm.require-encryption": False}
    with connect(edited("workstation.yaml", tmp_path, ONE_WORKER | plain)) as client:
        assert client.scheduler.address.startswith("tcp://")


def test_each_run_has_a_new_certificate_even_beside_that_for_another_cluster(tmp_path):
    for_reaching = {key: path for key, path in own_certificate(tmp_path).items() if re.search("ca-file|client", key)}
    with dask.config.set(for_reaching):
        first, second = cluster_security(), cluster_security()
    assert first.tls_ca_file == first.tls_client_cert != second.tls_ca_file


@pytest.mark.parametrize("path", [None, "absent.pem", __file__], ids=["unset", "absent", "not PEM"])
def test_a_faulty_certificate_is_named(tmp_path, path):
    settings = own_certificate(tmp_path) | {"distributed.comm.tls.worker.cert": path}
    with dask.config.set(settings), pytest.raises(ValueError, match=r"under distributed\.comm\.tls\.worker"):
        cluster_security()


def test_a_key_in_the_settings_reaches_jobs_as_a_private_file_that_an_error_removes(tmp_path):
    security = Security.temporary()
    with pytest.raises(ZeroDivisionError), settings_with_files(security, tmp_path) as settings:
        key = Path(settings["distributed.comm.tls.worker.key"])
        assert key.read_text() == security.tls_worker_key and "BEGIN" not in str(settings)
        assert (key.stat().st_mode & 0o777, key.parent.stat().st_mode & 0o777) == (0o600, 0o700)
        raise ZeroDivisionError
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_the_kubernetes_commands_make_a_closed_cluster(tmp_path):
    made = Security.temporary()
    (tmp_path / "cert.pem").write_text(made.tls_client_cert)
    (tmp_path / "key.pem").write_text(made.tls_client_key)
    text = (CONFIGS / "kubernetes.yaml").read_text()
    exported = dict(re.findall(r"export (\w+)=(\S+)", text.replace("$PWD", str(tmp_path))))
    with reserved_port() as port, reserved_port() as dashboard:
        here = {"/tls/": f"{tmp_path}/", "scalable-fa-scheduler:8786": f"127.0.0.1:{port}", "8787": str(dashboard)}
    text = re.sub("|".join(here), lambda match: here[match[0]], text)
    pods = {role: part["spec"]["containers"][0] for role, part in yaml.safe_load(text)["spec"].items()}

    def start(role, *arguments):
        process = subprocess.Popen([sys.executable, "-m", *pods[role]["args"], "--host=127.0.0.1", *arguments])
        stack.callback(process.wait)
        stack.callback(process.terminate)

    with ExitStack() as stack:
        start("scheduler", f"--port={port}")
        start("worker")
        probe = [sys.executable, *pods["scheduler"]["readinessProbe"]["exec"]["command"][1:]]
        until(lambda: subprocess.run(probe, capture_output=True).returncode == 0)
        with (
            dask.config.set(dask.config.merge(dask.config.config, dask.config.collect_env(exported))),
            connect(f"tls://127.0.0.1:{port}") as client,
        ):
            assert_closed(client)
            assert listening_hosts(client, client.run_on_scheduler(os.getpid)) == {"127.0.0.1"}


def tls_connection():
    """Both ends of a TLS connection on loopback. The first does not block."""
    security = Security.temporary()
    serving = security.get_listen_args("scheduler")["ssl_context"]
    calling = security.get_connection_args("client")["ssl_context"]
    with socket.create_server(("127.0.0.1", 0)) as server, ThreadPoolExecutor(1) as pool:
        far = pool.submit(calling.wrap_socket, socket.create_connection(server.getsockname()))
        near = serving.wrap_socket(server.accept()[0], server_side=True)
        near.setblocking(False)
        return near, far.result()


def error_of_an_idle_connection_after_another_is_reset():
    idle, idle_peer = tls_connection()
    lost, lost_peer = tls_connection()
    lost_peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))  # closing resets it
    lost_peer.close()
    stream = SSLIOStream(lost)
    stream._ssl_accepting = False  # the handshake is over
    while not stream.closed():
        written = stream.write(b"more")
    assert written.exception()
    with idle, idle_peer, pytest.raises(OSError) as caught:
        idle.recv(1)
    return caught.type


@pytest.mark.slow
def test_a_reset_connection_leaves_the_others_open():
    with dask.config.set(ONE_WORKER), connect("local") as client:
        on_scheduler = client.run_on_scheduler(error_of_an_idle_connection_after_another_is_reset)
        [on_worker] = client.run(error_of_an_idle_connection_after_another_is_reset).values()
        client.restart()
        [on_later_worker] = client.run(error_of_an_idle_connection_after_another_is_reset).values()
    assert on_scheduler is on_worker is on_later_worker is ssl.SSLWantReadError
