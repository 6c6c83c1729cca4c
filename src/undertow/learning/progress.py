"""The progress bar of a long fit."""

import math
import sys
import time
from collections.abc import Sequence
from typing import Any

from undertow import checks
from undertow.learning.optimise import Run

_QUIET_SECONDS = 2.0  # before a progress bar appears


class Progress:
    """A bar on standard error: when asked for, or by default on a terminal once a fit proves long."""

    def __init__(self, wanted: bool | None) -> None:
        automatic = wanted is None and sys.stderr is not None and sys.stderr.isatty()
        self._next = time.monotonic() + _QUIET_SECONDS if automatic else math.inf
        if wanted is not None and checks.flag("progress", wanted):
            self._next = 0.0
        self._bar: Any = None

    def close(self) -> None:
        if self._bar is not None:
            self._bar.stop()

    def show(self, runs: Sequence[Run]) -> None:
        if (now := time.monotonic()) < self._next:
            return
        if self._bar is None:
            from rich.console import Console
            from rich.progress import BarColumn, TimeElapsedColumn
            from rich.progress import Progress as Bar

            columns = BarColumn(12), TimeElapsedColumn(), "{task.description}"
            self._bar = Bar(*columns, console=Console(stderr=True), transient=True)
            self._bar.add_task("", total=None)
            self._bar.start()
        best, self._next = max(runs, key=lambda run: run.point.objective), now + 0.1
        state = f"pass {len(best.history) - 1}, log-likelihood {best.point.log_likelihood:,.3f}"
        self._bar.update(0, description=f"{len(runs)} start(s), {state}. Ctrl-C keeps the best.")
