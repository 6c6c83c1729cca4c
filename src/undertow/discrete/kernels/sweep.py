"""Takes groups of lanes forward and back through all their rows, in one compiled call.

Steps run in blocks that fit the cache. Blocks are kept for the backward pass up to a budget; past it, only the
belief at the start of each run of kept blocks is, and the run is recomputed. The stages come by address:

forward(memory, code, phase, steps, evidence, scale, beliefs, floor)
    From the first of `beliefs`, fills in the rest, and each row's likelihood in `scale`. Returns the least
    scale among the steps at which an entry of the belief was unsafely small.
back(memory, code, phase, steps, evidence, scale, beliefs, owned, ends, seed, answers, spare)
    Fills `answers` with posteriors, or with a path's states as integers. The backward message, or the path's
    state, waits in `memory` for the block before. `ends` is the step of each lane's last row.
"""

from typing import Any

import numpy as np

from undertow.arrays import In1, In2, IntsIn1, IntsIn2, Out1, Out2, Out3
from undertow.compiled.addresses import call_python, clear, floats_at, ints_at, invoke, location, move, prefetch
from undertow.compiled.jit import inline, kernel, subroutine
from undertow.compiled.simd import borrow, item, put
from undertow.discrete.kernels import blocks
from undertow.discrete.kernels import layout as at
from undertow.discrete.kernels.cursor import ANY_LENGTH, advance, copy_belief, floats, integers, lanes_of, source, table
from undertow.discrete.kernels.ring import SUM

_NAN_BITS = int(np.array(np.nan).view(np.int64))
_PLAIN: Any = np.int64  # Numba would compile a helper again for a literal argument


@subroutine
def _apply(job: Any, term: Any, index: int, statistics: int) -> None:
    """Write a term into the block's evidence. Or, given the address of `statistics`, add to them from its answers."""
    x_at = job.spare + job.columns
    rows_at = (job.answers if statistics else job.evidence) + term.start * job.columns
    full_at = x_at + term.dims * job.columns if term.entries else rows_at
    begin, end = (at.OWN_FROM, at.OWN_TO) if statistics else (at.LIVE, at.LENGTH)
    for position, blank, to, dims in ((term.codes, -1, job.spare, 1), (term.values, _NAN_BITS, x_at, term.dims)):
        if position >= 0:
            data, out = (ints_at(source(job, position), (ANY_LENGTH,)), ints_at(job.work + 8 * to, (dims, job.columns)))
            blocks.gather(
                data, lanes_of(job), begin, end, job.time, job.steps, blank, integers(job, job.ends, job.width), out
            )
    codes, x = integers(job, job.spare, job.columns * (term.codes >= 0)), table(job, x_at, term.dims)
    rows, full = table(job, rows_at, term.size), table(job, full_at, term.states)
    parameters = floats_at(term.table, (term.states, term.table_columns))
    entries = ints_at(term.entries, (term.size, term.entries_columns))
    totals = floats_at(statistics + 8 * term.totals, (term.states, term.totals_columns))
    if statistics and term.tally:
        invoke(term.tally, (rows, entries, codes, full if term.entries else totals))
    if term.values >= 0 and not term.density:
        call_python(job.python, (index, x_at, full_at, job.columns, statistics))
    elif term.values >= 0 and statistics:
        invoke(term.statistics, (parameters, x, full, totals))
    elif term.values >= 0:
        invoke(term.density, (parameters, x, full))
    if not statistics and term.combine:
        invoke(term.combine, (full if term.entries else parameters, entries, codes, term.how, rows))
    if not statistics and term.logs:
        invoke(job.weigh, (rows, floats(job, job.offset, job.columns)))


@subroutine
def _apply_all(job: Any, terms: Any, statistics: int) -> None:
    for index in range(len(terms)):
        if terms[index].phase == job.phase and (terms[index].totals >= 0 or not statistics):
            _apply(job, terms[index], index, statistics)


@inline
def _start_group(job: Any, pieces: Any) -> int:
    """Deal the pieces to the lanes, and cut their steps into blocks. Returns the number of blocks.

    Each block follows one slice, and each mark ends one.
    """
    clear(job.work + 8 * job.lanes, 5 * job.width)  # idle lanes have no rows
    clear(job.work + 8 * job.totals, max(job.width, 16))
    for lane in range(job.group_size):
        piece = item(ints_at(job.group, (job.group_size,)), lane)
        move(job.work + 8 * (job.lanes + 5 * lane), location(pieces) + 8 * 5 * piece, 5)
    for entry in range(job.belief_size):
        put(floats(job, job.future, job.belief_size), entry, job.ring == SUM and not job.tracing)
    starts, steps = integers(job, job.starts, job.checkpoints - job.starts), item(lanes_of(job), at.LENGTH)
    count = time = 0
    while time < steps:
        put(starts, count, time)
        count, stop = count + 1, min(steps, time + (1 if job.age + time < job.lags else job.block_steps))
        stop = job.last_mark + 1 if time <= job.last_mark < stop else stop
        time = job.warm_mark + 1 if time <= job.warm_mark < stop else stop
    put(starts, count, steps)
    return count


@inline
def _go_to(job: Any, shapes: Any, index: int) -> bool:
    """Make block `index` the current one. Returns whether it ends at a mark."""
    starts = integers(job, job.starts, job.checkpoints - job.starts)
    job.time, last = item(starts, index), item(starts, index + 1) - 1
    job.steps, job.phase = last + 1 - job.time, min(job.age + job.time, job.lags)
    job.columns = (job.steps * job.width + 15) // 16 * 16
    job.evidence_rows, job.answer_rows = item(shapes, 2 * job.phase), item(shapes, 2 * job.phase + 1)
    job.beliefs = job.slots + index % job.kept_blocks * job.slot_size
    job.scale = job.beliefs + job.slot_scale
    job.evidence = job.scale + job.columns
    return bool((last == job.warm_mark) | (last == job.last_mark))


@inline
def _answer(job: Any, sinks: Any) -> None:
    """Run the back stage, and send its answers to their sinks."""
    lanes, ends = lanes_of(job), integers(job, job.ends, job.width)
    for lane in range(job.width):
        put(ends, lane, item(lanes, 5 * lane + at.LENGTH) - 1 - job.time)
    seed = job.seed + (item(lanes, at.FIRST) + job.time) * 2**24  # each block draws from a stretch of its own
    memory, code = floats(job, 0, job.belief), ints_at(job.code, (ANY_LENGTH,))
    evidence, scale = table(job, job.evidence, job.evidence_rows), floats(job, job.scale, job.columns)
    beliefs, owned = (floats(job, job.beliefs, (job.steps + 1) * job.belief_size), floats(job, job.owned, job.columns))
    answers, spare = table(job, job.answers, job.answer_rows), table(job, job.spare, job.spare_rows)
    invoke(job.back, (memory, code, job.phase, job.steps, evidence, scale, beliefs, owned, ends, seed, answers, spare))
    for index in range(len(sinks)):
        sink = sinks[index]
        if sink.phase == job.phase:
            part = table(job, job.answers + sink.start * job.columns, sink.size)
            room = integers(job, job.spare, max(sink.size, min(spare.size, 2048 // job.width)))
            invoke(
                sink.scatter,
                (part, lanes, job.time, job.steps, room, floats_at(source(job, sink.target), (ANY_LENGTH,))),
            )


@kernel
def sweep(
    jobs: at.Jobs,
    workspace: Out1,
    code: IntsIn1,
    constants: In1,
    terms: at.Terms,
    sinks: at.Sinks,
    shapes: IntsIn2,
    sources: IntsIn1,
    pieces: IntsIn2,
    order: IntsIn1,
    start_beliefs: In2,
    last_beliefs: Out2,
    log_likelihoods: Out1,
    edges: Out3,
    statistics: Out1,
) -> int:
    """Run every `group_stride`-th group of the pieces in `order`. Returns UNDERFLOW or the first impossible row.

    `shapes` has each slice's rows of evidence and of answers, and `sources` the addresses of data and results.
    """
    job, terms = jobs[0], borrow(terms)
    job.work, job.code, job.sources = (location(workspace) + 63) // 64 * 64, location(code), location(sources)
    job.edges, job.pieces, job.impossible = location(edges), len(pieces), at.NONE_IMPOSSIBLE
    move(job.work, location(constants), len(constants))
    kept, unpolled, first = job.kept_blocks, 0, job.first_group * job.width
    while first < len(order):
        job.group, job.group_size = location(order) + 8 * first, min(job.width, len(order) - first)
        count, totals = _start_group(job, pieces), floats(job, job.totals, max(job.width, 16))
        if job.take_start:
            invoke(job.take_start, (job, location(start_beliefs)))

        # `index` runs up the blocks and then down. Those from `origin` up to `ready` are in their slots.
        index, origin, ready, returning, floored = 0, 0, 0, False, False
        while 0 <= index < count:
            checkpoint = job.checkpoints + index // kept * job.belief_size
            if returning and index < origin:
                origin = ready = index - index % kept
                copy_belief(job, job.belief, checkpoint)
            elif job.returns and not returning and index % kept == 0:
                origin = index
                copy_belief(job, checkpoint, job.belief)
            at_mark, advancing = _go_to(job, shapes, min(index, ready)), ready <= index
            offset, owned = floats(job, job.offset, job.columns), floats(job, job.owned, job.columns)
            if (unpolled := unpolled + job.steps) > job.poll_steps:
                unpolled = 0
                call_python(job.python, (-1, 0, 0, 0, 0))
            if job.learning or not returning:
                blocks.mark_owned(lanes_of(job), job.time, job.steps, owned)

            if advancing:
                clear(location(offset), job.columns)
                _apply_all(job, terms, _PLAIN(0))
                risk, ready = advance(job, job.belief, job.beliefs, job.scale, 0.0), ready + 1
                if returning:
                    continue
                if not floored and risk < at.NO_RISK and risk * job.mixing < at.SMALLEST_SAFE:
                    floored = True
                    copy_belief(job, job.upper, job.beliefs)
                if floored and (not job.floor_disagrees or invoke(job.floor_disagrees, (job,))):
                    return at.UNDERFLOW
                blocks.account(floats(job, job.scale, job.columns), job.ring != SUM, offset, owned, totals)
                if job.note_impossible:
                    invoke(job.note_impossible, (job,))
                if job.note_last:
                    invoke(job.note_last, (job, location(last_beliefs)))
            else:  # fetching a kept block in order is far faster than as the back stage reads it
                for line in range(job.beliefs, job.evidence + job.evidence_rows * job.columns, 8):
                    prefetch(job.work + 8 * line)
            if at_mark:
                belief = job.upper if floored and advancing else job.beliefs + job.steps * job.belief_size
                invoke(job.note_edges, (job, belief, int(returning)))

            if returning or (job.back and not job.returns):
                _answer(job, sinks)
                if job.learning:
                    _apply_all(job, terms, location(statistics))
            turning = job.returns and index == count - 1 and not returning
            index, returning = index + (0 if turning else -1 if returning else 1), returning or turning

        for lane in range(max(job.group_size, len(totals) * (job.width == 1))):  # one lane has its total in parts
            piece = item(order, first + lane % job.width)
            put(log_likelihoods, piece, item(totals, lane) + (item(log_likelihoods, piece) if lane >= job.width else 0))
        first += job.group_stride * job.width
    return int(job.impossible)
