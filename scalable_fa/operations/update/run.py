"""A scheduled update: fold the new rows of a growing input into a model. See `docs/unattended.md`.

All that must agree with the model is its attribute `update_`, so saving it is the one step that commits.
"""

from __future__ import annotations

import dataclasses
import hashlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import dask
import numpy as np
import xarray as xr
from sklearn.base import clone

from scalable_fa.data.matching import match
from scalable_fa.data.opening import Paths
from scalable_fa.data.output.publishing import PathLike, check_output
from scalable_fa.data.output.writing import write
from scalable_fa.data.selecting import Selection, described
from scalable_fa.data.weights import feature_weights
from scalable_fa.engine.checkpoint import Identity
from scalable_fa.engine.files import TryLaterError, exclusive, naming_failures
from scalable_fa.models.identity import identity_of
from scalable_fa.models.linear import Linear
from scalable_fa.models.registry import load
from scalable_fa.operations.update.checksums import Seal
from scalable_fa.operations.update.readiness import check_still, check_written
from scalable_fa.operations.update.records import Record, drift, history, write_record
from scalable_fa.operations.update.source import Growth, Piece

FORMAT_VERSION = 1
LATEST = "latest.zarr"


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


def update(
    estimator: Any,
    source: Paths,
    state: PathLike,
    *,
    variables: Sequence[str] | None = None,
    holdback: int = 0,
    frozen: bool = False,
    score: bool = False,
    rebuild: bool = False,
    storage_options: dict[str, Any] | None = None,
    concat_dim: str | None = None,
    missing_value: float | Sequence[float] | None = None,
    valid_range: bool = True,
    sel: Selection | None = None,
    index: str | Sequence[str] | None = None,
    header: int | None = None,
) -> Outcome:
    """Bring a saved model up to date with a growing input, reading only the new rows.

    Parameters
    ----------
    estimator : PCA, PPCA or FactorAnalysis
        The settings. It is not changed.
    source : path, glob or URL, or a list of them
        The input, which grows along time or else its first sample dimension. A folder of Parquet files grows by files.
    state : path
        A folder on a local or shared disk. The model is `latest.zarr` in it.
    variables : list of str, optional
        The variables to use. By default all.
    holdback : int, default 0
        How many of the newest rows to leave for later.
    frozen : bool, default False
        Score the new rows and keep the model. A later update still folds them in.
    score : bool, default False
        Write the new rows' scores under the model as it was before them, to `state/scores`.
    rebuild : bool, default False
        Start again from the first row. The old model stays until the new one is whole.
    storage_options : dict, optional
        Passed to fsspec for `source`.
    concat_dim, missing_value, valid_range, sel, index, header
        How to read `source`, as for `open_data`. They must be the same in every run.

    Returns
    -------
    Outcome

    Raises
    ------
    TryLaterError
        If another run holds the state, or the input is still being written.
    """
    _check_request(estimator, state, holdback, frozen, rebuild)
    folder = Path(state).expanduser()
    with naming_failures(folder):
        folder.mkdir(parents=True, exist_ok=True)
    with exclusive(folder / "lock", f"the state {state}"):
        previous = _previous(folder, rebuild)
        if frozen and previous is None:
            raise ValueError(f"There is no model in {state} to keep frozen. Run once without --frozen.")
        options: dict[str, Any] = {
            "concat_dim": concat_dim,
            "missing_value": missing_value,
            "valid_range": valid_range,
            "sel": sel,
        }
        options |= {"index": index, "header": header}
        known = () if rebuild or previous is None else previous.update_.get("tables", ())
        growth = Growth.open(source, variables, estimator.dim, storage_options, known, **options)
        run = _Run(estimator, growth, growth.pieces(), folder, previous, rebuild or previous is None)
        stop = max(growth.length - holdback, 0)
        run.check_continues()
        scored = run.score(stop) if (score or frozen) and not run.afresh else None
        published = None if frozen else run.fold(stop)
    return Outcome(stop if published else run.seal.rows, growth.length - stop, published, scored)


def _check_request(estimator: Any, state: PathLike, holdback: int, frozen: bool, rebuild: bool) -> None:
    if not isinstance(estimator, Linear):
        raise ValueError("Only pca, ppca and fa can be updated, as only they need no more than a covariance.")
    if estimator.summary_form is None:
        raise ValueError(f"--solver {estimator.solver} reads all the rows, so it cannot update. Leave it out.")
    if "://" in str(state):
        raise ValueError("The state must be a folder on a local or shared disk, where it can be locked.")
    if holdback < 0:
        raise ValueError(f"--holdback must not be negative, but it is {holdback}.")
    if frozen and rebuild:
        raise ValueError("--frozen keeps the model and --rebuild replaces it. Choose one.")


def _previous(folder: Path, rebuild: bool) -> Any:
    """The published model, with any record that a crash kept from being written put beside it."""
    try:
        model = load(folder / LATEST)
        _check_state(model, folder / LATEST)
    except FileNotFoundError:
        return None
    except ValueError as error:
        if rebuild:
            return None
        raise ValueError(f"{error} To start again, pass --rebuild.") from None
    write_record(folder, model.update_["record"])
    return model


def _check_state(model: Any, path: Path) -> None:
    if "update_" not in model.fitted_attributes():
        raise ValueError(f"{path} was not written by update, so there is no telling which rows it holds.")
    if model.update_["format_version"] > FORMAT_VERSION:
        raise ValueError(f"{path} was updated by a newer scalable-fa. Upgrade to go on from it.")


@dataclass(frozen=True)
class _Run:
    """One run under the lock. When it starts `afresh`, `previous` is only something to align with."""

    estimator: Any
    growth: Growth
    pieces: list[Piece]
    folder: Path
    previous: Any
    afresh: bool

    @property
    def seal(self) -> Seal:
        return Seal() if self.afresh else Seal(**self.previous.update_["seal"])

    def check_continues(self) -> None:
        if self.afresh:
            return
        identity = self._identity()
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

    def _identity(self) -> Identity:
        """What the state belongs to."""
        growth = self.growth
        codes = growth.options["missing_value"]
        weights = self.estimator.feature_weights
        if not isinstance(weights, str | None):
            layout = growth.table.layout if self.afresh else self.previous.layout_
            weights = hashlib.sha256(feature_weights(layout, weights).astype("<f8").tobytes()).hexdigest()[:16]
        return identity_of(
            self.estimator,
            feature_weights=weights,
            dim=growth.dim,
            other_sample_dims={dim: size for dim, size in growth.sizes.items() if dim != growth.dim},
            variables=tuple(sorted(str(field.name) for field in growth.table.layout.fields if field.name)),
            # Each is None by default, which is what a state that lacks it is taken to have.
            concat_dim=growth.options["concat_dim"],
            missing_value=None if codes is None else tuple(sorted(map(float, np.ravel(codes)))),
            valid_range=None if growth.options["valid_range"] else False,
            sel=described(growth.options["sel"] or {}) or None,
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
        write(self._scores(start, stop).assign_attrs(update=record["update"]), path)
        return {"first_row": start, "rows_scored": stop - start, "path": str(path)}

    def _scores(self, start: int, stop: int) -> xr.Dataset:
        rows = self.growth.rows(start, stop)
        dim = self.growth.dim
        scores = self.previous.transform(rows)
        likelihood = self.previous.score_samples(rows)
        if not isinstance(scores, xr.DataArray):
            scores = ((dim, "component"), scores)
            likelihood = ((dim,), likelihood)
        found = xr.Dataset({"scores": scores, "log_likelihood": likelihood})
        return found if dim in found.coords else found.assign_coords({dim: np.arange(start, stop)})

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
        model, moved = self._aligned(self._fitted(start, stop))
        check_still(self.growth, self.pieces, seal)
        record = self._record(model, start, stop, moved)
        model.update_ = {
            "format_version": FORMAT_VERSION,
            "settings": self._identity().values,
            "record": record,
            "seal": dataclasses.asdict(seal),
            "tables": self.growth.table_names,
        }
        model.save(self.folder / LATEST, overwrite=True)
        write_record(self.folder, record)
        return record

    def _fitted(self, start: int, stop: int) -> Any:
        model = clone(self.estimator)
        if not self.afresh:
            model.summary_ = self.previous.summary_
        with dask.config.set({"scalable_fa.allow_absent_chunks": True}):  # they have been judged already
            model.partial_fit(self.growth.rows(start, stop))
        if not model.is_fitted:
            raise TryLaterError(f"The first {stop} row(s) are too few, or too alike, for a model. Wait for more.")
        return model

    def _aligned(self, model: Any) -> tuple[Any, Record | None]:
        if self.previous is not None:
            with suppress(*([ValueError] if self.afresh else [])):  # a rebuild may be of other features
                aligned = model.align_to(self.previous)
                same = match(self.previous.layout_, model.layout_, "the model") is None
                return aligned, drift(self.previous, aligned) if same else None
        return model, None

    def _record(self, model: Any, start: int, stop: int, moved: Record | None) -> Record:
        number = 1 + max((item["update"] for item in history(self.folder)), default=0)
        index = self.growth.index
        return {
            "update": number,
            "built_at_update": number if self.afresh else self.previous.update_["record"]["built_at_update"],
            "time": datetime.now(UTC).isoformat(timespec="seconds"),
            "first_row": start,
            "rows_added": stop - start,
            "rows": stop,
            "last_label": None if index is None else str(index[stop - 1]),
            "n_samples": model.n_samples_,
            "n_components": int(model.n_components_),
            "converged": model.converged_,
            "drift": moved,
        }
