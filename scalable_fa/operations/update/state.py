"""The folder of an update. Saving the model, with the ledger in its attribute `update_`, is the step that commits.

A ledger that changes with no new model, as under `frozen`, is committed by `ledger.json`.
"""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from scalable_fa.engine.system.files import replacing
from scalable_fa.models.registry import load
from scalable_fa.operations.update.intake.ledger import Ledger
from scalable_fa.operations.update.records import history, write_record

FORMAT_VERSION = 2
LATEST = "latest.zarr"
LEDGER = "ledger.json"
NEXT_LEDGER = "ledger.next.json"
WRITTEN = (LATEST, LEDGER, NEXT_LEDGER, "update.json", "history.jsonl", "window", "draft", "lock")


@dataclass
class State:
    """A state's folder, which the caller has locked, and its published `model`, if it has one."""

    folder: Path
    model: Any

    @classmethod
    def open(cls, folder: Path, rebuild: bool) -> State:
        """Load the model, and finish what a crash left undone. Only a `rebuild` gets past one that is damaged."""
        try:
            model = load(folder / LATEST)
            _check_format(model, folder / LATEST)
        except FileNotFoundError:
            return cls(folder, None)
        except ValueError as error:
            if not _made_by_update(folder):
                raise ValueError(
                    f"{folder / LATEST} was not written by update, so it is never replaced. Give the state a folder of "
                    "its own. To go on from a saved model, pass that as --start-from."
                ) from None
            if rebuild:
                return cls(folder, None)
            raise ValueError(f"{error} To start again, pass --rebuild.") from None
        state = cls(folder, model)
        write_record(folder, state.record)
        if (waiting := folder / NEXT_LEDGER).exists():
            if (folder / json.loads(waiting.read_bytes())["with"]).exists():
                waiting.replace(folder / LEDGER)
            waiting.unlink(missing_ok=True)
        return state

    @property
    def record(self) -> dict[str, Any]:
        """That of the published model."""
        return self.model.update_["record"]

    @property
    def next_update(self) -> int:
        """The number of the next model to be published."""
        return 1 + max((item["update"] for item in history(self.folder)), default=0)

    def ledger(self) -> Ledger | None:
        """The latest ledger, or None if the state is of a release that kept none."""
        stored = self.model.update_.get("ledger")
        if (path := self.folder / LEDGER).exists():
            try:
                since = json.loads(path.read_bytes())
            except ValueError:
                raise ValueError(
                    f"{path} is damaged. Delete it; the rows since the last model are then scored again."
                ) from None
            stored = since["ledger"] if since["record"] == self.record else stored
        return None if stored is None else Ledger.from_json(stored)

    @contextmanager
    def noting(self, ledger: Ledger, path: Path | None = None) -> Iterator[None]:
        """Commit a ledger for the published model, if and only if the block writes what is to be at `path`."""
        name = LATEST if path is None else path.relative_to(self.folder).as_posix()
        with replacing(self.folder / NEXT_LEDGER, locked=True) as stream:
            stream.write(json.dumps({"record": self.record, "with": name, "ledger": ledger.as_json()}).encode())
        try:
            yield
        except Exception:
            if not (self.folder / name).exists():
                (self.folder / NEXT_LEDGER).unlink()
            raise
        (self.folder / NEXT_LEDGER).replace(self.folder / LEDGER)

    def publish(self, model: Any, ledger: Ledger, **facts: Any) -> None:
        """Commit a model with its ledger. The other `facts` of `update_` include the `record`."""
        model.update_ = {"format_version": FORMAT_VERSION, **facts, "ledger": ledger.as_json()}
        model.save(self.folder / LATEST, overwrite=True, keep_rows=True)
        self.model = model
        write_record(self.folder, self.record)
        (self.folder / LEDGER).unlink(missing_ok=True)


def _check_format(model: Any, path: Path) -> None:
    if "update_" not in model._fitted_attributes():
        raise ValueError(f"{path} is no state.")
    if model.update_["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} was updated by a newer scalable-fa. Upgrade to go on from it.")


def _made_by_update(folder: Path) -> bool:
    """Whether a store that does not load as a state is one. If its description is lost, the records tell."""
    try:
        description = json.loads((folder / LATEST / "zarr.json").read_bytes())
    except (OSError, ValueError):
        return bool(history(folder)) and (folder / LATEST / "components").is_dir()
    return "update_" in description.get("attributes", {}).get("fitted", ())
