"""Takes one group of lanes forward and back through blocks of steps that fit in the cache.

Blocks are kept for the backward pass up to a budget. Past it only their starting beliefs are, and they are
recomputed, so memory grows with the root of a sequence's length.
"""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.compiled.threads import stop_if_abandoned
from undertow.discrete.engine.observations import Observations
from undertow.discrete.engine.tables import Tables
from undertow.discrete.kernels import blocks, passes, trace
from undertow.discrete.kernels.ring import SUM
from undertow.discrete.planning.program import Goal, program
from undertow.discrete.planning.tree import Plan
from undertow.distributions.base import BLOCK_ALIGNMENT

BLOCK_FLOATS = 2**17
KEPT_FLOATS = 2**22
_FLOOR = 1e-295  # far more than underflow can take from an entry in one step
_NO_BELIEFS = np.empty((0, 0))


class Problem(NamedTuple):
    """A model's numbers, a plan for its shape, and data."""

    tables: Tables
    plan: Plan
    observations: Observations


@dataclass(slots=True)
class Block:
    """Steps `time` to `time + steps` of every lane."""

    time: int
    steps: int
    phase: int
    rows: Ints
    evidence: Floats
    scale: Floats
    log_likelihoods: Floats
    beliefs: Floats


class Underflow(Exception):
    """A state too improbable for float64 turned out to matter, so the group must be redone in logs."""


class Arena:
    """Memory that a thread reuses from one sweep to the next: fresh pages cost more than the arithmetic."""

    _spare = threading.local()

    def __init__(self) -> None:
        spare = self._spare.__dict__.pop("floats", None)
        self._floats: Floats = _on_cache_line(KEPT_FLOATS + 4 * BLOCK_FLOATS) if spare is None else spare
        self.used = 0

    def take(self, count: int) -> Floats:
        start, self.used = self.used, self.used + count + -count % 8
        return (
            self._floats[start : start + count] if self.used <= len(self._floats) else _on_cache_line(count)
        )

    def release(self) -> None:
        self._spare.floats = self._floats


def _on_cache_line(count: int) -> Floats:
    floats = np.empty(count + 8)
    return floats[-floats.ctypes.data % 64 // 8 :][:count]


class Sweep:
    def __init__(
        self,
        problem: Problem,
        goal: Goal,
        ring: int,
        lanes: Ints,
        marks: Ints,
        take: Callable[[int], Floats],
        age: int = 0,
    ) -> None:
        self.problem, self.goal, self.ring, self.lanes, self.marks = problem, goal, ring, lanes, marks
        self.take, self.age, self.width = take, age, lanes.shape[1]
        self.template = problem.plan.template
        self.program = program(problem.plan, goal, self.width)
        self.memory = take(self.program.memory)
        self.memory[:] = problem.tables.memory(self.program, ring)
        places = self.program.places
        self.belief = self.memory[places.previous : places.previous + places.belief_size]
        self.future = self.memory[places.future : places.future + places.belief_size]
        self.edges = np.zeros((2, len(marks), places.belief_size))  # forward and backward
        self.totals = np.zeros(self.width)
        self.impossible: int | None = None  # a row
        self._upper: Floats | None = None
        self._picks: Ints | None = None
        self._answers = take(BLOCK_FLOATS if goal != "score" else 0)

    def spans(self, steps: int) -> tuple[list[tuple[int, int]], int]:
        """The (time, steps) of each block, and how many of the last can be kept."""
        template = self.template
        floats = self.width * (
            4 + template.evidence_sizes[-1] + template.belief_size * (self.goal != "score")
        )
        size = max(BLOCK_FLOATS // floats, 1)
        if steps * floats > KEPT_FLOATS and self.goal not in ("score", "filter"):
            size = max(size, math.isqrt(steps))
        size = min(size, max(2**28 // (self.width * self.problem.plan.cost.operations), 1))  # for Ctrl-C
        early = 0 if self.problem.tables.factors.uniform else min(max(template.lags - self.age, 0), steps)
        spans = [(time, 1) for time in range(early)]
        spans += [(time, min(size, steps - time)) for time in range(early, steps, size)]
        return spans, len(spans) if steps * floats <= KEPT_FLOATS else max(
            KEPT_FLOATS // (size * floats) - 1, 1
        )

    def allocate(self, time: int, steps: int) -> Block:
        phase = min(self.age + time, self.template.lags)
        columns = steps * self.width + -(steps * self.width) % BLOCK_ALIGNMENT
        columns += BLOCK_ALIGNMENT * (columns % 256 == 0)  # rows a power of two apart collide in caches
        entries, size = self.template.evidence_sizes[phase], len(self.belief)
        table = self.take((entries + 3) * columns).reshape(-1, columns)
        beliefs = _NO_BELIEFS if self.goal == "score" else self.take((steps + 1) * size).reshape(-1, size)
        return Block(time, steps, phase, table[0].view(np.int64), table[3:], table[1], table[2], beliefs)

    def load(self, block: Block) -> Block:
        """Compute a block's evidence."""
        stop_if_abandoned()
        tables, _, observations = self.problem
        blocks.list_rows(self.lanes, block.time, block.steps, block.rows)
        logs = tables.fill(block.phase, self.ring, observations, block.rows, block.evidence)
        blocks.weigh(self.ring)(
            block.evidence, logs, self.lanes, block.time, block.steps, block.log_likelihoods
        )
        return block

    def advance(self, block: Block, floor: float = 0.0) -> float:
        """The forward recursion alone."""
        return passes.forward(self.ring)(
            *self._arguments(block), block.scale, block.beliefs, self.marks, self.edges[0], floor
        )

    def _arguments(self, block: Block) -> tuple[Any, ...]:
        return self.memory, self.program.code, self.lanes, self.age, block.time, block.steps, block.evidence

    def forward(self, block: Block) -> None:
        """Advance through a loaded block, make sure that nothing was lost, and add up its likelihood."""
        start = self.belief.copy() if self.ring == SUM and self._upper is None else self._upper
        risk = self.advance(block)
        if start is not None and (
            self._upper is not None
            or (risk < passes.NO_RISK and risk * self.problem.tables.mixing < passes.SMALLEST_SAFE)
        ):
            self._bound_from_above(block, start)
        logs = self.ring != SUM
        blocks.account(
            block.scale, logs, self.lanes, block.time, block.steps, block.log_likelihoods, self.totals
        )
        if logs and self.impossible is None and self.totals.min() == -np.inf:
            dead = (block.log_likelihoods == -np.inf)[: block.steps * self.width]
            self.impossible = block.rows[: len(dead)][dead].min().item()

    def _bound_from_above(self, block: Block, start: Floats) -> None:
        """Underflow only loses mass, and a floor under every entry only adds it: if the two agree, both are right."""
        lower = self.belief.copy()
        self.belief[:] = start
        upper = Block(
            block.time,
            block.steps,
            block.phase,
            block.rows,
            block.evidence,
            np.empty_like(block.scale),
            block.log_likelihoods,
            _NO_BELIEFS,
        )
        self.advance(upper, _FLOOR)
        self._upper = self.belief.copy()
        self.belief[:] = lower
        used = block.steps * self.width
        if not (np.abs(upper.scale[:used] - block.scale[:used]) < 1e-14 * block.scale[:used]).all():
            raise Underflow

    def backward(self, block: Block) -> Floats:
        """The probabilities that answer the queries, with a column for each (step, lane)."""
        stop_if_abandoned()
        shape = self.template.answer_sizes[block.phase], len(block.rows)
        if len(self._answers) < shape[0] * shape[1]:
            self._answers = _on_cache_line(shape[0] * shape[1])
        answers = self._answers[: shape[0] * shape[1]].reshape(shape)
        passes.backward(self.ring)(
            *self._arguments(block), block.scale, block.beliefs, self.marks, self.edges[1], answers
        )
        if self.ring != SUM:
            used = answers[:, : block.steps * self.width]
            np.exp(used, out=used)
        return answers

    def trace(self, block: Block, seed: int, paths: Ints) -> None:
        """Continue each lane's path back through a block."""
        stop_if_abandoned()
        if self._picks is None:
            self._picks = np.zeros((self.program.picks, self.width), dtype=np.int64)
        memory, code, lanes, _, time, steps, evidence = self._arguments(block)
        trace.trace(self.ring)(
            memory,
            code,
            lanes,
            time,
            steps,
            evidence,
            block.beliefs,
            self.marks,
            self.edges[1],
            self._picks,
            seed,
            paths,
        )

    def log_edges(self) -> Floats:
        """The beliefs at the marks, as finite logs."""
        edges = self.edges[0].reshape(2, -1, self.width)
        return np.log(edges + 1e-300) if self.ring == SUM else np.maximum(edges, -1e300)

    def posterior_edges(self) -> Floats:
        """The interface's posterior at the marks, or its state on the path."""
        edges = self.edges.reshape(2, 2, -1, self.width)
        past, future = edges[0, ...], edges[1, ...]
        if self.goal == "trace":
            return future[:, :1]
        return np.asarray(past * future if self.ring == SUM else np.exp(past + future))


def there_and_back(sweep: Sweep, arena: Arena, steps: int, turn: Callable[[], bool]) -> Iterator[Block]:
    """Run the forward pass, and yield each block when it is ready for the backward kernel.

    When filtering that is at once. Otherwise it is last to first, if `turn()` says to go on.
    """
    spans, room = sweep.spans(steps)
    smoothing = sweep.goal not in ("score", "filter")
    dropped = max(len(spans) - room, 0) if smoothing else len(spans)
    checkpoints, kept, base = [], [], arena.used
    for position, span in enumerate(spans):
        if position <= dropped:
            arena.used = base
        if position < dropped and smoothing:
            checkpoints.append(sweep.belief.copy())
        block = sweep.load(sweep.allocate(*span))
        sweep.forward(block)
        if position >= dropped:
            kept.append(block)
        elif sweep.goal == "filter":
            yield block
            sweep.belief[:] = block.beliefs[-1]  # the backward kernel may have borrowed its place
    if turn() and smoothing:
        yield from reversed(kept)
        for span, belief in reversed(list(zip(spans, checkpoints, strict=False))):
            arena.used, sweep.belief[:] = base, belief
            block = sweep.load(sweep.allocate(*span))
            sweep.advance(block)
            yield block
