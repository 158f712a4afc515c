"""A solver's progress on disk: finished stages, the state of the running one, and part of the running pass.

Each is one `.npz` file of plain arrays with a JSON outline, replaced atomically. Nothing is pickled.
"""

from __future__ import annotations

import dataclasses
import json
import math
import os
import time
import uuid
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from scalable_fa.algebra.types import Array, Storable
from scalable_fa.engine.system.files import naming_failures, replacing
from scalable_fa.engine.system.locks import exclusive

T = TypeVar("T")
FORMAT_VERSION = 1
INSTALMENTS = 16  # that a pass is cut into, so that part of it can be saved
SAVE_EVERY = 1.0  # seconds, at most


@dataclasses.dataclass(frozen=True)
class Identity:
    """What stored work belongs to: JSON `values` by name, and the `defaults` of those that are parameters."""

    values: dict[str, Any]
    defaults: dict[str, Any]

    def differences(self, stored: dict[str, Any]) -> dict[str, Any]:
        """The stored values that are not these. Work from before a parameter existed was done at its default."""
        earlier = self.defaults | stored
        return {name: earlier.get(name) for name, value in self.values.items() if earlier.get(name) != value}

    def proves_input(self, stored: dict[str, Any]) -> bool:
        """Whether the input must be the stored one, given that there are no `differences`."""
        return True

    def has_other_files(self, stored: dict[str, Any]) -> bool:
        """Whether the input's files have been written, or copied, since then."""
        return False


@dataclasses.dataclass
class _Progress:
    """What all scopes of a checkpoint share in one run."""

    latest: str = ""  # names the running pass: the last state saved, and a mark for each pass since
    stages: set[str] = dataclasses.field(default_factory=set)
    unproven: bool = False  # whether the input may be another than that of the saved stages
    proving: bool = False  # whether a saved stage is being made again to find that out
    new_identity: str | None = None  # to be saved before any new work, because the input's files are others now


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Saves to `folder`. Without one it saves nothing, and solvers run the same code."""

    folder: Path | None = None
    prefix: str = ""
    progress: _Progress = dataclasses.field(default_factory=_Progress)

    @classmethod
    @contextmanager
    def open(cls, folder: str | os.PathLike[str], identity: Identity) -> Iterator[Checkpoint]:
        """Lock a folder, and refuse it if it was begun for another `identity`."""
        if "://" in str(folder):
            raise ValueError("A checkpoint must be a folder on a local or shared disk, not a URL.")
        path = Path(folder).expanduser()
        with exclusive(path, f"the checkpoint {folder}"):
            checkpoint = cls(path)
            if not (path / "identity.npz").exists() and any(path.glob("*.npz")):
                raise ValueError(
                    f"The folder {folder} holds .npz files that cannot be told to be this fit's. "
                    "Give the checkpoint a folder of its own."
                )
            begun = json.loads(checkpoint.once("identity", lambda: json.dumps(identity.values)))
            if changed := identity.differences(begun):
                raise _another_fit(folder, ", ".join(changed))
            checkpoint.progress.unproven = not identity.proves_input(begun)
            if identity.has_other_files(begun):
                checkpoint.progress.new_identity = json.dumps(identity.values)
            yield checkpoint

    def scoped(self, name: str) -> Checkpoint:
        """The same checkpoint with stage names of its own, for a solver that runs more than once in a fit."""
        return dataclasses.replace(self, prefix=f"{self.prefix}{name}-")

    def has(self, stage: str) -> bool:
        """Whether a stage has been saved."""
        return self.folder is not None and (self.folder / f"{self.prefix}{stage}.npz").exists()

    def stopped_in(self, label: str) -> bool:
        """Whether part of a pass with this label has been saved. In a tag, two numbers follow the label."""
        found = self._load("pass")
        return found is not None and found[0].split(" ")[1:-2] == label.split(" ")

    def once(self, stage: str, compute: Callable[[], T], agree: Callable[[T, T], bool] | None = None) -> T:
        """The saved result of a stage, or else compute and save it.

        A stage that describes the input gives `agree`. Where the input's files leave it open whether it is the same,
        such a stage is computed again, and the checkpoint is refused unless the two results agree.
        """
        name = self.prefix + stage
        if name in self.progress.stages:
            raise RuntimeError(f"The stage {name!r} would get an earlier one's answer. Use Checkpoint.scoped.")
        self.progress.stages.add(name)
        found = self._load(name)
        if found is None:
            return self._advance(stage, compute())
        self.progress.latest, saved = found
        if agree is not None and self.progress.unproven and not agree(saved, self._unsaved(compute)):
            raise _another_fit(self.folder, "data")
        return saved

    def _unsaved(self, compute: Callable[[], T]) -> T:
        self.progress.proving = True
        try:
            return compute()
        finally:
            self.progress.proving = False

    def _adopt_files(self) -> None:
        """Make the input's present files those of the checkpoint. Part of a pass over others cannot be checked."""
        if self.progress.new_identity is not None:
            identity, self.progress.new_identity = self.progress.new_identity, None
            self.forget_pass()
            found = self._load("identity")
            assert found is not None
            self._save("identity", found[0], identity)

    def forget_pass(self) -> None:
        """Drop the saved part of the running pass."""
        if self.folder is not None:
            (self.folder / "pass.npz").unlink(missing_ok=True)

    def iterate(self, stage: str, start: Callable[[], T], step: Callable[[T], T], finished: Callable[[T], bool]) -> T:
        """Step from the saved state, or else from `start()`, saving each state."""
        state = self.once(stage, start)
        while not finished(state):
            state = self._advance(stage, step(state))
        return state

    def in_instalments(self, name: str, tasks: list[range], slots: int, reduce: Callable[[list[range]], Any]) -> Any:
        """`reduce(tasks)`, resumed and saved as it goes. `name` tells this pass from any other."""
        if self.folder is None or self.progress.proving:
            return reduce(tasks)
        self._adopt_files()
        self.progress.latest += "+"
        tag = f"{self.progress.latest} {name} {len(tasks[0])}"
        found = self._load("pass")
        done, total = found[1] if found and found[0] == tag else (0, None)
        length = min(max(math.ceil(len(tasks) / INSTALMENTS), 2 * slots), 64 * slots)
        saved_at = time.monotonic()
        unsaved = None
        try:
            for start in range(done, len(tasks), length):
                statistic = reduce(tasks[start : start + length])
                total = statistic if total is None else total.merge(statistic)
                del statistic  # or it would be held while the next is made
                unsaved = (min(start + length, len(tasks)), total)
                if time.monotonic() - saved_at > SAVE_EVERY:
                    self._save("pass", tag, unsaved)
                    saved_at = time.monotonic()
                    unsaved = None
        except BaseException:
            if unsaved is not None:
                self._save("pass", tag, unsaved)
            raise
        return total

    def _advance(self, stage: str, state: T) -> T:
        if self.folder is not None:
            self._adopt_files()
            self.progress.latest = uuid.uuid4().hex
            self._save(self.prefix + stage, self.progress.latest, state)
        return state

    def _save(self, stage: str, tag: str, value: Any) -> None:
        assert self.folder is not None
        arrays: dict[str, Any] = {}
        outline = {"format_version": FORMAT_VERSION, "tag": tag, "value": _outline(value, arrays)}
        path = self.folder / f"{stage}.npz"
        with naming_failures(f"the checkpoint {self.folder}"), replacing(path, locked=True) as stream:
            np.savez(stream, outline=json.dumps(outline), allow_pickle=False, **arrays)

    def _load(self, stage: str) -> tuple[str, Any] | None:
        if self.folder is None or not (path := self.folder / f"{stage}.npz").exists():
            return None
        try:
            with path.open("rb") as stream, np.load(stream) as arrays:
                outline = json.loads(str(arrays["outline"]))
                if outline["format_version"] <= FORMAT_VERSION:
                    return outline["tag"], _rebuild(outline["value"], arrays)
        except (ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise ValueError(f"The checkpoint file {path} is damaged. Delete the folder to start again.") from error
        raise ValueError(f"The checkpoint {self.folder} was written by a newer scalable-fa. Upgrade to resume it.")


def _another_fit(folder: object, differences: str) -> ValueError:
    return ValueError(
        f"The checkpoint {folder} belongs to another fit: it differs in {differences}. "
        "Use another folder, or delete this one to start again."
    )


def _outline(value: Any, arrays: dict[str, Array]) -> Any:
    if isinstance(value, np.ndarray):
        arrays[name := f"a{len(arrays)}"] = value
        return {"array": name}
    if isinstance(value, Storable) and dataclasses.is_dataclass(value):
        fields = {field.name: _outline(getattr(value, field.name), arrays) for field in dataclasses.fields(value)}
        return {"type": type(value).__name__, "fields": fields}
    if isinstance(value, tuple):
        return [_outline(item, arrays) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def _rebuild(outline: Any, arrays: Any) -> Any:
    if isinstance(outline, list):
        return tuple(_rebuild(item, arrays) for item in outline)
    if not isinstance(outline, dict):
        return outline
    if "array" in outline:
        return arrays[outline["array"]]
    fields = {name: _rebuild(item, arrays) for name, item in outline["fields"].items()}
    return Storable.registry[outline["type"]](**fields).upgraded()
