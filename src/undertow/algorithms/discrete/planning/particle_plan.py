"""The particle filter as a program: in what order to draw a row's variables, and by which factors.

`kernels.particles` describes the code. Each factor joins the draw of the last of its variables, so a node is
drawn given its parents and its own evidence, and an observed value never has to be hit by chance.
"""

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from undertow.algorithms.discrete.kernels.particles import SLICES
from undertow.algorithms.discrete.planning.assembler import Assembler, Constant
from undertow.algorithms.discrete.planning.junction_tree import Cost, Plan
from undertow.algorithms.discrete.planning.program import Program
from undertow.algorithms.discrete.planning.template import Scope, Template

NOTHING = ("", 0)  # a variable with one state. As a query, it stands for the effective sample size.


@dataclass(frozen=True)
class ParticleSet(Template):
    particles: int
    draws: tuple[Scope, ...]  # each slice's new variables, parents first

    @cached_property
    def belief_size(self) -> int:
        """The particles stay in the program's memory. A belief holds the row's answers and a random counter."""
        return 1 + max(self.answer_sizes)

    @cached_property
    def variables(self) -> Scope:
        return tuple(dict.fromkeys([*self.incoming, *(v for draws in self.draws for v in draws)]))


def swarm_plan(template: ParticleSet) -> Plan:
    states = [template.counts[name] for name, _ in template.draws[-1]]
    rows = len(template.variables) + max(template.counts.values()) + 4
    cost = Cost("particle", 4 * template.particles * sum(states), 16 * template.particles * rows, 0, max(states))
    return Plan(template, (), cost, len(states), lane_entries=2**62)


@lru_cache(maxsize=16)
def swarm_program(template: ParticleSet) -> Program:
    memory, count = Assembler(template, 1), template.particles
    future, evidence = memory.reserve(template.belief_size), memory.reserve(max(template.evidence_sizes))
    weights, shares, indexes = (memory.reserve(count) for _ in range(3))
    logs = memory.reserve(max(template.counts.values()) * (count + -count % 8))
    values = {variable: memory.reserve(count) for variable in template.variables}

    def strides(scope: Scope) -> list[int]:
        pairs = [(values[axis], template.size(scope[at + 1 :])) for at, axis in enumerate(scope)]
        return [len(pairs), *(number for pair in pairs for number in pair)]

    code = [count, evidence, weights, shares, indexes, logs, *[0] * len(template.slices)]
    constants = []
    for phase, (factors, draws) in enumerate(zip(template.slices, template.draws, strict=True)):
        own = [(Constant(s, phase, (at,)), memory.allocate(s)) for at, s in enumerate(factors.constants)]
        constants += own
        starts = np.cumsum([evidence, *map(template.size, factors.evidence)])
        tables = [*(slot for _, slot in own), *zip(starts, factors.evidence, strict=False)]
        joined: dict[tuple[str, int], list[list[int]]] = {variable: [] for variable in draws}
        for at, scope in tables:
            last = max((axis for axis in scope if axis in joined), key=draws.index, default=NOTHING)
            stride = template.size(scope[scope.index(last) + 1 :]) if last in scope else 0
            joined[last].append([at, stride, *strides(scope)])
        joined = {variable: parts for variable, parts in joined.items() if parts}
        code[SLICES + phase] = len(code)
        code.append(len(joined))
        for variable, parts in joined.items():
            code += [values[variable], template.counts[variable[0]], len(parts)]
            code += [number for part in parts for number in part]
        code.append(len(factors.queries) - 1)
        for scope in factors.queries[1:]:
            code += [template.size(scope), *strides(scope)]
        code.append(len(template.interface))
        for own_name, later in sorted(zip(template.interface, template.incoming, strict=True), reverse=True):
            code += [values[own_name], values[later]]  # longest lags first, before they are overwritten
    return Program(np.array(code, np.int64), memory.size, future, 0, constants, [])
