"""Data too large for one process, as partitions that each hold whole sequences."""

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from undertow import checks
from undertow.data import panels
from undertow.data.columns import Array
from undertow.data.filling import Fill
from undertow.data.index import offsets_of
from undertow.data.names import listing
from undertow.data.sequences import Keys, Sequences
from undertow.data.tables import EMPTY, read
from undertow.data.times import Step, StepLike
from undertow.data.weights import WEIGHTLESS
from undertow.errors import UndertowError
from undertow.files import FilePath
from undertow.partitions.pools import Cluster, Function, Local, same

if TYPE_CHECKING:
    from dask.dataframe import DataFrame
    from distributed import Client


class _Outline(NamedTuple):
    rows: int
    ids: Any
    names: tuple[str, ...] | None
    usual: Step | None
    weightless: bool  # whether some sequence has the weight 0


class Partitions:
    """A long panel in a Dask DataFrame or a folder of Parquet files, which is never all in one process.

    The data are read once, on first use, and a sequence that lies in several partitions is brought together.

    Parameters
    ----------
    source : path of a folder, or dask.dataframe.DataFrame
    by, time, step, weight, fill
        As for `Sequences`, with columns given by name. If each file is one sequence, `by` is "filename".
    client : dask.distributed.Client, optional
        Its workers keep the data for as long as this object lives. Without one, temporary files do.

    Examples
    --------
    >>> import dask.dataframe as dd
    >>> frame = dd.from_dict({"id": [1, 1, 1, 2], "y": [0.5, 1.0, 2.0, 1.5]}, npartitions=2)
    >>> ut.Partitions(frame, by="id").ids
    array([1, 2])
    """

    def __init__(
        self,
        source: "FilePath | DataFrame",
        by: Keys | None = None,
        time: str | None = None,
        step: StepLike | None = None,
        weight: str | None = None,
        fill: Fill | None = None,
        *,
        client: "Client | None" = None,
    ) -> None:
        if not (isinstance(source, str | os.PathLike) or hasattr(source, "to_delayed")):
            raise UndertowError(
                f"Partitions takes a Dask DataFrame or a folder of Parquet files, not {type(source).__name__}."
            )
        if not by or not isinstance(time, str | None):
            raise UndertowError(
                'Name the columns of the ids and times, as in by="id", time="t". If each file is one sequence, '
                'say by="filename".'
            )
        if not isinstance(weight, str | None):
            raise UndertowError(f"weight must be the name of a column, not {weight!r:.60}.")
        self.by: Keys | None = by
        self.fill = fill
        self.source, self.time, self.step, self.weight, self.client = source, time, step, weight, client
        self._pool = Local() if client is None else Cluster(client)

    def __repr__(self) -> str:
        return f"Partitions(by={self.by!r}, time={self.time!r})"

    def to_sequences(self) -> Sequences:
        raise UndertowError(
            "This needs all the data in one process. Partitions serve log_likelihood, filter, smooth, decode, fit "
            "and learn (with given parents) of an HMM, DBN or LinearGaussian. Use a part that fits in memory."
        )

    @property
    def ids(self) -> Array:
        """Those of the sequences, in the order of every result."""
        return np.concatenate([outline.ids for outline in self._placed[1]])

    def map(self, function: Callable[[Sequences], Any]) -> "Mapped":
        """`function` of each partition, worked out where the partition is."""
        return Mapped(self._pool, [self._pool.submit(function, handle) for handle in self._placed[0]])

    def _kept(self, function: Function, handles: Sequence[Any]) -> list[Any]:
        return [self._pool.keep(handle, [function])[0] for handle in handles]

    def _read(self) -> list[Any]:
        pool, arrange = self._pool, partial(_arranged, self.by, self.time, self.step)
        if hasattr(self.source, "to_delayed"):
            return self._kept(arrange, [pool.adopt(part) for part in self.source.to_delayed()])
        from undertow.partitions.folders import readers

        return self._kept(arrange, [pool.submit(reader) for reader in readers(self.source, self.by)])

    def _outlined(self, handles: list[Any]) -> tuple[list[Any], list[_Outline]]:
        """The partitions that have any rows."""
        outlines = self._pool.gather([self._pool.submit(_outline, handle) for handle in handles])
        return [h for h, o in zip(handles, outlines, strict=True) if o], [o for o in outlines if o]

    @cached_property
    def _placed(self) -> tuple[list[Any], list[_Outline]]:
        handles, outlines = self._outlined(self._read())
        if not handles:
            raise UndertowError(EMPTY)
        for other in {outline.names for outline in outlines} - {names := outlines[0].names}:
            raise UndertowError(
                f"One partition has the columns {listing(names or ())} and another {listing(other or ())}. "
                "Give all the same columns, in the same order."
            )
        if self.by is not None and (moved := self._regrouped(handles, outlines)):
            handles, outlines = self._outlined(moved)
        if self.weight is not None or self.fill is not None:  # only now is each sequence whole
            handles, outlines = self._outlined(
                self._kept(partial(Sequences, weight=self.weight, fill=self.fill), handles)
            )
        usual = next((outline.usual for outline in outlines if outline.usual), None)
        return [self._pool.submit(partial(_expecting, usual), handle) for handle in handles], outlines

    def _counted(self) -> "Partitions":
        """Without the sequences of weight 0."""
        handles, outlines = self._placed
        if not any(outline.weightless for outline in outlines):
            return self
        counted = copy(self)
        counted._placed = self._outlined(self._kept(Sequences.counted, handles))
        if not counted._placed[0]:
            raise UndertowError(WEIGHTLESS)
        return counted

    def _regrouped(self, handles: list[Any], outlines: list[_Outline]) -> list[Any] | None:
        """Each sequence goes to one of the partitions that hold some of it. They take turns, to stay even."""
        ids, seen = np.concatenate([outline.ids for outline in outlines]).tolist(), dict[Any, int]()
        codes, counts = np.array([seen.setdefault(each, len(seen)) for each in ids]), [len(o.ids) for o in outlines]
        holders, pieces = np.repeat(np.arange(len(counts)), counts), np.bincount(codes)
        if pieces.max() == 1:
            return None
        turn = offsets_of(pieces)[codes] + codes % pieces[codes]
        owners = holders[np.argsort(codes, kind="stable")][turn]
        arriving: dict[int, list[Any]] = {}
        for handle, own in zip(handles, np.split(owners, np.cumsum(counts)[:-1]), strict=True):
            targets = np.unique(own).tolist()
            picks = [partial(Sequences.select, positions=np.flatnonzero(own == at)) for at in targets]
            for at, piece in zip(targets, self._pool.keep(handle, picks), strict=True):
                arriving.setdefault(at, []).append(piece)
        merge = partial(_merged, self.time is not None or self.step is not None)
        return self._kept(same, [self._pool.submit(merge, *arriving[at]) for at in sorted(arriving)])


class Batches(Partitions):
    """Partitions that are `Sequences` already, and share no sequence."""

    def __init__(self, parts: Iterable[Sequences], client: Any = None) -> None:
        self.by = self.time = self.weight = self.fill = None
        self._parts, self.client, self._pool = parts, client, Local() if client is None else Cluster(client)

    def _read(self) -> list[Any]:
        return [self._kept(same, [self._pool.put(part)])[0] for part in self._parts]


def _arranged(by: Any, time: Any, step: Any, table: Any) -> Sequences | None:
    if table is None or not len(table):
        return None
    data = Sequences(table, by, time, step)
    data.index.row_labels, data.index.times_label_rows = None, False  # they would not survive regrouping
    return data


def _outline(data: Sequences | None) -> _Outline | None:
    if data is None:
        return None
    index = data.index
    weightless = index.weights is not None and not index.weights.all()
    return _Outline(len(index), index.ids, data.names, index.usual_step(), weightless)


def _expecting(usual: Step | None, data: Sequences) -> Sequences:
    data.index.usual = usual
    return data


def _merged(by_time: bool, *pieces: Sequences) -> Sequences:
    return Sequences(panels.regrouped(read(list(pieces)), by_time))


def split(data: Sequences, rows: int) -> Iterator[Sequences]:
    """Parts of whole sequences, with about this many rows each. A longer sequence is a part by itself."""
    index = data.index
    cuts = np.flatnonzero(np.diff(index.offsets[:-1] // rows) | (index.lengths[1:] > rows)) + 1
    if not len(cuts):
        yield data
        return
    usual = index.usual_step()
    for positions in np.split(np.arange(index.count), cuts):
        yield _expecting(usual, data.select(positions))


class Mapped:
    """One result for each partition. They stay where they are made, and iterating fetches one at a time."""

    def __init__(self, pool: Local | Cluster, handles: list[Any]) -> None:
        self._pool, self._handles = pool, handles

    def __iter__(self) -> Iterator[Any]:
        return (self._pool.gather([handle])[0] for handle in self._handles)

    def __repr__(self) -> str:
        return f"Results for {len(self._handles):,} partition(s): iterate over them, or call .to_frame()."

    def collect(self) -> list[Any]:
        """All of them, in this process."""
        return self._pool.gather(self._handles)

    def to_frame(self, *names: str) -> Any:
        """A Dask DataFrame with ids and times first, then the named variables, or all of them."""
        frames = [self._pool.submit(partial(_frame, names), handle) for handle in self._handles]
        meta = self._pool.gather([self._pool.submit(lambda frame: frame.head(0), frames[0])])[0]
        return checks.extra("dask.dataframe", "dask").from_delayed([*map(self._pool.delayed, frames)], meta)


def _frame(names: tuple[str, ...], result: Any) -> Any:
    result.index.backend = "pandas"
    return result.to_frame(*names)
