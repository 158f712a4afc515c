import sys

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib import pyplot
from matplotlib.colors import to_hex
from matplotlib.figure import Figure
from scipy.signal import lfilter
from sklearn.exceptions import NotFittedError

import scalable_fa as sfa
from scalable_fa import plot
from scalable_fa.plot.canvas import MASKED
from scalable_fa.plot.model_scores import read_rows


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


def field(coords=None, **sizes):
    return xr.DataArray(noise(12, *sizes.values()), coords, ("time", *sizes))


def drawn(function, *arguments, **options):
    """The result of a plot, once it has been rendered."""
    figure = Figure(dpi=30)
    result = function(*arguments, ax=figure, **options)
    figure.draw_without_rendering()
    return result


def ticks(axis):
    return [label.get_text() for label in axis.get_ticklabels() if label.get_text()]


@pytest.fixture(scope="module")
def table():
    generator = np.random.default_rng(0)
    values = generator.laplace(size=(300, 2)) @ generator.normal(size=(2, 6)) + generator.normal(size=(300, 6))
    return pd.DataFrame(values, columns=list("abcdef"))


@pytest.fixture(scope="module")
def pca(table):
    return sfa.PCA(3).fit(table)


@pytest.fixture(scope="module")
def mixture(table):
    return sfa.MixtureOfFactorAnalyzers(2, 2, n_init=1, tol=1e-2).fit(table + 30 * (table.index < 100)[:, None])


def test_scree_bars_are_norths_errors(pca):
    ax = drawn(plot.scree, pca, n_effective=50)
    shares = 100 * pca.explained_variance_ratio_
    ends = np.array(ax.collections[0].get_segments())[:, :, 1]
    np.testing.assert_allclose(ax.lines[0].get_ydata(), shares)
    np.testing.assert_allclose(ends, shares[:, None] * [0.8, 1.2])
    assert not drawn(plot.scree, pca.rotate("varimax")).collections


def test_a_real_map_has_grey_land_and_a_360_day_calendar(shared):
    data = sfa.open_data(shared / "climate" / "tos_O1_2001-2002.nc")
    model = data.fa.pca(2, feature_weights="coslat")
    ax = drawn(plot.patterns, model, 1, kind="regression").item()
    mesh = ax.collections[0]
    np.testing.assert_allclose(mesh.get_array().filled(np.nan), model.patterns("regression").tos[1])
    assert mesh.get_array().mask.sum() == 9510
    assert to_hex(mesh.cmap.get_bad()) == MASKED
    assert mesh.norm(0) == 0.5
    assert (ax.get_xlabel(), mesh.colorbar.ax.get_ylabel()) == ("longitude", "regression [K]")
    assert ticks(drawn(plot.scores, model, data)[-1].xaxis)[0] == "2001-01-16"


def test_north_is_up_whatever_the_order_of_the_data():
    model = field({"lon": [350, 355, 0, 5], "lat": [30, 20, 10]}, lon=4, lat=3, level=1).fa.pca(1)
    ax = drawn(plot.patterns, model).item()
    np.testing.assert_allclose(ax.collections[0].get_array(), model.patterns().values[0, :, ::-1, 0].T)
    assert (ax.get_xlim(), ax.get_ylim()) == ((-12.5, 7.5), (5, 35))


def test_variables_and_levels_get_their_own_panels():
    wind = field({"level": [850, 500, 200]}, level=3, y=4, x=5)
    model = xr.Dataset({"u": wind, "flow": field(gauge=3)}).fa.pca(2)
    titles = [ax.get_title().split("\n")[1] for ax in drawn(plot.patterns, model)[0]]
    assert titles == ["u, level = 850", "u, level = 200", "flow"]
    ax = drawn(plot.patterns, model, 1, variables="u", select={"level": 500}).item()
    np.testing.assert_allclose(ax.collections[0].get_array(), model.patterns().u[1, 1])
    with pytest.raises(ValueError, match="no 300 along 'level'"):
        plot.patterns(model, select={"level": 300})


def test_curvilinear_grids_and_stations_stay_whole_across_the_date_line():
    up, across = np.mgrid[:5, :8]
    coords = {
        "lat": (("y", "x"), 40.0 + up + across / 4),
        "lon": (("y", "x"), (350 + 3 * across) % 360 - 180),
    }
    data = field(coords, y=5, x=8)
    for variant in (data, data.stack(cell=("y", "x"), create_index=False)):
        ax = drawn(plot.patterns, variant.fa.pca(1)).item()
        assert (ax.get_xlabel(), ax.get_ylabel()) == ("longitude", "latitude")
        assert 21 < np.ptp(ax.get_xlim()) < 26
    assert drawn(plot.patterns, data.drop_vars("lon").fa.pca(1)).item().get_xlabel() == "x"


def test_named_features_are_bars_and_ordered_ones_a_line(pca, table):
    for model in (pca, table.to_xarray().fa.pca(3)):
        ax = drawn(plot.patterns, model, 0).item()
        np.testing.assert_allclose([bar.get_height() for bar in ax.patches], pca.components_[0])
        assert ticks(ax.xaxis) == list(table)
    model = field({"depth": [5, 1, 20]}, depth=3).fa.pca(1)
    line = drawn(plot.patterns, model).item().lines[0]
    np.testing.assert_allclose(line.get_xydata(), np.c_[[1, 5, 20], model.components_[0, [1, 0, 2]]])


def test_a_million_cells_are_thinned():
    model = xr.DataArray(noise(3, 1000, 1000), dims=("time", "y", "x")).fa.pca(1)
    ax = drawn(plot.patterns, model).item()
    assert ax.collections[0].get_array().size <= 400**2
    assert ax.get_xlim() == pytest.approx((0, 1000), abs=2)


def test_a_mixture_is_drawn_by_cluster(mixture, table):
    axes = drawn(plot.patterns, mixture)
    np.testing.assert_allclose([bar.get_height() for bar in axes[1, 0].patches], mixture.components_[1, 0])
    means = drawn(plot.patterns, mixture, kind="mean", clusters=1).item()
    assert [bar.get_height() for bar in means.patches] == pytest.approx([2**0.5] * 6, abs=0.05)
    ax = drawn(plot.scatter, mixture, table + 30 * (table.index < 100)[:, None])
    assert sorted(np.unique(ax.collections[0].get_facecolors(), axis=0, return_counts=True)[1]) == [100, 200]


def test_thinning_keeps_spikes_and_gaps():
    values = noise(300_000, 1)
    values[[12_345, 200_001], 0], values[50_000:60_000] = (40, -50), np.nan
    for scores in (values, da.from_array(values, 50_000)):
        x, y = drawn(plot.scores, scores)[0].lines[1].get_data()
        assert len(x) < 5000
        assert (x[np.nanargmax(y)], x[np.nanargmin(y)]) == (12_345, 200_001)
        assert np.isnan(y[(x > 50_500) & (x < 59_500)]).all()


def test_a_billion_lazy_rows_are_not_read():
    read = []

    def block(block_id=None):
        read.append(block_id[0])
        return np.full((10**6, 2), float(block_id[0]))

    scores = da.map_blocks(block, chunks=((10**6,) * 1000, (2,)), meta=np.empty((0, 0)))
    assert "of 1,000,000,000 rows" in drawn(plot.scores, scores)[-1].get_xlabel()
    assert len(drawn(plot.scatter, scores, max_points=500).collections[0].get_offsets()) == 500
    assert len(read) <= 32
    assert {0, 999} <= set(read)


@pytest.mark.parametrize("shape", [(1000,), (3, 400), (400, 3), (7, 11, 13)])
@pytest.mark.parametrize("max_rows", [1, 80, 700])
def test_stretches_know_their_row_numbers(shape, max_rows):
    numbers = da.from_array(np.arange(np.prod(shape)).reshape(shape))
    rows, (values,) = read_rows([numbers], shape, max_rows)
    np.testing.assert_array_equal(rows, values)
    assert (np.diff(rows) > 0).all()
    assert len(rows) <= max(max_rows, 8)


def test_members_are_laid_end_to_end():
    data = field({"member": ["p", "q", "r"]}, member=3, x=4)
    model = data.fa.pca(2, dim=("time", "member"))
    ax = drawn(plot.scores, model, data, 1)[0]
    np.testing.assert_allclose(ax.lines[1].get_ydata(), model.transform(data).values[..., 1].T.ravel())
    assert (ax.get_xlabel(), ticks(ax.xaxis)) == ("member, time", ["p\n0", "q\n0", "r\n0"])
    legend = drawn(plot.scatter, model, data, color="member").get_legend()
    assert [text.get_text() for text in legend.texts] == ["p", "q", "r"]
    assert drawn(plot.scores, model.transform(data).sel(component=1))[0].get_ylabel() == "component 1"


def test_scores_come_from_a_store_of_unknown_size_or_a_dated_table(pca, table, tmp_path):
    lazy = da.from_array(table.to_numpy(), (100, 6))
    sfa.write(pca.transform(lazy), tmp_path / "scores.zarr")
    dated = table.set_index(pd.date_range("2020", periods=300, name="day", tz="UTC"))
    for arguments in [(tmp_path / "scores.zarr",), (pca, lazy[lazy[:, 0] < 99]), (pca, dated)]:
        ax = drawn(plot.scores, *arguments, components=2)[0]
        np.testing.assert_allclose(ax.lines[1].get_ydata(), pca.transform(table)[:, 2])
    assert (ax.get_xlabel(), ax.lines[1].get_xdata().dtype.kind) == ("day", "M")


def test_each_point_keeps_its_colour():
    scores = noise(5000, 2)
    cloud = drawn(plot.scatter, scores, color=2 * scores[:, 0] + 1, max_points=100).collections[0]
    np.testing.assert_allclose(cloud.get_array(), 2 * cloud.get_offsets()[:, 0] + 1)
    assert cloud.norm(0) == 0.5


def test_loadings_convergence_and_sources_show_the_model(table):
    model = sfa.FactorAnalysis(2, solver="em", tol=1e-3).fit(table)
    ax = drawn(plot.loadings, model)
    np.testing.assert_allclose(ax.images[0].get_array(), model.loadings())
    assert (ax.images[0].get_clim(), ticks(ax.yaxis)) == ((-1, 1), list(table))
    assert len(ticks(drawn(plot.loadings, model, max_features=3).yaxis)) == 3
    np.testing.assert_array_equal(drawn(plot.convergence, model).lines[0].get_ydata(), model.history_)
    ica = sfa.ICA(2).fit(table)
    ax = drawn(plot.sources, ica, table)[1]
    np.testing.assert_allclose(ax.lines[1].get_ydata(), ica.transform(table)[:, 1])
    assert ica.priors_[1] in ax.texts[0].get_text()


def test_dollars_are_not_formulas():
    bad = "$a^{$"  # Matplotlib fails to parse this
    coords = {bad: [bad, "b", "c"], "time": [f"{bad}{number}" for number in range(12)]}
    data = field(coords, **{bad: 3}).rename(f"{bad}!").assign_attrs(units=bad)
    model = data.fa.pca(2)
    drawn(plot.patterns, model, kind="regression")
    drawn(plot.loadings, model)
    drawn(plot.scores, model, data)
    drawn(plot.scatter, model, data, color=data.time.rename(bad))


def test_plots_use_the_given_axes_or_a_new_pyplot_figure(pca):
    axes = Figure().subplots(1, 3)
    assert list(plot.patterns(pca, ax=axes).flat) == list(axes)
    assert plot.scree(pca, ax=axes[0]) is axes[0]
    with pytest.raises(ValueError, match="3 panel"):
        plot.patterns(pca, ax=axes[0])
    figure = plot.scree(pca).figure
    assert figure is pyplot.gcf()
    pyplot.close(figure)


def test_what_does_not_apply_is_a_clear_error(pca, mixture, table):
    for call, error, text in [
        (lambda: plot.scree(mixture), TypeError, "does not apply to Mixture"),
        (lambda: plot.loadings(mixture), TypeError, "use patterns"),
        (lambda: plot.convergence(pca), TypeError, "does not apply to PCA"),
        (lambda: plot.sources(pca, table), TypeError, "only to ICA"),
        (lambda: plot.patterns("model.zarr"), TypeError, "sfa.load"),
        (lambda: plot.scree(sfa.PCA()), NotFittedError, "not fitted"),
        (lambda: plot.scores(pca), TypeError, "data to score"),
        (lambda: plot.patterns(pca, 3), ValueError, "from 0 to 2"),
        (lambda: plot.scatter(noise(9, 1)), ValueError, "two components"),
        (lambda: plot.scatter(pca, table, color=[1, 2]), ValueError, "each row"),
    ]:
        with pytest.raises(error, match=text):
            call()


def test_without_matplotlib_the_error_names_the_extra(pca, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        sfa.plot.scree(pca)


def test_scree_bars_allow_for_each_components_memory():
    shocks = noise(4000, 2)
    slow = lfilter([1], [1, -0.8], shocks[:, 0])
    series = xr.DataArray(np.c_[slow, shocks[:, 1]].reshape(4, 1000, 2), dims=("member", "time", "x"))
    series = series.transpose("time", "member", "x").chunk(time=300)
    model = sfa.PCA(2, dim=["time", "member"]).fit(series)
    ends = np.array(drawn(plot.scree, model, series).collections[0].get_segments())[:, :, 1]
    worth = 4000 * np.array([(1 - 0.8**2) / (1 + 0.8**2), 1])
    np.testing.assert_allclose(ends[:, 1] / ends.mean(axis=1) - 1, np.sqrt(2 / worth), rtol=0.1)
    assert not drawn(plot.scree, model.rotate("varimax"), series).collections
