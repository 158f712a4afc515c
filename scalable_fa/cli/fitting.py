"""`demo`, `fit` and `plan`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path, PurePath
from typing import Annotated, Any

import typer

import scalable_fa as sfa
from scalable_fa.cli.flags import NAMED_WEIGHTS, Input, Output, Overwrite, SampleWeight, Settings, command, row_weights
from scalable_fa.cli.inputs import Second, open_input
from scalable_fa.cli.running import NOT_CONVERGED, Running


def check_apart(output: str, *inputs: str | None) -> None:
    """Never replace what the command reads, nor write into it."""
    from scalable_fa.data.locations import filesystem, is_local, is_zarr, members, shown

    def place(files: Any, name: str) -> PurePath:
        return Path(name).resolve() if is_local(files) else PurePath(files.unstrip_protocol(name))

    target = place(*filesystem(output))
    for path in filter(None, inputs):
        files, pattern = filesystem(path)
        for name in members(files, pattern) or [pattern]:
            used = place(files, name)
            inside = target.is_relative_to(used) and is_zarr(files, name)
            # A variable is read with the coordinates beside it in its group.
            group = name.rstrip("/").rpartition("/")[0]
            beside = (
                target.parent == used.parent and is_zarr(files, group) and _is_array(files, f"{group}/{target.name}")
            )
            if used.is_relative_to(target) or inside or beside:
                raise ValueError(
                    f"The output {shown(output)} would replace {shown(path)} or lie inside it, and this command "
                    "uses that. Choose another path."
                )


def _is_array(files: Any, path: str) -> bool:
    if files.exists(f"{path}/zarr.json"):
        return json.loads(files.cat_file(f"{path}/zarr.json")).get("node_type") == "array"
    return files.exists(f"{path}/.zarray")


def check_output(output: str, overwrite: bool, *inputs: str | None, is_model: bool = False) -> None:
    """Find a bad output before the work. A model is a Zarr store, whatever its name."""
    from scalable_fa.data.output import publishing, writing

    check_apart(output, *inputs)
    check = publishing.check_output if is_model else writing.check_result
    check(output, overwrite)


def _fields(source: list[str], settings: Settings, second: Second, running: Running, weights: Any = None) -> list[Any]:
    """The one or two inputs of a fit."""
    second.check(settings.paired, f"--model {settings.model}")
    first = open_input(source, running.reading, weights=weights)
    return [first, second.open(source, running, settings.dim)] if settings.paired else [first]


@command
def demo(rows: Annotated[int, typer.Option(min=1000, help="Rows of planted data.")] = 655_360) -> None:
    """Fit four models to a planted store and one to real data, and show what to try next."""
    from scalable_fa.cli.demo import run

    run(rows)


@command
def fit(
    source: Input,
    output: Output,
    settings: Settings,
    second: Second,
    running: Running,
    sample_weight: SampleWeight = None,
    checkpoint: Annotated[str | None, typer.Option(metavar="DIR", help="Keep progress here; a rerun resumes.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit a model and save it."""
    from scalable_fa.data.locations import shown
    from scalable_fa.models.describing import overview_sheet

    model = settings.estimator()
    weights = None if settings.feature_weights in NAMED_WEIGHTS else settings.feature_weights
    check_output(
        output, overwrite, *source, *second.files, checkpoint, sample_weight, weights, settings.init, is_model=True
    )
    of_rows = row_weights(sample_weight)
    fields = _fields(source, settings, second, running, of_rows)
    with running.started():
        model.fit(*fields, sample_weight=of_rows, checkpoint=checkpoint)
    model.save(output, overwrite)
    running.say(f"{overview_sheet(model).as_text(0)}\nSaved to {shown(output)}")
    if not model.converged_:
        raise typer.Exit(NOT_CONVERGED)


@command
def plan(
    source: Input,
    settings: Settings,
    second: Second,
    running: Running,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Predict the solver, passes and peak memory of a fit, from metadata alone."""
    model = settings.estimator()
    fields = _fields(source, settings, second, running)
    with running.started():
        found = sfa.plan(model, *fields)
    typer.echo(json.dumps(dataclasses.asdict(found), indent=2) if as_json else found)
