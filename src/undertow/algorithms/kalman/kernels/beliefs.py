"""A *belief* is all that the filter knows after a row, in one flat array, so that it can go on from there later."""

from typing import NamedTuple

from undertow.algorithms.kalman.kernels import layout
from undertow.algorithms.kalman.kernels.augmented import columns_at
from undertow.algorithms.kalman.kernels.layout import SCALARS, Job, Span, header_of
from undertow.algorithms.kalman.kernels.least_squares import NEXT_TRY, regression_of, regression_sizes
from undertow.arrays import Floats
from undertow.compiled.jit import inline, subroutine
from undertow.compiled.memory import Pointer
from undertow.compiled.records import shared, split

BEGUN, IS_AUGMENTED, ROOT_ROWS, COUNTED, DISTANCE = range(5)  # the scalars that it begins with


class Belief(NamedTuple):
    scalars: Pointer
    P: Pointer
    mean: Pointer
    root: Pointer  # the first three fields of a `Root`
    A: Pointer  # this and the rest only if the model has a δ
    regression: Pointer  # the first three fields of a `Regression`
    z: Pointer


@shared
def belief_sizes(n: int, size: int) -> Belief:
    root, regression = layout.root_sizes(n, 0), regression_sizes(size)
    kept_root = root.filtered + root.rounding + root.unit
    kept_regression = regression.R + regression.sizes + regression.scalars
    return Belief(SCALARS, size * size, size, kept_root, size * size, kept_regression, size)


def is_plain(beliefs: Floats) -> bool:
    """Whether each of some beliefs is no more than its mean and P."""
    return not beliefs[:, IS_AUGMENTED].any() and not beliefs[:, ROOT_ROWS].any()


@subroutine
def transfer(out: Pointer, source: Pointer, count: int) -> None:
    for at in range(count):
        out[at] = source[at]


@subroutine
def zero(out: Pointer, count: int) -> None:
    for at in range(count):
        out[at] = 0.0


@inline
def open_covariances(job: Job, span: Span, prior: Pointer, is_augmented: bool) -> None:
    """Before row 0, the state is δ itself."""
    n, size, P = job.states, job.size, job.work.table
    zero(P, size * size + SCALARS)
    if is_augmented:
        A, regression = columns_at(job, -1), regression_of(job)
        zero(A, size * size)
        zero(regression.R, belief_sizes(n, size).regression)
        for i in range(n):
            A[i * size + i], regression.R[i * size + i], regression.sizes[i] = 1.0, prior[i], prior[i]
            if prior[i] == 0:
                regression.scalars[NEXT_TRY] += 1
                # An infinite variance hides any finite one. One step's worth keeps a precise cell's weight modest.
                if span.rows > 1 or not job.transitions_vary:
                    P[i * size + i] = layout.transition_at(job, layout.transition_number(job, span, 1)).Q[i * n + i]


@inline
def open_means(job: Job, lanes: int) -> None:
    regression = regression_of(job)
    zero(job.work.means, job.size * lanes)
    zero(job.work.distances, lanes)
    zero(regression.z, job.size * lanes)
    zero(regression.counted, lanes)


@inline
def load(job: Job, belief: Pointer) -> None:
    """Go on from a belief. A sequence that has begun runs alone, in one lane."""
    sizes, regression = belief_sizes(job.states, job.size), regression_of(job)
    parts = split(belief, sizes)
    transfer(job.work.table, parts.P, sizes.P)
    transfer(job.work.means, parts.mean, sizes.mean)
    header_of(job.size, job.work.table).root_rows = int(belief[ROOT_ROWS])
    job.work.distances[0] = belief[DISTANCE]
    if belief[ROOT_ROWS]:
        transfer(job.work.roots, parts.root, sizes.root)
    if belief[IS_AUGMENTED]:
        transfer(columns_at(job, -1), parts.A, sizes.A)
        transfer(regression.R, parts.regression, sizes.regression)
        transfer(regression.z, parts.z, sizes.z)
        regression.counted[0] = belief[COUNTED]


@inline
def save(job: Job, belief: Pointer, t: int, lanes: int, lane: int, is_augmented: bool) -> None:
    """Write one member's belief after row `t`."""
    sizes, regression, entry = belief_sizes(job.states, job.size), regression_of(job), layout.entry_at(job, t)
    parts, mean = split(belief, sizes), layout.mean_at(job, job.size, lanes, t)
    belief[BEGUN], belief[IS_AUGMENTED], belief[ROOT_ROWS] = 1.0, is_augmented, header_of(job.size, entry).root_rows
    belief[DISTANCE] = job.work.distances[lane]
    transfer(parts.P, entry, sizes.P)
    for i in range(job.size):
        parts.mean[i] = mean[i * lanes + lane]
    if belief[ROOT_ROWS]:
        transfer(parts.root, layout.root_start(job, t), sizes.root)
    if is_augmented:
        transfer(parts.A, columns_at(job, t), sizes.A)
        transfer(parts.regression, regression.R, sizes.regression)
        belief[COUNTED] = regression.counted[lane]
        for i in range(job.size):
            parts.z[i] = regression.z[i * lanes + lane]
