"""Smoothed covariances at the end of a long gap, where P - P N P would cancel.

There the row before follows from this row's V by Rauch, Tung and Striebel's recursion, as a sum of squares:

    J = P Fᵀ (F P Fᵀ + Q)⁻¹        V' = (I - J F) P (I - J F)ᵀ + J (Q + V) Jᵀ
"""

from undertow.compiled.jit import inline, subroutine
from undertow.compiled.memory import Pointer, after
from undertow.compiled.simd import keep_small
from undertow.gaussian.kernels.algebra import add, copy, multiply
from undertow.gaussian.kernels.layout import Job, spare
from undertow.gaussian.kernels.vague import add_crossed

NONE = -1.0  # in place of the first variance, where P - P N P will do
_CANCELS = 1e-5  # a smoothed variance over the filtered one


@inline
def earlier(job: Job) -> Pointer:
    """V', for the next row that the smoother comes to."""
    return after(job.future, 4 * job.size * job.size)


@inline
def prepare(width: int, job: Job, P: Pointer, V: Pointer) -> None:
    """From the filtered covariance of the row before, and the move in use."""
    keep_small()
    share = _CANCELS
    for i in range(0, job.states * job.size, job.size + 1):
        if 0 < V[i] < share * P[i]:
            share = V[i] / P[i]
    if share < _CANCELS:
        _recur(width, job, P, V, share)


@subroutine
def _recur(width: int, job: Job, P: Pointer, V: Pointer, share: float) -> None:
    """Gives up if the inverse would keep even less than this `share` of the digits."""
    keep_small()
    size, area = job.size, job.size * job.size
    F, Ft, Q = job.move, after(job.move, area), after(job.move, 2 * area)
    Jt, predicted, left, half = spare(job, 3), spare(job, 4), spare(job, 5), spare(job, 7)
    multiply(width, size, Jt, 0.0, F, P, size)
    copy(width, predicted, Q, area)
    multiply(width, size, predicted, 1.0, Jt, Ft, size)
    copy(width, left, predicted, area)
    for k in range(job.states):  # Gauss and Jordan
        pivot = left[k * size + k]
        if pivot:
            if not pivot > share * predicted[k * size + k]:
                return
            for at in range(k * size, (k + 1) * size):
                left[at], Jt[at] = left[at] / pivot, Jt[at] / pivot
            for i in range(job.states):
                factor = 0.0 if i == k else -left[i * size + k]
                add(width, after(Jt, i * size), factor, after(Jt, k * size), size)
                add(width, after(left, i * size), factor, after(left, k * size), size)
        elif predicted[k * size + k]:
            return
    multiply(width, size, left, 0.0, Ft, Jt, size)
    for i in range(size):
        left[i * size + i] -= 1.0
    multiply(width, size, half, 0.0, P, left, size)
    add_crossed(width, job, predicted, 0.0, left, half)
    multiply(width, size, half, 0.0, Q, Jt, size)
    multiply(width, size, half, 1.0, V, Jt, size)
    add_crossed(width, job, predicted, 1.0, Jt, half)
    for i in range(size):
        for j in range(size):
            earlier(job)[i * size + j] = predicted[max(i, j) * size + min(i, j)]
