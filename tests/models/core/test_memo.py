import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa
from tests.planted import linear

X = linear()


@pytest.mark.parametrize("kind", [sfa.PCA, sfa.FactorAnalysis, sfa.ICA])
def test_the_projection_is_built_once_and_follows_every_change(kind, monkeypatch):
    built = []
    build = kind._scores
    monkeypatch.setattr(kind, "_scores", lambda *arguments: built.append(1) or build(*arguments))
    model = kind(3).fit(X)
    stored = set(vars(model))
    scores = model.transform(X)
    assert_allclose(model.transform(X[:1]), scores[:1])
    assert built == [1] and set(vars(model)) == stored
    model.components_[1] *= -1
    assert_allclose(model.transform(X), scores * [1, -1, 1], atol=1e-10)
    assert_allclose(model.fit(X + 1).transform(X + 1), scores, atol=1e-5)
    model.set_params(missing="raise")
    with pytest.raises(ValueError, match="missing value"):
        model.transform(X * np.r_[np.nan, np.ones(11)])
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None
