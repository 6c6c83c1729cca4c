"""A start that is diffuse, or so wide that it would swamp the other variances.

The state is m + Aᵀδ + N(0, P), where each entry of δ has a unit or an infinite variance. P, K and N are those
given δ (de Jong 1991), so the large part never meets the small, and it stays in square-root form: the first
rows of a slow cycle leave variances that no covariance matrix could hold. A cell reflects δ so as to see one
entry, and rescales that entry to a unit variance. Once AᵀA is no longer large, it joins P.

Going back, δ is ρ + Lᵀξ for a standard normal ξ, and r gains Gᵀξ. The rows of U span what no cell resolves.
"""

import math

from undertow.compiled.jit import inline, subroutine
from undertow.compiled.memory import Pointer, after
from undertow.compiled.simd import keep_small
from undertow.gaussian.kernels.algebra import add, clear, combine, copy, dot, multiply, padded, transpose
from undertow.gaussian.kernels.layout import SCALARS, Job, cell_at, entry_at, spare

# A sum this far below its terms is zero: in what a cell sees of an infinite variance, in other sums on which a
# rank depends, and elsewhere. The first leaves sds as large as its reciprocal, so it takes half of the digits.
UNSEEN, LOST, CANCELLED = 1e-8, 1e-11, 4e-15
JOINS = 100.0  # the most that δ may add to a variance of P when it joins it
# Of a cell: its entry of δ, or -1; what its error adds to that; its whole weight; what that entry adds to u.
PIVOT, SHARE, WHOLE, PULL = range(4)


@inline
def directions(job: Job, t: int) -> Pointer:
    """A after row `t`, and then 1 for each entry of δ that is infinite."""
    return after(job.vague, (t + 1) * job.vague_size)


@inline
def elimination(job: Job, t: int, j: int) -> tuple[Pointer, Pointer, Pointer, Pointer]:
    """A cell's mirror, its gain by way of δ, its entry of δ in terms of the new ones, and its scalars."""
    size = job.size
    mirror = after(directions(job, t), size * size + size + SCALARS + j * (3 * size + SCALARS))
    return mirror, after(mirror, size), after(mirror, 2 * size), after(mirror, 3 * size)


@inline
def hindsight(job: Job) -> tuple[Pointer, Pointer, Pointer]:
    """G, L and U."""
    area = job.size * job.size
    return after(job.future, area), after(job.future, 2 * area), after(job.future, 3 * area)


@subroutine
def subtract(out: Pointer, factor: float, source: Pointer, count: int, tolerance: float) -> None:
    """out -= factor source, with zeros where the two cancel."""
    for i in range(count):
        rest = out[i] - factor * source[i]
        out[i] = rest if abs(rest) > tolerance * abs(out[i]) else 0.0


@subroutine
def _exact_product(width: int, job: Job, out: Pointer, left: Pointer, right: Pointer, infinite: Pointer) -> None:
    """out = left right, with zeros where the terms cancel."""
    size, a, b, terms = padded(width, job.size), spare(job, 6), spare(job, 7), spare(job, 8)
    for at in range(size * size):
        a[at], b[at] = abs(left[at]), abs(right[at])
    multiply(width, size, terms, 0.0, a, b, size)
    multiply(width, size, out, 0.0, left, right, size)
    for k in range(size):
        tolerance = LOST if infinite[k] else CANCELLED
        for at in range(k * size, (k + 1) * size):
            out[at] = 0.0 if abs(out[at]) <= tolerance * terms[at] else out[at]


@subroutine
def add_crossed(width: int, job: Job, out: Pointer, sign: float, left: Pointer, right: Pointer) -> None:
    """out += sign leftᵀ right"""
    transpose(width, job.size, spare(job, 6), left)
    multiply(width, job.size, out, sign, spare(job, 6), right, job.size)


@subroutine
def predict(width: int, job: Job, t: int, P: Pointer) -> bool:
    """Move A into row `t`. Returns False if it has joined P."""
    keep_small()
    size, A, before = padded(width, job.size), directions(job, t), directions(job, t - 1)
    _exact_product(width, job, A, before, after(job.move, size * size), after(before, size * size))
    copy(width, after(A, size * size), after(before, size * size), size + SCALARS)
    for i in range(job.states):
        variance = 0.0
        for k in range(job.states):
            variance += math.inf if A[size * size + k] and A[k * size + i] else A[k * size + i] ** 2
        if variance > JOINS * P[i * size + i]:
            return True
    add_crossed(width, job, P, 1.0, A, A)
    return False


@subroutine
def update(width: int, job: Job, t: int, j: int, f: float, noiseless: bool) -> float:
    """Update δ on a cell of variance `f` given δ. Returns its whole variance, or 0 if it does not see δ."""
    keep_small()
    size, A, z = padded(width, job.size), directions(job, t), spare(job, 6)
    h, K, _ = cell_at(job, size, entry_at(job, t), j)
    mirror, gain, old, scalars = elimination(job, t, j)
    infinite, diffuse, pivot, largest = after(A, size * size), False, 0, 0.0
    for k in range(size):
        z[k], terms = dot(width, size, after(A, k * size), h), 0.0
        for i in range(job.states):
            terms += abs(A[k * size + i] * h[i])
        z[k] = z[k] if abs(z[k]) > (UNSEEN if infinite[k] or not f else CANCELLED) * terms else 0.0
        diffuse |= z[k] != 0 and infinite[k] > 0
        largest = largest if infinite[k] or f else max(largest, terms)
    for k in range(size):  # a noiseless cell would take a whole row of rounding errors for news
        z[k] = z[k] if infinite[k] or abs(z[k]) > LOST * largest else 0.0
        mirror[k] = 0.0 if diffuse and not infinite[k] else z[k]
        pivot = k if abs(mirror[k]) > abs(mirror[pivot]) else pivot
    seen = dot(width, size, mirror, mirror)
    scalars[PIVOT] = pivot if seen > 0 else -1
    if not seen > 0:
        return 0.0
    whole, loading = seen if diffuse else seen + f, -math.copysign(math.sqrt(seen), z[pivot])
    share, scale, row = loading / whole, math.sqrt(f / whole), after(A, pivot * size)
    least = LOST if noiseless else CANCELLED  # a sum this far below its terms is zero
    mirror[pivot] -= loading
    norm = 1 / math.sqrt(-loading * mirror[pivot])
    for k in range(size):
        mirror[k], old[k] = norm * mirror[k], -share * z[k] if diffuse and not infinite[k] else 0.0
    combine(width, size, gain, 0.0, mirror, A)
    for k in range(size):
        subtract(after(A, k * size), mirror[k], gain, size if mirror[k] else 0, LOST if infinite[k] else least)
    for k in range(size if diffuse else 0):
        subtract(after(A, k * size), -old[k], row, size, least)
    subtract(row, loading, K, size, least)
    for i in range(size):
        gain[i], row[i] = share * row[i], scale * row[i]
    old[pivot], infinite[pivot] = scale, 0.0
    for k in range(size if noiseless and not diffuse else 0):  # what is left of a state that the cell settles
        for i in range(0 if infinite[k] else size):
            A[k * size + i] *= abs(A[k * size + i]) > LOST * abs(gain[i] * loading)
    scalars[SHARE], scalars[WHOLE] = share, 0.0 if diffuse else 1 / whole
    scalars[PULL] = -loading * scale / f if f else 0.0
    return whole


@subroutine
def add_unknown(width: int, job: Job, t: int, V: Pointer) -> None:
    """Add δ's part to a filtered covariance."""
    keep_small()
    size, A, finite, rest = job.size, directions(job, t), spare(job, 3), spare(job, 4)
    for k in range(size):
        for at in range(k * size, (k + 1) * size):
            finite[at], rest[at] = (0.0, A[at]) if A[size * size + k] else (A[at], 0.0)
    add_crossed(width, job, V, 1.0, finite, finite)
    _add_infinite(width, job, V, rest)


@subroutine
def _add_infinite(width: int, job: Job, V: Pointer, A: Pointer) -> None:
    keep_small()
    size, square = job.size, spare(job, 7)
    add_crossed(width, job, square, 0.0, A, A)
    for i in range(job.states):
        for j in range(job.states if square[i * size + i] else 0):
            term = square[i * size + j]
            if term * term > LOST**2 * square[i * size + i] * square[j * size + j]:
                V[i * size + j] = math.copysign(math.inf, term)


@subroutine
def part(width: int, job: Job, t: int) -> None:
    """Take δ out of N where it joined P, or at the end: L is the Cholesky factor of I - A N Aᵀ."""
    keep_small()
    size, A = job.size, directions(job, t)
    G, L, U = hindsight(job)
    clear(width, L, 2 * size * size)
    multiply(width, size, G, 0.0, A, job.future, size)
    for k in range(size):
        for i in range(k, size):
            L[k * size + i] = (i == k) - dot(width, size, after(G, k * size), after(A, i * size))
    for k in range(size):
        pivot = math.sqrt(max(L[k * size + k], 1e-14))
        for at in range(k * size, (k + 1) * size):
            L[at], G[at] = L[at] / pivot, -G[at] / pivot
        for i in range(k + 1, size):
            add(width, after(G, i * size), L[k * size + i], after(G, k * size), size)
            for j in range(i, size):
                L[i * size + j] -= L[k * size + i] * L[k * size + j]
        if A[size * size + k]:
            L[k * size + k], U[k * size + k] = 0.0, 1.0
    add_crossed(width, job, job.future, 1.0, G, G)


@subroutine
def effects(width: int, job: Job, t: int, G: Pointer) -> Pointer:
    """What each entry of ξ adds to the smoothed state on row `t`."""
    B = spare(job, 4)
    multiply(width, job.size, B, 0.0, hindsight(job)[1], directions(job, t), job.size)
    multiply(width, job.size, B, 1.0, G, entry_at(job, t), job.size)
    return B


@subroutine
def add_unresolved(width: int, job: Job, t: int, V: Pointer) -> None:
    size, A, U = job.size, directions(job, t), hindsight(job)[2]
    if dot(width, size * size, U, U) > 0:
        _exact_product(width, job, spare(job, 3), U, A, after(A, size * size))
        _add_infinite(width, job, V, spare(job, 3))


@subroutine
def restore(width: int, job: Job, t: int, j: int, scores: Pointer) -> None:
    """Take G, L and U back through a cell. `scores` gets what each entry of ξ adds to its u."""
    keep_small()
    size = padded(width, job.size)
    h, K, _ = cell_at(job, size, entry_at(job, t), j)
    mirror, _, old, scalars = elimination(job, t, j)
    (G, L, _), pivot = hindsight(job), int(scalars[PIVOT])
    for k in range(size):
        scores[k] = scalars[PULL] * L[k * size + pivot] if pivot >= 0 else 0.0
        scores[k] -= dot(width, size, K, after(G, k * size))
        add(width, after(G, k * size), scores[k], h, size)
    for k in range(2 * size if pivot >= 0 else 0):  # U follows L
        row = after(L, k * size)
        row[pivot] = dot(width, size, old, row)
        add(width, row, -dot(width, size, mirror, row), mirror, size)
