"""Square roots of covariances, on plain arrays. A root S has a row for each source of noise, so P = Sᵀ S."""

import math

from undertow.arrays import Floats
from undertow.compiled.jit import inline, subroutine
from undertow.compiled.simd import keep_small

_RANK = 1e-14  # a variance this far below the one that it is left of is rounding error


@inline
def givens(a: float, b: float) -> tuple[float, float]:
    """The cosine and sine of the rotation that takes (a, b) to (length, 0)."""
    if abs(b) < 1e-300:
        return 1.0, 0.0
    length = math.sqrt(a * a + b * b)
    if not 1e-140 < length < 1e140:
        length = math.hypot(a, b)
    return a / length, b / length


@subroutine
def absorb(triangle: Floats, rows: Floats, row: int, first: int, last: int) -> None:
    """Rotate one of `rows` into an upper triangle, until its columns from `first` to `last` are zero."""
    keep_small()
    for k in range(first, last):
        cos, sin = givens(triangle[k, k], rows[row, k])
        if sin != 0:
            kept, leaving = triangle[k, k:], rows[row, k:]
            for j in range(len(kept)):
                kept[j], leaving[j] = cos * kept[j] + sin * leaving[j], cos * leaving[j] - sin * kept[j]
        rows[row, k] = 0.0


@subroutine
def fill(out: Floats, diagonal: float) -> None:
    """A multiple of the identity."""
    keep_small()
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            out[i, j] = diagonal if i == j else 0.0


@subroutine
def cholesky(A: Floats, n: int) -> None:
    """Overwrite the upper triangle of a positive definite matrix with its root. A row with no variance stays zero."""
    keep_small()
    for k in range(n):
        scale = 1 / math.sqrt(A[k, k]) if A[k, k] > 0 else 0.0
        for j in range(n):
            A[k, j] = A[k, j] * scale if j >= k else 0.0
        for i in range(k + 1, n):
            factor = A[k, i]
            for j in range(n):
                A[i, j] -= factor * A[k, j]


@subroutine
def semidefinite_root(out: Floats, cov: Floats, scales: Floats, n: int) -> int:
    """Cholesky's method with pivoting, which uses up `cov`. Returns the rank, judged against the variances `scales`."""
    keep_small()
    fill(out, 0.0)
    for rank in range(n):
        pivot, share = -1, _RANK
        for i in range(n):
            if scales[i] > 0 and cov[i, i] > share * scales[i]:
                pivot, share = i, cov[i, i] / scales[i]
        if pivot < 0:
            return rank
        sd = math.sqrt(cov[pivot, pivot])
        for j in range(n):
            out[rank, j] = cov[pivot, j] / sd
        for i in range(n):
            factor = out[rank, i]
            if factor:
                for j in range(n):
                    cov[i, j] -= factor * out[rank, j]
        for j in range(n):
            cov[pivot, j] = cov[j, pivot] = 0.0
    return n


@subroutine
def add_product(out: Floats, left: Floats, right: Floats) -> None:
    """out += left right, in the top left corner of `out`."""
    keep_small()
    for i in range(len(left)):
        for k in range(len(right)):
            factor = left[i, k]
            if factor != 0:
                for j in range(right.shape[1]):
                    out[i, j] += factor * right[k, j]


@inline
def product(out: Floats, left: Floats, right: Floats) -> None:
    """out = left right, padded with zeros."""
    fill(out, 0.0)
    add_product(out, left, right)


@inline
def inner(a: Floats, b: Floats) -> float:
    total = 0.0
    for i in range(len(a)):
        total += a[i] * b[i]
    return total
