"""Fills a plan's factors with one model's numbers."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from undertow.algorithms.discrete.factors import Factors, Term
from undertow.algorithms.discrete.kernels.layout import CHAIN_PADDING
from undertow.algorithms.discrete.kernels.semiring import ONE, SUM, ZERO
from undertow.algorithms.discrete.planning.assembler import Slot
from undertow.algorithms.discrete.planning.boyen_koller import Clustered
from undertow.algorithms.discrete.planning.program import Program
from undertow.algorithms.discrete.planning.template import Scope
from undertow.algorithms.discrete.structure import Key
from undertow.arrays import Floats
from undertow.compiled.memory import aligned as aligned_floats

Value = TypeVar("Value")


def aligned(table: Floats, axes: Scope, target: Scope) -> Floats:
    """A view of `table` whose axes broadcast against `target`."""
    order = sorted(range(len(axes)), key=lambda at: target.index(axes[at]))
    return table.transpose(order)[(*(slice(None) if axis in axes else None for axis in target), ...)]


def in_semiring(probabilities: Floats, semiring: int) -> Floats:
    if semiring == SUM:
        return probabilities
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


def _write_product(target: Floats, factors: list[Floats], semiring: int) -> None:
    target[...] = in_semiring(factors[0], semiring) if factors else ONE[semiring]
    for factor in factors[1:]:
        (np.multiply if semiring == SUM else np.add)(target, in_semiring(factor, semiring), out=target)


class Table(NamedTuple):
    """Stands in for a Categorical, with no checks and no copy."""

    probs: Floats


class Tables:
    """Arranges each table on first use, in the layout and the semiring that a kernel reads."""

    def __init__(self, factors: Factors, laws: Mapping[Key, Any]) -> None:
        self.factors, self.laws, self.template = factors, laws, factors.template
        self._arranged: dict[Any, Any] = {}
        self.refills: list[Callable[[], None]] = []  # each brings one arranged table up to date with the laws

    def once(self, arrange: Callable[..., Value], *arguments: Any) -> Value:
        """`arrange(self, *arguments)`, remembered."""
        if (found := self._arranged.get((arrange, arguments))) is None:
            found = self._arranged[arrange, arguments] = arrange(self, *arguments)
        return found

    def fill(self, target: Floats, factors: list[Floats], semiring: int) -> None:
        """Write the product of some views of the laws' tables, now and at every `refresh`."""
        _write_product(target, factors, semiring)
        if factors:
            self.refills.append(partial(_write_product, target, factors, semiring))

    def refresh(self) -> None:
        """For a fit, after it has overwritten the laws' tables and replaced its other laws."""
        vars(self).pop("mixing", None)
        for refill in self.refills:
            refill()

    def table(self, term: Term) -> Floats:
        if term.kind == "table":
            probs: Floats = self.laws[term.key].probs
            return probs if probs.ndim == len(term.axes) else probs[None]  # a forced node's switch
        size = self.template.size(term.axes)
        return np.eye(size) if term.kind == "indicator" else np.eye(1, size)[0]

    def factors_of(self, phase: int, sources: tuple[int, ...], axes: Scope) -> list[Floats]:
        """Views of some of a slice's constant tables, which broadcast along `axes`."""
        terms = [self.factors.constants[phase][source] for source in sources]
        return [aligned(self.table(term), term.axes, axes) for term in terms]

    def view(self, memory: Floats, slot: Slot) -> Floats:
        """The table at a slot of a program's memory."""
        return memory[slot.at :][: self.template.size(slot.axes)].reshape(self.template.shape(slot.axes))

    def memory(self, program: Program, semiring: int) -> Floats:
        """A sweep's memory as it starts: constants in place, and counts at nothing."""
        memory = aligned_floats(program.memory + program.shared + CHAIN_PADDING)
        memory.fill(ZERO[semiring])
        for (axes, phase, sources), slot in program.constants:
            self.fill(self.view(memory, slot), self.factors_of(phase, sources, axes), semiring)
        return memory

    @cached_property
    def mixing(self) -> float:
        """A lower bound on how much less one interface state can make of the future than another."""
        if isinstance(self.template, Clustered) or (links := self.factors.links) is None:
            return 0.0
        return math.prod([float(np.minimum.reduce(self.table(term), None)) for term in links])

    @cached_property
    def remembers(self) -> bool:
        """Whether the belief holds a static node, so that lanes could never join up."""
        return any(name in self.template.static for name, _ in self.template.interface)

    @cached_property
    def one_way(self) -> bool:
        """Whether some chain never returns to a state. It forgets its start only as beliefs sink below the floats."""
        if self.mixing > 0:
            return False
        for term in self.factors.constants[-1]:
            if term.axes == ((term.key[0], 1), (term.key[0], 0)):
                steps = self.table(term) > 0
                if len(steps) > 1 and not (np.triu(steps, 1).any() and np.tril(steps, -1).any()):
                    return True
        return False
