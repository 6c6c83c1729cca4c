"""Where partitions are kept and worked on: in this process, or on the workers of a Dask cluster.

A pool hands out handles to values. `submit` applies a function to such values, and `gather` fetches them.
"""

import io
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from undertow import checks, scratch
from undertow.compiled.threads import parallel_map
from undertow.errors import UndertowError
from undertow.files import system_errors, temporary_folder
from undertow.frozen import Frozen

Function = Callable[..., Any]


class Local:
    """A handle is a function that makes or loads its value, so each thread holds one partition at a time."""

    def submit(self, function: Function, *handles: Any) -> Any:
        return lambda: function(*(handle() for handle in handles))

    def put(self, value: Any) -> Any:
        return partial(same, value)

    def adopt(self, delayed: Any) -> Any:
        return partial(delayed.compute, scheduler=_holder(delayed) or "synchronous")

    def delayed(self, handle: Any) -> Any:
        return checks.extra("dask", "dask").delayed(handle, pure=False)()

    def keep(self, handle: Any, functions: Sequence[Function]) -> list[Any]:
        """Handles to several functions of one value, each worked out only once."""
        value = handle()
        return [_Spilled(function(value)) for function in functions]

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        with scratch.guarding():  # the other threads may make temporary files
            return parallel_map(lambda handle: handle(), handles)

    def evaluate(self, function: Any, parameters: Any, handles: Sequence[Any]) -> list[Any]:
        """`function(parameters, value)` of each value, given a handle to the function. This is a pass of a fit."""

        def once(value: Any) -> Any:
            try:
                with np.errstate(all="ignore"):  # the driver's setting does not reach other threads
                    return function()(parameters, value)
            finally:  # a shard's memo refers back to it, and would keep it in memory until a garbage collection
                getattr(value, "memo", {}).clear()

        return self.gather([self.submit(once, handle) for handle in handles])


def same(value: Any) -> Any:
    return value


def _holder(delayed: Any) -> Any:
    """The client whose workers hold the data of a persisted frame, or None. No other scheduler can reach those."""
    futures = sys.modules["distributed"].futures_of(delayed) if "distributed" in sys.modules else []
    if any(future.cancelled() for future in futures):
        raise UndertowError("The frame was persisted on a cluster that has since closed or dropped it. Build it again.")
    return futures[0].client if futures else None


class _Spilled:
    """A value in a private temporary file, which goes when this does."""

    def __init__(self, value: Any) -> None:
        with system_errors(temporary_folder()):
            self.path = scratch.create()
            weakref.finalize(self, scratch.remove, self.path)
            with self.path.open("wb") as file:
                pickle.dump(value, file, protocol=5)

    def __call__(self) -> Any:
        with system_errors(temporary_folder()), self.path.open("rb") as file:
            return pickle.load(file)


class Cluster:
    """A handle is a future. The scheduler knows how each was made, so it can make again what a lost worker held."""

    def __init__(self, client: Any) -> None:
        if not isinstance(client, checks.extra("distributed", "dask").Client):
            raise UndertowError(f"client must be a dask.distributed.Client, not {client!r:.60}.")
        self.client = client

    @property
    def threads(self) -> int:
        return int(sum(self.client.nthreads().values()))

    def submit(self, function: Function, *handles: Any) -> Any:
        return self.client.submit(partial(_held, function), *handles, pure=False)

    def put(self, value: Any) -> Any:
        return self.submit(partial(same, value))

    def adopt(self, delayed: Any) -> Any:
        if (holder := _holder(delayed)) and holder.scheduler.address != self.client.scheduler.address:
            raise UndertowError("The frame is persisted on another cluster than client's. Give that cluster's client.")
        return self.client.compute(delayed)

    def delayed(self, handle: Any) -> Any:
        return self.client.submit(attrgetter("value"), handle, pure=False)

    def keep(self, handle: Any, functions: Sequence[Function]) -> list[Any]:
        return [self.submit(function, handle) for function in functions]

    def gather(self, handles: Sequence[Any]) -> list[Any]:
        return [held.value for held in self.client.gather(list(handles))]

    def evaluate(self, function: Any, parameters: Any, handles: Sequence[Any]) -> list[Any]:
        futures = self.client.map(_Pass(parameters), [function] * len(handles), handles, pure=False)
        results: list[Any] = self.client.gather(futures)
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results


class _Held:
    """A value that knows its size, so that the scheduler brings work to the data and not the reverse."""

    def __init__(self, value: Any) -> None:
        buffers: list[pickle.PickleBuffer] = []
        rest = checks.extra("cloudpickle", "dask").dumps(value, 5, buffers.append)
        self.value, self.size = value, len(rest) + sum(buffer.raw().nbytes for buffer in buffers)

    def __sizeof__(self) -> int:
        return self.size


def _held(function: Function, *values: Any) -> _Held:
    return _Held(function(*(value.value if isinstance(value, _Held) else value for value in values)))


class _Pass:
    """Our distributions travel around their constructors, which the steps of a fit also go around."""

    def __init__(self, parameters: Any) -> None:
        class Pickler(checks.extra("cloudpickle", "dask").Pickler):  # type: ignore[misc]
            def reducer_override(self, each: Any) -> Any:
                if isinstance(each, Frozen) and type(each).__module__.startswith("undertow."):
                    return object.__new__, (type(each),), {k: v for k, v in vars(each).items() if k[0] != "_"}
                return super().reducer_override(each)

        Pickler(stream := io.BytesIO()).dump(parameters)
        self.parameters = stream.getvalue()

    def __call__(self, function: _Held, shard: _Held) -> Any:
        try:
            with np.errstate(all="ignore"):
                return function.value(pickle.loads(self.parameters), shard.value)
        except (ValueError, ArithmeticError) as error:  # a trial step may fail, which is no news for a log
            return error
