"""The covariance recursions, forwards and backwards. They stop working once they have converged."""

import math
from collections.abc import Callable

from undertow.compiled.jit import inline, kernel_family, subroutine
from undertow.compiled.memory import Pointer, after
from undertow.compiled.simd import keep_small, load, store
from undertow.gaussian.kernels import gaps, moments, vague
from undertow.gaussian.kernels.algebra import (
    WIDEST,
    add,
    add_outer,
    band,
    clear,
    combine,
    copy,
    dot,
    multiply,
    multiply_symmetric,
    padded,
    subtract_outers,
)
from undertow.gaussian.kernels.layout import (
    COLUMN,
    COUNT,
    FILTER,
    IS_SHARP,
    LEARN,
    LOG_SCALE,
    SCALARS,
    SLACK,
    WEIGHT,
    Job,
    Span,
    cell_at,
    entry_at,
    move_number,
    sensors_at,
    use_move,
)

SETTLED = 5e-14  # a relative change that counts as none
ROUNDING = 1e-13  # a variance this far below the terms that it came from is zero
BATCHED = 8  # the size above which cells are taken in batches
SHARP = 1e-4  # a sensor with this share of the error's variance makes P - K f Kᵀ cancel


@kernel_family
def filter_covariances(width: int) -> Callable[..., float]:
    def filter_covariances(job: Job, span: Span) -> float:
        """Fill the table from entry 0. Returns the rows before a vague part joins P, or -1 if there is none."""
        size, n = padded(width, job.size), job.states
        area = size * size
        half, predicted, earlier = job.spare, after(job.spare, area), after(job.spare, 2 * area)
        job.entries[0] = 0
        vague_rows, steady = 0 if job.vague[area + size] else -1, False
        for t in range(span.rows):
            last = entry_at(job, t - 1)
            is_vague = t == vague_rows
            again = t > max(vague_rows, span.opening) and _repeats(job, span.first + t)
            steady = steady and again
            if not steady:
                predicted, earlier = earlier, predicted
                F, Ft = use_move(width, job, move_number(job, span, t))
                multiply(width, size, half, 0.0, last, Ft, size)
                copy(width, predicted, after(Ft, area), area)
                multiply_symmetric(width, size, predicted, 1.0, F, half)
                is_vague = is_vague and vague.predict(width, job, t, predicted)
                vague_rows += is_vague
                steady = again and _settled(n, size, predicted, earlier)
            job.entries[t + 1] = job.entries[t] + (not steady)
            entry = entry_at(job, t)
            if not steady:
                copy(width, entry, predicted, area)
                _read_sensors(width, job, entry, span.first + t)
                _update(width, job, entry, predicted, t if is_vague else -1)
            if job.goal == FILTER:
                shown = after(job.spare, 5 * area)
                if not steady:
                    copy(width, shown, entry, area)
                    if is_vague:
                        vague.add_unknown(width, job, t, shown)
                    _tidy(width, job, shown)
                _write(job, size, shown, span.first + t)
        return float(vague_rows)

    return filter_covariances


@inline
def _repeats(job: Job, row: int) -> bool:
    """Whether a row has the same matrices and the same gaps as the one before."""
    keep_small()
    same = not (job.move_stride or job.sensor_stride) or job.which[row] == job.which[row - 1]
    for at in range(row * job.outputs, (row + 1) * job.outputs):
        same &= math.isnan(job.values[at]) == math.isnan(job.values[at - job.outputs])
    return same


@subroutine
def _settled(n: int, size: int, new: Pointer, old: Pointer) -> bool:
    keep_small()
    for i in range(n):
        if not abs(new[i * size + i] - old[i * size + i]) <= SETTLED * abs(new[i * size + i]):
            return False
    for i in range(n):
        sd = SETTLED * math.sqrt(abs(new[i * size + i]))
        for j in range(i):
            if abs(new[i * size + j] - old[i * size + j]) > sd * math.sqrt(abs(new[j * size + j])):
                return False
    return True


@inline
def _read_sensors(width: int, job: Job, entry: Pointer, row: int) -> None:
    """Give each observed cell its h and, for now in place of its weight, the variance of its noise."""
    keep_small()
    size, n, count = padded(width, job.size), job.states, 0
    sensors, length = sensors_at(job, row)
    for column in range(job.outputs):
        h, _, scalars = cell_at(job, size, entry, count)
        clear(width, h, size)
        for i in range(n):
            h[i] = sensors[column * length + i]
        scalars[COLUMN], scalars[WEIGHT] = column, sensors[column * length + n + column]
        count += not math.isnan(job.values[row * job.outputs + column])
    entry[size * size + COUNT] = count
    if job.correlated:
        _whiten(job, entry, after(sensors, n), length)


@subroutine
def _whiten(job: Job, entry: Pointer, noise: Pointer, length: int) -> None:
    """Take from each cell what the noise of those before it predicts, which leaves them independent."""
    keep_small()
    covariances = job.errors  # free until the means are filtered
    for j in range(int(entry[job.size * job.size + COUNT])):
        h, _, scalars = cell_at(job, job.size, entry, j)
        weights, variance = after(scalars, SCALARS), scalars[WEIGHT]
        for k in range(j):
            other_h, _, other = cell_at(job, job.size, entry, k)
            covariances[k], weights[k] = noise[int(scalars[COLUMN]) * length + int(other[COLUMN])], 0.0
            if other[WEIGHT] > 0:
                slope = 0.0
                for i in range(k + 1):
                    slope += other[SCALARS + i] * covariances[i]
                slope /= other[WEIGHT]
                variance -= slope * slope * other[WEIGHT]
                for i in range(k + 1):
                    weights[i] -= slope * other[SCALARS + i]
                vague.subtract(h, slope, other_h, job.states, ROUNDING)
        weights[j], scalars[WEIGHT] = 1.0, variance if variance > ROUNDING * scalars[WEIGHT] else 0.0


@inline
def _update(width: int, job: Job, P: Pointer, predicted: Pointer, vague_row: int) -> None:
    """Condition an entry's P on each of its cells. Within a batch, P waits, and each M = P h is corrected."""
    size = padded(width, job.size)
    batch, count, product, logs = after(job.spare, 3 * size * size), int(P[size * size + COUNT]), 1.0, 0.0
    begin, end, sharp = 0, 0, False
    for j in range(count):
        h, K, scalars = cell_at(job, size, P, j)
        noise, slack = scalars[WEIGHT], 0.0
        if j == end or width < WIDEST:
            begin, end = j, j + _batch(width, size, count - j, vague_row >= 0 or noise == 0)
            _project(width, job, batch, h, P, end - begin)
        M = after(batch, (j - begin) * size)
        for k in range(begin, j):
            add(width, M, -dot(width, size, h, cell_at(job, size, P, k)[1]), after(batch, (k - begin) * size), size)
        f = max(dot(width, size, h, M), 0.0) + noise
        if noise == 0:
            slack = _slack(job.states, size, h, P, predicted, f)
        elif sharp:  # after a precise sensor, f may be mere rounding, which would make the gain wild
            f = max(f, 1e-2 * _slack(job.states, size, h, P, P, f) ** 2)
        scalars[WEIGHT] = weight = 0.0 if slack else 1 / f
        for i in range(0, size, width):
            store(K, i, weight * load(M, i, width))
        scalars[IS_SHARP] = sharp = noise < SHARP * f
        if j + 1 == end or sharp:
            end, gains = j + 1, cell_at(job, size, P, begin)[1]
            subtract_outers(width, size, P, batch, size, gains, job.cell_size, end - begin)
        if sharp:
            _sharpen(width, size, P, predicted, h, K, M, noise)
        whole = vague.update(width, job, vague_row, j, 0.0 if slack else f, noise == 0) if vague_row >= 0 else 0.0
        if whole:
            f, slack = whole, 0.0
        scalars[SLACK] = slack
        if not slack:
            if not 1e-100 < product < 1e100 or not 1e-200 < f < 1e200:
                product, logs = 1.0, logs + math.log(product)
            product *= math.tau * f
    P[size * size + LOG_SCALE] = -0.5 * (logs + math.log(product))


@inline
def _batch(width: int, size: int, left: int, delicate: bool) -> int:
    """How many cells to take together. A large matrix is then read once for eight of them."""
    return min(left, WIDEST) if width == WIDEST and size > BATCHED and left > 3 and not delicate else 1


@inline
def _project(width: int, job: Job, out: Pointer, vectors: Pointer, matrix: Pointer, count: int) -> None:
    """The product of a symmetric matrix with one vector of each cell in a batch."""
    if width == WIDEST and count > 1:
        band(width, job.size, out, 0.0, vectors, job.cell_size, matrix, job.size, job.size)
    else:
        combine(width, job.size, out, 0.0, vectors, matrix)


@subroutine
def _slack(n: int, size: int, h: Pointer, P: Pointer, predicted: Pointer, f: float) -> float:
    """0, unless a noiseless cell is certain already: then how far rounding may take it from its value."""
    keep_small()
    sd = 0.0
    for i in range(n):
        sd += abs(h[i]) * math.sqrt(max(P[i * size + i], predicted[i * size + i], 0.0))
    return math.sqrt(ROUNDING) * sd + 1e-300 if f <= ROUNDING * sd * sd else 0.0


@subroutine
def _sharpen(
    width: int, size: int, P: Pointer, predicted: Pointer, h: Pointer, K: Pointer, M: Pointer, noise: float
) -> None:
    """Complete Joseph's form, which restores the digits that a precise sensor cancels."""
    keep_small()
    residual = after(M, size)
    combine(width, size, residual, 0.0, h, P)
    add(width, residual, -noise, K, size)
    add_outer(width, size, P, -1.0, K, residual)
    for i in range(size if noise == 0 else 0):
        if P[i * size + i] <= ROUNDING * predicted[i * size + i] * (K[i] != 0):
            for j in range(size):
                P[i * size + j] = P[j * size + i] = 0.0


@kernel_family
def smooth_covariances(width: int) -> Callable[..., float]:
    def smooth_covariances(job: Job, span: Span, vague_rows: int, members: int) -> float:
        """Take N from the end of the span to its start, and write the covariances or their sums."""
        size = padded(width, job.size)
        area, N = size * size, job.future
        Z, V, later = job.spare, after(job.spare, area), after(job.spare, 2 * area)
        t, G = span.rows - 1, vague.hindsight(job)[0]
        if span.closing:
            gaps.earlier(job)[0] = gaps.NONE
        if span.closing and vague_rows == span.rows:
            vague.part(width, job, t)
        while t >= 0:
            P, run = entry_at(job, t), 1
            if t + 1 < span.rows and job.entries[t] == job.entries[t + 2] and _settled(job.states, size, N, later):
                while job.entries[t - run] == job.entries[t]:
                    run += 1
            if job.entries[t] == job.entries[t + 1]:
                copy(width, later, N, area)
            multiply(width, size, Z, 0.0, N, P, size)
            cancels = gaps.earlier(job)[0] >= 0
            copy(width, V, gaps.earlier(job) if cancels else P, area)
            if not cancels:
                multiply_symmetric(width, size, V, -1.0, P, Z)
            number = move_number(job, span, t)
            F, Ft = use_move(width, job, number)
            gaps.earlier(job)[0] = gaps.NONE
            if number and t != vague_rows:  # V is given δ, but not on the row where δ has joined P
                gaps.prepare(width, job, entry_at(job, t - run), V)
            if t < vague_rows:
                B = vague.effects(width, job, t, G)
                vague.add_crossed(width, job, V, 1.0, B, B)
            if job.goal == LEARN:
                moments.add_row(width, job, P, Z, V, run * members, members if t == span.rows - 1 else 0)
            else:
                if t < vague_rows:
                    vague.add_unresolved(width, job, t, V)
                _tidy(width, job, V)
                for row in range(span.first + t - run + 1, span.first + t + 1):
                    _write(job, size, V, row)
            if t < vague_rows:
                moments.restore_row(width, job, t, members)
            _step_back(width, job, P, V)
            if t == vague_rows:
                vague.part(width, job, t)
            multiply(width, size, Z, 0.0, N, F, size)
            if t <= vague_rows:
                multiply(width, size, V, 0.0, G, F, size)
            if job.goal == LEARN:
                moments.add_move(width, job, number, t, t <= vague_rows, Z, V, run * members)
            if t <= vague_rows:
                copy(width, G, V, area)
            multiply_symmetric(width, size, N, 0.0, Ft, Z)
            t -= run
        return 0.0

    return smooth_covariances


@inline
def _step_back(width: int, job: Job, entry: Pointer, batch: Pointer) -> None:
    """Take N back through a row's cells. Each takes away h wᵀ + w hᵀ, where w = N K - (weight + Kᵀ N K) h / 2."""
    size, N = padded(width, job.size), job.future
    end = int(entry[size * size + COUNT])
    while end > 0:
        count = _batch(width, size, end, cell_at(job, size, entry, end - 1)[2][IS_SHARP] > 0)
        begin = end - count
        sensors, gains, scalars = cell_at(job, size, entry, begin)
        _project(width, job, batch, gains, N, count)
        end = begin
        if count == 1 and scalars[IS_SHARP]:  # one side at a time, as in `_sharpen`
            add_outer(width, size, N, -1.0, batch, sensors)
            combine(width, size, batch, 0.0, gains, N)
            add(width, batch, -scalars[WEIGHT], sensors, size)
            add_outer(width, size, N, -1.0, sensors, batch)
            continue
        for j in range(count - 1, -1, -1):
            h, K, scalars = cell_at(job, size, entry, begin + j)
            w = after(batch, j * size)
            for k in range(j + 1, count):
                later_h, later_w = after(sensors, k * job.cell_size), after(batch, k * size)
                add(width, w, -dot(width, size, K, later_h), later_w, size)
                add(width, w, -dot(width, size, K, later_w), later_h, size)
            add(width, w, -0.5 * (scalars[WEIGHT] + dot(width, size, K, w)), h, size)
        subtract_outers(width, size, N, sensors, job.cell_size, batch, size, count)
        subtract_outers(width, size, N, batch, size, sensors, job.cell_size, count)


@inline
def _tidy(width: int, job: Job, V: Pointer) -> None:
    """Make a covariance fit to be shown: exactly symmetric, and zero where rounding took it below."""
    keep_small()
    size = padded(width, job.size)
    if job.goal == FILTER:
        for i in range(job.states):
            for j in range(i):
                V[j * size + i] = V[i * size + j]
    for i in range(job.states):
        if V[i * size + i] <= 0:
            for j in range(job.states):
                V[i * size + j] = V[j * size + i] = 0.0


@inline
def _write(job: Job, size: int, V: Pointer, row: int) -> None:
    n, out = job.states, after(job.spreads, row * job.spread_size)
    if job.spread_size == size * size:
        for at in range(size * size):
            out[at] = V[at]
    elif job.spread_size == n * n:
        for i in range(n):
            for j in range(n):
                out[i * n + j] = V[i * size + j]
    else:
        for i in range(job.spread_size):
            out[i] = V[i * size + i]
