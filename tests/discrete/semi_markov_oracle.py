"""Hidden semi-Markov models, plainly: the chance of every path, and forward-backward on the expanded chain."""

from itertools import groupby, product

import numpy as np
from scipy import stats
from scipy.special import logsumexp, xlogy

import undertow as ut

LONGEST = 6000  # ages; the tests' laws have nothing to speak of beyond


@np.errstate(divide="ignore")
def log_laws(durations):
    """As (K, ages): that a stay ends at each age and that it reaches it; then the same for a first stay."""
    law, n = durations.law, np.arange(LONGEST)
    if isinstance(law, ut.Poisson):
        ends = stats.poisson.logpmf(n, law.rate[:, None])
    elif isinstance(law, ut.NegativeBinomial):
        ends = stats.nbinom.logpmf(n, law.size[:, None], (law.size / (law.size + law.mean))[:, None])
    else:
        tail, last = np.zeros(law.shape) if durations.tail is None else durations.tail, law.probs.shape[1] - 1
        beyond = np.log(law.probs[:, -1] * (1 - tail))[:, None] + xlogy(n[: LONGEST - last], tail[:, None])
        ends = np.hstack([np.log(law.probs[:, :-1]), beyond])

    def from_each(logs):
        return np.logaddexp.accumulate(logs[:, ::-1], axis=1)[:, ::-1]

    reaches = from_each(ends)
    first = reaches - logsumexp(reaches, axis=1, keepdims=True) if durations.equilibrium else ends
    laws = np.array([ends, reaches, first, from_each(first)])
    lasting = durations.jump.diagonal() == 1
    laws[::2, lasting], laws[1::2, lasting] = -np.inf, 0
    return laws


def log_densities(model, y):
    law = model.emission
    return np.nan_to_num(stats.norm.logpdf(np.asarray(y, float)[:, None], law.mean, law.sd))


@np.errstate(divide="ignore")
def enumerated(model, densities):
    """Every path, and the log of its chance together with the data."""
    laws, jump, (rows, states) = log_laws(model.transition), np.log(model.transition.jump), densities.shape
    paths, logs = np.array(list(product(range(states), repeat=rows))), []
    for path in paths.tolist():
        stays = [(state, len(list(run))) for state, run in groupby(path)]
        total = np.log(model.start[path[0]])
        for at, (state, length) in enumerate(stays):
            total += laws[2 * (at == 0) + (at == len(stays) - 1), state, length - 1]
            total += jump[stays[at - 1][0], state] if at else 0
        logs.append(total)
    return paths, logs + densities[np.arange(rows), paths].sum(axis=1)


@np.errstate(divide="ignore")
def expanded(model, densities):
    """The log-likelihood and the smoothed chances, over (state, rows left) with no limit on either."""
    rows, laws, jump = len(densities), log_laws(model.transition), np.log(model.transition.jump)
    # The last column stands for all stays that outlast the data.
    later, first = (np.c_[laws[at, :, :rows], laws[at + 1, :, rows]] for at in (0, 2))
    alphas, alpha = [], np.log(model.start)[:, None] + first
    for density in densities:
        alphas.append(alpha := alpha + density[:, None])
        entering = np.logaddexp.reduce(alpha[:, :1] + jump, axis=0)
        alpha = np.logaddexp(np.c_[alpha[:, 1:], np.full(len(jump), -np.inf)], entering[:, None] + later)
    total, beta, smoothed = logsumexp(alphas[-1]), np.zeros(alpha.shape), np.empty(densities.shape)
    for t in reversed(range(rows)):
        smoothed[t] = np.exp(alphas[t] + beta - total).sum(axis=1)
        beta = beta + densities[t][:, None]
        beta = np.c_[np.logaddexp.reduce(jump + np.logaddexp.reduce(later + beta, axis=1), axis=1), beta[:, :-1]]
    return total, smoothed


KINDS = "poisson", "negative binomial", "table", "table with a tail"


def random_model(rng, kind, states, equilibrium, apart=1.5, zeros=True):
    jump = rng.uniform(0.1, 1, (states, states)) * ~np.eye(states, dtype=bool)
    if zeros and states > 2 and rng.random() < 0.5:
        jump[0, 1] = 0
    if zeros and rng.random() < 0.25:
        jump[-1] = np.eye(states)[-1]
    probs, tail = rng.dirichlet(np.ones(rng.integers(1 if "tail" in kind else 2, 6)), states), None
    if zeros and probs.shape[1] > 2:
        probs[0, rng.integers(probs.shape[1] - 1)] = 0
    law = ut.Categorical(probs / probs.sum(axis=1, keepdims=True))
    if kind == "poisson":
        law = ut.Poisson(rng.uniform(0.2, 8, states))
    elif kind == "negative binomial":
        law = ut.NegativeBinomial(rng.uniform(0.2, 8, states), np.exp(rng.uniform(-1.5, 2, states)))
    elif "tail" in kind:
        tail = rng.uniform(0.1, 0.9, states)
    stays = ut.Durations(jump / jump.sum(axis=1, keepdims=True), law, tail, equilibrium)
    return ut.HMM(rng.dirichlet(np.ones(states)), stays, ut.Gaussian(apart * np.arange(states), 1))
