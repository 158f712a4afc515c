"""`info`, `export` and `report`, and a fitted model as JSON."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

import scalable_fa as sfa
from scalable_fa.cli.fit import check_output
from scalable_fa.cli.flags import Input, Modes, Output, Overwrite, SampleWeight, Saved, command, row_weights, steps_of
from scalable_fa.cli.inputs import as_path, open_input
from scalable_fa.cli.run import RunOptions

JSON_VALUES = 10_000
Training = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[INPUT]...", help="The training data, for scores, and for an FA with gaps or skewed items."
    ),
]


@command
def inspect(
    source: Input,
    running: RunOptions,
    dim: Annotated[list[str] | None, typer.Option(metavar="NAME", help="A sample dimension; may be repeated.")] = None,
    sample_weight: SampleWeight = None,
    preprocess: Annotated[list[str] | None, typer.Option(metavar="STEP", help="Steps to try, as for fit.")] = None,
) -> None:
    """Show how an input will be read, and every doubt about it."""
    options = running.reading.given
    weights = row_weights(sample_weight)
    if isinstance(weights, str) and "variables" in options:
        options["variables"] += (weights,)
    steps = steps_of(preprocess or [])
    with running.started():
        typer.echo(sfa.inspect(as_path(source), dim=dim or None, sample_weight=weights, preprocess=steps, **options))


@command
def info(
    saved: Saved,
    running: RunOptions,
    source: Training = None,
    sample_weight: SampleWeight = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cutoff: Annotated[float, typer.Option(help="Leave smaller loadings blank.")] = 0.1,
    standard_errors: Annotated[bool, typer.Option("--standard-errors", help="fa: give them too.")] = False,
    robust: Annotated[
        bool | None, typer.Option("--robust/--no-robust", help="fa: do without normality. Default: where it fails.")
    ] = None,
) -> None:
    """Describe a saved model."""
    model = sfa.load(saved)
    assessed = isinstance(model, sfa.FactorAnalysis) and not as_json
    if not assessed and (source or standard_errors or robust is not None):
        raise ValueError(
            "INPUT, --standard-errors and --robust are for the text about a factor analysis. Leave them out."
        )
    if not assessed:
        typer.echo(_as_json(model) if as_json else model.summary(cutoff=cutoff))
        return
    weights = row_weights(sample_weight)
    with model._trusting():
        data = open_input(source, running.reading, model.layout_, weights) if source else None
    with running.started():
        how = "auto" if robust is None else robust
        typer.echo(model.summary(data, weights, cutoff=cutoff, standard_errors=standard_errors, robust=how))


@command
def export(
    saved: Saved,
    output: Annotated[
        str, typer.Option("--output", "-o", help="A .nc file, with --kind also .csv or .parquet; or else Zarr.")
    ],
    modes: Modes,
    kind: Annotated[
        str | None,
        typer.Option(
            help="Write only patterns: component, regression, correlation, mean, homogeneous or heterogeneous."
        ),
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model's fitted quantities, or its patterns, with their coordinates."""
    from scalable_fa.data.addresses import shown

    model = modes.of(sfa.load(saved))
    check_output(output, overwrite, saved)
    sfa.write(model.to_dataset() if kind is None else _patterns(model, kind), output, overwrite)
    typer.echo(f"Wrote {shown(output)}")


def _patterns(model: Any, kind: str) -> Any:
    """A model's patterns as one Dataset. Those of an input that had no name are called `patterns`."""
    import xarray as xr

    from scalable_fa.models.core.estimator import fields_of
    from scalable_fa.models.paired.results import as_one

    found = [field.patterns(kind) for field in fields_of(model)]
    named = [item if isinstance(item, xr.Dataset) else item.to_dataset(name=item.name or "patterns") for item in found]
    return as_one(*named).assign_attrs(kind=kind)


@command
def report(
    saved: Saved,
    output: Output,
    running: RunOptions,
    source: Training = None,
    sample_weight: SampleWeight = None,
    overwrite: Overwrite = False,
) -> None:
    """Write one self-contained HTML page about a model."""
    from scalable_fa.data.output.guard import check_apart
    from scalable_fa.models.core.estimator import fields_of

    model = sfa.load(saved)
    weights = row_weights(sample_weight)
    with model._trusting():
        data = open_input(source, running.reading, fields_of(model)[0].layout_, weights) if source else None
    if "://" not in output:  # which `report` itself refuses
        check_apart(output, saved, source, sample_weight, data)
        _check_page(Path(output).expanduser())
    with running.started():
        sfa.report(model, output, overwrite=overwrite, X=data, sample_weight=weights)
    typer.echo(f"Wrote {output}")


def _check_page(path: Path) -> None:
    if not path.is_file():
        return
    with path.open("rb") as stream:
        start = stream.read(1024).lower()
    named = path.resolve().suffix.lower() in (".html", ".htm")
    if start and not named and not start.lstrip().startswith((b"<!doctype html", b"<html")):
        raise ValueError(f"{path} exists and is not an HTML page, so it is never overwritten. Choose another path.")


def _as_json(model: Any) -> str:
    from scalable_fa.data.output.storable import plain

    without_nan = json.loads(json.dumps(plain(_record(model))), parse_constant=lambda _: None)
    return json.dumps(without_nan, indent=2)


def _record(model: Any) -> dict[str, Any]:
    """A model's parameters, facts and small arrays. What it does not share with its fields is under `fields`."""
    from scalable_fa.models.core.estimator import fields_of
    from scalable_fa.models.results.quantities import arrays, facts

    fields = fields_of(model)
    first = fields[0]._fitted_attributes()
    attributes = {name: value for name, value in model._fitted_attributes().items() if value is first.get(name)}
    if len(fields) > 1:
        attributes["fields_"] = [_record(field) for field in fields]
    small = {name: values for name, (_, values) in arrays(attributes).items() if values.size <= JSON_VALUES}
    parameters = {
        name: value for name, value in model.get_params().items() if name != "feature_weights" or _is_name(value)
    }
    fitted = {name.rstrip("_"): value for name, value in (facts(attributes) | small).items()}
    return {"model": type(model).__name__, "parameters": parameters, "n_features": model.n_features_in_, **fitted}


def _is_name(weights: Any) -> bool:
    return all(isinstance(item, str | None) for item in (weights if isinstance(weights, tuple) else [weights]))
