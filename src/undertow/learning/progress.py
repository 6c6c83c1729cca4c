"""The progress bar of a long fit."""

import math
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from undertow import checks
from undertow.learning.optimise import Run

_QUIET_SECONDS = 2.0  # before a progress bar appears
_is_inner = ContextVar("is_inner", default=False)


class Progress:
    """A bar on standard error: when asked for, or by default on a terminal once a fit proves long."""

    def __init__(self, wanted: bool | None) -> None:
        automatic = wanted is None and not _is_inner.get() and sys.stderr is not None and sys.stderr.isatty()
        self._next = time.monotonic() + _QUIET_SECONDS if automatic else math.inf
        if wanted is not None and checks.flag("progress", wanted):
            self._next = 0.0
        self._bar: Any = None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def show(self, runs: Sequence[Run]) -> None:
        """How a search is going."""
        if time.monotonic() >= self._next:
            best = max(runs, key=lambda run: run.point.objective)
            state = f"pass {len(best.history) - 1}, log-likelihood {best.point.log_likelihood:,.3f}"
            self._draw(f"{len(runs)} start(s), {state}. Ctrl-C keeps the best.")

    def count(self, done: int, failed: int, total: int) -> None:
        """How far the fits of many series have come."""
        if time.monotonic() >= self._next:
            failures = f", {failed:,} failed" * (failed > 0)
            self._draw(f"{done:,} of {total:,} series{failures}. Ctrl-C keeps those that are done.", done, total)

    def _draw(self, description: str, done: int = 0, total: int | None = None) -> None:
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, TimeElapsedColumn
            from rich.progress import Progress as Bar

            columns = BarColumn(12), TimeElapsedColumn(), "{task.description}"
            self._bar = Bar(*columns, console=Console(stderr=True), transient=True)
            self._bar.add_task(description, total=total, completed=done)
            self._bar.start()
        self._next = time.monotonic() + 0.1
        self._bar.update(0, description=description, completed=done)


@contextmanager
def quietly() -> Iterator[None]:
    """For fits within a larger job, which has the bar: they show none unless they are asked to."""
    token = _is_inner.set(True)
    try:
        yield
    finally:
        _is_inner.reset(token)
