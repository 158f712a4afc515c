"""A setting is read and checked in one way, whether it comes from Dask's config, a flag or a cluster file."""

import pytest
import yaml

from scalable_fa.cli.run import RunOptions
from scalable_fa.engine.system.settings import SETTINGS, SIZE, Setting, configured, setting
from scalable_fa.operations.cluster.settings import read_cluster_file


def cluster_file(folder, settings):
    path = folder / "cluster.yaml"
    path.write_text(yaml.safe_dump({"scalable_fa": settings}))
    return path


@pytest.mark.parametrize(
    ("name", "value", "parsed"),
    [("memory", "2GiB", 2**31), ("scratch", "10kB", 10_000), ("scratch", 0, 0), ("wait_timeout", "2 minutes", 120)],
)
def test_a_good_value_is_taken_from_the_config_and_from_a_cluster_file(tmp_path, name, value, parsed):
    from_file = read_cluster_file(cluster_file(tmp_path, {name: value}))["scalable_fa"]
    assert from_file == {name: value}
    with configured(from_file):
        assert setting(name) == setting(name, default=7) == parsed


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("memory", 0),
        ("memory", True),
        ("scratch", ""),
        ("scratch", "plenty"),
        ("scratch", [1]),
        ("wait_timeout", "soon"),
    ],
)
def test_a_bad_value_is_refused_in_the_config_and_in_a_cluster_file(tmp_path, name, value):
    with configured({name: value}), pytest.raises(ValueError, match=f"{name}.* is not a "):
        setting(name)
    with pytest.raises(ValueError, match=f"scalable_fa.{name} must be a "):
        read_cluster_file(cluster_file(tmp_path, {name: value}))


def test_a_new_setting_is_one_row(tmp_path, monkeypatch):
    monkeypatch.setitem(SETTINGS, "buffer", Setting("buffer", SIZE, 5))
    assert setting("buffer") == 5
    with configured(read_cluster_file(cluster_file(tmp_path, {"buffer": "1kB"}))["scalable_fa"]):
        assert setting("buffer") == 1000


def test_only_the_flags_that_are_given_override_the_config(caplog):
    caplog.set_level("INFO", "scalable_fa")  # so that the level, which the flags set, is restored
    config = {"memory": "1GiB", "scratch": "1GiB", "allow_absent_chunks": True}
    with configured(config), RunOptions(scratch="0").applied():
        assert (setting("memory"), setting("scratch"), setting("allow_absent_chunks")) == (2**30, 0, True)
