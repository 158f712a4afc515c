import numpy as np
import pandas as pd
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal

import scalable_fa as sfa
from tests.planted import linear

X = linear(60, 6)
TIME = pd.date_range("2000", periods=60)
PLAIN = xr.DataArray(X, {"time": TIME}, ("time", "x"), name="v")
SCORES = sfa.PCA(2).fit_transform(X)
ORDER = [3, 0, 5, 1, 2, 4]
LETTERS = list("abcdef")
LABELLED = {
    "stacked": xr.DataArray(X.reshape(60, 2, 3), {"time": TIME, "a": ["z", "y"], "b": [3, 1, 2]}).stack(x=["a", "b"]),
    "names": PLAIN.assign_coords(station=("x", LETTERS)),
    "numbers": PLAIN.assign_coords(station=("x", np.arange(6))),
    "bytes": PLAIN.assign_coords(x=np.array(LETTERS, "S"), run=b"one", experiment="past"),
    "categories": PLAIN.assign_coords(x=pd.CategoricalIndex(LETTERS)),
    "intervals": PLAIN.assign_coords(x=pd.interval_range(0, 6)),
    "mixed": PLAIN.assign_coords(x=np.array([1, "a", 2, "b", 3, "c"], object)),
    "zoned": PLAIN.assign_coords(x=TIME[:6].tz_localize("Asia/Tokyo"), time=TIME.tz_localize("UTC")),
    "undecoded": PLAIN.assign_coords(x=("x", np.arange(6.0), {"units": "days since 2000-01-01"})),
}


@pytest.mark.filterwarnings("error::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize("kind", LABELLED)
def test_labels_match_before_and_after_saving(kind, tmp_path):
    data = LABELLED[kind]
    model = data.fa.pca(2)
    model.save(tmp_path / "m.zarr")
    for fitted in (model, sfa.load(tmp_path / "m.zarr")):
        assert_allclose(fitted.transform(data.isel(x=ORDER)), SCORES, atol=1e-9)
    sfa.write(data, tmp_path / "out.zarr")
    assert_array_equal(sfa.open_data(tmp_path / "out.zarr").to_dataarray()[0], X)


def test_awkward_names_are_stored_or_refused(tmp_path):
    data = PLAIN.assign_coords(x=np.arange(6.0)).rename(x="m/z")
    data.fa.pca(2).save(tmp_path / "m.zarr")
    assert_allclose(sfa.load(tmp_path / "m.zarr").transform(data[:, ORDER]), SCORES, atol=1e-9)
    with pytest.raises(ValueError, match="Rename 'm/z'"):
        sfa.write(data, tmp_path / "out.zarr")
    numbered = pd.DataFrame(X).to_xarray()
    numbered.fa.pca(2).save(tmp_path / "n.zarr")
    sfa.write(sfa.load(tmp_path / "n.zarr").reconstruct(numbered), tmp_path / "out.zarr")
    assert list(sfa.open_data(tmp_path / "out.zarr")) == list("012345")


def test_other_labels_are_refused():
    data = PLAIN.assign_coords(region=("x", list("aabbcc")))
    with pytest.raises(ValueError, match="'region' differs"):
        data.fa.pca(2).transform(data[:, ORDER])
    with pytest.raises(ValueError, match=r"dimensions 'time', 'y' and lacks 'x'.*rename"):
        data.fa.pca(2).transform(data.rename(x="y"))


def test_positions_stored_as_variables():
    cells = PLAIN.to_dataset().assign(lat=("x", np.linspace(0, 80, 6)), lon=("x", np.arange(6.0)))
    assert_allclose(cells.fa.pca(2, feature_weights="coslat").feature_weights_ ** 2, np.cos(np.deg2rad(cells.lat)))
    assert_allclose(cells.fa.pca(2).transform(cells.isel(x=ORDER)), SCORES, atol=1e-9)
    grid = xr.Dataset({"v": (("time", "y", "x"), X.reshape(60, 2, 3)), "lon": (("y", "x"), [[1.0, 2, 3]] * 2)})
    with pytest.raises(ValueError, match="'lon' differs"):
        grid.fa.pca(2).transform(grid.isel(x=[2, 1, 0]))
    table = pd.DataFrame(X, columns=["lat", "lon", *"abcd"]).astype({"a": object}).to_xarray()
    assert_allclose(table.fa.pca(2).mean_, X.mean(0))


def test_default_column_numbers_are_labels_against_each_other(tmp_path):
    frame = pd.DataFrame(X)
    sfa.PCA(2).fit(frame).save(tmp_path / "m.zarr")
    assert_allclose(sfa.load(tmp_path / "m.zarr").transform(frame[ORDER]), SCORES, atol=1e-9)
    assert_allclose(sfa.PCA(2).fit(frame[ORDER]).transform(frame), SCORES, atol=1e-9)
    assert_allclose(sfa.PCA(2).fit(X[:, ORDER]).transform(frame[ORDER]), SCORES, atol=1e-9)


def test_weights_keep_their_labels_and_masks():
    weights = xr.DataArray(np.arange(1.0, 7), {"feature": LETTERS})
    model = sfa.PCA(2, feature_weights=weights[ORDER]).fit(pd.DataFrame(X, columns=LETTERS))
    assert_array_equal(model.feature_weights_, weights)
    masked = np.ma.masked_greater([1, 1, 1, 1, 1, 1e20], 2)
    assert_array_equal(sfa.PCA(2, feature_weights=masked).fit(X).feature_weights_, [1, 1, 1, 1, 1, 0])
    rows = pd.Series(np.arange(1.0, 61), TIME)
    assert_allclose(PLAIN.fa.pca(2, sample_weight=rows[::-1]).mean_, np.average(X, 0, rows))


@pytest.mark.parametrize("name", ["component", "cluster", "means", "scale", "iteration"])
def test_names_that_results_need_are_given_way(name):
    model = PLAIN.assign_coords(x=LETTERS).rename(x=name).fa.mixture(2, 1, n_init=1)
    assert model.patterns().shape == (2, 1, 6)
    assert list(model.to_dataset()[f"input_{name}"]) == LETTERS


def test_patterns_of_scores_and_of_bounded_data():
    second = PLAIN.fa.pca(3).transform(PLAIN).fa.pca(2)
    assert second.patterns().dims == ("component", "input_component")
    assert_array_equal(second.to_dataset().components, second.components_)
    data = PLAIN.assign_coords(component="Z").assign_attrs(units="K", valid_range=[250, 330])
    assert data.fa.pca(2).patterns("regression").units == "K"
    assert data.fa.pca(2).transform(data).input_component == "Z"
