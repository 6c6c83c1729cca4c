"""Normal laws, of one value or of a vector."""

from functools import cached_property
from typing import Any

import numpy as np

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.distributions import normal_kernels
from undertow.distributions.base import CompiledDistribution, Kernels, same_shape
from undertow.errors import UndertowError


class Gaussian(CompiledDistribution):
    """One value, with a `mean` and a standard deviation `sd` for each state."""

    def __init__(self, mean: Any, sd: Any) -> None:
        self.mean, self.sd = same_shape(mean=checks.numbers("mean", mean), sd=checks.numbers("sd", sd))
        checks.require("sd", self.sd, self.sd > 1e-300, "positive")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mean.shape)

    @cached_property
    def _kernels(self) -> Kernels:
        return normal_kernels.independent(self.mean.reshape(-1, 1), self.sd.reshape(-1, 1))

    def kernels(self, partial: bool) -> Kernels:
        return self._kernels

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

    def kernels(self, partial: bool) -> Kernels:
        mean = self.mean.reshape(-1, self.dims)
        if self.diagonal:
            return normal_kernels.independent(mean, np.sqrt(self.cov.reshape(mean.shape)))
        return normal_kernels.correlated(mean, self.moments()[1], self._roots, partial)

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        values = rng.standard_normal((len(states), self.dims))
        for state, (mean, root) in enumerate(zip(self.moments()[0], self._roots, strict=True)):
            rows = np.flatnonzero(states == state)
            values[rows] = mean + values[rows] @ root.T
        return values

    def moments(self) -> tuple[Floats, Floats]:
        cov = self.cov[..., None] * np.eye(self.dims) if self.diagonal else self.cov
        return self.mean.reshape(-1, self.dims), cov.reshape(-1, self.dims, self.dims)
