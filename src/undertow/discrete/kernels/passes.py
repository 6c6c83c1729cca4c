"""The forward and backward recursions over one block of steps, for all lanes at once.

Block arrays have a column for each (step, lane). `time` counts steps from the start of the lanes, and `age`
is the number of rows that the sequences had seen before that. The belief and the backward message stay in
`memory` from one block to the next. At the two `marks`, either is copied to `edges` (see `engine.lanes`).
"""

from collections.abc import Callable

from undertow.arrays import Floats, In1, In2, Ints, IntsIn1, IntsIn2, Out1, Out2
from undertow.compiled import simd
from undertow.compiled.jit import inline, kernel_family
from undertow.compiled.simd import item, load, put, store
from undertow.discrete.kernels import layout as at
from undertow.discrete.kernels.products import copy, multiply
from undertow.discrete.kernels.ring import ONE, SUM, ZERO, plus

# Below this a belief has lost digits, or may have lost a state altogether.
SMALLEST_SAFE = 1e-280
NO_RISK = 1e300


@inline
def phase_at(code: Ints, rows_seen: int) -> int:
    return int(at.PLACES_SIZE + at.PHASE_SIZE * min(rows_seen, item(code, at.LAGS)))


@inline
def load_evidence(memory: Floats, code: Ints, evidence: Floats, step: int) -> None:
    width, start = item(code, at.WIDTH), item(code, at.EVIDENCE)
    for entry in range(len(evidence)):
        copy(memory, start + entry * width, evidence, entry * evidence.shape[1] + step * width, width)


@inline
def _invert(ring: int, memory: Floats, to: int, scale: Floats, start: int, width: int) -> None:
    """The reciprocal of each lane's scale; any finite number where the row is impossible."""
    for lane in range(width):
        value = item(scale, start + lane)
        value = value if value > ZERO[ring] else ONE[ring]
        put(memory, to + lane, 1 / value if ring == SUM else -value)


@inline
def _settle(memory: Floats, start: int, size: int, floor: float) -> float:
    """Add `floor` to a belief and flush its subnormal entries, which are slow. Returns the least entry."""
    least = simd.splat(-1.0, 8)
    for i in range(0, size, 8):  # tables are padded to whole vectors
        value = load(memory, start + i, 8)
        value = simd.where(value > 1e-305, value, 0.0) + floor
        store(memory, start + i, value)
        least = simd.maximum(least, simd.where(simd.first(size - i, 8), 0.0 - value, -1.0))
    return float(-simd.largest(least))


@kernel_family
def forward(ring: int) -> Callable[..., float]:
    def forward(
        memory: Out1,
        code: IntsIn1,
        lanes: IntsIn2,
        age: int,
        time: int,
        steps: int,
        evidence: In2,
        scale: Out1,
        beliefs: Out2,
        marks: IntsIn1,
        edges: Out2,
        floor: float,
    ) -> float:
        """Fill `scale` with each row's likelihood and, unless it is empty, `beliefs` from the starting one.

        Returns the least scale among the steps at which an entry of the belief was unsafely small.
        """
        memory, code, evidence = simd.borrow(memory), simd.borrow(code), simd.borrow(evidence)
        scale, beliefs, edges = simd.borrow(scale), simd.borrow(beliefs), simd.borrow(edges)
        width, size = item(code, at.WIDTH), item(code, at.BELIEF_SIZE)
        belief, total = item(code, at.PREVIOUS), item(code, at.SCALE)
        risk = NO_RISK
        if len(beliefs):
            copy(beliefs, 0, memory, belief, size)
        for step in range(steps):
            phase = phase_at(code, age + time + step)
            load_evidence(memory, code, evidence, step)
            multiply(ring, memory, code, item(code, phase + at.COLLECT), item(code, phase + at.TOTAL))
            unsafe = ring == SUM and _settle(memory, item(code, at.CURRENT), size, floor) < SMALLEST_SAFE
            multiply(ring, memory, code, item(code, phase + at.TOTAL), item(code, phase + at.RESCALE))
            copy(scale, step * width, memory, total, width)
            if unsafe:
                for lane in range(width):
                    risk = min(risk, item(memory, total + lane))
            _invert(ring, memory, total, scale, step * width, width)
            multiply(ring, memory, code, item(code, phase + at.RESCALE), item(code, phase + at.BACK))
            if time + step + 1 == item(code, at.LAGS):  # lanes that start in mid-sequence know nothing yet
                for lane in range(width):
                    for entry in range(lane, size if lanes[at.LIVE, lane] else 0, width):
                        put(memory, belief + entry, ONE[ring])
            if len(beliefs):
                copy(beliefs, (step + 1) * size, memory, belief, size)
            for edge in range(len(marks)):
                if time + step == marks[edge]:
                    copy(edges, edge * size, memory, belief, size)
        return risk

    return forward


@kernel_family
def backward(ring: int) -> Callable[..., None]:
    def backward(
        memory: Out1,
        code: IntsIn1,
        lanes: IntsIn2,
        age: int,
        time: int,
        steps: int,
        evidence: In2,
        scale: In1,
        beliefs: In2,
        marks: IntsIn1,
        edges: Out2,
        answers: Out2,
    ) -> None:
        """Fill `answers` with the queries' posteriors, in the ring, and add to the counts in `memory`."""
        memory, code, evidence = simd.borrow(memory), simd.borrow(code), simd.borrow(evidence)
        scale, beliefs, edges = simd.borrow(scale), simd.borrow(beliefs), simd.borrow(edges)
        width, size, answers = item(code, at.WIDTH), item(code, at.BELIEF_SIZE), simd.borrow(answers)
        for step in range(steps - 1, -1, -1):
            now = time + step
            phase = phase_at(code, age + now)
            for edge in range(len(marks)):
                if now == marks[edge]:
                    copy(edges, edge * size, memory, item(code, at.FUTURE), size)
            load_evidence(memory, code, evidence, step)
            copy(memory, item(code, at.CURRENT), beliefs, (step + 1) * size, size)
            if item(code, phase + at.NEEDS_PREVIOUS):
                copy(memory, item(code, at.PREVIOUS), beliefs, step * size, size)
            _invert(ring, memory, item(code, at.SCALE), scale, step * width, width)
            counts, owned = item(code, phase + at.COUNTS_SIZE), item(code, at.OWNED)
            for lane in range(width if counts else 0):
                begun = item(lanes, at.OWN_FROM * width + lane) <= now
                counted = begun & (now < item(lanes, at.OWN_TO * width + lane))
                put(memory, owned + lane, ONE[ring] if counted else ZERO[ring])
            multiply(ring, memory, code, item(code, phase + at.BACK), item(code, phase + at.TRACE))
            row, summed = item(code, phase + at.ROW_COUNTS), item(code, phase + at.SUMMED_COUNTS)
            for i in range(0, counts, 8):
                store(memory, summed + i, plus(ring, load(memory, summed + i, 8), load(memory, row + i, 8)))
            start = item(code, at.ANSWERS)
            for entry in range(len(answers)):
                copy(answers, entry * answers.shape[1] + step * width, memory, start + entry * width, width)

    return backward
