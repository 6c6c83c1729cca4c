"""Laws that read other columns through a linear predictor.

Their blocks hold the value, then its own lags, then the inputs.
"""

import math
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.checks import Names
from undertow.distributions.base import Distribution, Settle, Values, same_shape, weighted_moments
from undertow.distributions.support import REALS
from undertow.distributions.transition import Transition
from undertow.errors import UndertowError


class Linear(Distribution):
    intercept: Floats
    coefficients: Floats
    centre: Any = 0.0  # during a fit, the predictors' means, at which `intercept` then applies

    def __reduce__(self) -> tuple[Any, ...]:
        return *super().__reduce__(), {"centre": self.centre}

    def _keep(self, coefficients: ArrayLike, inputs: Names, lags: int) -> None:
        self.inputs, self.lags = checks.names("inputs", inputs), checks.count("lags", lags)
        self.coefficients = checks.numbers("coefficients", coefficients)
        shape = (*self.intercept.shape, self.lags + len(self.inputs))
        if not shape[-1]:
            raise UndertowError(f'A {type(self).__name__} needs a predictor, such as inputs=["price"].')
        if self.coefficients.shape != shape:
            raise UndertowError(
                f"coefficients must have shape {shape}, with a last axis over the predictors, "
                f"not {self.coefficients.shape}."
            )

    def linear_predictors(self, predictors: Floats) -> Floats:
        """The (S, n) linear predictors of a (predictors, n) block."""
        slopes = self.coefficients.reshape(self.states, -1)
        return np.asarray(self.intercept.reshape(-1, 1) + slopes @ (predictors - self.centre))

    def _design(self, x: Floats) -> Floats:
        return np.vstack([np.ones(x.shape[1]), x[1:] - self.centre])

    def _stepped(self, step: Floats, weight: Floats, settle: Settle) -> Values:
        return {
            "intercept": settle("intercept", self.intercept + step[..., 0], weight),
            "coefficients": settle("coefficients", self.coefficients + step[..., 1:], weight),
        }


class Regression(Linear):
    """A normal value about `intercept + coefficients @ predictors`, with the standard deviation `sd`.

    The predictors are the value's own last `lags` rows, latest first, and then the columns named in `inputs`,
    which may be lagged too, as in "price[t-1]". A row is not scored if a lagged predictor is absent.
    `intercept` and `sd` have shape (*states), and `coefficients` has shape (*states, lags + inputs).

    Examples
    --------
    >>> ut.Regression([0, 1], [[0.9], [0.2]], sd=[1, 3], lags=1).shape
    (2,)
    """

    value_range = REALS

    def __init__(
        self, intercept: ArrayLike, coefficients: ArrayLike, sd: ArrayLike, inputs: Names = (), lags: int = 0
    ) -> None:
        self.intercept, self.sd = same_shape(intercept=intercept, sd=sd)
        checks.require("sd", self.sd, self.sd > 1e-300, "positive")
        self._keep(coefficients, inputs, lags)

    @property
    def domains(self) -> dict[str, str]:
        return {"intercept": "location", "coefficients": "coefficient", "sd": "spread"}

    def _standard(self, x: Floats) -> Floats:
        return np.asarray((x[0] - self.linear_predictors(x[1:])) / self.sd.reshape(-1, 1))

    def log_density(self, x: Floats) -> Floats:
        return -0.5 * self._standard(x) ** 2 - np.log(self.sd.reshape(-1, 1) * math.sqrt(math.tau))

    def tail_probability(self, x: Floats, upper: bool) -> Floats:
        from scipy.special import ndtr

        return np.asarray(ndtr(-self._standard(x) if upper else self._standard(x)))

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats:
        """The part of each value that owes nothing to the predictors."""
        return self.intercept.ravel()[states] + self.sd.ravel()[states] * rng.standard_normal(len(states))

    @classmethod
    def guess(cls, x: Floats, weights: Floats, inputs: Names = (), lags: int = 0) -> Self:
        centre = x.mean(axis=1)
        rows = np.vstack([np.ones(x.shape[1]), x[1:] - centre[1:, None], x[0] - centre[0]])
        gram = _gram(rows, weights)
        fitted = _solve(gram[..., :-1, :-1], gram[..., :-1, -1])
        variance = np.vecdot(weights, (rows[-1] - fitted @ rows[:-1]) ** 2) / gram[..., 0, 0]
        sd = np.sqrt(np.maximum(variance, 1e-16 * weighted_moments(x[0], weights)[1]))
        return cls(centre[0] + fitted[..., 0] - fitted[..., 1:] @ centre[1:], fitted[..., 1:], sd, inputs, lags)

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        """The products of 1, the predictors and the standardised residual with each other."""
        design, residuals = self._design(x), self._standard(x)
        gram = np.empty((self.states, len(x) + 1, len(x) + 1))
        gram[:, :-1, :-1] = _gram(design, weights)
        gram[:, -1, :-1] = gram[:, :-1, -1] = (weighted := weights * residuals) @ design.T
        gram[:, -1, -1] = np.vecdot(weighted, residuals)
        return gram.reshape(self.states, -1)

    def update(self, totals: Floats, settle: Settle) -> Values:
        gram, sd = _matrices(totals), self.sd[..., None]
        values = self._stepped(sd * _solve(gram[..., :-1, :-1], gram[..., :-1, -1]), totals[0] / self.sd**2, settle)
        moves = (values["intercept"] - self.intercept)[..., None], values["coefficients"] - self.coefficients
        residual = np.concatenate([*moves, -sd], axis=-1)
        squares = np.abs(np.einsum("...i,...ij,...j", residual, gram, residual))
        return values | {"sd": settle("sd", np.sqrt(squares / totals[0]), totals[0])}

    def slopes(self, totals: Floats) -> Values:
        pulls = _matrices(totals)[..., -1] / self.sd[..., None]
        by_sd = pulls[..., -1] - totals[0] / self.sd
        return {"intercept": pulls[..., 0], "coefficients": pulls[..., 1:-1], "sd": by_sd}


class Logit(Linear, Transition):
    """An HMM's transitions, moved by the columns named in `inputs`.

    The chance of going from state i into state j on a row is proportional to
    `exp(intercept[i, j] + coefficients[i, j] @ inputs)`. An intercept of -inf forbids the move.
    `intercept` has shape (K, K), and `coefficients` has shape (K, K, inputs).

    Examples
    --------
    >>> ut.Logit([[0, -2], [-2, 0]], [[[0], [2]], [[0], [0]]], inputs="depth").probs([1.0])[0]
    array([0.5, 0.5])
    """

    def __init__(self, intercept: ArrayLike, coefficients: ArrayLike, inputs: Names) -> None:
        self.intercept = checks.numbers("intercept", intercept, logs=True)
        if not self.intercept.ndim or not np.isfinite(self.intercept).any(axis=-1).all():
            raise UndertowError("intercept must have a row for each state, with a move that is not -inf.")
        self._keep(coefficients, inputs, 0)

    @property
    def domains(self) -> dict[str, str]:
        return {"intercept": "real", "coefficients": "coefficient"}

    def probs(self, inputs: ArrayLike) -> Floats:
        """The transition matrix at one value of each input, or a matrix for each row of such values."""
        values = np.atleast_1d(checks.numbers("inputs", inputs))
        if values.shape[-1] != len(self.inputs):
            raise UndertowError(f"Give a last axis over {self.inputs}, not the shape {values.shape}.")
        return self.steady(values)

    def log_matrices(self, predictors: Floats) -> Floats:
        odds = self.linear_predictors(predictors).reshape(-1, self.shape[-1], predictors.shape[1])
        odds -= odds.max(axis=1, keepdims=True)
        odds -= np.log(np.exp(odds).sum(axis=1, keepdims=True))
        return odds

    @classmethod
    def guess(cls, x: Floats, weights: Floats, inputs: Names = ()) -> Self:
        logs = np.log(weights.sum(axis=-1) + 0.5)
        stays = logs.diagonal()[:, None] if logs.ndim == 2 else logs
        return cls(logs - stays, np.zeros((*logs.shape, len(x) - 1)), inputs)

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        """For each move: the curvature over 1 and the inputs, bordered by the gradient."""
        size, design = self.shape[-1], self._design(x)
        probs = np.exp(self.log_density(x))
        expected = probs * weights.reshape(-1, size, x.shape[1]).sum(axis=1).repeat(size, axis=0)
        gram = np.zeros((self.states, len(x) + 1, len(x) + 1))
        gram[:, :-1, :-1] = _gram(design, expected * (1 - probs))
        gram[:, :-1, -1] = (weights - expected) @ design.T
        return gram.reshape(self.states, -1)

    def update(self, totals: Floats, settle: Settle) -> Values:
        """A Newton step for each move, cut short if it would shift the log-odds by more than about 1."""
        gram = _matrices(totals)
        step = _solve(gram[..., :-1, :-1], gram[..., :-1, -1])
        shift = np.sqrt(np.abs(np.vecdot(step, gram[..., :-1, -1])) / totals[0])
        return self._stepped(step / np.maximum(shift, 1)[..., None], totals[0], settle)

    def slopes(self, totals: Floats) -> Values:
        pulls = _matrices(totals)[..., -1]
        return {"intercept": pulls[..., 0], "coefficients": pulls[..., 1:-1]}


def _gram(rows: Floats, weights: Floats) -> Floats:
    """The weighted products of the rows with each other, for each state."""
    grams = [(rows * weight) @ rows.T for weight in weights.reshape(-1, rows.shape[1])]
    return np.reshape(grams, (*weights.shape[:-1], len(rows), len(rows)))


def _matrices(totals: Floats) -> Floats:
    size = math.isqrt(len(totals))
    return np.moveaxis(totals, 0, -1).reshape(*totals.shape[1:], size, size)


def _solve(gram: Floats, pull: Floats) -> Floats:
    """Least squares, with a trace of ridge for predictors that are constant or repeat each other."""
    ridge = np.eye(pull.shape[-1]) * (1e-10 * gram + 1e-300)
    return np.asarray(np.linalg.solve(gram + ridge, pull[..., None])[..., 0], np.float64)
