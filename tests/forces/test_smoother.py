import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import block_diag, expm, sqrtm

import undertow as ut
from tests.forces.oracle import EXAMPLE, TIMES, rms, simulated
from undertow.core import verbs
from undertow.models.latent_force.laplace.joint import JointSmoother
from undertow.models.latent_force.laplace.search import first_guess
from undertow.models.latent_force.ode.forcing import Forcing
from undertow.models.latent_force.ode.problem import START_SPREAD

SPARSE = ut.LatentForce(ut.so(3), [[0.3, 0, 0.6], [-1, 0.62, 0.22]], ut.Matern(), 0.02)
KUBO = ut.LatentForce(ut.so(2), [[0], [1]], ut.RBF(), 0.05)
THREE = ut.LatentForce(ut.so(3), np.vstack([[0, 0, 0.2], np.eye(3)]), [ut.Matern(1, 1.5)] * 3, 0.03)


def test_it_equals_dense_gauss_newton():
    model = EXAMPLE.replace(kernels=ut.Matern(1, 1.5), noise=0.05)
    times = np.array([0, 0.3, 0.5, 1.1, 1.4, 2])
    values = simulated(model, times, np.eye(3)[:2], 0)[0]
    values[0, 2, 1] = values[1, 4] = np.nan
    problem = verbs.shards(model._engine, ut.Sequences(values, time=times)).problem()
    smoother = JointSmoother(problem, model._system)
    path = smoother.settle(first_guess(smoother).path, 1e-12).path
    evidence, means, covs = smoother._run(path, 0.0, smoother.size**2, smoother.rows)

    forcing, generators = Forcing(model.kernels, np.diff(times)), model._system.generators
    roots = [np.diag([START_SPREAD * problem.size] * 6 + [1, 1, 0]), *map(sqrtm, forcing.noises[forcing.which])]

    def joint(white):
        x, w, *shocks = np.split(block_diag(*roots) @ white, range(6, len(white), 3))
        rows = [np.append(x, w)]
        for h, which, shock in zip(np.diff(times), forcing.which, shocks, strict=True):
            before, w = w, forcing.transitions[which] @ w + shock
            mean, change = h * generators[0] + w[2] * generators[1], (w[0] - before[0]) * generators[1]
            x = x.reshape(2, 3) @ expm(mean + h / 12 * (change @ mean - mean @ change)).T
            rows.append(np.append(x, w))
        return np.array(rows)

    seen, white = ~np.isnan(target := problem.values.reshape(6, 6)), np.zeros(24)
    white[:6] = np.eye(3)[:2].ravel() / roots[0][0, 0]
    for _ in range(14):
        slopes = np.stack([joint(white + 1e-20j * way).imag / 1e-20 for way in np.eye(24)], axis=-1)
        jacobian, residual = slopes[:, :6][seen] / 0.05, (target - joint(white)[:, :6])[seen] / 0.05
        curvature = np.eye(24) + jacobian.T @ jacobian
        white = white + np.linalg.solve(curvature, jacobian.T @ residual - white)
    assert_allclose(means, joint(white), atol=1e-9)
    assert_allclose(covs.reshape(6, 9, 9), slopes @ np.linalg.solve(curvature, slopes.mT), atol=1e-9)
    squares = residual @ residual + white @ white + np.linalg.slogdet(curvature)[1]
    assert evidence == pytest.approx(-(squares + seen.sum() * np.log(2 * np.pi * 0.05**2)) / 2, abs=1e-9)


@pytest.mark.parametrize(
    ("model", "times", "sequences"),
    [(EXAMPLE, TIMES, 3), (KUBO, np.linspace(0, 8, 20), 1), (SPARSE, 2 * TIMES, 3), (THREE, TIMES, 2)],
)
def test_bands_cover_the_truth(model, times, sequences):
    forces, states = [], []
    for seed in range(100):
        values, state, force = simulated(model, times, np.eye(model.basis.shape[1])[:sequences], seed)
        posterior = model.smooth(ut.Sequences(values, time=times))
        forces.append((posterior["force"].mean - force) / posterior["force"].sd)
        states.append((posterior.mean - state.reshape(posterior.mean.shape)) / posterior.sd)
    assert 0.93 <= np.mean(np.abs(forces) < 1.96) <= 0.98
    assert 0.92 <= np.mean(np.abs(states) < 1.96) <= 0.98


def test_false_optima_in_a_long_sparse_series_are_mended():
    times = np.arange(300.0)
    sample = KUBO.sample(times=times, rng=3)
    smoother = JointSmoother(verbs.shards(KUBO._engine, sample).problem(), KUBO._system)
    assert np.abs(first_guess(smoother).path.forces - sample["force"]).max() > 2
    assert np.abs(KUBO.smooth(sample)["force"].mean - sample["force"]).max() < 0.7


def test_a_drift_of_more_than_half_a_turn_a_row():
    model = KUBO.replace(beta=[[12], [1]])
    values, _, force = simulated(model, TIMES, [[1, 0]], 0)
    assert rms(model.smooth(ut.Sequences(values, time=TIMES))["force"].mean - force) < 0.2


def test_an_answer_that_does_not_explain_the_data_says_so():
    data = ut.Sequences(simulated(EXAMPLE, TIMES, np.eye(3), 0)[0], time=TIMES)
    with pytest.warns(RuntimeWarning, match="times the noise"):
        posterior = EXAMPLE.replace(noise=0.002).smooth(data)
    assert not posterior.diagnostics["converged"] and posterior.diagnostics["misfit"] > 4


def test_blocks_give_the_same_answer(monkeypatch):
    data = EXAMPLE.sample(times=np.linspace(0, 20, 60), draws=2, rng=0)
    whole = EXAMPLE.smooth(data)
    for floats in (1, 5000):
        monkeypatch.setattr("undertow.algorithms.kalman.plan.BLOCK_FLOATS", floats)
        parts = EXAMPLE.smooth(data)
        assert_allclose(parts["force"].mean, whole["force"].mean, atol=1e-9)
        assert_allclose(parts.cov, whole.cov, atol=1e-12)
        assert parts.log_likelihood == pytest.approx(whole.log_likelihood, abs=1e-8)


@pytest.mark.parametrize("side", [1, -1])
def test_bands_beyond_the_data_stay_on_the_circle_and_cover(side):
    times, errors = np.linspace(0, 8, 21), []
    known, beyond = np.split(np.arange(21)[::side], [15])
    for seed in range(20):
        values, states, force = simulated(KUBO, times, [[1, 0]], seed)
        posterior = KUBO.smooth(ut.Sequences(values[:, known], time=times[known]), at=np.sort(times[beyond]))
        assert (posterior.sd**2 + posterior.mean**2).sum(axis=1) == pytest.approx(1, abs=0.15)
        for name, truth in [("state", states[0]), ("force", force)]:
            errors += [*((posterior[name].mean - truth[np.sort(beyond)]) / posterior[name].sd).ravel()]
    assert rms(errors) == pytest.approx(1, abs=0.2)


def test_draws_given_data_have_the_posteriors_moments():
    data = ut.Sequences(simulated(EXAMPLE, TIMES, np.eye(3)[:2], 0)[0], time=TIMES)
    posterior, sample = EXAMPLE.smooth(data), EXAMPLE.sample(given=data, draws=400, rng=0)
    for name in ("force", "state"):
        drawn = sample[name].reshape(2, 400, 15, -1)
        scaled = (drawn - posterior[name].mean.reshape(-1, 1, *drawn.shape[2:])) / posterior[name].sd.reshape(
            -1, 1, *drawn.shape[2:]
        )
        assert_allclose(scaled.mean(axis=1), 0, atol=0.2)
        assert_allclose(scaled.std(axis=1), 1, atol=0.15)
