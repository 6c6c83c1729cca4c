"""Hidden Markov models in continuous time, against matrix exponentials and enumeration."""

import itertools
from datetime import timedelta

import numpy as np
import pytest
from pytest import approx
from scipy import linalg, stats

import undertow as ut

GENERATOR = np.array([[-0.5, 0.4, 0.1], [0.2, -0.9, 0.7], [0.0, 0.3, -0.3]])
START, MEANS = np.array([0.6, 0.3, 0.1]), np.array([0.0, 2.0, 4.0])
MODEL = ut.HMM(START, ut.Rates(GENERATOR), {"y": ut.Gaussian(MEANS, 1)})
TIMES, VALUES = [0.0, 0.3, 2.5, 2.6, 9.0], [0.2, 1.1, 3.9, np.nan, 1.7]


def visits(times=TIMES, values=VALUES):
    return ut.Sequences({"t": times, "y": values}, time="t")


def test_the_likelihood_the_posterior_and_the_path_equal_enumeration():
    moves = [linalg.expm(GENERATOR * gap) for gap in np.diff(TIMES)]
    seen = np.nan_to_num(stats.norm.pdf(np.array(VALUES)[:, None], MEANS), nan=1)
    joint = np.zeros([3] * 5)
    for path in itertools.product(range(3), repeat=5):
        steps = [move[a, b] for move, a, b in zip(moves, path, path[1:], strict=False)]
        joint[path] = START[path[0]] * np.prod(steps) * seen[np.arange(5), path].prod()
    assert MODEL.log_likelihood(visits()) == approx(np.log(joint.sum()))
    marginals = [np.moveaxis(joint, t, 0).reshape(3, -1).sum(axis=1) / joint.sum() for t in range(5)]
    assert MODEL.smooth(visits()).probs == approx(np.array(marginals))
    assert tuple(MODEL.decode(visits()).states) == np.unravel_index(joint.argmax(), joint.shape)


def test_even_times_give_the_ordinary_chain():
    plain = MODEL.replace(transition=linalg.expm(GENERATOR * 0.7))
    assert MODEL.smooth(visits(0.7 * np.arange(5))).probs == approx(plain.smooth({"y": VALUES}).probs)


def test_an_empty_visit_changes_nothing():
    fewer = visits(np.delete(TIMES, 3), np.delete(VALUES, 3))
    assert MODEL.smooth(fewer).probs == approx(np.delete(MODEL.smooth(visits()).probs, 3, axis=0))


def test_rates_are_per_second_between_dates():
    dates = np.datetime64("2020-01-01") + (np.array(TIMES) * 1000).round().astype("timedelta64[ms]")
    assert MODEL.log_likelihood(visits(dates)) == approx(MODEL.log_likelihood(visits()))
    slow = ut.Rates(GENERATOR / 60)
    for minute in (np.timedelta64(1, "m"), timedelta(minutes=1)):
        assert slow.probs(minute) == approx(linalg.expm(GENERATOR))


@pytest.mark.parametrize("times", [[0, 1, 1, 5], [0, 2, 3, 7] * 100])
def test_a_column_that_looks_like_untidy_times_is_not_ignored(times):
    with pytest.raises(ut.UndertowError, match="could hold the times"):
        MODEL.log_likelihood({"week": times, "y": np.zeros(len(times))})


@pytest.mark.parametrize("interval", [0, 1e-12, 0.3, 40, 1e9])
def test_two_states_have_the_closed_form(interval):
    moved = -np.expm1(-2.5 * interval) * np.array([0.8, 0.2])
    expected = [[1 - moved[0], moved[0]], [moved[1], 1 - moved[1]]]
    assert ut.Rates([[0, 2], [0.5, 0]]).probs(interval) == approx(np.array(expected), rel=1e-12, abs=0)


def test_the_small_chances_of_a_progressive_chain_keep_their_digits():
    # Equal rates make the generator defective, and the number of jumps Poisson.
    found = ut.Rates(np.eye(12, k=1)).probs([1e-3, 2.0, 300.0])[:, 0, :-1]
    assert found == approx(stats.poisson.pmf(np.arange(11), [[1e-3], [2.0], [300.0]]), rel=1e-10, abs=0)


def test_a_simulation_moves_as_the_exponential_says():
    states = MODEL.sample(times=[0, 1.5], draws=20_000, rng=0).states.reshape(-1, 2)
    counts = np.histogram2d(*states.T, bins=3)[0]
    assert counts / 20_000 == approx(START[:, None] * linalg.expm(GENERATOR * 1.5), abs=0.01)


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: ut.Rates([[0, 1, 2]]), "shape"),
        (lambda: ut.Rates([[0, -1], [1, 0]]), "a rate, 0 or more"),
        (lambda: ut.Rates([[0.9, 0.1], [0.2, 0.8]]), "minus the sum"),
        (lambda: ut.Rates(GENERATOR).probs(-1), "0 or more"),
    ],
)
def test_refusals(action, message):
    with pytest.raises(ut.UndertowError, match=message):
        action()


def test_a_table_of_ids_and_times_asks_for_each_sequence():
    model = ut.HMM([1, 0], ut.Rates([[0, 0.1], [0, 0]]), {"s": ut.Categorical(np.eye(2))})
    data = ut.Sequences({"id": [1, 2], "s": [0, 0], "t": [0, 0]}, by="id", time="t")
    found = model.smooth(data, at={"id": [2, 1], "t": [2, 1]})
    np.testing.assert_allclose(found.probs[:, 0], np.exp([-0.1, -0.2]))
