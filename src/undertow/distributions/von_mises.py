"""Angles."""

import math
from typing import Any, Self

import numpy as np

from undertow import checks
from undertow.arrays import Bools, Floats, Ints
from undertow.distributions.base import Distribution, Settle, Values, same_shape


class VonMises(Distribution):
    """An angle in radians about `mean`. A `concentration` of 0 is uniform, and a large one is 1 / variance."""

    def __init__(self, mean: Any, concentration: Any) -> None:
        self.mean, self.concentration = same_shape(
            mean=checks.numbers("mean", mean), concentration=checks.numbers("concentration", concentration)
        )
        checks.require("concentration", self.concentration, self.concentration >= 0, "0 or more")

    @property
    def domains(self) -> dict[str, str]:
        return {"mean": "angle", "concentration": "concentration"}

    def _columns(self) -> tuple[Floats, Floats]:
        return self.mean.reshape(-1, 1), self.concentration.reshape(-1, 1)

    def invalid(self, values: Floats) -> tuple[Bools, str] | None:
        return np.abs(values) > 6.3, "an angle in radians, between -2π and 2π"

    def log_density(self, x: Floats) -> Floats:
        from scipy.special import i0e

        mean, concentration = self._columns()
        cosines = np.cos(mean) * np.cos(x) + np.sin(mean) * np.sin(x)
        density: Floats = concentration * (cosines - 1) - np.log(math.tau * i0e(concentration))
        return density

    def cdf(self, x: Floats) -> Floats:
        """From -π."""
        from scipy.stats import vonmises

        mean, concentration = self._columns()
        law = vonmises(np.maximum(concentration, 1e-300), loc=mean)
        return np.asarray(law.cdf(wrapped(x)) - law.cdf(-math.pi))

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        return rng.vonmises(self.mean.ravel()[states], self.concentration.ravel()[states])

    def moments(self) -> tuple[Floats, Floats]:
        """Those of the angle as a number between -π and π, by the midpoint rule."""
        mean, concentration = self._columns()
        turns = np.arange(-1 + 2**-12, 1, 2**-11) * np.minimum(math.pi, 10 / np.sqrt(concentration + 1))
        weights, angles = np.exp(concentration * (np.cos(turns) - 1)), wrapped(mean + turns)
        centre = np.average(angles, axis=1, weights=weights, keepdims=True)
        return centre, np.average((angles - centre) ** 2, axis=1, weights=weights)[:, None, None]

    @classmethod
    def guess(cls, x: Floats, weights: Floats) -> Self:
        pull = weights @ np.exp(1j * x[0]) / weights.sum(axis=-1)
        return cls(np.angle(pull), _concentration(np.abs(pull)))

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        return weights @ np.array([np.ones(x.shape[1]), np.cos(x[0]), np.sin(x[0])]).T

    def update(self, totals: Floats, settle: Settle) -> Values:
        weight, pull = totals[0], totals[1] + 1j * totals[2]
        mean = settle("mean", self.mean + np.angle(pull * np.exp(-1j * self.mean)), np.abs(pull))
        length = (pull * np.exp(-1j * mean)).real / weight
        return {"mean": mean, "concentration": settle("concentration", _concentration(length), weight)}

    def slopes(self, totals: Floats) -> Values:
        from scipy.special import i0e, i1e

        pull = (totals[1] + 1j * totals[2]) * np.exp(-1j * self.mean)
        expected = totals[0] * i1e(self.concentration) / i0e(self.concentration)
        return {"mean": self.concentration * pull.imag, "concentration": pull.real - expected}


def wrapped(angles: Floats) -> Floats:
    """The same directions, between -π and π."""
    return np.where(np.abs(angles) > math.pi, (angles + math.pi) % math.tau - math.pi, angles)


def _concentration(length: Floats) -> Floats:
    """Roughly that at which the mean cosine is `length` (Banerjee and others, 2005)."""
    length = np.clip(length, 1e-3, 1 - 1e-14)
    return length * (2 - length**2) / (1 - length**2)
