"""Clean data raises no doubt, in a fit or when its model is applied, however it is chunked."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn import datasets

import scalable_fa as sfa
from scalable_fa.engine.system.doubts import collecting


def bursts(rng, shape):
    return rng.poisson(rng.gamma(0.05, rng.lognormal(1, 1.5, shape[1]), shape)) + np.eye(*shape)


SIMULATED = {
    "ages": lambda rng, shape: np.minimum(rng.gamma(6, 7, shape).round(), 99),
    "percentages": lambda rng, shape: (100 * rng.beta(0.4, 0.4, shape)).round(1).clip(0.1, 99.9),
    "rainfall": lambda rng, shape: (rng.gamma(0.4, 15, shape) * (rng.random(shape) < 0.3)).round(1),
    "counts": lambda rng, shape: rng.poisson(rng.lognormal(1, 2, shape[1]), shape),
    "bursts": bursts,
    "near a code": lambda rng, shape: rng.normal(rng.choice([-999, -9, 9, 99, 9999], shape[1]), 3, shape).round(),
    "student": lambda rng, shape: (3 * rng.standard_t(3, shape)).round(),
    "cauchy": lambda rng, shape: (10 * rng.standard_cauchy(shape)).round(),
    "cauchy in tenths": lambda rng, shape: rng.standard_cauchy(shape).round(1),
    "lognormal": lambda rng, shape: rng.lognormal(3, 2, shape).round(),
    "pareto": lambda rng, shape: np.ceil(rng.pareto(1.1, shape)),
    "huge": lambda rng, shape: 1e20 * rng.lognormal(0, 5, shape),
    "clipped sound": lambda rng, shape: (1e4 * rng.normal(size=shape)).round().clip(-32768, 32767),
    "twelve bits": lambda rng, shape: rng.normal(2000, 12, shape).round(),
    "nine points": lambda rng, shape: rng.normal(rng.uniform(2, 8, shape[1]), 1.8, shape).round().clip(1, 9),
    "black and white": lambda rng, shape: 255 * (rng.random(shape) < 0.2),
    "strokes": lambda rng, shape: rng.normal(rng.uniform(-900, 100, shape[1]), 300, shape).round().clip(0, 255),
    "doses": lambda rng, shape: rng.choice([0, 1, 10, 100, 1000], shape),
    "cylinders": lambda rng, shape: rng.choice([3, 4, 5, 6, 8], shape, p=[0.01, 0.52, 0.01, 0.21, 0.25]),
    "ranks": lambda rng, shape: rng.random(shape).argsort(axis=0) + 1,
    "sorted": lambda rng, shape: np.sort(rng.lognormal(2, 1.2, shape).round(), axis=0),
    "trends": lambda rng, shape: (np.linspace(0, 99, shape[0])[:, None] + rng.normal(size=shape)).round(),
    "on and off": lambda rng, shape: (rng.random((shape[0], 1)) < 0.9) * rng.normal(50, 0.1, shape).round(2),
}


def doubts_of(data, chunk=None):
    """The doubts of a fit. Applying its model raises any of its own."""
    with collecting() as found:
        model = sfa.PCA(1, missing="mean").fit(data if chunk is None else da.from_array(data, (chunk, -1)))
    if not found:
        np.asarray(model.transform(data))
    return [str(doubt) for doubt in found]


@pytest.mark.parametrize("kind", SIMULATED)
def test_simulated_data(kind):
    rng = np.random.default_rng(0)
    for shape, chunk in (((6, 4), None), ((40, 40), 7), ((20_000, 6), 2500), ((400, 100), None), ((12, 3000), None)):
        assert not doubts_of(SIMULATED[kind](rng, shape), chunk), shape


def test_sparse_counts():
    assert not doubts_of(scipy.sparse.csr_array(bursts(np.random.default_rng(0), (3000, 200))))


@pytest.mark.parametrize("name", ["iris", "wine", "breast_cancer", "digits", "diabetes", "linnerud"])
def test_the_tables_of_scikit_learn(name):
    frame = getattr(datasets, f"load_{name}")(as_frame=True, **({"scaled": False} if name == "diabetes" else {})).frame
    assert not doubts_of(frame)
    assert not doubts_of(frame.sort_values(frame.columns[0]).to_numpy(), 40)


def test_a_photograph():
    pytest.importorskip("PIL")
    assert not doubts_of(datasets.load_sample_image("flower.jpg")[..., 2])


def test_names_that_are_like_those_of_ids():
    rng = np.random.default_rng(0)
    names = ["lipid", "BID", "ID1", "id_2", "years", "time", "index", "number", "update", "reaction_time"]
    assert not doubts_of(pd.DataFrame(rng.integers(1, 30, (100, len(names))), columns=names))
    assert not doubts_of(pd.DataFrame(rng.normal(20, 1, (100, 3)), columns=["ID", "OD", "length"]))


def test_square_inputs_that_are_no_covariance():
    points = np.random.default_rng(0).normal(size=(20, 2))
    distances = np.linalg.norm(points[:, None] - points, axis=2)
    for square in (distances, 1.0 * (distances > 1), np.eye(20), distances + points[:, 0] + 9):
        assert not doubts_of(square)


REAL_TABLES = [
    *("archives/Pima.tr2.csv", "fa/bfi.csv", "fa/ordinal/ability.csv.gz", "fa/ordinal/msq.csv.gz"),
    *("mixture/coffee.csv", "mixture/olive.csv", "mixture/tobamovirus.csv", "mixture/wine27.csv"),
    *("process/tep_d00_train.csv.gz", "process/tep_d01_test.csv.gz", "ica/foetal_ecg.csv"),
]
REAL_FIELDS = [
    *("climate/HadISST_sst_5x5.nc", "climate/bcsd_obs_1999.nc", "climate/hgt_djf.nc", "climate/sst_ndjfm_anom.nc"),
    *("archives/climdiv_prcp_1899-1999.nc", "archives/small_rotPole_precipitation.nc"),
]


@pytest.mark.parametrize("name", REAL_TABLES)
def test_real_tables(shared, name):
    frame = pd.read_csv(shared / name).select_dtypes("number")
    assert not doubts_of(frame.drop(columns=["rownames", "Unnamed: 0", "time_s"], errors="ignore"))


@pytest.mark.parametrize("name", REAL_FIELDS)
def test_real_fields(shared, name):
    data = sfa.open_data(shared / name)
    assert not doubts_of(data[max(data.data_vars, key=lambda key: data[key].size)])
