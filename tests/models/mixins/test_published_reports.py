"""What a paper reports of a factor analysis, against the answers of R's psych, GPArotation and lavaan."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa

INDICES = {
    "chi_square": "chisq",
    "dof": "df",
    "p_value": "pvalue",
    "rmsea": "rmsea",
    "rmsea_lower": "rmsea.ci.lower",
    "rmsea_upper": "rmsea.ci.upper",
    "cfi": "cfi",
    "tli": "tli",
    "srmr": "srmr",
}
ROTATIONS = {
    "oblimin": ("oblimin", False),
    "oblimin_kaiser": ("oblimin", True),
    "geomin_eps0.01": ("geomin", False),
    "geomin_eps0.01_kaiser": ("geomin", True),
    "bifactor_orthogonal": ("bifactor", False),
}
COMPLETE = ["bfi_complete", "harman74"]


@pytest.fixture(scope="module")
def cases(shared):
    """For each reference: its answers, our model, its summary, and the rows if they are needed."""
    bfi = pd.read_csv(shared / "fa/bfi.csv", index_col=0).iloc[:, :25]
    harman = sfa.Summary.from_covariance(pd.read_csv(shared / "fa/harman74_cor.csv", index_col=0), 145)
    found = {}
    for name, data in {"bfi_complete": bfi.dropna(), "harman74": harman, "bfi_fiml": bfi}.items():
        answers = json.loads((shared / f"fa/reporting/{name}.json").read_text())
        summary = data if name == "harman74" else sfa.summarize(data)
        found[name] = answers, sfa.FactorAnalysis(answers["factors"]).fit(data), summary, data if data is bfi else None
    return found


def values(entry):
    return list(entry.values()) if isinstance(entry, dict) else entry


@pytest.mark.parametrize("name", COMPLETE)
def test_adequacy(cases, name):
    answers, _, summary, _ = cases[name]
    found = summary.adequacy()
    assert_allclose(found.kmo, answers["kmo"]["overall"], rtol=1e-8)
    assert_allclose(found.kmo_per_feature[answers["variables"]], values(answers["kmo"]["per_item"]), rtol=1e-8)
    assert_allclose([found.chi_square, found.dof, found.p_value], values(answers["bartlett_sphericity"]), rtol=1e-7)


def test_the_summary_of_rows_with_gaps(cases):
    answers, _, summary, _ = cases["bfi_fiml"]
    assert summary.count == 2800
    assert_allclose(summary.mean, values(answers["saturated_mean"]), atol=1e-5)
    assert_allclose(summary.covariance * 2799 / 2800, answers["saturated_covariance"], atol=1e-5)
    found = summary.adequacy()
    assert_allclose(found.kmo, answers["kmo_of_saturated_correlation"]["overall"], atol=1e-6)
    assert_allclose(found.chi_square, answers["bartlett_sphericity_of_saturated_correlation"]["chisq"], rtol=1e-6)


@pytest.mark.parametrize("name", [*COMPLETE, "bfi_fiml"])
def test_fit_indices(cases, name):
    answers, model, _, rows = cases[name]
    found = model.rotate("oblimin").fit_indices(rows, robust=False)
    assert list(found.index) == list(INDICES)
    assert_allclose(found, [answers["fit_lavaan"][key] for key in INDICES.values()], rtol=1e-6, atol=2e-6)


@pytest.mark.parametrize("name", COMPLETE)
def test_residual_correlations(cases, name):
    answers, model, _, _ = cases[name]
    residuals = model.residual_correlations().to_numpy()
    pairs = residuals[np.triu_indices(len(residuals), 1)]
    assert_allclose(np.sqrt(np.mean(pairs**2)), answers["ml"]["rmsr_off_diagonal"], atol=1e-6)


@pytest.mark.parametrize("key", ROTATIONS)
@pytest.mark.parametrize("name", COMPLETE)
def test_rotations(cases, name, key):
    answers, model, _, _ = cases[name]
    expected = answers["rotations_of_ml"][key]
    rotated = model.rotate(*ROTATIONS[key])
    assert_allclose(rotated.loadings(), expected["loadings"], atol=1e-4)
    assert_allclose(rotated.factor_correlation_, expected.get("phi") or np.eye(answers["factors"]), atol=1e-4)


@pytest.mark.parametrize("key", list(ROTATIONS)[:3])
@pytest.mark.parametrize("name", [*COMPLETE, "bfi_fiml"])
def test_standard_errors(cases, name, key):
    answers, model, _, rows = cases[name]
    expected = answers["lavaan_standard_errors"][key]
    rotated = model.rotate(*ROTATIONS[key])
    errors = rotated.standard_errors(rows, robust=False)
    assert_allclose(rotated.loadings(), expected["loadings"], atol=1e-4 if rows is None else 1e-3)
    assert_allclose(errors.uniqueness, values(expected["uniqueness_se"]), rtol=1e-3)
    # lavaan's own releases differ by more on rotated values. `test_assessing` has an exact oracle for those.
    assert np.median(np.abs(errors.loadings / expected["loadings_se"] - 1)) < 0.005
    assert_allclose(errors.loadings, expected["loadings_se"], rtol=0.055)
    assert_allclose(errors.factor_correlation, expected["phi_se"], rtol=0.025, atol=1e-9)


@pytest.mark.parametrize("name", COMPLETE)
def test_determinacy(cases, name):
    answers, model, _, _ = cases[name]
    expected = answers["determinacy_oblimin"]["with_sample_correlation"]
    assert_allclose(model.rotate("oblimin", normalize=False).determinacy_, values(expected), atol=1e-5)


def test_ten_berge_scores(cases):
    answers, model, _, _ = cases["bfi_complete"]
    rows = cases["bfi_fiml"][3].dropna()
    rotated = model.rotate("oblimin", normalize=False)
    scores = rotated.transform(rows, method="ten_berge")
    assert_allclose(scores[:5], answers["scores_oblimin"]["ten_berge"], atol=1e-4)
    assert_allclose(np.cov(scores.T), rotated.factor_correlation_, atol=1e-7)


@pytest.mark.parametrize("rule", ["parallel", "scree", 0.5])
def test_a_few_gaps_change_no_rule_s_choice(cases, rule):
    rows = cases["bfi_fiml"][3]
    model = sfa.FactorAnalysis(rule).fit(rows)
    assert model.n_samples_ == 2800
    assert model.n_components_ == sfa.FactorAnalysis(rule).fit(rows.dropna()).n_components_
