"""Figures whose text can be read: none lies on another panel or off the page, and every axis says what it shows."""

import itertools

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from matplotlib.figure import Figure

import scalable_fa as sfa
from scalable_fa import plot
from tests.plot.test_plot import drawn, field, noise, ticks
from tests.plot.test_time import modes, record


def region(name, west, east, south, north):
    coords = {"lat": np.linspace(south, north, 5), "lon": np.linspace(west, east, 8)}
    return field(coords, lat=5, lon=8).rename(name)


def faults(figure):
    """Where a panel or a colour bar, with all of its text, meets another or leaves the page, or two ticks meet."""
    figure.draw_without_rendering()
    boxes = [ax.get_tightbbox().padded(-1) for ax in figure.axes]
    found = [
        f"{a} on {b}" for (a, one), (b, other) in itertools.combinations(enumerate(boxes), 2) if one.overlaps(other)
    ]
    found += [f"{at} is cut" for at, box in enumerate(boxes) if figure.bbox.count_contains(box.corners()) < 4]
    for at, ax in enumerate(figure.axes):
        labels = [label.get_window_extent() for label in ax.get_xticklabels() if label.get_text()]
        found += [f"ticks of {at}" for one, other in itertools.pairwise(labels) if one.overlaps(other)]
    return found


TROPICS = region("sst", 20, 300, -30, 30)
WINDS = xr.merge([region(name, 150, 275, -20, 30) for name in "uv"])
COAST = region("upwelling", 282, 290, -50, -10)


@pytest.mark.parametrize(
    ("first", "second", "colorbar"),
    [(TROPICS, WINDS, "shared"), (WINDS.u, WINDS.v, "each"), (COAST, COAST.rename("chlorophyll"), "shared")],
    ids=["report", "a bar each", "narrow"],
)
def test_no_text_lies_on_a_neighbouring_map(first, second, colorbar):
    figure = Figure(layout="compressed")
    plot.patterns(sfa.MCA(2).fit(first, second), kind="homogeneous", colorbar=colorbar, ax=figure)
    assert not faults(figure)
    assert figure.get_tightbbox().height > 0.9 * figure.get_figheight()


def test_colour_bars_keep_off_the_maps_in_a_tight_layout():
    figure = Figure(layout="tight")
    plot.patterns(sfa.MCA(1).fit(TROPICS, WINDS.u), ax=figure)
    assert not [fault for fault in faults(figure) if " on " in fault]


def test_degrees_have_their_hemispheres():
    ax = drawn(plot.patterns, TROPICS[0], colorbar=False).item()
    assert {"120°E", "180°", "120°W"} <= set(ticks(ax.xaxis))
    assert {"30°S", "0°", "30°N"} <= set(ticks(ax.yaxis))
    left, _ = drawn(plot.oscillation, modes())[0]
    assert (left.get_xlabel(), left.get_ylabel()) == ("longitude", "latitude")


def test_each_of_a_plants_sensors_has_a_bar_and_panels_can_share_their_heights():
    table = pd.DataFrame(noise(80, 52)).add_prefix("sensor ")
    left, right = plot.patterns(sfa.PCA(2).fit(table), colorbar="shared", ax=Figure()).flat
    assert ticks(left.xaxis) == list(table)
    assert left.get_ylim() == right.get_ylim()


def test_series_name_their_quantity_and_its_units():
    history, forecast, _ = record()
    for given, label in [(forecast, "sst [K]"), (forecast.drop_attrs(), "sst"), (forecast[:, 1].values, "value")]:
        assert plot.forecast(given, ax=Figure())[0].get_ylabel() == label
    assert plot.scores(history.fa.pca(1), history, ax=Figure())[0].get_ylabel().endswith("[K]")
