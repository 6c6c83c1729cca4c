"""Explicit durations: smoothing against hmmlearn on the expanded chain, and an EM step against R's mhsmm."""

import numpy as np
from hmmlearn.hmm import GaussianHMM
from scipy.stats import poisson

import undertow as ut
from benchmarks.harness import Case, assert_close
from undertow.data import as_sequences
from undertow.learning.constraints import Constraints
from undertow.models.hmm.learning import _prepare

SMOOTH, STEP = "Semi-Markov smoothing, against the expanded chain", "Semi-Markov EM step, against mhsmm"
# States, the rivals' longest stay, rows, and the recorded seconds a row of `hsmmfit(maxit = 1)` in mhsmm 0.4.21.
SIZES = (3, 30, 1000, 2.7e-6), (6, 100, 2000, 6.8e-6)


def series(states, rate, rows):
    """The one that mhsmm was timed on."""
    rng, state, path = np.random.default_rng(0), 0, []
    while len(path) < rows:
        path += [state] * (1 + rng.poisson(rate))
        state = (state + rng.integers(1, states)) % states
    return 2.0 * np.array(path[:rows]) + rng.normal(size=rows)


def expanded(model, longest):
    """An HMM over (state, rows left)."""
    states, stays = len(model.start), model.transition
    lengths = poisson.pmf(np.arange(longest), stays.law.rate[0])
    lengths /= lengths.sum()
    rival = GaussianHMM(states * longest, implementation="scaling")
    rival.startprob_ = np.kron(model.start, lengths)
    ending = np.outer(np.eye(longest)[0], lengths)
    rival.transmat_ = np.kron(np.eye(states), np.eye(longest, k=-1)) + np.kron(stays.jump, ending)
    rival.means_, rival.covars_ = model.emission.mean.repeat(longest)[:, None], np.ones((states * longest, 1))
    return rival


def agree(ours, name, theirs):
    assert_close(ours.log_likelihood, theirs[0], 1e-7)
    assert_close(ours.probs, theirs[1].reshape(*ours.probs.shape, -1).sum(axis=2), 1e-6)


def cases_of(states, longest, rows, recorded):
    stays = ut.Durations((1 - np.eye(states)) / (states - 1), ut.Poisson(np.full(states, longest / 4)))
    model = ut.HMM(np.full(states, 1 / states), stays, ut.Gaussian(2.0 * np.arange(states), 1))
    y, rival = series(states, longest / 4, rows), expanded(model, longest)
    place = f"{states} states, stays up to {longest}", "one series"
    yield Case(SMOOTH, *place, lambda: model.smooth(y), {"hmmlearn": lambda: rival.score_samples(y[:, None])}, agree)

    learner, data = _prepare(model, as_sequences(y), None, "free", Constraints())

    @np.errstate(all="ignore")
    def step():
        """From new laws, so that their tables are made afresh. mhsmm's step leaves out the update of the stays."""
        laws = learner.enter({})
        return learner.update(laws, learner.statistics(laws, data)[1])

    yield Case(STEP, *place, step, {}, agree, {"mhsmm": recorded * rows})


def cases():
    for size in SIZES:
        yield from cases_of(*size)
