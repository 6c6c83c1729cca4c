"""The n most probable paths of a chain, over one block of rows: the tree-trellis search of Soong and Huang (1991).

The Viterbi pass finds the best beginning for each state on each row. So every ending of a path has a known best
total, and the n best paths have their endings among the n best. A backward pass keeps those, and loses nothing.

`logs` is as in `Moves`, with a leading axis: one table for all rows, or that of the moves into each row.
"""

from undertow.algorithms.discrete.sparse.moves import WIDTH, Moves, at_sources
from undertow.algorithms.discrete.sparse.packed import NOTHING
from undertow.arrays import Floats, In2, In3, Ints, IntsIn1, IntsIn2, IntsOut2, Out1, Out2
from undertow.compiled import simd
from undertow.compiled.jit import inline, kernel
from undertow.compiled.simd import borrow, item, load, splat, store


@kernel
def forward(
    moves: Moves,
    logs: In3,
    starts: In2,
    opens: IntsIn1,
    evidence: In2,
    which: IntsIn1,
    before: Out1,
    bests: Out2,
    scores: Out1,
    row: Out1,
) -> None:
    """bests[t, j] = max(bests[t - 1] + log A[:, j]) + evidence[which[t], j] - scores[t], whose largest is 0.

    The arguments are those of `forward_backward.forward`, in logs.
    """
    offsets, sources, runs = moves.offsets, borrow(moves.sources), borrow(moves.runs)
    for t in range(len(opens)):
        last, table = borrow(bests[min(t - 1, len(bests) - 1)] if t else before), min(t, len(logs) - 1)
        peaks = splat(NOTHING, WIDTH)
        for part in range(len(offsets) - 1):
            best = splat(NOTHING, WIDTH)
            if opens[t] >= 0:
                best = load(starts, (opens[t], part * WIDTH), WIDTH)
            else:
                for step in range(item(offsets, part), item(offsets, part + 1)):
                    flow = at_sources(sources, runs, step, last) + load(logs, (table, step, 0), WIDTH)
                    best = simd.maximum(flow, best)
            best = best + load(evidence, (which[t], part * WIDTH), WIDTH)
            store(row, part * WIDTH, best)
            peaks = simd.maximum(best, peaks)
        scores[t] = simd.largest(peaks)
        for k in range(0, len(row), WIDTH):
            store(bests, (min(t, len(bests) - 1), k), load(row, k, WIDTH) - max(scores[t], -1e308))


@inline
def _offer(total: float, state: int, link: int, totals: Floats, states: Ints, links: Ints, count: int) -> int:
    """Put an ending in its place among the `count` so far, best first. Returns how many there now are."""
    at = min(count, len(totals) - 1)
    while at and totals[at - 1] < total:
        totals[at], states[at], links[at] = totals[at - 1], states[at - 1], links[at - 1]
        at -= 1
    totals[at], states[at], links[at] = total, state, link
    return min(count + 1, len(totals))


@kernel
def backward(
    moves: Moves,
    logs: In3,
    opens: IntsIn1,
    closes: IntsIn1,
    bests: In2,
    totals: Out2,
    states: IntsOut2,
    links: IntsOut2,
) -> None:
    """Fill the (1 + rows, n) arrays, which begin with the row before the block, with the n best endings.

    An ending begins in `states`, goes on as the ending `links` of the next row, and has a best path that is `totals`
    behind the very best; or -inf if there are too few. Unless a sequence `closes` on the last row, that row is given.
    """
    for t in range(len(opens), 0, -1):
        if closes[t - 1] >= 0:
            totals[t, :], count = NOTHING, 0
            for k in range(bests.shape[1]):
                if bests[t, k] > totals[t, -1]:
                    count = _offer(bests[t, k], k, -1, totals[t], states[t], links[t], count)
        if opens[t - 1] >= 0:
            continue
        totals[t - 1, :], count, table = NOTHING, 0, min(t - 1, len(logs) - 1)
        for rank in range(totals.shape[1]):
            if totals[t, rank] <= totals[t - 1, -1]:
                break
            part, lane = divmod(states[t, rank], WIDTH)
            steps, best = range(moves.offsets[part], moves.offsets[part + 1]), NOTHING
            for step in steps:
                best = max(best, bests[t - 1, moves.sources[step, lane]] + logs[table, step, lane])
            for step in steps:
                source = moves.sources[step, lane]
                flow = bests[t - 1, source] + logs[table, step, lane]
                total = totals[t, rank] if flow == best else totals[t, rank] - abs(best - flow)
                if total > totals[t - 1, -1]:
                    count = _offer(total, source, rank, totals[t - 1], states[t - 1], links[t - 1], count)


@kernel
def follow(offsets: IntsIn1, found: IntsIn1, states: IntsIn2, links: IntsIn2, paths: IntsOut2) -> None:
    """Write the (n, rows) paths, of which each sequence has `found` so many, from the (rows, n) endings."""
    for sequence in range(len(found)):
        for rank in range(found[sequence]):
            at = rank
            for t in range(offsets[sequence], offsets[sequence + 1]):
                paths[rank, t], at = states[t, at], links[t, at]
