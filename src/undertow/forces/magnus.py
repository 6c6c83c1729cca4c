"""The fourth-order Magnus step of dx/dt = A(t) x, and its derivatives in the forces.

A step sees each force through its values at the two ends and its integral between them:

    Ā = h A_0 + Σ integral_r A_r,   Δ = Σ change_r A_r,   x' = exp(Ā + h (ΔĀ − ĀΔ) / 12) x
"""

import math
from collections.abc import Iterator

import numpy as np

from undertow.arrays import Floats, In1, In2, In3, Out3
from undertow.compiled.jit import kernel, subroutine


def exponentials(
    generators: Floats, gaps: Floats, integrals: Floats, changes: Floats, *, slopes: bool = False
) -> Floats:
    """The matrix of each step, as (steps, 1, K, K).

    With `slopes`, its derivatives in each integral and then in each change follow along the second axis.
    """
    count, size = len(generators) - 1, generators.shape[1]
    assert changes.shape == integrals.shape == (len(gaps), count)
    changes, integrals = np.ascontiguousarray(changes), np.ascontiguousarray(integrals)
    result = np.empty((len(gaps), 1 + 2 * count * slopes, size * size))
    for part in chunks(len(gaps), 16 * result.shape[1] * size**3):
        _exponentials(generators, gaps[part], integrals[part], changes[part], result[part])
    return result.reshape(len(gaps), result.shape[1], size, size)


def chunks(steps: int, cost: int) -> Iterator[slice]:
    """Runs of steps, each of `cost` multiply-adds, that are short enough for Ctrl-C to wait for."""
    length = max(1, 2**26 // cost)
    return (slice(start, start + length) for start in range(0, steps, length))


@subroutine
def _dual_product(left: Floats, right: Floats, factor: float, out: Floats) -> None:
    """Add `factor` times a product to `out`. Each holds a matrix and then its derivatives."""
    size = left.shape[1]
    for i in range(size):
        for j in range(size):
            total = 0.0
            for k in range(size):
                total += left[0, i, k] * right[0, k, j]
            out[0, i, j] += factor * total
            for d in range(1, len(out)):
                total = 0.0
                for k in range(size):
                    total += left[0, i, k] * right[d, k, j] + left[d, i, k] * right[0, k, j]
                out[d, i, j] += factor * total


@kernel
def _exponentials(generators: In3, gaps: In1, integrals: In2, changes: In2, result: Out3) -> None:
    count, size, duals = len(generators) - 1, generators.shape[1], result.shape[1]
    shape = (duals, size, size)
    mean, change, omega = np.zeros(shape), np.zeros(shape), np.zeros(shape)
    power, spare = np.zeros(shape), np.zeros(shape)
    for r in range(count if duals > 1 else 0):
        for i in range(size):
            for j in range(size):
                mean[1 + r, i, j] = change[1 + count + r, i, j] = generators[1 + r, i, j]
    for n in range(len(gaps)):
        for i in range(size):
            for j in range(size):
                mean[0, i, j], change[0, i, j] = gaps[n] * generators[0, i, j], 0.0
                for r in range(count):
                    mean[0, i, j] += integrals[n, r] * generators[1 + r, i, j]
                    change[0, i, j] += changes[n, r] * generators[1 + r, i, j]
                for d in range(duals):
                    omega[d, i, j] = mean[d, i, j]
        _dual_product(change, mean, gaps[n] / 12, omega)
        _dual_product(mean, change, -gaps[n] / 12, omega)

        # Halve until the Taylor series is short, sum it by Horner's rule, and square back.
        norm, halvings = 0.0, 0
        for i in range(size):
            for j in range(size):
                norm += omega[0, i, j] ** 2
        norm = math.sqrt(norm)
        while norm > 1 and halvings < 200:
            norm, halvings = norm / 2, halvings + 1
        terms, rest = 1, norm
        while rest > 1e-16 and terms < 19:
            terms += 1
            rest *= norm / terms
        scale = math.ldexp(1.0, -halvings)
        for stage in range(terms + 1, -halvings, -1):
            spare.fill(0.0)
            if stage > 0:
                for i in range(size):
                    spare[0, i, i] = 1.0
            if stage <= 0:
                _dual_product(power, power, 1.0, spare)
            elif stage <= terms:
                _dual_product(omega, power, scale / stage, spare)
            power, spare = spare, power
        for d in range(duals):
            for i in range(size):
                for j in range(size):
                    result[n, d, i * size + j] = power[d, i, j]
