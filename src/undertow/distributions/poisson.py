"""Counts."""

import math
from functools import cached_property
from typing import Any

import numpy as np

from undertow import checks
from undertow.arrays import Bools, Floats, In1, In2, Ints, Out2
from undertow.compiled import simd
from undertow.compiled.jit import kernel
from undertow.distributions.base import CompiledDistribution, same_shape

_LOG_FACTORIALS = np.array([math.lgamma(count + 1) for count in range(2048)])


class Poisson(CompiledDistribution):
    """Counts with mean `rate`."""

    def __init__(self, rate: Any) -> None:
        (self.rate,) = same_shape(rate=checks.numbers("rate", rate))
        checks.require("rate", self.rate, (self.rate >= 0) & (self.rate <= 1e18), "between 0 and 1e18")

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.rate.shape)

    @cached_property
    def _rates(self) -> Floats:
        return self.rate.ravel()

    def invalid(self, values: Floats) -> tuple[Bools, str] | None:
        return invalid_counts(values)

    def fill(self, x: Floats, out: Floats) -> None:
        _log_density(x, self._rates, _LOG_FACTORIALS, out)

    def sample(self, states: Ints, rng: np.random.Generator) -> Any:
        return rng.poisson(self._rates[states])

    def moments(self) -> tuple[Floats, Floats]:
        return self._rates[:, None], self._rates[:, None, None]


def invalid_counts(values: Floats) -> tuple[Bools, str] | None:
    """`Distribution.invalid` for any law of counts."""
    if not _any_invalid_count(values):
        return None
    return (values < 0) | (values > 2.0**63) | (values > np.floor(values)), "a whole number, 0 or more"


@kernel
def _any_invalid_count(values: In2) -> bool:
    flat, found = values.ravel(), False
    for i in range(len(flat)):
        found |= (flat[i] < 0) | (flat[i] > 2.0**63) | (flat[i] > np.floor(flat[i]))
    return found


@kernel
def _log_density(x: In2, rates: In1, log_factorials: In1, out: Out2) -> None:
    n = x.shape[1]
    for i in range(n):  # the first row of `out` holds log(x!) until it is the last to be written
        count = x[0, i]
        small = 0 <= count < len(log_factorials)
        out[0, i] = log_factorials[int(count)] if small else math.lgamma(count + 1)
    for state in range(len(rates) - 1, -1, -1):
        rate = rates[state]
        log_rate = math.log(rate)
        for i in range(0, n, 16):
            counts = simd.load(x, i, 16)
            value = simd.where(counts > 0.0, counts * log_rate, 0.0) - rate - simd.load(out, i, 16)
            simd.store(out, state * n + i, simd.where(counts == counts, value, 0.0))
