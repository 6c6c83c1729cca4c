"""One row's junction tree, written as a binary tree of table products.

Evaluating it from the leaves collects evidence towards the outgoing interface. Differentiating it from the
root distributes evidence back, because a table times its derivative is the posterior of its variables.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple

from undertow.discrete.planning.template import Scope, Template, Variable
from undertow.discrete.planning.triangulate import elimination_orders

METHODS = ("interface", "flat")
_PRODUCT_OVERHEAD = 12  # what starting a product costs, in multiply-adds


@dataclass(frozen=True, eq=False)
class Table:
    """A leaf, or the product of two tables with some variables summed out."""

    kind: Literal["incoming", "evidence", "constant", "product"]
    scope: Scope
    sources: tuple[int, ...] = ()  # which of the slice's evidence; or which constants, multiplied together
    operands: tuple["Table", ...] = ()

    @property
    def clique(self) -> Scope:
        """Every variable that the product runs over."""
        return _union(self.operands)


def walk(root: Table) -> list[Table]:
    """The tables of a tree, each after its operands."""
    tables = [root]
    for table in tables:
        tables += table.operands
    return tables[::-1]


class Cost(NamedTuple):
    """The price of exact inference for one row, known before anything is allocated."""

    method: str
    operations: int  # multiply-adds in a forward step; smoothing takes two to three times as many
    memory: int  # bytes of working tables
    interface_states: int
    largest_clique: int


@dataclass(frozen=True, eq=False)
class Plan:
    template: Template
    roots: tuple[Table, ...]  # one for each slice
    cost: Cost
    products: int  # in a steady row
    lane_entries: int  # of the tables that each lane needs to itself


@lru_cache(maxsize=256)
def plan(template: Template, method: str) -> Plan:
    """The trees of `method`; for "auto", of whichever method is cheapest."""
    if method == "auto":
        plans = [plan(template, option) for option in METHODS]
        return min(plans, key=lambda option: (option.cost.operations, option.cost.memory))
    roots = tuple(
        min(_trees(template, phase, method), key=lambda root: _operations(template, root))
        for phase in range(len(template.slices))
    )
    tables = [table for root in roots for table in walk(root)]
    cost = Cost(
        method,
        operations=_operations(template, roots[-1]),
        memory=8 * 8 * sum(template.size(table.scope) for table in tables),  # with derivatives and indexes
        interface_states=template.belief_size,
        largest_clique=max(template.size(table.clique) for table in tables),
    )
    steady = walk(roots[-1])
    entries = sum(template.size(table.scope) for table in steady if table.kind != "constant")
    return Plan(template, roots, cost, sum(bool(table.operands) for table in steady), entries)


def _operations(template: Template, root: Table) -> int:
    return sum(
        _PRODUCT_OVERHEAD + template.size(table.clique) + 2 * template.size(table.scope)
        for table in walk(root)
        if table.operands
    )


def _trees(template: Template, phase: int, method: str) -> Iterator[Table]:
    factors = template.slices[phase]
    constants = [Table("constant", scope, (at,)) for at, scope in enumerate(factors.constants)]
    leaves = [Table("evidence", scope, (at,)) for at, scope in enumerate(factors.evidence)]
    if phase > 0:
        leaves.append(Table("incoming", template.incoming))
    covered = [template.interface, *(leaf.scope for leaf in constants + leaves)]
    for query in factors.queries:  # a table of ones keeps these variables together in some clique
        if not any(set(query) <= set(scope) for scope in covered):
            constants.append(Table("constant", query))
    leaves += _merged(constants) if method == "flat" else constants
    for order in elimination_orders([leaf.scope for leaf in leaves], template.interface, template.counts):
        yield eliminate(template, leaves, order)


def eliminate(template: Template, leaves: Sequence[Table], order: Sequence[Variable]) -> Table:
    """The tree that sums variables out in `order`, leaving the interface."""
    uses = Counter(template.interface) + Counter(variable for leaf in leaves for variable in leaf.scope)

    def multiply(a: Table, b: Table) -> Table:
        uses.subtract(a.scope + b.scope)
        scope = tuple(variable for variable in _union((a, b)) if uses[variable])
        uses.update(scope)
        return Table("product", scope, operands=(a, b))

    def combine(bucket: list[Table]) -> Table:
        constants = [table for table in bucket if table.kind == "constant"]
        merged = _merged(constants)  # done once, rather than on every row
        uses.subtract(variable for table in constants for variable in table.scope)
        uses.update(variable for table in merged for variable in table.scope)
        tables = merged + [table for table in bucket if table.kind != "constant"]
        tables.sort(key=lambda table: template.size(table.scope))
        product = tables[0] if tables else Table("constant", ())
        for table in tables[1:]:
            product = multiply(product, table)
        return product

    live = list(leaves)
    for variable in order:
        if bucket := [table for table in live if variable in table.scope]:
            live = [table for table in live if variable not in table.scope]
            product = combine(bucket)
            live.append(multiply(product, Table("constant", ())) if variable in product.scope else product)
    root = combine(live)
    return root if root.operands else multiply(root, Table("constant", ()))


def _merged(constants: list[Table]) -> list[Table]:
    sources = tuple(source for table in constants for source in table.sources)
    return [Table("constant", _union(constants), sources)] if constants else []


def _union(tables: Sequence[Table]) -> Scope:
    return tuple(dict.fromkeys(variable for table in tables for variable in table.scope))
