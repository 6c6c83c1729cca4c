"""Mixtures of HMMs, against enumeration and against the HMMs of their groups."""

import pickle
from itertools import product

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.sparse import csr_array
from scipy.stats import norm

import undertow as ut

STEADY = ut.HMM([0.7, 0.3], [[0.95, 0.05], [0.1, 0.9]], {"y": ut.Gaussian([0, 3], [1, 1])})
RESTLESS = ut.HMM([0.4, 0.6], [[0.4, 0.6], [0.5, 0.5]], {"y": ut.Gaussian([-1, 5], [0.7, 1])})
PEOPLE = ut.MixtureHMM([0.7, 0.3], [STEADY, RESTLESS], ["steady", "restless"])


def random_mixture(rng, groups, states):
    def chances(*shape):
        return rng.dirichlet(np.ones(shape[-1]), shape[:-1])

    def hmm():
        y, c = ut.Gaussian(rng.normal(size=states), rng.uniform(0.5, 2, states)), ut.Categorical(chances(states, 3))
        return ut.HMM(chances(states), chances(states, states), {"y": y, "c": c})

    return ut.MixtureHMM(chances(groups), [hmm() for _ in range(groups)])


def enumerated(shares, hmms, y, c, known=None):
    """The joint probability of the data with each group and path, as (G, K, K, ...)."""
    states = len(hmms[0].start)
    joint = np.zeros((len(hmms), *[states] * len(y)))
    for (group, hmm), path in product(enumerate(hmms), product(range(states), repeat=len(y))):
        chance = shares[group] * hmm.start[path[0]] * hmm.transition[path[:-1], path[1:]].prod()
        for t, state in enumerate(path):
            if y[t] is not None:
                chance *= norm.pdf(y[t], hmm.emission["y"].mean[state], hmm.emission["y"].sd[state])
            chance *= 1 if c[t] is None else hmm.emission["c"].probs[state, c[t]]
            chance *= known is None or known[t] in (None, state)
        joint[group, *path] = chance
    return joint


def marginal(joint, *axes):
    return joint.sum(axis=tuple(set(range(joint.ndim)) - set(axes))) / joint.sum()


def people(count=80, steps=20, seed=0):
    table = pd.DataFrame(PEOPLE.sample(steps, draws=count, rng=seed).columns())
    return table.rename(columns={"sequence": "id"})


@pytest.mark.parametrize(("seed", "groups", "states"), [(0, 2, 2), (1, 3, 2), (2, 2, 3), (3, 1, 2), (4, 3, 1)])
def test_every_verb_equals_enumeration(seed, groups, states):
    rng = np.random.default_rng(seed)
    model = random_mixture(rng, groups, states)
    y, c = [0.3, None, *rng.normal(size=2)], [*rng.integers(3, size=3).tolist(), None]
    data, joint = {"y": y, "c": c}, enumerated(model.shares, model.hmms, y, c)
    assert_allclose(model.log_likelihood(data), np.log(joint.sum()))
    assert_allclose(model.membership(data)["group"].probs, [marginal(joint, 0)])
    smoothed, path = model.smooth(data, joint=True), model.decode(data)
    assert_allclose(smoothed.probs, [marginal(joint, t + 1) for t in range(4)])
    assert_allclose(smoothed.joint("state").probs[2], marginal(joint, 0, 2, 3))
    best = np.unravel_index(joint.argmax(), joint.shape)
    assert [path["group"][0], *path["state"]] == list(best)
    early = enumerated(model.shares, model.hmms, y[:3], c[:3])
    assert_allclose(model.filter(data)["group"].probs[2], marginal(early, 0))
    assert_allclose(model.log_likelihood(data, per_row=True)[3], np.log(joint.sum() / early.sum()))
    ahead = marginal(enumerated(model.shares, model.hmms, [*y[:3], None], [*c[:3], None]), 0, 4)
    mean = np.vdot(ahead, [hmm.emission["y"].mean for hmm in model.hmms])
    assert_allclose(model.predict(data)["y"].mean[3], mean)
    assert_allclose(model.forecast({"y": y[:3], "c": c[:3]}, 1)["y"].mean[0], mean)

    known = [None, states - 1, None, 0]
    given = marginal(enumerated(model.shares, model.hmms, y, c, known), 0)
    assert_allclose(model.membership(data | {"k": known}, known="k")["group"].probs, [given])
    stream = model.stream(known="k")
    answers = [stream.update({"y": y[t], "c": c[t], "k": known[t]}) for t in range(4)]
    assert_allclose(answers[-1]["group"].probs, [given])


@pytest.mark.parametrize(
    "emission",
    [
        lambda shift: ut.Gamma([1 + shift, 4], [1, 2]),
        lambda shift: ut.Mixture([[0.3, 0.7]] * 2, ut.Gaussian([[0, 1], [2, 3 + shift]], np.ones((2, 2)))),
        lambda shift: ut.Regression([0, 1], [[0.5, shift], [-0.5, 0]], [1, 2], inputs="x", lags=1),
    ],
)
def test_it_is_the_sum_over_its_hmms(emission):
    rng = np.random.default_rng(0)
    moves = [ut.Logit([[0, -1], [-2, 0]], [[[0], [slope]], [[1], [0]]], "x") for slope in (1, -2)]
    hmms = [ut.HMM([0.5, 0.5], each, {"y": emission(shift)}) for shift, each in enumerate(moves)]
    data = [{"y": rng.gamma(2, size=rows), "x": rng.normal(size=rows)} for rows in (1, 30, 12, 9, 40)]
    model = ut.MixtureHMM([0.2, 0.8], hmms)
    joint = np.exp([hmm.log_likelihood(data, per_sequence=True) for hmm in hmms]).T * model.shares
    assert_allclose(model.membership(data)["group"].probs, joint / joint.sum(axis=1, keepdims=True))
    fit = model.fit(data, max_iter=8)
    assert fit.log_likelihood > np.log(joint.sum(axis=1)).sum() + 1
    assert_allclose(fit.model.log_likelihood(data), fit.log_likelihood)
    assert "group 1" in fit.summary(standard_errors=False)


def test_learn_finds_the_groups_and_their_number(tmp_path):
    table = people()
    data = ut.Sequences(table[["id", "y"]], by="id")
    fit = ut.HMM.learn(data, 2, groups=range(1, 4), checkpoint=tmp_path / "run.json")
    assert list(fit.candidates) == [(2, 1), (2, 2), (2, 3)]
    assert len(list(tmp_path.glob("run-2-?.json"))) == 3
    assert_allclose(fit.candidates[2, 1].bic, ut.HMM.learn(data, 2).bic, atol=1e-3)
    assert fit.log_likelihood > PEOPLE.log_likelihood(data)
    assert fit.free_parameters == 1 + 2 * (1 + 2 + 4)
    for found, true in zip(fit.model.hmms, PEOPLE.hmms, strict=True):  # the largest first, with its states in order
        assert_allclose(found.emission.mean, true.emission["y"].mean, atol=0.2)
        assert_allclose(found.transition, true.transition, atol=0.1)
    members = fit.model.membership(data).columns()
    assert list(members) == ["id", "group=0", "group=1"]
    assert ((members["group=1"] > 0.5) == (table.groupby("id").group.first() == "restless")).all()
    assert_allclose(fit.model.log_likelihood(data), fit.log_likelihood)
    share = fit.model.shares[0]
    assert_allclose(fit.standard_errors["shares"], np.sqrt(share * (1 - share) / 80), rtol=0.02)
    assert "states  groups" in fit.summary()
    assert "transition[1, 0, 1]" in pickle.loads(pickle.dumps(fit)).parameters


def test_a_stationary_start():
    data = ut.Sequences(people()[["id", "y"]], by="id")
    fit = PEOPLE.fit(data, start="stationary", tol=1e-9)
    for at, hmm in enumerate(fit.model.hmms):
        assert_allclose(hmm.start, hmm.stationary())
        for step in (-1e-3, 1e-3):
            near, hmms = (
                hmm.replace(transition=hmm.transition + np.array([[step, -step], [0, 0]])),
                list(fit.model.hmms),
            )
            hmms[at] = near.replace(start=near.stationary())
            assert fit.model.replace(hmms=hmms).log_likelihood(data) < fit.log_likelihood


def test_constraints_and_known_states():
    table = people()
    data = ut.Sequences(table[["id", "y"]], by="id")
    first, second = PEOPLE.fit(data, fixed="shares", tied={"mean": [[1, 0], [0, 0]], "sd": [[1, 2], [0, 2]]}).model.hmms
    assert first.emission["y"].sd[1] == second.emission["y"].sd[1] != 1
    table["seen"] = np.where(table.index % 4, None, np.where(table.state, "awake", "sleeping"))
    fit = ut.HMM.learn(ut.Sequences(table[["id", "y", "seen"]], by="id"), groups=2, known="seen")
    assert_allclose([hmm.emission.mean for hmm in fit.model.hmms], [[3, 0], [5, -1]], atol=0.2)


def test_weights_equal_repeated_sequences():
    data, weights = ut.Sequences(people(40)[["id", "y"]], by="id"), np.arange(40) % 4
    ours = ut.HMM.learn(ut.Sequences(data, weight=weights), 2, groups=2)
    theirs = ut.HMM.learn(data.select(np.repeat(np.arange(40), weights)), 2, groups=2)
    assert_allclose(ours.bic, theirs.bic, atol=1e-3)
    assert_allclose(ours.covariance.diagonal(), theirs.covariance.diagonal(), rtol=0.01)
    assert ours.summary().parts[1].rows == theirs.summary().parts[1].rows


def test_partitions(tmp_path):
    table = people(30)[["id", "y"]]
    table[:300].to_parquet(tmp_path / "0.parquet")
    table[300:].to_parquet(tmp_path / "1.parquet")
    parts, whole = ut.Partitions(tmp_path, by="id"), ut.Sequences(table, by="id")
    assert_allclose(ut.HMM.learn(parts, 2, groups=2).bic, PEOPLE.fit(whole).bic, atol=1e-3)
    members = np.concatenate([part["group"].probs for part in PEOPLE.membership(parts)])
    assert_allclose(members, PEOPLE.membership(whole)["group"].probs)


def test_a_column_named_group_stays_data():
    hmms = [hmm.replace(emission={"group": hmm.emission["y"]}) for hmm in PEOPLE.hmms]
    found = ut.MixtureHMM(PEOPLE.shares, hmms).membership({"group": [0.0, 3.0]})
    assert_allclose(found["group_"].probs, PEOPLE.membership({"y": [0.0, 3.0]})["group"].probs)


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (STEADY.replace(labels=["a", "b"]), r"hmms\[1\] has the states \('a', 'b'\)"),
        (STEADY.replace(emission={"z": STEADY.emission["y"]}), "reads other columns"),
        (STEADY.replace(emission={"y": ut.Poisson([1, 2])}), "'y' is a Gaussian in one and a Poisson in another"),
        (None, "an HMM for each group"),
    ],
)
def test_hmms_that_differ_in_form_are_refused(other, message):
    with pytest.raises(ut.UndertowError, match=message):
        ut.MixtureHMM([0.5, 0.5], [STEADY, other])


def test_bad_counts_are_refused():
    with pytest.raises(ut.UndertowError, match=r"shares must have shape \(1,\)"):
        ut.MixtureHMM([0.5, 0.5], [STEADY])
    with pytest.raises(ut.UndertowError, match=r"more groups \(2\) than sequences \(1\)"):
        ut.HMM.learn(np.arange(20.0), 2, groups=2)
    with pytest.raises(ut.UndertowError, match="groups must be"):
        ut.HMM.learn(np.arange(20.0), 2, groups=0)


def test_careers(shared):
    data = ut.Sequences.from_wide(ut.read_table(shared / "data/mvad.csv"), slice("Sep.93", "Jun.99"), by="id")
    assert ut.HMM.learn(data, 4, groups=2).log_likelihood == pytest.approx(-11243.348, abs=0.01)


def with_covariates(count=150):
    """Men, and the old, are more often restless. The covariates are given on first rows only."""
    rng, parts = np.random.default_rng(0), []
    truth = PEOPLE.replace(shares=ut.Linear([0, -2], [[0, 0], [1.5, 1]], ["sex[m vs f]", "age"]))
    for at in range(count):
        given = {"sex": rng.choice(["f", "m"]), "age": rng.normal()}
        hmm = truth.hmms[rng.choice(2, p=truth.shares_at(given))]
        first = {name: [value] + [None] * 11 for name, value in given.items()}
        parts.append(pd.DataFrame({"id": at, "y": hmm.sample(12, rng=rng)["y"], "w": 1 + at % 3} | first))
    return truth, pd.concat(parts, ignore_index=True)


def test_covariates_on_membership(tmp_path):
    from sklearn.linear_model import LogisticRegression

    truth, table = with_covariates()
    data, firsts = ut.Sequences(table, by="id", weight="w"), table.groupby("id").first()
    x = np.column_stack([firsts.sex == "m", firsts.age]).astype(float)
    joint = np.exp([hmm.log_likelihood(data, per_sequence=True) for hmm in truth.hmms]).T
    joint[:, 1] *= np.exp(-2 + x @ [1.5, 1])
    assert_allclose(truth.membership(data)["group"].probs, joint / joint.sum(axis=1, keepdims=True))

    fit = ut.HMM.learn(data, 2, groups=[1, 2], covariates={"group": ["sex", "age"]}, tol=1e-9)
    model, members = fit.model, fit.model.membership(data)["group"].probs
    assert fit.log_likelihood > truth.log_likelihood(data)
    assert fit.free_parameters == 3 + 2 * 7
    # At the maximum, the coefficients are those of a logistic regression on the posterior memberships.
    weights = (members.T * firsts.w.to_numpy()).ravel()
    plain = LogisticRegression(C=1e12, tol=1e-10).fit(np.vstack([x, x]), np.repeat([0, 1], len(x)), weights)
    assert_allclose(model.shares.coefficients, [[0, 0], plain.coef_[0]], atol=1e-3)
    assert_allclose(model.shares_at({"sex": "m", "age": [0, 1]}), plain.predict_proba([[1, 0], [1, 1]]), atol=1e-3)
    assert "sex[m vs f]" in fit.summary()
    assert "age" in repr(model)
    assert_allclose(model.forecast(data, 2)["group"].probs[::2], members)  # which needs no inputs
    model.save(tmp_path / "model.json")
    assert_allclose(ut.load(tmp_path / "model.json").log_likelihood(data), fit.log_likelihood)
    with pytest.raises(ut.UndertowError, match="so give groups=2"):
        ut.HMM.learn(data, 2, covariates={"group": "age"})


def test_covariates_everywhere_at_once():
    _, table = with_covariates(60)
    table = table.assign(x=np.random.default_rng(1).normal(size=len(table)), seen=table.y > 1)
    data = ut.Sequences(table.drop(columns="w"), by="id")
    covariates = {"group": "sex", "start": "age", "transition": "x", "y.mean": "x", "seen": "x"}
    fit = ut.HMM.learn(data, 2, groups=2, covariates=covariates, starts=2, max_iter=30)
    model = fit.model
    prior = model.shares_at({"sex": table.groupby("id").sex.first().tolist()})
    joint = np.exp([hmm.log_likelihood(data, per_sequence=True) for hmm in model.hmms]).T * prior
    assert_allclose(np.log(joint.sum(axis=1)).sum(), fit.log_likelihood)  # after the states and groups were sorted
    assert "group 1" in fit.summary(standard_errors=False)


def test_transitions_that_cannot_have_groups_say_so():
    with pytest.raises(ut.UndertowError, match="Groups cannot be combined with Sparse"):
        ut.MixtureHMM([1], [STEADY.replace(transition=csr_array(STEADY.transition))])
    with pytest.raises(ut.UndertowError, match="Groups cannot be combined with Durations"):
        ut.HMM.learn(ut.Sequences(people(5)[["id", "y"]], by="id"), 2, groups=2, transition=ut.Durations.of(ut.Poisson))


@pytest.mark.parametrize(("rows", "inputs"), [(1, 1), (37, 3)])
def test_the_compiled_logit_equals_its_formula(rows, inputs):
    rng = np.random.default_rng(rows)
    intercept = np.where(np.eye(2, 3), -np.inf, rng.normal(size=(2, 3)))
    law = ut.Categorical(ut.Linear(intercept, rng.normal(size=(2, 3, inputs)), list("abc")[:inputs]))
    design, weights = np.vstack([np.ones(rows), rng.normal(size=(inputs, rows))]), rng.random((2, 3, rows))
    odds = np.exp(intercept[..., None] + law.coefficients @ design[1:])
    chances = odds / odds.sum(axis=1, keepdims=True)
    expected = chances * weights.sum(axis=1, keepdims=True)
    found = law.statistics(design, weights.reshape(6, -1)).reshape(2, 3, inputs + 2, inputs + 2)
    assert_allclose(found[..., :-1, -1], (weights - expected) @ design.T)
    assert_allclose(found[..., :-1, :-1], np.einsum("skt,it,jt->skij", expected * (1 - chances), design, design))


def test_tables_that_are_mostly_zeros():
    ring = np.roll(np.eye(300), 1, axis=1)
    law = ut.Gaussian(np.arange(300.0), 2)
    hmms = [ut.HMM(np.full(300, 1 / 300), (1 - move) * np.eye(300) + move * ring, law) for move in (0.1, 0.8)]
    assert hmms[0]._transition is not None  # alone, each runs as a sparse chain
    data = np.arange(6.0)
    joint = np.exp([hmm.log_likelihood(data) for hmm in hmms])
    assert_allclose(ut.MixtureHMM([0.5, 0.5], hmms).membership(data)["group"].probs, [joint / joint.sum()])
