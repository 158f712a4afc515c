"""Area weights, and new data whose grid, units or weights are written another way."""

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.data.cf.units import same_units
from scalable_fa.data.table import open_table
from scalable_fa.data.weights import feature_weights


def noise(*shape):
    return np.random.default_rng(0).normal(size=shape)


@pytest.fixture
def globe():
    coords = {
        "time": pd.date_range("2000", periods=30),
        "lat": np.linspace(-80, 80, 7),
        "lon": np.arange(0, 360, 30.0),
    }
    return xr.DataArray(noise(30, 7, 12), coords, name="t", attrs={"units": "K"})


def from_the_west(data):
    return data.assign_coords(lon=(data.lon + 180) % 360 - 180).sortby("lon")


def curvilinear():
    """A turned globe's cells, their centres and corners in true degrees, and their exact areas."""

    def turned(north, east):
        north, east = np.deg2rad(np.meshgrid(north, east, indexing="ij"))
        x, y, z = np.cos(north) * np.cos(east), np.cos(north) * np.sin(east), np.sin(north)
        return np.rad2deg([np.arcsin(0.6 * z - 0.8 * x), np.arctan2(y, -0.6 * x - 0.8 * z)])

    north, east = np.arange(40, 56, 2.0), np.arange(-9, 9, 2.0)
    lat, lon = turned(north, east)
    corners = np.stack([turned(north + a, east + b) for a, b in [(-1, -1), (-1, 1), (1, 1), (1, -1)]], axis=-1)
    coords = {
        "lat": (("j", "i"), lat, {"bounds": "lat_v"}),
        "lon": (("j", "i"), lon, {"bounds": "lon_v"}),
        "lat_v": (("j", "i", "v"), corners[0]),
        "lon_v": (("j", "i", "v"), corners[1]),
    }
    areas = np.repeat(np.cos(np.deg2rad(north)), 9)
    return xr.Dataset({"t": (("time", "j", "i"), noise(30, 8, 9))}, coords), areas / areas.mean(), north


def squares(data, kind="area"):
    return feature_weights(open_table(data).layout, kind) ** 2


def test_areas_from_corners_centres_and_a_rotated_latitude():
    data, areas, north = curvilinear()
    assert_allclose(squares(data.t), areas, rtol=2e-3)
    misplaced = data.assign_coords(lat=data.lat.copy(data=data.lat.values**2 / 90))
    assert_allclose(squares(misplaced), areas, rtol=1e-3)
    rotated = data.t.assign_coords(j=("j", north, {"standard_name": "grid_latitude"}))
    assert_allclose(squares(rotated, "coslat"), np.repeat(np.cos(np.deg2rad(north)), 9))
    assert_allclose(squares(data, "coslat"), areas, rtol=2e-3)


def test_areas_of_a_region_across_the_seam_and_at_a_pole(globe):
    region = globe.isel(lat=[0, 1, 2], lon=[0, 1, 10, 11]).assign_coords(lat=[90, 60, 30])
    bands = -np.diff(np.sin(np.deg2rad([90, 75, 45, 15])))
    assert_allclose(squares(region), np.repeat(bands / bands.mean(), 4))
    with pytest.raises(ValueError, match="no cell measure"):
        squares(globe.stack(cell=["lat", "lon"]).reset_index("cell"))


@pytest.mark.parametrize("source", ["measure", "bounds", "corners"])
def test_area_weights_survive_saving_and_more_rows(globe, source, tmp_path):
    data = globe.to_dataset().assign_coords(crs=((), b"", {"grid_mapping_name": "latitude_longitude"}))
    if source == "measure":
        areas = np.arange(1.0, 85)
        data = data.assign_coords(size=(("lat", "lon"), areas.reshape(7, 12)))
        data.t.encoding["cell_measures"] = "area: size"
    elif source == "bounds":
        edges = np.array([-90, -60, -50, -10, 5, 30, 70, 90])
        areas = np.repeat(np.diff(np.sin(np.deg2rad(edges))), 12)
        data = data.assign_coords(edges=(("lat", "side"), np.c_[edges[:-1], edges[1:]]))
        data.lat.encoding["bounds"] = "edges"
    else:
        data, areas, _ = curvilinear()
    sfa.PCA(2, feature_weights="area").partial_fit(data.isel(time=slice(15))).save(tmp_path / "model", keep_rows=True)
    model = sfa.load(tmp_path / "model").partial_fit(data.t[15:].reset_coords(drop=True))
    assert_allclose(model.feature_weights_**2, areas / areas.mean(), rtol=1e-3)
    assert_allclose(model.explained_variance_, data.fa.pca(2, feature_weights="area").explained_variance_)
    assert set(model.layout_.coords.dims) == set(data.t.dims[1:])
    assert set(model.patterns().coords) <= {"component", *data.t.coords}
    assert set(model.transform(data).coords) <= {"time", "component"}


@pytest.mark.parametrize("chunks", [None, {"time": 7, "lon": 5}])
def test_a_larger_region_written_another_way(globe, chunks):
    region = globe.isel(lat=slice(1, 5), lon=slice(4, 9))
    other = from_the_west(globe).assign_coords(lat=globe.lat.round(2)).assign_attrs(units="kelvin")[:, ::-1]
    other = other.chunk(chunks) if chunks else other
    model = region.fa.ppca(2)
    assert_allclose(model.transform(other), model.transform(region))
    assert model.score(other) == pytest.approx(model.score(region))
    for method in (model.reconstruct, model.impute):
        result = method(other)
        assert bool(result.chunks) == bool(chunks)
        assert_allclose(result.assign_coords(lon=result.lon % 360).sortby(["lat", "lon"]), method(region))
    grown = sfa.PCA(2).partial_fit(region[:15]).partial_fit(other[15:])
    assert_allclose(grown.explained_variance_, region.fa.pca(2).explained_variance_)


def test_a_larger_curvilinear_grid():
    data = curvilinear()[0]
    region = data.isel(j=slice(2, 6), i=slice(3, 8))
    model = region.fa.pca(2)
    other = data.assign_coords(lon=(data.lon % 360).round(3))
    assert_allclose(model.transform(other), model.transform(region))
    with pytest.raises(ValueError, match="grid of 't'"):
        model.transform(data.assign_coords(lat=data.lat + 0.5))


def test_another_grid_is_refused(globe):
    model = globe[:, :, ::2].fa.pca(2)
    with pytest.raises(ValueError, match="finer along 'lon'"):
        model.transform(globe)
    with pytest.raises(ValueError, match="along 'lon'"):
        model.transform(globe[:, :, 1::2])
    counted = xr.DataArray(noise(30, 8), {"pixel": np.arange(8)}, ("time", "pixel"))
    with pytest.raises(ValueError, match="dimensions"):
        counted[:, :5].fa.pca(2).transform(counted)


def test_spellings_of_units():
    groups = [
        ["K", "kelvin", "degK", "degrees_K", "Kelvin"],
        ["degC", "degree_C", "degree Celsius", "°C", "C", "deg C"],
        ["m/s", "m s-1", "m s**-1", "m.s^-1", "meters per second", "m s⁻¹"],
        ["kg m-2 s-1", "kg/m2/s", "kg/(m^2 s)", "kg s**-1 m**-2"],
        ["hPa", "millibars", "mb"],
        ["mm/day", "mm d-1"],
        ["1e-3", "0.001"],
        *([units] for units in ["Pa", "ms-1", "mm", "Mm", "m", "m2", "kg/kg", "g/kg", "mol/mol", "10^3 m", "%"]),
    ]
    spelt = [(number, units) for number, group in enumerate(groups) for units in group]
    assert [(a, b) for i, a in spelt for j, b in spelt if same_units(a, b) != (i == j)] == []


def test_another_level_stops_but_another_member_or_time_does_not(globe):
    model = globe.assign_coords(level=500, number=0, issued=np.datetime64("2000-01-01"), crs=0).fa.pca(2)
    model.transform(globe.assign_coords(level=500.0, number=3, issued=np.datetime64("2001-01-01"), crs=1))
    for other in (globe.assign_coords(level=850), globe.expand_dims(level=[850, 500])):
        with pytest.raises(sfa.DoubtError, match=r"level=500.*level=850"):
            model.transform(other)


def test_weights_in_a_series_go_by_label(globe):
    weights = abs(globe[0].drop_vars("time"))
    layout = open_table(globe).layout
    shuffled = from_the_west(weights).T.to_series().sample(frac=1, random_state=0)
    assert_allclose(feature_weights(layout, shuffled), weights.values.ravel())
    both = open_table(xr.Dataset({"a": globe, "b": globe})).layout
    assert_allclose(feature_weights(both, pd.Series({"b": 2, "a": 1})), np.repeat([1, 2], 84))
    frame = globe[:, 0].to_pandas()
    rows = pd.Series(np.arange(1.0, 31), frame.index)
    for data in (frame[:20], globe[:20, 0]):
        wanted = np.average(data, 0, rows[:20])
        assert_allclose(sfa.PCA(2).fit(data, sample_weight=rows[::-1]).mean_, wanted)
    with pytest.raises(sfa.DoubtError, match="by position"):
        sfa.PCA(2).fit(frame, sample_weight=rows.shift(1, "D"))


@pytest.mark.parametrize("members", [3, 10])
@pytest.mark.parametrize("flat", [True, False])
def test_bare_weights_mean_the_same_in_fit_and_score(members, flat):
    data = xr.DataArray(noise(10, members, 5), dims=("time", "member", "x"))
    weights = np.arange(10.0 * members).reshape(-1 if flat else (members, 10))
    model = sfa.PPCA(2, dim=("member", "time")).fit(data, sample_weight=weights)
    assert model.score(data, sample_weight=weights) == pytest.approx(model.log_likelihood_)


def test_a_frame_is_matched_to_a_grid_by_name(globe):
    data = xr.Dataset({"a": globe, "b": globe**2})
    model = data.fa.pca(2)
    unstacked = data.to_dataframe().unstack(["lon", "lat"]).iloc[:, ::-1]
    named = pd.DataFrame(np.c_[data.a.values.reshape(30, -1), data.b.values.reshape(30, -1)])
    named = named.set_axis(model.layout_.feature_index(), axis=1).iloc[:, ::-1].assign(note="x")
    for frame in (unstacked, named):
        assert_allclose(model.transform(frame), model.transform(data))
    for frame in (unstacked.iloc[:, 1:], named.iloc[:, 1:]):
        with pytest.raises(ValueError, match="not the model's features"):
            model.transform(frame)
