"""The contract between a distribution and the discrete engine.

Notation: S is the number of joint states of the parents, D the number of columns that a value takes, and n
the number of rows in a block. Blocks hold one row per *column*, so that arithmetic runs along whole vectors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from undertow.arrays import Bools, Floats, Ints
from undertow.errors import UndertowError
from undertow.frozen import Frozen

# The engine pads every block to a multiple of this many rows.
BLOCK_ALIGNMENT = 16


class Distribution(Frozen, ABC):
    """One law for each joint state of a node's parents."""

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The parents' state counts: the leading axes of every parameter."""

    @property
    def dims(self) -> int | None:
        """D for a vector, or None for a single value."""
        return None

    @property
    def states(self) -> int:
        return math.prod(self.shape)

    @abstractmethod
    def log_density(self, x: Floats) -> Floats:
        """The (S, n) log densities of a (D, n) block. Rows that are wholly missing may get any value."""

    @abstractmethod
    def sample(self, states: Ints, rng: np.random.Generator) -> Any:
        """One draw for each entry of `states`, which numbers the parents' joint states."""

    @abstractmethod
    def moments(self) -> tuple[Floats, Floats]:
        """The (S, D) means and (S, D, D) covariances, for forecasts."""

    def invalid(self, values: Floats) -> tuple[Bools, str] | None:
        """If some of the (rows, D) values can never occur: which, and what they should have been."""
        return None

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        """For learning: (S, Q) sums over a (D, n) block, none of it wholly missing, with (S, n) weights."""
        raise UndertowError(f"{type(self).__name__} cannot be learned: it has no statistics method.")


class Kernels(NamedTuple):
    """A distribution in a form that a compiled sweep calls directly. Both kernels pass over missing rows."""

    parameters: Floats  # (S, any), C-ordered
    density: Callable[..., None]  # (parameters: In2, x: In2, out: Out2): log densities, zero where missing
    statistics: Callable[..., None]  # (parameters: In2, x: In2, weights: In2, totals: Out2): adds to totals
    size: int  # Q, the columns of totals


class CompiledDistribution(Distribution):
    """A distribution whose arithmetic is in kernels, so that a sweep never leaves compiled code for it."""

    @abstractmethod
    def kernels(self, partial: bool) -> Kernels:
        """`partial` says whether some rows have only part of their vector."""

    def log_density(self, x: Floats) -> Floats:
        block, kernels = _padded(x, self.dims or 1), self.kernels(partial=True)
        out = np.empty((self.states, block.shape[1]))
        kernels.density(kernels.parameters, block, out)
        return out[:, : np.shape(x)[-1]]

    def statistics(self, x: Floats, weights: Floats) -> Floats:
        block, kernels = _padded(x, self.dims or 1), self.kernels(partial=True)
        if np.shape(weights)[-1:] != np.shape(x)[-1:]:
            raise UndertowError(
                f"x has shape {np.shape(x)}, so weights cannot have shape {np.shape(weights)}."
            )
        totals = np.zeros((self.states, kernels.size))
        kernels.statistics(kernels.parameters, block, _padded(weights, self.states), totals)
        return totals


def _padded(block: Any, height: int) -> Floats:
    block = np.atleast_2d(np.asarray(block, dtype=np.float64))
    if block.shape[:-1] != (height,):
        raise UndertowError(f"The block must have shape ({height}, n), not {block.shape}.")
    padded = np.full((height, block.shape[1] + -block.shape[1] % BLOCK_ALIGNMENT), np.nan)
    padded[:, : block.shape[1]] = block
    return padded


def same_shape(**parameters: Floats) -> list[Floats]:
    """Parameters broadcast against each other, so that one number can serve every state."""
    try:
        shape = np.broadcast_shapes(*(value.shape for value in parameters.values()))
    except ValueError:
        shapes = ", ".join(f"{name} has shape {value.shape}" for name, value in parameters.items())
        raise UndertowError(f"The parameters need one entry for each state, but {shapes}.") from None
    if 0 in shape:
        raise UndertowError(f"{' and '.join(parameters)} must not be empty.")
    return [
        value if value.shape == shape else np.broadcast_to(np.broadcast_to(value, shape).copy(), shape)
        for value in parameters.values()
    ]


def state_labels(labels: Any, count: int) -> tuple[Hashable, ...]:
    """`count` distinct names of states; 0, 1, ... by default."""
    if labels is None:
        return tuple(range(count))
    if isinstance(labels, str | set | frozenset) or not np.iterable(labels):
        raise UndertowError(f"labels must be a list with one name for each state, not {labels!r}.")
    names = tuple(label.item() if isinstance(label, np.generic) else label for label in labels)
    for name in names:
        if not isinstance(name, str | int | float) or name != name:
            raise UndertowError(f"labels must be text or numbers, not {name!r}.")
    if len(names) != count or len(set(names)) != count:
        raise UndertowError(
            f"There are {count} states, so labels must be {count} distinct names, not {names}."
        )
    return names
