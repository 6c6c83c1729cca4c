"""Compiles a plan's trees into the instructions that the kernels run on every row."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np

from undertow.algorithms.discrete.kernels.layout import CHAIN_PADDING, PHASE_SIZE, PLACES_SIZE, Places
from undertow.algorithms.discrete.planning.assembler import LANE, Assembler, Constant, Product, Reciprocal, Slot
from undertow.algorithms.discrete.planning.junction_tree import Plan, Table, walk
from undertow.algorithms.discrete.planning.template import Scope, Template, Variable
from undertow.arrays import Ints

# What follows the forward pass: nothing, posteriors given the past or given everything, those and the
# expected counts of the constant tables, or a walk back along one path.
Goal = Literal["score", "filter", "smooth", "e_step", "backtrack"]


@dataclass(frozen=True, eq=False)
class Program:
    code: Ints
    memory: int  # entries that each sweep has a copy of
    future: int  # the backward message's place
    spare_rows: int  # of a block, that the back stage needs for itself
    constants: list[tuple[Constant, Slot]]  # to be filled in before a sweep
    counts: list[tuple[Constant, Slot]]  # derivatives by the constants, summed over rows
    shared: int = 0  # further entries, which hold constants that all sweeps read in place


def is_chain(template: Template) -> bool:
    """Whether there is one hidden variable, with a start, a transition matrix and evidence on itself alone."""
    own = template.interface
    if len(own) != 1 or template.lags != 1 or template.static:
        return False
    first, later = template.slices
    return (first.constants, later.constants) == ((own,), (template.incoming + own,)) and all(
        factors.evidence == (own,) and factors.queries in ((), (own,)) for factors in template.slices
    )


@lru_cache(maxsize=64)
def chain_program(template: Template, width: int, switches: Scope) -> Program:
    """The program of a template that `is_chain`, with a matrix for each joint state of `switches`."""
    memory, states = Assembler(template, width), template.belief_size
    start, moves = Constant(template.interface, 0, (0,)), template.incoming + template.interface
    places = [memory.reserve(states * width + CHAIN_PADDING) for _ in range(3)]
    counts = [(table, memory.allocate(table.axes)) for table in (start, Constant(moves, 1, (0,)))]
    private = memory.size
    matrices = [Constant(switches + axes, 1, (0,)) for axes in (moves, moves[::-1])]
    constants = [(table, memory.allocate(table.axes)) for table in (start, *matrices)]
    first, plain, transposed = (slot.at for _, slot in constants)
    forward, backward = (transposed, plain) if width > 1 and not switches else (plain, transposed)
    code = np.array([*places, *(slot.at for _, slot in counts), first, forward, backward, transposed], np.int64)
    return Program(code, private, places[0], states, constants, counts, memory.size - private)


@lru_cache(maxsize=64)
def program(plan: Plan, goal: Goal, width: int, kind: type["SliceCompiler"]) -> Program:
    """The program of any plan, for `width` lanes."""
    template = plan.template
    memory = Assembler(template, width)
    belief = template.belief_size * width
    places = Places(
        previous=memory.reserve(belief),
        current=memory.reserve(belief),
        future=memory.reserve(belief),
        scale=memory.reserve(width),
        owned=memory.reserve(width),
        evidence=memory.reserve(width * max(template.evidence_sizes)),
        answers=memory.reserve(width * max(template.answer_sizes)),
    )
    memory.index(np.zeros(PLACES_SIZE + PHASE_SIZE * len(plan.roots), dtype=np.int64))  # the header, below
    header, picks = list(places), 0
    counts: dict[Constant, Slot] = {}
    for phase in range(len(plan.roots)):
        compiler = kind(plan, phase, memory, places)
        choices, reads, redone = compiler.backtrack() if goal == "backtrack" else ([], [], [])
        back = redone if goal in ("score", "backtrack") else compiler.backward(goal)
        products = (compiler.advance(), *compiler.normalise(), back)
        parts = [[memory.instruction(product) for product in part] for part in products] + [choices, reads, []]
        starts = [memory.index(np.array(part, dtype=np.int64)) for part in parts]
        header += [*starts, *compiler.tallies]
        counts |= compiler.counts
        picks = max(picks, 3 + 2 * len(choices))
    code = memory.indexes()
    code[: len(header)] = header
    return Program(code, memory.size, places.future, picks, list(memory.constants.items()), list(counts.items()))


def _needed(forward: list[Product], later: list[Product]) -> list[Product]:
    """The forward products whose results `later` reads. Only beliefs are kept, so these are redone."""
    wanted = {operand for product in later for operand in product[1:]}
    needed = []
    for product in forward[-2::-1]:  # the root is the stored belief, up to scale
        if product.out in wanted:
            needed.append(product)
            wanted |= {product.a, product.b}
    return needed[::-1]


class SliceCompiler:
    """Turns the tree of one slice into products."""

    def __init__(self, plan: Plan, phase: int, memory: Assembler, places: Places) -> None:
        self.template, self.phase, self.memory, self.places = plan.template, phase, memory, places
        self.factors = plan.template.slices[phase]
        self.counts: dict[Constant, Slot] = {}
        self.tallies = (0, 0, 0)
        # Products before their constants are placed, since derivatives read those in another order.
        self.steps: list[tuple[Slot, Slot | Constant, Slot | Constant]] = []
        self.root, beliefs = self._ends(plan.roots[phase])
        self._order(plan.roots[phase], beliefs)
        self.forward = [memory.product(*step) for step in self.steps]
        self.readers = {x: (out, other) for out, a, b in self.steps for x, other in ((a, b), (b, a))}
        self.products: list[Product] = []  # what `_emit` has gathered
        self.derivatives: dict[Slot | Constant, Slot] = {}

    def _ends(self, root: Table) -> tuple[Slot, dict[Table, Slot]]:
        """The places of the root, and of the leaves that are beliefs."""
        lane, places = self.memory.lane, self.places
        self.incoming = Slot(places.previous, self.template.incoming + lane)
        beliefs = {table: self.incoming for table in walk(root) if table.kind == "incoming"}
        return Slot(places.current, self.template.interface + lane), beliefs

    def _packed(self, at: int, scopes: tuple[Scope, ...]) -> list[Slot]:
        slots = []
        for scope in scopes:
            slots.append(Slot(at, scope + self.memory.lane))
            at += self.memory.entries(slots[-1].axes)
        return slots

    def _order(self, root: Table, beliefs: dict[Table, Slot]) -> None:
        """List the products, choosing each result's order of axes."""
        memory = self.memory
        evidence = self._packed(self.places.evidence, self.factors.evidence)
        tables = walk(root)
        products = [table for table in tables if table.operands]
        placed: dict[Table, Slot | Constant] = {**beliefs}
        for table in tables:
            if table.kind == "constant":
                placed[table] = Constant(table.scope, self.phase, table.sources)
            elif table.kind == "evidence":
                placed[table] = evidence[table.sources[0]]
        for position, table in enumerate(products):
            small, big = sorted((placed[t] for t in table.operands), key=lambda t: memory.entries(t.axes))
            if isinstance(big, Slot) and not memory.lane:
                big = self._rotated(big, products[position : position + 16])
            if isinstance(small, Constant) and isinstance(big, Constant):
                small = self._copy(small, small.axes + memory.lane)
            first, last = small.axes, big.axes
            if isinstance(big, Constant):  # its order is free, so the new axes make the run
                last = tuple(axis for axis in last if axis not in first)
            axes = [axis for axis in first if axis not in last] + list(last)
            scope = tuple(axis for axis in axes if axis in table.scope) + memory.lane
            direct = table is root and (bool(memory.lane) or scope == self.root.axes)
            placed[table] = out = self.root if direct else memory.allocate(scope)
            self.steps.append((out, small, big))
        if placed[root] != self.root:
            self.steps.append((self.root, placed[root], Constant(())))

    def _copy(self, table: Slot | Constant, axes: Scope) -> Slot:
        self.steps.append((self.memory.allocate(axes), table, Constant(())))
        return self.steps[-1][0]

    def _rotated(self, table: Slot, products: list[Table]) -> Slot:
        """With one lane, vectors run along axes that a product leaves alone: transpose to make enough."""

        def touched(product: Table) -> set[tuple[str, int]]:
            small = min(product.operands, key=lambda operand: self.memory.entries(operand.scope))
            return set(small.scope) | (set(product.clique) - set(product.scope))

        upcoming = [touched(product) for product in products]

        def run(axes: Scope) -> int:
            return self.memory.entries(axes[max(map(axes.index, upcoming[0] & set(axes)), default=-1) + 1 :])

        axes = tuple(sorted(table.axes, key=lambda axis: [axis not in used for used in upcoming]))
        return self._copy(table, axes) if run(table.axes) < 8 <= run(axes) else table

    def advance(self) -> list[Product]:
        """From the `previous` belief to the `current` one, which sums to the row's likelihood."""
        return self.forward

    def normalise(self) -> tuple[list[Product], list[Product]]:
        """Sum the root into `scale`; then, once that is inverted, rescale the root into `previous`."""
        memory = self.memory
        scale = Slot(self.places.scale, memory.lane)
        ones = Constant(() if memory.lane else self.root.axes)
        belief = Slot(self.places.previous, self.root.axes)
        return [memory.product(scale, self.root, ones)], [memory.product(belief, self.root, scale)]

    def backward(self, goal: Goal) -> Sequence[Product | Reciprocal]:
        """Differentiate the tree, as far down as the queries, counts and the earlier row need."""
        future = Slot(self.places.future, self.root.axes)
        self._answer(goal, future)
        if goal != "filter" and self.phase > 0:  # last, because it overwrites `future`
            earlier = Slot(self.places.future, self.incoming.axes)
            if self._derivative(self.incoming, earlier) != earlier:
                self._emit(earlier, self.derivatives[self.incoming], Constant(()))
        return _needed(self.forward, self.products) + self.products

    def _emit(self, out: Slot, a: Slot | Constant, b: Slot | Constant) -> Slot:
        self.products.append(self.memory.product(out, a, b))
        return out

    def _derivative(self, table: Slot | Constant, into: Slot | None = None) -> Slot:
        memory, derivatives, readers, path = self.memory, self.derivatives, self.readers, [table]
        while path[-1] not in derivatives and path[-1] != self.root:
            path.append(readers[path[-1]][0])
        for step in path[::-1]:
            if step in derivatives:
                continue
            axes = step.axes + memory.lane if isinstance(step, Constant) else step.axes
            out = into if into and step == table else memory.allocate(axes)
            if step == self.root:
                future = Slot(self.places.future, self.root.axes)
                derivatives[step] = self._emit(out, future, Slot(self.places.scale, memory.lane))
            else:
                derivatives[step] = self._emit(out, derivatives[readers[step][0]], readers[step][1])
        return derivatives[table]

    def _answer(self, goal: Goal, weight: Slot) -> None:
        """The queries and counts. The root times `weight` is its posterior."""
        memory, readers, emit, derivative = self.memory, self.readers, self._emit, self._derivative
        holding: dict[Variable, list[Slot | Constant]] = defaultdict(list)
        for table in readers:
            for axis in table.axes:
                holding[axis].append(table)
        for answer in self._packed(self.places.answers, self.factors.queries):
            if set(answer.axes) <= set(self.root.axes):
                emit(answer, self.root, weight)
            else:
                holders = (t for t in holding[answer.axes[0]] if set(answer.axes) <= {*t.axes, LANE})
                table = min(holders, key=lambda t: (isinstance(t, Constant), memory.entries(t.axes)))
                emit(answer, table, derivative(table))
        if goal == "e_step":
            constants = [table for table in readers if isinstance(table, Constant) and table.sources]
            start = memory.size
            slots = [memory.allocate(constant.axes) for constant in constants]
            size = memory.size - start
            self.tallies = (start, memory.reserve(size), size)
            for constant, slot in zip(constants, slots, strict=True):
                out, other = readers[constant]
                small, big = sorted((derivative(out), other), key=lambda t: memory.entries(t.axes))
                if LANE not in small.axes:
                    small, big = (big, small) if memory.lane else (small, big)
                owned = emit(memory.allocate(small.axes), small, Slot(self.places.owned, memory.lane))
                emit(slot, owned, big)
                self.counts[constant] = Slot(slot.at + size, slot.axes)

    def backtrack(self) -> tuple[list[list[int]], list[list[int]], list[Product]]:
        """Instructions that pick one entry of each table, from the root down, and read the queries off them.

        The first instruction picks the root's entry, pick 0, where a path starts. Pick 1 is the incoming
        belief's. Also gives the products to redo first.
        """
        memory = self.memory
        picks, choices = {self.root: 0}, []
        instructions: list[list[int]] = []

        def variables(slot: Slot) -> Scope:
            return tuple(axis for axis in slot.axes if axis != LANE)

        start = memory.product(Slot(self.places.scale, memory.lane), self.root, Constant(()))
        picks[start.out] = 2  # always entry 0
        for out, a, b in (start, *self.forward[::-1]):
            scopes = variables(a), variables(b)
            summed = tuple(axis for axis in dict.fromkeys(a.axes + b.axes) if axis not in out.axes)
            own = {self.root: 0, self.incoming: 1}
            fresh = [own.get(slot, 3 + 2 * len(instructions) + side) for side, slot in enumerate((a, b))]
            for slot, pick in zip((a, b), fresh, strict=True):
                picks[slot] = picks[out] if variables(slot) == variables(out) and slot not in own else pick
            if picks[a] == picks[b] == picks[out]:
                continue
            choices += [Product(out, a, b)] if summed else []
            operands = [[pick, slot.at, LANE in slot.axes] for pick, slot in zip(fresh, (a, b), strict=True)]
            tables = (np.array(operands), memory.offsets(variables(out), *scopes), memory.offsets(summed, *scopes))
            at = [memory.index(table) for table in tables]
            instructions.append([picks[out], at[0], at[1], 0, at[2], len(tables[2])])
        reads, largest_first = [], sorted(picks, key=lambda slot: -len(variables(slot)))
        holders = {variable: slot for slot in largest_first for variable in slot.axes}
        for (variable,) in self.factors.queries:
            slot = holders[variable]
            values = memory.offsets(variables(slot), (variable,))
            reads.append([picks[slot], 0, memory.index(values), 0, 0, 0])
        return instructions, reads, _needed(self.forward, choices)
