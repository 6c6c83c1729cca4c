"""The method of successive approximations: annealed EM in windows, then Gauss–Newton with λ → ∞.

M Picard steps from an anchor leave an error of about θ^(M+1) / (M+1)!, where θ is the integral of ‖A‖ from
the anchor. That bound and the noise decide the windows, the order and how far λ is raised.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
from scipy.special import softmax

from undertow.arrays import Bools, Floats, Ints
from undertow.compiled.threads import one_blas_thread
from undertow.errors import TooLarge
from undertow.learning import Local, maximise
from undertow.models.latent_force.classical import dense
from undertow.models.latent_force.classical.chain import Chain, Guess, Window
from undertow.models.latent_force.classical.dense import Estimate, LeastSquares, Linear, Point
from undertow.models.latent_force.ode.problem import MOST_ORDER, START_SPREAD, Problem, System

_REACH = 1.5  # θ in a window, unless the order cannot bear that much
_WIDEST_FOR_EM = 4.0  # θ across a gap in the data that EM still tries to bridge
_NODES = 24  # in a window, where the data leave a choice: its cost is cubic
_MOST_STACKED = 400  # the length of a layer in EM
_EM_PASSES = 6  # for each λ


def truncation(theta: float, order: int) -> float:
    """The relative error that `order` Picard steps leave."""
    return math.prod(theta / m for m in range(1, order + 2))


def _order_for(theta: float, tolerance: float) -> int:
    return next((m for m in range(1, MOST_ORDER) if truncation(theta, m) <= tolerance), MOST_ORDER)


def _grid(problem: Problem, system: System) -> Problem:
    """A grid on which the trapezoid rule is as good as the data."""
    # The drift's error adds up for as long as a force could be mistaken for it.
    memory = min(max(kernel.length_scale for kernel in system.kernels), problem.gaps.sum())
    step = math.sqrt(min(0.16, 48 * problem.tolerance(system)) / max(1, system.rates[0] * memory)) / system.frequency
    return dense.grid(problem, system, dense.resolution(problem, system, step), "successive")


def _cuts(turned: Floats, allowed: Ints, reach: float) -> list[int]:
    """The ends of windows, among the nodes `allowed`. `turned` is the integral of ‖A‖ up to each node."""
    cuts = [int(allowed[0])]
    for node, following in pairwise(allowed[1:].tolist()):
        if turned[following] - turned[cuts[-1]] > 2 * reach or following - cuts[-1] > _NODES:
            cuts.append(node)
    return [*cuts, int(allowed[-1])]


def _middle(turned: Floats, first: int, last: int) -> int:
    return first + int(np.abs(turned[first : last + 1] - (turned[first] + turned[last]) / 2).argmin())


def annealed_em(
    problem: Problem, system: System, factor: Floats, order: int | None, free: Bools | None, floor: float | None
) -> Guess:
    """EM on the chain of layers, with λ raised in stages, in windows that begin and end at observations."""
    turned = system.rate * (problem.times - problem.times[0])
    observed, size = problem.rows, problem.values.shape[2]
    spans = [
        (first, last, (turned[last] - turned[first]) / 2)
        for first, last in pairwise(_cuts(turned, observed, _REACH) if len(observed) > 1 else [])
        if turned[last] - turned[first] <= 2 * _WIDEST_FOR_EM and (last - first) * size <= _MOST_STACKED
    ]
    windows = [Window.over(problem.times, a, b, _middle(turned, a, b)) for a, b, _ in spans]
    anchors = problem.interpolated()[[window.nodes.start + window.anchor for window in windows]]
    guess = Guess(np.zeros(factor.shape[2]), system.beta, anchors, 0.0, float(np.mean(system.noise)))
    if not windows:
        return guess
    theta, noise = max(span[2] for span in spans), guess.noise / problem.size
    order = order or _order_for(theta, noise)
    chain = Chain(problem, system, factor, windows, order, free, floor)
    # The layers' jolts must cover the truncation, and below the noise EM crawls.
    least = min(0.1, max(truncation(theta, order), noise, 0.01))
    for jolt in np.geomspace(0.1, least, 1 + math.ceil(math.log(0.1 / least, 4))):
        guess = guess._replace(precision=order / (jolt * chain.spread) ** 2)
        fit = maximise(chain, Local(chain.values), [guess], max_iter=_EM_PASSES, tol=0.01, progress=False)
        if fit.interrupted:
            raise KeyboardInterrupt
        guess = fit.model
    return guess


@one_blas_thread()
def em_start(problem: Problem, system: System, order: int | None, free: Bools, floor: float | None) -> System:
    """Beta and the noise by their closed-form M-steps."""
    problem = dense.grid(problem, system, 0.3 / system.frequency, "successive")
    guess = annealed_em(problem, system, dense.force_factor(system, problem.times), order, free, floor)
    return replace(system, beta=guess.beta, noise=system.noise * guess.noise / np.mean(system.noise))


class Expansions(LeastSquares):
    """The last layer in every window, as a function of the forces and of v, the anchors' states over `spread`.

    Neighbours are tied where they meet. In a `soft` mixture each window reaches on to the next anchors, and
    `weights` shares each observation among the windows that cover it.
    """

    def __init__(
        self, problem: Problem, system: System, factor: Floats, turned: Floats, cuts: Any, order: int, soft: bool
    ) -> None:
        nodes, _, size = problem.values.shape
        anchors = [_middle(turned, first, last) for first, last in pairwise(cuts)]
        ends = zip([0, *anchors[:-1]], [*anchors[1:], nodes - 1], strict=True) if soft else pairwise(cuts)
        spans = [(*pair, anchor) for pair, anchor in zip(ends, anchors, strict=True)]
        # A node has a copy in each window that covers it.
        self.node = np.concatenate([np.arange(first, last + 1) for first, last, _ in spans])
        self.window = np.repeat(np.arange(len(spans)), [last - first + 1 for first, last, _ in spans])
        super().__init__(problem, system, factor, (len(self.node) + 2 * len(spans)) * size, len(spans) * size)
        if order * size**2 * factor.shape[1] * max(b - a for a, b, _ in spans) ** 3 > 2e10:
            raise TooLarge("These windows hold too many nodes. Ask for more windows, or leave windows= out.")
        self.windows = [Window.over(problem.times, *span) for span in spans]
        self.order, self.sizes = order, problem.sizes(system)
        self.spread = START_SPREAD * math.sqrt(len(spans)) * self.sizes
        self.theta = float(np.abs(turned[self.node] - turned[anchors][self.window]).max())
        self.owner = np.searchsorted(cuts[1:-1], np.arange(nodes), "right")
        self.own = np.flatnonzero(self.window == self.owner[self.node])
        joints = np.array(cuts[1:-1], np.int64)
        before = np.isin(self.node * len(spans) + self.window, joints * len(spans) + np.arange(len(joints)))
        self.ties = np.flatnonzero(before), self.own[joints]
        self.weights = np.zeros((len(self.node), len(problem.spans)))
        self.weights[self.own] = 1

    def tightness(self, slack: float) -> Floats:
        return self.problem.alive[self.node[self.ties[0]], :, None] / (slack * self.sizes)

    def layers(self, forces: Floats) -> Iterator[tuple[Floats, Floats]]:
        """For each window: the layers' matrices, (M + 1, n, K, K), and the last one's derivative in u."""
        generators = self.system.generators
        field = generators[0] + np.tensordot(forces, generators[1:], 1)
        start = np.diag(self.spread)
        for nodes, _, integral in self.windows:
            local, count, diagonal = field[nodes], len(integral), np.arange(len(integral))
            layers = [np.broadcast_to(start, local.shape)]
            slope = np.zeros((*local.shape, count, len(generators) - 1))
            for _ in range(self.order):
                pushed = (local @ slope.reshape(count, len(start), -1)).reshape(slope.shape)
                pushed[diagonal, :, :, diagonal] += (generators[1:, None] @ layers[-1]).transpose(1, 2, 3, 0)
                slope = (integral @ pushed.reshape(count, -1)).reshape(slope.shape)
                layers.append(start + (integral @ (local @ layers[-1]).reshape(count, -1)).reshape(local.shape))
            yield np.array(layers), slope.reshape(*local.shape, -1)

    def linearise(self, forces: Floats) -> Linear:
        """The state in every copy, and the differences between neighbours."""
        layers, slopes = zip(*self.layers(forces), strict=True)
        size, count = len(self.sizes), len(self.windows)
        design = np.zeros((len(self.node), size, count, size))
        design[np.arange(len(self.node)), :, self.window] = np.concatenate([each[-1] for each in layers])

        def with_ties(copies: Floats) -> Floats:
            return np.concatenate([copies, copies[self.ties[0]] - copies[self.ties[1]]])

        def slope(v: Floats) -> Floats:
            parts = zip(self.windows, v.reshape(count, size), slopes, strict=True)
            moved = [(mu @ local) @ self.factor[w.nodes].reshape(local.shape[-1], -1) for w, mu, local in parts]
            return with_ties(np.concatenate(moved))

        return Linear(with_ties(design.reshape(len(self.node), size, -1)), slope)

    def share(self, point: Point) -> None:
        """The mixture's E-step: weights ∝ π_j N(y_n; window j at t_n, σ² I), with π their average."""
        means = point.v @ self.linearise(self.factor @ point.u).design[: len(self.node)].mT
        squares = np.nansum((self.problem.values[self.node] - means) ** 2 / self.system.variances, axis=2)
        used = self.problem.seen[self.node].any(axis=2)
        totals = np.bincount(self.window, (self.weights * used).sum(axis=1))
        logs = np.full((len(self.owner), len(self.windows), len(point.v)), -np.inf)
        logs[self.node, self.window] = np.log(totals + 1e-3)[self.window, None] - squares / 2
        self.weights = softmax(logs, axis=1)[self.node, self.window]

    def diagnostics(self, point: Point) -> dict[str, Any]:
        """The layers, (M + 1, N, S, K), and each node's window, with whatever else describes the expansion."""
        matrices = np.concatenate([each for each, _ in self.layers(self.factor @ point.u)], axis=1)[:, self.own]
        anchored = point.v.reshape(len(point.v), len(self.windows), -1)[:, self.owner]
        weights = np.zeros((len(self.owner), len(point.v), len(self.windows)))
        weights[self.node, :, self.window] = self.weights
        return {
            "layers": np.einsum("mnkl,snl->mnsk", matrices, anchored),
            "weights": weights,
            "window": np.broadcast_to(self.owner[:, None], weights.shape[:2]),
            "truncation": truncation(self.theta, self.order) * self.problem.size,
        }


def solve(problem: Problem, system: System, order: int | None, windows: int | None, soft: bool) -> Estimate:
    """The forces by annealed EM, finished by Gauss–Newton. An `order` or a count of `windows` is kept to."""
    tolerance = problem.tolerance(system)
    reach = _REACH
    if order is not None and windows is None:  # the windows' errors add up, so halve the tolerance
        reach = min(reach, (tolerance / 2 * math.factorial(order + 1)) ** (1 / (order + 1)))
    reach /= 1 + soft
    problem = dense.grid(_grid(problem, system), system, reach / max(system.rate, 1e-300), "successive")
    factor = dense.force_factor(system, problem.times)
    nodes, tightest = np.arange(len(problem.times)), tolerance / 2

    def expansions(speeds: Floats) -> Expansions:
        turned = np.concatenate([[0], (problem.gaps * (speeds[1:] + speeds[:-1]) / 2).cumsum()])
        cuts: Any = _cuts(turned, nodes, reach)
        if windows is not None and len(nodes) > 1:
            evenly = np.linspace(problem.times[0], problem.times[-1], min(windows, len(nodes)) + 1)
            cuts = np.unique(problem.times.searchsorted(evenly))
        theta = float(np.diff(turned[cuts]).max()) * (1 if soft else 0.5)
        return Expansions(problem, system, factor, turned, cuts, order or _order_for(theta, tolerance / 4), soft)

    method = expansions(np.full(len(nodes), system.rate))  # it refuses what is too large before EM runs
    start = annealed_em(problem, system, factor, order, free=None, floor=None).u
    point, _ = method.anneal(start, 0.05, tightest)
    # The forces are now known, so the bound can be too: cut the windows by it and settle again.
    field = system.balanced[0] + np.tensordot(factor @ point.u, system.balanced[1:], 1)
    method = expansions(np.linalg.norm(field, 2, axis=(1, 2)))
    point, settled = method.minimise(point.u, tightest)
    if soft:
        for _ in range(10):
            before = point.u
            method.share(point)
            point, settled = method.minimise(before, tightest)
            if point.u is before:
                break
    return problem, method.moments(point, tightest), {"converged": settled} | method.diagnostics(point)
