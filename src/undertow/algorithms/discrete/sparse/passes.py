"""Takes the kernels of a sparse chain through all the data, in blocks of rows.

A backward pass needs the forward beliefs. Only those between blocks are kept, and each block is run forward again
when its turn comes, so memory grows as the states times the square root of the rows.
"""

import math
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from undertow import checks
from undertow.algorithms.discrete.run import impossible_at
from undertow.algorithms.discrete.sparse import forward_backward, packed, viterbi
from undertow.algorithms.discrete.sparse.moves import WIDTH, Layout, Moves, aligned
from undertow.arrays import Floats, Ints
from undertow.compiled.threads import parallel_map, stop_if_abandoned
from undertow.data import Index

Result = TypeVar("Result")
# All in floats:
_EVIDENCE = 2**16  # worked out at a time, to stay in the cache
_TABLE = 2**22  # of evidence that is worked out once for each distinct value
_BLOCK = 2**20  # of beliefs
_MOST_JOBS = 8


class Evidence(Protocol):
    """What the data say of the state."""

    def fill(self, rows: slice | Ints, out: Floats) -> None:
        """The (K, n) log densities of some rows, padded to a multiple of `WIDTH`."""

    @property
    def column(self) -> Floats | Ints | None:
        """The one value on each row that all its evidence follows from, if there is one."""


class Chain(NamedTuple):
    layout: Layout
    moves: Moves
    starts: Floats  # packed, for the first row: (1, size), or one for each sequence
    varying: Callable[[slice], Floats] | None = None  # for Viterbi: the (rows, moves) logs of the moves into some rows


class Forward:
    """The forward algorithm on the sequences of `index`. `scores` gains each row's share of the log-likelihood."""

    packing = True

    def __init__(self, chain: Chain, evidence: Evidence, index: Index) -> None:
        self.chain, self.evidence, self.index = chain, evidence, index
        self.states, self.size, rows = chain.layout.states, chain.layout.size, len(index)
        self.opens, self.closes, self.scores = np.full(rows, -1), np.full(rows, -1), np.empty(rows)
        self.opens[index.offsets[:-1]] = np.arange(index.count) if len(chain.starts) > 1 else 0
        self.closes[index.offsets[1:] - 1] = np.arange(index.count)
        self.block_rows = max(_BLOCK // self.size, math.isqrt(int(index.lengths.max())), WIDTH) // WIDTH * WIDTH
        self._table = None
        if rows > 4 * WIDTH and (kinds := _kinds(evidence.column, min(rows // 2, _TABLE // self.size))) is not None:
            peaks, table = self._by_row(kinds[0], self._room(len(kinds[0])))
            self._table = peaks, table, kinds[1]

    def _room(self, rows: int) -> tuple[Floats, Floats, Floats]:
        rows += -rows % WIDTH
        logs = aligned(self.size, rows)
        logs[self.states :] = -np.inf
        return logs, np.empty(rows), aligned(rows, self.size)

    def _by_row(self, rows: slice | Ints, room: tuple[Floats, Floats, Floats]) -> tuple[Floats, Floats]:
        logs, peaks, table = room
        self.evidence.fill(rows, logs[: self.states])
        packed.by_row(logs, self.chain.layout.order, self.packing, peaks, table)
        return peaks, table

    def _run(self, rows: slice, table: Floats, which: Ints, before: Floats, beliefs: Floats, work: Floats) -> None:
        moves, starts, opens = self.chain.moves, self.chain.starts, self.opens[rows]
        forward_backward.forward(moves, starts, opens, table, which, before, beliefs, self.scores[rows], work)

    def advance(self, rows: slice, before: Floats, beliefs: Floats, strict: bool = True) -> None:
        """Fill `beliefs`, with a row for each of `rows` or one for the last. If `strict`, impossible data raise."""
        stop_if_abandoned()
        work = aligned(self.size)
        if self._table is not None:
            peaks, table, which = self._table
            self._run(rows, table, which[rows], before, beliefs, work)
            self.scores[rows] += peaks[which[rows]]
        else:
            room = self._room(min(max(_EVIDENCE // self.size, 1), rows.stop - rows.start))
            which = np.arange(step := len(room[1]))
            for begin in range(rows.start, rows.stop, step):
                part = slice(begin, min(begin + step, rows.stop))
                peaks, table = self._by_row(part, room)
                kept = beliefs[begin - rows.start : part.stop - rows.start] if len(beliefs) > 1 else beliefs
                self._run(part, table, which, before, kept, work)
                self.scores[part] += peaks[: part.stop - begin]
                before = kept[-1]
        if strict and (impossible := self.scores[rows] == -np.inf).any():
            raise _Impossible(rows.start + int(impossible.argmax()))

    def each_job(self, work: Callable[[list[slice]], Result]) -> list[Result]:
        """Share whole sequences among the threads. `work` is given the blocks of some."""
        offsets = self.index.offsets
        count = min(len(self.index) * self.size // _BLOCK + 1, _MOST_JOBS)
        ends = np.unique(offsets[offsets.searchsorted(np.linspace(0, offsets[-1], count + 1))]).tolist()

        def attempt(span: tuple[int, int]) -> Result | _Impossible:
            try:
                return work(self._blocks(*span))
            except _Impossible as impossible:  # the first is reported, whichever thread finds one first
                return impossible

        done = []
        for result in parallel_map(attempt, list(pairwise(ends))):
            if isinstance(result, _Impossible):
                raise impossible_at(self.index.where(result.args[0]))
            done.append(result)
        return done

    def _blocks(self, begin: int, end: int) -> list[slice]:
        """They end where a sequence does, if they can."""
        offsets, blocks = self.index.offsets, []
        while begin < end:
            limit = min(begin + self.block_rows, end)
            whole = int(offsets[offsets.searchsorted(limit, "right") - 1])
            blocks.append(slice(begin, begin := whole if whole > begin else limit))
        return blocks

    def terms(self) -> Floats:
        """The total of each sequence's scores."""
        return np.add.reduceat(self.scores, self.index.offsets[:-1])

    def score(self) -> Floats:
        """Fill `scores`, with -inf for impossible rows. Returns the very last belief."""

        def work(blocks: list[slice]) -> Floats:
            belief = aligned(1, self.size)
            for rows in blocks:
                self.advance(rows, belief[0], belief, strict=False)
            return belief

        return self.each_job(work)[-1]

    def filter(self, visit: Callable[[slice, Floats], None]) -> None:
        """Show `visit` each block and its packed beliefs."""

        def work(blocks: list[slice]) -> None:
            room, before = aligned(_longest(blocks), self.size), np.empty(self.size)
            for rows in blocks:
                self.advance(rows, before, beliefs := room[: rows.stop - rows.start])
                before[:] = beliefs[-1]
                visit(rows, beliefs)

        self.each_job(work)

    def backwards(self, blocks: list[slice]) -> Iterator[tuple[slice, Floats]]:
        """The blocks of whole sequences, last first, each with its beliefs after that of the row before it."""
        most = _longest(blocks)
        floats = (len(blocks) + 2 * most) * self.size
        checks.fits_in_memory(f"A backward pass over {self.states:,} states", floats, "Use shorter sequences.")
        room, befores = aligned(1 + most, self.size), {}
        for rows in blocks:
            if self.closes[rows.stop - 1] < 0:
                befores[rows.stop] = aligned(1, self.size)
                try:
                    self.advance(rows, befores.get(rows.start, room)[0], befores[rows.stop])
                except _Impossible:
                    self._raise_first(blocks)
        for rows in reversed(blocks):
            if rows.start in befores:
                room[0] = befores.pop(rows.start)
            try:
                self.advance(rows, room[0], room[1 : 1 + rows.stop - rows.start])
            except _Impossible:
                self._raise_first(blocks)
            yield rows, room[: 1 + rows.stop - rows.start]

    def _raise_first(self, blocks: list[slice]) -> None:
        belief = aligned(1, self.size)
        for rows in blocks:
            self.advance(rows, belief[0], belief)

    def smoothed(
        self, blocks: list[slice], counts: Floats, weights: Floats | None = None
    ) -> Iterator[tuple[slice, Floats]]:
        """Each block, last first, and its (rows, K) posterior. `counts` gains the expected moves, if it has room.

        Both count each sequence by its weight.
        """
        room, later = aligned(1 + _longest(blocks), self.size), np.empty(self.size)
        weights = np.ones(self.index.count) if weights is None else weights
        for rows, beliefs in self.backwards(blocks):
            posteriors = room[: len(beliefs)]
            posteriors[-1], opens, closes = later, self.opens[rows], self.closes[rows]
            forward_backward.backward(self.chain.moves, opens, closes, weights, beliefs, posteriors, counts)
            later[:] = posteriors[0]
            yield rows, posteriors[1:].take(self.chain.layout.positions, axis=1)

    def drawn(self, draws: int, rng: np.random.Generator) -> Ints:
        """(rows, draws) paths from the posterior."""
        uniforms = rng.random((1 + len(self.index), draws))
        states = np.empty(uniforms.shape, np.int64)

        def work(blocks: list[slice]) -> None:
            for rows, beliefs in self.backwards(blocks):
                own, opens, closes = slice(rows.start, rows.stop + 1), self.opens[rows], self.closes[rows]
                forward_backward.draw_back(self.chain.moves, opens, closes, beliefs, uniforms[own], states[own])

        self.each_job(work)
        return self.chain.layout.order[states[1:]]


class Viterbi(Forward):
    """The same sweep with the largest in place of the sum, and in logs."""

    packing = False

    def __init__(self, chain: Chain, evidence: Evidence, index: Index) -> None:
        super().__init__(chain, evidence, index)
        self._starts = packed.logs_from(chain.starts)
        if chain.varying is not None:
            self.block_rows = max(_BLOCK // chain.moves.logs.size, 1)

    def _logs(self, rows: slice) -> Floats:
        layout, moves, _, varying = self.chain
        return moves.logs[None] if varying is None else layout.spread(varying(rows), -np.inf)

    def _run(self, rows: slice, table: Floats, which: Ints, before: Floats, beliefs: Floats, work: Floats) -> None:
        moves, logs, opens = self.chain.moves, self._logs(rows), self.opens[rows]
        viterbi.forward(moves, logs, self._starts, opens, table, which, before, beliefs, self.scores[rows], work)

    def best(self, count: int) -> tuple[Ints, Floats]:
        """The (count, rows) best paths and their (sequences, count) log-probabilities. Any lacking has -1, -inf."""
        shape, offsets = (1 + len(self.index), count), self.index.offsets
        checks.fits_in_memory(f"Finding {count:,} paths", 4 * math.prod(shape), "Ask for fewer, or use fewer rows.")
        totals, states, links = np.empty(shape), np.empty(shape, np.int64), np.empty(shape, np.int64)

        def work(blocks: list[slice]) -> None:
            for rows, bests in self.backwards(blocks):
                own, ends = slice(rows.start, rows.stop + 1), (self.opens[rows], self.closes[rows])
                viterbi.backward(self.chain.moves, self._logs(rows), *ends, bests, totals[own], states[own], links[own])

        self.each_job(work)
        behind, paths = totals[1 + offsets[:-1]], np.full((count, len(self.index)), -1)
        viterbi.follow(offsets, np.count_nonzero(behind > -np.inf, axis=1), states[1:], links[1:], paths)
        return np.append(self.chain.layout.order, -1)[paths], behind + self.terms()[:, None]


def from_both_ends(forwards: Chain, backwards: Chain, evidence: Evidence, rows: int) -> float:
    """The log-likelihood of one sequence, by two threads that meet in its middle.

    `backwards` has the moves reversed and starts from all ones, so that its forward pass is the backward algorithm.
    """

    def half(job: tuple[Chain, Ints]) -> tuple[float, Floats]:
        chain, own = job
        forward = Forward(chain, _Rows(evidence, own), Index.of_lengths([len(own)]))
        belief = forward.score()
        if chain is forwards:
            forward_backward.predict(chain.moves, belief.copy(), belief)
        return float(forward.scores.sum()), packed.logs_from(belief[0, chain.layout.positions])

    halves = (forwards, np.arange(rows // 2)), (backwards, np.arange(rows - 1, rows // 2 - 1, -1))
    (first, alpha), (second, beta) = parallel_map(half, halves)
    return first + second + float(np.logaddexp.reduce(alpha + beta))


class _Rows(NamedTuple):
    """The evidence of some rows, in any order."""

    whole: Evidence
    rows: Ints

    def fill(self, rows: slice | Ints, out: Floats) -> None:
        self.whole.fill(self.rows[rows], out)

    @property
    def column(self) -> Floats | Ints | None:
        return None if (column := self.whole.column) is None else column[self.rows]


def _kinds(column: Floats | Ints | None, most: int) -> tuple[Ints, Ints] | None:
    """If a column has at most so many distinct values: a row with each, and which each row has."""
    if column is None or len(np.unique(column[: 2 * most])) > most:
        return None
    _, examples, which = np.unique(column, return_index=True, return_inverse=True)
    return (examples, which) if len(examples) <= most else None


class _Impossible(Exception):
    """Its argument is a row of probability zero."""


def _longest(blocks: list[slice]) -> int:
    return int(max(rows.stop - rows.start for rows in blocks))
