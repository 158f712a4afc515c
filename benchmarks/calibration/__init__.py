"""How often p-values, intervals and default fits are right, on data with memory, heavy tails, gaps and anomalies.

Each module here lists its `RATES`. `make calibration` measures them all, and the slow tests a few trials of each.
"""

import importlib
import pkgutil
import warnings
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.signal


@dataclass(frozen=True)
class Rate:
    """A quantity that should lie between `low` and `high` on average. A `trial` draws its own data and measures it.

    The full suite runs `trials` of them, and the tests `quick`. `style` formats the result.
    """

    what: str
    data: str
    trial: Callable[[np.random.Generator], float]
    low: float
    high: float
    trials: int
    quick: int
    style: str = ".1%"

    def measure(self, trials: int) -> tuple[float, float]:
        """The mean over seeded trials, and its standard error. A warning is an error: these runs are ordinary."""
        seed = zlib.crc32(f"{self.what} {self.data}".encode())
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            found = np.array([self.trial(np.random.default_rng([seed, number])) for number in range(trials)], float)
        return float(found.mean()), float(found.std(ddof=1) / np.sqrt(trials)) if trials > 1 else 0.0


def all_rates() -> list[Rate]:
    """The rates of every module in this folder."""
    names = [module.name for module in pkgutil.iter_modules(__path__) if not module.name.startswith("_")]
    return [rate for name in names for rate in importlib.import_module(f"{__name__}.{name}").RATES]


def red_noise(rng: np.random.Generator, rows: int, width: int, lag_1: float) -> np.ndarray:
    """Independent, stationary series of unit variance with this lag-1 correlation, as columns."""
    shocks = rng.normal(size=(rows, width))
    shocks[1:] *= np.sqrt(1 - lag_1**2)
    return scipy.signal.lfilter([1], [1, -lag_1], shocks, axis=0)


def with_gaps(rng: np.random.Generator, values: np.ndarray, share: float) -> np.ndarray:
    """The values, with about this share of them missing at random."""
    return np.where(rng.random(values.shape) < share, np.nan, values)
