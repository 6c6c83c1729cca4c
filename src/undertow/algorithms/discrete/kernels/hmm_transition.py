"""The product of a belief and a transition matrix, in which the recursions of a chain spend most of their time.

Each form takes (semiring, sweep, matrix, step, source, out), where `matrix` is a field of the chain's code, and sets
out[j, lane] to the sum over i of source[i, lane] * A[i, j]. The loops are `while` loops, which compile faster.
"""

from collections.abc import Callable

from undertow.algorithms.discrete.kernels import layout as at
from undertow.algorithms.discrete.kernels.cursor import ANY_LENGTH, code_of, lanes_of, sources_of
from undertow.algorithms.discrete.kernels.semiring import ZERO, plus, times
from undertow.arrays import Floats
from undertow.compiled.jit import inline
from undertow.compiled.memory import floats_at, ints_at
from undertow.compiled.simd import item, load, put, splat, store


def transition_product(width: int, switching: int) -> Callable[..., None]:
    """The form for vectors of 16 lanes or of 1, and for one matrix or a matrix that switches from row to row."""
    return _lane_by_lane if switching else _across_lanes if width > 1 else _one_lane


@inline
def table_at(sweep: at.Sweep, field: int, columns: int) -> Floats:
    """One of the chain's tables in memory, with a row for each state, and then padding."""
    shape = sweep.states + at.CHAIN_PADDING // sweep.width, columns
    return floats_at(sweep.work, item(code_of(sweep), field), shape)  # type: ignore[no-any-return]


@inline
def matrix_at(sweep: at.Sweep, field: int, number: int) -> Floats:
    """One of the chain's transition matrices."""
    place = item(code_of(sweep), field) + number * sweep.states * sweep.states
    return floats_at(sweep.constants, place, (ANY_LENGTH, sweep.states))  # type: ignore[no-any-return]


@inline
def matrix_number(sweep: at.Sweep, step: int, lane: int) -> int:
    """Which matrix leads into this step of a chain that switches. The numbers are its first source of data."""
    lanes, numbers = lanes_of(sweep), ints_at(item(sources_of(sweep), 0), 0, (ANY_LENGTH,))
    if sweep.time + step >= item(lanes, (lane, at.LENGTH)):
        return 0
    return int(item(numbers, item(lanes, (lane, at.FIRST)) + sweep.time + step))


@inline
def _across_lanes(semiring: int, sweep: at.Sweep, matrix: int, step: int, source: Floats, out: Floats) -> None:
    """Vectors run across the lanes, for four values of j at a time. This form is given A transposed."""
    transposed, states = matrix_at(sweep, matrix, 0), sweep.states
    j = 0
    while j + 4 <= states:
        v0 = v1 = v2 = v3 = splat(ZERO[semiring], 16)
        i = 0
        while i < states:
            x = load(source, (i, 0), 16)
            v0 = plus(semiring, v0, times(semiring, x, item(transposed, (j, i))))
            v1 = plus(semiring, v1, times(semiring, x, item(transposed, (j + 1, i))))
            v2 = plus(semiring, v2, times(semiring, x, item(transposed, (j + 2, i))))
            v3 = plus(semiring, v3, times(semiring, x, item(transposed, (j + 3, i))))
            i += 1
        store(out, (j, 0), v0)
        store(out, (j + 1, 0), v1)
        store(out, (j + 2, 0), v2)
        store(out, (j + 3, 0), v3)
        j += 4
    while j < states:
        value = times(semiring, load(source, (0, 0), 16), item(transposed, (j, 0)))
        i = 1
        while i < states:
            value = plus(semiring, value, times(semiring, load(source, (i, 0), 16), item(transposed, (j, i))))
            i += 1
        store(out, (j, 0), value)
        j += 1


@inline
def _some_states(semiring: int, A: Floats, source: Floats, lane: int, out: Floats, j: int, count: int) -> None:
    value = times(semiring, load(A, (0, j), count), item(source, (0, lane)))
    i = 1
    while i < A.shape[1]:
        value = plus(semiring, value, times(semiring, load(A, (i, j), count), item(source, (i, lane))))
        i += 1
    store(out, j, value)


@inline
def _along_states(semiring: int, A: Floats, source: Floats, lane: int, out: Floats) -> None:
    """The product for one lane. Vectors run along the states, and over their end into padding."""
    j = 0
    while j + 16 < A.shape[1]:
        _some_states(semiring, A, source, lane, out, j, 32)
        j += 32
    while j < A.shape[1]:
        _some_states(semiring, A, source, lane, out, j, 4)
        j += 4


@inline
def _one_lane(semiring: int, sweep: at.Sweep, matrix: int, step: int, source: Floats, out: Floats) -> None:
    _along_states(semiring, matrix_at(sweep, matrix, 0), source, 0, out)


@inline
def _lane_by_lane(semiring: int, sweep: at.Sweep, matrix: int, step: int, source: Floats, out: Floats) -> None:
    product = table_at(sweep, at.CHAIN_PRODUCT, sweep.width)
    for lane in range(sweep.width):
        _along_states(semiring, matrix_at(sweep, matrix, matrix_number(sweep, step, lane)), source, lane, product)
        for j in range(sweep.states):
            put(out, (j, lane), item(product, j))
