"""Listing files, for a glob or a folder of any format and on any file system.

Links are followed, and a file that several lead to is taken once. Hidden files and copies are passed over unless the
pattern asks for them. A folder that cannot be read is an error, since its rows would be missing without a word.
"""

from __future__ import annotations

import glob
import operator
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any

from scalable_fa.data.addresses import shown
from scalable_fa.data.network import each, is_local, retrying

ZARR_ROOTS = ("zarr.json", ".zgroup", ".zarray")
# What editors, file managers and unfinished writes leave beside the data.
HIDDEN = re.compile(r"^(\.|~\$|lost\+found$)|(~|_\$folder\$|\.(bak|old|orig|tmp|part|inprogress|_COPYING_))$")


def matching(files: Any, root: str, pattern: str) -> list[str]:
    """The paths below the folder `root` that match a glob, in natural order.

    `**` stands for any depth of folders, and at the end for all the files there. A Zarr store counts as a file for it.
    """
    tree = _Tree(files)
    *folders, last = pattern.rstrip("/").split("/")
    found = [root]
    for part in folders:
        found = tree.descendants(found) if part == "**" else tree.children(found, part, only_folders=True)
    if last == "**":
        found = [path for folder in tree.descendants(found) for path in tree.leaves(folder)]
    else:
        found = tree.children(found, last, only_folders=pattern.endswith("/"))
    return sorted(_distinct(found) if is_local(files) else set(found), key=natural_order)


def split_glob(files: Any, target: str) -> tuple[str, str]:
    """The folder in which a glob begins, and the rest. The name of a local folder that exists is no pattern."""
    if is_local(files):
        folder = next(parent for parent in Path(target).parents if parent.is_dir())
        return str(folder), str(Path(target).relative_to(folder))
    root = re.split(r"[*?[]", target)[0].rpartition("/")[0]
    return root, target.removeprefix(root).lstrip("/")


def natural_order(name: str) -> list[Any]:
    """A sort key that puts 2 before 10."""
    return [int(text) if index % 2 else text for index, text in enumerate(re.split(r"(\d+)", name))]


def entries(files: Any, folder: str) -> dict[str, bool]:
    """The names in a folder, each with whether it is a folder itself. There are none if it does not exist."""
    try:
        if is_local(files):
            with os.scandir(folder) as found:  # fsspec would take a linked folder for a file
                return {entry.name: entry.is_dir() or _is_lost_folder(entry) for entry in found}
        listed = retrying(partial(files.ls, folder, detail=True), shown(folder))
    except PermissionError:
        raise PermissionError(
            f"The folder {shown(folder)} cannot be listed, so any data in it would be left out. Get permission to read "
            "it, or give a glob or a list of files that avoids it."
        ) from None
    except (FileNotFoundError, NotADirectoryError):
        if is_local(files) and Path(folder).is_symlink():
            raise OSError(f"The link {folder} leads to no folder. Mend or remove it.") from None
        return {}
    inner = [item for item in listed if item["name"].strip("/") != folder.strip("/")]
    return {item["name"].rstrip("/").rpartition("/")[2]: item["type"] == "directory" for item in inner}


def _is_lost_folder(entry: os.DirEntry[str]) -> bool:
    """Whether an entry is a broken link that is not named like a file."""
    return entry.is_symlink() and not Path(entry.path).exists() and not Path(entry.name).suffix


class _Tree:
    """The folders of a file system, each of which is listed once."""

    def __init__(self, files: Any) -> None:
        self._files = files
        self._entries: dict[str, dict[str, bool]] = {}

    def _list(self, folders: list[str]) -> None:
        new = [folder for folder in folders if folder not in self._entries]
        request = partial(entries, self._files)
        self._entries.update(zip(new, each(self._files, request, new), strict=True))

    def _matches(self, folder: str, pattern: str) -> Iterator[tuple[str, bool]]:
        for name, is_folder in self._entries[folder].items():
            if fnmatchcase(name, pattern) and not _is_hidden(name, pattern):
                yield _join(folder, name), is_folder

    def children(self, folders: list[str], pattern: str, only_folders: bool) -> list[str]:
        """What matches one part of a glob, in each of some folders."""
        if only_folders and not glob.has_magic(pattern):
            return [_join(folder, pattern) for folder in folders]
        self._list(folders)
        found = (match for folder in folders for match in self._matches(folder, pattern))
        return [path for path, is_folder in found if is_folder or not only_folders]

    def descendants(self, folders: list[str]) -> list[str]:
        """Some folders, and all below them that are not within a Zarr store."""
        found: list[str] = []
        while folders:
            self._list(folders)
            found += folders
            inner = self.children([folder for folder in folders if not self._is_store(folder)], "*", only_folders=True)
            folders = [folder for folder in inner if not (is_local(self._files) and _leads_back(Path(folder)))]
        return found

    def leaves(self, folder: str) -> list[str]:
        """The files in one of the `descendants`, or that folder if it is a Zarr store."""
        if self._is_store(folder):
            return [folder]
        return [path for path, is_folder in self._matches(folder, "*") if not is_folder]

    def _is_store(self, folder: str) -> bool:
        return any(name in self._entries[folder] for name in ZARR_ROOTS)


def _join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if folder else name


def _is_hidden(name: str, pattern: str) -> bool:
    """Whether a name that matches a pattern is passed over all the same, because the pattern does not ask for it.

    Spark and Hive mark what is not data with a leading `_`. As other files may begin so too, `*.nc` takes `_a.nc`.
    """
    if name.startswith("_") and "=" not in name and pattern.startswith(("*", "?")) and pattern.endswith("*"):
        return True
    return any(mark[0] not in (pattern[: mark.end()], pattern[-len(mark[0]) :]) for mark in HIDDEN.finditer(name))


def _leads_back(folder: Path) -> bool:
    """Whether a folder is a link to one that was passed on the way to it, or to one above that."""
    return folder.is_symlink() and any(parent.resolve().is_relative_to(folder.resolve()) for parent in folder.parents)


def _distinct(paths: list[str]) -> list[str]:
    """One path for each local file. Of several, that is the one most like the file's own, so not `latest/a.nc`."""
    by_target: dict[str, list[str]] = {}
    for path in sorted(paths):
        by_target.setdefault(os.path.realpath(path), []).append(path)
    return [max(names, key=partial(_shared_ending, target)) for target, names in by_target.items()]


def _shared_ending(first: str, second: str) -> int:
    """How many characters two paths have in common at their ends."""
    same = map(operator.eq, reversed(first), reversed(second))
    return sum(takewhile(bool, same))
