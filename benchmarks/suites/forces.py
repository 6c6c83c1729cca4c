"""Latent forces against pydygp, and how the default method grows with the length.

pydygp 0.2.3.3 needs Python 3.7, so its times are recorded in the case files, not rerun.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np

import undertow as ut
from benchmarks.harness import Case

FOLDER = Path(__file__).parents[3] / "shared" / "forces"
PYDYGP = "pydygp (recorded, not rerun)"
MODEL = ut.LatentForce(ut.so(3), [[0.1, 0, 0], [-0.5, 0.31, 0.11]], ut.RBF(1.0), 0.05)


def recovers(posterior, force, bound):
    assert np.sqrt(np.mean((posterior["force"].mean - force) ** 2)) <= bound


def recorded(path):
    case = json.loads(path.read_text())
    name, baselines = case["name"], case["baselines"]
    kernel = {"rbf": ut.RBF, "matern52": ut.Matern}[case["kernel"]["type"]](case["kernel"]["length_scale"])
    model = ut.LatentForce(case["basis"], case["beta"], [kernel] * (len(case["beta"]) - 1), case["noise_sd"])
    values, times = np.array(case["observations"]), np.array(case["times"])

    def smooth(method):
        return model.smooth(ut.Sequences(values, time=times), method=method)

    def learn():
        return ut.LatentForce.learn(ut.Sequences(values, time=times), model.basis, len(model.kernels))

    row = name if baselines["pydygp"]["finished"] else f"{name} (pydygp unfinished)"
    for method, title, slack in [("smoother", "default", 1.05), ("successive", "successive", 2)]:
        recovers(smooth(method), np.transpose(case["true_force"]), slack * baselines["prototype"]["force_rmse"])
        seconds = {PYDYGP: baselines["pydygp"]["cpu_seconds"]}
        yield Case(f"Latent forces, {title} method", row, "smooth", partial(smooth, method), {}, None, seconds)
    if "pydygp_learning_beta" in baselines:
        seconds = {PYDYGP: baselines["pydygp_learning_beta"]["cpu_seconds"]}
        yield Case("Latent forces, learning", name, "learn", learn, {}, None, seconds)


def growth(points):
    """A ratio near 1 means linear growth."""
    whole, *tenths = (
        MODEL.sample(times=0.4 * np.arange(length), start=np.eye(3), rng=seed)
        for seed, length in enumerate([points] + [points // 10] * 10)
    )
    return Case(
        "Latent forces, growth with length",
        f"{points:,} points",
        "smooth",
        partial(MODEL.smooth, whole),
        {"Undertow on ten series a tenth as long": lambda: [MODEL.smooth(each) for each in tenths]},
        lambda ours, name, theirs: recovers(ours, whole["force"][:points], 0.1),
    )


def cases():
    for path in sorted(FOLDER.glob("*.json")):
        yield from recorded(path)
    yield from map(growth, (10_000, 100_000))
