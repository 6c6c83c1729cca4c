"""How large the jobs of a system may be, their settings, and the memory that they work in."""

import threading
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from undertow import checks
from undertow.algorithms.kalman.kernels import layout, means, on_demand
from undertow.algorithms.kalman.kernels.algebra import WIDEST
from undertow.algorithms.kalman.kernels.beliefs import belief_sizes
from undertow.algorithms.kalman.kernels.filter_covariances import filter_covariances
from undertow.algorithms.kalman.kernels.smooth_covariances import smooth_covariances
from undertow.algorithms.kalman.kernels.sweep import Settings, index_count, workspace_sizes
from undertow.algorithms.kalman.system import System
from undertow.arrays import Floats, Ints
from undertow.compiled.jit import entry_of
from undertow.compiled.memory import aligned

BLOCK_FLOATS = 2**22  # in the table of one block
_LONGEST = 2e8  # nanoseconds in a job, at worst
_NO_SPACE = np.empty(0), np.empty(0, np.int64)
_scratch = threading.local()


class Plan(NamedTuple):
    """Sizes are in floats, and times in nanoseconds."""

    base: Settings  # those that all jobs share
    entry: int
    belief: int
    future: int  # a `layout.Future`, and a flag that it has been filled
    job_rows: int
    row_time: float  # of a row that has covariances of its own
    mean_time: float  # of one that shares them

    def rows_of(self, floats: int) -> int:
        """How many rows of this many floats a job may take."""
        return max(1, min(self.job_rows, BLOCK_FLOATS // floats))

    def block_rows(self, lanes: int) -> int:
        return self.rows_of(self.entry + lanes * (self.base.size + self.base.outputs))


def plan_for(system: System) -> Plan:
    shape = system.transitions.shape[2], system.observation_models.shape[1]
    flags = system.correlated, system.noiseless, len(system.prior) > 0, system.shows_signal
    return _plan(*shape, system.square_root, *flags)


@lru_cache(64)
def _plan(
    n: int, p: int, square_root: int, correlated: bool, noiseless: bool, is_augmented: bool, signal: bool
) -> Plan:
    size = 2 if n <= 2 else 4 if n <= 4 else layout.round_up(n, WIDEST)
    base = Settings(square_root, n, size, p, correlated, noiseless, is_augmented, signal)
    parts = belief_sizes(n, size)
    belief = sum(parts if is_augmented else parts._replace(A=0, regression=0, z=0))
    entry, future = layout.entry_size(size, p, correlated), sum(layout.future_sizes(size)) + 1
    row_time = 50 + size**3 / 6 + p * (25 + size**2 / 8 + p * (1 + correlated * p / 4))
    return Plan(base, entry, belief, future, int(_LONGEST / row_time) + 1, row_time, 20 + 8 * size)


@lru_cache(256)
def settings_for(base: Settings, goal: int, rows: int, lanes: int) -> tuple[Ints, int]:
    """The settings of a job, and the floats that it works in."""
    width = min(base.size, WIDEST)
    passes = [filter_covariances(width), means.filter_means(width, 1), means.filter_means(width, lanes)]
    if goal >= layout.SMOOTH:
        passes += [smooth_covariances(width), means.smooth_means(width, 1), means.smooth_means(width, lanes)]
    own = goal, rows, lanes, on_demand.ADDRESSES.ctypes.data, *map(entry_of, passes)
    settings = base._replace(**dict(zip(Settings._field_defaults, own, strict=False)))
    return np.array(settings, np.int64), sum(workspace_sizes(settings))


def workspace(floats: int, rows: int) -> tuple[Floats, Ints]:
    """This thread's own. It is kept, because fresh pages slow a fit by up to an eighth."""
    work, indices = getattr(_scratch, "space", _NO_SPACE)
    if len(work) < floats or len(indices) < index_count(rows):
        checks.fits_in_memory("A model of this size", floats, "Use fewer states or columns.")
        work = aligned(max(floats, len(work)))
        indices = np.empty(max(index_count(rows), len(indices)), np.int64)
        _scratch.space = work, indices
    return work, indices
