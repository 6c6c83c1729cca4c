"""The laws of a stay of 1 + N rows, as tables over its age n. The tables are exact however few ages they hold."""

import math
from abc import ABC, abstractmethod

import numpy as np

from undertow.algorithms.discrete.kernels.semi_markov import OPENING
from undertow.arrays import Bools, Floats, In1, Out3
from undertow.compiled.jit import kernel
from undertow.distributions.base import Distribution


class Stays(ABC):
    """A state that is never left has stays of one row, each of which leads to the next."""

    mean: Floats  # of N
    ages: int  # enough for a pass over most data
    settled = 0  # as in `Chain`
    _made: Floats | None = None

    def logs(self, ages: int) -> Floats:
        """The logs of three tables, as (3, ages, K). Each is the sum of the one before it, from that age on.

        They are P(N = n), P(N >= n), and the mean number of rows at age n or later.
        """
        if (made := self._made) is None or made.shape[1] != ages:
            made = self._made = self._logs(ages)
        return made

    @abstractmethod
    def _logs(self, ages: int) -> Floats: ...

    def slack(self, logs: Floats) -> Floats:
        """As in `Chain`. Where the hazard does not fall with age, an older stay can only lose ground."""
        return np.zeros(logs.shape[1:])

    def laws(self, logs: Floats, equilibrium: bool) -> Floats:
        """As in `Chain`. A stay that is under way on row 0 is equally likely to be on any of its rows."""
        return np.concatenate([logs[:OPENING], logs[1:] - np.log1p(self.mean) if equilibrium else logs[:OPENING]])


def _summed(logs: Floats) -> Floats:
    """The log of the sum from each row to the last. One minus a running sum would lose all digits in the tail."""
    return np.logaddexp.accumulate(logs[::-1])[::-1]


class CountStays(Stays):
    """N is negative binomial, with variance `mean + dispersion * mean**2`; or Poisson, where that is 0."""

    def __init__(self, law: Distribution, lasting: Bools) -> None:
        self._law, self._lasting, self.mean = law, lasting, law.moments()[0][:, 0] * ~lasting
        self._dispersion = 1 / getattr(law, "size", np.inf) + np.zeros(len(lasting))
        self.spread = 1 + self._dispersion * self.mean  # the variance over the mean
        self.ages = int(min((self.mean + 10 * np.sqrt(self.mean * self.spread) + 25 * self.spread).max(), 2**12))

    def _logs(self, ages: int) -> Floats:
        # Where the tail beyond these few more ages underflows, it is also negligible beside them.
        logs = np.empty((3, ages + ages // 8 + 3, len(self.mean)))
        beyond = self._law.tail_probability(np.array([[logs.shape[1] - 2.0]]), upper=True)[:, 0] * ~self._lasting
        _count_logs(self.mean, self._dispersion, beyond, logs)
        return logs[:, :ages]

    def slack(self, logs: Floats) -> Floats:
        """With a size under 1 the hazard falls, but no lower than that of a geometric law with the same spread."""
        slack = super().slack(logs)
        if self._dispersion.max() > 1:
            falling = (self._dispersion > 1) & (self.spread > 1)
            ends, spread = logs[0][:, falling], self.spread[falling]
            geometric = ends[0] + np.arange(len(ends))[:, None] * np.log1p(-1 / spread)
            slack[:, falling] = np.maximum(geometric - ends, 0) + np.log(spread)
        return slack


@kernel
def _count_logs(means: In1, dispersions: In1, beyond: In1, logs: Out3) -> None:
    """`Stays.logs`, from the ratio of each chance to the one before. `beyond` is that of the last age or more."""
    end = logs.shape[1] - 1
    for k in range(len(means)):
        mean, excess = means[k], dispersions[k] * means[k]
        logs[0, 0, k] = -mean * (math.log1p(excess) / excess if excess else 1.0)
        for n in range(end):
            logs[0, n + 1, k] = logs[0, n, k] + np.log(mean / (1 + excess) * (1 + dispersions[k] * n) / (n + 1))
        rows_beyond = (mean - end + 1) * beyond[k] + end * (1 + excess) * math.exp(logs[0, end, k])
        logs[1, end, k], logs[2, end, k] = np.log(beyond[k]), np.log(max(rows_beyond, beyond[k]))
    for table in range(1, 3):
        for n in range(end - 1, -1, -1):
            for k in range(len(means)):
                logs[table, n, k] = np.logaddexp(logs[table - 1, n, k], logs[table, n + 1, k])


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
    def _logs(self, ages: int) -> Floats:
        from scipy.special import xlogy

        ends, stopping = np.log(self.probs.T), np.log1p(-self.tail)
        reaches = _summed(ends)
        remaining = _summed(np.vstack([reaches[:-1], reaches[-1] - stopping]))
        ends[-1] += stopping
        n = np.arange(ages)
        entry, past = np.minimum(n, self.settled), xlogy(np.maximum(n - self.settled, 0)[:, None], self.tail)
        return np.asarray(np.array([ends, reaches, remaining])[:, entry] + past)
