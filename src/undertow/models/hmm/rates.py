"""A chain in continuous time."""

import math
from datetime import timedelta
from typing import ClassVar, NoReturn

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats
from undertow.distributions.transition import Transition
from undertow.errors import UndertowError

_TERMS = 20  # of the series for a short interval, beyond those that it takes to reach every state


class Rates(Transition):
    """The transitions of an `HMM` whose rows may lie at any times.

    Parameters
    ----------
    generator : array of shape (K, K)
        `generator[i, j]` is the rate of jumps from state i to state j, per unit of time (per second, for dates).
        Each entry of the diagonal is 0, or else minus the sum of the rest of its row.

    Examples
    --------
    >>> ut.Rates([[0, 0.5], [0.5, 0]]).probs(1.0).round(3)
    array([[0.684, 0.316],
           [0.316, 0.684]])
    """

    continuous: ClassVar = True

    def __init__(self, generator: ArrayLike) -> None:
        given = checks.numbers("generator", generator)
        if given.ndim != 2 or not 0 < len(given) == given.shape[1]:
            raise UndertowError(f"generator must have shape (K, K) for K states, not {given.shape}.")
        diagonal = np.eye(len(given), dtype=bool)
        checks.require("generator", given, diagonal | (given >= 0), "a rate, 0 or more")
        leaving = np.where(diagonal, 0, given).sum(axis=1)
        balanced = (given == 0) | np.isclose(given, -leaving[:, None], rtol=1e-6, atol=0)
        checks.require("generator", given, ~diagonal | balanced, "0, or minus the sum of the rest of its row")
        self.generator: Floats = checks.numbers("generator", np.where(diagonal, 0.0 - leaving[:, None], given))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.generator.shape)

    @property
    def domains(self) -> NoReturn:
        raise UndertowError("A model with Rates cannot be fitted. Give it the rates, and use any other verb.")

    def probs(self, interval: ArrayLike | timedelta) -> Floats:
        """The (K, K) transition matrix over an interval, exp(generator × interval), or one for each of several.

        A timedelta counts in seconds.
        """
        given = checks.as_array("interval", np.timedelta64(interval) if isinstance(interval, timedelta) else interval)
        intervals = checks.numbers("interval", given / np.timedelta64(1, "s") if given.dtype.kind == "m" else given)
        checks.require("interval", intervals, intervals >= 0, "0 or more")
        distinct, which = np.unique(intervals, return_inverse=True)
        return self._exponentials(distinct)[which.reshape(intervals.shape)]

    def steady(self, inputs: Floats) -> Floats:
        return self.generator

    def log_matrices(self, predictors: Floats) -> Floats:
        with np.errstate(divide="ignore"):
            return np.moveaxis(np.log(self.probs(predictors[0])), 0, -1)

    def _exponentials(self, intervals: Floats) -> Floats:
        """Uniformisation over a short interval, then squaring. No term is negative, so small chances are right."""
        states, fastest = len(self.generator), -self.generator.min() or 1.0
        jump, powers = np.eye(states) + self.generator / fastest, [np.eye(states)]
        for count in range(1, states + _TERMS):
            powers.append(powers[-1] @ jump / count)
        doublings = np.maximum(np.frexp(intervals)[1] + math.frexp(fastest)[1], 0) * (intervals > 0)
        jumps = np.ldexp(intervals, -doublings) * fastest  # expected in the short interval, and less than 1
        matrices = np.tensordot(np.vander(jumps, len(powers), increasing=True), powers, 1)
        for done in range(doublings.max(initial=0) + 1):
            longer = matrices[np.searchsorted(doublings, done) :]  # the intervals are in rising order
            longer[:] = longer @ longer if done else longer
            longer /= longer.sum(axis=2, keepdims=True)
        return np.asarray(matrices)
