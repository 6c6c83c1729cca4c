"""The filter on one row at a time, prepared once so that a row is one call of a kernel."""

import math

import numpy as np

from undertow.algorithms.kalman.kernels.layout import FILTER
from undertow.algorithms.kalman.kernels.sweep import index_count, sweep
from undertow.algorithms.kalman.plan import plan_for, settings_for
from undertow.algorithms.kalman.run import ALONE, NO_FLOATS, NOTHING
from undertow.algorithms.kalman.system import NO_CLOCK, System
from undertow.arrays import Floats, Ints
from undertow.compiled.jit import Repeatable
from undertow.compiled.memory import aligned

_OFFSETS = np.array([0, 1])


class OnlineFilter:
    """Write a row's values and then its inputs into `cells`, and call `step`. It moves `belief` on.

    `mean` and `cov` then hold the filtered state, with a leading axis of one row.
    """

    def __init__(self, system: System, inputs: int) -> None:
        n, plan = system.transitions.shape[2], plan_for(system)
        self._system, self._outputs = system, plan.base.outputs
        self._settings, self.floats = settings_for(plan.base, FILTER, 1, 1)
        self.cells, self.belief = np.empty(self._outputs + inputs), np.zeros((1, plan.belief))
        self.mean, self.cov, self._term = np.empty((1, n)), np.empty((1, n, n)), np.empty(1)
        self._work = aligned(self.floats), np.empty(index_count(1), np.int64)
        self._constant = self._prepared(system.transitions, NO_CLOCK)

    def step(self, clock: Floats | Ints = NO_CLOCK) -> float:
        """The row's log-likelihood: -inf if it is impossible, and NaN if the numbers overflow."""
        impossible = (self._prepared(*self._system.on(clock)) if len(clock) else self._constant)()
        term: float = self._term.item()
        return -math.inf if impossible >= 0 else term if math.isfinite(term) else math.nan

    def _prepared(self, transitions: Floats, which: Ints) -> Repeatable:
        model = transitions, self._system.observation_models, self._system.prior
        data = which, self.cells[None, : self._outputs], self.cells[None, self._outputs :], _OFFSETS, ALONE
        results = self._term, self.mean, self.cov.reshape(1, -1), self.belief, NO_FLOATS, NOTHING, NO_FLOATS
        return Repeatable(sweep, self._settings, *model, *data, *results, *self._work)
