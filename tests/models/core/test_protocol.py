import pickle

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_array_equal
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import scalable_fa as sfa
from tests.planted import linear

KINDS = [sfa.PCA, sfa.PPCA, sfa.FactorAnalysis, sfa.ICA, sfa.MixtureOfFactorAnalyzers]
X = linear()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.slow
def test_check_estimator(kind):
    random = {f"check_sample_weight_equivalence_on_{form}_data": "random starts" for form in ("dense", "sparse")}
    model = kind(n_init=1) if "n_init" in kind().get_params() else kind()  # more starts only take time
    results = check_estimator(model, expected_failed_checks=random if kind in KINDS[3:] else None, on_fail=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}


@pytest.mark.parametrize("kind", KINDS)
def test_pipelines_pickles_and_frames(kind):
    frame = pd.DataFrame(X, index=np.arange(600) * 2, columns=list("abcdefghijkl"))
    model = kind(n_components=3).set_output(transform="pandas")
    scores = model.fit_transform(frame)
    assert scores.index.equals(frame.index)
    assert list(scores.columns) == [f"{kind.__name__.lower()}{index}" for index in range(3)]
    assert_array_equal(pickle.loads(pickle.dumps(model)).transform(frame[frame.columns[::-1]]), scores)
    assert make_pipeline(clone(model), Ridge()).fit(frame, X[:, 0]).score(frame, X[:, 0]) > 0.1


def test_grid_search_uses_the_likelihood():
    assert GridSearchCV(sfa.PPCA(), {"n_components": [1, 2, 3]}).fit(X).best_params_ == {"n_components": 3}


@pytest.mark.parametrize("kind", KINDS)
def test_bad_input(kind, tmp_path):
    infinite = X.copy()
    infinite[17, 3] = np.inf
    model = kind(n_components=2)
    with pytest.raises(NotFittedError):
        model.transform(X)
    before = model.fit(X).components_
    for data, error, complaint in [
        (tmp_path / "absent.zarr", FileNotFoundError, "absent.zarr"),
        (np.empty((0, 3)), ValueError, "empty"),
        (X[:1], ValueError, "1 sample"),
        (np.ones((4, 4, 4)), ValueError, "3 dimensions"),
        (X.astype(str), TypeError, "text"),
        (pd.DataFrame({"a": [1, 2, 3], "name": list("xyz")}), TypeError, "column 'name'"),
        (X * 1j, ValueError, "complex"),
        (infinite, ValueError, "infinity at row 17, column 3"),
        (X * np.nan, ValueError, "all values are missing"),
        (X * 0, ValueError, "constant"),
        (X * 1e200, ValueError, "too large"),
        (X[:, :1], ValueError, "the limit is"),
    ]:
        with pytest.raises(error, match=complaint):
            model.fit(data)
    for weights, complaint in [
        (-np.ones(600), "negative"),
        (np.ones(5), "shape"),
        (np.zeros(600), "zero"),
        (np.full(600, 1e-4), "frequencies"),
    ]:
        with pytest.raises(ValueError, match=complaint):
            model.fit(X, sample_weight=weights)
    with pytest.raises(ValueError, match=r"X has 5 features, but \w+ is expecting 12"):
        model.transform(X[:, :5])
    with pytest.raises(ValueError, match="infinity at row 17, column 3"):
        model.transform(infinite)
    assert model.components_ is before


@pytest.mark.parametrize(
    ("model", "complaint"),
    [
        (sfa.PCA("elbow"), "'minka', 'scree'"),
        (sfa.PCA(1.0), "fraction"),
        (sfa.PCA(0), "positive integer"),
        (sfa.PCA(solver="svd"), "'covariance', 'tsqr'"),
        (sfa.FactorAnalysis(rotation="oblique"), "'varimax'"),
        (sfa.FactorAnalysis(min_uniqueness=0), "between 0 and 1"),
        (sfa.ICA(prior="cauchy"), "'laplace', 'uniform'"),
        (sfa.PPCA(missing="skip"), "'drop_rows'"),
        (sfa.PPCA(tol=-1), "tol"),
        (sfa.PCA(feature_weights=[1, 2]), "shape"),
        (sfa.PCA(feature_weights=-np.ones(12)), "not negative"),
        (sfa.PCA(standardize="yes"), "standardize must be"),
        (sfa.MixtureOfFactorAnalyzers(noise="full"), "'per_cluster'"),
    ],
    ids=repr,
)
def test_bad_parameters_name_the_valid_ones(model, complaint):
    with pytest.raises(ValueError, match=complaint):
        model.fit(X)
