"""Fitting HMMs: from one start to the same likelihood as hmmlearn, and from data alone."""

import itertools

import numpy as np

import undertow as ut
from benchmarks.harness import Case
from benchmarks.hmm_rivals import EMISSIONS, ragged, random_hmm, stacked, to_hmmlearn

FIT, LEARN = "HMM fit to the same likelihood", "HMM learn, all starts, against one hmmlearn run"
SMALL = "HMM fit on small data"
TOL = 1e-4  # both sides stop at this gain
KINDS = {
    "categorical": ut.Categorical,
    "Gaussian": ut.Gaussian,
    "diagonal 3-D": ut.MultivariateGaussian.of(diagonal=True),
    "full 3-D": ut.MultivariateGaussian,
    "Poisson": ut.Poisson,
}


def rough(model, rng):
    """A start that a user who knows the subject might give: in the right basin, and wrong in every number."""
    law, states = model.emission, len(model.start)
    if isinstance(law, ut.Categorical):
        law = ut.Categorical(0.6 * law.probs + 0.4 / len(law.labels))
    elif isinstance(law, ut.Poisson):
        law = ut.Poisson((np.sqrt(law.rate) + rng.uniform(-0.3, 0.3, states)) ** 2)
    else:
        spread = {"sd": 1.4 * law.sd} if isinstance(law, ut.Gaussian) else {"cov": 2 * law.cov}
        law = law.replace(mean=law.mean + rng.uniform(-0.5, 0.5, law.mean.shape), **spread)
    return ut.HMM(np.full(states, 1 / states), 0.5 * np.eye(states) + 0.5 / states, law)


def no_worse(fit, name, rival):
    """The margin allows for a neighbouring optimum, of which a few hundred rows have many."""
    assert fit.converged
    assert fit.log_likelihood > rival.monitor_.history[-1] - 0.05, (fit, rival.monitor_.history[-1])


def fit_case(row, column, start, sequences, table=FIT):
    values, lengths = stacked(sequences)
    data = sequences[0] if len(sequences) == 1 else sequences
    rivals = {"hmmlearn": lambda: to_hmmlearn(start, n_iter=10_000, tol=TOL).fit(values, lengths)}
    return Case(table, row, column, lambda: start.fit(data, tol=TOL), rivals, no_worse)


def learn_case(row, column, model, kind, data):
    """hmmlearn makes its own start and stops at its default gain, a far looser one than Undertow's."""
    values, options = stacked([data])[0], {"n_iter": 10_000, "init_params": "stmcel", "random_state": 0}

    def rival():
        template = to_hmmlearn(model, **options)
        return type(template)(**template.get_params()).fit(values)

    states = len(model.start)
    return Case(LEARN, row, column, lambda: ut.HMM.learn(data, states, emission=kind), {"hmmlearn": rival}, no_worse)


def cases():
    for states, emission in itertools.product((2, 5, 12), EMISSIONS):
        rng = np.random.default_rng(states)
        model, row = random_hmm(states, emission, rng), f"{states} states, {emission}"
        values, start = model.sample(100_000, rng=rng)["observation"], rough(model, rng)
        if states < 12:
            yield fit_case(row, "500 rows", start, [values[:500]], SMALL)
        yield fit_case(row, "10,000 rows", start, [values[:10_000]])
        yield fit_case(row, "10,000 rows, ragged", start, ragged(values[:10_000], rng))
        yield learn_case(row, "10,000 rows", model, KINDS[emission], values[:10_000])
        if states < 12:
            yield fit_case(row, "100,000 rows", start, [values])
            yield learn_case(row, "100,000 rows", model, KINDS[emission], values)
