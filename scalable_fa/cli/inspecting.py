"""`info` and `report`."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

import typer

import scalable_fa as sfa
from scalable_fa.cli.fitting import check_apart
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
