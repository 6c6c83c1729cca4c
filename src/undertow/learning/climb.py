"""One start's way up the objective: accelerated EM, then quasi-Newton steps.

Each method is a generator that yields its best point after every pass over the data, so that the driver can
count, pause and compare runs. It returns the last point, and why it failed if it did.
"""

import math
from collections.abc import Generator
from typing import Any, NamedTuple

import numpy as np

from undertow import checks
from undertow.arrays import Floats
from undertow.errors import TooLarge, UndertowError
from undertow.learning.learner import Learner
from undertow.learning.shards import Executor

INVALID = (UndertowError, np.linalg.LinAlgError, ArithmeticError)
_MOST_FOR_NEWTON = 1000  # past this many parameters, a dense curvature costs more than it saves over EM
_LONGEST_STEP = 3.0  # in any one entry of the vector


class Point(NamedTuple):
    objective: float
    log_likelihood: float
    parameters: Any
    statistics: Any


NOWHERE = Point(-math.inf, -math.inf, None, None)
Steps = Generator[Point, None, tuple[Point, str | None]]


class Surface(NamedTuple):
    """The objective of one learner on one set of data."""

    learner: Learner[Any]
    data: Executor

    def at(self, parameters: Any) -> Point:
        """One pass over the data."""
        log_likelihood, statistics = self.data.total(self.learner.statistics, parameters)
        objective = float(log_likelihood + self.learner.log_prior(parameters))
        return Point(objective, log_likelihood, parameters, statistics) if objective < math.inf else NOWHERE

    def trial(self, vector: Floats, like: Point) -> Point:
        """The point at a vector that may not be valid."""
        try:
            return self.at(self.learner.unpack(vector, like.parameters))
        except TooLarge:
            raise
        except INVALID:
            return NOWHERE

    def gradient(self, point: Point) -> Floats | None:
        return self.learner.gradient(point.parameters, point.statistics)


def rounding(point: Point) -> float:
    """The change in the objective that arithmetic alone can make."""
    return 1e-14 * abs(point.objective) + 1e-13


def climb(surface: Surface, point: Point, tol: float) -> Steps:
    """All the way up, by whichever methods the learner has."""
    learner = surface.learner
    size = len(learner.pack(point.parameters))
    if size == 0:
        return point, None
    if learner.approximate:
        return (yield from fixed_point(surface, point, tol))
    if type(learner).update is Learner.update:
        return (yield from quasi_newton(surface, point, tol))
    costly = size > _MOST_FOR_NEWTON and learner.complete_update
    if type(learner).gradient is Learner.gradient or costly or learner.em_steps == math.inf:
        return (yield from em(surface, point, tol, math.inf))
    point, _ = yield from em(surface, point, tol, learner.em_steps)
    return (yield from quasi_newton(surface, point, tol))


def em(surface: Surface, point: Point, tol: float, passes: float) -> Steps:
    """EM with SQUAREM (Varadhan and Roland 2008): two steps show a direction, and a leap follows it.

    A leap is kept only if it gains. The run has converged when a whole cycle gains less than `tol`, and the
    geometric series of the plain steps' gains promises no more.
    """
    learner, longest, before = surface.learner, 4.0, -math.inf

    def step(start: Point) -> Point:
        try:
            updated = learner.update(start.parameters, start.statistics)
            return start if updated is None else surface.at(updated)
        except TooLarge:
            raise
        except INVALID:
            return NOWHERE

    while passes > 0:
        trail = [point]
        for _ in range(2):
            following = step(point)
            gain = following.objective - point.objective
            if gain <= rounding(point):
                sound = gain > -max(tol, 1e5 * rounding(point))
                return point, None if sound else "an EM step failed to raise the likelihood"
            trail.append(point := following)
            yield point
        rate = gain / (trail[1].objective - trail[0].objective)
        if point.objective - before < tol and gain < tol * (1 - rate):
            return point, None
        before, passes = point.objective, passes - 4
        first, second, third = (learner.pack(each.parameters) for each in trail)
        slope = second - first
        bend = third - second - slope
        length = min(longest, math.sqrt((slope @ slope) / (bend @ bend + 1e-300)))
        if length > 1.5:
            leap = surface.trial(first + 2 * length * slope + length**2 * bend, point)
            if leap is not NOWHERE:  # a leap excites the fast directions, and one plain step calms them
                yield point
                leap = step(leap)
            if leap.objective >= point.objective:
                point, longest = leap, max(longest, 4 * length)
            else:
                longest = max(2.0, length / 4)
            yield point
    return point, None


def fixed_point(surface: Surface, point: Point, tol: float) -> Steps:
    """EM on approximate statistics, which may settle below the top: accelerated while it gains, then plain.

    The run has converged when three steps in a row change the objective by less than `tol`, either way.
    """
    point, _ = yield from em(surface, point, tol, math.inf)
    calm = 0
    while calm < 3:
        try:
            following = surface.at(surface.learner.update(point.parameters, point.statistics))
        except INVALID:
            following = NOWHERE
        if not math.isfinite(following.objective):
            return point, "an EM step led to numbers that are not valid"
        calm = calm + 1 if abs(following.objective - point.objective) < max(tol, rounding(point)) else 0
        yield (point := following)
    return point, None


def quasi_newton(surface: Surface, point: Point, tol: float) -> Steps:
    """BFGS, with a line search that backs away from invalid points.

    The run has converged when two steps in a row gain, and promise, far less than `tol`: these last digits
    are cheap, and they settle the parameters along flat directions.
    """
    vector, gradient = surface.learner.pack(point.parameters), surface.gradient(point)
    checks.fits_in_memory("Direct maximisation", 3 * len(vector) ** 2, "Fix some of the parameters.")
    inverse, calm = None, 0  # the inverse of the curvature
    rough = surface.learner.curvature(point.parameters, point.statistics)
    scales = np.ones(len(vector)) if rough is None else 1 / rough
    while gradient is not None and np.isfinite(gradient).all():
        direction = scales * gradient if inverse is None else inverse @ gradient
        direction = direction / max(1, np.abs(direction).max() / (1 if inverse is None else _LONGEST_STEP))
        promise, length, small = float(direction @ gradient), 1.0, max(1e-3 * tol, rounding(point))
        while promise * length > rounding(point):
            trial = surface.trial(vector + length * direction, point)
            gain = trial.objective - point.objective
            if gain > 1e-4 * length * promise:
                break
            yield point
            length *= max(0.1, 0.5 * promise * length / (promise * length - gain))  # the parabola's top
        else:
            if inverse is not None and promise > small:
                inverse = None  # the curvature has misled: start again from the gradient
                continue
            stuck = trial is NOWHERE if promise > rounding(point) else False
            far = length < 1 and promise > max(1e-2, 1e6 * rounding(point))
            return point, "no step along the gradient raises the likelihood" if stuck or far else None
        yield (point := trial)
        while gain > 0.8 * length * promise and 3 * length * np.abs(direction).max() < _LONGEST_STEP:
            trial = surface.trial(vector + 3 * length * direction, point)  # hardly any curve yet: go further
            if trial.objective <= point.objective:
                yield point
                break
            gain, length = gain + trial.objective - point.objective, 3 * length
            yield (point := trial)
        calm = calm + 1 if max(gain, promise) < small else 0
        if calm == 2:
            return point, None
        moved, previous = surface.learner.pack(point.parameters) - vector, gradient  # it may have met a bound
        vector, gradient = vector + moved, surface.gradient(point)
        if gradient is not None and (curve := moved @ (change := previous - gradient)) > 0:
            if inverse is None:
                inverse = np.diag(scales) * (moved @ (moved / scales)) / curve
            pulled = inverse @ change / curve
            half = np.outer(0.5 * (1 + change @ pulled) / curve * moved - pulled, moved)
            inverse += half + half.T
    return point, "the gradient is not finite"
