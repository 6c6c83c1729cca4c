"""Normal laws, of one value or of a vector."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from undertow import checks
from undertow.arrays import Floats, In1, In2, In3, Ints, IntsIn1, Out2
from undertow.compiled import simd
from undertow.compiled.jit import kernel
from undertow.distributions.base import CompiledDistribution, same_shape
from undertow.errors import UndertowError

_LOG_ROOT_TAU = 0.5 * math.log(math.tau)


class Gaussian(CompiledDistribution):
    """One value, with a `mean` and a standard deviation `sd` for each state."""

    def __init__(self, mean: Any, sd: Any) -> None:
        self.mean, self.sd = same_shape(mean=checks.numbers("mean", mean), sd=checks.numbers("sd", sd))
        checks.require("sd", self.sd, self.sd > 1e-300, "positive")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mean.shape)

    @cached_property
    def _terms(self) -> tuple[Floats, ...]:
        return _independent_terms(self.mean.reshape(-1, 1), self.sd.reshape(-1, 1))

    def fill(self, x: Floats, out: Floats) -> None:
        mean, precision, constant = self._terms
        _independent(x, mean, precision, constant, out)

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        return self.mean.ravel()[states] + self.sd.ravel()[states] * rng.standard_normal(len(states))

    def moments(self) -> tuple[Floats, Floats]:
        return self.mean.reshape(-1, 1), self.sd.reshape(-1, 1, 1) ** 2


class MultivariateGaussian(CompiledDistribution):
    """A vector, of which any part may be missing.

    `mean` has shape (..., D). `cov` has shape (..., D, D), or that of `mean` for variances alone.
    """

    def __init__(self, mean: Any, cov: Any) -> None:
        self.mean, self.cov = checks.numbers("mean", mean), checks.numbers("cov", cov)
        if self.mean.ndim == 0 or self.mean.size == 0:
            raise UndertowError(
                "mean needs a last axis over the vector's entries; for one value use Gaussian."
            )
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

    @cached_property
    def _terms(self) -> tuple[Floats, ...]:
        mean = self.mean.reshape(-1, self.dims)
        if self.diagonal:
            return _independent_terms(mean, np.sqrt(self.cov.reshape(mean.shape)))
        log_determinant = np.log(np.diagonal(self._roots, axis1=1, axis2=2)).sum(axis=1)
        whiten = np.linalg.inv(self._roots) * math.sqrt(0.5)
        return mean, whiten, -log_determinant - self.dims * _LOG_ROOT_TAU

    def fill(self, x: Floats, out: Floats) -> None:
        mean, precision, constant = self._terms
        if self.diagonal:
            _independent(x, mean, precision, constant, out)
        elif _correlated(x, mean, precision, constant, out):
            _marginal(x, incomplete_rows(x), mean, self.moments()[1], out)

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        values = rng.standard_normal((len(states), self.dims))
        for state, (mean, root) in enumerate(zip(self._terms[0], self._roots, strict=True)):
            rows = np.flatnonzero(states == state)
            values[rows] = mean + values[rows] @ root.T
        return values

    def moments(self) -> tuple[Floats, Floats]:
        cov = self.cov[..., None] * np.eye(self.dims) if self.diagonal else self.cov
        return self.mean.reshape(-1, self.dims), cov.reshape(-1, self.dims, self.dims)


def incomplete_rows(x: Floats) -> Ints:
    """The rows of a block that have missing cells, those with the same gaps next to each other."""
    missing = np.isnan(x)
    rows = np.flatnonzero(missing.any(axis=0))
    return rows[np.lexsort(np.packbits(missing[:, rows], axis=0))]


def _independent_terms(mean: Floats, sd: Floats) -> tuple[Floats, ...]:
    return mean, math.sqrt(0.5) / sd, -np.log(sd) - _LOG_ROOT_TAU


@kernel
def _independent(x: In2, mean: In2, precision: In2, constant: In2, out: Out2) -> None:
    dims, n = x.shape
    for start in range(0, n, 256):  # a tile of x stays in the first cache for every state
        for state in range(len(mean)):
            for i in range(start, min(start + 256, n), 16):
                total = simd.splat(0.0, 16)
                for d in range(dims):
                    z = (simd.load(x, d * n + i, 16) - mean[state, d]) * precision[state, d]
                    total = total + simd.where(z == z, constant[state, d] - z * z, 0.0)
                simd.store(out, state * n + i, total)


@kernel
def _correlated(x: In2, mean: In2, whiten: In3, constant: In1, out: Out2) -> bool:
    """Complete rows. Returns whether any row has gaps, which `_marginal` must then redo."""
    dims, n = x.shape
    centred = np.empty((dims, 16))
    for start in range(0, n, 256):
        for state in range(len(mean)):
            for i in range(start, min(start + 256, n), 16):
                total = simd.splat(constant[state], 16)
                for d in range(dims):
                    last = simd.load(x, d * n + i, 16) - mean[state, d]
                    simd.store(centred, d * 16, last)
                    z = last * whiten[state, d, d]
                    for e in range(d):
                        z = z + simd.load(centred, e * 16, 16) * whiten[state, d, e]
                    total = total - z * z
                simd.store(out, state * n + i, simd.maximum(total, -math.inf))  # overflow can give NaN
    gaps = simd.splat(0.0, 16)
    for i in range(0, dims * n, 16):
        values = simd.load(x, i, 16)
        gaps = simd.where(values == values, gaps, 1.0)
    return bool(simd.total(gaps) > 0)


@kernel
def _marginal(x: In2, rows: IntsIn1, mean: In2, cov: In3, out: Out2) -> None:
    """The density of the cells present in `rows`, factorising once for each run of equal gaps."""
    dims = len(x)
    present, root, z = np.empty(dims, np.int64), np.empty((dims, dims)), np.empty(dims)
    start = 0
    while start < len(rows):
        size, stop, same = 0, start, True
        for d in range(dims):
            present[size] = d
            size += not math.isnan(x[d, rows[start]])
        while same and stop < len(rows):
            for d in range(dims):
                same &= math.isnan(x[d, rows[stop]]) == math.isnan(x[d, rows[start]])
            stop += same
        for state in range(len(mean)):
            constant = -size * _LOG_ROOT_TAU
            for a in range(size):  # Cholesky, with the reciprocal kept on the diagonal
                for b in range(a + 1):
                    value = cov[state, present[a], present[b]]
                    for c in range(b):
                        value -= root[a, c] * root[b, c]
                    root[a, b] = value * root[b, b] if b < a else 1 / math.sqrt(value)
                constant += math.log(root[a, a])
            for at in range(start, stop):
                total = constant
                for a in range(size):
                    value = x[present[a], rows[at]] - mean[state, present[a]]
                    for b in range(a):
                        value -= root[a, b] * z[b]
                    z[a] = value * root[a, a]
                    total -= 0.5 * z[a] * z[a]
                out[state, rows[at]] = total if total > -math.inf else -math.inf
        start = stop
