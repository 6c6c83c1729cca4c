"""The search for arcs: over orders of the nodes, in which each node takes its best parents from those before it.

An order rules out cycles, and moving one node in it can turn many arcs at once, which gets past the local optima
that trap a search by single arcs. Sets of variables are the bits of an integer.
"""

from collections.abc import Iterator, Mapping
from graphlib import TopologicalSorter
from typing import NamedTuple

from undertow.discrete.structure.gains import Gains


class Choice(NamedTuple):
    score: float  # above that of the required parents alone
    parents: int
    considered: int  # allowing or forbidding any other variable leaves the choice as it is


def members(variables: int) -> Iterator[int]:
    while variables:
        yield (variables & -variables).bit_length() - 1
        variables &= variables - 1


class Search:
    """Chooses parents for the variables in `required`, each of which may also take those `permitted` to it."""

    def __init__(
        self, gains: Gains, required: Mapping[int, int], permitted: Mapping[int, int], max_parents: int
    ) -> None:
        self.gains, self.required, self.permitted, self.max_parents = gains, required, permitted, max_parents
        self.rounding = 1e-11 * gains.rows
        self._ranks: dict[tuple[int, int], list[tuple[float, int]]] = {}

    def best(self) -> dict[int, int]:
        """Each variable's parents, once no variable has a better place in the order."""
        needs = {
            child: [p for p in members(given) if p in self.required] for child, given in self.required.items()
        }
        order = list(TopologicalSorter(needs).static_order())
        allowed, before = {}, ~sum(1 << child for child in order)
        for child in order:
            allowed[child], before = before, before | 1 << child
        choices = {child: self._choose(child, allowed[child]) for child in order}
        while sum(self._move(child, order, allowed, choices) for child in order.copy()):
            pass
        return {child: choice.parents for child, choice in choices.items()}

    def _move(
        self, child: int, order: list[int], allowed: dict[int, int], choices: dict[int, Choice]
    ) -> bool:
        """Slide a variable to its best place in the order, and say whether that is a new one."""
        at, bit, most, best = order.index(child), 1 << child, self.rounding, None
        for others in (order[:at][::-1], order[at + 1 :]):
            gain, mine, choice, passed = 0.0, allowed[child], choices[child], []
            for other in others:
                if self.required[other] & bit or self.required[child] >> other & 1:
                    break
                mine, theirs = mine ^ 1 << other, choices[other]
                if choice.considered >> other & 1:
                    choice = self._choose(child, mine)
                if theirs.considered & bit:
                    theirs = self._choose(other, allowed[other] ^ bit)
                passed.append((other, theirs))
                gain += theirs.score - choices[other].score
                if (total := gain + choice.score - choices[child].score) > most:
                    most, best = total + self.rounding, (mine, choice, passed.copy())
        if best is None:
            return False
        allowed[child], choices[child], passed = best
        for other, choices[other] in passed:
            allowed[other] ^= bit
        place = order.index(passed[-1][0])
        order.insert(place, order.pop(at))
        return True

    def _choose(self, child: int, allowed: int) -> Choice:
        """Add parents while they help; then drop any that the others make needless, and add again."""
        empty = Choice(0.0, self.required[child], 0)
        choice = self._grow(child, allowed, empty)
        while True:
            optional = members(choice.parents & ~empty.parents)
            fewer = max((self._grow(child, choice.parents ^ 1 << p, empty) for p in optional), default=empty)
            if fewer.score <= choice.score + self.rounding:
                return choice
            choice = self._grow(child, allowed, fewer._replace(considered=choice.considered))

    def _grow(self, child: int, allowed: int, start: Choice) -> Choice:
        score, parents, considered = start
        while parents.bit_count() < self.max_parents:
            if not allowed & ~parents:  # which saves a pass over the data
                break
            for gain, bit in self._ranked(child, parents):
                considered |= bit
                if allowed & bit:
                    score, parents = score + gain, parents | bit
                    break
            else:
                break
        return Choice(score, parents, considered)

    def _ranked(self, child: int, parents: int) -> list[tuple[float, int]]:
        """The further parents that would help, best first."""
        if (ranks := self._ranks.get((child, parents))) is None:
            gains, free = self.gains.of(child, [*members(parents)]), self.permitted[child] & ~parents
            helpful = (gains > self.rounding).nonzero()[0].tolist()
            ranks = sorted(((gains.item(v), 1 << v) for v in helpful if free >> v & 1), reverse=True)
            self._ranks[child, parents] = ranks
        return ranks
