"""
A cluster job
=============

Fit a Zarr store on a cluster of workers, and look at the model afterwards. Here the cluster is two processes on one
machine. On Slurm only the cluster's file changes.

The data is simulated: 50,000 spectra of 256 channels, each a blend of four bands, with noise that grows along the
detector.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

import dask.array as da
import matplotlib.pyplot as plt
import numpy as np
import xarray as xr

import scalable_fa as sfa

scratch = tempfile.TemporaryDirectory()
folder = Path(scratch.name)

wavelength = np.linspace(400, 900, 256)
bands = np.exp(-(((wavelength - np.c_[[480, 580, 690, 810]]) / 35) ** 2)) * np.c_[[1.0, 0.9, 0.8, 0.7]]
noise = np.linspace(0.2, 0.8, 256)
rng = da.random.default_rng(0)
amounts = rng.normal(size=(50_000, 4), chunks=(5_000, -1))
values = amounts @ bands + noise * rng.normal(size=(50_000, 256), chunks=(5_000, -1))
spectra = xr.DataArray(values.astype("float32"), {"wavelength": wavelength}, ("spectrum", "wavelength"), "radiance")
spectra.to_zarr(folder / "spectra.zarr", consolidated=False)

# %%
# A file describes the cluster. This one starts its workers on loopback, with a TLS certificate that is made for the
# run.

(folder / "cluster.yaml").write_text("""
scalable_fa:
  cluster:
    workers: 2
    threads: 1
    memory: 1GiB
""")

# %%
# The job is one command, which starts the cluster and stops it at the end. If it is cut short, the same command resumes
# from its checkpoint. We run it from Python, where ``python -m scalable_fa`` is the shell's ``scalable-fa``.

job = "fit spectra.zarr --model fa -k 4 --rotation varimax --cluster cluster.yaml --checkpoint progress -o fa.zarr"
done = subprocess.run([sys.executable, "-m", "scalable_fa", *job.split()], cwd=folder, capture_output=True, text=True)
print(done.stderr, done.stdout, sep="")
done.check_returncode()

# %%
# The model is small, and opens anywhere. It has found the four bands, and each channel's noise.

model = sfa.load(folder / "fa.zarr")
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
left.plot(wavelength, model.components_.T, linewidth=2.5, alpha=0.7)
left.plot(wavelength, bands.T, "k--", linewidth=0.8)
left.set(title="Loadings", xlabel="wavelength (nm)", ylabel="radiance")
right.plot(wavelength, np.sqrt(model.noise_variance_), color="0.6", linewidth=2.5, label="fitted")
right.plot(wavelength, noise, "k--", linewidth=0.8, label="true")
right.set(title="Standard deviation of the noise", xlabel="wavelength (nm)", ylabel="radiance")
right.legend(frameon=False)
plt.show()

scratch.cleanup()

# %%
# On Slurm, with the ``hpc`` extra and this as ``cluster.yaml``, the same command submits four jobs as its workers,
# replaces any that ends, and cancels them when it is done.
#
# .. code-block:: yaml
#
#    scalable_fa:
#      cluster:
#        jobs: 4
#    jobqueue:
#      slurm:
#        cores: 2
#        processes: 2
#        memory: 6GiB
#        walltime: "01:00:00"
#
# The command holds the scheduler, so run it where the compute nodes can reach it, such as in a job of its own:
#
# .. code-block:: sh
#
#    #!/bin/bash
#    #SBATCH --time=04:00:00
#    #SBATCH --cpus-per-task=2
#    #SBATCH --mem=6G
#    scalable-fa fit spectra.zarr --model fa -k 4 --rotation varimax \
#        --cluster cluster.yaml --checkpoint progress -o fa.zarr
#
# In Python, any fit runs on the active ``distributed.Client``. :doc:`../clusters` covers PBS, Kubernetes, object
# storage, and a job that requeues itself at the time limit.
