"""The course of `fit` and `learn`: starting points, climbs, and retries."""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np

from undertow.arrays import Bools, Floats
from undertow.errors import TooLarge, UndertowError
from undertow.forces.evidence import Candidate, Evidence
from undertow.forces.layout import engine_for, grid
from undertow.forces.problem import LEAST_NOISE, Problem, System
from undertow.forces.search import first_guess
from undertow.gaussian.processes import Process
from undertow.learning import MAX_ITER, Fit, Options, maximise
from undertow.learning.fit import INTERRUPTED

_STARTS = 2  # that are raced at once
_ROUNDS = 4  # of one climb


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
        if self.free[-1]:  # with too small a noise, the evidence is all false optima
            louder = [max(system.noise, 10 * floor), *(self.problem.size * np.array([1e-3, 0.03, 0.3]))]
            options = [replace(system, noise=float(noise)) for noise in louder if noise >= louder[0]]
            system = max(options, key=lambda each: _evidence(self.problem, each))
        grid(self.problem, system)  # refuse what is too large before any work
        starts = [system]
        if by_em:
            from undertow.forces.successive import em_start  # it loads SciPy

            free = self.free[: system.beta.size].reshape(system.beta.shape)
            starts = [em_start(self.problem, system, order, free, 10 * floor if self.free[-1] else None)]
        return self._best(starts, lambda: self._starts(system)[:_STARTS])

    @np.errstate(all="ignore")
    def learn(self, blank: System) -> Fit:
        if not self.problem.seen.any(axis=(0, 1)).all():
            raise UndertowError(
                "A coordinate is never observed, so the data alone cannot suggest beta. Build a LatentForce with "
                "rough numbers, and call its fit."
            )
        if not (starts := self._starts(blank)):
            grid(self.problem, replace(blank, noise=self.problem.size))
        return self._best([start for _, start in starts[:_STARTS]], lambda: starts[_STARTS:])

    def _best(self, first: list[System], others: Callable[[], list[tuple[float, System]]]) -> Fit:
        """Climb from `first`, and then from `others` if that ends badly or one of them already beats it."""
        fit = self._climb(first)
        try:
            if fit is None or _finished(fit):
                ranked = others()
                if ranked and (fit is None or not fit.converged or ranked[0][0] > fit.log_likelihood):
                    fits = filter(None, [fit, self._climb([start for _, start in ranked])])
                    fit = max(fits, key=lambda each: each.log_likelihood + each.converged, default=None)
        except KeyboardInterrupt:
            if fit is None:
                raise
            fit.converged, fit.stop_reason = False, INTERRUPTED
        if fit is None:
            raise UndertowError(
                "The forces do not settle from any start. Check the basis, or call fit on a model with a larger "
                "noise and better guesses of beta."
            )
        return fit

    def _starts(self, like: System) -> list[tuple[float, System]]:
        """The data's starting points after their evidence, best first, with the fixed numbers of `like`."""
        learner, ranked = Evidence(self.problem, like, self.free, self.build), []
        for options in _guesses(self.problem, like.basis, like.kernels):
            mixed = [learner.unpack(learner.pack(Candidate(each)), Candidate(like)).system for each in options]
            ranked.append(max(((_evidence(self.problem, each), each) for each in mixed), key=itemgetter(0)))
        return sorted((pair for pair in ranked if pair[0] > -math.inf), key=itemgetter(0), reverse=True)

    def _climb(self, starts: list[System]) -> Fit | None:
        """The best fit from `starts`. It goes on afresh if it stalls, or if its numbers need another grid."""
        fit, history = None, [0.0]
        options, most = self.options.copy(), self.options.get("max_iter", MAX_ITER)
        self.options.pop("checkpoint", None)  # it serves the first climb, which is the long one
        grids = [grid(self.problem, start) for start in starts]
        for _ in range(_ROUNDS if starts else 0):
            finest = max(grids, key=lambda each: len(each.times))
            learner, candidates = Evidence(finest, starts[0], self.free, self.build), [*map(Candidate, starts)]
            if not any(learner.calibrate(finest, candidate) for candidate in candidates):
                break
            fit = maximise(learner, [finest], candidates, finalists=1, **options)
            stalled = not fit.converged and fit.history[-1] > fit.history[0] + 0.01
            history[-1:] = fit.history
            fit.history = np.array(history)
            fit.stop_reason = re.sub(r"(?<=max_iter=)\d+", str(most), fit.stop_reason)
            if not _finished(fit):
                break
            options, starts = self.options | {"max_iter": most + 1 - len(history)}, [fit.model._system]
            try:
                grids = [grid(self.problem, starts[0])]
            except TooLarge:
                fit.converged, fit.stop_reason = False, "the fitted system moves too fast for these times"
                break
            # From scratch, the smoother may also find a better path than the one that was carried along.
            same = np.array_equal(finest.times, grids[0].times)
            if same and not stalled and _evidence(finest, starts[0]) < fit.log_likelihood + 0.1:
                break
        return fit


def _finished(fit: Fit) -> bool:
    return not fit.interrupted and "max_iter" not in fit.stop_reason


def _evidence(problem: Problem, system: System) -> float:
    try:
        found = first_guess(engine_for(grid(problem, system), system))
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
        design = np.einsum("dkl,nsl->nskd", basis / norms[:, None, None], middles).reshape(len(gaps), -1, len(basis))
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
                basis, beta, tuple(k.replace(length_scale=span * gap * 1.2**-r) for r, k in enumerate(kernels)), noise
            )
            for span, noise in product((1.5, 4.0), (0.03 * problem.size, 0.2 * problem.size))
        ]
        stride *= 3
