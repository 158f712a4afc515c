"""Options that work one by one must work together: seeded combinations of them, against dense NumPy.

A new option gets a line in `draw` and its meaning in `prepare`, or in its model's check. `COMBINATIONS=2000` runs more.
"""

import os
from dataclasses import dataclass

import dask
import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.special
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.planted import dense_log_density, linear, stored

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::sklearn.exceptions.ConvergenceWarning")

SOLVERS = {
    "PCA": ["covariance", "tsqr", "gram", "krylov"],
    "PPCA": ["closed_form", "gram"],
    "FactorAnalysis": ["profile"],
    "MCA": ["covariance", "gram", "krylov"],
    "ICA": [],
    "MixtureOfFactorAnalyzers": [],
}
HAVE_A_LIKELIHOOD = ("PPCA", "FactorAnalysis", "MixtureOfFactorAnalyzers")


@dataclass
class Case:
    model: str
    options: dict
    values: np.ndarray
    weights: np.ndarray
    container: str
    chunks: tuple
    steps: list


def draw(seed):
    rng = np.random.default_rng(seed)
    model = str(rng.choice([*SOLVERS, "PCA", "PCA", "PPCA"]))
    rows, width = (60, 90) if model in ("PCA", "PPCA", "MCA") and rng.random() < 0.4 else (180, 14)
    values = linear(rows, width, 3, seed) + rng.choice([0, 200])
    options = {"n_components": int(rng.integers(1, 4)), "standardize": bool(rng.random() < 0.4)}
    container = str(rng.choice(["array", "dask", "zarr", "sparse", "labelled", "netcdf", "frame"]))
    if container in ("labelled", "netcdf", "frame") and rng.random() < 0.5:
        options |= {"climatology": "season", "detrend": bool(rng.random() < 0.5)}
        if rows % 2:
            options["base_period"] = (None, str(months(rows)[2 * rows // 3].date()))
        values += np.outer(months(rows).month % 12 // 3, rng.normal(size=width))
    elif rng.random() < 0.5:
        policies = ["drop_rows"] + ["marginalize"] * 2 * (model in HAVE_A_LIKELIHOOD)
        options["missing"] = str(rng.choice(policies))
        values[rng.choice(rows, rows // 6), rng.integers(width, size=rows // 6)] = np.nan
    if options.get("missing") == "marginalize":
        options["bayesian"] = False
    elif SOLVERS[model]:
        options["solver"] = str(rng.choice(["auto", *SOLVERS[model]]))
    if options["standardize"] and "climatology" not in options and seed % 2:
        options["standardize"] = "binomial"
        values = values - np.nanmin(values, axis=0)
        values *= 2 / np.nanmax(values, axis=0)
    if rng.random() < 0.3:
        values[:, 2] = np.nan
    if model != "MCA" and rng.random() < 0.3:
        options["feature_weights"] = rng.uniform(0.5, 2, width)
    if model in ("PPCA", "FactorAnalysis") and options["n_components"] > 1 and rng.random() < 0.4:
        options["rotation"] = str(rng.choice(["varimax", "oblimin"]))
    if model == "MixtureOfFactorAnalyzers":
        options |= {"n_clusters": 2, "n_init": 1, "max_iter": 20}
    weights = rng.integers(1, 4, rows) if rng.random() < 0.4 else np.ones(rows, int)
    chunks = (int(rng.choice([17, rows])), int(rng.choice([4, width])))
    steps = [step for step in ("checkpoint", "no scratch", "save") if rng.random() < 0.25]
    as_drawn = options["standardize"] != "binomial"
    if as_drawn and model == "FactorAnalysis" and "climatology" not in options and rng.random() < 0.5:
        options["correlation"] = "polychoric"
        values = np.clip(np.round((values - values[~np.isnan(values)].mean()) / 2), -2, 2)
    elif as_drawn and rng.random() < 0.3:
        options["preprocess"] = [["log"], ["total", "log1p"], ["sqrt", "total"]][rng.integers(3)]
        values = np.exp((values - np.nanmean(values)) / np.nanstd(values))
    return Case(model, options, values.astype(rng.choice(["f4", "f8"])), weights, container, chunks, steps)


def months(rows):
    return pd.date_range("2001-01-01", periods=rows, freq="MS", name="time")


def contain(case, values, path):
    labelled = xr.DataArray(values, {"time": months(len(values)), "x": np.arange(values.shape[1])}, name="v")
    if case.container == "zarr":
        stored(path.with_suffix(".zarr"), values, case.chunks)
        return path.with_suffix(".zarr")
    if case.container == "netcdf":
        labelled.to_netcdf(path.with_suffix(".nc"))
        return path.with_suffix(".nc")
    return {
        "array": lambda: values,
        "dask": lambda: da.from_array(values, case.chunks),
        "sparse": lambda: scipy.sparse.csr_array(values),
        "labelled": lambda: labelled.chunk(time=case.chunks[0]).T,
        "frame": lambda: pd.DataFrame(values, months(len(values))).add_prefix("x"),
    }[case.container]()


@dataclass
class Prepared:
    """The `columns` and `rows` that count, as `anomalies`, and the `gain` that takes them to the model's units."""

    columns: np.ndarray
    rows: np.ndarray
    anomalies: np.ndarray
    gain: np.ndarray
    weights: np.ndarray

    @property
    def centred(self):
        return (self.anomalies - np.average(self.anomalies, 0, self.weights)) * self.gain

    @property
    def covariance(self):
        return np.cov(self.centred.T, fweights=self.weights)


def preprocess(case):
    values = case.values.astype(float)
    for step in case.options.get("preprocess", []):
        fields = np.split(values, 2 if case.model == "MCA" else 1, axis=1)
        scaled = np.hstack([1e4 * field / np.nansum(field, axis=1, keepdims=True) for field in fields])
        values = scaled if step == "total" else getattr(np, step)(values)
    return values


def prepare(case):
    options = case.options
    columns = ~np.isnan(case.values).all(axis=0)
    values = preprocess(case)[:, columns]
    rows = np.ones(len(values), bool) if options.get("missing") == "marginalize" else ~np.isnan(values).any(axis=1)
    if "climatology" in options:
        time = months(len(values))
        design = np.eye(4)[time.month % 12 // 3]
        if options["detrend"]:
            design = np.c_[design, (time - time[0]).days / 1000]
        root = np.sqrt(case.weights)[:, None]
        values = values - design @ np.linalg.lstsq(design * root, values * root)[0]
        if "base_period" in options:
            root = root * (time <= options["base_period"][1])[:, None]
            values = values - design[:, :4] @ np.linalg.lstsq(design[:, :4] * root, values * root)[0]
    repeated = values[rows].repeat(case.weights[rows], axis=0)
    scale = np.nanstd(repeated, axis=0, ddof=1) if options["standardize"] else 1
    if options["standardize"] == "binomial":
        p = np.nanmean(repeated, axis=0) / 2
        scale = np.sqrt(2 * p * (1 - p))
    gain = options.get("feature_weights", np.ones(len(columns)))[columns] / scale
    return Prepared(columns, rows, values[rows], gain, case.weights[rows])


def close(found, expected, tolerance=2e-3):
    assert_allclose(np.asarray(found, float), expected, atol=tolerance * np.abs(expected).max(), rtol=0)


def check_pca(model, X, truth):
    values, vectors = np.linalg.eigh(truth.covariance)
    count = model.n_components_
    axes = model.components_[:, truth.columns]
    close(model.explained_variance_, values[::-1][:count])
    close(axes.T @ axes, vectors[:, -count:] @ vectors[:, -count:].T, 1e-2)
    close(np.asarray(model.transform(X))[truth.rows], truth.centred @ axes.T)


def check_factors(model, X, truth):
    loadings = model.components_[:, truth.columns].T
    noise = np.broadcast_to(model.noise_variance_, truth.columns.shape)[truth.columns]
    covariance = loadings @ model.prior_covariance_ @ loadings.T + np.diag(noise)
    densities = dense_log_density(
        truth.anomalies, model.mean_[truth.columns], covariance / np.outer(truth.gain, truth.gain)
    )
    close(np.asarray(model.score_samples(X))[truth.rows], densities)
    close(model.log_likelihood_, np.average(densities, weights=truth.weights))

    # At a maximum of the likelihood, its gradient in the loadings is zero.
    gradient = np.zeros_like(loadings)
    for row, weight in zip((truth.anomalies - model.mean_[truth.columns]) * truth.gain, truth.weights, strict=True):
        seen = ~np.isnan(row)
        precision = np.linalg.inv(covariance[np.ix_(seen, seen)])
        pulled = precision @ row[seen]
        gradient[seen] += weight * (np.outer(pulled, pulled) - precision) @ loadings[seen]
    assert np.abs(gradient * np.sqrt(noise)[:, None]).max() < 0.02 * truth.weights.sum()


def check_answers(model, X, truth):
    answers = truth.anomalies.repeat(truth.weights, axis=0)
    plain = sfa.FactorAnalysis(model.n_components_, correlation="polychoric").fit(answers)
    close(np.nan_to_num(model.polychoric_[np.ix_(truth.columns, truth.columns)]), np.nan_to_num(plain.polychoric_))
    close(model.uniqueness_[truth.columns], plain.uniqueness_)
    explained = np.asarray(model.transform(X))[truth.rows] @ model.loadings().to_numpy()[truth.columns].T
    close(explained, plain.transform(truth.anomalies) @ plain.components_)


def check_ica(model, X, truth):
    sources = np.asarray(model.transform(X))[truth.rows]
    close(sources, truth.centred @ model.components_[:, truth.columns].T)
    close(np.cov(sources.T, fweights=truth.weights), np.eye(model.n_components_).squeeze(), 1e-2)


def check_mixture(model, X, truth):
    joint = []
    for share, mean, components, noise in zip(
        model.weights_, model.means_, model.components_, model.noise_variance_, strict=True
    ):
        loadings = components[:, truth.columns].T / truth.gain[:, None]
        covariance = loadings @ loadings.T + np.diag(noise[truth.columns] / truth.gain**2)
        joint.append(np.log(share) + dense_log_density(truth.anomalies, mean[truth.columns], covariance))
    close(np.asarray(model.score_samples(X))[truth.rows], scipy.special.logsumexp(joint, axis=0))


def check_mca(model, X, truth):
    split = truth.columns[: len(truth.columns) // 2].sum()
    singular_values = np.linalg.svd(truth.covariance[:split, split:], compute_uv=False)
    close(model.singular_values_, singular_values[: model.n_components_])


CHECKS = {
    "PCA": check_pca,
    "PPCA": check_factors,
    "FactorAnalysis": check_factors,
    "ICA": check_ica,
    "MixtureOfFactorAnalyzers": check_mixture,
    "MCA": check_mca,
}


@pytest.mark.parametrize("seed", range(int(os.environ.get("COMBINATIONS", "50"))))
def test_a_combination_of_options_gives_the_dense_answer(seed, tmp_path):
    case = draw(seed)
    fields = np.split(case.values, 2, axis=1) if case.model == "MCA" else [case.values]
    inputs = [contain(case, values, tmp_path / f"field{number}") for number, values in enumerate(fields)]
    checkpoint = tmp_path / "progress" if "checkpoint" in case.steps else None
    with dask.config.set({"scalable_fa.scratch": 0 if "no scratch" in case.steps else None}):
        for _ in range(2 if checkpoint else 1):
            model = getattr(sfa, case.model)(**case.options)
            model.fit(*inputs, sample_weight=case.weights, checkpoint=checkpoint)
    if "save" in case.steps:
        model.save(tmp_path / "model.zarr")
        model = sfa.load(tmp_path / "model.zarr")
    check = check_answers if "correlation" in case.options else CHECKS[case.model]
    check(model, inputs[0], prepare(case))
