"""Nights of a real folder, at random: several sites, late and empty files, logs, deletions, kills and repeated runs."""

import contextlib
import itertools
import os
import shutil
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import scalable_fa as sfa
from scalable_fa.engine.system import files
from tests.operations.update.folders import SENSORS, assert_holds, day, latest, night, put, scored

pytestmark = pytest.mark.filterwarnings("ignore:The new rows have no value")


@contextlib.contextmanager
def killed_at(count):
    """Stop the run at its so-manyth step that commits something, as a kill would."""
    steps = itertools.count()

    def stopping(real):
        def step(source, target, *rest, **options):
            if ".partial" not in str(Path(target).parent) and next(steps) >= count:
                raise KeyboardInterrupt
            return real(source, target, *rest, **options)

        return step

    patches = mock.patch.multiple(os, replace=stopping(os.replace), rename=stopping(os.rename))
    with (
        patches,
        mock.patch.object(files, "_exchange", stopping(files._exchange)),
        contextlib.suppress(KeyboardInterrupt),
    ):
        yield


def play(nights, seed, suffix, gaps=False, window=None):
    rng = np.random.default_rng(seed)
    options = {"score": True, "exclude_below": 0, "window": window}
    frames = [put(f"A/0{suffix}", day(0, rows=200))]
    night(**options)
    first = len(frames[0])
    late = {}
    folded = []
    for number in range(1, nights + 1):
        for site in rng.choice(list("ABC"), rng.integers(4), replace=False):
            frame = day(number, site, rows=rng.choice([0, 1, 7, 48]))
            if gaps:
                frame[SENSORS[1:]] = frame[SENSORS[1:]].mask(rng.random((len(frame), 5)) < rng.choice([0, 0.1]))
                frame["c"] = np.nan if rng.random() < 0.05 else frame["c"]
            late.setdefault(min(number + rng.choice([0, 0, 0, 1, 9]), nights), []).append((number, site, frame))
        for made, site, frame in late.pop(number, ()):
            is_log = site == "C" and suffix == ".csv"
            frames.append(put(f"{site}/{'log' if is_log else made}{suffix}", frame, append=is_log))
        if rng.random() < 0.3:
            with killed_at(rng.integers(7)):
                night(**options)
        if number < nights and rng.random() < 0.3:
            night(**options | [{"frozen": True}, {"holdback": 30}][rng.integers(2)])
            continue
        night(**options)
        if rng.random() < 0.1:
            assert night(**options).published is None
        folded = [path for path in Path("in").glob("[AB]/*") if path.stem != "0"]
        for path in folded:
            if int(path.stem) < number - 12 and rng.random() < 0.5:
                path.unlink()
    rows = pd.concat(frames)
    found = scored()
    assert sorted(zip(found.time, found.site, strict=True)) == sorted(
        zip(rows.time[first:], rows.site[first:], strict=True)
    )
    assert_allclose(found.index, first + np.arange(len(found)))
    return rows


@pytest.mark.parametrize(
    ("nights", "suffix"), [(14, ".csv"), (14, ".parquet"), pytest.param(365, ".csv", marks=pytest.mark.slow)]
)
def test_the_model_has_each_row_once_and_so_have_the_scores(nights, suffix):
    assert_holds([play(nights, len(suffix), suffix)])
    assert not latest().update_["record"]["approximate"]


@pytest.mark.parametrize(("options", "steps"), [({}, 6), ({"window": "9D"}, 7), ({"rebuild": True}, 6)])
@pytest.mark.slow
def test_a_run_may_be_killed_at_each_step(options, steps):
    frames = [put("0.csv", day(0))]
    night(window=options.get("window"))
    frames.append(put("1.csv", day(1)))
    shutil.copytree("state", "before")
    for count in range(steps + 1):
        outcome = None
        with killed_at(count):
            outcome = night(score=True, exclude_below=0, **options)
        assert (outcome is None) == (count < steps)
        night(score=True, exclude_below=0, window=options.get("window"))
        assert_holds(frames)
        assert len(scored()) == 48
        shutil.rmtree("state")
        shutil.copytree("before", "state")


@pytest.mark.parametrize("nights", [12, pytest.param(60, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_with_gaps_the_model_is_near_the_fit_to_all_rows(nights):
    rows = play(nights, 1, ".csv", gaps=True)
    exact = sfa.PPCA(2).fit(rows[SENSORS])
    assert latest().n_samples_ == len(rows)
    assert latest().update_["record"]["approximate"]
    assert_allclose(latest().get_covariance(), exact.get_covariance(), atol=0.02)


@pytest.mark.slow
def test_a_window_holds_the_rows_of_its_time():
    rows = play(60, 2, ".csv", window="10D")
    assert_holds([rows[rows.time > rows.time.max() - pd.Timedelta("10D")]])
    assert len(list(Path("state/window").glob("*/*"))) < 30
