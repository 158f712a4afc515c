"""
Artefacts in EEG
================

Unmix a recording by ICA, find the sources that follow the eyes and the heart, and take them out.

The recording is simulated, so that the result can be checked against the brain's own signal: a minute at the 19
electrodes of the 10-20 system, with bursts of rhythms, blinks and a heartbeat.
"""

import matplotlib.pyplot as plt
import numpy as np
import xarray as xr
from scipy.interpolate import RBFInterpolator
from scipy.ndimage import gaussian_filter1d

import scalable_fa as sfa

rng = np.random.default_rng(0)
time = np.arange(0, 60, 1 / 200)
electrodes = {  # how far each is to the right and to the front, on a head of radius 1
    "Fp1": (-0.31, 0.95), "Fp2": (0.31, 0.95),
    "F7": (-0.81, 0.59), "F3": (-0.41, 0.52), "Fz": (0, 0.5), "F4": (0.41, 0.52), "F8": (0.81, 0.59),
    "T7": (-1, 0), "C3": (-0.5, 0), "Cz": (0, 0), "C4": (0.5, 0), "T8": (1, 0),
    "P7": (-0.81, -0.59), "P3": (-0.41, -0.52), "Pz": (0, -0.5), "P4": (0.41, -0.52), "P8": (0.81, -0.59),
    "O1": (-0.31, -0.95), "O2": (0.31, -0.95),
}  # fmt: skip
places = np.array(list(electrodes.values()))


def spread(centre, width):
    """How strongly each electrode picks up a source."""
    return np.exp(-np.sum((places - centre) ** 2, axis=1) / width**2)


def rhythm(hertz):
    """An oscillation that comes in bursts and drifts in phase."""
    envelope = np.exp(10 * gaussian_filter1d(rng.normal(size=time.size), 60))
    return envelope * np.sin(2 * np.pi * hertz * time + rng.normal(0, 0.15, time.size).cumsum())


def pulses(starts, seconds):
    return np.exp(-(((time[:, None] - starts) / seconds) ** 2)).sum(axis=1)


rhythms = {10: (0, -0.9), 11: (-0.5, 0), 20: (0.5, 0), 6: (0, 0.45)}
brain = sum(8 * np.outer(rhythm(hertz), spread(centre, 0.7)) for hertz, centre in rhythms.items())
brain += rng.normal(0, 1.5, brain.shape)
blinks = pulses(rng.uniform(1.5, 5, 25).cumsum(), 0.09)
beats = pulses(rng.normal(0.85, 0.04, 75).cumsum(), 0.015)
artefacts = 150 * np.outer(blinks, spread((0, 1.2), 0.75)) + 30 * np.outer(beats, places @ (-0.9, -0.4))
artefacts -= artefacts.mean(axis=0)  # as after a high-pass filter

eeg = xr.DataArray(brain + artefacts, {"time": time, "channel": list(electrodes)}, attrs={"units": "µV"})
eog = blinks + rng.normal(0, 0.1, time.size)  # the reference leads
ecg = beats + rng.normal(0, 0.1, time.size)

# %%
# ``find_sources`` ranks the sources by their correlation with a reference lead. ``remove`` subtracts the chosen ones
# and leaves the rest of the signal as it was, also what lies outside the six components.

ica = sfa.ICA(6).fit(eeg)
eyes = ica.find_sources(eeg, reference=eog)[0]
heart = ica.find_sources(eeg, reference=ecg)[0]
cleaned = ica.remove(eeg, [eyes, heart])

print(f"Source {eyes} follows the eyes, and source {heart} the heart.")
print(f"The artefacts' RMS falls from {np.std(eeg.values - brain):.1f} to {np.std(cleaned.values - brain):.1f} µV.")

# %%
# Eight seconds of each source, beside its map on the scalp.

excerpt = {"time": slice(0, 8)}
figure, axes = plt.subplots(6, 2, figsize=(10, 6.4), width_ratios=(1, 8), layout="constrained")
sfa.plot.sources(ica, eeg.sel(excerpt), ax=axes[:, 1])
x, y = np.mgrid[-1.1:1.1:100j, -1.1:1.1:100j]
for (head, series), pattern in zip(axes, ica.mixing_.T, strict=True):
    scalp = RBFInterpolator(places, pattern / abs(pattern).max())(np.c_[x.flat, y.flat]).reshape(x.shape)
    outline = head.add_patch(plt.Circle((0, 0), 1.1, fill=False, clip_on=False))
    head.contourf(x, y, scalp, np.linspace(-1, 1, 14), cmap="RdBu_r", extend="both").set_clip_path(outline)
    head.plot([-0.2, 0, 0.2], [1.08, 1.3, 1.08], "k", linewidth=1)  # the nose
    head.scatter(*places.T, s=1, color="k")
    head.set_aspect("equal")
    head.set_axis_off()
    series.tick_params(labelbottom=series is axes[-1, 1])
axes[-1, 1].set_xlabel("time (s)")

# %%
# The same seconds at five electrodes, before and after. :doc:`../recordings` has more.

shown = ["Fp1", "F4", "T7", "Cz", "O1"]
offsets = -100 * np.arange(len(shown))
figure, ax = plt.subplots(figsize=(10, 4.2), layout="constrained")
for name, record, colour in ("recorded", eeg, "#d6604d"), ("cleaned", cleaned, "0.1"):
    traces = record.sel(excerpt).sel(channel=shown)
    ax.plot(traces.time, traces + offsets, color=colour, linewidth=0.7)[0].set_label(name)
ax.set(yticks=offsets, yticklabels=shown, xlabel="time (s)", ylabel="traces 100 µV apart", xmargin=0)
figure.legend(loc="outside upper right", ncols=2, frameon=False)
plt.show()
