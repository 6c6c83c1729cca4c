"""What all results share: variables by name, splitting into sequences, frames and printing."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any, Self, TypeVar

import numpy as np

from undertow.data import Index, Sequences
from undertow.data.columns import Array, Column, decode
from undertow.data.index import unused_name
from undertow.data.names import listing
from undertow.data.times import show
from undertow.errors import UndertowError
from undertow.results.report import Report, Table

Variable = TypeVar("Variable")
_ENDS, _COLUMNS = 3, 8  # the rows printed at each end, and the most columns


class UnknownVariable(UndertowError, KeyError):
    """A result was asked for a name that it does not hold."""

    __str__ = UndertowError.__str__


class Result(Mapping[str, Variable]):
    """A mapping from names to variables, each with one entry for every row of `index`."""

    index: Index
    _variables: Mapping[str, Any]

    __eq__ = object.__eq__  # a Mapping would compare arrays
    __hash__ = object.__hash__

    @abstractmethod
    def _columns(self, name: str) -> Mapping[str, Column]:
        """The 1-D columns of one variable."""

    @abstractmethod
    def _part(self, sequence: int, index: Index, rows: slice) -> Self:
        """The result for one sequence."""

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)

    def __contains__(self, name: object) -> bool:
        return name in self._variables

    def _get(self, name: str) -> Any:
        if name not in self._variables:
            raise UnknownVariable(f"There is no variable {name!r}; this result has {listing(self)}.")
        return self._variables[name]

    def _state(self, attribute: str) -> Any:
        if "state" not in self:
            raise AttributeError(f'.{attribute} needs a variable "state"; pick one of {listing(self)} by [name].')
        return self["state"]

    def split(self) -> list[Self]:
        """One result for each sequence. Their arrays are views of this one's."""
        return [self._part(at, *self.index.part(at)) for at in range(self.index.count)]

    def _table(self, names: tuple[str, ...]) -> tuple[Index, dict[str, Column]]:
        table = self.index.columns()
        for name in names or self:
            for heading, column in self._columns(name).items():
                table[unused_name(heading, table)] = column
        return self.index, table

    def columns(self, *names: str) -> dict[str, Array]:
        """1-D arrays: ids and times first, then the named variables, or all of them."""
        return {heading: decode(column) for heading, column in self._table(names)[1].items()}

    def to_frame(self, *names: str) -> Any:
        """The same columns as a data frame of the kind that the data came in."""
        from undertow.data.frames import to_frame

        return to_frame(*self._table(names))

    def plot(self, *names: str, ax: Any = None, sequence: int = 0, level: float = 0.95, data: Any = True) -> Any:
        """Draw the named variables of one sequence, or all of them, and return the first matplotlib axes.

        `ax` is the axes to draw on, one for each panel. `level` is the bands' coverage. `data` names the
        columns to show; by default they are the first three that the model read, and False shows none.
        """
        from undertow.plot.series import plot_result

        return plot_result(self, names, ax, sequence, level, data)

    def _summary(self) -> str:
        return ""

    def _report(self) -> Report:
        index, table = self._table(())
        count = len(index)
        cut = count > 2 * _ENDS + 1
        rows = np.r_[:_ENDS, count - _ENDS : count] if cut else np.arange(count)
        printed = []
        for heading, column in list(table.items())[:_COLUMNS]:
            cells = [_cell(cell, index, column is index.times) for cell in decode(column[rows])]
            printed.append([heading, *cells[:_ENDS], *["..."] * cut, *cells[_ENDS:]])
        title = f"{type(self).__name__} of {listing(self)}: {index}{self._summary()}"
        more = [f"and {len(table) - _COLUMNS} more columns"] * (len(table) > _COLUMNS)
        return Report.of([Table(list(zip(*printed, strict=True)), title, keys=0), *more])

    def __repr__(self) -> str:
        return str(self._report())

    def _repr_html_(self) -> str:
        return self._report()._repr_html_()


def _cell(value: Any, index: Index, is_time: bool) -> str:
    if is_time:
        return show(value, index.zone)
    return f"{value:.5g}" if isinstance(value, float) else str(value)


def total(terms: Any) -> float:
    """A log-probability given whole, or as one term for each sequence."""
    return float(terms.sum() if isinstance(terms, np.ndarray) else terms)


def share(terms: Any, sequence: int, count: int) -> float:
    """One sequence's part of such a log-probability; NaN if only the total is known."""
    return float(terms[sequence]) if np.ndim(terms) else terms if count == 1 else np.nan


def data_of(data: Sequences | None, sequence: int) -> Sequences | None:
    """The data behind one sequence of a result."""
    return None if data is None else data.select([sequence])
