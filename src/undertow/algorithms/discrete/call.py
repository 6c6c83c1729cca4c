"""One call of the compiled sweep: its stages, its working memory, and everything that it reads and writes."""

import math
import struct
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from undertow.algorithms.discrete.evidence import Evidence
from undertow.algorithms.discrete.kernels import blocks, hmm_viterbi, particles, sweep, tree_backtrack
from undertow.algorithms.discrete.kernels import hmm_forward_backward as hmm
from undertow.algorithms.discrete.kernels import tree_forward_backward as tree
from undertow.algorithms.discrete.kernels.layout import PIECE_SIZE, SWEEP, Cursor, Workspace
from undertow.algorithms.discrete.kernels.semiring import LOG, SUM
from undertow.algorithms.discrete.lanes import Arrangement, LaneBatch
from undertow.algorithms.discrete.observations import Observations
from undertow.algorithms.discrete.planning.boyen_koller import ClusterCompiler, Clustered
from undertow.algorithms.discrete.planning.junction_tree import Plan
from undertow.algorithms.discrete.planning.particle_plan import ParticleSet, swarm_program
from undertow.algorithms.discrete.planning.program import Goal, SliceCompiler, chain_program, is_chain, program
from undertow.algorithms.discrete.planning.template import Template
from undertow.algorithms.discrete.structure import Key
from undertow.algorithms.discrete.tables import Tables
from undertow.arrays import Floats
from undertow.compiled.jit import Repeatable, entry_of
from undertow.compiled.memory import address_of, aligned

BLOCK_FLOATS = 2**15  # a block should stay in the second cache; one that calls Python needs to be larger
KEPT_FLOATS = 3 * 2**20  # under the size at which malloc stops reusing memory
_POLL_OPERATIONS = 2**27
NO_BELIEFS, NO_EDGES, _NO_TOTALS = np.empty((0, 0)), np.empty((0, 0, 0)), np.empty(1)
_RECORD = struct.Struct("".join("d" if SWEEP[name].kind == "f" else "q" for name in SWEEP.names))  # NumPy is slower
_CURSOR = (0,) * len(Cursor._fields)


class Problem(NamedTuple):
    """A model's numbers, a plan for its shape, and data."""

    tables: Tables
    plan: Plan
    observations: Observations


class Start(NamedTuple):
    """Continues earlier rows."""

    log_beliefs: Floats  # (sequences, interface states)
    age: int  # the rows behind them, up to the longest lag


class Task(NamedTuple):
    """What the jobs of one arrangement share. The arrays at the end have a row for each piece."""

    problem: Problem
    goal: Goal
    results: Sequence[Any]  # an array for each query
    arrangement: Arrangement
    log_likelihoods: Floats
    start: Start = Start(NO_BELIEFS, 0)
    last: Floats = NO_BELIEFS  # gets the log belief after a piece's own rows
    edges: Floats = NO_EDGES  # (4, pieces, states): log beliefs at the two marks, then posteriors or paths
    seed: int = 0
    note: Callable[..., None] = sweep.note_last  # what fills `last`
    weights: Floats | None = None  # by which an E-step multiplies each piece's statistics


class Call(Repeatable):
    """Runs one batch of a task. Calling it gives UNDERFLOW, the first impossible row, or NONE_IMPOSSIBLE."""

    def __init__(self, task: Task, job: LaneBatch, semiring: int) -> None:
        tables, plan, observations = task.problem
        self.setup = setup = tables.once(Setup, plan, task.goal, semiring, job.width)
        evidence, space = setup.evidence, workspace(setup.sizes, job.steps)
        self.work = aligned(space.size)
        self.totals = np.zeros(evidence.totals + 1) if task.goal == "e_step" else _NO_TOTALS
        self.python_totals: dict[Key, Floats] = {}  # of the laws that have no kernels
        python = partial(evidence.in_python, self.work, self.python_totals)
        data = [*(observations.source(*key) for key in evidence.sources), *task.results]
        sources = np.array([*map(address_of, data)], np.int64)
        self._lent = python, data, sources, task  # the record has only their addresses
        start, last, edges = task.start.log_beliefs, task.last, task.edges
        fields = _RECORD.pack(
            *setup.fields,
            *((0, 0) if edges is NO_EDGES else (entry_of(sweep.note_edges), address_of(edges))),
            *((0, 0) if start is NO_BELIEFS else (entry_of(sweep.take_start), address_of(start))),
            *((0, 0) if last is NO_BELIEFS else (entry_of(task.note), address_of(last))),
            *((0, 0) if task.weights is None else (entry_of(sweep.apply_weights), address_of(task.weights))),
            *(address_of(self.work), address_of(sources), address_of(self.totals), id(python)),
            *(task.start.age, *task.arrangement.marks, job.first, job.stride, task.seed, *space, *_CURSOR),
        )
        self.record = np.frombuffer(bytearray(fields), SWEEP)
        pieces = task.arrangement.pieces, job.order, task.log_likelihoods
        super().__init__(sweep.run_sweep, self.record, evidence.terms, evidence.sinks, *pieces)


def _is_dense_chain(template: Template, goal: Goal, semiring: int) -> bool:
    """Whether the kernels for a chain serve. They write a posterior or a path, for which only a query reserves room."""
    has_room = goal in ("score", "e_step") or all(factors.queries for factors in template.slices)
    return is_chain(template) and has_room and semiring != LOG


class Setup:
    """Everything about a call but its data: the program, the tables and the kernel of each stage."""

    def __init__(self, tables: Tables, plan: Plan, goal: Goal, semiring: int, width: int) -> None:
        template, backtracking = plan.template, goal == "backtrack"
        if (chain := tables.factors.switching) and _is_dense_chain(chain.template, goal, semiring):
            tables, template = Tables(chain, tables.laws), chain.template
        back: Any
        if isinstance(template, ParticleSet):
            code, forward, back = swarm_program(template), particles.forward, goal != "score" and hmm.filtered(1)
        elif _is_dense_chain(template, goal, semiring):
            switching = int(bool(tables.factors.chain_switches))
            code = chain_program(template, width, tables.factors.chain_switches)
            forward, back = hmm.forward(semiring, width, switching), None
            if goal in ("smooth", "e_step"):
                back = hmm.backward(width, switching, int(goal == "e_step"))
            elif goal != "score":
                back = hmm_viterbi.backtrack(semiring, width, switching) if backtracking else hmm.filtered(width)
        else:
            compiler = ClusterCompiler if isinstance(template, Clustered) else SliceCompiler
            code, forward = program(plan, goal, width, compiler), tree.forward(semiring)
            back = goal != "score" and (tree_backtrack.backtrack if backtracking else tree.backward)(semiring)
        evidence = tables.once(Evidence, semiring, backtracking)
        weighs, returns = evidence.terms["logs"].any(), goal not in ("score", "filter")
        poll_steps = _POLL_OPERATIONS // (width * plan.cost.operations * (20 if semiring == LOG else 1))
        self.program, self.evidence, self.constants = code, evidence, tables.once(Tables.memory, code, semiring)
        self.fields = (  # the first of a `layout.SweepRecord`
            entry_of(blocks.apply),
            entry_of(forward),
            entry_of(back) if back else 0,
            entry_of(blocks.weigh(semiring)) if weighs else 0,
            # Where every state is easily re-entered, a risk of underflow is so rare that logs can take it.
            entry_of(sweep.floor_disagrees) if semiring == SUM and tables.mixing < 1e-100 else 0,
            entry_of(sweep.note_impossible) if semiring != SUM else 0,
            *(semiring, returns, backtracking, goal == "e_step"),
            *(template.lags, width, template.belief_size, code.future),
            *(poll_steps, tables.mixing if semiring == SUM else 1.0),
            *map(address_of, (code.code, self.constants, evidence.shapes)),
        )
        entries, answers = evidence.shapes.max(axis=0).tolist()
        spare = max(evidence.spare_rows, code.spare_rows, answers // 16 + 1)
        budget = BLOCK_FLOATS * (8 if evidence.calls_python else 1)
        budget = 0 if isinstance(template, ParticleSet) else budget  # its steps are slow, and Ctrl-C waits for them
        self.sizes = (code.memory, width, template.belief_size, entries, answers, spare, template.lags, returns, budget)


@lru_cache(maxsize=256)
def workspace(sizes: tuple[int, ...], steps: int) -> Workspace:
    """The layout for lanes of up to `steps` steps."""
    memory, width, states, entries, answers, spare, lags, returns, budget = sizes
    size = states * width
    block_steps = max(budget // (width * (entries + states + 4)), min(16, KEPT_FLOATS // (4 * size)), 1)
    block_steps = min(steps, block_steps | 1 if width > 1 else block_steps)  # rows 2^k apart collide in caches
    columns, beliefs = _whole_lines(block_steps * width), _whole_lines((block_steps + 1) * size)
    count, slot = steps // block_steps + lags + 3, beliefs + (1 + entries) * columns
    kept = 1
    if returns:
        affordable = max(KEPT_FLOATS // slot, min(2048 // block_steps, 6 * KEPT_FLOATS // slot))
        # A checkpoint costs a step and a kept block `block_steps` of them, so the sum is least at this root.
        kept = min(count, max(affordable, math.isqrt(count // block_steps), 1))
    parts = [memory, size, size, beliefs, columns, columns, columns, answers * columns, spare * columns]
    parts += [16, PIECE_SIZE * width, width, count + 1, (count // kept + 1) * size * returns]
    places, end = [], 0
    for part in parts:
        places.append(end := end + _whole_lines(part))
    counts = block_steps, kept, spare, count + 1
    return Workspace._make([*counts, *places, slot, beliefs, end + kept * slot])


def _whole_lines(floats: int) -> int:
    return floats + -floats % 16
