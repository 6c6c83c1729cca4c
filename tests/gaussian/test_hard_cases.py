"""Inputs that break other libraries, bad input, model files and the command line."""

from decimal import Decimal, localcontext

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import undertow as ut
from tests.gaussian.oracle import covariance, marginals, random_data, random_model, solve


@pytest.mark.parametrize("prior", [1e6, 1e12, 1e30])
@pytest.mark.parametrize("noise", [1e-6, 1e-14])
def test_a_wide_prior_with_small_noise_equals_the_diffuse_start(prior, noise):
    diffuse = ut.local_trend(noise, noise / 100, noise) + ut.seasonal(4, noise)
    data = diffuse.sample(40, rng=0)["observation"] + 1
    wide, expected = diffuse.replace(initial_cov=prior).smooth(data), diffuse.smooth(data)
    assert_allclose(wide.cov / noise, expected.cov / noise, atol=1e-8)
    assert_allclose(wide.mean, expected.mean, atol=1e-9)
    assert_allclose(wide.log_likelihood + 2.5 * np.log(prior), expected.log_likelihood, atol=1e-5)


def test_a_precise_sensor_keeps_its_variance():
    assert_allclose(ut.local_level(1, 1e-20).smooth([1.0, 5.0, 2.0]).sd, 1e-10)


def test_an_exactly_observed_autoregression():
    model = ut.autoregressive([0.5, 0.3], 2.0)
    y = model.sample(50, rng=0)["observation"][:, 0]
    found = model.smooth(y)
    assert_allclose(found.mean[1:], np.column_stack([y[1:], y[:-1]]))
    assert (found.sd[1:] < 1e-7).all() and found.sd[0, 1] == pytest.approx(2**0.5)
    conditional = norm.logpdf(y[2:], 0.5 * y[1:-1] + 0.3 * y[:-2], 2**0.5).sum()
    assert_allclose(found.log_likelihood - model.log_likelihood(y[:2]), conditional)


@pytest.mark.parametrize("seed", range(12))
def test_singular_observation_noise(seed):
    rng = np.random.default_rng(seed)
    model, data = (random_model(rng, 5, 3, observation_cov=covariance(rng, 3, rank=seed % 3)), random_data(rng, 9, 3))
    log_likelihood, mean, cov = solve(model, data)
    found = model.smooth(data)
    assert_allclose(found.log_likelihood, log_likelihood)
    assert_allclose(found.mean, mean, atol=1e-7), assert_allclose(found.cov, marginals(cov), atol=1e-7)


@pytest.mark.parametrize("noise", [0.0, 0.3])
@pytest.mark.parametrize("scale", [1e-8, 1, 1e8])
def test_two_copies_of_one_sensor_must_agree(noise, scale):
    one = ut.LinearGaussian([[0.9, 0.1], [0, 1]], scale**2, [0.3, 0.7], noise * scale**2)
    two = one.replace(observation=[[0.3, 0.7]] * 2, observation_cov=np.full((2, 2), noise * scale**2))
    y = one.sample(20, rng=0)["observation"]
    data = np.hstack([y, y])
    assert_allclose(two.log_likelihood(data), one.log_likelihood(y))
    assert_allclose(two.smooth(data).mean, one.smooth(y).mean)
    data[7, 1] += 1e-3 * scale
    assert two.log_likelihood([data[:5], data], per_sequence=True)[1] == -np.inf
    for verb in (two.smooth, two.filter, two.decode, lambda data: two.forecast(data, 1)):
        with pytest.raises(ut.ImpossibleEvidence, match="sequence 1, row 7"):
            verb([data[:5], data])
    with pytest.raises(ut.ImpossibleEvidence, match="row 0 of the stream"):
        two.stream().update(data[7])


def test_a_noiseless_line_is_certain_after_two_rows():
    for model in (line := ut.local_trend(0, 0, 0), line.replace(initial_cov=[[2, 0.3], [0.3, 0.7]])):
        y = 0.1 * np.arange(30) + 7
        assert model.log_likelihood(y) == pytest.approx(model.log_likelihood(y[:2]))
        assert model.log_likelihood([*y, 0.0]) == -np.inf


def test_one_row_and_numbers_for_matrices():
    found = ut.LinearGaussian(1, 1, np.eye(2), 3, initial_cov=1).smooth(np.array([[4.0, 8.0]]))
    assert_allclose(found.mean, [[1, 2]]), assert_allclose(found.cov, [0.75 * np.eye(2)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transition": np.ones((2, 3))}, "transition must have shape"),
        ({"transition": None}, "transition is nan"),
        ({"transition_cov": [[1, 2], [2, 1]]}, "product of its two sds"),
        ({"transition_cov": [[1, 0.5], [0, 1]]}, "mirror"),
        ({"observation_cov": -1}, "a variance"),
        ({"observation": np.ones((3, 2)), "observation_cov": 1.9 * np.eye(3) - 0.9}, "negative eigenvalue"),
        ({"observation": [1, 2, 3]}, r"shape \(1, 2\)"),
        ({"observation": np.ones((4, 1, 2)), "transition": np.ones((5, 2, 2))}, "given for"),
        ({"initial_mean": [0, 0]}, "Give initial_cov"),
        ({"diffuse": [False, True]}, "State 0 has no stationary"),
        ({"diffuse": False}, "no stationary"),
        ({"labels": ["a", "a"]}, "2 different"),
        ({"inputs": ["u"]}, "Say what the inputs act on"),
        ({"fixed": ["transitoin"]}, "names 'transitoin', but it applies to"),
        ({"fixed": {"transition": [True] * 3}}, "in the shape of transition"),
        ({"tied": {"transition_cov": [1, 0.5]}}, "whole numbers"),
    ],
)
def test_a_bad_model_is_refused(changes, message):
    with pytest.raises(ut.UndertowError, match=message):
        ut.local_trend().replace(**changes)


def test_bad_data_are_refused():
    driven = ut.local_level(observation_input=2.0, inputs="price")
    for call, message in [
        (lambda: ut.local_level().smooth(np.ones((5, 2))), "takes 1 column"),
        (lambda: ut.local_level().smooth([1.0, np.inf]), "row 1"),
        (lambda: driven.smooth({"y": [1, 2], "price": [1, None]}), "missing at sequence 0, row 1"),
        (lambda: driven.smooth({"y": [1, 2]}), "no column 'price'"),
        (lambda: driven.smooth([1.0, 2.0]), "1 input"),
        (lambda: driven.forecast({"y": [1], "price": [1]}, 2), "inputs="),
        (lambda: ut.LinearGaussian(np.ones((3, 1, 1)), 1, 1, 1).forecast([1.0, 2.0], 2), "needs 4"),
        (lambda: ut.LinearGaussian(9, 1, 1, 1).forecast([1.0], 999), "overflow"),
        (lambda: ut.local_level().sample(10**12), "memory"),
        (lambda: ut.local_level().fit([np.nan] * 3), "nothing to fit"),
        (lambda: ut.local_level() + ut.constant_velocity(1), "agree in continuous"),
        (lambda: ut.seasonal(7.5), "harmonics"),
    ]:
        with pytest.raises(ut.UndertowError, match=message):
            call()


def test_a_sum_has_the_forecasts_of_its_parts_added():
    parts = [
        ut.autoregressive(0.5, 2, transition_offset=1),
        ut.local_level(observation_input=3, initial_mean=4, initial_cov=5),
        ut.seasonal(6.5, 0.1, harmonics=2, initial_mean=[1, 2, 3, 4], initial_cov=0.1),
    ]
    models, blank = [*parts, parts[0] + parts[1] + parts[2]], {"observation": [np.nan], "input": [1.0]}
    *each, total = (
        model.forecast(blank, 5, inputs=None if model.observation_input is None else np.arange(5))["observation"]
        for model in models
    )
    assert_allclose(total.mean, sum(part.mean for part in each))
    assert_allclose(total.cov, sum(part.cov for part in each))


def test_model_files_and_the_command_line(tmp_path, capsys):
    from undertow.cli import main

    model = ut.local_trend(0.1, 0.01, columns="sales") + ut.seasonal(4.5, harmonics=1) + ut.autoregressive(0.4)
    frame = model.sample(40, rng=0).to_frame().assign(note="x")
    frame.to_csv(data := tmp_path / "data.csv", index=False)
    model.save(file := tmp_path / "model.json")
    out = tmp_path / "out.csv"
    assert repr(ut.load(file)) == repr(model)
    for command, expected in [
        (["smooth", file, data], model.smooth(frame)),
        (["filter", file, data], model.filter(frame)),
        (["decode", file, data], model.decode(frame)),
        (["forecast", file, data, "--steps", 3], model.forecast(frame, 3)),
        (["sample", file, "--steps", 3, "--seed", 1], model.sample(3, rng=1)),
        (["sample", file, "--given", data, "--seed", 1], model.sample(given=frame, rng=1)),
    ]:
        assert not main([*map(str, command), "-o", str(out)])
        assert list(pd.read_csv(out)) == list(expected.columns())
        assert_allclose(pd.read_csv(out).to_numpy(), np.column_stack(list(expected.columns().values())), atol=1e-9)


def test_a_stream_matches_dicts_by_name():
    model = ut.LinearGaussian(0.5, 1, [[1], [3]], 1)
    stream = model.stream()
    for row in ({"a": 1.0, "b": 2.0}, {"b": 4.0, "a": 3.0}, {"b": 5}, None, pd.Series({"b": 7, "a": 6})):
        stream.update(row)
    assert_allclose(stream.log_likelihood, model.log_likelihood({"a": [1, 3, None, None, 6], "b": [2, 4, 5, None, 7]}))


@pytest.mark.parametrize("harmonics", [1, 3, 8])
def test_a_yearly_cycle_in_daily_rows_starts_diffuse(harmonics):
    """The first rows can hardly tell its waves from the trend, and leave variances of 1e16 and more."""
    model, rows = ut.local_trend(0, 0) + ut.seasonal(365.25, 0, harmonics=harmonics), 500
    X = np.vstack([model.observation @ np.linalg.matrix_power(model.transition, t) for t in range(rows)])
    y = 1000 + np.random.default_rng(0).normal(size=rows)
    start, squares = np.linalg.lstsq(X, y)[:2]
    found = model.smooth(y)
    (assert_allclose(found.mean[0], start, atol=1e-4), assert_allclose(found.cov[0], np.linalg.inv(X.T @ X), atol=1e-5))
    expected = -(rows * np.log(2 * np.pi) + np.linalg.slogdet(X.T @ X)[1] + squares[0]) / 2
    assert_allclose(found.log_likelihood, expected, atol=1e-3)


def test_smoothed_variances_far_below_the_filtered_ones():
    rows = 100_000
    assert_allclose(ut.local_trend(0, 0).smooth(np.zeros(rows)).cov[:, 1, 1], 12 / rows / (rows**2 - 1))
    sd = ut.local_trend(0, 1).smooth(np.pad(np.full(1000, np.nan), 50)).sd[:, 0]
    assert_allclose(sd, sd[::-1], rtol=1e-4)


def exact_trend_covariances(model, seen):
    """Rauch, Tung and Striebel in 90 digits, from a prior of 1e30."""
    with localcontext(prec=90):
        F, Q, R = (np.vectorize(Decimal)(x) for x in (model.transition, model.transition_cov, model.observation_cov))
        P, filtered = np.diag([Decimal(10**30)] * 2), []
        for present in seen:
            P = P - np.outer(P[0], P[0]) / (P[0, 0] + R[0, 0]) if present else P
            filtered.append((P, P := F @ P @ F.T + Q))
        smoothed = [filtered[-1][0]]
        for P, ahead in filtered[-2::-1]:
            (a, b), (_, d) = ahead
            J = P @ F.T @ np.array([[d, -b], [-b, a]]) / (a * d - b * b)
            smoothed.append(P + J @ (smoothed[-1] - ahead) @ J.T)
    return np.array(smoothed[::-1], float)


@pytest.mark.parametrize("before", [0, 1, 20])
@pytest.mark.parametrize("block", [2**22, 20_000])
def test_variances_keep_their_digits_through_a_long_gap(before, block, monkeypatch):
    monkeypatch.setattr("undertow.algorithms.kalman.plan.BLOCK_FLOATS", block)
    model, seen = ut.local_trend(0, 1, 1), np.r_[np.ones(before), np.zeros(10_000), np.ones(20)] > 0
    found, exact = model.smooth(np.where(seen, 1.0, np.nan)).cov, exact_trend_covariances(model, seen)
    sd = np.sqrt(exact.diagonal(axis1=1, axis2=2))
    assert np.abs((found - exact) / sd[:, None] / sd[..., None]).max() < 1e-7


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("prior", [None, 1e8])
def test_a_repeated_constraint_adds_nothing(seed, prior):
    rng = np.random.default_rng(seed)
    H = rng.normal(size=(3, 3)) * np.array([[1, 1, 1], [1, seed % 2, 0], [1, 1, 0]])
    model = ut.LinearGaussian(np.eye(3), [0, 0, 1], H, [1e-4, 0, 1], initial_cov=prior)
    data = model.replace(initial_cov=1).sample(8, rng=rng)["observation"]
    once = data.copy()
    once[1:, 1] = np.nan
    assert_allclose(model.log_likelihood(data), model.log_likelihood(once))
    assert_allclose(model.smooth(data).cov, model.smooth(once).cov, atol=1e-9)
