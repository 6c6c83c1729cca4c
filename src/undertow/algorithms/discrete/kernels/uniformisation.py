"""The transition matrices exp(Q h) of a chain in continuous time, and their derivative by Q.

With λ the fastest rate of leaving a state and J = I + Q / λ, exp(Q h) is the sum of Jⁿ times the Poisson chance of n
at the mean λ h (Jensen 1953). A long span is halved until that mean is small, and the result is squared. No term is
negative, so small chances keep their digits, and equal rates need no special care.

All spans of one generator share its powers: `generators[p]` has the spans `bounds[p]:bounds[p + 1]`. A span that is
`ending` closes with a jump at its very end, so its matrix is exp(Q h) times the rates of the jumps.
"""

import math

import numpy as np

from undertow.arrays import Floats, In1, In3, IntsIn1, Out3
from undertow.compiled.jit import inline, kernel, subroutine

_MOST_JUMPS = 2.0  # that are expected in one piece of a span
_TERMS = 26  # for so many jumps, beyond the terms that it takes to reach every state


@subroutine
def _add_product(a: Floats, b: Floats, out: Floats, size: int, a_turned: bool, b_turned: bool) -> None:
    """Of flat square matrices, either of which may be transposed."""
    a_row, b_row = 1 if a_turned else size, 1 if b_turned else size
    a_column, b_column = size + 1 - a_row, size + 1 - b_row
    for i in range(size):
        for k in range(size):
            entry = a[i * a_row + k * a_column]
            if entry != 0:
                for j in range(size):
                    out[i * size + j] += entry * b[k * b_row + j * b_column]


@inline
def _uniformise(generator: Floats, powers: Floats, jumps: Floats) -> float:
    """Set the first two powers of J, and the generator without its diagonal. Returns λ."""
    size, fastest = len(generator), 1e-300
    for i in range(size):
        fastest = max(fastest, -generator[i, i])
    for i in range(size):
        for j in range(size):
            jumps[i * size + j] = 0.0 if i == j else generator[i, j]
            powers[0, i * size + j] = i == j
            powers[1, i * size + j] = (generator[i, j] + (i == j) * fastest) / fastest
    return fastest


@inline
def _halved(span: float, fastest: float) -> tuple[float, int]:
    """The jumps that are expected in one piece of a span, and the doublings that lead back to the whole."""
    doublings = 0
    while span * fastest > _MOST_JUMPS:
        span, doublings = span / 2, doublings + 1
    return span * fastest, doublings


@inline
def _poisson(mean: float, size: int, reciprocals: Floats, chances: Floats) -> int:
    """Fill in the chances that matter, even to a state that is size - 1 jumps away. Returns their number."""
    count, rest = size + 1, mean
    while rest > 1e-17 and count < len(chances):
        count += 1
        rest *= mean * reciprocals[count - size]
    chances[0] = math.exp(-mean)
    for n in range(1, count):
        chances[n] = chances[n - 1] * (mean * reciprocals[n])
    return count


@inline
def _extend(powers: Floats, known: int, wanted: int, size: int) -> int:
    for n in range(known, wanted):
        powers[n].fill(0.0)
        _add_product(powers[n - 1], powers[1], powers[n], size, False, False)
    return max(known, wanted)


@subroutine
def _exponential(powers: Floats, chances: Floats, count: int, doublings: int, size: int, squares: Floats) -> None:
    """Row d of `squares` becomes the matrix after d doublings."""
    for at in range(size * size):
        squares[0, at] = 0.0
    for n in range(count):
        for at in range(size * size):
            squares[0, at] += chances[n] * powers[n, at]
    for done in range(doublings):
        longer = squares[done + 1]
        longer.fill(0.0)
        _add_product(squares[done], squares[done], longer, size, False, False)
        for i in range(size):  # or each doubling would double the rounding error
            total = 0.0
            for j in range(size):
                total += longer[i * size + j]
            for j in range(size):
                longer[i * size + j] /= total


@subroutine
def _room(generators: Floats, spans: Floats) -> tuple[Floats, Floats, Floats, Floats, Floats]:
    size, fastest, longest = generators.shape[1], 0.0, 0.0
    for p in range(len(generators)):
        for i in range(size):
            fastest = max(fastest, -generators[p, i, i])
    for span in spans:
        longest = max(longest, span)
    terms = size + _TERMS
    reciprocals = np.empty(terms)
    for n in range(1, terms):
        reciprocals[n] = 1 / n
    squares = np.empty((_halved(longest, fastest)[1] + 1, size * size))
    return np.empty((terms, size * size)), np.empty(size * size), np.empty(terms), reciprocals, squares


@kernel
def exponentials(generators: In3, bounds: IntsIn1, spans: In1, ending: IntsIn1, matrices: Out3) -> None:
    """Fill in the matrix of each span."""
    size = generators.shape[1]
    powers, jumps, chances, reciprocals, squares = _room(generators, spans)
    out = matrices.reshape(len(spans), size * size)
    for p in range(len(generators)):
        fastest, known = _uniformise(generators[p], powers, jumps), 2
        for s in range(bounds[p], bounds[p + 1]):
            mean, doublings = _halved(spans[s], fastest)
            count = _poisson(mean, size, reciprocals, chances)
            known = _extend(powers, known, count, size)
            _exponential(powers, chances, count, doublings, size, squares)
            for at in range(size * size):
                out[s, at] = 0.0 if ending[s] else squares[doublings, at]
            if ending[s]:
                _add_product(squares[doublings], jumps, out[s], size, False, False)


@kernel
def exponential_slopes(
    generators: In3, bounds: IntsIn1, spans: In1, ending: IntsIn1, by_matrix: In3, by_generator: Out3
) -> None:
    """From the derivatives of something by each span's matrix, those by each entry of each generator.

    For a log-likelihood, the diagonal is the expected time in each state. Any other entry, times its rate, is the
    expected number of such jumps.
    """
    size = generators.shape[1]
    powers, jumps, chances, reciprocals, squares = _room(generators, spans)
    given, out = by_matrix.reshape(len(spans), size * size), by_generator.reshape(len(generators), size * size)
    by_power, slope, spare = np.empty(powers.shape), np.empty(size * size), np.empty(size * size)
    for p in range(len(generators)):
        fastest, known = _uniformise(generators[p], powers, jumps), 2
        by_power.fill(0.0)
        out[p].fill(0.0)
        for s in range(bounds[p], bounds[p + 1]):
            mean, doublings = _halved(spans[s], fastest)
            count = _poisson(mean, size, reciprocals, chances)
            known = _extend(powers, known, count, size)
            if doublings or ending[s]:
                _exponential(powers, chances, count, doublings, size, squares)
            for at in range(size * size):
                slope[at] = 0.0 if ending[s] else given[s, at]
            if ending[s]:
                _add_product(given[s], jumps, slope, size, False, True)
                spare.fill(0.0)
                _add_product(squares[doublings], given[s], spare, size, True, False)
                for at in range(size * size):
                    out[p, at] += spare[at] * (at % (size + 1) != 0)
            for done in range(doublings - 1, -1, -1):
                spare.fill(0.0)
                _add_product(slope, squares[done], spare, size, False, True)
                _add_product(squares[done], slope, spare, size, True, False)
                for at in range(size * size):
                    slope[at] = spare[at]
            for n in range(count):
                for at in range(size * size):
                    by_power[n, at] += chances[n] * slope[at]

        # Back through Jⁿ = Jⁿ⁻¹ J.
        spare.fill(0.0)
        for n in range(known - 1, 0, -1):
            _add_product(powers[n - 1], by_power[n], spare, size, True, False)
            _add_product(by_power[n], powers[1], by_power[n - 1], size, False, True)
        for at in range(size * size):
            out[p, at] += spare[at] / fastest
