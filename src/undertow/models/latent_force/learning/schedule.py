"""The schedule of `fit` and `learn`: starting points, climbs, and retries."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from operator import itemgetter
from typing import Any

import numpy as np

from undertow.errors import TooLarge, UndertowError
from undertow.learning import MAX_ITER, Fit, Local, Options, maximise
from undertow.learning.stop_reason import StopReason
from undertow.models.latent_force.laplace.iteration import Found, LaplaceSmoother
from undertow.models.latent_force.laplace.layout import engine_for, grid
from undertow.models.latent_force.laplace.search import first_guess, search
from undertow.models.latent_force.learning import guesses
from undertow.models.latent_force.learning.evidence import Candidate, Evidence, Freedom, numbers_of, with_numbers
from undertow.models.latent_force.ode.problem import LEAST_NOISE, Problem, System

Find = Callable[[LaplaceSmoother], Found]
STARTS = 2  # that are raced at once
_ROUNDS = 4  # of one climb
_MOST_TURN = 1.2  # the sd of the forces' turn between rows at which one row in a hundred passes π


@dataclass
class FitSchedule:
    """One call of `fit` or `learn`: which starts are climbed, and what happens if they end badly."""

    problem: Problem
    freedom: Freedom
    build: Callable[[System], Any]
    options: Options

    def __post_init__(self) -> None:
        values, free = self.problem.values, sum(int(mask.sum()) for mask in self.freedom.masks)
        cells = np.maximum(self.problem.seen.sum(axis=(0, 2)) - values.shape[2], 0).sum()
        if cells <= free:
            raise UndertowError(
                f"The data have {cells} values beyond the starting states, too few to learn {free} parameters. "
                "Give more data, or fix some parameters."
            )

    @np.errstate(all="ignore")
    def fit(self, system: System, by_em: bool, order: int | None) -> Fit:
        floor = LEAST_NOISE * self.problem.size
        free_beta, _, free_noise = self.freedom.masks
        if free_noise:  # with too small a noise, the evidence is all false optima
            louder = [max(system.noise, 10 * floor), *(self.problem.size * np.array([1e-3, 0.03, 0.3]))]
            options = [replace(system, noise=float(noise)) for noise in louder if noise >= louder[0]]
            system = max(options, key=lambda each: _evidence(self.problem, each))
        grid(self.problem, system)  # refuse what is too large before any work
        start = system
        if by_em:
            from undertow.models.latent_force.classical.successive import em_start  # it loads SciPy

            moved = em_start(self.problem, system, order, free_beta, 10 * floor if free_noise else None)
            start = self._held(moved, system)
        return self._best([start], lambda: self._starts(system)[:STARTS])

    @np.errstate(all="ignore")
    def learn(self, blank: System, count: int) -> Fit:
        if not self.problem.seen.any(axis=(0, 1)).all():
            raise UndertowError(
                "A coordinate is never observed, so the data alone cannot suggest beta. Build a LatentForce with "
                "rough numbers, and call its fit."
            )
        if not (starts := self._starts(blank)):
            grid(self.problem, replace(blank, noise=self.problem.size))
        return self._best([start for _, start in starts[:count]], lambda: starts[count:])

    def _best(self, first: list[System], others: Callable[[], list[tuple[float, System]]]) -> Fit:
        """Climb from `first`, and then from `others` if that ends badly or one of them already beats it."""
        fit = self._climb(first)
        try:
            if fit is None or _finished(fit):
                ranked = others()
                if ranked and (fit is None or not fit.converged or ranked[0][0] > fit.log_likelihood):
                    fits = filter(None, [fit, other := self._climb([start for _, start in ranked])])
                    fit = max(fits, key=lambda each: each.log_likelihood + each.converged, default=None)
                    if other is not None and other.interrupted:
                        raise KeyboardInterrupt
            for _ in range(_ROUNDS):
                if fit is None or not _finished(fit) or (better := self._bolder(fit)) is None:
                    break
                fit = better
        except KeyboardInterrupt:
            if fit is None:
                raise
            fit.stop_reason = StopReason.INTERRUPTED
        if fit is None:
            raise UndertowError(
                "The forces do not settle from any start. Check the basis, or call fit on a model with a larger "
                "noise and better guesses of beta."
            )
        if fit.converged and self._turns_too_far(fit.model._system):
            fit.stop_reason = StopReason.ALIASED
        return fit

    def _turns_too_far(self, system: System) -> bool:
        speeds = np.abs(np.linalg.eigvals(system.generators[1:]).imag).max(axis=1)
        learned = self.freedom.masks[0][1:].any()
        return bool(learned and math.hypot(*speeds * system.integral_sd(self.problem.spacing)) > _MOST_TURN)

    def _bolder(self, fit: Fit) -> Fit | None:
        """Where forces turn the state far between rows, a large noise may stand in for turns that were misread.

        Returns a better fit with stronger forces and less noise, if there is one.
        """
        system = fit.model._system
        if system.force_rate * self.problem.spacing <= 0.7:
            return None
        betas = [np.vstack([system.beta[0], stronger * system.beta[1:]]) for stronger in (1.0, 1.8)]
        others = [replace(system, beta=beta, noise=system.noise / less) for beta, less in product(betas, (3, 15))]
        evidence, start = self._likeliest(others, system, search)
        other = self._climb([start]) if evidence > fit.log_likelihood + 1 else None
        better = other is not None and other.log_likelihood > fit.log_likelihood + 1
        if other is not None and other.interrupted and not better:
            raise KeyboardInterrupt
        return other if better else None

    def _held(self, system: System, like: System) -> System:
        """`system` with the fixed numbers of `like`, and within the ties."""
        system = replace(system, noise=max(system.noise, LEAST_NOISE * self.problem.size))
        numbers = map(np.where, self.freedom.masks, numbers_of(system), numbers_of(like))
        tied = [ties.applied(value) if ties else value for ties, value in zip(self.freedom.ties, numbers, strict=True)]
        return with_numbers(like, tied)

    def _likeliest(self, options: list[System], like: System, find: Find = first_guess) -> tuple[float, System]:
        held = [self._held(each, like) for each in options]
        return max(((_evidence(self.problem, each, find), each) for each in held), key=itemgetter(0))

    def _starts(self, like: System) -> list[tuple[float, System]]:
        """The data's starting points after their evidence, best first, with the fixed numbers of `like`."""
        ranked = [self._likeliest(each, like) for each in guesses.from_data(self.problem, like.basis, like.kernels)]
        return sorted((pair for pair in ranked if pair[0] > -math.inf), key=itemgetter(0), reverse=True)

    def _climb(self, starts: list[System]) -> Fit | None:
        """The best fit from `starts`. It goes on afresh if it stalls, or if its numbers need another grid."""
        fit, history = None, [0.0]
        options, most = self.options.copy(), self.options.get("max_iter", MAX_ITER)
        self.options.pop("checkpoint", None)  # it serves the first climb, which is the long one
        grids = [grid(self.problem, start) for start in starts]
        for _ in range(_ROUNDS if starts else 0):
            finest = max(grids, key=lambda each: len(each.times))
            learner, candidates = Evidence(finest, starts[0], self.freedom, self.build), [*map(Candidate, starts)]
            if not any(learner.calibrate(finest, candidate) for candidate in candidates):
                break
            fit = maximise(learner, Local(finest), candidates, finalists=1, **options)
            stalled = not fit.converged and fit.history[-1] > fit.history[0] + 0.01
            history[-1:] = fit.history
            fit.history = np.array(history)
            if not _finished(fit):
                break
            options, starts = self.options | {"max_iter": most + 1 - len(history)}, [fit.model._system]
            try:
                grids = [grid(self.problem, starts[0])]
            except TooLarge:
                fit.stop_reason = StopReason.TOO_FAST
                break
            # From scratch, the smoother may also find a better path than the one that was carried along.
            same = np.array_equal(finest.times, grids[0].times)
            if same and not stalled and _evidence(finest, starts[0]) < fit.log_likelihood + 0.1:
                break
        return fit


def _finished(fit: Fit) -> bool:
    return fit.stop_reason not in (StopReason.INTERRUPTED, StopReason.MAX_ITER)


def _evidence(problem: Problem, system: System, find: Find = first_guess) -> float:
    try:
        found = find(engine_for(grid(problem, system), system))
    except UndertowError:
        return -math.inf
    return found.evidence if found.settled else -math.inf
