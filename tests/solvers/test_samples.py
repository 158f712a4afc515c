from functools import reduce

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from scalable_fa.algebra.rows.panel import Panel
from scalable_fa.solvers.samples import choose_rows, choose_within_labels, in_order, pick


def test_chosen_rows_are_distinct_sorted_and_equally_likely():
    generator = np.random.default_rng(0)
    draws = np.array([choose_rows(20, 5, generator) for _ in range(2000)])
    assert draws.shape == (2000, 5)
    assert (np.diff(draws) > 0).all()
    assert_allclose(np.bincount(draws.ravel()) / 2000, np.full(20, 0.25), atol=0.04)


def test_choosing_from_a_trillion_rows_builds_no_list_of_them():
    chosen = choose_rows(10**12, 100, np.random.default_rng(0))
    assert chosen[0] < 10**11 < 9 * 10**11 < chosen[-1]


@pytest.mark.parametrize("size", [7, 8])
def test_a_small_input_is_taken_whole(size):
    generator = np.random.default_rng(0)
    assert_array_equal(choose_rows(7, size, generator), np.arange(7))
    assert_array_equal(choose_within_labels(np.arange(7) % 2, size, generator), np.arange(7))


@pytest.mark.parametrize("panel_rows", [1, 7, 100])
def test_the_sample_is_the_chosen_rows_that_have_weight_however_they_arrive(panel_rows):
    generator = np.random.default_rng(0)
    whole = Panel(generator.normal(size=(100, 3)), np.arange(100), np.arange(100.0) % 4)
    chosen = choose_rows(90, 30, generator)
    panels = [
        whole.take(slice(start, start + panel_rows)) for start in generator.permutation(range(0, 100, panel_rows))
    ]
    sample = in_order(reduce(Panel.merge, (pick(chosen, panel) for panel in panels)))
    expected = chosen[chosen % 4 > 0]
    assert_array_equal(sample.index, expected)
    assert_array_equal(sample.values, whole.values[expected])
    assert_array_equal(sample.weights, whole.weights[expected])


def test_labels_are_sampled_in_proportion_with_a_floor_for_rare_ones():
    generator = np.random.default_rng(0)
    labels = generator.permutation(np.repeat([-1, 0, 1, 2, 3], [900, 6000, 3000, 97, 3]))
    chosen = choose_within_labels(labels, 400, generator)
    assert (np.diff(chosen) > 0).all()
    assert np.bincount(labels[chosen] + 1).tolist() == [0, 240, 120, 25, 3]
