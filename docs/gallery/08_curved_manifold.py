"""
A curved manifold
=================

One plane cannot follow a curved surface. A mixture of factor analysers tiles it with several, and is still a density
that can score new rows, remove their noise and fill their gaps.

The Swiss roll is simulated. The handwritten digits are real (Alpaydin and Kaynak 1998), and come with scikit-learn.
"""

import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_digits, make_swiss_roll
from sklearn.model_selection import train_test_split

import scalable_fa as sfa

roll, _ = make_swiss_roll(3000, noise=0.4, random_state=0)
train, test = roll[:2000], roll[2000:]

plane = sfa.PPCA(2).fit(train)
mixture = sfa.MixtureOfFactorAnalyzers(12, 2, noise="isotropic", n_init=2, tol=1e-4).fit(train)
print(f"Log-likelihood of a new row: {plane.score(test):.2f} by one plane, {mixture.score(test):.2f} by twelve.")

# %%
# Each cluster has a mean and two factors, which span its plane. ``reconstruct`` takes a row to the planes that are
# responsible for it.

colours = np.array(plt.colormaps["tab20"].colors)[np.r_[0:20:2, 1:20:2]]
figure = plt.figure(figsize=(10, 3.8), layout="constrained")
ax = figure.add_subplot(1, 3, 1, projection="3d", title="Twelve local planes")
ax.scatter(*train.T, c=colours[mixture.predict(train)], s=2, linewidths=0)
square = np.sqrt(3) * np.array([[[-1, -1], [-1, 1]], [[1, -1], [1, 1]]])  # where evenly spread rows end
for mean, loadings, colour in zip(mixture.means_, mixture.components_, colours, strict=False):
    ax.plot_surface(*(mean + square @ loadings).T, color=colour, alpha=0.4, edgecolor="0.2", linewidth=0.5, shade=False)
ax.view_init(14, -72)
ax.set_box_aspect((1, 0.8, 1), zoom=1.35)
ax.set_axis_off()

panels = {"New rows, from the side": test, "Their reconstruction": mixture.reconstruct(test)}
for place, (title, rows) in enumerate(panels.items(), start=2):
    ax = figure.add_subplot(1, 3, place, title=title, xlabel="x", ylabel="z", xlim=(-13, 16), ylim=(-13, 16), aspect=1)
    ax.scatter(rows[:, 0], rows[:, 2], c=colours[mixture.predict(test)], s=5, linewidths=0)

# %%
# Images of digits lie on curved surfaces too, in 64 dimensions. We hide the lower half of digits that the models have
# not seen, and let each fill it in. The mixture is not told which digit is which.

digits, labels = load_digits(return_X_y=True)
train, test, _, test_labels = train_test_split(digits, labels, test_size=300, random_state=0)
halves = np.where(np.arange(64) < 32, test, np.nan)

fills = {
    "one plane": sfa.PPCA(20).fit(train).impute(halves),
    "20 planes": sfa.MixtureOfFactorAnalyzers(20, 5, noise="isotropic", n_init=1, tol=1e-3).fit(train).impute(halves),
}
for name, filled in fills.items():
    error = np.sqrt(np.mean((filled - test)[:, 32:] ** 2))
    print(f"RMS error of the hidden pixels by {name}: {error:.2f}, on a scale of 0 to 16")

first_of_each = np.unique(test_labels, return_index=True)[1]
figure, axes = plt.subplots(4, 10, figsize=(10, 4), subplot_kw={"xticks": [], "yticks": []}, layout="constrained")
greys = plt.colormaps["gray_r"].with_extremes(bad="#c6dbef")
for row, (name, images) in zip(axes, {"given": halves, **fills, "truth": test}.items(), strict=True):
    row[0].set_ylabel(name)
    for ax, image in zip(row, images[first_of_each], strict=True):
        ax.imshow(image.reshape(8, 8), cmap=greys, vmin=0, vmax=16)
plt.show()
