"""The sums of covariances that learning needs, in terms that stay finite when Q or R is singular.

With u the score of a row's observations, `job.sums` holds Σ V, the V of last rows, Σ Cov(u, x) and Σ Var(u),
and then Σ N and Σ Cov(r, x[t-1]) for each kind of move.
"""

from undertow.arrays import In2, Out2
from undertow.compiled.jit import kernel, subroutine
from undertow.compiled.memory import Pointer, after
from undertow.compiled.simd import keep_small, transpose_tile
from undertow.gaussian.kernels import vague
from undertow.gaussian.kernels.algebra import WIDEST, add, clear, combine, copy, dot, multiply, padded, tile
from undertow.gaussian.kernels.layout import COLUMN, COUNT, LEARN, SCALARS, WEIGHT, Job, cell_at, entry_at, spare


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
            error[k] = (scalars[SCALARS + k] if job.correlated else 1.0 * (k == j)) - dot(width, size, h, gain)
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
            variances[column * p + int(error[p + i])] += times * dot(width, size, product, after(gains, i * size))
        copy(width, product, gain, size)
        combine(width, size, product, -1.0, gain, Z)
        add(width, after(crossed, column * size), times, product, size)


@subroutine
def restore_row(width: int, job: Job, t: int, times: int) -> None:
    """Take a vague part back through a row. For learning, correct the row's sums for what δ explains."""
    keep_small()
    size, p, entry = job.size, job.outputs, entry_at(job, t)
    own, scores, B = spare(job, 3), job.filtered, spare(job, 4)
    clear(width, scores, p * size)
    for j in range(int(entry[size * size + COUNT]) - 1, -1, -1):
        vague.restore(width, job, t, j, own)
        for k in range(0 if job.correlated else j, j + 1):
            weight = cell_at(job, size, entry, j)[2][SCALARS + k] if job.correlated else 1.0
            add(width, after(scores, int(cell_at(job, size, entry, k)[2][COLUMN]) * size), weight, own, size)
    for i in range(p if job.goal == LEARN else 0):
        u, crossed = after(scores, i * size), after(job.sums, 2 * size * size)
        combine(width, size, after(crossed, i * size), -1.0 * times, u, B)
        for k in range(i + 1):
            crossed[p * size + i * p + k] -= times * dot(width, size, u, after(scores, k * size))


@subroutine
def add_move(width: int, job: Job, number: int, t: int, is_vague: bool, NF: Pointer, GF: Pointer, times: int) -> None:
    """Count the move into row `t`."""
    size, p = padded(width, job.size), job.outputs
    area, G = size * size, vague.hindsight(job)[0]
    out = after(job.sums, (2 + 2 * min(number, job.sum_count - 1)) * area + p * (size + p))
    add(width, out, times, job.future, area)
    multiply(width, size, after(out, area), 1.0 * times, NF, entry_at(job, t - 1), size)
    if is_vague:
        vague.add_crossed(width, job, out, -1.0 * times, G, G)
        vague.add_crossed(width, job, after(out, area), -1.0 * times, G, vague.effects(width, job, t - 1, GF))


@kernel
def add_gram(table: In2, out: Out2) -> None:
    """out += tableᵀ table, for a table whose width is a multiple of `WIDEST`. BLAS is slow on one so thin."""
    rows, size = table.shape
    for first in range(0, rows, 32):  # a few rows at a time stay in the nearest cache
        part, steps = after(table, first * size), (size, 1, size, size, min(32, rows - first))
        for i in range(0, size, WIDEST):
            for j in range(0, i + 1, WIDEST):
                tile(WIDEST, after(out, i * size + j), 1.0, after(part, i), after(part, j), steps)
    for i in range(0, size, WIDEST):
        for j in range(0, i, WIDEST):
            transpose_tile(after(out, j * size + i), after(out, i * size + j), size, WIDEST)
