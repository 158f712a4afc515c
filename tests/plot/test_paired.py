import numpy as np
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa import plot
from tests.models.test_paired import AIR, SEA
from tests.plot.test_plot import drawn


@pytest.fixture(scope="module")
def mca():
    return sfa.MCA(2, feature_weights=(None, AIR.lat)).fit(SEA, AIR)


def test_both_fields_are_drawn_side_by_side(mca):
    axes = drawn(plot.patterns, mca, 1, kind="heterogeneous")
    for ax, pattern, name in zip(axes.flat, mca.patterns("heterogeneous"), ("X: sst", "Y: rain"), strict=True):
        assert_allclose(ax.collections[0].get_array(), pattern[1])
        assert name in ax.get_title() and f"r = {mca.correlations_[1]:.2f}" in ax.get_title()
    (only,) = drawn(plot.patterns, mca, 0, variables="rain").flat
    assert "Y: rain" in only.get_title()
    with pytest.raises(TypeError, match="must be a pair"):
        plot.patterns(mca, stipple=AIR[0] > 0)


def test_scores_are_standardised_and_matched_by_label(mca):
    (ax,) = drawn(plot.paired_scores, mca, SEA[:50].chunk(time=20), AIR[:4:-1], 1)
    for line, scores in zip(ax.lines[1:], mca.transform(SEA, AIR), strict=True):
        assert_allclose(line.get_ydata(), scores[5:50, 1] / scores[:, 1].std(ddof=1))
        assert np.array_equal(line.get_xdata(), SEA.time[5:50])


def test_scree_shows_what_each_analysis_maximises(mca):
    cca = sfa.CCA(2, 4).fit(SEA, AIR)
    assert_allclose(drawn(plot.scree, mca).lines[0].get_ydata(), 100 * mca.squared_covariance_fraction_)
    assert_allclose(drawn(plot.scree, cca).lines[0].get_ydata(), cca.correlations_)


def test_the_report(mca, tmp_path):
    page = sfa.report(mca.keep(1), tmp_path / "page.html", X=(SEA, AIR)).read_text()
    assert page.count("<img") == 4
    for text in ("Maximum covariance", f"{mca.squared_covariance_fraction_[0]:.2%}", "rain", "(None, DataArray of"):
        assert text in page
    assert "15 features of Y" in mca._repr_html_()
