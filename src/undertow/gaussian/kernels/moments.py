"""The sums of covariances that learning needs, in terms that stay finite when Q or R is singular.

With u the score of a row's observations, `job.sums` holds Σ V, the V of last rows, Σ Cov(u, x) and Σ Var(u),
and then Σ N and Σ Cov(r, x[t-1]) for each kind of move.
"""

from undertow.compiled.jit import subroutine
from undertow.compiled.pointers import Pointer, after, keep_small
from undertow.gaussian.kernels import vague
from undertow.gaussian.kernels.algebra import add, clear, combine, copy, dot, multiply, padded
from undertow.gaussian.kernels.layout import COLUMN, COUNT, SCALARS, WEIGHT, Job, cell_at, entry_at


@subroutine
def add_row(width: int, job: Job, entry: Pointer, Z: Pointer, V: Pointer, times: int, ends: int) -> None:
    """Count a row `times`, and `ends` times as a last row."""
    keep_small()
    size, p = padded(width, job.size), job.outputs
    area = size * size
    add(width, job.sums, times, V, area)
    add(width, after(job.sums, area), ends, V, area)
    crossed, variances = after(job.sums, 2 * area), after(job.sums, 2 * area + p * size)
    # The whole row's gain, and each cell's error in terms of the row's, go where the means will.
    gains, error, count = job.filtered, job.errors, int(entry[area + COUNT])
    clear(width, gains, p * size)
    for j in range(count):
        h, K, scalars = cell_at(job, size, entry, j)
        for k in range(j + 1):
            column = int(cell_at(job, size, entry, k)[2][COLUMN])
            gain = after(gains, k * size)
            error[k] = (scalars[SCALARS + k] if job.correlated else 1.0 * (k == j)) - dot(
                width, size, h, gain
            )
            error[p + k] = column
            add(width, gain, error[k], K, size)
            weighted = times * scalars[WEIGHT] * error[k]
            for i in range(k + 1):
                variances[column * p + int(error[p + i])] += weighted * error[i]
    product = after(job.spare, 3 * area)
    for k in range(count):
        gain, column = after(gains, k * size), int(error[p + k])
        combine(width, size, product, 0.0, gain, job.future)
        for i in range(k + 1):  # the lower triangle only
            variances[column * p + int(error[p + i])] += times * dot(
                width, size, product, after(gains, i * size)
            )
        copy(width, product, gain, size)
        combine(width, size, product, -1.0, gain, Z)
        add(width, after(crossed, column * size), times, product, size)


@subroutine
def add_move(width: int, job: Job, number: int, t: int, is_vague: bool, NF: Pointer, times: int) -> None:
    """Count the move into row `t`."""
    size, p = padded(width, job.size), job.outputs
    area = size * size
    out = after(job.sums, (2 + 2 * min(number, job.sum_count - 1)) * area + p * (size + p))
    crossed = after(job.spare, 3 * area)
    multiply(width, size, crossed, 0.0, NF, entry_at(job, t - 1), size)
    if is_vague:
        vague.add_crossed(width, size, crossed, vague.hindsight(job)[0], vague.directions(job, t - 1))
    add(width, out, times, job.future, area)
    add(width, after(out, area), times, crossed, area)
