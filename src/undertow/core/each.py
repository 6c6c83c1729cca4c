"""`fit_each`: shares out the series of a panel, and keeps what goes wrong with one away from the others."""

import os
import pickle
import signal
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from undertow import checks
from undertow.arrays import Ints
from undertow.compiled.threads import thread_count
from undertow.core.batch import Batch, Single
from undertow.core.fits import Fits, Part, ids_of
from undertow.core.model import Model
from undertow.data import Data, Sequences, as_sequences
from undertow.errors import UndertowError
from undertow.learning import Fit
from undertow.learning.progress import Progress, quietly
from undertow.learning.stop_reason import StopReason
from undertow.partitions.pools import Cluster

if TYPE_CHECKING:
    from distributed import Client

Work = Callable[[Sequences, Ints], list[Part]]  # from some series and their positions in the panel
Parts = Generator[list[Part], None, None]

_LOADING_SECONDS = 1.0  # what the first fits may spend on imports and kernels
_WORTH_SECONDS = 4.0  # of work to come, which repay the start of other processes
_MOST_IN_TASK = 25  # series that a cluster is sent together, to be fitted one by one


def fit_each(
    model: Model | Callable[..., Fit],
    panel: Data,
    *,
    client: "Client | None" = None,
    progress: bool | None = None,
    **options: Any,
) -> Fits:
    """A fit of its own for each series of a panel, on all cores.

    A series that cannot be fitted gets a status that says why, and the others go on. Ctrl-C keeps those that are done.

    Parameters
    ----------
    model : Model, or function
        Every fit starts from this model. A function is given one series, as `Sequences`, and returns its `Fit`.
    panel : Sequences, or a list of series
    client : dask.distributed.Client
        Spreads the series over its cluster.
    progress : bool
        Whether to show a bar. By default there is one on a terminal, once the work proves long.
    **options
        For the model's `fit` or for the function, such as `fixed` or `max_iter`.

    Examples
    --------
    >>> fits = ut.fit_each(ut.local_level(), [[3, 2, 4, 4, 3, 6, 5, 7], [9, 7, 8, 5, 6, 4], [None, None]])
    >>> fits.columns()["status"].tolist()
    ['converged', 'converged', 'failed']
    """
    if not (isinstance(model, Model) or callable(model)) or isinstance(model, type):
        raise UndertowError(
            "fit_each takes a model, such as ut.local_level(), or a function from one series to a Fit, such as "
            f"ut.HMM.learn. It was given {model!r:.60}."
        )
    if options.get("checkpoint") is not None:
        raise UndertowError("One checkpoint cannot serve many fits. Give a function that names a file for each series.")
    data, cluster = as_sequences(panel), None if client is None else Cluster(client)
    if data.index.weights is not None:
        raise UndertowError("fit_each fits each series alone, so it cannot take weights. Leave out weight=.")
    ids_of(data)
    fit = partial(model.fit if isinstance(model, Model) else model, **options)
    parts, done, failed = list[Part](), 0, 0
    with closing(Progress(progress)) as bar, closing(_all_parts(model, fit, options, data, cluster)) as arriving:
        try:
            bar.count(done, failed, data.index.count)
            for arrived in arriving:
                parts += arrived
                done += sum(len(part.positions) for part in arrived)
                failed += sum(part.batch is None for part in arrived)
                bar.count(done, failed, data.index.count)
                if any(map(_is_interrupted, arrived)):
                    break
        except KeyboardInterrupt:
            if not parts:
                raise
    if failed == data.index.count:
        _raise_first(fit, data, min(parts, key=lambda part: part.positions[0]))
    return Fits(data, parts)


def _is_interrupted(part: Part) -> bool:
    """A fit takes Ctrl-C for itself, and returns its best so far."""
    return part.batch is not None and part.batch.stop_reasons[0] is StopReason.INTERRUPTED


def _raise_first(fit: Callable[[Sequences], Fit], data: Sequences, first: Part) -> None:
    """What fails on every series is a mistake in the call. Failing once more, here, gives it a traceback."""
    advice = " The panel is one sequence; ut.Sequences(table, by=...) tells its series apart." * (data.index.count == 1)
    error = UndertowError(f"No series could be fitted. The first, {ids_of(data)[0]!r}: {first.failure}{advice}")
    try:
        fit(data.select([0]))
    except Exception as cause:
        raise error from cause
    raise error


def _all_parts(
    model: object, fit: Callable[[Sequences], Fit], options: dict[str, Any], data: Sequences, cluster: Cluster | None
) -> Parts:
    """First the series that their family can fit many at a time, and then the rest."""
    lengths, waiting = data.index.lengths, np.ones(data.index.count, bool)
    tasks = 1 if cluster is None else 4 * max(cluster.threads, 1)  # the fewest that keep all workers busy to the end
    if isinstance(model, Model) and (rows := model._batch_rows()):
        short = np.flatnonzero(lengths <= rows)
        rows = rows * thread_count() if cluster is None else min(rows, len(data.index) // tasks + 1)
        jobs = np.split(short, np.flatnonzero(np.diff((lengths[short].cumsum() - 1) // rows)) + 1) if len(short) else []
        together = partial(_together, model, options)
        here = (together(data.select(job), job) for job in jobs)
        with closing(here if cluster is None else _on_cluster(cluster, together, data, jobs)) as arriving:
            for parts in arriving:
                for part in parts:
                    waiting[part.positions] = False
                yield parts
    if not len(rest := np.flatnonzero(waiting)):
        return
    if cluster is None:
        yield from _on_cores(partial(_one_by_one, fit), data, list(rest[:, None]))
    else:
        jobs = np.array_split(rest, min(len(rest), max(tasks, len(rest) // _MOST_IN_TASK)))
        yield from _on_cluster(cluster, partial(_one_by_one, fit), data, jobs)


def _together(model: Model, options: dict[str, Any], data: Sequences, positions: Ints) -> list[Part]:
    """A batch that is refused is halved, until the series that caused it are left over."""
    try:
        batch: Batch | None = model._fit_batch(data, options)
    except UndertowError:
        halves = np.array_split(np.arange(len(positions)), 2) if len(positions) > 1 else []
        return [part for half in halves for part in _together(model, options, data.select(half), positions[half])]
    return [] if batch is None else [Part(positions[batch.positions], batch)]


def _one_by_one(fit: Callable[[Sequences], Fit], data: Sequences, positions: Ints) -> list[Part]:
    parts = []
    for at, position in enumerate(positions[:, None]):
        try:
            with quietly():
                found = fit(data if len(positions) == 1 else data.select([at]))
            if not isinstance(found, Fit):
                raise UndertowError(f"The function must return a Fit, as model.fit does, not {type(found).__name__}.")
            parts.append(Part(position, Single(found)))
        except Exception as error:  # a user's function may raise anything
            kind = "" if isinstance(error, UndertowError) else f"{type(error).__name__}: "
            parts.append(Part(position, None, f"{kind}{error}"))
    return parts


def _on_cores(work: Work, data: Sequences, jobs: Sequence[Ints]) -> Parts:
    """A small fit is mostly Python, so it takes processes to use the cores. They start only if enough is left to do."""
    began = time.monotonic()
    for done, job in enumerate(jobs):
        left, spent = len(jobs) - done, time.monotonic() - began - _LOADING_SECONDS
        if done and min(left, thread_count()) > 1 and spent / done * left > _WORTH_SECONDS:
            yield from _in_processes(work, data, jobs[done:])
            return
        yield work(data.select(job), job)


def _in_processes(work: Work, data: Sequences, jobs: Sequence[Ints]) -> Parts:
    from joblib import Parallel, delayed

    count = min(thread_count(), len(jobs))
    pool = Parallel(count, "loky", "generator_unordered", max_nbytes=None, initializer=_become_worker)
    try:
        yield from pool(delayed(work)(data.select(job), job) for job in jobs)
    except pickle.PicklingError as error:
        raise UndertowError(
            "The function cannot be sent to other processes, because it holds something such as an open file or a "
            "lock. Open that inside the function, or set UNDERTOW_THREADS=1 to work in this process."
        ) from error


def _become_worker() -> None:
    """Each worker has one core. Ctrl-C is for the process that started them, which ends them all."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    os.environ["UNDERTOW_THREADS"] = "1"
    thread_count.cache_clear()


def _on_cluster(cluster: Cluster, work: Work, data: Sequences, jobs: Sequence[Ints]) -> Parts:
    futures = []
    try:
        for job in jobs:
            futures.append(cluster.client.submit(partial(work, data.select(job), job), pure=False))
        for future in checks.extra("distributed", "dask").as_completed(futures, loop=cluster.client.loop):
            yield future.result()
    finally:
        cluster.client.cancel(futures)
