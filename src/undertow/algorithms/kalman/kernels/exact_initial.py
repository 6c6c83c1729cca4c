"""Koopman's exact initial filter and its disturbance smoother, for one column and a sparse F.

Builders have a few entries in each row of F, so this is several times as fast as `sweep` on their short series. It
has none of that one's devices for keeping digits, and knows no offsets, so its caller must check the result.

The start has the covariance κ I, where κ is infinite. While a row still reveals some of the start, its gain comes
from the infinite part of P and its weight 1/f is 0 (Durbin and Koopman 2012, section 5.2).
"""

import math
from typing import NamedTuple

from undertow.algorithms.kalman.kernels import algebra
from undertow.algorithms.kalman.kernels.algebra import WIDEST
from undertow.arrays import Floats, IntsOut2, Out1, Out2, Out3
from undertow.compiled.jit import inline, subroutine
from undertow.compiled.memory import Pointer, after
from undertow.compiled.simd import load, splat, store

FORWARDS, BACKWARDS = range(2)  # by F and by Fᵀ
WEIGHT, INNOVATION, REVEALS = range(3)  # what follows the gain in a row of `gains`
COVARIANCE, HALF, TURNED, NOISE = range(4)  # the rows of `matrices`
MATRICES, VECTORS = 4, 3
_ROUNDING = 1e-8  # of the infinite part of f


class Sparse(NamedTuple):
    """F and Fᵀ as compressed sparse rows, and room to work. Vectors are padded to a multiple of `WIDEST`."""

    starts: IntsOut2
    columns: IntsOut2
    entries: Out2
    transposes: Out3  # Fᵀ and F in full
    h: Out1  # empty if the model is not of this kind
    matrices: Out2
    vectors: Out2
    gains: Out2


@inline
def _multiply(model: Sparse, way: int, out: Pointer, matrix: Pointer) -> None:
    size, states, first = len(model.h), model.starts.shape[1] - 1, way * model.columns.shape[1]
    starts = after(model.starts, way * (states + 1))
    columns, entries = after(model.columns, first), after(model.entries, first)
    for j in range(0, size, WIDEST):
        for i in range(states):
            row = splat(0.0, WIDEST)
            for at in range(starts[i], starts[i + 1]):
                row = row + entries[at] * load(matrix, columns[at] * size + j, WIDEST)
            store(out, i * size + j, row)


@inline
def _move(model: Sparse, way: int, vector: Pointer, matrix: Pointer) -> None:
    """vector ← F vector, matrix ← F matrix Fᵀ; or the same with Fᵀ."""
    size, before = len(model.h), after(model.vectors, 2 * len(model.h))
    half, turned = after(model.matrices, HALF * size * size), after(model.matrices, TURNED * size * size)
    _multiply(model, way, half, matrix)
    algebra.transpose(WIDEST, size, turned, half)
    _multiply(model, way, matrix, turned)
    algebra.copy(WIDEST, before, vector, size)
    algebra.combine(WIDEST, size, vector, 0.0, before, after(model.transposes, way * size * size))


@inline
def _cleared(model: Sparse) -> tuple[Pointer, Pointer]:
    size, vector, matrix = len(model.h), after(model.vectors, 0), after(model.matrices, COVARIANCE * len(model.h) ** 2)
    algebra.clear(WIDEST, vector, size)
    algebra.clear(WIDEST, matrix, size * size)
    return vector, matrix


@subroutine
def reveal_start(model: Sparse, values: Floats) -> float:
    """Find the rows that reveal the start, and their gains. No variance changes those.

    Returns their part of the log-likelihood, or NaN if some of the start stays hidden.
    """
    size, hidden, log_scale = len(model.h), model.starts.shape[1] - 1, 0.0
    (m, P), h, M = _cleared(model), after(model.h, 0), after(model.vectors, size)
    for i in range(hidden):
        P[i * (size + 1)] = 1.0
    for t in range(len(values)):
        K = after(model.gains, t * model.gains.shape[1])
        K[size + REVEALS] = 0.0
        if hidden and t:
            _move(model, FORWARDS, m, P)
        if hidden and not math.isnan(values[t, 0]):
            algebra.combine(WIDEST, size, M, 0.0, h, P)
            f = algebra.dot(WIDEST, size, h, M)
            if f > _ROUNDING:
                for i in range(size):
                    K[i] = M[i] / f
                algebra.add_outer(WIDEST, size, P, -1.0, M, K)
                K[size + REVEALS], hidden, log_scale = 1.0, hidden - 1, log_scale - 0.5 * math.log(math.tau * f)
    return math.nan if hidden else log_scale


@subroutine
def filter_rows(model: Sparse, values: Floats, variances: Floats) -> float:
    """The log-likelihood of the rows that reveal nothing of the start. `variances` is the diagonal of Q, and then R."""
    size, states, log_likelihood = len(model.h), len(variances) - 1, 0.0
    (m, P), h, M = _cleared(model), after(model.h, 0), after(model.vectors, size)
    Q = after(model.matrices, NOISE * size * size)
    for i in range(states):
        Q[i * (size + 1)] = variances[i]
    for t in range(len(values)):
        if t:
            _move(model, FORWARDS, m, P)
            algebra.add(WIDEST, P, 1.0, Q, states * size)
        if math.isnan(values[t, 0]):
            continue
        K = after(model.gains, t * model.gains.shape[1])
        algebra.combine(WIDEST, size, M, 0.0, h, P)
        f, v = algebra.dot(WIDEST, size, h, M) + variances[states], values[t, 0] - algebra.dot(WIDEST, size, h, m)
        if K[size + REVEALS]:
            weight = 0.0
            algebra.add_outer(WIDEST, size, P, -1.0, K, M)
            algebra.add(WIDEST, M, -f, K, size)
        else:
            weight = 1 / f
            for i in range(0, size, WIDEST):
                store(K, i, weight * load(M, i, WIDEST))
            log_likelihood -= 0.5 * (math.log(math.tau * f) + v * v * weight)
        algebra.add_outer(WIDEST, size, P, -1.0, M, K)
        algebra.add(WIDEST, m, v, K, size)
        K[size + WEIGHT], K[size + INNOVATION] = weight, v
    return log_likelihood


@subroutine
def sum_scores(model: Sparse, values: Floats, squares: Floats, expected: Floats) -> None:
    """After `filter_rows`: for each of its variances, add up the squares of the scores, and their expectation."""
    size, states = len(model.h), len(squares) - 1
    (r, N), h, g = _cleared(model), after(model.h, 0), after(model.vectors, size)
    for t in range(len(values) - 1, -1, -1):
        if not math.isnan(values[t, 0]):
            K = after(model.gains, t * model.gains.shape[1])
            algebra.combine(WIDEST, size, g, 0.0, K, N)
            u = K[size + WEIGHT] * K[size + INNOVATION] - algebra.dot(WIDEST, size, K, r)
            D = K[size + WEIGHT] + algebra.dot(WIDEST, size, K, g)
            squares[states] += u * u
            expected[states] += D

            # r ← r + u h,   N ← N - h gᵀ - g hᵀ,   where g = N K - D h / 2
            algebra.add(WIDEST, r, u, h, size)
            algebra.add(WIDEST, g, -D / 2, h, size)
            for j in range(0, size, WIDEST):
                g_j, h_j = load(g, j, WIDEST), load(h, j, WIDEST)
                for i in range(states):
                    store(N, i * size + j, load(N, i * size + j, WIDEST) - h[i] * g_j - g[i] * h_j)
        if t:  # no move leads into row 0
            for i in range(states):
                squares[i] += r[i] * r[i]
                expected[i] += N[i * (size + 1)]
            _move(model, BACKWARDS, r, N)
