"""Which files make up a table: those that are named, or those in a folder."""

from __future__ import annotations

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath

from scalable_fa.algebra.notes import listing
from scalable_fa.data.directories import entries, matching
from scalable_fa.data.formats.source import check_regular
from scalable_fa.data.formats.tables import delimited
from scalable_fa.data.formats.tables.parquet import is_parquet
from scalable_fa.data.locations import ARRAY_SUFFIXES, Place, can_list, is_zarr
from scalable_fa.data.network import each
from scalable_fa.engine.system.doubts import doubt

NOTES = re.compile(r"(readme|licen[cs]e|citation|changelog|notes)\b", re.IGNORECASE)
# The folder in which each kind of table keeps its log, a name in that folder, and a way to read the table by it.
LOGS = {
    "a Delta": ("_delta_log", "", "Pass polars.scan_delta({path!r}), which needs the package deltalake"),
    "an Iceberg": (
        "metadata",
        ".metadata.json",
        "Pass polars.scan_iceberg(table), where table is what the package pyiceberg loads from your catalog",
    ),
    "a Hudi": (".hoodie", "", "Read it with the program that wrote it"),
    "a Paimon": ("snapshot", "LATEST", "Read it with the program that wrote it"),
}


def table_files(places: Sequence[Place]) -> list[Place]:
    """The files of tables that some places are or hold; none if any place is of another kind."""
    found = []
    for place in places:
        check_regular(place)
        if is_zarr(place.files, place.path):
            return []
        if can_list(place.files, place.path) and place.files.isdir(place.path):
            files = _tables_in(place)
        else:
            files = [place] if is_table_file(place) else []
        if not files:
            return []
        found += files
    refuse_logged(found)
    return found


def is_table_file(place: Place) -> bool:
    """Whether a place that is known to be no folder holds a table."""
    return _is_other_table(place) or is_parquet(place)


def _is_other_table(place: Place) -> bool:
    """Whether a file is named like a table that is not Parquet."""
    return place.path.lower().endswith(delimited.SUFFIXES)


def _tables_in(folder: Place) -> list[Place]:
    """The Parquet files in a folder and below it; or else its other tables, unless they only accompany arrays."""
    folder.files.invalidate_cache()
    root = folder.path if folder.root is None else folder.root
    places = [Place(folder.files, path, root=root) for path in matching(folder.files, folder.path, "**")]
    others = [place for place in places if _is_other_table(place) and not NOTES.match(PurePosixPath(place.path).name)]
    parquet = [place for place, found in zip(places, each(folder.files, is_parquet, places), strict=True) if found]
    for place in parquet or others:
        check_regular(place)
    if not parquet:
        return [] if any(place.path.lower().endswith((*ARRAY_SUFFIXES, ".zarr")) for place in places) else others
    if rivals := [place for place in others if not place.path.lower().endswith(".txt")]:
        doubt(
            "mixed_files",
            f"The folder {folder} holds Parquet files, and also {listing(map(str, rivals))}, which would be left out. "
            f"Name the files to read with a glob, such as '{folder}/**/*{PurePosixPath(parquet[0].path).suffix}'.",
        )
    return parquet


def refuse_logged(places: Sequence[Place]) -> None:
    """Refuse files that were found by listing, if they lie in a table of which only a log says which files count."""
    folders = {
        (id(place.files), parent): Place(place.files, str(parent))
        for place in places
        if place.root is not None and not _is_other_table(place) and "http" not in place.files.protocol
        for parent in PurePosixPath(place.path).parents
        if parent.name
    }
    if folders:
        each(places[0].files, _check_for_log, list(folders.values()))


def _check_for_log(folder: Place) -> None:
    for kind, (log, ending, advice) in LOGS.items():
        with suppress(PermissionError):  # which may well be so above the data
            if any(name.endswith(ending) for name in entries(folder.files, f"{folder.path}/{log}")):
                path = folder.files.unstrip_protocol(folder.path).removeprefix("file://")
                raise ValueError(
                    f"{folder} is {kind} table. Its files also hold rows that were replaced or deleted, and only its "
                    f"log says which. {advice.format(path=path)}; or export it to plain Parquet files, and give those."
                )
