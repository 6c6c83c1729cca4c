"""Starts, gaps and noiseless cells on which ordinary recursions lose all their digits."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut
from tests.gaussian.precise import precise, precise_draw
from undertow.core import verbs
from undertow.learning import Local
from undertow.learning.constraints import Constraints
from undertow.models.linear_gaussian.search import Forms, prepare

CUBIC = [[1, 1, 0.5], [0, 1, 1], [0, 0, 1]]


def agrees(model, y, times=None, tolerance=1e-6, filtered_from=0, least=1e-12):
    """Errors are measured in each state's own sd, or in the rounding of the data if that is larger."""
    data, expected = y if times is None else ut.Sequences(y, time=times), precise(model, y, times)
    rounding = 1e-14 * np.nanmax(np.abs(y), initial=0) + 1e-14 * np.abs(expected.mean)
    smoothed, filtered, later = model.smooth(data), model.filter(data), slice(filtered_from, None)
    scores = [model.log_likelihood(data), smoothed.log_likelihood, filtered.log_likelihood]
    assert_allclose(scores, expected.log_likelihood, rtol=1e-10, atol=10 * tolerance)
    for found, mean, sd, rows in (
        (smoothed, expected.mean, expected.sd, slice(None)),
        (filtered, expected.filtered_mean, expected.filtered_sd, later),
    ):
        known = np.isfinite(sd[rows])
        assert (np.isfinite(found.sd[rows]) == known).all()
        allowed = (tolerance * sd + rounding + least)[rows][known]
        assert (np.abs(found.mean - mean)[rows][known] <= allowed).all()
        assert (np.abs(found.sd[rows][known] - sd[rows][known]) <= allowed + 1e-7 * (sd[rows][known] < 1e-20)).all()


def drawn(model, rows, seed=0, times=None):
    start = model if model.initial_cov is not None else model.replace(initial_cov=1)
    return start.sample(None if times is not None else rows, times=times, rng=seed)["observation"].copy()


@pytest.mark.parametrize(
    "seasons", [[(48, 12), (336, 6)], [(96, 16)], [(24, 8), (168, 6)], [(365.25, 10), (7, 3)]], ids=str
)
@pytest.mark.parametrize("season_variance", [0, 1e-5])
def test_many_harmonics_equal_generalised_least_squares(seasons, season_variance):
    t, model = np.arange(800), ut.local_trend(1e-3, 0)
    for period, count in seasons:
        model = model + ut.seasonal(period, season_variance, harmonics=count)
    angles = np.outer(t, [2 * np.pi * wave / period for period, count in seasons for wave in range(1, count + 1)])
    walk = np.minimum.outer(t, t)
    root = np.linalg.cholesky(
        np.eye(800) + walk * (1e-3 + season_variance * np.cos(angles).sum(1)[abs(t[:, None] - t)])
    )
    y = 1000 + 3 * np.sin(angles[:, 0]) + root @ np.random.default_rng(1).normal(size=800)
    X, u = (np.linalg.solve(root, each) for each in (np.c_[t**0, t, np.cos(angles), np.sin(angles)], y))
    start, squares = np.linalg.lstsq(X, u)[:2]
    log_determinant = np.linalg.slogdet(X.T @ X)[1] + 2 * np.log(root.diagonal()).sum()
    found = model.smooth(y)
    assert_allclose(found.log_likelihood, -(800 * np.log(2 * np.pi) + squares[0] + log_determinant) / 2, atol=1e-7)
    level = start[0] + start[1] * t + 1e-3 * walk @ np.linalg.solve(root.T, u - X @ start)
    assert_allclose(found.mean[:, 0], level, atol=1e-8, rtol=0)
    assert_allclose(found.sd[0, :2] ** 2, np.linalg.inv(X.T @ X).diagonal()[:2], rtol=1e-7)
    stream = model.stream()
    last = [stream.update(value) for value in y][-1]
    assert_allclose(stream.log_likelihood, found.log_likelihood, atol=1e-7)
    assert_allclose(last.mean[0], found.mean[-1], atol=1e-8)


def test_harmonics_in_high_precision():
    model = ut.local_trend(1e-3, 1e-6) + ut.seasonal(100, 1e-4, harmonics=4)
    agrees(model, drawn(model, 250), filtered_from=30)


@pytest.mark.parametrize("offset", [0, 1e4, 1.7e9])
@pytest.mark.parametrize("unit", [1e-12, 1, 1e12])
@pytest.mark.parametrize("drift", [0, 0.1])
def test_badly_scaled_regressors(offset, unit, drift):
    t, rng = np.arange(60.0), np.random.default_rng(0)
    X = np.c_[t**0, offset + t, unit * rng.normal(size=60), t >= 40]  # the last one waits long for its data
    y = 5 + 0.1 * t + 3 * X[:, 2] / unit + rng.normal(size=60)
    agrees(ut.LinearGaussian(np.eye(4), [drift, 0, 0, 0], X[:, None], 1), y, tolerance=1e-5, filtered_from=3)


def test_a_forecast_from_unix_seconds_has_the_interval_of_the_regression():
    t = np.arange(105.0)
    y, X = 0.1 * t[:100] + np.random.default_rng(0).normal(size=100), np.c_[t**0, t]
    ahead = ut.LinearGaussian(np.eye(2), 0, (X + np.array([0, 1.7e9]))[:, None], 1).forecast(y, 5)["observation"]
    assert_allclose(ahead.mean[:, 0], X[100:] @ np.linalg.lstsq(X[:100], y)[0], rtol=1e-6)
    assert_allclose(ahead.sd[:, 0] ** 2, 1 + (X[100:] @ np.linalg.inv(X[:100].T @ X[:100]) * X[100:]).sum(1), rtol=1e-6)


def test_states_that_no_rows_can_tell_apart():
    t, rng = np.arange(40.0), np.random.default_rng(0)
    X = np.c_[t**0, t % 2, 1 - t % 2, 1e6 + t, 0 * t]
    agrees(ut.LinearGaussian(np.eye(5), 0, X[:, None], 1), rng.normal(size=40), filtered_from=3)
    for model in (ut.local_trend(1, 0.1) + ut.local_level(), ut.local_level() + ut.seasonal(4) + ut.seasonal(2)):
        agrees(model, drawn(model, 200))
        agrees(model, drawn(model, 2))


GAPS = {
    "cubic": ut.LinearGaussian(CUBIC, [0, 0, 1], [1, 0, 0], 1),
    "cubic, reversed": ut.LinearGaussian(np.flip(CUBIC), [1, 0, 0], [0, 0, 1], 1),
    "cubic, given start": ut.LinearGaussian(CUBIC, [0, 0, 1], [1, 0, 0], 1, initial_cov=1),
    "noiseless trend": ut.local_trend(0, 1, 0),
    "precise trend": ut.local_trend(1e-3, 1, 1e-12),
    "fixed seasons": ut.seasonal(3, 0) + ut.local_trend(0, 1),
    "fixed slope": ut.local_trend(100, 0, 0.01),
    "two sensors": ut.LinearGaussian([[1, 1, 0], [0, 1, 0], [0, 0, 1]], [0, 1, 1], [[1, 0, 1], [0, 0, 1]], 1),
}


@pytest.mark.parametrize("name", GAPS)
@pytest.mark.parametrize("before", [0, 1, 20])
def test_a_long_gap(name, before, monkeypatch):
    if before == 20:
        monkeypatch.setattr("undertow.algorithms.kalman.plan.BLOCK_FLOATS", 5000)
    y = drawn(GAPS[name], before + 2040)
    y[before:-40, 0] = y[-38:-30, 0] = np.nan
    agrees(GAPS[name], y)


@pytest.mark.parametrize("pause", [1e3, 1e6])
@pytest.mark.parametrize("noise", [0, 1e-6, 1])
@pytest.mark.parametrize("variances", [[0, 1], [0, 0, 1e-6], [1, 0], [0, 1e-12]], ids=str)
@pytest.mark.parametrize("prior", [None, 1])
def test_long_pauses_in_continuous_time(pause, noise, variances, prior):
    n, rng = len(variances), np.random.default_rng(0)
    model = ut.LinearGaussian(np.eye(n, k=1), variances, np.eye(1, n), noise, initial_cov=prior, continuous=True)
    steps = rng.uniform(0.5, 1.5, 50)
    steps[[15, 30, 31]] *= pause
    y = drawn(model, 0, times=np.arange(50.0))
    agrees(model, y, np.cumsum(steps), tolerance=1e-5)


@pytest.mark.parametrize("name", ["cubic", "noiseless trend", "fixed seasons", "pause"])
def test_the_gradient_is_exact_across_a_gap(name):
    model = GAPS.get(name, ut.constant_velocity(1)).replace(transition_offset=0.01)
    y = drawn(model, 3060 if name in GAPS else 60)
    y[30:-30] = np.nan
    data = ut.Sequences(y, time=np.arange(60.0) + 1e6 * (np.arange(60) > 30)) if name == "pause" else y
    rows = verbs.shards(model._engine, data)
    learner = prepare(model, rows, Constraints({"transition", "observation"}), Forms())
    with np.errstate(all="ignore"):
        start = learner.calibrate(Local(rows), learner.free.centre, 0)
    gradient, vector = learner.gradient(start, learner.statistics(start, rows)[1]), learner.pack(start)
    for slope, step in zip(gradient, 1e-3 * np.eye(len(vector)), strict=True):
        low, high = (learner.model(learner.unpack(vector + x * step, start)).log_likelihood(data) for x in (-1, 1))
        assert_allclose(slope, (high - low) / 2e-3, rtol=1e-3, atol=2e-3)


@pytest.mark.parametrize(
    "model",
    [
        ut.LinearGaussian([[1.3, 0.4], [0.2, 1.1]], 0, [1, 0], 1),
        ut.LinearGaussian([[1, 0], [1, 0]], [1, 0], [1, 3], 0, diffuse=True),  # a moving average with no inverse
        ut.LinearGaussian([[1, 0], [1, 0]], [1, 0], [1, 3], 1e-12, diffuse=True),
    ],
    ids=["explosive", "not invertible", "nearly so"],
)
def test_a_start_whose_effect_would_explode(model):
    agrees(model, np.random.default_rng(0).normal(size=300), least=3e-7)


@pytest.mark.parametrize("row", [[3, 3, 0], [3, 0, 3], [0, 0, 0], [1e9, 1e9, 0], [0.3, 0.1, 0.2], [0, 1e-9, -1e-9]])
@pytest.mark.parametrize("variances", [[1, 1], [1e-8, 1e4], [0, 1]], ids=str)
def test_a_total_beside_its_parts(row, variances):
    model = ut.LinearGaussian(np.eye(2), variances, [[1, 1], [1, 0], [0, 1]], 0)
    rows = np.array([row, row], float)
    assert_allclose(model.log_likelihood(rows[:1]), -np.log(2 * np.pi))
    assert_allclose(model.smooth(rows).mean, rows[:, 1:], atol=1e-12 * (1 + max(row)))
    rows[1, 2] += 1e-3 * (1 + max(row))
    assert model.log_likelihood(rows) == -np.inf


@pytest.mark.parametrize("seed", range(150))
def test_noiseless_columns_that_determine_each_other(seed):
    rng = np.random.default_rng(seed)
    n, p = rng.choice([2, 3, 5], 2)
    F = [np.eye(n), np.eye(n) + np.eye(n, k=1), np.eye(n, k=1), rng.normal(size=(n, n)) / (2 * n**0.5)][seed % 4]
    H = rng.normal(size=(p, n)) * (rng.random((p, n)) < 0.8)
    Q, R = rng.choice([0, 0, 1e-8, 1e-4, 1, 1e4], n), rng.choice([0, 0, 0, 1e-8, 1], p)
    model = ut.LinearGaussian(F, Q, H, R, initial_cov=rng.choice([1, 1e8]))
    y = precise_draw(model, 30, rng)
    y[rng.random(y.shape) < 0.1 * (seed % 3)] = np.nan
    assert_allclose(model.log_likelihood(y.astype(float)), precise(model, y).log_likelihood, atol=2e-2)
