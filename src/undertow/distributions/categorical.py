"""A discrete value with a table of probabilities."""

from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from typing import Self, cast

import numpy as np

from undertow import checks
from undertow.arrays import Bools, Floats, In1, In2, Ints, IntsIn1, IntsOut1
from undertow.compiled.jit import inline, kernel
from undertow.data.names import UNKNOWN, label_positions
from undertow.distributions.base import Distribution, Varying, state_labels
from undertow.distributions.link import LOG, Linear
from undertow.distributions.unseen import position
from undertow.errors import UndertowError


class Categorical(Distribution):
    """A table of probabilities for a discrete value.

    Parameters
    ----------
    probs : array_like of shape (*states, K)
        `probs[..., k]` is the probability of `labels[k]`. Each row sums to 1. A `Linear` gives log-odds that
        covariates move, as in a logistic regression.
    labels : list of K strings or numbers, default 0, 1, ...
    unseen : str
        One of the labels, such as "UNK", that stands for any value which is not among them. Labels such as
        "UNK:a:ing" stand for those with a certain spelling. Without it, such a value is an error.
        `Categorical.of(unseen="UNK")` has `HMM.learn` add these labels.

    Examples
    --------
    >>> ut.Categorical([[0.9, 0.1], [0.2, 0.8]], labels=["dry", "wet"]).shape
    (2,)
    """

    def __init__(self, probs: Varying, labels: Iterable[Hashable] | None = None, unseen: str | None = None) -> None:
        self.probs = checks.probabilities("probs", probs)
        self.labels = state_labels(labels, self.probs.shape[-1])
        if unseen is not None and not (isinstance(unseen, str) and unseen in self.labels):
            raise UndertowError(f"unseen must be the text of one of the labels, such as 'UNK', not {unseen!r:.60}.")
        self.unseen = unseen

    @cached_property
    def _places(self) -> dict[Hashable, int]:
        return {label: at for at, label in enumerate(self.labels)}

    @property
    def for_unseen(self) -> Bools | bool:
        """Which labels stand for unseen values. A fit holds their chances, or its own data would drive them to 0."""
        names = (f"{label}:" for label in self.labels)
        return self.unseen is not None and np.array([name.startswith(f"{self.unseen}:") for name in names])

    def positions(self, values: Sequence[Hashable]) -> list[int]:
        """Where some values are among the labels, or UNKNOWN."""
        found = [self._places.get(value, UNKNOWN) for value in values]
        if UNKNOWN not in found:
            return found
        if self.unseen is None:
            return label_positions(values, self.labels)
        pairs = zip(values, found, strict=True)
        return [position(value, self._places, self.unseen) if at == UNKNOWN else at for value, at in pairs]

    @classmethod
    def of_linear(cls, given: Mapping[str, object]) -> Distribution:
        from undertow.distributions.linear import Softmax

        if not isinstance(odds := given["probs"], Linear):
            raise UndertowError("Only the probs of a Categorical can be Linear.")
        if given.get("unseen") is not None:
            raise UndertowError("unseen= cannot be combined with covariates on the same Categorical. Leave one out.")
        return Softmax(odds.intercept, odds.coefficients, odds.inputs, cast(Iterable[Hashable], given.get("labels")))

    def movable(self) -> tuple[str, ...]:
        return ("probs",)

    def with_inputs(self, inputs: Mapping[str, tuple[str, ...]]) -> Distribution:
        first = np.take_along_axis(self.probs, (self.probs > 0).argmax(axis=-1, keepdims=True), -1)
        odds = np.where(self.probs > 0, LOG.forward(self.probs / first), -np.inf)  # zeros stay zero
        return self.replace(probs=Linear(odds, np.zeros(len(inputs["probs"])), inputs["probs"]))

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.probs.shape[:-1])

    @cached_property
    def rows(self) -> Floats:
        """The table as (S, labels)."""
        return self.probs.reshape(self.states, -1)

    @cached_property
    def cumulative(self) -> Floats:
        """Running sums of `rows` that end on exactly one, for drawing."""
        sums: Floats = self.rows.cumsum(axis=1)
        return sums / sums[:, -1:]

    def log_density(self, x: Floats) -> Floats:
        """`x` holds positions in `labels`."""
        with np.errstate(divide="ignore"):
            return np.log(self.rows)[:, np.nan_to_num(x[0]).astype(np.int64)]

    def sample(self, states: Ints, rng: np.random.Generator) -> Ints:
        """Positions in `labels`."""
        codes = np.empty(len(states), dtype=np.int64)
        _draw_rows(self.cumulative, np.arange(self.states)[states], rng.random(len(states)), codes)
        return codes

    @classmethod
    def guess(cls, x: Floats, weights: Floats, labels: Collection[Hashable] = (), unseen: str | None = None) -> Self:
        """Even chances. `learn` counts the starting tables itself, because a block does not hold labels."""
        return cls(np.full((*weights.shape[:-1], len(labels)), 1 / len(labels)), labels)

    def moments(self) -> tuple[Floats, Floats]:
        """The mean and variance of the position in `labels`."""
        codes = np.arange(len(self.labels))
        mean = self.rows @ codes
        return mean[:, None], (self.rows @ codes**2 - mean**2)[:, None, None]


@inline
def draw(cumulative: Floats, start: int, size: int, uniform: float) -> int:
    """Bisect the `size` running sums from `start` for the first that exceeds `uniform`."""
    low = 0
    while size > 1:
        half = size // 2
        low += half * (cumulative[start + low + half - 1] <= uniform)
        size -= half
    return low


@kernel
def _draw_rows(cumulative: In2, states: IntsIn1, uniforms: In1, codes: IntsOut1) -> None:
    size, flat = cumulative.shape[1], cumulative.ravel()
    for i in range(len(states)):
        codes[i] = draw(flat, states[i] * size, size, uniforms[i])
