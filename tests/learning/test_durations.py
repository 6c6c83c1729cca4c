"""Fitting hidden semi-Markov models."""

import json

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose as close

import undertow as ut
from tests.discrete.semi_markov_oracle import KINDS, random_model
from undertow.data import as_sequences
from undertow.learning.constraints import Constraints
from undertow.models.hmm.learning import _prepare

SWAP = [[0, 1], [1, 0]]
STARTS = pytest.mark.parametrize(("equilibrium", "start"), [(False, "free"), (True, "free"), (True, "stationary")])


def panel(model, lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [model.sample(rows, rng=rng)["observation"] for rows in lengths]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(2))
@STARTS
@np.errstate(all="ignore")
def test_the_gradient_is_that_of_the_likelihood_and_em_climbs(kind, equilibrium, start, seed):
    rng = np.random.default_rng([seed, KINDS.index(kind), equilibrium])
    model = random_model(rng, kind, 3, equilibrium, zeros=start == "free")
    data = as_sequences(panel(model, [1, 2, 3, 5, 8] + [70] * seed))
    learner, rows = _prepare(model, data, None, start, Constraints())
    vector = learner.pack(like := learner.enter({}))

    def height(vector):
        return learner.model(learner.unpack(vector, like)).log_likelihood(data)

    total, statistics = learner.statistics(like, rows)
    close(total, height(vector))
    slopes = [(height(vector + step) - height(vector - step)) / 2e-6 for step in 1e-6 * np.eye(len(vector))]
    close(learner.gradient(like, statistics), slopes, atol=1e-6, rtol=1e-5)
    if not equilibrium:
        assert learner.statistics(learner.update(like, statistics), rows)[0] > total


@pytest.mark.parametrize("kind", KINDS)
@STARTS
def test_short_sequences_do_not_shorten_the_stays(kind, equilibrium, start):
    """Most stays are cut short, at one end or at both."""
    truth = random_model(np.random.default_rng(5), kind, 2, equilibrium, apart=4, zeros=False)
    truth = truth.replace(start=truth.stationary())
    data = truth.sample(12, draws=1500, rng=1)["observation"].reshape(-1, 12, 1)
    fit = truth.fit(list(data), start=start)
    assert fit.converged
    close(fit.model.dwell_times(), truth.dwell_times(), rtol=0.12)
    assert 0 <= fit.log_likelihood - fit.model.replace(transition=truth.transition).log_likelihood(list(data)) < 15
    close(fit.model.fit(list(data), start=start).log_likelihood, fit.log_likelihood, atol=1e-4)


def test_known_stays_give_the_censored_estimates():
    """A table with one entry is geometric, so its tail is the share of rows that repeat the one before."""
    data = {"y": np.arange(12.0) % 5, "s": list("aaabbaaaabbb")}
    fit = ut.HMM.learn(data, known="s", transition=ut.Durations.of(ut.Categorical, entries=1))
    close(fit.model.transition.tail, [5 / 7, 3 / 4], atol=1e-5)
    close(fit.standard_errors["transition.tail"], np.sqrt([5 * 2 / 7**3, 3 / 4**3]), rtol=1e-3)


@pytest.mark.parametrize("law", [ut.Poisson, ut.NegativeBinomial, ut.Categorical])
def test_learn_finds_the_states_and_orders_their_stays(law):
    jump = [[0, 0.9, 0.1], [0.3, 0, 0.7], [0.5, 0.5, 0]]
    truth = ut.HMM([1, 0, 0], ut.Durations(jump, ut.Poisson([7, 2, 4])), ut.Gaussian([0, 3, 6], 1))
    (y,) = panel(truth, [1500])
    fit = ut.HMM.learn(y, 3, emission=ut.Gaussian, transition=ut.Durations.of(law))
    assert fit.converged and fit.log_likelihood > truth.log_likelihood(y)
    close(fit.model.log_likelihood(y), fit.log_likelihood)
    close(fit.model.transition.jump, jump, atol=0.1)
    _, low, high = fit.interval(lambda model: model.dwell_times(), level=0.99)
    assert (low < truth.dwell_times()).all() and (truth.dwell_times() < high).all()
    assert np.isfinite(fit.model.log_likelihood({"y": np.zeros(200), "s": np.zeros(200)}, known="s"))


def test_learn_finds_long_stays_in_states_that_overlap():
    truth = ut.HMM([0.5, 0.5], ut.Durations(SWAP, ut.Poisson([400, 250])), ut.Gaussian([0, 0.5], 1))
    (y,) = panel(truth, [3000])
    fit = ut.HMM.learn(y, 2, emission=ut.Gaussian, transition=ut.Durations.of(ut.Poisson))
    assert fit.log_likelihood > truth.fit(y).log_likelihood - 1e-3


def test_bic_compares_with_a_single_state():
    y = np.random.default_rng(0).normal(size=200)
    fit = ut.HMM.learn(y, [1, 2], emission=ut.Gaussian, transition=ut.Durations.of(ut.Poisson))
    assert (fit.free_parameters, fit.model.dwell_times().tolist()) == (2, [np.inf])


def test_constraints_name_the_jumps_and_the_law():
    jump = [[0, 0.5, 0.5], [1, 0, 0], [0, 0, 1]]
    model = ut.HMM([1, 0, 0], ut.Durations(jump, ut.NegativeBinomial([3, 5, 7], 2)), ut.Gaussian([0, 3, 6], 1))
    data = panel(model, [40] * 40)
    stays = model.fit(data, tied="size", fixed="jump").model.transition
    assert stays.jump.tolist() == jump and stays.law.size[0] == stays.law.size[1] != 2 and stays.law.mean[2] == 7
    assert model.fit(data, fixed="transition").model.transition.law.mean.tolist() == [3, 5, 7]


def test_partitions_give_the_same_fit(tmp_path):
    model = random_model(np.random.default_rng(0), "negative binomial", 2, True, apart=3, zeros=False)
    data = panel(model, [5, 9, 300, 20])
    for at, y in enumerate(data):
        pd.DataFrame({"id": at, "y": y}).to_parquet(tmp_path / f"{at}.parquet")
    parts = ut.Partitions(tmp_path, by="id")
    close(model.fit(parts).log_likelihood, model.fit(data).log_likelihood, atol=1e-5)


def test_emissions_take_covariates_as_in_a_markov_chain():
    law = {"y": ut.Poisson(ut.Linear([0, 2], [[0.5], [-0.3]], "x"))}
    plain, x = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], law), np.linspace(-1, 1, 300)
    data = {"x": x, "y": plain.sample(300, inputs={"x": x}, rng=0)["y"]}
    fit = plain.replace(transition=ut.Durations(SWAP, ut.NegativeBinomial([2, 2], 1))).fit(data, fixed="size")
    expected = plain.fit(data)
    close(fit.log_likelihood, expected.log_likelihood, atol=1e-5)
    ours, theirs = (each.model.forecast(data, 3, inputs={"x": x[:3]})["y"].mean for each in (fit, expected))
    close(ours, theirs, 1e-3)


def test_the_picture_and_the_summary_show_the_lengths_of_stays():
    stays = ut.Durations(SWAP, ut.Categorical([[0.2, 0.8], [0.5, 0.5]]), tail=[0.5, 0])
    model = ut.HMM([1, 0], stays, ut.Poisson([1, 5]))
    lengths = model.plot("transitions").figure.axes[1]
    close([line.get_ydata()[:3] for line in lengths.lines], [[0.2, 0.4, 0.2], [0.5, 0.5, 0]])
    assert "2 or more" in repr(model)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": "x"}, "Durations cannot take covariates"),
        ({"covariates": {"start": "x"}}, "start cannot be combined with Durations"),
        ({"groups": 2}, "Groups cannot be combined with Durations"),
        ({"emission": {"y": ut.Durations}}, "only as an HMM's transition"),
    ],
)
def test_other_features_are_refused_by_name(options, message):
    data = ut.Sequences({"y": np.arange(20.0) % 7, "x": np.arange(20.0) % 3, "id": np.arange(20) // 5}, by="id")
    with pytest.raises(ut.UndertowError, match=message):
        ut.HMM.learn(data, 2, transition=ut.Durations, **options)


@pytest.fixture(scope="module")
def muskox(shared):
    cases = json.loads((shared / "studies/references.json").read_text())["muskox"]["cases"]
    return pd.read_csv(shared / "studies/muskox.csv")["step"], {case["name"]: case for case in cases}


@pytest.mark.parametrize(
    ("name", "law"), [("lama_negative_binomial", ut.NegativeBinomial), ("poisson_fit", ut.Poisson)]
)
def test_muskox_fits(muskox, name, law):
    steps, case = muskox[0][:1000], muskox[1][name]
    fit = ut.HMM.learn(steps, 3, emission=ut.Gamma, transition=ut.Durations.of(law), start="stationary")
    found, model = case["published"] or case["reproduced"], fit.model
    assert fit.converged
    # The published negative binomial fit has a geometric tail, which moves the fourth decimal.
    close(fit.log_likelihood, case["reproduced"].get("best_loglik") or found["loglik"], atol=3e-4, rtol=0)
    ours = [model.emission.mean, model.emission.sd, model.dwell_times() - 1]
    close(ours, [found["mean"], found["sd"], found["dwell"]], rtol=1e-3)
    close(model.transition.jump, found["jump"], atol=2e-3)


def test_muskox_at_given_parameters(muskox):
    steps, cases = muskox
    given, found = cases["fixed_parameters"]["parameters"], cases["fixed_parameters"]["reproduced"]
    stays = ut.Durations(given["jump"], ut.Poisson(given["dwell"]))
    model = ut.HMM(np.ones(3) / 3, stays, ut.Gamma(given["mean"], given["sd"]))
    smoothed = model.smooth(steps)
    close(
        [smoothed.log_likelihood, model.log_likelihood(steps[:1000])],
        [found["loglik"], found["loglik_first_1000"]],
        1e-9,
    )
    close(smoothed.probs.sum(axis=0), found["smoothed_column_sums"], 1e-8)
    close(smoothed.probs[[0, -1]], [found["smoothed_first_row"], found["smoothed_last_row"]], atol=1e-6)

    given, found = cases["lama_negative_binomial"]["published"], cases["lama_negative_binomial"]["reproduced"]
    law = ut.NegativeBinomial(given["dwell"], np.minimum(1 / np.array(given["dispersion"]), 1e8))
    model = model.replace(transition=ut.Durations(given["jump"], law), emission=ut.Gamma(given["mean"], given["sd"]))
    close(model.log_likelihood(steps[:1000]), found["loglik_uniform_fresh_start"], 1e-7)
    model = model.replace(start=model.stationary(), transition=model.transition.replace(equilibrium=True))
    close(model.log_likelihood(steps[:1000]), found["loglik_without_geometric_tail"], 1e-7)
