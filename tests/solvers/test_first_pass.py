"""The findings of a first pass."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.features import Treatment
from scalable_fa.algebra.moments.scatter import Gram, Root
from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.solvers.first_pass.findings import FirstPass


@pytest.mark.parametrize("scatter", [Gram, Root])
def test_a_covariance_is_given_only_among_features_without_gaps(scatter):
    generator = np.random.default_rng(0)
    values = generator.normal(size=(200, 4)) @ generator.normal(size=(4, 4))
    values[generator.random(200) < 0.4, 3] = np.nan
    moments = Survey(scatter)(Panel(values, np.arange(200)))
    first = FirstPass.of_moments(moments, Treatment(np.ones(4)), np.finfo(float).eps)
    with pytest.raises(ValueError, match=r"1 feature.s. have missing values"):
        first.covariance(first.features.isotropic())
    complete = first.features.isotropic(np.arange(3))
    assert_allclose(first.covariance(complete).gram, np.cov((values[:, :3] * complete.gain).T, ddof=0))
