"""The mean recursions, for a few sequences with the same gaps at once. `firsts` holds their first rows."""

import math

from undertow.compiled.jit import inline, subroutine
from undertow.compiled.pointers import Pointer, after
from undertow.gaussian.kernels import vague
from undertow.gaussian.kernels.algebra import add, copy, dot, multiply, padded
from undertow.gaussian.kernels.layout import (
    COLUMN,
    COUNT,
    FILTER,
    LEARN,
    LOG_SCALE,
    MEMBERS,
    SCALARS,
    SLACK,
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


@subroutine
def filter_means(width: int, job: Job, span: Span, firsts: Pointer, members: int, terms: Pointer) -> int:
    """Add each member's log-likelihood to `terms`. Returns a row that is impossible, or -1."""
    size, n, p = padded(width, job.size), job.states, job.outputs
    raw, impossible, constant = after(job.errors, span.rows * members * p), -1, 0.0
    for t in range(span.rows):
        entry, number = entry_at(job, t), move_number(job, span, t)
        means = after(job.filtered, (t + 1) * members * size)
        Ft = use_move(width, job, number)[1]
        multiply(width, size, means, 0.0, after(job.filtered, t * members * size), Ft, members)
        for member in range(members):
            m = after(means, member * size)
            add(width, m, 1.0, after(Ft, 2 * size * size), size)
            for k in range(job.inputs):
                drive = job.drives[(firsts[member] + t) * job.inputs + k]
                for i in range(n):
                    m[i] += drive * move_at(job, number)[(2 * n + 1 + k) * n + i]
        sensors, length = sensors_at(job, span.first + t)
        constant += entry[size * size + LOG_SCALE]
        for j in range(int(entry[size * size + COUNT])):
            h, K, scalars = cell_at(job, size, entry, j)
            column, weight, slack = int(scalars[COLUMN]), scalars[WEIGHT], scalars[SLACK]
            offsets = after(sensors, column * length + n + p)
            for member in range(members):
                m, row = after(means, member * size), firsts[member] + t
                y = job.values[row * p + column] - offsets[0]
                for k in range(job.inputs):
                    y -= offsets[1 + k] * job.drives[row * job.inputs + k]
                if job.correlated:
                    raw[member * p + j], y = y, 0.0
                    for k in range(j + 1):
                        y += scalars[SCALARS + k] * raw[member * p + k]
                error = job.errors[(t * p + j) * members + member] = y - dot(width, size, h, m)
                add(width, m, error, K, size)
                terms[member] -= 0.5 * weight * error * error
                if slack and abs(error) > slack + _rounding(n, h, m, job.values[row * p + column]):
                    terms[member], impossible = -math.inf, row if impossible < 0 else impossible
        if job.goal == FILTER:
            _write(job, size, means, firsts, members, t)
    last = after(job.filtered, span.rows * members * size)
    for member in range(members):
        terms[member] += constant
        for i in range(n):  # an overflow, even on rows with no data, makes this NaN
            terms[member] += 0.0 * last[member * size + i] + 0.0 * entry_at(job, span.rows - 1)[i * size + i]
    return impossible


@subroutine
def _rounding(n: int, h: Pointer, m: Pointer, value: float) -> float:
    terms = abs(value)
    for i in range(n):
        terms += abs(h[i] * m[i])
    return 1e-11 * terms


@subroutine
def smooth_means(width: int, job: Job, span: Span, firsts: Pointer, members: int, vague_rows: int) -> None:
    """Take r from the end of the span to its start. Learning also gets r and u for each row."""
    size, n, p = padded(width, job.size), job.states, job.outputs
    r = after(job.future, 4 * size * size)
    rho, moved = after(r, MEMBERS * size), after(r, 2 * MEMBERS * size)
    for t in range(span.rows - 1, -2, -1):
        entry, means = entry_at(job, t), after(job.filtered, (t + 1) * members * size)
        multiply(width, size, means, 1.0, r, entry, members)
        if t < vague_rows and vague_rows:
            multiply(width, size, means, 1.0, rho, vague.directions(job, t), members)
        if t < 0:
            copy(width, moved, means, size)  # the mean on the row before, for a sequence cut into blocks
            break
        _write(job, size, means, firsts, members, t)
        for member in range(members if job.goal == LEARN else 0):
            for column in range(p):
                job.scores[(firsts[member] + t) * (n + p) + n + column] = 0.0
        for j in range(int(entry[size * size + COUNT]) - 1, -1, -1):
            h, K, scalars = cell_at(job, size, entry, j)
            for member in range(members):
                own, error = after(r, member * size), job.errors[(t * p + j) * members + member]
                if t < vague_rows:
                    _restore(width, job, t, j, error, own, after(rho, member * size))
                u = scalars[WEIGHT] * error - dot(width, size, K, own)
                add(width, own, u, h, size)
                if job.goal == LEARN:
                    out = after(job.scores, (firsts[member] + t) * (n + p) + n)
                    out[int(scalars[COLUMN])] += u
                    for k in range(j if job.correlated else 0):
                        out[int(cell_at(job, size, entry, k)[2][COLUMN])] += u * scalars[SCALARS + k]
        for member in range(members if job.goal == LEARN else 0):
            for i in range(n):
                job.scores[(firsts[member] + t) * (n + p) + i] = r[member * size + i]
        multiply(width, size, moved, 0.0, r, use_move(width, job, move_number(job, span, t))[0], members)
        copy(width, r, moved, members * size)


@inline
def _restore(width: int, job: Job, t: int, j: int, error: float, r: Pointer, rho: Pointer) -> None:
    mirror, g, scalars = vague.elimination(job, t, j)
    if scalars[vague.PIVOT] >= 0:
        rho[int(scalars[vague.PIVOT])] = scalars[vague.SHARE] * error + dot(width, job.size, g, r)
        one = job.size // job.size
        vague.reflect(job.size, mirror, rho, one, one, 0.0)


@inline
def _write(job: Job, size: int, means: Pointer, firsts: Pointer, members: int, t: int) -> None:
    for member in range(members):
        out = after(job.means, (firsts[member] + t) * job.states)
        for i in range(size):
            if i < job.states:
                out[i] = means[member * size + i]
