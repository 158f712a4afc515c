"""The parameters and attributes that every estimator has, written once and put into each one's docstring."""

from __future__ import annotations

import re
import textwrap
from collections.abc import Iterable

from scalable_fa.algebra.rotation.methods import ROTATIONS
from scalable_fa.models.core.checks import WITHOUT_TARGET


def _quoted(names: Iterable[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)


SHARED = {
    "shared rotation_methods": f"""\
These keep the components uncorrelated: {_quoted(name for name in ROTATIONS if not ROTATIONS[name].oblique)}.
These let them correlate: {_quoted(name for name in ROTATIONS if ROTATIONS[name].oblique)}.""",
    "shared parameters": """\
preprocess : str or list of str, optional
    Steps that are done, in order, to the rows as they are read: "total" scales each to a sum of 10,000, over all its
    features, masked ones too; "log1p", "log" and "sqrt" take that of each entry. New data is given raw. The fitted
    arrays, likelihoods and errors are of the preprocessed values.
climatology : str, optional
    A seasonal cycle to remove: a mean for each "month", "season", "dayofyear" or "hour", or for each value of a
    sample coordinate that is named; or three annual harmonics, with "harmonic". New data is given raw.
detrend : bool or int, default False
    True removes a line in time, and a number a polynomial of that degree. It is fitted with the climatology by least
    squares, for each feature; with gaps, inside EM.
base_period : pair of str, optional
    The first and last times of the rows that give the climatology, such as ("1991", "2020"); None leaves an end open.
    The trend and the components are still those of all rows.
standardize : bool or str, default False
    True divides each feature by its deviation. "variable", or a coordinate's name, uses one scale for each group.
    "binomial", for allele dosages from 0 to 2, divides by the root of 2p(1 - p), where p is half the mean.
    Variables in different units need it to be given, even if as False.
dim : str or list of str, optional
    The sample dimensions of labelled data. By default time, or else the first of two.
feature_weights : array, Series, DataArray, Dataset, "coslat" or "area", optional
    Multiplies each feature; 0 masks one. The names give the root of the cosine of latitude, or of each cell's area.
    Any other name is that of a column of an AnnData's `var`, such as "highly_variable".
missing : "marginalize", "drop_rows", "drop_features", "mean" or "raise"
    What to do about scattered gaps. "marginalize" fits the observed entries, and "mean" sets each gap to its
    feature's mean. A feature or a row that is wholly missing is skipped.
weighting : "frequency" or "sampling"
    What `sample_weight` means. A frequency of 2 equals repeating the row. Sampling weights, as of a survey, have no
    scale: the rows count as Kish's effective number, (sum w)² / sum w².
tol : float, optional
    The iteration's tolerance. By default each solver chooses its own.
max_iter : int, default 1000
    A fit that stops here warns with `ConvergenceWarning`.
random_state : int, NumPy generator or None, default 0
    The seed. Fits repeat by default.""",
    "shared rotation": f"""\
rotation : None, {_quoted(WITHOUT_TARGET)}
    Applied after the fit, as `rotate` would.
normalize_rotation : bool, default True
    Whether that rotation uses Kaiser's normalisation. psych and lavaan leave it out by default.""",
    "shared dynamics": """\
dynamics : int, default 0
    The order of a vector autoregression of the factors, along time or else along the rows. Other sample dimensions
    are separate series, and an absent step is a row of gaps. Scores, fills and likelihoods then rest on the whole
    series, and there are `forecast` and `oscillations`.""",
    "shared bayesian": """\
bayesian : "auto", True or False
    True puts a Gaussian prior on the loadings, whose variance is learnt for each component, and carries their
    uncertainty into filled values. False is maximum likelihood. "auto" is True where gaps leave some feature with too
    few values for its parameters. `bayesian_` tells which ran, and `n_observed_` each feature's count. PCA heeds
    it only where there are gaps.""",
    "shared attributes": """\
mean_, scale_, feature_weights_ : arrays of shape (n_features,)
    The model describes u = (x - mean_) * feature_weights_ / scale_. A masked feature is NaN in every array.
climatology_ : array of shape (n_groups, n_features), or None
    The mean of each of `anomalies_["groups"]`; or for "harmonic" the mean, and each harmonic's cosine and sine.
trend_ : array of shape (degree + 1, n_features), or None
    The coefficients of the powers of the time since `anomalies_["origin"]`, so `trend_[1]` is the change in a year.
    With these two, x above is the anomaly.
period_ : [first, last] of the training rows' times, as text; or None
feature_variance_ : array of shape (n_features,)
    The variance of u.
n_components_, n_features_in_, n_samples_ : numbers
    The last is the sum of the rows' weights, or under sampling weights their effective number.
n_effective_ : number
    The independent rows that they are worth, by their memory. Weights that are not whole count as Kish's number.
autocorrelation_ : array
    The features' mean autocorrelation, from lag 0 to the last lag that matters.
solver_, n_iter_, n_passes_, converged_, warnings_
    How the fit went. A pass is one read of the source.
trusted_ : list of str
    The doubts about the input that were trusted in the fit. They stay trusted for new data.""",
    "shared rotation_attributes": """\
rotation_, rotation_normalized_, rotation_target_
    Only after a rotation: its method, whether it used Kaiser's normalisation, and any target.
rotation_matrix_, factor_correlation_ : arrays of shape (n_components, n_components)
    The unrotated loadings times the first are the rotated ones. The second is the correlation of the components.
congruence_ : array of shape (n_components,)
    Only after `align_to`: each component's agreement with its match.
summary_ : Summary or None
    The moments from which `partial_fit` goes on, if the fit kept them.""",
    "shared em_attributes": """\
log_likelihood_ : float
    The mean over the training rows. `history_` has its value at each iteration; under the prior, its lower bound.
bayesian_ : bool
    Whether the fit was under the prior on the loadings. `n_observed_` has each feature's number of values.
deviation_scale_ : float
    The factor on `impute`'s deviations that `select` found by "impute", or else 1. `validation_` has its table.""",
    "shared pair_parameters": """\
lag : int, default 0
    The second field is so many steps later; or earlier, if it is negative. A step is the shortest time between two
    samples of either field, such as a month, so absent steps shift nothing. Samples without times count in rows.
solver : "auto", "covariance", "gram" or "krylov"
    "covariance" takes memory for the square of the features of both fields, and "gram" for n_samples squared.
    "krylov" takes many sweeps and far less memory. "auto" takes the quickest that fits the budget.
preprocess
    As for `PCA`: a step or a list of steps for both fields, or a pair of lists such as (["log"], None).
climatology, detrend, base_period
    As for `PCA`. They are removed from both fields.
standardize, dim, feature_weights
    As for `PCA`: one value for both fields, or a pair.
missing : "auto", "drop_rows", "drop_features", "mean" or "raise"
    What to do about scattered gaps. "auto" leaves samples with a gap out of both fields if they are few, and otherwise
    sets a few gaps to their features' means. A sample that is empty in either field is left out, with a warning, and a
    feature that is wholly missing is skipped, unless this is "raise".
weighting, tol, max_iter, random_state
    As for `PCA`.""",
    "shared pair_attributes": """\
squared_covariance_fraction_ : array of shape (n_components,)
    Each singular value's square, over the sum of the squares of all of them.
correlations_ : array of shape (n_components,)
    Between each mode's two scores.
components_ : pair of arrays of shape (n_components, n_features)
    The weights that make each field's scores of its (x - mean_) * feature_weights_ / scale_.
explained_variance_ratio_ : pair of arrays of shape (n_components,)
    The share of each field's variance that each of its own scores explains. MCA's overlap, and so do not add up.
mean_, scale_, feature_weights_, climatology_, trend_, n_features_in_ : pairs
    As for `PCA`.
fields_ : pair of models
    Each field as a model of one input, which any function that takes a fitted PCA's scores or patterns accepts.
n_components_, n_samples_, n_effective_, period_, solver_, n_iter_, n_passes_, converged_, warnings_
    As for `PCA`. A pass is one read of both fields.""",
}


def with_shared_text(docstring: str) -> str:
    """A docstring with each line such as `{shared parameters}` replaced by that text, indented as the line was."""
    return re.sub(r"(?m)^( *)\{(shared \w+)\}$", lambda line: textwrap.indent(SHARED[line[2]], line[1]), docstring)
