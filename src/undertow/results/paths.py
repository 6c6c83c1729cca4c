"""Results with one value on each row: the answers of `decode` and `sample`."""

from collections.abc import Mapping, Sequence
from typing import Any

from undertow.arrays import Floats, Ints
from undertow.data import Index, Sequences
from undertow.data.columns import Array, Coded, Column, decode
from undertow.errors import UndertowError
from undertow.results.marginals import headings
from undertow.results.result import Result, data_of, share, total


class Values(Result[Array]):
    """Variables that have `labels` are held as codes, and turned into labels on first use."""

    def __init__(self, values: Mapping[str, Array], labels: Mapping[str, Sequence[Any]], index: Index) -> None:
        self._variables = values
        self._decoded: dict[str, Array] = {}
        self.labels = labels
        self.index = index

    def __getitem__(self, name: str) -> Array:
        if name not in self._decoded:
            self._decoded[name] = decode(self._column(name))
        return self._decoded[name]

    @property
    def states(self) -> Array:
        """Short for `["state"]`."""
        states: Array = self._state("states")
        return states

    @property
    def codes(self) -> dict[str, Ints]:
        """Each discrete variable as positions in its labels."""
        return {name: codes for name, codes in self._variables.items() if name in self.labels}

    def _column(self, name: str) -> Column:
        values: Array = self._get(name)
        return Coded(values, self.labels[name]) if name in self.labels else values

    def _columns(self, name: str) -> Mapping[str, Column]:
        column = self._column(name)
        if len(column.shape) == 1:
            return {name: column}
        return {heading: column[:, at] for at, heading in enumerate(headings(name, column.shape[1]))}

    def _rows(self, rows: slice) -> dict[str, Array]:
        return {name: values[rows] for name, values in self._variables.items()}


class Path(Values):
    """The jointly most probable values: `path[name]` is an array of labels."""

    def __init__(
        self,
        codes: Mapping[str, Array],
        labels: Mapping[str, Sequence[Any]],
        index: Index,
        log_probability: float | Floats,
        *,
        data: Sequences | None = None,
    ) -> None:
        super().__init__(codes, labels, index)
        self._terms = log_probability
        self.data = data

    @property
    def log_probability(self) -> float:
        """The natural log of the probability of the path and the data together."""
        return total(self._terms)

    def _part(self, sequence: int, index: Index, rows: slice) -> "Path":
        term = share(self._terms, sequence, self.index.count)
        return Path(self._rows(rows), self.labels, index, term, data=data_of(self.data, sequence))

    def _summary(self) -> str:
        return f", log-probability {self.log_probability:.8g}"


class Sample(Values):
    """Simulated values. Passed as data, it gives its `observed` variables: by default all but "state"."""

    def __init__(
        self,
        values: Mapping[str, Array],
        index: Index,
        *,
        labels: Mapping[str, Sequence[Any]] | None = None,
        observed: Sequence[str] | None = None,
    ) -> None:
        super().__init__(values, labels or {}, index)
        self.observed = tuple([name for name in values if name != "state"] if observed is None else observed)

    def to_sequences(self) -> Sequences:
        """The observed variables as data."""
        if not self.observed:
            raise UndertowError("This sample holds only hidden variables; pass a dict of those you mean.")
        unnamed = self.observed == ("observation",)
        columns = {None if unnamed else name: self._column(name) for name in self.observed}
        return Sequences.of_columns(self.index, columns)

    def _part(self, sequence: int, index: Index, rows: slice) -> "Sample":
        return Sample(self._rows(rows), index, labels=self.labels, observed=self.observed)
