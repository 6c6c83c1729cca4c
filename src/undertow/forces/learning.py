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
from undertow.forces.problem import LEAST_NOISE, MOST_STRAIN, Path, Problem, System
from undertow.forces.search import first_guess, search
from undertow.forces.smoother import Smoother
from undertow.gaussian.processes import Process
from undertow.learning import MAX_ITER, Fit, Learner, Options, maximise

_FOLLOW = 2  # passes in which the path follows a nudge
_PASSES = 40
_NUDGE = 1e-4  # in the packed vector, for the gradient
_SETTLED = 1e-6  # posterior standard deviations
_STARTS, _ROUNDS = 2, 4


@dataclass(eq=False)
class Candidate:
    """A system, with a path near its optimum once one is known: a neighbour's is a warm start."""

    system: System
    path: Path | None = None


class Evidence(Learner[Candidate]):
    """`free` has an entry for each of beta, then each length scale, then the noise. The grid stays fixed."""

    def __init__(self, problem: Problem, like: System, free: Bools, build: Callable[[System], Any]) -> None:
        self.free, self.build, self.floor = free, build, LEAST_NOISE * problem.size
        self.sizes, self.time, self.beta_unit = problem.sizes(like), 1 / like.frequency, like.beta_unit()
        self.free_parameters = int(free.sum())
        self.observations = int(problem.seen.any(axis=2).sum())
        self.scales = np.ones(self.free_parameters)

    def calibrate(self, problem: Problem, start: Candidate) -> None:
        """Scale the vector by the curvature: precise data fix beta a million times better than a length scale."""
        evidence, (_, found) = self.statistics(start, problem)
        ends = self._nudged(start, problem, 1e-3, lambda engine: engine.run(found.path)[0])
        curvatures = np.abs(ends.sum(axis=0) - 2 * evidence) / 1e-6
        self.scales = np.where(curvatures < math.inf, np.maximum(np.sqrt(curvatures) / 10, 1), 1)

    def statistics(self, parameters: Candidate, shard: Problem) -> tuple[float, Any]:
        engine = Smoother(shard, parameters.system, self.sizes)
        found = engine.settle(parameters.path or search(engine).path, _SETTLED, passes=_PASSES)
        parameters.path = found.path
        return engine.run(found.path)[0] if found.settled else -math.inf, (shard, found)

    def gradient(self, parameters: Candidate, statistics: Any) -> Floats:
        """By differences, since the evidence also moves with the path about which it is linearised."""
        problem, found = statistics

        def evidence(engine: Smoother) -> float:
            path = found.path
            for _ in range(_FOLLOW):
                path = engine.path(engine.run(path, width=engine.size)[1])
            return float(engine.run(path)[0])

        below, above = self._nudged(parameters, problem, _NUDGE, evidence)
        return np.asarray((above - below) / (2 * _NUDGE))

    def _nudged(
        self, at: Candidate, problem: Problem, nudge: float, score: Callable[[Smoother], float]
    ) -> Floats:
        """The score below and above each entry of the vector."""

        def one(vector: Floats) -> float:
            return score(Smoother(problem, self.unpack(vector, at).system, self.sizes))

        vectors = list(self.pack(at) + nudge * np.kron([[-1], [1]], np.eye(self.free_parameters)))
        scores = parallel_map(one, vectors) if problem.values.size > 2000 else list(map(one, vectors))
        return np.reshape(scores, (2, -1))

    def pack(self, parameters: Candidate) -> Floats:
        system = parameters.system
        logs = [math.log(kernel.length_scale / self.time) for kernel in system.kernels]
        # As a hyperbolic cosine the noise has a floor, and a smooth optimum on it.
        noise = math.acosh(max(system.noise / self.floor, 1.0))
        whole = np.concatenate([(system.beta / self.beta_unit).ravel(), logs, [noise]])
        return np.asarray(whole[self.free] * self.scales)

    def unpack(self, vector: Floats, like: Candidate) -> Candidate:
        system, whole = like.system, np.zeros(len(self.free))
        whole[self.free], size = vector / self.scales, system.beta.size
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
        if poor or found.strain.max() > MOST_STRAIN or problem.patterned(found.path.states):
            return (
                f"the residuals ({ratio:.2f} times the noise) or the forces are not what the model expects: "
                "this is a false optimum, or the data need more forces, rougher kernels or another basis"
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
    options: Options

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
        """The best fit from `starts`. It goes on afresh if it stalls, or if its numbers call for another grid."""
        grid = max((smoother.grid(self.problem, start) for start in starts), key=lambda each: len(each.times))
        history: list[float] = []
        options = self.options.copy()
        self.options.pop("checkpoint", None)  # it serves the first climb, which is the long one
        for _ in range(_ROUNDS):
            learner, candidates = Evidence(grid, starts[0], self.free, self.build), [*map(Candidate, starts)]
            learner.calibrate(grid, candidates[0])
            fit = maximise(learner, [grid], candidates, finalists=1, **options)
            history = [*history[:-1], *fit.history]
            if not _finished(fit):
                break
            options = self.options | {"max_iter": self.options.get("max_iter", MAX_ITER) + 1 - len(history)}
            starts, used = [fit.model._system], grid
            grid = smoother.grid(self.problem, starts[0])
            stalled = not fit.converged and fit.history[-1] > fit.history[0] + 0.01
            # From scratch, the smoother may also find a better path than the one that was carried along.
            same = np.array_equal(grid.times, used.times)
            if same and not stalled and _evidence(grid, starts[0]) < fit.log_likelihood + 0.1:
                break
        fit.history = np.array(history)
        return fit


def _finished(fit: Fit) -> bool:
    return not fit.interrupted and "max_iter" not in fit.stop_reason


def _better(first: Fit, second: Fit) -> Fit:
    return max(first, second, key=lambda fit: (fit.converged, fit.log_likelihood))


def _evidence(problem: Problem, system: System) -> float:
    try:
        found = first_guess(Smoother(smoother.grid(problem, system), system))
    except UndertowError:
        return -math.inf
    return found.evidence if found.settled else -math.inf


def _guesses(problem: Problem, basis: Floats, kernels: tuple[Process, ...]) -> Iterator[list[System]]:
    """Regress differences of the data on the basis: the mean is the drift, the principal axes the forces.

    Close rows differ mostly by noise, so this is done over longer and longer strides.
    """
    filled, norms = problem.interpolated(), np.linalg.norm(basis, axis=(1, 2))
    nodes, stride = problem.rows, 1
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
        # A chord overstates the angle of a large turn: it is 2 tan(angle / 2).
        chords = np.abs(np.linalg.eigvals(np.tensordot(turns / norms, basis, 1)).imag).max(axis=1) + 1e-9
        turns *= (2 * np.arctan(chords / 2) / chords)[:, None]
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
