"""The covariance of a fit, and intervals for functions of its model."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose

import undertow as ut


def test_a_normal_sample_has_the_textbook_covariance_and_intervals():
    y = np.random.default_rng(0).normal(5, 2, 400)
    fit = ut.HMM([1], [[1]], ut.Gaussian([0], [1])).fit(y)
    assert list(fit.parameters) == ["mean[0]", "sd[0]"]
    assert_allclose(fit.covariance, np.diag([y.var() / 400, y.var() / 800]), atol=1e-7)
    mean, low, high = fit.interval(lambda model: model.emission.mean[0], 0.9)
    assert_allclose([mean, low, high], y.mean() + np.array([0, -1.645, 1.645]) * y.std() / 20, atol=0.002)
    _, low, high = fit.interval(lambda model: [model.emission.mean + 2 * model.emission.sd] * 3)
    assert low.shape == (3, 1)
    assert_allclose((high - low) / 2, 1.96 * y.std() * np.sqrt(3 / 400), rtol=0.02)


def test_the_covariance_of_a_structural_model_is_the_inverse_of_its_curvature():
    y = ut.local_level(1, 4).sample(500, rng=0)
    fit = ut.local_level().fit(y)
    centre = np.array(list(fit.parameters.values()))
    steps, signs = 1e-3 * np.diag(centre), [(1, 1), (1, -1), (-1, 1), (-1, -1)]
    curvature = [
        [
            sum(s * t * ut.local_level(*centre + s * a + t * b).log_likelihood(y) for s, t in signs)
            / (4 * a.sum() * b.sum())
            for a in steps
        ]
        for b in steps
    ]
    assert_allclose(fit.covariance, -np.linalg.inv(curvature), rtol=1e-3)


def test_tied_and_mirrored_entries_are_listed_once():
    model = ut.local_level() + ut.seasonal(12, harmonics=3)
    assert len(model.fit(model.sample(120, rng=0)).parameters) == 3
    vector = ut.HMM([1], [[1]], ut.MultivariateGaussian([[0, 0]], [[[1, 0.5], [0.5, 1]]]))
    assert len(vector.fit(vector.sample(50, rng=0)).parameters) == 5


def test_an_interval_stays_in_its_range_and_holds_an_estimate_on_a_bound():
    fit = ut.local_level().fit(np.resize([1.0, -1.0], 60) + np.random.default_rng(0).normal(0, 0.5, 60))
    variance, low, high = fit.interval(lambda model: model.transition_cov[0, 0])
    assert 0 <= low <= variance < 1e-6 < high < 0.5


def test_what_the_data_do_not_decide_has_no_interval():
    fit = (ut.local_level(1, 1) + ut.local_level(1, 0)).fit(ut.local_level(2, 1).sample(300, rng=0))
    _, low, high = fit.interval(lambda model: [model.transition_cov[0, 0], model.transition_cov.trace()])
    assert np.isnan([low[0], high[0]]).all() and low[1] < 2 < high[1] < 4


def test_intervals_cover_a_dwell_time():
    truth = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.2, 0.8]], ut.Gaussian([0, 3], 1))
    ends = [
        truth.fit(truth.sample(600, rng=seed)).interval(ut.HMM.dwell_times, 0.8, draws=64)[1:] for seed in range(100)
    ]
    low, high = np.swapaxes(ends, 0, 1)
    assert 0.72 < ((low < [10, 5]) & (high > [10, 5])).mean() < 0.88


def test_a_pickled_fit_leaves_other_columns_behind_and_a_detached_one_says_what_it_lacks():
    y = np.random.default_rng(0).normal(size=30).cumsum()
    fit = ut.local_level(columns="y").fit({"y": y, "patient": ["confidential"] * 30})
    assert b"confidential" not in pickle.dumps(fit)
    with pytest.raises(ut.UndertowError, match="detached"):
        fit.detached(uncertainty=False).interval(lambda model: model.transition_cov)
    for bad, message in (("level", "takes a function"), (lambda model: "text", "must return a number")):
        with pytest.raises(ut.UndertowError, match=message):
            fit.interval(bad)


@pytest.mark.parametrize("chance", [1e-3, 1e-30])
def test_a_move_that_never_happened_has_a_small_upper_bound(chance):
    """Wherever the search stopped on its way to zero."""
    states = np.resize(np.repeat([0, 1, 2, 1], 10), 1200)
    moves = [[0.9 - chance, 0.1, chance], [0.05, 0.9, 0.05], [chance, 0.1, 0.9 - chance]]
    y = 20 * states + np.random.default_rng(0).normal(size=1200)
    fit = ut.HMM([1, 0, 0], moves, ut.Gaussian([0, 20, 40], 1)).fit(y)
    _, low, high = fit.interval(lambda model: model.transition[0, 2])
    assert 0 <= low < 1e-6 and high == pytest.approx(1.92 / 300, rel=0.1)
    stay, low, high = fit.detached().interval(lambda model: model.dwell_times()[0])
    assert stay == pytest.approx(10, rel=0.01) and 6.5 < low < 7.5 and 13 < high < 15


def test_an_interval_of_an_angle_may_pass_pi():
    fit = ut.HMM.learn(np.random.default_rng(0).vonmises(3.13, 5, 200), 1, emission=ut.VonMises)
    mean, low, high = fit.interval(lambda model: model.emission.mean[0])
    assert abs(mean) <= np.pi
    assert_allclose([mean - low, high - mean], 1.96 * fit.standard_errors["mean"][0], rtol=0.05)


@pytest.mark.parametrize("seed", [0, 3, 5])
def test_an_interval_near_a_bound_follows_the_profile_likelihood(seed):
    y = np.random.default_rng(seed).normal(size=200)
    fit = ut.local_level().fit(y)
    _, low, high = fit.interval(lambda model: model.transition_cov[0, 0])
    loss = fit.log_likelihood - ut.local_level(high).fit(y, fixed="transition_cov").log_likelihood
    assert low < 1e-12 and loss == pytest.approx(1.92, abs=0.25)


def test_a_state_that_is_never_left_has_a_least_stay():
    y = np.repeat([0, 20], 100) + np.random.default_rng(0).normal(size=200)
    fit = ut.HMM([1, 0], [[0.9, 0.1], [0.1, 0.9]], ut.Gaussian([0, 20], 1)).fit(y)
    _, low, high = fit.interval(lambda model: model.dwell_times()[1])
    assert low == pytest.approx(99 / 1.92, rel=0.1) and high > 1e9


def test_a_function_that_is_undefined_on_some_draws_has_no_interval():
    fit = ut.HMM([1], [[1]], ut.Gaussian([0], [1])).fit([-1, 1.2, -0.5, 0.7, 0.1, -0.3])
    with np.errstate(invalid="ignore"):
        assert np.isnan(fit.interval(lambda model: np.sqrt(model.emission.mean[0]))[1:]).all()
