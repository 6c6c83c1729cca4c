"""The data as a network's nodes see them. Everything is checked here, once, and reused by every pass."""

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from undertow import checks
from undertow.algorithms.discrete.observations import Observations
from undertow.algorithms.discrete.structure import predictors_of
from undertow.arrays import Bools, Floats
from undertow.core.columns import INPUT, Bound
from undertow.data import Index, Sequences
from undertow.data.covariates import design
from undertow.data.names import listing
from undertow.data.sequences import Key as ColumnKey
from undertow.errors import BadCell, UndertowError
from undertow.models.network.interventions import force, forcing_columns, spread
from undertow.models.network.nodes import Network


def observe(network: Network, bound: Bound) -> Observations:
    data, found = bound.data, Observations(index := bound.data.index)
    forced = []
    for name, keys in bound.columns.items():
        if name not in network.nodes:
            forced += [] if name == INPUT else [name]
        elif name not in network.labels:
            law, values = network.nodes[name].distribution, data.numbers(keys)
            _check_values(network, name, keys, values, index)
            found.values[name] = with_predictors(values, data, law.inputs, law.lags)
        elif data.names is not None and data.column_width(keys[0]) not in (None, 1):
            found.soft[name] = data.numbers(keys)
            _check_soft(network, name, keys, found.soft[name], index)
        else:
            codes = data.codes(keys[0], network.labels[name])
            found.codes[name] = spread(name, codes, index) if name in network.structure.static else codes
    for name in network.structure.varying:
        moves = np.where(bound.ages() > 0, 0.0, np.nan)[:, None]  # no move leads into a first row
        law = network.nodes[name].distribution
        table = with_predictors(moves, data, law.inputs, 0, always=True)
        found.values[predictors_of(name)] = np.c_[table, bound.intervals] if law.predictors > len(law.inputs) else table
    for column, name in forcing_columns(network, data).items() if forced else ():
        force(network, found, name, data.codes(column, network.labels[name]))
    if data.names is not None:
        _check_sensors(network, bound)
    return found


def with_predictors(values: Floats, data: Sequences, inputs: Sequence[str], lags: int, always: bool = False) -> Floats:
    """Each row's value, then its own lags, then the inputs. A row that cannot be scored is wholly missing.

    An input must be there wherever the value is, unless it is lagged; with `always`, even then.
    """
    if not inputs and not lags:
        return values
    table = predictor_table(values, data, inputs, lags, present := np.asarray((values == values).any(axis=1)), always)
    table[np.isnan(table[:, values.shape[1] :]).any(axis=1) | ~present] = np.nan
    return table


def predictor_table(
    values: Floats, data: Sequences, inputs: Sequence[str], lags: int, needed: Bools | None = None, lagged: bool = True
) -> Floats:
    """Each row's values, then their own lags, then the inputs, each NaN where it is missing. See `design`."""
    rows, dims = values.shape
    checks.fits_in_memory("Holding the predictors", 2 * rows * (dims * (1 + lags) + len(inputs)), "Use fewer lags.")
    ages, earlier = data.index.ages()[:, None], range(1, lags + 1)
    own = (np.where(ages < lag, np.nan, np.roll(values, lag, axis=0)) for lag in earlier)
    return np.hstack([values, *own, design(data, inputs, needed, lagged)])


def _check_sensors(network: Network, bound: Bound) -> None:
    """A continuous node without a column is ignored. Beside a column of measurements, it was probably renamed."""
    data = bound.data
    absent = [name for name in network.nodes if name not in network.labels and name not in bound.columns]
    if not absent:
        return
    taken = {data.find(str(key)) for keys in bound.columns.values() for key in keys}
    if unused := [name for name in data.names or () if name not in taken and _measures(data, name)]:
        raise UndertowError(
            f"The model's {listing(absent)} has no column, and the data's {listing(unused)} matches no node. If "
            f"one of these holds {absent[0]!r}, rename it. Otherwise leave them out, or add a column "
            f"{absent[0]!r} of missing values."
        )


def _measures(data: Sequences, name: str) -> bool:
    """Whether a column holds numbers, other than those of a row counter."""
    try:
        values = data.numbers([name]) if data.is_numeric(name) else None
    except UndertowError:  # no sensor could read it either
        return False
    if values is None or np.isnan(values).all():
        return False
    steps = np.diff(values[:, 0])[data.index.inside()]
    return len(steps) < 2 or not (steps == 1).all()


def _check_values(network: Network, name: str, keys: Sequence[ColumnKey], values: Floats, index: Index) -> None:
    node = network.nodes[name]
    if values.shape[1] != (node.distribution.dims or 1):
        raise UndertowError(
            f"{name!r} takes {node.distribution.dims or 1} values a row, but the data give {values.shape[1]}."
        )
    for law in (node.distribution, *node.initials):
        if (found := law.invalid(values)) is not None and found[0].any():
            _refuse(keys, values, found[0], f"{type(law).__name__} needs {found[1]}", index)


def _check_soft(network: Network, name: str, keys: Sequence[ColumnKey], soft: Floats, index: Index) -> None:
    if soft.shape[1] != (states := len(network.labels[name])):
        raise UndertowError(
            f"Soft evidence for {name!r} needs one likelihood for each of its {states} states, "
            f"but the rows have {soft.shape[1]}."
        )
    missing = np.isnan(soft)
    bad = (soft < 0) | (missing & ~missing.all(axis=1, keepdims=True))
    if bad.any():
        _refuse(keys, soft, bad, "soft evidence is a whole row of likelihoods, 0 or more, or none", index)


def _refuse(keys: Sequence[ColumnKey], values: Floats, bad: Bools, rule: str, index: Index) -> NoReturn:
    row, column = np.argwhere(bad)[0]
    key = keys[min(column, len(keys) - 1)]
    raise BadCell(
        f"At {index.where(int(row))}, column {key!r} is {values[row, column]:.15g}, but {rule}. "
        "Correct it, or leave the cell missing.",
        key,
    )
