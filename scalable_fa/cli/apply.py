"""The commands that run a saved model over data."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from enum import StrEnum
from typing import Annotated, Any

import typer
from typer import Option

import scalable_fa as sfa
from scalable_fa.cli.fit import check_output
from scalable_fa.cli.flags import Input, Modes, Output, Overwrite, SampleWeight, Saved, command, read_values
from scalable_fa.cli.inputs import Second, open_input
from scalable_fa.cli.run import RunOptions
from scalable_fa.models.registry import ESTIMATORS

Dims = Annotated[
    list[str] | None,
    typer.Option("--dim", metavar="NAME", help="A sample dimension, if the model was fitted to a bare array."),
]


class Holds(StrEnum):
    """The values of `transform --anomalies`."""

    RAW = "none"
    GIVEN = "given"
    OWN = "own"


ANOMALIES = {Holds.RAW: False, Holds.GIVEN: True, Holds.OWN: "own"}


@contextmanager
def opened(
    method: str,
    saved: str,
    source: list[str],
    output: str | None,
    overwrite: bool,
    dim: list[str] | None,
    running: RunOptions,
    *also_read: str | None,
) -> Iterator[tuple[Any, Any]]:
    """A saved model that has a `method`, and its input, which for a model of two fields is the first."""
    from scalable_fa.data.addresses import shown
    from scalable_fa.models.core.estimator import fields_of

    model = sfa.load(saved)
    if not _supports(type(model), method):
        able = ", ".join(entry.flag for entry in ESTIMATORS if _supports(entry.load_class(), method))
        raise ValueError(f"The {type(model).__name__} model at {shown(saved)} cannot {method}. Fit one of: {able}.")
    if dim:
        for item in (model, *fields_of(model)):
            item.set_params(dim=dim)
    if output is not None:
        check_output(output, overwrite, *source, saved, *also_read)
    with model._trusting():
        data = open_input(source, running.reading, fields_of(model)[0].layout_, output=output)
        with running.started():
            yield model, data
    if output is not None:
        running.say(f"Wrote {shown(output)}")


def _supports(estimator: type, method: str) -> bool:
    """Whether a class of model has a method. `bootstrap` is a function, which takes the linear models."""
    from scalable_fa.models.linear import Linear

    return issubclass(estimator, Linear) if method == "bootstrap" else hasattr(estimator, method)


def _dataset(result: Any, name: str, *dims: str) -> Any:
    """A result as a Dataset, with these names where the input had none to give."""
    import xarray as xr

    if isinstance(result, xr.Dataset):
        return result
    return xr.Dataset({name: result if isinstance(result, xr.DataArray) else (("sample", *dims), result)})


Reference = Annotated[
    str | None, typer.Option(metavar="INPUT", help="Healthy rows that were not fitted, on which to calibrate.")
]


Std = Annotated[bool, Option("--std", help="Also write the predictive deviation, as NAME_std.")]
Bounds = Annotated[
    str | None, Option(metavar="LOW:HIGH", help="Keep within these; either may be left out. Default: the valid range.")
]


def _healthy(reference: str | None, model: Any, running: RunOptions, output: str) -> Any:
    """Any reference, opened whole."""
    return reference and open_input([reference], replace(running.reading, sel={}), model.layout_, output=output)


@command
def transform(
    saved: Saved,
    source: Input,
    output: Output,
    second: Second,
    modes: Modes,
    running: RunOptions,
    method: Annotated[
        str | None,
        typer.Option(help="'bartlett' or 'ten_berge' for fa, 'mean' for pca, 'map' for ica, 'filter' with dynamics."),
    ] = None,
    anomalies: Annotated[
        Holds, Option(help="'given': INPUT holds anomalies already. 'own': take off its own climatology and trend.")
    ] = Holds.RAW,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write each row's scores, as `scores`, or for two fields `scores_x` and `scores_y`."""
    from scalable_fa.models.core.estimator import fields_of
    from scalable_fa.models.paired.results import as_one

    with opened("transform", saved, source, output, overwrite, dim, running, *second.files) as (model, data):
        fields = fields_of(modes.of(model))
        inputs = [data]
        if second.given:
            second.check(len(fields) == 2, f"A {type(model).__name__} model")
            inputs.append(second.open(source, running, model.dim, output, fields[1].layout_))
        scores = [
            _dataset(field.transform(item, method, anomalies=ANOMALIES[anomalies]), "scores", "component")
            for field, item in zip(fields, inputs, strict=False)
        ]
        sfa.write(as_one(*scores) if len(fields) == 2 else scores[0], output, overwrite)


@command
def impute(
    saved: Saved,
    source: Input,
    output: Output,
    running: RunOptions,
    std: Std = False,
    bounds: Bounds = None,
    reference: Reference = None,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the input with its gaps filled."""
    with opened("impute", saved, source, output, overwrite, dim, running, reference) as (model, data):
        result = model.impute(data, std, _healthy(reference, model, running, output), _limits(bounds))
        sfa.write(_with_deviations(*result) if std else result, output, overwrite)


@command
def forecast(
    saved: Saved,
    source: Input,
    output: Output,
    steps: Annotated[int, Option(help="How many steps after the end of INPUT.")],
    running: RunOptions,
    std: Std = False,
    bounds: Bounds = None,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the steps that follow the input, by a model with --dynamics."""
    with opened("forecast", saved, source, output, overwrite, dim, running) as (model, data):
        result = model.forecast(data, steps, std, _limits(bounds))
        sfa.write(_with_deviations(*result) if std else result, output, overwrite)


def _limits(text: str | None) -> tuple[float | None, ...] | None:
    try:
        return None if text is None else tuple(float(end) if end else None for end in re.split("[:,]", text))
    except ValueError:
        raise ValueError(f"--bounds takes LOW:HIGH, such as 0:100 or 0:, not {text!r}.") from None


def _with_deviations(values: Any, deviations: Any) -> Any:
    """One Dataset, which has each variable's deviations as NAME_std."""
    filled, spread = (_dataset(item, "values", "feature") for item in (values, deviations))
    if taken := [f"{name}_std" for name in spread if f"{name}_std" in filled]:
        raise ValueError(f"--std would replace the input's own {taken[0]!r}. Rename that, or leave out --std.")
    return filled.assign({f"{name}_std": item for name, item in spread.items()})


@command
def score(
    saved: Saved,
    source: Input,
    running: RunOptions,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="Write each row's, as the variable `log_likelihood`.")
    ] = None,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Print the mean log-likelihood of a row, or write each row's."""
    with opened("score", saved, source, output, overwrite, dim, running) as (model, data):
        if output is None:
            typer.echo(model.score(data))
        else:
            sfa.write(_dataset(model.score_samples(data), "log_likelihood"), output, overwrite)


@command
def monitor(
    saved: Saved,
    source: Input,
    output: Output,
    running: RunOptions,
    reference: Reference = None,
    level: Annotated[float, typer.Option(help="The share of healthy rows that are to be alarms.")] = 0.01,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write how unusual each row is, as `t2`, `spe` and `p_value`, with their limits and `alarm`."""
    with opened("monitor", saved, source, output, overwrite, dim, running, reference) as (model, data):
        sfa.write(model.monitor(data, _healthy(reference, model, running, output), level), output, overwrite)


@command
def contributions(
    saved: Saved,
    source: Input,
    output: Output,
    running: RunOptions,
    reference: Reference = None,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write each entry's standardised residual, which tells the features that make a row unusual."""
    with opened("monitor", saved, source, output, overwrite, dim, running, reference) as (model, data):
        sfa.write(model.contributions(data, _healthy(reference, model, running, output)), output, overwrite)


@command
def predict(
    saved: Saved,
    source: Input,
    output: Output,
    running: RunOptions,
    proba: Annotated[bool, typer.Option("--proba", help="Write each cluster's `probability` instead.")] = False,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write each row's likeliest `cluster` under a mixture, or the second field of a CCA."""
    method = "predict_proba" if proba else "predict"
    with opened(method, saved, source, output, overwrite, dim, running) as (model, data):
        result = getattr(model, method)(data)
        if hasattr(model, "predict_proba"):
            result = _dataset(result, "probability", "cluster") if proba else _dataset(result, "cluster")
        sfa.write(result, output, overwrite)


@command
def remove(
    saved: Saved,
    source: Input,
    output: Output,
    exclude: Annotated[
        list[str], typer.Option(metavar="NUMBERS", help="Source numbers to remove, such as 0,3; may be repeated.")
    ],
    running: RunOptions,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write the input without some of its ICA sources."""
    pieces = [piece.strip() for text in exclude for piece in text.split(",")]
    with opened("remove", saved, source, output, overwrite, dim, running) as (model, data):
        sfa.write(
            model.remove(data, [int(piece) if piece.isdecimal() else piece for piece in pieces]),
            output,
            overwrite,
        )


@command
def regress(
    saved: Saved,
    source: Input,
    output: Output,
    second: Second,
    modes: Modes,
    running: RunOptions,
    anomalies: Annotated[
        bool | None,
        Option(
            "--anomalies/--no-anomalies",
            help="Remove the second field's own climatology and trend. Default: if the model removed any.",
        ),
    ] = None,
    lag: Annotated[int, Option(help="The second field is so many steps later.")] = 0,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write another field's slope, correlation and p-value on each component."""
    second.check(True, "regress")
    with opened("regress", saved, source, output, overwrite, dim, running, *second.files) as (model, data):
        other = second.open(source, running, model.dim, output)
        lagging = {"lag": lag} if lag else {}
        sfa.write(modes.of(model).regress(data, other, anomalies=anomalies, **lagging), output, overwrite)


@command
def bootstrap(
    saved: Saved,
    source: Input,
    output: Output,
    running: RunOptions,
    n_resamples: Annotated[int, Option(help="How many times to resample.")] = 200,
    block: Annotated[
        str, Option(metavar="ROWS", help="The length of the runs of rows that are drawn; auto goes by their memory.")
    ] = "auto",
    random_state: Annotated[int, Option(help="The seed.")] = 0,
    sample_weight: SampleWeight = None,
    dim: Dims = None,
    overwrite: Overwrite = False,
) -> None:
    """Write 95% intervals for the components and their shares, from the data of the fit."""
    with opened("bootstrap", saved, source, output, overwrite, dim, running, sample_weight) as (model, data):
        weights = sample_weight and read_values(sample_weight)
        length = int(block) if block.lstrip("-").isdecimal() else block
        intervals = sfa.bootstrap(model, data, n_resamples, length, sample_weight=weights, random_state=random_state)
        sfa.write(intervals, output, overwrite)
