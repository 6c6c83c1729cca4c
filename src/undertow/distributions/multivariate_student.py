"""Vectors with heavy tails."""

from collections.abc import Mapping
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.distributions.base import Distribution, Settle, Slopes, Values, Varying
from undertow.distributions.gaussian import MultivariateGaussian, full_covariance, refuse_linear_matrix
from undertow.distributions.least_squares import Whitened, whitened
from undertow.distributions.student import StudentT
from undertow.errors import UndertowError


class MultivariateStudentT(Distribution):
    """A vector with heavy tails, whose entries are far out together. Any part of it may be missing.

    Parameters
    ----------
    mean : array_like of shape (*states, D)
    scale : array_like of shape (*states, D, D)
        The scale matrix. The covariance is `scale * df / (df - 2)`.
    df : array_like of shape (*states)
        The degrees of freedom. One number serves all states.

    Examples
    --------
    >>> ut.MultivariateStudentT(mean=[0, 0], scale=[[2, 1], [1, 2]], df=4).moments()[1]
    array([[[4., 2.],
            [2., 4.]]])
    """

    domains: Mapping[str, str] = {"mean": "location", "scale": "covariance", "df": "shape"}
    takes_vectors = True

    def __init__(self, mean: Varying, scale: ArrayLike, df: Varying) -> None:
        self.mean = checks.numbers("mean", mean)
        self.scale = full_covariance("scale", scale, "mean", self.mean)
        if (given := checks.numbers("df", df)).shape not in ((), self.shape):
            raise UndertowError(f"df must be one number, or have shape {self.shape}, not {given.shape}.")
        self.df = checks.numbers("df", np.broadcast_to(given, self.shape))
        checks.require("df", self.df, (self.df > 0) & (self.df <= 1e8), "positive, and at most 1e8")

    @classmethod
    def of_linear(cls, given: Mapping[str, object]) -> Distribution:
        refuse_linear_matrix("scale", given)
        return super().of_linear(given)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.mean.shape[:-1])

    @property
    def dims(self) -> int:
        return int(self.mean.shape[-1])

    def movable(self) -> tuple[str, ...]:
        return "mean", "df"

    def _values(self) -> Values:
        """The parameters as `paired_log_density` takes them."""
        return {x: getattr(self, x).reshape(-1, 1, *getattr(self, x).shape[len(self.shape) :]) for x in self.domains}

    def log_density(self, x: Floats) -> Floats:
        return self.paired_log_density(x.T, self._values())

    def paired_log_density(self, x: Floats, values: Values) -> Floats:
        from scipy.special import betaln, gammaln

        found, df = whitened(x - values["mean"], values["scale"][:, 0]), values["df"]
        half = _halves(found)
        constant = gammaln(half) - betaln(df / 2, half) - half * np.log(np.pi * df)
        return np.asarray(constant - found.log_determinants / 2 - (df / 2 + half) * np.log1p(found.distances / df))

    def paired_slopes(self, x: Floats, values: Values) -> Slopes:
        found = whitened(x - values["mean"], values["scale"][:, 0])
        precision, by_df = _precision_and_slope(found, values["df"])
        pulls = precision[..., None] * found.pulls
        by_scale = (pulls[..., None] * found.pulls[..., None, :] - found.precisions[:, found.patterns]) / 2
        return {"mean": (pulls, precision[..., None]), "scale": (by_scale, 1.0), "df": (by_df, 0.0)}

    def marginal(self, at: int) -> StudentT:
        return StudentT(self.mean[..., at], np.sqrt(self.scale[..., at, at]), self.df)

    def cdf(self, x: Floats) -> Floats:
        return np.array([self.marginal(at).cdf(x[at, None]) for at in range(self.dims)])

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        normal, df = MultivariateGaussian(0 * self.mean, self.scale).sample(states, rng), self.df.ravel()[states]
        return self.mean.reshape(-1, self.dims)[states] + normal * np.sqrt(df / rng.chisquare(df))[:, None]

    def moments(self) -> tuple[Floats, Floats]:
        """The variances are infinite if `df` is 2 or less. At 1 or less, the centre stands in for the mean."""
        scale, df = self.scale.reshape(-1, self.dims, self.dims), self.df.reshape(-1, 1, 1)
        with np.errstate(divide="ignore", invalid="ignore"):
            return self.mean.reshape(-1, self.dims), np.where(scale == 0, 0, scale * df / np.maximum(df - 2, 0))

    @classmethod
    def guess(cls, x: Floats, weights: Floats) -> Self:
        normal = MultivariateGaussian.guess(x, weights)
        return cls(normal.mean, 0.64 * normal.cov, 6)

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        """The weight, the expected precision, and the slopes by `df`, `mean` and `scale`."""
        values = self._values()
        found = whitened(x.T - values["mean"], values["scale"][:, 0])
        precision, by_df = _precision_and_slope(found, values["df"])
        pulls = (weights * precision)[..., None] * found.pulls
        by_scale = (pulls.mT @ found.pulls - found.total_precision(weights)) / 2
        sums = weights.sum(axis=1), np.vecdot(weights, precision), np.vecdot(weights, by_df)
        return np.column_stack([*sums, pulls.sum(axis=1), by_scale.reshape(self.states, -1)])

    def slopes(self, totals: Floats) -> Values:
        sums = np.moveaxis(totals, 0, -1)
        by_scale = sums[..., 3 + self.dims :].reshape(self.scale.shape)
        return {"mean": sums[..., 3 : 3 + self.dims], "scale": by_scale, "df": totals[2]}

    def update(self, totals: Floats, settle: Settle) -> Values:
        """EM's step, which for the scale is taken about the old mean."""
        slopes, weight, precision = self.slopes(totals), totals[0], totals[1]
        mean = self.mean + np.vecdot(self.scale, slopes["mean"][..., None, :]) / precision[..., None]
        scale = self.scale + 2 * self.scale @ slopes["scale"] @ self.scale / weight[..., None, None]
        return {"mean": settle("mean", mean, precision), "scale": settle("scale", (scale + scale.mT) / 2, weight)}


def _halves(found: Whitened) -> Floats:
    """Half the cells of each row, or one number if that serves all."""
    return np.maximum(found.cells if np.ptp(found.cells) else found.cells[:1], 1) / 2


def _precision_and_slope(found: Whitened, df: Floats) -> tuple[Floats, Floats]:
    """Each row's expected precision, and the slope of its log density by `df`."""
    from scipy.special import digamma

    precision = (df + found.cells) / (df + found.distances)
    rise = digamma(df / 2 + _halves(found)) - digamma(df / 2)
    return precision, (rise - np.log1p(found.distances / df) + 1 - precision) / 2
