"""The same jobs through data frames."""

import numpy as np
import pandas as pd
import polars as pl

import undertow as ut
from benchmarks.harness import Case, assert_close
from benchmarks.hmm_rivals import random_hmm, to_hmmlearn

ROWS = 100_000
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame}


def numeric_frames(rng):
    """No rival here: a ratio of 0.8 means that a frame takes 1.25 times as long as the array."""
    drift = 0.5 * np.eye(4) + 0.1 * rng.normal(size=(4, 4))
    models = {
        "HMM, 3 states, 1 column": random_hmm(3, "Gaussian", rng),
        "HMM, 9 states, 3 columns": random_hmm(9, "full 3-D", rng),
        "Kalman, 4 states, 2 columns": ut.LinearGaussian(drift, 1.0, rng.normal(size=(2, 4)), 0.5),
    }
    for row, model in models.items():
        values = model.sample(ROWS, rng=rng)["observation"].reshape(ROWS, -1)
        for name, make in FRAMES.items():
            frame = make({f"y{at}": column.copy() for at, column in enumerate(values.T)})
            yield Case(
                "Smoothing a numeric frame",
                row,
                name,
                lambda model=model, frame=frame: model.smooth(frame),
                {"Undertow on the array": lambda model=model, values=values: model.smooth(values)},
                lambda ours, _, theirs: assert_close(ours.log_likelihood, theirs.log_likelihood),
            )


def labelled_panels(rng):
    """From a frame of text to a frame of probabilities. The rival's user encodes and groups with the frame library."""
    plain = random_hmm(5, "categorical", rng)
    labels = [f"symbol {letter}" for letter in "abcdefghijkl"]
    model, rival = plain.replace(emission={"y": plain.emission.replace(labels=labels)}), to_hmmlearn(plain)
    for row, count in (("one sequence", 1), ("1,000 sequences by id and time", 1000)):
        symbols = np.array(labels)[plain.sample(ROWS // count, rng=rng, draws=count)["observation"]].tolist()
        ids = [f"unit {number:04}" for number in range(count) for _ in range(ROWS // count)]
        columns = {"id": ids, "t": np.tile(np.arange(ROWS // count), count), "y": symbols}
        keys = {"by": "id", "time": "t"} if count > 1 else {}
        for name, make in FRAMES.items():
            frame = make(columns)

            def theirs(frame=frame, make=make, grouped=count > 1):
                if make is pd.DataFrame:
                    codes = pd.Categorical(frame["y"], labels).codes
                    lengths = frame.groupby("id", sort=False).size().to_numpy() if grouped else None
                else:
                    codes = frame["y"].cast(pl.Enum(labels)).to_physical().to_numpy()
                    lengths = frame["id"].rle().struct.field("len").to_numpy().astype(int) if grouped else None
                return make(rival.predict_proba(codes[:, None], lengths))

            yield Case(
                "Smoothing text labels, frame to frame",
                row,
                name,
                lambda frame=frame, keys=keys: model.smooth(ut.Sequences(frame, **keys)).to_frame(),
                {"hmmlearn": theirs},
                lambda ours, _, theirs: assert_close(ours.to_numpy()[:, -5:].astype(float), theirs.to_numpy()),
            )


def cases():
    rng = np.random.default_rng(0)
    yield from numeric_frames(rng)
    yield from labelled_panels(rng)
