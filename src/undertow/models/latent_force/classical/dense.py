"""Gauss–Newton for the classical methods, which hold every value of the forces in one vector.

The forces on the grid are `factor @ u` with u ~ N(0, I). Given them, both methods are linear least squares in
a vector v ~ N(0, I) for each sequence. So v is solved exactly and projected out, and the steps are in u alone.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy.linalg import block_diag, cho_solve, cholesky, solve_triangular
from scipy.linalg.lapack import dpstrf

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.errors import TooLarge
from undertow.models.latent_force.laplace.layout import engine_for
from undertow.models.latent_force.laplace.search import search
from undertow.models.latent_force.ode.problem import Moments, Problem, System

Estimate = tuple[Problem, Moments, dict[str, Any]]  # a grid, the posterior on it, and diagnostics
REMEDY = 'Leave method= out: the default, "smoother", takes time in proportion to the length.'
_MOST_FORCES = 2000  # values on the grid
_MOST_WORK = 1.5e10  # multiply-adds in one matrix product, which Ctrl-C has to wait for


def resolution(problem: Problem, system: System, step: float) -> float:
    """`step`, or less: what a force does between the nodes must be lost in the noise."""
    for kernel, rate in zip(system.kernels, system.rates[1:], strict=True):
        turn, power = rate * kernel.time_scale + 1e-9, 1 + min(kernel.smoothness, 3)
        step = min(step, kernel.time_scale * (15 * problem.tolerance(system) / turn) ** (1 / power))
    return step


def grid(problem: Problem, system: System, step: float, method: str) -> Problem:
    """The problem with no gap above `step`, if a cubic method can take that many nodes."""
    count = (problem.pieces(step).sum() + 1) * len(system.kernels)
    if count > _MOST_FORCES:
        raise TooLarge(
            f'method="{method}" needs the forces at {count:,.0f} points to reach the accuracy of these data, '
            f"and its limit is {_MOST_FORCES:,}. {REMEDY}"
        )
    return problem.subdivided(step)


def force_factor(system: System, times: Floats) -> Floats:
    """A root of the prior covariance, as (N, R, rank). Smooth forces need far fewer columns than nodes."""
    roots = []
    for kernel in system.kernels:
        root, order, rank, _ = dpstrf(kernel.covariance(times[:, None] - times), tol=1e-11, lower=1)
        roots.append(np.tril(root)[np.argsort(order), :rank])
    return np.ascontiguousarray(block_diag(*roots).reshape(len(roots), len(times), -1).swapaxes(0, 1))


class Linear(NamedTuple):
    """Values that are `design @ v`, and their derivative in u at a given v."""

    design: Floats
    slope: Callable[[Floats], Floats]


class Point(NamedTuple):
    u: Floats
    v: Floats  # a row for each sequence
    cost: float  # twice the negative log posterior
    gradient: Floats  # downhill
    curvature: Floats


class LeastSquares(ABC):
    """A method gives copies of the state on some nodes, which should meet the data, and then terms that should be 0.

    `slack` is how loosely those terms hold the state to the ODE, relative to its size.
    """

    node: Ints  # of each copy
    own: Ints  # for each node, the copy that is the answer
    weights: Floats  # (copies, S): each copy's share of the observation on its node

    def __init__(self, problem: Problem, system: System, factor: Floats, rows: int, unknowns: int) -> None:
        self.problem, self.system, self.factor = problem, system, factor
        columns, sequences = unknowns + factor.shape[2], problem.values.shape[1]
        if rows * columns**2 > 2 * _MOST_WORK:
            raise TooLarge(f"This method would solve {rows:,} equations in {columns:,} unknowns. {REMEDY}")
        checks.fits_in_memory("This method", (8 * rows + sequences) * columns, REMEDY)

    @abstractmethod
    def linearise(self, forces: Floats) -> Linear:
        """The copies and then the terms, with two leading axes: one over those, and one over the coordinates."""

    @abstractmethod
    def tightness(self, slack: float) -> Floats:
        """One over the deviation of each term, as (terms, S, K)."""

    def _solved(self, linear: Linear, slack: float) -> Iterator[tuple[Floats, Floats, Floats, Floats, Floats]]:
        """For each sequence: v, the residual, its derivative in u, how v follows u, and v's Cholesky factor."""
        trust = self.problem.seen[self.node] * np.sqrt(self.weights)[..., None] / self.system.noise
        tightness = self.tightness(slack)
        for s, values in enumerate(self.problem.values[self.node].swapaxes(0, 1)):
            scales = np.concatenate([trust[:, s], tightness[:, s]])
            targets = scales * np.concatenate([values, np.zeros_like(tightness[:, s])])
            used = scales.nonzero()
            target, design = targets[used], scales[used][:, None] * linear.design[used]
            root = cholesky(design.T @ design + np.eye(design.shape[1]), lower=True, check_finite=False)
            v = cho_solve((root, True), design.T @ target, check_finite=False)
            moved = scales[used][:, None] * linear.slope(v)[used]
            follows = -cho_solve((root, True), design.T @ moved, check_finite=False)
            yield v, target - design @ v, moved + design @ follows, follows, root

    def at(self, u: Floats, slack: float) -> Point:
        vs, cost, gradient, curvature = [], float(u @ u), -u, np.eye(len(u))
        for v, residual, moved, follows, _ in self._solved(self.linearise(self.factor @ u), slack):
            vs.append(v)
            cost += float(residual @ residual + v @ v)
            gradient = gradient + moved.T @ residual - follows.T @ v
            curvature += moved.T @ moved + follows.T @ follows
        return Point(u, np.array(vs), cost, gradient, curvature)

    def minimise(self, u: Floats, slack: float, tolerance: float = 1e-4) -> tuple[Point, bool]:
        """The nearest optimum, and whether a step would gain less than `tolerance` there."""
        point, length = self.at(u, slack), 1.0
        step = np.linalg.solve(point.curvature, point.gradient)
        for _ in range(60):
            if step @ point.gradient < tolerance:
                return point, True
            try:
                trial = self.at(point.u + length * step, slack)
            except np.linalg.LinAlgError:  # so far out that the numbers overflow
                trial = point
            if trial.cost < point.cost:
                point, length = trial, min(1.0, 2 * length)
                step = np.linalg.solve(point.curvature, point.gradient)
            elif (length := length / 3) < 1e-4:
                break
        return point, False

    def anneal(self, u: Floats, loosest: float, tightest: float) -> tuple[Point, bool]:
        """Follow the optimum as the slack shrinks, which keeps clear of most false ones."""
        stages = max(1, int(np.ceil(np.log(loosest / tightest) / np.log(5))))
        for slack in np.geomspace(loosest, tightest, stages + 1)[:-1]:
            u = self.minimise(u, slack, 0.1)[0].u
        point, settled = self.minimise(u, tightest)
        # If it is a false one all the same, the default method's cheap search leads to a better.
        forces = search(engine_for(self.problem, self.system)).path.forces.ravel()
        factor = self.factor.reshape(len(forces), -1)
        start = np.linalg.solve(factor.T @ factor + 1e-8 * np.eye(factor.shape[1]), factor.T @ forces)
        other = self.minimise(np.asarray(start), tightest)
        return other if other[0].cost < point.cost - settled else (point, settled)

    def moments(self, point: Point, slack: float) -> Moments:
        """The optimum with its Laplace covariances."""

        def covariance(root: Floats, effects: Floats) -> Floats:
            flat = solve_triangular(root, effects.reshape(-1, len(root)).T, lower=True, check_finite=False)
            spread = flat.T.reshape(effects.shape)
            return np.asarray(spread @ spread.mT)

        forces, root_u = self.factor @ point.u, cholesky(point.curvature, lower=True, check_finite=False)
        linear = self.linearise(forces)
        design = linear.design[self.own]
        state_cov = [
            covariance(root_v, design) + covariance(root_u, linear.slope(v)[self.own] + design @ follows)
            for v, _, _, follows, root_v in self._solved(linear, slack)
        ]
        return Moments(point.v @ design.mT, np.stack(state_cov, axis=1), forces, covariance(root_u, self.factor))
