"""A sparse transition matrix in the sliced ELLPACK format, which lets a kernel work on sixteen states at once."""

import math
from typing import NamedTuple

import numpy as np

from undertow.arrays import Floats, Ints, IntsOut1, IntsOut2, Out2
from undertow.compiled import memory
from undertow.compiled.jit import inline
from undertow.compiled.simd import Vector, borrow, gather, item, load

WIDTH = 16


class Moves(NamedTuple):
    """The moves into each slice of `WIDTH` states. One *step* holds one move into each state of a slice.

    A state with fewer moves than others of its slice is padded with moves of chance zero.
    """

    offsets: IntsOut1  # slice s has the steps from offsets[s] to offsets[s + 1]
    sources: IntsOut2  # (steps, WIDTH): the state that each move leaves
    runs: IntsOut1  # the first source of a step whose sources are consecutive, as in a band or a grid; or else -1
    chances: Out2  # (steps, WIDTH)
    logs: Out2  # of the chances
    least: float  # of the chances that are not zero


class Layout:
    """Where the moves from `sources` to `targets` lie in `Moves`. Vectors of states are padded to `size` entries.

    Entry k of a vector is the state `order[k]`, and state i is at `positions[i]`. If it saves enough padding, the
    states are sorted by the number of moves into them.
    """

    def __init__(self, states: int, sources: Ints, targets: Ints) -> None:
        self.states, self.size = states, states + -states % WIDTH
        degrees = np.bincount(targets, minlength=self.size)
        self.order = np.argsort(-degrees, kind="stable")
        if _steps(degrees[self.order]).sum() > 0.75 * _steps(degrees).sum():
            self.order = np.arange(self.size)
        self.positions = self.order.argsort()[:states]
        sources, targets, degrees = self.positions[sources], self.positions[targets], degrees[self.order]
        order, ranks = np.lexsort((sources, targets)), np.empty(len(targets), np.int64)
        ranks[order] = np.arange(len(targets)) - np.repeat(degrees.cumsum() - degrees, degrees)
        self._offsets = np.append(0, _steps(degrees).cumsum())
        steps, lanes = self._offsets[targets // WIDTH] + ranks, targets % WIDTH
        self.places = steps * WIDTH + lanes
        self._runs = np.empty(self._offsets[-1], np.int64)
        self._runs[steps] = sources - lanes
        self._runs[steps[self._runs[steps] != sources - lanes]] = -1
        self._runs[(self._runs < 0) | (self._runs > self.size - WIDTH)] = -1
        self._sources = np.maximum(self._runs, 0)[:, None] + np.arange(WIDTH)
        self._sources.flat[self.places] = sources

    def spread(self, values: Floats, padding: float) -> Floats:
        """A (..., moves) array as (..., steps, WIDTH)."""
        laid = aligned(*values.shape[:-1], self._sources.size)
        laid[:] = padding
        laid[..., self.places] = values
        return laid.reshape(*values.shape[:-1], -1, WIDTH)

    def moves(self, chances: Floats) -> Moves:
        with np.errstate(divide="ignore"):
            logs = self.spread(np.log(chances), -np.inf)
        return Moves(
            self._offsets, self._sources, self._runs, self.spread(chances, 0.0), logs, float(chances[chances > 0].min())
        )


def aligned(*shape: int) -> Floats:
    """An empty array that begins on a cache line."""
    return memory.aligned(math.prod(shape))[: math.prod(shape)].reshape(shape)


def _steps(degrees: Ints) -> Ints:
    return np.asarray(degrees.reshape(-1, WIDTH).max(axis=1))


@inline
def at_sources(sources: Ints, runs: Ints, step: int, values: Floats) -> Vector:
    """The values of the states that the moves of a step leave."""
    run = item(runs, step)
    return load(values, run, WIDTH) if run >= 0 else gather(values, 0, sources, step * WIDTH, WIDTH)


@inline
def borrowed(moves: Moves) -> Moves:
    """The same without reference counts, which would cost more than the arithmetic."""
    offsets, sources, runs, chances, logs, least = moves
    return Moves(borrow(offsets), borrow(sources), borrow(runs), borrow(chances), borrow(logs), least)
