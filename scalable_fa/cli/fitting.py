"""`fit` and `plan`."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

import scalable_fa as sfa
from scalable_fa.cli.flags import Input, Output, Overwrite, Settings, command, read_values
from scalable_fa.cli.running import NOT_CONVERGED, Running


def check_output(output: str, overwrite: bool, *inputs: str | None) -> None:
    """Find a bad output before the work, and never replace what the command reads."""
    from scalable_fa.data import publishing
    from scalable_fa.data.opening import shown

    target = Path(output).expanduser().resolve()
    for path in filter(None, inputs):
        used = Path(path).expanduser().resolve()
        if used.is_relative_to(target) or (target.is_relative_to(used) and used.name.endswith(".zarr")):
            raise ValueError(
                f"The output {shown(output)} would replace {shown(path)} or lie inside it, and this command "
                "uses that. Choose another path."
            )
    publishing.check_output(output, overwrite)


@command
def fit(
    source: Input,
    output: Output,
    settings: Settings,
    running: Running,
    sample_weight: Annotated[
        str | None, typer.Option(help="A .npy, Zarr or NetCDF file with a weight for each row.")
    ] = None,
    checkpoint: Annotated[str | None, typer.Option(metavar="DIR", help="Keep progress here; a rerun resumes.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Fit a model and save it."""
    from scalable_fa.cli.inspecting import overview_lines
    from scalable_fa.data.opening import shown

    model, data = settings.estimator(), sfa.open_data(source, running.var)
    check_output(output, overwrite, source, checkpoint)
    with running.started():
        model.fit(data, sample_weight=sample_weight and read_values(sample_weight), checkpoint=checkpoint)
    model.save(output, overwrite)
    running.say("\n".join([*overview_lines(model), f"Saved to {shown(output)}"]))
    if not model.converged_:
        raise typer.Exit(NOT_CONVERGED)


@command
def plan(
    source: Input,
    settings: Settings,
    running: Running,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Predict the solver, passes and peak memory of a fit, from metadata alone."""
    model, data = settings.estimator(), sfa.open_data(source, running.var)
    with running.started():
        found = sfa.plan(model, data)
    typer.echo(json.dumps(dataclasses.asdict(found), indent=2) if as_json else found)
