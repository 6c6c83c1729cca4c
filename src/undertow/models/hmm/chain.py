"""What a Markov chain does in the long run. Chains in steps and in continuous time are both read as generators."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike

from undertow import checks
from undertow.arrays import Bools, Floats
from undertow.data import Data, as_sequences
from undertow.data.covariates import columns_of, design, held_at, unlagged
from undertow.data.names import listing
from undertow.distributions.transition import Transition
from undertow.errors import UndertowError

Covariates = Data | Mapping[str, ArrayLike] | None


def generators(transition: Floats | Transition, inputs: Covariates) -> Floats:
    """The (..., K, K) rates of each move, with a diagonal that makes each row sum to 0."""
    values = held(transition.inputs if isinstance(transition, Transition) else (), inputs)
    moves = transition.steady(values) if isinstance(transition, Transition) else transition
    stays = np.eye(moves.shape[-1], dtype=bool)
    moves = np.where(stays, 0, moves)  # 1 minus the chance of staying would lose the digits of a rare move
    return np.asarray(moves - stays * moves.sum(axis=-1, keepdims=True))


def held(names: tuple[str, ...], inputs: Covariates) -> Floats:
    """The covariates on a last axis."""
    if (inputs is None) == bool(names):
        raise UndertowError(
            f"The moves depend on {listing(columns_of(names))}. Give inputs= with the values at which to hold them."
            if names
            else "The moves depend on no covariate. Leave out inputs=."
        )
    if isinstance(inputs, Mapping):
        return held_at(names, inputs)
    if hasattr(inputs, "columns") or hasattr(inputs, "to_sequences"):
        return checks.numbers("inputs", design(as_sequences(inputs), unlagged(names)))  # type: ignore[arg-type]
    values = checks.numbers("inputs", inputs if names else ())
    values = values[..., None] if len(names) == 1 and values.ndim < 2 else values
    if values.shape[-1:] != (len(names),):
        raise UndertowError(f"inputs must have a last axis over {listing(names)}, not the shape {values.shape}.")
    return values


def dwell_times(generator: Floats) -> Floats:
    """Infinite for a state that is never left."""
    with np.errstate(divide="ignore"):
        return 1 / np.abs(generator.diagonal(axis1=-2, axis2=-1))


def reachable(moves: Bools) -> Bools:
    """Whether some number of these moves, perhaps none, leads from each state to each."""
    reached = moves | np.eye(len(moves), dtype=bool)
    for _ in range(len(moves).bit_length()):
        reached = reached.astype(float) @ reached > 0
    return reached


def total_times(generator: Floats) -> Floats:
    """The expected time in each state for ever after each. It is infinite in those that are always returned to."""
    size = generator.shape[-1]
    reached = reachable(np.asarray((generator.reshape(-1, size, size) > 0).all(axis=0)))
    passing = np.flatnonzero((reached > reached.T).any(axis=1))
    times = np.where(reached, np.inf, 0) + np.zeros(generator.shape)
    block = ..., passing[:, None], passing
    times[block] = np.linalg.inv(-generator[block]) * reached[block] + 0.0
    return times


def stationary(generator: Floats) -> Floats:
    """By the elimination of Grassmann, Taksar and Heyman, which never subtracts, so rare states keep their digits."""
    size = generator.shape[-1]
    reached = reachable(np.asarray((generator.reshape(-1, size, size) > 0).all(axis=0)))
    if not len(lasting := np.flatnonzero(reached.all(axis=0))):
        raise UndertowError("The chain has parts that never meet, so it has no single stationary distribution.")
    rates = generator[..., lasting[:, None], lasting]
    for k in range(len(lasting) - 1, 0, -1):  # take out the last state, and reroute the moves that went through it
        rates[..., :k, k] /= rates[..., k, :k].sum(axis=-1, keepdims=True)
        rates[..., :k, :k] += rates[..., :k, k, None] * rates[..., None, k, :k]
    shares = np.ones(rates.shape[:-1])
    for k in range(1, len(lasting)):
        shares[..., k] = np.vecdot(shares[..., :k], rates[..., :k, k])
        shares[..., : k + 1] /= shares[..., : k + 1].sum(axis=-1, keepdims=True)
    found = np.zeros(generator.shape[:-1])
    found[..., lasting] = shares
    return found
