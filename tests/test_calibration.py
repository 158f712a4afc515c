"""A few seeded trials of each rate in the calibration suite, which `make calibration` measures in full."""

import pytest

from benchmarks.calibration import all_rates


@pytest.mark.slow
@pytest.mark.parametrize("rate", all_rates(), ids=lambda rate: f"{rate.what}: {rate.data}")
def test_a_rate_is_within_sampling_error_of_its_aim(rate):
    mean, error = rate.measure(rate.quick)
    assert rate.low - 2 * error <= mean <= rate.high + 2 * error
