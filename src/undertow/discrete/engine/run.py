"""Runs a problem's jobs on every core, and falls back to a slower way wherever a check fails."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from undertow.arrays import Floats
from undertow.compiled.addresses import address_of
from undertow.compiled.threads import parallel_map, stop_if_abandoned
from undertow.discrete.engine import lanes
from undertow.discrete.engine.evidence import python_density
from undertow.discrete.engine.jobs import Setup, set_up, workspace
from undertow.discrete.engine.lanes import UNCUT, Arrangement, Job
from undertow.discrete.engine.observations import Observations
from undertow.discrete.engine.tables import Tables, in_ring
from undertow.discrete.kernels.layout import JOB
from undertow.discrete.kernels.ring import LOG, MAX, SUM
from undertow.discrete.kernels.sweep import NONE_IMPOSSIBLE, UNDERFLOW, sweep
from undertow.discrete.network import Key
from undertow.discrete.planning.program import Goal
from undertow.discrete.planning.tree import Plan
from undertow.errors import ImpossibleEvidence

SEAM_TOLERANCE = 1e-12
_PROBE_NANOSECONDS = 1e6  # for less work than this, a generous guess at the reach costs less than a probe
_NO_BELIEFS, _NO_EDGES, _NO_TOTALS = np.empty((0, 0)), np.empty((0, 0, 0)), np.empty(1)


class Problem(NamedTuple):
    """A model's numbers, a plan for its shape, and data."""

    tables: Tables
    plan: Plan
    observations: Observations


class Start(NamedTuple):
    """Continues earlier rows."""

    log_beliefs: Floats  # (sequences, interface states)
    age: int  # the rows behind them, up to the longest lag


class Tally(NamedTuple):
    """What one job gathered for learning; `statistics` reads it."""

    setup: Setup
    ring: int
    memory: Floats
    totals: Floats
    python: dict[Key, Floats]


class Outcome(NamedTuple):
    log_likelihoods: Floats  # of each sequence
    last: Floats  # each sequence's last belief, as logs, if asked for
    tallies: list[Tally]
    reach: int  # what sufficed, and so a good start for a similar problem


def run(
    problem: Problem,
    goal: Goal,
    results: Iterable[Any] = (),
    ring: int = SUM,
    reach: int | None = None,
    start: Start | None = None,
    last: bool = False,
    seed: int = 0,
) -> Outcome:
    """Fill `results`, one array for each of the plan's queries. Impossible data raise, unless only scoring."""
    observations, returns = problem.observations, goal not in ("score", "filter")
    offsets = observations.index.offsets
    targets = [address_of(result) for result in results]
    reach = UNCUT if start else _first_reach(problem, ring) if reach is None else reach
    while True:
        if reach == UNCUT and len(offsets) == 2:
            arrangement = lanes.alone(int(offsets[1]))
        elif (arrangement := observations.memo.get(key := (problem.plan, reach, returns))) is None:  # type: ignore[assignment]
            arrangement = observations.memo[key] = lanes.arrange(offsets, problem.plan, reach, returns)
        attempt = _Attempt(problem, goal, targets, ring, arrangement, start, last, seed)
        if arrangement.sequences is None or attempt.gaps().max(initial=0) <= SEAM_TOLERANCE:
            break
        reach = _probed_reach(problem, ring, 2 * reach)
    if attempt.impossible != NONE_IMPOSSIBLE and (goal != "score" or last):
        raise impossible_at(observations.index.where(attempt.impossible))
    totals, beliefs, sequences = attempt.log_likelihoods, attempt.last, arrangement.sequences
    if sequences is not None:
        totals = np.bincount(sequences, totals).astype(np.float64, copy=False)
        beliefs = beliefs[np.diff(sequences, append=-1) != 0] if last else beliefs
    return Outcome(totals, beliefs, attempt.tallies, reach)


def impossible_at(where: str) -> ImpossibleEvidence:
    return ImpossibleEvidence(
        f"The data are impossible under this model at {where}: given the rows before it, that row has "
        "probability zero. Check the row, or replace the model's zeros with small probabilities."
    )


def _first_reach(problem: Problem, ring: int) -> int:
    index, plan = problem.observations.index, problem.plan
    rows = len(index)
    if rows < (lanes.SHORTEST_CUT if lanes.has_lanes(plan) else 64) or not problem.tables.forgets:
        return UNCUT
    if rows * lanes.step_nanoseconds(plan, 16) / 16 < _PROBE_NANOSECONDS or not lanes.has_lanes(plan):
        return min(max(rows // 600, 48), 256)
    return _probed_reach(problem, ring, 48)


def _probed_reach(problem: Problem, ring: int, least: int) -> int:
    """Watch how fast the seams of a few short pieces close, and extrapolate. This only guides; it proves nothing."""
    index, plan = problem.observations.index, problem.plan
    lengths = index.lengths
    longest, trial = lengths.argmax(0, keepdims=True), max(least // 4, 24)
    rows = int(lengths[longest[0]])
    if rows <= len(index) // 32:
        return UNCUT
    while lanes.has_lanes(plan) and 18 * trial < rows:
        probe = lanes.cut(
            index.offsets[longest], np.array([17 * trial]), np.ones(1, bool), plan, trial, trial, False
        )
        gaps = _Attempt(problem, "score", [], ring, probe, None, False, 0).gaps()
        if ring == MAX:  # best paths merge all at once, after a roughly exponential wait
            progress = -math.log(max((gaps > SEAM_TOLERANCE).mean(), 1 / 32)) / 6
        else:
            progress = (2 - np.log(gaps + 1e-14).mean()) / 40
        if progress > 0.15:
            # The slowest of many seams can need three times the typical reach: give that much if it is cheap.
            typical = trial / progress
            return max(math.ceil(max(1.2 * typical, min(3 * typical, len(index) / 200))), least)
        trial *= 3
    return max(2 * least, 48)


class _Attempt:
    """Runs every job of one arrangement."""

    def __init__(
        self,
        problem: Problem,
        goal: Goal,
        targets: list[int],
        ring: int,
        arrangement: Arrangement,
        start: Start | None,
        last: bool,
        seed: int,
    ) -> None:
        self.problem, self.goal, self.targets, self.ring, self.arrangement = (
            problem,
            goal,
            targets,
            ring,
            arrangement,
        )
        self.start, self.seed = start, seed
        shape = len(arrangement.pieces), problem.plan.template.belief_size
        self.log_likelihoods = np.empty(shape[0])
        self.last = np.empty(shape) if last else _NO_BELIEFS
        self.edges = _NO_EDGES if arrangement.sequences is None else np.zeros((4, *shape))
        done = parallel_map(self._job, arrangement.jobs)
        self.impossible = min([row for row, _ in done])
        self.tallies = [tally for _, tally in done if tally]

    def _job(self, job: Job, ring: int | None = None) -> tuple[int, Tally | None]:
        (tables, plan, observations), ring = self.problem, self.ring if ring is None else ring
        setup = tables.once(set_up, plan, self.goal, ring, job.width)
        evidence, space = setup.evidence, workspace(*setup.sizes, job.steps)
        work = np.empty(space.size)
        gathered: dict[Key, Floats] = {}
        totals = np.zeros(evidence.totals + 1) if self.goal == "count" else _NO_TOTALS

        def aligned_work() -> Floats:
            return work[-address_of(work) % 64 // 8 :]

        def python(index: int, x_at: int, block_at: int, columns: int, learning: int) -> None:
            stop_if_abandoned()
            if index >= 0:
                entry, floats = evidence.entries[index], aligned_work()
                x = floats[x_at:][: entry.record.dims * columns].reshape(-1, columns)
                block = floats[block_at:][: entry.record.states * columns].reshape(-1, columns)
                if not learning:
                    python_density(tables, entry.term, x, block)
                elif (present := ~np.isnan(x).all(axis=0)).any():
                    sums = tables.laws[entry.term.key].statistics(x[:, present], block[:, present])
                    gathered[entry.term.key] = gathered.get(entry.term.key, 0.0) + sums

        beliefs, age = self.start or (_NO_BELIEFS, 0)
        record = (
            *setup.stages,
            id(python),
            age,
            *self.arrangement.marks,
            job.first,
            job.stride,
            self.seed,
            *space,
        )
        data = [
            observations.source(*key) for key in evidence.sources
        ]  # held here while their addresses are out
        sources = [*map(address_of, data), *self.targets]
        row = sweep(
            np.array([record], JOB),
            work,
            setup.program.code,
            setup.constants,
            evidence.terms,
            evidence.sinks,
            evidence.shapes,
            np.array(sources, np.int64),
            self.arrangement.pieces,
            job.order,
            np.exp(beliefs) if self.start and ring == SUM else beliefs,
            self.last,
            self.log_likelihoods,
            self.edges,
            totals,
        )
        if row == UNDERFLOW:
            return self._job(job, LOG)
        if len(self.last) and ring == SUM:
            mine = job.order[np.arange(len(job.order)) // job.width % job.stride == job.first]
            self.last[mine] = in_ring(self.last[mine], LOG)
        if self.goal != "count":
            return row, None
        return row, Tally(setup, ring, aligned_work()[: setup.program.memory].copy(), totals, gathered)

    def gaps(self) -> Floats:
        """How far apart the two sides of each seam are: in log belief, and in posterior or path."""
        sequences: Any = self.arrangement.sequences
        later = np.flatnonzero(sequences[1:] == sequences[:-1])
        before, after = self.edges[1::2, later], self.edges[::2, later + 1]
        gaps: Floats = (np.abs(before - after) / (1 + 0.01 * np.abs(before))).max(axis=(0, 2))
        return gaps
