"""Values with heavy tails."""

from collections.abc import Mapping
from typing import Self

import numpy as np

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.distributions.base import Distribution, Settle, Slopes, Values, Varying, same_shape, weighted_moments
from undertow.distributions.support import REALS

_FAR = 1e100  # from here on the tail is a power of t, whose square would soon overflow


class StudentT(Distribution):
    """A value with heavy tails: `mean + scale * t`, where t has Student's distribution.

    Parameters
    ----------
    mean, scale, df : array_like of shape (*states)
        The centre, the scale and the degrees of freedom in each state. One number serves all states.

    Examples
    --------
    >>> ut.StudentT(mean=0, scale=[0.5, 2], df=4).df
    array([4., 4.])
    """

    domains: Mapping[str, str] = {"mean": "location", "scale": "spread", "df": "shape"}
    value_range = REALS

    def __init__(self, mean: Varying, scale: Varying, df: Varying) -> None:
        self.mean, self.scale, self.df = same_shape(mean=mean, scale=scale, df=df)
        checks.require("scale", self.scale, self.scale > 1e-300, "positive")
        checks.require("df", self.df, (self.df > 0) & (self.df <= 1e8), "positive, and at most 1e8")

    def _standard(self, x: Floats) -> tuple[Floats, Floats]:
        """The (S, n) values of t, and the (S, 1) degrees of freedom."""
        return (x - self.mean.reshape(-1, 1)) / self.scale.reshape(-1, 1), self.df.reshape(-1, 1)

    def log_density(self, x: Floats) -> Floats:
        return self.paired_log_density(x[0], {name: getattr(self, name).reshape(-1, 1) for name in self.domains})

    def paired_log_density(self, x: Floats, values: Values) -> Floats:
        from scipy.special import poch

        t, df = (x - values["mean"]) / values["scale"], values["df"]
        constant = np.log(poch(df / 2, 0.5) / np.sqrt(np.pi * df) / values["scale"])
        return np.asarray(constant - (df + 1) / 2 * np.log1p(t * t / df))

    def paired_slopes(self, x: Floats, values: Values) -> Slopes:
        from scipy.special import digamma

        scale, df = values["scale"], values["df"]
        t = (x - values["mean"]) / scale
        precision = (df + 1) / (df + t * t)
        by_df = (digamma((df + 1) / 2) - digamma(df / 2) - np.log1p(t * t / df) + 1 - precision) / 2
        return {
            "mean": (precision * t / scale, precision / scale**2),
            "scale": ((precision * t * t - 1) / scale, 2 * df / (df + 3) / scale**2),
            "df": (by_df, 0.0),
        }

    def tail_probability(self, x: Floats, upper: bool) -> Floats:
        from scipy.special import stdtr

        t, df = self._standard(x)
        t = -t if upper else t
        if (t < -_FAR).any():
            return np.asarray(stdtr(df, np.maximum(t, -_FAR)) * (_FAR / np.maximum(-t, _FAR)) ** df)
        return np.asarray(stdtr(df, t))

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        return self.mean.ravel()[states] + self.scale.ravel()[states] * rng.standard_t(self.df.ravel()[states])

    def moments(self) -> tuple[Floats, Floats]:
        """The variance is infinite if `df` is 2 or less. At 1 or less, the centre stands in for the mean."""
        with np.errstate(divide="ignore"):
            variance = self.scale**2 * self.df / np.maximum(self.df - 2, 0)
        return self.mean.reshape(-1, 1), variance.reshape(-1, 1, 1)

    @classmethod
    def guess(cls, x: Floats, weights: Floats) -> Self:
        mean, variance = weighted_moments(x[0], weights)
        return cls(mean, 0.8 * np.sqrt(variance), 6)

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        t, df = self._standard(x)
        squares = t * t / df
        precision = weights * (1 + 1 / df) / (1 + squares)  # the expected precision of each row, weighted
        first, second = np.vecdot(precision, t), np.vecdot(precision, squares) * df[:, 0]
        logs = np.vecdot(weights, np.log1p(squares))
        return np.array([weights.sum(axis=1), precision.sum(axis=1), first, second, logs]).T

    def update(self, totals: Floats, settle: Settle) -> Values:
        weight, precision, first, second, _ = totals
        mean = settle("mean", self.mean + self.scale * first / precision, precision / self.scale**2)
        shift = (mean - self.mean) / self.scale
        squares = np.abs(second - shift * (2 * first - shift * precision))
        return {"mean": mean, "scale": settle("scale", self.scale * np.sqrt(squares / weight), weight)}

    def slopes(self, totals: Floats) -> Values:
        from scipy.special import digamma

        weight, _, first, second, logs = totals
        rise = digamma((self.df + 1) / 2) - digamma(self.df / 2)
        return {
            "mean": first / self.scale,
            "scale": (second - weight) / self.scale,
            "df": (weight * rise - logs + (second - weight) / self.df) / 2,
        }
