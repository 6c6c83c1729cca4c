"""The laws of a stay of 1 + N rows, as tables over its age n. The tables are exact however few ages they hold."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from undertow.algorithms.discrete.kernels.semi_markov import ENDS, OPENING, REACHES
from undertow.arrays import Bools, Floats
from undertow.distributions.base import Distribution


class Logs(NamedTuple):
    """Logarithms, as (ages, K). Each table is the sum of the one before it, from that age on."""

    ends: Floats  # P(N = n)
    reaches: Floats  # P(N >= n)
    remaining: Floats  # the mean number of rows at age n or later


class Stays(ABC):
    """A state that is never left has stays of one row, each of which leads to the next."""

    mean: Floats  # of N
    ages: int  # enough for a pass over most data
    settled = 0  # as in `Chain`

    @abstractmethod
    def logs(self, ages: int) -> Logs: ...

    def slack(self, logs: Logs) -> Floats:
        """As in `Chain`. Where the hazard does not fall with age, an older stay can only lose ground."""
        return np.zeros(logs.ends.shape)

    def laws(self, logs: Logs, equilibrium: bool) -> Floats:
        """As in `Chain`. A stay that is under way on row 0 is equally likely to be on any of its rows."""
        laws = np.empty((4, *logs.ends.shape))
        laws[ENDS], laws[REACHES] = logs[:2]
        laws[OPENING:] = np.array(logs[1:]) - np.log1p(self.mean) if equilibrium else laws[:OPENING]
        return laws


def _summed(logs: Floats) -> Floats:
    """The log of the sum from each row to the last. One minus a running sum would lose all digits in the tail."""
    return np.logaddexp.accumulate(logs[::-1])[::-1]


class CountStays(Stays):
    """N is negative binomial, with variance `mean + dispersion * mean**2`; or Poisson, where that is 0."""

    def __init__(self, law: Distribution, lasting: Bools) -> None:
        mean, variance = (np.where(lasting, 0, each.ravel()) for each in law.moments())
        self._law, self._lasting, self.mean = law, lasting, mean
        self._dispersion = 1 / getattr(law, "size", np.inf) + np.zeros(len(mean))
        self.spread = 1 + self._dispersion * mean  # the variance over the mean
        self.ages = int(min((mean + 10 * np.sqrt(variance) + 30 * self.spread).max(), 2**12))

    @np.errstate(divide="ignore")
    def logs(self, ages: int) -> Logs:
        # Where the tail beyond these few more ages underflows, it is also negligible beside them.
        mean, end, excess = self.mean, ages + ages // 8 + 2, self._dispersion * self.mean
        n = np.arange(end)[:, None]
        ends = np.empty((end + 1, len(mean)))
        ends[0] = -mean * np.divide(np.log1p(excess), excess, out=np.ones(len(mean)), where=excess > 0)
        ends[1:] = np.log(mean / self.spread * (1 + self._dispersion * n) / (n + 1))  # each over the one before
        ends = ends.cumsum(axis=0)
        beyond = np.where(self._lasting, 0, self._law.tail_probability(np.array([[end - 1.0]]), upper=True)[:, 0])
        rows_beyond = (mean - end + 1) * beyond + end * self.spread * np.exp(ends[end])
        ends[end] = np.log(beyond)
        reaches = _summed(ends)
        reaches[end] = np.log(np.maximum(rows_beyond, beyond))
        return Logs(ends[:ages], reaches[:ages], _summed(reaches)[:ages])

    def slack(self, logs: Logs) -> Floats:
        """With a size under 1 the hazard falls, but no lower than that of a geometric law with the same spread."""
        slack = super().slack(logs)
        if (falling := (self._dispersion > 1) & (self.spread > 1)).any():
            ends, spread = logs.ends[:, falling], self.spread[falling]
            geometric = ends[0] + np.arange(len(ends))[:, None] * np.log1p(-1 / spread)
            slack[:, falling] = np.maximum(geometric - ends, 0) + np.log(spread)
        return slack


class TableStays(Stays):
    """N has the chances in a (K, D) table. From its last entry on, a stay goes on with the chance `tail`."""

    def __init__(self, probs: Floats, tail: Floats | None, lasting: Bools) -> None:
        self.settled = probs.shape[1] - 1
        self.probs = np.where(lasting[:, None], np.arange(self.settled + 1) == 0, probs)
        self.tail = np.where(lasting, 0.0, 0.0 if tail is None else tail)
        self.extra = self.tail / (1 - self.tail)  # the mean number of rows past the table, of a stay that gets there
        self.mean = self.probs @ np.arange(self.settled + 1) + self.probs[:, -1] * self.extra
        self.ages = self.settled + 2 + int(min(60 * self.extra.max(), 2**12))

    @np.errstate(divide="ignore")
    def logs(self, ages: int) -> Logs:
        from scipy.special import xlogy

        ends, stopping = np.log(self.probs.T), np.log1p(-self.tail)
        reaches = _summed(ends)
        remaining = _summed(np.vstack([reaches[:-1], reaches[-1] - stopping]))
        ends[-1] += stopping
        n = np.arange(ages)
        entry, past = np.minimum(n, self.settled), xlogy(np.maximum(n - self.settled, 0)[:, None], self.tail)
        return Logs(ends[entry] + past, reaches[entry] + past, remaining[entry] + past)
