"""`update`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Option

from scalable_fa.cli.flags import Input, Settings, command
from scalable_fa.cli.inputs import as_path
from scalable_fa.cli.run import NOT_CONVERGED, RunOptions

if TYPE_CHECKING:
    from scalable_fa.operations.update import Outcome


@command
def update(
    source: Input,
    state: Annotated[str, Option(metavar="DIR", help="Where the model is kept, as DIR/latest.zarr.")],
    settings: Settings,
    running: RunOptions,
    holdback: Annotated[int, Option(metavar="ROWS", help="Leave this many of the newest rows for later.")] = 0,
    frozen: Annotated[bool, Option("--frozen", help="Keep the model, and only score the new rows.")] = False,
    score: Annotated[bool, Option("--score", help="Score the new rows before folding them in.")] = False,
    rebuild: Annotated[bool, Option("--rebuild", help="Fit the input as it is now.")] = False,
    keep_rank: Annotated[
        int | None,
        Option(help="pca, ppca: keep only so many directions. Default, where all do not fit: 8 a component."),
    ] = None,
    half_life: Annotated[
        str | None, Option(metavar="AGE", help="A row's weight halves in this time, such as 30D, or so many rows.")
    ] = None,
    window: Annotated[
        str | None, Option(metavar="AGE", help="Keep only the rows of this time, such as 90D; with no dates, a number.")
    ] = None,
    exclude_below: Annotated[
        float, Option(metavar="P", help="With --score, rows of a smaller p-value are not folded. 0 folds all.")
    ] = 1e-6,
    start_from: Annotated[
        str | None, Option(metavar="MODEL", help="For a new state: a saved model to score with, or to go on from.")
    ] = None,
    as_json: Annotated[bool, Option("--json", help="Print what was done as JSON.")] = False,
) -> None:
    """Fold the new rows of a growing input into a PCA, PPCA or FA model."""
    from scalable_fa.operations import update as operation

    estimator = settings.estimator()
    with running.started():
        outcome = operation.update(
            estimator,
            as_path(source),
            state,
            holdback=holdback,
            frozen=frozen,
            score=score,
            rebuild=rebuild,
            keep_rank=keep_rank,
            half_life=_age(half_life),
            window=_age(window),
            exclude_below=exclude_below,
            start_from=start_from,
            **running.reading.given,
        )
    if as_json:
        typer.echo(json.dumps(dataclasses.asdict(outcome), indent=2))
    else:
        running.say("\n".join(_lines(outcome, f"{state.rstrip('/')}/{operation.LATEST}")))
    if outcome.published and not outcome.published["converged"]:
        raise typer.Exit(NOT_CONVERGED)


def _age(text: str | None) -> float | str | None:
    """A number of rows, or else a duration."""
    try:
        return text and float(text)
    except ValueError:
        return text


def _lines(outcome: Outcome, latest: str) -> Iterator[str]:
    if scored := outcome.scored:
        yield f"Scored {scored['rows_scored']:,} rows into {scored['path']}. Alarms: {scored['alarms']:,}"
    if record := outcome.published:
        yield f"Added {record['rows_added']:,} rows, {record['rows']:,} in all. Published {latest}"
        if record["rows_excluded"]:
            yield f"{record['rows_excluded']:,} alarms were kept out of the model."
        if record["approximate"]:
            yield "The model is approximate: gaps were filled, or only the leading directions kept. --rebuild is exact."
        if record["drift"]:
            yield f"The subspace turned by {record['drift']['subspace_degrees']:.3g} degrees."
    if not (scored or record):
        yield f"No new rows. The model holds {outcome.rows:,}."
    if outcome.held_back:
        yield f"{outcome.held_back:,} rows are held back."
