"""Mixtures of HMMs and weighted sequences. hmmlearn has neither, so it gets a block-diagonal chain, or copies."""

from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import block_diag

import undertow as ut
from benchmarks.hmm_rivals import random_hmm
from benchmarks.suites.hmm_fit import TOL, fit_case, rough

TABLE = "Groups and weights, fit to the same likelihood"
SEQUENCES, ROWS = 400, 50


def as_one_chain(mixture):
    hmms = mixture.hmms
    start = np.concatenate([share * hmm.start for share, hmm in zip(mixture.shares, hmms, strict=True)])
    mean, sd = (np.concatenate([getattr(hmm.emission, name) for hmm in hmms]) for name in ("mean", "sd"))
    return ut.HMM(start, block_diag(*(hmm.transition for hmm in hmms)), ut.Gaussian(mean, sd))


def cases():
    for groups, states in ((2, 2), (2, 4), (4, 4)):
        rng, shares = np.random.default_rng(states), np.full(groups, 1 / groups)
        truth = ut.MixtureHMM(shares, [random_hmm(states, "Gaussian", rng) for _ in range(groups)])
        data = list(truth.sample(ROWS, draws=SEQUENCES, rng=rng)["observation"].reshape(SEQUENCES, ROWS))
        start = truth.replace(hmms=[rough(hmm, rng) for hmm in truth.hmms])
        case = fit_case(f"{groups} groups of {states} states", "20,000 rows", as_one_chain(start), data, TABLE)
        yield replace(case, ours=partial(start.fit, data, tol=TOL))
    truth, weights = truth.hmms[0], rng.integers(1, 4, SEQUENCES)
    data, start = (
        truth.sample(ROWS, draws=SEQUENCES, rng=rng)["observation"].reshape(SEQUENCES, ROWS),
        rough(truth, rng),
    )
    case = fit_case("4 states, weights from 1 to 3", "20,000 rows", start, list(data.repeat(weights, axis=0)), TABLE)
    yield replace(case, ours=lambda: start.fit(ut.Sequences(list(data), weight=weights), tol=TOL))
