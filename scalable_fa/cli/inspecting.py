"""`info` and `report`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pandas as pd
import typer

import scalable_fa as sfa
from scalable_fa.cli.fitting import check_apart
from scalable_fa.cli.flags import Output, Overwrite, Saved, command

TABLE_FEATURES = 100  # beyond this, only the features with the largest loadings are listed
JSON_VALUES = 10_000


def overview_lines(model: Any) -> list[str]:
    from scalable_fa.models.describing import overview

    return [type(model).__name__, *(f"  {name:<19}{text}" for name, text in overview(model).items())]


@command
def info(
    saved: Saved,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    cutoff: Annotated[float, typer.Option(help="Leave smaller loadings blank.")] = 0.1,
) -> None:
    """Describe a saved model."""
    model = sfa.load(saved)
    if as_json:
        typer.echo(json.dumps(_as_json(model), indent=2))
        return
    sections = ["\n".join(overview_lines(model))]
    if hasattr(model, "loadings"):
        sections.append(_loadings(model, cutoff))
    if hasattr(model, "explained_variance_ratio_"):
        sections.append(_components(model))
    covariance = getattr(model, "prior_covariance_", np.eye(1))
    if not np.allclose(covariance, np.eye(len(covariance))):
        title = "Factor correlations" if np.allclose(covariance.diagonal(), 1) else "Factor covariance"
        sections.append(f"{title}\n{pd.DataFrame(covariance).to_string(float_format='{:.3f}'.format)}")
    text = "\n\n".join([*sections, *(f"Warning: {text}" for text in model.warnings_)])
    typer.echo(
        "".join(letter if letter.isprintable() or letter == "\n" else "?" for letter in text)
    )  # names are only text


def _loadings(model: Any, cutoff: float) -> str:
    from scalable_fa.models.describing import strongest_loadings

    loadings = strongest_loadings(model, TABLE_FEATURES, 20)
    table = loadings.map(lambda value: f"{value:.3f}" if abs(value) >= cutoff else "")
    if "uniqueness" in loadings:
        table["uniqueness"] = loadings["uniqueness"].map("{:.3f}".format)
    some = "" if model.n_features_in_ <= TABLE_FEATURES else f", of the {len(table)} strongest features"
    text = table.rename_axis(index=None, columns=None).to_string()
    return f"Loadings (standardised, blank under {cutoff:g}{some})\n{text}"


def _components(model: Any) -> str:
    ratio, rows = model.explained_variance_ratio_, {}
    if hasattr(model, "uniqueness_"):
        rows["SS loadings"] = (model.loadings() ** 2).sum().to_numpy()
    if hasattr(model, "explained_variance_"):
        rows["Variance"] = model.explained_variance_
    rows |= {"Proportion Var": ratio, "Cumulative Var": ratio.cumsum()}
    for title, name in (
        ("Prior", "priors_"),
        ("Excess kurtosis", "kurtosis_"),
        ("Stability", "stability_"),
        ("Congruence", "congruence_"),
    ):
        if getattr(model, name, None) is not None:
            rows[title] = getattr(model, name)
    table = pd.DataFrame(rows).map(
        lambda value: value if isinstance(value, str) else f"{value:.3f}" if 1e-3 < abs(value) < 1e5 else f"{value:.3g}"
    )
    return (table.T if len(table) <= 8 else table).to_string()


def _as_json(model: Any) -> dict[str, Any]:
    from scalable_fa.data.writing import plain
    from scalable_fa.models.describing import facts, quantities

    arrays = {name: values for name, (_, values) in quantities(model).items() if values.size <= JSON_VALUES}
    parameters = {
        name: value for name, value in model.get_params().items() if name != "feature_weights" or not np.ndim(value)
    }
    fitted = {name.rstrip("_"): value for name, value in (facts(model) | arrays).items()}
    whole = {
        "model": type(model).__name__,
        "parameters": parameters,
        "n_features": model.n_features_in_,
        **fitted,
    }
    return json.loads(json.dumps(plain(whole)), parse_constant=lambda _: None)  # JSON has no NaN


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
