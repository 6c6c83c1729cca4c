"""Normal laws, of one value or of a vector. Their kernels take sixteen rows at a time.

Statistics are taken about the law's own mean, so that data far from zero keep their digits.
"""

import math
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats, In2, Ints, Out2
from undertow.compiled import simd
from undertow.compiled.jit import inline, kernel, subroutine
from undertow.compiled.simd import item, load, splat, store, where
from undertow.distributions.base import (
    CompiledDistribution,
    Distribution,
    Kernels,
    Settle,
    Slopes,
    Values,
    Varying,
    same_shape,
    weighted_moments,
)
from undertow.distributions.least_squares import normal_log_density, whitened
from undertow.distributions.link import Linear
from undertow.distributions.support import REALS
from undertow.errors import UndertowError

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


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

    def __init__(self, mean: Varying, sd: Varying) -> None:
        self.mean, self.sd = same_shape(mean=mean, sd=sd)
        checks.require("sd", self.sd, self.sd > 1e-300, "positive")

    def kernels(self) -> Kernels:
        return _independent(self.mean.reshape(-1, 1), self.sd.reshape(-1, 1))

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

    def paired_log_density(self, x: Floats, values: Values) -> Floats:
        return -0.5 * ((x - values["mean"]) / values["sd"]) ** 2 - (np.log(values["sd"]) + _LOG_ROOT_TAU)

    def paired_slopes(self, x: Floats, values: Values) -> Slopes:
        sd = values["sd"]
        standard = (x - values["mean"]) / sd
        return {"mean": (standard / sd, sd**-2), "sd": ((standard * standard - 1) / sd, 2 * sd**-2)}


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

    def __init__(self, mean: Varying, cov: Varying) -> None:
        self.mean, self.cov = checks.numbers("mean", mean), checks.numbers("cov", cov)
        if self.mean.ndim == 0 or self.mean.size == 0:
            raise UndertowError("mean needs a last axis over the vector's entries; for one value use Gaussian.")
        full = (*self.mean.shape, self.dims)
        if self.cov.shape not in (full, self.mean.shape):
            raise UndertowError(
                f"cov must have shape {full}, or {self.mean.shape} for variances alone, not {self.cov.shape}."
            )
        if self.diagonal:
            checks.require("The variance in cov", self.cov, self.cov > 0, "positive")
        else:
            full_covariance("cov", self.cov, "mean", self.mean)

    @classmethod
    def of_linear(cls, given: Mapping[str, object]) -> Distribution:
        mean, cov = (getattr(given[name], "intercept", given[name]) for name in ("mean", "cov"))
        if checks.as_array("cov", cov).ndim > checks.as_array("mean", mean).ndim:
            refuse_linear_matrix("cov", given)
        return super().of_linear(given)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mean.shape[:-1])

    @property
    def dims(self) -> int:
        return int(self.mean.shape[-1])

    def movable(self) -> tuple[str, ...]:
        return ("mean", "cov") if self.diagonal else ("mean",)

    @property
    def diagonal(self) -> bool:
        return self.cov.ndim == self.mean.ndim

    @cached_property
    def _roots(self) -> Floats:
        """Lower Cholesky factors, (S, D, D)."""
        return _cholesky("cov", self.moments()[1])

    def kernels(self) -> Kernels:
        """The statistics of a full covariance are the weight, and the sums of x - mean and of its outer product.

        Missing cells count with their mean and covariance given the rest of the row.
        """
        states, dims = self.states, self.dims
        mean = self.mean.reshape(states, dims)
        if self.diagonal:
            return _independent(mean, np.sqrt(self.cov.reshape(mean.shape)))
        constant = -np.log(self._roots.diagonal(axis1=1, axis2=2)).sum(axis=1) - dims * _LOG_ROOT_TAU
        whiten = np.linalg.inv(self._roots) * math.sqrt(0.5)
        parameters = np.hstack([mean, whiten.reshape(states, -1), self.cov.reshape(states, -1), constant[:, None]])
        return Kernels(parameters, _correlated_density, _correlated_statistics, 1 + dims + dims * dims)

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        values = rng.standard_normal((len(states), self.dims))
        if self.states >= len(states):  # such as one for each row
            return np.asarray(self.moments()[0][states] + np.vecdot(self._roots[states], values[:, None]))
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

    def paired_log_density(self, x: Floats, values: Values) -> Floats:
        residuals, cov = x - values["mean"], values["cov"]
        if not self.diagonal:
            return normal_log_density(residuals, cov[:, 0])
        terms = -0.5 * (residuals * residuals / cov + np.log(cov)) - _LOG_ROOT_TAU
        return np.asarray(np.where(np.isnan(x), 0, terms).sum(axis=-1))

    def paired_slopes(self, x: Floats, values: Values) -> Slopes:
        residuals, cov = x - values["mean"], values["cov"]
        if not self.diagonal:
            found = whitened(residuals, cov[:, 0])
            by_cov = (_outer(found.pulls) - found.precisions[:, found.patterns]) / 2
            return {"mean": (found.pulls, 1.0), "cov": (by_cov, 1.0)}
        precision = ~np.isnan(x) / cov
        pulls = np.nan_to_num(residuals) * precision
        return {"mean": (pulls, precision), "cov": ((pulls * pulls - precision) / 2, precision * precision / 2)}


def full_covariance(name: str, value: ArrayLike, partner: str, centres: Floats) -> Floats:
    """A symmetric, positive definite matrix for each of the vectors in the argument `partner`."""
    if centres.ndim == 0 or centres.size == 0:
        raise UndertowError(f"{partner} needs a last axis over the vector's entries.")
    cov, shape = checks.numbers(name, value), (*centres.shape, centres.shape[-1])
    if cov.shape != shape:
        raise UndertowError(f"{partner} has shape {centres.shape}, so {name} must have {shape}, not {cov.shape}.")
    variances = np.diagonal(cov, axis1=-2, axis2=-1)
    checks.require(f"The variance in {name}", variances, variances > 0, "positive")
    sd = np.sqrt(variances)
    skew = np.abs(cov - cov.swapaxes(-1, -2)) / sd[..., None] / sd[..., None, :]
    checks.require(name, cov, skew < 1e-8, "equal to its mirror across the diagonal")
    _cholesky(name, cov.reshape(-1, *shape[-2:]))
    return cov


def _cholesky(name: str, cov: Floats) -> Floats:
    try:
        return np.linalg.cholesky(cov).astype(np.float64, copy=False)
    except np.linalg.LinAlgError:
        values = np.linalg.eigvalsh(cov)
        raise UndertowError(
            f"{name} of state {np.argmin(values[:, 0] / values[:, -1])} is not positive definite. "
            "Drop a column that the others determine, or add a little to the diagonal."
        ) from None


def refuse_linear_matrix(name: str, given: Mapping[str, object]) -> None:
    if isinstance(given[name], Linear):
        raise UndertowError(
            f"A full matrix {name} cannot be Linear: no link keeps it positive definite. Covariates can move the "
            "variances of a MultivariateGaussian that has no correlations, as .of(diagonal=True) gives."
        )


def _outer(vectors: Floats) -> Floats:
    return vectors[..., None] * vectors[..., None, :]


def _mean_and_variance(old: Floats, variance: Floats, sums: Iterable[Floats], settle: Settle) -> tuple[Floats, Floats]:
    """The M-step, from the weight and the sums of the deviations from the `old` mean and of their squares."""
    weight, first, second = sums
    mean = settle("mean", old + first / weight, weight / variance)
    shift = mean - old
    return mean, np.abs((second - 2 * shift * first) / weight + shift * shift)


def _independent(mean: Floats, sd: Floats) -> Kernels:
    """The kernels for independent dimensions, from (S, D) means and standard deviations."""
    parameters = np.empty((*mean.shape, 3))
    parameters[..., 0] = mean
    parameters[..., 1] = math.sqrt(0.5) / sd
    parameters[..., 2] = -np.log(sd) - _LOG_ROOT_TAU
    return Kernels(parameters.reshape(len(mean), -1), _independent_density, weighted_sums, parameters[0].size)


@kernel
def _independent_density(parameters: In2, x: In2, out: Out2) -> None:
    dims, n = x.shape
    for state in range(len(out)):
        for d in range(dims):
            at = 3 * (state * dims + d)
            mean, precision, constant = item(parameters, at), item(parameters, at + 1), item(parameters, at + 2)
            for i in range(0, n, 16):
                z = (load(x, d * n + i, 16) - mean) * precision
                value = where(z == z, constant - z * z, 0.0)
                store(out, state * n + i, value + load(out, state * n + i, 16) if d else value)


@kernel
def weighted_sums(parameters: In2, x: In2, weights: In2, totals: Out2) -> None:
    """For each dimension d: the weight, and the sums of x - parameters[state, 3 * d] and of its square."""
    dims, n = x.shape
    for state in range(len(totals)):
        for d in range(dims):
            mean = parameters[state, 3 * d]
            mass = first = second = splat(0.0, 16)
            for i in range(0, n, 16):
                z = load(x, d * n + i, 16) - mean
                weight = where(z == z, load(weights, state * n + i, 16), 0.0)
                z = where(z == z, z, 0.0)
                mass, first, second = mass + weight, first + weight * z, second + weight * z * z
            totals[state, 3 * d] += simd.total(mass)
            totals[state, 3 * d + 1] += simd.total(first)
            totals[state, 3 * d + 2] += simd.total(second)


@inline
def _has_partial_rows(x: Floats, i: int) -> bool:
    present = splat(0.0, 16)
    for d in range(len(x)):
        cells = load(x, d * x.shape[1] + i, 16)
        present = present + where(cells == cells, 1.0, 0.0)
    return bool(simd.largest(present * (len(x) - present)) > 0)


@subroutine
def _condition(parameters: Floats, state: int, x: Floats, i: int, work: Floats, out: Floats, to: int) -> None:
    """Condition one state's law on each cell in turn, for sixteen rows with gaps of their own.

    Leaves the mean, less the prior's, in `work[D]`, the covariance's lower triangle in `work[:D]`, and the log
    density at `out[to]`.
    """
    dims, n = x.shape
    means, shift, gain = state * parameters.shape[1], 16 * dims * dims, 16 * dims * (dims + 1)
    for a in range(dims):
        store(work, shift + 16 * a, splat(0.0, 16))
        for b in range(a + 1):
            store(work, 16 * (a * dims + b), splat(item(parameters, means + dims * (1 + dims + a) + b), 16))
    total = splat(0.0, 16)
    for d in range(dims):
        innovation = load(x, d * n + i, 16) - item(parameters, means + d) - load(work, shift + 16 * d, 16)
        present, variance = innovation == innovation, load(work, 16 * (d * dims + d), 16)
        precision, innovation = where(present, 1.0 / variance, 0.0), where(present, innovation, 0.0)
        term = 0.5 * (innovation * precision * innovation + simd.log(variance)) + _LOG_ROOT_TAU
        total = total - where(present, term, 0.0)
        for a in range(dims):
            store(work, gain + 16 * a, load(work, 16 * (max(a, d) * dims + min(a, d)), 16))
        for a in range(dims):
            scaled = load(work, gain + 16 * a, 16) * precision
            store(work, shift + 16 * a, load(work, shift + 16 * a, 16) + scaled * innovation)
            for b in range(a + 1):
                at = 16 * (a * dims + b)
                store(work, at, load(work, at, 16) - scaled * load(work, gain + 16 * b, 16))
    store(out, to, simd.maximum(total, -math.inf))


@kernel
def _correlated_density(parameters: In2, x: In2, out: Out2) -> None:
    """All rows as if they were complete or wholly missing, and then once more those with some gaps."""
    dims, n = x.shape
    for state in range(len(out)):
        means = state * parameters.shape[1]
        for d in range(dims):
            whiten = means + dims + d * dims
            constant = item(parameters, means + parameters.shape[1] - 1)
            for i in range(0, n, 16):
                z = (load(x, i, 16) - item(parameters, means)) * item(parameters, whiten)
                present, e = load(x, i, 16), 1
                while e <= d:
                    z = z + (load(x, e * n + i, 16) - item(parameters, means + e)) * item(parameters, whiten + e)
                    e += 1
                value = (load(out, state * n + i, 16) if d else splat(constant, 16)) - z * z
                value = simd.maximum(value, -math.inf)  # an overflow can give NaN
                store(out, state * n + i, where(present == present, value, 0.0))
    work = np.empty((dims + 2, dims, 16))
    for i in range(0, n, 16):
        if _has_partial_rows(x, i):
            for state in range(len(out)):
                _condition(parameters, state, x, i, simd.borrow(work), out, state * n + i)


@inline
def _add_moments(centred: Floats, weights: Floats, totals: Floats, state: int) -> None:
    """The last row of `centred` holds ones, so that products with it give the weight and the sums."""
    dims, n = len(centred) - 1, centred.shape[1]
    for a in range(dims + 1):
        for b in range(a + 1):
            total = splat(0.0, 16)
            for i in range(0, n, 16):
                total = total + load(weights, i, 16) * load(centred, a * n + i, 16) * load(centred, b * n + i, 16)
            value = simd.total(total)
            if a == dims:
                totals[state, 0 if b == dims else 1 + b] += value
            else:
                totals[state, 1 + dims + a * dims + b] += value
                totals[state, 1 + dims + b * dims + a] += value if b < a else 0.0


@inline
def _centre(parameters: Floats, x: Floats, weights: Floats, state: int, centred: Floats, kept: Floats) -> None:
    dims, n = x.shape
    for i in range(0, n, 16):
        weight = splat(0.0, 16)
        for d in range(dims):
            z = load(x, d * n + i, 16) - item(parameters, state * parameters.shape[1] + d)
            weight = where(z == z, load(weights, state * n + i, 16), weight)
            store(centred, d * n + i, where(z == z, z, 0.0))
        store(centred, dims * n + i, splat(1.0, 16))
        store(kept, i, weight)


@kernel
def _correlated_statistics(parameters: In2, x: In2, weights: In2, totals: Out2) -> None:
    dims, n = x.shape
    centred, kept = np.empty((dims + 1, n)), np.empty(n)
    work, unused = np.empty((dims + 2, dims, 16)), np.empty((1, 16))
    for state in range(len(totals)):
        _centre(parameters, x, weights, state, centred, kept)
        for i in range(0, n, 16):
            if _has_partial_rows(x, i):
                _condition(parameters, state, x, i, simd.borrow(work), unused, 0)
                for a in range(dims):
                    store(centred, a * n + i, load(work, 16 * (dims * dims + a), 16))
                    for b in range(dims):
                        spread = load(work, 16 * (max(a, b) * dims + min(a, b)), 16)
                        totals[state, 1 + dims + a * dims + b] += simd.total(spread * load(kept, i, 16))
        _add_moments(centred, kept, totals, state)
