"""Every statistic merges: any split of the rows, joined in any tree, gives the statistic of the whole."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from scalable_fa.algebra.ica.contrast import GAUSSIAN_SLOPE, sweep
from scalable_fa.algebra.latent import em
from scalable_fa.algebra.latent.gaussian import Factors
from scalable_fa.algebra.moments.by_rows import Survey
from scalable_fa.algebra.moments.moments import Several
from scalable_fa.algebra.moments.scatter import Gram, Root, Sketch
from scalable_fa.algebra.rows.panel import Panel, Rows

ROWS = 60
WIDTH = 5
generators = st.integers(0, 2**32).map(np.random.default_rng)
either_weights = pytest.mark.parametrize("weighted", [False, True], ids=["unweighted", "weighted"])


def random_panel(generator, weighted, gaps=False):
    """Rows that drift, so that the parts' means differ. Some weights are zero."""
    values = generator.normal(size=(ROWS, WIDTH)) @ generator.normal(size=(WIDTH, WIDTH))
    values += np.linspace(-3, 3, ROWS)[:, None] * generator.normal(size=WIDTH) + 10
    if gaps:
        values[generator.random(ROWS) < 0.2, 0] = np.nan  # scattered gaps
        values[: generator.integers(ROWS // 2), 1] = np.nan  # a feature that begins late
        values[:, 2] = np.nan  # a masked feature
        values[generator.random(ROWS) < 0.1] = np.nan  # empty rows
    weights = generator.uniform(0.1, 3, ROWS) * (generator.random(ROWS) > 0.2) if weighted else None
    return Panel(values, np.arange(ROWS), weights)


def random_split(generator):
    """Slices that cover the rows. One at least is empty, and one has a single row."""
    cuts = generator.integers(ROWS, size=generator.integers(1, 7))
    edges = np.sort([0, *cuts, cuts[0], cuts[-1] + 1, ROWS])
    return list(map(slice, edges[:-1], edges[1:]))


def random_tree(parts, generator):
    if len(parts) == 1:
        return parts[0]
    cut = generator.integers(1, len(parts))
    return random_tree(parts[:cut], generator).merge(random_tree(parts[cut:], generator))


def in_pieces(kernel, rows, generator):
    """The kernel's statistics of a random split, merged in a random order and tree."""
    parts = [kernel(rows.take(part)) for part in random_split(generator)]
    return random_tree([parts[index] for index in generator.permutation(len(parts))], generator)


def assert_dense_moments(moments, panel, drop_rows=False, probe=None):
    weights = np.ones(ROWS) if panel.weights is None else panel.weights
    observed = ~np.isnan(panel.values)
    seen = observed[weights > 0].any(axis=0)
    used = (weights > 0) & (observed[:, seen].all(axis=1) if drop_rows else observed.any(axis=1))
    values, observed, weights = np.nan_to_num(panel.values[used]), observed[used], weights[used]
    count = weights @ observed
    mean = weights @ values / np.where(seen, count, 1)
    centred = (values - mean) * observed
    scatter = centred.T * weights @ centred

    assert (moments.size, moments.whole) == (used.sum(), drop_rows)
    assert moments.weight == pytest.approx(weights.sum())
    assert_array_equal(moments.seen, seen)
    assert_array_equal(moments.holes, (~observed).sum(axis=0))
    assert_allclose(moments.count, count, atol=1e-10)
    assert_allclose(moments.mean[seen], mean[seen], atol=1e-10)
    assert_allclose(moments.squares, scatter.diagonal(), atol=1e-8)
    full = observed.all(axis=0)  # the scatter is exact only among features without holes
    if probe is not None:
        assert_allclose(moments.scatter.matrix[:, full], (probe @ scatter)[:, full], atol=1e-8)
        assert_allclose(moments.scatter.projected_mean, probe @ mean, atol=1e-10)
    elif moments.scatter is not None:
        assert_allclose(moments.scatter.gram[full][:, full], scatter[full][:, full], atol=1e-8)


@either_weights
@pytest.mark.parametrize("gaps", [None, "marginalize", "drop_rows"])
@pytest.mark.parametrize("form", [None, Gram, Root, Sketch])
@given(generator=generators)
def test_moments(form, gaps, weighted, generator):
    panel = random_panel(generator, weighted, gaps)
    probe = generator.normal(size=(3, WIDTH)) if form is Sketch else None
    if form is Sketch and gaps == "marginalize":
        probe[:, :2] = 0  # a sketch mixes its features, so it is exact only if it avoids those with holes
    moments = in_pieces(Survey(form, gaps or "marginalize", probe=probe), panel, generator)
    assert type(moments.scatter) is (form or type(None))
    assert_dense_moments(moments, panel, gaps == "drop_rows", probe)


@given(generator=generators)
def test_a_root_merged_with_a_gram_gives_a_gram(generator):
    panel = random_panel(generator, weighted=True)
    first = Survey(Root)(panel.take(slice(25)))
    second = Survey(Gram)(panel.take(slice(25, None)))
    for moments in (first.merge(second), second.merge(first)):
        assert isinstance(moments.scatter, Gram)
        assert_dense_moments(moments, panel)


@given(generator=generators)
def test_merged_roots_stay_small_and_resolve_what_a_gram_cannot(generator):
    turn = np.linalg.qr(generator.normal(size=(WIDTH, WIDTH)))[0]
    values = generator.normal(size=(ROWS, WIDTH)) * np.logspace(0, -10, WIDTH) @ turn
    root = in_pieces(Survey(Root), Panel(values, np.arange(ROWS)), generator).scatter
    assert isinstance(root, Root)
    assert len(root.matrix) <= WIDTH
    expected = np.linalg.svd(values - values.mean(axis=0), compute_uv=False)
    assert_allclose(np.linalg.svd(root.matrix, compute_uv=False), expected, rtol=1e-3)


@pytest.mark.parametrize("form", [Gram, Root])
@given(generator=generators)
def test_a_large_offset_does_not_swamp_the_scatter(form, generator):
    panel = random_panel(generator, weighted=False)
    moments = in_pieces(Survey(form), replace(panel, values=panel.values + 1e8), generator)
    assert_allclose(moments.scatter.gram / ROWS, np.cov(panel.values.T, ddof=0), atol=1e-5)


def test_rows_that_each_lack_a_different_feature_all_drop():
    survey = Survey(Gram, "drop_rows")
    first, second = (survey(Panel(np.array([row]), np.arange(1))) for row in ([1, np.nan], [np.nan, 2]))
    assert first.size == second.size == 1
    assert first.merge(second).size == 0
    assert first.merge(second).merge(first).size == 0


@either_weights
@pytest.mark.parametrize("gaps", [0, 0.1, 0.6])
@given(generator=generators, clusters=st.integers(1, 3), count=st.integers(1, 3))
def test_expectations(gaps, weighted, generator, clusters, count):
    model = Factors(
        generator.dirichlet(np.full(clusters, 5)),
        generator.normal(size=(clusters, WIDTH)),
        generator.normal(size=(clusters, WIDTH, count)),
        generator.uniform(0.5, 2, (clusters, WIDTH)),
    )
    observed = generator.random((ROWS, WIDTH)) >= gaps
    weights = generator.uniform(0.1, 3, ROWS) if weighted else np.ones(ROWS)
    rows = Rows(model.draw(ROWS, generator) * observed, observed if gaps else None, weights)
    whole = em.expect(model, rows)
    merged = in_pieces(lambda some: em.expect(model, some), rows, generator)

    assert merged.log_likelihood == pytest.approx(whole.log_likelihood)
    assert merged.latent[:, -1, -1].sum() == pytest.approx(weights.sum())
    for name in ("cross", "squares", "latent"):
        assert_allclose(getattr(merged, name), getattr(whole, name), atol=1e-9)
    # A complete row may count under `complete` or under `partial`, by the company it is in. The M-step adds them.
    steps = [em.flatten(em.maximize(found, model, "per_cluster", 1e-6)) for found in (merged, whole)]
    assert_allclose(*steps, atol=1e-6)


@either_weights
@given(generator=generators)
def test_sums(weighted, generator):
    panel = random_panel(generator, weighted)
    panel.values[generator.random(ROWS) < 0.1] = np.nan
    rotation = np.linalg.qr(generator.normal(size=(WIDTH, WIDTH)))[0] / 10
    merged = in_pieces(lambda some: sweep(rotation, np.ones(WIDTH, bool), some), panel, generator)

    used = ~np.isnan(panel.values[:, 0])
    sources = panel.values[used] @ rotation.T
    weights = panel.weights[used] if weighted else np.ones(used.sum())
    tanh = np.tanh(sources)
    tilt_slope = (1 - tanh**2 - GAUSSIAN_SLOPE) / 2
    expected = (
        weights.sum(),
        weights @ np.log(np.cosh(sources)),
        np.tanh(sources).T * weights @ sources,
        weights @ np.tanh(sources) ** 2,
        weights @ sources**4,
        weights @ (tanh - GAUSSIAN_SLOPE * sources) / 2,
        tilt_slope.T * weights @ sources,
        weights @ (tanh**3 - tanh - tilt_slope * sources),
        weights @ sources**3,
    )
    for term, dense in zip(merged.terms, expected, strict=True):
        assert_allclose(term, dense, atol=1e-9)


@either_weights
@given(generator=generators)
def test_panels_join_in_order(weighted, generator):
    panel = random_panel(generator, weighted, gaps=True)
    merged = random_tree([panel.take(part) for part in random_split(generator)], generator)
    for name in ("values", "index", "weights"):
        assert_array_equal(getattr(merged, name), getattr(panel, name), strict=True)


@given(generator=generators)
def test_several_merges_each_item_with_its_own_kind(generator):
    panel = random_panel(generator, weighted=True, gaps=True)
    moments, rows = in_pieces(lambda some: Several((Survey(Gram)(some), some)), panel, generator).items
    assert_dense_moments(moments, panel)
    assert_array_equal(rows.values[np.argsort(rows.index)], panel.values)


@pytest.mark.parametrize("form", [Gram, Root, Sketch])
def test_a_merge_leaves_its_parts_alone(form):
    """Dask may run a merge again, and a checkpoint may still hold a part."""
    generator = np.random.default_rng(0)
    panel = random_panel(generator, weighted=True)
    probe = generator.normal(size=(3, WIDTH)) if form is Sketch else None
    first, second = (Survey(form, probe=probe)(panel.take(part)) for part in (slice(25), slice(25, None)))
    first.merge(second)
    assert_dense_moments(first.merge(second), panel, probe=probe)
