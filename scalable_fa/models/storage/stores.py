"""Models on disk: plain arrays and JSON in a Zarr group, with a checksum of every file. See `docs/formats.md`."""

from __future__ import annotations

import json
import time
import zlib
from functools import partial
from typing import Any
from urllib.parse import quote

import numpy as np
import pandas as pd
import xarray as xr
import zarr
from zarr.buffer import default_buffer_prototype
from zarr.storage import StorePath

from scalable_fa.data.addresses import shown
from scalable_fa.data.formats.internals import wait_for
from scalable_fa.data.formats.zarr.groups import check_all_loadable
from scalable_fa.data.layout import Field, Layout, renamed
from scalable_fa.data.locations import is_zarr
from scalable_fa.data.network import each, fetch
from scalable_fa.data.output.publication import PathLike, publish, readable
from scalable_fa.data.output.storable import plain, stacked_levels, storable
from scalable_fa.data.output.to_zarr import consolidating
from scalable_fa.data.reading import KeptReading
from scalable_fa.models.results.quantities import arrays, facts
from scalable_fa.models.storage import migrations
from scalable_fa.models.storage.migrations import Stored
from scalable_fa.models.storage.summary import summary_from_dataset, summary_to_dataset

FIELD_GROUPS = ("x", "y")  # of a model of two fields


class DamagedModelError(ValueError):
    """A saved model's files are not what was written."""


def library_class(model: Any) -> type:
    """A model's class; or, for a user's subclass, ours that it comes from."""
    return next(kind for kind in type(model).__mro__ if kind.__module__.startswith("scalable_fa."))


def save(stored: Stored, path: PathLike, overwrite: bool, storage_options: dict[str, Any] | None) -> None:
    """Publish a fitted model in the newest format."""
    description, groups = _encoded(stored)
    description = {"format_version": migrations.FORMAT_VERSION, **description}
    with publish(path, overwrite, storage_options) as store, consolidating():
        for group, dataset in groups.items():
            storable(dataset).to_zarr(
                store,
                group=group or None,
                mode="a",
                zarr_format=3,
                consolidated=False,
                write_empty_chunks=True,
            )
        content = plain(description)
        checksums = {**_checksums(store), "description": _digest(content)}
        zarr.open_group(store, mode="r+").update_attributes({**content, "checksums": checksums})
        zarr.consolidate_metadata(store)


def _encoded(stored: Stored) -> tuple[dict[str, Any], dict[str, xr.Dataset]]:
    """A model's description, and its groups by path. Each of two fields is a model in a group of its own."""
    parameters = {name: _parameter(value) for name, value in stored.parameters.items()}
    named = {"model": stored.model, "parameters": parameters}
    if stored.fields:
        descriptions, contents = zip(*map(_encoded, stored.fields), strict=True)
        groups = {"": xr.Dataset()}
        for name, own in zip(FIELD_GROUPS, contents, strict=True):
            groups |= {f"{name}/{path}".rstrip("/"): dataset for path, dataset in own.items()}
        return named | {"fitted": {"fields_": list(descriptions)}, "layout": None}, groups
    fitted = stored.fitted
    summary = fitted.get("summary_")
    layout = fitted["layout_"]
    fields = [
        {"name": item.name, "dims": item.dims, "shape": item.shape, "attrs": item.attrs} for item in layout.fields
    ]
    coords, notes = _coordinates_to_store(layout.coords)
    notes |= {"numbered": True} if layout.numbered else {}
    notes |= {"reading": layout.reading.as_json()} if layout.reading else {}
    notes |= {"preprocess": list(layout.preprocess)} if layout.preprocess else {}
    description = named | {
        "fitted": {name: "NaN" if value != value else value for name, value in facts(fitted).items()},
        "layout": {"kind": layout.kind, "fields": fields, "sample_dims": layout.sample_dims, **notes},
    }
    groups = {
        "": xr.Dataset({name.rstrip("_"): item for name, item in arrays(fitted).items()}),
        "coordinates": coords,
    }
    if summary is not None:
        groups["summary"] = summary_to_dataset(summary)
    return description, groups


def _coordinates_to_store(coords: xr.Dataset) -> tuple[xr.Dataset, dict[str, Any]]:
    """The coordinates under names that Zarr allows, and notes on whatever else it takes to restore them."""
    stacked = stacked_levels(coords)
    coords = coords.reset_index(list(stacked))
    awkward = (name for name in (*coords.variables, *coords.dims) if not isinstance(name, str) or "/" in name)
    names: dict[Any, Any] = {name: quote(str(name), safe="") for name in awkward}
    coords = renamed(coords, names)
    notes = {
        "stacked": list(stacked.items()),
        "escaped": {stored: name for name, stored in names.items()},
        "undecoded": [name for name, item in coords.variables.items() if "since" in str(item.attrs.get("units"))],
    }
    return coords, {key: note for key, note in notes.items() if note}


def _stored_coordinates(store: Any, notes: dict[str, Any], group: str) -> xr.Dataset:
    coords = _group(store, group, decode_times=dict.fromkeys(notes.get("undecoded", ()), False) or True)
    texts = {name: item.astype(object) for name, item in coords.variables.items() if item.dtype.kind == "T"}
    coords = renamed(coords.set_coords(list(coords.data_vars)).assign_coords(texts), notes.get("escaped", {}))
    return coords.set_index(dict(notes["stacked"])) if "stacked" in notes else coords


def _group(store: Any, name: str | None, decode_times: Any = True) -> xr.Dataset:
    check_all_loadable(store, name)
    dataset = xr.open_zarr(store, group=name, consolidated=False, chunks=None, decode_times=decode_times)
    return dataset.load().drop_encoding()


def _parameter(value: Any) -> Any:
    """Arrays of weights are rebuilt from the fitted ones; a start and a generator are not kept."""
    if isinstance(value, tuple) and all(isinstance(item, str) for item in value):
        return {"tuple": value}
    if (
        value is None
        or np.isscalar(value)
        or (isinstance(value, list) and all(isinstance(item, str) for item in value) and len(value) < 32)
    ):
        return value
    return {"omitted": "labelled" if isinstance(value, xr.DataArray | xr.Dataset | pd.Series) else "plain"}


def _checksums(store: Any) -> dict[str, int]:
    """Of every key but the metadata of groups. Zarr itself would read a lost chunk as zeros or NaN."""

    async def read() -> dict[str, int]:
        keys = sorted([key async for key in store.list() if key not in ("zarr.json", "coordinates/zarr.json")])
        contents = {key: await StorePath(store, key).get() for key in keys}
        return {key: zlib.crc32(content.to_bytes()) for key, content in contents.items() if content is not None}

    return wait_for(read())


def _digest(content: dict[str, Any]) -> int:
    return zlib.crc32(
        json.dumps([content[name] for name in ("model", "parameters", "fitted", "layout")], sort_keys=True).encode()
    )


def load(path: PathLike, storage_options: dict[str, Any] | None = None) -> Stored:
    """Read a model, check it for damage, and bring it up to the newest format."""
    for pause in (0.05, 0.2, 0.5):
        try:
            return _load(path, storage_options)
        except DamagedModelError:  # or replaced by an update while it was being read
            time.sleep(pause)
    return _load(path, storage_options)


def _content(files: Any, path: str) -> bytes | None:
    try:
        return fetch(files, path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def _load(path: PathLike, storage_options: dict[str, Any] | None) -> Stored:
    """The model is made from the very bytes that were checked, and nothing is listed, so no cache can mix two."""
    files, folder = readable(path, storage_options)
    root = _content(files, f"{folder}/zarr.json")
    try:
        is_other = root is None and is_zarr(files, folder)
        content: dict[str, Any] = {} if is_other else dict(json.loads(root or b"").get("attributes", {}))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedModelError(
            f"The model at {shown(path)} is damaged: its zarr.json cannot be read ({error})."
        ) from None
    if "format_version" not in content:
        raise ValueError(f"{shown(path)} is a Zarr store but not a scalable-fa model.")
    if content["format_version"] not in range(1, migrations.FORMAT_VERSION + 1):
        raise ValueError(
            f"The model at {shown(path)} has format version {content['format_version']}, which is newer than this "
            f"scalable-fa reads ({migrations.FORMAT_VERSION}). Upgrade scalable-fa."
        )
    try:
        keys = [key for key in content["checksums"] if key != "description" and ".." not in key.split("/")]
        keys.append("coordinates/zarr.json")
        paths = [f"{folder}/{key}" for key in keys]
        found = dict(zip(keys, each(files, partial(_content, files), paths), strict=True))
        held = {key: value for key, value in found.items() if value is not None}
        sums = {key: zlib.crc32(value) for key, value in held.items()} | {"description": _digest(content)}
        changed = [key for key, value in content["checksums"].items() if sums.get(key) != value]
        stored = None if changed else _read(_in_memory(held | {"zarr.json": root or b""}), content)
    except (ValueError, KeyError, TypeError, AttributeError, RuntimeError, FileNotFoundError) as error:
        raise DamagedModelError(
            f"The model at {shown(path)} is damaged ({error!r}). Copy it again, or refit."
        ) from None
    if stored is None:
        raise DamagedModelError(
            f"The model at {shown(path)} is damaged: {changed[0]} is missing or changed. Copy it again, or refit."
        )
    return migrations.migrated(stored, content["format_version"])


def _in_memory(contents: dict[str, bytes]) -> Any:
    buffer = default_buffer_prototype().buffer
    return zarr.storage.MemoryStore({key: buffer.from_bytes(value) for key, value in contents.items()}, read_only=True)


def _read(store: Any, content: dict[str, Any], group: str | None = None) -> Stored:
    """The model at the root of a store, or one field of it in a `group`."""
    if "fields_" in content["fitted"]:
        halves = zip(content["fitted"]["fields_"], FIELD_GROUPS, strict=True)
        return Stored(content["model"], content["parameters"], {}, tuple(_read(store, *half) for half in halves))
    described = content["layout"]
    fields = tuple(
        Field(item["name"], tuple(item["dims"]), tuple(item["shape"]), item["attrs"]) for item in described["fields"]
    )
    layout = Layout(
        described["kind"],
        fields,
        _stored_coordinates(store, described, f"{group}/coordinates" if group else "coordinates"),
        tuple(described["sample_dims"]),
        described.get("numbered", False),
        KeptReading.from_json(described["reading"]) if "reading" in described else None,
        tuple(described.get("preprocess", ())),
    )
    fitted = {name: np.nan if value == "NaN" else value for name, value in content["fitted"].items()}
    for name, item in _group(store, group).data_vars.items():
        fitted[f"{name}_"] = item.values.astype(object) if item.dtype.kind == "T" else item.values
    fitted = {name: value for name, value in fitted.items() if name.endswith("_") and not name.startswith("_")}
    fitted["layout_"] = layout
    if "summary/zarr.json" in content.get("checksums", ()):
        fitted["summary_"] = summary_from_dataset(_group(store, "summary"), layout)
    return Stored(content["model"], content["parameters"], fitted)


def restored(name: str, value: Any, model: Any) -> Any:
    """A stored parameter as the estimator takes it. Arrays of feature weights come from the fitted `model`."""
    if not isinstance(value, dict):
        return value
    if "tuple" in value:
        return tuple(value["tuple"])
    if name != "feature_weights":
        return None
    weights = model.feature_weights_.copy()
    layout = model.layout_
    if value["omitted"] == "plain":
        return weights
    return (
        pd.Series(weights, layout.column_labels()) if layout.kind == "array" else layout.label(weights, (), attrs=False)
    )
