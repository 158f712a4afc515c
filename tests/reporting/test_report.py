import base64
import os
import sys
from html.parser import HTMLParser

import matplotlib
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from typer.testing import CliRunner

import scalable_fa as sfa
from scalable_fa.cli import app
from scalable_fa.data.output.publication import OutputExistsError
from scalable_fa.reporting import figures

MARKUP = '<script>alert("$^{$")</script>'


class Page(HTMLParser):
    """A report's tags, its pieces of text, and everything that it refers to."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.texts, self.links = set(), [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.links += [value for name, value in attrs if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [data.strip()] if data.strip() else []

    def after(self, heading):
        return self.texts[self.texts.index(heading) + 1]

    @property
    def images(self):
        return [base64.b64decode(link.partition(",")[2]) for link in self.links if link.startswith("data:")]


@pytest.fixture(autouse=True)
def small_pictures(monkeypatch):
    monkeypatch.setattr(figures, "DOTS_PER_INCH", 30)


@pytest.fixture(scope="module")
def values():
    generator = np.random.default_rng(0)
    return generator.laplace(size=(200, 2)) @ generator.normal(size=(2, 6)) + generator.normal(size=(200, 6))


@pytest.fixture
def pca(values):
    return sfa.PCA(1).fit(values)


def as_frame(values):
    return pd.DataFrame(values, columns=list("abcdef")).assign(empty=np.nan, constant=1.0)


def as_grid(values):
    return xr.DataArray(values.reshape(-1, 2, 3), dims=("time", "y", "x"))


def as_dataset(values):
    return xr.Dataset({"level": ("time", values[:, 0]), "flow": (("time", "gauge"), values[:, 1:])})


@pytest.mark.filterwarnings("ignore:Heywood")
@pytest.mark.parametrize(
    ("model", "wrap"),
    [
        (sfa.PCA(2), as_frame),
        (sfa.PPCA(1), as_dataset),
        (sfa.FactorAnalysis(2, rotation="promax"), np.asarray),
        (sfa.MixtureOfFactorAnalyzers(2, n_init=1, tol=1e-2), as_frame),
        (sfa.ICA(2), as_grid),
    ],
)
@pytest.mark.slow
def test_every_model_gives_one_closed_page_and_the_same_once_loaded(model, wrap, values, tmp_path):
    model.fit(wrap(values)).save(tmp_path / "model.zarr")
    page = Page(sfa.report(model, tmp_path / "fitted.html"))
    assert page.after("model") == type(model).__name__
    assert page.after("n_components") == str(model.n_components)
    assert all(link.startswith(("#", "data:image/png")) for link in page.links)
    assert not page.tags & {"script", "link", "iframe"}
    assert len(page.images) >= 2
    assert all(image.startswith(b"\x89PNG") for image in page.images)
    assert not {"nan", "nan%"} & set(page.texts)
    assert Page(sfa.report(sfa.load(tmp_path / "model.zarr"), tmp_path / "loaded.html")).texts == page.texts


def test_a_real_field_is_described(shared, tmp_path):
    path = shared / "climate" / "tos_O1_2001-2002.nc"
    page = Page(sfa.report(sfa.PCA(2, feature_weights="coslat").fit(path), tmp_path / "tos.html", X=path))
    assert {"Sea Surface Temperature", "K", "9,510 of 30,600", "-79.5 to 89.5", "86.85%"} <= set(page.texts)
    assert len(page.images) == 4


def test_diagnostics_and_warnings_are_the_models(shared, tmp_path):
    summary = sfa.Summary.from_covariance(pd.read_csv(shared / "fa" / "harman23_cor.csv", index_col=0), 305)
    with pytest.warns(UserWarning, match="Heywood"):
        model = sfa.FactorAnalysis(3, min_uniqueness=0.005).fit(summary)
    page = Page(sfa.report(model, tmp_path / "page.html"))
    assert page.after("Warnings") == model.warnings_[0]
    assert page.after("Heywood cases") == "1: arm.span"
    assert page.after("chi-square").startswith("22.809")
    assert page.after("BIC") == f"{model.bic(summary):,.2f}"


def test_names_and_attributes_stay_text(values, tmp_path):
    labels = [MARKUP, "{{ 6 * 7 }}", "温度", "d", "e", "f"]
    data = xr.DataArray(values, {"site": labels}, ("time", "site"), MARKUP, {"units": MARKUP, MARKUP: MARKUP})
    model = data.fa.pca(1)
    model.warnings_.append(MARKUP)
    page = Page(sfa.report(model, tmp_path / "page.html", title=MARKUP))
    assert "script" not in page.tags
    assert set(labels) <= set(page.texts)
    assert page.after("Warnings") == MARKUP


def test_the_report_and_the_summary_share_their_tables(values, tmp_path):
    model = sfa.FactorAnalysis(2).fit(values).with_prior(covariance=np.array([[4, 1], [1, 1.0]]))
    page = Page(sfa.report(model, tmp_path / "page.html"))
    for title, cell in (("Factor correlations", "0.500"), ("Factor covariance", "4.000")):
        assert cell in model.summary().split(title)[1].split("\n\n")[0]
        assert cell in page.texts[page.texts.index(f"{title}.") :][:9]


def test_a_large_model_gives_a_short_page(tmp_path):
    generator = np.random.default_rng(0)
    model = sfa.PCA(70, feature_weights=np.ones(5000)).fit(generator.normal(size=(80, 5000)))
    page = Page(sfa.report(model, tmp_path / "page.html"))
    assert sum(map(len, page.texts)) < 10_000
    assert any("first 60 of 70 components" in text for text in page.texts)
    assert page.after("feature_weights") == "ndarray of shape (5000,)"


def test_an_existing_file_is_replaced_only_on_request(pca, tmp_path):
    path = tmp_path / "page.html"
    path.write_text("mine")
    with pytest.raises(OutputExistsError, match="overwrite"):
        sfa.report(pca, path)
    with pytest.raises(OutputExistsError, match="not a file"):
        sfa.report(pca, tmp_path, overwrite=True)
    assert path.read_text() == "mine"
    before = pyplot.get_fignums(), dict.copy(matplotlib.rcParams)
    assert Page(sfa.report(pca, str(path), overwrite=True)).images
    assert (pyplot.get_fignums(), dict.copy(matplotlib.rcParams)) == before


def test_a_failed_write_leaves_the_old_page(pca, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "page.html"
    path.write_text("mine")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match=r"Cannot write .*page\.html: No space"):
        sfa.report(pca, path, overwrite=True)
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "mine")


@pytest.mark.parametrize("module", ["jinja2", "matplotlib.figure"])
def test_a_missing_package_names_the_extra(module, pca, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"\[plot\]"):
        sfa.report(pca, tmp_path / "page.html")
    assert not list(tmp_path.iterdir())


def test_the_command_gives_the_period_what_was_removed_and_honest_error_bars(values, tmp_path):
    time = xr.date_range("1990", periods=200, freq="MS", calendar="noleap")
    field = xr.DataArray(values.cumsum(axis=0), {"time": time}, ("time", "gauge"), "flow")
    field.to_netcdf(tmp_path / "flow.nc")
    model = sfa.PCA(1, climatology="month", detrend=True).fit(field)
    model.save(tmp_path / "model.zarr")
    paths = [str(tmp_path / name) for name in ("model.zarr", "flow.nc", "page.html")]
    result = CliRunner().invoke(app, ["report", *paths[:2], "-o", paths[2]])
    assert result.exit_code == 0, result.output
    page = Page(tmp_path / "page.html")
    assert page.after("period") == "1990-01-01 to 2006-08-01"
    assert page.after("removed") == "the mean of each month and a linear trend"
    (independent,) = model.component_n_effective_
    assert independent < 20  # of 200 steps of a random walk
    error = model.explained_variance_ratio_[0] * np.sqrt(2 / independent)
    assert f"{error:.2%}" in page.texts
    assert any("bars allow for" in text for text in page.texts)
