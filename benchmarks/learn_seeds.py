"""How often default `HMM.learn` finds the best known fit, over many seeds.

    python -m benchmarks.learn_seeds FOLDER [--seeds 100] [--only REGEX]

FOLDER holds the published series. Where no best value is published, it is the best that any seed reaches.
"""

import argparse
import re
import time
from pathlib import Path

import numpy as np
import pandas as pd

import undertow as ut
from benchmarks.hmm_rivals import random_hmm


def problems(folder):
    """A name, the data, the states, any other arguments, and the best known log-likelihood."""

    def read(name):
        return pd.read_csv(folder / f"{name}.csv")

    quakes, geyser, speed, returns = map(read, ("earthquakes", "geyser", "speed", "sp500_weekly"))
    seattle = pd.read_csv(Path(__file__).parents[1] / "examples/seattle-weather.csv").drop(columns="date")
    yield "earthquakes", quakes["count"], 3, {}, -328.527483
    yield "geyser", geyser.waiting, 3, {}, -1050.32625
    yield "speed", speed.rt, 2, {}, -88.730584
    yield "S&P 500", returns, 2, {}, 1228.602645
    yield "lambda phage", read("lambda_phage"), 2, {}, -66678.071275
    yield "earthquakes", quakes["count"], 4, {}, -326.285016
    yield "earthquakes, stationary", quakes["count"], 3, {"start": "stationary"}, -329.460291
    yield "geyser, both columns", geyser, 2, {}, None
    yield "geyser, both columns", geyser, 3, {}, None
    yield "geyser", geyser.waiting, 4, {}, None
    yield "speed, with accuracy", speed[["rt", "corr"]], 3, {}, None
    yield "S&P 500", returns, 3, {}, None
    yield "Nile", read("nile").iloc[:, -1], 2, {}, None
    yield "GNP growth", read("hamilton_gnp").growth, 2, {}, None
    yield "GNP growth, one lag", read("hamilton_gnp").growth, 2, {"emission": ut.Regression.of(lags=1)}, None
    yield "Seattle", seattle, 3, {}, None
    yield "Seattle", seattle, 5, {}, None
    yield "Seattle, labels", seattle.weather, 3, {}, None
    elk = {"emission": {"step_km": ut.Gamma, "angle": ut.VonMises}}
    yield "elk", ut.Sequences(read("elk"), by="id"), 3, elk, None
    biofam = read("biofam")
    yield "biofam", ut.Sequences.from_wide(biofam, slice("a15", "a30")), 4, {"emission": ut.Categorical}, None
    for states, emission in ((6, "categorical"), (10, "full 3-D"), (16, "Gaussian")):
        rng = np.random.default_rng(7)
        truth = random_hmm(states, emission, rng)
        values = truth.sample(5000, rng=rng)["observation"]
        options = {"emission": type(truth.emission)}
        yield f"simulated {emission}", values, states, options, truth.fit(values).log_likelihood


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=100)
    parser.add_argument("--only", default="")
    given = parser.parse_args()
    for name, data, states, options, known in problems(given.folder):
        if re.search(given.only, title := f"{name}, {states} states"):
            start = time.perf_counter()
            fits = [ut.HMM.learn(data, states, rng=seed, **options) for seed in range(given.seeds)]
            each = (time.perf_counter() - start) / given.seeds
            found = np.array([fit.log_likelihood if fit.converged else -np.inf for fit in fits])
            short = (best := found.max() if known is None else known) - found
            print(
                f"{title:36} {(short < 0.01).sum():3} of {given.seeds} within 0.01 of {best:.3f}; "
                f"median shortfall {np.median(short):.2f}, worst {short.max():.2f}; {1e3 * each:.0f} ms each",
                flush=True,
            )


if __name__ == "__main__":
    main()
