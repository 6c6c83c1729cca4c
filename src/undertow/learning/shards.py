"""Where the data lie during a fit, and how statistics are summed over them."""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple, TypeVar, cast

from undertow.data import Sequences
from undertow.partitions.partitions import Partitions
from undertow.partitions.subsample import Subsample

Shard = TypeVar("Shard")


class Local(NamedTuple):
    """One shard, in this process. The family's own kernels are free to use the threads."""

    shard: Any

    @property
    def sequences(self) -> float:
        """How many there are, with each counted by its weight."""
        return _count(self.shard)

    def total(self, function: Callable[[Any, Any], Any], parameters: Any) -> Any:
        return function(parameters, self.shard)


class Partitioned:
    """A shard for each partition of some data. `read` makes it once, and it stays where the partition is."""

    def __init__(self, data: Partitions, read: Callable[[Sequences], Any]) -> None:
        self._pool, self._shards = data._pool, data._kept(read, data._placed[0])
        self._sent: dict[Any, Any] = {}
        self.sequences = sum(self._pool.gather([self._pool.submit(_count, shard) for shard in self._shards]))

    def total(self, function: Callable[[Any, Any], Any], parameters: Any) -> Any:
        """`function(parameters, shard)` of every shard, joined by `add` in the order of the shards."""
        if function not in self._sent:  # it brings its learner along, which need travel only once
            self._sent[function] = self._pool.put(function)
        return reduce(add, self._pool.evaluate(self._sent[function], parameters, self._shards))


Executor = Local | Partitioned  # data in shards, each of whole sequences


def _count(shard: Any) -> float:
    return float(shard.index.total_weight)


def read_shards(data: Sequences, read: Callable[[Sequences], Shard]) -> Shard:
    """`read(data)`. If the data are only a subsample, the result's `whole` holds `read` of every partition."""
    if not isinstance(data, Subsample):
        return read(data)
    whole = Partitioned(data.whole, read)  # first, so that an error names the true row
    sample: Any = read(data)
    sample.whole = whole
    return cast(Shard, sample)


def whole_of(shard: Any) -> Executor:
    """All the data, given what `read_shards` returned."""
    return shard.whole or Local(shard)


def add(left: Any, right: Any) -> Any:
    """The sum of two sets of statistics. A key that one dict lacks counts as zero."""
    if isinstance(left, dict):
        return left | {key: add(left[key], value) if key in left else value for key, value in right.items()}
    if isinstance(left, tuple | list):
        return getattr(left, "_make", type(left))(map(add, left, right))
    return None if left is None else left + right
