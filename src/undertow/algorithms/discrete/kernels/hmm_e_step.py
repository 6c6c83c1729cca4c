"""The E-step of Baum-Welch for one hidden chain: the expected counts of its first states and of its moves.

The expected count of moves from i to j is A[i, j] times the sum over rows of alpha[t - 1, i] * message[t, j]. Only
that sum is found here, and `e_step` multiplies it by A. `blocks.apply` adds up the statistics of the emissions.
"""

from undertow.algorithms.discrete.kernels import layout as at
from undertow.algorithms.discrete.kernels.hmm_transition import table_at
from undertow.arrays import Floats
from undertow.compiled.jit import inline
from undertow.compiled.simd import load, splat, total


@inline
def add_expected_counts(sweep: at.Sweep, earlier: Floats, messages: Floats) -> None:
    """Column t of `earlier` is alpha[t - 1], and that of `messages` is message[t], or zero if the row is not owned."""
    states, columns = messages.shape
    if not sweep.phase:
        first_counts = table_at(sweep, at.CHAIN_START_COUNTS, 1)
        for k in range(states):
            for t in range(sweep.width):
                first_counts[k, 0] += messages[k, t]
        return
    for k in range(states):
        for t in range(sweep.steps * sweep.width, columns):
            earlier[k, t] = messages[k, t] = 0.0
    # counts += earlier @ messages.T, in tiles of two by two. The last tile of an odd size repeats a row or a column.
    counts = table_at(sweep, at.CHAIN_COUNTS, states)
    for i in range(0, states, 2):
        for j in range(0, states, 2):
            i1, j1 = min(i + 1, states - 1), min(j + 1, states - 1)
            v00 = v01 = v10 = v11 = splat(0.0, 16)
            for t in range(0, columns, 16):
                a0, a1 = load(earlier, (i, t), 16), load(earlier, (i1, t), 16)
                b0, b1 = load(messages, (j, t), 16), load(messages, (j1, t), 16)
                v00, v01, v10, v11 = v00 + a0 * b0, v01 + a0 * b1, v10 + a1 * b0, v11 + a1 * b1
            counts[i, j] += total(v00)
            counts[i, j1] += total(v01) * (j1 - j)
            counts[i1, j] += total(v10) * (i1 - i)
            counts[i1, j1] += total(v11) * (i1 - i) * (j1 - j)
