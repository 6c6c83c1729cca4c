"""Rival paths, and bands on a sphere."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.integrate import dblquad
from scipy.stats import norm

import undertow as ut
from tests.forces.oracle import simulated

KUBO = ut.LatentForce(ut.so(2), [[0], [1]], ut.Matern(1, 0.5), 0.02)
GAP, TURN = 6.0, 2.5
ENDS = ut.Sequences(np.array([[1, 0], [np.cos(TURN), np.sin(TURN)]]), time=[0, GAP])


def exact(time):
    """Given its integral, the force is normal; and the rows give that integral up to whole turns."""
    total = dblquad(lambda s, t: 2 * np.exp(s - t), 0, GAP, 0, lambda t: t)[0] + 2 * 0.02**2
    crossed, turns = 2 - np.exp(-time) - np.exp(time - GAP), TURN + 2 * np.pi * np.arange(-4, 5)
    weights = norm.pdf(turns, scale=np.sqrt(total))
    return weights / weights.sum(), crossed / total * turns, np.sqrt(1 - crossed**2 / total)


@pytest.mark.parametrize("verb", ["smooth", "filter", "forecast"])
def test_the_ways_round_a_circle_are_mixed_by_their_odds(verb):
    if verb == "smooth":
        force, (weights, means, sd) = KUBO.smooth(ENDS, at=[3.0])["force"], exact(3)
    elif verb == "filter":
        force, (weights, means, sd) = KUBO.filter(ENDS)["force"].take([1]), exact(GAP)
    else:
        force, (weights, means, sd) = KUBO.smooth(ENDS, at=[GAP + 0.1])["force"], exact(GAP)
        means, sd = means * np.exp(-0.1), np.sqrt(1 - (1 - sd**2) * np.exp(-0.2))
    mean = weights @ means
    assert_allclose(
        [force.mean.item(), force.sd.item()], [mean, np.sqrt(sd**2 + weights @ (means - mean) ** 2)], atol=5e-3
    )
    for chance in (0.025, 0.5, 0.9):
        assert weights @ norm.cdf(force.quantile(chance).item(), means, sd) == pytest.approx(chance, abs=5e-3)


def test_draws_go_either_way_and_the_gap_is_named():
    data = ut.Sequences(np.array([[1, 0], [np.nan] * 2, [np.cos(TURN), np.sin(TURN)]]), time=[0, 3, GAP])
    posterior, drawn = KUBO.smooth(data), KUBO.sample(given=data, draws=400, rng=0)
    assert posterior.diagnostics["ambiguous"] == (0.0,) and posterior.diagnostics["converged"]
    assert drawn["force"][1::3].std() == pytest.approx(posterior["force"].sd[1, 0], rel=0.1)
    assert_allclose(np.linalg.norm(drawn["state"], axis=1), 1, atol=0.07)


def test_bands_in_a_gap_stay_on_the_circle_and_cover():
    model, times, covered = KUBO.replace(kernels=ut.RBF()), np.arange(0, 9, 0.4), []
    for seed in range(15):
        values, states, _ = simulated(model, times, [[1, 0]], seed)
        values[:, 6:17] = np.nan
        low, high = model.smooth(ut.Sequences(values, time=times))["state"].interval(0.95)
        assert low.min() > -1.06 and high.max() < 1.06
        covered.append(((low < states[0]) & (states[0] < high))[6:17])
    assert 0.88 < np.mean(covered) < 0.995
