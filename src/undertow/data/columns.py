"""A column in memory: an array of numbers or times (NaN or NaT where missing), or `Coded` for the rest."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

from undertow.arrays import Ints
from undertow.data.names import MISSING
from undertow.errors import UndertowError

Array = NDArray[Any]
NESTED = (list, tuple, np.ndarray)
_FEW = 256  # rows worth looking at one by one, and the widest range of integers worth listing


@dataclass(slots=True, eq=False)
class Coded:
    """Each cell as a position in `values`, or -1 where missing. Some values may be unused."""

    codes: Ints
    values: Sequence[Any]
    categories: Sequence[Any] | None = None  # if the column's type is categorical: their order, or () if it has none

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __getitem__(self, at: Any) -> "Coded":
        return Coded(self.codes[at], self.values, self.categories)

    def reshape(self, shape: tuple[int, ...]) -> "Coded":
        return Coded(self.codes.reshape(shape), self.values, self.categories)

    def counts(self) -> dict[Any, int]:
        """How often each value that occurs does so."""
        counts = np.bincount(self.codes.ravel() + 1)[1:].tolist()
        return {value: count for value, count in zip(self.values, counts, strict=False) if count}


Column = Array | Coded


def from_array(array: Array) -> Column:
    """The column for a NumPy array of any type."""
    if array.dtype.names:
        raise UndertowError("A column cannot be a structured array. Give each of its fields as a column.")
    if type(array) is not np.ndarray:
        mask, array = getattr(array, "mask", np.False_), np.asarray(array)
        if mask.any():
            return blank(from_array(array), mask)
    if array.dtype.kind in "biufMm":
        return array
    if array.dtype.kind in "US":
        return factorise(array.astype(str, copy=False))
    cells = from_list(array.ravel().tolist())
    holds_rows = array.ndim == 1 and len(cells.shape) > 1
    return cells.reshape((*array.shape, -1) if holds_rows else array.shape)


def from_list(cells: Sequence[Any]) -> Column:
    """The column for Python values, or for rows of them."""
    first = next((cell for cell in cells if not is_missing(cell)), None)
    if isinstance(first, NESTED) and np.iterable(first):
        rows = [[None] * len(first) if is_missing(row) else row for row in cells]
        if not all(isinstance(row, NESTED) and len(row) == len(first) for row in rows):
            raise UndertowError(f"Every row of a sequence must hold {len(first)} values, as its first does.")
        flat = from_list(list(chain.from_iterable(rows)))
        return flat.reshape((len(rows), len(first), *flat.shape[1:]))
    if not isinstance(first, str):
        kinds = set(map(type, cells))
        if all(issubclass(kind, int | float | np.integer | np.floating | None) for kind in kinds):
            gaps = type(None) in kinds
            if kinds == {bool} or bool not in kinds:
                array = np.array(cells, dtype=np.float64 if gaps else None)
                if array.dtype != object:  # integers past 64 bits stay Python's
                    return array
        if any(issubclass(kind, np.ndarray) for kind in kinds):  # 0-d arrays, np.ma.masked among them
            cells = [None if is_missing(cell) else np.asarray(cell)[()] for cell in cells]
    try:
        positions = dict.fromkeys(cells, MISSING)
    except TypeError:
        raise UndertowError("A column mixes single values with collections; give one value a row.") from None
    values = [value for value in positions if not is_missing(value)]
    positions.update(zip(values, range(len(values)), strict=True))
    codes = np.fromiter(map(positions.__getitem__, cells), np.int64, len(cells))
    return Coded(codes, [plain(value) for value in values])


def is_missing(value: Any) -> bool:
    """Whether a Python value is one of the spellings of a missing cell."""
    if isinstance(value, float | np.floating | np.datetime64 | np.timedelta64):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType", "MaskedConstant")


def plain(value: Any) -> Any:
    """A NumPy scalar as a Python one, except for times, which could turn into integers."""
    return value.item() if isinstance(value, np.generic) and value.dtype.kind not in "Mm" else value


def factorise(column: Column) -> Coded:
    """Any column as codes, without sorting all its rows when it has few distinct values."""
    if isinstance(column, Coded):
        return column
    kind, flat = column.dtype.kind, column.ravel()
    if kind == "b":
        return Coded(column.astype(np.int64), [False, True])
    missing = flat != flat if kind in "fMm" else None
    if kind in "iuf":
        low, high = np.fmin.reduce(flat).item(), np.fmax.reduce(flat).item()
        # Subtracting a negative float could round a fraction away.
        if high - low < _FEW and (0 if kind == "f" else -(2**24)) <= low < 2**24 and low == int(low):
            shifted = flat.astype(np.float64 if kind == "f" else np.int64, copy=False)
            shifted = shifted - low if low else shifted
            codes: Array = shifted
            if missing is not None:
                codes = np.fmax(shifted, MISSING, out=np.empty(len(flat), np.int64), casting="unsafe")
            if missing is None or ((codes == shifted) | missing).all():
                return Coded(codes.reshape(column.shape), range(int(low), int(high) + 1))
    values = np.unique(flat[:: len(flat) // _FEW + 1])
    if len(values) > _FEW // 4:
        values, codes = np.unique(flat, return_inverse=True)
    else:
        codes = values.searchsorted(flat)
        unseen = values.take(codes, mode="clip") != flat
        if unseen.any():
            values = np.union1d(values, flat[unseen])
            codes = values.searchsorted(flat)
    if missing is not None:
        codes[missing] = MISSING
        values = values[values == values]
    return Coded(codes.reshape(column.shape), list(values) if kind in "Mm" else values.tolist())


def decode(column: Column) -> Array:
    """The values of a column as one array, with None for a missing label."""
    if not isinstance(column, Coded):
        return column
    values = list(column.values)
    if column.codes.min(initial=0) < 0:
        values.append(None)
    kinds = set(map(type, values))
    if kinds == {int} and values == list(range(len(values))):
        return column.codes
    if kinds <= {int, float} or kinds in ({str}, {bool}, {np.datetime64}, {np.timedelta64}):
        return np.array(values).take(column.codes)
    return np.fromiter(values, object, len(values)).take(column.codes)


def blank(column: Column, where: Any) -> Column:
    """A copy that is missing wherever `where` is true."""
    if not isinstance(column, Coded) and column.dtype.kind in "iuf":
        return np.where(where, np.nan, column)
    coded = factorise(column)
    return Coded(np.where(where, MISSING, coded.codes), coded.values, coded.categories)


def take(column: Column, rows: Ints) -> Column:
    """Some rows of a column; -1 gives a missing row."""
    taken = column[rows]
    if isinstance(taken, Coded) and len(taken.values) > max(taken.codes.size, _FEW):
        # A few rows of a large panel would otherwise each carry, and convert, the values of them all.
        used, codes = np.unique(np.append(taken.codes, MISSING), return_inverse=True)
        values = [taken.values[at] for at in used[1:].tolist()]
        taken = Coded(codes[:-1].reshape(taken.shape) - 1, values, taken.categories)
    if rows.min(initial=0) >= 0:
        return taken
    return blank(taken, (rows < 0).reshape(-1, *[1] * (len(column.shape) - 1)))


def concatenate(parts: Sequence[Column]) -> Column:
    """Columns of one width, end to end."""
    arrays = [part for part in parts if not isinstance(part, Coded)]
    kinds = {array.dtype.kind for array in arrays}
    if len(arrays) == len(parts) and (len(kinds) == 1 or kinds <= set("iuf")):
        return np.concatenate(arrays)
    positions: dict[Any, int] = {}
    codes = []
    for part in map(factorise, parts):
        renumbered = [positions.setdefault(value, len(positions)) for value in part.values]
        codes.append(np.array([*renumbered, MISSING]).take(part.codes))
    declared = [part.categories for part in parts if isinstance(part, Coded) and part.categories is not None]
    return Coded(np.concatenate(codes), list(positions), max(declared, key=len, default=None))
