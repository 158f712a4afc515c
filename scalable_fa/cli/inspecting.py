"""`info`, `export` and `report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

import scalable_fa as sfa
from scalable_fa.cli.fitting import check_apart, check_output
from scalable_fa.cli.flags import Output, Overwrite, Saved, command


@command
def info(
    saved: Saved,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cutoff: Annotated[float, typer.Option(help="Leave smaller loadings blank.")] = 0.1,
) -> None:
    """Describe a saved model."""
    from scalable_fa.cli import printing

    model = sfa.load(saved)
    typer.echo(printing.as_json(model) if as_json else printing.as_text(model, cutoff))


@command
def export(
    saved: Saved,
    output: Annotated[str, typer.Option("--output", "-o", help="A .nc file, or else a Zarr store.")],
    kind: Annotated[
        str | None, typer.Option(help="Write only these patterns: component, regression, correlation or mean.")
    ] = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a model's fitted quantities, or its patterns, with their coordinates."""
    from scalable_fa.data.locations import shown

    model = sfa.load(saved)
    check_output(output, overwrite, saved)
    sfa.write(model.to_dataset() if kind is None else _named(model.patterns(kind), kind), output, overwrite)
    typer.echo(f"Wrote {shown(output)}")


def _named(patterns: Any, kind: str) -> Any:
    """Patterns as a Dataset. Those of an input that had no name are called `patterns`."""
    import xarray as xr

    dataset = patterns if isinstance(patterns, xr.Dataset) else patterns.to_dataset(name=patterns.name or "patterns")
    return dataset.assign_attrs(kind=kind)


@command
def report(saved: Saved, output: Output, overwrite: Overwrite = False) -> None:
    """Write one self-contained HTML page about a model."""
    if "://" not in output:  # which `report` itself refuses
        check_apart(output, saved)
        _check_page(Path(output).expanduser())
    sfa.report(sfa.load(saved), output, overwrite=overwrite)
    typer.echo(f"Wrote {output}")


def _check_page(path: Path) -> None:
    if not path.is_file():
        return
    with path.open("rb") as stream:
        start = stream.read(1024).lower()
    named = path.resolve().suffix.lower() in (".html", ".htm")
    if start and not named and not start.lstrip().startswith((b"<!doctype html", b"<html")):
        raise ValueError(f"{path} exists and is not an HTML page, so it is never overwritten. Choose another path.")
