"""From starting points to a `Fit`: the race between starts, stopping, progress, Ctrl-C and checkpoints."""

import math
import sys
import time
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any

import numpy as np

from undertow import checks
from undertow.errors import TooLarge, UndertowError
from undertow.learning.checkpoint import Checkpoint
from undertow.learning.climb import INVALID, NOWHERE, Point, Surface, climb
from undertow.learning.fit import Fit
from undertow.learning.learner import Learner
from undertow.learning.shards import Executor, Threads

MAX_ITER, TOL = 2000, 1e-6
_QUIET_SECONDS = 2.0  # before a progress bar appears


class Run:
    """One start, which can be advanced a pass at a time. `history` has the objective after each pass."""

    def __init__(self, surface: Surface, point: Point, tol: float, history: Sequence[float] = ()) -> None:
        self.point, self.history = point, list(history) or [point.objective]
        self.finished, self.failure = False, None
        self._learner, self._steps = surface.learner, climb(surface, point, tol)

    def advance(self) -> None:
        try:
            self.point = next(self._steps)
            self.history.append(self.point.objective)
        except StopIteration as stop:
            self.finished, self.failure = True, stop.value[1]

    def flaw(self) -> str | None:
        return self._learner.flaw(self.point.parameters, self.point.statistics)

    def rank(self) -> tuple[bool, float]:
        """Lower is better."""
        return self.flaw() is not None, -self.point.objective


def maximise(
    learner: Learner[Any],
    data: Sequence[Any] | Executor,
    starts: Iterable[Any],
    *,
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    checkpoint: Any = None,
    progress: bool | None = None,
    heat: int = 8,
    finalists: int = 2,
) -> Fit:
    """The best fit that any of `starts` leads to, on a list of shards or an `Executor`.

    Every start gets `heat` passes over the data. Then the worse half is dropped and the passes are doubled,
    until `finalists` are left; those run to convergence, or to `max_iter` passes each. `tol` is in units of
    log-likelihood. Nothing here is random, and no result depends on timing.
    """
    max_iter = checks.count("max_iter", max_iter)
    if not isinstance(tol, Real) or not 0 <= tol < math.inf:
        raise UndertowError(f"tol must be a gain in log-likelihood, 0 or more, not {tol!r}.")
    surface = Surface(learner, Threads(data) if isinstance(data, Sequence) else data)
    saved = None if checkpoint is None else Checkpoint(checkpoint, surface)
    runs: list[Run] = []
    interrupted = False
    with np.errstate(all="ignore"), _Progress(progress) as bar:
        try:
            if saved is not None and saved.path.exists():
                passes, points = saved.read(next(iter(starts)))
                runs += [Run(surface, point, tol, history) for point, history in points]
            else:
                passes = heat
                _begin(surface, starts, tol, runs)
            while True:
                last = len(runs) <= finalists or passes >= max_iter
                for run in runs:
                    while not run.finished and len(run.history) <= (max_iter if last else passes):
                        run.advance()
                        bar.show(runs)
                        if saved is not None and saved.due():
                            saved.write(passes, [(each.point, each.history) for each in runs])
                if last:
                    break
                runs, passes = sorted(runs, key=Run.rank)[: max(finalists, len(runs) // 2)], 2 * passes
        except KeyboardInterrupt:
            if not runs:
                raise
            interrupted = True
        if saved is not None:
            saved.write(passes, [(each.point, each.history) for each in runs])
        best = min(runs, key=Run.rank)
        if interrupted:
            problem: str | None = "interrupted; this is the best model so far"
        elif not best.finished:
            problem = f"reached max_iter={max_iter}; raise it, or call .model.fit(data) to go on"
        else:
            problem = best.flaw() or best.failure
        parameters = learner.canonical(best.point.parameters)
    return Fit(surface, parameters, best.point.log_likelihood, best.history, problem)


def _begin(surface: Surface, starts: Iterable[Any], tol: float, runs: list[Run]) -> None:
    """Add a run for each valid start. If there is none, the first start's own error says why."""
    errors = []
    for start in starts:
        try:
            if (point := surface.at(start)).objective > NOWHERE.objective:
                runs.append(Run(surface, point, tol))
        except TooLarge:
            raise
        except INVALID as error:
            errors.append(error)
    if not runs:
        if errors and isinstance(errors[0], UndertowError):
            raise errors[0]
        raise UndertowError("The data have no finite likelihood at the start. Start from other numbers.")


class _Progress:
    """A bar on standard error: when asked for, or by default on a terminal once a fit proves long."""

    def __init__(self, wanted: bool | None) -> None:
        automatic = wanted is None and sys.stderr is not None and sys.stderr.isatty()
        self._next = 0.0 if wanted else time.monotonic() + _QUIET_SECONDS if automatic else math.inf
        self._bar: Any = None

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *error: object) -> None:
        if self._bar is not None:
            self._bar.stop()

    def show(self, runs: list[Run]) -> None:
        if (now := time.monotonic()) < self._next:
            return
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, Progress, TimeElapsedColumn

            columns = BarColumn(12), TimeElapsedColumn(), "{task.description}"
            self._bar = Progress(*columns, console=Console(stderr=True), transient=True)
            self._bar.add_task("", total=None)
            self._bar.start()
        best, self._next = max(runs, key=lambda run: run.point.objective), now + 0.1
        state = f"pass {len(best.history) - 1}, log-likelihood {best.point.log_likelihood:,.3f}"
        self._bar.update(0, description=f"{len(runs)} start(s), {state}. Ctrl-C keeps the best.")
