"""Inputs for EM: small photographs, and a short record with gaps. A maker writes a store, and returns references."""

import gzip
from pathlib import Path
from unittest import mock

import numpy as np
import scipy.ndimage
import zarr

FASHION = Path("/usr/share/datasets/fashion-mnist")
PIXELS = 28 * 28
HEADER_BYTES = 16


def _images(name: str) -> np.ndarray:
    path = FASHION / f"{name}-images-idx3-ubyte.gz"
    if not path.exists():
        raise FileNotFoundError(f"{path} is missing. Install Debian's dataset-fashion-mnist.")
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=HEADER_BYTES).reshape(-1, PIXELS)


def fashion(path: Path, count: int) -> dict:
    """The 60,000 training images of Fashion-MNIST (Xiao, Rasul and Vollgraf 2017). The test images are held out.

    The likelihood of pixels that are mostly black depends on the floor under their noise. So the reference has the one
    that scalable-fa's fit takes from its sample of rows, for other contenders to use.
    """
    import scalable_fa as sfa
    from benchmarks.contenders.latent import CLUSTERS
    from scalable_fa.solvers import mixture

    zarr.create_array(path, data=_images("train"), chunks=(10_000, PIXELS))
    with mock.patch.object(mixture, "EMFit", wraps=mixture.EMFit) as spy:
        sfa.MixtureOfFactorAnalyzers(CLUSTERS, count, n_init=1).fit(path)
    _, _, scaling, _, floor, *_ = spy.call_args.args
    return {"held_out": _images("t10k"), "floor": floor / scaling.gain**2}


def record(path: Path, count: int, steps: int = 63, places: int = 250) -> dict:
    """A short record of `count` smooth patterns and noise, 40% of it in gaps that come in runs."""
    generator = np.random.default_rng(0)
    patterns = scipy.ndimage.gaussian_filter1d(generator.standard_normal((count, places)), 5)
    patterns /= patterns.std(axis=1, keepdims=True) * np.arange(1, count + 1)[:, None] ** 0.5
    truth = generator.standard_normal((steps, count)) @ patterns + generator.normal(0, 0.3, (steps, places))
    haze = scipy.ndimage.gaussian_filter1d(generator.standard_normal(truth.shape), 6)
    gaps = haze > np.quantile(haze, 0.6)
    zarr.create_array(path, data=np.where(gaps, np.nan, truth))
    return {"hidden": np.where(gaps, truth, np.nan)}
