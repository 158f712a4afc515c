"""Components one at a time: keep, flip, part of a field, the order of rotated modes, and rules on red noise."""

import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.signal
import xarray as xr
from numpy.testing import assert_allclose
from sklearn.base import clone

import scalable_fa as sfa
from tests.planted import linear

X = xr.DataArray(linear(400, 12, 4) * np.geomspace(1, 5, 12), dims=("time", "site"))
MODELS = [
    sfa.PCA(4),
    sfa.PCA(4, whiten=True),
    sfa.PCA(4, rotation="promax"),
    sfa.PPCA(4),
    sfa.FactorAnalysis(4, rotation="oblimin"),
    sfa.ICA(4),
]
pytestmark = pytest.mark.filterwarnings("ignore:Sources|Heywood")


@pytest.mark.parametrize("kind", [sfa.PCA, sfa.PPCA])
def test_the_leading_components_are_the_smaller_fit(kind, tmp_path):
    whole = kind(5).fit(X)
    whole.keep(2).save(tmp_path / "kept.zarr")
    kept = sfa.load(tmp_path / "kept.zarr")
    small = kind(2).fit(X)
    assert whole.n_components_ == 5
    assert kept.get_params() == small.get_params()
    for name, value in small.to_dataset().items():
        assert_allclose(kept.to_dataset()[name], value, atol=1e-9, err_msg=name)
    assert_allclose(kept.score(X), small.score(X))
    assert_allclose(kept.rotate("varimax").transform(X), small.rotate("varimax").transform(X), atol=1e-6)
    assert_allclose(kept.partial_fit(X[:50]).components_, small.partial_fit(X[:50]).components_, atol=1e-9)


@pytest.mark.parametrize("model", [sfa.PCA(4), sfa.ICA(4)], ids=repr)
def test_a_list_of_components_keeps_their_scores(model):
    model = clone(model).fit(X)
    scores = model.transform(X)
    kept = model.keep([3, 1])
    assert kept.keep([0]).kept_ == [3]
    assert_allclose(kept.transform(X), scores.sel(component=[3, 1]), atol=1e-9)
    assert_allclose(kept.reconstruct(X), model.inverse_transform(scores.sel(component=[3, 1])), atol=1e-9)


def test_what_cannot_be_kept():
    model = sfa.PCA(4).fit(X)
    for wrong in (0, 5, [4], [1, 1], [], 2.0, [-1]):
        with pytest.raises(ValueError, match=r"keep|components must list"):
            model.keep(wrong)
    with pytest.raises(ValueError, match="keep before rotate"):
        model.rotate("varimax").keep(2)
    with pytest.raises(ValueError, match="lost leading components"):
        model.keep([1]).partial_fit(X)
    with pytest.raises(ValueError, match="weaker than the noise"):
        sfa.PPCA(6).fit(X).keep([5])
    with pytest.raises(ValueError, match="needs every source"):
        sfa.ICA(4).fit(X).keep(2).transform(X, "map")


@pytest.mark.parametrize("model", MODELS, ids=repr)
def test_flipping_changes_signs_and_nothing_else(model):
    model = clone(model).fit(X)
    flipped = model.flip([0, 2]).flip(1).flip(0)
    signs = xr.DataArray([1, -1, -1, 1], dims="component")
    assert_allclose(flipped.transform(X), model.transform(X) * signs, atol=1e-9)
    assert_allclose(flipped.patterns("correlation"), signs * model.patterns("correlation"), atol=1e-12)
    assert_allclose(flipped.reconstruct(X), model.reconstruct(X), atol=1e-9)


@pytest.mark.parametrize("model", [*MODELS, sfa.PPCA(4).fit(X).with_prior([1, 2, 3, 4])], ids=repr)
def test_the_parts_of_a_field_add_up(model):
    model = model if model.is_fitted else clone(model).fit(X)
    scores = model.transform(X)
    parts = [model.inverse_transform(scores.sel(component=some)) - model.mean_ for some in ([3, 0], 1, [2])]
    assert_allclose(sum(parts) + model.mean_, model.reconstruct(X), atol=1e-9)
    assert_allclose(parts[1].mean("time"), 0, atol=1e-9)
    frame = pd.DataFrame(scores.values, columns=model.get_feature_names_out())
    assert_allclose(model.inverse_transform(frame.iloc[:, [3, 0]]) - model.mean_, parts[0], atol=1e-9)
    with pytest.raises(ValueError, match="from 0 to 3"):
        model.inverse_transform(scores.assign_coords(component=[1, 2, 3, 4]))


@pytest.mark.parametrize("method", ["varimax", "promax"])
@pytest.mark.parametrize("kind", [sfa.PCA, sfa.PPCA])
def test_rotated_modes_come_in_falling_variance(kind, method):
    assert (np.diff(kind(4, rotation=method).fit(X).explained_variance_ratio_) < 0).all()


def test_rotated_heights_and_their_lack_of_errors(shared):
    heights = sfa.open_data(shared / "climate/hgt_djf.nc")
    rotated = sfa.PCA(10, feature_weights="coslat").fit(heights).rotate("varimax")
    # From xeofs 3.0 with rtol=1e-14, on the grid without its pole, which has no weight.
    assert_allclose(rotated.explained_variance_ratio_[:4], [0.1711, 0.1513, 0.1399, 0.1048], atol=1e-4)
    assert "eigenvalue_errors" not in rotated.to_dataset()
    with pytest.raises(ValueError, match="rotated"):
        rotated.eigenvalue_errors()


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        (sfa.PCA("minka"), (200, 60)),
        (sfa.PCA("parallel", solver="gram"), (100, 300)),
        (sfa.PPCA("scree"), (3000, 700)),
        (sfa.FactorAnalysis("bic"), (200, 15)),
    ],
    ids=repr,
)
def test_rules_keep_no_modes_of_red_noise(model, shape):
    white = np.random.default_rng(0).normal(size=shape)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # one factor of no signal may be a Heywood case
        assert clone(model).fit(scipy.signal.lfilter([1], [1, -0.8], white, axis=0)).n_components_ == 1


def test_rows_follow_each_other_along_time_whatever_the_other_dimensions():
    red = scipy.signal.lfilter([1], [1, -0.8], np.random.default_rng(0).normal(size=(100, 3, 40)), axis=0)
    data = xr.DataArray(red, {"time": pd.date_range("2000", periods=100)}, ("time", "member", "site"))
    assert sfa.PCA("minka", dim=["time", "member"]).fit(data).n_components_ == 1
