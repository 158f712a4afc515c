"""The recipes of docs/architecture.md, followed to the letter, and the shape that they rely on."""

import inspect
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.algebra.latent.em import NOISE_MODELS, NoiseModel
from scalable_fa.models.mixins.components import Divisible
from scalable_fa.models.registry import ESTIMATORS
from scalable_fa.models.results.quantities import QUANTITIES, Quantity
from scalable_fa.models.storage import migrations
from tests.planted import clustered, hide, linear

X = linear()
CLASSES = [entry.load_class() for entry in ESTIMATORS]


def test_a_new_noise_model(monkeypatch):
    monkeypatch.setitem(NOISE_MODELS, "spherical", NoiseModel(same_for_clusters=True, same_for_features=True))
    rows = clustered(600, 8, 2, 1, spread=3)[0] * np.arange(1, 9)
    one = sfa.MixtureOfFactorAnalyzers(1, 2, noise="spherical").fit(rows)
    assert_allclose(one.noise_variance_, sfa.PPCA(2).fit(rows).noise_variance_, rtol=1e-4)
    two = sfa.MixtureOfFactorAnalyzers(2, 1, noise="spherical").fit(rows)
    assert_allclose(two.noise_variance_, two.noise_variance_[0, 0])
    assert two.n_parameters_ == 1 + 2 * (8 + 8) + 1
    assert two.score(rows) == pytest.approx(two.log_likelihood_)


def test_a_new_fitted_array(monkeypatch, tmp_path):
    sfa.FactorAnalysis(3).fit(X).save(tmp_path / "older")
    derived = sfa.FactorAnalysis._derived
    monkeypatch.setattr(sfa.FactorAnalysis, "_derived", lambda self: derived(self) | {"sums_": self.components_.sum(1)})
    with pytest.raises(TypeError, match="sums_ needs a row in QUANTITIES"):
        sfa.FactorAnalysis(3).fit(X)
    monkeypatch.setitem(QUANTITIES, "sums_", Quantity(("component",), "sum of loadings", signed=True))
    model = sfa.FactorAnalysis(3, rotation="promax").fit(X)
    model.save(tmp_path / "newer")
    changed = [model.rotate("varimax"), model.with_prior(covariance=np.diag([1, 2, 3]))]
    aligned = [model.align_to(sfa.ICA(3).fit(-(X**3))), model.align_to(sfa.PCA(3).fit(X))]
    for other in (model, *changed, *aligned, sfa.load(tmp_path / "newer"), sfa.load(tmp_path / "older")):
        assert_allclose(other.to_dataset().sums, other.components_.sum(axis=1))


def test_a_stored_model_is_migrated_step_by_step(monkeypatch, tmp_path):
    model = sfa.PCA(2).fit(X)
    model.save(tmp_path / "model")

    def adding(step):
        def migrate(stored):
            steps = [*stored.fitted.get("steps_", []), step]
            return migrations.Stored(stored.model, stored.parameters, stored.fitted | {"steps_": steps})

        return migrate

    version = migrations.FORMAT_VERSION
    monkeypatch.setattr(migrations, "FORMAT_VERSION", version + 2)
    monkeypatch.setattr(migrations, "MIGRATIONS", {version: adding("first"), version + 1: adding("second")})
    loaded = sfa.load(tmp_path / "model")
    assert loaded.steps_ == ["first", "second"]
    assert_allclose(loaded.transform(X), model.transform(X))
    loaded.save(tmp_path / "again")
    assert sfa.load(tmp_path / "again").steps_ == ["first", "second"]


NEW_MODEL = """
from dataclasses import dataclass
import numpy as np
from scalable_fa.algebra.latent.inference import Projection
from scalable_fa.models.mixins.components import Divisible
from scalable_fa.solvers.pca import PCAProblem


@dataclass(eq=False, repr=False)
class Axes(Divisible):
    n_components: int = 2

    def _problem(self, stopping):
        return PCAProblem(self.n_components, stopping, "auto")

    def _attributes(self, solution):
        spectrum = solution.parameters.spectrum
        return {
            "n_components_": len(spectrum.values),
            "components_": solution.first.features.widen(spectrum.vectors, solution.scaling.columns),
            "explained_variance_ratio_": spectrum.values / spectrum.total,
        }, []

    def _scores(self, method):
        return Projection(self._scaling(), self._generator()[0])

    def _generator(self):
        return self.components_[:, self.modelled_features()], 0.0

    def _unit_loadings(self):
        variances = self.explained_variance_ratio_ * np.nansum(self.feature_variance_)
        loadings = self.components_ * np.sqrt(variances)[:, None]
        return loadings, loadings / np.sqrt(self.feature_variance_)
"""
USING_IT = """
import numpy as np, xarray as xr, scalable_fa as sfa
from scalable_fa.cli import app

data = xr.DataArray(np.load("x.npy"), dims=("time", "site"))
model = data.fa.axes(3)
assert type(model) is sfa.Axes and "Axes" in sfa.__all__
np.save("scores.npy", model.transform(data))
np.save("changed.npy", model.flip(1).keep(2).transform(data))
app("fit x.npy --model axes -k 3 -o model.zarr".split(), standalone_mode=False)
app("transform model.zarr x.npy --flip 1 --keep 2 -o changed.zarr".split(), standalone_mode=False)
"""


@pytest.mark.slow
def test_a_new_model(tmp_path):
    package = shutil.copytree(Path(sfa.__file__).parent, tmp_path / "scalable_fa")
    (package / "models/axes.py").write_text(NEW_MODEL)
    registry = package / "models/registry.py"
    row = 'Entry("Axes", "axes", flag="axes", method="axes"),'
    registry.write_text(registry.read_text().replace("ESTIMATORS = (", f"ESTIMATORS = ({row}"))
    np.save(tmp_path / "x.npy", X)
    subprocess.run([sys.executable, "-c", USING_IT], cwd=tmp_path, check=True)
    scores = np.load(tmp_path / "scores.npy")
    assert_allclose(np.abs(scores), np.abs(sfa.PCA(3).fit_transform(X)), atol=1e-8)
    assert_allclose(np.load(tmp_path / "changed.npy"), scores[:, :2] * [1, -1], atol=1e-8)
    assert_allclose(xr.open_zarr(tmp_path / "changed.zarr").scores, scores[:, :2] * [1, -1], atol=1e-8)


def test_a_model_that_lacks_a_hook_cannot_be_made():
    with pytest.raises(TypeError, match=r"_attributes.*_generator.*_problem.*_scores.*_unit_loadings"):
        type("Unfinished", (Divisible,), {})()


def documented(item):
    """The names that a docstring explains under Parameters."""
    section = inspect.getdoc(item).partition("Parameters\n----------\n")[2].partition("\n\n")[0]
    heads = (line.partition(" :")[0] for line in section.splitlines() if not line.startswith(" "))
    return {name for head in heads for name in head.split(", ")}


@pytest.mark.parametrize("entry", ESTIMATORS, ids=lambda entry: entry.method)
def test_the_accessor_takes_and_explains_every_parameter(entry):
    method = getattr(xr.DataArray(X).fa, entry.method)
    own = {"start_from"} if entry.n_fields == 1 else {"other"}
    expected = {*entry.load_class()().get_params(), "sample_weight", "checkpoint", *own}
    assert set(inspect.signature(method).parameters) == documented(method) == expected


def test_the_accessor_starts_from_a_fitted_model():
    data = xr.DataArray(hide(X, 0.2), dims=("time", "site"))
    cold = data.fa.ppca(3)
    warm = data.fa.ppca(3, start_from=cold)
    assert warm.n_iter_ < cold.n_iter_
    assert_allclose(warm.components_, sfa.PPCA(3).fit(data, start_from=cold).components_)


def public_callables():
    yield from (item for item in map(sfa.__getattr__, sfa.__all__) if inspect.isfunction(item))
    yield from (getattr(sfa.plot, name) for name in sfa.plot.__all__)
    for kind in (*CLASSES, sfa.Summary):
        methods = (item for name, item in inspect.getmembers(kind, inspect.isroutine) if not name.startswith("_"))
        yield from (item for item in methods if item.__module__.startswith("scalable_fa"))


def test_help_explains_every_parameter_and_result():
    for item in public_callables():
        text = inspect.getdoc(item)
        assert "Returns\n---" in text or "Raises\n---" in text, item
        for name in set(inspect.signature(item).parameters) - {"self"}:
            assert name in text.partition("Parameters\n---")[2], (item, name)
    for kind in CLASSES:
        assert documented(kind) == set(kind().get_params()), kind
