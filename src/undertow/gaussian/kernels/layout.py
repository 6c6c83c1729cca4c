"""Where the passes find the model, the data and each other's results.

An *entry* is one step of the covariance recursion: the filtered P, then a *cell* for each value observed. Entry
0 is the belief before the first row, and rows in a steady state share one entry.
"""

from typing import NamedTuple

from undertow.compiled.jit import inline, subroutine
from undertow.compiled.memory import IntPointer, Pointer, after
from undertow.compiled.simd import keep_small
from undertow.gaussian.kernels.algebra import padded, transpose

TRUST, SCORE, FILTER, SMOOTH, LEARN = range(5)  # goals; the first scores data that are known to be possible
KNOWN, WIDE, DIFFUSE = range(3)  # starts: with no vague part, with one of unit variance, or of infinite
LANES = 8  # the sequences whose means advance together
SCALARS = 8  # the numbers after the vectors of an entry, a cell or a belief
COUNT, LOG_SCALE = range(2)  # of an entry: its cells, and the log of the constant of their density
WEIGHT, COLUMN, SLACK, IS_SHARP = range(4)  # of a cell; one that is certain has no weight and some slack
SPARE = 9  # matrices for intermediate results
CARRIED = 5  # matrices that the smoother hands from a row to the one before


class Job(NamedTuple):
    goal: int
    start: int
    states: int
    size: int  # the states, padded
    outputs: int
    inputs: int
    correlated: bool  # whether any R has entries off its diagonal
    moves: Pointer  # see `system.System`
    sensors: Pointer
    move_stride: int  # 1 if the moves vary by row, else 0
    sensor_stride: int
    which: IntPointer
    values: Pointer
    drives: Pointer  # the inputs of each row
    means: Pointer
    spreads: Pointer  # covariances, or only their diagonals
    spread_size: int
    scores: Pointer  # see `engine.Scores`
    score_size: int
    sums: Pointer  # see `moments`
    sum_count: int
    move: Pointer  # the move in use, padded: F, Fᵀ, Q, c, and which one it is
    spare: Pointer
    future: Pointer  # N, three matrices for `vague`, one for `gaps`; and for each member r, its vague twin and room
    table: Pointer
    entry_size: int
    cell_size: int
    entries: IntPointer  # for the belief, and then for each row, its entry
    vague: Pointer
    vague_size: int
    filtered: Pointer  # the members' means, before the first row and on each row
    errors: Pointer  # the members' errors in each cell
    firsts: IntPointer  # the members' first rows, with room for two more such
    terms: Pointer  # the members' log-likelihoods


class Span(NamedTuple):
    """The rows that one group of sequences shares, as they lie in its first member."""

    first: int
    rows: int
    opening: bool  # whether they begin their sequences
    closing: bool  # whether they end them


@inline
def spare(job: Job, number: int) -> Pointer:
    return after(job.spare, number * job.size * job.size)


@inline
def entry_at(job: Job, t: int) -> Pointer:
    return after(job.table, job.entries[t + 1] * job.entry_size)


@inline
def cell_at(job: Job, size: int, entry: Pointer, j: int) -> tuple[Pointer, Pointer, Pointer]:
    """A cell's h, K and scalars. Under correlated noise, the weights that whiten it follow the scalars."""
    h = after(entry, size * size + SCALARS + j * job.cell_size)
    return h, after(h, size), after(h, 2 * size)


@inline
def move_number(job: Job, span: Span, t: int) -> int:
    if t == 0 and span.opening:
        return 0
    return job.which[span.first + t] if job.move_stride else 1


@inline
def sensors_at(job: Job, row: int) -> tuple[Pointer, int]:
    """The sensors of a row, and the length of each."""
    length = job.states + job.outputs + 1 + job.inputs
    return after(job.sensors, job.which[row] * job.outputs * length if job.sensor_stride else 0), length


@inline
def use_move(width: int, job: Job, number: int) -> tuple[Pointer, Pointer]:
    """F and Fᵀ of a move."""
    size = padded(width, job.size)
    if job.move[3 * size * size + size] != number:
        _load_move(width, size, job.states, job.move, move_at(job, number))
        job.move[3 * size * size + size] = number
    return job.move, after(job.move, size * size)


@inline
def move_at(job: Job, number: int) -> Pointer:
    return after(job.moves, number * (2 * job.states + 1 + job.inputs) * job.states)


@subroutine
def _load_move(width: int, size: int, n: int, out: Pointer, move: Pointer) -> None:
    keep_small()
    for i in range(n):
        for j in range(n):
            out[i * size + j] = move[i * n + j]
            out[(2 * size + i) * size + j] = move[(n + i) * n + j]
        out[3 * size * size + i] = move[2 * n * n + i]
    transpose(width, size, after(out, size * size), out)
