"""A start that is diffuse, or so wide that it would swamp the other variances.

The state is m + Aᵀδ + N(0, P), where δ has a unit or an infinite variance, so the large part never meets the
small. A cell that sees δ reflects it so as to see one entry alone, and that row of A goes. In the infinite case
this is the exact diffuse filter of Koopman and Durbin, in square-root form.

Going back, δ has the mean ρ and the covariance C, and -G P is its covariance with the rest. The rows of U span
what no cell resolves.
"""

import math

from undertow.compiled.jit import inline, subroutine
from undertow.compiled.pointers import Pointer, after, keep_small
from undertow.gaussian.kernels.algebra import add, add_outer, clear, combine, copy, dot, multiply
from undertow.gaussian.kernels.layout import DIFFUSE, KNOWN, SCALARS, WEIGHT, Job, cell_at, entry_at

CANCELLED = 1e-10  # a sum this far below its terms is zero; the rank of A rests on such zeros
PIVOT, SHARE, VARIANCE = range(
    3
)  # of a cell: its entry of δ or -1, that entry's gain, and what is left unknown


@inline
def directions(job: Job, t: int) -> Pointer:
    """A, after row `t`."""
    return after(job.vague, (t + 1) * job.vague_size)


@inline
def elimination(job: Job, t: int, j: int) -> tuple[Pointer, Pointer, Pointer]:
    """A cell's mirror, the covariance of its entry of δ with the state, and its scalars."""
    mirror = after(directions(job, t), job.size * job.size + j * (2 * job.size + SCALARS))
    return mirror, after(mirror, job.size), after(mirror, 2 * job.size)


@inline
def hindsight(job: Job) -> tuple[Pointer, Pointer, Pointer]:
    """G, C and U."""
    area = job.size * job.size
    return after(job.future, area), after(job.future, 2 * area), after(job.future, 3 * area)


@inline
def difference(a: float, b: float, tolerance: float) -> float:
    return a - b if abs(a - b) > tolerance * abs(a) else 0.0


@inline
def remains(width: int, job: Job, t: int) -> bool:
    """Whether any of δ is left before row `t`."""
    keep_small()
    A, found = directions(job, t - 1), False
    for at in range(0 if job.start == KNOWN else job.size * job.size):
        found |= A[at] != 0
    return found


@subroutine
def _exact_product(size: int, out: Pointer, left: Pointer, right: Pointer, terms: Pointer) -> None:
    """out = left right, with zeros where the terms cancel."""
    for i in range(size):
        row = after(out, i * size)
        for j in range(size):
            row[j] = terms[j] = 0.0
        for k in range(size):
            factor = left[i * size + k]
            if factor != 0:
                for j in range(size):
                    row[j] += factor * right[k * size + j]
                    terms[j] += abs(factor * right[k * size + j])
        for j in range(size):
            row[j] = row[j] if abs(row[j]) > CANCELLED * terms[j] + 1e-150 else 0.0


@subroutine
def reflect(size: int, mirror: Pointer, x: Pointer, stride: int, count: int, tolerance: float) -> None:
    """Reflect `count` vectors: the rows of a matrix if `stride` is 1, or its columns if that is `size`."""
    keep_small()
    for number in range(count):
        vector, along = after(x, number * (size + 1 - stride)), 0.0
        for k in range(size):
            along += mirror[k] * vector[k * stride]
        for k in range(size if along != 0 else 0):
            vector[k * stride] = difference(vector[k * stride], along * mirror[k], tolerance)


@inline
def add_crossed(width: int, size: int, out: Pointer, left: Pointer, right: Pointer) -> None:
    """out += leftᵀ right"""
    keep_small()
    for k in range(size):
        if dot(width, size, after(right, k * size), after(right, k * size)) != 0:
            add_outer(width, size, out, 1.0, after(left, k * size), after(right, k * size))


@inline
def predict(width: int, job: Job, t: int) -> None:
    Ft = after(job.move, job.size * job.size)
    _exact_product(job.size, directions(job, t), directions(job, t - 1), Ft, job.spare)


@subroutine
def eliminate(width: int, job: Job, t: int, j: int, M: Pointer, f: float) -> float:
    """Update on a cell if it sees δ, given M = P h and f without δ. Returns its whole variance, or else 0."""
    keep_small()
    size, A, P, a = job.size, directions(job, t), entry_at(job, t), after(M, job.size)
    h, K, cell = cell_at(job, size, P, j)
    z, g, scalars = elimination(job, t, j)
    pivot = 0
    for k in range(size):
        value = terms = 0.0
        for i in range(size):
            value += A[k * size + i] * h[i]
            terms += abs(A[k * size + i] * h[i])
        z[k] = value if abs(value) > CANCELLED * terms else 0.0
        pivot = k if abs(z[k]) > abs(z[pivot]) else pivot
    seen = dot(width, size, z, z)
    scalars[PIVOT] = pivot if seen > 0 else -1
    if not seen > 0:
        return 0.0
    cell[WEIGHT] = weight = 0.0 if job.start == DIFFUSE else 1 / (seen + f)
    share = 1.0 if job.start == DIFFUSE else seen * weight
    combine(width, size, a, 0.0, z, A)
    for i in range(size):
        a[i] /= seen
        K[i], g[i] = share * a[i] + weight * M[i], share * (f * a[i] - M[i])
    add_outer(width, size, P, 1.0, a, g)
    add_outer(width, size, P, -1.0, M, K)
    length = math.copysign(math.sqrt(seen), z[pivot])
    scalars[SHARE], scalars[VARIANCE] = -share / length, share * f / seen
    z[pivot] += length
    norm = math.sqrt(length * z[pivot])
    for i in range(size):
        z[i], g[i] = z[i] / norm, -g[i] / length
    reflect(size, z, A, size, size, CANCELLED)
    clear(width, after(A, pivot * size), size)
    return seen if job.start == DIFFUSE else seen + f


@subroutine
def restore(width: int, job: Job, t: int, j: int) -> None:
    """Take G, C and U back through a cell, before N is."""
    keep_small()
    size = job.size
    h, K, _ = cell_at(job, size, entry_at(job, t), j)
    mirror, g, scalars = elimination(job, t, j)
    G, C, U = hindsight(job)
    pivot = int(scalars[PIVOT])
    if pivot >= 0:
        combine(width, size, after(G, pivot * size), 0.0, g, job.future)
        for k in range(size):
            C[k * size + pivot] = C[pivot * size + k] = -dot(width, size, after(G, k * size), g)
            U[k * size + pivot] = 0.0
        C[pivot * size + pivot] += scalars[VARIANCE]
    for k in range(size):
        row = after(G, k * size)
        add(width, row, (scalars[SHARE] if k == pivot else 0.0) - dot(width, size, row, K), h, size)
    if pivot >= 0:
        for matrix, stride in ((G, size), (C, size), (C, size // size), (U, size // size)):
            reflect(size, mirror, matrix, stride, size, 1e-15)


@inline
def step_back(width: int, job: Job, F: Pointer) -> None:
    G = hindsight(job)[0]
    multiply(width, job.size, job.spare, 0.0, G, F, job.size)
    copy(width, G, job.spare, job.size * job.size)


@subroutine
def add_known(width: int, job: Job, t: int, Z: Pointer, V: Pointer) -> None:
    """Add δ's terms to Z = N P and to V, so that V - P Z is the smoothed covariance."""
    keep_small()
    size, A, half = job.size, directions(job, t), after(job.spare, 3 * job.size * job.size)
    G, C, _ = hindsight(job)
    add_crossed(width, size, Z, G, A)
    multiply(width, size, half, 0.0, C, A, size)
    multiply(width, size, half, -1.0, G, entry_at(job, t), size)
    add_crossed(width, size, V, A, half)


@inline
def add_unresolved(width: int, job: Job, t: int, V: Pointer) -> None:
    rest = after(job.spare, 3 * job.size * job.size)
    _exact_product(job.size, rest, hindsight(job)[2], directions(job, t), after(rest, job.size * job.size))
    add_unknown(width, job, V, rest)


@subroutine
def add_unknown(width: int, job: Job, V: Pointer, A: Pointer) -> None:
    """Add the variance of Aᵀδ before any data."""
    keep_small()
    size = job.size
    extra = after(job.spare, 4 * size * size)
    clear(width, extra, size * size)
    add_crossed(width, size, extra, A, A)
    for i in range(job.states):
        for j in range(job.states):
            term = extra[i * size + j]
            if job.start != DIFFUSE:
                V[i * size + j] += term
            elif term * term > CANCELLED**2 * extra[i * size + i] * extra[j * size + j]:
                V[i * size + j] = math.copysign(math.inf, term)
