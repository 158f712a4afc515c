"""Flags that several commands share, and spellings of flags that Typer has no way to declare."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from enum import StrEnum
from typing import Annotated, Any, get_type_hints

import typer
from typer import Option
from typer.core import TyperCommand

from scalable_fa.cli.help import write_parameters
from scalable_fa.cli.run import guarded
from scalable_fa.data.addresses import redacted
from scalable_fa.models.registry import BY_FLAG

LIST_TYPE = "<list[str]>"
Input = Annotated[
    list[str],
    typer.Argument(
        metavar="INPUT...",
        help="Paths, URLs or quoted globs of Zarr, NetCDF, HDF5, .npy, table, single-cell or genotype files, "
        "joined in order.",
    ),
]
Saved = Annotated[str, typer.Argument(metavar="MODEL", help="A model that `fit` saved.")]
Output = Annotated[str, Option("--output", "-o", help="Where to write it: .nc, .csv, .parquet, or else Zarr.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace an existing result.")]
SampleWeight = Annotated[str | None, Option(help="The name of a column, or a file, with a weight for each row.")]
NAMED_WEIGHTS = ("coslat", "area")
SIZES = ("n_components", "dynamics", "n_clusters")  # of which `select` takes several


Kind = StrEnum("Kind", list(BY_FLAG))  # type: ignore[misc]


@dataclass(frozen=True)
class Settings:
    """A flag for every estimator parameter. One that is not given keeps the estimator's default."""

    model: Annotated[Kind, Option("--model", help="The model to fit.")]
    n_components: Annotated[
        str | None,
        Option("--n-components", "-k", help="An integer, a variance fraction, or minka, scree, parallel or bic."),
    ] = None
    dim: Annotated[
        list[str] | None, Option(metavar="NAME", help="A sample dimension; repeat for several. Default: time.")
    ] = None
    preprocess: Annotated[
        list[str] | None,
        Option(metavar="STEP", help="total, log1p, log or sqrt; total,log1p does both. mca, cca: log/ is for X alone."),
    ] = None
    climatology: Annotated[
        str | None,
        Option(
            metavar="NAME", help="Remove a mean for each month, season, dayofyear, hour or coordinate; or harmonic."
        ),
    ] = None
    detrend: Annotated[
        int | None,
        Option(metavar="[DEGREE]", help="Remove a line in time, or a polynomial. --no-detrend is the default."),
    ] = None
    base_period: Annotated[
        str | None, Option(metavar="FROM:TO", help="The rows that give the climatology, such as 1991:2020.")
    ] = None
    standardize: Annotated[
        bool | None, Option("--standardize/--no-standardize", help="Divide each feature by its deviation.")
    ] = None
    standardize_by: Annotated[
        str | None, Option(help="One scale for each 'variable' or each value of a coordinate; 'binomial' for dosages.")
    ] = None
    feature_weights: Annotated[
        str | None, Option(help="'coslat', 'area', a column of var, or a .npy, Zarr or NetCDF file of weights.")
    ] = None
    missing: Annotated[
        str | None, Option(help="marginalize, drop_rows, drop_features, mean or raise; for mca and cca also auto.")
    ] = None
    weighting: Annotated[
        str | None, Option(help="What --sample-weight means: frequency, or sampling for a survey's weights.")
    ] = None
    solver: Annotated[
        str | None,
        Option(help="pca: covariance, tsqr, gram, krylov, em. ppca: closed_form, gram, em. fa: profile, em."),
    ] = None
    tol: Annotated[float | None, Option(help="The stopping tolerance.")] = None
    max_iter: Annotated[int | None, Option(help="The most iterations.")] = None
    random_state: Annotated[int | None, Option(help="The seed. Default: 0.")] = None
    center: Annotated[bool | None, Option("--center/--no-center", help="pca: subtract the mean.")] = None
    whiten: Annotated[bool | None, Option("--whiten/--no-whiten", help="pca: scores of unit variance.")] = None
    rotation: Annotated[str | None, Option(help="pca, ppca, fa: {rotations}.")] = None
    normalize_rotation: Annotated[
        bool | None,
        Option("--normalize-rotation/--no-normalize-rotation", help="Kaiser's normalisation. Default: with it."),
    ] = None
    min_uniqueness: Annotated[float | None, Option(help="fa, mfa: the floor on noise over variance.")] = None
    correlation: Annotated[
        str | None, Option(metavar="KIND", help="fa: pearson, or polychoric for ordered answers.")
    ] = None
    bayesian: Annotated[
        bool | None, Option("--bayesian/--no-bayesian", help="A prior on the loadings. Default: where gaps need it.")
    ] = None
    dynamics: Annotated[
        str | None, Option(metavar="ORDER", help="ppca, fa: the order of an autoregression of the factors in time.")
    ] = None
    n_clusters: Annotated[str | None, Option(metavar="N", help="mfa: the number of clusters.")] = None
    noise: Annotated[str | None, Option(help="mfa: shared, per_cluster or isotropic.")] = None
    init: Annotated[str | None, Option(help="mfa: a saved mixture, or a file of labels, to start from.")] = None
    n_init: Annotated[int | None, Option(help="ppca, fa, mfa, ica: the number of starts.")] = None
    prior: Annotated[str | None, Option(help="ica: auto, laplace, uniform or skewed.")] = None
    reduction: Annotated[str | None, Option(help="ica: pca or fa.")] = None
    max_samples: Annotated[int | None, Option(help="ica: find the rotation on this many rows.")] = None
    n_pcs: Annotated[
        str | None, Option(help="cca: the principal components to whiten, or a fraction; 10,20 gives each field's.")
    ] = None
    lag: Annotated[int | None, Option(help="mca, cca: the second field is so many steps later.")] = None

    def estimator(self) -> Any:
        given = {name: value for name, value in dataclasses.asdict(self).items() if value is not None and value != []}
        estimator = BY_FLAG[given.pop("model")].load_class()()
        if "standardize_by" in given:
            given["standardize"] = given.pop("standardize_by")
        if foreign := sorted(set(given) - set(estimator.get_params())):
            raise ValueError(f"--{foreign[0].replace('_', '-')} does not apply to --model {self.model}.")
        readers: dict[str, Callable[[Any], Any]] = {
            **dict.fromkeys(SIZES, _number),
            "dim": _one_or_all,
            "feature_weights": _weights,
            "preprocess": steps_of,
            "init": _start,
            "detrend": lambda degree: bool(degree) if degree in (0, 1) else degree,
            "base_period": lambda text: tuple(end or None for end in text.split(":")),
            "n_pcs": lambda text: tuple(map(_number, text.split(","))) if "," in text else _number(text),
        }
        estimator.set_params(
            **{name: readers[name](value) if name in readers else value for name, value in given.items()}
        )
        estimator._check_parameters()
        return estimator

    def grid(self) -> tuple[Any, dict[str, list[Any]]]:
        """The estimator, and the values to try of each size that is given, as in 2,5,10 or 1-8."""
        grid = {name: _numbers(name, text) for name in SIZES if (text := getattr(self, name)) is not None}
        if not grid:
            raise ValueError("Give the values to choose among, such as -k 1-8 or --dynamics 0,1,2.")
        return dataclasses.replace(self, **{name: str(values[0]) for name, values in grid.items()}).estimator(), grid  # type: ignore[arg-type]

    @property
    def files(self) -> list[str | None]:
        """The paths that these flags read."""
        return [None if self.feature_weights in NAMED_WEIGHTS else self.feature_weights, self.init]

    @property
    def paired(self) -> bool:
        return BY_FLAG[self.model].n_fields == 2


@dataclass(frozen=True)
class Modes:
    """The flags that choose among a saved model's components. Both go by its own numbers, which start at 0."""

    keep: Annotated[
        str | None, Option(metavar="K|NUMBERS", help="Use the leading K components, or a list such as 0,2 or 3,.")
    ] = None
    flip: Annotated[str | None, Option(metavar="NUMBERS", help="Reverse the signs of these, such as 0,2.")] = None

    def of(self, model: Any) -> Any:
        for name, text in (("flip", self.flip), ("keep", self.keep)):
            if text is None:
                continue
            if not hasattr(model, name):
                raise ValueError(f"--{name} does not apply to a {type(model).__name__} model.")
            if not re.fullmatch(r"\d+(, ?\d+)*,?", text):
                raise ValueError(f"--{name} takes a number, or numbers with commas between, not {text!r}.")
            numbers = [int(number) for number in re.findall(r"\d+", text)]
            model = getattr(model, name)(numbers[0] if name == "keep" and "," not in text else numbers)
        return model


def _number(text: str) -> int | float | str:
    for convert in (int, float):
        try:
            return convert(text)
        except ValueError:
            continue
    return text


def _numbers(name: str, text: str) -> list[Any]:
    numbers: list[Any] = []
    for piece in text.split(","):
        ends = re.fullmatch(r"\s*(\d{1,4})[-:](\d{1,4})\s*", piece)
        numbers += range(int(ends[1]), int(ends[2]) + 1) if ends else [_number(piece)]
    if not numbers:
        raise ValueError(f"--{name.replace('_', '-')} {text} has no values. Give a range that rises, such as 1-8.")
    return numbers


def steps_of(flags: list[str]) -> Any:
    """The parameter `preprocess`, from steps in one flag or several. A slash parts those of two fields."""
    fields = [[name.strip() for name in text.split(",") if name.strip()] for text in ",".join(flags).split("/")]
    return fields[0] if len(fields) == 1 else tuple(fields)


def _one_or_all(names: list[str]) -> str | list[str]:
    return names[0] if len(names) == 1 else names


def _weights(text: str) -> Any:
    return text if text in NAMED_WEIGHTS else row_weights(text)


def _start(path: str) -> Any:
    from scalable_fa import load, open_data

    return load(path) if "format_version" in getattr(open_data(path), "attrs", {}) else read_values(path)


def read_values(path: str) -> Any:
    """A file of weights or labels: its one array, or a Dataset if it has several."""
    from scalable_fa import open_data

    opened: Any = open_data(path)
    if getattr(opened, "dims", None) == ("row", "feature") and opened.shape[1] == 1:  # a table of one column
        return opened.values[:, 0]
    variables = list(getattr(opened, "data_vars", []))
    return (opened[variables[0]] if len(variables) == 1 else opened).compute()


def command(function: Callable[..., None]) -> Callable[..., None]:
    """Guard a command, and spread each of its dataclass arguments into one flag for each field."""
    hints = get_type_hints(function, include_extras=True)
    groups = {name: hint for name, hint in hints.items() if isinstance(hint, type) and dataclasses.is_dataclass(hint)}

    def flags(owner: Any) -> list[inspect.Parameter]:
        types = get_type_hints(owner, include_extras=True)
        found = inspect.signature(owner).parameters.values()
        return [item.replace(kind=item.KEYWORD_ONLY, annotation=types[item.name]) for item in found]

    @functools.wraps(function)
    def run(**values: Any) -> None:
        built: dict[str, Any] = {
            name: group(**{item.name: values.pop(item.name) for item in flags(group)}) for name, group in groups.items()
        }
        with guarded(), built["running"].applied() if "running" in built else nullcontext():
            function(**values, **built)

    parameters = [
        flag for item in flags(function) for flag in (flags(groups[item.name]) if item.name in groups else [item])
    ]
    vars(run).update(__signature__=inspect.Signature(parameters))
    run.__annotations__ = {item.name: item.annotation for item in parameters}
    del run.__wrapped__
    return run


def row_weights(text: str | None) -> Any:
    """What `--sample-weight` gives: the values in a file or, if there is no such file, the name of a column."""
    try:
        return text and read_values(text)
    except FileNotFoundError:
        if "/" in str(text) or str(text).lower().endswith((".npy", ".nc", ".zarr", ".csv", ".parquet")):
            raise
        return text


class Command(TyperCommand):
    """A command whose `--detrend` may lack its degree, and whose `--with` takes all the files that a shell gives it."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        flags = {flag for parameter in self.params for flag in parameter.opts}
        arguments = sum(parameter.param_type_name == "argument" for parameter in self.params)
        if "--detrend" in flags:
            args = _with_degree(args)
        if "--with" in flags and not any(word.startswith("-") for word in args[:arguments]):
            args = _with_each_file(args)
        try:
            return super().parse_args(ctx, args)
        except Exception as error:
            if isinstance(message := getattr(error, "message", None), str):  # a usage error quotes the bad value
                vars(error)["message"] = redacted(message)
            raise

    def format_options(self, ctx: Any, formatter: Any) -> None:
        write_parameters(self.get_params(ctx), ctx, formatter)

    def get_help(self, ctx: Any) -> str:
        """Without the Python type that Typer puts after an argument that takes several values."""
        return super().get_help(ctx).replace(LIST_TYPE, " " * len(LIST_TYPE))


def _with_degree(args: list[str]) -> list[str]:
    spelt = []
    for word, following in zip(args, [*args[1:], ""], strict=False):
        if word == "--detrend" and not following.removeprefix("-").isdecimal():
            spelt.append("--detrend=1")
        else:
            spelt.append("--detrend=0" if word == "--no-detrend" else word)
    return spelt


def _with_each_file(args: list[str]) -> list[str]:
    """`--with a b` as `--with a --with b`, or `b` would join the first field."""
    spelt: list[str] = []
    for word in args:
        if spelt[-2:-1] == ["--with"] and not word.startswith("-"):
            spelt.append("--with")
        spelt.append(word)
    return spelt
