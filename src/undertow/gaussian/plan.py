"""The sizes that `kernels.sweep` lays its work out by, and the memory that it works in."""

import threading
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.compiled.jit import entry_of
from undertow.compiled.memory import aligned
from undertow.gaussian.kernels.algebra import WIDEST
from undertow.gaussian.kernels.covariances import filter_covariances, smooth_covariances
from undertow.gaussian.kernels.layout import CARRIED, LANES, SCALARS, SMOOTH, SPARE
from undertow.gaussian.kernels.means import filter_means, smooth_means

BLOCK_FLOATS = 2**22  # in the table of one block
_LONGEST = 2e8  # nanoseconds in a job, at worst
_scratch = threading.local()


class Plan(NamedTuple):
    width: int
    size: int
    outputs: int
    cell: int
    entry: int
    vague: int
    correlated: bool
    job_rows: int
    row_time: float

    @property
    def belief(self) -> int:
        return 2 * (self.size**2 + self.size + SCALARS)

    @property
    def future(self) -> int:
        return CARRIED * self.size**2 + 3 * LANES * self.size + 1

    def rows_of(self, floats: int) -> int:
        """How many rows of this many floats a job may take."""
        return max(1, min(self.job_rows, BLOCK_FLOATS // floats))

    def block_rows(self, members: int) -> int:
        return self.rows_of(self.entry + members * (self.size + self.outputs))

    @lru_cache(256)  # noqa: B019 - a plan is only a small value
    def settings(self, goal: int, start: int, rows: int, members: int) -> tuple[Ints, int]:
        """Those of the kernel, and the floats that it works in."""
        size, p = self.size, self.outputs
        fixed = (3 + CARRIED + SPARE) * size**2 + (1 + 3 * LANES + p) * size + 5 * SCALARS
        floats = fixed + (rows + 2) * (self.entry + self.vague + members * (size + p))
        settings = goal, start, size, rows, members, self.cell, self.entry, self.vague, self.correlated
        return np.array(settings + _passes(self.width, goal >= SMOOTH, members)), floats


@cache
def _passes(width: int, back: bool, lanes: int) -> tuple[int, ...]:
    """Their addresses, forwards and back: the covariances', the means' of one sequence, and those in lanes."""
    stages = [(filter_covariances, smooth_covariances, ())] + [(filter_means, smooth_means, (k,)) for k in (1, lanes)]
    pairs = [(entry_of(a(width, *k)), entry_of(b(width, *k)) if back else 0) for a, b, k in stages]
    return sum(pairs, ())


@lru_cache(64)
def plan_for(states: int, outputs: int, correlated: bool) -> Plan:
    width = 2 if states <= 2 else 4 if states <= 4 else WIDEST
    size = -(-states // width) * width
    cell = 2 * size + SCALARS + correlated * -(-outputs // width) * width
    entry = size**2 + SCALARS + outputs * cell
    vague = size**2 + size + SCALARS + outputs * (3 * size + SCALARS)
    time = 50 + size**3 / 6 + outputs * (25 + size**2 / 8 + outputs * (1 + correlated * outputs / 4))
    return Plan(width, size, outputs, cell, entry, vague, correlated, int(_LONGEST / time) + 1, time)


def workspace(floats: int, rows: int) -> tuple[Floats, Ints]:
    """This thread's own. It is kept, because fresh pages cost as much as the filter of a small model."""
    work: Any
    indices: Any
    work, indices = getattr(_scratch, "space", ((), ()))
    if len(work) < floats or len(indices) <= rows + 4 * LANES:
        checks.fits_in_memory("A model of this size", floats, "Use fewer states or columns.")
        work = aligned(max(floats, len(work)))
        indices = np.empty(max(rows + 4 * LANES + 1, len(indices)), np.int64)
        _scratch.space = work, indices
    return work, indices
