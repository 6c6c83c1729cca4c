"""Gradient matching: a Gaussian process for each coordinate, whose derivative must agree with the ODE."""

import numpy as np
from scipy.linalg import solve_triangular

from undertow.arrays import Floats
from undertow.models.latent_force.classical import dense
from undertow.models.latent_force.classical.dense import Estimate, LeastSquares, Linear
from undertow.models.latent_force.ode.problem import START_SPREAD, Problem, System
from undertow.models.linear_gaussian.processes import RBF

_NUGGET = 1e-12


class Matching(LeastSquares):
    """Each coordinate is `root @ v` with v ~ N(0, I), and the mean of its derivative is `derivative @ v`."""

    def __init__(self, problem: Problem, system: System, length_scale: float) -> None:
        nodes, sequences, size = problem.values.shape
        super().__init__(problem, system, dense.force_factor(system, problem.times), 3 * nodes * size, nodes * size)
        lags = (problem.times[:, None] - problem.times) / length_scale
        values = RBF().covariance(lags)
        self.root = np.linalg.cholesky(values + _NUGGET * nodes * np.eye(nodes))
        derivative = solve_triangular(self.root, (-lags * values).T, lower=True).T
        self.derivative = derivative / length_scale
        self.doubts, self.axes = np.linalg.eigh(((1 - lags**2) * values - derivative @ derivative.T) / length_scale**2)
        spread = START_SPREAD * problem.sizes(system)
        self.generators = system.generators * spread / spread[:, None]
        self.states = np.kron(self.root, np.diag(spread)).reshape(nodes, size, -1)
        self.node = self.own = np.arange(nodes)
        self.weights = np.ones((nodes, sequences))

    def tightness(self, slack: float) -> Floats:
        variances = np.maximum(self.doubts, 0) + (slack * self.system.frequency / START_SPREAD) ** 2
        return np.broadcast_to(variances[:, None, None] ** -0.5, self.problem.values.shape)

    def linearise(self, forces: Floats) -> Linear:
        """The states, and how far their derivatives are from the ODE's along the axes of their doubt."""
        nodes, size, _ = self.states.shape
        field = self.generators[0] + np.tensordot(forces, self.generators[1:], 1)
        mismatch = np.einsum("nkl,nm->nkml", field, self.root).reshape(nodes, -1)
        mismatch -= np.kron(self.derivative, np.eye(size)).reshape(nodes, -1)

        def slope(v: Floats) -> Floats:
            pushes = np.einsum("rkl,nl->nkr", self.generators[1:], self.root @ v.reshape(nodes, size))
            moved = np.tensordot(self.axes.T, pushes @ self.factor, 1)
            return np.concatenate([np.zeros_like(moved), moved])

        return Linear(np.concatenate([self.states, (self.axes.T @ mismatch).reshape(self.states.shape)]), slope)


def solve(problem: Problem, system: System) -> Estimate:
    """The joint MAP of states and forces. Nodes between the observations remove the bias of sparse data."""
    step = dense.resolution(problem, system, 0.5 / system.frequency)
    method = Matching(dense.grid(problem, system, step, "gradient_matching"), system, 2 * step)
    tightest = problem.tolerance(system)
    point, settled = method.anneal(np.zeros(method.factor.shape[2]), 0.5, tightest)
    return method.problem, method.moments(point, tightest), {"converged": settled}
