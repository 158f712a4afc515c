"""Reading a cluster's YAML file. Its format is that of Dask's config, which ignores a misspelt key."""

from __future__ import annotations

import difflib
import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import dask
import yaml
from distributed import Scheduler

from scalable_fa.engine.system.settings import COUNT, SETTINGS, SIZE
from scalable_fa.operations.cluster.jobs import SYSTEMS, jobqueue

# Mappings whose keys are the user's own.
OPEN = ("environ", "pre-spawn-environ", "default-task-durations", "resources")
# dask-jobqueue's old names, whose values would go into a script unquoted.
RETIRED = ("extra", "env-extra", "job-extra")
JOB_KINDS = {"cores": COUNT, "processes": COUNT, "job-cpu": COUNT, "memory": SIZE}


def read_cluster_file(path: Path) -> dict[str, Any]:
    """The settings in a file, with every key known and spelt as Dask spells it."""
    try:
        settings = yaml.safe_load(path.read_bytes())
        if not isinstance(settings, dict):
            raise ValueError("it holds no settings. Start from a file in cluster_configs/")
        if "apiVersion" in settings:
            raise ValueError("it is a Kubernetes manifest. Apply it with kubectl, and give --cluster its address")
        settings = _checked(settings, _known_keys("jobqueue" in settings), "")
        _check_kind(settings)
    except (yaml.YAMLError, ValueError, IsADirectoryError) as error:
        raise ValueError(f"Cannot use the cluster file {path}: {' '.join(str(error).split())}.") from None
    return settings


def batch_system(settings: Mapping[str, Any]) -> str | None:
    return next(iter(settings.get("jobqueue", ())), None)


def _known_keys(with_jobs: bool) -> dict[str, Any]:
    if with_jobs:
        jobqueue()  # importing it adds its defaults
    known = dask.config.merge(*dask.config.defaults)
    options = dict.fromkeys(set(inspect.signature(Scheduler).parameters) - {"kwargs"})
    systems = {
        system: {key: value for key, value in keys.items() if key not in RETIRED} | {"scheduler-options": options}
        for system, keys in known.get("jobqueue", {}).items()
        if system in SYSTEMS
    }
    own: dict[str, Any] = {}
    dask.config.set(dict.fromkeys(SETTINGS), config=own)  # nests the dotted names
    return {**known, "jobqueue": systems, "scalable_fa": own}


def _checked(given: Mapping[Any, Any], known: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    checked = {}
    for written, value in given.items():
        key = dask.config.canonical_name(str(written), dict(known))
        if key not in known:
            close = difflib.get_close_matches(key, known, 1)
            hint = f"The nearest is {close[0]}" if close else f"The keys there are {', '.join(sorted(known))}"
            raise ValueError(f"{prefix}{written} is not a setting. {hint}")
        if isinstance(known[key], dict):
            if not isinstance(value, dict | None):
                raise ValueError(f"{prefix}{key} must hold keys and values, not {value!r}")
            value = (value or {}) if key in OPEN else _checked(value or {}, known[key], f"{prefix}{key}.")
        elif isinstance(known[key], list) and not isinstance(value, list):
            raise ValueError(f"{prefix}{key} must be a list, not {value!r}")
        elif value is not None and prefix.startswith(("jobqueue.", "scalable_fa.")):
            _check_value(key, value, f"{prefix}{key}")
        checked[key] = value
    return checked


def _check_value(key: str, value: Any, name: str) -> None:
    section, _, within = name.partition(".")
    kind = SETTINGS[within].kind if section == "scalable_fa" else JOB_KINDS.get(key)
    if kind and kind.parse(value) is None:
        raise ValueError(f"{name} must be {kind.description}, not {value!r}")
    if key == "walltime" and not isinstance(value, str):
        raise ValueError(f'{name} needs quotes, as in "12:00:00": without them YAML reads a number of seconds')


def _check_kind(settings: Mapping[str, Any]) -> None:
    """Keys that this kind of cluster would ignore are as misleading as misspelt ones."""
    if len(systems := settings.get("jobqueue", ())) > 1:
        raise ValueError(f"it describes both {' and '.join(systems)}. Keep one in each file")
    system = batch_system(settings)
    size = set(settings.get("scalable_fa", {}).get("cluster", ()))
    if system and (local := size - {"jobs"}):
        raise ValueError(
            f"scalable_fa.cluster.{min(local)} is for a local cluster. Set scalable_fa.cluster.jobs, and "
            f"cores, processes and memory under jobqueue.{system}"
        )
    if not system and "jobs" in size:
        raise ValueError("scalable_fa.cluster.jobs needs a jobqueue section. For a local cluster, set workers")
