"""PCA from a .bed file to the eigenvalues and each person's scores, by plink2 and by us."""

import os
import subprocess
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import errors
from benchmarks.panels import STEM
from benchmarks.trial import Trial
from benchmarks.workloads import load_reference


def our_pca(trial: Trial) -> None:
    import dask

    import scalable_fa as sfa

    path = trial.store / f"{STEM}.bed"
    model = sfa.PCA(trial.n_components, **trial.options)
    with dask.config.set({"scalable_fa.memory": trial.budget} if trial.budget else {}):
        trial.measurement.planned_bytes = int(sfa.plan(model, path).peak_bytes)
        trial.time(lambda: model.fit_transform(path).compute())
    trial.measurement.passes = int(model.n_passes_)
    trial.judge(errors.singular_values, model.singular_values_)


def plink2(trial: Trial) -> None:
    """The exact `--pca`, on every core and with the memory that it chooses."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder) / "out"
        command = ["plink2", "--bfile", trial.store / STEM, "--pca", str(trial.n_components), "--out", out]
        command += ["--threads", str(os.cpu_count())]
        trial.time(lambda: subprocess.run(command, check=True, capture_output=True))
        eigenvalues = np.loadtxt(out.with_suffix(".eigenval"))
    trial.measurement.peak_bytes = None  # which is that of this process, not of plink2
    trial.judge(errors.singular_values, np.sqrt(eigenvalues * load_reference(trial.store)["variants"]))
