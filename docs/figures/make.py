"""Draw the manual's figures from synthetic data: `python docs/figures/make.py`."""

import io
from pathlib import Path

import numpy as np
import xarray as xr
from matplotlib.figure import Figure
from matplotlib.patches import Ellipse
from PIL import Image
from scipy.ndimage import gaussian_filter

import scalable_fa as sfa


def ocean(generator: np.random.Generator) -> xr.DataArray:
    """Twenty years of an equatorial swing and a northern seesaw, around a continent."""
    time = xr.date_range("2000", periods=240, freq="MS")
    lat = xr.DataArray(np.arange(-59, 60, 2.0), dims="lat", attrs={"units": "°N"})
    lon = xr.DataArray(np.arange(121, 290, 2.0), dims="lon", attrs={"units": "°E"})
    month = xr.DataArray(np.arange(len(time)), dims="time")

    def bump(north: float, east: float, height: float, width: float) -> xr.DataArray:
        return np.exp(-(((lat - north) / height) ** 2) - ((lon - east) / width) ** 2)

    swing = (np.sin(month / 7) + 0.6 * np.sin(month / 4.3)) * (2 * bump(0, 230, 13, 45) - bump(0, 140, 25, 22))
    seesaw = np.cos(month / 19) * (1.4 * bump(42, 175, 12, 30) - bump(22, 205, 9, 30))
    sst = swing + seesaw + 0.4 * generator.normal(size=swing.shape)
    sst = sst.where(bump(55, 285, 38, 42) + bump(-30, 135, 13, 22) < 0.37)
    return sst.assign_coords(time=time, lat=lat, lon=lon).rename("sst").assign_attrs(units="K")


def eofs(generator: np.random.Generator) -> Figure:
    sst = ocean(generator)
    model = sst.fa.pca(2, feature_weights="coslat")
    figure = Figure((9, 4.6), layout="constrained")
    axes = figure.subplots(2, 2, height_ratios=(2, 1))
    sfa.plot.patterns(model, kind="regression", ax=axes[0])
    sfa.plot.scores(model, sst, ax=axes[1])
    axes[1, 0].set_xlabel("time")
    return figure


def gaps(generator: np.random.Generator) -> Figure:
    sst = ocean(generator).isel(time=slice(60))
    haze = gaussian_filter(generator.normal(size=sst.shape), [0 if dim == "time" else 5 for dim in sst.dims])
    cloudy = sst.where(haze < np.quantile(haze, 0.4))
    model = sfa.select(sfa.PPCA(), cloudy, "impute", n_components=[1, 2, 5]).best
    filled, deviation = model.impute(cloudy, return_std=True)
    figure = Figure((9, 2.9), layout="constrained")
    anomalies = {"cmap": "RdBu_r", "vmin": -3, "vmax": 3}
    panels = {
        "Cloudy": (cloudy, anomalies),
        "Filled": (filled, anomalies),
        "Deviation": (deviation, {"cmap": "viridis"}),
    }
    for ax, (title, (field, colours)) in zip(figure.subplots(1, 3, sharey=True), panels.items(), strict=True):
        bar = {"location": "bottom", "label": "K"}
        field.isel(time=9).plot(ax=ax, x="lon", y="lat", cbar_kwargs=bar, **colours)
        ax.set(title=title, facecolor="0.6", xlabel="", ylabel="")
    return figure


def planes(generator: np.random.Generator) -> Figure:
    angle, height = np.pi * generator.uniform(1.5, 4, 4000), generator.uniform(0, 12, 4000)
    roll = np.c_[angle * np.cos(angle), height, angle * np.sin(angle)] + 0.2 * generator.normal(size=(4000, 3))
    figure = Figure((9, 4.4), layout="constrained")
    for place, clusters in enumerate((1, 10), start=1):
        model = sfa.MixtureOfFactorAnalyzers(clusters, 2, noise="isotropic").fit(roll)
        ax = figure.add_subplot(1, 2, place, projection="3d")
        ax.scatter(*roll.T, c=[f"C{label}" for label in model.predict(roll)], s=2, linewidths=0)
        for cluster, (mean, loadings) in enumerate(zip(model.means_, model.components_, strict=True)):
            # Evenly spread rows end at the root of 3 deviations.
            corners = mean + 3**0.5 * np.array([[[-1, -1], [-1, 1]], [[1, -1], [1, 1]]]) @ loadings
            style = {"color": f"C{cluster}", "alpha": 0.35, "edgecolor": "0.2", "shade": False}
            ax.plot_surface(*corners.T, linewidth=0.6, **style)
        error = model.reconstruction_error(roll)
        ax.set_title(f"n_clusters={clusters}: reconstruction error {error:.2g}")
        ax.set(xlim=(-13, 13), ylim=(-1, 13), zlim=(-13, 13))
        ax.set_box_aspect((26, 14, 26), zoom=1.3)
        ax.view_init(14, -68)
        ax.set_axis_off()
    return figure


def family(generator: np.random.Generator) -> Figure:
    """Each model's line and noise in two of the features, and where it moves a few rows."""
    along = generator.uniform(-1.6, 1.6, 500)
    arc = np.c_[2.2 * np.sin(along), 2.6 * np.cos(along) - 1.5, np.zeros(500)] + 0.15 * generator.normal(size=(500, 3))
    line = generator.normal(size=(500, 1)) * [1.2, 0.7, 0.5] + generator.normal(size=(500, 3)) * [0.25, 0.9, 0.3]
    panels = {
        "Mixture: several lines": (sfa.MixtureOfFactorAnalyzers(3, 1), arc),
        "FA: a noise for each feature": (sfa.FactorAnalysis(1), line),
        "PPCA: one noise for all": (sfa.PPCA(1), line),
        "PCA: no noise": (sfa.PCA(1), line),
    }
    figure = Figure((10, 2.9), layout="constrained")
    for ax, (title, (model, rows)) in zip(figure.subplots(1, 4, sharey=True), panels.items(), strict=True):
        model.fit(rows)
        ax.scatter(*rows[:, :2].T, s=4, color="0.75", linewidths=0)
        means = getattr(model, "means_", model.mean_[None])
        noises = np.broadcast_to(np.sqrt(model.noise_variance_), means.shape)
        for mean, loadings, noise in zip(means, model.components_.reshape(means.shape), noises, strict=True):
            reach = 3.2 / np.linalg.norm(loadings) if len(means) == 1 else 1.8
            ax.plot(*(mean + np.outer([-reach, reach], loadings))[:, :2].T, color="C0")
            if not isinstance(model, sfa.PCA):
                ax.add_patch(Ellipse(mean[:2], *4 * noise[:2], fill=False, color="C1", linewidth=1.6))
        ax.set(title=title, xlim=(-3.4, 3.4), ylim=(-3.2, 3.2), aspect=1, xticks=[], yticks=[], xlabel="feature 1")
        ax.title.set_fontsize(11)
    figure.axes[0].set_ylabel("feature 2")
    return figure


def directions(generator: np.random.Generator) -> Figure:
    """Three sets of rows with one covariance, and the directions that PCA and ICA find."""
    mixing = np.array([[1.3, 0.25], [0.6, 0.95]])
    sources = {
        "Gaussian sources: any pair will do": generator.normal(size=(3000, 2)),
        "Uniform sources": generator.uniform(-(3**0.5), 3**0.5, (3000, 2)),
        "Sparse sources": generator.normal(size=(3000, 2)) * (generator.random((3000, 2)) < 0.25) * 1.95
        + 0.2 * generator.normal(size=(3000, 2)),
    }
    figure = Figure((9, 3.2), layout="constrained")
    for ax, (title, values) in zip(figure.subplots(1, 3, sharey=True), sources.items(), strict=True):
        rows = values @ mixing
        ax.scatter(*rows.T, s=3, color="0.75", linewidths=0)
        pca = sfa.PCA(2).fit(rows)
        found = {"PCA": pca.components_ * np.sqrt(pca.explained_variance_)[:, None]}
        if not title.startswith("Gaussian"):
            found["ICA"] = sfa.ICA(2).fit(rows).mixing_.T
        for colour, (name, vectors) in zip(("C0", "C3"), found.items(), strict=False):
            ends = np.stack([-2 * vectors, 2 * vectors, np.nan * vectors], axis=1).reshape(-1, 2)
            ax.plot(*ends.T, color=colour, label=name)
        ax.set(title=title, xlim=(-4.4, 4.4), ylim=(-3.6, 3.6), aspect=1, xticks=[], yticks=[], xlabel="feature 1")
        ax.title.set_fontsize(11)
    figure.axes[0].set_ylabel("feature 2")
    figure.axes[1].legend(loc="upper left", frameon=False)
    return figure


def save(figure: Figure, name: str) -> None:
    """With a palette, which keeps the file small."""
    buffer = io.BytesIO()
    figure.savefig(buffer, dpi=100)
    picture = Image.open(buffer).convert("RGB").quantize(256, Image.Quantize.MAXCOVERAGE)
    picture.save(Path(__file__).with_name(name), optimize=True)


if __name__ == "__main__":
    save(eofs(np.random.default_rng(0)), "eofs.png")
    save(gaps(np.random.default_rng(0)), "gaps.png")
    save(family(np.random.default_rng(0)), "family.png")
    save(directions(np.random.default_rng(0)), "directions.png")
    save(planes(np.random.default_rng(0)), "planes.png")
