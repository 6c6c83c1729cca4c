"""Normal laws, of one value or of a vector."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.distributions import normal_kernels
from undertow.distributions.base import CompiledDistribution, Kernels, Settle, Values, same_shape, weighted_moments
from undertow.distributions.support import REALS
from undertow.errors import UndertowError


class Gaussian(CompiledDistribution):
    """A normal distribution of one value.

    Parameters
    ----------
    mean, sd : array_like of shape (*states)
        The mean and the standard deviation in each state. One number serves all states.

    Examples
    --------
    >>> ut.Gaussian(mean=[0, 3], sd=1).sd
    array([1., 1.])
    """

    domains: Mapping[str, str] = {"mean": "location", "sd": "spread"}
    closed_form = True
    value_range = REALS

    def __init__(self, mean: ArrayLike, sd: ArrayLike) -> None:
        self.mean, self.sd = same_shape(mean=mean, sd=sd)
        checks.require("sd", self.sd, self.sd > 1e-300, "positive")

    def kernels(self, partial: bool = True) -> Kernels:
        return normal_kernels.independent(self.mean.reshape(-1, 1), self.sd.reshape(-1, 1))

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        return self.mean.ravel()[states] + self.sd.ravel()[states] * rng.standard_normal(len(states))

    def moments(self) -> tuple[Floats, Floats]:
        return self.mean.reshape(-1, 1), self.sd.reshape(-1, 1, 1) ** 2

    def tail_probability(self, x: Floats, upper: bool) -> Floats:
        from scipy.special import ndtr

        standard = (x - self.mean.reshape(-1, 1)) / self.sd.reshape(-1, 1)
        return np.asarray(ndtr(-standard if upper else standard))

    @classmethod
    def guess(cls, x: Floats, weights: Floats) -> Self:
        mean, variance = weighted_moments(x[0], weights)
        return cls(mean, np.sqrt(variance))

    def update(self, totals: Floats, settle: Settle) -> Values:
        mean, variance = _mean_and_variance(self.mean, self.sd * self.sd, totals, settle)
        return {"mean": mean, "sd": settle("sd", np.sqrt(variance), totals[0])}

    def slopes(self, totals: Floats) -> Values:
        weight, first, second = totals
        return {"mean": first / self.sd**2, "sd": (second / self.sd**2 - weight) / self.sd}


class MultivariateGaussian(CompiledDistribution):
    """A normal distribution of a vector, of which any part may be missing.

    Parameters
    ----------
    mean : array_like of shape (*states, D)
    cov : array_like of shape (*states, D, D), or (*states, D) for variances alone

    Examples
    --------
    >>> ut.MultivariateGaussian(mean=[[0, 0], [3, 1]], cov=[np.eye(2), [[2, 1], [1, 2]]]).dims
    2
    """

    domains: Mapping[str, str] = {"mean": "location", "cov": "covariance"}
    closed_form = takes_vectors = True

    def __init__(self, mean: ArrayLike, cov: ArrayLike) -> None:
        self.mean, self.cov = checks.numbers("mean", mean), checks.numbers("cov", cov)
        if self.mean.ndim == 0 or self.mean.size == 0:
            raise UndertowError("mean needs a last axis over the vector's entries; for one value use Gaussian.")
        full = (*self.mean.shape, self.dims)
        if self.cov.shape not in (full, self.mean.shape):
            raise UndertowError(
                f"cov must have shape {full}, or {self.mean.shape} for variances alone, not {self.cov.shape}."
            )
        variances = self.cov if self.diagonal else np.diagonal(self.cov, axis1=-2, axis2=-1)
        checks.require("The variance in cov", variances, variances > 0, "positive")
        if not self.diagonal:
            sd = np.sqrt(variances)
            skew = np.abs(self.cov - self.cov.swapaxes(-1, -2)) / sd[..., None] / sd[..., None, :]
            checks.require("cov", self.cov, skew < 1e-8, "equal to its mirror across the diagonal")
            self._roots  # noqa: B018 (fails unless positive definite)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mean.shape[:-1])

    @property
    def dims(self) -> int:
        return int(self.mean.shape[-1])

    @property
    def diagonal(self) -> bool:
        return self.cov.ndim == self.mean.ndim

    @cached_property
    def _roots(self) -> Floats:
        """Lower Cholesky factors, (S, D, D)."""
        cov = self.moments()[1]
        try:
            return np.linalg.cholesky(cov).astype(np.float64, copy=False)
        except np.linalg.LinAlgError:
            values = np.linalg.eigvalsh(cov)
            raise UndertowError(
                f"cov of state {np.argmin(values[:, 0] / values[:, -1])} is not positive definite. "
                "Drop a column that the others determine, or add a little to the diagonal."
            ) from None

    def kernels(self, partial: bool = True) -> Kernels:
        mean = self.mean.reshape(-1, self.dims)
        if self.diagonal:
            return normal_kernels.independent(mean, np.sqrt(self.cov.reshape(mean.shape)))
        return normal_kernels.correlated(mean, self.moments()[1], self._roots)

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        values = rng.standard_normal((len(states), self.dims))
        for state, (mean, root) in enumerate(zip(self.moments()[0], self._roots, strict=True)):
            rows = np.flatnonzero(states == state)
            values[rows] = mean + values[rows] @ root.T
        return values

    def moments(self) -> tuple[Floats, Floats]:
        cov = self.cov[..., None] * np.eye(self.dims) if self.diagonal else self.cov
        return self.mean.reshape(-1, self.dims), cov.reshape(-1, self.dims, self.dims)

    def cdf(self, x: Floats) -> Floats:
        return np.array([self.marginal(at).cdf(x[at, None]) for at in range(self.dims)])

    def marginal(self, at: int) -> Gaussian:
        return Gaussian(self.mean[..., at], np.sqrt(self.cov[..., at] if self.diagonal else self.cov[..., at, at]))

    @classmethod
    def guess(cls, x: Floats, weights: Floats, diagonal: bool = False) -> Self:
        mean, variance = np.stack([np.array(weighted_moments(column, weights)) for column in x], axis=-1)
        if diagonal:
            return cls(mean, variance)
        checks.fits_in_memory("A full covariance", 20 * mean.size * len(x), "Use .of(diagonal=True).")
        cov = np.empty((*mean.shape, len(x)))
        for state in np.ndindex(mean.shape[:-1]):
            centred = x - mean[state][:, None]
            cov[state] = (centred * weights[state]) @ centred.T / weights[state].sum()
        return cls(mean, np.where(np.eye(len(x), dtype=bool), variance[..., None], 0.98 * cov))

    def _sums(self, totals: Floats) -> tuple[Floats, ...]:
        """The weight, and the sums of deviations and of their products, with the states' axes first."""
        sums = totals.transpose(*range(1, totals.ndim), 0)
        if self.diagonal:
            return sums[..., 0::3], sums[..., 1::3], sums[..., 2::3]
        return sums[..., :1], sums[..., 1 : 1 + self.dims], sums[..., 1 + self.dims :].reshape(self.cov.shape)

    def update(self, totals: Floats, settle: Settle) -> Values:
        weight, first, second = sums = self._sums(totals)
        if self.diagonal:
            mean, variance = _mean_and_variance(self.mean, self.cov, sums, settle)
            return {"mean": mean, "cov": settle("cov", variance, weight)}
        shift = first / weight
        mean = settle("mean", self.mean + shift, weight)
        held = mean - self.mean - shift
        cov = second / weight[..., None] + _outer(held) - _outer(shift)
        return {"mean": mean, "cov": settle("cov", cov, totals[0])}

    def slopes(self, totals: Floats) -> Values:
        weight, first, second = self._sums(totals)
        if self.diagonal:
            return {"mean": first / self.cov, "cov": (second / self.cov - weight) / (2 * self.cov)}
        precision = np.linalg.inv(self.cov)
        excess = second - weight[..., None] * self.cov
        return {"mean": (precision @ first[..., None])[..., 0], "cov": precision @ excess @ precision / 2}


def _outer(vectors: Floats) -> Floats:
    return vectors[..., None] * vectors[..., None, :]


def _mean_and_variance(old: Floats, variance: Floats, sums: Iterable[Floats], settle: Settle) -> tuple[Floats, Floats]:
    """The M-step, from the weight and the sums of the deviations from the `old` mean and of their squares."""
    weight, first, second = sums
    mean = settle("mean", old + first / weight, weight / variance)
    shift = mean - old
    return mean, np.abs((second - 2 * shift * first) / weight + shift * shift)
