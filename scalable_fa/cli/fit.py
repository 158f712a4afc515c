"""`demo`, `fit`, `select` and `plan`."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated, Any

import typer

import scalable_fa as sfa
from scalable_fa.cli.flags import Input, Overwrite, SampleWeight, Settings, command, row_weights
from scalable_fa.cli.inputs import Second, open_input
from scalable_fa.cli.run import NOT_CONVERGED, RunOptions


def check_output(output: str, overwrite: bool, *inputs: Any, is_model: bool = False) -> None:
    """Find a bad output before the work. A model is a Zarr store, whatever its name."""
    from scalable_fa.data.output import publication, writer
    from scalable_fa.data.output.guard import check_apart

    check_apart(output, *inputs)
    check = publication.check_output if is_model else writer.check_result
    check(output, overwrite)


def _fields(
    source: list[str],
    settings: Settings,
    second: Second,
    running: RunOptions,
    weights: Any = None,
    output: str | None = None,
) -> list[Any]:
    """The one or two inputs of a fit."""
    second.check(settings.paired, f"--model {settings.model}")
    first = open_input(source, running.reading, weights=weights, output=output)
    return [first, second.open(source, running, settings.dim, output)] if settings.paired else [first]


def _published_matrix(fields: list[Any], n_samples: float) -> Any:
    """The summary of an input that is a covariance or correlation matrix."""
    import pandas as pd

    from scalable_fa.data.table import open_table
    from scalable_fa.engine.budget.resources import require_memory
    from scalable_fa.models.core.rowwise import reduce_rows
    from scalable_fa.solvers.plan.costs import FLOAT
    from scalable_fa.solvers.plan.em_costs import map_needs

    if len(fields) > 1:
        raise ValueError("--n-samples is for pca, ppca and fa, which can be fitted to a covariance matrix.")
    table = open_table(fields[0]).with_sizes()
    size, width = table.matrix.shape
    if size != width:
        raise ValueError(
            f"--n-samples takes a square matrix, and this input has {size} rows and {width} columns. Name any column "
            "of labels with --index."
        )
    require_memory(6 * width * width * FLOAT, "A covariance matrix", "Fit the rows themselves")
    rows = reduce_rows(table, lambda panel: panel, map_needs(width, 1), "reading")
    return sfa.Summary.from_covariance(pd.DataFrame(rows.values, columns=table.layout.column_labels()), n_samples)


@command
def demo(rows: Annotated[int, typer.Option(min=1000, help="Rows of planted data.")] = 655_360) -> None:
    """Fit four models to a planted store and one to real data, and show what to try next."""
    from scalable_fa.cli.demo import run

    run(rows)


@command
def fit(
    source: Input,
    output: Annotated[str, typer.Option("--output", "-o", help="Where to save the model, as Zarr.")],
    settings: Settings,
    second: Second,
    running: RunOptions,
    sample_weight: SampleWeight = None,
    checkpoint: Annotated[str | None, typer.Option(metavar="DIR", help="Keep progress here; a rerun resumes.")] = None,
    n_samples: Annotated[
        float | None, typer.Option(metavar="N", help="INPUT is a covariance or correlation matrix of N samples.")
    ] = None,
    overwrite: Overwrite = False,
    keep_rows: Annotated[
        bool, typer.Option("--keep-rows", help="Also save a summary from which the rows could be recovered.")
    ] = False,
) -> None:
    """Fit a model and save it."""
    model = settings.estimator()
    check_output(output, overwrite, *source, *second.files, checkpoint, sample_weight, *settings.files, is_model=True)
    of_rows = row_weights(sample_weight)
    fields = _fields(source, settings, second, running, of_rows, output)
    with running.started():
        if n_samples is not None:
            fields = [_published_matrix(fields, n_samples)]
        model.fit(*fields, sample_weight=of_rows, checkpoint=checkpoint)
    _save(model, output, overwrite, running, keep_rows)


def _save(model: Any, output: str, overwrite: bool, running: RunOptions, keep_rows: bool = False) -> None:
    from scalable_fa.data.addresses import shown
    from scalable_fa.models.results.tables import key_facts_table

    model.save(output, overwrite, keep_rows=keep_rows)
    running.say(f"{key_facts_table(model).as_text()}\nSaved to {shown(output)}")
    if not model.converged_:
        raise typer.Exit(NOT_CONVERGED)


@command
def select(
    source: Input,
    settings: Settings,
    running: RunOptions,
    output: Annotated[str | None, typer.Option("--output", "-o", help="Where to save the best model, as Zarr.")] = None,
    criterion: Annotated[
        str, typer.Option(help="bic, aic, cv, or impute: the error in filling hidden values.")
    ] = "bic",
    folds: Annotated[
        str, typer.Option(help="For cv and impute: how many. For cv also a label, such as time.year.")
    ] = "5",
    sample_weight: SampleWeight = None,
    checkpoint: Annotated[str | None, typer.Option(metavar="DIR", help="For impute: keep progress here.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Compare models of several sizes, such as -k 1-8 --dynamics 0,1, and save the best."""
    model, grid = settings.grid()
    if output is not None:
        check_output(output, overwrite, *source, checkpoint, sample_weight, *settings.files, is_model=True)
    weights = row_weights(sample_weight)
    data = open_input(source, running.reading, weights=weights, output=output)
    division = int(folds) if folds.isdecimal() else folds
    with running.started():
        chosen = sfa.select(
            model, data, criterion, folds=division, sample_weight=weights, checkpoint=checkpoint, **grid
        )
    typer.echo(chosen.table.to_string(index=False))
    typer.echo("Best: " + ", ".join(f"{name}={getattr(chosen.best, name)}" for name in grid))
    if output is not None:
        _save(chosen.best, output, overwrite, running)


@command
def plan(
    source: Input,
    settings: Settings,
    second: Second,
    running: RunOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Predict the solver, passes and peak memory of a fit, from metadata alone."""
    model = settings.estimator()
    fields = _fields(source, settings, second, running)
    with running.started():
        found = sfa.plan(model, *fields)
    typer.echo(json.dumps(dataclasses.asdict(found), indent=2) if as_json else found)
