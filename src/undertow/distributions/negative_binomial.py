"""Counts that vary more than Poisson's."""

from collections.abc import Callable, Mapping
from typing import Self

import numpy as np

from undertow import checks
from undertow.arrays import Bools, Floats, Ints
from undertow.distributions.base import Distribution, Settle, Slopes, Values, Varying, same_shape, weighted_moments
from undertow.distributions.poisson import invalid_counts
from undertow.distributions.support import COUNTS


class NegativeBinomial(Distribution):
    """A distribution of counts that vary more than Poisson's: the variance is `mean + mean**2 / size`.

    Parameters
    ----------
    mean, size : array_like of shape (*states)
        The mean count and the dispersion parameter in each state. One number serves all states.

    Examples
    --------
    >>> ut.NegativeBinomial(mean=[2, 10], size=4).moments()[1].ravel()
    array([ 3., 35.])
    """

    domains: Mapping[str, str] = {"mean": "rate", "size": "shape"}
    value_range = COUNTS

    def __init__(self, mean: Varying, size: Varying) -> None:
        self.mean, self.size = same_shape(mean=mean, size=size)
        checks.require("mean", self.mean, (self.mean >= 0) & (self.mean <= 1e15), "between 0 and 1e15")
        checks.require("size", self.size, (self.size > 0) & (self.size <= 1e8), "positive, and at most 1e8")

    def _columns(self) -> tuple[Floats, Floats]:
        return self.mean.reshape(-1, 1), self.size.reshape(-1, 1)

    def invalid(self, values: Floats) -> tuple[Bools, str] | None:
        return invalid_counts(values)

    def log_density(self, x: Floats) -> Floats:
        from scipy.special import gammaln, xlogy

        mean, size = self._columns()
        constant, odds = -gammaln(size) - size * np.log1p(mean / size), mean / (mean + size)
        return _by_count(x, lambda k: gammaln(k + size) - gammaln(k + 1) + xlogy(k, odds) + constant)

    def cdf(self, x: Floats) -> Floats:
        below = _by_count(x, lambda k: self.tail_probability(k[None], upper=False)) - np.exp(self.log_density(x)) / 2
        return np.where(np.isnan(x), np.nan, below)

    def tail_probability(self, x: Floats, upper: bool) -> Floats:
        from scipy.special import betainc, betaincc

        mean, size, counts = np.broadcast_arrays(*self._columns(), x + 1)
        # The two forms are equal. Each is given the smaller share, which is the one that keeps its digits.
        tails, wide = np.empty(mean.shape), size < mean
        tails[wide] = (betaincc if upper else betainc)(size[wide], counts[wide], (size / (size + mean))[wide])
        tails[~wide] = (betainc if upper else betaincc)(counts[~wide], size[~wide], (mean / (size + mean))[~wide])
        return tails

    def sample(self, states: Ints, rng: np.random.Generator) -> Ints:
        mean, size = (column[states, 0] for column in self._columns())
        return np.asarray(rng.poisson(np.minimum(rng.gamma(size, mean / size), 1e18)))

    def moments(self) -> tuple[Floats, Floats]:
        mean, size = self._columns()
        return mean, (mean + mean**2 / size)[:, :, None]

    @classmethod
    def guess(cls, x: Floats, weights: Floats) -> Self:
        mean, variance = weighted_moments(np.minimum(np.abs(x[0]), 1e14), weights)
        return cls(mean, 1 / np.clip((variance - mean) / (mean**2 + 1e-12), 0.02, 20))

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        from scipy.special import digamma

        size = self.size.reshape(-1, 1)
        rises = _by_count(x, lambda k: digamma(k + size) - digamma(size))
        return np.array([weights.sum(axis=1), weights @ x[0], np.vecdot(weights, rises)]).T

    def update(self, totals: Floats, settle: Settle) -> Values:
        weight, first, _ = totals
        return {"mean": settle("mean", first / weight, weight)}

    def slopes(self, totals: Floats) -> Values:
        weight, first, rises = totals
        excess = (first - weight * self.mean) / (self.mean + self.size)
        return {
            "mean": excess * self.size / (self.mean + 1e-300),
            "size": rises - weight * np.log1p(self.mean / self.size) - excess,
        }

    def paired_log_density(self, x: Floats, values: Values) -> Floats:
        from scipy.special import gammaln, xlogy

        mean, size = values["mean"], values["size"]
        ways = _for_sizes(x, size, lambda k: gammaln(k + size) - gammaln(size) - gammaln(k + 1))
        return np.asarray(ways + xlogy(x, mean / (mean + size)) - size * np.log1p(mean / size))

    def paired_slopes(self, x: Floats, values: Values) -> Slopes:
        from scipy.special import digamma

        mean, size = values["mean"] + 1e-150, values["size"]
        rises, excess = _for_sizes(x, size, lambda k: digamma(k + size) - digamma(size)), (x - mean) / (mean + size)
        by_size = rises - np.log1p(mean / size) - excess
        return {"mean": (excess * size / mean, size / (mean + size) / mean), "size": (by_size, 0.0)}


def _for_sizes(x: Floats, size: Floats, function: Callable[[Floats], Floats]) -> Floats:
    return function(x) if size.shape[1] > 1 else _by_count(x[None], function)


def _by_count(x: Floats, function: Callable[[Floats], Floats]) -> Floats:
    """`function` of a block, worked out once for each count if that is less work."""
    counts = np.fmax(x[0], 0)
    if (most := counts.max(initial=0)) >= len(counts):
        return function(counts)
    return np.asarray(function(np.arange(most + 1)).take(counts.astype(np.int64), axis=1))
