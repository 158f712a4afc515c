"""Maps for a paper: projections, contours, colours and stippling."""

import numpy as np
import pytest
import xarray as xr
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.contour import ContourSet
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from scalable_fa import plot


@pytest.fixture(scope="module")
def crs():
    return pytest.importorskip("cartopy.crs")


def grid(lon, lat):
    return xr.DataArray(np.zeros((len(lat), len(lon))), {"lat": lat, "lon": lon}, ("lat", "lon"))


def planted(field, lon, lat, east, north):
    """+1 within ten degrees of a place, and -1 elsewhere."""
    near = (abs((lon - east + 180) % 360 - 180) < 10) & (abs(lat - north) < 10)
    return field + 2.0 * near - 1


def draw(source, *arguments, **options):
    figure = Figure(dpi=40)
    return plot.patterns(source, *arguments, ax=figure, **options)


def is_red(ax, crs, *places):
    """Whether the rendered map is red, and not blue, at each longitude and latitude."""
    canvas = FigureCanvasAgg(ax.figure)
    canvas.draw()
    pixels = np.asarray(canvas.buffer_rgba()).astype(int)[::-1]
    points = [ax.transData.transform(ax.projection.transform_point(*place, crs.PlateCarree())) for place in places]
    redness = [pixels[int(y), int(x), 0] - pixels[int(y), int(x), 2] for x, y in points]
    assert all(abs(value) > 30 for value in redness), "nothing is drawn there"
    return [value > 0 for value in redness]


@pytest.mark.parametrize(
    ("lon", "step", "projection", "contours"),
    [
        (np.arange(0, 360, 6), 1, lambda crs: crs.PlateCarree(), None),
        (np.arange(-180, 180, 6), -1, lambda crs: crs.Robinson(180), "filled"),
        (np.r_[120:180:6, -180:-80:6], -1, lambda crs: crs.NorthPolarStereo(), None),
    ],
)
def test_a_feature_is_drawn_where_it_lies(crs, lon, step, projection, contours):
    field = grid(lon, np.arange(3, 90, 6)[::step])
    field = planted(field, field.lon, field.lat, -120, 30)
    ax = draw(field, projection=projection(crs), contours=contours, colorbar=False).item()
    assert is_red(ax, crs, (-120, 30), (-120, 60), (150, 30)) == [True, False, False]


@pytest.mark.parametrize("located_by", ["coordinates", "grid mapping"])
def test_a_rotated_pole_is_undone_on_the_callers_axes(crs, located_by):
    along = np.arange(-24.0, 25, 3)
    points = crs.PlateCarree().transform_points(crs.RotatedPole(-162, 39.25), *np.meshgrid(along, along))
    lon, lat = (xr.DataArray(points[..., axis], dims=("rlat", "rlon")) for axis in (0, 1))
    field = planted(0 * lon, lon, lat, 0, 45).assign_coords(rlat=along, rlon=along)
    pole = {"grid_north_pole_longitude": -162.0, "grid_north_pole_latitude": 39.25}
    mapping = {"pole": ((), 0, {"grid_mapping_name": "rotated_latitude_longitude", **pole})}
    field = field.assign_coords({"lon": lon, "lat": lat} if located_by == "coordinates" else mapping)
    ax = Figure(dpi=40).add_subplot(projection=crs.Mercator())
    plot.patterns(field, ax=ax)
    assert is_red(ax, crs, (0, 45), (30, 45), (0, 62)) == [True, False, False]


def test_a_grid_with_no_position_is_refused_on_a_map(crs):
    with pytest.raises(ValueError, match="cannot be placed on a map"):
        draw(xr.DataArray(np.ones((3, 4)), dims=("y", "x")), projection=crs.PlateCarree())


@pytest.fixture(scope="module")
def data():
    generator = np.random.default_rng(0)
    field = grid(np.arange(0, 360, 30), [70, 60, 50]) + xr.DataArray(np.zeros(40), dims="time")
    signal = xr.DataArray(generator.normal(size=40), dims="time") * (field.lon < 100)
    return (field + 3 * signal + generator.normal(size=field.shape)).rename("z").assign_attrs(units="m")


@pytest.fixture(scope="module")
def model(data):
    return data.fa.pca(2)


def test_panels_share_one_bar_and_its_levels(model):
    axes = draw(model, kind="regression", colorbar="shared", contours="filled", levels=[-4, -1, 1, 4], cmap="PuOr")
    (bar,) = set(axes.flat[0].figure.axes) - set(axes.flat)
    assert bar.get_xlabel() == "regression [m]"
    for ax in axes.flat:
        (filled,) = (item for item in ax.collections if isinstance(item, ContourSet))
        assert list(filled.levels) == [-4, -1, 1, 4]
        red, _, blue, _ = ax.collections[0].to_rgba(3)
        assert blue > red  # PuOr ends in purple, and the default in red


def test_a_region_keeps_its_shape_and_is_chosen_in_either_order_across_the_seam(model):
    ax = draw(model, 0, select={"lat": slice(50, 70), "lon": slice(-60, 30)}).item()
    assert (ax.get_xlim(), ax.get_ylim()) == ((-75, 45), (45, 75))
    assert_allclose(ax.get_aspect(), 2)


def test_a_regression_is_stippled_by_its_own_p_values(model, data):
    found = model.regress(data, data)
    first = found.isel(component=0)

    def dots(ax):
        return {tuple(at) for item in ax.collections if item.get_label() == "stippling" for at in item.get_offsets()}

    rows, columns = np.nonzero(first.p_value.values < 1e-3)
    expected = set(zip(first.lon.values[columns], first.lat.values[rows], strict=True))
    assert len(expected) == 12
    ax = draw(found, 0, significance=1e-3).item()
    assert_allclose(ax.collections[0].get_array(), first.slope[::-1])
    assert dots(ax) == expected
    assert dots(draw(model, 0, stipple=found.p_value.sortby("lat"), significance=1e-3).item()) == expected
    assert not dots(draw(found, 0, stipple=False).item())
    with pytest.raises(ValueError, match="not on the grid"):
        draw(model, stipple=found.p_value[..., 1:])
