"""The forward-backward algorithm for a sparse chain, over one block of rows.

Beliefs are `packed`. The backward pass is the smoother of Kitagawa (1987), which shares each state's posterior among
the states that lead into it. It reads no data, and its numbers are plain: what underflows there is truly negligible.
"""

import math

import numpy as np

from undertow.algorithms.discrete.sparse.moves import WIDTH, Moves, at_sources, borrowed
from undertow.algorithms.discrete.sparse.packed import LEAST, NOTHING, SAFE, large_of, logs_of, pack, unpack_row
from undertow.arrays import Floats, In1, In2, IntsIn1, IntsOut2, Out1, Out2
from undertow.compiled import simd
from undertow.compiled.jit import inline, kernel, subroutine
from undertow.compiled.simd import Vector, anywhere, borrow, item, load, put, splat, store, where
from undertow.distributions.categorical import draw

_FLOOR = -1e308  # stands for -inf where two would be subtracted
_NEGLIGIBLE = 1e-280  # a posterior probability


@inline
def _arriving_in_logs(moves: Moves, part: int, belief: Floats) -> tuple[Vector, Vector]:
    """For each state of a slice, the log of the largest chance that flows into it, and all of them over that one."""
    sources, runs, logs = moves.sources, moves.runs, moves.logs
    begin, end = item(moves.offsets, part), item(moves.offsets, part + 1)
    best, total = splat(NOTHING, WIDTH), splat(1.0, WIDTH)
    for step in range(begin, end):
        flow = logs_of(at_sources(sources, runs, step, belief)) + load(logs, (step, 0), WIDTH)
        gap = simd.minimum(flow, best) - simd.maximum(simd.maximum(flow, best), _FLOOR)
        rises = flow > best
        if anywhere(gap > -40.0):
            ratio = simd.exp(gap)
            total = where(rises, total * ratio + 1.0, total + ratio)
        else:
            total = where(rises, 1.0, total)
        best = simd.maximum(flow, best)
    return best, total


@subroutine
def _predict(moves: Moves, belief: Floats, predicted: Floats) -> None:
    """predicted = belief @ A"""
    moves, belief, predicted = borrowed(moves), borrow(belief), borrow(predicted)
    offsets, sources, runs, chances = moves.offsets, moves.sources, moves.runs, moves.chances
    for part in range(len(offsets) - 1):
        total, lowest = splat(0.0, WIDTH), splat(0.0 if moves.least > LEAST else -1.0, WIDTH)
        for step in range(item(offsets, part), item(offsets, part + 1)):
            values = at_sources(sources, runs, step, belief)
            total, lowest = total + large_of(values) * load(chances, (step, 0), WIDTH), simd.minimum(values, lowest)
        if anywhere(where(total == lowest, 1.0, total) < SAFE):  # both are 0 for a state that is ruled out
            best, total = _arriving_in_logs(moves, part, belief)
            total = pack(best + simd.log(total))
        store(predicted, part * WIDTH, total)


@inline
def _update_in_logs(predicted: Floats, evidence: Floats, belief: Floats) -> float:
    """For a row that surprises every likely state."""
    size, peaks, sums = len(belief), splat(_FLOOR, WIDTH), splat(0.0, WIDTH)
    for k in range(0, size, WIDTH):
        joint = logs_of(load(predicted, k, WIDTH)) + logs_of(load(evidence, k, WIDTH))
        store(belief, k, joint)
        peaks = simd.maximum(joint, peaks)
    peak: float = simd.largest(peaks)
    for k in range(0, size, WIDTH):
        sums = sums + simd.exp(load(belief, k, WIDTH) - peak)
    scale = math.log(simd.total(sums))
    for k in range(0, size, WIDTH):
        store(belief, k, pack(load(belief, k, WIDTH) - peak - max(scale, 0.0)))
    return peak + scale


@subroutine
def _update(predicted: Floats, evidence: Floats, belief: Floats) -> float:
    """belief = predicted * evidence / c, where c makes it sum to one. Returns log(c)."""
    predicted, evidence, belief = borrow(predicted), borrow(evidence), borrow(belief)
    size, sums = len(belief), splat(0.0, WIDTH)
    for k in range(0, size, WIDTH):
        sums = sums + large_of(load(predicted, k, WIDTH)) * large_of(load(evidence, k, WIDTH))
    total = simd.total(sums)
    if total < SAFE:
        return _update_in_logs(predicted, evidence, belief)
    scale, inverse = math.log(total), 1 / total
    for k in range(0, size, WIDTH):
        prior, likelihood = load(predicted, k, WIDTH), load(evidence, k, WIDTH)
        joint = large_of(prior) * large_of(likelihood) * inverse
        if anywhere(where(prior * likelihood == 0.0, 1.0, joint) < LEAST):
            joint = pack(logs_of(prior) + logs_of(likelihood) - scale)
        store(belief, k, joint)
    return scale


@subroutine
def _plain_row(moves: Moves, before: Floats, evidence: Floats, joint: Floats, belief: Floats) -> float:
    """`_predict` and `_update` in one pass, from a belief that holds no logs. NaN means that the row needs some."""
    moves, before, joint, belief = borrowed(moves), borrow(before), borrow(joint), borrow(belief)
    offsets, sources, runs, chances = moves.offsets, moves.sources, moves.runs, moves.chances
    sums, lowest = splat(0.0, WIDTH), splat(1.0, WIDTH)
    for part in range(len(offsets) - 1):
        total, likelihood = splat(0.0, WIDTH), load(evidence, part * WIDTH, WIDTH)
        for step in range(item(offsets, part), item(offsets, part + 1)):
            total = total + at_sources(sources, runs, step, before) * load(chances, (step, 0), WIDTH)
        product = total * likelihood
        store(joint, part * WIDTH, product)
        lowest = simd.minimum(where(total == 0.0, 1.0, where(likelihood == 0.0, 1.0, product)), lowest)
        sums = sums + product
    scale: float = simd.total(sums)
    if simd.smallest(lowest) < LEAST or scale == 0 or moves.least < LEAST:
        return math.nan
    for k in range(0, len(belief), WIDTH):
        store(belief, k, load(joint, k, WIDTH) * (1 / scale))
    return math.log(scale)


@inline
def _is_plain(belief: Floats) -> bool:
    for k in range(0, len(belief), WIDTH):  # noqa: SIM110
        if anywhere(load(belief, k, WIDTH) < 0.0):
            return False
    return True


@kernel
def predict(moves: Moves, beliefs: Out2, predicted: Out2) -> None:
    """Each belief, one row later."""
    for at in range(len(beliefs)):
        _predict(moves, beliefs[at], predicted[at])


@kernel
def forward(
    moves: Moves,
    starts: In2,
    opens: IntsIn1,
    evidence: In2,
    which: IntsIn1,
    before: Out1,
    beliefs: Out2,
    scores: Out1,
    predicted: Out1,
) -> None:
    """alpha[t] = (alpha[t - 1] @ A) * evidence[which[t]] / c[t], and scores[t] = log(c[t]).

    Where `opens[t]` is not -1, a sequence begins from that row of `starts`. `before` is the belief before row 0.
    `beliefs` has a row for each row, or a single one for the last. `predicted` is room to work in.
    """
    plain = _is_plain(before)
    for t in range(len(opens)):
        last, belief = beliefs[min(t - 1, len(beliefs) - 1)] if t else before, beliefs[min(t, len(beliefs) - 1)]
        if opens[t] >= 0:
            for k in range(len(predicted)):
                predicted[k] = starts[opens[t], k]
        else:
            scores[t] = _plain_row(moves, last, evidence[which[t]], predicted, belief) if plain else math.nan
            if not math.isnan(scores[t]):
                continue
            _predict(moves, last, predicted)
        scores[t] = _update(predicted, evidence[which[t]], belief)
        plain = _is_plain(belief)


@subroutine
def _share(moves: Moves, belief: Floats, plain: Floats, later: Floats, posterior: Floats, counts: Floats) -> None:
    """The move from i to j gets later[j] * belief[i] * A[i, j] / predicted[j], which adds to posterior[i]."""
    moves, belief, plain = borrowed(moves), borrow(belief), borrow(plain)
    offsets, sources, runs, chances = moves.offsets, moves.sources, moves.runs, moves.chances
    posterior[:], flows = 0.0, np.empty(WIDTH)
    for part in range(len(offsets) - 1):
        arrived = load(later, part * WIDTH, WIDTH)
        if not anywhere(arrived > _NEGLIGIBLE):
            continue
        total = best = splat(0.0, WIDTH)
        for step in range(item(offsets, part), item(offsets, part + 1)):
            total = total + at_sources(sources, runs, step, plain) * load(chances, (step, 0), WIDTH)
        in_logs = anywhere(where(arrived > _NEGLIGIBLE, total, 1.0) < SAFE)
        if in_logs:
            best, total = _arriving_in_logs(moves, part, belief)
            best = simd.maximum(best, _FLOOR)
        ratio = where(arrived > _NEGLIGIBLE, arrived / total, 0.0)
        for step in range(item(offsets, part), item(offsets, part + 1)):
            if in_logs:
                logs = logs_of(at_sources(sources, runs, step, belief)) + load(moves.logs, (step, 0), WIDTH)
                flow = simd.exp(logs - best) * ratio
            else:
                flow = at_sources(sources, runs, step, plain) * load(chances, (step, 0), WIDTH) * ratio
            if len(counts):
                store(counts, (step, 0), load(counts, (step, 0), WIDTH) + flow)
            run = item(runs, step)
            if run >= 0:
                store(posterior, run, load(posterior, run, WIDTH) + flow)
            else:
                store(flows, 0, flow)
                for lane in range(WIDTH):
                    source = item(sources, (step, lane))
                    put(posterior, source, item(posterior, source) + item(flows, lane))


@kernel
def backward(
    moves: Moves, opens: IntsIn1, closes: IntsIn1, weights: In1, beliefs: Out2, posteriors: Out2, counts: Out2
) -> None:
    """Smooth a block, and add the expected number of each move to `counts`, unless that is empty.

    `beliefs` and `posteriors` begin with the row before the block. Unless a sequence `closes` on the block's last
    row, that row's posterior is given. A sequence's posteriors add up to its weight.
    """
    plain = np.empty(beliefs.shape[1])
    for t in range(len(opens), 0, -1):
        if closes[t - 1] >= 0:
            unpack_row(beliefs[t], plain)
            for k in range(len(plain)):
                posteriors[t, k] = plain[k] * weights[closes[t - 1]]
        if opens[t - 1] < 0:
            unpack_row(beliefs[t - 1], plain)
            _share(moves, beliefs[t - 1], plain, posteriors[t], posteriors[t - 1], counts)


@kernel
def draw_back(moves: Moves, opens: IntsIn1, closes: IntsIn1, beliefs: Out2, uniforms: In2, states: IntsOut2) -> None:
    """Backward sampling. `states` is like `posteriors` in `backward`, and like `uniforms` it has a column a draw."""
    sums = np.empty(beliefs.shape[1])
    for t in range(len(opens), 0, -1):
        if closes[t - 1] >= 0:
            unpack_row(beliefs[t], sums)
            for k in range(1, len(sums)):
                sums[k] += sums[k - 1]
            for at in range(states.shape[1]):
                states[t, at] = draw(sums, 0, len(sums), uniforms[t, at] * sums[-1])
        for at in range(states.shape[1] if opens[t - 1] < 0 else 0):
            part, lane = divmod(states[t, at], WIDTH)
            begin, count, best = moves.offsets[part], moves.offsets[part + 1] - moves.offsets[part], NOTHING
            for n in range(count):
                value = beliefs[t - 1, moves.sources[begin + n, lane]]
                sums[n] = (value if value < 0 else math.log(value)) + moves.logs[begin + n, lane]
                best = max(best, sums[n])
            for n in range(count):
                sums[n] = math.exp(sums[n] - best) + (sums[n - 1] if n else 0.0)
            chosen = draw(sums, 0, count, uniforms[t - 1, at] * sums[count - 1])
            states[t - 1, at] = moves.sources[begin + chosen, lane]
