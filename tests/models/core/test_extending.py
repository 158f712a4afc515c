"""The recipes of docs/architecture.md, followed to the letter, and the shape that they rely on."""

import inspect

import numpy as np
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.algebra.latent.em import NOISE_MODELS, NoiseModel
from scalable_fa.models.registry import MODELS
from scalable_fa.models.results.quantities import QUANTITIES, Quantity
from scalable_fa.models.storage import stores
from tests.planted import clustered, linear

X = linear()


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
            return stores.Stored(stored.model, stored.parameters, stored.fitted | {"steps_": steps})

        return migrate

    version = stores.FORMAT_VERSION
    monkeypatch.setattr(stores, "FORMAT_VERSION", version + 2)
    monkeypatch.setattr(stores, "MIGRATIONS", {version: adding("first"), version + 1: adding("second")})
    loaded = sfa.load(tmp_path / "model")
    assert loaded.steps_ == ["first", "second"]
    assert_allclose(loaded.transform(X), model.transform(X))
    loaded.save(tmp_path / "again")
    assert sfa.load(tmp_path / "again").steps_ == ["first", "second"]


def public_callables():
    yield from (item for item in map(sfa.__getattr__, sfa.__all__) if inspect.isfunction(item))
    yield from (getattr(sfa.plot, name) for name in sfa.plot.__all__)
    for kind in (*MODELS.values(), sfa.Summary):
        methods = (item for name, item in inspect.getmembers(kind, inspect.isroutine) if not name.startswith("_"))
        yield from (item for item in methods if item.__module__.startswith("scalable_fa"))


def test_help_explains_every_parameter_and_result():
    for item in public_callables():
        text = inspect.getdoc(item)
        assert "Returns\n---" in text or "Raises\n---" in text, item
        for name in set(inspect.signature(item).parameters) - {"self"}:
            assert name in text.partition("Parameters\n---")[2], (item, name)
    for kind in MODELS.values():
        assert all(f"{name} :" in kind.__doc__ for name in kind().get_params()), kind
