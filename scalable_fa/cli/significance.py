"""The commands that say how sure a model is: `regress` and `bootstrap`."""

from __future__ import annotations

from typing import Annotated

from typer import Option

import scalable_fa as sfa
from scalable_fa.cli.apply import Dims, opened
from scalable_fa.cli.flags import Input, Modes, Output, Overwrite, SampleWeight, Saved, command, read_values
from scalable_fa.cli.inputs import Second
from scalable_fa.cli.run import RunOptions


@command
def regress(
    saved: Saved,
    source: Input,
    output: Output,
    second: Second,
    modes: Modes,
    running: RunOptions,
    anomalies: Annotated[
        bool, Option("--anomalies", help="Remove the second field's own climatology and trend, as the model did.")
    ] = False,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write another field's slope, correlation and p-value on each component."""
    second.check(True, "regress")
    with opened("regress", saved, source, output, overwrite, dim, running, *second.files) as (model, data):
        other = second.open(source, running, model.dim, output)
        sfa.write(modes.of(model).regress(data, other, anomalies=anomalies), output, overwrite)


@command
def bootstrap(
    saved: Saved,
    source: Input,
    output: Output,
    running: RunOptions,
    n_resamples: Annotated[int, Option(help="How many times to resample.")] = 200,
    block: Annotated[int, Option(metavar="ROWS", help="The length of the runs of rows that are drawn.")] = 1,
    random_state: Annotated[int, Option(help="The seed.")] = 0,
    sample_weight: SampleWeight = None,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write 95% intervals for the components and their shares, from the data of the fit."""
    with opened("bootstrap", saved, source, output, overwrite, dim, running, sample_weight) as (model, data):
        weights = sample_weight and read_values(sample_weight)
        intervals = sfa.bootstrap(model, data, n_resamples, block, sample_weight=weights, random_state=random_state)
        sfa.write(intervals, output, overwrite)
