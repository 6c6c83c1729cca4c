"""A small stand-in for partitioned data, from which a fit takes its choices, scales and starting points."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from undertow.data import panels
from undertow.data.columns import Coded
from undertow.data.sequences import Key, Sequences, as_sequences
from undertow.data.tables import attempt, read
from undertow.data.weights import WEIGHTLESS
from undertow.errors import UndertowError
from undertow.partitions.partitions import Batches, Partitions, split
from undertow.partitions.pools import Cluster

ROWS, STRETCH = 50_000, 1000


class Subsample(Sequences):
    """Stretches from every partition of the `whole`, and each row that would change a choice."""

    __slots__ = ("_labels", "whole")

    def __init__(self, whole: Partitions, stepped: bool) -> None:
        share = ROWS / sum(outline.rows for outline in whole._placed[1])
        super().__init__(read(whole.map(partial(_excerpt, share, stepped)).collect()))
        self.whole, self._labels = whole, dict[tuple[Key, bool], tuple[Any, ...]]()

    def labels(self, column: Key, every_spelling: bool = False) -> tuple[Any, ...]:
        """Those of all the data: a sample would miss the rare ones."""
        if (key := (column, every_spelling)) not in self._labels:
            found = self.whole.map(partial(Sequences.labels, column=column, every_spelling=every_spelling)).collect()
            self._labels[key] = tuple(sorted(set().union(*found), key=panels.sort_key))
        return self._labels[key]


def subsampled(data: Any, client: Any, stepped: bool = True) -> Sequences:
    """What `fit` and `learn` work from: the data themselves if this process is to do it all, else a `Subsample`.

    Sequences of weight 0 are left out.
    """
    if isinstance(data, Partitions):
        if client is not None and client is not data.client:
            data = Partitions(data.source, data.by, data.time, data.step, data.weight, data.fill, client=client)
        return Subsample(data._counted(), stepped)
    if client is None:
        return _counted(as_sequences(data))
    if hasattr(data, "to_delayed"):
        raise UndertowError('Say what tells the sequences apart, as in ut.Partitions(frame, by="id", time="t").')
    data, count = _counted(as_sequences(data)), max(Cluster(client).threads, 2)
    return Subsample(Batches(split(data, -(-len(data.index) // count)), client), stepped)


def _counted(data: Sequences) -> Sequences:
    if (counted := data.counted()) is None:
        raise UndertowError(WEIGHTLESS)
    return counted


def _excerpt(share: float, stepped: bool, data: Sequences) -> Sequences:
    data = data.in_steps() if stepped else data.in_time()
    index, rows = data.index, len(data.index)
    count = -(-int(share * rows + 1) // STRETCH)
    firsts = np.arange(count) * rows // count
    chosen = (firsts[:, None] + np.arange(min(STRETCH, int(share * rows) + 1) + 1)).ravel()
    chosen = np.union1d(chosen[chosen < rows], _telling_rows(data))
    sequence = index.offsets.searchsorted(chosen, "right") - 1
    begins = np.flatnonzero((np.diff(sequence, prepend=-1) > 0) | (np.diff(chosen, prepend=-2) > 1))
    ids = None if index.ids is None else index.ids[sequence[begins]]
    offsets, weights = np.append(begins, len(chosen)), index.weights_at(chosen[begins])
    excerpt = replace(index.take(chosen), offsets=offsets, ids=ids, weights=weights, step="row")
    return data._with_rows(excerpt, chosen)


def _telling_rows(data: Sequences) -> list[Any]:
    """For each column, a gap, a value, its extremes and a fraction, if it has them."""
    found = [0]
    for name in data.names or [None]:
        if isinstance(column := attempt(data._load, name), UndertowError):
            continue
        cells = column.codes if isinstance(column, Coded) else column
        for x in cells.reshape(len(cells), -1).T if cells.dtype.kind in "biuf" else ():
            tests = x != x, x == np.fmin.reduce(x), x == np.fmax.reduce(x), x > np.floor(x)
            found += [int(test.argmax()) for test in tests]
    return found
