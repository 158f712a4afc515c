"""What an update writes about its new rows before it folds them in."""

from __future__ import annotations

import warnings
from typing import Any

import dask.array as da
import numpy as np
import xarray as xr

from scalable_fa.data.output.writer import write
from scalable_fa.engine.budget.resources import give_back_memory
from scalable_fa.engine.system.doubts import trusting
from scalable_fa.models.core.anomalies import with_new_groups
from scalable_fa.operations.update.intake.arrivals import Arrivals
from scalable_fa.operations.update.intake.ledger import Ledger, Piece
from scalable_fa.operations.update.intake.source import Opened, Positions, chained
from scalable_fa.operations.update.records import Record
from scalable_fa.operations.update.state import State

MONITORED = ["t2", "spe", "p_value", "t2_limit", "spe_limit"]


def write_scores(
    state: State, arrivals: Arrivals, ledger: Ledger, pieces: list[Piece], level: float
) -> tuple[Ledger, Record]:
    """Score new pieces under the published model, and commit the ledger with their alarms, which is returned."""
    opened = arrivals.opened
    first = pieces[0].number
    counts = [piece.count for piece in pieces]
    give_back_memory()
    found = _scores_of(state.model, opened, chained(opened.positions_of(ledger, piece) for piece in pieces), level)
    if opened.dim not in found.coords:
        found = found.assign_coords({opened.dim: np.arange(first, first + sum(counts))})
    source = arrivals.recognition.source
    if source.is_tabular and not source.is_one_file and "file" not in found.coords:
        names = [_repeated(arrivals.members[piece.entry].name, piece.count) for piece in pieces]
        found = found.assign_coords(file=(opened.dim, da.concatenate(names).rechunk(found.p_value.chunks)))
    alarms = opened.by_rows((found.p_value < level).transpose(*opened.sizes).values)
    ledger = ledger.with_pieces(map(Piece.with_alarms, pieces, np.split(alarms, np.cumsum(counts)[:-1])))
    name = f"{state.record['built_at_update']:06d}-{first:012d}-{first + sum(counts):012d}.zarr"
    path = state.folder / "scores" / name
    arrivals.check_still(pieces)
    with state.noting(ledger, path):
        write(found.assign_attrs(update=state.record["update"], level=level), path)
    return ledger, {"first_row": first, "rows_scored": sum(counts), "alarms": int(alarms.sum()), "path": str(path)}


def _repeated(name: str, count: int) -> da.Array:
    return da.broadcast_to(da.from_array(np.array([name], object), chunks=1), (count,), chunks=(2**16,))


def _scores_of(model: Any, opened: Opened, positions: Positions, level: float) -> xr.Dataset:
    """The scores, likelihoods and monitoring of some rows, lazily. They are NaN in a season not yet seen."""
    rows = opened.rows(positions)
    if (wider := with_new_groups(model, opened.table_of(positions))) is not model:
        new = wider.anomalies_["groups"][len(model.anomalies_["groups"]) :]
        unseen = f"{model.climatology} {', '.join(map(str, new))}"
        warnings.warn(f"The climatology has not seen {unseen} yet, so those rows have no scores.", stacklevel=2)
        model = wider
    # A state of an earlier release goes on as it did, and rows that are far from the model are alarms.
    with trusting(["uncalibrated", "anomalies", "distant_trend"]):
        scores = model.transform(rows)
        likelihood = model.score_samples(rows)
        blame = model.contributions(rows).astype(np.float32)
        distances = model.monitor(rows, level=level)[MONITORED]
    if not isinstance(scores, xr.DataArray):
        scores = ((opened.dim, "component"), scores)
        likelihood = ((opened.dim,), likelihood)
        blame = ((opened.dim, "feature"), blame)
    several = isinstance(blame, xr.Dataset) and len(blame) > 1
    by_variable = blame.items() if isinstance(blame, xr.Dataset) else [(None, blame)]
    blames = {f"contributions_{name}" if several else "contributions": item for name, item in by_variable}
    return xr.Dataset({"scores": scores, "log_likelihood": likelihood, **distances, **blames})
