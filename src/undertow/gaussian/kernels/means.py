"""The mean recursions, for one sequence or for eight with the same gaps.

A vector of states holds `lanes` numbers for each state, one for each sequence. With one lane, the processor's
vectors run along the states; with eight, across the sequences.
"""

import math
from collections.abc import Callable

from undertow.compiled.jit import inline, kernel_family
from undertow.compiled.memory import Pointer, after
from undertow.compiled.simd import Vector, gather, keep_small, load, splat, store, total
from undertow.gaussian.kernels import vague
from undertow.gaussian.kernels.algebra import WIDEST, add, band, clear, combine, copy, dot, padded, put
from undertow.gaussian.kernels.layout import (
    CARRIED,
    COLUMN,
    COUNT,
    FILTER,
    LANES,
    LEARN,
    LOG_SCALE,
    SCALARS,
    SLACK,
    TRUST,
    WEIGHT,
    Job,
    Span,
    cell_at,
    entry_at,
    move_at,
    move_number,
    sensors_at,
    use_move,
)


@kernel_family
def filter_means(width: int, lanes: int) -> Callable[..., float]:
    def filter_means(job: Job, span: Span, vague_rows: int) -> float:
        """Fill `job.terms` with log-likelihoods. Returns a row that is impossible, or -1."""
        size, n, p = padded(width, job.size), job.states, job.outputs
        raw, terms, impossible = after(job.errors, span.rows * p * lanes), splat(0.0, lanes), -1
        cells, drives = after(job.firsts, LANES), after(job.firsts, 2 * LANES)
        for lane in range(lanes):
            cells[lane], drives[lane] = job.firsts[lane] * p, job.firsts[lane] * job.inputs
        for t in range(span.rows):
            entry, number = entry_at(job, t), move_number(job, span, t)
            m = after(job.filtered, (t + 1) * size * lanes)
            F, Ft = use_move(width, job, number)
            _apply(width, lanes, size, m, 0.0, F, Ft, after(job.filtered, t * size * lanes))
            _push(width, lanes, size, m, splat(1.0, lanes), after(Ft, 2 * size * size))
            for k in range(job.inputs):
                drive = gather(job.drives, t * job.inputs + k, drives, 0, lanes)
                for i in range(n):
                    put(lanes, m, i * lanes, 1.0, move_at(job, number)[(2 * n + 1 + k) * n + i] * drive)
            sensors, length = sensors_at(job, span.first + t)
            terms = terms + entry[size * size + LOG_SCALE]
            for j in range(int(entry[size * size + COUNT])):
                h, K, scalars = cell_at(job, size, entry, j)
                column = int(scalars[COLUMN])
                offsets = after(sensors, column * length + n + p)
                y = gather(job.values, t * p + column, cells, 0, lanes) - offsets[0]
                for k in range(job.inputs):
                    y = y - offsets[1 + k] * gather(job.drives, t * job.inputs + k, drives, 0, lanes)
                if job.correlated:
                    store(raw, j * lanes, y)
                    for k in range(j):
                        y = y + scalars[SCALARS + k] * load(raw, k * lanes, lanes)
                error = y - _project(width, lanes, size, h, m)
                store(job.errors, (t * p + j) * lanes, error)
                _push(width, lanes, size, m, error, K)
                weight = scalars[WEIGHT]
                if t < vague_rows and vague.elimination(job, t, j)[3][vague.PIVOT] >= 0:
                    _, gain, _, own = vague.elimination(job, t, j)
                    _push(width, lanes, size, m, error, gain)
                    weight = own[vague.WHOLE]
                terms = terms - 0.5 * weight * error * error
                for lane in range(lanes if scalars[SLACK] and job.goal != TRUST else 0):
                    scale = abs(job.values[cells[lane] + t * p + column])
                    for i in range(n):
                        scale += abs(h[i] * m[i * lanes + lane])
                    if abs(job.errors[(t * p + j) * lanes + lane]) > scalars[SLACK] + 1e-11 * scale:
                        job.terms[lane] = -math.inf
                        impossible = job.firsts[lane] + t if impossible < 0 else impossible
            if job.goal == FILTER:
                _write(lanes, job, job.means, n, t, m, n)
        last, P = after(job.filtered, span.rows * size * lanes), entry_at(job, span.rows - 1)
        for i in range(n):  # an overflow, even on rows with no data, leaves NaN
            terms = terms + 0.0 * (load(last, i * lanes, lanes) + P[i * size + i])
        put(lanes, job.terms, 0, 1.0, terms)
        return float(impossible)

    return filter_means


@kernel_family
def smooth_means(width: int, lanes: int) -> Callable[..., float]:
    def smooth_means(job: Job, span: Span, vague_rows: int) -> float:
        """Take r from the end of the span to its start. Learning also gets r and u for each row."""
        size, n, p = padded(width, job.size), job.states, job.outputs
        r, scores = after(job.future, CARRIED * size * size), after(job.errors, span.rows * p * lanes)
        rho, moved = after(r, LANES * size), after(r, 2 * LANES * size)
        for t in range(span.rows - 1, -2, -1):
            entry, m = entry_at(job, t), after(job.filtered, (t + 1) * size * lanes)
            _apply(width, lanes, size, m, 1.0, entry, entry, r)
            for k in range(n if t < vague_rows else 0):
                _push(width, lanes, size, m, load(rho, k * lanes, lanes), after(vague.directions(job, t), k * size))
            if job.score_size >= 3 * n + p:
                _write(lanes, job, after(job.scores, n + p), job.score_size, t, m, n * (t >= 0))
                _write(lanes, job, after(job.scores, 2 * n + p), job.score_size, t + 1, m, n * (t + 1 < span.rows))
            if t < 0:
                break
            _write(lanes, job, job.means, n, t, m, n * (job.goal != LEARN))
            clear(lanes, scores, p * lanes if job.goal == LEARN else 0)
            for j in range(int(entry[size * size + COUNT]) - 1, -1, -1):
                h, K, scalars = cell_at(job, size, entry, j)
                error = load(job.errors, (t * p + j) * lanes, lanes)
                u = scalars[WEIGHT] * error
                if t < vague_rows and vague.elimination(job, t, j)[3][vague.PIVOT] >= 0:
                    mirror, _, old, own = vague.elimination(job, t, j)
                    at = int(own[vague.PIVOT]) * lanes
                    u = own[vague.WHOLE] * error + own[vague.PULL] * load(rho, at, lanes)
                    store(rho, at, own[vague.SHARE] * error + _project(width, lanes, size, old, rho))
                    _push(width, lanes, size, rho, 0.0 - _project(width, lanes, size, mirror, rho), mirror)
                u = u - _project(width, lanes, size, K, r)
                _push(width, lanes, size, r, u, h)
                if job.goal == LEARN:
                    put(lanes, scores, int(scalars[COLUMN]) * lanes, 1.0, u)
                    for k in range(j if job.correlated else 0):
                        column = int(cell_at(job, size, entry, k)[2][COLUMN])
                        put(lanes, scores, column * lanes, 1.0, scalars[SCALARS + k] * u)
            if job.goal == LEARN:
                _write(lanes, job, job.scores, job.score_size, t, r, n)
                _write(lanes, job, after(job.scores, n), job.score_size, t, scores, p)
            for k in range(n if t == vague_rows else 0):
                store(rho, k * lanes, _project(width, lanes, size, after(vague.directions(job, t), k * size), r))
            F, Ft = use_move(width, job, move_number(job, span, t))
            _apply(width, lanes, size, moved, 0.0, Ft, F, r)
            copy(width, r, moved, size * lanes)
        for i in range(n):  # an overflow is carried to the first row, and leaves NaN
            put(lanes, job.terms, 0, 1.0, 0.0 * load(job.filtered, (size + i) * lanes, lanes))
        return 0.0

    return smooth_means


@inline
def _project(width: int, lanes: int, size: int, h: Pointer, x: Pointer) -> Vector:
    """hᵀx"""
    keep_small()
    if lanes == 1:
        return splat(dot(width, size, h, x), lanes)
    even, odd = h[0] * load(x, 0, lanes), h[1] * load(x, lanes, lanes)
    for i in range(2, size, 2):
        even, odd = even + h[i] * load(x, i * lanes, lanes), odd + h[i + 1] * load(x, (i + 1) * lanes, lanes)
    return even + odd


@inline
def _push(width: int, lanes: int, size: int, x: Pointer, amounts: Vector, direction: Pointer) -> None:
    """x += amounts direction"""
    keep_small()
    if lanes == 1:
        add(width, x, total(amounts), direction, size)
    else:
        for i in range(size):
            put(lanes, x, i * lanes, 1.0, direction[i] * amounts)


@inline
def _apply(width: int, lanes: int, size: int, out: Pointer, sign: float, M: Pointer, Mt: Pointer, x: Pointer) -> None:
    """out += sign M x"""
    keep_small()
    if lanes == 1:
        combine(width, size, out, sign, x, Mt)
    elif width == WIDEST:
        for i in range(0, size, WIDEST):
            band(width, size, after(out, i * lanes), sign, after(M, i * size), size, x, lanes, lanes)
    else:
        for i in range(size):
            put(lanes, out, i * lanes, sign, _project(width, lanes, size, after(M, i * size), x))


@inline
def _write(lanes: int, job: Job, table: Pointer, stride: int, t: int, x: Pointer, count: int) -> None:
    """Each sequence's part of `x`, to its row `t` of a table."""
    keep_small()
    for i in range(count):
        for lane in range(lanes):
            table[(job.firsts[lane] + t) * stride + i] = x[i * lanes + lane]
