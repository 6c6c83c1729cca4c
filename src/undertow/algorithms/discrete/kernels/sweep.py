"""Takes groups of lanes forward and back through all their rows, in one compiled call.

Steps run in blocks that fit the cache. Blocks are kept for the backward pass up to a budget; past it, only the
belief at the start of each run of kept blocks is, and the run is recomputed. The stages come by address:

forward(sweep, floor)
    From the first of the block's beliefs, fills in the rest, and each row's likelihood in its scale. Returns the
    least scale among the steps at which an entry of the belief was unsafely small.
back(sweep)
    Fills the answers with posteriors, or the paths with states. The backward message, or the path's state, waits
    in memory for the block before.
"""

import math

import numpy as np

from undertow.algorithms.discrete.kernels import blocks, cursor
from undertow.algorithms.discrete.kernels import layout as at
from undertow.algorithms.discrete.kernels.semiring import SUM
from undertow.arrays import Floats, Ints, IntsIn1, IntsIn2, Out1
from undertow.compiled.calls import call_python, invoke
from undertow.compiled.jit import inline, kernel, subroutine
from undertow.compiled.memory import accessor, assign, clear, floats_at, location, prefetch
from undertow.compiled.simd import borrow, item, put

_starts_of = accessor(int, "work", "starts", "most_blocks")  # the first step of each block
_shapes_of = accessor(int, "shapes", 0, cursor.ANY_LENGTH, 2)  # each slice's rows of evidence and of answers
_edges_of = accessor(float, "edges", 0, 4, "pieces", "states")
_start_beliefs_of = accessor(float, "start_beliefs", 0, "pieces", "states")
_last_beliefs_of = accessor(float, "last_beliefs", 0, "pieces", "states")
_weights_of = accessor(float, "weights", 0, "pieces")
_scores_of = accessor(float, "last_beliefs", 0, cursor.ANY_LENGTH)
_EVIDENCE, _STATISTICS = np.int64(0), np.int64(1)  # Numba would compile a helper again for each plain integer
_OWNED, _ANSWERS = np.int64(0), np.int64(1)
_FLOOR = 1e-295  # far more than underflow can take from an entry in one step


@inline
def _belief_at(sweep: at.Sweep, place: int) -> Floats:
    """A belief that is kept outside the block, as (states, lanes)."""
    return floats_at(sweep.work, place, (sweep.states, sweep.width))  # type: ignore[no-any-return]


@subroutine
def _advance(sweep: at.Sweep, place: int, floor: float) -> float:
    """Run the forward stage over the block, from the belief at `place` and back into it."""
    belief, last = _belief_at(sweep, place), cursor.beliefs_of(sweep)[sweep.steps]
    assign(_belief_at(sweep, sweep.beliefs), belief)
    risk = invoke(sweep.forward, (sweep, floor))
    if sweep.time + sweep.steps == sweep.lags and sweep.warm_mark >= 0:
        for lane in range(sweep.width):
            if item(cursor.lanes_of(sweep), (lane, at.LIVE)):  # a lane that starts in mid-sequence knows nothing
                for k in range(sweep.states):
                    put(last, (k, lane), sweep.semiring == SUM)
    assign(belief, last)
    return float(risk)


@subroutine
def _apply_all(sweep: at.Sweep, terms: at.Terms, learning: np.int64) -> None:
    for index in range(len(terms)):
        if terms[index].phase == sweep.phase and (terms[index].totals >= 0 or not learning):
            invoke(sweep.apply, (sweep, terms[index], index, learning))


@inline
def _start_group(sweep: at.Sweep, pieces: Ints) -> int:
    """Deal the pieces to the lanes, and cut their steps into blocks. Returns the number of blocks.

    Each block follows one slice, and each mark ends one.
    """
    lanes, starts, future = cursor.lanes_of(sweep), _starts_of(sweep), cursor.future_of(sweep)
    clear(lanes)  # idle lanes have no rows
    clear(cursor.totals_of(sweep))
    for lane in range(sweep.group_size):
        for field in range(at.PIECE_SIZE):
            put(lanes, (lane, field), item(pieces, (item(cursor.group_of(sweep), lane), field)))
    for entry in range(future.size):
        put(future, entry, sweep.semiring == SUM and not sweep.backtracking)
    count, time, steps = 0, 0, item(lanes, (0, at.LENGTH))
    while time < steps:
        put(starts, count, time)
        count += 1
        stop = min(steps, time + (1 if sweep.age + time < sweep.lags else sweep.block_steps))
        stop = sweep.last_mark + 1 if time <= sweep.last_mark < stop else stop
        time = sweep.warm_mark + 1 if time <= sweep.warm_mark < stop else stop
    put(starts, count, steps)
    return count


@subroutine
def _go_to(sweep: at.Sweep, block: int) -> bool:
    """Make this block the current one. Returns whether it ends at a mark."""
    sweep.time, last = item(_starts_of(sweep), block), item(_starts_of(sweep), block + 1) - 1
    sweep.steps, sweep.phase = last + 1 - sweep.time, min(sweep.age + sweep.time, sweep.lags)
    sweep.belief_rows, sweep.columns = sweep.steps + 1, (sweep.steps * sweep.width + 15) // 16 * 16
    sweep.evidence_rows = item(_shapes_of(sweep), (sweep.phase, 0))
    sweep.answer_rows = item(_shapes_of(sweep), (sweep.phase, 1))
    sweep.beliefs = sweep.slots + block % sweep.kept_blocks * sweep.slot_size
    sweep.scale = sweep.beliefs + sweep.slot_scale
    sweep.evidence = sweep.scale + sweep.columns
    sweep.unpolled += sweep.steps
    if sweep.unpolled > sweep.poll_steps:
        sweep.unpolled = 0
        call_python(sweep.python, (-1, 0, 0, 0, 0))
    return bool((last == sweep.warm_mark) | (last == sweep.last_mark))


@inline
def _filter(sweep: at.Sweep, terms: at.Terms) -> float:
    """Take the belief through the block. Returns the forward stage's risk."""
    clear(cursor.offset_of(sweep))
    _apply_all(sweep, terms, _EVIDENCE)
    return _advance(sweep, sweep.belief, 0.0)


@subroutine
def _answer(sweep: at.Sweep, sinks: at.Sinks) -> None:
    """Run the back stage, and send its answers to their sinks."""
    for lane in range(sweep.width):
        put(cursor.ends_of(sweep), lane, item(cursor.lanes_of(sweep), (lane, at.LENGTH)) - 1 - sweep.time)
    invoke(sweep.back, (sweep,))
    for index in range(len(sinks)):
        if sinks[index].phase == sweep.phase:
            invoke(sinks[index].scatter, (sweep, sinks[index]))


@inline
def _checkpoint(sweep: at.Sweep, block: int) -> int:
    """The place of the belief before the run of kept blocks that holds this one."""
    return int(sweep.checkpoints + block // sweep.kept_blocks * sweep.states * sweep.width)


@inline
def _go_forward(sweep: at.Sweep, terms: at.Terms, sinks: at.Sinks, count: int) -> bool:
    """Filter and score every block. Returns False if underflow has changed the answer."""
    floored = 0
    for block in range(count):
        if sweep.returns and block % sweep.kept_blocks == 0:
            assign(_belief_at(sweep, _checkpoint(sweep, block)), _belief_at(sweep, sweep.belief))
        at_mark = _go_to(sweep, block)
        risk = _filter(sweep, terms)
        if not floored and risk < at.NO_RISK and risk * sweep.mixing < at.SMALLEST_SAFE:
            floored = 1
            assign(_belief_at(sweep, sweep.upper), cursor.beliefs_of(sweep))
        if floored and (not sweep.floor_disagrees or invoke(sweep.floor_disagrees, (sweep,))):
            return False
        blocks.mark_owned(sweep)
        blocks.add_log_likelihoods(sweep)
        if sweep.note_impossible:
            invoke(sweep.note_impossible, (sweep,))
        if sweep.note_last:
            invoke(sweep.note_last, (sweep,))
        if at_mark:
            invoke(sweep.note_edges, (sweep, floored, 0))
        if sweep.back and not sweep.returns:
            _answer(sweep, sinks)
    return True


@inline
def _go_back(sweep: at.Sweep, terms: at.Terms, sinks: at.Sinks, count: int) -> None:
    """Answer for every block, last first, filtering each run of kept blocks again from its checkpoint."""
    for block in range(count - 1, -1, -1):
        if block < count - 1 and (block + 1) % sweep.kept_blocks == 0:
            assign(_belief_at(sweep, sweep.belief), _belief_at(sweep, _checkpoint(sweep, block)))
            for again in range(block + 1 - sweep.kept_blocks, block + 1):
                _go_to(sweep, again)
                _filter(sweep, terms)
        at_mark = _go_to(sweep, block)
        prefetch(cursor.beliefs_of(sweep))
        prefetch(cursor.scale_of(sweep))
        prefetch(cursor.evidence_of(sweep))
        if at_mark:
            invoke(sweep.note_edges, (sweep, 0, 1))
        if sweep.learning:
            blocks.mark_owned(sweep)
        if sweep.apply_weights:
            invoke(sweep.apply_weights, (sweep, _OWNED))
        _answer(sweep, sinks)
        if sweep.apply_weights:
            invoke(sweep.apply_weights, (sweep, _ANSWERS))
        if sweep.learning:
            _apply_all(sweep, terms, _STATISTICS)


@kernel
def run_sweep(record: at.Sweeps, terms: at.Terms, sinks: at.Sinks, pieces: IntsIn2, order: IntsIn1, out: Out1) -> int:
    """Run every `group_stride`-th group of the pieces in `order`, and write each one's log-likelihood to `out`.

    Returns UNDERFLOW or the first impossible row.
    """
    sweep, terms, sinks = record[0], borrow(terms), borrow(sinks)
    sweep.order, sweep.pieces, sweep.impossible = location(order), len(pieces), at.NONE_IMPOSSIBLE
    assign(cursor.memory_of(sweep), floats_at(sweep.constants, 0, (sweep.belief,)))
    for first in range(sweep.first_group * sweep.width, len(order), sweep.group_stride * sweep.width):
        sweep.group, sweep.group_size = first, min(sweep.width, len(order) - first)
        count = _start_group(sweep, pieces)
        if sweep.take_start:
            invoke(sweep.take_start, (sweep,))
        if not _go_forward(sweep, terms, sinks, count):
            return at.UNDERFLOW
        if sweep.returns:
            _go_back(sweep, terms, sinks, count)
        totals = cursor.totals_of(sweep)
        if sweep.width == 1:  # one lane has its total in parts
            for part in range(1, len(totals)):
                put(totals, 0, item(totals, 0) + item(totals, part))
        for lane in range(sweep.group_size):
            put(out, item(order, first + lane), item(totals, lane))
    return int(sweep.impossible)


# Steps that only some sweeps take. Each is a kernel of its own, so the others never pay to compile it.


@kernel
def floor_disagrees(sweep: at.Sweep) -> float:
    """Underflow only loses mass, and a floor under every entry only adds it: if the two agree, both are right."""
    own, lower = (sweep.beliefs, sweep.scale), cursor.scale_of(sweep)
    sweep.beliefs, sweep.scale = sweep.upper_beliefs, sweep.upper_scale
    _advance(sweep, sweep.upper, _FLOOR)
    upper, agree = cursor.scale_of(sweep), True
    sweep.beliefs, sweep.scale = own
    for t in range(sweep.steps * sweep.width):
        agree &= abs(upper[t] - lower[t]) < 1e-14 * lower[t]
    return 0.0 if agree else 1.0


@kernel
def note_impossible(sweep: at.Sweep) -> None:
    """Only logs can tell that a row is impossible."""
    scale, owned, dead = cursor.scale_of(sweep), cursor.owned_of(sweep), False
    for total in cursor.totals_of(sweep):
        dead |= total == -math.inf
    if not dead:
        return
    for t in range(sweep.steps * sweep.width):
        if scale[t] == -math.inf and owned[t]:
            step, lane = t // sweep.width, t % sweep.width
            sweep.impossible = min(sweep.impossible, cursor.lanes_of(sweep)[lane, at.FIRST] + sweep.time + step)


@kernel
def note_edges(sweep: at.Sweep, floored: int, returning: int) -> None:
    """At a mark, note each piece's belief as finite logs; on the way back, its posterior or its path's state."""
    side = (sweep.time + sweep.steps - 1 == sweep.last_mark) + 2 * returning
    past = _belief_at(sweep, sweep.upper) if floored else cursor.beliefs_of(sweep)[sweep.steps]
    future, linear = cursor.future_of(sweep), sweep.semiring == SUM
    for lane, piece in enumerate(cursor.group_of(sweep)):
        for k in range(sweep.states):
            if not returning:
                value = math.log(past[k, lane] + 1e-300) if linear else max(past[k, lane], -1e300)
            elif sweep.backtracking:
                value = future[0, lane]
            else:
                value = past[k, lane] * future[k, lane] if linear else math.exp(past[k, lane] + future[k, lane])
            _edges_of(sweep)[side, piece, k] = value


@kernel
def apply_weights(sweep: at.Sweep, to: int) -> None:
    """Weigh each owned row, which scales the counts of tables; or the posteriors, which scales all other statistics."""
    owned, answers = cursor.owned_of(sweep), cursor.answers_of(sweep)
    if to == _OWNED:
        for lane, piece in enumerate(cursor.group_of(sweep)):
            for step in range(sweep.steps):
                owned[step * sweep.width + lane] *= _weights_of(sweep)[piece]
    else:
        for entry in range(len(answers)):
            for t in range(len(owned)):
                answers[entry, t] *= owned[t]


@kernel
def take_start(sweep: at.Sweep) -> None:
    """Continue from the log belief that is given for each piece."""
    group, belief = cursor.group_of(sweep), _belief_at(sweep, sweep.belief)
    for lane in range(sweep.width):
        for k in range(sweep.states):
            value = _start_beliefs_of(sweep)[group[min(lane, len(group) - 1)], k]
            belief[k, lane] = math.exp(value) if sweep.semiring == SUM else value


@kernel
def note_last(sweep: at.Sweep) -> None:
    """Where a piece's own rows end in this block, note the logs of its belief."""
    for lane, piece in enumerate(cursor.group_of(sweep)):
        step = cursor.lanes_of(sweep)[lane, at.OWN_TO] - sweep.time
        if 0 < step <= sweep.steps:
            for k in range(sweep.states):
                value = cursor.beliefs_of(sweep)[step, k, lane]
                _last_beliefs_of(sweep)[piece, k] = math.log(value) if sweep.semiring == SUM else value


@kernel
def note_scores(sweep: at.Sweep) -> None:
    """Takes the place of `note_last`, and notes the log-likelihood of each row given those before it."""
    scale, offset, owned = cursor.scale_of(sweep), cursor.offset_of(sweep), cursor.owned_of(sweep)
    for lane in range(sweep.width):
        first = cursor.lanes_of(sweep)[lane, at.FIRST] + sweep.time
        for step in range(sweep.steps):
            t = step * sweep.width + lane
            if owned[t]:
                _scores_of(sweep)[first + step] = offset[t] + (
                    math.log(scale[t]) if sweep.semiring == SUM else scale[t]
                )
