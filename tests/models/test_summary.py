"""`summary()`: the table of a paper, as text and for a notebook."""

import re

import numpy as np
import pandas as pd
import pytest

import scalable_fa as sfa

NAMES = ["<b>x", "y1", "x2", "y2", "x3", "y3"]


@pytest.fixture(scope="module")
def items():
    rng = np.random.default_rng(0)
    factors = rng.laplace(size=(900, 2)) @ [[1, 0.3], [0, 1]]
    return pd.DataFrame(np.tile(factors, 3) * [1, 0.5, 2, 0.7, 1.4, 1] + rng.normal(size=(900, 6)), columns=NAMES)


def test_items_are_sorted_by_factor_and_small_loadings_recede(items):
    model = sfa.FactorAnalysis(2, rotation="oblimin").fit(items)
    summary = model.summary()
    rows = [line.split() for line in summary.split("\n\n")[1].splitlines()[2:]]
    assert [row[0] for row in rows] == ["x2", "x3", "<b>x", "y3", "y2", "y1"]
    assert rows[0][1:] == [
        f"{value:.3f}" for value in (model.loadings()[0].x2, 1 - model.uniqueness_[2], model.uniqueness_[2])
    ]
    assert f"{model.factor_correlation_[0, 1]:.3f}" in summary.split("Factor correlations")[1]
    assert re.search(rf"RMSEA +{model.fit_indices().rmsea:.4f}", summary)
    page = summary._repr_html_()
    assert page.count("opacity") == page.count("font-weight:bold") == 6
    assert "&lt;b&gt;x" in page
    assert "<b>x" not in page
    assert f"({model.standard_errors(items).loadings[2, 0].item():.3f})" in model.summary(items, standard_errors=True)


def test_with_gaps_the_fit_comes_with_the_data(items):
    gappy = items.mask(np.eye(900, 6, dtype=bool))
    model = sfa.FactorAnalysis(2).fit(gappy)
    assert "needs its training data" in model.summary()
    assert f"{model.fit_indices(gappy).chi_square:.3f} on 4 degrees" in model.summary(gappy)


def test_every_model_has_one(items):
    models = [sfa.PCA(2), sfa.PPCA(2), sfa.ICA(2), sfa.MixtureOfFactorAnalyzers(2, 1, n_init=1, tol=1e-2)]
    for model in [*(model.fit(items) for model in models), sfa.MCA(1).fit(items[NAMES[:3]], items[NAMES[3:]])]:
        assert repr(model.summary()).startswith(f"{type(model).__name__}\n  data               900 samples")
        assert "<table>" in model.summary()._repr_html_()


def test_the_scree_plot_of_a_factor_analysis_has_every_eigenvalue_and_the_line_of_the_rule(items):
    from matplotlib.figure import Figure

    model = sfa.FactorAnalysis("parallel").fit(items)
    values, kept, line = sfa.plot.scree(model, ax=Figure()).lines
    np.testing.assert_allclose(values.get_ydata(), np.linalg.eigvalsh(items.corr())[::-1])
    np.testing.assert_allclose(line.get_ydata(), (1 + (6 / 900) ** 0.5) ** 2)
    assert len(kept.get_ydata()) == (values.get_ydata() > line.get_ydata()[0]).sum() == 2
