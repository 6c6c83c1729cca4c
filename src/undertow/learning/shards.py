"""Where the data lie during a fit, and how statistics are summed over them."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, Protocol

from undertow.compiled.threads import parallel_map


class Executor(Protocol):
    """Data in shards, each of whole sequences."""

    def total(self, function: Callable[[Any, Any], Any], parameters: Any) -> Any:
        """`function(parameters, shard)` of every shard, joined by `add` in the order of the shards."""


class Threads:
    """Shards in this process. With only one, the family's own kernels are free to use the threads."""

    def __init__(self, shards: Sequence[Any]) -> None:
        self.shards = shards

    def total(self, function: Callable[[Any, Any], Any], parameters: Any) -> Any:
        if len(self.shards) == 1:
            return function(parameters, self.shards[0])
        return reduce(add, parallel_map(partial(function, parameters), self.shards))


def add(left: Any, right: Any) -> Any:
    """The sum of two sets of statistics. A key that one dict lacks counts as zero."""
    if isinstance(left, dict):
        return left | {key: add(left[key], value) if key in left else value for key, value in right.items()}
    if isinstance(left, tuple | list):
        return getattr(left, "_make", type(left))(map(add, left, right))
    return None if left is None else left + right
