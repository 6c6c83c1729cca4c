"""HMM work beyond the main grid: awkward transitions, gaps, other verbs, tiny calls and streams."""

import itertools

import numpy as np
from filterpy.kalman import KalmanFilter

from benchmarks.harness import Case, assert_close
from benchmarks.hmm_rivals import ragged, random_hmm, to_hmmlearn
from benchmarks.suites.hmm import verb_cases

AWKWARD, OTHER = "HMM with awkward transitions or gaps", "HMM filter and sample"


def with_transition(model, kind, rows):
    states = len(model.start)
    stay, onward = np.eye(states), np.eye(states, k=1)
    table = {
        "banded": stay + 0.1 * (onward + onward.T),
        "left to right": stay + states / rows * onward,
        "very sticky": stay + 1e-3 * model.transition,
    }[kind]
    start = stay[0] if kind == "left to right" else model.start
    return model.replace(start=start, transition=table / table.sum(axis=1, keepdims=True))


def awkward(rng):
    for states, kind in itertools.product((3, 11, 50), ("banded", "left to right", "very sticky")):
        for label, rows, count in ((", long", 30_000, 1), (", 300 short", 100, 300)):
            model = with_transition(random_hmm(states, "Gaussian", rng), kind, rows)
            sequences = np.split(model.sample(rows, rng=rng, draws=count)["observation"], count)
            # dynamax's floor under its beliefs gives wrong answers where a transition is zero.
            against = ("hmmlearn", "dynamax") if kind == "very sticky" else ("hmmlearn",)
            yield from verb_cases(AWKWARD, f"{states} states, {kind}", label, model, sequences, against=against)
    for emission in ("diagonal 3-D", "full 3-D"):  # no rival takes gaps: hmmlearn gets the complete data
        model = random_hmm(7, emission, rng)
        values = model.sample(30_000, rng=rng)["observation"]
        gappy, rival = np.where(rng.random(values.shape) < 0.2, np.nan, values), to_hmmlearn(model)

        def check(ours, name, theirs):
            assert (ours.argmax(axis=1) == theirs.argmax(axis=1)).mean() > 0.8

        yield Case(
            AWKWARD,
            f"7 states, {emission}, 20% missing",
            "smooth, long",
            lambda model=model, gappy=gappy: model.smooth(gappy).probs,
            {"hmmlearn": lambda rival=rival, values=values: rival.predict_proba(values)},
            check,
        )


def other_verbs(rng):
    for states in (3, 23):
        model, row = random_hmm(states, "Gaussian", rng), f"{states} states, Gaussian"
        values, rival = model.sample(50_000, rng=rng)["observation"], to_hmmlearn(model)
        for label, sequences in ((", long", [values]), (", ragged", ragged(values, rng))):
            yield from verb_cases(OTHER, row, label, model, sequences, verbs=["filter"])

        def check(ours, name, theirs):
            assert abs(ours["observation"].mean() - theirs[0].mean()) < 0.3 * theirs[0].std()

        rivals = {"hmmlearn": lambda rival=rival: rival.sample(5000, random_state=0)}
        yield Case(OTHER, row, "sample", lambda model=model: model.sample(5000, rng=0), rivals, check)


def small_calls(rng):
    for states, emission in ((2, "categorical"), (3, "Gaussian"), (6, "full 3-D")):
        model, row = random_hmm(states, emission, rng), f"{states} states, {emission}"
        values = model.sample(100, rng=rng)["observation"]
        yield from verb_cases("HMM, a call on 100 rows", row, "", model, [values], against=["hmmlearn"])
        rows = list(values) if values.ndim > 1 else values.tolist()

        def stream(model=model, rows=rows * 10):
            stream = model.stream()
            return [stream.update(row) for row in rows][-1].probs[0], model, rows

        def kalman(states=states, values=values.reshape(100, -1).astype(float)):  # noqa: B008
            rival = KalmanFilter(states, values.shape[1])
            rival.H = np.ones_like(rival.H)
            for value in itertools.chain(*[values] * 10):
                rival.predict()
                rival.update(value)

        def check(ours, name, theirs):  # filterpy has no HMM: it sets the pace with as many states
            assert_close(ours[0], ours[1].filter(np.array(ours[2])).probs[-1])

        yield Case("HMM, 1,000 stream updates", row, "update", stream, {"filterpy": kalman}, check)


def cases():
    rng = np.random.default_rng(0)
    for group in (awkward, other_verbs, small_calls):
        yield from group(rng)
