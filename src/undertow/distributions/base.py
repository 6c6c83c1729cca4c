"""The base class of distributions.

Notation: S is the number of joint states of the parents, D the number of columns that a value takes, and n the
number of rows in a block. Blocks are (D, n), so that arithmetic runs along whole vectors.
"""

import inspect
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Bools, Floats, Ints
from undertow.distributions import quadrature
from undertow.distributions.support import REALS, Support
from undertow.errors import UndertowError
from undertow.frozen import Frozen

BLOCK_ALIGNMENT = 16  # kernels take blocks that are padded to a multiple of this many rows
_LEAST_COMPLEMENT = 2.0**-54  # one minus a probability cannot tell smaller chances apart

Values = dict[str, Floats]  # by the name of a parameter
# `settle(name, value, weight)` gives the nearest value that a fit's constraints and floors allow.
Settle = Callable[[str, Floats, Floats], Floats]


class Distribution(Frozen, ABC):
    """The base class of distributions. Each holds one law for every joint state of a node's parents.

    The leading axes of every parameter run over those states, and have the shape `shape`. A subclass keeps each
    argument as an attribute of the same name. It needs `domains` and `log_density`, which are enough for inference
    and for `fit`. Each other method adds a verb, or speed. Methods take blocks of n values with D columns as (D, n)
    arrays, and give results for all S states, flattened.

    Examples
    --------
    >>> class Exponential(ut.Distribution):
    ...     domains = {"rate": "positive"}
    ...     def __init__(self, rate):
    ...         self.rate = np.asarray(rate, float)
    ...     def log_density(self, x):
    ...         return np.log(self.rate[:, None]) - self.rate[:, None] * x
    >>> ut.HMM([1], [[1]], Exponential([1])).log_likelihood([0.5, 2.0])
    -2.5
    """

    inputs: tuple[str, ...] = ()  # other columns that it reads
    lags = 0  # earlier rows of its own column that it reads
    takes_vectors: ClassVar[bool] = False  # whether `learn` gives it all columns together
    closed_form: ClassVar[bool] = False  # whether `update` gives the very maximum

    @property
    def domains(self) -> Mapping[str, str]:
        """The arguments that a fit estimates, each with its range, such as "real", "positive" or "probability"."""
        return {}

    @property
    def shape(self) -> tuple[int, ...]:
        """The parents' state counts: the leading axes of every parameter."""
        for name in self.domains:
            return tuple(np.shape(getattr(self, name)))
        raise self._lacks("be used", "domains or shape")

    @property
    def dims(self) -> int | None:
        """D for a vector, or None for a single value."""
        return None

    @property
    def states(self) -> int:
        return math.prod(self.shape)

    @property
    def predictors(self) -> int:
        """The rows of a block that follow the value's own."""
        return self.lags + len(self.inputs)

    @abstractmethod
    def log_density(self, x: Floats) -> Floats:
        """The (S, n) log densities of a (D, n) block. Rows that are wholly missing may get any value."""

    def sample(self, states: Ints, rng: np.random.Generator) -> Floats | Ints:
        """An (n,) or (n, D) array with one draw for each of n `states`, which are numbers from 0 to S - 1."""
        raise self._lacks("be simulated", "sample")

    def moments(self) -> tuple[Floats, Floats]:
        """The (S, D) means and (S, D, D) covariances, for forecasts."""
        raise self._lacks("be forecast", "moments")

    def cdf(self, x: Floats) -> Floats:
        """The chance of less than each value, plus half that of equal. It is (S, n), or (D, S, n) for vectors."""
        if not (self._defines("tail_probability") and self._defines("value_range")):  # which tells if values have mass
            raise self._lacks("give residuals or quantiles", "cdf")
        below = self.tail_probability(x, upper=False)
        return below - np.exp(self.log_density(x)) / 2 if self.value_range.whole else below

    @cached_property
    def value_range(self) -> Support:
        """The range that quantiles lie in. By default, a usual range over which the density adds up to 1."""
        if self.dims is not None or self.predictors or not self._defines("moments"):
            return REALS
        return quadrature.stated_support(self) if self._tabulated is None else self._tabulated.support

    def tail_probability(self, x: Floats, upper: bool) -> Floats:
        """The (S, n) chances of at most each value of a (1, n) block, or with `upper` of more, for quantiles.

        A small chance should keep its digits. By default it comes from `cdf`, or else from the integrated density.
        """
        if not self._defines("cdf") and self._tabulated is not None:
            return self._tabulated.tail(x[0], upper)
        below = self.cdf(x) + (quadrature.density(self, x[0]) / 2 if self.value_range.whole else 0)
        # The formula may fail outside the values that it was written for. Those lie to one side of the mean.
        outside = np.isnan(below) | quadrature.impossible(self, x[0])
        if outside.any():
            below = np.where(outside, x > self.moments()[0], below)
        return np.clip(1 - below, _LEAST_COMPLEMENT, 1) if upper else np.clip(below, 0, 1)

    def marginal(self, at: int) -> "Distribution":
        """The law of entry `at` of a vector. A law of single values gives itself."""
        return self if self.dims is None else _Entry(self, at)

    @cached_property
    def circular(self) -> bool:
        """Whether values are angles. By default, if a parameter is one and the density adds up to 1 in a turn."""
        if "angle" not in self.domains.values() or self.dims is not None or self.predictors:
            return False
        return self._around_circle.complete

    def circular_moments(self) -> tuple[Floats, Floats]:
        """For angles: the (S, 1) mean directions, and the (S, 1, 1) squares of the circular standard deviations."""
        return quadrature.circular_moments(self)

    def unwrapped_cdf(self, x: Floats) -> tuple[Floats, Floats]:
        """For angles: a distribution function that rises by 1 with every turn, as a whole number and the rest.

        Both are (S, n). Kept apart, they give the chance of a small arc to all its digits.
        """
        whole = np.round(x / math.tau)
        table = self._around_circle
        part = table.tail((x - whole * math.tau)[0], upper=False) / table.below[:, -1:]
        return np.broadcast_to(whole, part.shape), part

    def invalid(self, values: Floats) -> tuple[Bools, str] | None:
        """If some of the (rows, D) values can never occur: which, and what they should have been."""
        return None

    @classmethod
    def guess(cls, x: Floats, weights: Floats) -> Self:
        """For `learn`: a rough law from a block without gaps, and positive weights of shape (*shape, n)."""
        raise cls._lacks("be learned from data alone", "guess")

    @classmethod
    def of(cls, **options: Any) -> "Recipe":
        """This kind of distribution for `learn`, with the options that its `guess` takes."""
        return Recipe(cls, options)

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        """(S, Q) sums over a (D, n) block, none of it wholly missing, with (S, n) weights. The first is the weight.

        By default the others are the slopes of the weighted log density, by central differences.
        """
        columns = [weights.sum(axis=1)]
        for name, domain in self.domains.items():
            value = np.asarray(getattr(self, name), np.float64)
            if value.shape != self.shape:
                raise self._lacks(f"fit {name}, which has several numbers for each state", "statistics")
            scales = {"location": x.std() + 1e-6 * abs(value), "probability": value * (1 - value)}
            step = 1e-5 * (1 + abs(value) if domain in ("real", "angle") else scales.get(domain, value))
            with np.errstate(all="ignore"):
                high, low = (self.replace(**{name: value + way}).log_density(x) for way in (step, -step))
                rise = np.where(weights > 0, weights * (high - low), 0).sum(axis=1)
            columns.append(rise / (np.ravel((value + step) - (value - step)) + 1e-300))
        return np.array(columns).T

    def slopes(self, totals: Floats) -> Values:
        """The weighted log density's derivative by each parameter, from statistics as (Q, *shape)."""
        if self._defines("statistics"):
            raise self._lacks("give a gradient from statistics of its own", "slopes")
        return dict(zip(self.domains, totals[1:], strict=True))

    def update(self, totals: Floats, settle: Settle) -> Values:
        """Better values of any of the parameters, from statistics as (Q, *shape). The gradient does the rest."""
        return {}

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Distribution, method)

    @cached_property
    def _around_circle(self) -> quadrature.Tabulated:
        return quadrature.around_circle(self)

    @cached_property
    def _tabulated(self) -> quadrature.Tabulated | None:
        return quadrature.along_line(self, has_cdf=self._defines("cdf"))

    @classmethod
    def _lacks(cls, purpose: str, method: str) -> UndertowError:
        return UndertowError(f"{cls.__name__} cannot {purpose}: define its {method}.")


class _Entry(Distribution):
    """One entry of a law of vectors, known through that law's `cdf` and `moments`."""

    value_range = REALS
    shape: tuple[int, ...] = ()

    def __init__(self, vector: Distribution, at: int) -> None:
        self.vector, self.at, self.shape = vector, at, vector.shape

    def log_density(self, x: Floats) -> Floats:
        raise self.vector._lacks("give the density of one entry", "marginal")

    def moments(self) -> tuple[Floats, Floats]:
        means, covs = self.vector.moments()
        return means[:, self.at, None], covs[:, self.at, self.at, None, None]

    def cdf(self, x: Floats) -> Floats:
        return np.asarray(self.vector.cdf(np.repeat(x, self.vector.dims or 1, axis=0))[self.at])


class Recipe(NamedTuple):
    """A kind of distribution, whose numbers are still to be learned."""

    kind: type[Distribution]
    options: Mapping[str, Any]

    @property
    def takes_vectors(self) -> bool:
        inner = self.options.get("components")
        return self.kind.takes_vectors if inner is None else recipe_for(inner).takes_vectors

    def guess(self, x: Floats, weights: Floats) -> Distribution:
        return self.kind.guess(x, weights, **self.options)


Kind = type[Distribution] | Recipe  # how a user names a kind of distribution to `learn`


def recipe_for(given: Kind) -> Recipe:
    """The recipe that a user means by a class of distribution, or by the result of its `of`."""
    if isinstance(given, type) and issubclass(given, Distribution):
        return Recipe(given, {})
    if not isinstance(given, Recipe):
        raise UndertowError(
            f"learn takes a kind of distribution, such as ut.Poisson or ut.Mixture.of(count=3), not {given!r:.60}. "
            "To start from numbers of your own, build a model and call its fit."
        )
    known = list(inspect.signature(given.kind.guess).parameters)[2:]
    for name in given.options.keys() - known:
        raise UndertowError(f"{given.kind.__name__}.of has no option {name!r}; it has {', '.join(known) or 'none'}.")
    return given


class Kernels(NamedTuple):
    """A distribution in a form that a compiled sweep calls directly. Both kernels pass over missing rows."""

    parameters: Floats  # (S, any), C-ordered
    density: Callable[..., None]  # (parameters: In2, x: In2, out: Out2): log densities, zero where missing
    statistics: Callable[..., None]  # (parameters: In2, x: In2, weights: In2, totals: Out2): adds to totals
    size: int  # Q, the columns of totals


class CompiledDistribution(Distribution):
    """A distribution whose arithmetic is in kernels, so that a sweep never leaves compiled code for it."""

    @abstractmethod
    def kernels(self) -> Kernels:
        """Those for its present parameters."""

    def log_density(self, x: Floats) -> Floats:
        block, kernels = _padded(x, self.dims or 1), self.kernels()
        out = np.empty((self.states, block.shape[1]))
        kernels.density(kernels.parameters, block, out)
        return out[:, : np.shape(x)[-1]]

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        block, kernels = _padded(x, self.dims or 1), self.kernels()
        if np.shape(weights)[-1:] != np.shape(x)[-1:]:
            raise UndertowError(f"x has shape {np.shape(x)}, so weights cannot have shape {np.shape(weights)}.")
        totals = np.zeros((self.states, kernels.size))
        kernels.statistics(kernels.parameters, block, _padded(weights, self.states), totals)
        return totals


def _padded(block: ArrayLike, height: int) -> Floats:
    block = np.atleast_2d(checks.as_array("The block", block))
    if block.shape[:-1] != (height,):
        raise UndertowError(f"The block must have shape ({height}, n), not {block.shape}.")
    padded = np.full((height, block.shape[1] + -block.shape[1] % BLOCK_ALIGNMENT), np.nan)
    padded[:, : block.shape[1]] = block
    return padded


def checked_log_density(law: Distribution, x: Floats) -> Floats:
    """`law.log_density` with 0 on missing rows. A user's law may give NaN or inf, which must not reach a kernel."""
    with np.errstate(all="ignore"):
        logs = np.asarray(law.log_density(x.copy()), np.float64)
    if (missing := np.isnan(x).all(axis=0)).any():
        logs = np.where(missing, 0.0, logs)
    if not logs.max() < np.inf:
        state, row = np.argwhere(~(np.broadcast_to(logs, (law.states, x.shape[1])) < np.inf))[0]
        raise UndertowError(
            f"{type(law).__name__}.log_density gave {np.atleast_2d(logs)[state, row]} for the value "
            f"{x[:, row].tolist()} in state {state}. It must be finite or -inf."
        )
    return logs


def same_shape(**given: ArrayLike) -> list[Floats]:
    """Parameters as finite numbers, broadcast against each other so that one number can serve every state."""
    arrays = {name: checks.numbers(name, value) for name, value in given.items()}
    try:
        shape = np.broadcast_shapes(*(value.shape for value in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} has shape {value.shape}" for name, value in arrays.items())
        raise UndertowError(f"The parameters need one entry for each state, but {shapes}.") from None
    if 0 in shape:
        raise UndertowError(f"{' and '.join(arrays)} must not be empty.")
    return [x if x.shape == shape else checks.numbers(name, np.broadcast_to(x, shape)) for name, x in arrays.items()]


def weighted_moments(x: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Each state's mean and variance of n values, under (*shape, n) weights. The variance is never zero."""
    total = weights.sum(axis=-1)
    mean = weights @ (x - x[0]) / total + x[0]
    variance = np.vecdot(weights, (x - mean[..., None]) ** 2) / total
    if not np.isfinite(variance).all():
        raise UndertowError("The values are too large to square. Divide the column by a constant.")
    return mean, np.where(variance > 0, variance, (1e-6 * x[0]) ** 2 or 1e-12)


def state_labels(labels: Iterable[Hashable] | None, count: int) -> tuple[Hashable, ...]:
    """`count` distinct names of states; 0, 1, ... by default."""
    if labels is None:
        return tuple(range(count))
    if isinstance(labels, str | set | frozenset) or not np.iterable(labels):
        raise UndertowError(f"labels must be a list with one name for each state, not {labels!r}.")
    names = tuple(label.item() if isinstance(label, np.generic) else label for label in labels)
    for name in names:
        if not isinstance(name, str | int | float) or name != name:
            raise UndertowError(f"labels must be text or numbers, not {name!r}.")
    if len(names) != count or len(set(names)) != count:
        raise UndertowError(f"There are {count} states, so labels must be {count} distinct names, not {names}.")
    return names
