"""The E-step: what the data say, in expectation, about every distribution of a network."""

from typing import NamedTuple

import numpy as np

from undertow.arrays import Floats
from undertow.discrete.engine.run import Problem, run
from undertow.discrete.engine.tables import aligned
from undertow.discrete.kernels.ring import SUM
from undertow.discrete.network import Key


class Expectations(NamedTuple):
    log_likelihoods: Floats  # of each sequence
    statistics: dict[Key, Floats]  # counts shaped like a Categorical's table; (S, Q) sums for other laws
    reach: int  # give this to the next E-step, which then need not search for it


def expectations(problem: Problem, reach: int | None = None) -> Expectations:
    """The problem's pattern must ask for `statistics`. A law that no row informs is left out."""
    tables, template = problem.tables, problem.plan.template
    outcome = run(problem, "count", reach=reach)
    found: dict[Key, Floats] = {}

    def add(key: Key, sums: Floats) -> None:
        found[key] = found[key] + sums if key in found else sums

    for setup, ring, memory, totals, python in outcome.tallies:
        for (axes, phase, sources), slot in setup.program.counts:
            derivative = memory[slot.at : slot.at + template.size(axes)].reshape(template.shape(axes))
            table = tables.constant(phase, sources, axes, ring)
            joint = derivative * table if ring == SUM else np.exp(derivative + table)
            for term in (tables.factors.constants[phase][source] for source in sources):
                if term.kind == "table":
                    others = tuple(at for at, axis in enumerate(axes) if axis not in term.axes)
                    kept = tuple(axis for axis in axes if axis in term.axes)
                    add(term.key, aligned(joint.sum(axis=others) if others else joint, kept, term.axes))
        for entry in {entry.record.totals: entry for entry in setup.evidence.entries}.values():
            term, record = entry.term, entry.record
            if record.totals >= 0 and record.totals_columns:
                sums = totals[record.totals :][: record.states * record.totals_columns].reshape(
                    record.states, -1
                )
                if term.kind == "table":
                    axes = entry.scope + term.seen
                    sums = aligned(sums[:, 1:].reshape(template.shape(axes)), axes, term.axes)
                    sums = sums.reshape(tables.laws[term.key].probs.shape)  # without any switch
                add(term.key, sums)
        for key, sums in python.items():
            add(key, sums)
    return Expectations(outcome.log_likelihoods, found, outcome.reach)
