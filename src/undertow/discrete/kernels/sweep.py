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

import math
from typing import Any, NamedTuple

import numpy as np

from undertow.arrays import Floats, In1, In2, Ints, IntsIn1, IntsIn2, Out1, Out2, Out3
from undertow.compiled.addresses import call_python, floats_at, ints_at, invoke, location, prefetch
from undertow.compiled.jit import inline, kernel, subroutine
from undertow.compiled.simd import borrow, put
from undertow.discrete.kernels import blocks
from undertow.discrete.kernels.layout import (
    FIRST,
    LENGTH,
    LIVE,
    NO_RISK,
    OWN_FROM,
    OWN_TO,
    SMALLEST_SAFE,
    Jobs,
    Sinks,
    Terms,
)
from undertow.discrete.kernels.products import copy
from undertow.discrete.kernels.ring import SUM

UNDERFLOW = -1  # a state too improbable for float64 turned out to matter
NONE_IMPOSSIBLE = 2**62
_FLOOR = 1e-295  # far more than underflow can take from an entry in one step
_NAN_BITS = int(np.array(np.nan).view(np.int64))
_ANY_LENGTH = 2**40  # rows of an array that comes by address
_plain: Any = np.int64  # Numba would compile a helper again for each literal argument


class _Block(NamedTuple):
    """Steps `time` to `time + steps` of every lane."""

    time: int
    steps: int
    phase: int
    beliefs: Floats
    scale: Floats
    evidence: Floats


@inline
def _floats(work: int, at: int, count: int) -> Floats:
    return floats_at(work + 8 * at, (count,))  # type: ignore[no-any-return]


@inline
def _block_starts(job: Any, steps: int, starts: Ints) -> int:
    """Cut `steps` so that each block follows one slice, and each mark ends one. Returns their number."""
    count = time = 0
    while time < steps:
        starts[count], count = time, count + 1
        stop = min(steps, time + (1 if job.age + time < job.lags else job.block_steps))
        stop = job.last_mark + 1 if time <= job.last_mark < stop else stop
        time = job.warm_mark + 1 if time <= job.warm_mark < stop else stop
    starts[count] = steps
    return count


@inline
def _block(job: Any, work: int, shapes: Ints, starts: Ints, index: int) -> _Block:
    time, steps = starts[index], starts[index + 1] - starts[index]
    phase, columns = min(job.age + time, job.lags), (steps * job.width + 15) // 16 * 16
    slot = job.slots + index % job.kept_blocks * job.slot_size
    scale = _floats(work, slot + job.slot_scale, columns)
    evidence = floats_at(location(scale) + 8 * columns, (shapes[phase, 0], columns))
    return _Block(time, steps, phase, _floats(work, slot, (steps + 1) * job.belief_size), scale, evidence)


@subroutine
def _apply_terms(
    job: Any, work: int, terms: Any, sources: Ints, lanes: Ints, block: _Block, statistics: int
) -> None:
    """Write a block's evidence. Or, given the address of `statistics`, add to those from its answers."""
    columns, spare = len(block.scale), work + 8 * job.spare
    room = ints_at(work + 8 * job.ends, (job.width,))
    begin, end = (OWN_FROM, OWN_TO) if statistics else (LIVE, LENGTH)
    base = work + 8 * job.answers if statistics else location(block.evidence)
    for index in range(len(terms)):
        term = terms[index]
        if term.phase != block.phase or (statistics and term.totals < 0):
            continue
        rows = floats_at(base + 8 * term.start * columns, (term.size, columns))
        codes = ints_at(spare, (columns * (term.codes >= 0),))
        x = floats_at(spare + 8 * columns, (term.dims, columns))
        if term.codes >= 0:
            source, out = ints_at(sources[term.codes], (_ANY_LENGTH,)), ints_at(spare, (1, columns))
            blocks.gather(source, lanes, begin, end, block.time, block.steps, _plain(-1), room, out)
        if term.values >= 0:
            source, out = ints_at(sources[term.values], (_ANY_LENGTH,)), ints_at(location(x), x.shape)
            blocks.gather(source, lanes, begin, end, block.time, block.steps, _plain(_NAN_BITS), room, out)
        table = floats_at(term.table, (term.states, term.table_columns))
        entries = ints_at(term.entries, (term.size, term.entries_columns))
        totals = floats_at(statistics + 8 * term.totals, (term.states, term.totals_columns))
        full = floats_at(location(x) + 8 * x.size, (term.states, columns)) if term.entries else rows
        if statistics and term.tally:
            invoke(term.tally, (rows, entries, codes, full if term.entries else totals))
        if term.values >= 0 and not term.density:
            call_python(
                job.python,
                (index, (location(x) - work) // 8, (location(full) - work) // 8, columns, statistics),
            )
        elif term.values >= 0 and statistics:
            invoke(term.statistics, (table, x, full, totals))
        elif term.values >= 0:
            invoke(term.density, (table, x, full))
        if not statistics and term.combine:
            invoke(term.combine, (full if term.entries else table, entries, codes, term.how, rows))
        if not statistics and term.logs:
            invoke(job.weigh, (rows, _floats(work, job.offset, columns)))


@subroutine
def _advance(
    job: Any, memory: Floats, code: Ints, lanes: Ints, block: _Block, belief: Floats, floor: float
) -> float:
    """The forward stage, from `belief` and back into it."""
    time, steps, phase, beliefs, scale, evidence = block
    size = len(belief)
    copy(beliefs, 0, belief, 0, size)
    risk = invoke(job.forward, (memory, code, phase, steps, evidence, scale, beliefs, floor))
    for lane in range(
        job.width if time + steps == job.lags else 0
    ):  # a lane that starts in mid-sequence knows nothing
        for entry in range(lane, size if lanes[lane, LIVE] else 0, job.width):
            beliefs[steps * size + entry] = 1.0 if job.ring == SUM else 0.0
    copy(belief, 0, beliefs, steps * size, size)
    return float(risk)


@inline
def _floor_agrees(
    job: Any, work: int, memory: Floats, code: Ints, lanes: Ints, block: _Block, upper: Floats
) -> bool:
    """Underflow only loses mass, and a floor under every entry only adds it: if the two agree, both are right."""
    beliefs, scale = (
        _floats(work, job.upper_beliefs, len(block.beliefs)),
        _floats(work, job.upper_scale, len(block.scale)),
    )
    _advance(
        job,
        memory,
        code,
        lanes,
        _Block(block.time, block.steps, block.phase, beliefs, scale, block.evidence),
        upper,
        _FLOOR,
    )
    agree = True
    for column in range(block.steps * job.width):
        agree &= abs(scale[column] - block.scale[column]) < 1e-14 * block.scale[column]
    return agree


@inline
def _first_impossible(job: Any, lanes: Ints, block: _Block, owned: Floats, totals: Floats) -> int:
    dead, row = False, NONE_IMPOSSIBLE
    for lane in range(len(totals)):
        dead |= totals[lane] == -math.inf
    for column in range(block.steps * job.width if dead else 0):
        if block.scale[column] == -math.inf and owned[column]:
            row = min(row, lanes[column % job.width, FIRST] + block.time + column // job.width)
    return row


@subroutine
def _record_edges(
    job: Any, group: Ints, block: _Block, belief: Floats, future: Floats, edges: Floats
) -> None:
    """At a mark, note each piece's belief, as finite logs; or with `future`, its posterior or its path's state."""
    last = block.time + block.steps - 1
    for lane in range(len(group) if last == job.warm_mark or last == job.last_mark else 0):
        for entry in range(edges.shape[2]):
            at = entry * job.width + lane
            if not len(future):
                value = math.log(belief[at] + 1e-300) if job.ring == SUM else max(belief[at], -1e300)
            elif job.tracing:
                value = future[lane]
            else:
                value = belief[at] * future[at] if job.ring == SUM else math.exp(belief[at] + future[at])
            edges[(last == job.last_mark) + 2 * (len(future) > 0), group[lane], entry] = value


@inline
def _fetch(block: _Block) -> None:
    """Bring a kept block back into the cache in order, which is far faster than as the back stage reads it."""
    for line in range(location(block.beliefs), location(block.evidence) + 8 * block.evidence.size, 64):
        prefetch(line)


@inline
def _answer(
    job: Any,
    work: int,
    memory: Floats,
    code: Ints,
    sinks: Any,
    sources: Ints,
    lanes: Ints,
    block: _Block,
    count: int,
) -> None:
    """The back stage, with `count` rows of answers, which then go to their sinks."""
    time, steps, phase, beliefs, scale, evidence = block
    columns, ends = len(scale), ints_at(work + 8 * job.ends, (job.width,))
    for lane in range(job.width):
        ends[lane] = lanes[lane, LENGTH] - 1 - time
    answers = floats_at(work + 8 * job.answers, (count, columns))
    spare, owned = (
        floats_at(work + 8 * job.spare, (job.spare_rows, columns)),
        _floats(work, job.owned, columns),
    )
    seed = job.seed + (lanes[0, FIRST] + time) * 2**24  # each block draws from a stretch of its own
    invoke(
        job.back, (memory, code, phase, steps, evidence, scale, beliefs, owned, ends, seed, answers, spare)
    )
    for index in range(len(sinks)):
        sink = sinks[index]
        if sink.phase == phase:
            part = floats_at(location(answers) + 8 * sink.start * columns, (sink.size, columns))
            room = ints_at(location(spare), (max(sink.size, min(spare.size, max(2048 // job.width, 16))),))
            invoke(
                sink.scatter,
                (part, lanes, time, steps, room, floats_at(sources[sink.target], (_ANY_LENGTH,))),
            )


@kernel
def sweep(
    jobs: Jobs,
    workspace: Out1,
    code: IntsIn1,
    constants: In1,
    terms: Terms,
    sinks: Sinks,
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
    The starting and last beliefs, where they are not empty, are logs.
    """
    job, code, sources, terms, edges = jobs[0], borrow(code), borrow(sources), borrow(terms), borrow(edges)
    work, width, size, kept = (
        (location(workspace) + 63) // 64 * 64,
        job.width,
        job.belief_size,
        job.kept_blocks,
    )
    entries, impossible, unpolled = size // width, NONE_IMPOSSIBLE, 0
    memory, belief, upper = (
        _floats(work, 0, len(constants)),
        _floats(work, job.belief, size),
        _floats(work, job.upper, size),
    )
    future, totals = _floats(work, job.future, size), _floats(work, job.totals, max(width, 16))
    checkpoints, nothing = _floats(work, job.checkpoints, job.slots - job.checkpoints), _floats(work, 0, 0)
    lanes = ints_at(work + 8 * job.lanes, (width, 5))
    starts = ints_at(work + 8 * job.starts, (job.checkpoints - job.starts,))
    copy(memory, 0, constants, 0, len(constants))

    for first in range(job.first_group * width, len(order), job.group_stride * width):
        group = ints_at(location(order) + 8 * first, (min(width, len(order) - first),))
        for lane in range(width):
            piece = group[min(lane, len(group) - 1)]
            for field in range(5):
                lanes[lane, field] = (
                    pieces[piece, field] if lane < len(group) else 0
                )  # idle lanes have no rows
            for entry in range(entries):
                start = start_beliefs[piece, entry] if len(start_beliefs) else 0.0
                belief[entry * width + lane] = (
                    math.exp(start) if job.ring == SUM and len(start_beliefs) else start
                )
                future[entry * width + lane] = job.ring == SUM and not job.tracing
        for lane in range(len(totals)):
            totals[lane] = 0.0
        count = _block_starts(job, lanes[0, LENGTH], starts)

        # `index` runs up the blocks and then down. Those from `origin` up to `ready` are in their slots.
        index, origin, ready, returning, floored = 0, 0, 0, False, False
        while 0 <= index < count:
            if returning and index < origin:
                origin = ready = index - index % kept
                copy(belief, 0, checkpoints, origin // kept * size, size)
            elif job.returns and not returning and index % kept == 0:
                origin = index
                copy(checkpoints, origin // kept * size, belief, 0, size)
            block = _block(job, work, shapes, starts, min(index, ready))
            offset, owned = (
                _floats(work, job.offset, len(block.scale)),
                _floats(work, job.owned, len(block.scale)),
            )
            if (unpolled := unpolled + block.steps) > job.poll_steps:
                unpolled = 0
                call_python(job.python, (-1, 0, 0, 0, 0))
            if job.learning or not returning:
                blocks.mark_owned(lanes, block.time, block.steps, owned)

            if ready <= index:
                for column in range(len(offset)):
                    put(offset, column, 0.0)
                _apply_terms(job, work, terms, sources, lanes, block, _plain(0))
                risk = _advance(job, memory, code, lanes, block, belief, 0.0)
                ready += 1
                if returning:
                    continue
                if not floored and risk < NO_RISK and risk * job.mixing < SMALLEST_SAFE:
                    floored = True
                    copy(upper, 0, block.beliefs, 0, size)
                if floored and not _floor_agrees(job, work, memory, code, lanes, block, upper):
                    return UNDERFLOW
                blocks.account(block.scale, job.ring != SUM, offset, owned, totals)
                impossible = min(impossible, _first_impossible(job, lanes, block, owned, totals))
                _record_edges(job, group, block, upper if floored else belief, nothing, edges)
                for lane in range(len(group) if len(last_beliefs) else 0):
                    step = lanes[lane, OWN_TO] - block.time
                    for entry in range(entries if 0 < step <= block.steps else 0):
                        value = block.beliefs[step * size + entry * width + lane]
                        last_beliefs[group[lane], entry] = math.log(value) if job.ring == SUM else value
            else:
                _fetch(block)
                _record_edges(
                    job,
                    group,
                    block,
                    _floats(location(block.beliefs), block.steps * size, size),
                    future,
                    edges,
                )

            if returning or (job.back and not job.returns):
                _answer(job, work, memory, code, sinks, sources, lanes, block, shapes[block.phase, 1])
                if job.learning:
                    _apply_terms(job, work, terms, sources, lanes, block, location(statistics))
            if returning:
                index -= 1
            elif job.returns and index == count - 1:
                returning = True
            else:
                index += 1

        for lane in range(1, len(totals) if width == 1 else 0):
            totals[0] += totals[lane]
        for lane in range(len(group)):
            log_likelihoods[group[lane]] = totals[lane]
    return impossible
