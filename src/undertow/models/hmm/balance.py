"""The balance equations of a sparse chain, which give its stationary law.

They are solved for the jump chain, which has no stays, so sticky states cost no digits. A chain that mixes quickly
is simply iterated. One that mixes slowly, such as a line or a grid, has small separators, and so sparse LU factors.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Literal

import numpy as np

from undertow.arrays import Floats
from undertow.errors import UndertowError
from undertow.models.hmm.sparse_transition import Pattern

_ROUND, _ROUNDS = 50, 100  # steps between looks at the iteration, and the most looks
_SHIFT = 1e-14  # makes the equations regular. Each solve shrinks the error by this over the chain's spectral gap
_SOLVES = 60


class Balance:
    """`shares` is the stationary law."""

    def __init__(self, pattern: Pattern, probs: Floats) -> None:
        from scipy.sparse import diags_array, eye_array
        from scipy.sparse.csgraph import connected_components

        moves = pattern.matrix(probs * (pattern.sources != pattern.targets))
        moves.eliminate_zeros()
        count, parts = connected_components(moves, connection="strong")
        leaves = (probs > 0) & (parts[pattern.sources] != parts[pattern.targets])
        if len(closed := np.setdiff1d(np.arange(count), parts[pattern.sources[leaves]])) > 1:
            raise UndertowError("The chain has parts that never meet, so it has no single stationary distribution.")
        self._lasting, self.shares = np.flatnonzero(parts == closed[0]), np.zeros(pattern.states)
        if len(self._lasting) == 1:
            self.shares[self._lasting] = 1.0
            return
        moves = moves[self._lasting][:, self._lasting]
        self._leaving = moves.sum(axis=1)
        self._jumps = (diags_array(1 / self._leaving) @ moves).tocsr()
        self._lazy = (0.75 * self._jumps + 0.25 * eye_array(len(self._lasting))).tocsr()  # which has no period
        # Two starts that end alike have forgotten where they began.
        starts = np.random.default_rng(0).exponential(size=(len(self._lasting), 2))
        self._steps, visits = self._iterated(starts / starts.sum(axis=0))
        visits = (visits if self._steps else self._solved(visits))[:, 0]
        shares = visits * (self._leaving.min() / self._leaving)
        self.shares[self._lasting] = shares / shares.sum()

    def _iterated(self, visits: Floats) -> tuple[int, Floats]:
        """The steps in which the chain settles, or 0 if it would take too many; and where it has got to."""
        forwards, gap = self._lazy.T.tocsr(), np.inf
        for done in range(1, _ROUNDS + 1):
            before = visits
            for _ in range(_ROUND):
                visits = forwards @ visits
            visits /= visits.sum(axis=0)
            gap, last = max(_apart(visits[:, 0], visits[:, 1]), _apart(visits, before)), gap
            if gap < 1e-13:
                return done * _ROUND, visits
            if done > 3 and gap * min(gap / last, 1) ** (_ROUNDS - done) > 1e-13:
                break
        return 0, visits

    @cached_property
    def _solve(self) -> Callable[[Floats, Literal["N", "T"]], Floats]:
        from scipy.sparse import eye_array
        from scipy.sparse.linalg import splu

        matrix = (eye_array(len(self._lasting)) * (1 + _SHIFT) - self._jumps).tocsc()
        return splu(matrix, "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}).solve  # type: ignore[no-any-return]

    def _solved(self, visits: Floats) -> Floats:
        """Inverse iteration, and then refinement, in which each flow leaves one state exactly as it enters another."""
        from scipy.sparse import csr_array

        for _ in range(_SOLVES):
            before, visits = visits, np.abs(self._solve(visits, "T"))
            visits /= visits.sum(axis=0)
            if _apart(visits, before) < 1e-10:
                break
        jumps, at = self._jumps.tocoo(), np.arange(self._jumps.nnz)
        signs = np.repeat(np.array([1, -1], np.longdouble), len(at))
        net = csr_array((signs, (np.append(jumps.col, jumps.row), np.append(at, at))), shape=(len(visits), len(at)))
        for _ in range(_SOLVES):
            change = self._solve((net @ (visits[jumps.row] * jumps.data[:, None])).astype(np.float64), "T")
            before, visits = visits, np.maximum(visits + change - visits * change.sum(axis=0), 0)
            if np.abs(visits - before).sum() < 1e-13:
                break
        if not np.abs(visits[:, 0] - visits[:, 1]).sum() + np.abs(visits - before).sum() < 1e-9:
            raise UndertowError(
                "Parts of the chain meet too rarely to find its stationary distribution from a sparse matrix. "
                "Treat each part as a chain of its own."
            )
        return visits

    def potentials(self, rewards: Floats) -> Floats:
        """The solution x of Poisson's equation (I - A) x = rewards - shares @ rewards, on the states that last."""
        found = np.zeros(len(rewards))
        if len(self._lasting) > 1:
            term = (rewards - self.shares @ rewards)[self._lasting] / self._leaving
            total = np.zeros(len(term)) if self._steps else self._solve(term, "N")
            for _ in range(self._steps):
                total, term = total + 0.75 * term, self._lazy @ term
            found[self._lasting] = total - self.shares[self._lasting] @ total
        return found


def _apart(a: Floats, b: Floats) -> float:
    """The largest relative difference."""
    return float((np.abs(a - b) / (a + b + 1e-280)).max())
