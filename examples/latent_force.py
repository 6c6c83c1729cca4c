"""Recover the force that turns a rigid body, from 15 noisy sightings of its three axes.

    python examples/latent_force.py

writes layers.png and force.png into the current folder.
"""

import matplotlib.pyplot as plt
import numpy as np

import undertow as ut

model = ut.LatentForce(ut.so(3), [[0.1, 0, 0], [-0.5, 0.31, 0.11]], [ut.RBF(1.0)], noise=0.01)
times, fine = np.linspace(0, 6, 15), np.linspace(0, 6, 121)
sample = model.sample(times=times, start=np.eye(3), rng=5)
seen = sample["observation"].reshape(3, len(times), 3)  # sequence, time, coordinate

# One window shows the layers best. Left alone, the method cuts time into as many as the order needs.
posterior = model.smooth(sample, at=fine, method="successive", order=5, windows=1)
layers = posterior.diagnostics["layers"].reshape(6, 3, len(fine), 3)  # layer, sequence, time, coordinate

figure, axes = plt.subplots(1, 3, figsize=(11, 3.6), layout="constrained")
colours = plt.colormaps["viridis_r"](np.linspace(0.1, 1, len(layers)))
for k, ax in enumerate(axes):
    for order, (layer, colour) in enumerate(zip(layers, colours, strict=True)):
        ax.plot(fine, layer[2, :, k], color=colour, label=None if k else f"layer {order}")
    ax.plot(times, seen[2, :, k], "o", color="crimson", markersize=4, label=None if k else "data")
    ax.set(xlabel="time", title=f"coordinate {'xyz'[k]} of the third axis")
figure.legend(loc="outside right center", frameon=False)
figure.savefig("layers.png", dpi=150)

force = posterior["force"]
low, high = force.interval(0.95)
figure, ax = plt.subplots(figsize=(7, 3.6), layout="constrained")
ax.fill_between(fine, low[:, 0], high[:, 0], alpha=0.25, linewidth=0, label="95% band")
ax.plot(fine, force.mean[:, 0], label="recovered")
ax.plot(fine, sample.force(fine)[:, 0], "k--", linewidth=1, label="true")
ax.set(xlabel="time", ylabel="force")
ax.legend(frameon=False)
figure.savefig("force.png", dpi=150)

print(f"Force RMSE {np.sqrt(np.mean((force.mean - sample.force(fine)) ** 2)):.3f}; wrote layers.png and force.png")
