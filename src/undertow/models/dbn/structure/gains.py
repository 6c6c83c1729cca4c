"""What each possible further parent would add to a node's score, for all of them in one pass over the data.

Each row is stored as one flag for every state of every node, so a row and those just before it are one run of
bytes. Adding that run to the totals of the row's cell in the family's table counts every candidate at once. A
missing value has no flag, so each candidate is judged on just the rows where it and the family are all present.
"""

import math
from collections.abc import Sequence
from functools import cache, reduce
from itertools import pairwise
from typing import Annotated

import numpy as np
from numpy.typing import NDArray

from undertow import checks
from undertow.arrays import Floats, In1, In2, Ints, IntsIn1, IntsIn2, Layout, Out1, Out2
from undertow.compiled.jit import inline, kernel, subroutine
from undertow.compiled.simd import item
from undertow.compiled.threads import parallel_map, thread_count
from undertow.data import Index

Bytes = Annotated[NDArray[np.int8], Layout("int8", 1, True)]

MAX_STATES = 127  # codes are bytes
MAX_COUNTS = 2**22  # of one pass: a family whose table needs more takes no further parent
_BLOCK = 2**16  # rows
_LANES = 64


class Gains:
    """Variable `(lags - lag) * nodes + node` is a node `lag` rows ago. Rows with fewer before them are skipped.

    `prior` is BDeu's equivalent sample size, or 0 for BIC.
    """

    def __init__(self, codes: Sequence[Ints], sizes: Sequence[int], index: Index, lags: int, prior: float) -> None:
        offsets, weights = index.offsets, index.row_weights()
        self.weights = np.empty(0) if weights is None else weights
        self.rows, self.lags, self.prior, self.sizes = int(offsets[-1]), lags, prior, list(sizes) * (lags + 1)
        checks.fits_in_memory(
            "Learning the arcs", self.rows * (sum(sizes) + len(sizes)) / 8, "Use fewer rows or columns."
        )
        self.starts = np.cumsum([0, *self.sizes])
        self.width = -(-int(self.starts[-1]) // _LANES) * _LANES
        self.codes = np.concatenate(codes, dtype=np.int8, casting="unsafe")
        by_node = self.codes.reshape(len(sizes), -1)
        self.gappy = (by_node.min(axis=1) < 0).tolist() * (lags + 1)
        self._latest: tuple[list[int], Floats] = [], np.empty(0)
        self.flags = np.zeros(self.rows * sum(sizes) + _LANES, np.int8)
        self.skipped = np.zeros(self.rows, np.int8)
        for row in range(lags):
            self.skipped[np.minimum(offsets[:-1] + row, offsets[1:] - 1)] = -1
        parts = -(-self.rows // _BLOCK)
        self.blocks = list(pairwise(self.rows * part // parts for part in range(parts + 1)))
        states = np.concatenate([np.arange(size, dtype=np.int8) for size in sizes])
        flags = self.flags[:-_LANES].reshape(self.rows, len(states))
        for start, stop in self.blocks:
            flags[start:stop] = (np.repeat(by_node[:, start:stop], sizes, axis=0) == states[:, None]).T

    def of(self, child: int, parents: Sequence[int]) -> Floats:
        """The gain of each variable as one more parent. It means nothing for the family's own members."""
        family, gains = [*parents, child], np.zeros(len(self.sizes))
        if (cells := math.prod(self.sizes[member] for member in family)) * self.width <= MAX_COUNTS:
            counts, rest = self._counts(family, cells), (self.starts, self.sizes[child], self.prior, _entropies())
            if len(self.weights):
                _score_weighted(counts, *rest, gains)
            else:  # whole counts are far quicker to score
                _score_whole(counts.astype(np.int64), *rest, gains)
        return gains

    def _counts(self, family: list[int], cells: int) -> Floats:
        """Summed from the latest pass if that saw the same rows in more detail, as it has for nearly half of them."""
        wider, counts = self._latest
        if [member for member in wider if member in family or self.gappy[member]] == family:
            others = tuple(axis for axis, member in enumerate(wider) if member not in family)
            return np.reshape(counts.reshape(*(self.sizes[member] for member in wider), -1).sum(others), (cells, -1))

        def count(block: tuple[int, int]) -> Floats:
            part = np.empty((cells, self.width))
            _count(
                self.codes,
                self.flags,
                self.skipped,
                self.weights,
                self.starts,
                np.array(family),
                self.lags,
                *block,
                part,
            )
            return part

        size = max(8, thread_count())  # a few blocks at a time, which bounds the memory
        batches = (self.blocks[at : at + size] for at in range(0, len(self.blocks), size))
        self._latest = family, reduce(np.add, (part for batch in batches for part in parallel_map(count, batch)))
        return self._latest[1]


@cache
def _entropies() -> Floats:
    """n log n for small counts."""
    counts = np.arange(4096.0)
    counts[1:] *= np.log(counts[1:])
    return counts


@kernel
def _count(
    codes: Bytes,
    flags: Bytes,
    skipped: Bytes,
    weights: In1,
    starts: IntsIn1,
    family: IntsIn1,
    lags: int,
    start: int,
    stop: int,
    counts: Out2,
) -> None:
    """How often each state of each variable occurs with each joint state of `family`. Rows may have `weights`."""
    rows, nodes, width = len(skipped), (len(starts) - 1) // (lags + 1), counts.shape[1]
    start, stride = min(max(start, lags), stop), starts[nodes]
    cells = skipped[start:stop].astype(np.int32)  # negative where the row does not count
    for member in family:
        size = np.int32(starts[member + 1] - starts[member])
        column = codes[member % nodes * rows + start - lags + member // nodes :]
        for i in range(len(cells)):
            cells[i] = -1 if (cells[i] | column[i]) < 0 else np.int32(cells[i] * size + column[i])
    # A vector that straddles cache lines is slow to store.
    spare, pending = np.zeros(counts.size + _LANES, np.uint8), np.zeros(len(counts), np.int64)
    totals = spare[-np.int64(spare.ctypes.data) % _LANES :]
    counts[:] = 0
    for i in range(len(cells)):
        cell = np.int64(cells[i])
        if cell >= 0:
            to, run = np.uint64(cell * width), np.uint64((start + i - lags) * stride)  # unsigned, so that it vectorises
            if len(weights):
                weight, row = weights[start + i], counts[cell]
                for at in range(np.uint64(width)):
                    row[at] += weight * flags[run + at]
                continue
            for at in range(np.uint64(width)):
                totals[to + at] += np.uint8(flags[run + at])
            pending[np.uint64(cell)] += 1
            if pending[np.uint64(cell)] == 255:
                _carry(totals[cell * width :], counts[cell])
                pending[cell] = 0
    _carry(totals, counts.ravel())


@subroutine
def _carry(totals: NDArray[np.uint8], counts: Floats) -> None:
    """Empty bytes into counts, before they can overflow."""
    for at in range(len(counts)):
        counts[at] += totals[at]
        totals[at] = 0


@inline
def _term(count: float, prior: float, entropies: Floats) -> float:
    """What one count, with its share of the prior, adds to a log-likelihood."""
    if prior:
        return math.lgamma(count + prior) - math.lgamma(prior) if count else 0.0
    whole = int(count)
    return float(item(entropies, whole)) if whole == count < len(entropies) else count * math.log(count)


@kernel
def _score_whole(counts: IntsIn2, starts: IntsIn1, states: int, prior: float, entropies: In1, gains: Out1) -> None:
    _score(counts, starts, states, prior, entropies, gains)


@kernel
def _score_weighted(counts: In2, starts: IntsIn1, states: int, prior: float, entropies: In1, gains: Out1) -> None:
    _score(counts, starts, states, prior, entropies, gains)


@inline
def _score(counts: Floats | Ints, starts: Ints, states: int, prior: float, entropies: Floats, gains: Floats) -> None:
    """The family's score with each variable, less its score without it on the same rows."""
    contexts, zero = len(counts) // states, item(counts, (0, 0)) * 0  # of the counts' own type
    for variable in range(len(gains)):
        size, gain, rows = starts[variable + 1] - starts[variable], 0.0, zero
        share = prior / contexts
        for context in range(contexts):
            row, column, total = context * states, starts[variable], zero
            for k in range(states):
                margin = zero
                for j in range(size):
                    count = item(counts, (row + k, column + j))
                    gain += _term(count, share / (states * size), entropies)
                    margin += count
                gain -= _term(margin, share / states, entropies)
                total += margin
            for j in range(size if total else 0):
                margin = zero
                for k in range(states):
                    margin += item(counts, (row + k, column + j))
                gain -= _term(margin, share / size, entropies)
            gain += _term(total, share, entropies)
            rows += total
        penalty = 0.0 if prior else 0.5 * math.log(max(rows, 1)) * contexts * (states - 1) * (size - 1)
        gains[variable] = gain - penalty
