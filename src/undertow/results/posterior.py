"""The answer of `predict`, `filter`, `smooth` and `forecast`."""

import copy
from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from undertow.arrays import Floats, Ints
from undertow.data import Index, Sequences
from undertow.data.columns import Column
from undertow.data.names import listing
from undertow.errors import UndertowError
from undertow.results.marginals import Continuous, Discrete, checked_level, probabilities
from undertow.results.result import Result, UnknownVariable


def _of_state(attribute: str) -> Any:
    return property(lambda self: getattr(self._state(attribute), attribute), doc=f'Short for `["state"].{attribute}`.')


class Posterior(Result[Any]):
    """The distribution of each variable on each row, as `predict`, `filter`, `smooth` and `forecast` return it.

    `posterior[name]` is a `Discrete` or a `Continuous`. The rows of all sequences lie end to end.

    Attributes
    ----------
    index : Index
        The sequence and time of each row. `indexes` holds the index of any variable that has rows of its own.
    approximate : bool
        Whether an approximate method was used. If so, the dict `diagnostics` says how it went.

    Examples
    --------
    >>> hmm = ut.HMM([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], ut.Gaussian([0, 2], 1))
    >>> hmm.filter([1.0, 3.0])["state"].probs.round(2)
    array([[0.5 , 0.5 ],
           [0.02, 0.98]])
    """

    # What its tables show of each continuous variable, beside the mean and sd.
    _level: float | None = None
    _quantiles: tuple[float, ...] = ()

    def __init__(
        self,
        variables: Mapping[str, Discrete | Continuous],
        index: Index,
        log_likelihood: float | Floats,
        *,
        data: Sequences | None = None,
        indexes: Mapping[str, Index] | None = None,
        joints: Mapping[str, Discrete] | None = None,
        approximate: bool = False,
        diagnostics: Mapping[str, Any] | None = None,
        unlisted: Collection[str] = (),
    ) -> None:
        self._variables = variables
        self._unlisted = unlisted
        self._terms = log_likelihood
        self.index = index
        self.data = data
        self.indexes = indexes or {}
        self.joints = joints or {}
        self.approximate = approximate
        self.diagnostics = diagnostics or {}

    probs: Floats = _of_state("probs")
    labels: tuple[Hashable, ...] = _of_state("labels")
    mean: Floats = _of_state("mean")
    sd: Floats = _of_state("sd")
    cov: Floats = _of_state("cov")

    @property
    def log_likelihood(self) -> float:
        """The natural log of the probability of the data."""
        return self._total()

    def joint(self, name: str) -> Discrete:
        """The joint posterior of a node and its parents."""
        if name not in self.joints:
            have = f" This posterior has those of {listing(self.joints)}." if self.joints else ""
            raise UnknownVariable(f"Ask for the joint of {name!r} with smooth(data, joint=[{name!r}]).{have}")
        return self.joints[name]

    def with_intervals(self, level: float | None = 0.95, quantiles: ArrayLike = ()) -> Self:
        """The same posterior, whose `to_frame`, `columns` and printed table also hold intervals.

        Parameters
        ----------
        level : float or None
            Each continuous column "x" gains "x_low" and "x_high", the ends of its interval at this level.
        quantiles : floats
            Each also gains a column for each of these probabilities, named like "x_q0.01".
        """
        if not any(isinstance(variable, Continuous) for variable in self.values()):
            raise UndertowError(
                f"Intervals and quantiles need a continuous variable, but {listing(self)} are all discrete. "
                "Their probabilities are the whole answer."
            )
        posterior = copy.copy(self)
        posterior._level = None if level is None else checked_level(level)
        posterior._quantiles = tuple(probabilities("quantiles", quantiles).ravel().tolist())
        return posterior

    def _columns(self, name: str) -> Mapping[str, Column]:
        variable, own = self[name], self.indexes.get(name, self.index)
        extras = (self._level, self._quantiles) if isinstance(variable, Continuous) else ()
        columns: dict[str, Floats] = variable.columns(name, *extras)
        if own is self.index:
            return columns
        if own.count > 1 or own.times is None or self.index.times is None:
            return columns if np.array_equal(own.offsets, self.index.offsets) else {}
        # A variable that all sequences share is repeated at each row's time.
        rows = own.times.searchsorted(self.index.times).clip(max=len(own) - 1)
        found = own.times[rows] == self.index.times
        return {heading: np.where(found, column[rows], np.nan) for heading, column in columns.items()}

    def _table(self, names: tuple[str, ...]) -> tuple[Index, dict[str, Column]]:
        own = {self.indexes.get(name, self.index) for name in names or self.shown}
        if len(own) == 1 and self.index not in own:
            on_own_rows = copy.copy(self)
            on_own_rows.index = own.pop()
            return on_own_rows._table(names)
        return super()._table(names)

    def _keep(self, names: Sequence[str], rows: Ints) -> None:
        if shared := [name for name in names if name in self.indexes]:
            raise UndertowError(f"All sequences share {listing(shared)}, so it has no row for each.")
        self._variables, self.joints, self.indexes = {name: self[name].take(rows) for name in names}, {}, {}

    def _part(self, sequence: int, index: Index, rows: slice) -> Self:
        part, variables, indexes = super()._part(sequence, index, rows), {}, {}
        for name, variable in self._variables.items():
            own_rows = rows
            if (own := self.indexes.get(name)) is not None:
                indexes[name], own_rows = own.part(sequence) if own.count > 1 else (own, slice(None))
            variables[name] = variable.take(own_rows)
        part._variables, part.indexes = variables, indexes
        part.joints = {name: joint.take(rows) for name, joint in self.joints.items()}
        part.diagnostics = {
            name: x[rows] if isinstance(x, np.ndarray) and x.shape == (len(self.index),) else x
            for name, x in self.diagnostics.items()
        }
        return part

    def _summary(self) -> str:
        return f", log-likelihood {self.log_likelihood:.8g}" + " (approximate)" * self.approximate
