"""A model's numbers as the cells of a table, with their standard errors if a fit has given any."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from undertow.arrays import Bools, Floats, Ints
from undertow.data.columns import Array
from undertow.results.report import MOST_ROWS, chance, number

NO_DATA, FIXED, UNDECIDED = "no data", "fixed", "-"


class Estimate(NamedTuple):
    """An array of parameters. The other arrays have its shape, and are as in `Fit`."""

    values: Floats
    errors: Floats | None = None
    unreached: Bools | None = None
    free: Bools | None = None  # of entries that are tied equal, only the first

    def at(self, *index: int | slice | Bools) -> "Estimate":
        return self._each(lambda array: array[index])

    def by_state(self, axes: int, states: Ints | None = None) -> "Estimate":
        """With so many leading axes made one. Of its entries, or of those in `states`, as many as a table shows."""
        rows = slice(MOST_ROWS) if states is None else states[:MOST_ROWS]
        return self._each(lambda array: array.reshape(-1, *array.shape[axes:])[rows])

    def _each(self, change: Callable[[Array], Array]) -> "Estimate":
        return Estimate(change(self.values), *(None if array is None else change(array) for array in self[1:]))

    def spell(self, at: int, chances: bool = False) -> tuple[str, str]:
        """One entry of a vector, and its standard error. The value has no digits that the error makes meaningless."""
        value, error = float(self.values[at]), None if self.errors is None else float(self.errors[at])
        if self.unreached is not None and self.unreached[at]:
            return NO_DATA, ""
        if error is None or not 0 < error < math.inf:
            text = chance(value) if chances else number(value)
            return text, "" if error is None else FIXED if error == 0 else UNDECIDED
        decimals = 3 if chances and error >= 1e-3 else 1 - math.floor(math.log10(error))
        if chances and decimals > 7:
            return chance(value), chance(error)
        if -10 < decimals < 10:
            return f"{value:z.{max(decimals, 0)}f}", f"{error:.{max(decimals, 0)}f}"
        return f"{round(value, decimals):z.12g}", f"{error:.2g}"

    def cells(self, chances: bool = False, one_unit: bool = True) -> list[str]:
        """A vector as a column, with errors in brackets. If it has `one_unit`, what vanishes beside the rest is 0."""
        sizes = np.abs(self.values)
        vanished = sizes < 1e-12 * sizes[np.isfinite(sizes)].max(initial=0) * one_unit
        if self.errors is not None:
            vanished &= ~(self.errors > 0)
        column = self._replace(values=np.where(vanished, 0, self.values))
        pairs = [column.spell(at, chances) for at in range(min(len(sizes), MOST_ROWS))]
        if not (width := max(len(error) for _, error in pairs)):
            return [value for value, _ in pairs]
        return [f"{value} {f'({error})' if error else '':<{width + 2}}" for value, error in pairs]
