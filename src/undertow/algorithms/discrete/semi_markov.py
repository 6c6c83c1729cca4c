"""Runs the recursions of `kernels.semi_markov` over sequences."""

from collections.abc import Callable
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from undertow import checks
from undertow.algorithms.discrete.kernels import semi_markov as kernels
from undertow.algorithms.discrete.kernels.semi_markov import Chain, Posteriors, Trellis
from undertow.algorithms.discrete.run import impossible_at
from undertow.arrays import Floats, Ints
from undertow.compiled.memory import aligned
from undertow.compiled.threads import parallel_map, stop_if_abandoned
from undertow.data import Index
from undertow.data.index import offsets_of

_JOB_ROWS = 2**14  # whole sequences are dealt to the threads in jobs of about this many rows
_CALL_TERMS = 2**24  # a kernel returns after about this much work, so that Ctrl-C is noticed


def width_for(states: int) -> int:
    """How many states a vector holds."""
    return 4 if states <= 4 else kernels.WIDEST


def padded(logs: Floats) -> Floats:
    """With impossible states added to the last axis, to fill whole vectors."""
    states = logs.shape[-1]
    full = np.empty((*logs.shape[:-1], states + -states % width_for(states)))
    full.fill(-np.inf)
    full[..., :states] = logs
    return full


class Belief(NamedTuple):
    """The rows of one sequence that the stays under way reach back to, and the log of their total weight."""

    rows: Trellis
    total: float


class Forward:
    """A forward pass, and all that follows from it.

    `chain_for(ages)` gives the chain with laws for at least so many ages. `densities` is (rows, K), and `start` is
    (K,) or (sequences, K); both are logs. With `past`, one sequence goes on from that belief. With `best`, maxima
    take the place of sums, which makes it Viterbi's pass.
    """

    def __init__(
        self,
        chain_for: Callable[[int], Chain],
        ages: int,
        densities: Floats,
        start: Floats,
        index: Index,
        past: Belief | None = None,
        best: bool = False,
    ) -> None:
        self.index, self.best, self.states = index, best, densities.shape[1]
        self._width, self._skipped = width_for(self.states), 0 if past is None else len(past.rows.kept)
        floats = len(index) * 6 * (self.states + self._width)
        checks.fits_in_memory(f"A pass over {len(index):,} rows", floats, "Work through the data in parts.")
        self._offsets, self._densities = index.offsets + self._skipped, densities
        self._lasts = self._offsets[1:] - 1
        self.trellis = _trellis(padded(densities), padded(start), index, past)
        self._scales = np.empty(self._offsets[-1])
        oldest = int(self.trellis.ages[self._lasts].max()) + 1  # no stay outlasts its sequence
        self.chain = chain_for(min(max(ages, self._skipped + 1), oldest))
        waiting = self._jobs
        while waiting := [job for job in parallel_map(self._advance, waiting) if job[0] < job[1]]:
            self.chain = chain_for(min(3 * len(self.chain.slack), oldest))
        self.closing = self._reached(self._lasts) + self.trellis.densities[self._lasts, : self.states]
        self._totals = self.closing.max(axis=1) if best else np.logaddexp.reduce(self.closing, axis=1)
        scales = np.add.reduceat(self._scales, self._offsets[:-1])
        self.log_likelihoods: Floats = scales + (self._totals - (past.total if past else 0))

    @cached_property
    def _jobs(self) -> list[tuple[int, int]]:
        offsets = self._offsets
        if offsets[-1] > _JOB_ROWS:
            offsets = np.unique(offsets[offsets.searchsorted([*range(0, offsets[-1], _JOB_ROWS), offsets[-1]])])
            return list(pairwise(offsets.tolist()))
        return [(int(offsets[0]), int(offsets[-1]))]

    @property
    def _call_rows(self) -> int:
        return _CALL_TERMS // (self.chain.slack.size + self.chain.jump.size) + 1

    def _work(self) -> Floats:
        return aligned(max(len(self.chain.slack), self.states) * self._width + 2 * kernels.WIDEST)

    def _advance(self, job: tuple[int, int]) -> tuple[int, int]:
        """What is left of a job, if the laws are too short for it."""
        (row, stop), forward, work = job, kernels.forward(self._width), self._work()
        while row < stop:
            stop_if_abandoned()
            goal = min(row + self._call_rows, stop)
            if (row := forward(self.chain, self.trellis, self.states, row, goal, self.best, work, self._scales)) < goal:
                break
        return row, stop

    def _reached(self, rows: Ints) -> Floats:
        weights, work, step = np.empty((len(rows), self.chain.slack.shape[1])), self._work(), self._call_rows
        for at in range(0, len(rows), step):
            part = slice(at, at + step)
            kernels.reached(self._width)(self.chain, self.trellis, rows[part], self.best, work, weights[part])
        return weights[:, : self.states]

    def possible(self) -> "Forward":
        """This pass, unless the data are impossible."""
        if self._totals.min() == -np.inf:
            raise impossible_at(self.index.where(int(np.isneginf(self.row_scores()).argmax())))
        return self

    @cached_property
    def _predicted(self) -> Floats:
        return _normalised(self._reached(np.arange(self._offsets[0], self._offsets[-1])))[0]

    def predicted(self) -> Floats:
        """The (rows, K) chances of each row's state, given the rows before it."""
        return np.exp(self._predicted)

    def filtered(self) -> Floats:
        """The same, given the row itself too."""
        return np.exp(_normalised(self._predicted + self.trellis.densities[self._skipped :, : self.states])[0])

    def row_scores(self) -> Floats:
        """The log density of each row, given the rows before it."""
        return np.where(self._densities.any(axis=1), _normalised(self._predicted + self._densities)[1], 0.0)

    def belief(self) -> Belief:
        """That after the last row."""
        rows = slice(self._offsets[-1] - self.trellis.kept[-1], self._offsets[-1])
        return Belief(Trellis._make(each[rows].copy() for each in self.trellis), self._totals[-1])

    def backward(self, weights: Floats | None = None) -> Posteriors:
        """The posteriors given all rows, with each sequence's multiplied by its weight. `jumps` is (from, to)."""
        chain, states, backward = self.chain, self.states, kernels.backward(self._width)
        probs, begun = np.zeros((2, *self.trellis.entries.shape))
        closing = np.exp(_normalised(self.closing)[0])
        probs[self._lasts, :states] = closing if weights is None else closing * weights[:, None]

        def retreat(job: tuple[int, int]) -> Posteriors:
            found, work = Posteriors(probs, begun, np.zeros(chain.laws.shape), np.zeros(chain.jump.shape)), self._work()
            for stop in range(job[1], job[0], -self._call_rows):
                stop_if_abandoned()
                backward(chain, self.trellis, states, max(stop - self._call_rows, job[0]), stop, work, found)
            return found

        first, *others = parallel_map(retreat, self._jobs)
        stays = sum((each.stays for each in others), first.stays)[..., :states]
        jumps = sum((each.jumps for each in others), first.jumps)[:, :states].T
        return Posteriors(probs[self._skipped :, :states], begun[self._skipped :, :states], stays, jumps)

    def pairs(self, found: Posteriors) -> Floats:
        """The (rows, K, K) chances of the state before each row and on it. They are 0 on a first row."""
        states, rows = self.states, np.flatnonzero(self.index.ages())
        checks.fits_in_memory("The pairs of states", 3 * len(rows) * states**2, "Ask for fewer rows.")
        routes = self.trellis.exits[rows + self._skipped - 1, None, :states] + self.chain.transposed[:, :states]
        pairs = np.zeros((len(self.index), states, states))
        pairs[rows] = np.exp(_normalised(routes)[0]).mT * found.begun[rows, None]
        pairs[rows] += np.eye(states) * np.maximum(found.probs - found.begun, 0)[rows, None]
        return pairs

    def paths(self, rng: np.random.Generator | None, draws: int = 1, rows: int | None = None) -> Ints:
        """The best path of each sequence or, with `rng`, so many draws of it. With `rows`, only so many last rows."""
        lengths = self.index.lengths if rows is None else np.full(self.index.count, rows)
        offsets, seed = offsets_of(lengths.repeat(draws)), -1 if rng is None else int(rng.integers(2**62))
        closing, lasts = self.closing.repeat(draws, axis=0), self._lasts.repeat(draws)
        paths, work, step = np.empty(offsets[-1], np.int64), self._work(), self._call_rows // int(lengths.max()) + 1
        for at in range(0, len(lasts), step):
            part = slice(at, at + step)
            kernels.backtrack(self.chain, self.trellis, closing[part], lasts[part], offsets[at:], seed, work, paths)
        return paths


def simulate(
    chain_for: Callable[[int], Chain], ages: int, start: Floats, draws: int, steps: int, rng: np.random.Generator
) -> Ints:
    """The (draws, steps) states of new sequences. The first arguments are as for `Forward`."""
    paths, seed = np.empty((draws, steps), np.int64), int(rng.integers(2**62))
    while not kernels.simulate(chain_for(min(ages, steps)), np.atleast_2d(start), seed, np.empty(start.size), paths):
        ages *= 3
    return paths


def _trellis(densities: Floats, start: Floats, index: Index, past: Belief | None) -> Trellis:
    ages = np.zeros(len(index) + 1, np.int64)
    ages[:-1] = index.ages()
    new = Trellis(ages, densities, np.empty_like(densities), np.empty_like(densities), np.empty(len(index), np.int64))
    new.entries[index.offsets[:-1]] = start
    if past is None:
        return new
    ages[:-1] += past.rows.ages[-1] + 1
    return Trellis._make(map(np.concatenate, zip(past.rows, new, strict=True)))


def _normalised(logs: Floats) -> tuple[Floats, Floats]:
    """Logs of shares that add up to 1 along the last axis, and the logs of the totals. A total may be 0."""
    peak = np.maximum(logs.max(axis=-1, keepdims=True), -1e308)
    logs = logs - peak
    totals = np.exp(logs).sum(axis=-1, keepdims=True)
    excess = np.log(np.maximum(totals, 1))
    return logs - excess, np.where(totals > 0, peak + excess, -np.inf)[..., 0]
