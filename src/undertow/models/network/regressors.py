"""The columns that laws read on new rows: inputs that are given, and values of the model's own that are yet to come."""

from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

import numpy as np

from undertow.arrays import Floats
from undertow.core.columns import Bound
from undertow.core.model import STATE
from undertow.distributions.linear import Regression
from undertow.errors import UndertowError
from undertow.models.network.model import NetworkModel
from undertow.models.network.nodes import parse_parent


class Source(NamedTuple):
    """A column: one entry of a node, or else an input."""

    column: str
    node: str | None = None
    entry: int = 0


def predictors_by_node(model: NetworkModel) -> dict[str, list[tuple[Source, int]]]:
    """For each node that has predictors, the source and the lag of each."""
    nodes, described = model._network.nodes, dict[str, Source]()
    for role in model._roles(None):
        if role.name in nodes:
            described |= {name: Source(name, role.name, at) for at, name in enumerate(role.columns or [role.name])}
    found = {}
    for name, node in nodes.items():
        if node.distribution.lags or node.distribution.inputs:
            own = [source for source in described.values() if source.node == name]
            found[name] = [(own[0], lag + 1) for lag in range(node.distribution.lags)]
            for column, lag in map(parse_parent, node.distribution.inputs):
                found[name].append((described.get(column, Source(column)), lag))
            if name not in model._network.labels and not isinstance(node.distribution, Regression):
                raise UndertowError(f"{name!r} has predictors but is no Regression, so new rows cannot have it.")
    return found


class Regressors:
    """`columns[source]` is (memory + steps, sequences): the last rows of the past, and then the new rows.

    What is yet to come is NaN. Without a past, inputs begin as on their first row, and the model's own columns at 0.
    """

    def __init__(self, model: NetworkModel, past: Bound | None, future: Bound) -> None:
        self.terms, self.count = predictors_by_node(model), future.index.count
        self.steps = len(future.index) // self.count
        self.intervals = None if future.intervals is None else self._by_step(future.intervals)
        reach: dict[Source, int] = {}
        for source, lag in (term for terms in self.terms.values() for term in terms):
            reach[source] = max(lag, reach.get(source, 0))
        self.memory = max(reach.values(), default=0)
        self.columns: dict[Source, Floats] = {}
        for source in reach:
            column = self.columns[source] = np.full((self.memory + self.steps, self.count), np.nan)
            if source.node is None:
                column[self.memory :] = self._by_step(future.data.numbers([source.column])[:, 0])
            if past is None:
                column[: self.memory] = 0 if source.node else column[self.memory]
            else:
                column[: self.memory] = self._tail(model, past, source)
        self._check(past, future)

    def _by_step(self, values: Floats) -> Floats:
        return values.reshape(self.count, self.steps).T

    def _tail(self, model: NetworkModel, past: Bound, source: Source) -> Floats:
        if source.node is None:
            values = past.data.numbers([source.column])[:, 0]
        else:
            values = past.numbers(next(role for role in model._roles(None) if role.name == source.node))[
                :, source.entry
            ]
        rows = past.index.offsets[1:] + np.arange(-self.memory, 0)[:, None]
        return np.where(rows >= past.index.offsets[:-1], values[np.maximum(rows, 0)], np.nan)

    def _check(self, past: Bound | None, future: Bound) -> None:
        for name, terms in self.terms.items():
            for source, lag in terms:
                read = self.columns[source][self.memory - lag :][: self.steps]
                for step, sequence in np.argwhere(np.isnan(read[:lag] if source.node else read))[:1].tolist():
                    if past is None or step >= lag:
                        place = future.index.where(sequence * self.steps + max(step - lag, 0))
                        raise UndertowError(f"In inputs=, {source.column!r} is missing at {place}. Fill it in.")
                    raise UndertowError(
                        f"{name!r} looks {lag} row(s) back at {source.column!r}, which has no value that far from the "
                        f"end at {past.index.where(past.index.offsets[sequence + 1] - 1)}. Fill it in, or end the "
                        "sequence before the gap."
                    )

    def repeat(self, draws: int) -> None:
        """Give each sequence this many copies, side by side."""
        self.count *= draws
        self.columns = {source: column.repeat(draws, axis=1) for source, column in self.columns.items()}
        self.intervals = None if self.intervals is None else self.intervals.repeat(draws, axis=1)

    def at(self, name: str, steps: int | slice) -> Floats:
        """A node's predictors on some steps, on the first axis. In continuous time a chain's last is the interval."""
        rows = [self.columns[at][self.memory - lag :][: self.steps][steps] for at, lag in self.terms.get(name, ())]
        return np.array(rows if self.intervals is None or name != STATE else [*rows, self.intervals[steps]])

    def table(self, name: str) -> Floats:
        """The same on all new rows, as (rows, predictors)."""
        block = self.at(name, slice(None))
        return block.T.reshape(-1, len(block))

    def are_known(self, name: str) -> bool:
        return all(source.node is None or lag >= self.steps for source, lag in self.terms.get(name, ()))

    def order(self, discrete: list[str], continuous: list[str]) -> list[str]:
        """The continuous nodes, each after those that it reads on the same row. The discrete ones come before all."""
        needs = {name: list(discrete) for name in continuous}
        for name, terms in self.terms.items():
            needs.setdefault(name, []).extend(source.node for source, lag in terms if source.node and not lag)
        try:
            return [name for name in TopologicalSorter(needs).static_order() if name in continuous]
        except CycleError as error:
            raise UndertowError(
                f"On each row, {' -> '.join(map(repr, error.args[1]))} depend on each other in a circle, so new rows "
                'cannot be drawn. Lag one of those inputs, as in "x[t-1]".'
            ) from None
