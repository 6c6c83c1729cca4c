"""The entry points: all passes over some whole sequences, or over one block of a long one."""

import math
from collections.abc import Callable

from undertow.arrays import In2, In3, IntsIn1, IntsIn2, IntsOut1, IntsOut2, Out1, Out2
from undertow.compiled.jit import kernel, kernel_family
from undertow.compiled.pointers import after
from undertow.gaussian.kernels.algebra import clear, copy, padded
from undertow.gaussian.kernels.covariances import filter_covariances, smooth_covariances
from undertow.gaussian.kernels.layout import KNOWN, MEMBERS, SCALARS, SMOOTH, SPARE, Job, Span, entry_at
from undertow.gaussian.kernels.means import filter_means, smooth_means
from undertow.gaussian.kernels.vague import directions, hindsight


@kernel
def group(values: In2, which: IntsIn1, offsets: IntsIn1, slots: IntsOut1, links: IntsOut2) -> None:
    """Chain the sequences that have the same length, gaps and matrices.

    `links[0]` gets the next in a sequence's chain or -1, and `links[1]` the length of the chain that it heads
    or 0. `slots` is a hash table of -1s, longer than there are sequences.
    """
    p, cells = values.shape[1], after(values, 0)
    for sequence in range(len(offsets) - 2, -1, -1):
        first, rows = offsets[sequence], offsets[sequence + 1] - offsets[sequence]
        digest, gaps = rows * 0x2545F4914F6CDD1D, 0
        for at in range(rows * p):
            gap = math.isnan(cells[first * p + at])
            digest, gaps = digest + gap * (at + 1) * (at + 0x3779B97F4A7C15) * (at ^ 0x5BD1E995), gaps + gap
        for t in range(rows if len(which) else 0):
            digest = digest * 1000003 + which[first + t]
        slot = (digest >> 16) % len(slots)
        while slots[slot] >= 0:
            other = slots[slot]
            start = offsets[other]
            same = (
                links[2, other] == digest and links[3, other] == gaps and offsets[other + 1] - start == rows
            )
            for at in range(rows * p if same and gaps else 0):
                same &= math.isnan(cells[first * p + at]) == math.isnan(cells[start * p + at])
            for t in range(rows if same and len(which) else 0):
                same &= which[first + t] == which[start + t]
            if same:
                break
            slot = (slot + 1) % len(slots)
        other = slots[slot]
        slots[slot], links[0, sequence], links[1, sequence] = sequence, other, 1
        links[2, sequence], links[3, sequence] = digest, gaps
        if other >= 0:
            links[1, sequence], links[1, other] = links[1, other] + 1, 0


@kernel_family
def sweep(width: int) -> Callable[..., int]:
    def sweep(
        settings: IntsIn1,
        moves: In3,
        sensors: In3,
        which: IntsIn1,
        values: In2,
        drives: In2,
        offsets: IntsIn1,
        links: IntsIn2,
        beliefs: Out2,
        future: Out1,
        terms: Out1,
        means: Out2,
        spreads: Out2,
        scores: Out2,
        sums: Out1,
        work: Out1,
        indices: IntsOut1,
    ) -> int:
        """Returns a row that is impossible, or -1.

        Sequences go on from `beliefs` and `future`, and leave theirs there, unless those are empty; all zeros
        stand for the ends of a sequence. `engine.Plan` gives the `settings`, and the size of everything.
        """
        goal, start, size, rows = settings[0], settings[1], padded(width, settings[2]), settings[3]
        n, p, area = moves.shape[2], values.shape[1], size * size
        cell_size, entry_size, vague_size = settings[4], settings[5], settings[6]
        move = after(work, SCALARS * 2)
        spare = after(move, 3 * area + size + SCALARS)
        ahead = after(spare, SPARE * area)
        table = after(ahead, 4 * area + 3 * MEMBERS * size)
        filtered = after(table, (rows + 1) * entry_size)
        errors = after(filtered, ((rows + 1) * settings[7] + p) * size)
        vague = after(errors, ((rows + 2) * settings[7] * p + 7) // 8 * 8)
        job = Job(
            goal, start, n, size, p, drives.shape[1], settings[8] > 0,
            after(moves, 0), after(sensors, 0), int(len(moves) > 2), int(len(sensors) > 1), after(which, 0),
            after(values, 0), after(drives, 0), after(means, 0), after(spreads, 0), spreads.shape[1],
            after(scores, 0), after(sums, 0), (len(sums) - p * (size + p)) // (2 * area) - 1,
            move, spare, ahead, table, entry_size, cell_size, after(indices, 2 * MEMBERS), vague, vague_size,
            filtered, errors,
        )  # fmt: skip
        clear(width, move, 3 * area + size)
        move[3 * area + size] = impossible = -1
        firsts, chosen, own_terms = after(indices, 0), after(indices, MEMBERS), after(work, 0)
        carried, continued = len(beliefs) > 0, len(future) > 0 and future[-1] > 0
        for head in range(len(offsets) - 1):
            waiting = links[1, head]
            if waiting == 0:
                continue
            belief = after(beliefs, head * beliefs.shape[1] if carried else 0)
            opening = not (carried and belief[2 * area + size] > 0)
            span = Span(offsets[head], offsets[head + 1] - offsets[head], opening)
            clear(width, table, area)
            clear(width, vague, area)
            if not opening:
                copy(width, table, belief, area)
                copy(width, vague, after(belief, area), area)
            elif start != KNOWN:
                for i in range(n):
                    vague[i * size + i] = 1.0
            vague_rows = filter_covariances(width, job, span)
            if goal >= SMOOTH:
                if continued:
                    copy(width, ahead, after(future, 0), 4 * area + 3 * MEMBERS * size)
                else:
                    clear(width, ahead, area if start == KNOWN else 4 * area)
                    for i in range(0 if start == KNOWN else n):
                        hindsight(job)[2][i * size + i] = 1.0
                smooth_covariances(width, job, span, vague_rows, waiting)
            sequence = head
            while waiting:
                members = min(waiting, MEMBERS)
                clear(width, filtered, members * size)
                if not opening:
                    copy(width, filtered, after(belief, 2 * area), size)
                for member in range(members):
                    chosen[member], firsts[member], own_terms[member] = sequence, offsets[sequence], 0.0
                    sequence = links[0, sequence]
                row = filter_means(width, job, span, firsts, members, own_terms)
                impossible = row if impossible < 0 else impossible
                for member in range(members):
                    terms[chosen[member]] = own_terms[member]
                    if carried:
                        out = after(beliefs, chosen[member] * beliefs.shape[1])
                        copy(width, out, entry_at(job, span.rows - 1), area)
                        clear(width, after(out, area), area)
                        if vague_rows == span.rows:
                            copy(width, after(out, area), directions(job, span.rows - 1), area)
                        copy(
                            width,
                            after(out, 2 * area),
                            after(filtered, (span.rows * members + member) * size),
                            size,
                        )
                        out[2 * area + size] = 1.0
                    if chosen[member] != head:
                        source = after(spreads, span.first * job.spread_size)
                        target = after(spreads, firsts[member] * job.spread_size)
                        for at in range(span.rows * job.spread_size):
                            target[at] = source[at]
                if goal >= SMOOTH:
                    if not continued:
                        clear(width, after(ahead, 4 * area), 2 * MEMBERS * size)
                    smooth_means(width, job, span, firsts, members, vague_rows)
                waiting -= members
        if len(future):
            copy(width, after(future, 0), ahead, 4 * area + 3 * MEMBERS * size)
            future[-1] = 1.0
        return impossible

    return sweep
