"""Cuts data into jobs of bounded time and memory, and runs them on every core.

A job is some whole sequences, or one long one in blocks. The smoother keeps a checkpoint for each block, and
filters it again on the way back.
"""

import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from undertow import checks
from undertow.arrays import Floats, Ints
from undertow.compiled.jit import entry_of
from undertow.compiled.threads import parallel_map, stop_if_abandoned
from undertow.errors import ImpossibleEvidence, UndertowError
from undertow.gaussian.kernels.algebra import WIDEST
from undertow.gaussian.kernels.covariances import filter_covariances, smooth_covariances
from undertow.gaussian.kernels.layout import LANES, LEARN, SCALARS, SCORE, SMOOTH, SPARE
from undertow.gaussian.kernels.means import filter_means, smooth_means
from undertow.gaussian.kernels.sweep import FEW, group, sweep
from undertow.gaussian.system import Rows, System

BLOCK_FLOATS = 2**22  # in the table of one block
_LONGEST, _SHORTEST = 2e8, 2e6  # nanoseconds in a job: at worst, and at least for a thread to pay
_FIRST_REACH = 32  # rows in which a filter is first asked to forget its start
NOTHING = np.empty((0, 0))
NO_FLOATS = np.empty(0)
ALONE = np.array([[-1], [1]])
_scratch = threading.local()


class Plan(NamedTuple):
    """The sizes that `kernels.sweep` lays its work out by."""

    width: int
    size: int
    outputs: int
    cell: int
    entry: int
    vague: int
    correlated: bool
    job_rows: int
    row_time: float

    @property
    def belief(self) -> int:
        return 2 * (self.size**2 + self.size + SCALARS)

    @property
    def future(self) -> int:
        return 4 * self.size**2 + 3 * LANES * self.size + 1

    def block_rows(self, members: int) -> int:
        return max(1, min(self.job_rows, BLOCK_FLOATS // (self.entry + members * (self.size + self.outputs))))

    def settings(self, goal: int, start: int, rows: int, members: int) -> tuple[Ints, int]:
        """Those of the kernel, and the floats that it works in."""
        size, p = self.size, self.outputs
        fixed = (7 + SPARE) * size**2 + (1 + 3 * LANES + p) * size + 5 * SCALARS
        floats = fixed + (rows + 2) * (self.entry + self.vague + members * (size + p))
        settings = goal, start, size, rows, members, self.cell, self.entry, self.vague, self.correlated
        return np.array(settings + _passes(self.width, goal >= SMOOTH, members)), floats


@cache
def _passes(width: int, back: bool, lanes: int) -> tuple[int, ...]:
    """Their addresses, forwards and back: the covariances', the means' of one sequence, and those in lanes."""
    stages = [(filter_covariances, smooth_covariances, ())] + [(filter_means, smooth_means, (k,)) for k in (1, lanes)]
    pairs = [(entry_of(a(width, *k)), entry_of(b(width, *k)) if back else 0) for a, b, k in stages]
    return sum(pairs, ())


@lru_cache(64)
def plan_for(states: int, outputs: int, correlated: bool) -> Plan:
    width = 2 if states <= 2 else 4 if states <= 4 else WIDEST
    size = -(-states // width) * width
    cell = 2 * size + SCALARS + correlated * -(-outputs // width) * width
    entry = size**2 + SCALARS + outputs * cell
    vague = size**2 + size + SCALARS + outputs * (3 * size + SCALARS)
    time = 50 + size**3 / 6 + outputs * (25 + size**2 / 8 + outputs * (1 + correlated * outputs / 4))
    return Plan(width, size, outputs, cell, entry, vague, correlated, int(_LONGEST / time) + 1, time)


def workspace(floats: int, rows: int) -> tuple[Floats, Ints]:
    """This thread's own. It is kept, because fresh pages cost as much as the filter of a small model."""
    work, indices = getattr(_scratch, "space", (NO_FLOATS, ALONE[0]))
    if len(work) < floats or len(indices) <= rows + 4 * LANES:
        checks.fits_in_memory("A model of this size", floats, "Use fewer states or columns.")
        work = np.empty(max(floats, len(work)) + WIDEST)
        work = work[-work.ctypes.data % 64 // 8 :]  # vectors must not straddle cache lines
        indices = np.empty(max(rows + 4 * LANES + 1, len(indices)), np.int64)
        _scratch.space = work, indices
    return work, indices


class Moments(NamedTuple):
    """What learning gets for a stretch of rows."""

    rows: slice
    offsets: Ints  # of its sequences, from its first row
    opens: bool  # whether the first row begins a sequence
    closes: bool
    means: Floats  # on the row before, and on each row
    scores: Floats  # r and u on each row
    sums: Floats  # see `kernels.moments`
    size: int  # the padded side of its matrices
    which: Ints


class Run:
    """One pass over the data. It fills `terms` (log-likelihoods), and whichever outputs it is given.

    `spreads` has a column for each state's variance, or for each entry of the covariance. `beliefs` has a row for
    each sequence, which is where it starts unless that is all zeros, and where it ends. To learn, `visit` is
    called on the `Moments` of each stretch, and `visits` lists what it returns.
    """

    def __init__(
        self,
        system: System,
        data: Rows,
        goal: int,
        means: Floats = NOTHING,
        spreads: Floats = NOTHING,
        beliefs: Floats = NOTHING,
        visit: Callable[[Moments], Any] | None = None,
    ) -> None:
        self.system, self.data, self.goal, self.visit = system, data, goal, visit
        self.means, self.spreads, self.beliefs = means, spreads, beliefs
        self.plan = plan_for(system.moves.shape[2], data.values.shape[1], system.correlated)
        if system.block is not None:
            self.plan = self.plan._replace(job_rows=min(system.block, self.plan.job_rows))
        self.terms = np.zeros(data.index.count)
        jobs = self._jobs()
        done = [self._job(jobs[0])] if len(jobs) == 1 else parallel_map(self._job, jobs)
        self.visits = [each for visits in done for each in visits]
        sound, ends = self.terms < np.inf, data.index.offsets[1:] - 1
        if len(means) and goal != SCORE:  # an overflow that no row scores is still carried to one end of its sequence
            sound &= (np.isfinite(means[ends]) & np.isfinite(means[data.index.offsets[:-1]])).all(axis=1)
        if not sound.all():
            raise overflow_at(data.index.where(ends[sound.argmin()]))

    def _jobs(self) -> list[tuple[int, int]]:
        """Ranges of sequences."""
        index, plan = self.data.index, self.plan
        if index.count == 1:
            return [(0, 1)]
        rows, most = len(index), plan.job_rows
        if self.goal == LEARN or self.system.continuous:  # these keep something for each row of a job
            most = min(most, BLOCK_FLOATS // (plan.entry if self.system.continuous else 2 * plan.size + plan.outputs))
        count = 1 if rows * plan.row_time < _SHORTEST else 2 * -(-rows // (2 * most + 1))
        long = np.flatnonzero(index.lengths > plan.block_rows(LANES))
        even = index.offsets.searchsorted(np.arange(count + 1) * rows // count)
        return list(pairwise(sorted({*even.tolist(), *long.tolist(), *(long + 1).tolist()})))

    def _job(self, sequences: tuple[int, int]) -> list[Any]:
        low, high = sequences
        offsets, beliefs = self.data.index.offsets[low : high + 1], self.beliefs[low:high]
        first, last, plan = offsets.item(0), offsets.item(-1), self.plan
        halve = len(self.terms) == 1 and not len(beliefs) and (last - first) * plan.row_time > _SHORTEST
        found = self._in_halves(last) if halve else None
        if found is None and (high - low > 1 or last - first <= plan.block_rows(1)):
            return [self._sweep(self.goal, offsets, self.terms[low:high], beliefs, NO_FLOATS)]
        belief = beliefs if len(beliefs) else np.zeros((1, plan.belief))
        self.terms[low], visits = found or self._in_blocks(self.goal, first, last, belief, np.zeros(plan.future))
        return visits

    def _in_blocks(self, goal: int, first: int, last: int, belief: Floats, future: Floats) -> tuple[float, list[Any]]:
        """Rows of one sequence. `belief` is carried to their end, and `future` back to their start."""
        edges, term, total = [*range(first, last, self.plan.block_rows(1)), last], np.empty(1), 0.0
        blocks, checkpoints, visits = [np.array(pair) for pair in pairwise(edges)], [], []
        checks.fits_in_memory("This sequence", len(blocks) * belief.size * (goal >= SMOOTH), "Cut it into parts.")
        for offsets in blocks:
            if postponed := goal >= SMOOTH and offsets is not blocks[-1]:
                checkpoints.append((offsets, belief.copy()))
            visits.append(
                self._sweep(
                    SCORE if postponed else goal,
                    offsets,
                    term,
                    belief,
                    NO_FLOATS if postponed or goal < SMOOTH else future,
                )
            )
            total += term.item()
        for offsets, start in reversed(checkpoints):
            visits.append(self._sweep(goal, offsets, term, start, future))
        return total, [visit for visit in visits if visit is not None]

    def _in_halves(self, rows: int) -> tuple[float, list[Any]] | None:
        """Both halves of a sequence at once, if the filter soon forgets.

        Each half starts from what the rows near the middle say of the other. The answer stands only if that
        proves, to rounding, to be what the whole of the other half says.
        """
        plan, middle, reach, area = self.plan, rows // 2, _FIRST_REACH, self.plan.size**2
        # Each guess repeats the approach to a steady state, which may be most of the work if there are no gaps.
        steady = not (len(self.data.clock) or np.isnan(self.data.values[middle - reach : middle + reach]).any())
        furthest = rows // (200 if steady else 12)
        left, future, back = np.zeros((1, plan.belief)), np.zeros(plan.future), np.zeros(plan.future)

        def agree(a: Floats, b: Floats, at: int, tolerance: float) -> bool:
            """Whether two matrices do, and the vectors that lie `at` places after them."""
            a, b, size = a.ravel(), b.ravel(), plan.size
            sd, vector = np.sqrt(np.abs(a[: area : size + 1])), slice(at, at + size)
            scales = np.concatenate([np.outer(sd, sd).ravel(), sd + 1e-3 * np.abs(a[vector])])
            return bool(
                (np.abs(np.concatenate([a[:area] - b[:area], a[vector] - b[vector]])) <= tolerance * scales).all()
            )

        with suppress(ImpossibleEvidence), np.errstate(all="ignore"):  # from a wrong start, they may only seem so
            guesses: list[Floats] = []
            while len(guesses) < 2 or not agree(guesses[-1], guesses[-2], area, 1e-7):
                if reach * (1 if guesses else 2) > furthest:
                    return None
                guesses.append(left.copy())
                self._in_blocks(SCORE, middle - reach, middle, guesses[-1], NO_FLOATS)
                reach *= 2
            guess = guesses[-1]
            if guess[0, -SCALARS]:  # a vague start has not yet joined the rest
                return None
            if self.goal >= SMOOTH:
                self._in_blocks(self.goal, middle, middle + reach // 2, guess.copy(), future)
            halves = (0, middle, left, future.copy()), (middle, rows, guess.copy(), back)
            (one, before), (other, after) = parallel_map(lambda half: self._in_blocks(self.goal, *half), halves)
            if agree(left, guess, area, 1e-12) and agree(back, future, 4 * area, 1e-12) and not left[0, -SCALARS]:
                return one + other, before + after
        return None

    def _sweep(self, goal: int, offsets: Ints, terms: Floats, beliefs: Floats, future: Floats) -> Any:
        stop_if_abandoned()
        system, data, plan = self.system, self.data, self.plan
        rows = slice(offsets.item(0), offsets.item(-1))
        moves, which = system.on(data.clock[rows])
        values, count, longest = data.values[rows], len(terms), rows.stop - rows.start
        offsets, links = offsets - rows.start if rows.start else offsets, ALONE
        opens = not (len(beliefs) and beliefs[0, plan.belief // 2 - SCALARS])
        if count > 1:
            longest, links = int(np.diff(offsets).max()), np.ones((4, count), np.int64)
            if opens:
                group(values, which, offsets, np.full(2 * count + 1, -1), links)
        settings, floats = plan.settings(
            goal, system.start, longest, LANES if count > 1 and links[1].max() >= FEW else 1
        )
        means, spreads, scores, sums = self.means[rows], self.spreads[rows], NOTHING, NO_FLOATS
        if goal == LEARN:
            n, p, size = moves.shape[2], plan.outputs, plan.size
            padded_means, scores = np.zeros((len(values) + 1, n)), np.empty((len(values), n + p))
            kinds = len(moves) if system.continuous else 2
            means, sums = padded_means[1:], np.zeros(2 * (1 + kinds) * size**2 + p * (size + p))
        closes = not (len(future) and future[-1])
        row = sweep(
            settings, moves, system.sensors, which, values, data.inputs[rows], offsets, links, beliefs, future,
            terms, means, spreads, scores, sums, *workspace(floats, longest),
        )  # fmt: skip
        if row >= 0 and (self.goal != SCORE or len(self.beliefs)):
            raise impossible_at(data.index.where(rows.start + row))
        if goal != LEARN or self.visit is None:
            return None
        if not opens:
            padded_means[0] = future[-1 - LANES * size :][:n]
        return self.visit(Moments(rows, offsets, opens, closes, padded_means, scores, sums, size, which))


def impossible_at(place: str) -> ImpossibleEvidence:
    return ImpossibleEvidence(
        f"The data are impossible at {place}: a value differs from what the model holds to be certain. "
        "Correct it, or give observation_cov some noise."
    )


def overflow_at(place: str) -> UndertowError:
    return UndertowError(
        f"The numbers overflow at or before {place}. Check the data's units, and that the transition does not "
        "grow without bound where nothing is observed."
    )
