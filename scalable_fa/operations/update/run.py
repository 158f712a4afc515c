"""A scheduled update: fold the new rows of a growing input into a model. See `docs/unattended.md`.

All that must agree with the model is its attribute `update_`, so saving it is the one step that commits.
"""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
from contextlib import ExitStack, nullcontext, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np

from scalable_fa.data.align.match import match
from scalable_fa.data.align.selection import described
from scalable_fa.data.files.opener import Paths
from scalable_fa.data.layout import Layout
from scalable_fa.data.output.guard import check_apart
from scalable_fa.data.output.publication import PathLike, check_output
from scalable_fa.data.output.writer import write
from scalable_fa.data.reading import Reading, with_reading_options
from scalable_fa.data.weights import feature_weights
from scalable_fa.engine.budget.resources import give_back_memory
from scalable_fa.engine.checkpoint import Identity
from scalable_fa.engine.system.files import TryLaterError
from scalable_fa.engine.system.locks import exclusive
from scalable_fa.models.core.checks import check_count, is_number
from scalable_fa.models.factor_analysis import FactorAnalysis
from scalable_fa.models.linear import Linear
from scalable_fa.models.registry import load
from scalable_fa.models.storage.identity import identity_of
from scalable_fa.operations.update.checksums import Seal
from scalable_fa.operations.update.fold import Folding
from scalable_fa.operations.update.readiness import check_still, check_written
from scalable_fa.operations.update.records import Record, drift, history, write_record
from scalable_fa.operations.update.scores import scores_of
from scalable_fa.operations.update.source import Growth, Piece
from scalable_fa.operations.update.start import check_can_go_on, opened_start, rows_held
from scalable_fa.solvers.components import is_integer

FORMAT_VERSION = 1
LATEST = "latest.zarr"
WRITTEN = (LATEST, "update.json", "history.jsonl", "draft", "lock")  # in a state
log = logging.getLogger("scalable_fa")


@dataclass(frozen=True)
class Outcome:
    """What one run of `update` did.

    Attributes
    ----------
    rows, held_back : int
        The rows that the model holds, and the newest ones that were left for later.
    published, scored : dict or None
        The records of any model that it published, and of any scores that it wrote.
    """

    rows: int
    held_back: int
    published: Record | None = None
    scored: Record | None = None


@with_reading_options
def update(
    estimator: Any,
    source: Paths,
    state: PathLike,
    *,
    holdback: int = 0,
    frozen: bool = False,
    score: bool = False,
    rebuild: bool = False,
    storage_options: dict[str, Any] | None = None,
    keep_rank: int | None = None,
    half_life: float | None = None,
    start_from: Any = None,
    **options: Any,
) -> Outcome:
    """Bring a saved model up to date with a growing input, reading only the new rows.

    The options from `variables` on say how to read `source`, as for `open_data`. They must not change. Any
    that the state's model or `start_from` keeps in its `reading_` may be left out.

    Parameters
    ----------
    estimator : PCA, PPCA or FactorAnalysis
        The settings. It is not changed.
    source : path, glob or URL, or a list of them
        The input, which grows along time or else its first sample dimension. A folder of Parquet files grows by files.
    state : path
        A folder on a local or shared disk. The model is `latest.zarr` in it.
    holdback : int, default 0
        How many of the newest rows to leave for later.
    frozen : bool, default False
        Score the new rows and keep the model. A later update still folds them in.
    score : bool, default False
        Write the new rows' scores, likelihoods, `monitor` and `contributions` under the model as it was before them,
        to `state/scores`.
    rebuild : bool, default False
        Start again from the first row. The old model stays until the new one is whole.
    storage_options : dict, optional
        Passed to fsspec for `source`.
    keep_rank : int, optional
        For PCA and PPCA: keep only so many directions of the covariance. Data that is too wide for all of it keeps 8
        for each component by default. Updates are then approximate, as their records say; a rebuild is exact.
    half_life : float, optional
        A row's weight halves with every so many newer rows.
    start_from : fitted model or its path, optional
        Where the state has no model yet, one to score with or to go on from. Rows that it has seen are passed over.
    **options

    Returns
    -------
    Outcome

    Raises
    ------
    TryLaterError
        If another run holds the state, or the input is still being written.
    """
    reading = Reading(**options)
    _check_request(estimator, state, holdback, frozen, rebuild)
    _check_memory(estimator, keep_rank, half_life)
    folder = Path(state).expanduser()
    check_apart(folder, source, names=WRITTEN, source_options=storage_options)
    with exclusive(folder, f"the state {state}"), ExitStack() as stack:
        previous = _previous(folder, rebuild)
        if frozen and previous is None and start_from is None:
            raise ValueError(f"There is no model in {state} to keep frozen. Run once without it, or give --start-from.")
        afresh = rebuild or previous is None
        known = () if afresh else previous.update_.get("tables", ())
        start = opened_start(start_from, estimator) if start_from is not None and afresh else None
        model = start if afresh else previous
        if model is not None:
            stack.enter_context(model._trusting())
        layout = model.layout_ if model is not None and model.reading_ else None
        growth = Growth.open(source, reading, estimator.dim, storage_options, known, layout)
        folding = Folding(estimator, growth, keep_rank, half_life)
        run = _Run(folding, growth.pieces(), folder, previous, afresh)
        if start is not None:
            run = run.begun_with(start, frozen)
        stop = max(growth.length - holdback, 0)
        run.check_continues()
        scored = run.score(stop) if (score or frozen) and not run.afresh else None
        published = None if frozen else run.fold(stop)
    return Outcome(stop if published else run.seal.rows, growth.length - stop, published, scored)


def _check_request(estimator: Any, state: PathLike, holdback: int, frozen: bool, rebuild: bool) -> None:
    if not isinstance(estimator, Linear):
        raise ValueError("Only pca, ppca and fa can be updated, as only they need no more than a covariance.")
    if estimator._summary_form is None:
        raise ValueError(f"--solver {estimator.solver} reads all the rows, so it cannot update. Leave it out.")
    if "://" in str(state):
        raise ValueError("The state must be a folder on a local or shared disk, where it can be locked.")
    if holdback < 0:
        raise ValueError(f"--holdback must not be negative, but it is {holdback}.")
    if frozen and rebuild:
        raise ValueError("--frozen keeps the model and --rebuild replaces it. Choose one.")


def _check_memory(estimator: Any, keep_rank: Any, half_life: Any) -> None:
    """Refuse bad values of the arguments that say how much a state remembers."""
    if half_life is not None and not (is_number(half_life) and 1 <= float(half_life) < np.inf):
        raise ValueError(f"half_life must be a number of rows, from 1, not {half_life!r}.")
    if keep_rank is None:
        return
    check_count("keep_rank", keep_rank)
    if isinstance(estimator, FactorAnalysis):
        raise ValueError("keep_rank is for pca and ppca. A factor analysis needs the whole covariance.")
    if is_integer(estimator.n_components) and keep_rank < estimator.n_components:
        raise ValueError(f"keep_rank={keep_rank} is below n_components. Give several times as many; the default is 8.")


def _previous(folder: Path, rebuild: bool) -> Any:
    """The published model, with any record that a crash kept from being written put beside it."""
    try:
        model = load(folder / LATEST)
        _check_state(model, folder / LATEST)
    except FileNotFoundError:
        return None
    except ValueError as error:
        if not _made_by_update(folder):
            raise ValueError(
                f"{folder / LATEST} was not written by update, so it is never replaced. Give the state a folder of "
                "its own. To go on from a saved model, pass that as --start-from."
            ) from None
        if rebuild:
            return None
        raise ValueError(f"{error} To start again, pass --rebuild.") from None
    write_record(folder, model.update_["record"])
    return model


def _check_state(model: Any, path: Path) -> None:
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


@dataclass(frozen=True)
class _Run:
    """One run under the lock. When it starts `afresh`, `previous` is only something to align with."""

    folding: Folding
    pieces: list[Piece]
    folder: Path
    previous: Any
    afresh: bool

    @property
    def estimator(self) -> Any:
        return self.folding.estimator

    @property
    def growth(self) -> Growth:
        return self.folding.growth

    def begun_with(self, model: Any, frozen: bool) -> _Run:
        """Publish a model from elsewhere as the first of this state, and give the run that goes on from it."""
        match(model.layout_, self.growth.table.layout, "the model of start_from")
        held = rows_held(model, self.growth, self.pieces)
        if not frozen:
            check_can_go_on(model, self.growth, held)
        log.info("the model to start from holds the first %d rows of the input", held)
        seal = Seal().extended(self.growth, self.pieces, held) if held else Seal()
        approximate = model.summary_ is not None and model.summary_.is_truncated
        self._publish(model, seal, self._record(model, held, held, None, approximate))
        return replace(self, previous=model, afresh=False)

    @property
    def seal(self) -> Seal:
        return Seal() if self.afresh else Seal(**self.previous.update_["seal"])

    def check_continues(self) -> None:
        if self.afresh:
            return
        identity = self._identity(self.previous.layout_)
        for name, begun in identity.differences(self.previous.update_["settings"]).items():
            raise ValueError(
                f"The state in {self.folder} was built with {name}={begun!r}, and this run has "
                f"{identity.values[name]!r}. Use the same settings, or pass --rebuild to start again with the new ones."
            )
        try:
            match(self.previous.layout_, self.growth.table.layout, "the model")
        except ValueError as error:
            raise ValueError(f"{error} To start again, pass --rebuild.") from None
        self.seal.check(self.growth, self.pieces)

    def _identity(self, layout: Layout) -> Identity:
        """What the state belongs to, if its model has this layout."""
        growth = self.growth
        reading = growth.reading
        codes = (*sorted(map(float, reading.numeric_codes)), *sorted(reading.text_codes))
        weights = self.estimator.feature_weights
        if not isinstance(weights, str | None):
            weights = hashlib.sha256(feature_weights(layout, weights).astype("<f8").tobytes()).hexdigest()[:16]
        return identity_of(
            self.estimator,
            feature_weights=weights,
            dim=growth.dim,
            other_sample_dims={dim: size for dim, size in growth.sizes.items() if dim != growth.dim},
            variables=tuple(sorted(str(field.name) for field in growth.table.layout.fields if field.name)),
            # Each is None by default, which is what a state that lacks it is taken to have.
            keep_rank=self.folding.keep_rank,
            half_life=self.folding.half_life,
            concat_dim=reading.concat_dim,
            missing_value=codes or None,
            valid_range=None if reading.valid_range else False,
            sel=described(reading.sel) or None,
            **reading.identity,
        )

    def score(self, stop: int) -> Record | None:
        """The names of the stores already written say where to begin, so no count can get out of step."""
        record = self.previous.update_["record"]
        prefix = f"{record['built_at_update']:06d}"
        done = (self.folder / "scores").glob(f"{prefix}-{'[0-9]' * 12}-{'[0-9]' * 12}.zarr")
        start = max([self.seal.rows, *(int(path.stem.rpartition("-")[2]) for path in done)])
        if stop <= start:
            return None
        path = self.folder / "scores" / f"{prefix}-{start:012d}-{stop:012d}.zarr"
        check_written(self.growth, self.pieces, self.seal, start, stop)
        give_back_memory()
        write(scores_of(self.previous, self.growth, start, stop).assign_attrs(update=record["update"]), path)
        return {"first_row": start, "rows_scored": stop - start, "path": str(path)}

    def fold(self, stop: int) -> Record | None:
        start = self.seal.rows
        if stop <= start:
            if self.afresh and self.previous is not None:
                raise ValueError("--holdback leaves no rows to rebuild from, so the model was kept.")
            return None
        check_output(self.folder / LATEST, overwrite=True)
        check_written(self.growth, self.pieces, self.seal, start, stop)
        # Sealed before it is read, so that a write in between can raise an alarm but never hide from one.
        seal = self.seal.extended(self.growth, self.pieces, stop)
        model, approximate = self._fitted(start, stop)
        model, moved = self._aligned(model)
        check_still(self.growth, self.pieces, seal)
        record = self._record(model, start, stop, moved, approximate)
        self._publish(model, seal, record)
        return record

    def _publish(self, model: Any, seal: Seal, record: Record) -> None:
        model.update_ = {
            "format_version": FORMAT_VERSION,
            "settings": self._identity(model.layout_).values,
            "record": record,
            "seal": dataclasses.asdict(seal),
            "tables": self.growth.table_names,
        }
        model.save(self.folder / LATEST, overwrite=True, keep_rows=True)
        write_record(self.folder, record)

    def _fitted(self, start: int, stop: int) -> tuple[Any, bool]:
        """The new model, and whether it is approximate."""
        earlier = None if self.afresh else self.previous.summary_
        if not self.afresh:
            check_can_go_on(self.previous, self.growth, start)
        learnt = None if earlier is None else self.previous._settled()
        model, approximate = self.folding.fitted(earlier, 0 if earlier is None else start, stop, learnt)
        if not model.is_fitted:
            raise TryLaterError(f"The first {stop} row(s) are too few, or too alike, for a model. Wait for more.")
        return model, approximate

    def _aligned(self, model: Any) -> tuple[Any, Record | None]:
        if self.previous is not None:
            with suppress(ValueError) if self.afresh else nullcontext():  # a rebuild may be of other features
                aligned = model.align_to(self.previous)
                same = match(self.previous.layout_, model.layout_, "the model") is None
                return aligned, drift(self.previous, aligned) if same else None
        return model, None

    def _record(self, model: Any, start: int, stop: int, moved: Record | None, approximate: bool) -> Record:
        number = 1 + max((item["update"] for item in history(self.folder)), default=0)
        index = self.growth.index
        return {
            "update": number,
            "built_at_update": number if self.afresh else self.previous.update_["record"]["built_at_update"],
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "first_row": start,
            "rows_added": stop - start,
            "rows": stop,
            "last_label": None if index is None or not stop else str(index[stop - 1]),
            "n_samples": model.n_samples_,
            "n_components": int(model.n_components_),
            "converged": model.converged_,
            "approximate": approximate,
            "drift": moved,
        }
