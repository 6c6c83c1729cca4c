"""The search for the best optimum, and what it reports about itself."""

import itertools

import numpy as np
import pandas as pd
import pytest
from pytest import approx

import undertow as ut
from undertow.data import Index
from undertow.learning import Learner, Local, maximise
from undertow.models.network.learning.classes import best_partitions

MIXTURE = {"group": [], "s": ["group", "s[t-1]"], "seen": ["group", "s"]}


def careers(labels, count, length, rng):
    """(count, length) labels that mostly stay as they are."""
    moves = 0.8 * np.eye(labels) + 0.2 * rng.dirichlet(np.full(labels, 0.5), labels)
    chain = ut.HMM(np.full(labels, 1 / labels), moves, ut.Categorical(np.eye(labels)))
    return chain.sample(length, draws=count, rng=rng)["observation"].reshape(count, length)


def owned(paths, classes):
    """The model in which each state emits only its own class of labels, by counting."""
    data = [{"s": np.take(classes, path), "y": path} for path in paths]
    return ut.HMM.learn(data, known="s", emission=ut.Categorical, starts=1).model


def test_the_best_classes_of_labels_are_those_of_enumeration():
    paths = careers(5, 60, 20, np.random.default_rng(0))
    partitions = [(0, *rest) for rest in itertools.product(range(2), repeat=4) if any(rest)]
    scores = {classes: owned(paths, classes).log_likelihood(list(paths)) for classes in partitions}
    rows = np.ones(paths.size, bool)
    found = best_partitions(paths.ravel(), Index.of_lengths([20] * 60), rows, 2, np.random.default_rng(0))
    assert [tuple(classes ^ classes[0]) for classes in found[:5]] == sorted(scores, key=scores.get, reverse=True)[:5]


@pytest.mark.parametrize("seed", range(3))
def test_a_panel_of_persistent_labels_gets_the_best_of_all_partitions(seed):
    paths = careers(6, 300, 20, np.random.default_rng(seed))
    partitions = [(0, *rest) for rest in itertools.product(range(3), repeat=5)]
    distinct = [each for each in partitions if list(dict.fromkeys(each)) == [0, 1, 2]]
    best = max(owned(paths, classes).log_likelihood(list(paths)) for classes in distinct)
    assert ut.HMM.learn(list(paths), 3, emission=ut.Categorical, rng=seed).log_likelihood > best - 1e-3


@pytest.mark.parametrize("seed", range(3))
def test_each_group_of_a_mixture_finds_states_of_its_own(seed):
    rng = np.random.default_rng(seed)
    emitted = np.eye(6)[[[0, 1, 2], [2, 3, 4]]] * 0.9 + 0.1 * rng.dirichlet(np.full(6, 0.3), (2, 3))
    moves = 0.85 * np.eye(3) + 0.15 * rng.dirichlet(np.ones(3), (2, 3))
    truth = ut.DBN(
        {
            "group": ut.Node(ut.Categorical([0.3, 0.7]), static=True),
            "s": ut.Node(ut.Categorical(moves), MIXTURE["s"], ut.Categorical(np.full((2, 3), 1 / 3))),
            "seen": ut.Node(ut.Categorical(emitted), MIXTURE["seen"]),
        }
    )
    data = [{"seen": path} for path in truth.sample(25, draws=200, rng=rng)["seen"].reshape(200, 25)]
    kinds = {"seen": ut.Categorical.of(labels=range(6))}
    fit = ut.DBN.learn(data, MIXTURE, hidden={"group": 2, "s": 3}, static="group", distributions=kinds, rng=seed)
    assert fit.converged and fit.log_likelihood > truth.fit(data).log_likelihood - 0.1


def test_the_mixture_of_school_leavers(shared):
    data = ut.Sequences.from_wide(pd.read_csv(shared / "data/mvad.csv"), {"seen": slice("Sep.93", "Jun.99")})
    fit = ut.DBN.learn(data, MIXTURE, hidden={"group": 2, "s": 4}, static="group")
    assert fit.model.log_likelihood(data) == approx(fit.log_likelihood) and fit.log_likelihood > -11243.4


class Hills(Learner):
    """A peak near each whole number x, of height -|x - 3|. An update goes most of the way to the nearest."""

    free_parameters = observations = 1

    def statistics(self, x, shard):
        return -abs(round(x) - 3) - (x - round(x)) ** 2, 0.0

    def update(self, x, statistics):
        return round(x) + 0.01 * (x - round(x))

    def pack(self, x):
        return np.array([x])

    def unpack(self, vector, like):
        return vector[0]

    def model(self, x):
        return x

    def estimates(self, x):
        return {"x": np.array(x)}


@pytest.mark.parametrize("sample", [None, "a shard"])
def test_a_fit_counts_the_starts_that_reached_its_optimum(sample):
    fit = maximise(Hills(), Local(None), [0.2, 2.8, 3.3, 1.1, 3.1], sample=sample)
    assert (fit.agreeing_starts, fit.starts) == (3, 5) and "3 of 5 independent starts" in repr(fit)
    assert "starts" not in repr(maximise(Hills(), Local(None), [0.2]))


def test_variations_are_not_independent_starts():
    def vary(x, agreement, idle):
        return [x + 1.1, x + 0.1] if idle < 3 else []

    def more(agreement, idle):
        return [-2.2] if idle == 2 else []

    fit = maximise(Hills(), Local(None), [0.2, 0.1], vary=vary, more=more)
    assert fit.model == approx(3, abs=1e-3) and (fit.agreeing_starts, fit.starts) == (0, 3)
    assert "0 of 3 independent starts" in repr(fit)


def test_the_way_up_may_lead_from_a_runner_up():
    def vary(x, agreement, idle):
        return [{2: 2.1, 0: 3.2}.get(round(x), x)] if idle < 4 else []

    assert maximise(Hills(), Local(None), [2.2, 0.1], vary=vary).model == approx(3, abs=1e-3)
