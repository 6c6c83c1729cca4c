"""Independent statements of the model: exact Gaussian-process draws, an ODE solver, and the shared cases."""

import json
from functools import cache

import numpy as np
from scipy.integrate import solve_ivp
from scipy.interpolate import CubicSpline

import undertow as ut

BETA = [[0.1, 0, 0], [-0.5, 0.31, 0.11]]
EXAMPLE = ut.LatentForce(ut.so(3), BETA, [ut.RBF(1.0)], 0.01)
TIMES = np.linspace(0, 6, 15)


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@cache
def _root(kernel, end):
    grid = np.linspace(0, end, int(25 * end / kernel.length_scale))
    values, axes = np.linalg.eigh(kernel.covariance(grid[:, None] - grid))
    return grid, axes * np.sqrt(values.clip(min=0))


def draw_force(kernel, end, rng):
    grid, root = _root(kernel, end)
    return CubicSpline(grid, root @ rng.standard_normal(len(grid)))


def integrate(model, forces, times, starts, tolerance=1e-11):
    """States of shape (sequences, times, K)."""
    generators, starts = np.tensordot(model.beta, model.basis, 1), np.atleast_2d(starts)

    def slope(t, x):
        field = generators[0] + sum(force(t) * each for force, each in zip(forces, generators[1:], strict=True))
        return (x.reshape(starts.shape) @ field.T).ravel()

    solved = solve_ivp(slope, times[[0, -1]], starts.ravel(), "DOP853", times, rtol=tolerance, atol=tolerance)
    return solved.y.reshape(*starts.shape, -1).swapaxes(1, 2)


def simulated(model, times, starts, seed):
    """Observations (sequences, times, K), the states behind them, and the forces (times, R)."""
    rng = np.random.default_rng(seed)
    forces = [draw_force(kernel, times[-1], rng) for kernel in model.kernels]
    states = model.sample(times=times, start=starts, forces=forces)["state"].reshape(len(starts), len(times), -1)
    noisy = states + model.noise * rng.standard_normal(states.shape)
    return noisy, states, np.column_stack([force(times) for force in forces])


def shared_case(folder, name):
    case = json.loads((folder / "forces" / f"{name}.json").read_text())
    kernel = {"rbf": ut.RBF, "matern52": ut.Matern}[case["kernel"]["type"]](case["kernel"]["length_scale"])
    model = ut.LatentForce(case["basis"], case["beta"], [kernel] * (len(case["beta"]) - 1), case["noise_sd"])
    data = ut.Sequences(np.array(case["observations"]), time=np.array(case["times"]))
    return model, data, np.transpose(case["true_force"]), case["baselines"]
