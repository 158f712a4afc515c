"""Stores behind a real HTTP server on loopback, which cannot list, is slow, and fails now and then."""

import base64
import gc
import http.server
import pickle
import threading
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import dask
import numpy as np
import pytest
import xarray as xr
import zarr
from numpy.testing import assert_allclose
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.data import network
from scalable_fa.data.addresses import redacted, shown

pytest.importorskip("aiohttp")
VALUES = np.random.default_rng(0).normal(size=(4096, 8)) * np.arange(1, 9)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        name, _, query = self.path.partition("?")
        path = Path(server.root, name.lstrip("/"))
        server.credentials.add((query, self.headers.get("Authorization")))
        server.asked[path] += 1
        server.flying.append(server.flying[-1] + 1)
        time.sleep(server.delay)
        server.flying.append(server.flying[-1] - 1)
        fault = server.fault(self.path, server.asked[path])
        if fault == "hang up":
            return
        if isinstance(fault, str) and fault.startswith("/"):
            self.send_response(302)
            self.send_header("Location", fault)
            self.end_headers()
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
        server.credentials = set()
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


def test_an_absent_chunk_is_found_though_the_store_cannot_be_listed(server):
    zarr.create_array(server.root / "a.zarr", data=VALUES, chunks=(1024, 8))
    (server.root / "a.zarr/c/2/0").unlink()
    with pytest.raises(sfa.DoubtError, match="absent"):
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


SECRET = "hush"
FORMATS = ["a.zarr", "a.npy", "a.nc", "a.h5/v", "a.parquet"]


def put(server, name, values=VALUES[:200]):
    """Store some values in the format of a name."""
    path = server.root / name.partition("/")[0]
    for module in {".nc": ["h5py", "h5netcdf"], ".parquet": ["pyarrow"]}.get(path.suffix, []):
        pytest.importorskip(module)
    if path.suffix == ".npy":
        np.save(path, values)
    elif path.suffix == ".h5":
        with pytest.importorskip("h5py").File(path, "w") as file:
            file["v"] = values
    else:
        sfa.write(values, path)


@pytest.mark.parametrize("name", ["a.h5/v", "a.nc"])
def test_no_garbage_is_collected_while_h5py_waits_for_the_network(server, name):
    put(server, name, np.random.default_rng(0).normal(size=(20_000, 8)))
    lock = pytest.importorskip("h5py._objects").phil
    waits = []

    def note(*_):
        if lock.acquire(blocking=False):
            lock.release()
        else:
            waits.append(gc.isenabled())

    server.fault = note
    sfa.open_data(f"{server.url}/{name}").compute(scheduler="sync")
    assert waits and not any(waits)
    assert gc.isenabled()


@pytest.mark.parametrize(
    ("name", "fault"), [("a.npy", "hang up"), ("a.parquet", "cut"), ("a.h5/v", 503), ("a.nc", "cut")]
)
def test_any_one_request_may_fail(server, name, fault):
    put(server, name)
    assert_allclose(np.asarray(sfa.PCA(1).fit(f"{server.url}/{name}").mean_), VALUES[:200].mean(axis=0))
    for failing in range(1, max(server.asked.values()) + 1):
        server.asked.clear()
        server.fault = lambda _, count, failing=failing: fault if count == failing else None
        assert_allclose(np.asarray(sfa.PCA(1).fit(f"{server.url}/{name}").mean_), VALUES[:200].mean(axis=0))


def test_an_expired_signature_is_not_called_an_absent_file(server):
    server.fault = lambda *_: 403
    with pytest.raises(PermissionError, match="status 403"):
        sfa.open_data(signed(server, "a.npy"))


def signed(server, name):
    return f"{server.url.replace('://', f'://me:{SECRET}1@')}/{name}?{SECRET}2&sig={SECRET}3#{SECRET}4"


@pytest.mark.parametrize(("chain", "name"), [*(("", name) for name in FORMATS), ("simplecache::", "a.npy")])
def test_a_signed_address_is_read_and_leaves_no_trace(server, name, chain, caplog):
    put(server, name)
    caplog.set_level("DEBUG")
    data = sfa.open_data(chain + signed(server, name))
    model = sfa.PCA(2).fit(pickle.loads(pickle.dumps(data)), checkpoint=server.root / "progress")
    assert_allclose(model.singular_values_, sfa.PCA(2).fit(VALUES[:200]).singular_values_)
    password = base64.b64encode(f"me:{SECRET}1".encode()).decode()
    assert server.credentials == {(f"{SECRET}2&sig={SECRET}3", f"Basic {password}")}
    assert SECRET.encode() not in pickle.dumps(model)
    assert SECRET not in caplog.text + repr(data) + str(np.load(server.root / "progress/identity.npz")["outline"])


@pytest.mark.parametrize("fault", [400, 404, f"/again?{SECRET}5"])
@pytest.mark.parametrize("name", FORMATS)
def test_no_error_shows_a_private_part_of_an_address(server, name, fault, monkeypatch):
    monkeypatch.setattr(network, "PAUSES", ())
    put(server, name)
    data = sfa.open_data(signed(server, name))
    server.fault = lambda *_: fault
    for source in (data, signed(server, name)):
        try:
            with warnings.catch_warnings(record=True) as heard:
                sfa.PCA(2).fit(source)
        except Exception as raised:
            error = raised
            while error:
                assert SECRET not in repr(error) + "".join(traceback.format_exception_only(error))
                error = error.__cause__ or error.__context__
        else:
            assert source is data  # which may be held in memory
        assert not any(SECRET in str(item.message) for item in heard)


def test_the_command_line_shows_no_private_part_of_an_address(server):
    sfa.PCA(2).fit(VALUES).save(server.root / "model.zarr")
    model = signed(server, "model.zarr")
    assert CliRunner().invoke(app, ["info", model]).exit_code == 0
    for words in (["info", signed(server, "none.zarr")], ["export", model, "-o", signed(server, "x.zarr")]):
        done = CliRunner().invoke(app, words)
        assert done.exit_code and server.url in done.output and SECRET not in done.output


def test_addresses_that_differ_only_in_their_queries_are_other_files(server):
    for number in (1, 2):
        put(server, f"{number}.npy", np.full((3, 2), number))
    server.fault = lambda path, _: f"/{path[-1]}.npy" if path.startswith("/a.npy?") else None
    urls = [f"{server.url}/a.npy?day={number}" for number in (1, 2)]
    assert np.asarray(sfa.open_data(urls))[:, 0].tolist() == [1, 1, 1, 2, 2, 2]
    cache = {"simplecache": {"cache_storage": str(server.root / "cache")}}
    assert [np.asarray(sfa.open_data(f"simplecache::{url}", storage_options=cache))[0, 0] for url in urls] == [1, 2]


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("https://host/a.nc?hush", "https://host/a.nc"),
        ("https://host:80/a.nc#hush", "https://host:80/a.nc"),
        ("https://host?mail=hush@hush", "https://host"),
        ("https://me:hu/sh?@hush@host/a@b?hush", "https://host/a@b"),
        (
            "zip://a?.nc::simplecache::https://me:hush@host/a.zip?hush::hush",
            "zip://a?.nc::simplecache::https://host/a.zip",
        ),
        ("s3://hush:hu/sh@bucket/a.zarr?X-Amz-Signature=hush", "s3://bucket/a.zarr"),
        ("s3://bucket/a.zarr?hush", "s3://bucket/a.zarr"),
        ("s3://bucket/day?/year=2020/*.nc?", "s3://bucket/day?/year=2020/*.nc?"),
        ("day?a=1#2.nc", "day?a=1#2.nc"),
    ],
)
def test_what_is_shown_of_an_address(given, expected):
    assert shown(given) == expected
    assert redacted(f"Cannot read '{given}'. Why?") == f"Cannot read '{expected}'. Why?"
