"""Inputs, models and results on a real S3 server: SeaweedFS, on loopback."""

import json
import logging
import os
import pickle
import shutil
import socket
import subprocess
import sys
import traceback
from contextlib import ExitStack
from unittest import mock

import numpy as np
import pytest
import xarray as xr

import scalable_fa as sfa
from scalable_fa.data.output import publication
from scalable_fa.operations.cluster import connect
from tests.operations.cluster.support import assert_same, command, planted, require, reserved_port, until

KEY, SECRET, WRONG = "DUMMYKEY0FOR0TESTS", "dummy-secret-for-tests", "wrong-secret-for-tests"
SERVICES = ("master", "volume", "filer", "s3")


def listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    require(shutil.which("weed"), "SeaweedFS's `weed` is not on the PATH; see docs/clusters.md")
    folder = tmp_path_factory.mktemp("s3")
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    anyone = {"name": "anonymous", "actions": ["Read:public", "List:public", "Read:unlisted"]}
    (folder / "users.json").write_text(json.dumps({"identities": [user, anyone]}))
    with ExitStack() as stack:
        names = [f"{service}.{kind}" for service in SERVICES for kind in ("port", "port.grpc")]
        ports = {name: stack.enter_context(reserved_port()) for name in names}
    flags = {
        **ports,
        **{"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "master.telemetry": "false", "s3.port.iceberg": 0},
        **{"dir": folder, "s3": "true", "s3.config": "users.json"},
        **{"filer.localSocket": "filer.sock", "s3.localSocket": "s3.sock"},
        **{"master.volumeSizeLimitMB": 32, "volume.max": 32, "volume.minFreeSpace": "50MiB"},
    }
    arguments = ["weed", "server", *(f"-{name}={value}" for name, value in flags.items())]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(arguments, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            until(lambda: server.poll() is not None or listening(ports["s3.port"]))
            assert server.poll() is None, (folder / "log").read_text()
            yield f"http://127.0.0.1:{ports['s3.port']}"
        finally:
            server.kill()


@pytest.fixture(scope="module")
def options(endpoint):
    """`storage_options`. Whatever omits them finds no credentials, and no endpoint but this one."""
    others = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "FSSPEC_"))}
    ours = {
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "BOTO_CONFIG": os.devnull,
        "no_proxy": "127.0.0.1",
    }
    with mock.patch.dict(os.environ, others | ours, clear=True):
        yield {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}


@pytest.fixture(scope="module")
def files(options):
    import s3fs

    files = s3fs.S3FileSystem(**options, use_listings_cache=False)
    files.mkdir("bucket")
    sfa.write(record().chunk(time=300), "s3://bucket/data.zarr", storage_options=options)
    return files


def record():
    return xr.Dataset({"x": (("time", "sensor"), planted())}, {"time": np.arange(1200)})


def assert_no_credentials(*contents):
    for content in contents:
        for word in (KEY, SECRET, WRONG):
            assert word.encode() not in (content if isinstance(content, bytes) else content.encode())


def test_a_fit_from_a_bucket_leaves_no_credential_anywhere(files, options, tmp_path, caplog):
    data = sfa.open_data("s3://bucket/data.zarr", storage_options=options)
    with caplog.at_level(logging.DEBUG, "scalable_fa"):
        model = sfa.PPCA(3, solver="em").fit(data, checkpoint=tmp_path / "checkpoint")
        model.save(tmp_path / "model.zarr")
    assert_same(model, sfa.PPCA(3, solver="em").fit(record()))
    saved = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    assert_no_credentials(*saved, caplog.text, pickle.dumps(model), repr(model))


def test_models_are_saved_refused_and_overwritten(files, options):
    first, second, url = sfa.PPCA(3).fit(record()), sfa.ICA(2).fit(record()), "s3://bucket/models/m.zarr"
    first.save(url, storage_options=options)
    with pytest.raises(FileExistsError, match="already exists"):
        second.save(url, storage_options=options)
    assert_same(sfa.load(url, options), first, tolerance=0)
    second.save(url, overwrite=True, storage_options=options)
    assert_same(sfa.load(url, options), second, tolerance=0)
    contents = files.cat(files.find("bucket/models"))
    assert not [key for key in contents if "partial" in key or "summary" in key]
    assert_no_credentials(*contents.values())


@pytest.mark.parametrize("dies_in", ["rm_file", "cp_file"])
@pytest.mark.parametrize("after", [0, 1])
def test_a_replacement_cut_short_leaves_a_whole_model(files, options, monkeypatch, dies_in, after):
    old, new, url = sfa.PCA(2).fit(planted()), sfa.PCA(3).fit(planted()), f"s3://bucket/{dies_in}{after}.zarr"
    old.save(url, storage_options=options)
    used, calls = publication.filesystem(url, options)[0], iter(range(after))
    real = getattr(used, dies_in)

    def dying(*arguments, **keywords):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*arguments, **keywords)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(used, dies_in, dying)
        new.save(url, overwrite=True, storage_options=options)
    found = sfa.load(url, options)
    assert_same(found, old if dies_in == "rm_file" and found.n_components_ == 2 else new, tolerance=0)
    new.save(url, overwrite=True, storage_options=options)
    assert_same(sfa.load(url, options), new, tolerance=0)


def test_what_is_not_a_store_is_never_overwritten(files, options):
    files.pipe("bucket/papers/thesis.txt", b"years of work")
    for url in ("s3://bucket/papers", "s3://bucket/papers/thesis.txt", "s3://bucket"):
        with pytest.raises(ValueError, match=r"never overwritten|whole bucket"):
            sfa.write(np.ones((2, 2)), url, overwrite=True, storage_options=options)
    assert files.cat("bucket/papers/thesis.txt") == b"years of work"


def test_results_are_written_as_groups_and_as_arrays(files, options):
    data, model = sfa.open_data("s3://bucket/data.zarr", storage_options=options), sfa.PCA(3).fit(record())
    scores, expected = model.transform(data), model.transform(record())
    sfa.write(scores, "s3://bucket/scores.zarr", storage_options=options)
    xr.testing.assert_allclose(sfa.open_data("s3://bucket/scores.zarr", None, options)["scores"], expected)
    sfa.write(scores.data, "s3://bucket/scores.zarr/", overwrite=True, storage_options=options)
    np.testing.assert_allclose(sfa.open_data("s3://bucket/scores.zarr", None, options), expected)


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT", "npy"])
def test_files_in_a_bucket_on_threads_and_on_workers(files, options, tmp_path, kind):
    suffix = "npy" if kind == "npy" else "nc"
    for number in range(2):
        half, path = record().isel(time=slice(600 * number, 600 * (number + 1))), tmp_path / f"part.{suffix}"
        np.save(path, half.x.values) if kind == "npy" else half.to_netcdf(path, format=kind)
        files.put_file(str(path), f"bucket/{kind}/{number}.{suffix}")
    data, expected = sfa.open_data(f"s3://bucket/{kind}/*.{suffix}", None, options), sfa.PCA(3).fit(planted())
    assert_same(sfa.PCA(3).fit(data), expected)
    with connect("local"):
        assert_same(sfa.PCA(3).fit(data), expected)


def test_python_ends_cleanly_with_a_remote_netcdf_file_still_open(files, options, tmp_path):
    record().to_netcdf(tmp_path / "open.nc")
    files.put_file(str(tmp_path / "open.nc"), "bucket/open.nc")
    script = f"""
import threading, time, scalable_fa as sfa
data = sfa.open_data("s3://bucket/open.nc", None, {options!r})
threading.Thread(target=lambda kept: time.sleep(60), args=[data], daemon=True).start()
"""
    assert subprocess.run([sys.executable, "-c", script], timeout=120).returncode == 0


def test_the_command_takes_its_keys_from_the_environment(files, options, tmp_path):
    keys, model = {"AWS_ACCESS_KEY_ID": KEY, "AWS_SECRET_ACCESS_KEY": SECRET}, "s3://bucket/cli/model.zarr"
    data, scores = "s3://bucket/data.zarr", "s3://bucket/cli/scores.zarr"
    for arguments in (
        ["fit", data, "--model", "fa", "-k", 3, "-o", model, "--checkpoint", tmp_path],
        ["transform", model, data, "-o", scores, "--cluster", "local"],
        ["info", model],
    ):
        done = command(*arguments, **keys)
        assert done.returncode == 0, done.stderr
        assert_no_credentials(done.stdout, done.stderr, *(path.read_bytes() for path in tmp_path.iterdir()))
    expected = sfa.FactorAnalysis(3).fit_transform(record())
    np.testing.assert_allclose(sfa.open_data(scores, None, options)["scores"], expected, atol=1e-5)


@pytest.mark.parametrize("change", [{"secret": WRONG}, {"key": WRONG}, {"key": None, "secret": None}])
def test_wrong_or_no_keys_are_named_as_the_fault(files, options, change):
    bad = options | change
    for attempt in (
        lambda: sfa.open_data("s3://bucket/data.zarr", None, bad),
        lambda: sfa.open_data("s3://bucket/*.nc", None, bad),
        lambda: sfa.load("s3://bucket/model.zarr", bad),
        lambda: sfa.write(np.ones((2, 2)), "s3://bucket/denied.zarr", storage_options=bad),
    ):
        with pytest.raises(PermissionError, match=r"s3://bucket/.*credentials") as refusal:
            attempt()
        assert_no_credentials("".join(traceback.format_exception(refusal.value)))


def test_the_command_explains_a_wrong_key_in_a_line(files, tmp_path):
    flags = ["--model", "pca", "-k", 3, "-o", tmp_path / "model.zarr"]
    done = command("fit", "s3://bucket/data.zarr", *flags, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=WRONG)
    assert done.returncode == 1 and "credentials" in done.stderr and len(done.stderr.splitlines()) == 1
    assert_no_credentials(done.stderr)


def test_keys_in_a_url_are_refused_and_not_repeated(files, options):
    with pytest.raises(ValueError, match="storage_options") as refusal:
        sfa.open_data(f"s3://{KEY}:{SECRET}/x@bucket/data.zarr", None, options)
    assert_no_credentials(str(refusal.value))


def test_missing_things_are_missing(files, options):
    for url in ("s3://bucket/nothing.zarr", "s3://no-such-bucket/data.zarr"):
        with pytest.raises(FileNotFoundError, match=url):
            sfa.open_data(url, None, options)


def test_an_endpoint_that_is_down_is_not_taken_for_a_missing_file(options):
    with reserved_port() as port, pytest.raises(ConnectionError, match=r"s3://bucket/data\.zarr"):
        once = {"endpoint_url": f"http://127.0.0.1:{port}", "config_kwargs": {"retries": {"max_attempts": 0}}}
        sfa.open_data("s3://bucket/data.zarr", None, options | once)


@pytest.mark.parametrize("bucket", ["public", "unlisted"])
def test_a_public_bucket_needs_no_credentials(bucket, files, options):
    files.mkdir(bucket)
    expected = sfa.PCA(3).fit(record())
    sfa.write(record().chunk(time=300), f"s3://{bucket}/data.zarr", storage_options=options)
    expected.save(f"s3://{bucket}/model.zarr", storage_options=options)
    assert_same(sfa.PCA(3).fit(f"s3://{bucket}/data.zarr"), expected)
    assert_same(sfa.load(f"s3://{bucket}/model.zarr"), expected)


def test_a_process_that_lives_on_sees_a_model_that_another_has_replaced(files, options):
    url = "s3://bucket/live?.zarr"
    sfa.PCA(2).fit(record()).save("s3://bucket/live1.zarr", storage_options=options)
    sfa.PCA(2, rotation="varimax").fit(record()).save(url, storage_options=options)
    assert sfa.load(url, options).is_rotated
    arguments = ("fit", "s3://bucket/data.zarr", "--model", "fa", "-k", 3, "-o", url, "--overwrite")
    done = command(*arguments, AWS_ACCESS_KEY_ID=KEY, AWS_SECRET_ACCESS_KEY=SECRET)
    assert done.returncode == 0, done.stderr
    assert not sfa.load(url, options).is_rotated
    assert_same(sfa.load(url, options), sfa.FactorAnalysis(3).fit(record()))
    assert sfa.load("s3://bucket/live1.zarr", options).n_components_ == 2
