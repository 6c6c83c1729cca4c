"""One posterior from those of some sequences each, whose models may differ even in their states and variables."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from undertow.arrays import Floats, Ints, Rows
from undertow.data import Index, Sequences
from undertow.data.columns import Column, concatenate, take
from undertow.data.index import offsets_of
from undertow.data.tables import ColumnSource
from undertow.errors import UndertowError
from undertow.results.marginals import Continuous, Discrete
from undertow.results.posterior import Posterior


def joined(pieces: Sequence[tuple[Ints, Posterior]], panel: Index) -> Posterior:
    """Each piece comes with the positions of its sequences in the `panel`. What it lacks is NaN on its rows."""
    order = np.concatenate([positions for positions, _ in pieces]).argsort()
    parts = [part for _, part in pieces]
    index, source = _joined_index([part.index for part in parts], order, panel)
    rows = np.split(source.argsort(), np.cumsum([len(part.index) for part in parts])[:-1])  # where each part's rows go

    variables: dict[str, Discrete | Continuous] = {}
    for name in dict.fromkeys(name for part in parts for name in part):
        having = [(own, part[name]) for own, part in zip(rows, parts, strict=True) if name in part]
        if all(isinstance(variable, Discrete) for _, variable in having):
            variables[name] = _discrete(having, len(index))
        elif all(isinstance(variable, Continuous) for _, variable in having):
            variables[name] = _continuous(name, having, len(index))
        else:
            raise UndertowError(f"{name!r} is discrete in some fits and continuous in others. Use each fit's model.")

    terms = np.concatenate([np.broadcast_to(part._terms, part.index.count) for part in parts])[order]
    shown = {name for part in parts for name in part.shown}
    approximate = any(part.approximate for part in parts)
    whole = Posterior(variables, index, terms, approximate=approximate, unlisted=variables.keys() - shown)
    whole._static = {name for part in parts for name in part._static}
    whole._scales = max(parts, key=len)._scales._replace(labels={})  # each fit may know other labels
    if all(part.observed_columns == parts[0].observed_columns for part in parts if part):
        whole.data, whole.observed_columns = _joined_data(parts, order, panel), parts[0].observed_columns
    return whole


def _joined_index(indexes: Sequence[Index], order: Ints, panel: Index) -> tuple[Index, Ints]:
    """The index of all sequences in this order, and for each of its rows the place among theirs, end to end."""
    first, offsets = indexes[0], offsets_of(np.concatenate([index.lengths for index in indexes]))
    whole = Index(offsets, ahead=first.ahead)
    times = [index.times for index in indexes if index.times is not None]
    if len(times) == len(indexes) and len({each.dtype.kind.replace("i", "f") for each in times}) == 1:
        whole = replace(first, offsets=offsets, times=np.concatenate(times), ids=None, row_labels=None)
    if all(index.row_labels is not None for index in indexes):
        whole.row_labels = first.row_labels.append([index.row_labels for index in indexes[1:]])
    whole, source = whole.select(order)
    return replace(whole, ids=panel.ids, by=panel.by, backend=panel.backend), source


def _joined_data(parts: Sequence[Posterior], order: Ints, panel: Index) -> Sequences | None:
    """What the parts were worked out from. A part with no variables has blank rows."""
    tables = [part.data for part in parts if part.data is not None]
    if len(tables) < len(parts):
        return None
    index, source = _joined_index([table.index for table in tables], order, panel)
    filled = [table for table, part in zip(tables, parts, strict=True) if part]
    is_filled = np.repeat([bool(part) for part in parts], [len(table.index) for table in tables])
    source = np.where(is_filled, is_filled.cumsum() - 1, -1)[source]

    def load(name: str | None) -> Column:
        return take(concatenate([table._load(name) for table in filled]), source)

    names = filled[0].names and tuple(name for name in filled[0].names if all(name in (t.names or ()) for t in filled))
    return None if names == () else Sequences(ColumnSource(index, names, load))


def _places(lists: Sequence[Sequence[Hashable]]) -> tuple[tuple[Any, ...], list[list[int]]]:
    """All that any of some lists holds, and where the entries of each list are in that."""
    union: dict[Hashable, int] = {}
    places = [[union.setdefault(entry, len(union)) for entry in entries] for entries in lists]
    return tuple(union), places


def _discrete(having: Sequence[tuple[Ints, Discrete]], count: int) -> Discrete:
    """A state that a model lacks has probability 0."""
    labels, places = _places([variable.labels for _, variable in having])
    probs = np.full((count, len(labels)), np.nan)
    for (rows, variable), own in zip(having, places, strict=True):
        probs[rows] = 0
        probs[rows[:, None], own] = variable.probs
    return Discrete(probs, labels)


class _Piece(NamedTuple):
    rows: Ints
    dims: list[int]
    variable: Continuous


def _continuous(name: str, having: Sequence[tuple[Ints, Continuous]], count: int) -> Continuous:
    """Dimensions match by name if all have names, and otherwise by position."""
    named = all(variable.names for _, variable in having)
    keys, places = _places([(named and each.names) or range(each.mean.shape[1]) for _, each in having])
    pieces = [_Piece(rows, dims, variable) for (rows, variable), dims in zip(having, places, strict=True)]
    return Joined(pieces, (count, len(keys)), keys if named else None)


class Joined(Continuous):
    """A variable whose rows come from several others. Each answers for its own, so intervals keep their shape."""

    def __init__(self, pieces: Sequence[_Piece], shape: tuple[int, int], names: Sequence[str] | None) -> None:
        self._pieces, self._shape = pieces, shape
        self._owners = np.full((shape[0], 2), -1)  # each row's piece, and its place in that
        for number, piece in enumerate(pieces):
            self._owners[piece.rows, 0], self._owners[piece.rows, 1] = number, np.arange(len(piece.rows))
        self.circular = any(piece.variable.circular for piece in pieces)
        mean = self._gathered(lambda piece: piece.variable.mean)
        super().__init__(
            mean, self._covariances, sd=lambda: self._gathered(lambda piece: piece.variable.sd), names=names
        )

    def _gathered(self, values_of: Callable[[_Piece], Floats]) -> Floats:
        whole = np.full(self._shape, np.nan)
        for piece in self._pieces:
            whole[piece.rows[:, None], piece.dims] = values_of(piece)
        return whole

    def _covariances(self) -> Floats:
        whole = np.full((*self._shape, self._shape[1]), np.nan)
        for rows, dims, variable in self._pieces:
            whole[np.ix_(rows, np.array(dims), np.array(dims))] = variable.cov
        return whole

    def _leaving(self, chance: float, upper: bool) -> Floats:
        return self._gathered(lambda piece: piece.variable._leaving(chance, upper))

    def standardise(self, values: Floats) -> Floats:
        return self._gathered(lambda piece: piece.variable.standardise(values[piece.rows[:, None], piece.dims]))

    def take(self, rows: Rows) -> "Joined":
        owners, places = self._owners[rows].reshape(-1, 2).T
        order, pieces = owners.argsort(kind="stable"), []
        for own in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            if len(own) and owners[own[0]] >= 0:
                piece = self._pieces[owners[own[0]]]
                pieces.append(_Piece(own, piece.dims, piece.variable.take(places[own])))
        return Joined(pieces, (len(owners), self._shape[1]), self.names)
