"""Stores behind a real HTTP server on loopback, which cannot list, is slow, and fails now and then."""

import http.server
import threading
import time
from collections import Counter
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.data import network

pytest.importorskip("aiohttp")
VALUES = np.random.default_rng(0).normal(size=(4096, 8)) * np.arange(1, 9)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        path = Path(server.root, self.path.lstrip("/"))
        server.asked[path] += 1
        server.flying.append(server.flying[-1] + 1)
        time.sleep(server.delay)
        server.flying.append(server.flying[-1] - 1)
        fault = server.fault(self.path, server.asked[path])
        if fault == "hang up":
            return
        if isinstance(fault, int) or not path.is_file():
            self.send_error(fault or (403 if path.is_dir() else 404))
            return
        body = path.read_bytes()
        first, _, last = self.headers.get("Range", "bytes=0-").removeprefix("bytes=").partition("-")
        body = body[int(first) : int(last or len(body)) + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[: len(body) // 2] if fault == "cut" else body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


class Server(http.server.ThreadingHTTPServer):
    request_queue_size = 128


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(network, "PAUSES", (0, 0, 0))
    with Server(("127.0.0.1", 0), Handler) as server:
        vars(server).update(root=tmp_path, asked=Counter(), flying=[0], delay=0, fault=lambda *_: None)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def assert_fits(url):
    assert_allclose(sfa.PCA(2).fit(url).singular_values_, sfa.PCA(2).fit(VALUES).singular_values_)


@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize("version", [2, 3])
def test_a_server_that_cannot_list(server, version):
    data = xr.Dataset({"v": (("time", "x"), VALUES)}).chunk(time=1024)
    data.to_zarr(server.root / "group.zarr", zarr_format=version, consolidated=True)
    data.to_zarr(server.root / "plain.zarr", zarr_format=version, consolidated=False)
    for name in ("group.zarr", "group.zarr/v", "plain.zarr/v"):
        assert_fits(f"{server.url}/{name}")
    with pytest.raises(ValueError, match="cannot be listed"):
        sfa.open_data(f"{server.url}/plain.zarr")
    with pytest.raises(FileNotFoundError):
        sfa.open_data(f"{server.url}/none.zarr")


def test_an_absent_chunk_is_warned_of_though_it_cannot_be_found_beforehand(server):
    zarr.create_array(server.root / "a.zarr", data=VALUES, chunks=(1024, 8))
    (server.root / "a.zarr/c/2/0").unlink()
    with pytest.warns(UserWarning, match="absent"):
        sfa.PCA(2).fit(f"{server.url}/a.zarr")


@pytest.mark.parametrize("fault", [503, "hang up", "cut"])
@pytest.mark.parametrize("rows", [512, 4096], ids=["small chunks", "large chunks"])
def test_a_network_error_is_retried_and_never_called_corruption(server, fault, rows):
    zarr.create_array(server.root / "a.zarr", data=VALUES, chunks=(rows, 8))
    server.fault = lambda _, count: fault if count % 3 == 1 else None
    assert_fits(f"{server.url}/a.zarr")
    server.fault = lambda path, _: fault if "/c/" in path else None
    with pytest.raises(ConnectionError, match="failed 4 times") as raised:
        assert_fits(f"{server.url}/a.zarr")
    assert "corrupt" not in str(raised.value)


@pytest.mark.parametrize("name", ["a.npy", "a.parquet"])
def test_reads_of_files_are_retried_too(server, name):
    if name == "a.npy":
        np.save(server.root / name, VALUES)
    else:
        pytest.importorskip("pyarrow")
        sfa.write(VALUES, server.root / name)
    data = sfa.open_data(f"{server.url}/{name}")
    server.asked.clear()
    server.fault = lambda _, count: 502 if count == 2 - (name == "a.npy") else None
    assert_fits(data)


@pytest.mark.parametrize("rows", [256, 4096], ids=["small chunks", "large chunks"])
def test_many_requests_are_in_flight(server, rows):
    zarr.create_array(server.root / "a.zarr", data=np.tile(VALUES, (12, 1)), chunks=(rows, 8))
    data = sfa.open_data(f"{server.url}/a.zarr")
    server.delay = 0.05
    with dask.config.set(num_workers=2):
        sfa.PCA(2).fit(data)
    assert max(server.flying) >= 8


def test_a_model_that_is_replaced_while_it_is_read_is_loaded_whole(server):
    path = server.root / "model.zarr"
    sfa.PCA(2).fit(VALUES).save(path)
    assert sfa.load(f"{server.url}/model.zarr").n_components_ == 2
    new = sfa.PCA(3, rotation="varimax").fit(2 * VALUES)
    server.asked.clear()
    server.fault = lambda key, count: new.save(path, True) if key.endswith("/mean/c/0") and count == 1 else None
    found = sfa.load(f"{server.url}/model.zarr")
    assert np.array_equal(found.components_, new.components_)
    assert np.array_equal(found.mean_, new.mean_)
