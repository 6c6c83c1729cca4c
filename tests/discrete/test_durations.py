"""Inference with explicit durations, against enumeration and the expanded chain."""

import numpy as np
import pytest
from scipy import stats
from scipy.special import logsumexp

import undertow as ut
from tests.discrete.semi_markov_oracle import KINDS, enumerated, expanded, log_densities, random_model

SWAP = [[0, 1], [1, 0]]
close = np.testing.assert_allclose
every_law = pytest.mark.parametrize("kind", KINDS)
every_start = pytest.mark.parametrize("equilibrium", [False, True])


def chances(model, y):
    """Of every path, given the data."""
    paths, logs = enumerated(model, log_densities(model, y))
    return np.eye(len(model.start))[paths], np.exp(logs - logsumexp(logs)), logs


@every_law
@every_start
@pytest.mark.parametrize("seed", range(3))
def test_every_verb_equals_enumeration(kind, equilibrium, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind), equilibrium])
    states, rows = [(2, 7), (3, 5), (5, 3)][seed]
    model, y = random_model(rng, kind, states, equilibrium), rng.normal(1, 2, rows)
    y[rng.integers(rows)] = np.nan
    paths, weights, logs = chances(model, y)
    close(model.log_likelihood(y), logsumexp(logs), 1e-12)
    smoothed = model.smooth(y, joint=True)
    close(smoothed.probs, np.tensordot(weights, paths, 1), atol=1e-12)
    pairs = np.einsum("p,pti,ptj->tij", weights, paths[:, :-1], paths[:, 1:])
    close(smoothed.joint("state").probs[1:], pairs, atol=1e-12)
    best = model.decode(y)
    close([best.log_probability, logs[np.ravel_multi_index(best.states, [states] * rows)]], logs.max(), 1e-12)
    filtered, predicted, scores = model.filter(y), model.predict(y), model.log_likelihood(y, per_row=True)
    for t in range(rows):
        paths, weights, logs = chances(model, y[: t + 1])
        close(filtered.probs[t], weights @ paths[:, t], atol=1e-12)
        close(scores[: t + 1].sum(), logsumexp(logs), atol=1e-11)
        paths, weights, _ = chances(model, [*y[:t], np.nan])
        close(predicted["state"].probs[t], weights @ paths[:, t], atol=1e-12)
    paths, weights, _ = chances(model, [*y[:-2], np.nan, np.nan])
    ahead = model.forecast(y[:-2], 2)
    close(ahead["state"].probs, np.tensordot(weights, paths, 1)[-2:], atol=1e-12)
    close(ahead["observation"].mean.ravel(), ahead["state"].probs @ model.emission.mean, atol=1e-12)


@every_law
@every_start
def test_draws_follow_the_chances_of_whole_paths(kind, equilibrium):
    rng = np.random.default_rng([KINDS.index(kind), equilibrium])
    model, y, draws = random_model(rng, kind, 3, equilibrium), [0.5, 2, 1, 2], 20_000

    def agree(sample, weights):
        states = np.reshape(sample["state"], (draws, -1))
        counts = np.bincount(np.ravel_multi_index(states.T, [3] * states.shape[1]), minlength=len(weights))
        assert (np.abs(counts - draws * weights) <= 5 * np.sqrt(draws * weights) + 2 * (weights > 0)).all()

    agree(model.sample(given=y, draws=draws, rng=0), chances(model, y)[1])
    agree(model.sample(4, draws=draws, rng=0), chances(model, [np.nan] * 4)[1])
    futures = chances(model, [*y[:2], np.nan, np.nan])[1].reshape(9, 9).sum(axis=0)
    agree(model.sample(2, given=y[:2], draws=draws, rng=0), futures)


@every_law
@every_start
@pytest.mark.parametrize("apart", [0.3, 3, 60])
def test_long_data_that_defy_the_law_equal_the_expanded_chain(kind, equilibrium, apart):
    rng = np.random.default_rng([KINDS.index(kind), equilibrium, int(apart)])
    model = random_model(rng, kind, states := int(rng.choice([2, 3, 9])), equilibrium, apart)
    y = apart * np.repeat(rng.integers(states, size=6), [150, 1, 3, 40, 20, 6]) + rng.normal(size=220)
    y[160:180] = np.nan
    total, smoothed = expanded(model, log_densities(model, y))
    found = model.smooth(y)
    close(found.log_likelihood, total, 1e-12)
    close(found.probs, smoothed, atol=1e-8)


@pytest.mark.parametrize("law", [ut.Poisson([3, 3]), ut.Poisson([2000, 0.5]), ut.NegativeBinomial([1e9, 2], 0.01)])
def test_no_stay_is_impossible(law):
    model = ut.HMM([1, 0], ut.Durations(SWAP, law), {"y": ut.Gaussian([0, 0], 1)})
    states = np.repeat([0, 1, 0, 1], [3000, 2, 1, 1])
    frozen = stats.poisson(law.rate) if isinstance(law, ut.Poisson) else stats.nbinom(0.01, 0.01 / (0.01 + law.mean))
    expected = frozen.logpmf([2999, 1]).sum() + frozen.logpmf(0)[0]
    close(model.log_likelihood({"y": np.full(3004, np.nan), "s": states}, known="s"), expected, 1e-11)


def test_simulated_stays_have_no_cap():
    stays = ut.Durations(SWAP, ut.Poisson([20_000, 5000]))
    states = ut.HMM([1, 0], stays, ut.Gaussian([0, 1], 1)).sample(60_000, rng=0)["state"]
    close(np.flatnonzero(np.diff(states)), [20_000, 25_000, 45_000, 50_000], atol=1000)


def test_a_stay_far_in_a_heavy_tail_keeps_its_survival():
    stays = ut.Durations(SWAP, ut.NegativeBinomial([1e6, 4], [0.05, 0.5]))
    rows = np.array([0, 1, 10, 5000])[:, None]
    laws = stats.nbinom(stays.law.size, stays.law.size / (stays.law.size + stays.law.mean))
    close(stays.survival(rows[:, 0]), laws.sf(rows - 1), 1e-10)
    close(stays.probs(rows[:, 0]), laws.pmf(rows - 1), 1e-10)


def test_an_outlier_leaves_the_rows_around_it_exact():
    model = ut.HMM([0.5, 0.5], ut.Durations(SWAP, ut.Poisson([3, 5])), {"y": ut.Gaussian([0, 1], [1, 2])})
    y = np.random.default_rng(0).normal(size=40)
    spike = np.arange(40) == 20
    known = model.smooth({"y": np.where(spike, np.nan, y), "s": np.where(spike, 1, np.nan)}, known="s")
    close(model.smooth({"y": np.where(spike, 1e100, y)}).probs, known.probs, atol=1e-12)


def test_geometric_stays_are_a_markov_chain_on_a_long_panel():
    jump, stay = np.array([[0, 0.3, 0.7], [0.5, 0, 0.5], [1, 0, 0]]), np.array([0.9, 0.5, 0.8])
    plain = ut.HMM([0.2, 0.3, 0.5], np.diag(stay) + (1 - stay)[:, None] * jump, ut.Gaussian([0, 1, 3], 1))
    panel = [plain.sample(rows, rng=rows)["observation"] for rows in (1, 20_000, 2, 17_000, 50)]
    for stays in (
        ut.Durations(jump, ut.NegativeBinomial(stay / (1 - stay), 1), equilibrium=True),
        ut.Durations(jump, ut.Categorical([[1]] * 3), tail=stay),
    ):
        model = plain.replace(transition=stays)
        close(model.log_likelihood(panel, per_sequence=True), plain.log_likelihood(panel, per_sequence=True), 1e-11)
        close(model.smooth(panel).probs, plain.smooth(panel).probs, atol=1e-10)
        close(model.residuals(panel[-1])["observation"], plain.residuals(panel[-1])["observation"], atol=1e-9)
        assert (model.decode(panel).states == plain.decode(panel).states).all()
        close([model.stationary(), model.dwell_times()], [plain.stationary(), plain.dwell_times()])


@every_law
def test_a_stationary_start_in_equilibrium_never_changes(kind):
    model = random_model(np.random.default_rng(1), kind, 3, True, zeros=False)
    model = model.replace(start=model.stationary())
    close(model.filter(np.full(200, np.nan)).probs, np.tile(model.start, (200, 1)), 1e-11)


@every_law
@every_start
def test_a_stream_equals_the_batch(kind, equilibrium):
    model = random_model(np.random.default_rng(2), kind, 3, equilibrium, zeros=False)
    y, stream = model.sample(90, rng=0)["observation"], model.stream(lag=2)
    answers = [stream.update(value) for value in y]
    close(stream.log_likelihood, model.log_likelihood(y), 1e-12)
    for t in (2, 50, 89):
        close(np.ravel(answers[t].probs), model.smooth(y[: t + 1]).probs[-3], atol=1e-12)


def test_a_table_without_a_tail_names_the_row_that_outlasts_it():
    stays = ut.Durations(SWAP, ut.Categorical([[0, 0.5, 0.5], [1, 0, 0]]))
    model = ut.HMM([1, 0], stays, ut.Categorical(np.eye(2)))
    panel = [[0, 0, 1], [0, 0, 0, 0, 1]]
    assert model.log_likelihood(panel, per_sequence=True).tolist() == [np.log(0.5), -np.inf]
    for verb in (model.smooth, model.filter, model.decode, model.fit):
        with pytest.raises(ut.ImpossibleEvidence, match="sequence 1, row 3"):
            verb(panel)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([[0.5, 0.5], [1, 0]], ut.Poisson([1, 2])), "since the law says how long"),
        (([0.5, 0.5], ut.Poisson([1, 2])), "shape"),
        ((SWAP, ut.Poisson([1, 2, 3])), "each of the 2 states"),
        ((SWAP, ut.Gaussian([1, 2], 1)), "must be a Poisson"),
        ((SWAP, ut.Poisson(ut.Linear([0, 0], [[1], [1]], "x"))), "cannot take covariates"),
        ((SWAP, [1, 2]), "must be a Poisson"),
        ((SWAP, ut.Poisson([1, 2]), 0.5), "tail of its own"),
        ((SWAP, ut.Categorical(SWAP), 1), "below 1"),
        ((SWAP, ut.Categorical(SWAP), [0.1] * 3), "each of the 2 states"),
        ((SWAP, ut.Categorical(SWAP, labels=[2, 5])), "Leave out its labels"),
        ((SWAP, ut.Poisson([1, 2]), None, "yes"), "equilibrium"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(ut.UndertowError, match=message):
        ut.Durations(*arguments)
