"""The JSON beside an updated model: what each update added, and how far it moved the model."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg

from scalable_fa.data.time.times import written_time
from scalable_fa.engine.system.files import replacing
from scalable_fa.operations.update.intake.ledger import Ledger
from scalable_fa.operations.update.intake.source import Opened

Record = dict[str, Any]


def drift(previous: Any, model: Any) -> Record:
    """How `model` differs from `previous`. Both have their components and columns in the same order."""
    before, after = previous._unit_loadings()[0], model._unit_loadings()[0]
    shared = ~np.isnan(before[0] + after[0]) & (previous.feature_variance_ > 0)
    step = (model.mean_ - previous.mean_) * previous.feature_weights_ / previous.scale_
    angles = scipy.linalg.subspace_angles(before[:, shared].T, after[:, shared].T)
    return {
        "congruence": [None if np.isnan(value) else float(value) for value in model.congruence_],
        "subspace_degrees": float(np.degrees(angles.max(initial=0))),
        "mean_shift": float(np.sqrt((step[shared] ** 2).sum() / previous.feature_variance_[shared].sum()))
        if shared.any()
        else None,
    }


def last_label(ledger: Ledger, opened: Opened | None) -> str | None:
    """The latest time that has been taken, or else the label of the last row."""
    if opened is None or not (pieces := [piece for piece in ledger.pieces if piece.count]):
        return None
    if opened.times is not None and opened.clock is not None and any(piece.period for piece in pieces):
        newest = max(piece.period[1] for piece in pieces if piece.period)
        is_flat = len(opened.clock.values) == opened.length
        if is_flat and len(at := (opened.times == newest).nonzero()[0]):
            return str(opened.clock.values[at[0]])
        return written_time(newest, opened.clock.calendar).replace("T", " ")
    if opened.index is None or opened.member_of(ledger.entries[pieces[-1].entry]) is None:
        return None
    return str(opened.index[opened.positions_of(ledger, pieces[-1])[-1]])


def history(folder: Path) -> list[Record]:
    """Every record so far. The model does not depend on them, so a line that was damaged is only lost."""
    path = folder / "history.jsonl"
    records = []
    for line in path.read_text(errors="replace").splitlines() if path.exists() else ():
        try:
            record = json.loads(line)
        except ValueError:
            continue
        if isinstance(record, dict) and isinstance(record.get("update"), int):
            records.append(record)
    return records


def write_record(folder: Path, record: Record) -> None:
    """Make the files agree with the published model's record. If they do, nothing is written."""
    records = history(folder)
    if record not in records:
        _replace(folder / "history.jsonl", "".join(f"{json.dumps(item)}\n" for item in [*records, record]))
    path = folder / "update.json"
    text = json.dumps(record, indent=2) + "\n"
    if not path.exists() or path.read_text(errors="replace") != text:
        _replace(path, text)


def _replace(path: Path, text: str) -> None:
    with replacing(path, locked=True) as stream:
        stream.write(text.encode())
