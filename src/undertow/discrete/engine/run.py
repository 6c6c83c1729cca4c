"""Sweeps every group of lanes, on every core, and falls back to a slower way wherever a check fails."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from undertow.arrays import Floats
from undertow.compiled.threads import parallel_map
from undertow.discrete.engine.lanes import FIRST_REACH, UNCUT, Arrangement, Group, Seams, SeamsDiffer, arrange
from undertow.discrete.engine.sweep import Arena, Block, Problem, Sweep, Underflow, there_and_back
from undertow.discrete.engine.tables import in_ring
from undertow.discrete.kernels.ring import LOG, SUM
from undertow.discrete.planning.program import Goal
from undertow.errors import ImpossibleEvidence

# Does a verb's work on each block that is ready. It may be called again for the same rows, and must then win.
Visit = Callable[[Sweep, Iterator[Block]], Any]

_SEAM_TOLERANCE = 1e-12
_THREAD_NANOSECONDS = 150_000  # less work than this is done before a second thread wakes


class Outcome(NamedTuple):
    log_likelihoods: Floats  # of each sequence
    results: list[Any]  # of `Visit`, for each group
    reach: int  # what sufficed, and so a good start for a similar problem


def _exhaust(sweep: Sweep, blocks: Iterator[Block]) -> None:
    next(blocks, None)


def run(
    problem: Problem,
    goal: Goal,
    visit: Visit = _exhaust,
    ring: int = SUM,
    reach: int = FIRST_REACH,
    start: tuple[Floats, int] | None = None,
) -> Outcome:
    """`start` continues earlier rows: each sequence's belief, and the number of rows behind it."""
    index = problem.observations.index
    if start is not None or (len(index) >= 12 * reach and not problem.tables.forgets):
        reach = UNCUT
    while True:
        key = ("lanes", problem.plan, reach, goal in ("score", "filter"))
        if (arrangement := problem.observations.memo.get(key)) is None:
            arrangement = problem.observations.memo[key] = arrange(
                index.offsets, problem.plan, reach, not key[3]
            )
        try:
            return Outcome(*_attempt(problem, goal, visit, ring, arrangement, start), reach)
        except SeamsDiffer:
            reach *= 3


def _attempt(
    problem: Problem,
    goal: Goal,
    visit: Visit,
    ring: int,
    arrangement: Arrangement,
    start: tuple[Floats, int] | None,
) -> tuple[Floats, list[Any]]:
    seams = Seams(arrangement) if len(arrangement.marks) else None
    totals: Any = np.empty(len(arrangement.sequences))
    impossible: list[int] = []

    def sweep_group(group: Group, ring: int, arena: Arena) -> Any:
        sweep = Sweep(
            problem, goal, ring, group.lanes, arrangement.marks, arena.take, start[1] if start else 0
        )
        if start:
            sweep.belief.reshape(-1, sweep.width)[:] = in_ring(
                start[0][np.resize(group.pieces, sweep.width)].T, ring
            )

        def turn() -> bool:
            if seams:
                seams.check("forward", group.pieces, sweep.log_edges(), _SEAM_TOLERANCE)
            return sweep.impossible is None

        result = visit(sweep, there_and_back(sweep, arena, group.steps, turn))
        if sweep.impossible is not None:
            impossible.append(sweep.impossible)
        elif seams and goal not in ("score", "filter"):
            seams.check("backward", group.pieces, sweep.posterior_edges(), _SEAM_TOLERANCE)
        totals[group.pieces] = sweep.totals[: len(group.pieces)]
        return result

    def job(group: Group) -> Any:
        arena = Arena()
        try:
            return sweep_group(group, ring, arena)
        except Underflow:
            arena.used = 0
            return sweep_group(group, LOG, arena)
        finally:
            arena.release()

    if arrangement.nanoseconds > _THREAD_NANOSECONDS:
        results = parallel_map(job, arrangement.groups)
    else:
        results = [job(group) for group in arrangement.groups]
    if impossible and goal != "score":
        raise impossible_at(problem.observations.index.where(min(impossible)))
    return np.asarray(np.bincount(arrangement.sequences, totals) if seams else totals, float), results


def impossible_at(where: str) -> ImpossibleEvidence:
    return ImpossibleEvidence(
        f"The data are impossible under this model at {where}: given the rows before it, that row has "
        "probability zero. Check the row, or replace the model's zeros with small probabilities."
    )
