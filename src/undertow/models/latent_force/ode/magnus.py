"""The fourth-order Magnus step of dx/dt = A(t) x, and its derivatives in the forces.

A step sees each force through its values at the two ends and its integral between them:

    Ā = h A_0 + Σ integral_r A_r,   Δ = Σ change_r A_r,   x' = exp(Ā + h (ΔĀ − ĀΔ) / 12) x
"""

import math
from collections.abc import Iterator

import numpy as np

from undertow.arrays import Floats, In1, In2, In3, Out2, Out3
from undertow.compiled.jit import kernel, subroutine
from undertow.compiled.simd import largest, load, splat, store

_LANES = 8  # steps that are worked out together
_MOST_TERMS, _MOST_HALVINGS = 16, 200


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


def exponentials_gradient(
    generators: Floats, gaps: Floats, integrals: Floats, changes: Floats, by_result: Floats
) -> tuple[Floats, Floats]:
    """The chain rule through `exponentials(..., slopes=True)`, given a gradient by its result.

    Returns the gradient by the generators, and that by each step's integrals and then its changes.
    """
    by_generators, by_inputs = np.zeros(generators.shape), np.zeros((len(gaps), 2 * integrals.shape[1]))
    by_result = np.ascontiguousarray(by_result).reshape(*by_result.shape[:2], generators[0].size)
    for part in chunks(len(gaps), 48 * by_result.shape[1] * generators.shape[1] ** 3):
        inputs = np.ascontiguousarray(integrals[part]), np.ascontiguousarray(changes[part])
        _exponentials_gradient(generators, gaps[part], *inputs, by_result[part], by_generators, by_inputs[part])
    return by_generators, by_inputs


def chunks(steps: int, cost: int) -> Iterator[slice]:
    """Runs of steps, each of `cost` multiply-adds, that are short enough for Ctrl-C to wait for."""
    length = max(1, 2**26 // cost)
    return (slice(start, start + length) for start in range(0, steps, length))


@subroutine
def _dual_product(left: Floats, right: Floats, factor: float, out: Floats) -> None:
    """Add `factor` times a product to `out`. Each is (duals, K, K, lanes): a matrix, then its derivatives."""
    row = left.shape[1] * _LANES
    area = left.shape[1] * row
    for d in range(0, len(out) * area, area):
        for i in range(0, area, row):
            for j in range(0, row, _LANES):
                total = other = splat(0.0, _LANES)
                for k in range(left.shape[1]):
                    a, b = i + k * _LANES, k * row + j
                    total = total + load(left, a, _LANES) * load(right, d + b, _LANES)
                    other = other + load(left, d + a, _LANES) * load(right, b, _LANES)
                total = total + other if d else total
                store(out, d + i + j, load(out, d + i + j, _LANES) + factor * total)


@subroutine
def _dual_product_gradient(
    left: Floats, right: Floats, factor: float, by_out: Floats, by_left: Floats, by_right: Floats
) -> None:
    """The chain rule through `_dual_product`. It adds to `by_left` and `by_right`."""
    row = left.shape[1] * _LANES
    area = left.shape[1] * row
    for d in range(0, len(by_out) * area, area):
        for i in range(left.shape[1]):
            for j in range(left.shape[1]):
                own_left = shared_left = own_right = shared_right = splat(0.0, _LANES)
                for k in range(left.shape[1]):
                    along, at = load(by_out, d + i * row + k * _LANES, _LANES), j * row + k * _LANES
                    own_left = own_left + along * load(right, at, _LANES)
                    shared_left = shared_left + along * load(right, d + at, _LANES)
                    down, at = load(by_out, d + k * row + j * _LANES, _LANES), k * row + i * _LANES
                    own_right = own_right + load(left, at, _LANES) * down
                    shared_right = shared_right + load(left, d + at, _LANES) * down
                at = i * row + j * _LANES
                store(by_left, d + at, load(by_left, d + at, _LANES) + factor * own_left)
                store(by_right, d + at, load(by_right, d + at, _LANES) + factor * own_right)
                if d:
                    store(by_left, at, load(by_left, at, _LANES) + factor * shared_left)
                    store(by_right, at, load(by_right, at, _LANES) + factor * shared_right)


@subroutine
def _reset(out: Floats, diagonal: float) -> None:
    for at in range(0, out.size, _LANES):
        store(out, at, splat(0.0, _LANES))
    for i in range(out.shape[1]):
        store(out, i * (out.shape[1] + 1) * _LANES, splat(diagonal, _LANES))


@subroutine
def _exponent(
    generators: Floats, gaps: Floats, integrals: Floats, changes: Floats, first: int, parts: Floats
) -> tuple[float, int, int]:
    """Fill `parts` with Ā, h Δ / 12 and the exponent of the steps from `first` on.

    Returns a scale that makes the exponent's Taylor series short, the terms of that, and the squarings that undo it.
    """
    count, size = len(generators) - 1, generators.shape[1]
    mean, change, omega = parts[0], parts[1], parts[2]
    _reset(mean, 0.0)
    _reset(change, 0.0)
    for lane in range(min(_LANES, len(gaps) - first)):
        n = first + lane
        for i in range(size):
            for j in range(size):
                mean[0, i, j, lane] = gaps[n] * generators[0, i, j]
                for r in range(count):
                    entry = generators[1 + r, i, j]
                    mean[0, i, j, lane] += integrals[n, r] * entry
                    change[0, i, j, lane] += gaps[n] / 12 * changes[n, r] * entry
                    if len(mean) > 1:
                        mean[1 + r, i, j, lane] = entry
                        change[1 + count + r, i, j, lane] = gaps[n] / 12 * entry
    for at in range(0, mean.size, _LANES):
        store(omega, at, load(mean, at, _LANES))
    _dual_product(change, mean, 1.0, omega)
    _dual_product(mean, change, -1.0, omega)
    squares = splat(0.0, _LANES)
    for at in range(0, size * size * _LANES, _LANES):
        squares = squares + load(omega, at, _LANES) * load(omega, at, _LANES)
    norm, scale, halvings = math.sqrt(largest(squares)), 1.0, 0
    while norm * scale > 0.5 and halvings < _MOST_HALVINGS:
        scale, halvings = scale / 2, halvings + 1
    terms, rest = 1, norm * scale
    while rest > 1e-16 and terms < _MOST_TERMS:
        terms += 1
        rest *= norm * scale / terms
    return scale, terms, halvings


@subroutine
def _exponentiate(omega: Floats, scale: float, terms: int, halvings: int, powers: Floats) -> Floats:
    """Sum the series by Horner's rule, and square it. The stages take turns in `powers`, and the last is returned."""
    _reset(powers[0], 1.0)
    for done in range(terms + halvings):
        power, following = powers[done % len(powers)], powers[(done + 1) % len(powers)]
        _reset(following, 1.0 if done < terms else 0.0)
        if done < terms:
            _dual_product(omega, power, scale / (terms - done), following)
        else:
            _dual_product(power, power, 1.0, following)
    return powers[(terms + halvings) % len(powers)]  # type: ignore[no-any-return]


@kernel
def _exponentials(generators: In3, gaps: In1, integrals: In2, changes: In2, result: Out3) -> None:
    size, duals = generators.shape[1], result.shape[1]
    work = np.empty((5, duals, size, size, _LANES))
    for first in range(0, len(gaps), _LANES):
        scale, terms, halvings = _exponent(generators, gaps, integrals, changes, first, work)
        power = _exponentiate(work[2], scale, terms, halvings, work[3:])
        for lane in range(min(_LANES, len(gaps) - first)):
            for d in range(duals):
                for i in range(size):
                    for j in range(size):
                        result[first + lane, d, i * size + j] = power[d, i, j, lane]


@kernel
def _exponentials_gradient(
    generators: In3, gaps: In1, integrals: In2, changes: In2, by_result: In3, by_generators: Out3, by_inputs: Out2
) -> None:
    count, size, duals = len(generators) - 1, generators.shape[1], by_result.shape[1]
    work = np.empty((8, duals, size, size, _LANES))
    mean, change, omega, by_mean, by_change, by_omega = work[0], work[1], work[2], work[3], work[4], work[5]
    powers, by_power, by_earlier = work[:0], work[6], work[7]
    for first in range(0, len(gaps), _LANES):
        lanes = min(_LANES, len(gaps) - first)
        scale, terms, halvings = _exponent(generators, gaps, integrals, changes, first, work)
        if len(powers) <= terms + halvings:
            powers = np.empty((terms + halvings + 1, duals, size, size, _LANES))
        _exponentiate(omega, scale, terms, halvings, powers)
        for at in range(3, 8):
            _reset(work[at], 0.0)
        for lane in range(lanes):
            for d in range(duals):
                for i in range(size):
                    for j in range(size):
                        by_power[d, i, j, lane] = by_result[first + lane, d, i * size + j]
        for done in range(terms + halvings - 1, -1, -1):
            _reset(by_earlier, 0.0)
            if done < terms:
                _dual_product_gradient(omega, powers[done], scale / (terms - done), by_power, by_omega, by_earlier)
            else:
                _dual_product_gradient(powers[done], powers[done], 1.0, by_power, by_earlier, by_earlier)
            by_power, by_earlier = by_earlier, by_power
        for at in range(0, mean.size, _LANES):
            store(by_mean, at, load(by_omega, at, _LANES))
        _dual_product_gradient(change, mean, 1.0, by_omega, by_change, by_mean)
        _dual_product_gradient(mean, change, -1.0, by_omega, by_mean, by_change)
        for lane in range(lanes):
            n = first + lane
            for i in range(size):
                for j in range(size):
                    of_mean, of_change = by_mean[0, i, j, lane], gaps[n] / 12 * by_change[0, i, j, lane]
                    by_generators[0, i, j] += gaps[n] * of_mean
                    for r in range(count):
                        of_slopes = by_mean[1 + r, i, j, lane] + gaps[n] / 12 * by_change[1 + count + r, i, j, lane]
                        by_generators[1 + r, i, j] += integrals[n, r] * of_mean + changes[n, r] * of_change + of_slopes
                        by_inputs[n, r] += generators[1 + r, i, j] * of_mean
                        by_inputs[n, count + r] += generators[1 + r, i, j] * of_change
