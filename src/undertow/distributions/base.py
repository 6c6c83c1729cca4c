"""The contract between a distribution and the discrete engine.

Notation: S is the number of joint states of the parents, D the number of columns that a value takes, and n
the number of rows in a block. Blocks hold one row per *column*, so that arithmetic runs along whole vectors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable
from typing import Any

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

    def fill(self, x: Floats, out: Floats) -> None:
        """Write `log_density(x)` into `out`, with zeros for missing rows. The engine calls this."""
        with np.errstate(all="ignore"):
            out[:] = self.log_density(x)
        out[:, np.isnan(x).all(axis=0)] = 0.0
        if not (out < np.inf).all():
            state, row = np.argwhere(~(out < np.inf))[0]
            raise UndertowError(
                f"{type(self).__name__}.log_density gave {out[state, row]} for the value {x[:, row].tolist()} "
                f"in state {state}. It must be finite or -inf."
            )


class CompiledDistribution(Distribution):
    """A distribution whose `fill` is a kernel, which writes straight into the engine's padded block."""

    @abstractmethod
    def fill(self, x: Floats, out: Floats) -> None: ...

    def log_density(self, x: Floats) -> Floats:
        x = np.atleast_2d(np.asarray(x, dtype=np.float64))
        if x.shape[:-1] != (self.dims or 1,):
            raise UndertowError(f"x must have shape ({self.dims or 1}, n), not {x.shape}.")
        rows = x.shape[1]
        padded = np.full((len(x), rows + -rows % BLOCK_ALIGNMENT), np.nan)
        padded[:, :rows] = x
        out = np.empty((self.states, padded.shape[1]))
        self.fill(padded, out)
        return out[:, :rows]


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
