"""Fills a plan's factors with one model's numbers."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, TypeVar

import numpy as np

from undertow.arrays import Floats, Ints
from undertow.discrete.engine.factors import Factors, Term
from undertow.discrete.engine.observations import Observations
from undertow.discrete.kernels import blocks
from undertow.discrete.kernels.ring import LOG, SUM
from undertow.discrete.network import Key
from undertow.discrete.planning.program import Program
from undertow.discrete.planning.template import Scope

Value = TypeVar("Value")
_NO_CODES = np.empty(0, dtype=np.int64)


def aligned(table: Floats, axes: Scope, target: Scope) -> Floats:
    """A view of `table` whose axes broadcast against `target`."""
    order = sorted(range(len(axes)), key=lambda at: target.index(axes[at]))
    return table.transpose(order)[tuple(slice(None) if axis in axes else None for axis in target)]


def in_ring(probabilities: Floats, ring: int) -> Floats:
    if ring == SUM:
        return probabilities
    with np.errstate(divide="ignore"):
        return np.log(probabilities)


class Tables:
    """Arranges each table on first use, in the layout and the ring that a kernel reads."""

    def __init__(self, factors: Factors, laws: Mapping[Key, Any]) -> None:
        self.factors, self.laws, self.template = factors, laws, factors.template
        self._arranged: dict[Any, Any] = {}

    def _once(self, arrange: Callable[..., Value], *arguments: Any) -> Value:
        key = (arrange.__name__, *arguments)
        if key not in self._arranged:
            self._arranged[key] = arrange(*arguments)
        return self._arranged[key]  # type: ignore[no-any-return]

    def table(self, term: Term) -> Floats:
        if term.kind == "table":
            return self.laws[term.key].probs  # type: ignore[no-any-return]
        size = self.template.size(term.axes)
        return np.eye(size) if term.kind == "indicator" else np.eye(1, size)[0]

    def constant(self, phase: int, sources: tuple[int, ...], axes: Scope, ring: int) -> Floats:
        """The product of some of a slice's constant tables, laid out along `axes`."""
        product = np.full(self.template.shape(axes), 1.0 if ring == SUM else 0.0)
        combine = np.multiply if ring == SUM else np.add
        for source in sources:
            term = self.factors.constants[phase][source]
            combine(product, aligned(in_ring(self.table(term), ring), term.axes, axes), out=product)
        return product

    def memory(self, program: Program, ring: int) -> Floats:
        """A sweep's memory as it starts: constants in place, and no news yet from the future."""
        return self._once(self._memory, program, ring)

    def _memory(self, program: Program, ring: int) -> Floats:
        memory = np.full(program.memory, 0.0 if ring == SUM else -np.inf)
        memory[program.places.future :][: program.places.belief_size] = 1.0 if ring == SUM else 0.0
        for (axes, phase, sources), slot in program.constants.items():
            values = self.constant(phase, sources, axes, ring)
            memory[slot.at : slot.at + values.size] = values.ravel()
        return memory

    @cached_property
    def mixing(self) -> float:
        """A lower bound on how much less one interface state can make of the future than another."""
        template = self.template
        earlier = set(template.incoming)
        if earlier & set(template.interface) or any(earlier & set(s) for s in template.slices[-1].evidence):
            return 0.0
        return math.prod(
            float(self.table(term).min()) for term in self.factors.constants[-1] if earlier & set(term.axes)
        )

    @cached_property
    def forgets(self) -> bool:
        """False if the belief surely remembers its start for ever, so that lanes could never join up."""
        template, constants = self.template, self.factors.constants[-1]
        if any(name in template.static for name, _ in template.interface):
            return False
        for term in constants:
            name = term.key[0]
            if term.axes == ((name, 1), (name, 0)) and self.mixing == 0:
                steps = self.table(term) > 0
                if not np.triu(steps, 1).any() or not np.tril(steps, -1).any():
                    return len(steps) == 1  # a chain that only ever moves one way
        return True

    def evidence_rows(self, phase: int, ring: int) -> tuple[list[slice], Ints]:
        """The rows of a block that each piece of evidence takes, and the bounds of those that hold logs."""
        return self._once(self._evidence_rows, phase, ring)

    def _evidence_rows(self, phase: int, ring: int) -> tuple[list[slice], Ints]:
        rows, logs, start = [], [], 0
        for terms in self.factors.evidence[phase]:
            rows.append(slice(start, start := start + self.template.size(terms[0].hidden)))
            if ring != SUM or terms[0].kind == "density" or any(term.kind == "soft" for term in terms):
                logs.append((rows[-1].start, start))
        return rows, np.array(logs, dtype=np.int64).reshape(-1, 2)

    def fill(self, phase: int, ring: int, observations: Observations, rows: Ints, out: Floats) -> Ints:
        """Write the evidence of `rows`. Returns the bounds of the pieces that are left as logs."""
        pieces, logs = self.evidence_rows(phase, ring)
        for terms, piece in zip(self.factors.evidence[phase], pieces, strict=True):
            linear = ring == SUM and all(term.kind in ("table", "indicator") for term in terms)
            scope, how = terms[0].hidden, blocks.SET
            for term in terms:
                if term.kind in ("table", "indicator"):
                    table = self._once(self._lookup, term, scope, linear)
                    blocks.look_up(table, self.codes(term, observations), rows, how, out[piece])
                else:
                    self._density(term, scope, observations, rows, how, out[piece])
                how = blocks.MULTIPLY if linear else blocks.ADD
        return logs

    def codes(self, term: Term, observations: Observations) -> Ints:
        """On each row, the joint state of what the term sees. Its own node has an extra state for a gap."""
        own = (term.key[0], 0)
        seen = (own,) if term.kind == "indicator" else term.seen
        if not seen:
            return _NO_CODES
        return observations.joint_codes(seen, tuple(self.template.counts[a[0]] + (a == own) for a in seen))

    def arrange(self, table: Any, term: Term, scope: Scope, gap: float) -> Any:
        """`table` as (states of `scope`, `codes`), with `gap` where the term's own node is missing."""
        if term.kind != "indicator":
            table = aligned(table, term.axes, scope + term.seen)
        if term.kind == "indicator" or (term.key[0], 0) in term.seen:
            table = np.concatenate([table, np.full((*table.shape[:-1], 1), gap, table.dtype)], axis=-1)
        return np.ascontiguousarray(table.reshape(self.template.size(scope), -1))

    def _lookup(self, term: Term, scope: Scope, linear: bool) -> Floats:
        table: Floats = self.arrange(self.table(term), term, scope, 1.0)
        return table if linear else in_ring(table, LOG)

    def entries(self, term: Term, scope: Scope) -> Ints:
        """`arrange` of the positions in the term's whole table."""
        return self._once(self._entries, term, scope)

    def _entries(self, term: Term, scope: Scope) -> Ints:
        positions = np.arange(self.template.size(term.axes)).reshape(self.template.shape(term.axes))
        return self.arrange(positions, term, scope, -1)  # type: ignore[no-any-return]

    def _density(
        self, term: Term, scope: Scope, observations: Observations, rows: Ints, how: int, out: Floats
    ) -> None:
        x = gathered((observations.soft if term.kind == "soft" else observations.values)[term.key[0]], rows)
        direct = how == blocks.SET and term.axes == scope
        full = out if direct else np.empty((self.template.size(term.axes), len(rows)))
        if term.kind == "soft":
            full[:] = in_ring(np.nan_to_num(x, nan=1.0), LOG)
        else:
            self.laws[term.key].fill(x, full)
        if not direct:
            blocks.select(full, self.entries(term, scope), self.codes(term, observations), rows, how, out)


def gathered(values: Floats, rows: Ints) -> Floats:
    """The block of `values` that a distribution reads."""
    x = np.empty((values.shape[1], len(rows)))
    blocks.gather(values, rows, x)
    return x
