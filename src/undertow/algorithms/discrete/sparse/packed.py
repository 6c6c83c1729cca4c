"""Probabilities that cannot underflow: one between 0 and `LEAST` is held as its log, and any other as itself.

The sign tells which it is. A state of a left-to-right chain can sink far below the range of floats and still come
back, so none may be rounded to zero. Logs throughout would be as safe, but several times slower.
"""

import math

import numpy as np

from undertow.algorithms.discrete.sparse.moves import WIDTH, Layout
from undertow.arrays import Floats, In2, IntsIn1, Out1, Out2
from undertow.compiled import simd
from undertow.compiled.jit import inline, kernel, subroutine
from undertow.compiled.simd import Vector, anywhere, item, load, put, splat, store, where

LEAST = 1e-150  # the product of two is still a normal float
LOG_LEAST = math.log(LEAST)
SAFE = 1e-125  # a sum this large loses no digit if it leaves out terms that are held as logs
NOTHING = -math.inf


@inline
def pack(logs: Vector) -> Vector:
    large, small = logs > LOG_LEAST, where(logs == NOTHING, 0.0, logs)
    return where(large, simd.exp(logs), small) if anywhere(large) else small


@inline
def logs_of(packed: Vector) -> Vector:
    return where(packed < 0.0, packed, simd.log(packed) if anywhere(packed > 0.0) else splat(NOTHING, WIDTH))


@inline
def large_of(packed: Vector) -> Vector:
    """The probabilities that are held as themselves, and zero for the others."""
    return simd.maximum(packed, 0.0)


def packed_from(probs: Floats, layout: Layout) -> Floats:
    """(n, K) probabilities as (n, size)."""
    found = np.zeros((len(probs), layout.size))
    found[:, layout.positions] = np.log(probs, out=probs.copy(), where=(probs > 0) & (probs < LEAST))
    return found


def logs_from(packed: Floats) -> Floats:
    with np.errstate(divide="ignore"):
        return np.asarray(np.log(packed, out=packed.copy(), where=packed >= 0))


@subroutine
def unpack_row(packed: Floats, probs: Floats) -> None:
    for k in range(0, len(packed), WIDTH):
        values = load(packed, k, WIDTH)
        store(probs, k, where(values < 0.0, simd.exp(values), values) if anywhere(values < 0.0) else values)


@kernel
def unpack(packed: Out2, positions: IntsIn1, probs: Out2) -> None:
    """(n, size) packed probabilities as (n, K) plain ones."""
    row = np.empty(packed.shape[1])
    for t in range(len(probs)):
        unpack_row(packed[t], row)
        for k in range(probs.shape[1]):
            put(probs, (t, k), item(row, item(positions, k)))


@kernel
def by_row(logs: In2, order: IntsIn1, packing: bool, peaks: Out1, evidence: Out2) -> None:
    """Transpose (size, n) log densities, where n is a multiple of `WIDTH`, and take each row's peak out of them."""
    size, rows = logs.shape
    tile = np.empty((WIDTH, WIDTH))
    flipped = np.empty((WIDTH, WIDTH))
    for t in range(0, rows, WIDTH):
        peak = splat(-1e308, WIDTH)  # finite, so that a row which no state can emit stays at -inf
        for k in range(size):
            peak = simd.maximum(load(logs, (k, t), WIDTH), peak)
        store(peaks, t, peak)
        for k in range(0, size, WIDTH):
            for i in range(WIDTH):
                store(tile, (i, 0), load(logs, (item(order, k + i), t), WIDTH) - peak)
            simd.transpose_tile(flipped, tile, WIDTH, WIDTH)
            for i in range(WIDTH):
                values = load(flipped, (i, 0), WIDTH)
                store(evidence, (t + i, k), pack(values) if packing else values)
