"""The runs of a long fit in a JSON file, from which the same call can go on."""

import math
import time
from typing import Any

import msgspec
import numpy as np

from undertow.errors import UndertowError
from undertow.files import check_writable, local_path, naming, read_bytes, replacing
from undertow.learning.optimise import NOWHERE, Run, Surface

SECONDS_BETWEEN = 5.0
_MAX_BYTES = 10**9


class Tally(msgspec.Struct, frozen=True):
    """What a search knew of its independent starts."""

    running: tuple[int, ...] = ()  # their positions among the saved runs
    retired: int = 0
    agreeing: int = 0  # of the retired ones, with the best saved run
    objective: float = 0.0  # of that run


class _File(msgspec.Struct):
    undertow_checkpoint: int
    passes: int
    runs: list[tuple[list[float], list[float]]]  # the vector and the history of each
    tally: Tally = Tally()


class Checkpoint:
    def __init__(self, path: Any, surface: Surface) -> None:
        self.path, self._surface, self._next = local_path(path), surface, 0.0
        check_writable(self.path)  # before any work can be lost

    def due(self) -> bool:
        """At once, and then every few seconds."""
        return time.monotonic() >= self._next

    def write(self, passes: int, runs: list[Run], tally: Tally) -> None:
        pack = self._surface.learner.pack
        content = _File(1, passes, [(pack(run.point.parameters).tolist(), run.history) for run in runs], tally)
        with replacing(self.path) as draft:
            draft.write_bytes(msgspec.json.encode(content))
        self._next = time.monotonic() + SECONDS_BETWEEN

    def read(self, like: Any, tol: float) -> tuple[int, list[Run], Tally]:
        """The saved runs. Each must score as it did, which shows that the model and data are the same."""
        with naming(self.path):
            try:
                content = msgspec.json.decode(read_bytes(self.path, _MAX_BYTES), type=_File)
            except (msgspec.DecodeError, RecursionError):
                content = _File(0, 0, [])
            if content.undertow_checkpoint != 1 or content.passes < 1 or not content.runs:
                raise UndertowError("It is not a checkpoint. Give checkpoint= another path.")
            size, runs = len(self._surface.learner.pack(like)), []
            for vector, history in content.runs:
                point = self._surface.trial(np.array(vector), like) if len(vector) == size else NOWHERE
                if not history or not math.isclose(point.objective, history[-1], rel_tol=1e-9, abs_tol=1e-6):
                    raise UndertowError("It is the checkpoint of another model or other data. Delete it.")
                runs.append(Run(self._surface, point, tol, history))
        return content.passes, runs, content.tally
