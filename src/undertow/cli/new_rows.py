"""`--inputs`: the table that gives a model its inputs on the rows that a forecast or a simulation adds."""

import io
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

from undertow import checks
from undertow.arrays import Ints
from undertow.cli.inputs import Reading, index_of, input_columns
from undertow.core.columns import INPUT
from undertow.core.model import GraphicalModel, Model
from undertow.data import Index, Sequences, as_sequences
from undertow.data.columns import Array
from undertow.data.tables import find
from undertow.data.times import TOLERANCE, show
from undertow.errors import UndertowError
from undertow.files import naming, read_bytes
from undertow.tables.options import Options
from undertow.tables.read import read_with
from undertow.tables.sources import MAX_BYTES


def read_inputs(path: Path, reading: Reading, model: GraphicalModel, alone: bool = True) -> Sequences:
    """The table, read with the options of the data. Unless it is the only table, it need not have ids or times."""
    if not isinstance(model, Model) or all(role.name != INPUT for role in model._roles(None)):
        raise UndertowError("The model has no inputs. Leave out --inputs.")
    columns = input_columns(model) or None
    options = replace(Options(**reading.options(model)), columns=columns, weight=None, borrowed=not alone)
    with naming(path):
        content = read_bytes(sys.stdin.buffer if str(path) == "-" else path, MAX_BYTES)  # a pipe gives it only once
    file = io.BytesIO(content)
    file.name = str(path)
    if not alone:
        plain = replace(options, by=None, time=None, step=None, columns=None, empty_rows="skip")
        names = as_sequences(read_with(file, plain)).names or ()
        file.seek(0)
        if not any(find(name, names) for name in options.by):
            options = replace(options, by=None)
        if options.time is None or not find(options.time, names):
            options = replace(options, time=None, step=None)
    given = as_sequences(read_with(file, options))
    with naming(path):
        given.numbers(columns or ())  # here a bad cell is reported with the name of its file
    return given


def inputs_after(
    path: Path | None, reading: Reading, model: GraphicalModel, data: Sequences, steps: int, known: str | None = None
) -> Sequences | None:
    """The inputs of the `steps` rows after the data. If the table has times, those choose the rows."""
    if path is None:
        return None
    given, past = read_inputs(path, reading, model, alone=False), index_of(model, data, known)
    if given.index.times is None or past.times is None:
        return given
    checks.fits_in_memory(
        f"A forecast of {steps:,} steps", 8 * past.count * checks.count("steps", steps, 1), "Ask for fewer."
    )
    future = past.future(steps)
    with naming(path):
        if (given.index.times.dtype.kind == "M") != (past.times.dtype.kind == "M"):
            raise UndertowError("Its times and those of the data must both be dates, or both be numbers.")
        return given._with_rows(future, _matching_rows(given.index, past, future))


def _matching_rows(given: Index, past: Index, future: Index) -> Ints:
    """The row of `given` for each of `future`. If the times of those are unknown, the next rows after the data."""
    assert given.times is not None and past.times is not None
    shared, steps = given.ids is None, len(future) // future.count
    places = {key: at for at, key in enumerate(np.asarray(given.ids).reshape(-1).tolist())}
    ids = [None] if past.ids is None else past.ids.tolist()
    rows = np.empty((future.count, steps), np.int64)
    for at, (key, last) in enumerate(zip(ids, past.times[past.offsets[1:] - 1], strict=True)):
        whose = "" if key is None or shared else f" for the sequence {key!r}"
        if (place := 0 if shared else places.get(key)) is None:
            raise UndertowError(f"It has no rows{whose}. Add them.")
        first, end = given.offsets[place : place + 2]
        times = given.times[first:end]
        if future.times is None:
            found = times.searchsorted(last, "right") + np.arange(steps)
            if found[-1] >= len(times):
                raise UndertowError(
                    f"It has {len(times) - found[0]} row(s){whose} after {show(last, past.zone)}, where the data end, "
                    f"but --steps is {steps}. Add rows, or ask for fewer steps."
                )
        else:
            wanted = future.times[at * steps : (at + 1) * steps]
            found = _places_of(wanted, times, TOLERANCE * (wanted[0] - last))
            if found.min() < 0:
                raise UndertowError(
                    f"It has no row{whose} at the time {show(wanted[found.argmin()], past.zone)}, which is step "
                    f"{found.argmin() + 1} after the data. Add that row, or ask for fewer --steps."
                )
        rows[at] = first + found
    return rows.ravel()


def _places_of(wanted: Array, times: Array, slack: Array) -> Ints:
    """Where each wanted time is among sorted ones, or -1. Clocks jitter and fractions are rounded, within `slack`."""
    found = times.searchsorted(wanted - slack).clip(max=len(times) - 1)
    return np.where(abs(times[found] - wanted) <= slack, found, -1)
