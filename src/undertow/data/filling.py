"""The `fill=` of `Sequences`: values for the missing cells of covariates, taken from within each sequence."""

from collections.abc import Mapping
from numbers import Real

import numpy as np

from undertow.arrays import Bools, Floats, Ints
from undertow.data.columns import Coded, Column, factorise
from undertow.data.index import Index
from undertow.data.names import UNKNOWN, as_number, close_match, label_positions
from undertow.errors import UndertowError

Fill = Mapping[str, str | float]  # by column: one of `WAYS`, or the value itself
WAYS = "previous", "linear", "mean"
_CHOICES = '"previous", "linear", "mean" or a value'


def check_way(column: str, way: object) -> None:
    if not isinstance(way, str | Real) or (isinstance(way, Real) and not np.isfinite(float(way))):
        raise UndertowError(f"fill[{column!r}] must be {_CHOICES}, not {way!r:.60}.")
    if isinstance(way, str) and way not in WAYS and (meant := close_match(way, WAYS)):
        raise UndertowError(f"fill[{column!r}] is {way!r}. Did you mean {meant!r}?")


def filled(column: Column, index: Index, way: str | float) -> Column:
    """A sequence that has no value at all stays missing, unless `way` is a value."""
    if len(column.shape) > 1:
        raise UndertowError("Only a column of single values can be filled.")
    missing = column.codes < 0 if isinstance(column, Coded) else np.asarray(column != column)
    declared = isinstance(column, Coded) and column.categories is not None
    numbers = None if declared else _numbers(column)
    if numbers is None and way in WAYS[1:]:
        values = column.values if isinstance(column, Coded) else ()
        example = next((f", such as {value!r}" for value in values if as_number(value) is None), "")
        raise UndertowError(
            f'It holds labels{example}, which have no {way!r} fill. Use "previous" or a label, or correct the cell.'
        )
    if numbers is not None and way not in WAYS and as_number(way) is None and not missing.all():
        raise UndertowError(f"It holds numbers, so its fill must be {_CHOICES}, not {way!r}.")
    if not missing.any():
        return column
    if way == "previous":
        return column[_neighbours(missing, index)[0]]
    if numbers is not None and way in WAYS:
        return (
            _between(numbers, missing, index) if way == "linear" else np.where(missing, _means(numbers, index), numbers)
        )
    text = isinstance(column, Coded) and any(isinstance(value, str) for value in column.values)
    if numbers is not None and not text and (value := as_number(way)) is not None:
        return np.where(missing, value, numbers)
    coded = factorise(column)
    values, [at] = list(coded.values), label_positions([way], coded.values)
    if at == UNKNOWN:
        at, values = len(values), [*values, way]
    return Coded(np.where(missing, at, coded.codes), values, coded.categories)


def _numbers(column: Column) -> Floats | None:
    if not isinstance(column, Coded):
        return column.astype(np.float64) if column.dtype.kind in "biuf" else None
    values = [*map(as_number, column.values), np.nan]
    return None if None in values else np.array(values, np.float64)[column.codes]


def _neighbours(missing: Bools, index: Index) -> tuple[Ints, Ints]:
    """For each row, the last row with a value and the next. At the ends of a sequence, one stands in for the other."""
    rows = np.arange(len(index))
    before = np.maximum.accumulate(np.where(missing, -1, rows))
    after = np.minimum.accumulate(np.where(missing, len(rows), rows)[::-1])[::-1]
    has_before = before >= index.offsets[:-1].repeat(index.lengths)
    has_after = after < index.offsets[1:].repeat(index.lengths)
    before = np.where(has_before, before, np.where(has_after, after, rows))
    return before, np.where(has_after, after, before)


def _between(values: Floats, missing: Bools, index: Index) -> Floats:
    before, after = _neighbours(missing, index)
    clock = np.arange(len(index), dtype=float) if index.times is None or index.step == "row" else index.elapsed()
    span = clock[after] - clock[before]
    share = np.divide(clock - clock[before], span, out=np.zeros(len(span)), where=span > 0)
    return np.asarray(values[before] + share * (values[after] - values[before]))


def _means(values: Floats, index: Index) -> Floats:
    sums, counts = (np.add.reduceat(x, index.offsets[:-1]) for x in (np.nan_to_num(values), 1.0 * (values == values)))
    return np.where(counts > 0, sums / np.maximum(counts, 1), np.nan).repeat(index.lengths)
