"""Filling the template, and putting the page in place."""

from __future__ import annotations

import os
from importlib import metadata, resources
from pathlib import Path
from typing import Any

from scalable_fa.data.addresses import shown
from scalable_fa.data.output.publication import FILE_FORMATS, OutputExistsError, PathLike, suffix_of
from scalable_fa.engine.system.files import naming_failures, replacing
from scalable_fa.plot.canvas import check_model, require, shorten
from scalable_fa.reporting.sections import sections
from scalable_fa.reporting.tables import LONGEST

NAMES = {
    "PCA": "Principal component analysis",
    "PPCA": "Probabilistic PCA",
    "FactorAnalysis": "Factor analysis",
    "MixtureOfFactorAnalyzers": "Mixture of factor analysers",
    "ICA": "Independent component analysis",
    "MCA": "Maximum covariance analysis",
    "CCA": "Canonical correlation analysis",
}


def report(
    model: Any,
    path: PathLike,
    *,
    overwrite: bool = False,
    X: Any = None,
    title: str | None = None,
    sample_weight: Any = None,
) -> Path:
    """Write one HTML page about a fitted model. It needs no network and runs no scripts.

    Parameters
    ----------
    model : fitted model
    path : a local file
        It appears whole or not at all.
    overwrite : bool, default False
        Whether to replace a file that is there.
    X : anything that `transform` takes, optional
        The training data. A model keeps no rows, so only with it does the page show scores, and
        the fit of a factor analysis with gaps. For MCA and CCA, the tuple
        `(X, Y)` draws both fields' scores.
    title : str, optional
        The heading, in place of the model's name.
    sample_weight : optional
        That of a factor analysis's fit, with `X`.

    Returns
    -------
    Path
        The page.
    """
    check_model(model, "report")
    if "://" in os.fspath(path):
        raise ValueError(f"A report is written to a local file, not to {shown(path)}.")
    target = Path(path).expanduser()
    _check_free(target, overwrite)
    _write(target, _render(model, X, sample_weight, title), overwrite)
    return target


def _render(model: Any, X: Any, sample_weight: Any, title: str | None) -> str:
    jinja = require("jinja2")
    environment = jinja.Environment(
        autoescape=True, undefined=jinja.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = resources.files(__package__).joinpath("page.html.jinja").read_text("utf-8")
    kind = type(model).__name__
    return environment.from_string(template).render(
        title=title or NAMES.get(kind, kind),
        kind=kind,
        version=metadata.version("scalable-fa"),
        key_facts={name: shorten(text, LONGEST) for name, text in model._key_facts().items()},
        warnings=model.warnings_,
        sections={name: items for name, items in sections(model, X, sample_weight).items() if items},
    )


def _check_free(target: Path, overwrite: bool) -> None:
    if (suffix := suffix_of(target)) in {*FILE_FORMATS, ".zarr"} - {".html", ".htm"}:
        raise ValueError(f"A report is an HTML page, and cannot be written as {suffix}. Name it like report.html.")
    if target.exists() and not target.is_file():
        raise OutputExistsError(f"{target} exists and is not a file. Name a page, such as report.html.")
    if target.exists() and not overwrite:
        raise OutputExistsError(f"{target} already exists. Choose another path, or pass overwrite=True (--overwrite).")


def _write(target: Path, page: str, overwrite: bool) -> None:
    final = target.resolve()  # write through a link, not over it
    with naming_failures(target):
        final.parent.mkdir(parents=True, exist_ok=True)
        with replacing(final) as stream:
            stream.write(page.encode("utf-8", "replace"))
            _check_free(target, overwrite)  # drawing takes seconds, in which a file may have appeared
