import inspect

import numpy as np
import pytest

import scalable_fa as sfa
from scalable_fa.data.reading import OPTIONS, Reading


def test_spellings_of_the_same_options_are_equal():
    spelt = Reading(variables="a", missing_value=-9, sel=None, header=np.int8(0))
    assert spelt == Reading(variables=["a"], missing_value=np.array([-9]), sel={}, header=0)
    assert spelt.given == {"variables": ("a",), "missing_value": (-9,), "header": 0}
    assert Reading(**spelt.given) == spelt


@pytest.mark.parametrize("function", [sfa.open_data, sfa.update])
def test_the_defaults_in_a_signature_are_the_true_ones(function):
    parameters = inspect.signature(function).parameters
    assert Reading(**{name: parameters[name].default for name in OPTIONS}) == Reading()


def test_a_misspelt_option_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(TypeError, match="missing_values"):
        sfa.update(sfa.PCA(1), "x.npy", tmp_path / "state", missing_values=-9)
    assert not (tmp_path / "state").exists()
