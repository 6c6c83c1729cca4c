"""Stationary Gaussian processes of unit variance, each with its own state-space form."""

import math
from abc import ABC, abstractmethod
from functools import cache
from typing import Any, ClassVar

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats
from undertow.errors import UndertowError
from undertow.frozen import Frozen

MOST_STATES = 12  # past this, rounding spoils the spectral factor


class Process(Frozen, ABC):
    """A covariance kernel. Its variance is 1: the model's coefficients carry the scale of a force."""

    states: int  # in the state-space form
    learned: ClassVar[tuple[str, ...]] = ("length_scale",)  # the arguments that a fit moves

    def __init__(self, length_scale: float) -> None:
        scale = checks.numbers("length_scale", length_scale)
        if scale.size != 1:
            raise UndertowError("length_scale must be one number, in the units of the times.")
        checks.require("length_scale", scale, scale > 1e-300, "positive")
        self.length_scale = float(scale.item())

    @property
    def time_scale(self) -> float:
        """The time in which the process changes by about its own size."""
        return self.length_scale

    @property
    def smoothness(self) -> float:
        """Matérn's nu: over a short step, the part that cannot be foreseen shrinks as this power of the step."""
        return self.states - 0.5

    @abstractmethod
    def covariance(self, lags: ArrayLike) -> Floats:
        """The covariance between values that lie `lags` apart."""

    @abstractmethod
    def _drift(self) -> Floats:
        """That of `state_space`."""

    def state_space(self) -> tuple[Floats, Floats]:
        """The drift F and the diffusion Q of `dw = F w dt + N(0, Q dt)`. The process is `w[0]`.

        The states are scaled so that their stationary covariance is the identity, in any units of time.
        """
        drift = self._drift()
        return drift, -(drift + drift.T)


class RBF(Process):
    """`exp(-lag² / 2 length_scale²)`: infinitely smooth.

    No finite state holds it exactly. With 4, 6 or 8 `states`, the state-space form is within 0.022, 0.0043 or
    0.0009 of this covariance. `length_scale` is in the units of the times.

    Examples
    --------
    >>> ut.RBF(2.0).covariance([0, 2]).round(3).tolist()
    [1.0, 0.607]
    """

    def __init__(self, length_scale: float = 1.0, states: int = 6) -> None:
        super().__init__(length_scale)
        self.states = checks.count("states", states, 2)
        if self.states > MOST_STATES:
            raise UndertowError(f"states must be at most {MOST_STATES}, not {states}.")

    def covariance(self, lags: ArrayLike) -> Floats:
        return np.exp(-0.5 * (checks.numbers("lags", lags) / self.length_scale) ** 2)

    def _drift(self) -> Floats:
        return _whitened_drift(_taylor_poles(self.states)) / self.length_scale


class Matern(Process):
    """The Matérn kernel, for `nu` of 0.5 (rough), 1.5, 2.5 and so on. Its state-space form is exact.

    Examples
    --------
    >>> ut.Matern(2.0, nu=0.5).covariance([0, 2]).round(3).tolist()
    [1.0, 0.368]
    """

    def __init__(self, length_scale: float = 1.0, nu: float = 2.5) -> None:
        super().__init__(length_scale)
        if not isinstance(nu, float | np.floating) or nu + 0.5 not in range(1, MOST_STATES + 1):
            raise UndertowError(
                f"nu must be one of 0.5, 1.5, 2.5, ... {MOST_STATES - 0.5}, not {nu!r}. For infinity use RBF."
            )
        self.nu = float(nu)
        self.states = int(nu + 0.5)

    def covariance(self, lags: ArrayLike) -> Floats:
        degree = self.states - 1
        far = math.sqrt(2 * self.nu) * np.abs(checks.numbers("lags", lags)) / self.length_scale
        terms = [2**k * math.comb(degree, k) / math.perm(2 * degree, k) for k in range(degree, -1, -1)]
        return np.asarray(np.polyval(terms, np.minimum(far, 1e3)) * np.exp(-far))

    def _drift(self) -> Floats:
        return _whitened_drift((-math.sqrt(2 * self.nu),) * self.states) / self.length_scale


class QuasiPeriodic(Process):
    """A damped oscillator that is driven by white noise. At a frequency of 0 it is `Matern(length_scale, nu=1.5)`.

    Parameters
    ----------
    length_scale : float
        About how long the oscillation keeps its phase.
    frequency : float
        In cycles per unit of time.
    roughness : float
        The standard deviation of a part that is as rough as a Matérn kernel with nu = 0.5, from 0 to 0.9.
        Above 0.3 that part also grows quicker, so that it adds no more to the slow changes.

    Examples
    --------
    >>> ut.QuasiPeriodic(10.0, frequency=0.5).covariance([0, 1, 2]).round(3).tolist()
    [1.0, -0.841, 0.707]
    """

    learned = ("length_scale", "frequency")

    def __init__(self, length_scale: float = 1.0, frequency: float = 0.0, roughness: float = 0.0) -> None:
        super().__init__(length_scale)
        self.frequency = _number("frequency", frequency, 1e100)
        self.roughness = _number("roughness", roughness, 0.9)
        self.states = 2 + (self.roughness > 0)

    @property
    def _decay(self) -> float:
        return math.sqrt(3) / self.length_scale

    @property
    def _rate(self) -> float:
        """The oscillator's natural frequency, in radians."""
        return math.hypot(self._decay, math.tau * self.frequency)

    @property
    def _rough_rate(self) -> float:
        return self._rate * max(1, 10 * self.roughness**2 / (1 - self.roughness**2))

    @property
    def time_scale(self) -> float:
        return math.sqrt(3) / self._rate

    @property
    def smoothness(self) -> float:
        return 1.0 if self.roughness else 1.5

    def covariance(self, lags: ArrayLike) -> Floats:
        far = np.abs(checks.numbers("lags", lags))
        wave = np.cos(math.tau * self.frequency * far) + self._decay * far * np.sinc(2 * self.frequency * far)
        rough = self.roughness**2
        return np.asarray((1 - rough) * wave * np.exp(-self._decay * far) + rough * np.exp(-self._rough_rate * far))

    def _drift(self) -> Floats:
        rate, rough, smooth = self._rate, self.roughness, math.sqrt(1 - self.roughness**2)
        apart = np.array([[0, rate, 0], [-rate, -2 * self._decay, 0], [0, 0, -self._rough_rate]])
        turn = np.array([[smooth, 0, rough], [0, 1, 0], [-rough, 0, smooth]])  # so that the first state is their sum
        return np.asarray(turn @ apart @ turn.T)[: self.states, : self.states]


def _number(name: str, value: float, most: float) -> float:
    number = checks.numbers(name, value)
    if number.size != 1:
        raise UndertowError(f"{name} must be one number.")
    checks.require(name, number, (number >= 0) & (number <= most), f"from 0 to {most:g}")
    return float(number.item())


@cache
def _taylor_poles(order: int) -> tuple[complex, ...]:
    """Those of the Taylor polynomial of exp(ω²/2), where s = iω."""
    halves = np.roots([1 / math.factorial(j) for j in range(order, -1, -1)])
    return tuple(-np.sqrt(-2 * halves.astype(complex)))


@cache
def _whitened_drift(poles: tuple[complex, ...]) -> Floats:
    """The drift of white noise filtered by these poles, in states of unit covariance.

    Orthonormalising the process and its derivatives in turn leaves a skew tridiagonal matrix, damped in its
    last entry (the Schwarz form). Its entries are ratios in the first column of Routh's table.
    """
    polynomial, size = np.poly(poles).real, len(poles)
    upper, lower = polynomial[0::2], polynomial[1::2]
    column = [1.0]
    for _ in range(size):
        column.append(lower[0])
        lower = np.pad(lower, (0, len(upper) - len(lower)))
        upper, lower = lower, (upper - upper[0] / lower[0] * lower)[1:]
    links = np.sqrt(np.divide(column[2:], column[:-2]))[::-1]
    drift: Floats = np.diag(links, 1) - np.diag(links, -1)
    drift[-1, -1] = -column[1]
    return drift


def as_process(kernel: Any) -> Process:
    """One of these kernels, or scikit-learn's `RBF` or `Matern` as one."""
    if isinstance(kernel, Process):
        return kernel
    kind = type(kernel)
    if kind.__module__.startswith("sklearn.") and kind.__name__ in ("RBF", "Matern"):
        nu = getattr(kernel, "nu", math.inf)
        return RBF(kernel.length_scale) if nu == math.inf else Matern(kernel.length_scale, nu)
    raise UndertowError(
        "A kernel must be ut.RBF, ut.Matern or ut.QuasiPeriodic, or scikit-learn's RBF or Matern, not "
        f"{kernel!r:.80}. Its variance is 1: put the scale of a force in its coefficients."
    )


def as_processes(kernels: Any) -> tuple[Process, ...]:
    """A kernel for each force, from a list of them or from a single one."""
    return tuple(map(as_process, kernels if isinstance(kernels, list | tuple) else [kernels]))
