"""The default method: linearise about a path, smooth, and repeat.

This is Gauss–Newton with multiple shooting. At the optimum, the smoother's covariances are the Laplace bands and
its likelihood is the Laplace evidence. `joint` and `reduced` are two exact ways to smooth the linearised model.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from undertow.arrays import Floats
from undertow.models.latent_force.ode.problem import End, Moments, Path, Problem, System, log_density_offset

_SETTLED = 0.01  # the distance from the optimum, in posterior standard deviations
_PASSES = 60
_REMEMBERED = 5  # earlier passes, to extrapolate from


class Step(NamedTuple):
    """One pass of the smoother."""

    evidence: float
    path: Path
    sd: Path  # roughly the posterior's, to measure steps by
    strain: Floats  # at each node, the largest of the forces and their derivatives, in prior standard deviations


class Found(NamedTuple):
    path: Path
    evidence: float
    settled: bool
    strain: Floats
    ratio: float = 0.1  # of a step to the one before, near the optimum
    sd: Path | None = None
    rivals: tuple["Rival", ...] = ()


class Rival(NamedTuple):
    """Another optimum, which is known on some `nodes` and differs from the best on a `stretch` of them."""

    nodes: slice
    path: Path
    stretch: slice  # counted from the first of `nodes`
    odds: float  # its evidence over the best's

    @property
    def place(self) -> slice:
        """The stretch, counted from the first node of all."""
        return slice(self.nodes.start + self.stretch.start, self.nodes.start + self.stretch.stop)

    def within(self, best: Path) -> Path:
        return best.spliced(self.place, self.path.part(self.stretch))


class LaplaceSmoother(ABC):
    """One system on one grid. Each method linearises about `path`, and raises `FloatingPointError` on overflow."""

    def __init__(self, problem: Problem, system: System, sizes: Floats | None = None) -> None:
        self.problem, self.system = problem, system
        self.sizes = problem.sizes(system) if sizes is None else sizes

    @cached_property
    def offset(self) -> float:
        """The part of the evidence that no path changes."""
        if not (self.system.manifold or self.system.outliers):
            return 0.0
        return log_density_offset(self.system, self.problem.tally, self.problem.size)

    @abstractmethod
    def step(self, path: Path, slack: float) -> Step:
        """`slack` adds noise to x: in the time that the forces take to move it by its size, this share of that."""

    @abstractmethod
    def evidence(self, path: Path) -> float: ...

    @abstractmethod
    def posterior(self, path: Path) -> tuple[float, Moments, list[End]]:
        """The evidence, the marginals on every node, and all that a prediction needs of the first and last."""

    @abstractmethod
    def draws(self, path: Path, count: int, rng: np.random.Generator) -> Iterator[Path]:
        """From the posterior: its mean, plus the smoother's error on a simulation (Durbin and Koopman)."""

    def pilot(self) -> "LaplaceSmoother":
        """The smoother on which to search for the forces. It may hold only a few of the sequences."""
        return self

    def follow(self, found: Found) -> Found:
        """The optimum near the one that the `pilot` found."""
        return found

    def on(self, problem: Problem) -> Self:
        """The same smoother for other data."""
        return type(self)(problem, self.system, self.sizes)

    def evidence_by_sequence(self, path: Path) -> Floats:
        """Each sequence's log-likelihood given those before it."""
        totals, values = [self.evidence(path)], self.problem.given.copy()
        for last in range(values.shape[1] - 1, 0, -1):
            values[:, last] = np.nan
            fewer = replace(self.problem, values=values, rejected=None).rejecting(self.problem.outlying)
            totals.append(self.on(fewer).evidence(path))
        return np.diff([0, *totals[::-1]])

    def settle(self, path: Path, until: float = _SETTLED, slack: float = 0.0, passes: int = _PASSES) -> Found:
        """Iterate from `path` to within `until` of an optimum.

        Long steps that stop shrinking are damped. Short ones that shrink slowly, as they do when the
        residuals are large, are extrapolated.
        """
        length, before, slowest, settled = 1.0, math.inf, 0.1, False
        trail: list[tuple[Path, Floats]] = []
        for _ in range(passes):
            try:
                evidence, new, sd, strain = self.step(path, slack)
            except FloatingPointError:
                return Found(path, -math.inf, False, np.zeros(len(path.states)))
            change = np.concatenate([((new[at] - path[at]) / (sd[at] + 1e-150)).ravel() for at in (0, 1)])
            step = float(np.abs(change).max())
            # Steps shrink geometrically, which tells how far there is to go. If tiny ones do not, it is rounding.
            ratio = min(max(step / before, 0.1), 0.99)
            if step * ratio / (1 - ratio) <= until or before <= step < 1e-4:
                path, settled = new, True
                break
            trail = [*trail[-_REMEMBERED:], (new, change)] if step < 2 else []
            slowest = max(slowest, ratio) if len(trail) > 1 else 0.1
            if slowest > 0.3:
                path = _extrapolated(trail)
            else:
                length = min(1.0, 1.5 * length) if step < 0.9 * before else max(0.1, 0.6 * length)
                path = new if length == 1 else _blend([new, path], [length, 1 - length])
            before = step
        return Found(path, evidence, settled, strain, slowest, sd)


def _blend(paths: Sequence[Path], weights: Sequence[float]) -> Path:
    return Path(*(np.tensordot(weights, parts, 1) for parts in zip(*paths, strict=True)))


def _extrapolated(trail: list[tuple[Path, Floats]]) -> Path:
    """Anderson's mix of some paths: the one in which the changes that led to them cancel best."""
    paths, changes = zip(*trail, strict=True)
    weights = np.linalg.lstsq((changes[-1] - np.array(changes[:-1])).T, changes[-1], rcond=1e-6)[0]
    return _blend(paths, [*weights, 1 - weights.sum()])
