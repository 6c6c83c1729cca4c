"""Beta, the length scales and the noise, by maximising the evidence: the forces are integrated out."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np

from undertow.arrays import Bools, Floats
from undertow.compiled.threads import parallel_map
from undertow.errors import UndertowError
from undertow.forces import smoother
from undertow.forces.problem import LEAST_NOISE, Path, Problem, System
from undertow.forces.smoother import Smoother
from undertow.gaussian.processes import Process
from undertow.learning import Fit, Learner, maximise

_NUDGE = 1e-5  # in the packed vector, for the gradient
_SETTLED = 1e-7  # posterior standard deviations
_STARTS, _REGRIDS = 2, 3


@dataclass(eq=False)
class Candidate:
    """A system, with a path near its optimum once one is known: a neighbour's is a warm start."""

    system: System
    path: Path | None = None


class Evidence(Learner[Candidate]):
    """`free` has an entry for each of beta, then each length scale, then the noise. The grid stays fixed."""

    def __init__(self, problem: Problem, like: System, free: Bools, build: Callable[[System], Any]) -> None:
        self.free, self.build, self.floor = free, build, LEAST_NOISE * problem.size
        self.sizes = problem.sizes(like)
        self.time = 1 / like.frequency
        self.beta_unit = like.beta_unit()
        self.free_parameters = int(free.sum())
        self.observations = int(problem.seen.any(axis=2).sum())

    def statistics(self, parameters: Candidate, shard: Problem) -> tuple[float, Any]:
        engine = Smoother(shard, parameters.system, self.sizes)
        found = engine.settle(parameters.path or engine.search().path, _SETTLED)
        parameters.path = found.path
        return found.evidence if found.settled else -math.inf, (shard, found)

    def gradient(self, parameters: Candidate, statistics: Any) -> Floats:
        """By differences, since the evidence also moves with the path about which it is linearised."""
        (problem, found), vector = statistics, self.pack(parameters)

        def slope(nudge: Floats) -> float:
            engine = Smoother(problem, self.unpack(vector + nudge, parameters).system, self.sizes)
            return (engine.settle(found.path, _SETTLED).evidence - found.evidence) / _NUDGE

        nudges = list(_NUDGE * np.eye(len(vector)))
        return np.array(parallel_map(slope, nudges) if len(problem.times) > 200 else list(map(slope, nudges)))

    def pack(self, parameters: Candidate) -> Floats:
        system = parameters.system
        scales = [math.log(kernel.length_scale / self.time) for kernel in system.kernels]
        # As a hyperbolic cosine the noise has a floor, and a smooth optimum on it.
        noise = math.acosh(max(system.noise / self.floor, 1.0))
        return np.concatenate([(system.beta / self.beta_unit).ravel(), scales, [noise]])[self.free]

    def unpack(self, vector: Floats, like: Candidate) -> Candidate:
        system, whole = like.system, np.zeros(len(self.free))
        whole[self.free], size = vector, system.beta.size
        moved = whole[:size].reshape(system.beta.shape) * self.beta_unit
        beta = np.where(self.free[:size].reshape(moved.shape), moved, system.beta)
        kernels = tuple(
            kernel.replace(length_scale=math.exp(log) * self.time) if free else kernel
            for kernel, log, free in zip(system.kernels, whole[size:], self.free[size:], strict=False)
        )
        noise = self.floor * math.cosh(whole[-1]) if self.free[-1] else system.noise
        return Candidate(System(system.basis, beta, kernels, noise), like.path)

    def flaw(self, parameters: Candidate, statistics: Any) -> str | None:
        """Whether the residuals are too large, or follow a pattern: a learned noise grows to hide the first."""
        problem, found = statistics
        ratio, poor = problem.misfit(found.path.states, parameters.system.noise)
        if poor or problem.patterned(found.path.states):
            return (
                f"the residuals, {ratio:.2f} times the noise, do not look like noise: this is a false optimum, "
                "or the model needs other forces or another basis"
            )
        return None

    def canonical(self, parameters: Candidate) -> Candidate:
        """Each force's largest coefficient is positive, and forces that can trade places go strongest first."""
        system, path = parameters.system, parameters.path
        assert path is not None
        rows, count = system.beta[1:], len(system.kernels)
        free = self.free[len(rows[0]) : system.beta.size].reshape(rows.shape)
        largest = rows[np.arange(count), np.abs(rows / self.beta_unit).argmax(axis=1)]
        signs = np.where((largest < 0) & (free | (rows == 0)).all(axis=1), -1.0, 1.0)
        order = np.arange(count)
        if (
            self.free[len(rows[0]) : -1].all()
            and len({repr(k.replace(length_scale=1)) for k in system.kernels}) == 1
        ):
            order = np.argsort(-system.rates[1:], kind="stable")
        beta = np.vstack([system.beta[0], (rows * signs[:, None])[order] + 0.0])
        path = Path(path.states, (path.forces * signs)[:, order], (path.integrals * signs)[:, order])
        return Candidate(replace(system, beta=beta, kernels=tuple(system.kernels[r] for r in order)), path)

    def model(self, parameters: Candidate) -> Any:
        return self.build(parameters.system)

    def estimates(self, parameters: Candidate) -> Mapping[str, Floats]:
        system = parameters.system
        scales = np.array([kernel.length_scale for kernel in system.kernels])
        return {"beta": system.beta, "length_scale": scales, "noise": np.array(system.noise)}


@dataclass
class Search:
    """One call of `fit` or `learn`: which starts are climbed, and what happens if they end badly."""

    problem: Problem
    free: Bools
    build: Callable[[System], Any]
    max_iter: int
    tol: float
    progress: bool | None

    def __post_init__(self) -> None:
        values, free = self.problem.values, int(self.free.sum())
        cells = np.maximum(self.problem.seen.sum(axis=(0, 2)) - values.shape[2], 0).sum()
        if cells <= free:
            raise UndertowError(
                f"The data have {cells} values beyond the starting states, too few to learn {free} parameters. "
                "Give more data, or fix some parameters."
            )

    @np.errstate(all="ignore")
    def fit(self, system: System, by_em: bool, order: int | None) -> Fit:
        floor = LEAST_NOISE * self.problem.size
        if self.free[-1]:
            system = replace(system, noise=max(system.noise, 10 * floor))
        smoother.grid(self.problem, system)  # refuse what is too large before any work
        starts = [system]
        if by_em:
            from undertow.forces.successive import em_start  # it loads SciPy

            free = self.free[: system.beta.size].reshape(system.beta.shape)
            starts = [em_start(self.problem, system, order, free, 10 * floor if self.free[-1] else None)]
        fit = self._climb(starts)
        if _finished(fit) and (others := self._starts(system)[:_STARTS]):
            # The data's own starts are climbed if this fit is flawed, or if one already beats it.
            if not fit.converged or others[0][0] > fit.log_likelihood:
                return _better(fit, self._climb([start for _, start in others]))
        return fit

    @np.errstate(all="ignore")
    def learn(self, blank: System) -> Fit:
        starts = [start for _, start in self._starts(blank)]
        if not starts:
            smoother.grid(self.problem, replace(blank, noise=self.problem.size))
            raise UndertowError("The data suggest no starting point. Build a LatentForce and call its fit.")
        fit = self._climb(starts[:_STARTS])
        if _finished(fit) and not fit.converged and starts[_STARTS:]:
            return _better(fit, self._climb(starts[_STARTS:]))
        return fit

    def _starts(self, like: System) -> list[tuple[float, System]]:
        """The data's starting points after their evidence, best first, with the fixed numbers of `like`."""
        learner, ranked = Evidence(self.problem, like, self.free, self.build), []
        for options in _guesses(self.problem, like.basis, like.kernels):
            mixed = [
                learner.unpack(learner.pack(Candidate(each)), Candidate(like)).system for each in options
            ]
            ranked.append(max(((_evidence(self.problem, each), each) for each in mixed), key=itemgetter(0)))
        return sorted((pair for pair in ranked if pair[0] > -math.inf), key=itemgetter(0), reverse=True)

    def _climb(self, starts: list[System]) -> Fit:
        """The best fit from `starts`. If its numbers call for another grid, it goes on from there on that."""
        grid = max((smoother.grid(self.problem, start) for start in starts), key=lambda each: len(each.times))
        history: list[float] = []
        for _ in range(_REGRIDS):
            learner, left = Evidence(grid, starts[0], self.free, self.build), self.max_iter
            fit = maximise(
                learner, [grid], map(Candidate, starts), tol=self.tol, progress=self.progress, finalists=1,
                max_iter=left - len(history) + 1 if history else left,
            )  # fmt: skip
            history = [*history[:-1], *fit.history]
            if not _finished(fit):
                break
            starts, used = [fit.model._system], grid
            grid = smoother.grid(self.problem, starts[0])
            # Afresh, the smoother may find a better path than the one that was carried along.
            if (
                np.array_equal(grid.times, used.times)
                and _evidence(grid, starts[0]) < fit.log_likelihood + 0.1
            ):
                break
        fit.history = np.array(history)
        return fit


def _finished(fit: Fit) -> bool:
    return not fit.stop_reason.startswith(("interrupted", "reached"))


def _better(first: Fit, second: Fit) -> Fit:
    return max(first, second, key=lambda fit: (fit.converged, fit.log_likelihood))


def _evidence(problem: Problem, system: System) -> float:
    try:
        found = Smoother(smoother.grid(problem, system), system).search(patient=False)
    except UndertowError:
        return -math.inf
    return found.evidence if found.settled else -math.inf


def _guesses(problem: Problem, basis: Floats, kernels: tuple[Process, ...]) -> Iterator[list[System]]:
    """Regress differences of the data on the basis: the mean is the drift, the principal axes the forces.

    Close rows differ mostly by noise, so this is done over longer and longer strides.
    """
    filled, norms = problem.interpolated(), np.linalg.norm(basis, axis=(1, 2))
    nodes, stride = np.flatnonzero(problem.seen.any(axis=(1, 2))), 1
    while stride == 1 or (len(nodes) > 8 * stride and stride < 1000):
        at = nodes[::stride]
        alive, gaps = problem.alive[at[1:]] & problem.alive[at[:-1]], np.diff(problem.times[at])
        middles = (filled[at[1:]] + filled[at[:-1]]) / 2 * alive[..., None] / problem.size
        moves = (np.diff(filled[at], axis=0) * alive[..., None]).reshape(len(gaps), -1, 1) / problem.size
        design = np.einsum("dkl,nsl->nskd", basis / norms[:, None, None], middles).reshape(
            len(gaps), -1, len(basis)
        )
        gram = design.swapaxes(1, 2) @ design
        ridge = (1e-2 * np.einsum("ndd->n", gram) / len(basis) + 1e-12)[:, None, None] * np.eye(len(basis))
        turns = np.linalg.solve(gram + ridge, design.swapaxes(1, 2) @ moves)[..., 0]
        gap, drift = float(np.median(gaps)), turns.sum(axis=0) / gaps.sum()
        spread = (turns - gaps[:, None] * drift).T / np.maximum(gaps, gap)
        variances, axes = np.linalg.eigh(spread @ spread.T / len(gaps))
        strengths = np.sqrt(variances.clip(min=max(0.01 * variances[-1], (0.1 / gaps.sum()) ** 2)))
        beta = np.vstack([drift, (axes * strengths).T[::-1][: len(kernels)]]) / norms
        # Unequal length scales let the forces find their own directions.
        yield [
            System(
                basis,
                beta,
                tuple(k.replace(length_scale=span * gap * 1.2**-r) for r, k in enumerate(kernels)),
                noise,
            )
            for span, noise in product((1.5, 4.0), (0.03 * problem.size, 0.2 * problem.size))
        ]
        stride *= 3
