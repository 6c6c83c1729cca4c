"""Sparse chains against the loop that a SciPy user would write, and against Undertow's own dense engine."""

import numpy as np
from scipy import sparse

import undertow as ut
from benchmarks.harness import Case, assert_close
from undertow.core import verbs
from undertow.models.network.engine import NetworkEngine

SCORING, DENSE = "Sparse HMM score", "Sparse against dense HMM"


def moves(shape, states, successors, rng):
    sources = np.repeat(np.arange(states), successors)
    turns = np.tile(np.arange(successors), states)
    side = int(states**0.5)
    targets = {
        "random": rng.integers(states, size=len(sources)),
        "band": (sources + turns) % states,
        "left to right": (sources + turns).clip(max=states - 1),
        "grid": (sources + np.array([1, -1, side, -side, 0])[turns % 5]) % states,
        "hubs": (states * rng.random(len(sources)) ** 4).astype(int),
    }[shape]
    weights = sparse.csr_array((rng.uniform(0.2, 1, len(sources)), (sources, targets)), shape=(states, states))
    return sparse.csr_array(weights / weights.sum(axis=1)[:, None])


def emission(kind, states, rng):
    if kind == "symbols":
        return ut.Categorical(rng.dirichlet(np.ones(20), states))
    return ut.Gaussian(rng.normal(size=states) if kind == "Gaussian" else np.arange(states), 1)


def scipy_loop(model, values):
    """The scaled forward algorithm, with all that does not depend on the row worked out beforehand."""
    transposed, law = model.transition.T.tocsr(), model.emission
    if isinstance(law, ut.Categorical):
        likelihoods, constant = np.ascontiguousarray(law.probs.T).__getitem__, 0.0
    else:
        likelihoods, constant = lambda value: np.exp(-0.5 * (value - law.mean) ** 2), -0.5 * np.log(2 * np.pi)

    def score():
        belief, scales = model.start, np.empty(len(values))
        for t, value in enumerate(values):
            belief = (transposed @ belief if t else belief) * likelihoods(value)
            scales[t] = belief.sum()
            belief /= scales[t]
        return np.log(scales).sum() + constant * len(values)

    return score


def cases():
    rng = np.random.default_rng(0)
    for shape, states, successors in (
        ("random", 2000, 4),
        ("band", 2000, 4),
        ("left to right", 2000, 4),
        ("hubs", 2000, 4),
        ("random", 300, 3),
        ("random", 5000, 30),
        ("grid", 10_000, 5),
        ("grid", 100_000, 5),
    ):
        for kind in ("symbols", "Gaussian", "far-apart Gaussian"):
            start = np.eye(1, states)[0] if shape == "left to right" else np.full(states, 1 / states)
            model = ut.HMM(start, moves(shape, states, successors, rng), emission(kind, states, rng))
            values = model.sample(max(16_000_000 // (states * successors), 200), rng=rng)["observation"]
            yield Case(
                SCORING,
                f"{states:,} states, {successors} successors, {shape}",
                kind,
                lambda model=model, values=values: model.log_likelihood(values),
                {"SciPy loop": scipy_loop(model, values)},
                lambda ours, name, theirs: assert_close(ours, theirs),
            )
    # The densest matrices that take the sparse way unasked.
    for states, successors in ((256, 2), (512, 10), (2000, 60)):
        model = ut.HMM(
            np.full(states, 1 / states), moves("random", states, successors, rng), emission("Gaussian", states, rng)
        )
        dense = NetworkEngine(model.replace(transition=model.transition.toarray()), ["state"])
        data = ut.Sequences(model.sample(100, draws=2**14 // states, rng=rng))
        for verb, answer in (("smooth", "log_likelihood"), ("decode", "log_probability")):
            yield Case(
                DENSE,
                f"{states:,} states, {successors} successors",
                verb,
                lambda verb=verb, model=model, data=data: getattr(model, verb)(data),
                {"dense engine": lambda verb=verb, dense=dense, data=data: getattr(verbs, verb)(dense, data)},
                lambda ours, name, theirs, answer=answer: assert_close(getattr(ours, answer), getattr(theirs, answer)),
            )
