"""From starting points to a `Fit`: the stages of a search, Ctrl-C and checkpoints."""

import os
import sys
from collections.abc import Iterable, Sequence
from numbers import Real
from typing import Any, TypedDict

import numpy as np

from undertow import checks
from undertow.errors import TooLarge, UndertowError
from undertow.learning.checkpoint import Checkpoint
from undertow.learning.fit import Fit
from undertow.learning.learner import Learner
from undertow.learning.optimise import Run, Surface
from undertow.learning.progress import Progress
from undertow.learning.race import More, Race, Vary
from undertow.learning.shards import Executor, Local
from undertow.learning.stop_reason import StopReason

MAX_ITER, TOL, MAX_STARTS = 2000, 1e-6, 10_000


class Options(TypedDict, total=False):
    """The arguments of `maximise` that every `fit` and `learn` passes on from the user."""

    max_iter: int
    tol: float
    checkpoint: str | os.PathLike[str] | None
    progress: bool | None


def checked(options: Options) -> Options:
    """Refuse a misspelt argument before any work is done."""
    for name in options.keys() - Options.__optional_keys__:
        raise TypeError(f"got an unexpected keyword argument {name!r}")
    checks.count("max_iter", options.get("max_iter", MAX_ITER))
    return options


def checked_starts(starts: int | None, default: int) -> int:
    if (count := default if starts is None else checks.count("starts", starts, 1)) > MAX_STARTS:
        raise TooLarge(f"starts is {count:,}, and the limit is {MAX_STARTS:,}. Ask for fewer.")
    return count


def maximise(
    learner: Learner[Any],
    data: Sequence[Any] | Executor,
    starts: Iterable[Any],
    *,
    max_iter: int = MAX_ITER,
    tol: float = TOL,
    checkpoint: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    first_passes: int = 8,
    finalists: int = 2,
    sample: Any = None,
    vary: Vary | None = None,
    more: More | None = None,
) -> Fit:
    """The best fit that any of `starts` leads to, on a list of shards or an `Executor`.

    Every start gets `first_passes` passes over the data. Then the worse half is dropped and the passes are doubled,
    until `finalists` are left; those run to convergence, or to `max_iter` passes each. `vary` and `more` then
    add starts, round after round. Given the shards of a `sample`, all this happens on those, and only the best few
    optima go on to the whole data. `tol` is in units of log-likelihood.

    Nothing here is random, and no result depends on timing.
    """
    max_iter = checks.count("max_iter", max_iter)
    if not isinstance(tol, Real) or not 0 <= tol <= sys.float_info.max:
        raise UndertowError(f"tol must be a gain in log-likelihood, 0 or more, not {tol!r}.")
    surface = Surface(learner, Local(*data) if isinstance(data, Sequence) else data)
    saved = None if checkpoint is None else Checkpoint(checkpoint, surface)
    with np.errstate(all="ignore"), Progress(progress) as bar:
        searching = vary is not None or sample is not None
        rough = min(max(1e-6 * learner.observations, 1e-3), 1e-2)  # enough to tell optima apart
        race = Race(surface, saved, bar, max_iter, max(tol, rough * searching), first_passes, finalists)
        stop: StopReason | None = None
        try:
            if saved is not None and saved.path.exists():
                race.resume(*saved.read(next(iter(starts))))
            else:
                sample = sample[0] if isinstance(sample, list) else sample
                race.run(surface if sample is None else Surface(learner, Local(sample)), starts)
            if vary is not None and (sample is None or race.track is not surface):
                race.challenge(vary, more)
            if searching:
                race.finish(tol)
        except KeyboardInterrupt:
            if not race.runs:
                raise
            stop = StopReason.INTERRUPTED
        best = race.best
        agreeing = race.agreeing(best)
        if best.surface is surface:
            race.save()
        else:
            best = Run(surface, surface.at(best.point.parameters), tol)
        stop = stop or (best.flaw or best.failure if best.finished else StopReason.MAX_ITER)
        return Fit(best, stop, race.starts, agreeing)
