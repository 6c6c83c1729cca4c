"""Models as tables, which is how they print."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from undertow.results.estimates import Estimate
from undertow.results.report import MOST_ROWS, Column, Report, Table, number, tabulate, within

Axes = Sequence[Sequence[object] | None]  # the names along each axis of an array, where it has any
_LINES, _MATRIX = 60, 10


def report(parts: Iterator[str | Table]) -> Report:
    """A heading and some tables, cut to fit a screen."""
    shown, abridged = within(_LINES, parts)
    return Report.of(shown + ["This is abridged. The model's attributes have every number."] * abridged)


def argument_tables(arguments: Mapping[str, object], names: Mapping[str, Axes] | None = None) -> Iterator[str | Table]:
    """`names` gives the axes of some arguments. Other entries are numbered."""
    for name, value in arguments.items():
        if isinstance(value, np.ndarray) and value.ndim in (1, 2) and value.size > 1:
            yield matrix(name, Estimate(value), (names or {}).get(name, ()))
        elif isinstance(value, np.ndarray):
            yield f"{name}: " + (number(value.item()) if value.size == 1 else f"an array of shape {value.shape}")
        elif isinstance(value, Mapping):  # masks by parameter
            parts = [key if np.all(mask) else f"part of {key}" for key, mask in value.items() if np.any(mask)]
            yield from [f"{name}: {', '.join(parts)}"] * bool(parts)
        elif isinstance(value, tuple):
            more = [f"and {len(value) - MOST_ROWS:,} more"] * (len(value) > MOST_ROWS)
            yield from [f"{name}: {', '.join(map(str, [*value[:MOST_ROWS], *more]))}"] * bool(value)
        elif value is not None and value is not False:
            yield f"{name}: {number(value) if isinstance(value, float) else repr(value)}"


def matrix(title: str, estimate: Estimate, axes: Axes) -> Table:
    """A matrix, or a vector as one row."""
    flat = estimate.values.ndim == 1
    estimate = estimate.by_state(0) if flat else estimate
    named = [None, None, *axes][-2:]
    rows, columns = (each or range(size) for each, size in zip(named, estimate.values.shape, strict=True))
    cells = (
        Column(str(label), estimate.at(slice(_MATRIX), at).cells(one_unit=False)) for at, label in enumerate(columns)
    )
    return tabulate(title, [] if flat else [""], [()] if flat else zip(rows), cells, _MATRIX, _MATRIX)
